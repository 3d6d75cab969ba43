"""The webhook sink. Standard Webhooks' own library verifies each signature."""

import base64
import contextlib
import email.utils
import hmac
import io
import json
import re
import ssl
import threading
import time
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import fastavro
import pytest
from standardwebhooks import Webhook

from e2e import operating, queues
from e2e.checking import check, relay_of
from e2e.queues import SHOP, ids, subscription, wait_for_ids
from harness import certificate, monitoring, ports
from harness.matrix import matrix
from harness.schema_registry import SchemaRegistry
from harness.wait import until

SECRET = "whsec_" + base64.b64encode(b"thirty-two bytes of a secret key").decode()
PATH = "/hooks/path-token?key=query-token"


class Request(NamedTuple):
    time: float
    path: str
    headers: dict
    body: bytes


class Message(NamedTuple):
    partition: int
    value: bytes | None


class Receiver:
    """Keeps the requests that it accepts. `answer` gives a request's status and headers."""

    def __init__(self, tls=None):
        self.requests, self.accepted, self.answer = [], [], lambda _: (204, {})
        self._port, self._tls, self._server = ports.reserve(), tls, None
        self.url = f"https://localhost:{self._port}" if tls else f"http://{ports.HOST}:{self._port}"
        self.start()

    def start(self):
        receiver = self

        class Exchange(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_POST(self):
                length = int(self.headers["Content-Length"])
                headers = {name.lower(): value for name, value in self.headers.items()}
                request = Request(time.time(), self.path, headers, self.rfile.read(length))
                if self.server is not receiver._server or len(request.body) < length:
                    self.close_connection = True
                    return
                receiver.requests.append(request)
                status, headers = receiver.answer(request)
                if status < 300:
                    receiver.accepted.append(request)
                # Web frameworks quote the path on their error pages.
                page = b"" if status < 300 else f"Cannot POST {self.path}".encode()
                self.send_response(status)
                for name, value in {"Content-Length": len(page), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(page)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer((ports.HOST, self._port), Exchange)
        if self._tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*self._tls)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def kill(self):
        server, self._server = self._server, None
        if server:
            server.shutdown()
            server.server_close()

    def close(self):
        self.kill()
        ports.release(self._port)

    def read(self, topic):
        """Canal's formats name no topic in the body, so a sink that shares the receiver names it in a header."""
        messages = []
        for request in list(self.accepted):
            if not topic.startswith(request.headers.get("x-topic", "")):
                continue
            if request.headers["content-type"] == "application/x-protobuf":
                messages.append(Message(0, request.body))
                continue
            for item in json.loads(request.body):
                if item.get("topic", topic) == topic:
                    value = item.get("value", item)
                    messages.append(Message(0, value and json.dumps(value).encode()))
        return messages


@pytest.fixture
def receiver():
    with contextlib.closing(Receiver()) as receiver:
        yield receiver


def sink_to(receiver, **settings):
    return {"type": "webhook", "url": receiver.url + PATH, "secret": SECRET, "topic": "t", **settings}


def shop(lab):
    source = lab.server()
    source.sql(f"{SHOP}; INSERT INTO shop.orders VALUES (1, '')")
    return source


def start(lab, source, sink):
    return lab.relay(source, {"s": subscription(sink, skip=["ddl"])})


def verify(request):
    if request.headers["content-type"] == "application/json":
        Webhook(SECRET).verify(request.body, request.headers)
    else:
        # The library takes only text.
        signed = f"{request.headers['webhook-id']}.{request.headers['webhook-timestamp']}.".encode() + request.body
        digest = hmac.digest(base64.b64decode(SECRET.removeprefix("whsec_")), signed, "sha256")
        assert request.headers["webhook-signature"] == f"v1,{base64.b64encode(digest).decode()}"


def test_signed_requests_rebuild_the_tables_after_kills(lab, receiver):
    queues.check_load_with_faults(lab, receiver, sink_to(receiver), 1, ".", lambda it: {"headers": {"x-topic": it}})
    assert {request.path for request in receiver.requests} == {PATH}
    for request in receiver.requests:
        verify(request)


def test_retries_wait_as_told_and_keep_the_id(lab, receiver):
    def answer(_):
        match len(receiver.requests):
            case 1:
                return 429, {"Retry-After": 1}
            case 2:
                return 503, {"Retry-After": email.utils.formatdate(time.time() + 2, usegmt=True)}
            case 3:
                return 307, {"Location": f"{receiver.url}/elsewhere"}
            case 4:
                return 404, {}
        return 200, {}

    receiver.answer, source = answer, shop(lab)
    relay = start(lab, source, sink_to(receiver))
    relay.wait_for_log("answered HTTP 429")
    source.sql("INSERT INTO shop.orders VALUES (2, '')")
    assert ids(wait_for_ids(receiver, "t", 2)) == ["1", "2"]
    first, second, third, *_ = attempts = receiver.requests[:5]
    assert second.time - first.time >= 1
    assert third.time >= int(second.time + 2)
    assert len({(it.path, it.headers["webhook-id"], it.body) for it in attempts}) == 1
    assert first.headers["webhook-timestamp"] < third.headers["webhook-timestamp"]
    verify(third)
    relay.wait_for_log("(?s)answered HTTP 404.*sink s: delivering")
    assert "-token" not in relay.log_text() + json.dumps(operating.status(relay))


@pytest.mark.full
def test_a_long_wait_delays_neither_a_reload_nor_a_stop(lab, receiver):
    receiver.answer = lambda request: (200, {}) if request.path == "/new" else (429, {"Retry-After": 3000})
    sink, source = sink_to(receiver), shop(lab)
    relay = start(lab, source, sink)
    relay.wait_for_log("answered HTTP 429")
    relay.restart()
    until(lambda: len(receiver.requests) == 2, "a request after the restart")
    sink["url"] = f"{receiver.url}/new"
    operating.reload(relay)
    assert ids(wait_for_ids(receiver, "t", 1)) == ["1"]


def test_equal_bodies_have_different_ids(lab, receiver):
    source = shop(lab)
    start(lab, source, sink_to(receiver, format="debezium-json", unwrap=True))
    for count, note in enumerate(["a", "", "a"], 1):
        until(lambda count=count: len(receiver.accepted) == count, "a request")
        source.sql(f"UPDATE shop.orders SET note = '{note}'")
    until(lambda: len(receiver.accepted) == 4, "the last request")
    assert len({it.body for it in receiver.accepted}) == 2
    assert len({it.headers["webhook-id"] for it in receiver.accepted}) == 4


def test_keys_headers_and_tombstones(lab, receiver):
    source = shop(lab)
    source.sql("UPDATE shop.orders SET id = 2")
    start(lab, source, sink_to(receiver, format="debezium-json", key_change_headers=True))
    items = until(lambda: len(it := items_of(receiver)) == 4 and it, "four records")
    assert {it["topic"] for it in items} == {"t.shop.orders"}
    records = [(it["key"]["id"], it["value"] and it["value"]["op"]) for it in items]
    assert records == [(1, "c"), (1, "d"), (1, None), (2, "c")]
    assert items[3]["headers"] == {"__debezium.oldkey": '{"id":1}'}


def items_of(receiver):
    return [item for request in list(receiver.accepted) for item in json.loads(request.body)]


@pytest.mark.full
def test_avro_is_in_base64(lab, receiver):
    with contextlib.closing(SchemaRegistry()) as registry:
        start(lab, shop(lab), sink_to(receiver, format="debezium-avro", schema_registry=registry.url))
        (item,) = until(lambda: items_of(receiver), "a record")

        def decode(text):
            data = base64.b64decode(text)
            assert data[0] == 0
            path = urllib.parse.urlsplit(f"{registry.url}/schemas/ids/{int.from_bytes(data[1:5])}").path
            schema = json.loads(json.loads(monitoring.request(registry.port, path)[1])["schema"])
            return fastavro.schemaless_reader(io.BytesIO(data[5:]), schema)

        assert decode(item["key"]) == {"id": 1}
        assert decode(item["value"])["after"] == {"id": 1, "note": ""}


@matrix(["canal-json"], form=queues.FORMATS)
def test_size_limit(lab, receiver, form):
    receiver.answer = lambda request: (413 if len(request.body) > 20_000 else 200, {})
    queues.check_size_limit(lab, receiver, sink_to(receiver), form)


def test_a_masked_snapshot(lab, receiver):
    queues.check_masked_snapshot(lab, receiver, sink_to(receiver))


@pytest.mark.full
def test_a_standby_takes_over(lab, receiver):
    queues.check_takeover(lab, receiver, sink_to(receiver))


def test_tls_logins_and_check(lab):
    authority = certificate.create(lab.directory, "authority")
    source = shop(lab)
    with contextlib.closing(Receiver(certificate.create(lab.directory, "localhost", authority))) as receiver:
        receiver.answer = lambda request: (200 if request.headers["authorization"] == "Bearer right" else 401, {})
        sink = sink_to(receiver, ca_file=str(authority[0]), headers={"Authorization": "Bearer hunter2"})
        sinks = {"s": subscription(sink), "untrusted": subscription(sink_to(receiver))}
        report = check(relay_of(lab, source.login.url, sinks))
        assert report.has("subscription s", "ok", "answers HEAD")
        assert report.has("subscription untrusted", "error", "certificate.*`ca_file`")
        assert not receiver.requests
        relay = start(lab, source, sink)
        relay.wait_for_log("refused the credentials")
        sink["headers"] = {"Authorization": "Bearer right"}
        operating.reload(relay)
        assert ids(wait_for_ids(receiver, "t", 1)) == ["1"]
        assert not re.search("hunter2|-token", report.text + relay.log_text())


def test_mistakes_in_the_configuration(lab):
    url = f"http://{ports.HOST}:{ports.reserve()}/hunter2"
    mistakes = [
        ({"url": None}, "`url` is missing"),
        ({"url": url.replace("http", "ftp")}, "give one URL such as"),
        ({"url": f"{url} x"}, "write that with %"),
        ({"secret": "hunter2"}, "openssl rand -base64 32"),
        ({"headers": {"Webhook-Id": "hunter2"}}, "remove it"),
        ({"headers": {"x-key": "hunter2\n."}}, "control characters"),
        ({"headers": {"Authorization": "hunter2"}, "user": "u", "password": "hunter2"}, "more than one login"),
    ]
    queues.check_mistakes(lab, {"type": "webhook", "url": url}, mistakes)
