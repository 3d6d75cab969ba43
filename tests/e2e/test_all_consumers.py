"""A replica, a Canal client and a sink on one relay, through the same faults."""

import random
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from e2e import queues
from e2e.common import assert_same_data
from harness.kafka import Kafka
from harness.ports import HOST
from harness.relay import PASSWORD
from harness.wait import until


@pytest.fixture(scope="module")
def kafka():
    node = Kafka()
    node.start()
    yield node
    node.close()


class Consumers:
    def __init__(self, lab, kafka, source, **settings):
        self.kafka, self.topic = kafka, f"t{uuid.uuid4().hex[:8]}"
        sink = queues.subscription({"type": "kafka", "brokers": kafka.address, "topic": self.topic})
        shop = {"include": r"shop\..*", "start": "earliest"}
        self.relay = lab.relay(source, {"shop": shop, "sink": sink}, **settings)
        self.replica = lab.replica(self.relay.endpoint("shop"))
        address = [HOST, str(self.relay.ports["canal"])]
        script = Path(__file__).with_name("canal_consumer.py")
        lab.spawn([sys.executable, "-u", script, *address, "shop", PASSWORD, "", "1001", "0"], "canal")
        self.printed = lab.folder / "canal.log"

    def canal_ids(self):
        lines = self.printed.read_text(errors="replace").split("\n")[:-1]
        return [int(line.split()[2]) for line in lines if line.startswith("row ")]

    def ids_once_at(self, last):
        """What the Canal client and the sink have received, once both have the row `last`."""
        until(lambda: last in self.canal_ids(), f"row {last} at the Canal client")
        return self.canal_ids(), list(map(int, queues.ids(queues.wait_for_ids(self.kafka, self.topic, last))))


def insert(source, ids):
    source.sql(";".join(f"INSERT INTO shop.orders VALUES ({number}, 'note')" for number in ids))


def test_repeated_kills_under_load_lose_nothing(lab, kafka):
    source = lab.server()
    source.set_global(max_binlog_size=32 << 10)
    source.sql(queues.SHOP)
    consumers, moments = Consumers(lab, kafka, source), random.Random(1)
    with ThreadPoolExecutor(1) as writer:
        for first in range(0, 1200, 200):
            writing = writer.submit(insert, source, range(first, first + 200))
            moment = first + moments.randrange(100)
            until(lambda moment=moment: moment in consumers.canal_ids(), "the moment to kill")
            consumers.relay.kill()
            consumers.relay.start()
            writing.result()
    assert_same_data(consumers.replica, source)
    for ids in consumers.ids_once_at(1199):
        # Delivery is at least once, so only first arrivals count.
        assert list(dict.fromkeys(ids)) == list(range(1200))


def test_a_failover_leaves_no_gap_and_repeats_nothing(lab, kafka):
    source, standby = lab.server(shared=False), lab.server(shared=False)
    link = lab.idle_replica(standby)
    link.follow(source.login)
    source.sql(queues.SHOP)
    insert(source, range(10))
    source.sql("ALTER TABLE shop.orders RENAME COLUMN note TO remark")
    source.sql("XA START 'x'; INSERT INTO shop.orders VALUES (15, 'note'); XA END 'x'; XA PREPARE 'x'")
    consumers = Consumers(lab, kafka, source, standby=[standby.login.url], failover_after="500 ms")
    consumers.ids_once_at(9)
    insert(source, range(10, 15))
    link.wait_for(source)
    source.kill()
    link.control("STOP REPLICA; RESET REPLICA ALL")
    standby.sql("XA COMMIT 'x'")
    insert(standby, range(16, 20))

    assert_same_data(consumers.replica, standby)
    assert consumers.ids_once_at(19) == (list(range(20)), list(range(20)))
    assert queues.wait_for_ids(kafka, consumers.topic, 19)[-1].row == {"id": "19", "remark": "note"}
