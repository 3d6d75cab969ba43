"""The HTTP port's page in Chromium. With BINRELAY_TEST_SCREENSHOTS set to a directory, it leaves pictures there."""

import contextlib
import os
from pathlib import Path

import pytest
from pymysql.constants import COMMAND

from e2e import canal_wire, snapshots
from e2e.cluster import Cluster
from e2e.queues import SHOP
from harness import ports
from harness.browser import Browser
from harness.relay import DRIVERS
from harness.wait import until
from harness.zookeeper import ZooKeeper

pytestmark = [pytest.mark.full, pytest.mark.every_driver, pytest.mark.parametrize("driver", DRIVERS[:1])]

MARKUP = "<img src=x><b>bold</b>"


def picture(browser, name):
    if directory := os.environ.get("BINRELAY_TEST_SCREENSHOTS"):
        browser.screenshot(Path(directory) / f"{name}.png")


def wait_for_text(browser, selector, *words):
    until(lambda: all(word in browser.text(selector) for word in words), f"{words} in {selector}")


def test_it_draws_the_relay_and_follows_it_through_faults(lab):
    source = lab.server(shared=False)
    source.sql(SHOP)
    sink = {"type": "rocketmq", "name_servers": f"{ports.HOST}:{ports.reserve()}", "topic": "orders"}
    subscriptions = {"reporting": {}, "cache": {"include": r"shop\..*"}, "billing": {"sink": sink}, "spare": {}}
    relay = canal_wire.started_relay(lab, source, subscriptions)
    replica = lab.replica(relay.endpoint("reporting"))
    client = canal_wire.subscribed(relay, "cache")
    with Browser(lab) as browser:
        browser.emulate(1200, 560)
        browser.open(f"http://{ports.HOST}:{relay.ports['http']}/")
        wait_for_text(browser, ".source", "main", "streaming", f"{ports.HOST}:{source.port}")
        wait_for_text(browser, "[data-name=reporting]", f"replica {replica.server.port}")
        wait_for_text(browser, "[data-name=billing].bad", "retrying", "Connection refused")
        wait_for_text(browser, "[data-name=spare]", "idle", "no clients")
        keys = iter(range(1_000_000))

        def has_moved_for_a_while():
            source.sql(";".join(f"INSERT INTO shop.orders VALUES ({next(keys)}, REPEAT('x', 300))" for _ in range(20)))
            if (batch := client.get()).id > 0:
                client.ack(batch.id)
            return browser.evaluate("trends.get('source main').filter(Boolean).length") >= 12

        until(has_moved_for_a_while, "twelve samples of the rate")
        assert float(browser.text(".source .figure").replace(",", "")) > 0
        assert browser.evaluate("document.querySelectorAll('.wires .moving').length") == 3
        picture(browser, "light")
        browser.emulate(1200, 560, "dark")
        picture(browser, "dark")
        wait_for_text(browser, ".log", "Last {} Offset {}".format(*source.position()))
        browser.emulate(390, 1100)
        assert browser.evaluate("document.documentElement.scrollWidth") <= 390
        picture(browser, "narrow")
        browser.emulate(1200, 560)

        with relay.endpoint("spare").connect(program_name=MARKUP) as connection:
            request = (4).to_bytes(4, "little") + bytes(2) + (7).to_bytes(4, "little")
            connection.query("SET @source_binlog_checksum = 'CRC32', @master_binlog_checksum = 'CRC32'")
            connection._execute_command(COMMAND.COM_BINLOG_DUMP, request)
            wait_for_text(browser, "[data-name=spare]", MARKUP)
            assert browser.evaluate("document.querySelectorAll('img, b').length") == 0

        source.kill()
        wait_for_text(browser, ".source.bad", "retrying", "Connection refused")
        wait_for_text(browser, "#summary", "2 problems", "not ready")
        picture(browser, "source-away")
        loaded = browser.evaluate("performance.getEntriesByType('resource').map((it) => new URL(it.name).pathname)")
        assert set(loaded) == {"/status.json"}
        assert browser.complaints() == []

        relay.stop()
        wait_for_text(browser, "#notices", "The relay does not answer")
        picture(browser, "relay-away")
        relay.start()
        until(lambda: not browser.text("#notices"), "the notice to go")


def test_among_many_subscriptions_it_puts_trouble_first_and_finds_any(lab):
    sink = {"type": "rocketmq", "name_servers": f"{ports.HOST}:{ports.reserve()}", "topic": "orders"}
    subscriptions = {f"shard-{number:03}": {} for number in range(200)} | {"zebra": {"sink": sink}}
    relay = lab.relay(lab.server(), subscriptions, wait=False)
    relay.wait_for_login()
    with Browser(lab) as browser:
        browser.emulate(1200, 560)
        browser.open(f"http://{ports.HOST}:{relay.ports['http']}/")
        until(lambda: browser.text(".subscription h3").startswith("zebra shard-000"), "the failing sink on top")
        wait_for_text(browser, "main", "and 151 more")
        picture(browser, "many")
        browser.type("#search", "199")
        assert browser.text(".subscription h3") == "shard-199"


def test_it_shows_how_far_a_snapshot_is(lab):
    source = snapshots.shop(lab, 8000)
    source.sql("ANALYZE TABLE shop.t")
    relay = lab.relay(source, snapshots.mirror(lab.server()), start="latest", snapshot_rows_per_second=800)
    with Browser(lab) as browser:
        browser.emulate(1200, 560)
        browser.open(f"http://{ports.HOST}:{relay.ports['http']}/")
        wait_for_text(browser, "[data-name=copy]", "Snapshot for sink: copying", "shop.t", " of about ", "/s, ", "left")
        picture(browser, "snapshot")
        wait_for_text(browser, "[data-name=copy]", "Snapshot for sink: done, 1 of 1 table")
        assert browser.complaints() == []


def test_a_standbys_page_shows_every_relay(lab):
    source = lab.server()
    with contextlib.closing(ZooKeeper()) as zookeeper, Cluster(lab, zookeeper, source, {"all": {}}) as cluster:
        leader = cluster.add()
        cluster.wait_until_leading(leader)
        standby, address = cluster.add(), leader.config["listen"]["canal"]
        with Browser(lab) as browser:
            browser.open(f"http://{standby.config['listen']['http']}/")
            wait_for_text(browser, "#cluster", address, "leads all", "stands by for all")
            wait_for_text(browser, ".subscription", "standby", f"Standing by for {address}")
