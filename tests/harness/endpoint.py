"""A login on a loopback port that speaks the MySQL protocol: a server, the relay or a proxy."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote

import pymysql
from pymysql.constants import CLIENT, ER

from harness.ports import HOST
from harness.wait import DEADLINE

Connection: TypeAlias = "pymysql.Connection[Any]"
Row = tuple[Any, ...]


class Position(NamedTuple):
    file: str
    offset: int


@dataclass(frozen=True)
class Endpoint:
    port: int
    user: str
    password: str = ""

    @property
    def url(self) -> str:
        return f"mysql://{quote(self.user, safe='')}:{quote(self.password, safe='')}@{HOST}:{self.port}"

    @property
    def client_options(self) -> list[str]:
        """The login as options of mysql and mysqlbinlog."""
        return [f"--host={HOST}", f"--port={self.port}", f"--user={self.user}", f"--password={self.password}"]

    def connect(self, **options: Any) -> Connection:
        """A plain-text connection in autocommit mode. `options` go to PyMySQL."""
        defaults: dict[str, Any] = {
            "autocommit": True,
            "client_flag": CLIENT.MULTI_STATEMENTS,
            "read_timeout": DEADLINE,
            "ssl_disabled": True,
        }
        return pymysql.connect(host=HOST, port=self.port, user=self.user, password=self.password, **defaults | options)

    def sql(self, statements: str) -> list[Row]:
        """Runs statements in a session of their own and returns the rows of the last one."""
        with self.connect() as connection:
            return execute(connection, statements)

    def position(self) -> Position:
        """The end of the binlog."""
        with self.connect() as connection:
            try:
                rows = execute(connection, "SHOW MASTER STATUS")
            except pymysql.ProgrammingError as error:
                if error.args[0] != ER.PARSE_ERROR:
                    raise
                rows = execute(connection, "SHOW BINARY LOG STATUS")
        return Position(rows[0][0], int(rows[0][1])) if rows else Position("", 0)

    def logs(self) -> dict[str, int]:
        """The size of each binlog file, oldest first."""
        return {name: int(size) for name, size, *_ in self.sql("SHOW BINARY LOGS")}


def execute(connection: Connection, statements: str) -> list[Row]:
    """Runs statements and returns the rows of the last one."""
    with connection.cursor() as cursor:
        cursor.execute(statements.strip())
        rows = cursor.fetchall()
        while cursor.nextset():
            rows = cursor.fetchall()
    return list(rows)
