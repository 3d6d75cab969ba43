"""The Pulsar sink against a real broker, read with Pulsar's own client. Only `--full` builds this sink."""

import contextlib
import json
import uuid

import pytest

from e2e import queues
from e2e.checking import check, relay_of
from e2e.queues import SHOP, ids, subscription, wait_for_ids
from harness import ports
from harness.pulsar import MAX_MESSAGE_SIZE, Pulsar
from harness.wait import until

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("pulsar")]

PARTITIONS = 3


@pytest.fixture(scope="module")
def node():
    with contextlib.closing(Pulsar()) as node:
        yield node


@pytest.fixture
def pulsar(node):
    node.start()
    return node


@pytest.fixture
def topic():
    return f"t{uuid.uuid4().hex[:8]}"


def sink_to(pulsar, topic, **settings):
    return {"type": "pulsar", "url": pulsar.url, "topic": topic, **settings}


def shop(lab, *numbers):
    source = lab.server()
    source.sql(";".join([SHOP, *(f"INSERT INTO shop.orders VALUES ({it}, '')" for it in numbers)]))
    return source


def start(lab, source, sink):
    return lab.relay(source, {"s": subscription(sink, skip=["ddl"])})


def test_topics_rebuild_the_tables_after_kills(lab, pulsar, topic):
    tables = [f"debezium-json.bench.{table}" for table in queues.BENCH_TABLES]
    for suffix in ["canal-json", "canal-protobuf", *tables]:
        pulsar.create(f"{topic}-{suffix}", PARTITIONS)
    queues.check_load_with_faults(lab, pulsar, sink_to(pulsar, topic), PARTITIONS, ".")


def test_keys_headers_and_tombstones(lab, pulsar, topic):
    source = shop(lab, 1)
    source.sql("UPDATE shop.orders SET id = 2")
    start(lab, source, sink_to(pulsar, topic, format="debezium-json", key_change_headers=True))
    messages = until(lambda: len(it := pulsar.read(f"{topic}.shop.orders")) == 4 and it, "four records")
    records = [(json.loads(it.key)["id"], it.value and json.loads(it.value)["op"]) for it in messages]
    assert records == [(1, "c"), (1, "d"), (1, b""), (2, "c")]
    assert messages[3].properties == {"__debezium.oldkey": '{"id":1}', "partitionNum": "0"}


def test_size_limit(lab, pulsar, topic):
    source = shop(lab, 1)
    for number in range(10, 40):
        source.sql(f"INSERT INTO shop.orders VALUES ({number}, REPEAT('x', 100000))")
    source.sql(f"INSERT INTO shop.orders VALUES (2, REPEAT('x', {2 * MAX_MESSAGE_SIZE})), (3, '')")
    sink = sink_to(pulsar, topic)
    relay = start(lab, source, sink)
    relay.wait_for_log("sink s: Pulsar at .*`max_message_size`.*; retrying")
    sink |= {"max_message_size": f"{MAX_MESSAGE_SIZE} B", "on_oversized_row": "skip"}
    relay.restart()
    assert list(dict.fromkeys(ids(wait_for_ids(pulsar, topic, 3)))) == ["1", *map(str, range(10, 40)), "3"]


def test_a_masked_snapshot(lab, pulsar, topic):
    queues.check_masked_snapshot(lab, pulsar, sink_to(pulsar, topic))


def test_a_standby_takes_over(lab, pulsar, topic):
    queues.check_takeover(lab, pulsar, sink_to(pulsar, topic))


def test_imported_settings_keep_canals_partitions(lab, pulsar, topic):
    pulsar.create(topic, PARTITIONS)
    settings = rf"""
        canal.serverMode = pulsarMQ
        pulsarmq.serverUrl = {pulsar.url}
        pulsarmq.topicTenantPrefix = public/default
        canal.mq.topic = {topic}
        canal.mq.partitionsNum = 7
        canal.mq.partitionHash = .*\\..*:$pk$
    """
    start(lab, shop(lab, *queues.CANAL_PARTITIONS), queues.imported_sink(lab, settings))
    for number in queues.CANAL_PARTITIONS:
        found = wait_for_ids(pulsar, topic, number)
    expected = {number: partition % PARTITIONS for number, partition in queues.CANAL_PARTITIONS.items()}
    assert {change.row["id"]: change.partition for change in found} == expected
    assert all(it.key is None and it.properties == {"partitionNum": str(it.partition)} for it in pulsar.read(topic))


def test_check_and_a_missing_namespace(lab, pulsar, topic):
    source, sink = shop(lab, 1), sink_to(pulsar, topic, token="hunter2")
    sinks = {"right": sink, "away": sink | {"url": f"pulsar://{ports.HOST}:{ports.reserve()}"}}
    report = check(relay_of(lab, source.login.url, {name: subscription(it) for name, it in sinks.items()}))
    assert {severity for severity, _ in report.findings["subscription right"]} == {"ok"}
    assert report.has("subscription away", "error", "Pulsar at .*check the broker")
    relay = start(lab, source, sink | {"namespace": "public/nope"})
    relay.wait_for_log("sink s: Pulsar at .*namespace.*; retrying")
    assert "hunter2" not in report.text + relay.log_text()


def test_mistakes_in_the_configuration(lab):
    mistakes = [
        ({"url": None}, "`url` is missing"),
        ({"url": f"pulsar://u:hunter2@{ports.HOST}:{ports.reserve()}"}, "give one URL such as"),
        ({"namespace": "default"}, "public/default"),
    ]
    queues.check_mistakes(
        lab, {"type": "pulsar", "url": f"pulsar://{ports.HOST}:{ports.reserve()}", "topic": "t"}, mistakes
    )
