"""A real RocketMQ cluster, and a stand-in for the responses that it cannot be made to give. See jvm/Rocket*.java."""

import base64
import contextlib
import json
import shutil
import tempfile
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness import java, ports, seccomp
from harness.lab import Lab
from harness.process import Process
from harness.wait import DEADLINE, until

ARTIFACTS = ("org.apache.rocketmq:rocketmq-broker:5.3.3", "org.apache.rocketmq:rocketmq-namesrv:5.3.3")

BROKERS = ("broker-a", "broker-b")
# Of a topic, on both brokers together.
QUEUES = 4
# This account may publish to the topics whose names begin with `ALLOWED`.
ACCESS_KEY, SECRET_KEY, ALLOWED = "relay-writer", "rocket-secret", "east"

# The settings that a test may change, with their usual values.
_USUAL = {"maxMessageSize": 4 << 20, "brokerRole": "ASYNC_MASTER", "inSyncReplicas": 1, "slaveTimeout": 3000}
_OPENED = ("java.nio", "sun.nio.ch", "java.lang", "jdk.internal.ref", "jdk.internal.misc")
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_LOGGING = """<configuration>
  <appender name="out" class="org.apache.rocketmq.logging.ch.qos.logback.core.ConsoleAppender">
    <encoder><pattern>%d %level %logger %msg%n</pattern></encoder>
  </appender>
  <logger name="RocketmqPop" level="ERROR"/>
  <root level="WARN"><appender-ref ref="out"/></root>
</configuration>
"""


class Message(NamedTuple):
    # The queue's number in the Java producer's list.
    partition: int
    tag: str
    value: bytes


def jars() -> Path:
    return java.libraries("rocketmq", ARTIFACTS)


