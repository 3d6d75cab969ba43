"""The largest loads that are promised, and the memory that they may take. The plain run takes a fraction of each."""

import contextlib
import hashlib
import re
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from e2e.common import add_order, create_orders
from harness import events
from harness.events import Type
from harness.matrix import matrix

MIB = 1 << 20
BASE_MEMORY = 256 * MIB
SUBSCRIPTIONS = {"all": {}, "shop": {"include": r"shop\..*"}}


def peak_memory(relay):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{relay.process.pid}/status").read_text())[1]) << 10


def digest(login):
    """Of a whole dump, without holding it."""
    total = hashlib.sha256()
    with events.Dump(login) as dump:
        for event in dump:
            if event.is_stored:
                total.update(event.raw)
    return total.hexdigest()


@matrix(["300"], megabytes=("300", "1000"))
def test_a_transaction_larger_than_memory_streams(lab, megabytes):
    source = lab.server()
    source.sql("CREATE DATABASE shop; CREATE TABLE shop.t (note LONGBLOB) ENGINE = BLACKHOLE")
    relay = lab.relay(source, {name: dict(table) for name, table in SUBSCRIPTIONS.items()})
    source.sql(f"""
        SET cte_max_recursion_depth = 100000;
        INSERT INTO shop.t
        WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {int(megabytes) * 50})
        SELECT REPEAT(LPAD(i, 10, 'x'), 2000) FROM n
    """)
    relay.wait_for(source)
    assert sum(path.stat().st_size for path in relay.binlogs()) > int(megabytes) * 1_000_000
    assert {digest(relay.endpoint(name)) for name in SUBSCRIPTIONS} == {digest(source.login)}
    assert peak_memory(relay) < BASE_MEMORY


def test_a_large_row_is_held_once_for_all_readers(lab):
    source = lab.server()
    source.sql("CREATE DATABASE shop; CREATE TABLE shop.orders (note LONGBLOB) ENGINE = BLACKHOLE")
    relay = lab.relay(source, {name: dict(table) for name, table in SUBSCRIPTIONS.items()})
    size = 100_000_000
    with contextlib.ExitStack() as stalled:
        for number in range(8):
            stalled.enter_context(events.Dump(relay.endpoint(), server_id=100 + number))
        add_order(source, size, fill="abcdefg" * 1000)
        relay.wait_for(source)
        with ThreadPoolExecutor() as threads:
            digests = set(threads.map(digest, map(relay.endpoint, SUBSCRIPTIONS)))
    assert digests == {digest(source.login)}
    assert peak_memory(relay) < BASE_MEMORY + 2 * size


@matrix(["100"], subscribers=("100", "1000"))
def test_many_subscribers_half_of_them_stalled(lab, subscribers):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    source = lab.server()
    create_orders(source)
    for _ in range(80):
        add_order(source, 100_000)
    names = [f"s{number}" for number in range(int(subscribers))]
    relay = lab.relay(source, {name: {"include": rf"shop\..*, {name}\..*"} for name in names})
    relay.wait_for(source)
    start = source.position()
    with contextlib.ExitStack() as stack:
        dumps = [
            stack.enter_context(events.Dump(relay.endpoint(name), start if number % 2 else None, server_id=number + 1))
            for number, name in enumerate(names)
        ]
        for _ in range(5):
            add_order(source)
        expected = events.stored(events.dump(source.login, start))
        for live in dumps[1::2]:
            assert events.take_stored(live, len(expected)) == expected
        everything = events.stored(events.dump(source.login))
        assert events.take_stored(dumps[0], len(everything)) == everything
        assert peak_memory(relay) < BASE_MEMORY


@matrix(["2000"], tables=("2000", "100000"))
def test_many_tables(lab, tables):
    source = lab.server("5.7", options={"sync-frm": 0})
    source.sql("CREATE DATABASE shop")
    relay = lab.relay(source, {"even": {"include": r"shop\.t\d*[02468]"}})
    for first in range(0, int(tables), 1000):
        statements = "CREATE TABLE shop.t{0} (a INT) ENGINE = BLACKHOLE; INSERT INTO shop.t{0} VALUES (1);"
        source.sql("".join(map(statements.format, range(first, first + 1000))))
    relay.wait_for(source)
    with events.Dump(relay.endpoint()) as dump:
        maps = (event.raw for event in dump if event.type == Type.TABLE_MAP)
        assert [int(re.search(rb"shop\0.t(\d+)\0", raw, re.S)[1]) for raw in maps] == list(range(0, int(tables), 2))
    assert peak_memory(relay) < BASE_MEMORY
