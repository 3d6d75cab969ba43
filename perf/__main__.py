"""Runs the chosen measurements, by default all, and prints one table."""

import argparse
import functools
import resource
from collections.abc import Callable, Iterable
from pathlib import Path

from perf import (
    canal_port,
    chart,
    copies,
    formats,
    growth,
    ingest,
    kafka,
    live,
    lookups,
    masks,
    readers,
    redis,
    report,
    scan,
    semi_sync,
    size,
    snapshot,
    sql,
)
from perf.report import Comparison

MEASUREMENTS: dict[str, Callable[[int], Iterable[Comparison]]] = {
    "scan": scan.measure,
    "ingest": ingest.measure,
    "readers": readers.measure,
    "live": live.measure,
    "encoding": formats.measure_encoding,
    "canal-json": formats.measure_canal_json,
    "debezium-json": formats.measure_debezium_json,
    "canal-port": canal_port.measure,
    "kafka": kafka.measure,
    "avro": kafka.measure_avro,
    "lookups": lookups.measure,
    "redis": redis.measure,
    "masks": masks.measure,
    "semi-sync": semi_sync.measure,
    "sql": sql.measure,
    "snapshot": snapshot.measure,
    "snapshot-size": snapshot.measure_size,
    "copies": copies.measure,
    "growth": growth.measure,
    "size": size.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="perf/run", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MEASUREMENT", help=", ".join(MEASUREMENTS))
    parser.add_argument("--rounds", type=int, default=3, help="how often each side is measured (default: 3)")
    parser.add_argument("--canal", type=Path, metavar="DIRECTORY", help="an installed Canal to compare with")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the ratios, in SVG")
    arguments = parser.parse_args()
    # `tail` is another name for `canal-json`.
    names = ["canal-json" if name == "tail" else name for name in arguments.names or MEASUREMENTS]
    if unknown := set(names) - MEASUREMENTS.keys():
        parser.error(f"there is no measurement {unknown.pop()!r}; choose from {', '.join(MEASUREMENTS)}")
    if arguments.canal:
        if not (arguments.canal / "conf/spring").is_dir():
            parser.error(f"{arguments.canal} has no conf/spring; give the directory that canal.deployer unpacks to")
        MEASUREMENTS["canal-port"] = functools.partial(canal_port.measure, canal=arguments.canal.resolve())
    # A thousand readers need more than the usual 1,024 descriptors.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    print(report.HEAD, flush=True)
    comparisons = []
    for name in names:
        for comparison in MEASUREMENTS[name](arguments.rounds):
            comparisons.append(comparison)
            print(comparison.row(), flush=True)
    print(f"\n{report.machine()}")
    if arguments.chart:
        arguments.chart.write_text(chart.draw(comparisons))


main()
