"""The relay's schema history: its seed, its life on disk, and reloading."""

import pymysql
import pytest

from e2e import changes, definitions
from e2e.definitions import schema
from harness.endpoint import Endpoint
from harness.matrix import matrix
from harness.programs import MARIADB, VERSIONS
from harness.wait import until


def names(relay, table, at=None):
    return [column.name for column in definitions.of_relay(relay, at).get(table, [])]


def wait_until_same(relay, source):
    with source.root.connect() as connection:
        expected = definitions.of_server(connection)
    assert expected
    until(lambda: definitions.of_relay(relay) == expected, "the relay to have the source's definitions")


def source_with_unlogged_tables(lab, version="8.4", **settings):
    source = lab.server(version, **settings)
    source.sql("""
        SET sql_log_bin = 0;
        CREATE DATABASE shop CHARACTER SET gbk;
        CREATE TABLE shop.orders (id INT UNSIGNED PRIMARY KEY, note VARCHAR(5));
        CREATE TABLE shop.`o``dd; --` (`a``b` ENUM('x') CHARACTER SET latin1, UNIQUE (`a``b`))
    """)
    return source


@matrix(["8.4", MARIADB], version=VERSIONS)
def test_the_seed_serves_earlier_rows_only_where_no_ddl_lies_between(lab, version):
    source = source_with_unlogged_tables(lab, version)
    start = source.position()
    source.sql("ALTER TABLE shop.orders CHANGE note remark TEXT FIRST; CREATE TABLE shop.later (name CHAR(2))")
    altered = source.position()
    source.rotate()
    relay = lab.relay(source)
    wait_until_same(relay, source)

    assert names(relay, "shop.o`dd; --", start) == ["a`b"]
    assert names(relay, "shop.orders", altered) == ["remark", "id"]
    too_early = schema(relay, "show", "--at", f"{start.file}:{start.offset}", "shop.orders")
    assert too_early.returncode == 1
    assert f"the statement at {start.file}:" in too_early.stderr


def test_rows_from_before_the_seed_are_named_or_refused_and_never_guessed(lab):
    source = source_with_unlogged_tables(lab, "5.7")
    source.sql("INSERT INTO shop.orders VALUES (4000000000, '订单')")
    arguments = ("--start", "earliest", "--no-follow", source.login.url)
    assert changes.rows(changes.flat(*arguments)) == [("INSERT", {"id": "4000000000", "note": "订单"})]

    altered = source.position()
    source.sql("ALTER TABLE shop.orders CHANGE note remark VARCHAR(5)")
    refused = changes.run_tail(*arguments)
    assert refused.returncode != 0
    assert f"the statement at {altered.file}:" in refused.stderr.decode()
    assert b"remark" not in refused.stdout


def test_the_history_outlasts_kills_retention_and_its_own_removal(lab):
    source = source_with_unlogged_tables(lab)
    relay = lab.relay(source, retain_size="1 MiB")
    wait_until_same(relay, source)
    positions = []
    for number in range(6):
        source.sql(f"ALTER TABLE shop.orders ADD c{number} LONGBLOB FIRST")
        positions.append(source.position())
        source.sql(f"INSERT INTO shop.orders (id, c{number}) VALUES ({number}, REPEAT('x', 400000))")
        source.rotate()
        relay.wait_for(source)
        relay.kill()
        relay.start()
    history = relay.data / "sources/main/schema.history"
    until(lambda: "ADD c0" not in history.read_text(), "a baseline")
    assert relay.binlogs()[0].name > positions[0].file

    def assert_each_kept_position_is_right():
        wait_until_same(relay, source)
        assert names(relay, "shop.orders", positions[-1])[0] == "c5"

    assert_each_kept_position_is_right()
    assert names(relay, "shop.orders", positions[-2]) == ["c4", "c3", "c2", "c1", "c0", "id", "note"]
    relay.stop()
    history.unlink()
    relay.start()
    assert_each_kept_position_is_right()
    assert names(relay, "shop.orders", positions[-2]) == []


def test_a_missing_privilege_is_named_and_a_reload_follows_the_grant(lab):
    source = source_with_unlogged_tables(lab)
    source.sql("CREATE USER bare IDENTIFIED BY 'word'; GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO bare")
    relay = lab.relay(Endpoint(source.port, "bare", "word"))
    source.sql("INSERT INTO shop.orders VALUES (1, 'a')")
    relay.wait_for(source)
    relay.wait_for_log("SELECT privilege")
    refused = schema(relay, "reload", "shop.orders")
    assert refused.returncode == 1
    assert "SELECT privilege on `shop`.`orders`" in refused.stderr

    source.sql("GRANT SELECT ON shop.* TO bare")
    assert schema(relay, "reload").returncode == 0
    wait_until_same(relay, source)


