"""The Redis sink against real servers."""

import contextlib
import json
import shutil

import pytest

from e2e import operating, queues, snapshots
from e2e.checking import check, relay_of
from e2e.cluster import Cluster
from e2e.queues import BENCH, BENCH_TABLES, subscription
from harness import ports, process, tools
from harness.matrix import matrix
from harness.redis import PASSWORD, POSITION_PREFIX, Redis, RedisCluster
from harness.wait import until
from harness.zookeeper import ZooKeeper

ROWS = {"shop.t": "t:{id}"}
BENCH_KEYS = {r"bench\..*": "{table}:{id}"}


@pytest.fixture
def redis():
    with contextlib.closing(Redis()) as server:
        yield server


@pytest.fixture
def masters():
    with contextlib.closing(RedisCluster()) as cluster:
        yield cluster


def sink_to(redis, **settings):
    return {"type": "redis", "url": redis.url, **settings}


def shop(lab, *statements):
    source = lab.server()
    source.sql(";".join(["CREATE DATABASE shop; USE shop; CREATE TABLE t (id INT PRIMARY KEY, a INT)", *statements]))
    return source


def start(lab, source, redis, **settings):
    relay = lab.relay(source, {"cache": subscription(sink_to(redis, **settings))})
    relay.wait_for_log("sink cache: delivering")
    return relay


def cached(redis, pattern="*"):
    return {key: list(json.loads(value).values()) for key, value in redis.contents(pattern).items()}


def selected(source, database="shop", tables=("t",)):
    return {f"{it}:{row[0]}": list(row) for it in tables for row in source.sql(f"SELECT * FROM {database}.{it}")}


def wait_until_equal(redis, source, *names):
    expected = selected(source, *names)
    with contextlib.suppress(TimeoutError):
        until(lambda: cached(redis) == expected, "the cache to equal the source")
    assert cached(redis) == expected


def wait_for_keys(redis, *keys):
    with contextlib.suppress(TimeoutError):
        until(lambda: redis.contents().keys() == set(keys), "the keys")
    assert redis.contents().keys() == set(keys)


def wait_for_position(redis):
    """Until the position that the sink keeps in Redis has changed."""
    first = redis.client.get(f"{POSITION_PREFIX}cache")
    until(lambda: redis.client.get(f"{POSITION_PREFIX}cache") != first, "a new position")


def wait_for_position_after(source, redis):
    """Until that position is beyond the earlier changes of shop.t."""
    source.sql("INSERT INTO shop.t SELECT MAX(id) + 100, NULL FROM shop.t")
    end = source.position()

    def is_saved():
        stored = redis.client.get(f"{POSITION_PREFIX}cache")
        return stored and json.loads(stored)["checkpoint"]["offset"] >= end.offset

    until(is_saved, f"Redis to hold {end}")


def wait_for_writes(redis):
    first = redis.contents()
    until(lambda: redis.contents() != first, "more writes")


def drifted(relay):
    return {it["table"] for it in operating.subscription(relay, "cache")["sink"].get("drifted_tables", [])}


def bench(lab):
    source = lab.server()
    source.set_global(max_binlog_size=256 << 10)
    source.sql("CREATE DATABASE bench")
    process.run(tools.sysbench(source.root, "bench", "prepare", **BENCH))
    return source, lab.spawn(tools.sysbench(source.root, "bench", "run", rate=25, time=0, **BENCH), "sysbench")


def end_load(source, load):
    load.kill()
    # It waits for the locks of any transaction that is still committing.
    source.sql(";".join(f"DELETE FROM bench.{table} WHERE k % 50 = 0" for table in BENCH_TABLES))


def test_the_cache_equals_the_tables_after_kills(lab, redis):
    """Redis starts again from a file that is older than the relay's cursor."""
    source, load = bench(lab)
    relay = start(lab, source, redis, set=BENCH_KEYS)
    wait_for_writes(redis)
    relay.kill()
    relay.start()
    wait_for_position(redis)
    redis.client.save()
    source.sql("INSERT INTO bench.sbtest1 VALUES (1000, 1, 'only after the save', '')")
    until(lambda: redis.client.exists("sbtest1:1000"), "the new row")
    wait_for_position(redis)
    logged = len(relay.log_text())
    redis.kill()
    relay.wait_for_log("sink cache: Redis at .*; retrying", logged)
    redis.start()
    relay.wait_for_log("Redis may lack the changes after", logged)
    end_load(source, load)
    wait_until_equal(redis, source, "bench", BENCH_TABLES)
    assert PASSWORD not in relay.log_text()


