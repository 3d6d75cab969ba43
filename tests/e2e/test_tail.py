"""`binrelay tail` as a command: damaged files, filters, options and live servers."""

import base64
import contextlib
import os
import pty
import re
import signal
import subprocess
import time
from decimal import Decimal

import pymysql
import pytest

from e2e import changes
from e2e.changes import binlogs, flat, rows, run_tail, tail
from harness.endpoint import execute
from harness.matrix import matrix
from harness.programs import MARIADB, VERSIONS
from harness.relay import DRIVERS, binary, environment
from harness.wait import until

TYPES = binlogs("types/canal-mysql-8.4")
TRANSACTIONS = binlogs("transactions/canal-mysql-8.4")
ONE_DRIVER = pytest.mark.parametrize("driver", DRIVERS[:1])


def failure(*arguments):
    done = run_tail(*arguments)
    assert done.returncode == 2
    return done.stderr.decode()


def ids(messages, table=None):
    return [int(row["id"]) for _, row in rows(messages, table)]


def test_a_truncated_or_damaged_file_gives_its_whole_transactions_and_then_an_error(tmp_path):
    intact, copy = TRANSACTIONS[0].read_bytes(), tmp_path / "binlog.000001"
    entries = changes.entries(tail("--format", "canal-protobuf", TRANSACTIONS[0]))
    # The third transaction runs from 1988 to 2464; its second rows event starts at 2285.
    whole = [entry for entry in entries if entry["header"]["offset"] < 1988]
    for content, offset in [(intact[:2300], 2285), (intact[:2433], 2433), (intact[:2310] + b"?" + intact[2311:], 2285)]:
        copy.write_bytes(content)
        done = run_tail("--format", "canal-protobuf", copy, TRANSACTIONS[1])
        assert (done.returncode, changes.entries(done.stdout)) == (2, whole)
        assert f"{copy}, offset {offset}: " in done.stderr.decode()
    copy.write_bytes(b"")
    assert "not a binlog" in failure(copy)


def test_it_ends_quietly_when_its_reader_leaves():
    command = [binary(), "tail", *TYPES * 50]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b'{"data"')
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_terminal_gets_text():
    reader, writer = pty.openpty()
    with subprocess.Popen([binary(), "tail", *TYPES], stdout=writer):
        os.close(writer)
        shown = b""
        with contextlib.suppress(OSError):
            while piece := os.read(reader, 1 << 16):
                shown += piece
    os.close(reader)
    assert b"binlog.000001:" in shown
    assert b"UPDATE shop.ints  id=4  i=NULL -> 1\r\n" in shown
    assert b"e='paid'  s='x,z'" in shown
    assert b"\0" not in shown


def test_an_unknown_table_stops_or_is_skipped_or_numbered():
    assert re.search(r"binlog.000002, offset 401: .*shop\.orders.*on-unknown-table", failure(TRANSACTIONS[1]))
    skipped = run_tail("--on-unknown-table", "skip", TRANSACTIONS[1])
    assert (skipped.returncode, rows(changes.lines(skipped.stdout))) == (0, [])
    assert b"shop.orders: its rows are skipped" in skipped.stderr
    numbered = ["--on-unknown-table", "number", TRANSACTIONS[1]]
    assert rows(flat(*numbered))[0] == ("UPDATE", {"@1": "1", "@2": "100"})
    assert "column rules" in failure("--exclude-columns", "shop.orders:qty", *numbered)


def test_skip_rules_and_where():
    def kinds(*options):
        entries = changes.entries(tail("--format", "canal-protobuf", *options, *TRANSACTIONS))
        return {entry.get("type", "marker") for entry in entries}

    assert kinds("--skip", "insert,update,ddl") == {"marker", 3}
    assert kinds("--skip", "delete,ddl,transaction") == {1, 2}
    assert kinds("--where", "str(entry.header.eventType) == 'ERASE' || str(entry.header.eventType) == 'DELETE'") == {
        3,
        6,
    }
    chosen = flat("--where", "entry.header.tableName == 'staff'", *TRANSACTIONS)
    assert {it["table"] for it in chosen} == {"staff"}
    statements = [
        it["sql"] for it in flat("--skip-ddl", "create .*", "--skip-ddl", "GRANT", *TRANSACTIONS) if it["isDdl"]
    ]
    assert [sql.split()[0] for sql in statements] == ["DROP", "ALTER", "ALTER", "DROP", "GRANT"]
    assert "at character" in failure("--where", "entry.header.nosuch == 1", *TRANSACTIONS)


def test_a_column_rule_for_no_table_gets_a_warning():
    done = run_tail("--exclude-columns", "shop.order:qty,shop.orders:qty", *TRANSACTIONS)
    assert re.findall(rb"a column rule names ([\w.]+)", done.stderr) == [b"shop.order"]


