"""Commands from the Redis sink, beside `redis-benchmark` with one connection and the same pipelining."""

import contextlib
import csv
import time
from collections.abc import Iterator
from typing import NamedTuple

from harness import ports, process, redis
from harness.lab import Lab
from harness.redis import Redis
from harness.server import Server
from perf import loads, rows
from perf.report import Comparison

LIMIT_SECONDS = 600
# The sink ends a pipeline at this size, and counts this much for a command besides its key and value.
PIPELINE_BYTES, COMMAND_BYTES = 512 << 10, 48


class Progress(NamedTuple):
    commands: int
    seconds: float


def measure(rounds: int) -> Iterator[Comparison]:
    load = loads.both()[0]
    with Lab() as lab, contextlib.closing(Redis()) as server:
        source = loads.source_with_tables(lab, load)
        for action in ("set", "delete"):
            comparison = Comparison(f"Redis with `{action}`, oltp", "redis-benchmark", "commands/s", 0.5, is_floor=True)
            for _ in range(rounds):
                rate = ours(lab, source, server, action, rows.of(load))
                comparison.add(rate, theirs(server, action, rows.of(load)))
            yield comparison


def ours(lab: Lab, source: Server, server: Redis, action: str, changed: list[rows.Row]) -> float:
    """From the first command to the last, out of a log that the relay has already stored. Each row is one command."""
    relay = loads.relay(lab, source)
    relay.stop()
    server.client.flushall()
    server.client.config_resetstat()
    sink = {"type": "redis", "url": server.url, action: {r"sbtest\..*": "{table}:{id}"}}
    relay.config["subscription"]["perf"] = {"start": "earliest", "sink": sink}
    relay.start(wait=False)

    def wait_for(count: int) -> Progress:
        deadline = time.monotonic() + LIMIT_SECONDS
        while (done := _commands(server)) < count:
            relay.process.check()
            if time.monotonic() > deadline:
                raise TimeoutError(f"only {done} of {count} commands reached Redis")
            time.sleep(0.005)
        return Progress(done, time.monotonic())

    first, last = wait_for(len(changed) // 100), wait_for(len(changed))
    loads.discard(relay)
    latest = {f"{row.table}:{row.key}": row.operation for row in changed}
    expected = {key for key, operation in latest.items() if operation != "D" and action == "set"}
    if (found := server.contents().keys()) != expected:
        raise RuntimeError(f"Redis holds {len(found)} keys, and should hold {len(expected)}")
    return (last.commands - first.commands) / (last.seconds - first.seconds)


def theirs(server: Redis, action: str, changed: list[rows.Row]) -> float:
    """As many commands on as many keys, with values as long as those that `ours` has left."""
    values = server.contents().values()
    value = "x" * (sum(map(len, values)) // max(len(values), 1))
    key = "t:__rand_int__"
    depth = PIPELINE_BYTES // (COMMAND_BYTES + len(key) + len(value))
    options = {
        "-h": ports.HOST,
        "-p": server.port,
        "-a": redis.PASSWORD,
        "-c": 1,
        "-P": depth,
        "-n": len(changed),
        "-r": len({(row.table, row.key) for row in changed}),
    }
    words = [str(word) for option in options.items() for word in option]
    command = ["SET", key, value] if action == "set" else ["DEL", key]
    server.client.flushall()
    report = process.run([redis.program("redis-benchmark"), *words, "--csv", *command])
    return float(next(csv.DictReader(report.splitlines()))["rps"])


def _commands(server: Redis) -> int:
    counts = server.client.info("commandstats")
    return sum(counts.get(f"cmdstat_{name}", {}).get("calls", 0) for name in ("set", "del"))
