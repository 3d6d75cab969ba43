"""Replays each format's changes by column name, and compares the result with SELECT."""

import base64
import datetime
import json
import struct
from decimal import Decimal
from typing import NamedTuple

from e2e import changes
from harness.endpoint import execute

MARKS = "replay_marks"
_INTEGERS = ("tinyint", "smallint", "mediumint", "int", "bigint", "year")
_GEOMETRY = ("geometry", "point", "linestring", "polygon", "multipoint", "geomcollection", "geometrycollection")
_BYTES = ("binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob", "vector", *_GEOMETRY)
_COLUMNS = f"""
    SELECT c.table_schema, c.table_name, column_name, data_type, numeric_scale, datetime_precision, column_type
    FROM information_schema.columns c
    WHERE c.table_schema NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema', '{MARKS}')
    ORDER BY ordinal_position"""
_TABLES = "SELECT table_schema, table_name FROM information_schema.tables WHERE table_type NOT IN ('VIEW', 'SEQUENCE')"


class Column(NamedTuple):
    kind: str
    scale: int
    digits: int


class Table(NamedTuple):
    columns: dict[str, Column]
    rows: list[dict]


class Change(NamedTuple):
    table: tuple[str, str]
    before: dict | None
    after: dict | None


class Recorder:
    """Runs statements in one session, and notes every table's rows after each."""

    def __init__(self, server):
        self.server = server
        self.session = server.root.connect()
        self._observer = server.root.connect(conv={}, use_unicode=False)
        self.steps = []
        execute(self._observer, f"CREATE DATABASE {MARKS}; CREATE TABLE {MARKS}.mark (n INT); SET time_zone = '+00:00'")

    def run(self, statement):
        execute(self.session, statement)
        # The row shows where in the changes this step ends.
        execute(self._observer, f"INSERT INTO {MARKS}.mark VALUES ({len(self.steps)})")
        self.steps.append((statement, self._snapshot()))

    def check(self):
        """Compares all three formats with every step, and returns how many rows changed."""
        self.session.close()
        self._observer.close()
        files = self.server.binlogs()
        messages = changes.flat(*files)
        ddl_steps, step = set(), 0
        for message in messages:
            step += message["database"] == MARKS and bool(message["data"])
            if message["isDdl"] and message["database"] != MARKS:
                ddl_steps.add(step)
        entries = changes.entries(changes.tail("--format", "canal-protobuf", *files))
        records = changes.lines(changes.tail("--format", "debezium-json", *files))
        self._replay(_of_records(records), ddl_steps, _from_debezium, _debezium_of)
        self._replay(_of_entries(entries), ddl_steps, _from_canal, _canal_of)
        return self._replay(_of_messages(messages), ddl_steps, _from_canal, _canal_of)

    def _replay(self, stream, ddl_steps, read, expect):
        def contents(table):
            return [{name: expect(table.columns[name], it) for name, it in row.items()} for row in table.rows]

        state, count = {}, 0
        for step, (statement, tables) in enumerate(self.steps):
            for change in stream:
                if change.table[0] == MARKS:
                    break
                count += 1
                if step not in ddl_steps and change.table in tables:
                    _apply(state[change.table], tables[change.table].columns, change, read)
            else:
                raise AssertionError(f"the changes end before {statement[:200]}")
            wanted = {name: contents(table) for name, table in tables.items()}
            for name in () if step in ddl_steps else wanted:
                wrong = [row for row in state[name] if state[name].count(row) != wanted[name].count(row)]
                missing = [row for row in wanted[name] if row not in state[name]]
                assert not wrong + missing, f"{read.__name__}: {statement[:300]}\n{_differences(wrong, missing)}"
            state = wanted
        return count

    def _snapshot(self):
        tables = {(db.decode(), table.decode()): {} for db, table in execute(self._observer, _TABLES)}
        for db, table, name, kind, scale, digits, _ in execute(self._observer, _COLUMNS):
            column = Column(kind.decode(), int(scale or 0), int(digits or 0))
            tables.get((db.decode(), table.decode()), {})[name.decode()] = column
        return {name: Table(columns, self._select(name, columns)) for name, columns in tables.items() if columns}

    def _select(self, table, columns):
        def forms(name, column):
            """A value as SELECT shows it, and as a number where that is another thing."""
            if column.kind in ("float", "double"):
                return f"NULL, {quote(name)} + 0e0"
            if column.kind in ("bit", "enum", "set"):
                return f"{quote(name)}, CAST({quote(name)} AS UNSIGNED)"
            return f"{quote(name)}, NULL"

        query = f"SELECT {', '.join(forms(*it) for it in columns.items())} FROM {'.'.join(map(quote, table))}"
        found = execute(self._observer, query)
        return [dict(zip(columns, zip(row[::2], row[1::2], strict=True), strict=True)) for row in found]


def quote(name):
    return "`" + name.replace("`", "``") + "`"


