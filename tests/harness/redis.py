"""Real Redis servers, alone or as a cluster, and redis-py to read them."""

import functools
import shutil
import tempfile
from pathlib import Path
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from harness import certificate, debian, ports
from harness.process import Command, Process
from harness.wait import DEADLINE, until

PASSWORD = "redis-password"
POSITION_PREFIX = "binrelay:position:"

_SLOTS = 16_384
# The account in the URLs may run only what docs/redis-sink.md lists.
_COMMANDS = "ping info get set del scan unlink select cluster|slots client|setname client|list client|kill"


@functools.cache
def program(name: str) -> Path:
    return Path(shutil.which(name) or debian.unpack("redis", ["redis-server", "redis-tools"]) / "bin" / name)


class Redis:
    """One server on loopback. It writes its keys to disk only at SAVE, and reads them at each start."""

    def __init__(self, *, in_cluster: bool = False, tls: bool = False) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="binrelay-redis-"))
        self._ports = {name: ports.reserve() for name in ("plain", "tls", "bus")}
        self.port, self.bus_port = self._ports["plain"], self._ports["bus"]
        self.url = f"redis://sink:{PASSWORD}@{ports.HOST}:{self.port}"
        self.tls_url = f"rediss://sink:{PASSWORD}@localhost:{self._ports['tls']}"
        settings: dict[str, object] = {"bind": ports.HOST, "port": self.port, "save": ""}
        settings |= {"requirepass": PASSWORD, "masterauth": PASSWORD, "repl-diskless-sync-delay": 0}
        if in_cluster:
            settings |= {"cluster-enabled": "yes", "cluster-port": self.bus_port}
        if tls:
            authority = certificate.create(self.directory, "authority")
            public, private = certificate.create(self.directory, "localhost", signed_by=authority)
            settings |= {"tls-port": self._ports["tls"], "tls-auth-clients": "no"}
            settings |= {"tls-cert-file": public, "tls-key-file": private}
            self.ca_file = authority[0]
        words = (word for name, value in settings.items() for word in (f"--{name}", str(value)))
        account = ["--user", "sink", "on", f">{PASSWORD}", "~*", *(f"+{it}" for it in _COMMANDS.split())]
        self._command: Command = [program("redis-server"), *words, *account]
        self.client: Any = redis.Redis(
            ports.HOST,
            self.port,
            password=PASSWORD,
            socket_timeout=DEADLINE,
            decode_responses=True,
            retry=Retry(NoBackoff(), 0),
        )
        self._process: Process | None = None
        self.start()

    def start(self) -> None:
        """Starts it again, unless it is running."""
        if self._process and self._process.running:
            return
        process = self._process = Process(self._command, self.directory / "redis.log")

        def answers() -> bool:
            process.check()
            try:
                return bool(self.client.ping())
            except redis.ConnectionError:
                return False

        until(answers, "Redis to answer")

    def kill(self) -> None:
        if self._process:
            self._process.kill()
        self.client.connection_pool.disconnect()

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self.directory)
        for port in self._ports.values():
            ports.release(port)

    def contents(self, pattern: str = "*") -> dict[str, str]:
        """Its keys and their values, without the sink's positions."""
        keys = [key for key in self.client.keys(pattern) if not key.startswith(POSITION_PREFIX)]
        pipeline = self.client.pipeline(transaction=False)
        for key in keys:
            pipeline.get(key)
        return {key: value for key, value in zip(keys, pipeline.execute(), strict=True) if value is not None}

    def cluster(self, *words: str | int) -> Any:
        return self.client.execute_command("CLUSTER", *words)

    def wait_for_cluster(self) -> None:
        until(lambda: "cluster_state:ok" in self.cluster("INFO"), "the cluster to form")


class RedisCluster:
    """Three masters, each with a third of the slots."""

    def __init__(self) -> None:
        self.nodes = [Redis(in_cluster=True) for _ in range(3)]
        self.url = self.nodes[0].url
        for number, node in enumerate(self.nodes):
            node.cluster("SET-CONFIG-EPOCH", number + 1)
            node.cluster("ADDSLOTS", *range(number * _SLOTS // 3, (number + 1) * _SLOTS // 3))
            for other in self.nodes[:number]:
                node.cluster("MEET", ports.HOST, other.port, other.bus_port)
        for node in self.nodes:
            node.wait_for_cluster()

    def close(self) -> None:
        for node in self.nodes:
            node.close()

    def contents(self, pattern: str = "*") -> dict[str, str]:
        return {key: value for node in self.nodes for key, value in node.contents(pattern).items()}

    def begin_move(self, key: str) -> tuple[int, Redis]:
        """Moves the keys in the slot of `key` to another node. Returns the arguments for `end_move`."""
        slot = self.nodes[0].cluster("KEYSLOT", key)
        old = next(node for node in self.nodes if node.cluster("COUNTKEYSINSLOT", slot))
        new = next(node for node in self.nodes if node is not old)
        new.cluster("SETSLOT", slot, "IMPORTING", old.cluster("MYID"))
        old.cluster("SETSLOT", slot, "MIGRATING", new.cluster("MYID"))
        while keys := old.cluster("GETKEYSINSLOT", slot, 1000):
            old.client.migrate(ports.HOST, new.port, keys, 0, int(DEADLINE * 1000), auth=PASSWORD)
        return slot, new

    def end_move(self, slot: int, new: Redis) -> None:
        for node in (new, *self.nodes):
            node.cluster("SETSLOT", slot, "NODE", new.cluster("MYID"))
