"""Masks, row conditions and column lists, on real replicas and in every other output."""

import contextlib
import copy

import pytest

from e2e import changes, checking, masking, operating, snapshots, sql_targets
from e2e.scenarios import prepare_xa
from harness import events, tools
from harness.events import Type
from harness.lab import FIRST_POSITION
from harness.matrix import APPLIERS, matrix
from harness.postgres import Postgres
from harness.programs import VERSIONS
from harness.wait import until


class Rig:
    """A source, a relay, and a replica behind a recording proxy."""

    def __init__(self, lab, version="8.4", rules=masking.RULES, applier="serial", create=masking.create):
        self.source = lab.server(version)
        create(self.source)
        self.relay = lab.relay(self.source, {"shop": copy.deepcopy(rules)})
        self.rules = self.relay.config["subscription"]["shop"]
        self.proxy = lab.proxy(self.relay.endpoint())
        self.replica = lab.idle_replica(lab.server(version))
        self.replica.server.set_global(relay_log_purge=0)
        self.replica.follow(self.proxy.endpoint, parallel=applier == "parallel")

    def catch_up(self):
        self.replica.wait_for(self.source)
        return self.replica.server

    def assert_masked(self):
        server = self.catch_up()
        assert masking.found(server) == masking.expected(self.source)
        relay_logs = b"".join(it.read_bytes() for it in server.data.glob("*relay*.0*"))
        assert b"users" in relay_logs
        for data in (relay_logs, self.proxy.traffic(), repr(server.contents()).encode(), self.relay.log.read_bytes()):
            masking.assert_hidden(data)


def sql_of(statements):
    return lambda source: source.sql(f"CREATE DATABASE shop CHARACTER SET utf8mb4; USE shop; {statements}")


@matrix(["8.4-parallel", "mariadb-serial"], version=VERSIONS, applier=APPLIERS)
def test_a_replica_equals_select_with_the_same_rules(lab, version, applier):
    rig = Rig(lab, version, applier=applier)
    with masking.Writer(rig.source) as writer:
        for step in range(1, 5):
            until(lambda step=step: writer.count > 70 * step or not writer.is_alive(), "more writes")
            rig.proxy.hold()
            rig.proxy.cut_dumps()
            rig.relay.kill()
            rig.relay.start()
            cuts = rig.proxy.cuts
            rig.proxy.cut_once_and_hold(
                lambda event: event.continues_statement or event.type == Type.TRANSACTION_PAYLOAD
            )
            rig.proxy.admit()
            until(lambda cuts=cuts: rig.proxy.cuts > cuts or rig.replica.check() is None, "a cut inside a transaction")
            rig.relay.restart()
            rig.proxy.admit()
    rig.assert_masked()
    assert all(masking.expected(rig.source).values())
    # A heartbeat that is behind the replica's count of bytes would stop it.
    rig.proxy.wait_for_heartbeat()
    rig.source.sql(masking.user(-1))
    rig.assert_masked()


@matrix(["5.7"], version=VERSIONS)
def test_rows_that_grow_keep_the_replica_going_in_one_relay_log_file(lab, version):
    rules = {"masks": {"shop.t": {"v": "text:" + "x" * 3000}}}
    rig = Rig(lab, version, rules, create=sql_of("CREATE TABLE t (id INT PRIMARY KEY, v TEXT)"))
    first = rig.catch_up() and rig.replica.status()["Relay_Log_File"]
    for number in range(5):
        rig.source.sql(f"INSERT INTO shop.t VALUES ({number}, '')")
        rig.catch_up()
        rig.proxy.wait_for_heartbeat()
        rig.proxy.wait_for_heartbeat()
    assert rig.replica.check()["Relay_Log_File"] == first
    rig.source.rotate()
    rig.source.sql("DELETE FROM shop.t WHERE id > 0")
    assert rig.catch_up().sql("SELECT * FROM shop.t") == [(0, "x" * 3000)]


@matrix(["mariadb"], version=VERSIONS)
def test_a_transaction_that_was_cut_is_applied_once_after_the_rules_are_edited(lab, version):
    create = sql_of("CREATE TABLE t (tenant_id INT, n INT, v TEXT)")
    rig = Rig(lab, version, {"rows": {"shop.t": "tenant_id = 7"}, "masks": {"shop.t": {"v": "null"}}}, create=create)
    rig.catch_up()
    rig.proxy.cut_once_and_hold(lambda event: event.type in (Type.WRITE_ROWS, Type.WRITE_ROWS_V1))
    inserts = (f"INSERT INTO shop.t VALUES ({8 - number % 2}, {number}, 'classified')" for number in range(6))
    rig.source.sql(f"BEGIN; {'; '.join(inserts)}; COMMIT")
    rig.proxy.wait_for_cut()
    rig.rules["rows"]["shop.t"] = "tenant_id > 0"
    rig.relay.restart()
    rig.proxy.admit()
    rig.source.sql("INSERT INTO shop.t VALUES (8, 9, 'classified')")
    # MySQL discards the part that it has, and MariaDB skips as many events.
    numbers = [1, 3, 5] if version == "mariadb" else range(6)
    assert rig.catch_up().sql("SELECT n, v FROM shop.t ORDER BY n") == [(it, None) for it in (*numbers, 9)]


