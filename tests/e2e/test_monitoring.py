"""`binrelay status` and the HTTP port, with the alert rules and the dashboard that read its metrics."""

import base64
import contextlib
import http.client
import json
import re
import socket
import ssl
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from e2e import canal_wire
from e2e.queues import SHOP
from harness import certificate, ports, process
from harness.monitoring import metrics, promtool, request, status
from harness.relay import DRIVERS, binary
from harness.wait import DEADLINE, until

ROOT = Path(__file__).parents[2]
ONE_DRIVER = pytest.mark.parametrize("driver", DRIVERS[:1])
DEFAULT_HTTP_PORT = 11112


def probe(relay, path):
    return request(relay.ports["http"], path)


def wait_for_probe(port, path, code, text):
    def answers():
        found, body = request(port, path)
        return found == code and text in body

    until(answers, f"{path} to answer {code} with {text!r}")


def table(relay):
    text = process.run([binary(), "status", "-c", relay.config_file])
    headings, *rows = (re.split(r"\s{2,}", line.strip()) for line in text.split("\n\n")[1].splitlines())
    return {row[0]: dict(zip(headings, row, strict=False)) for row in rows}


def names_in(text):
    return set(re.findall(r"binrelay_\w+", text))


def unreachable_sink():
    return {"sink": {"type": "rocketmq", "name_servers": f"{ports.HOST}:{ports.reserve()}", "topic": "t"}}


def test_status_and_metrics_agree_with_the_source_and_the_clients(lab):
    source = lab.server()
    relay = canal_wire.started_relay(lab, source, {"all": {}, "queue": unreachable_sink()})
    replica, client = lab.replica(relay.endpoint()), canal_wire.subscribed(relay)
    source.sql(SHOP)
    for number in range(10):
        source.sql(f"INSERT INTO shop.orders VALUES ({number}, REPEAT('x', 1000))")
    replica.wait_for(source)
    client.batch(3)
    end = "{}:{}".format(*source.position())

    def settled():
        rows = table(relay)
        name = next((name for name in rows if name.startswith(f"replica {replica.server.port} at {ports.HOST}")), None)
        is_settled = rows["source main"]["DELAY"] == "0 s" and rows["subscription queue"]["STATE"] == "retrying"
        return name and rows[name]["POSITION"] == end and is_settled and rows

    rows = until(settled, "the replica and the sink in the table")
    main = rows["source main"]
    assert (main["STATE"], main["POSITION"], main["LAG"], main["DELAY"]) == ("streaming", end, "0 B", "0 s")
    assert "Connection refused" in rows["subscription queue"]["LAST ERROR"]
    assert any(name.startswith("Canal client 1001") for name in rows)

    snapshot, samples = status(relay), metrics(relay)
    assert snapshot["sources"][0]["gtids"] == source.gtids()
    assert json.loads(probe(relay, "/status.json")[1])["sources"][0]["position"] == end
    assert samples['binrelay_source_transactions_total{source="main"}'] == 12
    assert samples['binrelay_log_size_bytes{source="main"}'] == sum(source.root.logs().values())
    assert samples['binrelay_source_latency_seconds_count{source="main"}'] > 0
    labels = 'source="main",subscription='
    assert samples[f'binrelay_subscription_state{{{labels}"queue",state="retrying"}}'] == 1
    for kind, count in [("replica", 1), ("canal", 1), ("binlog", 0)]:
        assert samples[f'binrelay_subscription_clients{{{labels}"all",kind="{kind}"}}'] == count
    # The Canal client has acknowledged nothing.
    assert samples[f'binrelay_cursor_lag_bytes{{{labels}"all",cursor="canal-1001"}}'] > 10_000
    quantile = 'binrelay_source_latency_seconds{source="main",quantile="0.99"}'
    until(lambda: metrics(relay)[quantile] > 0, "a quantile")
    assert (probe(relay, "/healthz")[0], probe(relay, "/readyz")) == (503, (200, "ok\n"))

    text = probe(relay, "/metrics")[1]
    process.run([promtool(), "check", "metrics"], stdin=text)
    for file in ("conf/alerts.yml", "conf/grafana.json"):
        assert set() < names_in((ROOT / file).read_text()) <= names_in(" ".join(samples)), file
    assert names_in((ROOT / "docs/monitoring.md").read_text()) == set(re.findall(r"# TYPE (\w+)", text))


