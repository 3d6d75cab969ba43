"""`binrelay verify` finds what was planted in a target, and nothing else, while both sides are written."""

import json
import time

from e2e import operating, snapshots
from e2e.postgres_rows import wait_until_settled
from e2e.sql_copies import shop, two_targets
from e2e.sql_targets import assert_mirrored, drifted, mirror, relay_to, run_case, wait_for
from harness.matrix import matrix
from harness.programs import VERSIONS


def verify(relay, *options, code=0):
    outcome = operating.attempt(relay, "verify", "copy", "--json", *options)
    assert outcome.returncode == code, outcome.stdout + outcome.stderr
    return json.loads(outcome.stdout)


def differences(report):
    found = ((it, difference) for it in report["targets"] for difference in it["differences"])
    return {(it["tables"][0], one["kind"], one["key"], *one["columns"]) for it, one in found}


@two_targets
def test_each_kind_of_difference_is_found_under_load_and_repaired(lab, copy):
    source = shop(
        lab,
        f"""CREATE TABLE t (k VARCHAR(9), id INT, a INT, b VARCHAR(20), PRIMARY KEY (k, id));
        INSERT INTO t SELECT 'x', n, 0, 'text' FROM {snapshots.numbers(5000)};
        CREATE TABLE bag (a INT, b VARCHAR(5)); INSERT INTO bag VALUES (1, 'a'), (1, 'a'), (2, NULL)""",
    )
    copy.sql("""
        CREATE TABLE renamed (k VARCHAR(9), id BIGINT, a NUMERIC(12, 2), label VARCHAR(20), PRIMARY KEY (k, id));
        CREATE TABLE bag (a INT, b VARCHAR(5))
    """)
    mapping = {"table": "shop.t", "target": "renamed", "columns": {"b": "label"}}
    relay = relay_to(lab, source, copy.url, {"snapshot": "initial"}, mapping=[mapping])
    snapshots.wait_until_done(relay)
    source.sql("""
        USE shop; CREATE PROCEDURE churn() WHILE (SELECT a FROM t WHERE k = 'x' AND id = 10) = 0 DO
            SET @id = 100 + FLOOR(RAND() * 300);
            UPDATE t SET a = a + 1 WHERE k = 'x' AND id = @id;
            INSERT IGNORE INTO t VALUES ('y', @id, 0, 'new'); INSERT INTO bag VALUES (@id, 'new');
            UPDATE IGNORE t SET k = 'z' WHERE k = 'y' AND id < @id LIMIT 1;
            DELETE FROM t WHERE k = 'z' AND id > @id LIMIT 1;
            DELETE FROM bag WHERE a > @id LIMIT 1; DO SLEEP(0.01);
        END WHILE
    """)
    with source.root.connect() as session:
        session._execute_command(3, "CALL shop.churn()")
        report = verify(relay)
        assert all(it["source_digest"] == it["target_digest"] and it["position"] for it in report["targets"])
        # Each statement locks one row, so none can deadlock with the sink.
        copy.sql("""
            SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
            UPDATE renamed SET label = 'TEXT' WHERE k = 'x' AND id = 1;
            UPDATE renamed SET label = 'text ', a = 0.01 WHERE k = 'x' AND id = 2;
            DELETE FROM renamed WHERE k = 'x' AND id = 3; INSERT INTO renamed VALUES ('extra', 4, 0, NULL);
            INSERT INTO bag VALUES (1, 'a'); UPDATE bag SET b = '' WHERE a = 2
        """)
        report = verify(relay, code=1)
        assert differences(report) == {
            ("shop.t", "changed", 'k="x", id=1', "label"),
            ("shop.t", "changed", 'k="x", id=2', "a", "label"),
            ("shop.t", "missing", 'k="x", id=3'),
            ("shop.t", "extra", 'k="extra", id=4'),
            ("shop.bag", "extra", 'a=1, b="a"'),
            ("shop.bag", "extra", 'a=2, b=""'),
            ("shop.bag", "missing", "a=2, b=NULL"),
        }
        assert all(it["source_digest"] != it["target_digest"] for it in report["targets"])
        assert "id=2  (a, label)" in operating.attempt(relay, "verify", "copy").stdout

        assert len(verify(relay, "--repair")["repaired"]) == 2
        source.sql("UPDATE shop.t SET a = 1 WHERE k = 'x' AND id = 10")
        session._read_query_result()
    copy.wait_for(relay, source)
    for ours, theirs in (("k, id, a, label FROM renamed", "* FROM shop.t"), ("* FROM bag", "* FROM shop.bag")):
        assert set(copy.rows(f"SELECT {ours}")) == set(source.sql(f"SELECT {theirs}"))


@matrix(["8.4", "mariadb"], version=VERSIONS)
def test_no_type_gives_a_false_alarm(lab, version):
    source, target = lab.server(version), lab.server(version)
    run_case(source, "types")
    relay = mirror(lab, source, target)
    assert_mirrored(relay, source, target)
    relay.stop()
    assert verify(relay)["equal"]
    source.sql("DELETE FROM shop.ints LIMIT 1")
    assert "the relay is not running" in operating.refusal(relay, "verify", "copy")

    relay.start()
    source.rotate()
    assert sum(it["source_rows"] for it in verify(relay)["targets"]) > 20


@matrix(["8.4-MINIMAL"], version=VERSIONS, image=("FULL", "MINIMAL"))
def test_cascades_and_ddl_give_no_false_alarm(lab, postgres, version, image):
    source = lab.server(version)
    writers = snapshots.Writers(source, 1, image)
    relay = relay_to(lab, source, postgres.url, {"snapshot": "initial"}, mirror=True)
    wait_until_settled(relay, source, postgres)
    with writers:
        outcome = operating.attempt(relay, "verify", "copy", "--json")
    # A table that DDL keeps changing cannot be compared.
    report = json.loads(outcome.stdout or "null")
    assert report, outcome.stderr
    compared = [it for it in report["targets"] if not it["error"]]
    assert differences({"targets": compared}) == set()
    assert "related.parent" in {it["tables"][0] for it in compared}
    assert len(compared) > len(report["targets"]) / 2


def test_a_repair_clears_drift_marks_and_the_rate_limit_holds(lab, postgres):
    source = shop(lab, "CREATE TABLE t (id INT PRIMARY KEY, a DECIMAL(5, 2)); CREATE TABLE u LIKE t")
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY, a numeric); CREATE TABLE u (LIKE t INCLUDING ALL)")
    relay = relay_to(lab, source, postgres.url)
    source.sql(f"""
        USE shop; INSERT INTO t SELECT n, 1.5 FROM {snapshots.numbers(300)}; INSERT INTO u VALUES (1, 1);
        ALTER TABLE t MODIFY a INT; ALTER TABLE u MODIFY a INT
    """)
    wait_for(relay, source, postgres)
    assert drifted(relay).keys() == {"shop.t", "shop.u"}

    (repaired,) = verify(relay, "--repair")["repaired"]
    assert (repaired["changed"], drifted(relay)) == (300, {})
    assert postgres.rows("SELECT DISTINCT a FROM t") == [(2,)]

    relay.config["source"]["main"]["snapshot_rows_per_second"] = 200
    relay.write_config()
    start = time.monotonic()
    verify(relay)
    assert time.monotonic() - start > 1.4