@matrix(["8.4"], version=VERSIONS)
def test_an_xa_commit_follows_its_prepare_across_a_restart(lab, version):
    rig = Rig(lab, version)
    for number, tenant in enumerate((7, 8)):
        prepare_xa(rig.source, f"x{number}", masking.user(number, tenant))
    rig.catch_up()
    rig.proxy.hold()
    rig.proxy.cut_dumps()
    rig.relay.restart()
    rig.proxy.admit()
    rig.source.sql("XA COMMIT 'x0'; XA COMMIT 'x1'")
    rig.assert_masked()
    assert rig.replica.server.sql("SELECT id FROM shop.users") == [(0,)]


@matrix(["8.4"], version=VERSIONS)
def test_hashes_keep_keys_and_a_row_that_leaves_does_not_cascade(lab, version):
    create = sql_of("""
        CREATE TABLE parents (id INT PRIMARY KEY, code VARCHAR(40) UNIQUE, tenant_id INT);
        CREATE TABLE children (
            id INT PRIMARY KEY, parent INT, code CHAR(60) CHARACTER SET latin1, wide BIGINT,
            FOREIGN KEY (parent) REFERENCES parents (id) ON DELETE CASCADE
        )
    """)
    masks = {
        "shop.parents": {"id": "hash", "code": "hash"},
        "shop.children": dict.fromkeys(("parent", "code", "wide"), "hash"),
    }
    rig = Rig(lab, version, {"masks": masks, "mask_key": "k", "rows": {"shop.parents": "tenant_id = 7"}}, create=create)
    ids = [-(2**31), -5, 1, 100, 200, 70_000, 2**31 - 1]
    for number, it in enumerate(ids):
        rig.source.sql(f"INSERT INTO shop.parents VALUES ({it}, 'é{it}', 7)")
        rig.source.sql(f"INSERT INTO shop.children VALUES ({number}, {it}, 'é{it}', {it})")
    joined = "SELECT p.id FROM shop.parents p JOIN shop.children c ON (p.id, p.id, p.code) = (c.parent, c.wide, c.code)"
    masked = {it for (it,) in rig.catch_up().sql(joined)}
    assert (len(masked), masked & set(ids) - {1}) == (len(ids), set())

    # One statement keeps a row, moves one out, and keeps another.
    rig.source.sql(
        "UPDATE shop.parents SET tenant_id = IF(id = 1, 8, 7), code = CONCAT(code, '.') WHERE id IN (-5, 1, 100)"
    )
    rig.source.sql("DELETE FROM shop.parents WHERE id = 200")
    assert rig.catch_up().sql("SELECT id FROM shop.children ORDER BY id") == [(0,), (1,), (2,), (3,), (5,), (6,)]
    assert rig.replica.server.value("SELECT COUNT(*) FROM shop.parents") == 5


def test_rules_follow_renames_and_copies(lab):
    rig = Rig(lab)
    rig.source.sql(f"""
        {masking.user(1)}; USE shop; DROP TRIGGER visited;
        CREATE TABLE copied LIKE users; INSERT INTO copied (id, tenant_id, state, email, name) VALUES
            (1, 7, 'live', 'classified', 'classified'), (2, 8, 'classified', 'classified2', 'classified');
        CREATE TABLE selected SELECT id, email, ssn, 'x' AS place FROM contacts
            UNION SELECT 1, 'classified', 'classified', 'x';
        ALTER TABLE users RENAME COLUMN card TO pan, RENAME COLUMN tenant_id TO owner; RENAME TABLE users TO people;
        UPDATE people SET pan = 'classified 9876';
        INSERT INTO people (id, owner, state, name) VALUES (2, 8, 'classified', '')
    """)
    server = rig.catch_up()
    assert server.sql("SELECT id, pan FROM shop.people") == [(1, "9876")]
    assert server.sql("SELECT id, name FROM shop.copied") == [(1, "hiddén")]
    assert server.sql("SELECT LENGTH(email), ssn FROM shop.selected") == [(32, None)]
    masking.assert_hidden(rig.proxy.traffic())


