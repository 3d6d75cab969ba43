"""The relay as a semi-synchronous replica of each server."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

from e2e import operating
from e2e.common import add_order, assert_same_files, create_orders, work
from harness import programs, semi_sync
from harness.matrix import matrix
from harness.programs import VERSIONS
from harness.wait import until


@matrix(["8.4", "mariadb"], version=VERSIONS)
def test_a_commit_waits_for_the_relay_and_is_then_in_its_log(lab, version):
    # The build of 5.7 looks for its plugins in the wrong directory.
    plugins = {"plugin-dir": str(programs.of(version).prefix / "lib/plugin")} if version == "5.7" else {}
    source = lab.server(version, options={"max-allowed-packet": "64M", **plugins})
    create_orders(source)
    semi_sync.enable(source)
    relay = lab.relay(source, semi_sync=True)
    until(lambda: semi_sync.status(source)["clients"] == "1", "the source to count the relay")
    work(source)
    # The header moves the point at which an event continues in a second packet.
    for size in range((1 << 24) - 48, (1 << 24) - 40):
        add_order(source, size)

    os.kill(relay.process.pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as writer:
        commit = writer.submit(add_order, source)
        until(lambda: semi_sync.status(source)["wait_sessions"] == "1", "the commit to wait")
        # The relay that is started next acknowledges it, after fetching it again.
        relay.kill()
        relay.start()
        commit.result()
    add_order(source, 23, "the acknowledged commit")
    relay.kill()
    assert b"the acknowledged commit" in relay.binlogs()[-1].read_bytes()
    relay.start()
    assert_same_files(relay, source)
    status = semi_sync.status(source)
    assert (status["status"], status["no_tx"]) == ("ON", "0")
    assert int(status["yes_tx"]) >= 13


@matrix(["8.4"], version=VERSIONS)
def test_a_source_that_does_not_wait_is_followed_with_a_warning(lab, version):
    source = lab.server(version)
    create_orders(source)
    relay = lab.relay(source, semi_sync=True)
    work(source)
    assert_same_files(relay, source)
    relay.wait_for_log("the server does not wait for acknowledgements")
    assert "does not wait for acknowledgements" in operating.command(relay, "check")
