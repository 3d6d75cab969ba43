"""The drivers, the threads, and the demo."""

import contextlib
import errno
import os
import re
from pathlib import Path

import pytest

from e2e.common import assert_same_data, busy_source, work
from harness import events, ports, seccomp
from harness.endpoint import Endpoint, Position
from harness.relay import binary, environment
from harness.wait import until


def descriptors(relay, kind):
    """The relay's open descriptors of one kind, as the kernel lists them."""
    found = []
    for link in Path(f"/proc/{relay.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if str(link.readlink()) == f"anon_inode:[{kind}]":
                found.append(link.name)
    return found


def driver_line(relay):
    (line,) = [line for line in relay.log_text().splitlines() if "driver" in line]
    return line


def relay_with_threads(lab, source, threads):
    main = {"url": source.login.url, "start": "earliest"}
    return lab.idle_relay({"threads": threads, "source": {"main": main}, "subscription": {"all": {}}})


def test_each_thread_runs_the_driver_that_the_log_names(lab, driver):
    relay = relay_with_threads(lab, busy_source(lab), 3)
    relay.start()

    assert driver in driver_line(relay)
    until(lambda: len(descriptors(relay, "io_uring" if driver == "io_uring" else "eventpoll")) >= 3, "three drivers")
    assert driver == "io_uring" or not descriptors(relay, "io_uring")


@pytest.mark.parametrize("driver", ["io_uring"])
@pytest.mark.parametrize("refusal", ["EPERM", "ENOSYS"])
def test_refused_io_uring_means_epoll_and_a_reason(lab, refusal):
    source = busy_source(lab)
    relay = relay_with_threads(lab, source, 2)
    code = getattr(errno, refusal)
    relay.start(before_exec=seccomp.answer(seccomp.IO_URING_CALLS, code))

    assert "epoll" in driver_line(relay)
    assert os.strerror(code) in driver_line(relay)
    assert_same_data(lab.replica(relay.endpoint()), source)


@pytest.mark.parametrize("driver", ["epoll"])
def test_connections_are_spread_over_the_threads(lab):
    relay = relay_with_threads(lab, busy_source(lab), 2)
    relay.start()

    with contextlib.ExitStack() as connections:
        for _ in range(40):
            connections.enter_context(relay.endpoint().connect())
        directory = Path(f"/proc/{relay.process.pid}/fdinfo")
        watched = [(directory / poll).read_text().count("tfd:") for poll in descriptors(relay, "eventpoll")]
    assert sum(count > 6 for count in watched) == 2, watched


@pytest.mark.parametrize("threads", [1, 4])
def test_readers_on_every_thread_get_every_event(lab, threads):
    source = busy_source(lab)
    relay = relay_with_threads(lab, source, threads)
    relay.start()

    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(events.Dump(relay.endpoint(), server_id=100 + n)) for n in range(16)]
        work(source)
        expected = events.read(*source.binlogs())
        for reader in readers:
            assert events.take_stored(reader, len(expected)) == expected
        # With readers still attached.
        relay.stop()


def test_readers_that_catch_up_together_each_get_their_own_stream(lab):
    """They share packets, and PyMySQL checks each one's sequence number. Those that wait fill their sockets."""
    source = lab.server("8.4")
    source.sql("CREATE DATABASE shop; CREATE TABLE shop.kept (t TEXT); CREATE TABLE shop.secret (t TEXT)")
    source.sql(
        "CREATE PROCEDURE shop.fill() BEGIN DECLARE n INT DEFAULT 0; WHILE n < 6000 DO"
        " INSERT INTO shop.kept VALUES (REPEAT('k', IF(n % 500, n % 2000, n * 10)));"
        " IF n % 7 = 0 THEN INSERT INTO shop.secret VALUES ('hidden'); END IF; SET n = n + 1; END WHILE; END"
    )
    source.sql("CALL shop.fill()")
    main = {"url": source.login.url, "start": "earliest"}
    subscriptions = {"all": {}, "some": {"exclude": [r"shop\.secret"]}}
    relay = lab.idle_relay({"threads": 1, "source": {"main": main}, "subscription": subscriptions})
    relay.start()
    relay.wait_for(source)
    (file,) = source.binlogs()
    everything = events.read(file)
    firsts = [index for index, event in enumerate(everything) if event.type == events.Type.GTID][10:70:10]

    with contextlib.ExitStack() as stack:
        starts = [Position(file.name, everything[first - 1].log_pos) for first in firsts]
        dumps = [
            [stack.enter_context(events.Dump(relay.endpoint(name), start)) for name in subscriptions]
            for start in starts
        ]
        for first, (whole, filtered) in zip(firsts, dumps, strict=True):
            assert events.stored(whole) == everything[first:]
            inserts = [event for event in everything[first:] if event.is_insert and b"hidden" not in event.raw]
            assert [event for event in filtered if event.is_insert] == inserts


def test_demo_ends_by_itself(lab, driver):
    command = [binary(), "demo", "--seconds", "2", "--listen", f"{ports.HOST}:{ports.reserve()}"]
    assert lab.spawn(command, "demo", environment(driver)).wait() == 0
    assert "mysqlbinlog" in (lab.directory / "demo.log").read_text()


def test_the_demo_shows_its_subscribers_and_a_client_attaches_as_it_says(lab, driver):
    port = ports.reserve()
    demo = lab.spawn(
        [binary(), "demo", "--seconds", "600", "--listen", f"{ports.HOST}:{port}"], "demo", environment(driver)
    )

    def shown(pattern):
        demo.check()
        return re.search(pattern, (lab.directory / "demo.log").read_text())

    until(lambda: shown(r"copy +[1-9]\d+ existing rows; inserts: shop.orders"), "the demo to show its copy")
    output = (lab.directory / "demo.log").read_text()
    assert len(set(re.findall(r"\b[a-z]+\.[a-z_]+\b", output))) > 1, "it names no tables"
    command = until(lambda: shown(r"mysqlbinlog .*\n"), "the demo to say how to attach")[0]
    assert str(port) in command
    login = Endpoint(port, re.search(r"(?:--user[= ]|-u ?)(\w+)", command)[1])
    until(lambda: any(event.is_insert for event in events.dump(login)), "rows from the demo")
    assert demo.terminate() == 0
