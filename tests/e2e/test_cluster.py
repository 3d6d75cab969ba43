"""Operating a cluster: handovers, relays that join, commands, and ZooKeeper's own faults and logins."""

import contextlib
import tomllib
import uuid
from pathlib import Path

import pytest

from e2e import canal_wire, operating, queues, snapshots
from e2e.cluster import Cluster, led_by
from e2e.common import assert_same_data
from e2e.scenarios import prepare_xa
from harness import certificate, events, java, monitoring, process
from harness.endpoint import Position
from harness.kafka import Kafka
from harness.matrix import matrix
from harness.relay import binary
from harness.wait import until
from harness.zookeeper import ZooKeeper

LEDGER = "CREATE DATABASE shop; CREATE TABLE shop.ledger (n INT, note TEXT)"


@pytest.fixture(scope="module")
def server():
    with contextlib.closing(ZooKeeper()) as it:
        yield it


@pytest.fixture
def zookeeper(server):
    server.start()
    return server


def insert(source, numbers, table="ledger"):
    source.sql(";".join(f"INSERT INTO shop.{table} VALUES ({number}, 'note')" for number in numbers))


def mirror(target, **settings):
    return {"include": r"shop\..*", **operating.mirror_of(target), **settings}


def wait_for_copy(target, source):
    until(lambda: target.contents(r"shop\..*") == source.contents(r"shop\..*"), "the mirror to equal the source")


def canal_rows(relay, count, destination="all", client_id=1001):
    """Reads and acknowledges that many inserted rows."""
    wire = canal_wire.subscribed(relay, destination, client_id)
    return [row for _, row in canal_wire.inserted_rows(wire, count)]


def test_leaders_spread_and_a_rolling_restart_repeats_nothing(lab, zookeeper):
    source, topics = lab.server(), [f"t{uuid.uuid4().hex[:8]}" for _ in range(2)]
    source.sql(queues.SHOP)
    with contextlib.closing(Kafka()) as kafka:
        # Without transactions, only the handover itself prevents repeats.
        sink = {"type": "kafka", "brokers": kafka.address, "exactly_once": False}
        subscriptions = {topic: queues.subscription({**sink, "topic": topic}) for topic in topics}
        settings = {"session_timeout": "15 s"}
        with Cluster(lab, zookeeper, source, subscriptions, settings=settings, start="earliest") as cluster:
            relays, numbers = [cluster.add(), cluster.add()], iter(range(1_000_000))

            def while_writing(condition, what):
                until(lambda: insert(source, [next(numbers)], "orders") or condition(), what)

            while_writing(lambda: [len(led_by(it)) for it in relays] == [1, 1], "each relay to lead one sink")
            for relay, other in (relays, reversed(relays)):
                until(lambda it=relay: operating.status(it)["health"]["ok"], "a healthy relay")
                (standby,) = until(
                    lambda it=relay: [
                        s for s in operating.status(it)["subscriptions"] if s.get("is_standby") and "leader" in s
                    ],
                    "the leader's name",
                )
                assert (standby["state"], standby["leader"]["relay"]) == ("standby", other.config["listen"]["canal"])
                assert f"leader at {other.config['listen']['canal']}" in operating.command(relay, "status")
                code, metrics = monitoring.request(relay.ports["http"], "/metrics")
                assert code == 200
                assert "binrelay_cluster_relays 2\n" in metrics

                insert(source, [next(numbers) for _ in range(50)], "orders")
                relay.stop()
                # Its session has not had time to expire.
                until(lambda it=other: len(led_by(it)) == 2, "the handover", timeout=9)
                relay.start(wait=False)
                cluster.wait_until_able(relay)
                while_writing(lambda: [len(led_by(it)) for it in relays] == [1, 1], "the sinks to spread again")
            insert(source, [last := next(numbers)], "orders")
            for topic in topics:
                assert queues.ids(queues.wait_for_ids(kafka, topic, last)) == list(map(str, range(last + 1)))


