"""A real RabbitMQ broker, and pika to set it up and read it."""

import contextlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pika
from pika.adapters.blocking_connection import BlockingChannel

from harness import certificate, conda, ports, seccomp
from harness.process import Command, Process
from harness.wait import until

VERSION = "4.2.5"

USER, PASSWORD = "writer", "rabbit-password"
MAX_MESSAGE_SIZE = 1 << 20

_NODE = "rabbit@localhost"
_PERSISTENT = 2


class Message(NamedTuple):
    partition: int
    routing_key: str
    value: bytes
    headers: dict[str, Any]
    content_type: str | None
    is_persistent: bool


def prefix() -> Path:
    return conda.install(f"rabbitmq-{VERSION}", [f"rabbitmq-server =={VERSION}"])


class RabbitMq:
    """One node on loopback, without plugins, and an epmd of its own."""

    def __init__(self) -> None:
        self._prefix = prefix()
        self.directory = Path(tempfile.mkdtemp(prefix="binrelay-rabbitmq-"))
        self._ports = {name: ports.reserve() for name in ("plain", "tls", "epmd", "distribution")}
        self.port = self._ports["plain"]
        self.url = f"amqp://{USER}:{PASSWORD}@{ports.HOST}:{self.port}/%2f"
        self.tls_url = f"amqps://{USER}:{PASSWORD}@localhost:{self._ports['tls']}/%2f"
        self.ca_file = self._write_files()
        self._delivered: dict[str, list[Message]] = {}
        self._processes: list[Process] = []
        self.start()

    def start(self) -> None:
        """Starts it again, unless it is running."""
        if self._processes and all(process.running for process in self._processes):
            return
        self.kill()
        # Left to itself, Erlang starts epmd as a daemon, which outlives it.
        command: Command = [self._prefix / "bin/epmd", "-address", ports.HOST, "-port", str(self._ports["epmd"])]
        epmd = Process(command, self.directory / "epmd.log")
        self._processes.append(epmd)
        until(lambda: ports.is_open(self._ports["epmd"], epmd.check), "epmd to listen")
        never_sync = seccomp.answer(seccomp.SYNC_CALLS, 0)
        node = Process(self._command(), self.directory / "node.log", env=self._environment(), before_exec=never_sync)
        self._processes.append(node)
        until(lambda: all(ports.is_open(self._ports[it], node.check) for it in ("plain", "tls")), "RabbitMQ", 240)

    def kill(self) -> None:
        while self._processes:
            self._processes.pop().kill()

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self.directory)
        for port in self._ports.values():
            ports.release(port)

    def declare(
        self,
        exchange: str,
        queue: str,
        pattern: str = "#",
        kind: str = "topic",
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        """A durable exchange, a durable queue with `arguments`, and a binding between them."""
        with self._channel() as channel:
            channel.exchange_declare(exchange, kind, durable=True)
            channel.queue_declare(queue, durable=True, arguments=dict(arguments or {}))
            channel.queue_bind(queue, exchange, pattern)

    def wait_until_saved(self, queue: str) -> None:
        """A quorum queue is registered on disk a moment after it is declared, and a kill before that breaks it."""
        registry = self.directory / "data" / _NODE / "quorum" / _NODE / "names.dets"
        until(lambda: queue.encode() in registry.read_bytes(), f"RabbitMQ to save the queue {queue}")

    def read(self, queue: str) -> list[Message]:
        """Empties the queue, and returns all that this and earlier calls took from it, in order."""
        delivered = self._delivered.setdefault(queue, [])
        with self._channel() as channel:
            waiting = channel.queue_declare(queue, passive=True).method.message_count
            # One at a time: a consumer would be sent more, and a quorum queue reorders what it gets back.
            for _ in range(waiting or 0):
                taken: Any = channel.basic_get(queue, auto_ack=True)
                delivery, properties, body = taken
                if not delivery:
                    break
                headers, is_persistent = properties.headers or {}, properties.delivery_mode == _PERSISTENT
                delivered.append(
                    Message(0, delivery.routing_key, body, headers, properties.content_type, is_persistent)
                )
        return list(delivered)

    @contextlib.contextmanager
    def _channel(self) -> Iterator[BlockingChannel]:
        """On a new connection, so that none is left over from before a restart."""
        # Its successor runs threads, and our callers fork.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            connection = pika.BlockingConnection(pika.URLParameters(self.url))
        with connection:
            yield connection.channel()

    def _command(self) -> Command:
        # RabbitMQ's script would stay as the parent of the node, and SIGKILL would miss the node.
        port = str(self._ports["distribution"])
        return [
            self._prefix / "bin/erl",
            # A node that has no name yet first tries its port on every interface.
            *("-sname", _NODE, "-kernel", "inet_dist_use_interface", f"{{{ports.HOST.replace('.', ',')}}}"),
            *("inet_dist_listen_min", port, "inet_dist_listen_max", port),
            *("-noinput", "-boot", "start_sasl", "-s", "rabbit", "boot", "-start_epmd", "false"),
            *("+S", "2:2", "+SDcpu", "1:1", "+sbwt", "none", "+sbwtdcpu", "none", "+sbwtdio", "none", "+Q", "4096"),
        ]

    def _environment(self) -> dict[str, str]:
        home = self._prefix / "lib/rabbitmq"
        settings = {
            "HOME": self.directory,
            "PATH": f"{self._prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "ERL_LIBS": home / "plugins",
            "ERL_EPMD_ADDRESS": ports.HOST,
            "ERL_EPMD_PORT": self._ports["epmd"],
            "ERL_INETRC": self.directory / "inetrc",
            "ERL_CRASH_DUMP_SECONDS": 0,
            "RABBITMQ_HOME": home,
            "RABBITMQ_NODENAME": _NODE,
            "RABBITMQ_DIST_PORT": self._ports["distribution"],
            "RABBITMQ_CONF_ENV_FILE": self.directory / "none",
            "RABBITMQ_CONFIG_FILE": self.directory / "rabbitmq.config",
            "RABBITMQ_ADVANCED_CONFIG_FILE": self.directory / "none.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.directory / "plugins",
            "RABBITMQ_PLUGINS_DIR": home / "plugins",
            "RABBITMQ_MNESIA_BASE": self.directory / "data",
            "RABBITMQ_LOG_BASE": self.directory,
            "RABBITMQ_LOGS": "-",
        }
        return {name: str(value) for name, value in settings.items()}

    def _write_files(self) -> Path:
        authority = certificate.create(self.directory, "authority")
        public, private = certificate.create(self.directory, "localhost", signed_by=authority)
        settings = {
            "tcp_listeners": f'[{{"{ports.HOST}", {self.port}}}]',
            "ssl_listeners": f'[{{"{ports.HOST}", {self._ports["tls"]}}}]',
            "ssl_options": f'[{{certfile, "{public}"}}, {{keyfile, "{private}"}}, {{verify, verify_none}}]',
            "default_user": f'<<"{USER}">>',
            "default_pass": f'<<"{PASSWORD}">>',
            "max_message_size": MAX_MESSAGE_SIZE,
        }
        # Erlang terms load faster than rabbitmq.conf, which is checked against a schema.
        terms = ", ".join(f"{{{name}, {value}}}" for name, value in settings.items())
        (self.directory / "rabbitmq.config").write_text(f"[{{rabbit, [{terms}]}}].\n")
        (self.directory / "plugins").write_text("[].\n")
        # It looks up the machine's name, which must not reach a name server.
        (self.directory / "inetrc").write_text("{lookup, [file]}.\n")
        return authority[0]
