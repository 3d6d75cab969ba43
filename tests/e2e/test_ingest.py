"""The relay logs in to its sources and stores their files byte for byte."""

import pytest

from e2e.common import add_order, assert_same_data, assert_same_files, busy_source, create_orders, work
from harness import certificate, events, ports, tools
from harness.endpoint import Endpoint
from harness.events import Type
from harness.matrix import MODES, matrix
from harness.programs import VERSIONS

FULL_PACKET = 0xFFFFFF


@pytest.mark.every_driver
@matrix(
    ["5.7-off", "8.0-on", "8.4-on", "9.6-off", "mariadb-on"],
    version=VERSIONS,
    gtids=("on", "off"),
    unless=lambda version, gtids: (version, gtids) == ("mariadb", "off"),
)
def test_files_are_stored_byte_for_byte(lab, version, gtids):
    source = busy_source(lab, version, gtids=gtids == "on")
    relay = lab.relay(source)
    assert_same_files(relay, source)

    work(source)
    assert_same_files(relay, source)
    assert relay.endpoint().logs() == source.root.logs()
    assert relay.endpoint().position() == source.position()
    assert "### INSERT INTO `shop`.`orders`" in tools.mysqlbinlog(
        version, "--verify-binlog-checksum", "--verbose", *relay.binlogs()
    )


def unavailable_login(version, plugin, tls):
    missing = {"5.7": "caching_sha2", "mariadb": "caching_sha2", "9.6": "mysql_native"}
    return missing.get(version) == plugin or (version, tls) == ("5.7", "required")


@matrix(
    [
        "8.4-caching_sha2-disabled",
        "8.4-caching_sha2-required",
        "9.6-caching_sha2-preferred",
        "8.4-mysql_native-disabled",
        "5.7-mysql_native-preferred",
        "mariadb-mysql_native-required",
    ],
    version=VERSIONS,
    plugin=("caching_sha2", "mysql_native"),
    tls=("disabled", "preferred", "required"),
    unless=unavailable_login,
)
def test_first_and_later_logins(lab, version, plugin, tls):
    source = busy_source(lab, version)
    # Longer than the scramble, and in need of escaping in a URL.
    password = "p@ss:w/rd?#% longer than twenty bytes"
    how = f"BY '{password}'" if source.is_mariadb else f"WITH {plugin}_password BY '{password}'"
    source.sql(f"CREATE USER fresh IDENTIFIED {how}; GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO fresh")
    proxy = lab.proxy(Endpoint(source.port, "fresh", password))
    relay = lab.relay(source, url=f"{proxy.endpoint.url}?ssl-mode={tls}")
    assert_same_files(relay, source)

    relay.restart()
    work(source)
    assert_same_files(relay, source)
    assert {link.uses_tls for link in proxy.links} - {None} == {tls != "disabled" and version != "5.7"}
    assert "longer" not in relay.log_text()


def test_required_tls_is_never_given_up(lab):
    source = busy_source(lab, "5.7")
    relay = lab.relay(source, url=f"{source.login.url}?ssl-mode=required", wait=False)
    relay.wait_for_log(r"(error|warn).*(tls|ssl)")
    assert relay.binlogs() == []


def test_preferred_tls_is_given_up_for_a_source_with_only_tls_1_1(lab):
    certificate_file, key_file = certificate.create(lab.directory, "old")
    options = {"ssl-cert": str(certificate_file), "ssl-key": str(key_file), "tls-version": "TLSv1.1"}
    source = busy_source(lab, "5.7", options=options)
    assert source.value("SELECT @@have_ssl") == "YES"
    assert_same_files(lab.relay(source), source)


def test_a_refused_login_is_reported_and_tried_again(lab):
    source = busy_source(lab)
    relay = lab.relay(Endpoint(source.port, "late", "late-password"), wait=False)
    relay.wait_for_log("Access denied")

    source.sql(
        "CREATE USER late IDENTIFIED BY 'late-password'; GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO late"
    )
    relay.wait_for_login()
    assert_same_files(relay, source)
    assert "late-password" not in relay.log_text()


