"""Fetching a server's binlog and storing it, beside `mysqlbinlog --raw`."""

import filecmp
import os
import time
from collections.abc import Iterator

from harness import programs
from harness.lab import Lab
from harness.process import Command
from harness.server import Server
from harness.wait import until
from perf import dump, loads, released, usage
from perf.report import Comparison

UNIT = "MB/CPU-s"


def measure(rounds: int) -> Iterator[Comparison]:
    for load in loads.both():
        work, encrypted_work = f"Ingest, {load.name}", f"Ingest over TLS, {load.name}"
        peer = Comparison(encrypted_work, "`mysqlbinlog --raw`", UNIT, in_chart=True)
        overhead = Comparison(encrypted_work, "without TLS", "CPU-s", 1.3, is_cost=True)
        earlier = Comparison(work, released.NAME, UNIT, 1.5)
        floor = Comparison(work, "`dd` from the socket", UNIT, is_floor=True)
        with Lab() as lab:
            source = loads.source(lab, load.binlog)
            # Each run reuses the page cache's memory that the one before has freed, which is much cheaper on a VM.
            ours(lab, source, load)
            for _ in range(rounds):
                plain, encrypted = ours(lab, source, load), ours(lab, source, load, tls=True)
                peer.add(load.megabytes / encrypted, load.megabytes / _theirs(lab, source, load))
                overhead.add(encrypted, plain)
                with released.in_use():
                    earlier.add(load.megabytes / plain, load.megabytes / ours(lab, source, load))
                floor.add(load.megabytes / plain, load.megabytes / _copy(lab, source))
        yield from (peer, overhead, earlier, floor)


def ours(lab: Lab, source: Server, load: loads.Load, *, tls: bool = False) -> float:
    """The whole process, from its start until the file is stored and synced."""
    os.sync()
    main = {"url": source.login.url if tls else loads.plain_url(source), "start": "earliest"}
    relay = lab.idle_relay({"source": {"main": main}, "subscription": {"all": {}}})
    relay.start(wait=False)
    # Watched through its files, since each login would cost it time.
    until(lambda: len(relay.binlogs()) > 1, "the relay to begin the second file")
    time.sleep(0.1)
    seconds = usage.cpu_seconds(relay.process.pid)
    if not filecmp.cmp(relay.binlogs()[0], load.binlog, shallow=False):
        raise RuntimeError("the relay's file differs from the source's")
    loads.discard(relay)
    return seconds


def _theirs(lab: Lab, source: Server, load: loads.Load) -> float:
    os.sync()
    login = ["--read-from-remote-server", "--ssl-mode=REQUIRED"]
    program: Command = [programs.of(loads.VERSION).mysqlbinlog, "--no-defaults", *login, *source.login.client_options]
    seconds = usage.cpu_of([*program, "--raw", f"--result-file={lab.directory}/", loads.FILE])
    copy = lab.directory / loads.FILE
    if not filecmp.cmp(copy, load.binlog, shallow=False):
        raise RuntimeError("mysqlbinlog's file differs from the source's")
    copy.unlink()
    return seconds


def _copy(lab: Lab, source: Server) -> float:
    os.sync()
    copy = lab.directory / "packets"
    with dump.request(source.login) as stream:
        command = ["dd", f"of={copy}", "bs=256K", "iflag=fullblock", "conv=fsync", "status=none"]
        seconds = usage.cpu_of(command, stdin=stream.fileno())
    copy.unlink()
    return seconds
