"""The product, run as a user would run it."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pymysql
import tomli_w

from harness import ports
from harness.endpoint import Endpoint
from harness.process import Command, Process
from harness.seccomp import io_uring_is_allowed
from harness.server import Server
from harness.wait import until

Table = dict[str, Any]

# A test that is named after io_uring must not pass on epoll in its place.
DRIVERS = ("io_uring", "epoll") if io_uring_is_allowed() else ("epoll",)
PASSWORD = "subscriber-password"


def binary() -> Path:
    """`BINRELAY_BIN`, or else this checkout's release build."""
    target = Path(os.environ.get("CARGO_TARGET_DIR") or Path(__file__).parents[2] / "target")
    path = Path(os.environ.get("BINRELAY_BIN") or target / "release/binrelay").resolve()
    if not path.is_file():
        raise RuntimeError(f"{path} does not exist: run `cargo build --release` or set BINRELAY_BIN")
    return path


def environment(driver: str) -> dict[str, str]:
    return {"MONOIO_FORCE_LEGACY_DRIVER": "1"} if driver == "epoll" else {}


class Relay:
    """`binrelay run` with its files in `directory`.

    `config` is its configuration file, which is written at each start. It gains a data directory,
    free ports, and a password for each subscription that has no such key and no sink.
    """

    def __init__(self, directory: Path, config: Table, driver: str = "io_uring") -> None:
        self.directory = directory
        self.driver = driver
        self.data = directory / "data"
        self.log = directory / "relay.log"
        self.config_file = directory / "binrelay.toml"
        self.ports = {name: ports.reserve() for name in ("mysql", "canal", "http")}
        listen = {name: f"{ports.HOST}:{port}" for name, port in self.ports.items()}
        self.config: Table = {"data_dir": str(self.data), "listen": listen, **config}
        self._process: Process | None = None

    def __repr__(self) -> str:
        return f"relay on port {self.ports['mysql']}"

    def start(self, *, wait: bool = True, before_exec: Callable[[], None] | None = None) -> None:
        """Starts it, or starts it again. With `wait`, returns once it takes commands and every login."""
        logins, logged = self.write_config(), len(self.log_text())
        command: Command = [binary(), "run", "-c", self.config_file]
        self._process = Process(command, self.log, env=environment(self.driver), before_exec=before_exec)
        if wait and not logins:
            self.wait_for_log("Canal port: ", logged)
        elif wait:
            for name in logins:
                self.wait_for_login(name)

    def write_config(self) -> list[str]:
        """Writes `config` to its file, and returns the subscriptions that accept logins."""
        logins = {name: table for name, table in self.config["subscription"].items() if "sink" not in table}
        for table in logins.values():
            table.setdefault("password", PASSWORD)
        self.config_file.write_text(tomli_w.dumps(_without_none(self.config)))
        return list(logins)

    def stop(self) -> None:
        """Sends SIGTERM, and raises an error unless it exits with 0."""
        self.process.check()
        if status := self.process.terminate():
            raise RuntimeError(f"{self} exited with {status} on SIGTERM")
        self._process = None

    def restart(self) -> None:
        self.stop()
        self.start()

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process = None

    def check(self) -> None:
        """Raises an error if it ended without being told to, or if any of its threads panicked."""
        if self._process:
            self._process.check()
        if "panicked at" in self.log_text():
            raise RuntimeError(f"{self} panicked:\n{self.log_text()[-4000:]}")

    def close(self) -> None:
        self.kill()
        for port in self.ports.values():
            ports.release(port)

    @property
    def process(self) -> Process:
        if not self._process:
            raise RuntimeError(f"{self} is not running")
        return self._process

    def log_text(self) -> str:
        return self.log.read_text(errors="replace") if self.log.exists() else ""

    def endpoint(self, subscription: str | None = None) -> Endpoint:
        """A subscription's login on the MySQL port; by default the first one's."""
        subscription = subscription or next(iter(self.config["subscription"]))
        table = self.config["subscription"][subscription]
        source = self.config["source"][table.get("source") or next(iter(self.config["source"]))]
        port = int(source["listen"].rpartition(":")[2]) if "listen" in source else self.ports["mysql"]
        return Endpoint(port, subscription, table.get("password") or "")

    def binlogs(self, source: str = "main", timeline: int = 1) -> list[Path]:
        """The stored binlog files, oldest first."""
        return sorted((self.data / "sources" / source / f"timeline-{timeline:06}").glob("*.[0-9][0-9][0-9][0-9]*[0-9]"))

    def wait_for_login(self, subscription: str | None = None) -> None:
        refusal: pymysql.Error | None = None

        def accepts() -> bool:
            nonlocal refusal
            self.check()
            try:
                self.endpoint(subscription).connect().close()
            except pymysql.Error as error:
                refusal = error
                return False
            return True

        try:
            until(accepts, f"{self} to accept a login")
        except TimeoutError as timeout:
            raise timeout from refusal

    def wait_for_log(self, pattern: str, after: int = 0) -> None:
        """Waits until `pattern` occurs in its log beyond the first `after` characters, ignoring case."""

        def logged() -> bool:
            self.check()
            return bool(re.search(pattern, self.log_text()[after:], re.IGNORECASE))

        until(logged, f"{self} to log {pattern!r}")

    def wait_for(self, source: Server, subscription: str | None = None) -> None:
        """Waits until its log holds all that `source` has logged."""
        end = source.position()

        def caught_up() -> bool:
            self.process.check()
            return self.endpoint(subscription).position() >= end

        until(caught_up, f"{self} to reach {end}")


def _without_none(table: Table) -> Table:
    """None leaves a key out, which is how a subscription asks for no password."""
    return {
        key: _without_none(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if value is not None
    }
