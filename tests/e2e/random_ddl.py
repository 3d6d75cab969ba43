"""Seeded DDL in many spellings. Some of it is invalid: the server decides, and logs only what it ran."""

import random
from collections.abc import Callable, Sequence

DATABASES = ("d1", "d2")
_TABLES = ("t", "T", "u", "date_begin", "订单")
_COLUMNS = ("a", "b", "c", "d", "e", "f", "period", "first", "comment", "x`y", "名", "to commit", "a_2")
_INDEXES = ("i", "j", "a", "a_2", "b", "c")
_CHARSETS = ("latin1", "utf8mb4", "utf8", "gbk", "utf16", "cp1251", "ascii")
_COLLATIONS = ("latin1_bin", "utf8mb4_bin", "gbk_bin", "utf8_general_ci", "ucs2_bin")
_NUMBERS = (
    *("TINYINT", "SMALLINT(4)", "MEDIUMINT", "INT", "integer", "BIGINT", "INT1", "INT3", "INT8", "MIDDLEINT"),
    *("DECIMAL", "DEC(7)", "NUMERIC(12,3)", "FIXED(5,1)", "FLOAT", "FLOAT(30)", "FLOAT(7,2)", "REAL", "FLOAT8"),
    "DOUBLE PRECISION",
)
_TEXTS = (
    *("CHAR", "CHAR(5)", "CHARACTER(70)", "VARCHAR(9)", "CHAR VARYING(300)", "TINYTEXT", "TEXT", "TEXT(100)"),
    *("TEXT(20000)", "MEDIUMTEXT", "LONG", "LONG VARCHAR", "LONGTEXT", "ENUM('x','it''s','y ')", "SET('p','q')"),
)
_OTHERS = (
    *("BOOL", "SERIAL", "BIT", "BIT(12)", "DATE", "TIME", "TIME(3)", "DATETIME", "DATETIME(6)", "YEAR", "JSON"),
    *("TIMESTAMP NULL", "TIMESTAMP(2) NULL DEFAULT NOW(2) ON UPDATE NOW(2)", "BINARY(3)", "VARBINARY(20)", "BLOB"),
    *("BLOB(10)", "BLOB(70000)", "LONG VARBINARY", "CHAR(2) BYTE", "NCHAR(3)", "NATIONAL VARCHAR(4)", "POINT"),
    *("INT AS (1 + 1) VIRTUAL", "INT GENERATED ALWAYS AS (7) STORED", "INT DEFAULT -1", "BIT(2) DEFAULT b'10'"),
    "VARCHAR(9) DEFAULT _latin1'a,)' 'b'",
)
_MARIADB_TYPES = ("UUID", "INET4", "INET6", "VARCHAR(200) COMPRESSED", "TEXT COMPRESSED", "INT DEFAULT abs(-1)")


