"""Table definitions as a server's information_schema and as `binrelay schema show` give them."""

import re
import subprocess
from collections import defaultdict
from typing import NamedTuple

from harness.endpoint import Connection, Position, execute
from harness.relay import Relay, binary

_USER_DATABASE = "NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema')"
_BINARY_KINDS = {"char": "binary", "varchar": "varbinary"}


class Column(NamedTuple):
    name: str
    type: str
    charset: str
    nullable: bool
    keys: frozenset[str]

    @property
    def kind(self) -> str:
        return re.split("[ (]", self.type)[0]


Tables = dict[str, list[Column]]


def of_server(connection: Connection) -> Tables:
    keys = defaultdict(set)
    for database, table, column, key in execute(
        connection,
        "SELECT table_schema, table_name, column_name, index_name FROM information_schema.statistics "
        f"WHERE non_unique = 0 AND table_schema {_USER_DATABASE}",
    ):
        keys[database, table, column].add(key)
    tables = defaultdict(list)
    for database, table, name, type_, charset, nullable in execute(
        connection,
        "SELECT table_schema, table_name, column_name, column_type, character_set_name, is_nullable "
        f"FROM information_schema.columns WHERE table_schema {_USER_DATABASE} ORDER BY ordinal_position",
    ):
        column = Column(name, type_, charset or "", nullable == "YES", frozenset(keys[database, table, name]))
        tables[f"{database}.{table}"].append(_plain(column))
    return dict(tables)


def schema(relay: Relay, verb: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = [str(binary()), "schema", verb, "-c", str(relay.config_file), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=90)


def of_relay(relay: Relay, at: Position | None = None) -> Tables:
    """Tables that it does not know are left out."""
    shown = schema(relay, "show", *(["--at", f"{at.file}:{at.offset}"] if at else []))
    assert shown.returncode in (0, 1), shown.stderr
    tables = defaultdict(list)
    for line in shown.stdout.splitlines():
        table, name, type_, charset, nullable, keys = line.split("\t")
        # MariaDB shows no implicit period columns.
        if not table.startswith("mysql.") and name not in ("row_start", "row_end"):
            column = Column(name, type_, charset, nullable == "null", frozenset(keys.split(",")) - {""})
            tables[table].append(_plain(column))
    return dict(tables)


def _plain(column: Column) -> Column:
    """Removes the differences in how versions print one and the same type."""
    type_ = re.sub(r" /\*.*\*/", "", column.type)
    type_ = re.sub(r"^(\w*int|year)\(\d+\)", r"\1", type_)
    type_ = re.sub(r"^(char|binary|bit)$", r"\1(1)", type_)
    type_ = re.sub(r"^decimal(?:\((\d+)\))?(?= |$)", lambda found: f"decimal({found[1] or 10},0)", type_)
    charset = {"utf8": "utf8mb3"}.get(column.charset, column.charset)
    if charset == "binary":
        kind = _BINARY_KINDS.get(column.kind, column.kind.replace("text", "blob"))
        type_, charset = kind + type_.removeprefix(column.kind), ""
    # CONVERT TO between wide and narrow character sets can garble labels on the server.
    if column.kind in ("enum", "set"):
        type_ = column.kind
    return column._replace(type=type_, charset=charset)
