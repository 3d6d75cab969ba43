"""A PostgreSQL mirror makes its own tables, and keeps them equal to the source's through any DDL."""

import contextlib
import itertools
import os
import random
import re

import pymysql
import pytest

from e2e import operating, snapshots, table_rows
from e2e.postgres_rows import assert_same, stable_name, wait_until_settled
from e2e.random_ddl import DATABASES, Author, quote
from e2e.sql_copies import shop
from e2e.sql_targets import drifted, run_case
from e2e.test_schema_random import accepted_statements, quoted
from harness.endpoint import execute
from harness.matrix import matrix
from harness.programs import MARIADB, VERSIONS
from harness.wait import until

SEED = os.environ.get("BINRELAY_TEST_SEED", "1")
STEPS = int(os.environ.get("BINRELAY_TEST_STEPS", "80"))


def mirror(lab, source, postgres, subscription=None, **sink):
    sink = {"type": "sql", "url": postgres.url, "mirror": True, **sink}
    return lab.relay(source, {"copy": {"snapshot": "initial", **(subscription or {}), "sink": sink}})


def copied_again(relay):
    return re.findall(r"copying (\S+) again", relay.log_text())


@matrix(["8.4-snapshot", "mariadb-log"], version=VERSIONS, way=("snapshot", "log"))
def test_every_type(lab, postgres, version, way):
    source = lab.server(version)
    run_case(source, "types")
    start = {"snapshot": "never", "start": "earliest"} if way == "log" else {}
    # It has a NUL character.
    types = {"shop.texts.lt": "bytea"}
    relay = mirror(lab, source, postgres, start, on_zero_date="null", types=types)

    assert assert_same(relay, source, postgres) > 20
    assert "equal" in operating.command(relay, "verify", "copy")


class AuthorWithoutNul(Author):
    """Deletes the rows whose zero bytes a statement may turn into text, which PostgreSQL refuses."""

    def __init__(self, connection, *arguments):
        super().__init__(*arguments)
        self._connection = connection

    def statement(self, tables):
        statement = super().statement(tables)
        for table, columns in tables.items():
            if table in statement and re.search("MODIFY|CHANGE", statement):
                named = [quote(it) for it in columns if quote(it).lower() in statement.lower()]
                with contextlib.suppress(pymysql.Error):
                    zeros = " OR ".join(f"INSTR(CAST({it} AS BINARY), X'00')" for it in named)
                    execute(self._connection, f"DELETE FROM {table} WHERE {zeros or 0}")
        return statement


@matrix(["8.4", "mariadb"], version=VERSIONS)
def test_random_ddl_on_tables_with_rows_and_kills(lab, postgres, version):
    source, chance, rows = lab.server(version), random.Random(f"{SEED} {version}"), 0
    relay = mirror(lab, source, postgres, on_zero_date="null")
    with source.root.connect() as connection:
        execute(connection, ";".join(f"CREATE DATABASE {name}" for name in DATABASES) + "; USE d1")
        execute(connection, "SET time_zone = '+00:00'")
        if source.is_mariadb:
            execute(connection, "SET system_versioning_alter_history = KEEP")
        author = AuthorWithoutNul(connection, chance, version, version == MARIADB)
        statements, before = accepted_statements(connection, author), {}
        for step, (statement, tables) in enumerate(itertools.islice(statements, STEPS), 1):
            print(f"{statement};")
            for name, columns in sorted(tables.items()):
                if columns != before.get(name) and all(it.name != "next_not_cached_value" for it in columns):
                    extras = {row[0]: row[5] for row in execute(connection, f"SHOW COLUMNS FROM {quoted(name)}")}
                    plain = [it for it in columns if not re.search(" GENERATED|auto_increment", extras[it.name])]
                    table_rows.write(connection, chance, quoted(name), plain)
            before = tables
            if chance.random() < 0.1:
                relay.kill()
                relay.start()
            if step % 10 == 0:
                rows += assert_same(relay, source, postgres)
    assert rows > STEPS
    assert drifted(relay) == {}


@matrix(["8.4-FULL"], version=VERSIONS, image=("FULL", "MINIMAL"))
def test_a_copy_under_load_with_ddl_cascades_and_kills(lab, postgres, version, image):
    source = lab.server(version)
    with snapshots.Writers(source, SEED, image) as writers:
        relay = mirror(lab, source, postgres)
        for _ in range(3):
            count = writers.statement_count
            until(lambda count=count: writers.statement_count > count + 100, "more statements")
            relay.kill()
            relay.start()
    assert assert_same(relay, source, postgres) > 10_000