def _differences(ours, theirs):
    if not ours or not theirs:
        return f"replayed {ours!r:.600}\nselected {theirs!r:.600}"
    names = [name for name in theirs[0] if ours[0].get(name) != theirs[0][name]]
    return "\n".join(f"{name}: {ours[0].get(name)!r:.400} but SELECT gives {theirs[0][name]!r:.400}" for name in names)


def _apply(rows, columns, change, read):
    def typed(image):
        # Only the hidden period columns of a system-versioned table are not in information_schema.
        assert image.keys() - columns.keys() <= {"row_start", "row_end"}
        return {name: None if it is None else read(columns[name], it) for name, it in image.items() if name in columns}

    row = {}
    if change.before is not None:
        before = typed(change.before)
        found = [row for row in rows if all(row[name] == value for name, value in before.items())]
        assert found, f"{read.__name__}: no such row\n{_differences([before], rows)}"
        rows.remove(row := found[0])
    if change.after is not None:
        rows.append(row | typed(change.after))


def _of_messages(messages):
    for message in messages:
        table, keys = (message["database"], message["table"]), message["pkNames"]
        for index, row in enumerate(message["data"] or []):
            if message["type"] == "UPDATE":
                # With a minimal image `old` cannot say what a column was, so the key finds the row.
                known = {name: row[name] for name in keys} if keys else row
                yield Change(table, known | message["old"][index], row)
            else:
                yield Change(table, *((None, row) if message["type"] == "INSERT" else (row, None)))


def _of_entries(entries):
    for entry in entries:
        for row in entry.get("rows", []):
            images = [
                row.get(side) and {it["name"]: it.get("value") for it in row[side]} for side in ("before", "after")
            ]
            after = {} if entry["type"] == 2 and not images[1] else images[1]
            yield Change((entry["header"]["database"], entry["header"]["table"]), images[0], after)


def _of_records(records):
    moved = None
    for record in records:
        if (value := record["value"]) and "op" in value:
            place = (value["source"]["file"], value["source"]["pos"], value["source"]["row"])
            is_new_key = value["op"] == "c" and moved and moved[0] == place
            table = (value["source"]["db"], value["source"]["table"])
            yield Change(table, value["before"], moved[1] | value["after"] if is_new_key else value["after"])
            moved = (place, value["before"]) if value["op"] == "d" else None


def _real(column, number):
    return struct.unpack("f", struct.pack("f", float(number)))[0] if column.kind == "float" else float(number)


def _document(text):
    """Numbers by value, since each format has its own way to write a double."""
    return ("json", json.loads(text, strict=False, parse_int=lambda it: int(it) if len(it) < 20 else float(it)))


def _from_canal(column, text):
    if column.kind in ("float", "double"):
        return _real(column, text)
    if column.kind in (*_INTEGERS, "bit", "enum", "set", "decimal"):
        return Decimal(text)
    if column.kind == "json":
        return _document(text)
    return text.encode("latin-1") if column.kind in _BYTES else text


def _canal_of(column, forms):
    shown, number = forms
    if number is not None:
        return _from_canal(column, number.decode())
    return shown if shown is None or column.kind in _BYTES else _from_canal(column, shown.decode())


def _from_debezium(column, value):
    if column.kind in ("float", "double"):
        return _real(column, value)
    if column.kind == "decimal":
        return Decimal(f"{int.from_bytes(base64.b64decode(value), signed=True)}e-{column.scale}")
    if column.kind == "bit":
        return value if isinstance(value, bool) else int.from_bytes(base64.b64decode(value), "little")
    if column.kind in _GEOMETRY:
        return (value["srid"] or 0).to_bytes(4, "little") + base64.b64decode(value["wkb"])
    if column.kind == "json":
        return _without_fraction_zeros(_document(value))
    return base64.b64decode(value) if column.kind in _BYTES else value


def _debezium_of(column, forms):
    shown = forms[0]
    if shown is None or column.kind not in ("enum", "set", "date", "time", "datetime", "timestamp", "json"):
        return _canal_of(column, forms)
    text = shown.decode()
    if column.kind in ("enum", "set"):
        return text
    if column.kind == "json":
        return _without_fraction_zeros(_document(text))
    if column.kind == "time":
        hours, minutes, seconds = map(Decimal, text.lstrip("-").split(":"))
        return (hours * 3600 + minutes * 60 + seconds) * (-1_000_000 if text[0] == "-" else 1_000_000)
    try:
        since = datetime.datetime.fromisoformat(text) - datetime.datetime(1970, 1, 1)
    except ValueError:
        return None
    if column.kind == "timestamp":
        return text.replace(" ", "T") + "Z"
    unit = {"days": 1} if column.kind == "date" else {"microseconds": 1 if column.digits > 3 else 1000}
    return since // datetime.timedelta(**unit)


def _without_fraction_zeros(value):
    if isinstance(value, dict):
        return {key: _without_fraction_zeros(it) for key, it in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_fraction_zeros, value))
    is_time = isinstance(value, str) and value[-10:-9] == ":" and value[-7:-6] == "."
    return value.rstrip("0").rstrip(".") if is_time else value
