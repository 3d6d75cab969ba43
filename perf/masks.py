"""The relay's CPU for readers with masks and row conditions, beside a reader that is filtered by table."""

from collections.abc import Iterator
from typing import NamedTuple

from harness.endpoint import Endpoint
from harness.lab import Lab
from harness.relay import Relay, Table
from perf import dump, loads, usage
from perf.report import Comparison

TENANTS = 100
REPEATS = 3
# sysbench writes mostly to the ids in the middle, so a tenant there would flatter the ratio.
TYPICAL_TENANT = "tenant30"


class Shape(NamedTuple):
    """A load's tables, a text column, and a column with numbers from 1 to 5,000."""

    tables: str
    text: str
    number: str


SHAPES = {"oltp": Shape(r"sbtest\..*", "pad", "id"), "bulk": Shape(r"shop\..*", "email", "store_id")}


def subscriptions(shape: Shape) -> dict[str, Table]:
    tables, width = {"include": shape.tables}, 5000 // TENANTS
    conditions = [f"{shape.number} BETWEEN {it * width + 1} AND {(it + 1) * width}" for it in range(TENANTS)]
    return {
        "tables": dict(tables),
        "last": {**tables, "masks": {shape.tables: {shape.text: "last:4"}}},
        "hash": {**tables, "masks": {shape.tables: {shape.text: "hash"}}, "mask_key": "key"},
        "elsewhere": {**tables, "masks": {"crm.people": {"email": "null"}}, "rows": {r"crm\..*": "tenant_id = 7"}},
        **{f"tenant{number}": {**tables, "rows": {shape.tables: it}} for number, it in enumerate(conditions)},
    }


def measure(rounds: int) -> Iterator[Comparison]:
    for load in loads.both():
        with Lab() as lab:
            source = loads.source_with_tables(lab, load)
            relay = loads.relay(lab, source, subscriptions(SHAPES[load.name]))
            yield from _compare(load.name, relay, rounds)


def _compare(load: str, relay: Relay, rounds: int) -> list[Comparison]:
    def cost(*names: str) -> tuple[float, int]:
        logins: list[Endpoint] = [relay.endpoint(it) for it in names]
        repeats = REPEATS if len(names) == 1 else 1
        received: list[int] = []
        cpu = usage.cpu_during(
            relay.process.pid,
            lambda: received.extend(dump.drain_all(dump.request_all(logins)) for _ in range(repeats)),
        )
        return cpu / repeats, received[0]

    by_table = "filtered by table"
    single = {
        "last": Comparison(f"A reader with `last:4` on every row, {load}", by_table, "CPU-s", 2, is_cost=True),
        "hash": Comparison(f"A reader with `hash` on every row, {load}", by_table, "CPU-s", 2, is_cost=True),
        "elsewhere": Comparison(f"A reader with rules for other tables, {load}", by_table, "CPU-s", 1.05, is_cost=True),
    }
    tenants = Comparison(f"{TENANTS} tenants' readers together, {load}", "one", "CPU-s", 10, is_cost=True)
    for _ in range(rounds):
        baseline, whole_len = cost("tables")
        for name, comparison in single.items():
            cpu, received = cost(name)
            # Under conditions, the source's few empty transactions get shorter.
            if (abs(received - whole_len) < 1000) != (name == "elsewhere"):
                raise RuntimeError(f"subscription {name} was sent {received} bytes, and an unmasked one {whole_len}")
            comparison.add(cpu, baseline)
        tenants.add(cost(*(f"tenant{it}" for it in range(TENANTS)))[0], cost(TYPICAL_TENANT)[0])
    return [*single.values(), tenants]
