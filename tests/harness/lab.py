"""Makes the servers, relays and proxies of one test or measurement, and clears them away."""

import contextlib
import itertools
import shutil
import tempfile
from pathlib import Path
from typing import Any

import pymysql

from harness import mysqld
from harness.endpoint import Endpoint, Position
from harness.process import Command, Process, tail
from harness.proxy import Proxy
from harness.relay import Relay, Table
from harness.replica import Replica
from harness.server import Server

DEFAULT_VERSION = "8.4"
FIRST_POSITION = Position("binlog.000001", 4)


class Pool:
    """Running servers that wait to be used again: a reset takes milliseconds, and a start a second."""

    _LIMIT = 8

    def __init__(self) -> None:
        self._idle: list[Server] = []

    def take(self, version: str) -> Server | None:
        server = next((server for server in reversed(self._idle) if server.version == version), None)
        if server:
            self._idle.remove(server)
        return server

    def put(self, server: Server) -> None:
        self._idle.append(server)
        if len(self._idle) > self._LIMIT:
            self._idle.pop(0).close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


class Lab(contextlib.AbstractContextManager["Lab"]):
    """Everything that it makes ends with it. Its relays run on `driver`, and its servers' files are in `parent`."""

    def __init__(self, driver: str = "io_uring", pool: Pool | None = None, parent: Path | None = None) -> None:
        self.driver = driver
        self._parent = parent
        self.directory = _temporary_directory()
        self._pool = pool
        self._servers: list[Server] = []
        self._shared: list[Server] = []
        self._replicas: list[Replica] = []
        self._relays: list[Relay] = []
        self._proxies: list[Proxy] = []
        self._processes: list[Process] = []

    def server(
        self,
        version: str = DEFAULT_VERSION,
        *,
        gtids: bool = True,
        options: mysqld.Options | None = None,
        shared: bool = True,
        syncs: bool = False,
    ) -> Server:
        """A running server with no data and an empty binlog.

        Unless it has `options` it may be used again, so pass `shared=False` before leaving any
        state that `Server.reset` does not undo.
        """
        pool = self._pool if shared and not (options or syncs) else None
        reused = pool.take(version) if pool else None
        server = reused or Server(version, _temporary_directory(self._parent), options, syncs=syncs)
        self._servers.append(server)
        if pool:
            self._shared.append(server)
        if not reused:
            server.start()
        server.reset(gtids=gtids)
        return server

    def replica(
        self,
        upstream: Endpoint,
        version: str = DEFAULT_VERSION,
        *,
        mode: str = "gtid",
        parallel: bool = False,
        defaults: bool = False,
        shared: bool = True,
    ) -> Replica:
        """An empty replica that follows `upstream` from its first file, by "gtid" or by "position"."""
        replica = self.idle_replica(self.server(version, gtids=mode == "gtid", shared=shared))
        replica.follow(upstream, start=None if mode == "gtid" else FIRST_POSITION, parallel=parallel, defaults=defaults)
        return replica

    def idle_replica(self, server: Server) -> Replica:
        """A replica that is yet to be told whom to `follow`."""
        self._replicas.append(replica := Replica(server))
        return replica

    def relay(
        self,
        source: Server | Endpoint,
        subscriptions: dict[str, Table] | None = None,
        *,
        wait: bool = True,
        **source_settings: Any,
    ) -> Relay:
        """A running relay of the source "main", from its earliest file, by default with one subscription, "all"."""
        login = source.login if isinstance(source, Server) else source
        main = {"url": login.url, "start": "earliest", **source_settings}
        relay = self.idle_relay({"source": {"main": main}, "subscription": subscriptions or {"all": {}}})
        relay.start(wait=wait)
        return relay

    def idle_relay(self, config: Table) -> Relay:
        """A relay with any configuration, yet to be started."""
        self._relays.append(relay := Relay(Path(tempfile.mkdtemp(dir=self.directory)), config, self.driver))
        return relay

    def proxy(self, target: Endpoint) -> Proxy:
        self._proxies.append(proxy := Proxy(target))
        return proxy

    def spawn(self, command: Command, name: str, env: dict[str, str] | None = None) -> Process:
        """A background process that writes to `name`.log in the lab's directory."""
        self._processes.append(process := Process(command, self.directory / f"{name}.log", env=env))
        return process

    def check(self) -> None:
        """Raises an error if a relay crashed."""
        for relay in self._relays:
            relay.check()

    def report(self) -> dict[str, str]:
        """What helps to explain a failure, by title."""
        report = {f"log of {relay}": tail(relay.log, 60) for relay in self._relays if relay.log.exists()}
        report |= {log.name: tail(log) for log in self.directory.glob("*.log")}
        for replica in self._replicas:
            report[f"replica: {replica.server}"] = f"{replica.report()}\n\n{tail(replica.server.log, 8)}"
        for proxy in self._proxies:
            dumps = [[event for event, _ in itertools.groupby(link.events)][-8:] for link in proxy.dumps[-3:]]
            report[f"last events of the last dumps through port {proxy.endpoint.port}"] = "\n".join(map(str, dumps))
        return report

    def close(self, *, reuse: bool = True) -> None:
        """Ends everything. After a failure, pass `reuse=False`: the servers may be in any state."""
        for process in self._processes:
            process.kill()
        for replica in self._replicas:
            if reuse and replica.server in self._shared:
                with contextlib.suppress(pymysql.Error):
                    replica.control("STOP REPLICA")
        for proxy in self._proxies:
            proxy.close()
        for relay in self._relays:
            relay.close()
        for server in self._servers:
            if self._pool and reuse and server in self._shared and server.process.running:
                self._pool.put(server)
            else:
                server.close()
        shutil.rmtree(self.directory)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.close(reuse=failure is None)


def _temporary_directory(parent: Path | None = None) -> Path:
    return Path(tempfile.mkdtemp(dir=parent, prefix="binrelay-"))
