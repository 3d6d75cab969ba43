"""Scanning, CRC and filtering on one core, by the criterion benchmark."""

import json
import tempfile
from pathlib import Path

from harness import process
from perf import loads
from perf.report import Comparison


def measure(rounds: int) -> list[Comparison]:
    binlog = loads.oltp()
    megabytes = binlog.stat().st_size / 1e6
    comparison = Comparison("Scan, CRC and filter", "`mysql_common` framing", "MB/s")
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as results:
            settings = [f"BINRELAY_BENCH_BINLOG={binlog}", f"CRITERION_HOME={results}"]
            process.run(["env", *settings, "cargo", "bench", "--locked", "--bench", "scan"], timeout=3600)
            comparison.ours.append(megabytes / _seconds(Path(results), "binrelay"))
            comparison.theirs.append(megabytes / _seconds(Path(results), "mysql_common"))
    return [comparison]


def _seconds(results: Path, side: str) -> float:
    estimates = json.loads((results / "scan" / side / "new/estimates.json").read_text())
    return float(estimates["median"]["point_estimate"]) / 1e9
