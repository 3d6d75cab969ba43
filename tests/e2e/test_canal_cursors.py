"""What a Canal client gets again, and what it never misses."""

import json
import time

import pytest

from e2e.canal_wire import EMPTY, insert, rows, source_with_tables, started_relay, subscribed, transaction
from harness.endpoint import execute
from harness.wait import until


@pytest.fixture
def source(lab):
    return source_with_tables(lab)


def saved(relay, subscription="all"):
    """The stored position of client 1001."""
    path = relay.data / "sources/main/cursors.state"
    cursors = json.loads(path.read_text().split("\n")[1])["subscriptions"] if path.exists() else {}
    return cursors.get(subscription, {}).get("canal-1001", {}).get("position") or {}


def wait_until_saved(relay, source, subscription="all"):
    def is_saved():
        position = saved(relay, subscription)
        return position and (position["file"], position["token"]["at"]["offset"]) == source.position()

    until(is_saved, "the cursor to be saved")


def files(relay):
    return [int(path.suffix[1:]) for path in relay.binlogs()]


def test_only_what_is_unacknowledged_is_sent_again(lab, source):
    relay = started_relay(lab, source)
    insert(source, 1, 2, 3)
    wire = subscribed(relay)
    for expected in ("BEGIN", "shop.t:1"):
        batch = wire.get(0, timeout=0)
        assert (batch.summary, wire.ack(batch.id)) == ([expected], None)
    rest = ["shop.t:2", "shop.t:3", "END"]
    assert wire.get().summary == rest
    wire.close()
    assert subscribed(relay).get().summary == rest

    relay.restart()
    source.sql("ALTER TABLE shop.t COMMENT 'x'")
    assert subscribed(relay).take(4) == [*rest, "ALTER"]
    relay.restart()
    insert(source, 4)
    wire = subscribed(relay)
    assert wire.take(3) == transaction("shop.t:4")

    wait_until_saved(relay, source)
    assert saved(relay)["gtids"] == source.gtids()
    insert(source, 5)
    wire.batch(3)
    relay.kill()
    relay.start()
    assert subscribed(relay).take(3) == transaction("shop.t:5")


def test_a_second_connection_takes_nothing_from_the_first(lab, source):
    relay = started_relay(lab, source)
    insert(source, 1)
    first = subscribed(relay)
    first.batch(3)
    insert(source, 2)
    both = transaction("shop.t:1") + transaction("shop.t:2")
    second = subscribed(relay)
    assert second.take(6) == both
    assert first.batch(6).summary == both
    relay.wait_for_log("same client id")

    assert second.get() == EMPTY
    relay.restart()
    assert subscribed(relay).take(6) == both


@pytest.mark.parametrize("interruption", ["none", "reconnect", "restart"])
def test_acks_on_one_connection_take_no_row_from_another(lab, source, interruption):
    relay = started_relay(lab, source)
    fast, slow = subscribed(relay), subscribed(relay)
    insert(source, *range(10))
    rows = transaction(*(f"shop.t:{key}" for key in range(10)))
    assert fast.take(12) == rows
    if interruption != "none":
        assert slow.batch(12).summary == rows
        slow.close()
        assert fast.get() == EMPTY
        if interruption == "restart":
            relay.restart()
            assert subscribed(relay).take(12) == rows
        slow = subscribed(relay)
    assert slow.take(12) == rows


def test_a_dead_connection_holds_nobody_back(lab, source):
    relay = started_relay(lab, source)
    insert(source, 1)
    lingering = subscribed(relay)
    lingering.batch(3)
    lingering.ask()
    assert subscribed(relay, client_id=2).take(3) == transaction("shop.t:1")
    assert subscribed(relay).take(3) == transaction("shop.t:1")
    relay.restart()
    insert(source, 2)
    assert subscribed(relay).take(3) == transaction("shop.t:2")


