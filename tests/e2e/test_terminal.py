"""What the commands write for people and for log collectors: progress, JSON logs and completions."""

import contextlib
import json
import os
import pty
import re
import select
import subprocess
from datetime import datetime

import pytest

from e2e import canal_wire
from e2e.changes import flat, rows, run_tail
from e2e.queues import SHOP
from harness import process
from harness.relay import DRIVERS, binary
from harness.wait import until

ONE_DRIVER = pytest.mark.parametrize("driver", DRIVERS[:1])
ERASE = "\r\x1b[2K"


class Terminal(contextlib.ExitStack):
    """A command with a terminal as its standard error, and a pipe as its output."""

    def __init__(self, *arguments):
        super().__init__()
        self._screen, device = pty.openpty()
        self.callback(os.close, self._screen)
        env = os.environ | {"TERM": "xterm"}
        command = [binary(), *map(str, arguments)]
        self.child = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=device, env=env))
        self.callback(self.child.kill)
        os.close(device)
        self._seen = b""

    def text(self):
        # Reading fails once the command has closed its end.
        with contextlib.suppress(OSError):
            while select.select([self._screen], [], [], 0)[0]:
                self._seen += os.read(self._screen, 1 << 16)
        return self._seen.decode()

    def wait_for(self, pattern):
        return until(lambda: re.search(pattern, self.text()), f"{pattern!r} on the terminal")


def fill(source, files=2):
    """More than the pipes and buffers on the way hold, in each file."""
    source.sql(SHOP)
    for file in range(files):
        source.sql(";".join(f"INSERT INTO shop.orders VALUES ({file}{n:02}, REPEAT('x', 30000))" for n in range(50)))
        source.rotate()


@ONE_DRIVER
@pytest.mark.parametrize("of", ["files", "server"])
def test_tail_shows_progress_and_clears_it(lab, of):
    source = lab.server()
    fill(source)
    inputs = source.binlogs() if of == "files" else ["--start", "earliest", "--no-follow", source.login.url]
    total = f"{sum(source.root.logs().values()) / 2**20:.1f} MiB"
    with Terminal("tail", "--no-progress", *inputs) as plain, Terminal("tail", *inputs) as terminal:
        # Nobody reads its output yet, so it stands still.
        terminal.wait_for(rf"reading \[=* +\] [1-4]?\d%, \d+ (Ki)?B of {total}")
        start = terminal.child.stdout.read(1_800_000)
        terminal.wait_for(r"\] [5-9]\d%")
        output = start + terminal.child.stdout.read()
        assert terminal.child.wait() == 0
        assert terminal.text().endswith(ERASE)
        assert "\n" not in terminal.text()
        assert output.count(b'"INSERT"') == plain.child.stdout.read().count(b'"INSERT"') == 100
        assert plain.text() == ""
    assert run_tail(*inputs).stderr == b""


@ONE_DRIVER
def test_run_shows_a_long_catch_up_below_its_log(lab):
    source = lab.server()
    source.sql(SHOP)
    inserts = (f"INSERT INTO shop.orders VALUES ({number}, REPEAT('x', 3000))" for number in range(100))
    source.sql(f"SET timestamp = UNIX_TIMESTAMP() - 3600; {';'.join(inserts)}")
    relay = lab.relay(source, {"all": {"start": "earliest"}})
    relay.wait_for(source)
    relay.stop()
    with Terminal("run", "-c", relay.config_file) as terminal:
        terminal.wait_for("Canal port")
        client = canal_wire.subscribed(relay)
        client.ack(client.get(size=50, timeout=0).id)
        terminal.wait_for(r"subscription all is catching up \[ +\] 0%")
        client.ack(client.get(size=150, timeout=0).id)
        terminal.wait_for(r"catching up \[=+ +\] [1-9]\d%")
        terminal.child.terminate()
        terminal.wait_for(rf"{re.escape(ERASE)}\S+ +INFO stopping")
        assert terminal.child.wait() == 0


@ONE_DRIVER
def test_tail_sets_its_limits_by_flag_and_takes_higher_ones_from_a_file(lab):
    source = lab.server()
    source.set_global(binlog_transaction_compression=1)
    source.sql("CREATE DATABASE shop; CREATE TABLE shop.t (document JSON)")
    source.sql("INSERT INTO shop.t VALUES ('[[[[1]]]]'), (JSON_QUOTE(REPEAT('x', 100000)))")
    files = source.binlogs()
    for flag, low, high in [("--json-depth", 3, 4), ("--decompressed-size", "64 KiB", "2 GiB")]:
        stopped = run_tail(flag, low, *files)
        assert stopped.returncode == 2
        assert f"raise it with {flag}" in stopped.stderr.decode()
        assert len(list(rows(flat(flag, high, *files)))) == 2
    file = lab.directory / "low.toml"
    file.write_text('[limits]\njson_depth = 3\n[source.main]\nurl = "mysql://a@127.0.0.1"\n[subscription.all]')
    assert len(list(rows(flat("-c", file, *files)))) == 2
    assert run_tail("-c", file, "--json-depth", 3, *files).returncode == 2


@ONE_DRIVER
def test_logs_are_json_on_request_and_quiet_while_all_is_well(lab, monkeypatch):
    monkeypatch.setenv("BINRELAY_LOG_FORMAT", "json")
    source = lab.server(shared=False)
    relay = lab.relay(source)
    replica = lab.replica(relay.endpoint())
    source.sql(SHOP)
    replica.wait_for(source)
    relay.wait_for_log("following")
    settled = relay.log_text()
    source.rotate()
    for number in range(20):
        source.sql(f"INSERT INTO shop.orders VALUES ({number}, '')")
    replica.wait_for(source)
    assert relay.log_text() == settled

    source.kill()
    relay.wait_for_log("Connection refused")
    source.start()
    relay.wait_for_log("following", len(settled))
    relay.stop()
    lines = [json.loads(line) for line in relay.log_text().splitlines()]
    assert all(datetime.fromisoformat(line["time"]).tzinfo for line in lines)
    assert [line["level"] for line in lines if "Connection refused" in line["message"]] == ["error"]


def test_a_fatal_error_is_json_too(tmp_path):
    name = 'no "such"\nfile'
    done = run_tail("--log-format", "json", tmp_path / name)
    line = json.loads(done.stderr)
    assert (done.returncode, line["level"]) == (2, "error")
    assert name in line["message"]


def test_bash_completes_commands_and_options():
    script = process.run([binary(), "completions", "bash"])

    def complete(*words):
        ask = f"COMP_WORDS=(binrelay {' '.join(words)}); COMP_CWORD={len(words)}"
        call = '_binrelay binrelay "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"'
        return process.run(["bash"], stdin=f"{script}\n{ask}; {call}").split()

    assert complete("che") == ["check"]
    assert complete("tail", "--no-f") == ["--no-follow"]
    assert complete("tail", "--format", "deb") == ["debezium-json"]
    for shell in ("zsh", "fish"):
        assert "no-follow" in process.run([binary(), "completions", shell])
