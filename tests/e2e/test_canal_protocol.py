"""The Canal port's replies and silences, against those that Canal 1.1.9 was seen to give."""

import json
import time

import pymysql
import pytest

from e2e.canal_wire import (
    EMPTY,
    OK,
    Wire,
    insert,
    packets,
    password_hash,
    source_with_tables,
    started_relay,
    subscribed,
    transaction,
)
from e2e.changes import CORPUS, tail
from harness.endpoint import Endpoint
from harness.matrix import matrix
from harness.programs import VERSIONS
from harness.relay import PASSWORD


@pytest.fixture
def source(lab):
    return source_with_tables(lab)


@pytest.fixture
def relay(lab, source):
    return started_relay(lab, source)


def test_errors_and_silences(relay):
    wire = Wire(relay)
    assert len(wire.seed) == 8
    assert wire.subscribe().code == 400
    for user, password in [("all", "wrong"), ("other", PASSWORD), ("all", "")]:
        assert wire.log_in(user, password).code == 400
    assert wire.log_in() == OK

    assert wire.get().code == 400
    assert wire.rollback() is None
    assert wire.ack(1).code == 400
    wire.send(packets.DUMP)
    assert wire.reply().code == 400
    assert wire.subscribe(destination="nope").code == 400
    assert wire.subscribe(destination="").code == 401
    assert wire.subscribe(client_id="").code == 401
    assert wire.subscribe(client_id="abc").code == 400
    assert wire.subscribe(client_id="40000").code == 400

    assert wire.subscribe() == OK
    assert wire.get() == EMPTY
    assert wire.ack(-1) is None
    assert wire.ack(0).code == 402
    assert [wire.ack(999).code, wire.rollback(999).code, wire.rollback(-1).code] == [400] * 3
    assert wire.unsubscribe() == OK
    assert wire.get().code == 400

    direct = Wire(relay, client_id=7)
    assert direct.log_in(destination="all", client_id="7") == OK
    assert direct.get() == EMPTY


def test_the_recorded_java_session(lab, source):
    relay = started_relay(lab, source, {"example": {"password": None}})
    insert(source, 1)
    relay.wait_for(source)
    lines = [json.loads(line) for line in (CORPUS / "canal-protocol/java-client.jsonl").read_text().splitlines()]
    login, rollback, subscribe, get, ack, _ = (bytes.fromhex(it["hex"]) for it in lines if it["from"] == "client")
    wire = Wire(relay)
    # The recorded ack is of batch 3.
    wire.socket.sendall(login + rollback + subscribe + (get + rollback) * 2 + get + ack + get)
    assert [wire.reply(), wire.reply()] == [OK, OK]
    batches = [wire.reply() for _ in range(4)]
    assert [(it.id, it.summary) for it in batches] == [*((id, transaction("shop.t:1")) for id in (1, 2, 3)), EMPTY]


@matrix(["8.4"], version=VERSIONS)
def test_entries_are_those_of_tail(lab, version):
    source = source_with_tables(lab, version)
    source.sql("ALTER TABLE shop.t ADD at TIMESTAMP NULL; INSERT INTO shop.t VALUES (1, 'é', '2020-01-02 03:04:05')")
    source.sql("INSERT INTO shop.t (id, v) VALUES (2, REPEAT('y', 3000000)); DELETE FROM shop.t")
    relay = started_relay(lab, source, {"all": {"start": "earliest", "canal_gtids": True, "time_zone": "+08:00"}})
    printed = tail("--format=canal-protobuf", "--canal-gtids", "--time-zone=+08:00", *source.binlogs())
    wire, framed = subscribed(relay), b""
    while len(framed) < len(printed):
        [entry] = wire.get(0, timeout=0).encoded
        framed += len(entry).to_bytes(4) + entry
    assert framed == printed


def test_sizes_and_timeouts(source, relay):
    wire = subscribed(relay)
    insert(source, 1)
    wire.batch(3)

    def timed(**wait):
        assert wire.rollback() is None
        started, batch = time.monotonic(), wire.get(**wait)
        assert batch.summary == transaction("shop.t:1")
        return time.monotonic() - started

    assert timed(timeout=300, unit=2) >= 0.3
    assert timed(timeout=1, unit=3) >= 1
    # Without a unit these are nanoseconds; as milliseconds they would outlast the test.
    timed(timeout=1_000_000)
    timed(auto_ack=True)
    assert wire.rollback() is None
    assert wire.get(0).summary == ["BEGIN"]
    wire.take(3)

    wire.ask(1)
    insert(source, 2)
    assert subscribed(relay, client_id=2).take(6) == [*transaction("shop.t:1"), *transaction("shop.t:2")]
    insert(source, 3, 4, 5, 6, size=300)
    full = wire.reply()
    sizes = list(map(len, full.encoded))
    assert full.summary[:5] == [*transaction("shop.t:2"), "BEGIN", "shop.t:3"]
    assert sum(sizes[:-1]) <= 1024 < sum(sizes)


def test_outstanding_batches(source, relay):
    wire = subscribed(relay)
    insert(source, 1, 2, 3)
    first, second, third = (wire.get(0, timeout=0) for _ in range(3))
    assert [(it.id, it.summary) for it in (first, second, third)] == [
        (1, ["BEGIN"]),
        (2, ["shop.t:1"]),
        (3, ["shop.t:2"]),
    ]
    assert [wire.ack(2).code, wire.rollback(2).code] == [400, 400]
    assert wire.ack(1) is None
    assert wire.ack(1).code == 400

    assert wire.rollback(2) is None
    assert wire.ack(3).code == 400
    again = wire.get(0)
    assert (again.id, again.summary) == (4, ["shop.t:1"])
    assert wire.ack(4) is None

    assert wire.get().summary == ["shop.t:2", "shop.t:3", "END"]
    assert [wire.unsubscribe(), wire.subscribe(), wire.get()] == [OK, OK, EMPTY]
    assert wire.take(3) == ["shop.t:2", "shop.t:3", "END"]


