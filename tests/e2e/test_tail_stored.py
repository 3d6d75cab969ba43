"""`tail -c` on a relay's own log, and `--start` and `--until` on every kind of input."""

import os
import signal
import subprocess
import time

import pytest

from e2e import changes, definitions
from e2e.changes import CORPUS, flat, rows, run_tail
from e2e.operating import place, reload
from e2e.test_failover import QUICKLY, Pair
from harness.matrix import matrix
from harness.programs import MARIADB, VERSIONS
from harness.relay import DRIVERS, binary, environment
from harness.wait import DEADLINE, until

ONE_DRIVER = pytest.mark.parametrize("driver", DRIVERS[:1])
WHOLE = ("--start", "earliest", "--no-follow")


def failure(*arguments):
    done = run_tail(*arguments)
    assert done.returncode == 2
    return done.stderr.decode()


def ids(*arguments):
    return [int(row["id"]) for _, row in rows(flat(*arguments))]


def snapshot(directory):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in directory.rglob("*")}


@ONE_DRIVER
def test_it_reads_the_log_and_the_history_without_the_source_and_changes_nothing(lab):
    server = lab.server(shared=False)
    server.sql("CREATE DATABASE d; CREATE TABLE d.t (id INT PRIMARY KEY, a INT, ssn INT); CREATE TABLE d.u (id INT)")
    server.sql("CREATE TABLE d.hidden (id INT)")
    server.rotate()
    narrow = {"exclude": r"d\.hidden", "exclude_columns": "d.t:ssn", "where": "entry.header.tableName != 'x'"}
    relay = lab.relay(server, {"all": {}, "narrow": narrow}, start="latest", wait=False)
    relay.wait_for_login("all")
    # The table is older than the log, so the relay must fetch its schema before the ALTER replaces it.
    until(lambda: "d.t" in definitions.of_relay(relay), "the schemas to be fetched")
    server.sql("USE d; INSERT INTO t VALUES (1, 1, 1); ALTER TABLE t CHANGE a b INT")
    server.rotate()
    server.sql("USE d; DELETE FROM t; ALTER TABLE t CHANGE b c INT; INSERT INTO u VALUES (2); INSERT hidden VALUES (3)")
    relay.wait_for(server)
    options = ("-c", relay.config_file, "--subscription", "narrow")
    expected = [("INSERT", {"id": "1", "a": "1"}), ("DELETE", {"id": "1", "b": "1"}), ("INSERT", {"id": "2"})]
    assert rows(flat(*options, *WHOLE)) == expected
    assert "tail -c" in failure(lab.relay(server, {"n": {"include": r"d\..*"}}).endpoint().url)

    server.kill()
    relay.kill()
    relay.config["source"]["main"]["url"] = "mysql://repl:${NO_SUCH_VARIABLE}@127.0.0.1:1"
    relay.config["subscription"]["narrow"]["password"] = "${NO_SUCH_VARIABLE}"
    relay.write_config()
    with relay.binlogs()[-1].open("ab") as file:
        file.write(b"torn")
    before = snapshot(relay.data)
    assert rows(flat(*options, *WHOLE)) == expected
    assert rows(flat(*options, relay.binlogs()[0])) == expected[:1]
    assert rows(flat(*options, relay.binlogs()[1])) == expected[1:]
    assert ids(*options, *WHOLE, "--tables", "d.u,d.hidden") == [2]
    assert ids(*options, *WHOLE, "--skip", "delete", "--where", "entry.header.tableName == 't'") == [1]
    assert rows(flat(*options, *WHOLE, "--include-columns", "d.t:id/ssn"))[0] == ("INSERT", {"id": "1"})
    other = "aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa"
    for start, cause in [
        ("binlog.000001:4", "not in the log"),
        ("binlog.000003:999999", "beyond the end"),
        ("binlog.000009:4", "not in the log"),
        ("1h ago", "before the oldest file"),
        ("2999-01-01T00:00:00Z", "future"),
        (f"{other}:1-5", "does not have"),
    ]:
        assert cause in failure(*options, "--start", start), start
    assert snapshot(relay.data) == before


