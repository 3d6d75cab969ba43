"""A real HBase in standalone mode, with its REST gateway. See jvm/HbaseNode.java."""

import base64
import json
import shutil
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

from harness import java, ports, seccomp
from harness.process import Process
from harness.wait import DEADLINE, until

ARTIFACTS = ("org.apache.hbase:hbase-rest:2.6.1",)

_SERVER_TIME = 2**63 - 1
_OPENED = ("java.nio", "sun.nio.ch", "java.lang", "java.lang.reflect", "java.util", "jdk.internal.misc")
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def jars() -> Path:
    return java.libraries("hbase", ARTIFACTS)


class Hbase:
    """Tests read and set it up with HBase's own client, and not through the gateway."""

    def __init__(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="binrelay-hbase-"))
        self._ports = [ports.reserve() for _ in range(3)]
        self.port = self._ports[0]
        self.url = f"http://{ports.HOST}:{self.port}"
        (self.directory / "log4j.properties").write_text(
            "log4j.rootLogger=WARN,out\nlog4j.appender.out=org.apache.log4j.ConsoleAppender\n"
            "log4j.appender.out.layout=org.apache.log4j.SimpleLayout\n"
        )
        options = [
            *java.FRUGAL,
            *(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in _OPENED),
            f"-Dlog4j.configuration=file:{self.directory}/log4j.properties",
            # Hadoop brings an older servlet API, which must not come first.
            f"-Xbootclasspath/a:{jars() / 'javax.servlet-api-3.1.0.jar'}",
            "-Dsun.net.httpserver.nodelay=true",
        ]
        arguments = map(str, [self.directory, *self._ports])
        command = java.command(jars(), java.SOURCES / "HbaseNode.java", *arguments, heap="512m", options=options)
        never_sync = seccomp.answer(seccomp.SYNC_CALLS, 0)
        self._process = Process(command, self.directory / "node.log", before_exec=never_sync)
        until(lambda: ports.is_open(self._ports[-1], self._process.check), "HBase to start", 300)

    def close(self) -> None:
        self._process.kill()
        shutil.rmtree(self.directory)
        for port in self._ports:
            ports.release(port)

    def create(self, table: str, *families: str) -> None:
        self._ask("create", table, *families)

    def rows(self, table: str) -> dict[bytes, dict[str, bytes]]:
        """By key, then by `family:qualifier`."""
        return {
            base64.b64decode(key): {name: base64.b64decode(value) for name, value in cells.items()}
            for key, cells in self._ask("scan", table).items()
        }

    def put(self, table: str, key: str, column: str, value: str, timestamp: int = _SERVER_TIME) -> None:
        self._ask("put", table, key, *column.split(":"), value, str(timestamp))

    def to_bytes(self, values: list[tuple[str, str]]) -> list[bytes]:
        """What `Bytes.toBytes` makes of each Java type and text."""
        return [base64.b64decode(it) for it in self._ask("bytes", *(word for value in values for word in value))]

    def _ask(self, *words: str) -> Any:
        with _OPENER.open(f"http://{ports.HOST}:{self._ports[-1]}", json.dumps(words).encode(), DEADLINE) as reply:
            return json.load(reply)