def quote(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


class Author:
    """Writes statements for a server of `version`."""

    def __init__(self, chance: random.Random, version: str, mariadb: bool) -> None:
        self._chance = chance
        self._version = version
        self._mariadb = mariadb
        self._existing: Sequence[str] = ()
        self._columns: Sequence[str] = ()

    def statement(self, tables: dict[str, list[str]]) -> str:
        """`tables` has the columns of each table, under its quoted name."""
        self._existing = sorted(tables) or [self._new_table()]
        table = self._pick(*self._existing)
        self._columns = tables.get(table, _COLUMNS)
        writers: list[tuple[int, Callable[[], str]]] = [
            (30 if len(tables) < 3 else 4, self._create),
            (40, lambda: f"ALTER TABLE {table} {self._several(self._clause, 4)}"),
            (2, lambda: f"CREATE TABLE {self._maybe('IF NOT EXISTS')} {self._new_table()} LIKE {table}"),
            (1, lambda: f"CREATE TABLE {self._new_table()} AS SELECT * FROM {table} LIMIT 0"),
            (1, lambda: f"RENAME TABLE {table} TO {self._new_table()}"),
            (2, lambda: self._swap(table, self._pick(*self._existing))),
            (3, lambda: f"DROP TABLE IF EXISTS {table}, {self._new_table()}"),
            (2, lambda: f"CREATE {self._maybe('UNIQUE')} INDEX {self._pick(*_INDEXES)} ON {table} {self._parts()}"),
            (2, lambda: f"DROP INDEX {self._pick('`PRIMARY`', *_INDEXES)} ON {table}"),
            (3, self._database),
            (1, lambda: f"CREATE SEQUENCE {self._new_table()}"),
        ]
        return self._chance.choices([write for _, write in writers], [weight for weight, _ in writers])[0]()

    def _pick(self, *choices: str) -> str:
        return self._chance.choice(choices)

    def _maybe(self, text: str, chance: float = 0.3) -> str:
        return text if self._chance.random() < chance else ""

    def _maria(self, text: str) -> str:
        return self._maybe(text, 0.25 * self._mariadb)

    def _several(self, write: Callable[[], str], most: int) -> str:
        comma = self._pick(", ", ",", " /* , DROP a */ ,", ", -- ADD z INT,\n")
        return comma.join(write() for _ in range(self._chance.randint(1, most)))

    def _new_table(self) -> str:
        return f"{self._pick(*DATABASES)}.{quote(self._pick(*_TABLES))}"

    def _old(self) -> str:
        name = self._pick(*self._columns)
        return quote(name.upper() if self._chance.random() < 0.1 else name)

    def _new(self) -> str:
        return quote(self._pick(*_COLUMNS))

    def _any(self) -> str:
        return self._pick(self._old(), self._old(), self._new())

    def _charset(self) -> str:
        name = self._pick(*_CHARSETS)
        return self._pick(f"CHARACTER SET {name}", f"CHARSET '{name}'", f"COLLATE {self._pick(*_COLLATIONS)}")

    def _type(self) -> str:
        sign = self._pick("", "", "UNSIGNED", "ZEROFILL", "SIGNED", "/*!50001 UNSIGNED */", "/*!99999 UNSIGNED */")
        text = self._pick("", "", "", self._charset(), self._charset(), "BINARY", "ASCII", "CHARACTER SET binary")
        extra = _MARIADB_TYPES if self._mariadb else ("VECTOR(2)",) if self._version == "9.6" else ()
        number, string = f"{self._pick(*_NUMBERS)} {sign}", f"{self._pick(*_TEXTS)} {text}"
        return self._pick(number, number, string, string, self._pick(*_OTHERS, *extra))

    def _definition(self) -> str:
        attributes = [
            self._maybe(self._pick("NOT NULL", "NULL", "DEFAULT NULL")),
            self._maybe(self._pick("UNIQUE", "UNIQUE KEY", "KEY", "PRIMARY KEY"), 0.08),
            self._maybe("COMMENT 'it''s, NOT NULL)'", 0.1),
            self._maybe("INVISIBLE", 0.08 * (self._version != "5.7")),
        ]
        return " ".join([self._type(), *attributes])

    def _parts(self) -> str:
        return f"({self._several(lambda: self._old() + self._maybe('(1)', 0.1) + self._maybe(' DESC', 0.1), 2)})"

    def _key(self) -> str:
        name = self._maybe(self._pick(*_INDEXES), 0.5)
        unique = f"UNIQUE {self._maybe('KEY')} {self._maria('IF NOT EXISTS')}"
        return self._pick(
            f"PRIMARY KEY {self._parts()}",
            f"{unique} {name} {self._parts()} {self._maria('USING HASH')}",
            f"CONSTRAINT {name} UNIQUE {self._parts()}",
            f"INDEX {name} {self._maybe('USING BTREE')} {self._parts()}",
            f"KEY {name} (({self._old()} IS NULL))" if self._version in ("8.0", "8.4", "9.6") else "CHECK (1 < 2)",
        )

    def _create(self) -> str:
        self._columns = self._chance.sample(_COLUMNS, self._chance.randint(1, 6))
        elements = [f"{quote(name)} {self._definition()}" for name in self._columns]
        elements += [self._key() for _ in range(self._chance.choice((0, 0, 1, 2)))]
        verb = self._pick("CREATE TABLE", "create table if not exists", f"CREATE {self._maria('OR REPLACE')} TABLE")
        options = [self._maybe(self._charset()), self._maybe("ENGINE=MyISAM"), self._maria("WITH SYSTEM VERSIONING")]
        return f"{verb} {self._new_table()} ({', '.join(elements)}) {' '.join(options)}"

    def _clause(self) -> str:
        column, exists = self._maybe("COLUMN"), self._maria("IF EXISTS")
        old = self._any() if exists else self._old()
        place = self._pick("", "", "FIRST", f"AFTER {self._any()}")
        add = f"ADD {column} {self._maria('IF NOT EXISTS')} {self._new()} {self._definition()} {place}"
        touch = self._pick("SET DEFAULT 1", "DROP DEFAULT", "SET INVISIBLE", "SET VISIBLE")
        rare = self._pick(
            f"ADD ({self._new()} {self._definition()}, {self._new()} {self._definition()})",
            f"CONVERT TO CHARACTER SET {self._pick('DEFAULT', 'binary', *_CHARSETS)}",
            f"CONVERT TO CHARSET {self._pick(*_CHARSETS)}",
            f"DEFAULT {self._charset()}",
            f"RENAME {self._pick('', 'TO', 'AS')} {self._new_table()}",
            f"RENAME INDEX {self._pick(*_INDEXES)} TO {self._pick(*_INDEXES)}",
            f"DROP {self._pick('PRIMARY KEY', f'KEY {exists} {self._pick(*_INDEXES)}')}",
            f"ALTER {column} {self._any()} {touch}",
            self._pick("ENGINE InnoDB", "COMMENT = 'DROP a'", "FORCE", "ALGORITHM=COPY"),
            self._pick("ADD", "DROP") + " SYSTEM VERSIONING" if self._mariadb else "LOCK = DEFAULT",
        )
        return self._pick(
            *(add, add, rare, rare, rare),
            f"DROP {column} {exists} {old}",
            f"MODIFY {column} {exists} {old} {self._definition()} {place}",
            f"CHANGE {column} {exists} {old} {self._new()} {self._definition()} {place}",
            f"RENAME COLUMN {old} TO {self._new()}",
            f"ADD {self._key()}",
        )

    def _swap(self, one: str, other: str) -> str:
        return f"RENAME TABLE {one} TO d1.spare, {other} TO {one}, d1.spare TO {other}"

    def _database(self) -> str:
        name = self._pick(*DATABASES)
        create = f"CREATE SCHEMA IF NOT EXISTS {name} {self._maybe(self._charset(), 0.7)}"
        alter = f"ALTER DATABASE {name} {self._charset()}"
        return self._pick(alter, alter, alter, create, create, f"DROP DATABASE {name}; {create}; USE d1")
