"""`seek`, `step` and `drop-cursor`, and the socket that they go through."""

import datetime
import json
import socket
import stat

import pytest

from e2e.canal_wire import EMPTY, insert, source_with_tables, started_relay, subscribed, transaction
from e2e.common import assert_same_data
from e2e.filtered import HIDDEN, WANTED, Rig
from e2e.operating import command, mirror_of, place, refusal, reload, status, subscription, wait_for_state
from harness import process
from harness.matrix import MODES, matrix
from harness.programs import VERSIONS
from harness.relay import binary
from harness.wait import until


def transactions(*keys):
    return [entry for key in keys for entry in transaction(f"shop.t:{key}")]


def without_statement_text(source):
    if source.is_mariadb:
        source.set_global(binlog_annotate_row_events=0)
    return source


@matrix(["8.4"], version=VERSIONS)
def test_seek_moves_a_connected_client_to_each_kind_of_place(lab, version):
    source = without_statement_text(source_with_tables(lab, version))
    relay = started_relay(lab, source)
    wire, other = subscribed(relay), subscribed(relay, client_id=7)
    insert(source, 1)
    gtids = source.gtids()
    insert(source, 2)
    source.rotate()
    position = source.position()
    insert(source, 3)
    time = datetime.datetime.fromtimestamp(source.next_second(), datetime.UTC).isoformat()
    insert(source, 4)
    assert wire.take(12) == transactions(1, 2, 3, 4)

    assert "canal-1001, canal-7; choose one with --client" in refusal(relay, "seek", "all", "earliest")
    inside = position._replace(offset=position.offset + 100)
    for where, keys in ((gtids, (2, 3, 4)), (place(position), (3, 4)), (place(inside), (3, 4)), (time, (4,))):
        assert "moved cursor all/canal-1001" in command(relay, "seek", "all", where, "--client", 1001)
        assert wire.take(3 * len(keys)) == transactions(*keys)

    # A get that is waiting answers from the new place.
    wire.ask(1, timeout=0)
    command(relay, "seek", "all", "earliest", "--client", 1001)
    outstanding = wire.reply()
    assert "END" not in outstanding.summary[:4]
    assert outstanding.entries[0].header.logfileName == source.binlogs()[0].name

    # The ack of a batch from before a seek is accepted, and moves nothing.
    command(relay, "seek", "all", "latest", "--client", 1001)
    assert wire.get() == EMPTY
    assert wire.ack(outstanding.id) is None
    relay.kill()
    relay.start()
    insert(source, 5)
    assert subscribed(relay).take(3) == transactions(5)
    other.close()
    assert subscribed(relay, client_id=7).take(15) == transactions(1, 2, 3, 4, 5)


def test_seek_refuses_what_cannot_be_and_moves_nothing(lab):
    source = source_with_tables(lab)
    source.rotate()
    relay = started_relay(lab, source, start="latest")
    wire = subscribed(relay)
    insert(source, 1)
    source.rotate()
    relay.wait_for(source)
    for words, complaint in (
        (("nobody", "latest"), "no subscription `nobody`"),
        (("all", "yesterday"), "is not a start"),
        (("all", "binlog.000001:4"), "the log does not have binlog.000001"),
        (("all", "binlog.000002:999999"), "binlog.000002 ends at"),
        (("all", "binlog.000009:4"), "the source ends at binlog.000003"),
        (("all", "other.000009:4"), "the log does not have other.000009"),
        (("all", source.gtids() + "0"), "the source does not have all of those GTIDs"),
    ):
        assert complaint in refusal(relay, "seek", *words)
    assert "is not stopped" in refusal(relay, "step", "all")
    assert wire.take(3) == transactions(1)


