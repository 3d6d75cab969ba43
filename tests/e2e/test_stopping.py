"""SIGTERM finishes the transactions in flight, saves the cursors and exits with 0."""

import contextlib
import os
import signal

import pymysql
import pytest

from e2e.canal_wire import insert, source_with_tables, started_relay, subscribed, transaction
from e2e.operating import mirror_of, subscription
from harness import monitoring
from harness.events import Dump, Type
from harness.wait import until


def terminate(relay):
    os.kill(relay.process.pid, signal.SIGTERM)
    relay.wait_for_log("stopping")
    # That is logged before the clients' threads are told.
    port = relay.ports["http"]
    until(lambda: "the relay is stopping" in monitoring.request(port, "/status.json")[1], "the stop to begin")


def assert_ends_well(relay):
    assert relay.process.wait() == 0
    relay.kill()


def test_a_binlog_client_gets_the_rest_of_its_transaction_and_no_other(lab):
    source = source_with_tables(lab)
    relay = started_relay(lab, source)
    start = source.position()
    # More than the sockets hold.
    insert(source, *range(300), size=100_000)
    insert(source, 300)
    relay.wait_for(source)
    with Dump(relay.endpoint(), start, server_id=77) as dump:
        events = iter(dump)
        kinds = [next(event for event in events if event.is_insert).type]
        terminate(relay)
        with pytest.raises(pymysql.OperationalError, match="Lost connection"):
            kinds.extend(event.type for event in events)
    assert (kinds.count(kinds[0]), kinds[-1]) == (300, Type.XID)
    assert_ends_well(relay)
    assert "in the middle" not in relay.log_text()


def test_a_canal_client_finishes_its_transaction_and_repeats_nothing(lab):
    source = source_with_tables(lab)
    relay = started_relay(lab, source)
    insert(source, 1, 2, size=2000)
    insert(source, 3)
    wire = subscribed(relay)
    first = wire.get(1, timeout=0)
    terminate(relay)
    assert wire.ack(first.id) is None
    rest = wire.get(timeout=0)
    assert first.summary + rest.summary == transaction("shop.t:1", "shop.t:2")
    with contextlib.suppress(EOFError, ConnectionError):
        wire.ack(rest.id)
    assert_ends_well(relay)
    relay.start()
    assert subscribed(relay).take(3) == transaction("shop.t:3")


@pytest.mark.full
def test_a_stalled_client_does_not_keep_the_relay(lab):
    source = source_with_tables(lab)
    relay = started_relay(lab, source)
    insert(source, 1, 2, size=2000)
    wire = subscribed(relay)
    assert wire.ack(wire.get(1, timeout=0).id) is None
    relay.restart()
    assert "stopping in the middle of a transaction" in relay.log_text()
    assert subscribed(relay).take(2) == ["shop.t:2", "END"]


def test_a_sink_finishes_its_transaction(lab):
    source, target = lab.server(), lab.server()
    source.sql("CREATE DATABASE d; CREATE TABLE d.t (n INT PRIMARY KEY); INSERT INTO d.t VALUES (0)")
    relay = lab.relay(source, {"all": {}, "copy": mirror_of(target)})
    until(lambda: target.contents().get("d.t"), "the first row")
    with target.root.connect() as blocker:
        blocker.query("LOCK TABLES d.t WRITE")
        source.sql("BEGIN; INSERT INTO d.t VALUES (1); INSERT INTO d.t VALUES (2); COMMIT")
        waiting = "SELECT COUNT(*) FROM information_schema.processlist WHERE state LIKE 'Waiting for table%'"
        until(lambda: target.value(waiting), "the sink to wait")
        assert subscription(relay, "copy")["lag"]["bytes"]
        terminate(relay)
    assert_ends_well(relay)
    assert target.contents(r"d\..*") == source.contents()


@pytest.mark.full
@pytest.mark.every_driver
def test_ingest_stops_in_the_middle_of_a_backlog(lab):
    source, rows = source_with_tables(lab), 150
    relay = started_relay(lab, source, url=f"{source.login.url}?ssl-mode=disabled")
    relay.stop()
    for key in range(rows):
        insert(source, *range(key * 200, (key + 1) * 200), size=5000)
    relay.start(wait=False)
    until(lambda: relay.binlogs()[-1].stat().st_size > 1 << 20, "the backlog to arrive")
    os.kill(relay.process.pid, signal.SIGSTOP)
    stored = relay.binlogs()[-1].stat().st_size
    os.kill(relay.process.pid, signal.SIGTERM)
    os.kill(relay.process.pid, signal.SIGCONT)
    assert_ends_well(relay)
    assert relay.binlogs()[-1].stat().st_size < source.position().offset, f"it had {stored} bytes at the signal"