@matrix(["8.4", "mariadb"], version=VERSIONS)
def test_statement_text_is_dropped_if_a_masked_table_may_be_behind_a_name(lab, version):
    rig = Rig(lab, version, {**masking.RULES, "include": None})
    rig.source.sql(f"""
        {masking.user(1)}; CREATE DATABASE archive; CREATE TABLE archive.users (id INT); USE shop;
        CREATE VIEW v AS SELECT id, name FROM users;
        INSERT INTO archive.users SELECT id FROM users WHERE name = 'classified';
        INSERT INTO archive.users SELECT id FROM shop.v WHERE name = 'classified';
        INSERT INTO archive.users SELECT LENGTH('open text')
    """)
    assert rig.catch_up().value("SELECT COUNT(*) FROM archive.users") == 3
    printed = changes.tail("-c", rig.relay.config_file, "--format", "canal-protobuf", *rig.source.binlogs())
    for sent in (b"".join(it.raw for it in events.dump(rig.relay.endpoint())), printed):
        assert b"open text" in sent
        masking.assert_hidden(sent)


def test_a_pattern_does_not_end_the_rules_that_a_copy_is_presumed_to_have(lab):
    rules = {
        "masks": {r"shop\..*": {"email": "text:all"}, "shop.t": {"ssn": "null"}, "shop.own": {"email": "text:all"}},
        "rows": {"shop.t": "tenant = 7", "shop.own": "id > 0"},
    }
    rig = Rig(lab, rules=rules, create=sql_of("CREATE TABLE t (id INT PRIMARY KEY, tenant INT, email TEXT, ssn TEXT)"))
    rig.source.sql("""
        USE shop; INSERT INTO t VALUES (1, 7, 'a', 'b'), (2, 8, 'c', 'd');
        CREATE TABLE backup AS SELECT * FROM t; CREATE TABLE own AS SELECT * FROM t
    """)
    server = rig.catch_up()
    assert server.sql("SELECT * FROM shop.backup") == [(1, 7, "all", None)]
    assert server.sql("SELECT * FROM shop.own") == [(1, 7, "all", "b"), (2, 8, "all", "d")]
    for effect in ("a mask applies to `ssn`", "only rows that pass `tenant = 7` are delivered"):
        rig.relay.wait_for_log(f"shop.backup: {effect}, since CREATE TABLE")


@pytest.mark.parametrize(
    "rules",
    [
        {"include_columns": {"shop.t": ["k", "name"]}, "rows": {"shop.t": "name = 'a'"}},
        {"masks": {"shop.t": {"k": "hash", "ssn": "null"}}, "mask_key": "a secret"},
    ],
    ids=["list", "masks"],
)
def test_a_replica_with_column_rules_follows_gh_ost(lab, rules):
    rig = Rig(lab, rules=rules, create=sql_of("CREATE TABLE t (k VARCHAR(40) PRIMARY KEY, name TEXT, ssn TEXT)"))
    rig.source.sql("""
        USE shop; INSERT INTO t VALUES ('1', 'a', 'classified'), ('classified', 'b', NULL);
        CREATE TABLE _t_ghc (
            id BIGINT UNSIGNED AUTO_INCREMENT PRIMARY KEY, last_update TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP,
            hint VARCHAR(64) CHARSET ascii NOT NULL UNIQUE, value VARCHAR(4096) CHARSET ascii NOT NULL
        );
        CREATE TABLE _t_ghk (
            gh_ost_chk_id BIGINT AUTO_INCREMENT PRIMARY KEY, gh_ost_chk_timestamp BIGINT,
            gh_ost_is_cutover TINYINT(1) DEFAULT '0', k_min VARCHAR(40), k_max VARCHAR(40)
        );
        INSERT INTO _t_ghc (hint, value) VALUES ('state', 'GhostTableMigrated'), ('heartbeat', 'now');
        CREATE TABLE _t_gho LIKE t; INSERT INTO _t_gho SELECT * FROM t;
        INSERT INTO _t_ghk VALUES (NULL, 1, 0, '1', 'classified'); DELETE FROM t WHERE name = 'b';
        DELETE FROM _t_gho WHERE name = 'b';
        CREATE TABLE _t_del (id INT AUTO_INCREMENT PRIMARY KEY); DROP TABLE _t_del;
        RENAME TABLE t TO _t_del, _t_gho TO t; INSERT INTO _t_del VALUES ('2', 'a', 'classified');
        DROP TABLE _t_ghc, _t_del
    """)
    server = rig.catch_up()
    assert server.sql("SELECT name, ssn FROM shop.t") == [("a", None)]
    assert server.sql("SELECT gh_ost_chk_id, k_min, k_max FROM shop._t_ghk") == [(1, None, None)]
    masking.assert_hidden(rig.proxy.traffic())


