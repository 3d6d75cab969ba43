"""Runs the chosen measurements, by default all, and prints one table."""

import argparse
from collections.abc import Callable

from perf import growth, kafka, readers, scan, tail
from perf.report import Comparison, table

MEASUREMENTS: dict[str, Callable[[int], list[Comparison]]] = {
    "scan": scan.measure,
    "readers": readers.measure,
    "tail": tail.measure,
    "kafka": kafka.measure,
    "growth": growth.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="perf/run", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MEASUREMENT", help=", ".join(MEASUREMENTS))
    parser.add_argument("--rounds", type=int, default=3, help="how often each side is measured (default: 3)")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - MEASUREMENTS.keys():
        parser.error(f"there is no measurement {unknown.pop()!r}; choose from {', '.join(MEASUREMENTS)}")
    print(table([row for name in arguments.names or MEASUREMENTS for row in MEASUREMENTS[name](arguments.rounds)]))


main()
