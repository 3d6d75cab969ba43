"""`add_columns` and `on_delete` for SQL targets."""

import time

from e2e import operating
from e2e.sql_copies import shop, two_targets
from e2e.sql_targets import drifted, relay_to

SHARDS = "CREATE TABLE t1 (id INT PRIMARY KEY, a INT); CREATE TABLE t2 LIKE t1"
MERGED = {"pattern": r"shop\.t\d", "target": "t", "key": ["shard", "id"]}


@two_targets
def test_shards_merge_and_each_truncates_its_own_rows(lab, copy):
    source = shop(lab, SHARDS)
    copy.sql("""
        CREATE TABLE t (shard VARCHAR(20), id INT, a INT, op VARCHAR(6), at TIMESTAMP NULL, PRIMARY KEY (shard, id))
    """)
    added = {"shard": "{database}.{table}", "op": "{operation}", "at": "{commit_time}"}
    relay = relay_to(lab, source, copy.url, mapping=[{**MERGED, "add_columns": added}])
    assert "  warning  " not in operating.command(relay, "check").partition("subscription copy")[2]
    source.sql("""
        USE shop; INSERT INTO t1 VALUES (1, 1), (2, 1), (3, 1); INSERT INTO t2 SELECT id, 2 FROM t1;
        UPDATE t1 SET id = 4 WHERE id = 3; DELETE FROM t2 WHERE id = 1
    """)
    copy.wait_for(relay, source)
    query = "SELECT shard, id, a, op FROM t ORDER BY shard, id"
    of_first = [("shop.t1", 1, 1, "INSERT"), ("shop.t1", 2, 1, "INSERT"), ("shop.t1", 4, 1, "UPDATE")]
    assert copy.rows(query) == [*of_first, ("shop.t2", 2, 2, "INSERT"), ("shop.t2", 3, 2, "INSERT")]
    seconds = "extract(epoch FROM at)" if copy.is_postgres else "UNIX_TIMESTAMP(at)"
    assert all(abs(time.time() - float(it)) < 100 for (it,) in copy.rows(f"SELECT {seconds} FROM t"))

    source.sql("TRUNCATE shop.t2; INSERT INTO shop.t2 VALUES (1, 9); SET sql_log_bin = 0; DELETE FROM shop.t1 LIMIT 2")
    operating.command(relay, "snapshot", "copy", "shop.t1")
    assert copy.rows(query) == [("shop.t1", 4, 1, "INSERT"), ("shop.t2", 1, 9, "INSERT")]
    assert "2 rows, equal" in operating.command(relay, "verify", "copy")
    assert drifted(relay) == {}


@two_targets
def test_deleted_rows_stay_with_a_mark(lab, copy):
    source = shop(lab, "CREATE TABLE t (id INT PRIMARY KEY, a INT UNIQUE); CREATE TABLE bag (a INT)")
    copy.sql("""
        CREATE TABLE t (id INT PRIMARY KEY, a INT UNIQUE, gone BOOLEAN, op VARCHAR(6));
        CREATE TABLE bag (a INT, gone BOOLEAN, op VARCHAR(6))
    """)
    relay = relay_to(lab, source, copy.url, on_delete="mark", deleted_column="gone", add_columns={"op": "{operation}"})

    def after(statements, table="t"):
        source.sql(f"USE shop; {statements}")
        copy.wait_for(relay, source)
        return sorted(copy.rows(f"SELECT * FROM {table}"))

    after("INSERT INTO t VALUES (1, 1), (2, 2), (3, 3), (4, 4), (5, 5)")
    assert after("DELETE FROM t WHERE id < 5") == [*((it, it, 1, "DELETE") for it in range(1, 5)), (5, 5, 0, "INSERT")]
    # A new row takes the place of the marked ones that have its key or its unique value.
    kept = (4, 4, 1, "DELETE")
    assert after("INSERT INTO t VALUES (1, 2); UPDATE t SET id = 3 WHERE id = 5") == [
        (1, 2, 0, "INSERT"),
        (3, 5, 0, "UPDATE"),
        kept,
    ]
    assert after("SET binlog_row_image = MINIMAL; DELETE FROM t WHERE id = 1")[0] == (1, 2, 1, "DELETE")
    assert after("INSERT INTO bag VALUES (1), (1), (1); DELETE FROM bag LIMIT 1; DELETE FROM bag LIMIT 1", "bag") == [
        (1, 0, "INSERT"),
        (1, 1, "DELETE"),
        (1, 1, "DELETE"),
    ]
    assert operating.command(relay, "verify", "copy").count("1 row, equal") == 2

    after("INSERT INTO t VALUES (6, 6); SET sql_log_bin = 0; DELETE FROM t WHERE id = 3")
    operating.command(relay, "snapshot", "copy", "shop.t")
    assert after("DO 0")[1:] == [(3, 5, 1, "DELETE"), kept, (6, 6, 0, "INSERT")]
    assert after("TRUNCATE t")[-1] == (6, 6, 1, "DELETE")
