"""The Kafka sink against a real broker, read back by Kafka's own consumer."""

# ruff: noqa: F811

import itertools
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pymysql
import pytest

from e2e import changes, checking, operating, queues
from e2e.kafka_node import kafka, topic  # noqa: F401
from e2e.queues import SHOP, ids, subscription, wait_for_ids
from harness.kafka import PARTITIONS, PASSWORD, STRANGER, WRITER
from harness.matrix import matrix
from harness.relay import DRIVERS
from harness.wait import until


@pytest.fixture
def sink(kafka, topic):
    return {"type": "kafka", "brokers": kafka.address, "topic": topic}


def shop(lab, *numbers):
    source = lab.server()
    source.sql(SHOP)
    insert(source, *numbers)
    return source


def insert(source, *numbers):
    source.sql("INSERT INTO shop.orders VALUES " + ",".join(f"({number}, 'note')" for number in numbers))


def test_topics_rebuild_the_tables_after_kills(lab, kafka, sink):
    topics = queues.check_load_with_faults(lab, kafka, sink, PARTITIONS, ".")
    for name in topics["debezium-json"]:
        assert all(record.partition == record.java_partition for record in kafka.read(name))


@matrix(["canal-json"], form=queues.FORMATS)
def test_size_limit(lab, kafka, sink, topic, form):
    kafka.create(f"{topic}.shop.orders" if form == "debezium-json" else topic, 1, "max.message.bytes=20000")
    queues.check_size_limit(lab, kafka, sink, form)


def test_canals_topics_and_partitions(lab, kafka, sink, topic):
    kafka.create(f"{topic}_orders", 7)
    source = shop(lab, *queues.CANAL_PARTITIONS)
    routed = {
        "dynamic_topic": rf"{topic}.orders:shop\..*",
        "partition_hash": r".*\..*:$pk$",
        "partitions": 2,
        "topic_partitions": ".*_orders:7",
    }
    whole = {"topic": f"{topic}-whole", "format": "canal-protobuf", "partition": 2, "canal_gtids": True}
    relay = lab.relay(source, {"routed": subscription(sink | routed), "whole": subscription(sink | whole)})
    until(lambda: kafka.count(f"{topic}_orders") == 4, "the table's definition and three messages of rows")
    found = queues.changes_in("canal-json", kafka.read(f"{topic}_orders"))
    assert {change.row["id"]: change.partition for change in found} == queues.CANAL_PARTITIONS
    until(lambda: kafka.count(topic), "the database's definition")
    assert [(it.key, json.loads(it.value)["sql"]) for it in kafka.read(topic)] == [(None, "CREATE DATABASE shop")]

    # One stream keeps its BEGIN and END.
    wait_for_ids(kafka, whole["topic"], -7, "canal-protobuf")
    relay.stop()
    records = kafka.read(whole["topic"])
    assert {record.partition for record in records} == {2}
    packets = queues.entries([record.value for record in records])
    printed = changes.tail("--format", "canal-protobuf", "--canal-gtids", *source.binlogs())
    assert [entry for packet in packets for entry in packet] == changes.entries(printed)


def test_debeziums_topics_keys_and_tombstones(lab, kafka, sink, topic):
    source = lab.server()
    source.sql(
        "CREATE DATABASE `sh op`; USE `sh op`; CREATE TABLE t (k VARCHAR(20) PRIMARY KEY); CREATE TABLE n (a INT)"
    )
    source.sql("INSERT INTO `sh op`.t VALUES ('é')," + ",".join(f"(REPEAT('k', {length}))" for length in range(1, 20)))
    source.sql("USE `sh op`; UPDATE t SET k = 'moved' WHERE k = 'é'; INSERT INTO n VALUES (1); DELETE FROM n")
    lab.relay(source, {"s": subscription(sink | {"format": "debezium-json", "schemas": True})})
    counts = {topic: 3, f"{topic}.sh_op.t": 23, f"{topic}.sh_op.n": 3}
    until(lambda: {name: kafka.count(name) for name in counts} == counts, f"{counts}")

    assert [record.partition for record in kafka.read(topic)] == [0, 0, 0]
    keyed = kafka.read(f"{topic}.sh_op.t")
    assert all(record.partition == record.java_partition for record in keyed)

    def operations(records):
        return [record.value and json.loads(record.value)["payload"]["op"] for record in records]

    assert operations(it for it in keyed if json.loads(it.key)["payload"] == {"k": "é"}) == ["c", "d", None]
    keyless = kafka.read(f"{topic}.sh_op.n")
    assert (operations(keyless), {record.key for record in keyless}) == (["c", "d", None], {None})


