"""A Canal client and three sinks through takeovers, under load, during snapshots and with a source failover."""

import contextlib
import itertools
import json
import threading
import time
import uuid

import pytest

from e2e import operating
from e2e.cluster import FAULTS, Cluster, led_by
from e2e.snapshots import numbers
from harness import process, tools
from harness.kafka import Kafka
from harness.matrix import matrix
from harness.opensearch import OpenSearch
from harness.postgres import Postgres
from harness.wait import until
from harness.zookeeper import ZooKeeper

BENCH = {"tables": 1, "table_size": 10_000}
# Each update of sysbench's also counts, and adds the count to a table without a key.
LEDGER = """
    CREATE TABLE bench.counter (id INT PRIMARY KEY, n INT); INSERT INTO bench.counter VALUES (1, 0);
    CREATE TABLE bench.ledger (n INT, row_id INT);
    CREATE TRIGGER bench.counts AFTER UPDATE ON bench.sbtest1 FOR EACH ROW BEGIN
        UPDATE counter SET n = n + 1; INSERT INTO ledger SELECT n, NEW.id FROM counter;
    END
"""
# It keeps the Canal client in a snapshot.
STOCK = f"""
    CREATE DATABASE stock; CREATE TABLE stock.items (id INT PRIMARY KEY, n INT);
    INSERT INTO stock.items SELECT n, 0 FROM {numbers(5000)}
"""
COLUMNS = {"sbtest1": "id, k, c, pad", "counter": "id, n", "ledger": "n, row_id"}


@pytest.fixture
def servers():
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(it())) for it in (ZooKeeper, Kafka, Postgres, OpenSearch)]


class CounterWatcher(contextlib.AbstractContextManager):
    """Records every value that the counter's document is seen with."""

    def __init__(self, search, index):
        self.seen, self._ended = [0], threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(search, index))
        self._thread.start()

    def _watch(self, search, index):
        while not self._ended.wait(0.02):
            status, reply = search.ask("GET", f"/{index}/_doc/1")
            if status == 200:
                self.seen.append(reply["_source"]["n"])

    def __exit__(self, *_):
        self._ended.set()
        self._thread.join()