def test_seek_in_a_stopped_relay_even_beyond_its_log(lab):
    source = source_with_tables(lab)
    relay = started_relay(lab, source)
    start = source.position()
    insert(source, 1)
    wire = subscribed(relay)
    assert wire.take(3) == transactions(1)
    relay.kill()
    insert(source, 2)
    gtids = source.gtids()
    insert(source, 3)

    command(relay, "seek", "all", place(start))
    assert "has not reached yet" in command(relay, "seek", "all", gtids, "--client", 2)
    assert "has not reached yet" in command(relay, "seek", "all", "latest", "--client", 3)
    assert "only a running relay" in refusal(relay, "step", "all")
    assert "no relay is running" in refusal(relay, "reload")
    insert(source, 4)
    relay.start()
    for client_id, keys in ((1001, (1, 2, 3, 4)), (2, (3, 4)), (3, (4,))):
        assert subscribed(relay, client_id=client_id).take(3 * len(keys)) == transactions(*keys)


@matrix(["8.4"], version=VERSIONS)
def test_a_client_moves_to_a_second_relay(lab, version):
    """The second follows a replica, whose files and offsets are its own."""
    source = without_statement_text(source_with_tables(lab, version))
    replica = lab.idle_replica(lab.server(version, options={"log-slave-updates": 1}))
    replica.follow(source.login)
    replica.wait_for(source)
    replica.server.rotate()
    first, second = started_relay(lab, source), started_relay(lab, replica.server)
    wire = subscribed(first)
    insert(source, 1)
    insert(source, 2)
    assert wire.take(6) == transactions(1, 2)
    wire.close()
    gtids = source.gtids()
    insert(source, 3)
    replica.wait_for(source)

    until(lambda: subscription(first, "all")["cursors"][0]["gtids"] == gtids, "the cursor to be saved")
    command(second, "seek", "all", gtids)
    assert subscribed(second).take(3) == transactions(3)
    until(lambda: not subscription(first, "all")["clients"], "the client to leave")
    assert command(first, "drop-cursor", "all") == "dropped cursor all/canal-1001\n"


def test_an_overtaken_cursor_is_moved_or_dropped(lab):
    source = source_with_tables(lab)
    relay = started_relay(lab, source, retain_size="1 MiB")
    wire, gone = subscribed(relay), subscribed(relay, client_id=2)
    for key in (1, 2):
        insert(source, key, size=850_000)
        source.rotate()
    relay.wait_for_log("cursor all/canal-2 had not confirmed.*`binrelay seek`.*`binrelay drop-cursor`")
    assert "`binrelay seek`" in wire.get().message
    assert not status(relay)["health"]["ok"]

    command(relay, "seek", "all", "earliest", "--client", 1001)
    assert wire.take(3) == transactions(2)
    assert "is connected" in refusal(relay, "drop-cursor", "all", "--client", 2)
    gone.close()
    until(lambda: len(subscription(relay, "all")["clients"]) == 1, "the client to leave")
    command(relay, "drop-cursor", "all", "--client", 2)
    assert "no such cursor" in refusal(relay, "drop-cursor", "all", "--client", 2)
    assert status(relay)["health"]["ok"]
    relay.kill()
    assert command(relay, "drop-cursor", "all") == "dropped cursor all/canal-1001\n"
    relay.start()
    assert subscription(relay, "all")["cursors"] == []


def test_step_takes_a_canal_client_over_one_transaction(lab):
    source = source_with_tables(lab)
    relay = started_relay(lab, source)
    relay.config["subscription"]["all"] |= {"exclude": r"hr\..*", "exclude_columns": {"shop.t": ["v"]}}
    reload(relay)
    wire = subscribed(relay)
    insert(source, 1)
    insert(source, 1, table="hr.t")
    start = source.position()
    source.sql("SET binlog_format = STATEMENT; INSERT INTO shop.t VALUES (2, 'classified')")
    end = source.position()
    insert(source, 3)
    assert wire.take(3)[:3] == transactions(1)
    assert "`binrelay step`" in wire.error().message
    # As most clients do on an error.
    wire.close()
    until(lambda: not subscription(relay, "all")["clients"], "the client to leave")
    assert subscription(relay, "all")["state"] == "stopped"

    assert f"over the transaction from {place(start)} to {end.offset}" in command(relay, "step", "all")
    assert "is not stopped" in refusal(relay, "step", "all")
    relay.kill()
    relay.start(wait=False)
    relay.wait_for_log(r"Canal port[\s\S]*Canal port")
    assert subscribed(relay).take(3) == transactions(3)


