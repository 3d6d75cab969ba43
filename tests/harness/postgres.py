"""A throw-away PostgreSQL server, asked through psql."""

import hashlib
import json
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from harness import cache, certificate, conda, ports, process
from harness.process import Process
from harness.seccomp import prctl
from harness.wait import until

RELEASE = "18.6"
USER = "writer"
PASSWORD = "writer-password"

_PR_SET_PDEATHSIG = 1
_SETTINGS = {
    "listen_addresses": ports.HOST,
    "unix_socket_directories": "",
    "fsync": "off",
    "shared_buffers": "16MB",
    "dynamic_shared_memory_type": "mmap",
    "ssl": "on",
    "ssl_cert_file": "localhost-cert.pem",
    "ssl_key_file": "localhost-key.pem",
}


def prefix() -> Path:
    name = f"postgresql-{RELEASE}"
    return conda.install(str((_open_directory() or cache.root()) / name), [f"postgresql =={RELEASE}"])


def _open_directory() -> Path | None:
    """For root: PostgreSQL runs as `nobody`, who can enter neither root's cache nor its temporary directory."""
    if os.geteuid() != 0:
        return None
    directory = Path("/var/tmp") / f"binrelay-tests-{hashlib.sha256(bytes(cache.root())).hexdigest()[:8]}"
    directory.mkdir(mode=0o755, exist_ok=True)
    if directory.lstat().st_uid != 0:
        raise RuntimeError(f"{directory} belongs to another user: remove it")
    return directory


def _leave_root() -> None:
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        os.setgroups([])
        os.setgid(nobody.pw_gid)
        os.setuid(nobody.pw_uid)
    # A change of user clears this. SIGQUIT also ends the server's children, and frees its shared memory.
    prctl(_PR_SET_PDEATHSIG, signal.SIGQUIT)


class Postgres:
    """It offers TLS with a certificate for localhost that `authority` signed. `USER` needs a password."""

    def __init__(self, settings: dict[str, str] | None = None) -> None:
        self._settings = {**_SETTINGS, **(settings or {})}
        self.directory = Path(tempfile.mkdtemp(prefix="binrelay-", dir=_open_directory()))
        self.log = self.directory / "postgres.log"
        self.port = ports.reserve()
        self._programs = prefix() / "bin"
        self._data = self.directory / "data"
        self._process: Process | None = None
        self._hand_over(self.directory)
        options = ["--no-sync", "--username=postgres", "--encoding=UTF8", "--locale=C"]
        initialise: process.Command = [self._programs / "initdb", *options, self._data]
        if Process(initialise, self.log, before_exec=_leave_root).wait():
            raise RuntimeError(f"initdb failed:\n{process.tail(self.log)}")
        signer = certificate.create(self.directory, "authority")
        self.authority = signer[0]
        for file in certificate.create(self._data, "localhost", signed_by=signer):
            file.chmod(0o600)
            self._hand_over(file)
        (self._data / "pg_hba.conf").write_text("host all postgres all trust\nhost all all all scram-sha-256\n")
        self.start()
        self.sql(f"CREATE USER {USER} PASSWORD '{PASSWORD}'", "postgres")

    @property
    def url(self) -> str:
        return f"postgres://{USER}:{PASSWORD}@{ports.HOST}:{self.port}/copy"

    def start(self) -> None:
        settings = [f"--{name}={value}" for name, value in {**self._settings, "port": self.port}.items()]
        command: process.Command = [self._programs / "postgres", "-D", self._data, *settings]
        server = self._process = Process(command, self.log, before_exec=_leave_root)

        def answers() -> bool:
            server.check()
            ask = [str(self._programs / "pg_isready"), "-q", "-h", ports.HOST, "-p", str(self.port), "-U", "postgres"]
            return subprocess.run(ask, check=False).returncode == 0

        until(answers, "PostgreSQL to start")

    def crash(self) -> None:
        """Ends it without a checkpoint."""
        if self._process and self._process.running:
            os.kill(self._process.pid, signal.SIGQUIT)
            self._process.wait()

    def close(self) -> None:
        self.crash()
        shutil.rmtree(self.directory)
        ports.release(self.port)

    def reset(self) -> None:
        """Gives `USER` a new, empty database."""
        self.sql(f"DROP DATABASE IF EXISTS copy WITH (FORCE); CREATE DATABASE copy OWNER {USER};", "postgres")

    def sql(self, statements: str, database: str = "copy") -> str:
        """Runs statements, in the database `copy` as `USER`, and returns what they print."""
        login = f"postgres://postgres@{ports.HOST}:{self.port}/{database}?sslmode=disable&client_encoding=UTF8"
        role = f"SET ROLE {USER}; SET TIME ZONE 'UTC';" if database == "copy" else ""
        command: process.Command = [self._programs / "psql", "-XqAt", "-v", "ON_ERROR_STOP=1", login]
        return process.run(command, stdin=role + statements).removesuffix("\n")

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        """The rows of a query whose columns have different names, with their values as JSON has them."""
        found = json.loads(self.sql(f"SELECT coalesce(json_agg(q), '[]') FROM ({query}) q"))
        return [tuple(row.values()) for row in found]

    @staticmethod
    def _hand_over(path: Path) -> None:
        if os.geteuid() == 0:
            shutil.chown(path, "nobody")
