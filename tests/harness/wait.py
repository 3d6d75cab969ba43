"""Waiting on conditions, so that no test depends on how fast the machine is."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

DEADLINE = float(os.environ.get("BINRELAY_TEST_DEADLINE", "90"))


def until(condition: Callable[[], T | None], what: str, timeout: float = DEADLINE) -> T:
    """Returns the first true value of `condition`. An exception from it ends the wait at once."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.3, 0.1)
    return value
