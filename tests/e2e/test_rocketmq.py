"""The RocketMQ sink against a real name server and two real brokers, read with RocketMQ's own client."""

import re
import uuid

import pytest

from e2e import operating, queues, snapshots
from e2e.checking import check, relay_of
from e2e.queues import SHOP, changes_in, ids, subscription, wait_for_ids
from harness import monitoring, ports
from harness.matrix import matrix
from harness.rocketmq import ACCESS_KEY, ALLOWED, QUEUES, SECRET_KEY, Rocket, RocketStandIn
from harness.wait import until

pytestmark = pytest.mark.xdist_group("rocketmq")

BY_KEY = r".*\..*:$pk$"
LOGIN = {"access_key": ACCESS_KEY, "secret_key": SECRET_KEY}


@pytest.fixture(scope="module")
def cluster():
    cluster = Rocket()
    yield cluster
    cluster.close()


@pytest.fixture
def rocket(cluster):
    cluster.start()
    return cluster


@pytest.fixture(scope="module")
def guarded():
    cluster = Rocket(acl=True)
    yield cluster
    cluster.close()


@pytest.fixture
def topic():
    return f"t{uuid.uuid4().hex[:8]}"


def sink_to(rocket, topic, **settings):
    return {"type": "rocketmq", "name_servers": rocket.address, "topic": topic, **settings}


def rows_only(sink):
    return {"s": subscription(sink, skip=["ddl"])}


def insert(source, *numbers):
    source.sql("INSERT INTO shop.orders VALUES " + ",".join(f"({it}, '')" for it in numbers))


def shop(lab, *numbers):
    source = lab.server()
    source.sql(SHOP)
    if numbers:
        insert(source, *numbers)
    return source


def test_topics_rebuild_the_tables_after_kills(lab, rocket, topic):
    """The brokers create the topics."""
    topics = queues.check_load_with_faults(lab, rocket, sink_to(rocket, topic), QUEUES, "_")
    assert {len(rocket.queues(name)) for names in topics.values() for name in names} == {QUEUES}


@matrix(["canal-protobuf"], form=["canal-json", "canal-protobuf"])
def test_size_limit(lab, rocket, topic, form):
    rocket.create(topic)
    with rocket.configured(maxMessageSize=20_000):
        queues.check_size_limit(lab, rocket, sink_to(rocket, topic), form)


def test_a_snapshot_and_the_changes_after_it_rebuild_the_table(lab, rocket, topic):
    rocket.create(topic)
    source = snapshots.shop(lab, 3000)
    sink = sink_to(rocket, topic, partition_hash=BY_KEY, partitions=QUEUES)
    relay = lab.relay(source, {"copy": {**snapshots.INITIAL, "sink": sink}}, start="latest")
    snapshots.wait_until_done(relay)
    source.sql("USE shop; UPDATE t SET b = 'new' WHERE id <= 50; DELETE FROM t WHERE id > 2950")
    found = until(lambda: len(it := changes_in("canal-json", rocket.read(topic))) >= 3100 and it, "every change")
    assert len(found) == 3100
    latest = {change.row["id"]: change for change in found}
    replayed = {tuple(change.row.values()) for change in latest.values() if not change.is_delete}
    assert replayed == {tuple(map(str, row)) for row in source.sql("SELECT * FROM shop.t")}
    assert len({(change.row["id"], change.partition) for change in found}) == 3000
    assert {change.partition for change in found} == set(range(QUEUES))


