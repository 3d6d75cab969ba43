"""Debezium's options: the real connector and the Kafka sink get the same settings, and must send the same records."""

# ruff: noqa: F811

import json
import re
from collections import defaultdict

import pytest

from e2e import changes, operating, snapshots
from e2e.connectors import Recorder, connector, imported
from e2e.kafka_node import kafka, topic  # noqa: F401
from e2e.queues import subscription
from harness.matrix import matrix
from harness.wait import until

pytestmark = pytest.mark.xdist_group("debezium")

TABLES = r"""
    CREATE DATABASE shop; USE shop; SET time_zone = '+00:00';
    CREATE TABLE orders (id INT PRIMARY KEY, region VARCHAR(9) NOT NULL, note VARCHAR(20) DEFAULT 'none');
    CREATE TABLE part_1 (id INT PRIMARY KEY, a INT); CREATE TABLE part_2 LIKE part_1;
    CREATE TABLE log (line VARCHAR(9), n INT);
    CREATE TABLE odd_key (
        s VARCHAR(20), d DECIMAL(6,2), b VARBINARY(4), day DATE, at DATETIME(3), t TIME(3), u BIGINT UNSIGNED,
        PRIMARY KEY (s, d, b, day, at, t, u));
    CREATE TABLE kinds (
        id INT PRIMARY KEY, d DATE, t TIME, t3 TIME(3), t6 TIME(6), dt DATETIME, dt3 DATETIME(3), dt6 DATETIME(6),
        ts TIMESTAMP(6) NULL, y YEAR, b BINARY(4), vb VARBINARY(9), bl BLOB, u BIGINT UNSIGNED, n DECIMAL(12,2),
        bits BIT(9), p POINT, j JSON);
    CREATE TABLE defaults (
        id INT PRIMARY KEY DEFAULT 3, i INT NOT NULL DEFAULT -5, flag TINYINT(1) DEFAULT 1,
        u BIGINT UNSIGNED DEFAULT 7, f FLOAT DEFAULT 1.5, g DOUBLE DEFAULT 2, n DECIMAL(8,2) DEFAULT 19.9,
        s VARCHAR(9) DEFAULT 'é', empty_text CHAR(3) NOT NULL DEFAULT '', e ENUM('a','b') DEFAULT 'b',
        st SET('x','y') DEFAULT 'x,y', b1 BIT(1) DEFAULT b'1', b9 BIT(9) DEFAULT b'100000010',
        vb VARBINARY(4) DEFAULT 'ab', d DATE DEFAULT '2020-02-03', t TIME(3) DEFAULT '01:02:03.5',
        dt DATETIME NOT NULL DEFAULT '2020-02-03 04:05:06', dt6 DATETIME(6) DEFAULT '2020-02-03 04:05:06.000007',
        now DATETIME DEFAULT CURRENT_TIMESTAMP, ts TIMESTAMP NULL DEFAULT CURRENT_TIMESTAMP,
        ts3 TIMESTAMP(3) NULL DEFAULT CURRENT_TIMESTAMP(3), fixed TIMESTAMP NULL DEFAULT '2020-02-03 04:05:06',
        made TIMESTAMP NOT NULL DEFAULT NOW(), made3 TIMESTAMP(3) NOT NULL DEFAULT NOW(3),
        y YEAR DEFAULT 2020, x INT DEFAULT (1 + 1), nothing INT DEFAULT NULL, serial INT AUTO_INCREMENT UNIQUE);
    CREATE TABLE done (word CHAR(7) PRIMARY KEY)
"""
CHANGES = r"""
    USE shop; SET time_zone = '+00:00';
    BEGIN;
    INSERT INTO orders VALUES (1, 'eu', 'a'), (2, 'us', NULL); INSERT INTO part_1 VALUES (1, 1);
    UPDATE orders SET id = id + 10; INSERT INTO part_2 VALUES (1, 2); UPDATE orders SET note = 'b' WHERE id = 11;
    COMMIT;
    UPDATE orders SET region = 'asia' WHERE id = 11; DELETE FROM orders WHERE id = 12;
    UPDATE part_2 SET id = 2; DELETE FROM part_1;
    INSERT INTO log VALUES ('a line', 1); UPDATE log SET n = 2; DELETE FROM log;
    INSERT INTO odd_key VALUES ('é "q" \\', 1.5, 0xFBFF, '2024-02-29', '2024-02-29 13:04:05.12', '01:02:03.4', 9);
    UPDATE odd_key SET d = -20, at = '2024-03-01';
    INSERT INTO kinds VALUES
        (1, '2024-02-29', '13:04:05', '13:04:05.12', '13:04:05.000006', '2024-02-29 13:04:05', '2024-02-29 13:04:05.12',
            '2024-02-29 13:04:05.000006', '2024-02-29 13:04:05.1', 2024, 0xFBFF0001, 0xFBEFFF, 0xFF,
            9223372036854775807, -19.9, 257, POINT(1, 2), '{"a": 1}'),
        (2, '1969-12-31', '00:00:00', '13:04:00', '23:59:59.999999', '1969-12-31 23:59:00', '1969-12-31 23:59:59.999',
            '1969-12-31 23:59:59.999999', '1970-01-01 00:00:01', 1901, 0x01, '', '', 128, 0, 0, NULL, NULL);
    INSERT INTO kinds (id) VALUES (3);
    INSERT INTO defaults () VALUES ();
    ALTER TABLE orders ADD qty INT NOT NULL DEFAULT 4; INSERT INTO orders (id, region) VALUES (3, 'eu');
    INSERT INTO done VALUES ('the end')
"""
PLAIN = {"key.converter.schemas.enable": "false", "value.converter.schemas.enable": "false"}
ROUTE = {
    "transforms": "r",
    "transforms.r.type": "io.debezium.transforms.ByLogicalTableRouter",
    "transforms.r.topic.regex": r"(.*)\.part_\d+",
    "transforms.r.topic.replacement": "$1.parts",
}
TRANSACTIONS = {"provide.transaction.metadata": "true"}