def test_a_cluster_through_a_moved_slot_and_a_restarted_master(lab, masters):
    source, load = bench(lab)
    relay = start(lab, source, masters, set=BENCH_KEYS)
    until(lambda: "sbtest2:1" in masters.contents(), "the rows")
    assert all(node.contents() for node in masters.nodes)
    node = masters.nodes[1]
    node.client.save()
    source.sql("UPDATE bench.sbtest1 SET pad = 'only after the save'")
    until(lambda: "only after" in masters.contents()["sbtest1:1"], "the update")
    wait_for_writes(masters)
    node.kill()
    relay.wait_for_log("sink cache: Redis at .*; retrying")
    node.start()
    relay.wait_for_log("Redis may lack the changes after")
    node.wait_for_cluster()
    move = masters.begin_move("sbtest2:1")
    logged = len(relay.log_text())
    source.sql("UPDATE bench.sbtest2 SET pad = 'moved' WHERE id = 1")
    relay.wait_for_log("ask.*; retrying", logged)
    masters.end_move(*move)
    end_load(source, load)
    wait_until_equal(masters, source, "bench", BENCH_TABLES)


def test_a_replica_that_lagged_takes_over_from_its_master(lab, redis):
    source = shop(lab, "INSERT INTO t VALUES (1, 1), (2, 2)")
    with contextlib.closing(Redis()) as replica:
        replica.client.replicaof(ports.HOST, redis.port)
        start(lab, source, redis, set=ROWS, url=[redis.url, replica.url])
        wait_until_equal(replica, source)
        until(lambda: replica.client.exists(f"{POSITION_PREFIX}cache"), "a position in the replica")
        replica.client.replicaof("NO", "ONE")
        source.sql("UPDATE shop.t SET a = 10 WHERE id = 1; DELETE FROM shop.t WHERE id = 2")
        wait_until_equal(redis, source)
        redis.client.replicaof(ports.HOST, replica.port)
        source.sql("INSERT INTO shop.t VALUES (3, 3)")
        wait_until_equal(replica, source)


def test_old_and_new_keys_are_deleted_even_if_redis_gets_them_back(lab, redis):
    source = shop(lab, "INSERT INTO t VALUES (1, 1), (2, 2), (3, 3), (4, NULL), (9, 9)")
    redis.client.set("t:9", "stale")
    start(lab, source, redis, delete={"shop.t": ["t:{id}", "{{{a}}}:list"]})
    wait_for_keys(redis)
    kept = ["t:9", "{9}:list", "{}:list"]
    stale = ["t:1", "t:11", "{1}:list", "t:2", "{2}:list", "{22}:list", "t:3", "{3}:list", "t:4", "t:5", "{5}:list"]
    wait_for_position_after(source, redis)
    redis.client.mset(dict.fromkeys(kept + stale, "x"))
    redis.client.save()
    source.sql("""
        USE shop; UPDATE t SET id = 11 WHERE id = 1; UPDATE t SET a = 22 WHERE id = 2;
        DELETE FROM t WHERE id IN (3, 4); INSERT INTO t VALUES (5, 5)
    """)
    wait_for_keys(redis, *kept)
    wait_for_position_after(source, redis)
    redis.kill()
    redis.start()
    wait_for_keys(redis, *kept)


def test_a_server_that_restarts_inside_a_transaction_gets_all_of_it(lab, redis):
    source = shop(lab, "CREATE TABLE u (id INT PRIMARY KEY); INSERT INTO t VALUES (1, 1)")
    relay = start(lab, source, redis, set={**ROWS, "shop.u": "u:{misspelt}"})
    wait_for_position_after(source, redis)
    redis.client.save()
    source.sql("USE shop; BEGIN; UPDATE t SET a = 2; INSERT INTO u VALUES (1); COMMIT")
    relay.wait_for_log("sink cache has stopped")
    wait_until_equal(redis, source)
    redis.kill()
    redis.start()
    relay.config["subscription"]["cache"]["sink"]["set"]["shop.u"] = "u:{id}"
    operating.reload(relay)
    wait_until_equal(redis, source, "shop", ("t", "u"))


def test_a_relay_that_loses_its_files_in_a_snapshot_copies_again(lab, redis):
    source = snapshots.shop(lab, 3000)
    copy = {**snapshots.INITIAL, "sink": sink_to(redis, set=ROWS)}
    relay = lab.relay(source, {"cache": copy}, start="latest", snapshot_rows_per_second=100)
    until(redis.contents, "the first rows")
    relay.kill()
    shutil.rmtree(relay.data)
    assert len(redis.contents()) < 3000
    relay.config["source"]["main"]["snapshot_rows_per_second"] = None
    relay.start()
    wait_until_equal(redis, source)


