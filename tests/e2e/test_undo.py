"""The SQL of `binrelay undo` restores every byte, on the real server that made the change."""

import subprocess

import pytest

from e2e import changes, operating, snapshots
from e2e.sql_copies import shop
from e2e.sql_targets import quote, run_case, tables
from harness import tools
from harness.matrix import matrix
from harness.programs import VERSIONS
from harness.relay import binary


def undo(*arguments):
    return subprocess.run([binary(), "undo", *arguments], capture_output=True, text=True, check=False)


def apply(source, outcome):
    assert outcome.returncode == 0, outcome.stderr
    tools.replay(source.version, outcome.stdout, source.root)


def state(source):
    contents = tables(source)
    # MySQL 5.7's checksum of a JSON value includes its address in memory.
    summed = sorted(it for it in contents if source.version != "5.7" or not it.startswith("shop.docs"))
    return contents, dict(source.sql(f"CHECKSUM TABLE {', '.join(summed)}"))


def followed(lab, source):
    relay = lab.relay(source)
    relay.wait_for(source)
    return relay


@matrix(["8.4", "mariadb"], version=VERSIONS)
def test_a_mass_change_of_every_type_is_taken_back(lab, version):
    source = lab.server(version)
    run_case(source, "types")
    keyed = [name for name, (columns, _) in tables(source).items() if columns[0][0] == "id"]
    for name in keyed:
        source.sql(f"""
            SET sql_mode = ''; CREATE TABLE {name}_bag LIKE {name}; ALTER TABLE {name}_bag DROP id;
            INSERT INTO {name}_bag SELECT {", ".join(quote(it[0]) for it in tables(source)[name][0][1:])} FROM {name}
        """)
    source.sql(f"""
        USE shop; CREATE TABLE large (id INT AUTO_INCREMENT PRIMARY KEY, a VARCHAR(40), twice INT AS (LENGTH(a) * 2),
            changed TIMESTAMP(6) DEFAULT NOW(6) ON UPDATE NOW(6));
        SET sql_mode = 'NO_AUTO_VALUE_ON_ZERO';
        INSERT INTO large (id, a) SELECT n - 1, LEFT(SHA2(n, 256), 32) FROM {snapshots.numbers(6000)};
        CREATE TABLE alike (a VARCHAR(5)); INSERT INTO alike VALUES ('a'), ('A'), ('a ')
    """)
    before, start = state(source), source.position()
    for name in keyed:
        source.sql(f"""
            SET sql_mode = ''; UPDATE {name} SET id = id + 1000; DELETE FROM {name} ORDER BY id LIMIT 2;
            INSERT INTO {name}_bag SELECT * FROM {name}_bag; DELETE FROM {name}_bag LIMIT 1
        """)
    source.sql("""
        USE shop; UPDATE large SET a = 'lost'; DELETE FROM large; INSERT INTO large (a) VALUES ('new');
        UPDATE twokey SET a = a + 100, x = NULL; UPDATE nokey SET b = 'same'; INSERT INTO alike VALUES ('a '), ('A')
    """)
    assert state(source) != before

    outcome = undo("--from", operating.place(start), *source.binlogs())
    apply(source, outcome)
    assert outcome.stderr == ""
    assert state(source) == before


@matrix(["8.4", "mariadb"], version=VERSIONS)
def test_the_summary_finds_a_transaction_and_undo_takes_back_only_that(lab, version):
    source = shop(lab, "CREATE TABLE t (id INT PRIMARY KEY, a INT); CREATE TABLE u LIKE t", version=version)
    source.sql("INSERT INTO shop.t VALUES (1, 1), (2, 2), (3, 3)")
    source.rotate()
    source.sql("""
        USE shop; INSERT INTO u VALUES (1, 1);
        BEGIN; DELETE FROM t WHERE id > 1; UPDATE t SET a = 0; UPDATE u SET a = 0; COMMIT; INSERT INTO t VALUES (4, 4)
    """)
    relay = followed(lab, source)
    summary = changes.tail("-c", relay.config_file, "--summary", "--start", "earliest", "--no-follow").decode()
    assert "CREATE TABLE u LIKE t" in summary
    (line,) = [it for it in summary.splitlines() if it.endswith("shop.t: 1 updated, 2 deleted; shop.u: 1 updated")]
    _, extent, gtid, _ = line.split("  ")
    start, end = extent.split(" to ")

    by_gtid = undo("-c", relay.config_file, "--gtid", gtid, "--include", r"shop\.t")
    by_position = undo(
        "-c", relay.config_file, "--from", start, "--until", f"{start.split(':')[0]}:{end}", "--exclude", r".*\.u"
    )
    assert (by_gtid.stdout, by_gtid.stderr) == (by_position.stdout, "")
    assert by_gtid.stdout == undo("--gtid", gtid, "--include", r"shop\.t", *source.binlogs()).stdout
    apply(source, by_gtid)
    assert source.sql("SELECT * FROM shop.t UNION ALL SELECT * FROM shop.u") == [(1, 1), (2, 2), (3, 3), (4, 4), (1, 0)]


@pytest.mark.parametrize(
    ("statements", "cause"),
    [
        ("DELETE FROM t; ALTER TABLE t ADD b INT", "the range has DDL"),
        ("TRUNCATE t", "the range has DDL"),
        ("SET binlog_row_image = MINIMAL; DELETE FROM t", "partial row image"),
        ("SET binlog_format = STATEMENT; DELETE FROM t", "logged as a statement"),
        ("DO 0", "no row"),
    ],
)
def test_what_cannot_be_taken_back_is_refused(lab, statements, cause):
    source = shop(lab, "CREATE TABLE t (id INT PRIMARY KEY, a INT); INSERT INTO t VALUES (1, 1)")
    start = source.position()
    source.sql(f"USE shop; {statements}")

    outcome = undo("--from", operating.place(start), *source.binlogs())
    assert (outcome.returncode, outcome.stdout) == (2, "")
    assert cause in outcome.stderr


@matrix(["8.4", "9.6"], version=VERSIONS)
def test_cascades_and_later_changes_are_warned_of(lab, version):
    source = shop(
        lab,
        """CREATE TABLE t (id INT PRIMARY KEY, a INT); INSERT INTO t VALUES (1, 1), (2, 2), (3, 3);
        CREATE TABLE child (id INT PRIMARY KEY, t INT, FOREIGN KEY (t) REFERENCES t (id) ON DELETE CASCADE);
        INSERT INTO child VALUES (1, 1)""",
        version=version,
    )
    start = source.position()
    source.sql("DELETE FROM shop.t WHERE id = 1; UPDATE shop.t SET a = 0 WHERE id = 2")
    end = source.position()
    source.sql("UPDATE shop.t SET a = 9; ALTER TABLE shop.t ADD b INT")

    outcome = undo("--from", operating.place(start), "--until", operating.place(end), *source.binlogs())
    assert "1 later change affected the same rows of shop.t" in outcome.stderr
    assert "shop.t was changed later by `ALTER TABLE" in outcome.stdout
    # MySQL 9.6 logs the rows of a cascade.
    assert ("cascades from shop.t to shop.child" in outcome.stderr) == (version != "9.6")
    apply(source, outcome)
    assert source.sql("SELECT id, a FROM shop.t") == [(1, 1), (2, 2), (3, 9)]
    assert source.sql("SELECT * FROM shop.child") == ([(1, 1)] if version == "9.6" else [])