def test_queues_tags_namespaces_and_logins(lab, guarded, topic):
    spaced, late = f"{ALLOWED}%{topic}", f"{ALLOWED}-{topic}"
    guarded.create(spaced)
    guarded.create(topic)
    source = shop(lab, *queues.CANAL_PARTITIONS)
    routed = {"namespace": ALLOWED, "tag": "标签", "partition_hash": BY_KEY, "partitions": 7}
    sinks = {
        "right": sink_to(guarded, topic, **LOGIN, **routed),
        "wrong": sink_to(guarded, topic, access_key=ACCESS_KEY, secret_key="hunter2"),
        "forbidden": sink_to(guarded, topic, **LOGIN),
        "anonymous": sink_to(guarded, topic),
        "missing": sink_to(guarded, late, **LOGIN),
    }
    relay = lab.relay(source, {name: subscription(sink) for name, sink in sinks.items()})
    relay.wait_for_log("sink wrong: RocketMQ refused the credentials.*signature")
    relay.wait_for_log("sink forbidden: RocketMQ refused the credentials.*no permission")
    relay.wait_for_log("sink anonymous: RocketMQ refused the credentials")
    relay.wait_for_log(f"sink missing: RocketMQ has no topic {late}")
    for number in queues.CANAL_PARTITIONS:
        found = wait_for_ids(guarded, spaced, number)
    expected = {number: partition % QUEUES for number, partition in queues.CANAL_PARTITIONS.items()}
    assert {change.row["id"]: change.partition for change in found} == expected
    assert {message.tag for message in guarded.read(spaced)} == {"标签"}
    assert not guarded.read(topic)
    guarded.create(late)
    assert ids(wait_for_ids(guarded, late, -7)) == list(queues.CANAL_PARTITIONS)
    assert "hunter2" not in relay.log_text()


def test_check(lab, guarded, topic):
    topic = f"{ALLOWED}-{topic}"
    guarded.create(topic)
    source = shop(lab)
    sink = sink_to(guarded, topic, **LOGIN)
    sinks = {
        "right": sink,
        "wrong": sink | {"secret_key": "hunter2"},
        "missing": sink | {"dynamic_topic": r"shop\..*"},
        "away": sink | {"name_servers": f"{ports.HOST}:{ports.reserve()}"},
    }
    relay = relay_of(lab, source.login.url, {name: subscription(sink) for name, sink in sinks.items()})
    report = check(relay)
    assert report.code == 1
    assert {severity for severity, _ in report.findings["subscription right"]} == {"ok"}
    assert report.has("subscription wrong", "error", "refused the credentials.*signature")
    assert report.has("subscription missing", "error", "no topic shop_orders")
    assert report.has("subscription away", "error", "Connection refused")
    assert "hunter2" not in report.text
    assert not guarded.read(topic)
    source.set_global(binlog_format="STATEMENT")
    assert check(relay).has("source main", "error", "binlog_format is STATEMENT")


def test_seek_and_step_move_a_queue_sink(lab, rocket, topic):
    source = shop(lab, 1)
    source.sql("INSERT INTO shop.orders VALUES (2, REPEAT('x', 30000))")
    position = source.position()
    insert(source, 3)
    relay = lab.relay(source, {"all": {}, "orders": subscription(sink_to(rocket, topic, max_message_size="18 KiB"))})
    operating.wait_for_state(relay, "orders", "stopped")
    operating.command(relay, "step", "orders")
    assert ids(wait_for_ids(rocket, topic, 3)) == ["1", "3"]
    operating.command(relay, "seek", "orders", operating.place(position))
    insert(source, 4)
    assert ids(wait_for_ids(rocket, topic, 4)) == ["1", "3", "3", "4"]


def test_keys_keep_their_queues_while_one_broker_is_unreachable(lab, rocket, topic):
    rocket.create(topic)
    source = shop(lab, 1)
    # The first name server is down.
    sink = sink_to(rocket, topic, partition=1, name_servers=[f"{ports.HOST}:{ports.reserve()}", rocket.address])
    relay = lab.relay(source, {"s": subscription(sink)})
    wait_for_ids(rocket, topic, 1)
    rocket.stop_broker("broker-a")
    insert(source, 2)
    relay.wait_for_log(f"broker broker-a, which has queues of topic {topic}, has no master")
    rocket.start()
    assert {change.partition for change in wait_for_ids(rocket, topic, 2)} == {1}


