"""A small workload, and the comparisons that most tests end with."""

import hashlib

from harness import events


def create_orders(source):
    source.sql("CREATE DATABASE shop; CREATE TABLE shop.orders (id INT AUTO_INCREMENT PRIMARY KEY, note LONGBLOB)")


def add_order(source, size=20, fill="abcdefghijklmnopqrstuvw"):
    # The period of `fill` does not divide the packet size, so misplaced pieces show.
    source.sql(f"INSERT INTO shop.orders (note) VALUES (LEFT(REPEAT('{fill}', {size // len(fill) + 1}), {size}))")


def work(source):
    """Several transactions of several statements, over a rotation."""
    add_order(source)
    source.sql("""
        BEGIN;
        INSERT INTO shop.orders (note) VALUES ('one'), ('two'), (NULL);
        UPDATE shop.orders SET note = CONCAT(note, '+') ORDER BY id DESC LIMIT 3;
        DELETE FROM shop.orders ORDER BY id LIMIT 1;
        COMMIT
    """)
    source.rotate()
    add_order(source, 30_000)


def busy_source(lab, version="8.4", **settings):
    """A server that has done some `work`."""
    source = lab.server(version, **settings)
    create_orders(source)
    work(source)
    return source


def fingerprints(paths):
    contents = {path.name: events.file_bytes(path) for path in paths}
    return {name: (len(data), hashlib.sha256(data).hexdigest()) for name, data in contents.items()}


def assert_same_files(relay, source, *, first=1, name="main", subscription=None):
    """The relay catches up, and then holds exactly the source's files from number `first` on."""
    relay.wait_for(source, subscription)
    assert fingerprints(relay.binlogs(name)) == fingerprints(source.binlogs()[first - 1 :])


def assert_same_data(replica, source, tables=".*"):
    """The replica catches up, and then holds exactly the matching tables, and all of the source's GTIDs."""
    replica.wait_for(source)
    assert replica.server.contents() == source.contents(tables)
    if not source.is_mariadb or replica.status()["Using_Gtid"] != "No":
        assert replica.server.gtids() == source.gtids()
