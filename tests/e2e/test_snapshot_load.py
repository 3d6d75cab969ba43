"""Snapshots under writers, DDL and kills. Each consumer must end equal to SELECT on the source."""

import json
import random
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e import operating, snapshots
from e2e.snapshots import INITIAL, Writers
from e2e.sql_targets import assert_mirrored
from e2e.test_all_consumers import kafka  # noqa: F401
from e2e.test_elasticsearch import node, target  # noqa: F401
from e2e.test_failover import QUICKLY, Pair
from harness import programs
from harness.matrix import MODES, matrix
from harness.programs import VERSIONS
from harness.wait import until

KEYS = {"plain": ("id",), "sparse": ("id",), "texts": ("k", "id"), "truncated": ("id",)}


def replayed(records):
    """The rows that Canal's flat messages leave, as a consumer that upserts has them."""
    tables = {name: {} for name in KEYS}
    for message in (json.loads(it.value) for it in records):
        if message["type"] == "TRUNCATE":
            tables[message["table"]].clear()
        for index, row in enumerate(message["data"] or []):
            rows, key = tables[message["table"]], KEYS[message["table"]]
            before = row | (message["old"][index] if message["old"] else {})
            rows.pop(tuple(before[it] for it in key), None)
            if message["type"] != "DELETE":
                rows[tuple(row[it] for it in key)] = tuple(row.values())
    return {name: sorted(rows.values()) for name, rows in tables.items()}


@pytest.mark.xdist_group("snapshot load")
@matrix(
    ["8.4-gtid-full", "5.7-position-minimal"],
    version=VERSIONS,
    mode=MODES,
    image=["full", "minimal"],
    unless=lambda version, mode, _: (version, mode) == ("mariadb", "position"),
)
def test_every_copy_equals_the_source_after_writers_ddl_and_kills(lab, kafka, target, version, mode, image):  # noqa: F811
    source, mirror, topic = lab.server(version, gtids=mode == "gtid"), lab.server(version), f"t{uuid.uuid4().hex[:8]}"
    seed, keyed = f"{version} {mode} {image}", {**INITIAL, "include": r"keyed\..*"}
    subscriptions = snapshots.mirror(mirror) | {"search": {**keyed, "sink": target.sink(on_truncate="delete")}}
    # A consumer cannot tell from a partial image that the relay has repeated a change of a key.
    if image == "full":
        subscriptions["events"] = {**keyed, "sink": {"type": "kafka", "brokers": kafka.address, "topic": topic}}
    chance = random.Random(seed)
    with Writers(source, seed, image) as writers:
        relay = lab.relay(source, subscriptions, start="latest", snapshot_rows_per_second=2000)
        for _ in range(3):
            snapshots.wait_for_rows(relay, chance.randint(1500, 2500))
            relay.kill()
            relay.start()
        relay.config["source"]["main"]["snapshot_rows_per_second"] = 6000
        operating.reload(relay)
        for name in subscriptions:
            snapshots.wait_until_done(relay, name)
        operating.command(relay, "snapshot", "search", "keyed.plain", "keyed.texts")
        operating.command(relay, "snapshot", "copy", "related.child", "keyed.plain", "related.no_key")
    assert writers.statement_count > 500
    assert_mirrored(relay, source, mirror)
    for table, key in KEYS.items():
        target.assert_same(source, f"keyed.{table}", key=key)
    if image == "full":
        rows = {name: sorted(tuple(map(str, it)) for it in source.sql(f"SELECT * FROM keyed.{name}")) for name in KEYS}
        until(lambda: replayed(kafka.read(topic)) == rows, "the topic to equal the source")
    assert operating.status(relay)["health"] == {"ok": True, "reasons": []}


def semi_synchronous(lab, version, mode):
    """A source whose commits wait, once that is on, for a replica that it does not have."""
    role = "master" if version in ("5.7", "8.0", "mariadb") else "source"
    plugin = {"plugin-dir": str(programs.of(version).prefix / "lib/plugin"), "plugin-load-add": f"semisync_{role}.so"}
    options = plugin if version != "mariadb" else {}
    options |= {f"rpl-semi-sync-{role}-timeout": 600_000, f"rpl-semi-sync-{role}-wait-point": "AFTER_SYNC"}
    source = snapshots.shop(lab, 3000, version, gtids=mode == "gtid", options=options)
    return source, f"SET GLOBAL rpl_semi_sync_{role}_enabled = "