def test_a_restart_with_part_of_a_snapshot_is_reported(lab, redis):
    copy = {**snapshots.INITIAL, "sink": sink_to(redis, set=ROWS)}
    source = snapshots.shop(lab, 3000)
    relay = lab.relay(source, {"cache": copy}, start="latest", snapshot_rows_per_second=100)
    until(redis.contents, "the first rows")
    redis.client.save()
    redis.kill()
    redis.start()
    relay.wait_for_log("may lack copied rows; run `binrelay snapshot` again")


def test_a_table_without_a_key_deletes_keys_before_its_copy(lab, redis):
    source = snapshots.shop(lab, 3000)
    source.sql("CREATE TABLE shop.z_tags (id INT); INSERT INTO shop.z_tags VALUES (1)")
    redis.client.set("tags:1", "[]")
    copy = {**snapshots.INITIAL, "sink": sink_to(redis, set=ROWS, delete={"shop.z_tags": "tags:{id}"})}
    lab.relay(source, {"cache": copy}, start="latest", snapshot_rows_per_second=20)
    until(lambda: redis.contents("t:*"), "the first rows")
    assert redis.contents("tags:*")
    source.sql("DELETE FROM shop.z_tags")
    until(lambda: not redis.contents("tags:*"), "the key to be deleted")


def test_values_expiry_and_minimal_row_images(lab, redis):
    source = shop(
        lab,
        "CREATE TABLE v (id VARBINARY(4) PRIMARY KEY, d DECIMAL(5,2), j JSON, s TEXT, t DATETIME, n INT)",
        """INSERT INTO v VALUES (0xff01, 1.50, '{"a": [1]}', '"é', '2024-01-02 03:04:05', NULL)""",
        "INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)",
        "UPDATE t SET id = 4 WHERE id = 3",
    )
    relay = start(lab, source, redis, set={r"shop\..*": "{database}.{table}:{id}"}, ttl="1 h")
    wait_for_keys(redis, "shop.v:ff01", "shop.t:1", "shop.t:2", "shop.t:4")
    row = {"id": "/wE=", "d": "1.50", "j": {"a": [1]}, "s": '"é', "t": "2024-01-02 03:04:05", "n": None}
    assert json.loads(redis.client.get("shop.v:ff01")) == row
    assert 3000 < redis.client.ttl("shop.t:1") <= 3600
    minimal = "SET binlog_row_image = MINIMAL; USE shop"
    source.sql(f"{minimal}; UPDATE v SET n = 1; UPDATE t SET a = 5 WHERE id = 1; DELETE FROM t WHERE id = 2")
    wait_for_keys(redis, "shop.t:1", "shop.t:4")
    assert cached(redis)["shop.t:1"] == [1, 5]

    relay.config["subscription"]["cache"]["sink"]["delete"] = {"shop.t": "a:{a}"}
    operating.reload(relay)
    source.sql(f"{minimal}; DELETE FROM t WHERE id = 1")
    relay.wait_for_log("has stopped: .*shop.t: a row was logged without `a`.*binlog_row_image=FULL")


def test_changes_without_logged_rows(lab, redis):
    source = shop(
        lab,
        "CREATE TABLE child (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES t (id) ON DELETE CASCADE)",
        "CREATE TABLE u (id INT PRIMARY KEY)",
        "INSERT INTO t VALUES (1, 1); INSERT INTO child VALUES (1, 1); INSERT INTO u VALUES (1)",
    )
    relay = start(lab, source, redis, set={r"shop\..*": "{table}:{id}"})
    sink = relay.config["subscription"]["cache"]["sink"]
    wait_for_keys(redis, "t:1", "child:1", "u:1")
    source.sql("USE shop; DELETE FROM t; TRUNCATE u; INSERT INTO u VALUES (2)")
    relay.wait_for_log("has stopped: .*removes rows of shop.u without logging them.*on_truncate")
    wait_for_keys(redis, "child:1", "u:1")
    assert drifted(relay) == {"shop.child"}

    sink["on_truncate"] = "delete"
    operating.reload(relay)
    wait_for_keys(redis, "child:1", "u:2")
    source.sql("USE shop; ALTER TABLE u ADD x INT DEFAULT 7; INSERT INTO u VALUES (3, 3)")
    wait_for_keys(redis, "child:1", "u:3")

    sink["on_truncate"] = "keep"
    relay.restart()
    source.sql("USE shop; TRUNCATE u; INSERT INTO u VALUES (4, 4)")
    wait_for_keys(redis, "child:1", "u:3", "u:4")
    assert drifted(relay) == {"shop.child", "shop.u"}


