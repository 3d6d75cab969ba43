"""Starting, repeating, pausing and watching snapshots, for SQL targets and Canal clients."""

import re
import shutil
import threading

import pytest

from e2e import canal_wire, checking, operating, snapshots
from e2e.operating import command, refusal
from e2e.snapshots import INITIAL, numbers, shop, wait_until_done
from e2e.sql_copies import two_targets
from e2e.sql_targets import assert_mirrored, drifted, wait_for, writer
from harness import monitoring, mysqld
from harness.endpoint import Endpoint
from harness.matrix import matrix
from harness.programs import VERSIONS
from harness.relay import binary
from harness.wait import until


def start(lab, source, subscriptions, **settings):
    return lab.relay(source, subscriptions, start="latest", **settings)


def test_one_command_makes_and_keeps_a_mirror(lab):
    source, target = shop(lab, 100), lab.server()
    source.sql("CREATE DATABASE other; CREATE TABLE other.t (id INT PRIMARY KEY)")
    urls = ["--source", source.login.url, "--sink", writer(target).url]
    places = ["--data-dir", lab.directory / "data", "--listen-http", "127.0.0.1:0"]
    relay = lab.spawn([binary(), "run", *urls, "--include", r"shop\..*", *places], "mirror")
    for statement in ["DO 0", "ALTER TABLE shop.t ADD c INT DEFAULT 5; DELETE FROM shop.t WHERE id > 50"]:
        source.sql(statement)
        until(lambda: relay.check() or target.contents(r"shop\.t") == source.contents(r"shop\.t"), "the rows")
    assert target.sql("SHOW DATABASES LIKE 'other'") == []


def test_a_first_snapshot_that_cannot_start_is_cancelled_without_a_trace(lab):
    source, target = lab.server(), lab.server()
    mirror = {"copy": {"include": r"shop\..*", "sink": {"type": "sql", "url": writer(target).url, "mirror": True}}}
    relay = start(lab, source, mirror, snapshot_url=Endpoint(source.port, "nobody", "wrong").url)
    relay.wait_for_log("sink copy: delivering")
    source.sql("CREATE DATABASE shop; CREATE TABLE shop.t (id INT PRIMARY KEY)")
    assert_mirrored(relay, source, target)
    command(relay, "snapshot", "copy", "shop.t", "--no-wait")
    relay.wait_for_log("cannot start a snapshot")
    source.sql("INSERT INTO shop.t VALUES (1)")
    assert_mirrored(relay, source, target)
    command(relay, "snapshot", "copy", "--cancel")
    relay.stop()
    relay.start()
    source.sql("INSERT INTO shop.t VALUES (2)")
    assert_mirrored(relay, source, target)


@matrix(["8.4"], version=VERSIONS)
def test_a_mirror_creates_databases_tables_views_and_routines(lab, version):
    source, target = shop(lab, 10, version), lab.server(version)
    source.sql("""
        CREATE DATABASE `empty` CHARSET gbk; USE shop; SET sql_mode = 'ANSI_QUOTES';
        CREATE FUNCTION "twice" (n INT) RETURNS TEXT CHARSET utf8mb4 DETERMINISTIC RETURN CONCAT('é', 2 * n);
        CREATE PROCEDURE listing () SELECT COUNT(*) FROM "t";
        CREATE VIEW z AS SELECT twice(id) n FROM t; CREATE VIEW a AS SELECT MAX(n) FROM z;
        CREATE TABLE parts (id INT AUTO_INCREMENT PRIMARY KEY, at TIMESTAMP NULL, d DATE DEFAULT '0000-00-00')
            AUTO_INCREMENT = 50 PARTITION BY HASH (id) PARTITIONS 2;
        CREATE TABLE child (id INT PRIMARY KEY, t INT, FOREIGN KEY (t) REFERENCES t (id));
        INSERT INTO child VALUES (1, 1);
        CREATE TABLE isam (id INT PRIMARY KEY) ENGINE=MyISAM; INSERT INTO isam VALUES (1), (2);
        CREATE USER viewer IDENTIFIED BY 'secret';
        GRANT SELECT, SHOW VIEW, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO viewer
    """)
    if source.is_mariadb:
        source.sql("CREATE SEQUENCE shop.numbers; DO NEXTVAL(shop.numbers)")
    source.purge()
    relay = start(lab, Endpoint(source.port, "viewer", "secret"), snapshots.mirror(target))
    wait_until_done(relay)
    assert_mirrored(relay, source, target)
    for query in [
        "SELECT * FROM shop.a",
        "SHOW CREATE DATABASE `empty`",
        "SHOW CREATE TABLE shop.parts",
        "CALL shop.listing",
    ]:
        assert target.sql(query) == source.sql(query)
    assert not re.search("WARN (sink|snapshot)", relay.log_text())


