"""Rows to Canal clients: one, eight together, and one that wants a single table."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.lab import Lab
from harness.relay import Relay, Table, binary
from perf import canal_server, loads, rows, usage
from perf.canal_client import Client, rows_in
from perf.report import Comparison

GOALS = {"oltp": 8, "bulk": 5}
CLIENTS = 8
MEMORY_GOAL = 64
NARROW_TABLE = "sbtest7"


def subscriptions() -> dict[str, Table]:
    anyone = {"password": None, "start": "earliest"}
    return {"all": anyone, "narrow": {**anyone, "tables": [f"sbtest.{NARROW_TABLE}"]}}


class Port:
    """Each client has a new id, and so starts at the log's beginning."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._last_id = 0

    def connect(self, subscription: str) -> Client:
        self._last_id += 1
        return Client(self._relay.ports["canal"], subscription, self._last_id)

    def check(self, subscription: str, expected: list[rows.Row]) -> None:
        delivered: list[rows.Row] = []
        with contextlib.closing(self.connect(subscription)) as client:
            client.drain(lambda batch: delivered.extend(rows_in(batch)))
        rows.check(f"subscription {subscription}", delivered, expected)

    def cost(self, subscription: str, count: int = 1) -> float:
        clients = [self.connect(subscription) for _ in range(count)]

        def drain_all() -> None:
            with ThreadPoolExecutor(count) as threads:
                if len(lens := set(threads.map(Client.drain, clients))) != 1:
                    raise RuntimeError(f"the clients were sent {lens} bytes")
            for client in clients:
                client.close()

        return usage.cpu_during(self._relay.process.pid, drain_all)


def measure(rounds: int, canal: Path | None = None) -> Iterator[Comparison]:
    for load in loads.both():
        work, expected = f"Rows to a Canal client, {load.name}", rows.of(load)
        one = Comparison(work, "`mysqlbinlog -v`", "rows/CPU-s", GOALS[load.name], in_chart=True)
        many = Comparison(f"{CLIENTS} Canal clients together, {load.name}", "one", "CPU-s", 3, is_cost=True)
        narrow = Comparison("A Canal client of 1 table in 20, oltp", "one of all", "CPU-s", 0.2, is_cost=True)
        memory = Comparison(f"Peak memory in those runs, {load.name}", "the goal", "MiB", 1, is_cost=True)
        versus = Comparison(f"{work}, with ingest", "Canal", "rows/CPU-s", 50, in_chart=True)
        flat = Comparison(f"Rows to canal-json, {load.name}, with ingest", "Canal", "rows/CPU-s", 100, in_chart=True)
        with Lab() as lab:
            source = loads.source_with_tables(lab, load)
            for number in range(rounds):
                port = Port(relay := loads.relay(lab, source, subscriptions()))
                ingest, ours = usage.cpu_seconds(relay.process.pid), port.cost("all")
                many.add(port.cost("all", CLIENTS), ours)
                if load.name == "oltp":
                    narrow.add(port.cost("narrow"), ours)
                memory.add(usage.peak_mebibytes(relay.process.pid), MEMORY_GOAL)
                if number == 0:
                    port.check("all", expected)
                    port.check("narrow", [row for row in expected if row.table == NARROW_TABLE])
                loads.discard(relay)
                one.add(len(expected) / ours, len(expected) / usage.cpu_of(rows.mysqlbinlog(load)))
                theirs = canal_server.rows_per_cpu_second(lab, canal, source, expected)
                versus.add(len(expected) / (ingest + ours), theirs)
                tail = [str(binary()), "tail", "--format", "canal-json", *loads.from_start(source)]
                flat.add(
                    len(expected) / usage.cpu_of(tail), canal_server.flat_rows_per_cpu_second(lab, source, expected)
                )
        yield from (comparison for comparison in (one, versus, flat, many, narrow, memory) if comparison.ours)
