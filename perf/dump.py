"""A client of a binlog stream that parses nothing, so that it costs little."""

import itertools
import socket
import ssl
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

from harness.endpoint import Endpoint, Position, execute
from perf import loads

_COM_BINLOG_DUMP = 0x12
_COM_BINLOG_DUMP_GTID = 0x1E
_SETUP = "SET @source_binlog_checksum = 'NONE', @source_heartbeat_period = 30000000000"
_STOP_AT_END = 1
_EOF_PACKET = 0xFE
_GTID_EVENT = 33
START = Position(loads.FILE, 4)

_server_ids = itertools.count(1000)


def log_in(login: Endpoint, setup: str, *, tls: bool = False) -> socket.socket:
    """Under the program name of a replica."""
    options: dict[str, object] = {"ssl_disabled": False, "ssl": {"verify_mode": "none"}} if tls else {}
    connection = login.connect(program_name="mysqld", **options)
    execute(connection, setup)
    # PyMySQL has no public way to give up its socket.
    stream, cast(Any, connection)._sock = cast(Any, connection)._sock, None
    cast(Any, connection)._rfile.close()
    if isinstance(stream, ssl.SSLSocket) != tls:
        raise RuntimeError(f"port {login.port} has no TLS")
    stream.setblocking(True)
    return cast(socket.socket, stream)


def request(login: Endpoint, start: Position = START, *, waits: bool = False, tls: bool = False) -> socket.socket:
    stream = log_in(login, _SETUP, tls=tls)
    flags = 0 if waits else _STOP_AT_END
    command = struct.pack("<BIHI", _COM_BINLOG_DUMP, start.offset, flags, next(_server_ids)) + start.file.encode()
    stream.sendall(struct.pack("<I", len(command)) + command)
    return stream


def request_all(logins: Sequence[Endpoint]) -> list[socket.socket]:
    """By GTID and at once, as replicas that have nothing."""
    streams = [log_in(it, _SETUP) for it in logins]
    for stream in streams:
        command = struct.pack("<BHIIQIQ", _COM_BINLOG_DUMP_GTID, _STOP_AT_END, next(_server_ids), 0, START.offset, 8, 0)
        stream.sendall(struct.pack("<I", len(command)) + command)
    return streams


def drain(stream: socket.socket) -> int:
    """Reads a stream to its end, and says how many bytes it had."""
    with stream:
        stream.settimeout(600)
        buffer, received, last = bytearray(256 << 10), 0, b""
        while count := stream.recv_into(buffer):
            received += count
            last = (last + buffer[max(0, count - 5) : count])[-5:]
    if not last or last[0] != _EOF_PACKET:
        raise RuntimeError(f"a dump ended early, after {received} bytes")
    return received


def drain_all(streams: Sequence[socket.socket]) -> int:
    with ThreadPoolExecutor(len(streams)) as threads:
        return sum(threads.map(drain, streams))


def together(logins: Sequence[Endpoint], starts: Sequence[Position] = (START,), *, tls: bool = False) -> int:
    """The bytes that readers receive who all start at once."""
    return drain_all([request(login, start, tls=tls) for login, start in zip(logins, itertools.cycle(starts))])


def staggered(binlog: Path, count: int) -> list[Position]:
    """The starts of transactions that divide a file evenly."""
    contents, at, starts = binlog.read_bytes(), START.offset, [START]
    while len(starts) < count:
        at += int.from_bytes(contents[at + 9 : at + 13], "little")
        if at >= len(contents) * len(starts) // count and contents[at + 4] == _GTID_EVENT:
            starts.append(Position(START.file, at))
    return starts


def recording(login: Endpoint) -> bytes:
    with request(login) as stream, stream.makefile("rb") as packets:
        return packets.read()


def events(packets: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(packets):
        end = at + 4 + int.from_bytes(packets[at : at + 3], "little")
        if packets[at + 4] == 0:
            yield packets[at + 5 : end]
        at = end