def test_a_mirror_overwrites_other_rows_only_if_told_to(lab):
    source, target = shop(lab, 10), lab.server()
    target.sql("CREATE DATABASE shop; CREATE TABLE shop.t (other INT); INSERT INTO shop.t VALUES (99)")
    relay = start(lab, source, snapshots.mirror(target))
    relay.wait_for_log('shop.t already has rows.*on_conflict = "overwrite"')
    assert "not stopped at a transaction" in refusal(relay, "step", "copy")
    assert target.sql("SELECT * FROM shop.t") == [(99,)]
    relay.config["subscription"]["copy"]["sink"]["on_conflict"] = "overwrite"
    operating.reload(relay)
    wait_until_done(relay)
    assert_mirrored(relay, source, target)


def test_a_table_that_a_reload_adds_is_copied_alone(lab):
    source, target = shop(lab, 10), lab.server()
    source.sql(f"CREATE TABLE shop.u LIKE shop.t; INSERT INTO shop.u SELECT n, 0, '' FROM {numbers(3000)}")
    relay = start(lab, source, snapshots.mirror(target, {"tables": "shop.t"}))
    wait_until_done(relay)
    relay.stop()
    # The sink is behind these when it gets the table.
    source.sql("UPDATE shop.u SET a = 1; ALTER TABLE shop.u ADD c INT; UPDATE shop.t SET a = 1")
    relay.config["subscription"]["copy"]["tables"] = "shop.t, shop.u"
    relay.start()
    snapshots.wait_for_rows(relay, 3000)
    source.sql("CREATE TABLE shop.v LIKE shop.t; INSERT INTO shop.v SELECT * FROM shop.t")
    wait_until_done(relay)
    relay.config["subscription"]["copy"]["tables"] = "shop.t, shop.u, shop.v"
    operating.reload(relay)
    until(lambda: [it["table"] for it in snapshots.status(relay)["tables"]] == ["shop.v"], "the third table")
    wait_until_done(relay)
    assert_mirrored(relay, source, target)


@two_targets
def test_a_second_copy_repairs_a_target_and_unblocks_its_sink(lab, copy):
    source = shop(lab, 3000)
    source.sql("""
        USE shop; UPDATE t SET b = id; CREATE TABLE bag (a INT); INSERT INTO bag VALUES (1), (1);
        CREATE TABLE kid (id INT PRIMARY KEY, t INT, FOREIGN KEY (t) REFERENCES t (id));
        INSERT INTO kid VALUES (1, 2999)
    """)
    copy.sql("""
        CREATE TABLE t (id INT PRIMARY KEY, a INT, b VARCHAR(20) UNIQUE); CREATE TABLE bag (a INT);
        CREATE TABLE kid (id INT PRIMARY KEY, t INT, FOREIGN KEY (t) REFERENCES t (id))
    """)
    relay = start(lab, source, {"copy": {**INITIAL, "sink": {"type": "sql", "url": copy.url}}})

    def assert_same():
        copy.wait_for(relay, source)
        for table in ("t", "bag", "kid"):
            assert copy.rows(f"SELECT * FROM {table} ORDER BY 1") == source.sql(
                f"SELECT * FROM shop.{table} ORDER BY 1"
            )

    wait_until_done(relay)
    assert_same()
    # The extra row has the unique value of one that the source has.
    copy.sql("""
        DELETE FROM t WHERE id IN (5, 2000); INSERT INTO t VALUES (-1, 0, 'extra'), (9000, 0, '2000');
        UPDATE t SET a = 0 WHERE id = 9; INSERT INTO bag VALUES (2)
    """)
    source.sql("UPDATE shop.t SET a = 55 WHERE id = 5")
    relay.wait_for_log("has no such row.*binrelay snapshot")
    assert "no table shop.nothing; choose among shop.bag" in refusal(relay, "snapshot", "copy", "shop.nothing")
    assert "copied 3002 rows of 2 tables" in command(relay, "snapshot", "copy", "SHOP.T", "shop.bag")
    assert_same()
    assert drifted(relay) == {}


