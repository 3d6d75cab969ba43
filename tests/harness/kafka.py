"""A real Kafka node, and Kafka's own clients to set it up and read it."""

import base64
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from cryptography.hazmat.primitives import serialization

from harness import certificate, java, ports
from harness.process import Process
from harness.wait import until

ARTIFACTS = ("org.apache.kafka:kafka_2.13:3.9.1", "org.slf4j:slf4j-simple:1.7.36")

# On the listeners that ask for a login, the first may do anything and the second nothing.
WRITER, STRANGER, PASSWORD = "writer", "stranger", "kafka-password"
PARTITIONS = 3

_PROTOCOLS = {"PLAIN": "PLAINTEXT", "SASL": "SASL_PLAINTEXT", "TLS": "SASL_SSL", "CONTROLLER": "PLAINTEXT"}
_QUIET = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"


class Record(NamedTuple):
    partition: int
    # Where the Java producer would have put a record with this key.
    java_partition: int
    key: bytes | None
    value: bytes | None
    headers: tuple[tuple[str, bytes | None], ...] = ()


def jars() -> Path:
    return java.libraries("kafka", ARTIFACTS)


class Kafka:
    """One KRaft node on loopback. It creates missing topics, with `PARTITIONS` partitions."""

    def __init__(self, *, heap: str = "256m", frugal: bool = True) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="binrelay-kafka-"))
        self._ports = {listener: ports.reserve() for listener in _PROTOCOLS}
        self.address, self.sasl_address = (f"{ports.HOST}:{self._ports[it]}" for it in ("PLAIN", "SASL"))
        self.tls_address = f"localhost:{self._ports['TLS']}"
        self.certificate = self._write_files()
        options = [*(java.FRUGAL if frugal else ()), _QUIET]
        self._command = java.command(jars(), "kafka.Kafka", self.directory / "properties", heap=heap, options=options)
        self.process = Process(self._command, self.directory / "kafka.log")
        with (self.directory / "tool.log").open("w") as log:
            # It ends when its input does.
            tool = java.command(jars(), java.SOURCES / "KafkaTool.java", self.address, options=[*java.FRUGAL, _QUIET])
            self._tool = subprocess.Popen(tool, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)
        self._wait()

    def kill(self) -> None:
        self.process.kill()

    def start(self) -> None:
        """Starts it again, unless it is running."""
        if not self.process.running:
            self.process = Process(self._command, self.directory / "kafka.log")
            self._wait()

    def close(self) -> None:
        self._tool.kill()
        self._tool.communicate()
        self.kill()
        shutil.rmtree(self.directory)
        for port in self._ports.values():
            ports.release(port)

    def topics(self) -> set[str]:
        return set(self._ask("topics"))

    def create(self, topic: str, partitions: int = 1, *settings: str) -> None:
        """Each setting is `name=value`."""
        self._ask("create", topic, str(partitions), *settings)
        until(lambda: topic in self.topics(), f"topic {topic}")

    def add_partitions(self, topic: str, total: int) -> None:
        self._ask("grow", topic, str(total))
        until(lambda: self._ask("partitions", topic) == [str(total)], f"{total} partitions")

    def allow_scram(self) -> None:
        self._ask("scram", WRITER, PASSWORD)

    def count(self, *topics: str) -> int:
        return int(self._ask("count", *self.topics().intersection(topics))[0])

    def count_appended(self, *topics: str) -> int:
        """Unlike `count`, it includes open transactions."""
        return int(self._ask("appended", *topics)[0])

    def count_records(self, topic: str) -> int:
        """Unlike `count`, which adds up offsets, it leaves out what transactions add."""
        return int(self._ask("records", topic)[0])

    def read(self, topic: str) -> list[Record]:
        """All that is committed to the topic now, in order within each partition."""

        def record(partition: str, chosen: str, *parts: str) -> Record:
            key, value, *rest = (None if part == "-" else base64.b64decode(part) for part in parts)
            names = ((name or b"").decode() for name in rest[::2])
            return Record(int(partition), int(chosen), key, value, tuple(zip(names, rest[1::2], strict=True)))

        return [record(*line.split(" ")) for line in self._ask("read", topic)] if topic in self.topics() else []

    def _ask(self, *words: str) -> list[str]:
        assert self._tool.stdin
        assert self._tool.stdout
        print(*words, file=self._tool.stdin, flush=True)
        answer: list[str] = []
        for line in self._tool.stdout:
            if line == "\n":
                return answer
            answer.append(line.rstrip("\n"))
        raise RuntimeError(f"Kafka's client failed on {words[0]}:\n{(self.directory / 'tool.log').read_text()[-3000:]}")

    def _wait(self) -> None:
        until(lambda: ports.is_open(self._ports["PLAIN"], self.process.check), "Kafka to listen", 240)
        self.topics()

    def _write_files(self) -> Path:
        public, private = certificate.create(self.directory, "localhost")
        key = serialization.load_pem_private_key(private.read_bytes(), None).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        (self.directory / "keys.pem").write_bytes(key + public.read_bytes())
        data = self.directory / "data"
        data.mkdir()
        # All that formatting the directory must do, without another JVM.
        (data / "meta.properties").write_text("version=1\nnode.id=1\ncluster.id=YmlucmVsYXktdGVzdHMtMQ\n")
        modules = "org.apache.kafka.common.security"
        plain = f'{modules}.plain.PlainLoginModule required user_{WRITER}="{PASSWORD}" user_{STRANGER}="{PASSWORD}";'
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "log.dirs": data,
            "listeners": ",".join(f"{name}://{ports.HOST}:{port}" for name, port in self._ports.items()),
            "advertised.listeners": f"PLAIN://{self.address},SASL://{self.sasl_address},TLS://{self.tls_address}",
            "listener.security.protocol.map": ",".join(map(":".join, _PROTOCOLS.items())),
            "inter.broker.listener.name": "PLAIN",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": f"1@{ports.HOST}:{self._ports['CONTROLLER']}",
            "listener.name.sasl.sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl.plain.sasl.jaas.config": plain,
            "listener.name.tls.sasl.enabled.mechanisms": "SCRAM-SHA-256",
            "listener.name.tls.scram-sha-256.sasl.jaas.config": f"{modules}.scram.ScramLoginModule required;",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.directory / "keys.pem",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": f"User:ANONYMOUS;User:{WRITER}",
            "num.partitions": PARTITIONS,
            **dict.fromkeys(("offsets.topic.replication.factor", "offsets.topic.num.partitions"), 1),
            **{f"transaction.state.log.{it}": 1 for it in ("replication.factor", "min.isr", "num.partitions")},
            "num.network.threads": 1,
            "num.io.threads": 2,
            "log.cleaner.enable": "false",
            # A node that was killed is let back in only once its session has run out.
            "broker.session.timeout.ms": 6000,
            "broker.heartbeat.interval.ms": 500,
            "initial.broker.registration.timeout.ms": 240_000,
        }
        (self.directory / "properties").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        return public
