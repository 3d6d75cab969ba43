"""Rows into MySQL through the `sql` sink, beside a native replica with its default parallel appliers."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pymysql

from harness import cache, process, tools
from harness.endpoint import Position
from harness.lab import FIRST_POSITION, Lab
from harness.server import Server
from harness.wait import until
from perf import loads, usage
from perf.report import Comparison

TRANSACTIONS = 115_000
ROWS_IN_A_TRANSACTION = 4
_SHAPE = {"tables": 20, "table_size": 5000, "rand_seed": 42, "threads": 1}
_OPTIONS = {"innodb-buffer-pool-size": "256M", "innodb-redo-log-capacity": "256M"}
_DEADLINE = 1800


def measure(rounds: int, transactions: int = TRANSACTIONS) -> Iterator[Comparison]:
    directory = cache.entry(f"load-oltp-with-rows-{transactions}", lambda directory: _write(directory, transactions))
    load = loads.Load("oltp", directory / loads.FILE, directory / "rows")
    rows, peer = transactions * ROWS_IN_A_TRANSACTION, "a replica with 4 appliers"
    speed = Comparison("`sql` sink into MySQL, oltp", peer, "rows/s", 1)
    thrift = Comparison("`sql` sink into MySQL, oltp, the target alone", peer, "rows/CPU-s")
    with Lab() as lab:
        source = loads.source_with_tables(lab, load)
        for _ in range(rounds):
            ours, theirs = (_on_new_target(side, source, directory) for side in (_sink, _replica))
            speed.add(rows / ours[0], rows / theirs[0])
            thrift.add(rows / ours[1], rows / theirs[1])
    yield from (speed, thrift)


def _write(directory: Path, transactions: int) -> None:
    """The load of `loads.oltp`, with a binlog of the rows before it and the source's checksums after."""
    with Lab() as lab:
        server = lab.server(loads.VERSION, options=_OPTIONS)
        server.sql("CREATE DATABASE sbtest")
        process.run(tools.sysbench(server.root, "sbtest", "prepare", "oltp_write_only", **_SHAPE))
        server.rotate()
        shutil.copy(server.data / loads.FILE, directory / "rows")
        server.sql("RESET BINARY LOGS AND GTIDS")
        run = tools.sysbench(server.root, "sbtest", "run", "oltp_write_only", **_SHAPE, events=transactions, time=0)
        process.run(run, timeout=3600)
        server.rotate()
        shutil.copy(server.data / loads.FILE, directory)
        (directory / "checksums").write_text(json.dumps(_checksums(server)))


def _checksums(server: Server) -> dict[str, int]:
    tables = ", ".join(f"sbtest.sbtest{number + 1}" for number in range(_SHAPE["tables"]))
    return dict(server.sql(f"CHECKSUM TABLE {tables}"))


# Fetches the binlog, and gives the work of applying it.
_Side = Callable[[Lab, Server, Server], Callable[[], object]]


def _on_new_target(side: _Side, source: Server, directory: Path) -> tuple[float, float]:
    """The time that passes, and the target's CPU time."""
    with Lab() as lab:
        target = lab.server(loads.VERSION, options=_OPTIONS)
        script = tools.mysqlbinlog(loads.VERSION, "--disable-log-bin", "--skip-gtids", directory / "rows")
        tools.replay(loads.VERSION, script, target.root)
        apply = side(lab, source, target)
        start, start_cpu = time.monotonic(), usage.cpu_seconds(target.process.pid)
        apply()
        cost = time.monotonic() - start, usage.cpu_seconds(target.process.pid) - start_cpu
        if _checksums(target) != json.loads((directory / "checksums").read_text()):
            raise RuntimeError(f"{side.__name__}: the target differs from the source")
        return cost


def _sink(lab: Lab, source: Server, target: Server) -> Callable[[], object]:
    relay, end = loads.relay(lab, source), source.position()
    relay.stop()
    sink = {"type": "sql", "url": f"{target.root.url}?ssl-mode=disabled", "mirror": True}
    relay.config["subscription"] = {"copy": {"start": "earliest", "sink": sink}}

    def has_arrived() -> bool:
        relay.check()
        try:
            stored = target.sql("SELECT binlog_file, binlog_offset FROM binrelay.binrelay_positions WHERE revision")
        except pymysql.Error:
            return False
        return any(Position(*row) >= end for row in stored)

    def apply() -> None:
        relay.start()
        until(has_arrived, "the sink to apply the load", _DEADLINE)

    return apply


def _replica(lab: Lab, source: Server, target: Server) -> Callable[[], object]:
    replica, end, login = lab.idle_replica(target), source.position(), source.login
    replica.control(f"""
        CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {login.port},
            SOURCE_USER = '{login.user}', SOURCE_PASSWORD = '{login.password}', GET_SOURCE_PUBLIC_KEY = 1,
            SOURCE_LOG_FILE = '{FIRST_POSITION.file}', SOURCE_LOG_POS = {FIRST_POSITION.offset};
        START REPLICA IO_THREAD
    """)

    def has_reached(file: str, offset: str) -> bool:
        status = replica.check()
        return Position(status[file], status[offset]) >= end

    until(lambda: has_reached("Source_Log_File", "Read_Source_Log_Pos"), "the replica to fetch the load", _DEADLINE)

    def apply() -> None:
        replica.control("START REPLICA SQL_THREAD")
        until(lambda: has_reached("Relay_Source_Log_File", "Exec_Source_Log_Pos"), "the replica to apply it", _DEADLINE)

    return apply