def unwrap(deletes, settings=None):
    own = {"type": "io.debezium.transforms.ExtractNewRecordState", "delete.tombstone.handling.mode": deletes}
    own |= {"replace.null.with.default": "false", **(settings or {})}
    return {"transforms": "u"} | {f"transforms.u.{key}": value for key, value in own.items()}


ADDED = "op,table,source.ts_ms,db:origin,source.file,pos,row,snapshot,gtid,server_id,name,transaction.total_order"
CONNECTORS = {
    "usual": TRANSACTIONS | ROUTE | {"include.schema.changes": "true", "heartbeat.interval.ms": 1000},
    "flat": unwrap("rewrite-with-tombstone", {"add.fields": ADDED, "add.headers": ADDED})
    | TRANSACTIONS
    | {"time.precision.mode": "connect", "binary.handling.mode": "hex", "bigint.unsigned.handling.mode": "precise"},
    "keys": {"message.key.columns": r"shop.orders:region,id;shop\.lo.:n", "tombstones.on.delete": "false"}
    | {"time.precision.mode": "isostring", "binary.handling.mode": "base64-url-safe"}
    | {"decimal.handling.mode": "string", "extended.headers.enabled": "false"},
    "micro": unwrap("drop")
    | {"time.precision.mode": "microseconds", "binary.handling.mode": "base64", "decimal.handling.mode": "double"},
    "nano": unwrap("delete-to-tombstone", {"add.headers": "op,table"}) | {"time.precision.mode": "nanoseconds"},
    "tombstone": unwrap("tombstone", {"add.fields": "op", "add.fields.prefix": ""}) | PLAIN,
    "rewrite": unwrap("rewrite", {"add.headers": "op:kind", "add.headers.prefix": "x-"})
    | ROUTE
    | {"transforms": "r,u", "transforms.r.key.enforce.uniqueness": "false", "key.converter.schemas.enable": "false"},
    "shards": ROUTE
    | {"transforms.r.key.field.name": "shard", "transforms.r.key.field.regex": r".*_(\d+)"}
    | {"transforms.r.key.field.replacement": "s$1", "value.converter.schemas.enable": "false"},
    "chosen": PLAIN
    | {"database.include.list": "shop", "table.exclude.list": r"shop\.(kinds|part_\d)", "skipped.operations": "u,t"}
    | {"column.exclude.list": r"shop\.orders\.note", "column.mask.with.3.chars": "shop.orders.region"}
    | {"column.truncate.to.2.chars": "shop.log.line"},
    "listed": {"database.include.list": "sh.p", "table.include.list": r".*\.(orders|done),other.log"}
    | {"column.include.list": "shop.orders.id,shop.orders.note,shop.done.word"},
}