def test_a_login_holds_for_its_own_subscriptions_only(lab, source):
    hashed = {"password": None, "password_hash": password_hash("secret"), "canal_user": "canal"}
    relay = lab.idle_relay(
        {
            "source": {"main": {"url": source.login.url}},
            "subscription": {"all": {}, "a": hashed, "b": hashed, "other": {"canal_user": "canal"}},
        }
    )
    relay.start(wait=False)
    relay.wait_for_login("all")
    wire = Wire(relay)
    assert wire.log_in("canal", hashed["password_hash"]).code == 400
    assert wire.log_in("a", "secret").code == 400
    assert wire.log_in("canal", "secret") == OK
    assert [wire.subscribe(destination=name).code for name in ("a", "b", "other", "all")] == [0, 0, 400, 400]
    subscribed(relay)
    assert [wire.get().code, wire.ack(1).code, wire.rollback().code, wire.unsubscribe().code] == [400] * 4
    assert Wire(relay).log_in("canal", "secret", destination="all", client_id="1").code == 400

    assert Endpoint(relay.ports["mysql"], "a", "secret").sql("SELECT 1") == [(1,)]
    for wrong in ("", "wrong", hashed["password_hash"]):
        with pytest.raises(pymysql.OperationalError, match="Access denied"):
            Endpoint(relay.ports["mysql"], "a", wrong).connect()
    assert "secret" not in relay.log_text()


def test_a_filter_narrows_for_its_client_alone(lab, source):
    relay = started_relay(lab, source, {"all": {"include": r"shop\..*", "exclude": r"shop\.secret"}})
    narrow, own = subscribed(relay, client_id=1, patterns=r"shop\.u, shop\.s.*"), subscribed(relay, client_id=2)
    refusal = narrow.subscribe(r"shop\.(")
    assert refusal.code == 400
    assert r"shop\.(" in refusal.message
    assert "beyond" not in relay.log_text()
    wide = subscribed(relay, client_id=3, patterns=r"shop\..*,later\.t")
    relay.wait_for_log("client 3 .* beyond the subscription")
    widest = subscribed(relay, client_id=4, patterns=r".*\..*")
    relay.wait_for_log("client 4 .* beyond the subscription")

    for key, table in enumerate(["hr.t", "shop.t", "shop.u"]):
        insert(source, key, table=table)
    assert narrow.take(3) == transaction("shop.u:2")
    for wire in (own, wide, widest):
        assert wire.take(6) == transaction("shop.t:1") + transaction("shop.u:2")

    # The subscription and its filter outlast a restart.
    relay.restart()
    insert(source, 3)
    insert(source, 4, table="shop.u")
    narrow = Wire(relay, client_id=1)
    assert narrow.log_in() == OK
    assert narrow.take(3) == transaction("shop.u:4")
    assert narrow.subscribe("") == OK
    insert(source, 5)
    assert narrow.take(3) == transaction("shop.t:5")


def test_a_stopped_subscription_says_why(lab, source):
    relay = started_relay(lab, source, {"all": {}, "hr": {"include": r"hr\..*"}})
    insert(source, 1)
    source.sql("SET sql_log_bin = 0; ALTER TABLE shop.t ADD w INT")
    source.sql("INSERT INTO shop.t VALUES (2, '', 0); ALTER TABLE shop.t ADD x INT")
    insert(source, 3, table="hr.t")
    relay.wait_for(source)
    wire = subscribed(relay)
    assert wire.take(3) == transaction("shop.t:1")
    for refusal in (wire.error(), wire.error()):
        assert refusal.code == 400
        assert "shop.t" in refusal.message
        assert "binlog.000001, offset" in refusal.message
    assert relay.log_text().count("is stopped") == 1
    assert subscribed(relay, "hr").take(3) == transaction("hr.t:3")


def test_limits(source, relay):
    for bad in (b"GET / HTTP/1.1\r\n\r\n", (100_000).to_bytes(4), b"\0\0\0\2\xff\xff"):
        stranger = Wire(relay)
        stranger.socket.sendall(bad)
        assert stranger.reply().code == 400
        with pytest.raises(EOFError):
            stranger.reply()
    guesser = Wire(relay)
    assert [guesser.log_in(password=str(guess)).code for guess in range(8)] == [400] * 8
    with pytest.raises(EOFError):
        guesser.reply()
    with pytest.raises(EOFError):
        subscribed(relay, net_read_timeout=200).reply()

    wire = subscribed(relay)
    assert "longer than" in wire.subscribe("a" * 300_000).message
    assert "too large" in wire.subscribe("((a{999}){999}){999}").message
    codes = [wire.subscribe(client_id=str(number)).code for number in range(64)]
    assert codes == [0] * 63 + [400]
    wire.ask(timeout=2**63 - 1, unit=6)
    assert subscribed(relay).get() == EMPTY


@pytest.mark.full
def test_limits_that_take_long_to_reach(source, relay):
    silent = Wire(relay)
    wire = subscribed(relay, client_id=0)
    insert(source, *range(4100))
    assert [wire.get(0, timeout=0).id for _ in range(4096)] == list(range(1, 4097))
    assert "outstanding" in wire.get(0).message
    assert wire.ack(1) is None
    assert wire.get(0).summary == ["shop.t:4095"]

    for number in range(1, 1024):
        subscribed(relay, client_id=number).close()
    assert "1024" in wire.subscribe(client_id="1024").message
    assert wire.subscribe(client_id="1023") == OK
    with pytest.raises(EOFError):
        silent.reply()
