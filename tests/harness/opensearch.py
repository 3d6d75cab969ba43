"""A real OpenSearch node."""

import json
import os
import pwd
import shutil
import signal
import tempfile
import urllib.error
import urllib.request
from decimal import Decimal
from pathlib import Path
from typing import Any

from harness import conda, java, ports, seccomp
from harness.process import Process
from harness.wait import DEADLINE, until

VERSION = "2.19.1"

_MODULES = ("transport-netty4", "reindex", "parent-join")
_PR_SET_PDEATHSIG = 1
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def prefix() -> Path:
    # It needs Java's security manager, which ends with Java 23.
    return conda.install(f"opensearch-{VERSION}", [f"opensearch =={VERSION}", "openjdk 21.*"])


class OpenSearch:
    """One node on loopback, without the security plugin, which conda-forge's build lacks."""

    def __init__(self) -> None:
        # It refuses to run as root, and another user can reach neither root's cache nor its scratch directory.
        self._user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        self.directory = Path(tempfile.mkdtemp(prefix="binrelay-opensearch-", dir="/tmp" if self._user else None))
        self._ports = [ports.reserve(), ports.reserve()]
        self.port = self._ports[0]
        self.url = f"http://{ports.HOST}:{self.port}"
        self._command = self._write_files()
        self._process: Process | None = None
        self.start()

    def start(self) -> None:
        """Starts it again, unless it is running."""
        if self._process and self._process.running:
            return
        process = self._process = Process(self._command, self.directory / "node.log", before_exec=self._become_user)
        until(lambda: ports.is_open(self.port, process.check), "OpenSearch to listen", 300)
        until(lambda: self.ask("GET", "/_cluster/health?wait_for_status=yellow&timeout=1s")[0] == 200, "its shards")

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self.directory)
        for port in self._ports:
            ports.release(port)

    def ask(self, method: str, path: str, body: object = None) -> tuple[int, Any]:
        """The status and the JSON of the reply, with every digit of its numbers."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"}, method=method)
        try:
            reply = _OPENER.open(request, timeout=DEADLINE)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, json.load(reply, parse_float=Decimal)

    def call(self, method: str, path: str, body: object = None) -> Any:
        status, reply = self.ask(method, path, body)
        if status >= 300:
            raise RuntimeError(f"{method} {path}: {reply}")
        return reply

    def documents(self, index: str) -> dict[str, Any]:
        """By id, as a search finds them. None if there is no such index."""
        if self.ask("POST", f"/{index}/_refresh")[0] == 404:
            return {}
        status, found = self.ask("GET", f"/{index}/_search?size=10000")
        # A new index has no shard to search for a moment.
        return {} if status == 503 else {hit["_id"]: hit["_source"] for hit in found["hits"]["hits"]}

    def _become_user(self) -> None:
        seccomp.answer(seccomp.SYNC_CALLS, 0)()
        if self._user:
            os.setgroups([])
            os.setgid(self._user.pw_gid)
            os.setuid(self._user.pw_uid)
            # A change of user clears it.
            seccomp.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def _write_files(self) -> list[str | Path]:
        installed, home, libraries = prefix() / "libexec/opensearch", self.directory / "home", prefix() / "lib"
        for part in ("lib", *(f"modules/{module}" for module in _MODULES)):
            shutil.copytree(installed / part, home / part, copy_function=_link)
        writable = [home / part for part in ("bin", "config", "data", "logs", "plugins", "extensions", "tmp")]
        for directory in writable:
            directory.mkdir()
        if self._user:
            libraries = shutil.copytree(libraries, self.directory / "lib", symlinks=True, copy_function=_link)
            for directory in (self.directory, *writable):
                os.chown(directory, self._user.pw_uid, self._user.pw_gid)
        settings = {
            "discovery.type": "single-node",
            "network.host": ports.HOST,
            "http.port": self._ports[0],
            "transport.port": self._ports[1],
            "http.max_content_length": "2mb",
            "cluster.routing.allocation.disk.threshold_enabled": "false",
            "cluster.default_number_of_replicas": 0,
            "indices.breaker.total.use_real_memory": "false",
        }
        (home / "config/opensearch.yml").write_text("".join(f"{name}: {value}\n" for name, value in settings.items()))
        (home / "config/log4j2.properties").write_text(
            "appender.console.type=Console\nappender.console.name=console\n"
            "rootLogger.level=warn\nrootLogger.appenderRef.console.ref=console\n"
        )
        properties = {
            "opensearch.path.home": home,
            "opensearch.path.conf": home / "config",
            "opensearch.distribution.type": "tar",
            "java.io.tmpdir": home / "tmp",
            "java.security.manager": "allow",
            "java.net.preferIPv4Stack": "true",
            "log4j2.disable.jmx": "true",
        }
        options = ["-Xmx384m", *java.FRUGAL, *(f"-D{name}={value}" for name, value in properties.items())]
        return [libraries / "jvm/bin/java", *options, "-cp", home / "lib/*", "org.opensearch.bootstrap.OpenSearch"]


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
