"""The binlogs that are measured on, made once by a real MySQL and kept in the test cache."""

import shutil
from pathlib import Path

from harness import cache, process, tools
from harness.lab import Lab
from harness.server import Server

VERSION = "8.4"
FILE = "binlog.000001"


def oltp() -> Path:
    """115,000 small transactions over 20 tables: 460,000 rows."""
    return cache.entry("load-oltp", _write_oltp) / FILE


def _write_oltp(folder: Path) -> None:
    with Lab() as lab:
        server = lab.server(VERSION, options={"innodb-buffer-pool-size": "256M", "innodb-redo-log-capacity": "256M"})
        server.sql("CREATE DATABASE sbtest")
        shape = {"tables": 20, "table_size": 5000, "rand_seed": 42, "threads": 1}
        process.run(tools.sysbench(server.root, "sbtest", "prepare", "oltp_write_only", **shape))
        server.sql("RESET BINARY LOGS AND GTIDS")
        run = tools.sysbench(server.root, "sbtest", "run", "oltp_write_only", **shape, events=115_000, time=0)
        process.run(run, timeout=3600)
        server.rotate()
        shutil.copy(server.data / FILE, folder)


def source(lab: Lab, binlog: Path) -> Server:
    """A server whose first binlog file is `binlog`, and whose second is empty."""
    server = lab.server(VERSION, shared=False)
    server.stop()
    shutil.copy(binlog, server.data / FILE)
    server.start()
    return server
