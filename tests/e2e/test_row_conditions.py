"""Holds random `rows` conditions against the server's own WHERE."""

import contextlib
import copy
import gzip
import itertools
import os
import random
import signal

from e2e import changes, masking
from harness import collations, events, monitoring
from harness.matrix import matrix
from harness.programs import VERSIONS
from harness.wait import until

ZONE = "+05:30"
LETTERS = [*"aAbsS _%\\\t'", *"äÄáßÿÅœ€"]
FAR = [*"ıİ\u0301\u00adйи一丁豈가😀😁\U00020000ﬁ", "\uf900", "\u2f00", "\u326e", "ss", "fi"]
WHOLE = ["0", "1", "2", "7", "127", "255", "9223372036854775807", "9223372036854775806", "TRUE"]
NEGATIVE = ["-1", "-128", "-9223372036854775808"]
FRACTIONS = ["1.5", "-1.5", "0.1", "-0.01", "1.500", "99999.99", ".5", "-0.0", "1" + "0" * 30]
DATES = ["'2024-02-29'", "'2024-02-29 00:00:00'", "'2024-02-29 13:04'", "'2024-02-29T13:04:05'", "'1971-01-01'"]
TIMES = ["'00:00:00'", "'-01:00:00'", "'13:04:05'", "'100:00:00'"]
OPERATORS = ["=", "=", "<>", "!=", "<", "<=", ">", ">=", "<=>"]


def quoted(text):
    return "'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


class Columns:
    """Each column's type, and what to store in it and compare it with."""

    def __init__(self, version, dice):
        def text(alphabet):
            return lambda: quoted("".join(dice.choices([*dice.sample(alphabet, 2), "a", "s"], k=dice.randrange(4))))

        def one_of(*lists):
            return lambda: dice.choice([it for values in lists for it in values])

        western, world = text(LETTERS), text(LETTERS + FAR)
        in_bmp = text(LETTERS + [it for it in FAR if it <= "\uffff"])
        named = ["general_ci", "unicode_ci", "unicode_520_ci", "bin"]
        named += ["0900_ai_ci", "0900_bin"] if version not in ("5.7", "mariadb") else []
        self.strings = {
            **{f"VARCHAR(9) COLLATE utf8mb4_{it}": world for it in named},
            "VARCHAR(9)": world,
            "CHAR(9) CHARACTER SET utf8mb4": world,
            "TEXT CHARACTER SET utf8 BINARY": in_bmp,
            "NCHAR(9)": in_bmp,
            "VARCHAR(9) CHARACTER SET latin1": western,
            "VARCHAR(9) COLLATE latin1_bin": western,
            "VARCHAR(9) CHARACTER SET ascii": text(LETTERS[:11]),
            "BINARY(2)": text([*"aA \0"]),
            "BLOB": world,
            "ENUM('b', 'Ä', 'ss', 's')": one_of(["'b'", "'a'", "'Ä'", "'ss'", "'S'", "'ß'", "''", "'%s'"]),
        }
        self.others = {
            **dict.fromkeys(["TINYINT", "BIGINT"], one_of(WHOLE, NEGATIVE)),
            **dict.fromkeys(["INT UNSIGNED", "BIGINT UNSIGNED", "BIT(8)"], one_of(WHOLE, ["18446744073709551615"])),
            **dict.fromkeys(["DECIMAL(7,2)", "DECIMAL(40,10)"], one_of(WHOLE, NEGATIVE, FRACTIONS)),
            **dict.fromkeys(["FLOAT", "DOUBLE"], one_of(WHOLE[:6], FRACTIONS[:-1], ["1e3", "1.5e0"])),
            "MEDIUMINT": one_of(["'7'", "'-1'", "'255'"]),
            "YEAR": one_of(["1901", "2024", "2155"]),
            **dict.fromkeys(["DATE", "DATETIME", "TIMESTAMP NULL"], one_of(DATES)),
            **dict.fromkeys(["DATETIME(3)", "TIMESTAMP(1) NULL"], one_of(DATES, ["'2024-02-29 13:04:05.5'"])),
            "TIME": one_of(TIMES),
            "TIME(2)": one_of(TIMES, ["'13:04:05.5'", "'-00:00:00.5'"]),
        }
        self.all = {f"c{number}": it for number, it in enumerate((self.strings | self.others).items())}
        self.dice = dice

    def row(self, number):
        def value(kind, constant):
            special = ["NULL", "0" if kind.startswith(("DATE", "TIMESTAMP", "YEAR", "ENUM")) else "NULL"]
            return self.dice.choice(special) if self.dice.random() < 0.15 else constant()

        return f"({number}, {', '.join(value(*it) for it in self.all.values())})"

    def condition(self, depth=2):
        dice = self.dice
        if depth and dice.random() < 0.3:
            parts = [self.condition(depth - 1) for _ in range(2)]
            return dice.choice(["{} AND {}", "({} or {})", "NOT ({} OR {})", "not {} OR {}"]).format(*parts)
        name, (kind, constant) = dice.choice(list(self.all.items()))
        negation, is_string = dice.choice(["", "NOT "]), kind in self.strings
        if is_string and dice.random() < 0.1:
            name = f"BINARY {name}"
        null = constant() if kind.split("(")[0] == "TIME" else "NULL"
        forms = [
            f"{name} {dice.choice(OPERATORS)} {constant()}",
            f"{name} {dice.choice(OPERATORS)} {constant()}",
            f"{constant()} {dice.choice(OPERATORS)} {name.upper()}",
            f"{name} {negation}IN ({constant()}, {constant()}{dice.choice(['', '', f', {null}'])})",
            f"{name} {negation}BETWEEN {constant()} AND {constant()}",
            dice.choice([f"{name} IS {negation}NULL", f"{name} {dice.choice(OPERATORS)} {null}"]),
        ]
        if is_string:
            forms += [f"{name} {negation}LIKE {constant()[:-1]}{end}'" for end in ("%", "", "_%")]
        return dice.choice(forms)