@matrix(
    ["8.4-gtid-required", "5.7-position-disabled"],
    version=VERSIONS,
    mode=MODES,
    tls=("disabled", "required"),
    unless=lambda version, mode, tls: (mode == "gtid" and version != "5.7") != (tls == "required"),
)
def test_events_around_and_over_16_mib(lab, version, mode, tls):
    source = lab.server(version, gtids=mode == "gtid")
    create_orders(source)
    add_order(source, 1000)
    overhead = max(len(event.raw) for event in events.read(*source.binlogs())) - 1000
    relay = lab.relay(source, url=f"{source.login.url}?ssl-mode={tls}")
    replica = lab.replica(relay.endpoint(), version, mode=mode)

    # With the packet's first byte: one short of full, exactly full, and well over.
    lengths = [FULL_PACKET - 2, FULL_PACKET - 1, FULL_PACKET + 100_000]
    for length in lengths:
        add_order(source, length - overhead)
    add_order(source)

    assert [len(event.raw) for event in events.read(*source.binlogs()) if len(event.raw) > 1 << 20] == lengths
    assert_same_files(relay, source)
    replica.wait_for(source)
    digests = "SELECT id, SHA2(note, 256) FROM shop.orders ORDER BY id"
    assert replica.server.sql(digests) == source.sql(digests)


@matrix(["8.4"], version=("8.4", "9.6"))
def test_tagged_gtids(lab, version):
    # A server that has seen a tag keeps another encoding of its GTID sets until it restarts.
    source = busy_source(lab, version, shared=False)
    relay = lab.relay(source)
    replica = lab.replica(relay.endpoint(), version, shared=False)
    for tag in ("first", "second", "first"):
        source.sql(f"SET gtid_next = 'AUTOMATIC:{tag}'; INSERT INTO shop.orders (note) VALUES ('{tag}')")
        work(source)
        assert_same_data(replica, source)
        replica.control("STOP REPLICA")
        relay.restart()
        replica.control("START REPLICA")

    add_order(source)
    assert Type.TAGGED_GTID in {event.type for event in events.read(*source.binlogs())}
    assert_same_files(relay, source)
    assert_same_data(replica, source)


@matrix(["8.4-gtid", "mariadb-position"], version=VERSIONS, mode=MODES)
def test_checksums_off_and_on_again(lab, version, mode):
    source = lab.server(version, gtids=mode == "gtid")
    source.set_global(binlog_checksum="NONE")
    create_orders(source)
    relay = lab.relay(source)
    replica = lab.replica(relay.endpoint(), version, mode=mode)
    for checksum in ("NONE", "CRC32", "NONE"):
        source.set_global(binlog_checksum=checksum)
        work(source)
        assert_same_data(replica, source)
        replica.control("STOP REPLICA")
        relay.restart()
        replica.control("START REPLICA")

    add_order(source)
    assert_same_files(relay, source)
    assert_same_data(replica, source)


def test_a_damaged_event_is_fetched_again(lab):
    source = busy_source(lab)
    proxy = lab.proxy(source.login)
    damaged = []

    def damage_once(event):
        if damaged or not event.is_insert:
            return event.raw
        damaged.append(event)
        return event.raw.replace(b"abc", b"xyz")

    proxy.rewrite = damage_once
    relay = lab.relay(source, url=f"{proxy.endpoint.url}?ssl-mode=disabled")
    assert_same_files(relay, source)
    assert b"abc" in damaged[0].raw
    relay.wait_for_log("checksum|crc")


def test_several_sources(lab):
    sources = {"new": busy_source(lab, "8.4"), "maria": busy_source(lab, "mariadb", shared=False)}
    settings = {name: {"url": source.login.url, "start": "earliest"} for name, source in sources.items()}
    settings["maria"]["listen"] = f"{ports.HOST}:{ports.reserve()}"
    relay = lab.idle_relay({"source": settings, "subscription": {f"of_{name}": {"source": name} for name in sources}})
    relay.start()
    replicas = {name: lab.replica(relay.endpoint(f"of_{name}"), source.version) for name, source in sources.items()}
    for name, source in sources.items():
        add_order(source, fill=name)
        assert_same_files(relay, source, name=name, subscription=f"of_{name}")
        assert_same_data(replicas[name], source)

    sources["maria"].kill()
    work(sources["new"])
    assert_same_data(replicas["new"], sources["new"])
