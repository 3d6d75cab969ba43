"""Snapshots of sysbench tables whose binlog is purged, beside dump tools and Debezium."""

import functools
import os
import shlex
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pymysql

from harness import debian, process, programs, tools
from harness.endpoint import execute
from harness.lab import Lab
from harness.ports import HOST
from harness.process import Command
from harness.relay import Relay, binary
from harness.server import Server
from perf import debezium, loads, rows, usage
from perf.report import Comparison
from perf.rows import Row

TABLES = [f"sbtest{number}" for number in range(1, 5)]
TABLE_ROWS = 500_000
MEBIBYTES_MAX = 256
_OPTIONS = {"innodb-buffer-pool-size": "1G", "loose-innodb-redo-log-capacity": "1G"}
_DEADLINE = 3600
# A target that never syncs is written back in bursts, which stall it and all else on that disk for a second or two.
_MEMORY = Path("/dev/shm")

# Copies the source into the target.
_Side = Callable[[Lab, Server, Server], object]


def measure(rounds: int) -> Iterator[Comparison]:
    work = "Snapshot into MySQL"
    dump = Comparison(work, "`mysqldump` piped into `mysql`", "s", 0.6, is_cost=True)
    parallel = Comparison(work, "mydumper, then myloader", "s", is_cost=True)
    memory = Comparison("Peak memory of that snapshot", "the goal", "MiB", 1, is_cost=True)
    lag = Comparison("Longest delay of a live change during it", "the goal", "s", 1, is_cost=True)
    thrift = Comparison("Snapshot to debezium-json", "Debezium", "rows/CPU-s", 20)
    with Lab() as lab:
        source = sysbench_source(lab, TABLE_ROWS)
        for _ in range(rounds):
            ours = _seconds(functools.partial(_mirror, memory=memory), source)
            dump.add(ours, _seconds(_mysqldump, source))
            parallel.add(ours, _seconds(_mydumper, source))
        yield from (dump, parallel, memory)

        expected = [Row(table, "I", key + 1) for table in TABLES for key in range(TABLE_ROWS)]
        tail: Command = [binary(), "tail", "--snapshot", "--no-follow", "--format", "debezium-json"]
        tail = [*tail, loads.plain_url(source)]
        rows.check("tail", debezium.printed_rows(tail), expected)
        for number in range(rounds):
            theirs = debezium.rows_per_cpu_second(lab, source, f"round{number}", expected, {"snapshot.mode": "initial"})
            thrift.add(len(expected) / usage.cpu_of(tail), theirs)
        yield thrift

        # It is first by name, so it is copied before the others.
        source.sql("CREATE TABLE sbtest.beat (id INT PRIMARY KEY, sent DOUBLE); INSERT INTO sbtest.beat VALUES (1, 0)")
        for _ in range(rounds):
            _seconds(functools.partial(_mirror_with_writer, lag=lag), source, _MEMORY)
        yield lag


def measure_size(rounds: int) -> Iterator[Comparison]:
    for work, make in (("ten times the rows", _tenfold_source), ("100 MB rows", _large_rows_source)):
        memory = Comparison(f"Peak memory of a snapshot of {work}", "the goal", "MiB", 1, is_cost=True)
        with Lab() as lab:
            source = make(lab)
            for _ in range(rounds):
                _seconds(functools.partial(_mirror, memory=memory), source)
        yield memory


def sysbench_source(lab: Lab, table_rows: int, version: str = loads.VERSION) -> Server:
    source = lab.server(version, options=_OPTIONS)
    source.sql("CREATE DATABASE sbtest")
    shape = {"tables": len(TABLES), "table_size": table_rows, "rand_seed": 42, "threads": 2}
    process.run(tools.sysbench(source.root, "sbtest", "prepare", "oltp_write_only", **shape), timeout=_DEADLINE)
    source.purge()
    return source


def _tenfold_source(lab: Lab) -> Server:
    return sysbench_source(lab, 10 * TABLE_ROWS)


def _large_rows_source(lab: Lab) -> Server:
    source = lab.server(loads.VERSION, options=_OPTIONS)
    source.sql("CREATE DATABASE sbtest; CREATE TABLE sbtest.files (id INT PRIMARY KEY, content LONGBLOB)")
    for key in range(6):
        source.sql(f"INSERT INTO sbtest.files VALUES ({key}, REPEAT(RANDOM_BYTES(1000), 100000))")
    source.purge()
    return source


