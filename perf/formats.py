"""Rows encoded by `binrelay tail`, beside `mysqlbinlog -v`, Debezium and the first release."""

import itertools
import json
from collections.abc import Iterator

from harness.lab import Lab
from harness.process import Command
from harness.relay import binary
from perf import debezium, loads, released, rows, usage
from perf.report import Comparison
from perf.rows import Row

UNIT = "rows/CPU-s"
CANAL_GOALS = {"oltp": 15, "bulk": 8}


def measure_encoding(rounds: int) -> Iterator[Comparison]:
    for load, name in itertools.product(loads.both(), ("canal-json", "debezium-json", "canal-protobuf")):
        work, count = f"`tail` to {name}, {load.name}", len(rows.of(load))
        earlier = Comparison(f"{work}, on one core", released.NAME, UNIT, 2)
        cores = Comparison(f"{work}, on two cores", "on one", "rows/s", 1.6)
        floor = Comparison(work, "`cksum` of the log", UNIT, is_floor=True)
        arguments: Command = ["tail", "--format", name, *load.files]
        ours: Command = [binary(), *arguments]
        for _ in range(rounds):
            both: list[Command] = [ours, [released.binary(), *arguments]]
            earlier.add(*(count / usage.cpu_of(usage.on_cores(command, 1)) for command in both))
            cores.add(count / usage.seconds_of(ours, 2), count / usage.seconds_of(ours, 1))
            floor.add(earlier.ours[-1], count / usage.cpu_of(["cksum", *load.files]))
        yield from (earlier, cores, floor) if name == "canal-json" else (earlier, cores)


def measure_canal_json(rounds: int) -> Iterator[Comparison]:
    for load in loads.both():
        work, expected = f"Rows to canal-json, {load.name}", rows.of(load)
        comparison = Comparison(work, "`mysqlbinlog -v`", UNIT, CANAL_GOALS[load.name], in_chart=True)
        ours: Command = [binary(), "tail", "--format", "canal-json", *load.files]
        rows.check("tail", _canal_rows(ours), expected)
        for _ in range(rounds):
            comparison.add(len(expected) / usage.cpu_of(ours), len(expected) / usage.cpu_of(rows.mysqlbinlog(load)))
        yield comparison


def measure_debezium_json(rounds: int) -> Iterator[Comparison]:
    for load in loads.both():
        comparison = Comparison(f"Rows to debezium-json, {load.name}", "Debezium", UNIT, 25, in_chart=True)
        expected = rows.of(load)
        with Lab() as lab:
            source = loads.source_with_tables(lab, load)
            ours: Command = [binary(), "tail", "--format", "debezium-json", *loads.from_start(source)]
            rows.check("tail", debezium.printed_rows(ours), expected)
            for number in range(rounds):
                theirs = debezium.rows_per_cpu_second(lab, source, f"round{number}", expected)
                comparison.add(len(expected) / usage.cpu_of(ours), theirs)
        yield comparison


def _canal_rows(command: Command) -> Iterator[Row]:
    for message in map(json.loads, rows.printed_lines(command)):
        yield from (Row(message["table"], message["type"][0], int(row["id"])) for row in message["data"] or [])