@matrix(["8.4-gtid"], version=("5.7", "8.4", "mariadb"), mode=("gtid", "position"))
def test_a_relay_that_joins_later_gets_the_positions_and_schemas_that_it_needs(lab, zookeeper, version, mode):
    source = lab.server(version, gtids=mode == "gtid")
    source.sql("CREATE DATABASE shop; CREATE TABLE shop.flags (id INTEGER PRIMARY KEY, is_on BOOL, secret TEXT)")
    rules = {"exclude_columns": {"shop.flags": ["secret"]}}
    with Cluster(lab, zookeeper, source, {"all": rules, "twin": dict(rules)}) as cluster:
        first = cluster.add()
        cluster.wait_until_leading(first)
        source.sql("ALTER TABLE shop.flags CHANGE secret renamed TEXT")
        source.rotate()
        source.sql("INSERT INTO shop.flags VALUES (1, 1, 'hidden')")
        assert canal_rows(first, 1) == canal_rows(first, 1, "twin") == [{"id": "1", "is_on": "1"}]
        source.sql("INSERT INTO shop.flags VALUES (2, 1, 'hidden'); ALTER TABLE shop.flags CHANGE is_on later BIGINT")
        source.rotate()
        source.sql("INSERT INTO shop.flags VALUES (3, 7, 'hidden')")
        from_first = row_entries(first, "twin")
        # Only the cluster can now tell how the table was before either ALTER.
        first.stop()

        second = cluster.add()
        cluster.wait_until_leading(second)
        assert second.binlogs()[0].name != "binlog.000001"
        from_second = row_entries(second, "all")
        assert from_second == from_first
        assert [[it.name for it in row] for row in from_second] == [["id", "is_on"], ["id", "later"]]


def test_a_relay_that_joins_knows_the_renames_of_purged_files(lab, zookeeper):
    source = lab.server()
    source.sql("CREATE DATABASE shop; CREATE TABLE shop.flags (id INT PRIMARY KEY, note TEXT, secret TEXT)")
    with Cluster(lab, zookeeper, source, {"all": {"exclude_columns": {"shop.flags": ["secret"]}}}) as cluster:
        first = cluster.add()
        source.sql("ALTER TABLE shop.flags CHANGE secret renamed TEXT")
        first.wait_for(source)
        first.stop()
        source.purge()
        second = cluster.add()
        source.sql("INSERT INTO shop.flags VALUES (1, 'open', 'hidden')")
        second.wait_for(source)
        start = Position(source.position().file, 4)
        sent = b"".join(it.raw for it in events.dump(second.endpoint(), start))
        assert (b"open" in sent, b"hidden" in sent) == (True, False)


def test_a_relay_that_joins_gets_the_prepare_of_an_open_xa_transaction(lab, zookeeper):
    source, target = lab.server(), lab.server()
    with Cluster(lab, zookeeper, source, {"copy": mirror(target)}) as cluster:
        first = cluster.add()
        source.sql(LEDGER)
        prepare_xa(source, "x", "INSERT INTO ledger VALUES (1, 'xa')")
        source.rotate()
        insert(source, [2])
        wait_for_copy(target, source)
        first.stop()
        cluster.add()
        source.sql("XA COMMIT 'x'")
        wait_for_copy(target, source)


def test_only_a_seek_that_succeeds_ends_the_wait_for_a_lost_position(lab, zookeeper):
    source, other, target = lab.server(), lab.server(), lab.server()
    source.sql(LEDGER)
    other.sql(LEDGER)
    with Cluster(lab, zookeeper, source, {"copy": mirror(target)}, start="earliest") as cluster:
        first = cluster.add()
        wait_for_copy(target, source)
        first.stop()
        cluster.config["source"]["main"]["url"] = other.login.url
        relay = cluster.add(wait=False)
        relay.wait_for_log("cluster: subscription copy: it leads once the log has reached")
        assert not operating.status(relay)["health"]["ok"]
        assert "omit --client" in operating.refusal(relay, "seek", "copy", "latest", "--client", "7")
        assert not led_by(relay)
        operating.command(relay, "seek", "copy", "latest")
        insert(other, [1])
        wait_for_copy(target, other)
        relay.stop()
        cluster.add()
        insert(other, [2])
        wait_for_copy(target, other)


