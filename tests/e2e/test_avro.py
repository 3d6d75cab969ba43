"""`debezium-avro` with a real schema registry, read back by Confluent's deserializer."""

# ruff: noqa: F811

import base64
import datetime
import decimal
import json
import struct
from collections import Counter

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer

from e2e import checking, snapshots
from e2e.changes import CORPUS
from e2e.kafka_node import kafka, topic  # noqa: F401
from e2e.queues import SHOP, subscription
from harness.matrix import matrix
from harness.schema_registry import SchemaRegistry
from harness.wait import until

pytestmark = pytest.mark.xdist_group("debezium")

EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
MILLISECOND = datetime.timedelta(milliseconds=1)


@pytest.fixture(scope="module")
def node():
    node = SchemaRegistry()
    yield node
    node.close()


@pytest.fixture
def registry(node):
    node.start()
    with SchemaRegistryClient({"url": node.url}) as client:
        yield client


@pytest.fixture
def sink(kafka, node, registry, topic):
    avro = {"format": "debezium-avro", "schema_registry": node.url}
    return {"type": "kafka", "brokers": kafka.address, "topic": topic, **avro}


def read(kafka, registry, name, count, reader_schema=None):
    """The keys and values in a topic, once it has `count` records."""
    until(lambda: kafka.count(name) >= count, f"{count} records in {name}")
    keys, values = AvroDeserializer(registry), AvroDeserializer(registry, reader_schema)
    return [(keys(it.key), values(it.value)) for it in kafka.read(name)]


