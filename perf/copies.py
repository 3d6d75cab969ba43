"""The first load of a PostgreSQL mirror beside pgloader, `verify` beside a snapshot, and the memory of `undo`."""

import contextlib
import functools
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from decimal import Decimal

from harness import debian, process
from harness.lab import Lab
from harness.ports import HOST
from harness.postgres import Postgres
from harness.process import Command
from harness.relay import Relay, binary
from harness.server import Server
from perf import loads, snapshot, usage
from perf.report import Comparison

UNDONE_TABLES = snapshot.TABLES[:2]
# Debian's pgloader cannot read MySQL 8's catalog.
_VERSION = "5.7"
_SETTINGS = {"shared_buffers": "1GB", "max_wal_size": "4GB"}


def measure(rounds: int) -> Iterator[Comparison]:
    load = Comparison("First load into PostgreSQL", "pgloader", "rows/s", 2)
    verify = Comparison("`verify` of that mirror", "its first load", "rows/s", 1)
    memory = Comparison("Peak memory of an undo of a million rows", "the goal", "MiB", 1, is_cost=True)
    count = len(snapshot.TABLES) * snapshot.TABLE_ROWS
    with Lab() as lab, contextlib.closing(Postgres(_SETTINGS)) as target:
        source = snapshot.sysbench_source(lab, snapshot.TABLE_ROWS, _VERSION)
        source.sql("CREATE USER loader IDENTIFIED BY 'loader'; GRANT ALL ON *.* TO loader")
        # The mirror creates no other indexes, so pgloader should not have to either.
        source.sql(";".join(f"DROP INDEX k_{name[-1]} ON sbtest.{name}" for name in snapshot.TABLES))
        for _ in range(rounds):
            theirs = _load_seconds(source, target, lambda: _pgloader(lab, source, target))
            relay = _idle_mirror(lab, source, target)
            ours = _load_seconds(source, target, functools.partial(snapshot.run_until_copied, relay))
            load.add(count / ours, count / theirs)
            start = time.monotonic()
            process.run([binary(), "verify", "-c", relay.config_file, "copy"], timeout=3600)
            verify.add(count / (time.monotonic() - start), count / ours)
            loads.discard(relay)
    yield from (load, verify)
    with Lab() as lab:
        memory.add(_undo_mebibytes(snapshot.sysbench_source(lab, snapshot.TABLE_ROWS)), snapshot.MEBIBYTES_MAX)
    yield memory


def _load_seconds(source: Server, target: Postgres, load: Callable[[], object]) -> float:
    target.reset()
    os.sync()
    start = time.monotonic()
    load()
    seconds = time.monotonic() - start
    for name in snapshot.TABLES:
        query = f"SELECT count(*) n, sum(k) k, sum(length(rtrim(c)) + ascii(pad)) c FROM sbtest.{name}"
        if [*map(Decimal, target.rows(query)[0])] != [*source.sql(query)[0]]:
            raise RuntimeError(f"{name} differs from the source's")
    return seconds


def _idle_mirror(lab: Lab, source: Server, target: Postgres) -> Relay:
    sink = {"type": "sql", "url": f"{target.url}?sslmode=disable", "mirror": True}
    subscription = {"snapshot": "initial", "include": r"sbtest\..*", "sink": sink}
    return lab.idle_relay(
        {"source": {"main": {"url": loads.plain_url(source)}}, "subscription": {"copy": subscription}}
    )


def _pgloader(lab: Lab, source: Server, target: Postgres) -> None:
    program = debian.unpack("pgloader", ["pgloader"]) / "bin/pgloader"
    urls = [f"mysql://loader:loader@{HOST}:{source.root.port}/sbtest", f"{target.url}?sslmode=disable"]
    # It runs out of its default heap.
    process.run(
        [program, "--dynamic-space-size", "8192", "--root-dir", lab.directory / "pgloader", *urls], timeout=3600
    )


def _undo_mebibytes(source: Server) -> float:
    """Checks that the SQL has a line for each row."""
    source.set_global(binlog_row_metadata="FULL")
    source.rotate()
    source.sql(";".join(f"DELETE FROM sbtest.{name}" for name in UNDONE_TABLES))
    command: Command = [binary(), "undo", "--from", "earliest", source.binlogs()[-1]]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as undo:
        peak, rows = 0.0, 0
        for line in undo.stdout or ():
            rows += line.startswith(b"INSERT INTO")
            # It cannot end before the last megabyte is read.
            if rows == (len(UNDONE_TABLES) * snapshot.TABLE_ROWS) * 9 // 10:
                peak = usage.peak_mebibytes(undo.pid)
    if rows != len(UNDONE_TABLES) * snapshot.TABLE_ROWS:
        raise RuntimeError(f"undo printed {rows} rows")
    return peak