def test_gtid_sources():
    files, other = binlogs("transactions/canal-mysql-8.4-gtid"), "aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa"
    assert [it["sql"] for it in flat("--include-gtid-sources", other, *files)] == ["create database warmup"]
    assert len(flat("--exclude-gtid-sources", other, *files)) == len(flat(*files)) - 1


def test_time_zones_and_decimal_modes():
    for zone, shown in [("Asia/Shanghai", "2024-02-29 21:04:05"), ("-05:30", "2024-02-29 07:34:05")]:
        first, _, _, zero, _ = (row for _, row in rows(flat("--time-zone", zone, *TYPES), "times"))
        assert (first["ts"], first["dt"], zero["ts"]) == (shown, "2024-02-29 13:04:05", "0000-00-00 00:00:00")
    for mode, price in [
        ("precise", base64.b64encode((1990).to_bytes(2)).decode()),
        ("string", "19.90"),
        ("double", Decimal("19.9")),
    ]:
        output = tail("--format", "debezium-json", "--decimal-handling-mode", mode, "--tables", "shop.reals", *TYPES)
        record = changes.lines(output, parse_float=Decimal)[2]
        assert (record["topic"], record["value"]["after"]["d2"]) == ("main.shop.reals", price)


def test_statement_format_is_an_error_where_only_rows_will_do():
    files = binlogs("hazards/canal-mysql-8.4")
    assert re.search(
        r"offset 44847: .*x_statement_format\.t.*binlog_format", failure("--format", "debezium-json", *files)
    )
    assert "binlog_format" in failure("--exclude-columns", "x_statement_format.t:a", *files)
    assert tail("--format", "debezium-json", "--exclude", r"x_statement_format\..*", *files)


@ONE_DRIVER
@matrix(["8.4", MARIADB], version=VERSIONS)
def test_an_excluded_value_appears_nowhere(lab, version):
    server = lab.server(version)
    server.sql(
        ("" if server.is_mariadb else "SET binlog_rows_query_log_events = ON;")
        + """CREATE DATABASE d; USE d; CREATE TABLE u (ssn VARCHAR(9) PRIMARY KEY, n INT); CREATE TABLE open (n INT);
        CREATE TABLE diary (v VARCHAR(9)); INSERT INTO diary VALUES ('secret0');
        INSERT INTO u VALUES ('secret1', 1); UPDATE u SET ssn = 'secret2', n = 2;
        INSERT INTO open SELECT n FROM u WHERE ssn = 'secret2';
        INSERT INTO open SELECT 5 FROM diary WHERE v = 'secret0';
        ALTER TABLE u CHANGE ssn tax VARCHAR(9); RENAME TABLE u TO people; INSERT INTO people VALUES ('secret3', 3);
        CREATE TABLE _people_gho LIKE people; INSERT INTO _people_gho VALUES ('secret4', 4);
        RENAME TABLE people TO _people_del, _people_gho TO people; DELETE FROM people WHERE tax = 'secret4';
        INSERT INTO open VALUES (99)"""
    )
    for rule in (["--exclude-columns", "d.u:SSN/typo"], ["--include-columns", "d.u:n/typo"]):
        options = [*rule, "--exclude", r"d\.diary", *server.binlogs()]
        for form in ("text", "canal-json", "canal-protobuf", "debezium-json"):
            done = run_tail("--format", form, *options)
            assert (done.returncode, re.findall(rb"secret\d", done.stdout)) == (0, [])
            assert b"`typo`" in done.stderr
        messages = flat(*options)
        assert [row for _, row in rows(messages)] == [{"n": it} for it in ("1", "2", "2", "5", "3", "4", "4", "99")]
        assert [it["sql"] for it in messages if it["sql"] and not it["isDdl"]] == ["INSERT INTO open VALUES (99)"]


@ONE_DRIVER
def test_json_edits_without_their_document_leave_the_column_out(lab):
    server = lab.server()
    server.sql(
        """CREATE DATABASE d; USE d; CREATE TABLE t (id INT PRIMARY KEY, j JSON, n INT);
        INSERT INTO t VALUES (1, JSON_OBJECT('a', 1, 'pad', REPEAT('x', 99)), 1);
        SET binlog_row_image = MINIMAL, binlog_row_value_options = PARTIAL_JSON;
        UPDATE t SET j = JSON_SET(j, '$.a', 2), n = 2"""
    )
    done = run_tail(*server.binlogs())
    assert rows(changes.lines(done.stdout))[-1] == ("UPDATE", {"id": "1", "n": "2"})
    assert re.search(rb"d\.t: a column is left out.*`j`.*binlog_row_image", done.stderr)