@ONE_DRIVER
@matrix(["8.4", MARIADB], version=VERSIONS)
def test_until_ends_where_the_same_start_begins(lab, version):
    server, now = lab.server(version), int(time.time())
    create = "CREATE DATABASE d; CREATE TABLE d.t (id INT PRIMARY KEY)"
    server.sql(f"SET timestamp = {now - 3600}; {create}; INSERT INTO d.t VALUES (1)")
    position, gtids = server.position(), server.gtids()
    server.sql(f"SET timestamp = {now - 60}; INSERT INTO d.t VALUES (2)")
    server.rotate()
    server.sql("INSERT INTO d.t VALUES (3)")
    last = server.position()
    server.sql("SET binlog_format = STATEMENT; INSERT INTO d.t VALUES (4)")
    relay = lab.relay(server)
    relay.wait_for(server)
    log, url = ("-c", relay.config_file), (server.login.url,)
    inside = f"{position.file}:{position.offset + 100}"
    for point in (place(position), inside, gtids, "15m ago"):
        for source in (log, url):
            assert ids(*source, "--start", "earliest", "--until", point) == [1], point
        assert ids(*server.binlogs(), "--until", point) == [1], point
        assert ids(*log, "--start", point, "--no-follow") == [2, 3], point
    assert ids(*log, "--start", "2 hours ago", "--until", "now") == [1, 2, 3]
    # What would stop the stream lies beyond the end.
    assert run_tail("--format", "debezium-json", *server.binlogs(), "--until", place(last)).returncode == 0
    ahead = "0-1-999" if server.is_mariadb else f"{gtids.partition(':')[0]}:1-999"
    assert "does not have" in failure(*url, "--start", ahead)
    assert "add a --start" in failure(*log, "--until", "5m ago")
    assert "not among the files" in failure(*server.binlogs(), "--until", "binlog.000009:4")
    soon = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(server.next_second() + 1))
    for source in (url, log):
        assert ids(*source, "--start", "15m ago", "--until", soon) == [2, 3]


def test_it_follows_a_running_relay_through_ddl_a_restart_and_a_failover(lab):
    pair = Pair(lab)
    source, standby = pair.source, pair.standby
    source.sql("CREATE TABLE shop.t (id INT PRIMARY KEY, a INT)")
    relay = lab.relay(source, {"t": {"tables": "shop.t"}}, standby=[standby.login.url], **QUICKLY)
    relay.wait_for(source)
    command = [binary(), "tail", "-c", relay.config_file, "--start", "earliest"]
    process, output = lab.spawn(command, "tail", environment(lab.driver)), lab.directory / "tail.log"

    def printed(count):
        def found():
            process.check()
            messages = changes.lines(output.read_bytes().rpartition(b"\n")[0])
            return len(rows(messages)) >= count and [list(row.items())[1] for _, row in rows(messages)]

        return until(found, f"{count} rows")

    source.sql("INSERT INTO shop.t VALUES (1, 1); ALTER TABLE shop.t CHANGE a b INT; INSERT INTO shop.t VALUES (2, 2)")
    printed(2)
    relay.restart()
    source.rotate()
    source.sql("INSERT INTO shop.t VALUES (3, 3)")
    pair.link.wait_for(source)
    printed(3)
    source.kill()
    pair.promote()
    standby.sql("ALTER TABLE shop.t CHANGE b c INT; INSERT INTO shop.t VALUES (4, 4)")
    assert printed(4) == [("a", "1"), ("b", "2"), ("b", "3"), ("c", "4")]
    os.kill(process.pid, signal.SIGINT)
    assert process.wait() == 0


@ONE_DRIVER
def test_it_says_when_retention_overtakes_it(lab):
    server = lab.server()
    server.sql("CREATE DATABASE d; CREATE TABLE d.t (v LONGTEXT)")
    for _ in range(4):
        # Too large to be read ahead for other threads.
        server.sql("INSERT INTO d.t VALUES (REPEAT('x', 2000000))")
        server.rotate()
    relay = lab.relay(server)
    relay.wait_for(server)
    command = [binary(), "tail", "-c", relay.config_file, *WHOLE]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        # The full pipe holds it in the first file.
        assert process.stdout.readline()
        relay.config["source"]["main"]["retain_size"] = "1 KiB"
        reload(relay)
        until(lambda: len(relay.binlogs()) == 1, "retention")
        _, errors = process.communicate(timeout=DEADLINE)
    assert (process.returncode, b"retention has removed changes" in errors) == (2, True), errors


def test_it_reads_a_released_data_directory_under_column_rules(tmp_path):
    (directory,) = (CORPUS / "data-directories").iterdir()
    file = tmp_path / "binrelay.toml"
    source = '[source.main]\nurl = "mysql://a@127.0.0.1:1"'
    file.write_text(f'data_dir = "{directory}"\n{source}\n[subscription.s]\nexclude_columns = "shop.orders:secret"')
    found = [tuple(row) for _, row in rows(flat("-c", file, *WHOLE), "orders")]
    assert found == [("id", "note")] * 3 + [("id", "remark")]
