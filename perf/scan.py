"""Scanning, CRC and filtering on one core, by the criterion benchmark."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import process
from perf import loads
from perf.report import Comparison

_SIDES = ("binrelay", "mysql_common", "crc")


def measure(rounds: int) -> Iterator[Comparison]:
    for load in loads.both():
        work = f"Scan, CRC and filter, {load.name}"
        comparison = Comparison(work, "`mysql_common` framing", "MB/s", goal=5, in_chart=True)
        floor = Comparison(work, "CRC alone", "MB/s", is_floor=True)
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as results:
                settings = [f"BINRELAY_BENCH_BINLOG={load.binlog}", f"CRITERION_HOME={results}"]
                process.run(["env", *settings, "cargo", "bench", "--locked", "--bench", "scan"], timeout=3600)
                ours, theirs, crc = (load.megabytes / _seconds(Path(results), side) for side in _SIDES)
                comparison.add(ours, theirs)
                floor.add(ours, crc)
        yield from (comparison, floor)


def _seconds(results: Path, side: str) -> float:
    estimates = json.loads((results / "scan" / side / "new/estimates.json").read_text())
    return float(estimates["median"]["point_estimate"]) / 1e9