@matrix(["8.4"], version=["8.4", "mariadb"])
def test_a_position_inside_a_lost_transaction_is_not_taken_for_one_in_the_next(lab, zookeeper, version):
    source, promoted = lab.server(version), lab.server(version, options={"log-slave-updates": 1})
    link = lab.idle_replica(promoted)
    link.follow(source.login)
    source.sql(LEDGER)
    link.wait_for(source)
    link.control("STOP REPLICA; RESET REPLICA ALL")
    rows = "; ".join(f"INSERT INTO shop.ledger VALUES ({number}, REPEAT('x', 2000))" for number in range(9))
    with Cluster(lab, zookeeper, source, {"all": {"start": "earliest"}}, start="earliest") as cluster:
        first = cluster.add()
        cluster.wait_until_leading(first)
        # Another client stops just before the transaction, which is no obstacle.
        canal_wire.subscribed(first, client_id=2).take(2)
        for server in (source, promoted):
            server.sql(f"BEGIN; {rows}; COMMIT")
        wire, count = canal_wire.subscribed(first), 0
        while count < 2:
            batch = wire.get(1)
            if batch.encoded:
                assert wire.ack(batch.id) is None
                count += sum(bool(canal_wire.rows(it)) for it in batch.entries)
        assert count < 9
        wire.close()
        first.stop()

        cluster.config["source"]["main"]["url"] = promoted.login.url
        second = cluster.add(wait=False)
        second.wait_for_log("cluster: subscription all: it leads once the log has reached")
        operating.command(second, "seek", "all", "earliest", "--client", "1001")
        cluster.wait_until_leading(second)
        for client_id in (1001, 2):
            assert [int(it["n"]) for it in canal_rows(second, 9, client_id=client_id)] == list(range(9))


def test_a_seek_while_the_log_is_behind_leaves_the_other_cursors_alone(lab, zookeeper):
    source = lab.server()
    source.sql(LEDGER)
    proxy = lab.proxy(source.login)

    def numbers(relay, count, client_id):
        return [int(it["n"]) for it in canal_rows(relay, count, client_id=client_id)]

    with Cluster(lab, zookeeper, source, {"all": {"start": "earliest"}}, start="earliest") as cluster:
        first = cluster.add()
        cluster.wait_until_leading(first)
        insert(source, [1])
        assert numbers(first, 1, 1) == numbers(first, 1, 2) == [1]
        cluster.config["source"]["main"]["url"] = proxy.endpoint.url
        second = cluster.add()
        proxy.hold()
        proxy.cut()
        insert(source, [2])
        assert numbers(first, 1, 1) == numbers(first, 1, 2) == [2]
        first.stop()
        until(lambda: "it leads once the log" in operating.command(second, "status"), "the wait for the log")
        operating.command(second, "seek", "all", "earliest", "--client", "1")
        assert not led_by(second)
        proxy.admit()
        cluster.wait_until_leading(second)
        insert(source, [3])
        assert (numbers(second, 3, 1), numbers(second, 1, 2)) == ([1, 2, 3], [3])


@pytest.mark.parametrize("ending", ["arrives", "is_lost"])
def test_a_snapshot_outlasts_a_refused_seek_and_can_be_cancelled(lab, zookeeper, ending):
    source, target = snapshots.shop(lab, 3000), lab.server()
    proxy = lab.proxy(source.login)
    with Cluster(lab, zookeeper, source, snapshots.mirror(target), snapshot_rows_per_second=100) as cluster:
        first = cluster.add()
        cluster.wait_until_leading(first)
        cluster.config["source"]["main"] = {"url": proxy.endpoint.url}
        second = cluster.add()
        proxy.hold()
        proxy.cut()
        source.sql("UPDATE shop.t SET a = 0 WHERE id = 1")
        rows = snapshots.status(first)["rows"]
        until(lambda: snapshots.status(first)["rows"] > rows + 100, "chunks beyond the standby's log")
        first.kill()
        until(lambda: "it leads once the log" in operating.command(second, "status"), "the wait for the log")
        assert "snapshot --cancel" in operating.refusal(second, "seek", "copy", "earliest")
        if ending == "arrives":
            proxy.admit()
            wait_for_copy(target, source)
        else:
            assert "cancelled the snapshot" in operating.command(second, "snapshot", "copy", "--cancel")
            operating.command(second, "seek", "copy", "latest")
            cluster.wait_until_leading(second)


