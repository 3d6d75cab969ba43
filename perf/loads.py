"""The binlogs that are measured on, made once by a real MySQL and kept in the test cache."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from harness import cache, process, tools
from harness.endpoint import execute
from harness.lab import Lab
from harness.mysqld import Options
from harness.relay import Relay, Table
from harness.server import Server

VERSION = "8.4"
FILE = "binlog.000001"
# Debezium cannot start from an empty GTID set, so each source has also run this empty transaction.
SEEN_GTID = "00000000-0000-0000-0000-000000000001:1"
_BULK_SCRIPT = Path(__file__).with_name("bulk.sql")


@dataclass(frozen=True)
class Load:
    name: str
    binlog: Path
    # A binlog that creates the load's tables, if the load does not.
    tables: Path | None = None

    @property
    def files(self) -> list[Path]:
        return [self.tables, self.binlog] if self.tables else [self.binlog]

    @property
    def megabytes(self) -> float:
        return self.binlog.stat().st_size / 1e6


def both() -> list[Load]:
    return [Load("oltp", oltp(), oltp_tables()), Load("bulk", bulk())]


def oltp() -> Path:
    """115,000 small transactions over 20 tables: 460,000 rows."""
    return cache.entry("load-oltp", _write_oltp) / FILE


def _write_oltp(directory: Path) -> None:
    with Lab() as lab:
        server = lab.server(VERSION, options={"innodb-buffer-pool-size": "256M", "innodb-redo-log-capacity": "256M"})
        server.sql("CREATE DATABASE sbtest")
        shape = {"tables": 20, "table_size": 5000, "rand_seed": 42, "threads": 1}
        process.run(tools.sysbench(server.root, "sbtest", "prepare", "oltp_write_only", **shape))
        server.sql("RESET BINARY LOGS AND GTIDS")
        run = tools.sysbench(server.root, "sbtest", "run", "oltp_write_only", **shape, events=115_000, time=0)
        process.run(run, timeout=3600)
        server.rotate()
        shutil.copy(server.data / FILE, directory)


def oltp_tables() -> Path:
    """A binlog that only creates the tables of `oltp`, for readers that need their columns' names."""
    return cache.entry("load-oltp-tables", _write_oltp_tables) / FILE


def _write_oltp_tables(directory: Path) -> None:
    with Lab() as lab:
        server = lab.server(VERSION)
        server.sql("CREATE DATABASE sbtest")
        process.run(tools.sysbench(server.root, "sbtest", "prepare", "oltp_write_only", tables=20, table_size=0))
        server.rotate()
        shutil.copy(server.data / FILE, directory)


def bulk() -> Path:
    """Inserts and updates of 1,000 rows each in one table of 15 columns: 1,180,000 rows."""
    return cache.entry("load-bulk", _write_bulk) / FILE


def _write_bulk(directory: Path) -> None:
    with Lab() as lab:
        server = lab.server(VERSION, options={"innodb-buffer-pool-size": "256M", "innodb-redo-log-capacity": "256M"})
        with server.root.connect() as session:
            execute(session, _BULK_SCRIPT.read_text())
            for base in range(0, 885_000, 3000):
                steps = [(base, "ins"), (base + 1000, "ins"), (base + 2000, "ins"), (base, "upd")]
                execute(session, ";".join(f"SET @base = {first}; EXECUTE {name}" for first, name in steps))
        server.rotate()
        shutil.copy(server.data / FILE, directory)


def source(lab: Lab, binlog: Path, options: Options | None = None) -> Server:
    """A server whose first binlog file is `binlog`, and whose second is empty."""
    server = lab.server(VERSION, options=options, shared=False)
    server.stop()
    shutil.copy(binlog, server.data / FILE)
    server.start()
    return server


def source_with_tables(lab: Lab, load: Load) -> Server:
    """As `source`, for readers that ask the server for the tables' definitions."""
    server = source(lab, load.binlog)
    if load.tables:
        tools.replay(VERSION, tools.mysqlbinlog(VERSION, "--disable-log-bin", "--skip-gtids", load.tables), server.root)
    else:
        # Canal asks for them even if the binlog creates them.
        server.sql("SET sql_log_bin = 0;" + _BULK_SCRIPT.read_text())
    server.sql(f"SET gtid_next = '{SEEN_GTID}'; BEGIN; COMMIT")
    return server


def plain_url(server: Server) -> str:
    """Where a measurement is not about TLS, neither side uses it."""
    return f"{server.login.url}?ssl-mode=disabled"


def from_start(server: Server) -> list[str]:
    """The arguments for `tail` to fetch the server's whole binlog."""
    return ["--start", "earliest", "--no-follow", plain_url(server)]


def relay(lab: Lab, server: Server, subscriptions: dict[str, Table] | None = None, **settings: object) -> Relay:
    """A relay that has stored all of the server's binlog."""
    main = {"url": plain_url(server), "start": "earliest"}
    started = lab.idle_relay({"source": {"main": main}, "subscription": subscriptions or {"all": {}}, **settings})
    started.start(wait=False)
    started.wait_for_login()
    started.wait_for(server)
    return started


def discard(finished: Relay) -> None:
    finished.stop()
    shutil.rmtree(finished.data)
