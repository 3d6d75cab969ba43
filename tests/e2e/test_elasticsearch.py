"""The Elasticsearch sink against a real OpenSearch, judged by its searches and by SELECT on the source."""

import base64
import datetime
import json
import re

import pytest

from e2e import adapter, operating
from e2e.checking import check, relay_of
from e2e.keyed import (
    DEAD_LETTERS,
    Real,
    SharedCodeTests,
    StoreTests,
    Target,
    dead_letters,
    document,
    drifted,
    lose_data_directory,
    shop,
    wait_for_position,
)
from harness.front import Reply
from harness.opensearch import OpenSearch
from harness.wait import until

pytestmark = pytest.mark.xdist_group("opensearch")


class Indices(Target):
    type = "elasticsearch"

    def create(self, *tables):
        # The corpus has scalars and objects in one JSON column, which no field can index.
        if "docs" in tables:
            self.declare("docs", j={"type": "object", "enabled": False})

    def declare(self, table, **fields):
        self.node.call("PUT", f"/{self.name(table)}", {"mappings": {"properties": fields}})

    def make_picky(self, table):
        self.declare(table, b={"type": "integer"})
        return "'no number'", "mapper_parsing_exception"

    def rows(self, table):
        return self.node.documents(self.name(table))

    def stored_position(self):
        return self.node.ask("GET", f"/binrelay-positions/_doc/{self.position_id()}")[1].get("_source")

    def store_position(self, stored):
        self._put(f"/binrelay-positions/_doc/{self.position_id()}", stored, stored["version"])

    def put_row(self, table, key, version):
        self._put(f"/{self.name(table)}/_doc/{key}", {"a": 0}, version)

    def _put(self, path, body, version):
        self.node.call("PUT", f"{path}?version={version}&version_type=external", body)

    def row(self, cells):
        return cells

    def value(self, column, text):
        if text is None:
            return None
        if isinstance(text, bytes):
            return base64.b64encode(text).decode()
        if column.kind in ("date", "datetime", "timestamp"):
            try:
                datetime.date.fromisoformat(text[:10])
            except ValueError:
                return None
            return text if column.kind == "date" else text.replace(" ", "T") + "Z"
        if column.kind.endswith("int") or column.kind in ("bit", "year"):
            return int(text)
        # MariaDB calls its JSON columns longtext.
        if column.kind == "json" or column.name == "j":
            return document(text)
        return Real(text) if column.kind in ("float", "double") else text

    def is_write(self, request):
        return request.path.startswith("/_bulk")

    def without_version(self, request):
        return re.sub(rb'"version":\d+', b"", request.body)


@pytest.fixture(scope="module")
def node():
    node = OpenSearch()
    yield node
    node.close()


@pytest.fixture
def target(node):
    node.start()
    target = Indices(node)
    yield target
    node.call("DELETE", f"/{target.prefix}*")