def test_a_reload_finds_an_unlogged_change_and_leaves_earlier_positions_alone(lab):
    source = source_with_unlogged_tables(lab)
    relay = lab.relay(source)
    wait_until_same(relay, source)
    before = source.position()
    source.sql("INSERT INTO shop.orders VALUES (1, 'a'); SET sql_log_bin = 0; ALTER TABLE shop.orders DROP note")
    reloaded = schema(relay, "reload", "shop.orders")
    assert (reloaded.returncode, reloaded.stdout) == (0, "shop.orders\tid\tint unsigned\t\tnot null\tPRIMARY\n")
    relay.kill()
    assert names(relay, "shop.orders") == ["id"]
    assert names(relay, "shop.orders", before) == ["id", "note"]


def test_a_statement_that_gives_no_columns_is_made_up_for_by_the_source(lab):
    source = source_with_unlogged_tables(lab, gtids=False)
    relay = lab.relay(source)
    wait_until_same(relay, source)
    source.sql("SET binlog_format = STATEMENT; CREATE TABLE shop.copy (extra INT) SELECT * FROM shop.orders")
    wait_until_same(relay, source)


@matrix([MARIADB], version=("5.7", MARIADB))
def test_session_settings_and_folded_names_are_followed(lab, version):
    source = lab.server(version, gtids=False, options={"lower-case-table-names": 1})
    two_phases = "SET binlog_alter_two_phase = ON;" if source.is_mariadb else ""
    source.sql(f"""
        CREATE DATABASE Shop; USE SHOP; {two_phases}
        CREATE TABLE Lamp (a INT, b INT, at TIMESTAMP);
        ALTER TABLE LAMP CHANGE a b INT, CHANGE b a INT UNSIGNED;
        CREATE TABLE IF NOT EXISTS lAMP (other INT);
        SET binlog_format = STATEMENT;
        CREATE TEMPORARY TABLE lamp (a INT);
        ALTER TABLE lamp CHANGE a passing INT;
        DROP TABLE lamp;
        SET sql_mode = '{"ORACLE" if source.is_mariadb else "ANSI"}';
        CREATE TABLE "Post" ("day" DATE, mass REAL, picture BLOB)
    """)
    if source.is_mariadb:
        with pytest.raises(pymysql.Error, match="Duplicate column"):
            source.sql("CREATE TABLE shop.lost (a INT); CREATE OR REPLACE TABLE shop.lost (b INT, INDEX (b, b))")
    with source.root.connect() as connection:
        expected = definitions.of_server(connection)
    position = source.position()
    source.sql("DROP DATABASE sHOP")
    relay = lab.relay(source)
    relay.wait_for(source)
    relay.stop()
    assert definitions.of_relay(relay, position) == expected
    assert definitions.of_relay(relay) == {}


