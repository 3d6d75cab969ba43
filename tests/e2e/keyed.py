"""The tests that the Elasticsearch and HBase sinks both pass. Each sink's module gives the `target` fixture."""

import hashlib
import json
import shutil
import threading
import time
import uuid
from decimal import Decimal

import pytest

from e2e import definitions
from e2e.changes import CORPUS
from e2e.checking import check, relay_of
from e2e.test_failover import QUICKLY, Pair
from harness import certificate, monitoring, process, tools
from harness.front import Front, Reply
from harness.matrix import matrix
from harness.relay import DRIVERS, binary
from harness.wait import until

SHOP = "CREATE DATABASE shop; CREATE TABLE shop.t (id INT PRIMARY KEY, a INT, b VARCHAR(20))"
DEAD_LETTERS = {"on_refused_row": "dead-letter", "dead_letter_file": "refused.jsonl"}
BENCH = {"tables": 2, "table_size": 200}

_BINARY = ("blob", "binary", "point", "geometry")


class Target:
    """A place of its own on a server. Subclasses say what the server should hold for the text of a SELECT."""

    def __init__(self, node):
        self.node = node
        self.prefix = f"t{uuid.uuid4().hex[:8]}"

    def sink(self, **settings):
        return {"type": self.type, "url": self.node.url, "target": f"{self.prefix}.{{table}}", **settings}

    def subscriptions(self, **settings):
        return {"copy": {"start": "earliest", "sink": self.sink(**settings)}}

    def position(self):
        stored = self.stored_position()
        return stored and (stored["checkpoint"]["file"], stored["checkpoint"]["offset"])

    def position_id(self):
        digest = hashlib.sha256(f"{self.prefix}.{{table}}".encode()).hexdigest()
        return f"{digest[:16]}-copy"

    def name(self, table):
        return f"{self.prefix}.{table}"

    def expected(self, source, table, key=("id",), names=None):
        def expression(column):
            if column.kind == "bit":
                return f"CAST(`{column.name}` + 0 AS CHAR)"
            form = "BINARY" if column.kind.endswith(_BINARY) else "CHAR CHARACTER SET utf8mb4"
            return f"CAST(`{column.name}` AS {form})"

        with source.root.connect() as connection:
            columns = definitions.of_server(connection)[table]
        found = {}
        for values in source.sql(
            f"SET time_zone = '+00:00'; SELECT {', '.join(map(expression, columns))} FROM {table}"
        ):
            row = dict(zip(columns, values, strict=True))
            texts = {column.name: value for column, value in row.items()}
            parts = [texts[name].replace("\\", "\\\\").replace("|", "\\|") if key[1:] else texts[name] for name in key]
            cells = {(names or {}).get(it.name, it.name): self.value(it, value) for it, value in row.items()}
            found["|".join(parts)] = self.row(cells)
        return found

    def assert_same(self, source, table="shop.t", **options):
        """Waits until the target holds exactly what SELECT gives."""
        expected, name = self.expected(source, table, **options), table.split(".")[1]
        try:
            until(lambda: self.rows(name) == expected, f"the rows of {table}")
        except TimeoutError:
            assert self.rows(name) == expected


class Real:
    """A float from SELECT, which prints six digits of a FLOAT."""

    def __init__(self, text):
        self.number = float(text)

    def __eq__(self, other):
        return other is not None and float(other) == pytest.approx(self.number, rel=1e-6, abs=0)

    def __repr__(self):
        return f"Real({self.number})"


def document(text):
    return json.loads(text, parse_float=Decimal)


def shop(lab, target, rows="", version="8.4"):
    source = lab.server(version)
    source.sql(SHOP + (f"; INSERT INTO shop.t VALUES {rows}" if rows else ""))
    target.create("t")
    return source


def dead_letters(relay, count):
    path = relay.directory / "refused.jsonl"
    until(lambda: path.exists() and path.read_text().count("\n") >= count, f"{count} dead letters")
    assert path.stat().st_mode & 0o077 == 0
    return [json.loads(line) for line in path.read_text().splitlines()]


def steer(relay, verb, *arguments):
    return process.run([binary(), verb, "-c", relay.config_file, "copy", *arguments])


def cursor_file(relay):
    return relay.data / "sources/main/cursors.state"


def drifted(relay):
    """The cause for each table that is marked."""
    return {it["table"]: it["cause"] for it in monitoring.status(relay)["subscriptions"][0]["sink"]["drifted_tables"]}


def lose_data_directory(relay):
    relay.kill()
    shutil.rmtree(relay.data)