@matrix(["8.4-gtid", "5.7-position", "mariadb-gtid"], version=VERSIONS, mode=MODES)
def test_step_takes_a_filtered_replica_over_one_transaction(lab, version, mode):
    rig = Rig(lab, version, mode)
    crossing = "INSERT INTO shop.orders SELECT id, 'copied' FROM shop.secret"
    for statement in (
        "CREATE TABLE shop.spare LIKE shop.secret",
        f"SET binlog_format = STATEMENT; BEGIN; UPDATE shop.items SET note = 'x'; {crossing}; COMMIT",
    ):
        rig.source.sql(f"INSERT INTO shop.marks (note) VALUES ('before'); {statement}")
        assert "`binrelay step`" in rig.replica.wait_for_receiver_error()
        assert "`binrelay step`" in wait_for_state(rig.relay, "shop", "stopped")["last_error"]["message"]
        assert "the MySQL port now empties" in command(rig.relay, "step", "shop")
        rig.relay.kill()
        rig.relay.start()
        rig.replica.control("STOP REPLICA; START REPLICA")
        rig.mark()
    rig.settle()
    assert_same_data(rig.replica, rig.source, rf"(?!shop\.spare){WANTED.removeprefix('(?i)')}")
    assert status(rig.relay)["health"]["ok"]


@matrix(["8.4-gtid", "mariadb-position"], version=VERSIONS, mode=MODES)
def test_a_replica_never_commits_its_part_of_a_stepped_transaction(lab, version, mode):
    rig = Rig(lab, version, mode)
    start = rig.source.position()
    # A large event is on its way before the filter comes to the statement.
    rig.source.sql("""
        SET binlog_format = MIXED; BEGIN; INSERT INTO shop.items VALUES (1, REPEAT(UUID(), 9000));
        INSERT INTO shop.orders VALUES (1, (SELECT COUNT(*) FROM shop.secret)); COMMIT
    """)
    assert "`binrelay step`" in rig.replica.wait_for_receiver_error()
    command(rig.relay, "step", "shop")
    rig.replica.control("STOP REPLICA; START REPLICA")
    if mode == "position":
        rig.relay.wait_for_log(f"has part of the transaction at {place(start)}")
        rig.replica.follow(rig.proxy.endpoint, start=start)
    rig.settle()
    assert rig.replica.server.contents(r"shop\.(items|orders)") == {"shop.items": [], "shop.orders": []}


def test_mariadb_forgets_its_part_of_a_transaction_that_the_relay_stopped_in(lab):
    rig = Rig(lab, "mariadb", "gtid")
    rig.replica.server.sql(f"SET sql_log_bin = 0; CREATE TABLE shop.secret {HIDDEN}")
    rig.source.sql("""
        SET binlog_format = MIXED; BEGIN; INSERT INTO shop.secret VALUES (1, UUID());
        INSERT INTO shop.items VALUES (1, REPEAT(UUID(), 9000));
        INSERT INTO shop.orders VALUES (1, (SELECT COUNT(*) FROM shop.secret)); COMMIT
    """)
    assert "`binrelay step`" in rig.replica.wait_for_receiver_error()
    # With its applier running, it would skip as many events of the wider stream as it has of the old one.
    assert "binrelay stopped inside a transaction" in rig.replica.wait_for_applier_error()
    until(lambda: rig.replica.status()["Replica_SQL_Running"] == "No", "the applier to stop")
    del rig.relay.config["subscription"]["shop"]["exclude"]
    reload(rig.relay)
    rig.replica.control("START REPLICA")
    rig.mark()
    assert_same_data(rig.replica, rig.source, r"shop\..*")


