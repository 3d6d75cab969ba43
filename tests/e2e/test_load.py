"""Replicas with different filters follow a source under sysbench."""

from e2e.common import assert_same_data, assert_same_files
from harness import process, tools
from harness.matrix import MODES, matrix
from harness.programs import VERSIONS
from harness.wait import until

SIZE = {"tables": 4, "table_size": 500}

# Each subscription, and the tables that its replica must end up with.
SUBSCRIPTIONS = {
    "all": ({}, r"bench\..*"),
    "low": ({"include": [r"bench\.sbtest[12]"]}, r"bench\.sbtest[12]"),
    "rest": ({"exclude": [r".*\.sbtest1"]}, r"bench\.sbtest[234]"),
    "one": ({"tables": ["bench.sbtest3"]}, r"bench\.sbtest3"),
}


@matrix(["8.4-gtid", "5.7-position", "mariadb-gtid"], version=VERSIONS, mode=MODES)
def test_filtered_replicas_under_sysbench(lab, version, mode):
    source = lab.server(version, gtids=mode == "gtid")
    source.set_global(max_binlog_size=256 << 10)
    source.sql("CREATE DATABASE bench")
    relay = lab.relay(source, {name: dict(settings) for name, (settings, _) in SUBSCRIPTIONS.items()})
    # Killing the relay can cut a transaction anywhere, which MariaDB survives only by GTID.
    kill = not (source.is_mariadb and mode == "position")
    replicas = {
        name: lab.replica(relay.endpoint(name), version, mode=mode, parallel=index % 2 == 1)
        for index, name in enumerate(SUBSCRIPTIONS)
    }
    process.run(tools.sysbench(source.root, "bench", "prepare", **SIZE))

    files = len(source.binlogs())
    load = lab.spawn(tools.sysbench(source.root, "bench", "run", threads=3, events=1500, time=0, **SIZE), "sysbench")
    until(lambda: len(relay.binlogs()) > files + 2, "the load to be under way")
    if kill:
        relay.kill()
        relay.start()
    assert load.wait(timeout=600) == 0

    # It ends with a row for each, so that a replica that follows by position reaches the very end.
    source.rotate()
    source.sql(
        "USE bench; UPDATE sbtest2, sbtest3 SET sbtest2.k = -1, sbtest3.k = -1 WHERE sbtest2.id = 1 AND sbtest3.id = 1"
    )
    assert_same_files(relay, source)
    for name, (_, tables) in SUBSCRIPTIONS.items():
        assert_same_data(replicas[name], source, tables)
