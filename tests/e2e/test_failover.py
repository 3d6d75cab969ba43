"""Going on from a standby, and the faults at which a source stops instead."""

import pymysql
import pytest

from e2e.common import add_order, assert_same_data, assert_same_files, busy_source, work
from harness import events
from harness.endpoint import Position
from harness.matrix import APPLIERS, matrix
from harness.programs import VERSIONS
from harness.wait import until

QUICKLY = {"heartbeat": "1 s", "failover_after": "500 ms"}


class Pair:
    """A source with a standby that logs what it replicates, under the same file names."""

    def __init__(self, lab, version="8.4"):
        self.source = busy_source(lab, version, shared=False)
        self.standby = lab.server(version, options={"log-slave-updates": 1})
        self.link = lab.idle_replica(self.standby)
        self.link.follow(self.source.login)
        self.link.wait_for(self.source)

    def promote(self):
        self.link.control("STOP REPLICA; RESET REPLICA ALL")


@matrix(["8.4-parallel", "mariadb-serial"], version=VERSIONS, applier=APPLIERS)
def test_gtid_replicas_go_on_with_no_gap_and_no_repeat(lab, version, applier):
    pair = Pair(lab, version)
    source, standby = pair.source, pair.standby
    source.sql("CREATE TABLE shop.secret (a INT); INSERT INTO shop.secret VALUES (1)")
    proxy = lab.proxy(source.login)
    subscriptions = {"all": {}, "orders": {"include": r"shop\.orders"}}
    relay = lab.relay(proxy.endpoint, subscriptions, standby=[standby.login.url], **QUICKLY)
    live = lab.replica(relay.endpoint("orders"), version, parallel=applier == "parallel")
    assert_same_data(live, source, r"shop\.orders")

    # The standby gets transactions that the relay never does.
    proxy.hold()
    proxy.go_silent()
    work(source)
    pair.link.wait_for(source)
    source.kill()
    pair.promote()
    standby.sql("ALTER TABLE shop.orders ADD extra INT")
    work(standby)
    assert_same_data(live, standby, r"shop\.orders")
    assert "binlog.000001" in {path.name for path in relay.binlogs()} & {
        path.name for path in relay.binlogs(timeline=2)
    }

    relay.kill()
    relay.start()
    add_order(standby)
    assert_same_data(live, standby, r"shop\.orders")
    assert_same_data(lab.replica(relay.endpoint("all"), version), standby)


def test_a_client_by_position_gets_an_error_and_never_the_other_servers_bytes(lab):
    pair = Pair(lab)
    relay = lab.relay(pair.source, standby=[pair.standby.login.url], **QUICKLY)
    replica = lab.idle_replica(lab.server())
    replica.follow(relay.endpoint(), start=pair.source.position())
    relay.wait_for(pair.source)
    first_file = Position("binlog.000001", 4)
    pair.source.kill()
    pair.promote()
    add_order(pair.standby)

    assert "failed over" in replica.wait_for_receiver_error()
    for start, complaint in ((first_file, "either of two files"), (None, "failed over")):
        with pytest.raises(pymysql.Error, match=complaint):
            events.dump(relay.endpoint(), start)
    for _ in range(2):
        pair.standby.rotate()
    start = pair.standby.position()
    add_order(pair.standby)
    until(lambda: relay.endpoint().position() == pair.standby.position(), "the relay to catch up")
    assert events.stored(events.dump(relay.endpoint(), start)) == events.stored(events.dump(pair.standby.login, start))


def test_another_server_at_the_same_address(lab):
    pair = Pair(lab)
    proxy = lab.proxy(pair.source.login)
    relay = lab.relay(proxy.endpoint, standby=[pair.standby.login.url], failover_after="1 hour")
    replica = lab.replica(relay.endpoint())
    replica.wait_for(pair.source)
    pair.promote()
    proxy.target = lab.server().login
    proxy.cut()
    add_order(pair.standby)
    assert_same_data(replica, pair.standby)


def test_a_standby_that_is_behind_is_followed_only_when_the_operator_says_so(lab):
    pair = Pair(lab)
    relay = lab.relay(pair.source, standby=[pair.standby.login.url], **QUICKLY)
    pair.promote()
    pair.source.sql("CREATE TABLE shop.lost (a INT)")
    relay.wait_for(pair.source)
    pair.source.kill()
    add_order(pair.standby)
    uuid = pair.standby.value("SELECT @@server_uuid")
    relay.wait_for_log(f'lacks transactions.*accept_loss_on = "{uuid}"')
    assert not relay.binlogs(timeline=2)

    relay.config["source"]["main"]["accept_loss_on"] = uuid
    relay.restart()
    replica = lab.replica(relay.endpoint())
    expected = pair.standby.contents() | {"shop.lost": []}
    until(lambda: replica.check() and replica.server.contents() == expected, "the standby's rows")


def test_a_standby_that_has_purged_what_the_log_lacks_is_refused(lab):
    pair = Pair(lab)
    relay = lab.relay(pair.source, standby=[pair.standby.login.url], **QUICKLY)
    relay.wait_for(pair.source)
    pair.promote()
    add_order(pair.standby)
    pair.standby.rotate()
    pair.standby.sql(f"PURGE BINARY LOGS TO '{pair.standby.position().file}'")
    pair.source.kill()
    relay.wait_for_log("has purged transactions that the log lacks")
    assert not relay.binlogs(timeline=2)


@matrix(
    ["8.4-purge", "8.4-password", "8.4-duplicate", "mariadb-duplicate"],
    version=VERSIONS,
    fault=("purge", "password", "duplicate"),
)
def test_a_stopped_source_says_why_and_its_log_is_still_served(lab, version, fault):
    source = busy_source(lab, version, shared=False)
    relay = lab.relay(source, server_id=4242)
    assert_same_files(relay, source)
    stored = events.stored(events.dump(relay.endpoint()))
    if fault == "duplicate":
        with events.Dump(source.login, server_id=4242):
            relay.wait_for_log("another client has connected with our server id, 4242; set another `server_id`")
    else:
        relay.stop()
        source.rotate()
        purge = f"PURGE BINARY LOGS TO '{source.position().file}'"
        if fault == "purge":
            # The server keeps a file until it notices that its reader has gone.
            until(lambda: add_order(source) or source.sql(purge) or len(source.binlogs()) == 1, "the purge")
        else:
            source.sql("ALTER USER repl IDENTIFIED BY 'another'")
        relay.start()
        relay.wait_for_log("purged or reset.*to start a new one" if fault == "purge" else "1045.*check the login")
    assert events.stored(events.dump(relay.endpoint())) == stored