def payload(value):
    return value["payload"] if value and "schema" in value else value


def allow_null_dates(schema):
    """binrelay writes a zero date as null, so its date fields are optional."""
    if re.search(r"\.\w*(Date|Timestamp)$", schema.get("name", "")):
        schema["optional"] = True
    for field in schema.get("fields", []):
        allow_null_dates(field)


def with_known_differences(records):
    """Debezium's records, changed in the ways that the docs list."""
    empty = [key for _, key, value, _ in records if value and payload(value).get("event_count") == 0]
    for name, key, value, headers in records:
        body = payload(value) or {}
        if "source" in body:
            # The converter's usual setting writes this default, as it does for NULL in a column.
            body["source"]["snapshot"] = body["source"]["snapshot"] or "false"
        if body.get("data_collections"):
            body["data_collections"].sort(key=lambda it: it["data_collection"])
        for part in filter(None, (key, value)):
            allow_null_dates(part.get("schema", {}))
        # The engine's start describes the tables, which the sink does only in a snapshot.
        if key not in empty and not ("ddl" in body and body["source"]["snapshot"] != "false"):
            yield name, key, value, headers


def parsed(records):
    def part(data):
        return data and json.loads(data, parse_float=str)

    return [(name, part(key), part(value), headers) for name, key, value, headers in records]


def comparable(records, mode):
    """As text, by topic and key, without what differs between any two runs."""

    def steady(text):
        if mode == "gtid":
            return text
        # Without GTIDs, Debezium has whole seconds, and names a transaction by another of its events.
        return re.sub(r"""(ts_[mun]s(": |=b')\d{10})\d+|file=[\w.]+,pos=\d+""", r"\1", text)

    found = defaultdict(list)
    for name, key, value, headers in records:
        if (body := payload(value)) and "status" not in body:
            body |= {clock: 0 for clock in ("ts_ms", "ts_us", "ts_ns") if clock in body}
            body.get("source", {}).pop("version", None)
        headers = [f"{header}={len(it) if header.endswith('runId') else it}" for header, it in headers]
        found[name, steady(json.dumps(key))].append(steady(json.dumps([value, headers])))
    for (name, _), same in found.items():
        if "heartbeat" in name:
            same[:] = set(same)
        elif name.endswith(".transaction") and mode != "gtid":
            same.sort()
    return found


@matrix(["gtid"], mode=["gtid", "position"])
@pytest.mark.parametrize("names", ["usual flat keys", pytest.param("the others", marks=pytest.mark.full)])
def test_records_are_debeziums(lab, kafka, topic, mode, names):
    source = lab.server(gtids=mode == "gtid")
    source.sql(TABLES)
    start = operating.place(source.position())
    names = list(CONNECTORS)[3:] if names == "the others" else names.split()
    connectors = [connector(source.login, kafka.address, topic + it, CONNECTORS[it]) for it in names]
    debezium = Recorder(lab, connectors)
    source.sql(CHANGES)
    subscriptions = {}
    for settings in connectors:
        subscriptions |= imported(lab.directory, settings)[0]["subscription"]
    relay = lab.relay(source, {name: it | {"start": start} for name, it in subscriptions.items()})
    last = [f"{prefix}.shop.done" for prefix in subscriptions]
    until(lambda: kafka.count(*last) == len(last), "each sink's last row")
    # Stopping waits for the records of the other topics.
    relay.stop()

    def sent(prefix):
        topics = [it for it in kafka.topics() if prefix in it]
        return [(name, it.key, it.value, it.headers) for name in topics for it in kafka.read(name)]

    for settings in connectors:
        prefix = settings["name"]
        end = b'"data_collection":"shop.done"' if TRANSACTIONS.items() <= settings.items() else b"the end"
        theirs = comparable(with_known_differences(parsed(debezium.records(prefix, end))), mode)
        assert comparable(parsed(sent(prefix)), mode) == theirs


