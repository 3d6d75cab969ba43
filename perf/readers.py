"""The server's CPU for readers that catch up, beside mysqld and a plain send."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.endpoint import Endpoint, Position
from harness.lab import Lab
from harness.ports import HOST
from harness.relay import Relay, Table
from harness.server import Server
from perf import dump, loads, usage
from perf.report import Comparison

READERS = 32
TLS_READERS = 8
UNIT = "CPU-s/GB"
_TABLE_MAP, _ROWS = 19, (30, 31, 32)


def subscriptions() -> dict[str, Table]:
    """Each filter has patterns of its own, and leaves out one of the 20 tables of `oltp`."""
    filters = {
        f"own{number}": {"include": rf"sbtest\..*, shop\..*, own{number}\..*", "exclude": rf".*\.{_left_out(number)}"}
        for number in range(READERS)
    }
    return {"all": {}, **filters}


def _left_out(number: int) -> str:
    return f"sbtest{number % 20 + 1}"


def measure(rounds: int) -> Iterator[Comparison]:
    for load in loads.both():
        with Lab() as lab:
            source = loads.source(lab, load.binlog)
            relay = loads.relay(lab, source, subscriptions())
            (recording := lab.directory / "stream").write_bytes(_checked(source.login, relay))
            yield from _compare(load, source, relay, recording, rounds)


def _compare(load: loads.Load, source: Server, relay: Relay, recording: Path, rounds: int) -> Iterable[Comparison]:
    def versus_mysqld(work: str, goal: float | None = None) -> Comparison:
        return Comparison(f"{work}, {load.name}", "mysqld", "MB/CPU-s", goal, in_chart=True)

    work = f"{READERS} staggered readers"
    apart, filtered = versus_mysqld(work, 6), versus_mysqld(f"{work} with filters", 3.5)
    cold, together = versus_mysqld(f"{work}, from disk"), versus_mysqld(f"{READERS} readers in step")
    encrypted = versus_mysqld(f"{TLS_READERS} readers on TLS", 3)
    floor = Comparison(f"{work}, {load.name}", "a bare `sendfile`", "MB/CPU-s", is_floor=True)
    filtered_floor = Comparison(f"{work} with filters, {load.name}", "a bare `send`", "MB/CPU-s", is_floor=True)

    def ours(*arguments: Any, **options: Any) -> float:
        return 1000 / cost(relay.process.pid, *arguments, **options)

    def theirs(count: int, *arguments: Any, **options: Any) -> float:
        return 1000 / cost(source.process.pid, [source.login] * count, *arguments, **options)

    starts, unfiltered = dump.staggered(load.binlog, READERS), [relay.endpoint()] * READERS
    own = [relay.endpoint(f"own{number}") for number in range(READERS)]
    for _ in range(rounds):
        baseline = theirs(READERS, starts)
        apart.add(ours(unfiltered, starts), baseline)
        floor.add(apart.ours[-1], 1000 / plain_cost(recording, "sendfile"))
        filtered.add(ours(own, starts), baseline)
        filtered_floor.add(filtered.ours[-1], 1000 / plain_cost(recording, "send"))
        together.add(ours(unfiltered), theirs(READERS))
        encrypted.add(ours(unfiltered[:TLS_READERS], tls=True), theirs(TLS_READERS, tls=True))
        _evict([*relay.binlogs(), source.data / loads.FILE])
        cold.add(ours(unfiltered, starts), theirs(READERS, starts))
    return (apart, floor, cold, filtered, filtered_floor, together, encrypted)


def _evict(paths: list[Path]) -> None:
    """Removes the files from the page cache."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cost(pid: int, logins: Sequence[Endpoint], starts: Sequence[Position] = (dump.START,), tls: bool = False) -> float:
    """CPU seconds for each gigabyte that the readers received."""
    received: list[int] = []
    return usage.cpu_during(pid, lambda: received.append(dump.together(logins, starts, tls=tls))) / received[0] * 1e9


def plain_cost(recording: Path, call: str) -> float:
    with socket.create_server((HOST, 0), backlog=READERS) as listener:
        streams = [socket.create_connection(listener.getsockname()) for _ in range(READERS)]
        ends = [listener.accept()[0].detach() for _ in streams]
    command = [sys.executable, "-m", "perf.plain_send", call, str(recording), *map(str, ends)]
    with subprocess.Popen(command, pass_fds=ends, stdout=subprocess.PIPE) as sender:
        for end in ends:
            socket.close(end)
        received = dump.drain_all(streams)
        return float(sender.communicate()[0]) / received * 1e9


def _checked(source: Endpoint, relay: Relay) -> bytes:
    """mysqld's stream, once the relay's have shown the same rows."""
    stream = dump.recording(source)
    theirs = list(_rows_events(stream))
    kept = [(table, event) for table, event in theirs if table != _left_out(0).encode()]
    for name, expected in (("all", theirs), ("own0", kept)):
        if not expected or list(_rows_events(dump.recording(relay.endpoint(name)))) != expected:
            raise RuntimeError(f"subscription {name} was sent other rows than mysqld sends")
    return stream


def _rows_events(stream: bytes) -> Iterator[tuple[bytes, bytes]]:
    table = b""
    for event in dump.events(stream):
        if event[4] == _TABLE_MAP:
            table = event[28:].split(b"\0")[1][1:]
        elif event[4] in _ROWS:
            yield table, event