def _seconds(side: _Side, source: Server, target_parent: Path | None = None) -> float:
    with Lab(parent=target_parent) as lab:
        target = lab.server(loads.VERSION, options=_OPTIONS)
        # Otherwise this side would wait for what the one before has written.
        os.sync()
        start = time.monotonic()
        side(lab, source, target)
        seconds = time.monotonic() - start
        tables = ", ".join(f"sbtest.{name}" for (name,) in source.sql("SHOW TABLES IN sbtest") if name != "beat")
        if target.sql(f"CHECKSUM TABLE {tables}") != source.sql(f"CHECKSUM TABLE {tables}"):
            raise RuntimeError(f"{side}: the target differs from the source")
        return seconds


def _mirror(lab: Lab, source: Server, target: Server, memory: Comparison | None = None) -> None:
    sink = {"type": "sql", "url": f"{target.root.url}?ssl-mode=disabled", "mirror": True}
    main, copy = {"url": loads.plain_url(source)}, {"snapshot": "initial", "sink": sink}
    relay = lab.idle_relay({"source": {"main": main}, "subscription": {"copy": copy}})
    run_until_copied(relay)
    if memory:
        memory.add(usage.peak_mebibytes(relay.process.pid), MEBIBYTES_MAX)


def run_until_copied(relay: Relay) -> None:
    relay.start()
    while "snapshot copy/sink: done" not in relay.log_text():
        relay.check()
        if "WARN" in (text := relay.log_text()):
            raise RuntimeError(text)
        time.sleep(0.1)


def _mirror_with_writer(lab: Lab, source: Server, target: Server, lag: Comparison) -> None:
    """The source stores the time in a row 20 times a second, and its age is read from the target as often."""
    ages: list[float] = []
    is_done = threading.Event()

    def probe() -> None:
        with source.root.connect() as writer, target.root.connect() as reader:
            while not is_done.wait(0.05):
                execute(writer, f"UPDATE sbtest.beat SET sent = {time.monotonic()}")
                try:
                    found = execute(reader, "SELECT sent FROM sbtest.beat")
                except pymysql.Error:
                    continue
                ages.extend(time.monotonic() - sent for (sent,) in found)

    thread = threading.Thread(target=probe)
    thread.start()
    try:
        _mirror(lab, source, target)
    finally:
        is_done.set()
        thread.join()
    lag.add(max(ages), 1)


def _login(server: Server) -> list[str]:
    return [f"--host={HOST}", f"--port={server.root.port}", "--user=root", f"--password={server.root.password}"]


def _mysqldump(_: Lab, source: Server, target: Server) -> None:
    directory, common = programs.of(loads.VERSION).client.parent, ["--no-defaults", "--ssl-mode=disabled"]
    options = ["--single-transaction", "--set-gtid-purged=OFF", "--databases", "sbtest"]
    dump = shlex.join([str(directory / "mysqldump"), *common, *_login(source), *options])
    load = shlex.join([str(directory / "mysql"), *common, *_login(target)])
    process.run(["bash", "-o", "pipefail", "-c", f"{dump} | {load}"], timeout=_DEADLINE)


@functools.cache
def _mydumper_prefix() -> Path:
    return debian.unpack("mydumper", ["mydumper"])


def _mydumper(lab: Lab, source: Server, target: Server) -> None:
    """With the target's binlog on, as it is for the other sides."""
    prefix, files = _mydumper_prefix(), lab.directory / "dump"
    plugins = ["env", *(f"MARIADB_PLUGIN_DIR={it}" for it in prefix.glob("lib/*/libmariadb3/plugin"))]
    dump: Command = [
        prefix / "bin/mydumper",
        *_login(source),
        "--database=sbtest",
        f"--outputdir={files}",
        "--no-locks",
    ]
    load: Command = [prefix / "bin/myloader", *_login(target), f"--directory={files}", "--enable-binlog"]
    for command in (dump, load):
        process.run([*plugins, *command], timeout=_DEADLINE)