def test_a_clean_restart_repeats_nothing_and_no_client_logs_in(lab, kafka, sink, topic):
    source = shop(lab, 1)
    codecs = ("gzip", "snappy", "lz4", "zstd")
    sinks = {it: sink | {"topic": topic + it, "properties": {"compression.type": it}} for it in codecs}
    relay = lab.relay(source, {"all": {}, **{name: subscription(it) for name, it in sinks.items()}})
    for codec in codecs:
        wait_for_ids(kafka, topic + codec, 1)
    relay.restart()
    insert(source, 2)
    for codec in codecs:
        assert ids(wait_for_ids(kafka, topic + codec, 2)) == ["1", "2"]
    with pytest.raises(pymysql.OperationalError, match="Access denied"):
        relay.endpoint("gzip").connect()


def test_missing_topics_and_partitions_are_named_and_waited_for(lab, kafka, sink, topic):
    kafka.create(topic)
    source = shop(lab, 1)
    source.sql("CREATE TABLE shop.`订单` (id INT)")
    missing = {"dynamic_topic": rf"{topic}-late:shop\.orders", "properties": {"allow.auto.create.topics": False}}
    narrow = {"topic": f"{topic}-narrow", "partition": PARTITIONS}
    odd = {"topic": f"{topic}-odd", "dynamic_topic": r"shop\.订.*"}
    sinks = {"missing": missing, "narrow": narrow, "odd": odd}
    relay = lab.relay(source, {name: subscription(sink | it) for name, it in sinks.items()})
    relay.wait_for_log(f"sink missing: Kafka has no topic {topic}-late; create it")
    relay.wait_for_log(f"sink narrow: topic {topic}-narrow has no partition {PARTITIONS}")
    relay.wait_for_log('sink odd has stopped: .* does not allow the name "shop_订单".*dynamic_topic')
    assert ids(wait_for_ids(kafka, odd["topic"], 1)) == ["1"]
    kafka.create(f"{topic}-late")
    assert ids(wait_for_ids(kafka, f"{topic}-late", 1)) == ["1"]
    until(lambda: kafka.count(topic) >= 2, "the last statement")
    assert [json.loads(record.value)["table"] for record in kafka.read(topic)] == ["", "订单"]


def test_nothing_is_lost_in_partitions_that_are_just_being_made(lab, kafka, sink, topic):
    source = lab.server()
    rows = ",".join(f"({number})" for number in range(300))
    tables = [f"t{number}" for number in range(12)]
    source.sql(f"CREATE DATABASE d; USE d;{';'.join(f'CREATE TABLE {it} (id INT PRIMARY KEY)' for it in tables)}")
    source.sql(";".join(f"INSERT INTO d.{table} VALUES {rows}" for table in tables))
    # Many small batches are in flight while the broker becomes each partition's leader.
    eager = {"format": "debezium-json", "properties": {"batch.num.messages": 2, "linger.ms": 0}}
    lab.relay(source, {it: subscription(sink | eager, tables=[f"d.{it}"], skip=["ddl"]) for it in tables})
    for table in tables:
        name = f"{topic}.d.{table}"
        until(lambda name=name: kafka.count(name) >= 300, f"every row in {name}")
        found = queues.changes_in("debezium-json", kafka.read(name))
        found.sort(key=lambda change: change.partition)
        assert found == sorted(found, key=lambda change: (change.partition, int(change.row["id"])))
        assert sorted(map(int, ids(found))) == list(range(300))


def test_logins(lab, kafka, sink, topic):
    def login(user, password):
        sasl = {"mechanism": "PLAIN", "username": user, "password": password}
        properties = {"security.protocol": "SASL_PLAINTEXT", "sasl": sasl}
        return subscription(sink | {"brokers": kafka.sasl_address, "properties": properties})

    logins = {"right": login(WRITER, PASSWORD), "wrong": login(WRITER, "hunter2"), "idle": login(STRANGER, PASSWORD)}
    relay = lab.relay(shop(lab, 1), logins)
    relay.wait_for_log("sink wrong: Kafka refused the credentials: .*Invalid username or password")
    relay.wait_for_log(f"sink idle: Kafka refused access to topic {topic}")
    assert ids(wait_for_ids(kafka, topic, 1)) == ["1"]
    relay.stop()
    assert not re.search(f"hunter2|{PASSWORD}", relay.log_text())