@pytest.mark.full
def test_a_reload_takes_up_new_queues_unless_a_broker_is_unreachable(lab, rocket, topic):
    rocket.create(topic)
    source = shop(lab, *range(40))
    relay = lab.relay(source, rows_only(sink_to(rocket, topic, partition_hash=BY_KEY, partitions="auto")))

    def queues_of_rows(first):
        numbers = range(first, first + 40)
        for number in numbers:
            found = wait_for_ids(rocket, topic, number)
        return {it.partition for it in found if int(it.row["id"]) in numbers}

    assert len(queues_of_rows(0)) == QUEUES
    rocket.create(topic, 6)
    rocket.stop_broker("broker-a")
    queues.reload(relay)
    insert(source, *range(100, 140))
    relay.wait_for_log("broker broker-a, .* has no master")
    rocket.start()
    assert queues_of_rows(100) == {0, 1, 3, 4}
    queues.reload(relay)
    insert(source, *range(200, 240))
    assert queues_of_rows(200) == set(range(6))


def test_a_message_for_a_compacted_topic_is_not_taken_for_a_large_one(lab, rocket, topic):
    rocket.create(topic, compacted=True)
    sink = sink_to(rocket, topic, on_oversized_row="skip")
    source = shop(lab)
    for number in (1, 2, 3):
        insert(source, number)
    relay = lab.relay(source, rows_only(sink))
    relay.wait_for_log("key is missing .code 13.; .*not compacted; retrying|skipped")
    assert "skipped" not in relay.log_text()
    sink["topic"] = f"{topic}-plain"
    relay.restart()
    assert ids(wait_for_ids(rocket, sink["topic"], 3)) == ["1", "2", "3"]


def test_messages_that_only_the_master_has_are_not_sent_over_and_over(lab, rocket, topic):
    rocket.create(topic)
    source = shop(lab, 1)

    def pause_after(copies):
        """In seconds, if that is what the sink is waiting for."""
        waiting = monitoring.status(relay)["subscriptions"][0]["sink"].get("waiting") or {}
        found = re.search(r"next attempt comes after (\d+) s", waiting.get("reason", ""))
        stored = len(rocket.read(topic))
        assert stored < 5
        return found and stored >= copies and int(found[1]) >= 10 << (copies - 1)

    # The brokers wait for a replica that they do not have.
    with rocket.configured(brokerRole="SYNC_MASTER", inSyncReplicas=2, slaveTimeout=100):
        relay = lab.relay(source, rows_only(sink_to(rocket, topic)))
        relay.wait_for_log("code 12.*; retrying")
        until(lambda: pause_after(1), "a long pause")
        queues.reload(relay)
        until(lambda: pause_after(2), "a longer pause")
    insert(source, 2)
    queues.reload(relay)
    assert set(ids(wait_for_ids(rocket, topic, 2))) == {"1", "2"}


def test_responses_that_only_the_stand_in_gives(lab, topic):
    """Those of a proxy, of a stalled disk and of RocketMQ 4 without a replica."""
    stand_in, source = RocketStandIn(lab), shop(lab, 1)
    # Two messages make a batch, which names its broker in another field than a single message does.
    insert(source, 2)
    remark = "TopicMessageType validate failed, the expected type is FIFO, but actual type is NORMAL"
    stand_in.set_response(13, remark)
    relay = lab.relay(source, rows_only(sink_to(stand_in, topic, on_oversized_row="skip", on_unreplicated="accept")))
    relay.wait_for_log(f"{remark} .code 13.; .*message.type.*; retrying|skipped")
    assert "skipped" not in relay.log_text()
    stand_in.set_response(0)
    wait_for_ids(stand_in, topic, 2)
    for code in (10, 11, 12):
        stand_in.set_response(code)
        insert(source, code)
        found = wait_for_ids(stand_in, topic, code)
    assert ids(found) == ["1", "2", "10", "11", "12"]
    assert relay.log_text().count("they will be lost if") == 1