def test_a_snapshot_is_paused_watched_and_cancelled(lab):
    source, target = shop(lab, 20_000), lab.server()
    source.sql("ANALYZE TABLE shop.t")
    relay = start(lab, source, snapshots.mirror(target), snapshot_rows_per_second=1000)
    shown = snapshots.wait_for_rows(relay, 1000)
    (table,) = shown["tables"]
    assert (shown["state"], table["table"], table["state"]) == ("copying", "shop.t", "copying")
    assert 10_000 < table["estimated_rows"] < 40_000
    assert 0 < table["rows_per_second"] < 2000
    assert table["seconds_left"] > 5
    labels = '{source="main",subscription="copy",cursor="sink",table="shop.t"}'
    assert monitoring.metrics(relay)[f"binrelay_snapshot_table_rows{labels}"] >= 1000
    assert "shop.t is copying: " in command(relay, "status")
    assert "snapshot --cancel" in refusal(relay, "seek", "copy", "latest")

    command(relay, "snapshot", "copy", "--pause")
    relay.restart()
    paused = until(lambda: (it := snapshots.status(relay))["state"] == "paused" and it, "the pause")
    # Changes keep flowing, also for rows that are not copied yet.
    source.sql("UPDATE shop.t SET b = 'live' WHERE id IN (1, 20000)")
    wait_for(relay, source, target)
    assert target.sql("SELECT COUNT(*), SUM(b = 'live') FROM shop.t") == [(paused["rows"] + 1, 2)]
    command(relay, "snapshot", "copy", "--resume")
    snapshots.wait_for_rows(relay, paused["rows"] + 1)
    assert "may lack rows of shop.t" in command(relay, "snapshot", "copy", "--cancel")
    assert "cancelled" in drifted(relay)["shop.t"]
    assert "no snapshot under way" in refusal(relay, "snapshot", "copy", "--pause")

    del relay.config["source"]["main"]["snapshot_rows_per_second"]
    operating.reload(relay)
    command(relay, "snapshot", "copy")
    assert_mirrored(relay, source, target)
    assert drifted(relay) == {}
    assert [it.name for it in (relay.data / "sources/main/snapshots/copy/sink").iterdir()] == ["queue.state"]


def test_a_lost_data_directory_repeats_only_an_unfinished_snapshot(lab):
    source, target = shop(lab, 6000), lab.server()
    relay = start(lab, source, snapshots.mirror(target), snapshot_rows_per_second=200)
    snapshots.wait_for_rows(relay, 400)
    relay.config["source"]["main"]["snapshot_rows_per_second"] = None  # From the next start on.
    for expected in (1, 0):
        relay.kill()
        shutil.rmtree(relay.data)
        source.sql("DELETE FROM shop.t ORDER BY id LIMIT 5")
        relay.start()
        wait_until_done(relay)
        assert_mirrored(relay, source, target)
        assert len(operating.subscription(relay, "copy")["snapshots"]) == expected


def test_when_needed_copies_again_after_retention_has_overtaken_the_cursor(lab):
    source, target = shop(lab, 100), lab.server(shared=False)
    subscriptions = snapshots.mirror(target, {"snapshot": "when_needed"}) | {"all": {"snapshot": "when_needed"}}
    relay = start(lab, source, subscriptions, retain_size="1 MiB")
    wire = canal_wire.subscribed(relay)
    assert len(list(canal_wire.inserted_rows(wire, 100))) == 100
    wire.close()
    wait_until_done(relay)
    target.stop()
    source.sql("DELETE FROM shop.t WHERE id > 50; ALTER TABLE shop.t ADD c LONGTEXT")
    for filler in "xyz":
        source.sql(f"UPDATE shop.t SET c = REPEAT('{filler}', 850000) WHERE id = 1")
        source.rotate()
    relay.wait_for_log("retention has removed changes that cursor all/canal-1001")
    target.start()
    relay.wait_for_log("snapshot copy/sink: copying every table again")
    wait_until_done(relay)
    assert_mirrored(relay, source, target)
    rows = canal_wire.inserted_rows(canal_wire.subscribed(relay), 50)
    assert [int(row["id"]) for _, row in rows] == list(range(1, 51))


def test_a_canal_client_gets_each_row_once_across_rollbacks_and_restarts(lab):
    source = shop(lab, 5000)
    relay = start(lab, source, {"all": {**INITIAL}}, snapshot_rows_per_second=4000)
    wire, received = canal_wire.subscribed(relay), []

    def next_batch():
        return until(lambda: (it := wire.get(20, timeout=100)).encoded and it, "a batch")

    for turn in range(1000):
        batch = next_batch()
        if turn % 3 == 0:
            wire.rollback()
            again = next_batch()
            assert again.encoded[0] == batch.encoded[0]
            batch = again
        wire.ack(batch.id)
        received += [key for entry in batch.entries for _, key in canal_wire.rows(entry)]
        if turn == 2:
            source.sql("INSERT INTO shop.t VALUES (0, 0, 'live')")
            # The answer shows that the acknowledgement has arrived.
            next_batch()
            wire.close()
            relay.restart()
            wire = canal_wire.subscribed(relay)
        if len(received) > 5000:
            break
    assert sorted(received) == list(range(5001))
    assert received.index(0) < 5000
    wait_until_done(relay, "all")
    command(relay, "snapshot", "all", "shop.t")
    assert len({row["id"] for _, row in canal_wire.inserted_rows(wire, 5001)}) == 5001
    source.sql("INSERT INTO shop.t VALUES (-1, 0, 'live')")
    assert next(canal_wire.inserted_rows(wire, 1))[1]["id"] == "-1"


