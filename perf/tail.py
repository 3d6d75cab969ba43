"""Rows from binlog files to each format, beside `mysqlbinlog -v`."""

import json
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from harness import programs
from harness.process import Command
from harness.relay import binary
from perf import loads
from perf.report import Comparison

FORMATS = ("canal-json", "canal-protobuf", "debezium-json")


def measure(rounds: int) -> list[Comparison]:
    return [*_compare("oltp", [loads.oltp_tables(), loads.oltp()], rounds), *_compare("bulk", [loads.bulk()], rounds)]


def _compare(load: str, files: list[Path], rounds: int) -> list[Comparison]:
    def ours(form: str) -> Command:
        return [binary(), "tail", "--format", form, *files]

    mysqlbinlog = programs.of(loads.VERSION).mysqlbinlog
    peer: Command = [mysqlbinlog, "--no-defaults", "-v", "--base64-output=DECODE-ROWS", *files]
    rows = _count(peer, lambda line: line.startswith((b"### INSERT", b"### UPDATE", b"### DELETE")))
    if (printed := _count(ours("canal-json"), lambda line: len(json.loads(line)["data"] or []))) != rows:
        raise RuntimeError(f"{load}: tail printed {printed} rows, and mysqlbinlog {rows}")
    comparisons = [Comparison(f"`tail`, {form}, {load}", "`mysqlbinlog -v`", "rows/CPU-s") for form in FORMATS]
    for _ in range(rounds):
        theirs = rows / _cpu_seconds(peer)
        for form, comparison in zip(FORMATS, comparisons, strict=True):
            comparison.ours.append(rows / _cpu_seconds(ours(form)))
            comparison.theirs.append(theirs)
    return comparisons


def _count(command: Command, rows_in: Callable[[bytes], int]) -> int:
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        return sum(map(rows_in, child.stdout or ()))


def _cpu_seconds(command: Command) -> float:
    """User and system time, with the output discarded."""
    before = os.times()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system
