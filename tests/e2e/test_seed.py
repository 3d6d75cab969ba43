"""`binrelay seed` makes a replica's starting point while the source is written to."""

import copy

from e2e import changes, filtered, masking, operating
from e2e.common import assert_same_data
from e2e.scenarios import prepare_xa
from harness.matrix import matrix
from harness.programs import VERSIONS
from harness.relay import PASSWORD
from harness.wait import until


def seed(lab, relay, target):
    """Runs the printed statements as a user would."""
    outcome = operating.attempt(relay, "seed", "shop", target.root.url)
    assert outcome.returncode == 0, outcome.stderr
    target.sql(outcome.stdout.replace("<password>", PASSWORD))
    return lab.idle_replica(target)


@matrix(["8.4", "mariadb"], version=VERSIONS)
def test_a_seeded_replica_equals_select_with_the_same_rules(lab, version):
    source, target = lab.server(version), lab.server(version)
    masking.create(source)
    with masking.Writer(source) as writer:
        until(lambda: writer.count > 100 or not writer.is_alive(), "the first rows")
        source.purge()
        # A second connection under this id would stop the relay.
        relay = lab.relay(source, {"shop": copy.deepcopy(masking.RULES)}, server_id=77)
        replica, seen = seed(lab, relay, target), writer.count
        until(lambda: writer.count > seen + 100 or not writer.is_alive(), "more writes")
    replica.wait_for(source)
    assert masking.found(target) == masking.expected(source)
    assert (
        target.value("SELECT @@gtid_slave_pos") == source.gtids()
        if target.is_mariadb
        else target.gtids() == source.gtids()
    )
    assert "binrelay_seed" not in repr(target.sql("SHOW DATABASES"))
    masking.assert_hidden(repr(target.contents()).encode())
    assert "it has tables in `shop`" in operating.refusal(relay, "seed", "shop", target.root.url)


def test_rules_follow_the_renames_and_copies_of_earlier_files(lab):
    source, target, mirror = lab.server(), lab.server(), lab.server()
    source.sql("CREATE DATABASE shop; CREATE TABLE shop.users (id INT PRIMARY KEY, email TEXT, card TEXT)")
    rules = {"masks": {"shop.users": {"email": "null", "card": "last:2"}}, "rows": {"shop.users": "id = 1"}}
    relay = lab.relay(source, {"shop": dict(rules), "copy": {**rules, **operating.mirror_of(mirror)}})
    source.sql("""
        USE shop; INSERT INTO users VALUES (1, 'classified', 'classified 42'), (2, 'classified', 'classified');
        CREATE TABLE copied LIKE users; INSERT INTO copied SELECT * FROM users;
        ALTER TABLE users RENAME COLUMN card TO pan; RENAME TABLE users TO people
    """)
    source.rotate()
    relay.wait_for(source, "shop")
    seed(lab, relay, target)
    assert target.contents() == {"shop.copied": [(1, None, "42")], "shop.people": [(1, None, "42")]}
    until(lambda: mirror.contents(r"shop\..*") == target.contents(), "the mirror")
    assert ", equal" in operating.command(relay, "verify", "copy")
    printed = changes.tail("-c", relay.config_file, "--subscription", "shop", "--snapshot", "--no-follow")
    assert printed.count(b'"42"') == 2
    masking.assert_hidden(printed)


def test_a_filtered_replica_without_gtids_is_seeded_by_position(lab):
    source, target = filtered.source(lab, "5.7", "position"), lab.server("5.7", gtids=False)
    source.sql("INSERT INTO shop.orders VALUES (1, 'a'); INSERT INTO shop.secret VALUES (1, 'classified')")
    source.purge()
    relay = lab.relay(source, {"shop": dict(filtered.FILTER)})
    assert "gtid_mode differs" in operating.refusal(relay, "seed", "shop", lab.server("5.7").root.url)
    seed(lab, relay, target)
    source.sql("INSERT INTO shop.orders VALUES (2, 'b')")
    until(lambda: target.value("SELECT COUNT(*) FROM shop.orders") == 2, "the second row")
    assert target.contents() == source.contents(filtered.WANTED)


def test_it_does_not_stop_between_the_halves_of_an_xa_transaction(lab):
    source, target = lab.server(), lab.server()
    source.sql("CREATE DATABASE shop; CREATE TABLE shop.t (id INT PRIMARY KEY)")
    relay = lab.relay(source, {"shop": {"include": r"shop\..*"}})
    prepare_xa(source, "x", "INSERT INTO shop.t VALUES (1)")
    seeding = lab.spawn([operating.binary(), "seed", "-c", relay.config_file, "shop", target.root.url], "seed")
    until(lambda: "waiting for a prepared XA transaction" in (lab.directory / "seed.log").read_text(), "it to wait")
    source.sql("XA COMMIT 'x'")
    until(lambda: not seeding.running, "the seed to end")
    replica = lab.idle_replica(target)
    replica.follow(relay.endpoint())
    source.sql("INSERT INTO shop.t VALUES (2)")
    assert_same_data(replica, source)