def test_seek_and_step_override_the_cursor_in_a_target(lab):
    source, target = lab.server(), lab.server()
    source.sql("CREATE DATABASE d; CREATE TABLE d.t (n INT)")
    relay = lab.relay(source, {"all": {}, "copy": mirror_of(target)})

    def write(*numbers):
        source.sql(";".join(f"INSERT INTO d.t VALUES ({number})" for number in numbers))

    def assert_rows(*numbers):
        until(lambda: len(target.contents().get("d.t", [])) >= len(numbers), f"the rows {numbers}")
        assert target.contents()["d.t"] == [(number,) for number in numbers]

    write(1)
    position = source.position()
    write(2, 3)
    assert_rows(1, 2, 3)
    command(relay, "seek", "copy", place(position))
    assert_rows(1, 2, 2, 3, 3)
    # The target's cursor is where it was before the seek, and now counts.
    relay.kill()
    relay.start()
    write(4)
    assert_rows(1, 2, 2, 3, 3, 4)

    relay.stop()
    write(5)
    command(relay, "seek", "copy", "latest")
    write(6)
    target.sql("UPDATE binrelay.binrelay_positions SET binlog_file = 'lost.000001', gtids = ''")
    relay.start()
    assert_rows(1, 2, 2, 3, 3, 4, 6)

    target.sql("ALTER TABLE d.t ADD CHECK (n <> 9)")
    relay.stop()
    source.sql("INSERT INTO d.t VALUES (7); BEGIN; INSERT INTO d.t VALUES (8); INSERT INTO d.t VALUES (9); COMMIT")
    write(10)
    relay.start()
    assert "`binrelay step`" in wait_for_state(relay, "copy", "stopped")["last_error"]["message"]
    assert "needs its cursor" in refusal(relay, "drop-cursor", "copy")
    command(relay, "step", "copy")
    relay.kill()
    relay.start()
    assert_rows(1, 10, 2, 2, 3, 3, 4, 6, 7)


def test_status_counts_what_flows(lab):
    source = source_with_tables(lab)
    relay = started_relay(lab, source, {"all": {}, "canal": {}})
    replica, wire = lab.replica(relay.endpoint("all")), subscribed(relay, "canal")
    replica.wait_for(source)
    start = source.position()
    insert(source, 1, 2)
    insert(source, 3)
    end = source.position()
    replica.wait_for(source)
    assert subscription(relay, "canal")["lag"]["bytes"] == end.offset - start.offset

    batch = wire.get(2, timeout=500, unit=2)
    assert (len(batch.entries), wire.ack(batch.id)) == (7, None)
    now = until(lambda: (it := status(relay))["subscriptions"][0]["position"] == place(end) and it, "the replica's end")
    (main,), (everything, canal) = now["sources"], now["subscriptions"]
    logged = int(source.gtids().rpartition("-")[2])
    assert (main["gtids"], main["totals"]["transactions"]) == (source.gtids(), logged)
    assert main["log"]["bytes"] == end.offset
    assert everything["totals"]["transactions"] == logged
    assert everything["clients"][0]["name"] == str(replica.server.value("SELECT @@server_id"))
    assert (canal["totals"]["transactions"], canal["totals"]["rows"]) == (2, 3)
    assert (canal["position"], canal["lag"]) == (place(end), {"bytes": 0, "seconds": 0})
    assert all(it["latency"]["count"] for it in (main, everything, canal))
    assert now["health"]["ok"]


def test_the_socket_is_private_and_survives_bad_requests(lab, monkeypatch):
    source = source_with_tables(lab)
    relay = lab.idle_relay({"source": {"main": {"url": source.login.url}}, "subscription": {"all": {}}})
    relay.data = relay.directory / ("deep" * 30)
    relay.config["data_dir"] = str(relay.data)
    relay.start()
    assert stat.S_IMODE((relay.data / "control.sock").stat().st_mode) == 0o600
    monkeypatch.chdir(relay.data)

    def connect():
        connection = socket.socket(socket.AF_UNIX)
        connection.connect("control.sock")
        return connection

    for request in (b"", b"\xff\0", b'{"command":"unheard"}', b"[" * 100_000):
        with connect() as connection:
            connection.sendall(request)
            connection.shutdown(socket.SHUT_WR)
            assert "does not know this request" in json.load(connection.makefile())["Err"]
    with connect() as connection, pytest.raises(ConnectionError):
        connection.sendall(b" " * (8 << 20))
    assert "has changed" in process.run([binary(), "reload", "--data-dir", relay.data])
    with connect() as silent:
        assert status(relay)["sources"][0]["name"] == "main"
        assert "did not end within" in json.load(silent.makefile())["Err"]
    relay.stop()
    assert not (relay.data / "control.sock").exists()