def test_a_statement_in_the_backlog_waits_until_views_are_known(lab):
    source = lab.server()
    sql_of("CREATE TABLE t (email TEXT); CREATE VIEW v AS SELECT * FROM t")(source)
    source.sql("SET binlog_format = STATEMENT; INSERT INTO shop.v VALUES ('classified'); CREATE DATABASE later")
    upstream = lab.proxy(source.login)
    upstream.cut_once_and_hold(lambda event: event.type == Type.XID)
    rules = {"masks": {"shop.t": {"email": "null"}}}
    relay = lab.relay(source, {"shop": rules}, url=f"{upstream.endpoint.url}?ssl-mode=disabled")
    upstream.wait_for_cut()
    proxy = lab.proxy(relay.endpoint())
    replica = lab.replica(proxy.endpoint)
    until(lambda: b"VIEW" in proxy.traffic(), "the DDL before the statement")
    upstream.admit()
    assert "binlog_format=ROW" in replica.wait_for_receiver_error()
    masking.assert_hidden(proxy.traffic())


STOPS = {
    "null": (
        "ALTER TABLE users MODIFY phone VARCHAR(30) NOT NULL",
        "after this statement on shop.users, the mask `null`",
    ),
    "unique": ("CREATE UNIQUE INDEX i ON users (card)", "masked values would collide"),
    "functional": ("CREATE UNIQUE INDEX i ON users ((LOWER(card)))", "masked values would collide"),
    "generated": ("ALTER TABLE users ADD c CHAR(30) AS (LOWER(card)) VIRTUAL UNIQUE", "masked values would collide"),
    "view": (
        "CREATE VIEW v AS SELECT * FROM contacts; SET binlog_format = STATEMENT; UPDATE v SET email = 'classified'",
        "binlog_format=ROW",
    ),
    "narrower": ("ALTER TABLE contacts MODIFY email VARCHAR(20)", "changes its hashes"),
    "foreign": ("CREATE TABLE c (e VARCHAR(80), FOREIGN KEY (e) REFERENCES users (email))", "give both the same mask"),
    "key": ("ALTER TABLE contacts MODIFY ssn CHAR(9) NOT NULL UNIQUE", "a replica needs it for a unique key"),
    "cascade": (
        "CREATE TABLE p (ssn VARCHAR(30) PRIMARY KEY);"
        "ALTER TABLE contacts ADD FOREIGN KEY (ssn) REFERENCES p (ssn) ON DELETE CASCADE",
        "a replica needs it for its foreign key",
    ),
    "dropped": ("ALTER TABLE visits DROP place; INSERT INTO visits VALUES (7, 1)", "masks names `place`"),
    "statement": ("SET binlog_format = STATEMENT; UPDATE contacts SET email = 'classified'", "binlog_format=ROW"),
    "minimal": (
        f"{masking.user(1)}; SET binlog_row_image = MINIMAL; UPDATE users SET note = ''",
        "without `tenant_id`",
    ),
    "noblob": (
        f"{masking.user(1, 8)}; SET binlog_row_image = NOBLOB; UPDATE users SET tenant_id = 7",
        "without `note`",
    ),
}


@matrix(["unique", "statement", "minimal"], case=list(STOPS))
def test_what_the_rules_cannot_cover_stops_a_replica_and_a_change_stream(lab, case):
    rig, (statements, cause) = Rig(lab), STOPS[case]
    rig.catch_up()
    rig.source.sql(f"USE shop; {statements}")
    error = rig.replica.wait_for_receiver_error()
    assert cause in error
    assert "binlog.000001:" in error
    stream = changes.run_tail("-c", rig.relay.config_file, *rig.source.binlogs())
    assert (cause in stream.stderr.decode()) == (case not in ("key", "cascade"))
    masking.assert_hidden(rig.proxy.traffic() + stream.stdout + stream.stderr)


@pytest.mark.parametrize("version", ["8.4", "mariadb"])
def test_only_gtids_can_resume_but_mysqlbinlog_may_read(lab, version):
    rig = Rig(lab, version)
    rig.source.sql(masking.user(1))
    rig.catch_up()
    script = tools.mysqlbinlog(version, "-vv", FIRST_POSITION.file, remote=rig.relay.endpoint())
    assert "='ed 1'" in script
    masking.assert_hidden(script.encode())
    rig.replica.follow(rig.relay.endpoint(), start=FIRST_POSITION)
    assert "replicate by GTID" in rig.replica.wait_for_receiver_error()