@matrix(["5.7-log", "8.4-snapshot"], version=VERSIONS, way=("log", "snapshot"))
def test_a_condition_passes_the_rows_that_the_server_selects(lab, version, way):
    source, dice = lab.server(version), random.Random(f"{os.environ.get('BINRELAY_TEST_SEED', '1')}{version}{way}")
    columns, session = Columns(version, dice), f"SET sql_mode = '', time_zone = '{ZONE}';"
    conditions = [columns.condition() for _ in range(250)]
    source.sql(f"""
        {session} CREATE DATABASE d COLLATE utf8mb4_unicode_ci;
        CREATE TABLE d.model (id INT PRIMARY KEY, {", ".join(f"{name} {it[0]}" for name, it in columns.all.items())});
        INSERT INTO d.model VALUES {", ".join(map(columns.row, range(80)))}
    """)
    for number in range(len(conditions)):
        source.sql(f"{session} CREATE TABLE d.t{number} LIKE d.model; INSERT INTO d.t{number} SELECT * FROM d.model")
    rules = {f"d.t{number}": it.replace("${", "$${") for number, it in enumerate(conditions)}
    subscription = {"rows": rules, "time_zone": ZONE, "include_columns": {r"d\..*": ["id"]}}
    if way == "snapshot":
        del subscription["include_columns"]
        source.purge()
    relay = lab.idle_relay({"source": {"main": {"url": source.login.url}}, "subscription": {"s": subscription}})
    relay.write_config()
    inputs = ["--snapshot", "--no-follow"] if way == "snapshot" else source.binlogs()
    messages = changes.flat("-c", relay.config_file, "--subscription", "s", *inputs)

    differences, sizes = [], set()
    for number, condition in enumerate(conditions):
        ours = {int(row["id"]) for _, row in changes.rows(messages, f"t{number}")}
        theirs = {it for (it,) in source.sql(f"{session} SELECT id FROM d.model WHERE {condition}")}
        sizes.add(len(theirs))
        if ours != theirs:
            named = [name for name in columns.all if name in condition.lower().replace("(", " ").split()]
            row = source.sql(f"{session} SELECT {', '.join(named)} FROM d.model WHERE id = {min(ours ^ theirs)}")
            kinds = [columns.all[it][0] for it in named]
            differences.append(
                f"{condition!r} on {kinds}: the server {'takes' if min(ours ^ theirs) in theirs else 'omits'} {row}"
            )
    assert not differences, "\n".join(differences)
    assert len(sizes) > 40