@ONE_DRIVER
@matrix(["8.4", MARIADB], version=VERSIONS)
def test_xa_rows_come_at_their_commit_after_a_restart(lab, version):
    server = lab.server(version, shared=False)
    server.sql("CREATE DATABASE d; CREATE TABLE d.t (id INT PRIMARY KEY)")
    for number in (1, 2):
        server.sql(
            f"XA START 'x{number}'; INSERT INTO d.t VALUES ({number}); XA END 'x{number}'; XA PREPARE 'x{number}'"
        )
    server.stop()
    server.start()
    server.sql("INSERT INTO d.t VALUES (3); XA ROLLBACK 'x1'; XA COMMIT 'x2'; INSERT INTO d.t VALUES (4)")
    assert ids(flat(*server.binlogs())) == [3, 2, 4]
    assert ids(flat("--start", "earliest", "--no-follow", server.login.url)) == [3, 2, 4]
    assert "XA PREPARE" in failure("--on-unknown-table", "number", server.binlogs()[-1])


@matrix(["8.4"], version=VERSIONS)
def test_it_follows_a_live_server_from_now(lab, version):
    server = lab.server(version)
    server.sql("CREATE DATABASE d; CREATE TABLE d.t (id INT PRIMARY KEY, a INT); INSERT INTO d.t VALUES (1, 1)")
    server.rotate()
    server.sql("INSERT INTO d.t VALUES (2, 2)")
    scratch, output = lab.directory / "scratch", lab.directory / "tail.log"
    scratch.mkdir()
    process = lab.spawn(
        [binary(), "tail", server.login.url], "tail", {**environment(lab.driver), "TMPDIR": str(scratch)}
    )

    def printed():
        process.check()
        return rows(changes.lines(output.read_bytes().rpartition(b"\n")[0]))

    def stored():
        return {path.name for path in scratch.rglob("binlog.0000??")}

    until(stored, "tail to connect")
    with server.root.connect() as session:
        execute(session, "INSERT INTO d.t VALUES (3, 3); XA START 'x'; INSERT INTO d.t VALUES (4, 4); XA END 'x'")
        execute(session, "XA PREPARE 'x'")
        server.rotate()
        server.sql("INSERT INTO d.t VALUES (5, 5)")
        until(lambda: len(printed()) == 2, "two rows")
        execute(session, "XA COMMIT 'x'; ALTER TABLE d.t CHANGE a b INT; INSERT INTO d.t VALUES (6, 6)")
    server.rotate()
    server.sql("DELETE FROM d.t WHERE id = 1")
    until(lambda: len(printed()) == 5, "five rows")
    assert [tuple(row.items()) for _, row in printed()] == [
        (("id", number), (name, number)) for number, name in zip("35461", "aaabb", strict=True)
    ]
    until(lambda: stored() == {"binlog.000004"}, "printed files to go")
    os.kill(process.pid, signal.SIGINT)
    assert (process.wait(), list(scratch.iterdir())) == (0, [])


@ONE_DRIVER
@matrix(["8.4"], version=VERSIONS)
def test_each_form_of_start_and_a_subscriptions_rules(lab, version):
    server = lab.server(version)
    now = int(time.time())
    create = "CREATE DATABASE d; CREATE TABLE d.t (id INT PRIMARY KEY, ssn INT)"
    server.sql(f"SET timestamp = {now - 1000}; {create}; INSERT INTO d.t VALUES (1, 1)")
    position, gtids = server.position(), server.gtids()
    server.sql("INSERT INTO d.t VALUES (2, 2)")
    server.rotate()
    server.sql("INSERT INTO d.t VALUES (3, 3)")
    later = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now - 500))
    for start, expected in [
        ("earliest", [1, 2, 3]),
        ("latest", []),
        *((it, [2, 3]) for it in (f"{position.file}:{position.offset}", gtids, later)),
    ]:
        assert ids(flat("--start", start, "--no-follow", server.login.url)) == expected, start
    assert "Access denied" in failure(server.login.url.replace("password", "wrong"))
    assert "binlog.000077" in failure("--start", "binlog.000077:4", server.login.url)

    narrow = {"exclude_columns": {"d.t": ["ssn"]}, "where": "entry.header.logfileName == 'binlog.000001'"}
    relay = lab.relay(server, {"narrow": narrow, "all": {}}, wait=False)
    relay.wait_for_login("all")
    with pytest.raises(pymysql.OperationalError, match="`where`, which the MySQL port cannot apply"):
        relay.endpoint("narrow").connect()
    messages = flat("-c", relay.config_file, "--subscription", "narrow", "--start", "earliest", "--no-follow")
    assert [row for _, row in rows(messages)] == [{"id": "1"}, {"id": "2"}]