def test_check_names_each_rule_that_does_not_suit_its_table(lab):
    source = lab.server()
    sql_of("""CREATE TABLE t (
        id INT PRIMARY KEY, n TINYINT, code CHAR(8) UNIQUE, d DATE NOT NULL, f FLOAT(5,2), j JSON,
        g VARCHAR(9) CHARACTER SET gbk
    )""")(source)
    masks = {
        ("id", "text:1"): "in a unique index",
        ("n", "text:300"): "cannot hold that value",
        ("n", "last:2"): "not a string",
        ("code", "hash"): "fewer than 16 digits",
        ("g", "hash:20"): "shorter than that",
        ("d", "null"): "NOT NULL",
        ("d", "text:2023-02-29"): "cannot hold that value",
        ("j", "hash"): "a string or an integer",
        ("fax", "null"): "no such column",
    }
    conditions = {
        "g = 'x'": "gbk_chinese_ci",
        "code = 1": "a string in quotes",
        "n = '1x'": "a whole number",
        "n > 1.5": "a whole number",
        "d > '31.01.2024'": "a date such as",
        "d IS NULL": "NOT NULL date",
        "f = 1": "approximately",
        "j = 1": "only IS NULL",
        "tenant = 1": "no such column",
    }
    subscriptions = {
        f"m{number}": {"masks": {"shop.t": {name: mask}}, "mask_key": "k"} for number, (name, mask) in enumerate(masks)
    }
    subscriptions |= {f"r{number}": {"rows": {"shop.t": it}} for number, it in enumerate(conditions)}
    for (name, rules), cause in zip(subscriptions.items(), [*masks.values(), *conditions.values()], strict=True):
        relay = checking.relay_of(lab, source.login.url, {name: rules})
        relay.write_config()
        outcome = operating.attempt(relay, "check")
        assert (outcome.returncode, cause in " ".join(outcome.stdout.split())) == (1, True), (rules, outcome.stdout)
    for rules, cause in [
        ({"rows": {"shop.t": "LOWER(g) = 'x'"}}, "not understood at `LOWER(g)"),
        ({"masks": {"shop.t": {"g": "hash"}}}, "set `mask_key`"),
        ({"masks": {"shop.t": {"g": "stars"}}}, "is not a mask"),
        ({"masks": {"shop": {"t": {"g": "null"}}}}, "in quotes"),
    ]:
        relay = checking.relay_of(lab, source.login.url, {"s": rules})
        relay.write_config()
        assert cause in operating.refusal(relay, "check")


@matrix(["8.4"], version=VERSIONS)
def test_mirrors_snapshots_verify_and_tail_apply_the_same_rules(lab, version):
    source, target = lab.server(version), lab.server(version)
    masking.create(source)
    with contextlib.closing(Postgres()) as postgres:
        postgres.reset()
        sinks = {"copy": target.root.url, "postgres": postgres.url}
        subscriptions = {
            name: {**masking.RULES, "snapshot": "initial", "sink": {"type": "sql", "url": url, "mirror": True}}
            for name, url in sinks.items()
        }
        subscriptions["postgres"]["tables"], subscriptions["postgres"]["include"] = ["shop.users"], None
        with masking.Writer(source) as writer:
            until(lambda: writer.count > 80 or not writer.is_alive(), "the first rows")
            relay = lab.relay(source, subscriptions)
            until(lambda: writer.count > 200 or not writer.is_alive(), "more rows")
            relay.kill()
            relay.start()
        expected = masking.expected(source)
        until(lambda: operating.attempt(relay, "status").returncode == 0, "the relay to start")
        for name in sinks:
            snapshots.wait_until_done(relay, name)
        sql_targets.wait_for(relay, source, target)
        assert masking.found(target) == expected
        emails = sorted((it[0], it[3]) for it in expected["users"])
        until(lambda: sorted(postgres.rows("SELECT id, email FROM shop.users")) == emails, "the users in PostgreSQL")
        for name in sinks:
            assert "rows, equal" in operating.command(relay, "verify", name)
    for output in ("canal-json", "canal-protobuf", "debezium-json", "text"):
        printed = changes.tail("-c", relay.config_file, "--subscription", "copy", "--format", output, *source.binlogs())
        assert emails[0][1].encode() in printed
        masking.assert_hidden(printed)
    masking.assert_hidden(b"".join(it.read_bytes() for it in [*target.binlogs(), relay.log]))
