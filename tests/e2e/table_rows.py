"""Seeded rows for any table, and a common form for what SELECT and `binrelay tail` say of them."""

import json
import random
from collections import Counter
from decimal import Decimal
from typing import Any

from e2e.definitions import Column
from e2e.random_ddl import quote
from harness.endpoint import Connection, execute

Rows = Counter[tuple[tuple[str, Any], ...]]

_LITERALS = {
    "date": ("'2024-02-29'", "'1000-01-01'"),
    "time": ("'-838:00:00.125'", "'01:02:03'"),
    "datetime": ("'9999-12-31 23:59:58.000006'", "'2001-02-03 04:05:06'"),
    "timestamp": ("'2024-02-29 13:04:05.25'", "'1970-01-02 00:00:00'"),
    "year": ("1901", "2155"),
    "enum": ("1", "2", "3"),
    "set": ("0", "2", "3"),
    "json": ("""'{"é": [1, null]}'""", "'7'"),
    "point": ("POINT(1, 2)",),
    "vector": ("STRING_TO_VECTOR('[1, -2]')",),
    "uuid": ("'123e4567-e89b-12d3-a456-426655440000'",),
    "inet4": ("'10.0.0.0'",),
    "inet6": ("'2001:db8::'",),
}
# The server clamps and cuts these to fit, which reaches each type's extremes.
_NUMBERS = ("-99999999999999999999", "99999999999999999999", "0", "200", "-3.25", "41")
_STRINGS = ("'plain'", "'é'", "'Жук'", "'订单 '", "''", "REPEAT('x', 300)")
_ORDINALS = ("enum", "set", "bit")
_FLOATS = ("float", "double")


def _is_number(column: Column) -> bool:
    return (column.kind.endswith("int") and column.kind != "point") or column.kind in ("decimal", "year", *_ORDINALS)


def _is_bytes(column: Column) -> bool:
    return column.kind.endswith(("blob", "binary", "point", "vector"))


def _literal(chance: random.Random, column: Column) -> str:
    if column.nullable and chance.random() < 0.1:
        return "NULL"
    is_numeric = _is_number(column) or column.kind in _FLOATS
    return chance.choice(_LITERALS.get(column.kind, _NUMBERS if is_numeric else _STRINGS))


def write(connection: Connection, chance: random.Random, table: str, columns: list[Column]) -> None:
    """`columns` must not be generated ones."""
    names = ", ".join(quote(column.name) for column in columns)
    rows = ", ".join(f"({', '.join(_literal(chance, column) for column in columns)})" for _ in range(3))
    execute(connection, f"INSERT IGNORE INTO {table} ({names}) VALUES {rows}")
    for column in chance.sample(columns, min(1, len(columns))):
        execute(connection, f"UPDATE IGNORE {table} SET {quote(column.name)} = {_literal(chance, column)} LIMIT 2")
    if chance.random() < 0.3:
        execute(connection, f"DELETE FROM {table} LIMIT 1")


def _comparable(column: Column, text: str | None) -> Any:
    if text is None:
        return None
    if column.kind in _FLOATS:
        return f"{float(text):.4e}"
    return Decimal(text) if _is_number(column) else json.loads(text) if column.kind == "json" else text


def _row(columns: list[Column], values: dict[str, str | None]) -> tuple[tuple[str, Any], ...]:
    row = ((it.name, _comparable(it, values[it.name])) for it in columns)
    return tuple((name, json.dumps(value) if isinstance(value, dict) else value) for name, value in row)


def selected(connection: Connection, table: str, columns: list[Column]) -> Rows:
    def expression(column: Column) -> str:
        name = quote(column.name) + (" + 0" if column.kind in _ORDINALS else "")
        return f"CAST({name} AS BINARY)" if _is_bytes(column) else f"CAST({name} AS CHAR CHARACTER SET utf8mb4)"

    rows = execute(connection, f"SELECT {', '.join(map(expression, columns))} FROM {table}")
    texts = ([it.decode("latin-1") if isinstance(it, bytes) else it for it in row] for row in rows)
    return Counter(_row(columns, dict(zip((it.name for it in columns), row, strict=True))) for row in texts)


def replayed(messages: list[dict[str, Any]], columns: list[Column]) -> Rows:
    """What Canal's flat messages leave in a table that was empty."""
    rows: Rows = Counter()

    def count(values: dict[str, Any], change: int) -> None:
        assert [name for name in values if name not in ("row_start", "row_end")] == [it.name for it in columns]
        # A system-versioned table also holds old versions, which SELECT does not show.
        if values.get("row_end", "2038") >= "2038":
            rows[_row(columns, values)] += change

    for message in messages:
        for index, values in enumerate(message["data"]):
            if message["type"] == "UPDATE":
                count(values | message["old"][index], -1)
            count(values, -1 if message["type"] == "DELETE" else 1)
    return Counter({row: number for row, number in rows.items() if number})