RARE_EVERYWHERE = """
    CREATE TABLE parent (id INT KEY, code CHAR(2) UNIQUE);
    CREATE TABLE child (id INT, p INT, FOREIGN KEY (p) REFERENCES parent (id) ON DELETE SET NULL, UNIQUE (id, p));
    ALTER TABLE child ADD CONSTRAINT fk FOREIGN KEY (id) REFERENCES parent (id), ADD UNIQUE (p);
    ALTER TABLE child DROP FOREIGN KEY fk, ADD z INT, ORDER BY id, p;
    CREATE TABLE parts (id INT KEY) PARTITION BY RANGE (id) (PARTITION a VALUES LESS THAN (5) COMMENT 'x');
    ALTER TABLE parts ADD PARTITION (PARTITION b VALUES LESS THAN (7), PARTITION c VALUES LESS THAN (9));
    ALTER TABLE parts REORGANIZE PARTITION b, c INTO (PARTITION d VALUES LESS THAN (9));
    CREATE TABLE plain (LIKE parts);
    ALTER TABLE plain ADD v INT REMOVE PARTITIONING;
    ALTER TABLE plain CHANGE v w TEXT PARTITION BY HASH (id) PARTITIONS 2;
    ALTER TABLE parent DISABLE KEYS;
    SET sql_mode = '';
    CREATE TABLE wide (a VARCHAR(20000), b VARBINARY(70000), c BLOB(0), d TEXT(63), e TEXT(64))
"""
RARE_IN_MYSQL_8 = """
    CREATE TABLE shapes (g POINT NOT NULL SRID 0, a INT CHECK (a > 0) NOT ENFORCED, u BLOB DEFAULT (UUID()));
    ALTER TABLE shapes ADD SPATIAL INDEX s (g), ADD b INT COLUMN_FORMAT DEFAULT STORAGE DISK NOT NULL;
    ALTER TABLE shapes ALTER INDEX s INVISIBLE, ALTER CHECK shapes_chk_1 ENFORCED;
    SET sql_generate_invisible_primary_key = ON;
    CREATE TABLE keyless (a INT)
"""
RARE_IN_MARIADB = """
    CREATE SEQUENCE numbers;
    CREATE TABLE tickets (n INT DEFAULT NEXT VALUE FOR numbers NOT NULL, m INT DEFAULT (n + 1), t TEXT UNIQUE);
    ALTER TABLE tickets WAIT 5 ADD x INT, MODIFY x BIGINT FIRST;
    CREATE TABLE stays (id INT, s DATE NOT NULL, e DATE NOT NULL, PERIOD FOR p (s, e),
        UNIQUE k (id, p WITHOUT OVERLAPS));
    CREATE TABLE audit (a INT, s TIMESTAMP(6) AS ROW START, e TIMESTAMP(6) AS ROW END INVISIBLE,
        PERIOD FOR SYSTEM_TIME (s, e)) WITH SYSTEM VERSIONING;
    ALTER TABLE parts CONVERT PARTITION d TO TABLE split;
    CREATE TABLE absorbed LIKE split;
    ALTER TABLE parts CONVERT TABLE absorbed TO PARTITION e VALUES LESS THAN (20);
    RENAME TABLE IF EXISTS nothing TO parent;
    SET STATEMENT lock_wait_timeout = 5 FOR CREATE OR REPLACE UNIQUE INDEX code ON parent (code, id)
"""


@matrix(["8.4", MARIADB], version=VERSIONS)
def test_rare_syntax_gives_the_same_from_the_log_and_from_the_source(lab, version):
    source = lab.server(version)
    source.sql(f"CREATE DATABASE shop; USE shop; {RARE_EVERYWHERE}")
    if version != "5.7":
        source.sql(f"USE shop; {RARE_IN_MARIADB if source.is_mariadb else RARE_IN_MYSQL_8}")
    if source.is_mariadb:
        source.sql("INSERT INTO shop.tickets (t) VALUES ('long key')")
        sequence, ticket = changes.rows(changes.flat(*source.binlogs()))
        assert sequence[1]["next_not_cached_value"] == "1001"
        assert ticket[1] == {"x": None, "n": "1", "m": "2", "t": "long key"}
    with source.root.connect() as connection:
        expected = definitions.of_server(connection)
    position = source.position()
    source.rotate()
    seeded = lab.relay(source, start="latest")
    wait_until_same(seeded, source)

    source.sql("DROP DATABASE shop")
    from_log = lab.relay(source)
    from_log.wait_for(source)
    from_log.stop()
    assert definitions.of_relay(from_log, position) == expected


@matrix(["8.4", MARIADB], version=VERSIONS)
def test_a_table_made_by_select_keeps_its_names_whatever_the_clients_character_set(lab, version):
    # MySQL 5.7 refuses CREATE ... SELECT under GTIDs.
    source = lab.server(version, gtids=version != "5.7")
    relay = lab.relay(source)
    source.sql("CREATE DATABASE shop CHARSET utf8mb4; CREATE TABLE shop.t (id INT, `名称` ENUM('é', '订'))")
    source.sql("INSERT INTO shop.t VALUES (1, '订')")
    for charset in ("gbk", "latin1"):
        source.sql(f"SET NAMES {charset}; CREATE TABLE shop.{charset}_copy SELECT * FROM shop.t")
    relay.wait_for(source)
    until(lambda: names(relay, "shop.latin1_copy"), "the schema to be saved")
    messages = changes.flat(*source.binlogs())
    for table in ("gbk_copy", "latin1_copy"):
        assert names(relay, f"shop.{table}") == ["id", "名称"]
        assert changes.rows(messages, table) == [("INSERT", {"id": "1", "名称": "2"})]
