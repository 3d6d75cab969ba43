"""Certificates, required TLS, secrets, and the limits on those who have not logged in."""

import socket
import ssl
import stat
from urllib.parse import quote

import pymysql
import pytest

from e2e import canal_wire, changes
from e2e.common import assert_same_files, busy_source
from harness import certificate, events, process
from harness.endpoint import Endpoint
from harness.ports import HOST
from harness.relay import PASSWORD, binary
from harness.wait import DEADLINE, until


def test_the_sources_certificate_is_verified(lab):
    authority, key = certificate.create(lab.directory, "authority")
    stranger, _ = certificate.create(lab.directory, "stranger")
    chain, private = certificate.create(lab.directory, "localhost", signed_by=(authority, key))
    source = busy_source(lab, options={"ssl-cert": str(chain), "ssl-key": str(private), "ssl-ca": str(authority)})

    def relay_for(host, options):
        return lab.relay(source, wait=False, url=f"{source.login.url.replace(HOST, host)}?{options}")

    for host, options in (("localhost", "verify-identity"), (HOST, "verify-ca")):
        relay = relay_for(host, f"ssl-mode={options}&ssl-ca={quote(str(authority))}")
        relay.wait_for_login()
        assert_same_files(relay, source)
    for host, options, complaint in (
        (HOST, f"ssl-ca={quote(str(authority))}", "not valid for name"),
        ("localhost", f"ssl-mode=verify-ca&ssl-ca={quote(str(stranger))}", "UnknownIssuer"),
        ("localhost", "ssl-mode=verify-identity", "UnknownIssuer|no certificate authority"),
    ):
        relay = relay_for(host, options)
        relay.wait_for_log(f"TLS failed.*({complaint})")
        assert not relay.binlogs()


def test_require_tls(lab):
    relay = lab.relay(busy_source(lab))
    relay.stop()
    relay.config["listen"]["require_tls"] = True
    relay.start(wait=False)
    context = ssl.create_default_context(cafile=relay.data / "tls/certificate.pem")
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    relay.wait_for_log(r"MySQL port[\s\S]*MySQL port")
    with pytest.raises(pymysql.Error, match="3159"):
        relay.endpoint().connect()
    relay.endpoint().connect(ssl=context, ssl_disabled=False).close()


def test_no_password_is_logged_or_stored_and_the_data_is_private(lab):
    source = busy_source(lab)
    relay = lab.idle_relay({"source": {"main": {"url": source.login.url}}, "subscription": {"all": {}}})
    relay.data.mkdir(mode=0o755)
    relay.start()
    with pytest.raises(pymysql.Error, match="1045") as refusal:
        Endpoint(relay.endpoint().port, "all", "a-wrong-guess").connect()
    relay.wait_for(source)
    relay.stop()
    paths = [relay.data, *relay.data.rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}
    written = (
        b"".join(path.read_bytes() for path in [relay.log, *paths] if path.is_file()) + str(refusal.value).encode()
    )
    for secret in (source.login.password, PASSWORD, "a-wrong-guess"):
        assert secret.encode() not in written


def test_limits_before_login(lab):
    source = busy_source(lab)
    limits = {"connections": 3, "login_time": "2 s", "login_packet_size": "1 KiB"}
    relay = lab.idle_relay(
        {"limits": limits, "source": {"main": {"url": source.login.url}}, "subscription": {"all": {}}}
    )
    relay.start()

    def answer_to(request):
        with socket.create_connection((HOST, relay.ports["mysql"]), DEADLINE) as client:
            client.sendall(request)
            return client.makefile("rb").read()

    assert b"login_packet_size" in answer_to(b"\x01\x04\x00\x01")
    assert b"binrelay" in answer_to(b"")
    relay.wait_for_log("did not log in within `login_time`")

    def fill():
        try:
            held.append(relay.endpoint().connect())
        except pymysql.Error as error:
            return len(held) == 3 and str(error)
        return False

    held = []
    assert "`connections` in [limits] is 3" in until(fill, "a refusal")
    held.pop().close()
    relay.wait_for_login()


def test_names_and_values_stay_text(lab):
    name, value = "../`; DROP DATABASE shop; --'\"\\\n\x1b[2J x", '"}\n\x1b[2J\x9b\\'
    quoted = "`" + name.replace("`", "``") + "`"
    source = busy_source(lab)
    source.sql(f"CREATE TABLE shop.{quoted} ({quoted} TEXT)")
    source.rotate()
    # The definition is read from the source, since the log begins after it.
    relay = lab.relay(source, {"orders": {"exclude": r"shop\.orders.*"}}, start="latest")
    relay.endpoint().sql("SHOW TABLES IN shop")  # It waits until the schemas are read.
    start = source.position()
    with source.root.connect() as connection, connection.cursor() as cursor:
        cursor.execute(f"INSERT INTO shop.{quoted} VALUES (%s)", (value,))
    source.sql(f"RENAME TABLE shop.{quoted} TO shop.orders2")
    relay.wait_for(source)
    with pytest.raises(pymysql.Error, match="is renamed"):
        events.dump(relay.endpoint(), start)

    assert changes.rows(changes.flat(*source.binlogs()), name) == [("INSERT", {name: value})]
    assert changes.lines(changes.tail("--format", "debezium-json", *source.binlogs()))
    relay.stop()
    shown = process.run([binary(), "schema", "show", "-c", relay.config_file, "--at", f"{start.file}:{start.offset}"])
    for text in (relay.log_text(), changes.tail("--format", "text", *source.binlogs()).decode(), shown):
        assert "DROP DATABASE" in text
        assert not {"\x1b", "\x9b"} & set(text)
    assert all(line[:4].isdigit() for line in relay.log_text().splitlines())
    assert not [path for path in lab.directory.rglob("*") if "DROP" in path.name]
    assert "shop.orders" in source.contents()


@pytest.mark.parametrize(
    ("key", "limit", "value"),
    [("json_depth", 3, "'[[[[1]]]]'"), ("decompressed_size", "64 KiB", "JSON_QUOTE(REPEAT('x', 100000))")],
)
def test_limits_on_values_stop_the_change_stream_and_name_their_key(lab, key, limit, value):
    source = lab.server()
    source.set_global(binlog_transaction_compression=1)
    source.sql("CREATE DATABASE shop; CREATE TABLE shop.t (id INT, document JSON)")
    relay = canal_wire.started_relay(lab, source)
    relay.config["limits"] = {key: limit, "client_filter_size": "1 KiB"}
    relay.restart()
    source.sql(f"INSERT INTO shop.t VALUES (1, '[[1]]'); INSERT INTO shop.t VALUES (2, {value})")
    relay.wait_for(source)
    client = canal_wire.subscribed(relay)
    assert "client_filter_size" in client.subscribe("x" * 2000).message
    assert client.take(3)[:3] == canal_wire.transaction("shop.t:1")
    assert f"`{key}` in [limits]" in client.error().message