@matrix(["8.4"], version=VERSIONS)
def test_a_client_is_sent_the_same_events_when_it_shares_the_row_index(lab, version):
    source, dice = lab.server(version), random.Random(f"{os.environ.get('BINRELAY_TEST_SEED', '1')}{version}")
    columns = Columns(version, dice)
    masking.create(source)
    with masking.Writer(source) as writer:
        until(lambda: writer.count > 150 or not writer.is_alive(), "writes")
    source.set_global(**{"log_bin_compress" if source.is_mariadb else "binlog_rows_query_log_events": 0})
    definitions = ", ".join(f"{name} {it[0]}" for name, it in columns.all.items())
    source.sql(
        f"SET sql_mode = ''; CREATE DATABASE d; CREATE TABLE d.t (id INT PRIMARY KEY, {definitions}) CHARSET utf8mb4"
    )
    for first in range(0, 120, 12):
        rows = [
            ", ".join(columns.row(first + it) for it in numbers) for numbers in ([0], [1], range(2, 12), range(1, 4))
        ]
        inserts = "; ".join(f"REPLACE INTO d.t VALUES {it}" for it in rows)
        source.sql(f"SET sql_mode = ''; {inserts}; DELETE FROM d.t WHERE id = {first // 2}")
    source.rotate()
    subscriptions = {
        f"s{it}": {"rows": {"d.t": columns.condition().replace("${", "$${")}, "include": "d.t"} for it in range(120)
    }
    subscriptions["shop"] = copy.deepcopy(masking.RULES)
    subscriptions["few"] = {"rows": {r"shop\.(users|contacts)|d\.t": "id IN (3, 14) OR id BETWEEN 30 AND 40"}}
    relay = lab.idle_relay({"threads": 1, "source": {"main": {"url": source.login.url}}, "subscription": subscriptions})
    relay.config["source"]["main"]["start"] = "earliest"
    relay.start()
    relay.wait_for(source)

    alone = {name: events.dump(relay.endpoint(name)) for name in subscriptions}
    with events.Dump(relay.endpoint("few"), server_id=99) as other:
        next(iter(other))
        differing = [it for name, it in subscriptions.items() if events.dump(relay.endpoint(name)) != alone[name]]
    assert not differing
    assert len({sum(len(it.raw) for it in sent) for sent in alone.values()}) > 40


def tenant_writes(dice, first_id, count):
    """Small transactions on the tables a, b and c, of which some rows move between the tenants."""
    for number in range(first_id, first_id + count):
        one, other = dice.choices("abc", k=2)
        row = f"({number}, {dice.randrange(40)}, {dice.randrange(40)}, REPEAT('x', {dice.randrange(900)}))"
        yield f"""
            USE {dice.choice(["d", "d", "mysql"])}; BEGIN; INSERT INTO d.{one} (id, tenant, n, pad) VALUES {row};
            {"SAVEPOINT s;" if number % 50 == 0 else ""}
            UPDATE d.{other} SET tenant = {dice.randrange(40)} WHERE id = {dice.randrange(number + 1)}; COMMIT"""