def test_tls_and_scram(lab, kafka, sink, topic):
    kafka.allow_scram()
    sasl = {"mechanism": "SCRAM-SHA-256", "username": WRITER, "password": PASSWORD}
    untrusting = {"brokers": kafka.tls_address, "properties": {"security.protocol": "SASL_SSL", "sasl": sasl}}
    trusting = untrusting | {"properties": untrusting["properties"] | {"ssl.ca.location": str(kafka.certificate)}}
    relay = lab.relay(shop(lab, 1), {"good": subscription(sink | trusting), "bad": subscription(sink | untrusting)})
    relay.wait_for_log("sink bad: .*certificate verify failed")
    assert ids(wait_for_ids(kafka, topic, 1)) == ["1"]


@pytest.mark.full
def test_memory_while_the_broker_is_unreachable(lab, kafka, sink, topic):
    source = shop(lab, 0)
    relay = lab.relay(source, {"all": {}, "s": subscription(sink | {"properties": {"compression.type": "lz4"}})})
    wait_for_ids(kafka, topic, 0)
    kafka.kill()

    def peak_after_100_megabytes(first):
        for number in range(first, first + 200):
            source.sql(f"INSERT INTO shop.orders VALUES ({number}, REPEAT('x', 500000))")
        relay.wait_for(source)
        relay.wait_for_log("sink s: .*; retrying")
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{relay.process.pid}/status").read_text())[1]) << 10

    early = peak_after_100_megabytes(1)
    assert peak_after_100_megabytes(201) < min(early + (30 << 20), 256 << 20)
    # All that it holds now is unconfirmed, so all of it must come again.
    relay.restart()
    kafka.start()
    until(lambda: kafka.count(topic) >= 2 + 401, "every row")


@pytest.mark.parametrize("driver", DRIVERS[:1])
def test_check_tries_logins_and_topics_and_creates_nothing(lab, kafka, sink, topic):
    def login(user, password):
        sasl = {"mechanism": "PLAIN", "username": user, "password": password}
        return sink | {
            "brokers": kafka.sasl_address,
            "properties": {"security.protocol": "SASL_PLAINTEXT", "sasl": sasl},
        }

    source = lab.server()
    source.sql(SHOP)
    kafka.create(topic)
    sinks = {
        "right": login(WRITER, PASSWORD),
        "wrong": login(WRITER, "hunter2"),
        "stranger": login(STRANGER, PASSWORD),
        "missing": sink | {"format": "debezium-json"},
    }
    subscriptions = {name: subscription(it, include=r"shop\..*") for name, it in sinks.items()}
    report = checking.check(checking.relay_of(lab, source.login.url, subscriptions))
    assert report.code == 1
    assert {severity for severity, _ in report.findings["subscription right"]} == {"ok"}
    assert report.has("subscription wrong", "error", "refused the credentials.*Invalid username or password")
    assert report.has("subscription stranger", "error", f"refused access to topic {topic}")
    assert report.has("subscription missing", "warning", f"no topic {topic}.shop.orders;")
    assert "hunter2" not in report.text
    assert f"{topic}.shop.orders" not in kafka.topics()
    assert kafka.count(topic) == 0


def test_a_reload_takes_up_new_partitions(lab, kafka, sink, topic):
    topics = {"canal-json": topic, "debezium-json": f"{topic}.shop.orders"}
    for name in topics.values():
        kafka.create(name, 1)
    source = shop(lab, *range(20))
    spread = {"partition_hash": r".*\..*:$pk$", "partitions": "auto"}
    sinks = {"canal": sink | spread, "debezium": sink | {"format": "debezium-json"}}
    relay = lab.relay(source, {name: subscription(it, skip=["ddl"]) for name, it in sinks.items()})
    for form, name in topics.items():
        wait_for_ids(kafka, name, 19, form)
        kafka.add_partitions(name, 3)
    queues.reload(relay)
    source.sql("UPDATE shop.orders SET note = 'later'")
    for form, name in topics.items():

        def all_changes(form=form, name=name):
            found = queues.changes_in(form, kafka.read(name))
            return found if len(found) >= 40 else None

        found = until(all_changes, f"the updates in {name}")
        assert len(found) == 40
        assert {it.partition for it in found if it.row["note"] == "later"} == {0, 1, 2}
        relay.wait_for_log(f"topic {name} has 3 partitions, and had 1")
    assert all(it.partition == it.java_partition for it in kafka.read(topics["debezium-json"]) if b"later" in it.value)


