"""A real Pulsar broker, and Pulsar's own client to read it."""

import base64
import shutil
import socket
import subprocess
import tempfile
import urllib.request
from pathlib import Path
from typing import NamedTuple

from harness import debian, java, ports, process, seccomp
from harness.process import Process
from harness.wait import DEADLINE, until

VERSION = "4.2.4"

MAX_MESSAGE_SIZE = 1 << 20

_OPENED = ("java.io", "java.nio", "java.lang", "java.util.zip", "sun.net", "sun.nio.ch", "jdk.internal.misc")
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))

# Without the versions that Pulsar's own POM sets, Maven picks libraries that do not work together.
_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion><groupId>binrelay</groupId><artifactId>tests</artifactId><version>1</version>
  <dependencyManagement><dependencies><dependency>
    <groupId>org.apache.pulsar</groupId><artifactId>pulsar</artifactId><version>{VERSION}</version>
    <type>pom</type><scope>import</scope>
  </dependency></dependencies></dependencyManagement>
  <dependencies>
    <dependency>
      <groupId>org.apache.pulsar</groupId><artifactId>pulsar-broker</artifactId><version>{VERSION}</version>
    </dependency>
    <dependency><groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId></dependency>
  </dependencies>
</project>"""


class Message(NamedTuple):
    # 0 in a topic without partitions.
    partition: int
    key: bytes | None
    value: bytes | None
    properties: dict[str, str]


def jars() -> Path:
    return java.libraries_of("pulsar", _POM)


def protoc() -> Path:
    """The Protocol Buffers compiler, which a build with the Pulsar sink needs."""
    return Path(
        shutil.which("protoc") or debian.unpack("protoc", ["protobuf-compiler", "libprotobuf-dev"]) / "bin/protoc"
    )


class Pulsar:
    """A standalone broker with its bookie, on loopback. It creates missing topics, without partitions.

    Short topic names are in public/default.
    """

    def __init__(self) -> None:
        libraries = jars()
        self.directory = Path(tempfile.mkdtemp(prefix="binrelay-pulsar-"))
        self._ports = {name: ports.reserve() for name in ("broker", "web", "bookie")}
        self.port = self._ports["broker"]
        self.url = f"pulsar://{ports.HOST}:{self.port}"
        # Pulsar looks up the machine's name, which must not reach a name server.
        (self.directory / "hosts").write_text(f"{ports.HOST} localhost {socket.gethostname()}\n")
        options = [
            *java.FRUGAL,
            *(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in _OPENED),
            "-Dslf4j.provider=org.slf4j.simple.SimpleServiceProvider",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            f"-Djdk.net.hosts.file={self.directory / 'hosts'}",
            # Native libraries are unpacked there, and a killed JVM leaves them behind.
            f"-Djava.io.tmpdir={self.directory}",
        ]
        arguments = map(str, [self._write_settings(), self._ports["bookie"]])
        node = java.SOURCES / "PulsarNode.java"
        self._command = java.command(libraries, node, *arguments, heap="256m", options=options)
        with (self.directory / "tool.log").open("w") as log:
            # It ends when its input does.
            tool = java.command(libraries, java.SOURCES / "PulsarTool.java", self.url, options=options)
            self._tool = subprocess.Popen(tool, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)
        self._process: Process | None = None
        self.start()

    def start(self) -> None:
        """Starts it again, unless it is running."""
        if self._process and self._process.running:
            return
        ready = self.directory / "ready"
        ready.unlink(missing_ok=True)
        never_sync = seccomp.answer(seccomp.SYNC_CALLS, 0)
        node = self._process = Process(self._command, self.directory / "node.log", before_exec=never_sync)

        def is_ready() -> bool:
            node.check()
            return ready.exists()

        until(is_ready, "Pulsar to start", 300)

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def close(self) -> None:
        self._tool.kill()
        self._tool.communicate()
        self.kill()
        shutil.rmtree(self.directory)
        for port in self._ports.values():
            ports.release(port)

    def create(self, topic: str, partitions: int) -> None:
        """Zero makes a topic without partitions."""
        path = topic.replace("://", "/") if "://" in topic else f"persistent/public/default/{topic}"
        url = f"http://{ports.HOST}:{self._ports['web']}/admin/v2/{path}"
        url, body = (f"{url}/partitions", str(partitions)) if partitions else (url, "{}")
        request = urllib.request.Request(url, body.encode(), {"Content-Type": "application/json"}, method="PUT")
        _OPENER.open(request, timeout=DEADLINE).close()

    def read(self, topic: str) -> list[Message]:
        """All that is in the topic now, in order within each partition. Nothing if there is no such topic."""

        def message(partition: str, *parts: str) -> Message:
            key, value, *rest = (None if part == "-" else base64.b64decode(part) for part in parts)
            texts = [(it or b"").decode() for it in rest]
            return Message(int(partition), key, value, dict(zip(texts[::2], texts[1::2], strict=True)))

        assert self._tool.stdin
        assert self._tool.stdout
        print(topic, file=self._tool.stdin, flush=True)
        messages: list[Message] = []
        for line in self._tool.stdout:
            if line == "\n":
                return messages
            messages.append(message(*line.rstrip("\n").split(" ")))
        raise RuntimeError(f"Pulsar's client failed on {topic}:\n{process.tail(self.directory / 'tool.log')}")

    def _write_settings(self) -> Path:
        settings = {
            "clusterName": "standalone",
            "bindAddress": ports.HOST,
            "advertisedAddress": ports.HOST,
            "brokerServicePort": self.port,
            "webServicePort": self._ports["web"],
            "maxMessageSize": MAX_MESSAGE_SIZE,
            **{f"managedLedgerDefault{it}": 1 for it in ("EnsembleSize", "WriteQuorum", "AckQuorum")},
            # Otherwise it drops messages that no subscription needs, and then their topic.
            "defaultRetentionTimeInMinutes": -1,
            "defaultRetentionSizeInMB": -1,
            "brokerDeleteInactiveTopicsEnabled": "false",
            "systemTopicEnabled": "false",
            "topicLevelPoliciesEnabled": "false",
            "loadBalancerEnabled": "false",
            "defaultNumberOfNamespaceBundles": 1,
            "managedLedgerCacheSizeMB": 16,
            # The bookie reads the same file. Without its journal, a kill loses what it has acknowledged.
            "journalWriteData": "true",
            "journalSyncData": "false",
            "journalPreAllocSizeMB": 1,
            # Without an id, it asks a name server for the name of its address.
            "bookieId": f"{ports.HOST}:{self._ports['bookie']}",
            "allowLoopback": "true",
            "listeningInterface": "lo",
            "allowEphemeralPorts": "true",
            "diskUsageThreshold": 0.999,
            "diskUsageWarnThreshold": 0.999,
            "ledgerStorageClass": "org.apache.bookkeeper.bookie.storage.ldb.DbLedgerStorage",
            "dbStorage_writeCacheMaxSizeMb": 16,
            "dbStorage_readAheadCacheMaxSizeMb": 16,
            "entryLogFilePreallocationEnabled": "false",
        }
        file = self.directory / "standalone.conf"
        file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        return file