@matrix(["8.4", "mariadb"], version=VERSIONS)
def test_tenants_that_share_batches_follow_ddl(lab, version):
    source, dice = lab.server(version), random.Random(1)
    source.set_global(**{"binlog_annotate_row_events" if source.is_mariadb else "binlog_rows_query_log_events": 0})
    source.sql("CREATE DATABASE d; CREATE TABLE d.a (id INT PRIMARY KEY, tenant INT, n INT, pad TEXT)")
    source.sql("CREATE TABLE d.b LIKE d.a; CREATE TABLE d.c (id INT PRIMARY KEY, tenant INT, n INT, pad TEXT)")
    tenants = {f"t{it}": {"include": r"d\..*", "rows": {r"d\..*": f"tenant = {it}"}} for it in range(3)}
    tenants["t1"]["exclude"] = r"d\.c"
    relay = lab.idle_relay({"threads": 1, "source": {"main": {"url": source.login.url}}, "subscription": tenants})
    relay.config["source"]["main"]["start"] = "earliest"
    relay.start()
    relay.wait_for(source)
    replica = lab.replica(relay.endpoint("t0"), version, parallel=True)
    # The first two change where the condition's column is, but not the table map.
    changes_of_layout = [
        "ALTER TABLE d.a MODIFY tenant INT AFTER n",
        "RENAME TABLE d.a TO d.old, d.b TO d.a, d.old TO d.b",
        "ALTER TABLE d.c ADD added BIGINT FIRST",
    ]
    with contextlib.ExitStack() as stack:
        dumps = {it: stack.enter_context(events.Dump(relay.endpoint(it), server_id=99)) for it in tenants}
        for step, ddl in enumerate(changes_of_layout):
            # A backlog arrives in batches of many transactions.
            os.kill(relay.process.pid, signal.SIGSTOP)
            try:
                before, after = tenant_writes(dice, step * 800, 500), tenant_writes(dice, step * 800 + 500, 300)
                source.sql(";".join([*before, ddl, *after]))
            finally:
                os.kill(relay.process.pid, signal.SIGCONT)
            replica.wait_for(source)
        end = source.position().offset
        shared = {
            name: events.stored(itertools.takewhile(lambda it: it.log_pos != end, dump)) for name, dump in dumps.items()
        }
    for table in "abc":
        assert replica.server.sql(f"SELECT * FROM d.{table}") == source.sql(f"SELECT * FROM d.{table} WHERE tenant = 0")
    sent = 'binrelay_subscription_transactions_total{source="main",subscription="t0"}'
    until(lambda: monitoring.metrics(relay)[sent] == 2 * (4 + 3 * 801), "each transaction to be counted once")
    replica.control("STOP REPLICA")
    until(lambda: not any(v for k, v in monitoring.metrics(relay).items() if "_clients{" in k), "the clients to leave")
    for name, received in shared.items():
        assert events.stored(events.dump(relay.endpoint(name)))[:-1] == received


@matrix(["8.4"], version=VERSIONS)
def test_a_condition_that_always_holds_changes_no_masked_event(lab, version):
    """Masks without conditions take fast paths."""
    source = lab.server(version)
    masking.create(source)
    source.set_global(**{"binlog_annotate_row_events" if source.is_mariadb else "binlog_rows_query_log_events": 0})
    with masking.Writer(source) as writer:
        until(lambda: writer.count > 150 or not writer.is_alive(), "writes")
    masks = {name: masking.RULES[name] for name in ("mask_key", "masks")}
    always = {"shop.users": "id >= 0", "shop.contacts": "id >= 0", "shop.visits": "user_id >= 0"}
    relay = lab.relay(source, {"all": {}, "masks": masks, "both": {**masks, "rows": always}})
    relay.wait_for(source)
    sent = {name: events.dump(relay.endpoint(name)) for name in ("all", "masks", "both")}
    assert sent["masks"] == sent["both"] != sent["all"]


@matrix([], version=VERSIONS)
def test_the_weight_tables_are_the_servers(lab, version):
    server = lab.server(version)
    for name in collations.COLLATIONS:
        if "0900" not in name or version not in ("5.7", "mariadb"):
            is_equal = collations.table(server, name) == gzip.decompress(collations.path(name).read_bytes()).decode()
            assert is_equal, name
