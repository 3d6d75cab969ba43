"""The folder that holds everything the tests install."""

import fcntl
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path


def root() -> Path:
    """The cache folder, as chosen by `tests/python`."""
    try:
        return Path(os.environ["BINRELAY_TEST_CACHE"])
    except KeyError:
        raise RuntimeError("BINRELAY_TEST_CACHE is not set: start Python with tests/python") from None


def entry(name: str, build: Callable[[Path], None]) -> Path:
    """Returns the cache's folder `name`, which `build` fills once however many processes ask.

    It is built in place, because conda packages record their path. The marker is written last, so
    an interrupted build starts again.
    """
    folder = root() / name
    marker = folder / ".complete"
    if marker.exists():
        return folder
    with (root() / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker.exists():
            print(f"Preparing {folder}", file=sys.stderr, flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            marker.touch()
    return folder