def test_ddl_that_can_be_translated_copies_nothing(lab, postgres):
    source = shop(
        lab,
        f"""CREATE TABLE t (id INT PRIMARY KEY, a INT, b VARCHAR(9), UNIQUE (a)); CREATE TABLE u LIKE t;
        INSERT INTO t SELECT n, n, n FROM {snapshots.numbers(2000)}; INSERT INTO u VALUES (1, 2, 'u')""",
    )
    relay = mirror(lab, source, postgres)
    for statements in (
        r"ALTER TABLE t ADD c INT NOT NULL, ADD d VARCHAR(9) DEFAULT 'it''s \\' AFTER id,"
        " ADD e DATE DEFAULT '2020-02-29'",
        "SET binlog_row_image = MINIMAL; INSERT INTO t (id, c) VALUES (0, 1); UPDATE t SET c = 5 WHERE id < 3",
        "ALTER TABLE t CHANGE a c BIGINT, CHANGE c a DECIMAL(12, 2), DROP e, MODIFY b TEXT",
        "ALTER TABLE t DROP PRIMARY KEY, ADD PRIMARY KEY (a, id), DROP INDEX a; UPDATE t SET c = 1",
        "CREATE UNIQUE INDEX by_id ON t (id); CREATE TABLE v SELECT * FROM t LIMIT 100",
        "RENAME TABLE t TO x, u TO t, x TO u; INSERT INTO t VALUES (2, 3, 'swapped')",
        "CREATE DATABASE other; ALTER TABLE v RENAME other.v, DROP d; TRUNCATE t; DROP TABLE t",
    ):
        source.sql(f"USE shop; {statements}")
        assert_same(relay, source, postgres)
    assert copied_again(relay) == []
    indexes = postgres.rows("SELECT indexdef FROM pg_indexes WHERE tablename = 'u'")
    assert sorted(it.split("btree ")[1] for (it,) in indexes) == ["(a, id)", "(id)"]

    source.sql("DROP DATABASE other")
    assert_same(relay, source, postgres)


@pytest.mark.parametrize("is_behind", [False, True])
def test_a_table_is_copied_again_where_rows_change_unlogged(lab, postgres, is_behind):
    statements = {
        "dropped": "DROP PARTITION low",
        "rounded": "MODIFY a DECIMAL(5, 0)",
        "computed": "ADD b DATETIME(6) DEFAULT NOW(6)",
        "retyped": "MODIFY id VARCHAR(9)",
    }
    partitions = "PARTITION BY RANGE (id) (PARTITION low VALUES LESS THAN (50), PARTITION high VALUES LESS THAN (999))"
    source = shop(lab, "CREATE DATABASE hidden")
    for name in [*statements, "hidden.moved"]:
        source.sql(f"""
            USE shop; CREATE TABLE {name} (id INT PRIMARY KEY, a DECIMAL(5, 2)) {partitions * (name == "dropped")};
            INSERT INTO {name} SELECT n, n / 3 FROM {snapshots.numbers(100)}
        """)
    relay = mirror(lab, source, postgres, {"include": r"shop\..*"})
    wait_until_settled(relay, source, postgres)
    if is_behind:
        relay.stop()
    for name, clause in statements.items():
        source.sql(f"USE shop; ALTER TABLE {name} {clause}; UPDATE {name} SET a = a + 1 WHERE id > 90")
    source.sql("USE shop; RENAME TABLE hidden.moved TO moved, rounded TO renamed; DELETE FROM moved WHERE id = 1")
    if is_behind:
        relay.start()

    assert_same(relay, source, postgres, lambda name: name.startswith("shop."))
    assert set(copied_again(relay)) >= {f"shop.{name}" for name in [*statements, "moved"]}


def test_online_schema_changes(lab, postgres):
    source = shop(lab, "CREATE TABLE t (id INT PRIMARY KEY, a INT); INSERT INTO t VALUES (1, 1), (2, 2)")
    relay = mirror(lab, source, postgres, {"include": r"shop\.t"})
    wait_until_settled(relay, source, postgres)
    # What gh-ost and pt-online-schema-change run.
    for column, (new, old) in enumerate([("_t_gho", "_t_del"), ("_t_new", "_t_old")]):
        source.sql(f"""
            USE shop; CREATE TABLE {new} LIKE t; ALTER TABLE {new} ADD c{column} INT DEFAULT 7;
            INSERT IGNORE INTO {new} (id, a) SELECT id, a FROM t;
            RENAME TABLE t TO {old}, {new} TO t; DROP TABLE {old}; UPDATE t SET a = a + 1
        """)
        assert assert_same(relay, source, postgres) == 2
    assert copied_again(relay) == []