def test_a_standby_warns_of_another_sink_and_a_later_login_closes_the_nodes(lab, zookeeper):
    source, target = lab.server(), lab.server()
    with Cluster(lab, zookeeper, source, {"copy": mirror(target)}, start="earliest") as cluster:
        leader = cluster.add()
        cluster.wait_until_leading(leader)
        cluster.config["subscription"]["copy"]["sink"]["snapshot_threads"] = 1
        standby = cluster.add()
        until(lambda: "its settings differ" in operating.command(standby, "status"), "the warning")
        leader.stop()
        standby.stop()
        leader.config["cluster"] |= {"user": "relay", "password": "zookeeper-password"}
        leader.start(wait=False)
        cluster.wait_until_able(leader)
        standby.start(wait=False)
        standby.wait_for_log("cluster: .*give every relay the same `user` and `password`")


def test_a_standby_warns_of_another_mask_key(lab, zookeeper):
    source = lab.server()
    source.sql(LEDGER)
    rules = {"masks": {"shop.ledger": {"note": "hash"}}, "mask_key": "one secret"}
    with Cluster(lab, zookeeper, source, {"all": rules}) as cluster:
        cluster.wait_until_leading(cluster.add())
        rules["mask_key"] = "another secret"
        standby = cluster.add()
        until(lambda: "its settings differ" in operating.command(standby, "status"), "the warning")
        standby.config["subscription"]["all"]["mask_key"] = "one secret"
        operating.reload(standby)
        until(lambda: "its settings differ" not in operating.command(standby, "status"), "the warning to end")


def row_entries(relay, destination):
    """The columns of the next two rows with their types, which stay unacknowledged."""
    found = canal_wire.subscribed(relay, destination).batch(7).entries
    changes = [canal_wire.entries.RowChange.FromString(it.storeValue) for it in found if canal_wire.rows(it)]
    return [list(row.afterColumns) for change in changes for row in change.rowDatas]


def test_commands_work_on_a_standby_and_outlast_a_takeover(lab, zookeeper):
    source, target = lab.server(), lab.server()
    source.sql(LEDGER)
    insert(source, [1])
    with Cluster(lab, zookeeper, source, {"copy": mirror(target)}, start="earliest") as cluster:
        leader = cluster.add()
        wait_for_copy(target, source)
        standby = cluster.add()
        target.sql("RENAME TABLE shop.ledger TO shop.away")
        insert(source, [2])
        operating.wait_for_state(leader, "copy", "retrying")
        until(
            lambda: operating.subscription(standby, "copy").get("leader", {}).get("state") == "retrying",
            "the leader's state",
        )
        assert operating.status(standby)["health"]["ok"]
        assert "moved cursor copy/sink" in operating.command(standby, "seek", "copy", "latest")
        leader.kill()
        assert "are in ZooKeeper" in operating.refusal(leader, "seek", "copy", "earliest")
        target.sql("RENAME TABLE shop.away TO shop.ledger")
        insert(source, [3])
        until(lambda: target.sql("SELECT n FROM shop.ledger") == [(1,), (3,)], "the row after the seek")

        leader.start(wait=False)
        cluster.wait_until_able(leader)
        operating.command(leader, "snapshot", "copy")
        wait_for_copy(target, source)


def test_a_frozen_leaders_open_transaction_neither_blocks_nor_commits(lab, zookeeper):
    source, target = lab.server(), lab.server()
    source.sql(f"{LEDGER}; CREATE TABLE shop.one (id INT PRIMARY KEY, n INT); INSERT INTO shop.one VALUES (1, 0)")
    with Cluster(lab, zookeeper, source, {"copy": mirror(target)}, start="earliest") as cluster:
        leader = cluster.add()
        wait_for_copy(target, source)
        standby = cluster.add()
        with target.root.connect() as blocker:
            blocker.query("BEGIN")
            blocker.query("UPDATE shop.one SET n = n")
            source.sql("BEGIN; INSERT INTO shop.ledger VALUES (1, 'once'); UPDATE shop.one SET n = n + 1; COMMIT")
            until(lambda: target.sql("SHOW STATUS LIKE 'Innodb_row_lock_current_waits'")[0][1] != "0", "a lock wait")
            cluster.cause("freeze", leader)
            blocker.query("ROLLBACK")
        wait_for_copy(target, source)
        cluster.mend("freeze", leader)
        insert(source, [2])
        wait_for_copy(target, source)
        assert led_by(standby) == {"copy"}


