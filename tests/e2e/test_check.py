"""`binrelay check` against real servers. Its advice is followed as printed, and must fix the problem."""

import socket
from dataclasses import replace

import pytest

from e2e.checking import check, relay_of
from e2e.queues import SHOP
from harness import certificate, mysqld, ports
from harness.matrix import matrix
from harness.programs import VERSIONS
from harness.relay import DRIVERS
from harness.wait import until

pytestmark = [pytest.mark.every_driver, pytest.mark.parametrize("driver", DRIVERS[:1])]

SOURCE = "source main"
FAMILY = """
    CREATE DATABASE shop; USE shop;
    CREATE TABLE users (id INT PRIMARY KEY);
    CREATE TABLE orders (id INT PRIMARY KEY, user INT, CONSTRAINT owner FOREIGN KEY (user) REFERENCES users (id));
    CREATE TABLE items (id INT, CONSTRAINT part FOREIGN KEY (id) REFERENCES orders (id) ON DELETE CASCADE);
    CREATE TABLE audit (id INT);
    CREATE VIEW recent AS SELECT * FROM orders;
    CREATE DATABASE `it's`; CREATE TABLE `it's`.`a\x1b[2J` (id INT)
"""


@matrix(["8.4", "mariadb"], version=VERSIONS)
def test_it_lists_the_tables_that_a_replica_then_gets(lab, version):
    source = lab.server(version, gtids=False)
    source.sql(FAMILY)
    subscriptions = {
        "shop": {"include": [r"shop\..*", r"shpo\..*"], "exclude": [r"shop\.audit", "audit"]},
        "orders": {"tables": ["shop.orders", "shop.gone"], "exclude_columns": {"shop.users": ["id"]}},
        "all": {},
    }
    relay = relay_of(lab, source.login.url, subscriptions, start="earliest")
    report = check(relay)
    assert report.code == 0
    assert {severity for severity, _ in report.findings[SOURCE]} == {"ok"}
    assert not relay.data.exists()
    assert source.login.password not in report.text.replace(source.login.user, "")
    assert "\x1b" not in report.text
    assert r"it's.a\u{1b}[2J" in report.tables("all")

    for name, entry in [("shop", r"include 'shpo"), ("shop", "exclude 'audit'"), ("orders", "tables 'shop.gone'")]:
        assert report.has(f"subscription {name}", "warning", f"{entry}.* matches no table")
    assert report.text.count("matches no table") == 3
    assert report.has("subscription orders", "warning", "columns, .* for shop.users,")
    assert report.has("subscription orders", "warning", "owner of shop.orders points at shop.users, which is filtered")
    assert report.has("subscription orders", "warning", "part of shop.items, which is filtered out")
    assert not report.has("subscription shop", "warning", "filtered out|key owner")
    assert report.has("subscription shop", "warning", "part of shop.items has ON DELETE CASCADE") == (version != "9.6")

    del subscriptions["orders"]
    relay.start()
    replica = lab.replica(relay.endpoint("shop"), version, mode="position")
    replica.wait_for(source)
    assert report.tables("shop") == set(replica.server.contents()) == {"shop.users", "shop.orders", "shop.items"}
    running = check(relay)
    assert running.code == 0
    assert running.has("configuration", "ok", "a relay is running")


@matrix(["8.4"], version=VERSIONS)
def test_its_statements_fix_the_account_and_the_settings(lab, version):
    source = lab.server(version, shared=False)
    source.sql("SET GLOBAL binlog_format = 'MIXED', GLOBAL binlog_row_image = 'MINIMAL'")
    relay = relay_of(lab, replace(source.login, user="o'neil", password="hunter2").url)
    report = check(relay)
    assert report.code == 1
    assert report.has(SOURCE, "error", "error 1045: Access denied for user")
    assert "hunter2" not in report.text
    source.sql(report.statements()[0].replace("...", "hunter2"))

    report = check(relay)
    assert report.code == 1
    for privilege in ("REPLICATION CLIENT", "REPLICATION SLAVE"):
        assert report.has(SOURCE, "error", f"does not have {privilege}: .*Access denied")
    for subject in ("does not have SELECT", "binlog_format is MIXED", "binlog_row_image is MINIMAL"):
        assert report.has(SOURCE, "warning", subject)
    source.sql("".join(report.statements()))

    assert "The relay can run: 0 errors, 0 warnings." in check(relay).text
    relay.start()
    relay.wait_for(source)


