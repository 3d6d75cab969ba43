"""Each shortcut in sending or encoding delivers what the plain way delivers."""

import contextlib
import itertools
import os
import re
import subprocess
from pathlib import Path

import pymysql
import pytest

from e2e.common import add_order, assert_same_data, create_orders, work
from harness import debian, events, process, tools
from harness.endpoint import Position, execute
from harness.lab import FIRST_POSITION
from harness.matrix import MODES, matrix
from harness.programs import VERSIONS
from harness.relay import binary
from harness.wait import until

_server_ids = itertools.count(9000)


def add_backlog(source, count=600):
    """About 24 MB, which is more than the sockets of a stalled client hold."""
    insert = "INSERT INTO shop.orders (note) VALUES (REPEAT(SHA2({}, 256), 625))"
    with source.root.connect() as session:
        for number in range(count):
            execute(session, insert.format(number))


def backlogged(lab, version="8.4", gtids=True, **source_settings):
    source = lab.server(version, gtids=gtids)
    create_orders(source)
    add_backlog(source)
    relay = lab.relay(source, **source_settings)
    relay.wait_for(source)
    return source, relay


def replica_dump(relay, start=None):
    """It asks as a replica does, which is what qualifies a client for packet files."""
    return events.Dump(relay.endpoint(), start, server_id=next(_server_ids), as_replica=True)


def packet_files(relay):
    found = []
    for link in Path(f"/proc/{relay.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if re.fullmatch(rf"{re.escape(str(relay.data))}/.*#\d+ \(deleted\)", str(link.readlink())):
                found.append(link)
    return found


@contextlib.contextmanager
def stalled_readers(source, relay):
    """Two clients stall, and a third passes them. It starts late, so its packets have other numbers."""
    stored = events.read(*source.binlogs())
    first_commit = next(index for index, event in enumerate(stored) if event.type == events.Type.XID)
    expected = stored[first_commit + 1 :]
    with replica_dump(relay) as first, replica_dump(relay) as second:
        # Both must have started, or the third finds nobody behind it.
        assert not any(next(iter(it)).is_stored for it in (first, second))
        with replica_dump(relay, Position(FIRST_POSITION.file, stored[first_commit].log_pos)) as third:
            assert events.take_stored(third, len(expected)) == expected
        yield first, second


@pytest.mark.every_driver
@matrix(["8.4-gtid", "mariadb-position"], version=VERSIONS, mode=MODES)
def test_a_replica_catches_up_from_packet_files(lab, version, mode):
    source, relay = backlogged(lab, version, gtids=mode == "gtid")
    with stalled_readers(source, relay):
        assert packet_files(relay)
        replica = lab.replica(relay.endpoint(), version, mode=mode)
        assert_same_data(replica, source)

    until(lambda: not packet_files(relay), "the packet files to go with their last reader")
    replica.control("STOP REPLICA")
    work(source)
    replica.control("START REPLICA")
    assert_same_data(replica, source)


@matrix(["8.4", "mariadb"], version=VERSIONS)
def test_only_replicas_are_sent_heartbeats_as_padding(lab, version):
    source, relay = backlogged(lab, version)
    expected = events.read(*source.binlogs())
    with stalled_readers(source, relay) as (stalled, _):
        assert not any(event.is_heartbeat for event in events.dump(relay.endpoint()))
        remote = tools.mysqlbinlog(version, FIRST_POSITION.file, remote=relay.endpoint())
        assert remote == tools.mysqlbinlog(version, FIRST_POSITION.file, remote=source.login)

        received = list(itertools.takewhile(lambda event: event != expected[-1], stalled))
        assert events.stored(received) == expected[:-1]
        padding = [(before, event) for before, event in itertools.pairwise(received) if event.is_heartbeat]
        assert padding
        assert all(event.log_pos == before.log_pos for before, event in padding)


def test_a_damaged_packet_file_is_never_sent(lab):
    source, relay = backlogged(lab)
    expected = events.read(*source.binlogs())
    with stalled_readers(source, relay) as (stalled, _):
        # The pages leave the cache, and come back as zeros.
        for path in packet_files(relay):
            size = path.stat().st_size
            os.truncate(path, 0)
            os.truncate(path, size)
        received = []
        with pytest.raises(pymysql.OperationalError):
            received.extend(event for event in stalled if event.is_stored)
        assert received == expected[: len(received)]
        relay.wait_for_log("a temporary file in the data directory cannot be read")
        assert_same_data(lab.replica(relay.endpoint()), source)


def test_packet_files_count_against_retain_size(lab):
    source, relay = backlogged(lab, retain_size="32MiB")
    log_size = sum(path.stat().st_size for path in relay.binlogs())
    with stalled_readers(source, relay):
        assert 0 < sum(path.stat().st_size for path in packet_files(relay)) <= (32 << 20) - log_size


@pytest.mark.every_driver
def test_a_live_reader_that_stalls_loses_nothing_and_delays_nobody(lab):
    source = lab.server()
    create_orders(source)
    relay = lab.relay(source)
    relay.wait_for(source)
    start = source.position()
    with replica_dump(relay, start) as stalled, replica_dump(relay, start) as prompt:
        for size in [100, 20_000] * 300:
            add_order(source, size)
            next(event for event in prompt if event.type == events.Type.XID)
        expected = events.stored(events.dump(source.login, start))
        assert events.take_stored(stalled, len(expected)) == expected


@pytest.mark.parametrize("format_name", ["canal-json", "canal-protobuf", "debezium-json"])
def test_tail_prints_the_same_on_one_core_and_on_all(lab, format_name):
    source = lab.server()
    source.sql("CREATE DATABASE sbtest")
    shape = {"tables": 3, "table_size": 2000}
    process.run(tools.sysbench(source.root, "sbtest", "prepare", **shape))
    for column in ("a", "b"):
        process.run(tools.sysbench(source.root, "sbtest", "run", **shape, events=700, time=0))
        source.sql(f"ALTER TABLE sbtest.sbtest2 ADD {column} INT DEFAULT 7 AFTER id")

    def printed(cores):
        command = [binary(), "tail", "--format", format_name, *source.binlogs()]
        output = subprocess.check_output(command, preexec_fn=lambda: os.sched_setaffinity(0, cores))
        clocks = rb'"(id|ts)":\d+,"(isDdl|type)"|"ts_ms":\d+,"ts_us":\d+,"ts_ns":\d+}}\n|"ts_ms":\d+,"databaseName"'
        return re.sub(clocks, b"", output)

    cores = os.sched_getaffinity(0)
    assert printed(cores) == printed({min(cores)})


@pytest.mark.full
def test_the_neon_code_agrees_with_the_scalar_code(tmp_path):
    target, source = "aarch64-unknown-linux-musl", Path(__file__).parents[2] / "crates/cdc/src/change/text/simd.rs"
    process.run(["rustup", "target", "add", target])
    build = ["rustc", "--edition=2024", "--test", "-O", f"--target={target}", "-Clinker=rust-lld"]
    process.run([*build, "-o", tmp_path / "simd", source])
    qemu = debian.unpack("qemu-user", ["qemu-user"]) / "bin/qemu-aarch64"
    assert "1 passed" in process.run([qemu, tmp_path / "simd"])