def wait_for_position(target, source):
    """Waits until the target says that it has all that the source has logged."""
    end = source.position()
    until(lambda: target.position() == (end.file, end.offset), f"the position {end} in the target")


class Fixtures:
    @pytest.fixture
    def driver(self):
        """These sinks make their requests on a thread of their own, so one test on the other driver is enough."""
        return "io_uring"

    @pytest.fixture
    def front(self, target):
        with Front(target.node.port) as front:
            yield front


class StoreTests(Fixtures):
    """What each sink does in its own way."""

    @pytest.mark.every_driver
    @matrix(["epoll"], driver=DRIVERS)
    def test_target_equals_source_after_load_schema_changes_and_kills(self, lab, target):
        source = lab.server()
        source.sql("CREATE DATABASE bench")
        target.create("sbtest1", "sbtest2")
        process.run(tools.sysbench(source.root, "bench", "prepare", **BENCH))
        relay = lab.relay(source, target.subscriptions())
        load = lab.spawn(tools.sysbench(source.root, "bench", "run", threads=2, rate=50, time=0, **BENCH), "sysbench")
        for change in ("ADD note VARCHAR(9) DEFAULT 'new'", "MODIFY k BIGINT NOT NULL DEFAULT 0", "ADD INDEX (pad)"):
            for _ in range(2):
                seen = target.rows("sbtest1")
                until(lambda seen=seen: target.rows("sbtest1") != seen, "more changes")
            relay.kill()
            source.sql(f"ALTER TABLE bench.sbtest1 {change}")
            relay.start()
        load.kill()
        relay.wait_for_log("the columns of bench.sbtest1 have changed")
        source.sql("UPDATE bench.sbtest1 SET k = k + 1")
        target.assert_same(source, "bench.sbtest1")
        target.assert_same(source, "bench.sbtest2")

    @matrix(["8.4"], version=["5.7", "8.4", "9.6", "mariadb"])
    def test_every_type(self, lab, target, version):
        source = lab.server(version)
        tables = ("ints", "reals", "times", "texts", "bins", "docs")
        target.create(*tables, "twokey")
        source.sql((CORPUS / "types/case.sql").read_text())
        relay = lab.relay(source, target.subscriptions(**DEAD_LETTERS))
        target.assert_same(source, "shop.twokey", key=("a", "b"))
        for table in tables:
            target.assert_same(source, f"shop.{table}")
        letters = dead_letters(relay, 3)
        assert [(it["table"], it["type"]) for it in letters] == [
            ("shop.nokey", it) for it in ("INSERT", "INSERT", "DELETE")
        ]
        assert "has no primary key" in letters[0]["message"]

    def test_a_replay_never_takes_a_row_back(self, lab, target, front):
        source = shop(lab, target, "(1, 0, 'x'), (2, 0, 'x')")
        relay = lab.relay(source, target.subscriptions(url=front.url))
        target.assert_same(source)
        relay.stop()
        old_cursor = cursor_file(relay).read_bytes()
        writes, states, lose_reply = [], [], threading.Event()

        def observe(request):
            reply = front.forward(request)
            if not target.is_write(request):
                return reply
            writes.append(request)
            states.append({key: int(row["a"]) for key, row in target.rows("t").items()})
            return None if lose_reply.is_set() else reply

        def count_up():
            source.sql("UPDATE shop.t SET a = a + 1;" * 50)

        front.handle = observe
        relay.start()
        count_up()
        target.assert_same(source)
        source.sql("DELETE FROM shop.t WHERE id = 2")
        target.assert_same(source)
        relay.kill()
        count_up()
        lose_reply.set()
        relay.start()
        count = len(states)
        until(lambda: len(states) > count + 3, "retries")
        relay.kill()
        # As after a crash long before the cursor was saved.
        cursor_file(relay).write_bytes(old_cursor)
        lose_reply.clear()
        # After a fault the driver resumese change at a time, so the replay is not a single batch.
        front.handle, logged = lambda _: None, len(relay.log_text())
        relay.start()
        relay.wait_for_log("retrying", logged)
        front.handle = observe
        count_up()
        target.assert_same(source)
        assert [it["1"] for it in states] == sorted(it["1"] for it in states)
        assert [len(it) for it in states] == sorted((len(it) for it in states), reverse=True)
        # Requests that timed out may still arrive.
        for request in reversed(writes):
            front.forward(request)
        assert target.rows("t") == target.expected(source, "shop.t")

    def test_partial_images_and_key_changes(self, lab, target, front):
        source = shop(lab, target, "(1, 10, 'one'), (2, 20, 'two'), (3, 30, 'three'), (4, 40, 'four')")
        relay = lab.relay(source, target.subscriptions(url=front.url))
        target.assert_same(source)
        seen = set()

        def lose_each_reply_once(request):
            reply, kind = front.forward(request), target.without_version(request)
            is_new = target.is_write(request) and kind not in seen
            seen.add(kind)
            return None if is_new else reply

        front.handle = lose_each_reply_once
        source.sql("""
            SET binlog_row_image = MINIMAL; USE shop;
            BEGIN;
            UPDATE t SET a = 11 WHERE id = 1; UPDATE t SET b = NULL WHERE id = 2;
            UPDATE t SET id = 5, a = NULL WHERE id = 1; INSERT INTO t VALUES (1, 12, 'anew');
            UPDATE t SET id = 6 WHERE id = 3; UPDATE t SET id = 3 WHERE id = 2; DELETE FROM t WHERE id = 4;
            COMMIT
        """)
        target.assert_same(source)
        assert "retrying" in relay.log_text()

    def test_rows_that_come_and_go_at_once(self, lab, target):
        source = shop(lab, target, "(1, 1, 'old'), (2, 2, 'old')")
        lab.relay(source, target.subscriptions())
        target.assert_same(source)
        source.sql("""
            USE shop; BEGIN; DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (1, NULL, 'new'), (3, 3, 'brief');
            DELETE FROM t WHERE id = 3; UPDATE t SET b = NULL WHERE id = 2; UPDATE t SET a = 9 WHERE id = 2; COMMIT
        """)
        target.assert_same(source)
        source.sql(
            "".join(f"DELETE FROM shop.t WHERE id = 1; INSERT INTO shop.t VALUES (1, {it}, '');" for it in range(99))
        )
        source.sql("UPDATE shop.t SET id = id + 10")
        target.assert_same(source)

    def test_keys_stay_apart_and_stay_text(self, lab, target):
        source = lab.server()
        source.sql("""
            CREATE DATABASE shop COLLATE utf8mb4_bin; USE shop;
            CREATE TABLE pairs (a VARCHAR(9), b VARCHAR(9), PRIMARY KEY (a, b));
            CREATE TABLE words (id VARCHAR(20) PRIMARY KEY, `x,"y":z/*` INT)
        """)
        target.create("pairs", "words")
        words = ["a", "a*", "a,b", "schema", "scanner", "multiget", "..", "a/b", "%41", "A", 'é +"\n', "x?y#z", "\\"]
        with source.root.connect() as connection, connection.cursor() as cursor:
            pairs = [("a|b", "c"), ("a", "b|c"), ("a\\", "|c"), ("a\\|", "c"), ("", "")]
            cursor.executemany("INSERT INTO shop.pairs VALUES (%s, %s)", pairs)
            cursor.executemany("INSERT INTO shop.words VALUES (%s, 1)", [(it,) for it in words])
            connection.commit()
        lab.relay(source, target.subscriptions())
        target.assert_same(source, "shop.pairs", key=("a", "b"))
        target.assert_same(source, "shop.words")
        assert (len(target.rows("pairs")), len(target.rows("words"))) == (len(pairs), len(words))
        source.sql("""DELETE FROM shop.words WHERE id NOT IN ('a', 'A'); UPDATE shop.words SET `x,"y":z/*` = NULL""")
        target.assert_same(source, "shop.words")

    def test_statements_that_remove_rows(self, lab, target):
        source = shop(lab, target, ",".join(f"({it}, 1, 'x')" for it in range(20)))
        relay = lab.relay(source, target.subscriptions())
        sink = relay.config["subscription"]["copy"]["sink"]
        relay.config["subscription"]["copy"]["exclude"] = r"shop\._.*"

        def go_on(choice):
            relay.stop()
            sink["on_truncate"] = choice
            relay.start()

        source.sql("DROP TABLE IF EXISTS shop.never; TRUNCATE shop.t; INSERT INTO shop.t VALUES (1, 2, 'after')")
        relay.wait_for_log(r"has stopped: binlog.\d+, offset \d+: a statement removes all rows of shop.t")
        assert len(target.rows("t")) == 20
        relay.stop()
        old_cursor = cursor_file(relay).read_bytes()
        sink["on_truncate"] = "delete"
        relay.start()
        target.assert_same(source)
        # A TRUNCATE that comes again must not remove the rows that followed it.
        source.sql("INSERT INTO shop.t VALUES (2, 2, 'later')")
        target.assert_same(source)
        relay.kill()
        cursor_file(relay).write_bytes(old_cursor)
        relay.start()
        source.sql("""
            USE shop; CREATE TABLE _t_gho LIKE t; INSERT INTO _t_gho SELECT * FROM t;
            RENAME TABLE t TO _t_del, _t_gho TO t; DROP TABLE _t_del; ALTER TABLE t MODIFY id BIGINT;
            INSERT INTO t VALUES (3, 2, 'swapped')
        """)
        target.assert_same(source)
        for statement, verb in [
            ("ALTER TABLE shop.t DROP PRIMARY KEY, ADD PRIMARY KEY (id, a)", "changes the key of"),
            ("ALTER TABLE shop.t PARTITION BY HASH (id); ALTER TABLE shop.t TRUNCATE PARTITION p0", "adds or removes"),
            ("RENAME TABLE shop.t TO shop.u, shop.u TO shop.v", "gives another target to"),
        ]:
            source.sql(statement)
            relay.wait_for_log(f"has stopped: .*{verb}.* shop.t")
            go_on("keep")
            relay.wait_for_log(f"{verb}.* shop.t; they stay")
            go_on("delete")
        assert len(target.rows("t")) == 3
        source.sql("RENAME TABLE shop.v TO shop.t; DROP DATABASE shop")
        until(lambda: not target.rows("t"), "an empty target")

    @matrix(["8.4"], version=["5.7", "8.4", "mariadb"])
    def test_a_lost_data_directory_loses_nothing(self, lab, target, front, version):
        source = shop(lab, target, "(1, 1, 'x'), (2, 2, 'y')", version)
        relay = lab.relay(source, target.subscriptions(url=front.url))
        target.assert_same(source)
        wait_for_position(target, source)
        lose_data_directory(relay)
        source.sql("INSERT INTO shop.t VALUES (3, 3, 'z'); DELETE FROM shop.t WHERE id = 2; FLUSH BINARY LOGS")
        # As if the lost host's clock had been an hour ahead.
        stored = target.stored_position()
        stored["version"] += 3_600_000
        target.store_position(stored)
        target.put_row("t", "1", stored["version"] - 1)
        source.sql("UPDATE shop.t SET a = 10 WHERE id = 1")
        del relay.config["subscription"]["copy"]["start"]
        assert check(relay).has("subscription copy", "ok", r"the position, \S+, is kept in")
        # A crash before the target has answered must not make the new cursor count.
        front.handle, logged = lambda _: None, len(relay.log_text())
        relay.start()
        relay.wait_for_log("sink copy: .*; retrying", logged)
        until(cursor_file(relay).exists, "the new cursor")
        relay.kill()
        front.handle = front.forward
        relay.start()
        target.assert_same(source)

        # Now the new log must begin at that position too.
        wait_for_position(target, source)
        lose_data_directory(relay)
        source.sql("UPDATE shop.t SET a = 30 WHERE id = 3; FLUSH BINARY LOGS; INSERT INTO shop.t VALUES (4, 4, '')")
        del relay.config["source"]["main"]["start"]
        relay.start()
        target.assert_same(source)

    def test_an_account_that_may_not_keep_a_position(self, lab, target, front):
        source = shop(lab, target, "(1, 1, 'x')")
        front.handle = lambda request: Reply(403, b"no") if "positions" in request.path else front.forward(request)
        relay = lab.relay(source, target.subscriptions(url=front.url))
        target.assert_same(source)
        relay.wait_for_log("WARN.*starts over at its `start`, since it cannot read a position")
        relay.wait_for_log("WARN.*the position cannot be kept in binrelay.positions")
        assert "retrying" not in relay.log_text()
        assert check(relay).has("subscription copy", "warning", "the position cannot be kept")
        front.handle = front.forward
        wait_for_position(target, source)

    def test_a_snapshot_fills_the_target_and_a_second_one_removes_stale_rows(self, lab, target):
        source = shop(lab, target, ",".join(f"({it}, {it}, 'old')" for it in range(1, 301)))
        source.purge()
        relay = lab.relay(source, {"copy": {"snapshot": "initial", "sink": target.sink()}})
        target.assert_same(source)
        source.sql("""
            SET sql_log_bin = 0; DELETE FROM shop.t WHERE id % 7 = 0; UPDATE shop.t SET a = 0 WHERE id = 1;
            INSERT INTO shop.t VALUES (1000, 0, 'unlogged')
        """)
        assert "copied 259 rows" in steer(relay, "snapshot")
        target.assert_same(source)
        source.sql("INSERT INTO shop.t VALUES (7, 0, 'back')")
        target.assert_same(source)
        assert drifted(relay) == {}

    @pytest.mark.parametrize("on_delete", ["delete", "mark"])
    def test_merged_shards_lose_only_their_own_rows(self, lab, target, on_delete):
        source = shop(lab, target, "(1, 1, 'x'), (2, 2, 'x'), (3, 3, 'x')")
        source.sql("USE shop; CREATE TABLE t2 LIKE t; INSERT INTO t2 SELECT * FROM t; DELETE FROM t WHERE id = 1")
        merged = {"pattern": r"shop\.t.*", "target": target.name("t"), "key": ["shard", "id"]}
        added = {"shard": "{table}", "op": "{operation}"}
        sink = target.subscriptions(mapping=[merged], add_columns=added, on_delete=on_delete, on_truncate="delete")
        relay = lab.relay(source, sink)

        def wait_until_left(*keys):
            def operations():
                rows = target.rows("t").items()
                return {key: "DELETE" in str(row) for key, row in rows}

            gone = {f"{table}|{key}": True for table in ("t", "t2") for key in (1, 2, 3) if on_delete == "mark"}
            until(lambda: operations() == gone | dict.fromkeys(keys, False), f"the rows {keys}")

        wait_until_left("t|2", "t|3", "t2|1", "t2|2", "t2|3")
        source.sql("TRUNCATE shop.t2; INSERT INTO shop.t2 VALUES (2, 0, 'back')")
        wait_until_left("t|2", "t|3", "t2|2")
        source.sql("SET sql_log_bin = 0; DELETE FROM shop.t WHERE id = 2")
        steer(relay, "snapshot", "shop.t")
        wait_until_left("t|3", "t2|2")
        assert drifted(relay) == {}

    def test_refused_rows(self, lab, target):
        source = shop(lab, target)
        source.sql("ALTER TABLE shop.t MODIFY b LONGTEXT")
        bad, words = target.make_picky("t")
        source.sql(f"INSERT INTO shop.t VALUES (1, 1, '1'), (2, 2, {bad}), (3, 3, '3')")
        relay = lab.relay(source, target.subscriptions())
        stop = rf'stopped: binlog.000001, offset \d+: the row of shop.t with the key ."id":2. was refused: .*{words}'
        relay.wait_for_log(stop)
        source.sql("INSERT INTO shop.t VALUES (4, 4, '4')")
        relay.stop()
        assert target.rows("t").keys() - {"3"} == {"1"}
        relay.config["subscription"] = target.subscriptions(**DEAD_LETTERS)
        relay.start()
        (letter,) = dead_letters(relay, 1)
        assert (letter["table"], letter["key"]) == ("shop.t", {"id": 2})
        assert letter["after"] == {"id": 2, "a": 2, "b": source.value("SELECT b FROM shop.t WHERE id = 2")}
        assert words in letter["message"]
        file, offset = letter["position"].split(":")
        assert source.sql(f"SHOW BINLOG EVENTS IN '{file}' FROM {offset} LIMIT 1")[0][2] == "Write_rows"
        relay.wait_for_log("1 skipped so far")
        source.sql("UPDATE shop.t SET b = '2' WHERE id = 2")
        target.assert_same(source)


