"""What the MySQL port says about tables, and what it refuses to pass on."""

from random import Random

import pymysql
import pytest

from e2e.canal_wire import source_with_tables, started_relay
from e2e.changes import CORPUS
from harness.endpoint import execute
from harness.matrix import matrix
from harness.programs import VERSIONS
from harness.wait import until

SHOP = {"shop": {"include": r"shop\..*", "exclude": r"shop\.u"}}


def test_only_the_subscriptions_tables_show(lab):
    source = source_with_tables(lab)
    source.sql("CREATE TABLE shop.`a``;b` (id INT)")
    login = started_relay(lab, source, SHOP).endpoint()
    assert login.sql("show databases") == [("shop",)]
    base_tables = "show full tables from `{}` where Table_type = 'BASE TABLE'"
    assert login.sql(base_tables.format("shop")) == [("a`;b", "BASE TABLE"), ("t", "BASE TABLE")]
    assert login.sql(base_tables.format("hr")) == []
    assert login.sql("USE shop; SHOW TABLES") == [("a`;b",), ("t",)]
    assert login.sql("SELECT schema_name FROM information_schema.schemata") == [("shop",)]
    for hidden in ("hr.t", "shop.u", "shop.nothing", "mysql.user"):
        with pytest.raises(pymysql.ProgrammingError, match=f"1146.*'{hidden}' doesn't exist"):
            login.sql(f"SHOW CREATE TABLE {hidden}")

    # Canal asks for all of a database's definitions in one packet.
    with login.connect() as connection, connection.cursor() as cursor:
        cursor.execute("show create table `shop`.`a``;b`;show create table `shop`.`t`;")
        assert cursor.fetchone()[0] == "a`;b"
        assert cursor.nextset()
        assert cursor.fetchone()[0] == "t"
        assert not cursor.nextset()
    assert login.sql("show binlog events limit 1")[0][:2] == source.sql("show binlog events limit 1")[0][:2]
    assert login.sql("show slave status") == login.sql(r"show global variables  like 'rds\_%'") == []


def test_nothing_that_reads_locks_or_kills_reaches_the_source(lab):
    source = source_with_tables(lab)
    login = started_relay(lab, source, SHOP).endpoint()
    login.sql("SHOW TABLES IN shop")
    others = "SELECT 1 FROM information_schema.processlist WHERE user = 'repl' AND command NOT LIKE 'Binlog Dump%'"
    until(lambda: not source.sql(others), "the relay to have read the schemas")
    source.set_global(log_output="TABLE")
    source.sql("TRUNCATE mysql.general_log")
    source.set_global(general_log=1)
    with source.root.connect() as victim:
        for statement in (
            "SELECT * FROM shop.t",
            "SELECT (SELECT v FROM shop.t)",
            "SHOW TABLES FROM shop WHERE (SELECT 1 FROM shop.t)",
            "SHOW DATABASES; SELECT * FROM hr.t",
            "SELECT GET_LOCK('shop', 1)",
            "LOCK TABLES shop.t READ",
            "FLUSH TABLES WITH READ LOCK",
            f"KILL CONNECTION {victim.thread_id()}",
        ):
            with pytest.raises(pymysql.NotSupportedError, match="none can read rows, take locks or KILL"):
                login.sql(statement)
        assert execute(victim, "SELECT 1") == [(1,)]
    logged = source.sql("SELECT user_host FROM mysql.general_log")
    assert logged
    assert all("root" in user for (user,) in logged)


def test_schemas_agree_with_the_position(lab):
    source = source_with_tables(lab)
    proxy = lab.proxy(source.login)
    relay = lab.relay(proxy.endpoint, SHOP)
    relay.wait_for(source)
    login, before = relay.endpoint(), source.position()
    login.sql("SHOW TABLES IN shop")  # It waits until the schemas are read.

    def position(session):
        return execute(session, "SHOW BINARY LOG STATUS")[0][:2]

    def has_column(session):
        return "`added`" in execute(session, "SHOW CREATE TABLE shop.t")[0][1]

    proxy.hold()
    proxy.cut()
    source.sql("ALTER TABLE shop.t ADD added INT; CREATE TABLE shop.new (id INT)")
    with login.connect() as position_first, login.connect() as list_first, login.connect() as neither:
        assert position(position_first) == before
        assert execute(list_first, "SHOW TABLES IN shop") == [("t",)]
        assert not has_column(neither)

        proxy.admit()
        relay.wait_for(source)
        assert execute(position_first, "SHOW TABLES IN shop") == [("t",)]
        assert not has_column(position_first)
        assert position(list_first) == before
        assert not has_column(list_first)
        assert has_column(neither)

        assert position(list_first) == source.position()
        assert has_column(list_first)
        assert execute(list_first, "SHOW TABLES IN shop") == [("new",), ("t",)]


@matrix(["8.4"], version=VERSIONS)
def test_show_create_table_makes_the_same_columns(lab, version):
    source = lab.server(version)
    source.sql((CORPUS / "types/case.sql").read_text())
    login, tables = started_relay(lab, source).endpoint(), list(source.contents())
    source.sql("CREATE DATABASE copy")
    columns = """
        SELECT column_name, column_type, character_set_name, is_nullable, column_key = 'PRI'
        FROM information_schema.columns WHERE table_schema = '{}' AND table_name = '{}' ORDER BY ordinal_position
    """
    assert tables
    for table in tables:
        [(name, text)] = login.sql(f"SHOW CREATE TABLE {table}")
        source.sql(f"USE copy; {text}")
        assert source.sql(columns.format("copy", name)) == source.sql(columns.format(table.split(".")[0], name))


def test_gtid_subtract_is_the_servers(lab):
    source = source_with_tables(lab)
    login, random = started_relay(lab, source).endpoint(), Random(1)

    def gtids():
        def ranges():
            return "".join(f":{start}-{start + random.randrange(6)}" for start in random.sample(range(1, 30), 3))

        return ",".join(f"{digit * 8}-1111-1111-1111-111111111111{ranges()}" for digit in random.sample("abc", 2))

    query = "SELECT " + ", ".join(f"GTID_SUBTRACT('{gtids()}', '{gtids()}')" for _ in range(100))
    ours, theirs = ([text.replace("\n", "") for text in side.sql(query)[0]] for side in (login, source))
    assert ours == theirs