@matrix(
    ["8.0-gtid", "8.0-position"],
    version=VERSIONS,
    mode=MODES,
    unless=lambda version, mode: (version, mode) == ("mariadb", "position"),
)
def test_a_commit_that_is_logged_and_not_yet_visible_is_copied(lab, version, mode):
    (source, switch), mirror = semi_synchronous(lab, version, mode), lab.server(version)
    source.sql(switch + "ON")
    before = source.position()
    changes = """
        USE shop; BEGIN; INSERT INTO t VALUES (0, 0, 'new'), (5000, 0, 'new'); DELETE FROM t WHERE id = 7;
        UPDATE t SET b = 'changed' WHERE id IN (1, 2999); UPDATE t SET id = -1 WHERE id = 2500; COMMIT
    """
    with ThreadPoolExecutor() as pool:
        commit = pool.submit(source.sql, changes)
        try:
            until(lambda: source.position() > before, "the commit to be logged")
            relay = lab.relay(source, snapshots.mirror(mirror), start="latest")
            snapshots.wait_until_done(relay)
            assert source.value("SELECT COUNT(*) FROM shop.t WHERE b <> 'old'") == 0
            assert mirror.value("SELECT COUNT(*) FROM shop.t WHERE b <> 'old'") == 4
        finally:
            source.sql(switch + "OFF")
        commit.result()
    assert_mirrored(relay, source, mirror)


@matrix(["8.4"], version=VERSIONS)
def test_a_snapshot_goes_on_after_a_failover(lab, version):
    pair, mirror = Pair(lab, version), lab.server(version)
    source, standby = pair.source, pair.standby
    source.sql("CREATE TABLE shop.t (id INT PRIMARY KEY, a INT)")
    source.sql(f"INSERT INTO shop.t SELECT n, 0 FROM {snapshots.numbers(6000)}")
    pair.link.wait_for(source)
    settings = {"standby": [standby.login.url], "snapshot_rows_per_second": 2000, **QUICKLY}
    relay = lab.relay(source, snapshots.mirror(mirror), **settings)
    snapshots.wait_for_rows(relay, 2000)
    source.kill()
    pair.promote()
    standby.sql("UPDATE shop.t SET a = 1 WHERE id % 100 = 0")
    snapshots.wait_until_done(relay)
    until(lambda: mirror.contents(r"shop\..*") == standby.contents(r"shop\..*"), "the mirror to equal the standby")
    (copied,) = (it["rows"] for it in snapshots.status(relay)["tables"] if it["table"] == "shop.t")
    assert copied == 6000


@matrix(["8.4"], version=VERSIONS)
def test_rows_come_from_a_replica_that_lags(lab, version):
    pair, mirror = Pair(lab, version), lab.server(version)
    source, replica = pair.source, pair.standby
    source.sql(f"""
        USE shop; CREATE TABLE t (id INT PRIMARY KEY, a INT); INSERT INTO t SELECT n, 0 FROM {snapshots.numbers(6000)}
    """)
    relay = lab.relay(source, snapshots.mirror(mirror), snapshot_url=replica.login.url, snapshot_rows_per_second=3000)
    until(lambda: mirror.sql("SHOW DATABASES LIKE 'shop'") and snapshots.status(relay)["rows"] > 1000, "some rows")
    replica.sql(replica.dialect("STOP REPLICA"))
    source.sql("UPDATE shop.t SET a = 1 WHERE id % 3 = 0; DELETE FROM shop.t WHERE id % 7 = 0")
    read = "SHOW GLOBAL STATUS LIKE 'Handler_read_next'"
    before = int(source.sql(read)[0][1])
    snapshots.wait_until_done(relay)
    assert int(source.sql(read)[0][1]) - before < 1000
    assert replica.value("SELECT SUM(a) FROM shop.t") == 0
    assert_mirrored(relay, source, mirror)
