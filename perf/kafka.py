"""Rows from MySQL into Kafka as Debezium's JSON, beside Debezium writing to the same broker."""

import contextlib
import json
import subprocess
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from harness import java, tools
from harness.kafka import Kafka
from harness.lab import Lab
from harness.ports import HOST
from harness.process import Command, Process
from harness.relay import binary
from harness.server import Server
from perf import loads
from perf.report import Comparison, cpu_seconds

# Debezium is timed only from this share of the records on, to leave out its start and its slowest code.
WARM_UP = 0.2
LIMIT_SECONDS = 1800
# Debezium cannot start from an empty GTID set, so it is told that it has seen this empty transaction.
SEEN_GTID = "00000000-0000-0000-0000-000000000001:1"


class Progress(NamedTuple):
    records: int
    seconds: float
    cpu_seconds: float


def measure(rounds: int) -> list[Comparison]:
    return compare(loads.oltp(), rounds)


def compare(binlog: Path, rounds: int) -> list[Comparison]:
    by_cpu, by_clock = (Comparison("Into Kafka, oltp", "Debezium", unit) for unit in ("rows/CPU-s", "rows/s"))
    records, rows = _count(binlog)
    total = records.total()
    with Lab() as lab, contextlib.closing(Kafka(heap="1g", frugal=False)) as kafka:
        source = loads.source(lab, binlog)
        tables = tools.mysqlbinlog(loads.VERSION, "--disable-log-bin", "--skip-gtids", loads.oltp_tables())
        tools.replay(loads.VERSION, tables, source.root)
        source.sql(f"SET gtid_next = '{SEEN_GTID}'; BEGIN; COMMIT")
        for number in range(rounds):
            for side in ("theirs", "ours"):
                prefix = f"{side}{number}"
                topics = [f"{prefix}.{table}" for table in records]
                for topic in topics:
                    kafka.create(topic)
                if side == "theirs":
                    process = _start_debezium(lab, source, kafka, prefix)
                    first = _wait(kafka, topics, process, int(total * WARM_UP))
                    last = _wait(kafka, topics, process, total)
                    process.kill()
                else:
                    sink = {"type": "kafka", "brokers": kafka.address, "topic": prefix, "format": "debezium-json"}
                    first = Progress(0, time.monotonic(), 0)
                    relay = lab.relay(source, {"perf": {"start": "earliest", "sink": sink}})
                    last = _wait(kafka, topics, relay.process, total)
                    relay.stop()
                if last.records != total or first.records == total:
                    raise RuntimeError(f"{prefix} wrote {first.records} and then {last.records} of {total} records")
                timed_rows = rows * (total - first.records) / total
                getattr(by_cpu, side).append(timed_rows / (last.cpu_seconds - first.cpu_seconds))
                getattr(by_clock, side).append(timed_rows / (last.seconds - first.seconds))
    return [by_cpu, by_clock]


def _count(binlog: Path) -> tuple[Counter[str], int]:
    """How many records each table must get, and how many rows those are. Both sides are held to it."""
    records, rows = Counter[str](), 0
    command: Command = [binary(), "tail", "--format", "debezium-json", "--skip", "ddl", loads.oltp_tables(), binlog]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        for record in map(json.loads, child.stdout or ()):
            records[record["topic"].partition(".")[2]] += 1
            rows += record["value"] is not None
    return records, rows


def _wait(kafka: Kafka, topics: list[str], process: Process, wanted: int) -> Progress:
    deadline = time.monotonic() + LIMIT_SECONDS
    while (records := kafka.count(*topics)) < wanted:
        process.check()
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {records} of {wanted} records reached Kafka")
        time.sleep(0.05)
    return Progress(records, time.monotonic(), cpu_seconds(process.pid))


def _start_debezium(lab: Lab, source: Server, kafka: Kafka, prefix: str) -> Process:
    settings = {
        "brokers": kafka.address,
        "file": loads.FILE,
        "gtids": SEEN_GTID,
        "name": prefix,
        "topic.prefix": prefix,
        "connector.class": "io.debezium.connector.mysql.MySqlConnector",
        "database.hostname": HOST,
        "database.port": source.root.port,
        "database.user": source.root.user,
        "database.password": source.root.password,
        "database.server.id": 4242,
        "database.include.list": "sbtest",
        "snapshot.mode": "recovery",
        "include.schema.changes": "false",
        "offset.storage.file.filename": lab.folder / f"{prefix}.offsets",
        "schema.history.internal": "io.debezium.relational.history.MemorySchemaHistory",
        "key.converter.schemas.enable": "false",
        "value.converter.schemas.enable": "false",
        # The relay sends no such headers.
        "extended.headers.enabled": "false",
        "max.batch.size": 8192,
        "max.queue.size": 32768,
        "poll.interval.ms": 10,
    }
    arguments = (f"{name}={value}" for name, value in settings.items())
    jars, main = java.debezium(), Path(__file__).with_name("DebeziumToKafka.java")
    return lab.spawn(java.command(jars, main, *arguments, heap="2g", options=["-XX:+UseParallelGC"]), prefix)