def test_prometheus_takes_the_alert_rules_and_the_queries_of_the_dashboard(tmp_path):
    process.run([promtool(), "check", "rules", ROOT / "conf/alerts.yml"])
    process.run([promtool(), "test", "rules", Path(__file__).with_name("alerts_test.yml")])
    panels = json.loads((ROOT / "conf/grafana.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (file := tmp_path / "queries.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(queries)} rules found" in process.run([promtool(), "check", "rules", file])


@ONE_DRIVER
def test_probes_tell_an_idle_source_from_one_that_is_silent_or_refuses(lab):
    source = lab.server()
    proxy = lab.proxy(source.login)
    relay = lab.relay(proxy.endpoint, heartbeat="200 ms")
    port = relay.ports["http"]
    for path in ("/healthz", "/readyz"):
        wait_for_probe(port, path, 200, "ok")
    proxy.hold()
    proxy.go_silent()
    for path in ("/healthz", "/readyz"):
        wait_for_probe(port, path, 503, "source main")
    proxy.admit()
    wait_for_probe(port, "/healthz", 200, "ok")

    relay.stop()
    relay.config["source"]["main"]["url"] = replace(source.login, password="hunter2").url
    relay.start()
    wait_for_probe(port, "/healthz", 503, "Access denied")
    assert "Access denied" in table(relay)["source main"]["LAST ERROR"]
    assert not any("hunter2" in probe(relay, path)[1] for path in ("/status.json", "/metrics", "/healthz", "/readyz"))

    relay.kill()
    asked = subprocess.run([binary(), "status", "-c", relay.config_file], capture_output=True, text=True, check=False)
    assert (asked.returncode, asked.stdout) == (2, "")
    assert f"no relay is running on {relay.data}" in asked.stderr


@ONE_DRIVER
def test_tls_and_a_login_leave_the_probes_open(lab):
    authority = certificate.create(lab.directory, "authority")
    public, private = certificate.create(lab.directory, "localhost", signed_by=authority)
    source = {"main": {"url": f"mysql://repl@{ports.HOST}:{ports.reserve()}"}}
    relay = lab.idle_relay(
        {"source": source, "subscription": {}, "tls": {"certificate": str(public), "key": str(private)}}
    )
    relay.config["listen"] |= {"http_tls": True, "http_user": "viewer", "http_password": "p:ässword"}
    relay.start()
    relay.wait_for_log("HTTP port: https://")

    def get(path, login=None):
        context = ssl.create_default_context(cafile=authority[0])
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        headers = {"Authorization": "Basic " + base64.b64encode(login.encode()).decode()} if login else {}
        with contextlib.closing(
            http.client.HTTPSConnection("localhost", relay.ports["http"], context=context)
        ) as client:
            client.request("GET", path, headers=headers)
            reply = client.getresponse()
            return reply.status, reply.read().decode()

    for path in ("/", "/status.json", "/metrics"):
        assert [get(path, it)[0] for it in (None, "viewer:wrong", "other:p:ässword", "viewer:p:ässword")] == [
            401
        ] * 3 + [200]
    for path in ("/healthz", "/readyz"):
        assert get(path) == (503, "log in to see why\n")
        assert "source main" in get(path, "viewer:p:ässword")[1]


def test_requests_are_read_only_and_bounded(lab):
    relay = lab.relay(lab.server())
    address = (ports.HOST, relay.ports["http"])

    def answer(connection, data=b""):
        with connection, connection.makefile("rb") as replies:
            connection.sendall(data)
            return replies.read()

    def send(data):
        return answer(socket.create_connection(address, DEADLINE), data)

    assert send(b"POST /healthz HTTP/1.1\r\nContent-Length: 3\r\n\r\nabc").startswith(b"HTTP/1.1 405")
    assert send(b"GET /relay.state HTTP/1.0\r\n\r\n").startswith(b"HTTP/1.1 404")
    assert send(b"\x16\x03\x01\x02\x00").startswith(b"HTTP/1.1 400")
    assert send(b"GET / HTTP/1.1\r\nCookie: " + b"x" * 100_000).startswith(b"HTTP/1.1 431")
    head = send(b"HEAD /metrics?x=1 HTTP/1.1\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200")
    assert head.endswith(b"\r\n\r\n")

    wait_for_probe(address[1], "/readyz", 200, "ok")
    silent = [socket.create_connection(address, DEADLINE) for _ in range(80)]
    assert [probe(relay, path)[0] for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
    relay.wait_for_login()
    codes = [answer(connection)[9:12] for connection in silent]
    assert set(codes) == {b"408", b"503"}
    wait_for_probe(address[1], "/metrics", 200, "binrelay_build_info")


@contextlib.contextmanager
def default_address_taken():
    with contextlib.ExitStack() as held:

        def take():
            with contextlib.suppress(OSError):
                return held.enter_context(socket.create_server((ports.HOST, DEFAULT_HTTP_PORT)))

        # Another test's relay soon lets go of it. Whatever does not will serve as well as we would.
        with contextlib.suppress(TimeoutError):
            until(take, "the default port")
        yield


@ONE_DRIVER
def test_a_taken_address_is_a_warning_by_default_and_an_error_once_it_is_set(lab):
    source = lab.server()
    relay = lab.idle_relay({"source": {"main": {"url": source.login.url}}, "subscription": {"all": {}}})
    del relay.config["listen"]["http"]
    with default_address_taken():
        relay.start()
        relay.wait_for_log(f"WARN there is no HTTP port: cannot listen on {ports.HOST}:{DEFAULT_HTTP_PORT}")
        relay.stop()
        relay.config["listen"]["http"] = f"{ports.HOST}:{DEFAULT_HTTP_PORT}"
        relay.start(wait=False)
        assert relay.process.wait() == 2
        assert "error: cannot listen on" in relay.log_text()
        relay.kill()

        demo = lab.spawn([binary(), "demo", "--seconds", "0", "--listen", f"{ports.HOST}:0"], "demo")
        log = lab.directory / "demo.log"
        port = int(until(lambda: demo.check() or re.search(r"http://.*:(\d+)/", log.read_text()), "the demo's page")[1])
    assert port != DEFAULT_HTTP_PORT
    wait_for_probe(port, "/readyz", 200, "ok")
    wait_for_probe(port, "/metrics", 200, 'subscription="crm",kind="binlog"} 1')
    assert demo.terminate() == 0


@ONE_DRIVER
def test_a_relay_without_a_file_has_the_port_and_a_status(lab):
    source, port, free = lab.server(), ports.reserve(), f"{ports.HOST}:0"
    listen = ["--listen", free, "--listen-canal", free, "--listen-http", f"{ports.HOST}:{port}"]
    relay = lab.spawn([binary(), "run", "--source", source.login.url, *listen], "relay")
    until(lambda: ports.is_open(port, relay.check), "the HTTP port")
    wait_for_probe(port, "/readyz", 200, "ok")
    assert "subscription default" in process.run([binary(), "status", "--data-dir", lab.directory / "data"])