@pytest.mark.parametrize("driver", DRIVERS[:1])
def test_check_tries_keys_and_partitions(lab, kafka, sink, topic):
    source = lab.server()
    source.sql(f"{SHOP}; CREATE TABLE shop.log (line TEXT)")
    for name in (topic, f"{topic}.shop.orders", f"{topic}.shop.log"):
        kafka.create(name, 1, "cleanup.policy=compact")
    kafka.create(f"{topic}-plain", 2)
    debezium, plain = sink | {"format": "debezium-json"}, sink | {"topic": f"{topic}-plain", "partitions": 2}
    orders = {"tables": ["shop.orders"]}
    subscriptions = {
        "keyed": subscription(debezium, **orders),
        "keyless": subscription(debezium, tables=["shop.log"]),
        "hidden": subscription(debezium, **orders, exclude_columns={"shop.orders": ["id"]}),
        "canal": subscription(sink, **orders),
        "spread": subscription(plain | {"partition_hash": "shop.orders:id"}, **orders),
        "misspelled": subscription(plain | {"partition_hash": "shop.orders:ID^region"}, **orders),
        "wide": subscription(plain | {"partition_hash": "shop.orders:id", "partitions": 3}, **orders),
    }
    report = checking.check(checking.relay_of(lab, source.login.url, subscriptions))
    for name in ("keyed", "spread"):
        assert {severity for severity, _ in report.findings[f"subscription {name}"]} == {"ok"}
    for name, whose in [("keyless", "shop.log"), ("hidden", "shop.orders"), ("canal", "Canal's formats")]:
        assert report.has(f"subscription {name}", "error", f"is compacted, so it refuses the messages of {whose}")
    assert report.has("subscription misspelled", "warning", "`ID` of shop.orders, `region` of shop.orders")
    assert report.has("subscription wide", "error", "has no partition 2")


def test_exactly_once_across_kills_and_a_lost_data_directory(lab, kafka, sink, topic):
    source, numbers = shop(lab, 0), itertools.count(1)
    source.set_global(max_binlog_size=16 << 10)
    relay = lab.relay(source, {"once": subscription(sink | {"exactly_once": True})})
    wait_for_ids(kafka, topic, 0)

    def write(count):
        source.sql(";".join(f"INSERT INTO shop.orders VALUES ({next(numbers)}, 'note')" for _ in range(count)))

    with ThreadPoolExecutor(1) as writer:
        for fault in ("kill", "lose", "kill", "broker", "kill"):
            count, writing = kafka.count(topic), writer.submit(write, 300)
            until(lambda count=count: kafka.count(topic) > count, "more messages")
            if fault == "broker":
                kafka.kill()
                kafka.start()
            else:
                relay.kill()
                if fault == "lose":
                    shutil.rmtree(relay.data)
                    relay.config["source"]["main"]["start"] = relay.config["subscription"]["once"]["start"] = "latest"
                relay.start()
            writing.result()
    insert(source, last := next(numbers))
    assert ids(wait_for_ids(kafka, topic, last)) == list(map(str, range(last + 1)))

    before = source.position()
    insert(source, last + 1)
    wait_for_ids(kafka, topic, last + 1)
    operating.command(relay, "seek", "once", operating.place(before))
    insert(source, last + 2)
    assert ids(wait_for_ids(kafka, topic, last + 2))[last:] == [str(last + it) for it in (0, 1, 1, 2)]


def test_exactly_once_commits_no_part_of_the_change_that_it_stops_at(lab, kafka, sink, topic):
    kafka.create(topic, 1, "max.message.bytes=20000")
    source = lab.server(options={"binlog-row-event-max-size": "1048576"})
    source.sql(SHOP)
    insert(source, 1)
    source.sql("INSERT INTO shop.orders VALUES (2, 'note'), (3, REPEAT('x', 30000)), (4, 'note')")
    relay = lab.relay(source, {"once": subscription(sink := sink | {"exactly_once": True})})
    relay.wait_for_log(r"sink once has stopped: .* the row of shop\.orders with id=3 .* too large")
    assert ids(wait_for_ids(kafka, topic, 1)) == ["1"]
    sink["on_oversized_row"] = "skip"
    queues.reload(relay)
    assert ids(wait_for_ids(kafka, topic, 4)) == ["1", "2", "4"]