@pytest.mark.parametrize("tls", ["disabled", "required"])
def test_an_unknown_account_is_denied_whichever_plugin_the_server_feigns_for_it(lab, tls):
    source = lab.server()
    source.sql("CREATE USER old IDENTIFIED WITH sha256_password BY 'right'; GRANT ALL ON *.* TO old")
    others = [("old", "wrong"), ("old", ""), *((f"nobody{number}", "x") for number in range(8))]
    first, *standbys = (
        f"{replace(source.login, user=user, password=password).url}?ssl-mode={tls}"
        for user, password in [("old", "right"), *others]
    )
    report = check(relay_of(lab, first, standby=standbys))
    assert report.code == 0
    assert report.text.count("error 1045: Access denied") == len(others)


def test_a_server_that_is_unreachable_or_keeps_no_binlog(lab):
    report = check(relay_of(lab, f"mysql://repl@{ports.HOST}:{ports.reserve()}"))
    assert report.code == 1
    assert report.has(SOURCE, "error", "Connection refused.*check the host")
    source = lab.server(shared=False)
    source.kill()
    command = mysqld.command(source.version, source.data, {"port": source.port})
    process = lab.spawn([*command, "--skip-log-bin"], "mysqld")
    until(
        lambda: "ready for connections" in (lab.directory / "mysqld.log").read_text() or process.check(), "the server"
    )
    report = check(relay_of(lab, source.login.url))
    assert report.code == 1
    assert report.has(SOURCE, "error", "log_bin is OFF.*log_bin = binlog")


def test_server_ids_starts_and_standbys(lab):
    source = lab.server()
    replica = lab.replica(source.login)
    source.sql(SHOP)
    replica.wait_for(source)
    for settings, problem in [
        ({"server_id": source.port}, "is the server's own"),
        ({"server_id": replica.server.port}, "a replica has the relay's server id"),
        ({"start": "binlog.000009:4"}, "the source has no binlog.000009"),
    ]:
        report = check(relay_of(lab, source.login.url, **settings))
        assert report.code == 1
        assert report.has(SOURCE, "error", problem)
    standbys = [replica.server.login.url, replace(replica.server.login, user="nobody").url]
    report = check(relay_of(lab, source.login.url, standby=standbys))
    assert report.code == 0
    assert report.has(SOURCE, "ok", "standby repl@.* is ready")
    assert report.has(SOURCE, "warning", "standby .*Access denied for user 'nobody'")


def test_a_stored_log_that_cannot_continue(lab):
    source, other = lab.server(), lab.server()
    relay = lab.relay(source)
    relay.wait_for(source)
    relay.stop()
    assert check(relay).has(SOURCE, "ok", "still has binlog.000001")
    source.rotate()

    def is_purged():
        source.sql("PURGE BINARY LOGS TO 'binlog.000002'")
        return "binlog.000001" not in source.root.logs()

    until(is_purged, "the source to notice that the relay has left")
    report = check(relay)
    assert report.code == 1
    assert report.has(SOURCE, "error", "binlog.000001, which the server has purged")
    relay.config["source"]["main"]["url"] = other.login.url
    assert check(relay).has(SOURCE, "error", "the stored log comes from server .* answered")


def test_the_file_the_ports_the_directory_and_the_certificate(lab):
    relay = relay_of(lab, lab.server().login.url, {"s": {"include": ["shop.*"]}})
    report = check(relay)
    assert (report.code, report.has("configuration", "warning", "you may mean")) == (0, True)

    (public, _), (_, stranger) = certificate.create(lab.directory, "one"), certificate.create(lab.directory, "two")
    relay.config |= {"tls": {"certificate": str(public), "key": str(stranger)}, "data_dir": str(public / "data")}
    with socket.create_server((ports.HOST, relay.ports["http"])):
        report = check(relay)
    assert report.code == 1
    for problem in ("cannot write to", "already in use.*`listen.http`", "cannot use the TLS certificate"):
        assert report.has("configuration", "error", problem)

    relay.config["thread"] = 2
    report = check(relay)
    assert report.code == 2
    assert "threads" in report.text