@matrix(["8.4"], version=VERSIONS)
def test_cascades(lab, postgres, version):
    source = shop(
        lab,
        """CREATE TABLE a (id INT PRIMARY KEY, code VARCHAR(9) UNIQUE);
        CREATE TABLE b (id INT PRIMARY KEY, a INT, up INT,
            FOREIGN KEY (a) REFERENCES a (id) ON DELETE CASCADE ON UPDATE CASCADE,
            FOREIGN KEY (up) REFERENCES b (id) ON DELETE SET NULL);
        CREATE TABLE c (code VARCHAR(9), FOREIGN KEY (code) REFERENCES a (code) ON DELETE CASCADE ON UPDATE CASCADE);
        INSERT INTO a VALUES (1, 'one'), (2, 'two'), (3, 'three'), (4, 'four'), (5, 'five');
        INSERT INTO b VALUES (1, 1, NULL), (2, 2, 1), (3, 3, 2), (4, 4, 3);
        INSERT INTO c VALUES ('one'), ('two'), ('three'), ('FIVE')""",
    )
    relay = mirror(lab, source, postgres)
    wait_until_settled(relay, source, postgres)
    source.sql("""
        USE shop; DELETE FROM a WHERE id = 1; UPDATE a SET id = 20, code = 'twenty' WHERE id = 2;
        RENAME TABLE b TO children; ALTER TABLE children CHANGE id child INT; DELETE FROM a WHERE id = 3;
        SET foreign_key_checks = 0; DELETE FROM a WHERE id = 4
    """)
    assert_same(relay, source, postgres)
    assert copied_again(relay) == []

    # Only the source's collation makes this row a child.
    source.sql("DELETE FROM shop.a WHERE id = 5")
    assert_same(relay, source, postgres)


def test_names_types_and_excluded_columns(lab, postgres):
    long = "é" * 40
    source = lab.server()
    source.sql(f"""
        CREATE DATABASE pg_x; USE pg_x; CREATE TABLE `{long}` (xmin INT PRIMARY KEY, `a"b` DATETIME, secret INT);
        INSERT INTO `{long}` VALUES (1, '2020-01-02 03:04:05', 9); CREATE TABLE T (a INT); CREATE TABLE t (b INT)
    """)
    hidden = {"exclude_columns": {r"pg_x\..*": ["secret"]}}
    relay = mirror(lab, source, postgres, hidden, types={"DATETIME": "varchar(30)"})
    assert "can create tables" in operating.command(relay, "check")
    wait_until_settled(relay, source, postgres)
    source.sql("INSERT INTO pg_x.T VALUES (1); INSERT INTO pg_x.t VALUES (2)")
    wait_until_settled(relay, source, postgres)

    schema, table = stable_name("pg_x", "_"), stable_name(long)
    expected = {stable_name("xmin"): 1, 'a"b': "2020-01-02 03:04:05"}
    assert postgres.rows(f'SELECT to_json(r) FROM {schema}."{table}" r') == [(expected,)]
    assert postgres.rows(f'SELECT * FROM {schema}."T", {schema}.t') == [(1, 2)]


def test_other_rows_are_not_overwritten(lab, postgres):
    source = shop(lab, "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)")
    postgres.sql("CREATE SCHEMA shop; CREATE TABLE shop.t (id int); INSERT INTO shop.t VALUES (9)")
    relay = mirror(lab, source, postgres)
    relay.wait_for_log("already has rows")
    assert postgres.rows("SELECT * FROM shop.t") == [(9,)]

    relay.config["subscription"]["copy"]["sink"]["on_conflict"] = "overwrite"
    operating.reload(relay)
    assert assert_same(relay, source, postgres) == 1


def test_soft_deletes(lab, postgres):
    source = shop(lab, "CREATE TABLE t (id INT PRIMARY KEY, a INT UNIQUE); INSERT INTO t VALUES (1, 1), (2, 2)")
    relay = mirror(lab, source, postgres, on_delete="mark", add_columns={"_op": "{operation}"})
    wait_until_settled(relay, source, postgres)
    source.sql("USE shop; DELETE FROM t WHERE id = 1; TRUNCATE t; INSERT INTO t VALUES (2, 1)")
    wait_until_settled(relay, source, postgres)

    assert postgres.rows("SELECT * FROM shop.t ORDER BY id") == [(1, 1, "DELETE", True), (2, 1, "INSERT", False)]