@pytest.mark.full
def test_a_table_without_a_key_that_is_never_quiet_stops_with_the_remedy(lab):
    source, target, stopping = shop(lab, 10), lab.server(), threading.Event()
    source.sql(f"CREATE TABLE shop.busy (a INT) ENGINE=MyISAM; INSERT INTO shop.busy SELECT n FROM {numbers(2000)}")

    def write():
        with source.root.connect() as session, session.cursor() as cursor:
            while not stopping.wait(0.01):
                cursor.execute("INSERT INTO shop.busy VALUES (0)")

    writing = threading.Thread(target=write)
    writing.start()
    try:
        relay = start(lab, source, snapshots.mirror(target), snapshot_rows_per_second=5000)
        relay.wait_for_log("cannot copy shop.busy: it has no key.*Give it a primary key")
        assert not operating.status(relay)["health"]["ok"]
    finally:
        stopping.set()
        writing.join()
    wait_until_done(relay)
    assert_mirrored(relay, source, target)


def test_check_names_missing_grants_and_tables_without_a_key(lab):
    source, target = shop(lab, 1), lab.server()
    source.sql("""
        CREATE TABLE shop.bag (a INT); CREATE VIEW shop.v AS SELECT 1;
        CREATE USER partial IDENTIFIED BY 'secret'; GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO partial;
        GRANT SELECT ON shop.bag TO partial; GRANT SELECT (id) ON shop.t TO partial
    """)
    relay = checking.relay_of(lab, source.login.url, snapshots.mirror(target))
    report = checking.check(relay)
    assert report.code == 0
    assert report.has("subscription copy", "warning", "shop.bag has no key")
    assert report.has("subscription copy", "warning", f"views shop.v.*GRANT SHOW VIEW ON .* TO `{mysqld.USER}`")
    relay.config["source"]["main"]["url"] = Endpoint(source.port, "partial", "secret").url
    report = checking.check(relay)
    assert report.code == 1
    assert report.has("subscription copy", "error", "cannot read shop.t.*GRANT SELECT ON `shop`.`t`")


def test_a_target_that_allows_few_connections_is_written_on_one(lab):
    source, target = shop(lab, 12_000), lab.server()
    subscriptions = snapshots.mirror(target)
    target.sql("ALTER USER writer WITH MAX_USER_CONNECTIONS 3")
    relay = start(lab, source, subscriptions)
    wait_until_done(relay)
    assert "the rest of shop.t is copied on one connection" in relay.log_text()
    assert_mirrored(relay, source, target)


def test_a_reload_ends_the_wait_for_a_low_rate(lab):
    source, mirror = lab.server(), lab.server()
    source.sql(f"CREATE DATABASE shop; CREATE TABLE shop.keyless SELECT n FROM {snapshots.numbers(3000)}")
    relay = lab.relay(source, snapshots.mirror(mirror), start="latest", snapshot_rows_per_second=1)
    until(lambda: snapshots.status(relay)["rows"], "the first chunk")
    relay.config["source"]["main"]["snapshot_rows_per_second"] = None
    operating.reload(relay)
    snapshots.wait_until_done(relay)
    assert mirror.value("SELECT COUNT(*) FROM shop.keyless") == 3000


def test_a_log_that_is_behind_its_target_is_no_reason_to_copy_again(lab):
    source, target = snapshots.shop(lab, 10), lab.server()
    proxy = lab.proxy(source.login)
    relay = lab.relay(proxy.endpoint, snapshots.mirror(target, {"snapshot": "when_needed"}), start="latest")
    snapshots.wait_until_done(relay)
    relay.stop()
    earlier = shutil.copytree(relay.data, lab.directory / "earlier")
    source.sql("DELETE FROM shop.t WHERE id > 5")
    relay.start()
    until(lambda: target.value("SELECT COUNT(*) FROM shop.t") == 5, "the deletes")
    relay.stop()
    shutil.rmtree(relay.data)
    earlier.rename(relay.data)
    proxy.hold()
    relay.start()
    relay.wait_for_log("the target's position, .* is not in the log")
    proxy.admit()
    source.sql("DELETE FROM shop.t WHERE id > 4")
    until(lambda: target.value("SELECT COUNT(*) FROM shop.t") == 4, "the next delete")
    assert "copying every table again" not in relay.log_text()
