"""What the tests of message queues share: a load with faults, and replaying topics."""

import base64
import contextlib
import functools
import json
import tomllib
from collections import defaultdict
from typing import NamedTuple

from e2e import changes, operating, snapshots
from e2e.checking import relay_of
from e2e.cluster import Cluster
from harness import java, ports, process, tools
from harness.relay import binary
from harness.wait import until
from harness.zookeeper import ZooKeeper

FORMATS = ("canal-json", "canal-protobuf", "debezium-json")
BENCH = {"tables": 2, "table_size": 200}
BENCH_TABLES = ("sbtest1", "sbtest2")
SHOP = "CREATE DATABASE shop; CREATE TABLE shop.orders (id INT PRIMARY KEY, note LONGTEXT)"
# Canal's choice of 7 partitions for these ids of shop.orders, by '.*\..*:$pk$'.
CANAL_PARTITIONS = {"1": 1, "2": 5, "1000000": 6, "-7": 5}

_END = "the end"


class Change(NamedTuple):
    partition: int
    table: str
    is_delete: bool
    # All as text. For a delete, the row as it was.
    row: dict


def subscription(sink, **settings):
    return {"start": "earliest", **settings, "sink": sink}


def reload(relay):
    relay.write_config()
    process.run([binary(), "reload", "-c", relay.config_file])


def entries(packets):
    """The entries of each of Canal's packets, as Canal's own client reads them."""
    lines = "".join(base64.b64encode(packet).decode() + "\n" for packet in packets)
    command = java.command(java.canal_client(), java.SOURCES / "CanalPackets.java")
    read = [map(base64.b64decode, line.split()) for line in process.run(command, stdin=lines).splitlines()]
    assert len(read) == len(packets)
    return [changes.entries(b"".join(len(entry).to_bytes(4) + entry for entry in packet)) for packet in read]


def changes_in(form, messages):
    messages = [message for message in messages if message.value]
    values = [message.value for message in messages]
    decoded = entries(values) if form == "canal-protobuf" else map(json.loads, values)
    rows_of = {"canal-json": _of_flat, "canal-protobuf": _of_entries, "debezium-json": _of_envelope}[form]
    return [
        Change(message.partition, *row)
        for message, content in zip(messages, decoded, strict=True)
        for row in rows_of(content)
    ]


def _of_flat(message):
    return [(message["table"], message["type"] == "DELETE", row) for row in message["data"] or []]


def _of_entries(packet):
    for entry in packet:
        for row in entry.get("rows", []):
            columns = {column["name"]: column.get("value") for column in row.get("after") or row["before"]}
            yield entry["header"]["table"], "after" not in row, columns


def _of_envelope(value):
    row = {name: str(it) for name, it in (value["after"] or value["before"]).items()}
    return [(value["source"]["table"], value["op"] == "d", row)]


def wait_for_ids(broker, topic, last, form="canal-json"):
    """The changes in a topic, once the row with the id `last` is among them."""

    def arrived():
        found = changes_in(form, broker.read(topic))
        return found if str(last) in ids(found) else None

    return until(arrived, f"row {last} in {topic}")


def ids(found):
    return [change.row["id"] for change in found]


def check_load_with_faults(lab, broker, sink, partitions, separator, keys_for=lambda _topic: {}):
    """Kills the relay and then the broker under sysbench. Replaying each format must rebuild the tables."""
    source = lab.server()
    source.set_global(max_binlog_size=256 << 10)
    source.sql("CREATE DATABASE bench")
    process.run(tools.sysbench(source.root, "bench", "prepare", **BENCH))
    prefix = sink["topic"]
    spread = {"partition_hash": r".*\..*:$pk$", "partitions": partitions}
    sinks = {form: {**sink, "topic": f"{prefix}-{form}", "format": form} for form in FORMATS}
    sinks = {form: it | keys_for(it["topic"]) for form, it in sinks.items()}
    topics = {form: [it["topic"]] for form, it in sinks.items()}
    topics["debezium-json"] = [separator.join([f"{prefix}-debezium-json", "bench", it]) for it in BENCH_TABLES]
    subscriptions = {form: subscription(it | (spread if "canal" in form else {})) for form, it in sinks.items()}
    relay = lab.relay(source, {"all": {}, **subscriptions})

    def wait_for_more():
        for names in topics.values():
            count = len(broker.read(names[0]))
            until(lambda name=names[0], count=count: len(broker.read(name)) > count, f"more messages in {names[0]}")

    load = lab.spawn(tools.sysbench(source.root, "bench", "run", threads=2, rate=25, time=0, **BENCH), "sysbench")
    wait_for_more()
    relay.kill()
    relay.start()
    wait_for_more()
    logged = len(relay.log_text())
    broker.kill()
    for form in FORMATS:
        relay.wait_for_log(f"sink {form}: .*; retrying", logged)
    # Those who read the MySQL port notice nothing.
    process.run(tools.sysbench(source.root, "bench", "run", events=100, time=0, **BENCH))
    relay.wait_for(source)
    load.kill()
    broker.start()
    for form in FORMATS:
        relay.wait_for_log(f"sink {form}: delivering", logged)
    relay.kill()
    relay.start()

    source.sql(";".join(f"UPDATE bench.{table} SET pad = '{_END}' WHERE id <= 30" for table in BENCH_TABLES))
    logged_changes = [Change(0, *row) for message in changes.flat(*source.binlogs()) for row in _of_flat(message)]
    for form, names in topics.items():
        read = functools.partial(_read_to_end, broker, names)
        found = changes_in(form, until(read, f"the last rows in {names}"))
        assert _histories(found) == _histories(logged_changes)
        assert _replay(found) == _selected(source)
        assert len({(it.table, it.row["id"], it.partition) for it in found}) == len(_histories(found))
        assert {it.partition for it in found} == set(range(partitions))
    return topics


