"""A real ZooKeeper server, and a link to it that can be cut."""

import contextlib
import shutil
import socket
import tempfile
import threading
from pathlib import Path

from cryptography.hazmat.primitives import serialization

from harness import certificate, java, kafka, ports, seccomp
from harness.process import Process
from harness.wait import until


class ZooKeeper:
    """One server with the default tick. Its TLS port needs a client certificate that `authority` has signed."""

    def __init__(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="binrelay-zookeeper-"))
        self.port, self._tls_port = ports.reserve(), ports.reserve()
        self.address, self.tls_address = f"{ports.HOST}:{self.port}", f"localhost:{self._tls_port}"
        self.authority = certificate.create(self.directory, "authority")
        public, private = certificate.create(self.directory, "localhost", signed_by=self.authority)
        key = serialization.load_pem_private_key(private.read_bytes(), None).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        (self.directory / "keys.pem").write_bytes(key + public.read_bytes())
        settings = {
            "tickTime": 2000,
            "dataDir": self.directory / "data",
            "clientPortAddress": ports.HOST,
            "clientPort": self.port,
            "secureClientPortAddress": ports.HOST,
            "secureClientPort": self._tls_port,
            "serverCnxnFactory": "org.apache.zookeeper.server.NettyServerCnxnFactory",
            "ssl.keyStore.location": self.directory / "keys.pem",
            "ssl.trustStore.location": self.authority[0],
            "ssl.hostnameVerification": "false",
            "admin.enableServer": "false",
            "maxClientCnxns": 0,
            "preAllocSize": 1024,
        }
        (self.directory / "zoo.cfg").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        self._process: Process | None = None
        self.start()

    def start(self) -> None:
        """Starts it again, unless it is running."""
        if self._process and self._process.running:
            return
        # Kafka's libraries include the server.
        main = "org.apache.zookeeper.server.ZooKeeperServerMain"
        command = java.command(kafka.jars(), main, self.directory / "zoo.cfg")
        never_sync = seccomp.answer(seccomp.SYNC_CALLS, 0)
        process = self._process = Process(command, self.directory / "zookeeper.log", before_exec=never_sync)
        until(lambda: ports.is_open(self._tls_port, process.check), "ZooKeeper to listen")

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def erase(self) -> None:
        """Starts it again with no nodes."""
        self.kill()
        shutil.rmtree(self.directory / "data")
        self.start()

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self.directory)
        ports.release(self.port)
        ports.release(self._tls_port)


class Link:
    """Forwards `address` to a port. While it is cut, bytes wait and no end learns why, as in a network partition."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._is_whole = threading.Event()
        self._is_whole.set()
        self._listener = socket.create_server((ports.HOST, 0))
        self.address = f"{ports.HOST}:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self) -> None:
        self._is_whole.clear()

    def mend(self) -> None:
        self._is_whole.set()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.mend()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError), socket.create_connection((ports.HOST, self._port)) as server:
            replies = threading.Thread(target=self._forward, args=(server, client), daemon=True)
            replies.start()
            self._forward(client, server)
            replies.join()

    def _forward(self, source: socket.socket, target: socket.socket) -> None:
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self._is_whole.wait()
                target.sendall(data)
        self._is_whole.wait()
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
