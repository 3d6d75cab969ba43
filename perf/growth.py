"""binrelay beside itself: with more subscribers, more patterns, more cores, and on the other driver."""

import time
from collections.abc import Iterator

from harness.lab import Lab
from harness.relay import DRIVERS
from harness.server import Server
from perf import dump, ingest, live, loads, readers, usage
from perf.readers import READERS
from perf.report import Comparison

SUBSCRIBERS = 1000
# So many live readers fit on two cores at this rate.
SLOW_RATE = 20


def measure(rounds: int) -> Iterator[Comparison]:
    load = loads.both()[0]
    with Lab() as lab:
        source = loads.source(lab, load.binlog)
        yield _subscribers(lab, source, load, rounds)
        yield from _patterns(lab, source, rounds)
        yield from _cores(lab, source, rounds)
        yield from _drivers(lab, source, load, rounds)
    with Lab() as lab:
        yield from _live(lab, live.prepared_source(lab), rounds)


def _cost(work: str, peer: str, unit: str) -> Comparison:
    return Comparison(work, peer, unit, is_cost=True)


def _subscribers(lab: Lab, source: Server, load: loads.Load, rounds: int) -> Comparison:
    comparison = _cost(f"{SUBSCRIBERS:,} readers catching up", "one", readers.UNIT)
    relay = loads.relay(lab, source)
    pid, login = relay.process.pid, relay.endpoint()
    late_start = dump.staggered(load.binlog, 20)[-1:]
    for _ in range(rounds):
        comparison.add(readers.cost(pid, [login] * SUBSCRIBERS, late_start), readers.cost(pid, [login]))
    loads.discard(relay)
    return comparison


def _patterns(lab: Lab, source: Server, rounds: int) -> Iterator[Comparison]:
    reading = _cost("A reader with 10,000 patterns", "with 10", readers.UNIT)
    starting = _cost("Start and ingest with 10,000 patterns", "with 10", "CPU-s")
    for _ in range(rounds):
        costs = []
        for count in (10_000, 10):
            patterns = [rf"db_{n}\.t_[0-9]+" if n % 4 == 0 else rf"db_{n}\.table_{n}" for n in range(1, count)]
            relay = loads.relay(lab, source, {"some": {"include": [*patterns, r"sbtest\.sbtest1.*"]}})
            pid = relay.process.pid
            costs.append((usage.cpu_seconds(pid), readers.cost(pid, [relay.endpoint()])))
            loads.discard(relay)
        starting.add(costs[0][0], costs[1][0])
        reading.add(costs[0][1], costs[1][1])
    yield from (reading, starting)


def _cores(lab: Lab, source: Server, rounds: int) -> Iterator[Comparison]:
    work = f"{READERS} readers with their own filters on two cores"
    by_cpu, by_clock = _cost(work, "on one", readers.UNIT), Comparison(work, "on one", "MB/s")
    for threads, side in ((2, "ours"), (1, "theirs")):
        relay = loads.relay(lab, source, readers.subscriptions(), threads=threads)
        logins = [relay.endpoint(f"own{number}") for number in range(READERS)]
        for _ in range(rounds):
            cpu, clock = usage.cpu_seconds(relay.process.pid), time.monotonic()
            megabytes = dump.together(logins) / 1e6
            getattr(by_clock, side).append(megabytes / (time.monotonic() - clock))
            getattr(by_cpu, side).append((usage.cpu_seconds(relay.process.pid) - cpu) / megabytes * 1000)
        loads.discard(relay)
    yield from (by_cpu, by_clock)


def _drivers(lab: Lab, source: Server, load: loads.Load, rounds: int) -> Iterator[Comparison]:
    storing = _cost("Ingest on io_uring", "on epoll", "CPU-s")
    reading = _cost(f"{READERS} readers catching up on io_uring", "on epoll", readers.UNIT)
    for _ in range(rounds):
        for lab.driver, side in zip(DRIVERS, ("ours", "theirs"), strict=True):
            getattr(storing, side).append(ingest.ours(lab, source, load))
            relay = loads.relay(lab, source)
            getattr(reading, side).append(readers.cost(relay.process.pid, [relay.endpoint()] * READERS))
            loads.discard(relay)
    yield from (storing, reading)


def _live(lab: Lab, source: Server, rounds: int) -> Iterator[Comparison]:
    many = _cost(f"Each of {SUBSCRIBERS:,} live readers", "one", "CPU-µs a transaction")
    driver = _cost(f"{READERS} live readers on io_uring", "on epoll", "CPU-µs a transaction")
    for _ in range(rounds):
        for lab.driver, side in zip(DRIVERS, ("ours", "theirs"), strict=True):
            relay = loads.relay(lab, source)
            getattr(driver, side).append(live.run(source, [relay.endpoint()] * READERS, relay, count=2000).relay_cpu)
            if side == "ours":
                # The crowd comes last, since its departure costs time too.
                one, crowd = (
                    live.run(source, [relay.endpoint()] * count, relay, count=2 * SLOW_RATE, rate=SLOW_RATE)
                    for count in (1, SUBSCRIBERS)
                )
                many.add(crowd.relay_cpu / SUBSCRIBERS, one.relay_cpu)
            loads.discard(relay)
    yield from (many, driver)