def test_each_form_of_start(lab, source):
    insert(source, 1)
    second = source.next_second()
    position, gtids = source.position(), source.gtids()
    insert(source, 2)
    events = source.sql(f"SHOW BINLOG EVENTS FROM {position.offset}")
    offsets = {kind: offset for _, offset, kind, *_ in events}
    insert(source, 3)
    starts = {
        f"{position.file}:{position.offset}": 2,
        gtids: 2,
        time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(second)): 2,
        f"after {position.file}:{offsets['Query']}": 2,
        f"after {position.file}:{offsets['Xid']}": 3,
        "earliest": 1,
        "latest": 4,
        "binlog.000002:4": 5,
    }
    relay = started_relay(lab, source, {"all": {"client_starts": {str(at): it for at, it in enumerate(starts)}}})
    wires = [subscribed(relay, client_id=at) for at in range(len(starts))]
    insert(source, 4)
    assert wires[-1].get(timeout=100, unit=2) == EMPTY
    source.rotate()
    insert(source, 5)
    for wire, first in zip(wires, starts.values(), strict=True):
        ddl = 5 if first == 1 else 0
        batch = wire.batch(ddl + 3 * (6 - first))
        assert [key for entry in batch.entries for _, key in rows(entry)] == list(range(first, 6))


def test_age_removes_only_what_cursors_have_passed(lab, source):
    relay = started_relay(lab, source, {"all": {}, "hr": {"include": r"hr\..*"}}, retain_age="1 ms")
    wire, narrow = subscribed(relay), subscribed(relay, "hr")
    narrow.ask()
    with source.root.connect() as session:
        source.rotate()
        execute(session, "XA START 'x'; INSERT INTO shop.t VALUES (1, ''); XA END 'x'; XA PREPARE 'x'")
        source.rotate()
        insert(source, 2)
        assert wire.take(3) == transaction("shop.t:2")
        wait_until_saved(relay, source)
        execute(session, "XA COMMIT 'x'")
    source.rotate()
    insert(source, 3, table="shop.u")
    wait_until_saved(relay, source, "hr")
    for _ in range(3):
        source.next_second()
    assert files(relay) == [2, 3, 4]

    relay.restart()
    assert subscribed(relay).take(7) == [*transaction("shop.t:1"), "XACOMMIT", *transaction("shop.u:3")]
    # Neither client has to ask again for a file that it has finished to go.
    source.rotate()
    until(lambda: files(relay) == [5], "the files to go")
    insert(source, 4, table="hr.t")
    assert subscribed(relay, "hr").take(3) == transaction("hr.t:4")
    assert "cannot begin at its `start`" in subscribed(relay, client_id=2).error().message


def test_size_overtakes_a_cursor_with_a_warning_and_then_an_error(lab, source):
    relay = started_relay(lab, source, retain_size="1 MiB")
    wire, start = subscribed(relay), source.position()
    wait_until_saved(relay, source)
    insert(source, 1, size=850_000)
    source.rotate()
    relay.wait_for_log("cursor all/canal-1001 needs .* `retain_size`")
    assert files(relay) == [1, 2]
    insert(source, 2, size=850_000)
    relay.wait_for_log("retention has removed changes that cursor all/canal-1001")
    assert f"from {start.file}:{start.offset} on" in wire.get().message
    relay.restart()
    assert f"from {start.file}:{start.offset} on" in subscribed(relay).get().message


@pytest.mark.full
def test_a_stalled_client_resumes_inside_its_transaction(lab, source):
    relay = started_relay(lab, source)
    insert(source, *range(400), size=100_000)
    wire = subscribed(relay)
    keys = [key for entry in wire.get(300, timeout=0).entries for _, key in rows(entry)]
    wire.ask(1_000_000, timeout=0)
    # It reads nothing for longer than the relay keeps its place in memory.
    time.sleep(6)
    largest = wire.reply()
    assert 16 << 20 < sum(map(len, largest.encoded)) < 17 << 20
    keys += [key for entry in largest.entries for _, key in rows(entry)]
    while len(keys) < 400:
        keys += [key for entry in wire.get().entries for _, key in rows(entry)]
    assert keys == list(range(400))
