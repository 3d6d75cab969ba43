"""What a process has cost."""

import os
import re
import resource
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from harness.process import Command

_SCHEDULER_CLOCK = 2


def cpu_seconds(pid: int) -> float:
    """User and system time of a running process, with its ended threads, to the nanosecond."""
    return time.clock_gettime(~pid << 3 | _SCHEDULER_CLOCK)


def cpu_during(pid: int, work: Callable[[], object]) -> float:
    before = cpu_seconds(pid)
    work()
    # Let it finish with the closed connections.
    time.sleep(0.1)
    return cpu_seconds(pid) - before


def cpu_of(command: Command, stdin: int | None = None) -> float:
    """Runs a command to its end, with its output discarded."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, stdin=stdin, stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def seconds_of(command: Command, cores: int) -> float:
    """The time that a command takes on so many cores."""
    start = time.monotonic()
    cpu_of(on_cores(command, cores))
    return time.monotonic() - start


def on_cores(command: Command, count: int) -> Command:
    allowed = sorted(os.sched_getaffinity(0))[:count]
    return ["taskset", "--cpu-list", ",".join(map(str, allowed)), *command]


def peak_mebibytes(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024