def _read_to_end(broker, topics):
    messages = [message for topic in topics for message in broker.read(topic)]
    count = sum((message.value or b"").count(_END.encode()) for message in messages)
    return messages if count >= 30 * len(BENCH_TABLES) else None


def _histories(found):
    """Each key's changes in the order of their first arrival, which repeats do not affect."""
    histories = defaultdict(dict)
    for change in found:
        histories[change.table, change.row["id"]].setdefault((change.is_delete, *change.row.values()))
    return {key: list(history) for key, history in histories.items()}


def _replay(found):
    latest = {(change.table, change.row["id"]): change for change in found}
    return {key: list(change.row.values()) for key, change in latest.items() if not change.is_delete}


def _selected(source):
    rows = ((table, row) for table in BENCH_TABLES for row in source.sql(f"SELECT * FROM bench.{table}"))
    return {(table, str(row[0])): list(map(str, row)) for table, row in rows}


def check_size_limit(lab, broker, sink, form):
    """The topic takes 20,000 bytes. Many rows are split; one large row stops the sink or is skipped."""
    source = lab.server(options={"binlog-row-event-max-size": "1048576"})
    rows = ",".join(f"({number}, REPEAT('x', 1000))" for number in range(100))
    source.sql(f"{SHOP}; INSERT INTO shop.orders VALUES {rows}")
    source.sql("INSERT INTO shop.orders VALUES (100, REPEAT('x', 18000)), (101, REPEAT('x', 30000)), (102, '')")
    sink = {**sink, "format": form}
    topic = sink["topic"] + (".shop.orders" if form == "debezium-json" else "")
    relay = lab.relay(source, {"orders": subscription(sink)})
    place = rf"{source.position().file}, offset \d+"
    relay.wait_for_log(rf"sink orders has stopped: {place}: the row of shop\.orders with id=101 .* too large")
    assert list(dict.fromkeys(ids(changes_in(form, broker.read(topic))))) == list(map(str, range(101)))

    sink["on_oversized_row"] = "skip"
    relay.restart()
    found = wait_for_ids(broker, topic, 102, form)
    relay.wait_for_log(rf"skipped the row of shop\.orders with id=101 at {place}.*\(1 skipped so far\)")
    assert list(dict.fromkeys(ids(found))) == [*map(str, range(101)), "102"]


def check_masked_snapshot(lab, broker, sink):
    source = snapshots.shop(lab, 3000)
    copy = {**snapshots.INITIAL, "masks": {"shop.t": {"b": "text:hidden"}}, "sink": sink}
    relay = lab.relay(source, {"copy": copy}, start="latest")
    snapshots.wait_until_done(relay)
    source.sql("USE shop; UPDATE t SET a = 0 WHERE id <= 50; DELETE FROM t WHERE id > 2950")
    found = until(lambda: len(it := changes_in("canal-json", broker.read(sink["topic"]))) >= 3100 and it, "the rows")
    assert len(found) == 3100
    rows = source.sql("SELECT id, a, 'hidden' FROM shop.t")
    assert _replay(found) == {("t", str(row[0])): list(map(str, row)) for row in rows}


def check_takeover(lab, broker, sink):
    """Kills the leader under sysbench. Replaying the topic must rebuild the tables."""
    source, topic = lab.server(), sink["topic"]
    source.sql("CREATE DATABASE bench")
    process.run(tools.sysbench(source.root, "bench", "prepare", **BENCH))
    with (
        contextlib.closing(ZooKeeper()) as zookeeper,
        Cluster(lab, zookeeper, source, {"s": subscription(sink)}, start="earliest") as cluster,
    ):
        leader = cluster.add()
        cluster.wait_until_leading(leader)
        standby = cluster.add()
        load = lab.spawn(tools.sysbench(source.root, "bench", "run", rate=25, time=0, **BENCH), "sysbench")
        until(lambda: len(broker.read(topic)) > 100, "the load's messages")
        leader.kill()
        cluster.wait_until_leading(standby)
        load.kill()
        source.sql(";".join(f"UPDATE bench.{table} SET pad = '{_END}' WHERE id <= 30" for table in BENCH_TABLES))
        found = changes_in("canal-json", until(lambda: _read_to_end(broker, [topic]), "the last rows"))
    logged = [Change(0, *row) for message in changes.flat(*source.binlogs()) for row in _of_flat(message)]
    assert _histories(found) == _histories(logged)
    assert _replay(found) == _selected(source)


def imported_sink(lab, settings):
    """The sink that `binrelay import-canal` makes of these lines of canal.properties."""
    directory = lab.directory / "conf"
    (directory / "a").mkdir(parents=True)
    (directory / "canal.properties").write_text(f"canal.destinations = a\n{settings}")
    instance = f"canal.instance.master.address={ports.HOST}:{ports.reserve()}\ncanal.instance.dbUsername=u\n"
    (directory / "a/instance.properties").write_text(instance)
    return tomllib.loads(process.run([binary(), "import-canal", directory]))["subscription"]["a"]["sink"]


def check_mistakes(lab, sink, mistakes):
    """Each is some keys to change, and the remedy that the error must name. No error may quote "hunter2"."""
    for keys, remedy in mistakes:
        relay = relay_of(lab, f"mysql://repl:x@{ports.HOST}:{ports.reserve()}", {"s": subscription(sink | keys)})
        relay.write_config()
        error = operating.refusal(relay, "run")
        assert remedy in error
        assert "hunter2" not in error
