"""The HBase sink against a real HBase and its REST gateway, judged by HBase's own client."""

import json
import re

import pytest

from e2e import adapter
from e2e.changes import CORPUS
from e2e.checking import check, relay_of
from e2e.keyed import DEAD_LETTERS, Real, SharedCodeTests, StoreTests, Target, dead_letters, document, drifted, shop
from harness.front import Reply
from harness.hbase import Hbase
from harness.wait import until

pytestmark = pytest.mark.xdist_group("hbase")


class Document:
    """JSON text, whatever its spaces."""

    def __init__(self, text):
        self.value = document(text)

    def __eq__(self, other):
        return document(other) == self.value


class Tables(Target):
    type = "hbase"

    def create(self, *tables, families=("cf",)):
        for table in tables:
            self.node.create(self.name(table), *families)

    def make_picky(self, _):
        return "REPEAT('x', 1100000)", "KeyValue size too large"

    def cells(self, table):
        return self.node.rows(self.name(table))

    def rows(self, table):
        return {
            key.decode(): {name.removeprefix("cf:"): value for name, value in cells.items()}
            for key, cells in self.cells(table).items()
        }

    def stored_position(self):
        row = self.node.rows("binrelay_positions").get(self.position_id().encode())
        return row and json.loads(row["cf:position"])

    def store_position(self, stored):
        self.node.put("binrelay_positions", self.position_id(), "cf:position", json.dumps(stored), stored["version"])

    def put_row(self, table, key, version):
        self.node.put(self.name(table), key, "cf:a", "0", version)

    def row(self, cells):
        return {name: value for name, value in cells.items() if value is not None}

    def value(self, column, text):
        if text is None or isinstance(text, bytes):
            return text
        if column.kind.endswith("int"):
            return str(int(text)).encode()
        return {"float": Real, "double": Real, "json": Document}.get(column.kind, str.encode)(text)

    def is_write(self, request):
        return request.method in ("PUT", "DELETE") and not re.search("/scanner/|/binrelay_positions/", request.path)

    def without_version(self, request):
        return re.sub(rb"\d{13}", b"", request.path.encode() + request.body)


@pytest.fixture(scope="module")
def node():
    node = Hbase()
    yield node
    node.close()


@pytest.fixture
def target(node):
    return Tables(node)


def java_type(column, text):
    """What Canal's adapter passes to `Bytes.toBytes`."""
    widths = {"t": 0, "b": 0, "s": 1, "m": 2, "i": 2, "z": 2, "g": 3}
    if column[0] in "df":
        return {"f": "float", "d": "double"}.get(column, "decimal")
    width = widths[column[0]]
    return ["byte", "short", "int", "long", "decimal"][width + (int(text) >= 1 << (8 << width) - 1)]


@pytest.mark.full
@pytest.mark.every_driver
class TestHbaseSharedCode(SharedCodeTests):
    pass