@matrix(["3"], count=("3", "51"))
def test_no_consumer_lacks_a_change_and_none_is_applied_twice(lab, servers, count, record_property):
    zookeeper, kafka, postgres, search = servers
    count, name = int(count), f"t{uuid.uuid4().hex[:8]}"
    postgres.reset()
    search.start()
    source, standby = lab.server(shared=False), lab.server(options={"log-slave-updates": 1})
    link = lab.idle_replica(standby)
    link.follow(source.login)
    source.sql("CREATE DATABASE bench")
    process.run(tools.sysbench(source.root, "bench", "prepare", **BENCH))
    source.sql(LEDGER)
    source.sql(STOCK)
    source.set_global(max_binlog_size=256 << 10)

    bench = {"include": r"bench\..*", "snapshot": "initial"}
    mappings = [{"table": f"bench.{it}", "target": f"{name}-{it}"} for it in ("counter", "sbtest1")]
    subscriptions = {
        "canal": {"include": r"bench\.ledger,stock\.items", "snapshot": "initial"},
        "kafka": {
            **bench,
            "sink": {"type": "kafka", "brokers": kafka.address, "topic": name, "format": "debezium-json"},
        },
        "postgres": {**bench, "sink": {"type": "sql", "url": postgres.url, "mirror": True}},
        "search": {
            **bench,
            "exclude": r"bench\.ledger",
            "sink": {"type": "elasticsearch", "url": search.url, "mapping": mappings},
        },
    }
    # The snapshots last for several takeovers.
    settings = {"snapshot_rows_per_second": 900 // count, "standby": [standby.login.url], "failover_after": "500 ms"}

    def start_load(server):
        return lab.spawn(tools.sysbench(server.root, "bench", "run", rate=10, time=0, **BENCH), "sysbench")

    with (
        Cluster(lab, zookeeper, source, subscriptions, **settings) as cluster,
        CounterWatcher(search, f"{name}-counter") as watcher,
    ):
        leader = cluster.add()
        cluster.wait_until_leading(leader)
        printed = cluster.spawn_canal_client("canal")
        # The copy of a table without a key starts over at each takeover, so the ledger grows only after it.
        until(lambda: min(copied_rows(leader).values()) > 1 and ids_in(printed, "stock.items"), "the first rows")
        load = start_load(source)
        other, times, snapshots = cluster.add(), [], 0
        for number, fault in enumerate(itertools.islice(itertools.cycle(FAULTS), count)):
            if number == count // 2:
                load.kill()
                link.wait_for(source)
                source.kill()
                link.control("STOP REPLICA; RESET REPLICA ALL")
                source, load = standby, start_load(standby)
            assert led_by(leader)
            snapshots += is_copying(leader)
            began = time.monotonic()
            cluster.cause(fault, leader)
            cluster.wait_until_leading(other)
            assert time.monotonic() - began < 10, fault
            wait_until_delivered(other)
            times.append(round(time.monotonic() - began, 1))
            cluster.mend(fault, leader)
            # Canal's client can deadlock if a relay freezes while it connects: see docs/cluster.md.
            ((reached,),) = source.sql("SELECT n FROM bench.counter")
            until(lambda it=reached: it + 1 in ids_in(printed, "bench.ledger"), f"the Canal client to follow a {fault}")
            leader, other = other, leader
        record_property("seconds until every sink had caught up", times)
        assert snapshots >= 3

        for relay in (leader, other):
            relay.config["source"]["main"]["snapshot_rows_per_second"] = None
            operating.reload(relay)
        # A subscription that is being handed over shows no snapshot, so each check below waits too.
        until(lambda: not is_copying(leader), "the snapshots to end")
        load.kill()
        source.sql("UPDATE bench.sbtest1 SET pad = 'the end' WHERE id = 1")
        expected = {table: sorted(source.sql(f"SELECT {it} FROM bench.{table}")) for table, it in COLUMNS.items()}
        ((_, last),) = expected["counter"]

        def in_postgres():
            return {table: sorted(postgres.rows(f"SELECT {it} FROM bench.{table}")) for table, it in COLUMNS.items()}

        def is_complete(found):
            return found["counter"] == [(1, last)] and len(found["sbtest1"]) >= len(expected["sbtest1"])

        until(lambda: is_complete(in_postgres()), "the last change and the whole copy in PostgreSQL")
        assert in_postgres() == expected

        until(lambda: watcher.seen[-1] == last, "the last count in the index")
        assert watcher.seen == sorted(watcher.seen)
        documents = lambda: sorted(tuple(it.values()) for it in search.documents(f"{name}-sbtest1").values())  # noqa: E731
        until(lambda: documents() == expected["sbtest1"], "the index to equal the table")

        items = {it for (it,) in source.sql("SELECT id FROM stock.items")}
        until(lambda: ids_in(printed, "stock.items") == items, "every copied row at the Canal client")
        until(lambda: last in ids_in(printed, "bench.ledger"), "the last count at the Canal client")
        assert ids_in(printed, "bench.ledger") == set(range(1, last + 1))
        check_topics(kafka, name, expected)


def copied_rows(relay):
    return {
        it["name"]: sum(copy["rows"] for copy in it["snapshots"]) for it in operating.status(relay)["subscriptions"]
    }


def is_copying(relay):
    snapshots = [copy for it in operating.status(relay)["subscriptions"] for copy in it["snapshots"]]
    return any(copy["state"] != "done" for copy in snapshots)


def wait_until_delivered(relay):
    """Waits until each sink has delivered something here, and is nearly up to date."""

    def sinks():
        return {it["name"]: it for it in operating.status(relay)["subscriptions"] if it["sink"]}

    before = sinks()

    def is_done(name, it):
        return it["totals"]["bytes"] > before[name]["totals"]["bytes"] and it["lag"]["seconds"] in (0, 1)

    until(lambda: all(itertools.starmap(is_done, sinks().items())), f"the sinks of {relay} to catch up")


def ids_in(printed, table):
    """The first column of the table's rows that the Canal client has printed."""
    lines = printed.read_text(errors="replace").split("\n")[:-1]
    return {int(line.split()[2]) for line in lines if line.startswith(f"row {table} ")}


def check_topics(kafka, prefix, expected):
    """As a consumer with read_committed sees them."""

    def changes(table):
        return [json.loads(it.value) for it in kafka.read(f"{prefix}.bench.{table}") if it.value]

    until(lambda: len(changes("ledger")) >= len(expected["ledger"]), "the last count in Kafka")
    assert sorted(tuple(it["after"].values()) for it in changes("ledger")) == expected["ledger"]
    counts = [it["after"]["n"] for it in changes("counter") if it["op"] == "u"]
    assert counts == list(range(counts[0], expected["counter"][0][1] + 1))

    def replayed():
        rows = {(it["after"] or it["before"])["id"]: it["after"] for it in changes("sbtest1")}
        return sorted(tuple(it.values()) for it in rows.values() if it)

    until(lambda: replayed() == expected["sbtest1"], "the topic to equal the table")
    found = changes("sbtest1")
    copied = [it["after"]["id"] for it in found if it["op"] == "r"]
    logged = [(it["source"]["gtid"], it["source"]["pos"], it["op"]) for it in found if it["op"] != "r"]
    assert (len(set(copied)), len(set(logged))) == (len(copied), len(logged))
