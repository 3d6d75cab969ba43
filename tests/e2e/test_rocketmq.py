"""The RocketMQ sink against a stand-in. RocketMQ's libraries judge the bytes, but no real broker runs."""

from e2e import queues
from e2e.queues import SHOP, ids, subscription, wait_for_ids
from harness import ports
from harness.matrix import matrix
from harness.rocketmq import ACCESS_KEY, MODEL_TOPIC, QUEUES, SECRET_KEY, RocketStandIn


def sink_to(rocket, **settings):
    return {"type": "rocketmq", "name_servers": rocket.address, "topic": "orders", **settings}


def test_topics_rebuild_the_tables_after_kills(lab):
    rocket = RocketStandIn(lab, MODEL_TOPIC)
    queues.check_load_with_faults(lab, rocket, sink_to(rocket), QUEUES, "_")


@matrix(["canal-protobuf"], form=["canal-json", "canal-protobuf"])
def test_size_limit(lab, form):
    rocket = RocketStandIn(lab, "orders", size_limit=20_000)
    queues.check_size_limit(lab, rocket, sink_to(rocket), form)


def test_queues_tags_namespaces_and_logins(lab):
    rocket = RocketStandIn(lab, "east%orders", "orders", acl=True)
    source = lab.server()
    source.sql(f"{SHOP}; INSERT INTO shop.orders VALUES (1, ''), (2, ''), (1000000, ''), (-7, '')")
    login = {"access_key": ACCESS_KEY, "secret_key": SECRET_KEY}
    routed = {"namespace": "east", "tag": "标签", "partition_hash": r".*\..*:$pk$", "partitions": 7}
    sinks = {
        "right": sink_to(rocket, **login, **routed),
        "wrong": sink_to(rocket, access_key=ACCESS_KEY, secret_key="hunter2"),
        "missing": sink_to(rocket, **login, topic="late"),
    }
    relay = lab.relay(source, {name: subscription(sink) for name, sink in sinks.items()})
    relay.wait_for_log("sink wrong: RocketMQ refused the login.*signature")
    relay.wait_for_log("sink missing: RocketMQ has no topic late")
    for number in queues.CANAL_PARTITIONS:
        found = wait_for_ids(rocket, "east%orders", number)
    expected = {number: partition % QUEUES for number, partition in queues.CANAL_PARTITIONS.items()}
    assert {change.row["id"]: change.partition for change in found} == expected
    assert {message.tag for message in rocket.read("east%orders")} == {"标签"}
    assert not rocket.read("orders")
    rocket.set_topics("late")
    assert ids(wait_for_ids(rocket, "late", -7)) == list(queues.CANAL_PARTITIONS)
    assert "hunter2" not in relay.log_text()


def test_keys_keep_their_queues_while_one_broker_is_away(lab):
    rocket = RocketStandIn(lab, "orders")
    source = lab.server()
    source.sql(f"{SHOP}; INSERT INTO shop.orders VALUES (1, '')")
    # The first name server is down.
    sink = sink_to(rocket, partition=1, name_servers=[f"127.0.0.1:{ports.reserve()}", rocket.address])
    relay = lab.relay(source, {"s": subscription(sink)})
    wait_for_ids(rocket, "orders", 1)
    rocket.kill()
    rocket.set_away("broker-a")
    rocket.start()
    source.sql("INSERT INTO shop.orders VALUES (2, '')")
    relay.wait_for_log("broker broker-a, which has queues of topic orders, has no master")
    rocket.set_away()
    assert {change.partition for change in wait_for_ids(rocket, "orders", 2)} == {1}