class Rocket:
    """A name server and two brokers on loopback. They create missing topics, or with `acl` ask for a login instead."""

    def __init__(self, *, acl: bool = False) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="binrelay-rocketmq-"))
        self._ports = {name: ports.reserve() for name in ("names", "client", *BROKERS)}
        self.address = f"{ports.HOST}:{self._ports['names']}"
        for broker in BROKERS:
            self._write_settings(broker, acl)
        # With TLS allowed, each listener spends seconds on making a certificate.
        options = [*_options(self.directory), "-Dtls.server.mode=disabled", "-Dsun.net.httpserver.nodelay=true"]
        arguments = map(str, [self.directory, self._ports["names"], self._ports["client"], *BROKERS])
        self._command = java.command(jars(), java.SOURCES / "RocketNode.java", *arguments, heap="384m", options=options)
        self._spawn()
        self.start()
        if acl:
            self._ask("user", ACCESS_KEY, SECRET_KEY, f"{ALLOWED}*")

    def kill(self) -> None:
        """Kills the name server and both brokers."""
        self._process.kill()

    def stop_broker(self, broker: str) -> None:
        self._ask("stop", broker)
        until(lambda: broker not in self._ask("brokers"), f"the name server to forget {broker}")

    def start(self) -> None:
        """Starts whatever is not running."""
        if not self._process.running:
            self._spawn()
        for broker in BROKERS:
            self._ask("start", broker)

        def are_registered() -> bool:
            # Left alone, a broker that has just started registers only after ten seconds.
            self._ask("register")
            return set(self._ask("brokers")) == set(BROKERS)

        until(are_registered, "the brokers to register")

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self.directory)
        for port in self._ports.values():
            ports.release(port)

    def create(self, topic: str, queues: int = QUEUES, *, compacted: bool = False) -> None:
        """Creates the topic on both brokers, or changes its number of queues."""
        self._ask("create", topic, queues // len(BROKERS), *(("+cleanup.policy", "COMPACTION") if compacted else ()))
        until(lambda: len(self.queues(topic)) == queues, f"{queues} queues of {topic}")

    def queues(self, topic: str) -> list[str]:
        """The broker of each queue."""
        return self._ask("queues", topic)

    @contextlib.contextmanager
    def configured(self, **settings: object) -> Iterator[None]:
        usual = [word for name in settings for word in (name, _USUAL[name])]
        self._ask("configure", *(word for setting in settings.items() for word in setting))
        try:
            yield
        finally:
            self._ask("configure", *usual)

    def read(self, topic: str) -> list[Message]:
        """All that the topic has now, in order within each queue."""
        lines = (line.split(" ") for line in self._ask("read", topic))
        return [Message(int(queue), tag, base64.b64decode(body)) for queue, tag, body in lines]

    def _spawn(self) -> None:
        never_sync = seccomp.answer(seccomp.SYNC_CALLS, 0)
        self._process = Process(self._command, self.directory / "node.log", before_exec=never_sync)
        until(lambda: ports.is_open(self._ports["client"], self._process.check), "RocketMQ to start", 240)

    def _ask(self, *words: object) -> list[str]:
        url, command = f"http://{ports.HOST}:{self._ports['client']}", " ".join(map(str, words))
        try:
            with _OPENER.open(url, command.encode(), DEADLINE) as reply:
                return bytes(reply.read()).decode().splitlines()
        except urllib.error.HTTPError as failure:
            raise RuntimeError(f"RocketMQ's client failed on {command}:\n{failure.read().decode()[-3000:]}") from None

    def _write_settings(self, broker: str, acl: bool) -> None:
        settings: dict[str, object] = {
            **_USUAL,
            **dict.fromkeys(("brokerName", "configName"), broker),
            **dict.fromkeys(("brokerClusterName", "clusterName"), "tests"),
            **dict.fromkeys(("bindAddress", "brokerIP1", "brokerIP2"), ports.HOST),
            "listenPort": self._ports[broker],
            "haListenPort": 0,
            "namesrvAddr": self.address,
            "fetchNamesrvAddrByAddressServer": False,
            "storePathRootDir": self.directory / broker,
            "authConfigPath": self.directory / broker / "auth",
            "autoCreateTopicEnable": not acl,
            "defaultTopicQueueNums": QUEUES // len(BROKERS),
            "mappedFileSizeCommitLog": 8 << 20,
            "mappedFileSizeConsumeQueue": 20_000,
            "messageIndexEnable": False,
            "timerWheelEnable": False,
            "maxTransferCountOnMessageInMemory": 1000,
            # On a busy machine these would refuse sends, and the retries would repeat messages.
            "brokerFastFailureEnable": False,
            "osPageCacheBusyTimeOutMills": 60_000,
        }
        if acl:
            for step in ("authentication", "authorization"):
                provider = f"org.apache.rocketmq.auth.{step}.provider.Local{step.title()}MetadataProvider"
                settings |= {f"{step}Enabled": True, f"{step}MetadataProvider": provider}
            settings["initAuthenticationUser"] = json.dumps({"username": "admin", "password": "admin"})
        lines = (f"{name}={value}\n" for name, value in settings.items())
        (self.directory / f"{broker}.properties").write_text("".join(lines))


class RocketStandIn:
    """One queue for every topic, and any response to a send."""

    def __init__(self, lab: Lab) -> None:
        self._directory = lab.directory / "rocketmq"
        self._directory.mkdir()
        (self._directory / "messages").touch()
        self.set_response(0)
        port = ports.reserve()
        self.address = f"{ports.HOST}:{port}"
        source, options = java.SOURCES / "RocketStandIn.java", _options(self._directory)
        self._process = lab.spawn(java.command(jars(), source, self._directory, str(port), options=options), "rocketmq")
        until(lambda: ports.is_open(port, self._process.check), "the stand-in to listen")

    def set_response(self, code: int, remark: str = "") -> None:
        """To every send from now on. With 0, 10, 11 and 12 the messages are stored."""
        new = self._directory / "response.new"
        new.write_text(f"{code}\n{remark}")
        new.replace(self._directory / "response")

    def read(self, _topic: str) -> list[Message]:
        self._process.check()
        lines = (self._directory / "messages").read_text().split("\n")[:-1]
        return [Message(0, "", base64.b64decode(line)) for line in lines]


def _options(directory: Path) -> list[str]:
    """RocketMQ writes to the home directory and unpacks native libraries, so both go to `directory`."""
    (directory / "logback.xml").write_text(_LOGGING)
    return [
        *java.FRUGAL,
        *(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in _OPENED),
        *(f"-D{name}={directory}" for name in ("user.home", "java.io.tmpdir", "rocketmq.home.dir")),
        f"-Drmq.logback.configurationFile={directory}/logback.xml",
    ]
