"""A throw-away MySQL or MariaDB server."""

import re
import shutil
from pathlib import Path
from typing import Any

import pymysql

from harness import mysqld, ports, programs, seccomp
from harness.endpoint import Endpoint, Position, Row
from harness.process import Process
from harness.wait import until

_SYSTEM_DATABASES = "('mysql', 'sys', 'information_schema', 'performance_schema')"
_GTID_MODES = ("OFF", "OFF_PERMISSIVE", "ON_PERMISSIVE", "ON")


class Server:
    """A server with its files in `directory`, which logs rows with GTIDs unless `options` say otherwise.

    `root` is the login for queries and `login` the one for replication.
    """

    def __init__(
        self, version: str, directory: Path, options: mysqld.Options | None = None, *, syncs: bool = False
    ) -> None:
        self.version = version
        self._syncs = syncs
        self.is_mariadb = version == programs.MARIADB
        self.directory = directory
        self.data = directory / "data"
        self.log = directory / "error.log"
        self._reserved_port = ports.reserve()
        self.port = int((options or {}).get("port", self._reserved_port))
        self.root = Endpoint(self.port, "root")
        self.login = Endpoint(self.port, mysqld.USER, mysqld.PASSWORD)
        self._options = {"port": self.port, "server-id": self.port, **(options or {})}
        self._globals: dict[str, str | int] = {}
        self._original_globals: dict[str, Any] = {}
        self._process: Process | None = None
        shutil.copytree(mysqld.template(version), self.data)

    def __repr__(self) -> str:
        return f"server {self.version} on port {self.port}"

    def start(self) -> None:
        """Starts the server, or starts it again, and waits until it answers."""
        # No option turns off every sync, and those of DDL would take most of a test's time.
        never_sync = None if self._syncs else seccomp.answer(seccomp.SYNC_CALLS, 0)
        self._process = Process(
            mysqld.command(self.version, self.data, self._options), self.log, before_exec=never_sync
        )
        until(self._answers, f"{self} to start")
        self._assign(self._globals)

    def stop(self) -> None:
        """Shuts down cleanly, which ends the binlog with a STOP event. `kill` is much faster."""
        self.process.terminate()

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def close(self) -> None:
        """Kills the server and deletes its files."""
        self.kill()
        shutil.rmtree(self.directory)
        ports.release(self._reserved_port)

    @property
    def process(self) -> Process:
        if not self._process:
            raise RuntimeError(f"{self} was never started")
        return self._process

    def sql(self, statements: str) -> list[Row]:
        """Runs statements as root in a session of their own and returns the rows of the last one."""
        return self.root.sql(statements)

    def value(self, query: str) -> Any:
        return self.sql(query)[0][0]

    def set_global(self, **variables: str | int) -> None:
        """Sets global variables until the next `reset`, also across restarts."""
        for name in variables.keys() - self._original_globals.keys():
            self._original_globals[name] = self.value(f"SELECT @@GLOBAL.{name}")
        self._globals |= variables
        self._assign(variables)

    def position(self) -> Position:
        return self.root.position()

    def rotate(self) -> None:
        self.sql("FLUSH LOCAL BINARY LOGS")
        if self.is_mariadb:
            # It appends a checkpoint event in the background. Until then the log's end moves by itself.
            file = self.position().file
            checkpoint = ("Binlog_checkpoint", file)
            events = f"SHOW BINLOG EVENTS IN '{file}'"
            until(lambda: checkpoint in [(row[2], row[5]) for row in self.sql(events)], "a binlog checkpoint")

    def purge(self) -> None:
        """Leaves only a new, empty binlog file."""
        self.rotate()
        statement = f"PURGE BINARY LOGS TO '{self.position().file}'"
        until(lambda: self.sql(statement) == [] and len(self.root.logs()) == 1, "the purge")

    def next_second(self) -> int:
        """Waits until events get a later timestamp than all before, and returns it."""
        now: int = self.value("SELECT UNIX_TIMESTAMP()")
        until(lambda: self.value("SELECT UNIX_TIMESTAMP()") > now, "the next second")
        return now + 1

    def binlogs(self) -> list[Path]:
        """The binlog files, oldest first."""
        return [self.data / name for name in self.root.logs()]

    def gtids(self) -> str:
        """The executed GTID set, or MariaDB's GTID position."""
        query = "SELECT @@gtid_current_pos" if self.is_mariadb else "SELECT @@GLOBAL.gtid_executed"
        return str(self.value(query)).replace("\n", "")

    def contents(self, pattern: str = ".*") -> dict[str, list[Row]]:
        """The sorted rows of every user table whose `db.table` matches `pattern`."""
        tables = self.sql(
            "SELECT table_schema, table_name FROM information_schema.tables "
            f"WHERE table_type = 'BASE TABLE' AND table_schema NOT IN {_SYSTEM_DATABASES}"
        )
        return {
            f"{db}.{table}": sorted(self.sql(f"SELECT * FROM {_quote(db)}.{_quote(table)}"), key=repr)
            for db, table in tables
            if re.fullmatch(pattern, f"{db}.{table}")
        }

    def dialect(self, statement: str) -> str:
        """Puts a replication statement, written as for 8.4, in this version's words."""
        if self.version in ("8.4", "9.6"):
            return statement
        for new, old in (
            ("CHANGE REPLICATION SOURCE", "CHANGE MASTER"),
            ("RESET BINARY LOGS AND GTIDS", "RESET MASTER"),
            (r"\bREPLICA\b", "SLAVE"),
            (r"(\b|(?<=GET_))SOURCE_", "MASTER_"),
        ):
            statement = re.sub(new, old, statement)
        return statement

    def reset(self, *, gtids: bool = True) -> None:
        """Returns to no data, no replication and an empty binlog. MariaDB always has GTIDs."""
        self.sql(self.dialect("STOP REPLICA; RESET REPLICA ALL"))
        self._assign(self._original_globals)
        self._globals.clear()
        self._original_globals.clear()
        databases = f"SELECT schema_name FROM information_schema.schemata WHERE schema_name NOT IN {_SYSTEM_DATABASES}"
        users = f"SELECT user FROM mysql.user WHERE host = '%' AND user <> '{mysqld.USER}'"
        statements = [
            "SET sql_log_bin = 0, foreign_key_checks = 0",
            *(f"DROP DATABASE {_quote(name)}" for (name,) in self.sql(databases)),
            *(f"DROP USER {_quote(name)}" for (name,) in self.sql(users)),
            *self._steps_to_gtid_mode(gtids),
            self.dialect("RESET BINARY LOGS AND GTIDS"),
        ]
        if self.is_mariadb:
            statements.append("SET GLOBAL gtid_slave_pos = ''")
        else:
            self._options |= dict.fromkeys(("gtid-mode", "enforce-gtid-consistency"), "ON" if gtids else "OFF")
        self.sql(";".join(statements))

    def _assign(self, variables: mysqld.Options) -> None:
        for name, value in variables.items():
            self.sql(f"SET GLOBAL {name} = {value!r}")

    def _steps_to_gtid_mode(self, on: bool) -> list[str]:
        if self.is_mariadb or self.value("SELECT @@gtid_mode") == ("ON" if on else "OFF"):
            return []
        steps = [f"SET GLOBAL gtid_mode = {mode}" for mode in (_GTID_MODES if on else reversed(_GTID_MODES))]
        consistency = "SET GLOBAL enforce_gtid_consistency ="
        return [f"{consistency} ON", *steps] if on else [*steps, f"{consistency} OFF"]

    def _answers(self) -> bool:
        self.process.check()
        try:
            self.root.connect().close()
        except pymysql.OperationalError:
            return False
        return True


def _quote(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"
