"""A source's commits with the relay as its semi-synchronous replica, beside a real replica that syncs its relay log."""

import re
from collections.abc import Iterator

from harness import process, semi_sync, tools
from harness.lab import Lab
from harness.server import Server
from harness.wait import until
from perf import loads
from perf.report import Comparison

TABLES = {"tables": 4, "table_size": 10_000}
SECONDS = 4


def measure(rounds: int) -> Iterator[Comparison]:
    peer = "a replica with `sync_relay_log = 1`"
    comparisons = {
        it: Comparison(f"Semi-synchronous commits of {name}", peer, "commits/s", 1)
        for it, name in ((1, "one session"), (16, "16 sessions"))
    }
    with Lab() as lab:
        source, replica = lab.server(), lab.idle_replica(lab.server(options={"sync-relay-log": 1}, syncs=True))
        source.sql("CREATE DATABASE bench")
        process.run(tools.sysbench(source.root, "bench", "prepare", "oltp_write_only", **TABLES))
        semi_sync.enable(source)
        semi_sync.enable_on_replica(replica.server)
        for _ in range(rounds):
            for threads, comparison in comparisons.items():
                relay = lab.relay(source, url=loads.plain_url(source), start="latest", semi_sync=True)
                relay.wait_for(source)
                ours = _commits_per_second(source, threads)
                loads.discard(relay)

                replica.control("STOP REPLICA; RESET REPLICA ALL; RESET BINARY LOGS AND GTIDS")
                replica.server.sql(f"SET GLOBAL gtid_purged = '{source.gtids()}'")
                replica.follow(source.login)
                # It only receives, as the relay does.
                replica.control("STOP REPLICA SQL_THREAD")
                until(lambda: replica.status()["Read_Source_Log_Pos"] == source.position().offset, "the replica")
                comparison.add(ours, _commits_per_second(source, threads))
                replica.control("STOP REPLICA")
    yield from comparisons.values()


def _commits_per_second(source: Server, threads: int) -> float:
    load = tools.sysbench(source.root, "bench", "run", "oltp_update_non_index", threads=threads, time=SECONDS, **TABLES)
    rate = float(re.findall(r"transactions:.*\(([\d.]+) per sec", process.run(load))[0])
    if semi_sync.status(source)["no_tx"] != "0":
        raise RuntimeError("some commits were not acknowledged")
    return rate