class TestElasticsearch(StoreTests, SharedCodeTests):
    def test_verify_finds_and_repairs_differences(self, lab, target):
        source = shop(lab, target, ",".join(f"({it}, {it}, 'text')" for it in range(1, 1500)))
        relay = lab.relay(source, target.subscriptions())
        assert "1499 rows, equal" in operating.command(relay, "verify", "copy")
        index = f"/{target.name('t')}/_doc"
        target.node.ask("PUT", f"{index}/1", {"id": 1, "a": 1, "b": "TEXT"})
        target.node.ask("DELETE", f"{index}/2")
        target.put_row("t", 9999, 1)

        outcome = operating.attempt(relay, "verify", "copy")
        found = sorted(line.split() for line in outcome.stdout.splitlines()[:-1])
        name = target.name("t")
        assert found == [["changed", name, "1", "(b)"], ["extra", name, "9999"], ["missing", name, "2"]]
        assert outcome.returncode == 1
        operating.command(relay, "verify", "copy", "--repair")
        target.assert_same(source)

    def test_fields_can_be_searched(self, lab, target):
        source = lab.server()
        source.sql("""
            CREATE DATABASE shop; SET time_zone = '+08:00';
            CREATE TABLE shop.t (id BINARY(2) PRIMARY KEY, u BIGINT UNSIGNED, d DECIMAL(30, 10), s TEXT, j JSON, o TEXT,
                dt DATETIME(3), ts TIMESTAMP);
            INSERT INTO shop.t VALUES
                (0x01, 1, 1, '2024-01-01', '{"k": {"n": 1}}', '{"p":\\n1}',
                    '2024-01-01 08:00:00', '2024-01-01 08:00:00'),
                (0xff02, 18446744073709551615, 12345678901234567890.0123456789, 'no date',
                    '{"k": {"n": 2}}', '{"p": 2}', NULL, NULL);
            SET binlog_row_image = MINIMAL; UPDATE shop.t SET s = 'some words' WHERE id = 0xff02
        """)
        subscriptions = target.subscriptions(mapping=[{"table": "shop.t", "json_columns": ["o"]}])
        subscriptions["copy"]["time_zone"] = "Asia/Shanghai"
        lab.relay(source, subscriptions)
        until(lambda: target.rows("t").get("ff02", {}).get("s") == "some words", "the update")
        assert target.rows("t")["ff02"]["d"] == "12345678901234567890.0123456789"
        assert target.rows("t")["0100"]["dt"] == "2024-01-01T08:00:00.000+08:00"
        for query, key in [
            ({"term": {"u": 2**64 - 1}}, "ff02"),
            ({"range": {"d": {"gt": 2}}}, "ff02"),
            ({"match": {"s": "words"}}, "ff02"),
            ({"term": {"j.k.n": 1}}, "0100"),
            ({"term": {"o.p": 1}}, "0100"),
            ({"term": {"dt": "2024-01-01T00:00:00Z"}}, "0100"),
            ({"term": {"ts": "2024-01-01T00:00:00Z"}}, "0100"),
        ]:
            hits = target.node.call("POST", f"/{target.name('t')}/_search", {"query": query})["hits"]["hits"]
            assert [hit["_id"] for hit in hits] == [key], query

    def test_a_busy_server(self, lab, target, front):
        source = shop(lab, target, ",".join(f"({it}, 0, 'x')" for it in range(16)))
        source.sql("UPDATE shop.t SET a = a + 1;" * 3 + "DELETE FROM shop.t WHERE id = 0")
        counts = []

        def take_every_other_item(request):
            if not target.is_write(request):
                return front.forward(request)
            items = re.findall(rb'\{"delete".*\n|\{"index".*\n.*\n', request.body)
            counts.append(len(items))
            if len(counts) == 1:
                return Reply(429, b"busy")
            request.body = b"".join(items[::-2][::-1])
            done = iter(json.loads(front.forward(request).body)["items"])
            busy = {"index": {"status": 429, "error": {"type": "rejected_execution_exception", "reason": "full"}}}
            results = [next(done) if (len(items) - at) % 2 else busy for at in range(len(items))]
            return Reply(200, json.dumps({"items": results}).encode())

        front.handle = take_every_other_item
        relay = lab.relay(source, target.subscriptions(url=front.url))
        target.assert_same(source)
        assert counts[1:3] == [counts[0], counts[0] // 2]
        assert "retrying" not in relay.log_text()

    def test_a_blocked_index_is_retried_and_refuses_no_row(self, lab, target):
        source = shop(lab, target, "(1, 1, 'x')")
        relay = lab.relay(source, target.subscriptions(**DEAD_LETTERS))
        target.assert_same(source)
        index = f"/{target.name('t')}"
        for (method, path, body), fix, words in [
            (("PUT", "/_settings", {"blocks.write": True}), ("PUT", "/_settings", {"blocks.write": False}), "block"),
            (("POST", "/_close", None), ("POST", "/_open", None), "index_closed"),
        ]:
            target.node.call(method, index + path, body)
            source.sql("UPDATE shop.t SET a = a + 1")
            relay.wait_for_log(f"{words}.*; retrying")
            target.node.call(fix[0], index + fix[1], fix[2])
            target.assert_same(source)
        assert not (relay.directory / "refused.jsonl").exists()

    def test_the_position_is_not_among_the_documents(self, lab, target):
        source = shop(lab, target, "(1, 1, 'x')")
        lab.relay(source, target.subscriptions())
        target.assert_same(source)
        until(target.position, "the position")
        target.node.call("POST", "/binrelay-positions/_refresh")
        assert list(target.node.documents("*")) == ["1"]

    def test_a_new_data_directory_starts_over_only_for_an_emptied_target(self, lab, target):
        source = shop(lab, target, "(1, 1, 'x')")
        relay = lab.relay(source, target.subscriptions())
        wait_for_position(target, source)
        target.put_row("t", "1", 1 << 60)
        lose_data_directory(relay)
        source.sql("INSERT INTO shop.t VALUES (2, 2, 'y')")
        relay.start()
        # Writing the first row again would be a conflict, and stop the sink.
        wait_for_position(target, source)
        assert target.rows("t").keys() == {"1", "2"}
        lose_data_directory(relay)
        target.node.call("DELETE", f"/{target.name('t')}")
        relay.start()
        target.assert_same(source)

    @pytest.mark.parametrize("lists_aliases", [True, pytest.param(False, marks=pytest.mark.full)])
    def test_an_alias_that_gains_indices(self, lab, target, front, lists_aliases):
        source = shop(lab, target, ",".join(f"({it}, {it}, 'x')" for it in range(1, 8)))
        alias, call = target.name("t"), target.node.call
        call("PUT", f"/{alias}-000001", {"aliases": {alias: {"is_write_index": True}}})
        if not lists_aliases:
            front.handle = lambda request: Reply(403) if "/_alias" in request.path else front.forward(request)
        relay = lab.relay(source, target.subscriptions(url=front.url))

        def assert_same():
            target.assert_same(source)
            count = len(target.rows("t"))
            until(lambda: target.rows("t") and call("GET", f"/{alias}/_count")["count"] == count, "no second copies")

        assert_same()
        call("POST", f"/{alias}/_rollover")
        source.sql("""
            USE shop; DELETE FROM t WHERE id = 1; UPDATE t SET a = 20 WHERE id = 2; SET binlog_row_image = MINIMAL;
            UPDATE t SET a = 30 WHERE id = 3; UPDATE t SET id = 40 WHERE id = 4
        """)
        assert_same()
        # This one never becomes the write index.
        call("PUT", f"/{alias}-copy/_doc/5", {"id": 5})
        call("PUT", f"/{alias}-copy/_alias/{alias}")
        source.sql("DELETE FROM shop.t WHERE id = 5")
        assert_same()
        if lists_aliases:
            assert check(relay).has("subscription copy", "warning", f"the alias {alias} has 3 indices")

        call("PUT", f"/{alias}-000001/_settings", {"blocks.write": True})
        source.sql("INSERT INTO shop.t VALUES (8, 8, 'x')")
        assert_same()
        assert not drifted(relay)
        source.sql("DELETE FROM shop.t WHERE id = 6")
        assert f"may stay in {alias}-000001" in until(lambda: drifted(relay), "the mark")["shop.t"]
        assert "retrying" not in relay.log_text()

    def test_faults_of_the_cluster_refuse_no_row(self, lab, target):
        source = shop(lab, target)
        source.sql("CREATE TABLE shop.u LIKE shop.t")
        alias, call = target.name("t"), target.node.call
        for index in ("a", "b"):
            call("PUT", f"/{alias}-{index}", {"aliases": {alias: {}}})
        relay = lab.relay(source, target.subscriptions(add_fields=False, **DEAD_LETTERS))
        source.sql("INSERT INTO shop.t VALUES (1, 1, 'x')")
        relay.wait_for_log("no write index.*; retrying|skipped")
        assert "skipped" not in relay.log_text()
        assert check(relay).has("subscription copy", "error", "has no write index")
        call("DELETE", f"/{alias}-b")
        target.assert_same(source)
        call("PUT", "/_cluster/settings", {"transient": {"cluster.max_shards_per_node": 1}})
        try:
            source.sql("INSERT INTO shop.u VALUES (1, 1, 'x')")
            relay.wait_for_log("total shards.*; retrying|skipped")
        finally:
            call("PUT", "/_cluster/settings", {"transient": {"cluster.max_shards_per_node": None}})
        assert "skipped" not in relay.log_text()
        target.assert_same(source, "shop.u")

    def test_a_server_without_unsigned_long(self, lab, target, front):
        source = lab.server()
        source.sql("""
            CREATE DATABASE shop; CREATE TABLE shop.t (id BIGINT UNSIGNED PRIMARY KEY, d DECIMAL(5, 2), f DOUBLE);
            INSERT INTO shop.t VALUES (1, 1.5, 2.5)
        """)

        def lack_the_type(request):
            request.body = request.body.replace(b"unsigned_long", b"unknown_long")
            return front.forward(request)

        front.handle = lack_the_type
        relay = lab.relay(source, target.subscriptions(url=front.url))
        target.assert_same(source)
        (index,) = target.node.call("GET", f"/{target.name('t')}/_mapping").values()
        types = {name: it["type"] for name, it in index["mappings"]["properties"].items()}
        assert types == {"id": "long", "d": "double", "f": "double"}
        relay.wait_for_log("has `id` as a long")

    def test_check_tries_the_fields_of_an_index(self, lab, target):
        source = shop(lab, target)
        fields = {"id": {"type": "long"}, "b": {"type": "integer"}}
        target.node.call("PUT", f"/{target.name('t')}", {"mappings": {"dynamic": "strict", "properties": fields}})
        subscriptions = target.subscriptions(mapping=[{"table": "shop.t", "json_columns": ["j"]}])
        report = check(relay_of(lab, source.login.url, subscriptions))
        assert report.has("subscription copy", "error", "has strict mappings without the fields a,")
        assert report.has("subscription copy", "warning", r"every value of shop.t: `b` \(varchar as integer\);")
        assert report.has("subscription copy", "warning", "`json_columns` .*`j`, which the table lacks")

    def test_rows_that_no_request_can_hold(self, lab, target):
        source = lab.server()
        source.sql("""
            CREATE DATABASE shop; CREATE TABLE shop.t (id VARCHAR(600) PRIMARY KEY, b LONGBLOB);
            INSERT INTO shop.t VALUES ('', ''), (REPEAT('k', 513), ''), ('a', ''),
                ('big', REPEAT('x', 1700000)), ('z', '')
        """)
        relay = lab.relay(source, target.subscriptions(**DEAD_LETTERS))
        until(lambda: sorted(target.rows("t")) == ["a", "z"], "the other rows")
        messages = [it["message"] for it in dead_letters(relay, 3)]
        assert all(words in it for words, it in zip(["0 bytes", "513 bytes", "413"], messages, strict=True))

    @pytest.mark.full
    @pytest.mark.every_driver
    def test_a_server_that_restarts(self, lab, target):
        source = shop(lab, target, "(1, 1, 'x')")
        relay = lab.relay(source, target.subscriptions())
        target.assert_same(source)
        target.node.kill()
        source.sql("UPDATE shop.t SET a = 2")
        relay.wait_for_log("cannot use .*; retrying")
        target.node.start()
        target.assert_same(source)

    def test_an_imported_mapping(self, lab, target):
        source = shop(lab, target, "(1, 1, 'before the cursor')")
        outer = f"{{name: es7, hosts: '{target.node.url}', properties: {{mode: rest}}}}"
        mapping = f"esMapping:\n  _index: {target.name('t')}\n  _id: _id\n  sql: select u.id as _id, u.b title from t u"
        relay = adapter.imported_relay(lab, source, outer, "es7", mapping)
        source.sql("INSERT INTO shop.t VALUES (2, 2, 'after it')")
        relay.start()
        assert until(lambda: target.rows("t"), "a document") == {"2": {"title": "after it"}}