def test_masked_snapshots_and_a_relay_that_loses_its_files(lab, redis):
    source = snapshots.shop(lab, 3000)
    copy = {**snapshots.INITIAL, "masks": {"shop.t": {"b": "text:hidden"}}, "sink": sink_to(redis, set=ROWS)}
    relay = lab.relay(source, {"cache": copy}, start="latest")

    def wait_until_masked():
        expected = {key: [*row[:2], "hidden"] for key, row in selected(source).items()}
        until(lambda: cached(redis) == expected, "the masked rows")

    snapshots.wait_until_done(relay, "cache")
    source.sql("USE shop; UPDATE t SET a = 0 WHERE id <= 50; DELETE FROM t WHERE id > 2950")
    wait_until_masked()
    relay.stop()
    shutil.rmtree(relay.data)
    source.sql("USE shop; UPDATE t SET a = 1 WHERE id <= 50; DELETE FROM t WHERE id > 2900")
    relay.start()
    wait_until_masked()
    redis.client.flushall()
    operating.command(relay, "snapshot", "cache")
    wait_until_masked()


def test_a_repeated_snapshot_deletes_the_keys_of_lost_rows(lab, redis):
    source = shop(lab, "INSERT INTO t VALUES (1, 1), (2, 2)")
    relay = start(lab, source, redis, set=ROWS, on_truncate="delete")
    wait_until_equal(redis, source)
    redis.client.set("other", "[]")
    source.sql("SET sql_log_bin = 0; DELETE FROM shop.t WHERE id = 1")
    operating.command(relay, "snapshot", "cache")
    wait_for_keys(redis, "t:2", "other")


@matrix(["freeze"], fault=["freeze", "kill"])
def test_a_standby_takes_over(lab, redis, fault):
    source, load = bench(lab)
    subscriptions = {"cache": subscription(sink_to(redis, set=BENCH_KEYS))}
    with (
        contextlib.closing(ZooKeeper()) as zookeeper,
        Cluster(lab, zookeeper, source, subscriptions, start="earliest") as cluster,
    ):
        leader = cluster.add()
        cluster.wait_until_leading(leader)
        standby = cluster.add()
        wait_for_writes(redis)
        (old,) = (it["id"] for it in redis.client.client_list() if it["name"].startswith("binrelay:"))
        cluster.cause(fault, leader)
        cluster.wait_until_leading(standby)
        until(lambda: old not in {it["id"] for it in redis.client.client_list()}, "the old connection to close")
        end_load(source, load)
        wait_until_equal(redis, source, "bench", BENCH_TABLES)
        cluster.mend(fault, leader)
        assert cached(redis) == selected(source, "bench", BENCH_TABLES)


def test_tls_and_check(lab):
    source = shop(lab, "CREATE TABLE other (id INT)", "INSERT INTO t VALUES (1, 1)")
    with contextlib.closing(Redis(tls=True)) as redis:
        sink = sink_to(redis, set=ROWS, url=redis.tls_url, ca_file=str(redis.ca_file))
        sinks = {
            "right": sink,
            "untrusted": sink_to(redis, set=ROWS, url=redis.tls_url),
            "wrong": sink | {"url": redis.tls_url.replace(PASSWORD, "hunter2")},
            "column": sink | {"delete": {"shop.t": "t:{nope}"}},
        }
        report = check(relay_of(lab, source.login.url, {name: subscription(it) for name, it in sinks.items()}))
        assert report.has("subscription right", "ok", "Redis at localhost.*connected")
        assert report.has("subscription right", "warning", "has a key for shop.other")
        assert report.has("subscription untrusted", "error", "certificate.*`ca_file`")
        assert report.has("subscription wrong", "error", "WRONGPASS.*`url`")
        assert report.has("subscription column", "error", "names `nope`")
        assert "hunter2" not in report.text
        assert not redis.client.keys()
        lab.relay(source, {"cache": subscription(sink)})
        wait_until_equal(redis, source)


def test_mistakes_in_the_configuration(lab):
    sink = {"type": "redis", "url": f"redis://:hunter2@{ports.HOST}:{ports.reserve()}", "set": ROWS}
    mistakes = [
        ({"url": None}, "`url` is missing"),
        ({"url": f"http://:hunter2@{ports.HOST}:{ports.reserve()}"}, "give a URL such as"),
        ({"set": None}, "add `delete` or `set`"),
        ({"set": {"shop": {"t": "t:{id}"}}}, "in quotes"),
        ({"set": {"shop.t": "t:{id"}}, "columns in braces"),
        ({"ttl": "0 s"}, "from 1 ms"),
    ]
    queues.check_mistakes(lab, sink, mistakes)
