"""Readers at the end of the log, at 1,000 transactions a second: their cost and their latency."""

import contextlib
import functools
import json
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from harness import process
from harness.endpoint import Endpoint
from harness.lab import Lab
from harness.mysqld import Options
from harness.ports import HOST
from harness.relay import Relay
from harness.server import Server
from perf import dump, loads, usage
from perf.report import Comparison

RATE = 1000
COUNT = 4000
READERS = 32


class Run(NamedTuple):
    """All in microseconds. CPU time is for one transaction."""

    median: float
    p99: float
    source_cpu: float
    relay_cpu: float


def measure(rounds: int) -> Iterator[Comparison]:
    def cost(work: str, peer: str, unit: str, goal: float | None = None) -> Comparison:
        return Comparison(work, peer, unit, goal, is_cost=True)

    cpu, busy = "CPU-µs a transaction", f"{READERS} readers and one catching up"
    alone = Comparison("One live reader", "`cat` as a proxy", cpu, 2, is_cost=True, is_floor=True)
    encrypted = cost("One live reader, with TLS to the source", "without TLS", cpu)
    each = cost(f"Each of {READERS} live readers", "mysqld", cpu, 0.5)
    burden = cost(f"The source, with {READERS} live readers", "with one of its own", cpu, 1.05)
    median, p99, busy_median, busy_p99 = (
        cost(f"Latency, {name}", "straight from mysqld", "µs", goal)
        for name, goal in (("median", 1.2), ("p99", 2), (f"median, {busy}", None), (f"p99, {busy}", None))
    )
    with Lab() as lab:
        source = prepared_source(lab)
        for _ in range(rounds):
            direct, crowded = (run(source, [source.login] * count) for count in (1, READERS))
            with _catching_up(source.login):
                theirs = run(source, [source.login] * READERS)
            relay = loads.relay(lab, source)
            # It also shows that both are sent the same rows.
            run(source, [source.login, relay.endpoint()], relay, count=200)
            one, all_of_them = (run(source, [relay.endpoint()] * count, relay) for count in (1, READERS))
            with _catching_up(relay.endpoint()):
                ours = run(source, [relay.endpoint()] * READERS, relay)
            loads.discard(relay)
            relay = lab.relay(source)
            encrypted.add(run(source, [relay.endpoint()], relay).relay_cpu, one.relay_cpu)
            loads.discard(relay)
            alone.add(one.relay_cpu, _run_through_cat(source).relay_cpu)
            more = READERS - 1
            each.add((all_of_them.relay_cpu - one.relay_cpu) / more, (crowded.source_cpu - direct.source_cpu) / more)
            burden.add(all_of_them.source_cpu, direct.source_cpu)
            median.add(one.median, direct.median)
            p99.add(one.p99, direct.p99)
            busy_median.add(ours.median, theirs.median)
            busy_p99.add(ours.p99, theirs.p99)
    yield from (alone, encrypted, each, burden, median, p99, busy_median, busy_p99)


@contextlib.contextmanager
def _catching_up(login: Endpoint) -> Iterator[None]:
    """One more reader dumps the whole log, again and again."""
    is_done = threading.Event()

    def read() -> None:
        while not is_done.is_set():
            dump.together([login])

    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(read)
        try:
            yield
        finally:
            is_done.set()
        reading.result()


def prepared_source(lab: Lab) -> Server:
    """Its log starts with the `oltp` load."""
    options: Options = {"innodb-flush-log-at-trx-commit": 0, "innodb-redo-log-capacity": "256M"}
    source = loads.source(lab, loads.oltp(), options)
    source.sql("CREATE DATABASE live; CREATE TABLE live.t (id INT PRIMARY KEY, k INT, c CHAR(120), pad CHAR(60))")
    values = ",".join(f"({key}, 0, REPEAT('c', 119), REPEAT('p', 59))" for key in range(1, 1001))
    source.sql(f"INSERT INTO live.t VALUES {values}")
    run(source, [source.login], count=1000)
    return source


def run(
    source: Server, logins: Sequence[Endpoint], relay: Relay | None = None, count: int = COUNT, rate: int = RATE
) -> Run:
    # mysqld notices that a reader has left only when it next sends to it.
    for _ in range(3):
        source.sql("UPDATE live.t SET k = k + 1 WHERE id = 1")
        time.sleep(0.02)
    if relay:
        relay.wait_for(source)
    end = source.position()
    readers = [dump.request(login, end, waits=True) for login in logins]
    return _run(source, readers, relay.process.pid if relay else None, count, rate)


def _run_through_cat(source: Server) -> Run:
    with socket.create_server((HOST, 0)) as listener:
        reader = socket.create_connection(listener.getsockname())
        with dump.request(source.login, source.position(), waits=True) as upstream, listener.accept()[0] as downstream:
            downstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with subprocess.Popen(["cat"], stdin=upstream.fileno(), stdout=downstream.fileno()) as proxy:
                try:
                    return _run(source, [reader], proxy.pid, COUNT, RATE)
                finally:
                    proxy.kill()


def _run(source: Server, readers: list[socket.socket], relay_pid: int | None, count: int, rate: int) -> Run:
    program, streams = _program(), [dump.log_in(source.root, "DO 0"), *readers]
    descriptors = [stream.fileno() for stream in streams]
    time.sleep(0.1)

    def spent() -> list[float]:
        return [usage.cpu_seconds(source.process.pid), usage.cpu_seconds(relay_pid) if relay_pid else 0]

    before = spent()
    printed = subprocess.check_output([program, *map(str, (rate, count, *descriptors))], pass_fds=descriptors)
    cpu = [(after - earlier) / count * 1e6 for earlier, after in zip(before, spent(), strict=True)]
    for stream in streams:
        stream.close()
    return Run(*map(float, printed.split()), *cpu)


@functools.cache
def _program() -> str:
    build = ["cargo", "build", "--release", "--locked", "--example", "live", "--message-format", "json"]
    messages = map(json.loads, process.run(build, timeout=3600).splitlines())
    return next(str(message["executable"]) for message in messages if message.get("executable"))