@matrix(["stop"], fault=["stop", "kill"])
def test_orders_and_counts_survive_a_restart_inside_a_transaction(lab, kafka, topic, fault):
    source, count = lab.server(), 3000
    rows = f"{topic}.shop.t"
    # The sink stops at the large row, so it has to resume in the middle of the transaction.
    kafka.create(rows, 1, "max.message.bytes=100000")
    source.sql(f"""
        CREATE DATABASE shop; USE shop; CREATE TABLE t (id INT PRIMARY KEY, v LONGTEXT); CREATE TABLE u LIKE t;
        BEGIN; INSERT INTO u VALUES (1, ''); UPDATE u SET id = 2;
        INSERT INTO t SELECT n, IF(n = 2000, REPEAT('x', 120000), '') FROM {snapshots.numbers(count)} ORDER BY n;
        DELETE FROM u; COMMIT
    """)
    sink = {"type": "kafka", "brokers": kafka.address, "topic": topic, "format": "debezium-json"}
    sink |= {"provide_transaction_metadata": True, "max_message_size": "100 kB"}
    relay = lab.relay(source, {"s": subscription(sink, skip=["ddl"])})
    relay.wait_for_log("sink s has stopped: .* too large")
    until(lambda: kafka.count(rows) == 1999, "the rows before the large one")
    getattr(relay, fault)()
    sink |= {"max_message_size": "1 MB", "properties": {"compression.type": "gzip"}}
    relay.start()
    until(lambda: any(b"END" in it.value for it in kafka.read(f"{topic}.transaction")), "the transaction's end")
    relay.stop()

    def orders(name):
        values = [json.loads(it.value) for it in kafka.read(name) if it.value]
        blocks = [((it["after"] or it["before"])["id"], it["transaction"]) for it in values]
        return [(key, it["total_order"], it["data_collection_order"]) for key, it in blocks]

    # Only a kill may repeat records, and a repeat has the same orders.
    distinct = sorted if fault == "stop" else lambda found: sorted(set(found))
    assert distinct(orders(rows)) == [(it, it + 3, it) for it in range(1, count + 1)]
    assert distinct(orders(f"{topic}.shop.u")) == [(1, 1, 1), (1, 2, 2), (2, 3, 3), (2, count + 4, 4)]
    marks = [json.loads(it.value) for it in kafka.read(f"{topic}.transaction")]
    assert distinct(it["status"] for it in marks) == ["BEGIN", "END"]
    assert marks[-1]["event_count"] == count + 4
    assert [it["event_count"] for it in marks[-1]["data_collections"]] == [count, 4]


def test_heartbeats_come_while_the_source_is_idle(lab, kafka, topic):
    sink = {"type": "kafka", "brokers": kafka.address, "topic": topic, "format": "debezium-json"}
    lab.relay(lab.server(), {"s": subscription(sink | {"heartbeat_interval": "300 ms"})})
    name = f"__debezium-heartbeat.{topic}"
    until(lambda: kafka.count(name) >= 4, "four heartbeats")
    beats = kafka.read(name)
    assert {(it.partition, it.key) for it in beats} == {(0, b'{"serverName":"%s"}' % topic.encode())}
    times = [json.loads(it.value)["ts_ms"] for it in beats]
    assert times[3] - times[0] >= 800


def test_tail_takes_the_modes(lab):
    source = lab.server()
    source.sql("""CREATE DATABASE d; CREATE TABLE d.t (at DATETIME(3), b BLOB, u BIGINT UNSIGNED);
        INSERT INTO d.t VALUES ('2024-02-29 13:04:05.12', 0xFBFF, 18446744073709551615)""")
    modes = ["--time-precision-mode=isostring", "--binary-handling-mode=hex", "--bigint-unsigned-handling-mode=precise"]
    last = changes.lines(changes.tail("--format", "debezium-json", *modes, *source.binlogs()))[-1]
    assert last["value"]["after"] == {"at": "2024-02-29T13:04:05.12Z", "b": "fbff", "u": "AP//////////"}
