"""The RabbitMQ sink against a real broker, read with pika."""

import contextlib
import uuid

import pytest

from e2e import operating, queues
from e2e.checking import check, relay_of
from e2e.queues import SHOP, changes_in, ids, subscription, wait_for_ids
from harness import ports
from harness.rabbitmq import MAX_MESSAGE_SIZE, PASSWORD, USER, RabbitMq
from harness.wait import until

pytestmark = pytest.mark.xdist_group("rabbitmq")


@pytest.fixture(scope="module")
def node():
    with contextlib.closing(RabbitMq()) as node:
        yield node


@pytest.fixture
def rabbit(node):
    node.start()
    return node


@pytest.fixture
def name():
    return f"t{uuid.uuid4().hex[:8]}"


def sink_to(rabbit, name, **settings):
    return {"type": "rabbitmq", "url": rabbit.url, "exchange": name, "topic": name, **settings}


def shop(lab, *numbers):
    source = lab.server()
    source.sql(";".join([SHOP, *(f"INSERT INTO shop.orders VALUES ({it}, '')" for it in numbers)]))
    return source


def start(lab, source, sink):
    return lab.relay(source, {"s": subscription(sink, skip=["ddl"])})


def test_queues_rebuild_the_tables_after_kills(lab, rabbit, name):
    keys = [f"{name}-{form}" for form in queues.FORMATS]
    for key in [*keys, *(f"{name}-debezium-json.bench.{table}" for table in queues.BENCH_TABLES)]:
        # Only a quorum queue hands each message to the system before it confirms, and the broker never syncs here.
        rabbit.declare(name, key, key, arguments={"x-queue-type": "quorum"})
        rabbit.wait_until_saved(key)
    queues.check_load_with_faults(lab, rabbit, sink_to(rabbit, name), 1, ".")
    assert {(it.is_persistent, it.content_type) for it in rabbit.read(keys[0])} == {(True, "application/json")}


def test_an_unroutable_message_waits_for_a_queue(lab, rabbit, name):
    source = shop(lab, 1)
    source.sql("USE shop; CREATE TABLE late (id INT); INSERT INTO late VALUES (2); INSERT INTO late VALUES (3)")
    rabbit.declare(name, name, "shop_orders")
    relay = start(lab, source, sink_to(rabbit, name, dynamic_topic=r"shop\..*"))
    relay.wait_for_log(f'no queue is bound to the exchange "{name}" for the routing key "shop_late"')
    log = rabbit.directory / "node.log"
    logins = log.read_text().count("authenticated")
    until(lambda: log.read_text().count("authenticated") >= logins + 3, "three more attempts")
    assert ids(changes_in("canal-json", rabbit.read(name))) == ["1"]
    rabbit.declare(name, f"{name}-late", "shop_late")
    assert list(dict.fromkeys(ids(wait_for_ids(rabbit, f"{name}-late", 3)))) == ["2", "3"]


def test_seek_skips_an_unroutable_message(lab, rabbit, name):
    source = shop(lab)
    source.sql("USE shop; CREATE TABLE late (id INT); INSERT INTO late VALUES (1)")
    position = source.position()
    rabbit.declare(name, name, "shop_orders")
    relay = start(lab, source, sink_to(rabbit, name, dynamic_topic=r"shop\..*"))
    relay.wait_for_log("no queue is bound")
    source.sql("INSERT INTO shop.orders VALUES (2, '')")
    operating.command(relay, "seek", "s", operating.place(position))
    assert ids(wait_for_ids(rabbit, name, 2)) == ["2"]


@pytest.mark.full
def test_a_queue_that_is_shorter_than_a_batch_gets_everything(lab, rabbit, name):
    rabbit.declare(name, name, arguments={"x-max-length": 20, "x-overflow": "reject-publish"})
    relay = start(lab, shop(lab, *range(200)), sink_to(rabbit, name))
    relay.wait_for_log("a queue rejects messages; see whether it is full")
    everything = set(map(str, range(200)))
    until(lambda: set(ids(changes_in("canal-json", rabbit.read(name)))) == everything, "every row")