def as_connect(value):
    """What Avro's logical types and bytes are in Connect's JSON."""
    match value:
        case dict():
            return {name: as_connect(it) for name, it in value.items()}
        case list():
            return list(map(as_connect, value))
        case decimal.Decimal():
            sign, digits, _ = value.as_tuple()
            number = int("".join(map(str, digits))) * (-1 if sign else 1)
            return as_connect(number.to_bytes((number if number >= 0 else ~number).bit_length() // 8 + 1, signed=True))
        case bytes():
            return base64.b64encode(value).decode()
        case datetime.datetime():
            return (value - EPOCH) // MILLISECOND
        case datetime.date():
            return (value - EPOCH.date()).days
        case datetime.time():
            return as_connect(datetime.datetime.combine(EPOCH, value, datetime.UTC))
    return value


def of_json(data):
    def typed(schema, value):
        if value is None:
            return None
        if schema["type"] == "struct":
            return {it["field"]: typed(it, value[it["field"]]) for it in schema["fields"]}
        return struct.unpack("f", struct.pack("f", value))[0] if schema["type"] == "float" else value

    return data and typed(*json.loads(data).values())


def steady(record, prefix):
    """Without the time of sending and the topic prefix."""
    key, value = record
    if value and "status" not in value:
        value |= {clock: 0 for clock in ("ts_ms", "ts_us", "ts_ns") if clock in value}
    return json.dumps([key, value], sort_keys=True).replace(prefix, "")


MODES = {
    "plain": {"provide_transaction_metadata": True, "heartbeat_interval": "1 h", "column_defaults": True},
    "connect": {"time_precision_mode": "connect", "binary_handling_mode": "hex", "decimal_handling_mode": "double"},
    "text": {"time_precision_mode": "isostring", "binary_handling_mode": "base64", "decimal_handling_mode": "string"}
    | {"route": [{"pattern": r"shop\.twokey", "topic": "PREFIX.routed"}], "provide_transaction_metadata": True}
    | {"unwrap": {"delete_tombstone_handling_mode": "rewrite", "add_fields": "op,row,pos,gtid,snapshot,total_order"}},
}
DEFAULTS = """
    CREATE TABLE shop.defaults (
        id INT PRIMARY KEY DEFAULT 1, s VARCHAR(9) DEFAULT 'é', n DECIMAL(6,2) DEFAULT -1.5, f FLOAT(6,2) DEFAULT 2,
        b BINARY(2) DEFAULT 0xFF80, flag BIT DEFAULT 1, d DATE DEFAULT '2020-02-03', at DATETIME DEFAULT NOW(),
        t TIME NOT NULL, amount DECIMAL(6,2) NOT NULL, bits BIT(9) NOT NULL, p POINT NOT NULL, g GEOMETRY NOT NULL);
    INSERT INTO shop.defaults (t, amount, bits, p, g)
        VALUES ('01:02:03', 1, 1, POINT(1, 2), ST_GeomFromText('POINT(1 2)', 4326));
    UPDATE shop.defaults SET s = NULL, n = NULL, f = NULL, b = NULL, flag = NULL, d = NULL, at = NULL
"""


@matrix(["plain"], mode=list(MODES))
def test_every_type_reads_back_as_in_json(lab, kafka, registry, sink, topic, mode):
    source = lab.server()
    source.sql((CORPUS / "types/case.sql").read_text())
    source.sql(f"{DEFAULTS}; CREATE TABLE shop.done (id INT); INSERT INTO shop.done VALUES (1)")
    # The other rows have a TIME beyond a day.
    rules = {} if mode == "plain" else {"rows": {"shop.times": "id IN (1, 4, 5)"}}
    avro, plain = f"{topic}a", f"{topic}j"

    def of(prefix, **settings):
        options = json.loads(json.dumps(MODES[mode]).replace("PREFIX", prefix))
        own = sink | options | settings | {"topic": prefix, "bigint_unsigned_handling_mode": "precise"}
        return subscription(own, **rules)

    relay = lab.relay(
        source, {"a": of(avro), "j": of(plain, format="debezium-json", schemas=True, schema_registry=None)}
    )
    until(lambda: kafka.count(f"{avro}.shop.done", f"{plain}.shop.done") == 2, "the last row")
    relay.stop()
    topics = [it for it in kafka.topics() if plain in it]
    assert len(topics) >= 11
    for name in topics:
        expected = [steady((of_json(it.key), of_json(it.value)), plain) for it in kafka.read(name)]
        found = read(kafka, registry, name.replace(plain, avro), len(expected))
        assert sorted(steady(map(as_connect, it), avro) for it in found) == sorted(expected)


def test_added_columns_are_backward_compatible(lab, kafka, registry, sink, topic):
    source = lab.server()
    source.sql("CREATE DATABASE `sh-op`; CREATE TABLE `sh-op`.`1 t` (id INT PRIMARY KEY, `a b` INT)")
    added = ["INT", "INT NOT NULL", "VARCHAR(9) NOT NULL DEFAULT 'x'", "DECIMAL(6,2) NOT NULL", "BIT NOT NULL"]
    for number, kind in enumerate(added):
        source.sql(f"INSERT IGNORE INTO `sh-op`.`1 t` (id) VALUES ({number})")
        source.sql(f"ALTER TABLE `sh-op`.`1 t` ADD c{number} {kind}")
    source.sql("INSERT IGNORE INTO `sh-op`.`1 t` (id) VALUES (5)")
    lab.relay(source, {"s": subscription(sink)})
    name = f"{topic}.sh-op.1_t"
    read(kafka, registry, name, 6)
    assert len(registry.get_versions(f"{name}-value")) == 6
    assert len(registry.get_versions(f"{name}-key")) == 1
    newest = registry.get_latest_version(f"{name}-value").schema.schema_str
    rows = sorted((value["after"] for _, value in read(kafka, registry, name, 6, newest)), key=lambda it: it["id"])
    # The reader leaves a decimal's default as bytes.
    zeros = {"a_b": None, "c0": None, "c1": 0, "c2": "x", "c3": "AA==", "c4": False}
    assert as_connect(rows) == [{"id": it} | zeros for it in range(6)]


def notes(kafka, registry, topic, count):
    return sorted(
        (key["id"], value["after"]["note"]) for key, value in read(kafka, registry, f"{topic}.shop.orders", count)
    )


def test_a_refused_schema_holds_the_sink_and_loses_nothing(lab, kafka, registry, sink, topic):
    source = lab.server()
    source.sql(f"""{SHOP}; INSERT INTO shop.orders VALUES (1, '1');
        ALTER TABLE shop.orders MODIFY note INT; INSERT INTO shop.orders VALUES (2, 2), (3, 3)""")
    relay = lab.relay(source, {"s": subscription(sink)})
    subject = f"{topic}.shop.orders-value"
    relay.wait_for_log(f"refused the schema for {subject}.*compatibility level")
    assert notes(kafka, registry, topic, 1) == [(1, "1")]
    # This registry cannot give a single subject a level through Confluent's API.
    registry.set_compatibility(level="NONE")
    try:
        assert notes(kafka, registry, topic, 3) == [(1, "1"), (2, 2), (3, 3)]
    finally:
        registry.set_compatibility(level="BACKWARD")


@pytest.mark.full
def test_a_registry_that_is_down_is_waited_for(lab, kafka, node, registry, sink, topic):
    source = lab.server()
    source.sql(f"{SHOP}; INSERT INTO shop.orders VALUES (1, 'a')")
    relay = lab.relay(source, {"s": subscription(sink | {"provide_transaction_metadata": True}, skip=["ddl"])})
    notes(kafka, registry, topic, 1)
    assert checking.check(relay).has("subscription s", "ok", "connected to the schema registry")
    node.kill()
    assert checking.check(relay).has("subscription s", "error", "the schema registry")
    source.sql("INSERT INTO shop.orders VALUES (2, 'b')")
    notes(kafka, registry, topic, 2)
    source.sql("""CREATE TABLE shop.later (id INT PRIMARY KEY);
        BEGIN; INSERT INTO shop.orders VALUES (3, 'c'); INSERT INTO shop.later VALUES (1); COMMIT""")
    relay.wait_for_log("sink s: .*; retrying")
    node.start()
    [(_, later)] = read(kafka, registry, f"{topic}.shop.later", 1)
    assert later["transaction"]["total_order"] == 2
    assert set(notes(kafka, registry, topic, 3)) == {(1, "a"), (2, "b"), (3, "c")}


@pytest.mark.full
def test_without_auto_register_schemas_are_only_looked_up(lab, kafka, node, registry, sink, topic):
    source = lab.server()
    source.sql(f"{SHOP}; INSERT INTO shop.orders VALUES (1, 'a')")
    looking = sink | {"schema_registry": {"url": node.url, "auto_register": False}}
    relay = lab.relay(source, {"s": subscription(looking, skip=["ddl"])})
    relay.wait_for_log("register it, or set auto_register")
    assert not [it for it in registry.get_subjects() if topic in it]
    lab.relay(source, {"s": subscription(sink, skip=["ddl"])})
    assert notes(kafka, registry, topic, 2) == [(1, "a"), (1, "a")]


def test_snapshots_and_masks_with_unwrap(lab, kafka, registry, sink, topic):
    source = snapshots.shop(lab, 20)
    flat = {"unwrap": {"add_fields": "op,snapshot", "add_headers": "op"}, "provide_transaction_metadata": True}
    rules = {"snapshot": "initial", "masks": {"shop.t": {"b": "text:hidden"}}, "include": r"shop\..*"}
    sinks = {"avro": sink | flat, "envelope": sink | {"topic": f"{topic}e"}}
    sinks["json"] = sink | flat | {"topic": f"{topic}j", "format": "debezium-json", "schema_registry": None}
    # One by one, since this registry's database times out on concurrent writes.
    for name, it in sinks.items():
        relay = lab.relay(source, {name: rules | {"sink": it}})
        snapshots.wait_until_done(relay, name)
    source.sql("UPDATE shop.t SET b = 'secret', a = 0 WHERE id = 1; DELETE FROM shop.t WHERE id = 2")
    records = read(kafka, registry, f"{topic}.shop.t", 22)
    until(lambda: kafka.count(f"{topic}j.shop.t") == 22, "the records in JSON")

    def essence(records):
        return sorted(repr((key["id"], it and (it["__op"], it["a"], it["b"]))) for key, it in records)

    expected = [(it, ("r", it, "hidden")) for it in range(1, 21)] + [(1, ("u", 0, "hidden")), (2, None)]
    in_json = [(json.loads(it.key), it.value and json.loads(it.value)) for it in kafka.read(f"{topic}j.shop.t")]
    assert essence(records) == essence(in_json) == sorted(map(repr, expected))
    assert all(bool(it["__snapshot"]) == (it["__op"] == "r") for _, it in records if it)
    copied = [it for _, it in read(kafka, registry, f"{topic}e.shop.t", 23) if it and it["op"] == "r"]
    assert sorted((it["after"]["id"], it["after"]["b"]) for it in copied) == [(it, "hidden") for it in range(1, 21)]
    assert "last" in {it["source"]["snapshot"] for it in copied}
    assert len(read(kafka, registry, f"{topic}.transaction", 4)) == 4


@pytest.mark.full
def test_values_that_avro_cannot_hold_stop_the_sink(lab, sink):
    source = lab.server()
    source.sql("""
        CREATE DATABASE d; USE d; CREATE TABLE big (u BIGINT UNSIGNED); INSERT INTO big VALUES (18446744073709551615);
        CREATE TABLE alike (`a b` INT, a_b INT); INSERT INTO alike VALUES (1, 2);
        CREATE TABLE span (t TIME); INSERT INTO span VALUES ('25:00:00');
        CREATE TABLE part (id INT PRIMARY KEY, a INT); INSERT INTO part VALUES (1, 1);
        SET binlog_row_image = MINIMAL; DELETE FROM part
    """)
    causes = {"big": "bigint_unsigned_handling_mode", "alike": "`a_b`", "span": "time of day", "part": "row_image=FULL"}
    connect = sink | {"time_precision_mode": "connect"}
    relay = lab.relay(source, {it: subscription(connect, tables=[f"d.{it}"], skip=["ddl"]) for it in causes})
    for name, cause in causes.items():
        relay.wait_for_log(f"sink {name} has stopped: .*{cause}")


@pytest.mark.full
@pytest.mark.parametrize("exactly_once", [False, True])
def test_a_backlog_keeps_its_orders_across_a_schema_change(lab, kafka, registry, sink, topic, exactly_once):
    """Other threads encode a backlog, and they know neither the counts so far nor a new schema's id."""
    source, sizes = lab.server(), [1, 300, 7000, 2, 40] * 2
    source.sql("CREATE DATABASE d; CREATE TABLE d.t (id INT AUTO_INCREMENT PRIMARY KEY, filler TEXT)")
    for number, size in enumerate(sizes):
        insert = f"INSERT INTO d.t (filler) SELECT REPEAT('x', 1000) FROM {snapshots.numbers(size)}"
        source.sql(f"XA START 'a'; {insert}; XA END 'a'; XA PREPARE 'a'; XA COMMIT 'a'" if number % 3 == 1 else insert)
        if number == 5:
            source.sql("ALTER TABLE d.t ADD extra INT")
    relay = lab.relay(source)
    relay.wait_for(source)
    options = {"provide_transaction_metadata": True, "heartbeat_interval": "200 ms", "exactly_once": exactly_once}
    relay.config["subscription"]["s"] = subscription(sink | options, skip=["ddl"])
    relay.restart()
    until(lambda: len(kafka.read(f"{topic}.transaction")) >= 2 * len(sizes), "the last transaction's end")
    relay.stop()

    rows = sorted((it for _, it in read(kafka, registry, f"{topic}.d.t", 0)), key=lambda it: it["after"]["id"])
    assert [it["transaction"]["total_order"] for it in rows] == [it + 1 for size in sizes for it in range(size)]
    assert sum("extra" in it["after"] for it in rows) == sum(sizes[6:])
    marks = [it for _, it in read(kafka, registry, f"{topic}.transaction", 0)]
    counts = Counter(it["transaction"]["id"] for it in rows)
    expected = [mark for name, count in counts.items() for mark in ((name, "BEGIN", None), (name, "END", count))]
    assert sorted((it["id"], it["status"], it["event_count"]) for it in marks) == sorted(expected)