class SharedCodeTests(Fixtures):
    """What both sinks do with the same code, so that a plain run tests it on one."""

    def test_mappings(self, lab, target):
        source = lab.server()
        source.sql("""
            CREATE DATABASE shop; USE shop; CREATE TABLE t_1 (id INT, a INT, b INT); CREATE TABLE t_2 LIKE t_1;
            INSERT INTO t_1 VALUES (1, 2, 3); INSERT INTO t_2 VALUES (4, 5, 6);
            ALTER TABLE t_2 RENAME COLUMN a TO c; INSERT INTO t_2 VALUES (7, 8, 9)
        """)
        target.create("all")
        mapping = {"pattern": r"shop\.t_\d", "target": target.name("all"), "key": ["id"], "columns": {"a": "alpha"}}
        sink = {"mapping": [mapping | {"only_listed_columns": True}], "on_truncate": "delete"}
        relay = lab.relay(source, target.subscriptions(**sink))
        until(lambda: len(target.rows("all")) == 3, "three rows")
        relay.wait_for_log("shop.t_1, shop.t_2 are merged into")
        source.sql("TRUNCATE shop.t_1")
        relay.wait_for_log("has stopped: .*removes all rows of shop.t_1.*other tables may share it")
        found = {key: {name: int(it) for name, it in row.items()} for key, row in target.rows("all").items()}
        assert found == {"1": {"alpha": 2}, "4": {"alpha": 5}, "7": {"alpha": 8}}

    def test_the_position_is_saved_seldom_and_never_ahead(self, lab, target, front):
        source = shop(lab, target, "(1, 0, 'x')")
        relay = lab.relay(source, target.subscriptions(url=front.url))
        wait_for_position(target, source)
        saves, began = [], time.monotonic()

        def count_saves(request):
            saves.extend([request] if request.method == "PUT" and "positions" in request.path else [])
            return front.forward(request)

        front.handle = count_saves
        for _ in range(20):
            source.sql("UPDATE shop.t SET a = a + 1")
            target.assert_same(source)
        wait_for_position(target, source)
        assert len(saves) <= 3 + time.monotonic() - began

        end = target.position()
        front.handle = lambda request: None if target.is_write(request) else front.forward(request)
        source.sql("UPDATE shop.t SET a = 100")
        relay.wait_for_log("retrying")
        relay.stop()
        assert target.position() == end
        logged = len(relay.log_text())
        relay.start()
        relay.wait_for_log("retrying", logged)
        assert target.position() == end
        logged = len(relay.log_text())
        steer(relay, "seek", "earliest")
        relay.wait_for_log("retrying", logged)
        until(lambda: target.position() < end, "an earlier position")
        front.handle = front.forward
        target.assert_same(source)
        # A save that arrives late changes nothing.
        wait_for_position(target, source)
        front.forward(saves[0])
        assert target.position() > end

    def test_a_position_that_the_log_needs_is_waited_at_until_a_seek(self, lab, target):
        source = shop(lab, target, "(1, 1, 'x')")
        relay = lab.relay(source, target.subscriptions())
        wait_for_position(target, source)
        lose_data_directory(relay)
        source.sql("UPDATE shop.t SET a = 2; FLUSH BINARY LOGS")
        until(lambda: source.sql("PURGE BINARY LOGS TO 'binlog.000002'") or len(source.binlogs()) == 1, "the purge")
        source.sql("INSERT INTO shop.t VALUES (2, 2, 'y')")
        relay.start()
        relay.wait_for_log("the target's position, binlog.000001:.* is not in the log")
        assert list(target.rows("t")) == ["1"]
        steer(relay, "seek", "earliest")
        until(lambda: "2" in target.rows("t"), "the row after the seek")
        wait_for_position(target, source)

    def test_check_tries_mappings_against_the_columns(self, lab, target):
        source = shop(lab, target)
        source.sql("CREATE TABLE shop.u LIKE shop.t; CREATE TABLE shop.log (line TEXT)")
        target.create("u", "log")

        def one(tables=("shop.t",), hide=None, **mapping):
            rules = {"exclude_columns": {"shop.t": [hide]}} if hide else {}
            return {"tables": list(tables), **rules, "sink": target.sink(mapping=[{"table": "shop.t", **mapping}])}

        cases = {
            "key": (one(key=["sku"]), "error", "`key` in the mapping of shop.t .*`sku`, which the table lacks"),
            "hidden-key": (one(key=["A"], hide="a"), "error", "`A`, which the subscription excludes"),
            "hidden-id": (one(hide="id"), "error", "the rows of shop.t are refused"),
            "column": (one(columns={"c": "x"}), "warning", "`columns` .*`c`, which the table lacks"),
            "twice": (one(columns={"a": "b"}), "error", "two columns of shop.t would be written as `b`"),
            "keyless": (one(["shop.log"]), "error", "the rows of shop.log are refused"),
            "unused": (one(["shop.u"]), "warning", "the mapping of shop.t is used by none"),
            "merged": (one(["shop.t", "shop.u"], target=target.name("u")), "warning", "shop.t, shop.u are merged"),
        }
        subscriptions = {name: it[0] for name, it in cases.items()} | {"right": one(key=["ID"], columns={"A": "x"})}
        report = check(relay_of(lab, source.login.url, subscriptions))
        for name, (_, severity, words) in cases.items():
            assert report.has(f"subscription {name}", severity, words), name
        assert all(it == "ok" or "are missing" in text for it, text in report.findings["subscription right"])

    @matrix(["8.4"], version=["8.0", "8.4", "mariadb"])
    def test_tables_that_may_have_drifted_are_marked(self, lab, target, version):
        marked = {
            "truncated": ("TRUNCATE {}", "removes all rows"),
            "dropped": ("DROP TABLE {}", "removes all rows"),
            "swapped": ("RENAME TABLE {0} TO outside_old, outside TO {0}", "removes all rows"),
            "partitioned": ("ALTER TABLE {0} PARTITION BY HASH (id); ALTER TABLE {0} TRUNCATE PARTITION p0", "removes"),
            "rekeyed": ("ALTER TABLE {} DROP PRIMARY KEY, ADD PRIMARY KEY (id, a)", "changes the key"),
            "filled": ("ALTER TABLE {} ADD tier VARCHAR(9) NOT NULL DEFAULT 'basic'", "new column `tier`"),
            "rounded": ("ALTER TABLE {} MODIFY d DECIMAL(5, 1)", "values of `d`"),
            "relabelled": ("ALTER TABLE {} RENAME COLUMN a TO b", "renamed to `b`"),
            "child": (
                "ALTER TABLE {} ADD FOREIGN KEY (a) REFERENCES parent (id) ON DELETE CASCADE; DELETE FROM parent",
                "cascades from shop.parent",
            ),
        }
        harmless = {
            "parent": "ALTER TABLE {} ADD note TEXT, ADD INDEX (a), MODIFY a BIGINT",
            "hidden": "ALTER TABLE {} ADD secret INT NOT NULL DEFAULT 1",
            "unlisted": "ALTER TABLE {} ADD more INT NOT NULL DEFAULT 1, RENAME COLUMN a TO b",
            "moved": "RENAME TABLE {0} TO {0}_2",
            "last": "INSERT INTO {} VALUES (2, 2, 2)",
        }
        source = lab.server(version)
        source.sql("CREATE DATABASE shop")
        target.create(*marked, *harmless)
        for table in [*marked, *harmless, "outside", "outside_2"]:
            source.sql(f"CREATE TABLE shop.{table} (id INT PRIMARY KEY, a INT NOT NULL, d DECIMAL(5, 2))")
            source.sql(f"INSERT INTO shop.{table} VALUES (1, 1, 1.25)")
        source.sql("CREATE TABLE shop.vacant (id INT PRIMARY KEY); ALTER TABLE shop.vacant ADD a INT NOT NULL")
        source.sql("TRUNCATE shop.vacant; RENAME TABLE shop.outside_2 TO shop.arrived")
        for table, statement in ({name: it[0] for name, it in marked.items()} | harmless).items():
            source.sql(f"USE shop; {statement.format(table)}")
        mappings = [
            {"table": "shop.unlisted", "columns": ["a"], "only_listed_columns": True},
            {"pattern": r"shop\.moved.*", "target": target.name("moved")},
        ]
        subscriptions = target.subscriptions(on_truncate="keep", mapping=mappings)
        subscriptions["copy"] |= {"exclude": r"shop\.outside.*", "exclude_columns": {"shop.hidden": ["secret"]}}
        relay = lab.relay(source, subscriptions)
        target.assert_same(source, "shop.last")
        causes = drifted(relay)
        expected = {name: it[1] for name, it in marked.items()} | {"arrived": "has the rows of shop.outside_2"}
        assert causes.keys() == {f"shop.{it}" for it in expected}
        for table, words in expected.items():
            assert words in causes[f"shop.{table}"]
        assert monitoring.request(relay.ports["http"], "/healthz")[0] == 503

    def test_a_step_leaves_out_only_the_refused_transaction(self, lab, target):
        source = shop(lab, target)
        source.sql("ALTER TABLE shop.t MODIFY b LONGTEXT")
        bad, _ = target.make_picky("t")
        source.sql(f"""
            USE shop; INSERT INTO t VALUES (1, 1, '1'); INSERT INTO t VALUES (2, 2, '2');
            UPDATE t SET a = 20 WHERE id = 2; UPDATE t SET a = 200, b = {bad} WHERE id = 2;
            UPDATE t SET a = 10 WHERE id = 1; INSERT INTO t VALUES (3, 3, '3')
        """)
        relay = lab.relay(source, target.subscriptions())
        relay.wait_for_log('has stopped: .*{"id":2} was refused')
        assert int(target.rows("t")["2"]["a"]) == 20
        steer(relay, "step")
        source.sql("SET sql_log_bin = 0; UPDATE shop.t SET a = 20, b = '2' WHERE id = 2")
        target.assert_same(source)

    def test_a_seek_back_or_a_new_cursor_writes_everything_again(self, lab, target):
        source = shop(lab, target, "(1, 1, 'x'), (2, 2, 'y')")
        relay = lab.relay(source, target.subscriptions())
        sink = relay.config["subscription"]["copy"]["sink"]
        target.assert_same(source)
        source.sql("UPDATE shop.t SET a = 5 WHERE id = 1; DELETE FROM shop.t WHERE id = 2")
        source.sql("INSERT INTO shop.t VALUES (3, 3, 'z')")
        target.assert_same(source)
        source.sql("UPDATE shop.t SET a = 6 WHERE id = 3")
        target.assert_same(source)

        def have(field):
            return {key: int(row.get(field, 0)) for key, row in target.rows("t").items()} == {"1": 5, "3": 6}

        sink["mapping"] = [{"table": "shop.t", "columns": {"a": "second"}}]
        relay.restart()
        relay.wait_for_log("delivering(?s:.*)stopping(?s:.*)delivering")
        assert have("a")
        steer(relay, "seek", "earliest")
        until(lambda: have("second"), "the rows under the new mapping")
        relay.stop()
        cursor_file(relay).unlink()
        sink["mapping"] = [{"table": "shop.t", "columns": {"a": "third"}}]
        relay.start()
        until(lambda: have("third"), "the rows of a new cursor")

    def test_a_silent_target_delays_nobody(self, lab, target, front):
        source = shop(lab, target, "(1, 1, 'x')")
        target.create("other")
        is_asked, may_answer = threading.Event(), threading.Event()

        def stall(request):
            is_asked.set()
            may_answer.wait()
            return Reply(200, b"<html>not JSON")

        front.handle = stall
        subscriptions = target.subscriptions(url=front.url, timeout="1 hour")
        subscriptions["other"] = {"start": "earliest", "sink": target.sink(target=target.name("other"))}
        try:
            relay = lab.relay(source, subscriptions)
            until(lambda: is_asked.is_set() and target.rows("other"), "the other sink")
            relay.stop()
            subscriptions["copy"]["sink"]["timeout"] = "200 ms"
            relay.start()
            relay.wait_for_log("sink copy: cannot use .*timeout.*; retrying")
        finally:
            may_answer.set()
        relay.wait_for_log("sink copy: the reply of .* is not understood")
        relay.stop()
        subscriptions["copy"]["sink"] = target.sink(url=[front.url, target.node.url])
        relay.start()
        target.assert_same(source)

    def test_https_login_and_check(self, lab, target):
        source = shop(lab, target, "(1, 1, 'x')")
        authority = certificate.create(lab.directory, "authority")
        methods = set()
        with Front(target.node.port, certificate.create(lab.directory, "localhost", authority)) as front:

            def guard(request):
                methods.add(request.method)
                # writer:p@ss/word
                is_known = request.headers.get("authorization") == "Basic d3JpdGVyOnBAc3Mvd29yZA=="
                return front.forward(request) if is_known else Reply(401)

            front.handle = guard
            relay = relay_of(lab, source.login.url, target.subscriptions(url=front.url), start="earliest")
            sink = relay.config["subscription"]["copy"]["sink"]
            sink |= {"user": "writer", "password": "wrong-secret"}
            stranger = certificate.create(lab.directory, "stranger")[0]
            for ca_file, problem in [(stranger, "ca_file"), (authority[0], "refused the credentials")]:
                sink["ca_file"] = str(ca_file)
                report = check(relay)
                assert report.has("subscription copy", "error", problem)
                assert "wrong-secret" not in report.text
            del sink["user"], sink["password"]
            sink["url"] = front.url.replace("//", "//writer:p%40ss%2Fword@")
            assert check(relay).code == 0
            assert methods == {"GET"}
            relay.start()
            target.assert_same(source)
            assert "word" not in relay.log_text()

    @matrix([], version=["8.4"])
    def test_failover(self, lab, target, version):
        pair = Pair(lab, version)
        source, standby = pair.source, pair.standby
        target.create("t")
        source.sql("CREATE TABLE shop.t (id INT PRIMARY KEY, a INT); INSERT INTO shop.t VALUES (1, 0), (2, 0)")
        source.sql("FLUSH LOCAL BINARY LOGS; UPDATE shop.t SET a = a + 1;" * 5)
        subscriptions = target.subscriptions()
        subscriptions["copy"]["tables"] = ["shop.t"]
        lab.relay(source, subscriptions, standby=[standby.login.url], **QUICKLY)
        target.assert_same(source)
        pair.link.wait_for(source)
        source.kill()
        pair.promote()
        # These have lower positions than the changes before them.
        standby.sql("UPDATE shop.t SET a = 100 WHERE id = 1; DELETE FROM shop.t WHERE id = 2")
        target.assert_same(standby)