def test_size_limit(lab, rabbit, name):
    """The sink is not told the broker's limit."""
    rabbit.declare(name, name)
    source = shop(lab, 1)
    source.sql(f"INSERT INTO shop.orders VALUES (2, REPEAT('x', {MAX_MESSAGE_SIZE - 10_000}))")
    source.sql(f"INSERT INTO shop.orders VALUES (3, REPEAT('x', {MAX_MESSAGE_SIZE})), (4, '')")
    sink = sink_to(rabbit, name)
    relay = start(lab, source, sink)
    relay.wait_for_log(r"has stopped: .*the row of shop\.orders with id=3 .* too large")
    sink["on_oversized_row"] = "skip"
    relay.restart()
    assert list(dict.fromkeys(ids(wait_for_ids(rabbit, name, 4)))) == ["1", "2", "4"]


def test_a_masked_snapshot(lab, rabbit, name):
    rabbit.declare(name, name)
    queues.check_masked_snapshot(lab, rabbit, sink_to(rabbit, name))


@pytest.mark.full
def test_a_standby_takes_over(lab, rabbit, name):
    rabbit.declare(name, name)
    queues.check_takeover(lab, rabbit, sink_to(rabbit, name))


def test_it_declares_an_exchange_and_a_queue_over_tls(lab, rabbit, name):
    source = shop(lab, 1)
    source.sql("UPDATE shop.orders SET id = 2")
    # The first node is down.
    urls = [f"amqps://localhost:{ports.reserve()}", rabbit.tls_url]
    tls = {"url": urls, "ca_file": str(rabbit.ca_file)}
    form = {"format": "debezium-json", "key_change_headers": True}
    relay = start(lab, source, sink_to(rabbit, name, exchange_type="topic", queue=name, **tls, **form))
    relay.wait_for_log("sink s: delivering")
    assert ids(wait_for_ids(rabbit, name, 2, "debezium-json")) == ["1", "1", "2"]
    messages = rabbit.read(name)
    assert [it.routing_key for it in messages] == [f"{name}.shop.orders"] * 3
    assert messages[2].headers == {"__debezium.oldkey": '{"id":1}'}


def test_the_default_exchange(lab, rabbit, name):
    relay = start(lab, shop(lab, 1), sink_to(rabbit, name, exchange=None, queue=name))
    relay.wait_for_log("sink s: delivering")
    assert ids(wait_for_ids(rabbit, name, 1)) == ["1"]


def test_imported_settings_run(lab, rabbit, name):
    settings = f"""
        canal.serverMode = rabbitMQ
        rabbitmq.host = {ports.HOST}:{rabbit.port}
        rabbitmq.virtual.host = /
        rabbitmq.username = {USER}
        rabbitmq.password = {PASSWORD}
        rabbitmq.exchange = {name}
        rabbitmq.queue = {name}
        rabbitmq.routingKey = orders
        rabbitmq.deliveryMode = direct
        canal.mq.topic = orders
    """
    relay = start(lab, shop(lab, 1), queues.imported_sink(lab, settings))
    relay.wait_for_log("sink s: delivering")
    wait_for_ids(rabbit, name, 1)
    assert [it.routing_key for it in rabbit.read(name)] == ["orders"]


def test_check(lab, rabbit, name):
    rabbit.declare(name, name)
    sink = sink_to(rabbit, name)
    sinks = {
        "right": sink,
        "wrong": sink | {"url": rabbit.url.replace(PASSWORD, "hunter2")},
        "untrusted": sink | {"url": rabbit.tls_url},
        "declared": sink | {"exchange": f"{name}-new", "exchange_type": "topic"},
        "missing": sink | {"exchange": f"{name}-new"},
    }
    report = check(relay_of(lab, shop(lab, 1).login.url, {name: subscription(it) for name, it in sinks.items()}))
    assert {severity for severity, _ in report.findings["subscription right"]} == {"ok"}
    assert report.has("subscription wrong", "error", "ACCESS.REFUSED.*`url`")
    assert report.has("subscription untrusted", "error", "certificate.*`ca_file`")
    assert report.has("subscription declared", "ok", "will be declared")
    assert report.has("subscription missing", "error", "no exchange.*`exchange_type`")
    assert "hunter2" not in report.text
    assert not rabbit.read(name)


def test_mistakes_in_the_configuration(lab):
    url = f"amqp://u:hunter2@{ports.HOST}:{ports.reserve()}"
    mistakes = [
        ({"url": None}, "`url` is missing"),
        ({"url": url.replace("amqp", "http")}, "give a URL such as"),
        ({"exchange": "x" * 256}, "at most 255 bytes"),
        ({"format": "debezium-json", "unwrap": {"delete_tombstone_handling_mode": "tombstone"}}, '"rewrite"'),
    ]
    queues.check_mistakes(lab, {"type": "rabbitmq", "url": url, "topic": "t"}, mistakes)
