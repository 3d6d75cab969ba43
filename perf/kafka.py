"""Rows from MySQL into Kafka as Debezium's JSON, beside Debezium writing to the same broker."""

import contextlib
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from harness.kafka import Kafka
from harness.lab import Lab
from harness.process import Process
from harness.schema_registry import SchemaRegistry
from harness.server import Server
from perf import debezium, loads, rows, usage
from perf.report import Comparison


class Progress(NamedTuple):
    records: int
    seconds: float
    cpu_seconds: float


class Rates(NamedTuple):
    """The share of the load that is done in a second."""

    by_cpu: float
    by_clock: float


def measure(rounds: int) -> Iterator[Comparison]:
    load = loads.both()[0]
    by_cpu = Comparison("Rows into Kafka, oltp", "Debezium", "rows/CPU-s", 25, in_chart=True)
    by_clock = Comparison("Rows into Kafka, oltp", "Debezium", "rows/s")
    exactly_once = Comparison("Rows into Kafka with `exactly_once`, oltp", "without it", "rows/s", 0.8)
    count, records = len(rows.of(load)), expected_records(load)
    with Lab() as lab, contextlib.closing(Kafka(heap="1g", frugal=False)) as kafka:
        source = loads.source_with_tables(lab, load)
        # The broker's first transaction creates its log, and its code is not compiled yet.
        _running_rate(lab, source, kafka, records, exactly_once=True)
        for number in range(rounds):
            theirs = _theirs(lab, source, kafka, f"theirs{number}", records)
            relayed = ours(lab, source, kafka, f"ours{number}", records)
            by_cpu.add(count * relayed.by_cpu, count * theirs.by_cpu)
            by_clock.add(count * relayed.by_clock, count * theirs.by_clock)
            rates = (_running_rate(lab, source, kafka, records, exactly_once=it) for it in (True, False))
            exactly_once.add(*(count * it for it in rates))
    yield from (by_cpu, by_clock, exactly_once)


def measure_avro(rounds: int) -> Iterator[Comparison]:
    for load in loads.both():
        comparison = Comparison(f"Rows into Kafka as debezium-avro, {load.name}", "as debezium-json", "rows/CPU-s", 1)
        count, records = len(rows.of(load)), expected_records(load)
        with (
            Lab() as lab,
            contextlib.closing(Kafka(heap="1g", frugal=False)) as kafka,
            contextlib.closing(SchemaRegistry()) as registry,
        ):
            source = loads.source_with_tables(lab, load)
            for number in range(rounds):
                avro = ours(
                    lab, source, kafka, f"avro{number}", records, format="debezium-avro", schema_registry=registry.url
                )
                comparison.add(count * avro.by_cpu, count * ours(lab, source, kafka, f"json{number}", records).by_cpu)
        yield comparison


def expected_records(load: loads.Load) -> Counter[str]:
    """By `database.table`. A delete is followed by a tombstone."""
    database = {"oltp": "sbtest", "bulk": "shop"}[load.name]
    return Counter(f"{database}.{row.table}" for row in rows.of(load) for _ in range(1 + (row.operation == "D")))


def ours(lab: Lab, source: Server, kafka: Kafka, prefix: str, records: Counter[str], **settings: str) -> Rates:
    topics = _create(kafka, prefix, records)
    sink = {"type": "kafka", "brokers": kafka.address, "topic": prefix, "format": "debezium-json", **settings}
    first = Progress(0, time.monotonic(), 0)
    relay = lab.relay(source, {"perf": {"start": "earliest", "sink": sink}}, url=loads.plain_url(source))
    last = _wait(kafka, topics, relay.process, records.total())
    loads.discard(relay)
    return _rates(kafka, topics, first, last)


def _running_rate(lab: Lab, source: Server, kafka: Kafka, records: Counter[str], *, exactly_once: bool) -> float:
    """The share of the records that reaches the broker each second, from the first one to the last commit."""
    prefix = f"t{uuid.uuid4().hex}"
    topics = _create(kafka, prefix, records)
    sink = {"type": "kafka", "brokers": kafka.address, "topic": prefix, "format": "debezium-json"}
    subscription = {"start": "earliest", "sink": {**sink, "exactly_once": exactly_once}}
    relay = lab.relay(source, {"perf": subscription}, url=loads.plain_url(source))
    first = _wait(kafka, topics, relay.process, 1, committed=False)
    # Offsets also count each commit's marker, so the records are counted afterwards.
    last = _wait(kafka, topics, relay.process, records.total())
    loads.discard(relay)
    if (found := {topic: kafka.count_records(topic) for topic in topics}) != topics:
        raise RuntimeError(f"Kafka holds {found}, and should hold {topics}")
    return (1 - first.records / last.records) / (last.seconds - first.seconds)


def _theirs(lab: Lab, source: Server, kafka: Kafka, prefix: str, records: Counter[str]) -> Rates:
    topics = _create(kafka, prefix, records)
    engine = debezium.start(lab, source, prefix, {"brokers": kafka.address})
    first = _wait(kafka, topics, engine, int(records.total() * debezium.WARM_UP))
    last = _wait(kafka, topics, engine, records.total())
    engine.kill()
    return _rates(kafka, topics, first, last)


def _create(kafka: Kafka, prefix: str, records: Counter[str]) -> dict[str, int]:
    topics = {f"{prefix}.{table}": count for table, count in records.items()}
    for topic in topics:
        kafka.create(topic)
    return topics


def _rates(kafka: Kafka, topics: dict[str, int], first: Progress, last: Progress) -> Rates:
    if (found := {topic: kafka.count(topic) for topic in topics}) != topics:
        raise RuntimeError(f"Kafka holds {found}, and should hold {topics}")
    share = 1 - first.records / last.records
    return Rates(share / (last.cpu_seconds - first.cpu_seconds), share / (last.seconds - first.seconds))


def _wait(kafka: Kafka, topics: dict[str, int], process: Process, wanted: int, *, committed: bool = True) -> Progress:
    count = kafka.count if committed else kafka.count_appended
    deadline = time.monotonic() + debezium.LIMIT_SECONDS
    while (records := count(*topics)) < wanted:
        process.check()
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {records} of {wanted} records reached Kafka")
        time.sleep(0.02)
    return Progress(records, time.monotonic(), usage.cpu_seconds(process.pid))
