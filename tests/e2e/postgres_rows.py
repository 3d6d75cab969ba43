"""Compares a PostgreSQL mirror with its source, by SELECT on both sides."""

import datetime
import hashlib
import json
from collections import Counter
from decimal import Decimal

from e2e import operating
from e2e.sql_targets import quote, wait_for
from harness.wait import until

_NUMBERS = ("smallint", "integer", "bigint", "numeric")
_COLUMNS = """
    SELECT c.table_schema, c.table_name, column_name, character_set_name, generation_expression
    FROM information_schema.columns c JOIN information_schema.tables t
      ON (BINARY t.table_schema, BINARY t.table_name) = (BINARY c.table_schema, BINARY c.table_name)
    WHERE table_type IN ('BASE TABLE', 'SYSTEM VERSIONED')
      AND c.table_schema NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema')
      AND t.table_schema NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema')
    ORDER BY ordinal_position
"""
_MIRRORED = """
    SELECT table_schema, table_name, column_name, data_type FROM information_schema.columns
    WHERE table_schema NOT IN ('pg_catalog', 'information_schema') AND table_name NOT LIKE 'binrelay%'
"""


def stable_name(name, prefix=""):
    """The manual's form of a name that PostgreSQL cannot hold."""
    stem = (prefix + name).encode()[:54].decode(errors="ignore")
    return f"{stem}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _name(name):
    return stable_name(name) if len(name.encode()) > 63 else name


def _quote(name):
    return '"' + name.replace('"', '""') + '"'


def _moment(text):
    try:
        return datetime.datetime.fromisoformat(text.removesuffix("+00"))
    except ValueError:
        return None


def _readers(kind, charset):
    """The expressions for the source and the mirror, and what makes their texts comparable."""
    if kind == "bytea":
        text = charset not in (None, "binary")
        return "HEX(CONVERT({} USING utf8mb4))" if text else "HEX({})", "encode({}, 'hex')", str.lower
    if kind == "bit":
        return "BIN({})", "{}", lambda text: int(text, 2)
    if kind in ("real", "double precision"):
        return "{} + 0e0", "{}::float8", float
    if kind == "interval":
        return "TIME_TO_SEC({0}) DIV 1 + SIGN({0}) * MICROSECOND({0}) * 0.000001", "extract(epoch FROM {})", Decimal
    if kind == "date" or kind.startswith("timestamp"):
        return "{}", "{}", _moment
    if kind == "jsonb":
        return "{}", "{}", lambda text: json.dumps(json.loads(text, parse_int=float, strict=False), sort_keys=True)
    return ("{} + 0", "{}", Decimal) if kind in _NUMBERS else ("CONVERT({} USING utf8mb4)", "{}", str)


def both_sides(source, postgres, wanted):
    """For each side, the rows of each table."""
    tables, mirrored, expected, found = {}, {}, {}, {}
    for database, table, column, charset, expression in source.sql(_COLUMNS):
        if wanted(f"{database}.{table}") and expression not in ("ROW START", "ROW END"):
            tables.setdefault((database, table), {})[column] = charset
    for schema, table, column, kind in postgres.rows(_MIRRORED):
        mirrored.setdefault((schema, table), {})[column] = kind
    assert {(_name(database), _name(table)): set(map(_name, it)) for (database, table), it in tables.items()} == {
        name: set(columns) for name, columns in mirrored.items()
    }
    queries = []
    with source.root.connect(conv={}, use_unicode=False) as session, session.cursor() as cursor:
        cursor.execute("SET time_zone = '+00:00', sql_mode = 'ALLOW_INVALID_DATES'")
        for (database, table), columns in tables.items():
            kinds = mirrored[_name(database), _name(table)]
            readers = {name: _readers(kinds[_name(name)], charset) for name, charset in columns.items()}
            values = ", ".join(it[0].format(quote(name)) for name, it in readers.items())
            cursor.execute(f"SELECT {values} FROM {quote(database)}.{quote(table)}")
            rows = [[it and it.decode() if it != b"" else "" for it in row] for row in cursor.fetchall()]
            expected[database, table] = (readers, rows)
            values = ", ".join(f"({it[1].format(_quote(_name(name)))})::text" for name, it in readers.items())
            name = f"{_quote(_name(database))}.{_quote(_name(table))}"
            queries.append(f"SELECT coalesce(json_agg(ARRAY[{values}]), '[]')::jsonb FROM {name};")

    def comparable(readers, rows):
        converters = [it[2] for it in readers.values()]
        return Counter(
            tuple(None if it is None else f(it) for f, it in zip(converters, row, strict=True)) for row in rows
        )

    lines = postgres.sql("".join(queries)).split("\n") if queries else []
    for (name, (readers, rows)), line in zip(list(expected.items()), lines, strict=True):
        expected[name], found[name] = comparable(readers, rows), comparable(readers, json.loads(line))
    return expected, found


def wait_until_settled(relay, source, postgres):
    """The mirror has every change, and no table is still to be copied."""

    def is_settled():
        wait_for(relay, source, postgres)
        (helper,) = postgres.rows("SELECT tablename FROM pg_tables WHERE tablename LIKE 'binrelay_outdated%'")[0]
        marks = postgres.rows(f"SELECT * FROM {helper}")
        return not marks and all(it["state"] == "done" for it in operating.subscription(relay, "copy")["snapshots"])

    until(is_settled, "the mirror's copies")


def assert_same(relay, source, postgres, wanted=lambda name: True):
    wait_until_settled(relay, source, postgres)
    expected, found = both_sides(source, postgres, wanted)
    for name, rows in expected.items():
        assert (list(rows - found[name])[:3], list(found[name] - rows)[:3]) == ([], []), name
    return sum(rows.total() for rows in expected.values())