def test_without_zookeeper_replicas_go_on_and_no_position_is_lost_with_its_data(lab, zookeeper):
    source = lab.server()
    source.sql(LEDGER)
    with Cluster(lab, zookeeper, source, {"all": {"start": "earliest"}}, start="earliest") as cluster:
        relays = [cluster.add(), cluster.add()]
        leader, standby = sorted(relays, key=lambda it: -len(led_by(it)))
        refused = canal_wire.Wire(standby)
        assert refused.log_in() == canal_wire.OK
        assert "is a standby" in refused.subscribe().message
        replica = lab.replica(standby.endpoint())
        insert(source, [1])
        assert canal_rows(leader, 1) == [{"n": "1", "note": "note"}]
        cursor = lambda relay: [it["lag"]["bytes"] for it in operating.subscription(relay, "all")["cursors"]]  # noqa: E731
        until(lambda: cursor(standby) == [0], "the standby's cursor to follow")

        zookeeper.kill()
        until(lambda: not any(map(led_by, relays)), "the leader to stop")
        insert(source, [2])
        assert_same_data(replica, source)
        assert "ZooKeeper" in until(lambda: operating.status(leader)["health"]["reasons"], "a reason")[0]
        assert operating.status(leader)["readiness"]["ok"]

        leader.kill()
        zookeeper.erase()
        cluster.wait_until_leading(standby)
        assert canal_rows(standby, 1) == [{"n": "2", "note": "note"}]


def test_zookeepers_login_and_tls(lab, zookeeper):
    source = lab.server()
    source.sql(LEDGER)
    login = {"user": "relay", "password": "zookeeper-password"}
    with Cluster(lab, zookeeper, source, {"all": {"start": "earliest"}}, settings=login, start="earliest") as cluster:
        public, private = certificate.create(lab.directory, "client", signed_by=zookeeper.authority)
        files = {"tls_ca": zookeeper.authority[0], "tls_certificate": public, "tls_key": private}
        tls = {"zookeeper": zookeeper.tls_address + cluster.chroot, **{key: str(it) for key, it in files.items()}}
        cluster.settings = login | tls
        relay = cluster.add()
        cluster.wait_until_leading(relay)
        assert "ZooKeeper answers, and lists 1 relay" in operating.command(relay, "check")
        # Canal's client has no login, and must still find the leader and add its own node.
        printed = cluster.spawn_canal_client("all")
        insert(source, [1])
        until(lambda: "row shop.ledger 1" in printed.read_text(), "the row at Canal's client")

        cluster.settings = login | {"password": "wrong"}
        stranger = cluster.add(wait=False)
        stranger.wait_for_log("cluster: .*give every relay the same `user` and `password`")
        assert "wrong" not in stranger.log_text()
        cluster.settings = login | tls | {"tls_ca": str(certificate.create(lab.directory, "other")[0])}
        cluster.add(wait=False).wait_for_log("cluster: ZooKeeper at localhost")


def test_import_reads_canals_cursors_from_zookeeper(lab, zookeeper):
    source, name = lab.server(), f"d{uuid.uuid4().hex[:8]}"
    source.sql(LEDGER)
    insert(source, [1, 2])
    commit = next(it for it in events.read(*source.binlogs()) if it.type == events.Type.XID)
    arguments = [
        zookeeper.address,
        name,
        r"shop\..*",
        str(source.port),
        "binlog.000001",
        str(commit.log_pos - len(commit.raw)),
    ]
    process.run(java.command(java.canal_parser(), Path(__file__).with_name("java") / "CanalCursor.java", *arguments))
    (lab.directory / name).mkdir()
    (lab.directory / "canal.properties").write_text(
        f"canal.zkServers = {zookeeper.address}\ncanal.register.ip = 127.0.0.1\ncanal.destinations = {name}\n"
        "canal.instance.global.spring.xml = classpath:spring/default-instance.xml\n"
    )
    (lab.directory / name / "instance.properties").write_text(
        f"canal.instance.master.address = 127.0.0.1:{source.port}\n"
        f"canal.instance.dbUsername = {source.login.user}\ncanal.instance.dbPassword = {source.login.password}\n"
    )
    config = tomllib.loads(process.run([binary(), "import-canal", lab.directory]))
    assert config["cluster"] == {"zookeeper": zookeeper.address, "advertise": "127.0.0.1"}
    del config["listen"]
    relay = lab.idle_relay(config)
    relay.start()
    until(lambda: led_by(relay), "the relay to lead")
    assert canal_rows(relay, 1, name) == [{"n": "2", "note": "note"}]