class TestHbase(StoreTests):
    def test_native_values_are_those_of_bytes(self, lab, target):
        source = lab.server()
        source.sql((CORPUS / "types/case.sql").read_text())
        source.sql("""
            INSERT INTO shop.ints VALUES (3, 127, 255, 5, 32767, 65535, 8388607, 16777215, 2147483647, 4294967295,
                9223372036854775807, 18446744073709551615, 4294967295), (-2, -128, 127, 0, -32768, 32767, -8388608, 0,
                -2147483648, 0, -9223372036854775808, 0, 0), (200, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1);
            DELETE FROM shop.ints WHERE id = 200
        """)
        target.create("ints", "reals")
        subscriptions = target.subscriptions(encoding="native")
        subscriptions["copy"]["tables"] = ["shop.ints", "shop.reals"]
        relay = lab.relay(source, subscriptions)

        def expected(table):
            names = [row[0] for row in source.sql(f"SHOW COLUMNS FROM shop.{table}")]
            rows = {}
            for row in source.sql(f"SELECT {', '.join(f'CAST({it} AS CHAR)' for it in names)} FROM shop.{table}"):
                texts = {name: text for name, text in zip(names, row, strict=True) if text is not None}
                values = target.node.to_bytes([(java_type(name, text), text) for name, text in texts.items()])
                rows[values[0]] = {f"cf:{name}": value for name, value in zip(texts, values, strict=True)}
            return rows

        for table in ("ints", "reals"):
            rows = expected(table)
            until(lambda table=table, rows=rows: target.cells(table) == rows, f"the rows of {table}")
        # Such keys are not UTF-8.
        source.sql("SET binlog_row_image = MINIMAL; UPDATE shop.ints SET id = -129, t = NULL WHERE id = -2")
        rows = expected("ints")
        until(lambda: target.cells("ints") == rows, "the new key")
        source.sql("ALTER TABLE shop.ints MODIFY id BIGINT")
        relay.wait_for_log("has stopped: .*changes the key of shop.ints")

    def test_families_types_and_padded_keys(self, lab, target):
        source = lab.server()
        source.sql("""
            CREATE DATABASE shop; CREATE TABLE shop.t (id INT PRIMARY KEY, a INT, b VARCHAR(20), c DATETIME(3), d BOOL);
            INSERT INTO shop.t VALUES (7, 300, 'x', '1970-01-01 01:00:00.5', 1), (8, 70000, 'y', NULL, 0)
        """)
        target.create("t", families=("cf", "more", "theirs"))
        target.node.put(target.name("t"), "0007", "theirs:note", "stays")
        types = {"a": "short", "c": "date", "d": "boolean"}
        mapping = {"table": "shop.t", "columns": {"b": "more:Bee"}, "types": types, "key_width": 4}
        subscriptions = target.subscriptions(mapping=[mapping], upper_case=True, **DEAD_LETTERS)
        subscriptions["copy"]["time_zone"] = "+01:00"
        relay = lab.relay(source, subscriptions)
        a, c, d = target.node.to_bytes([("short", "300"), ("long", "500"), ("boolean", "true")])
        row = {"cf:ID": b"7", "cf:A": a, "more:Bee": b"x", "cf:C": c, "cf:D": d, "theirs:note": b"stays"}
        until(lambda: target.cells("t") == {b"0007": row}, "the row")
        assert dead_letters(relay, 1)[0]["message"] == "`a` has a value that does not fit into a short"
        source.sql("DELETE FROM shop.t")
        until(lambda: target.cells("t") == {b"0007": {"theirs:note": b"stays"}}, "the deletion")

    def test_a_missing_table_is_waited_for(self, lab, target):
        source = lab.server()
        source.sql("CREATE DATABASE shop; CREATE TABLE shop.t (id INT PRIMARY KEY); INSERT INTO shop.t VALUES (1)")
        relay = lab.relay(source, target.subscriptions(**DEAD_LETTERS))
        relay.wait_for_log(f"HBase has no table {target.name('t')}; .*; retrying")
        target.create("t")
        target.assert_same(source)
        relay.stop()
        relay.config["subscription"] = target.subscriptions(family="other")
        assert check(relay).has("subscription copy", "error", "has no column family other")

    def test_an_older_gateway_deletes_no_wrong_row(self, lab, target, front):
        source = shop(lab, target, "(-1, 1, 'x'), (2, 2, 'y')")
        relay = lab.relay(source, target.subscriptions(url=front.url, encoding="native"))
        until(lambda: len(target.cells("t")) == 2, "both rows")

        def ignore_the_header(request):
            request.headers.pop("encoding", None)
            return front.forward(request)

        front.handle = ignore_the_header
        source.sql("DELETE FROM shop.t WHERE id = -1")
        relay.wait_for_log("cannot address a row .*; retrying")
        front.handle = front.forward
        until(lambda: list(target.cells("t")) == [b"\0\0\0\2"], "the deletion")

    def test_a_failed_scan_is_not_taken_for_an_empty_table(self, lab, target, front):
        source = shop(lab, target, "(1, 1, 'x'), (2, 2, 'y'), (3, 3, 'z')")
        failing = {"/scanner/": Reply(204)}

        def fail_scans(request):
            reply = next((it for part, it in failing.items() if part in request.path), None)
            return reply if reply and request.method == "GET" else front.forward(request)

        front.handle = fail_scans
        relay = lab.relay(source, target.subscriptions(url=front.url, encoding="native"))
        until(lambda: len(target.cells("t")) == 3, "the rows")
        source.sql("""
            USE shop; DELETE FROM t WHERE id = 1; UPDATE t SET b = NULL WHERE id = 2;
            SET binlog_row_image = MINIMAL; UPDATE t SET id = 4 WHERE id = 3; INSERT INTO t VALUES (5, NULL, NULL)
        """)
        until(lambda: b"\0\0\0\5" in target.cells("t"), "the last row")
        expected = {2: {"cf:id", "cf:a"}, 4: {"cf:id", "cf:a", "cf:b"}, 5: {"cf:id"}}
        until(lambda: {key[3]: set(it) for key, it in target.cells("t").items()} == expected, "the deletions")
        source.sql("TRUNCATE shop.t")
        relay.wait_for_log("has stopped: .*removes all rows of shop.t")
        relay.config["subscription"]["copy"]["sink"]["on_truncate"] = "delete"
        relay.restart()
        relay.wait_for_log("still has rows.*; retrying")
        failing["*"] = Reply(403)
        assert "some may be left" in until(lambda: drifted(relay), "the mark")["shop.t"]

    def test_check_tries_types(self, lab, target):
        source = shop(lab, target)
        mapping = {"table": "shop.t", "types": {"a": "date", "b": "long", "c": "int"}}
        report = check(relay_of(lab, source.login.url, target.subscriptions(mapping=[mapping])))
        assert report.has("subscription copy", "error", "the int column `a` of shop.t")
        assert report.has("subscription copy", "warning", "`types` .*`c`, which the table lacks")
        assert "`b`" not in report.text

    def test_an_imported_mapping(self, lab, target):
        source = shop(lab, target)
        target.create("people", families=("CF", "x"))
        mapping = f"""hbaseMapping:
          mode: NATIVE
          database: shop
          table: t
          hbaseTable: {target.name("people")}
          columns: {{id: "ROWKEY LEN:5", a: x:age$LONG}}
          excludeColumns: [b]
        """
        relay = adapter.imported_relay(lab, source, "{name: hbase}", "hbase", mapping)
        relay.config["subscription"]["example-hbase"]["sink"]["url"] = target.node.url
        source.sql("INSERT INTO shop.t VALUES (2, 30, 'secret')")
        relay.start()
        key, age = target.node.to_bytes([("int", "2"), ("long", "30")])
        assert until(lambda: target.cells("people"), "a row") == {b"00002": {"CF:ID": key, "x:AGE": age}}
