"""The server's CPU for 32 readers that catch up on the whole load."""

import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

from harness.endpoint import Endpoint, execute
from harness.lab import Lab
from harness.ports import HOST
from perf import loads
from perf.report import Comparison, cpu_seconds

READERS = 32
COM_BINLOG_DUMP = 0x12
STOP_AT_END = 1
EOF_PACKET = 0xFE


def measure(rounds: int) -> list[Comparison]:
    # Readers that start together share what is read from disk; those that come one by one do not.
    cases = [
        (Comparison(f"{READERS} readers catching up together", "mysqld", "MB per CPU-second"), READERS),
        (Comparison(f"{READERS} readers catching up one by one", "mysqld", "MB per CPU-second"), 1),
    ]
    with Lab() as lab:
        source = loads.source(lab, loads.oltp())
        relay = lab.relay(source)
        relay.wait_for(source)
        for comparison, at_once in cases * rounds:
            their_bytes, their_seconds = _serve(source.login, source.process.pid, at_once)
            our_bytes, our_seconds = _serve(relay.endpoint(), relay.process.pid, at_once)
            if our_bytes != their_bytes:
                raise RuntimeError(f"the relay sent {our_bytes} bytes, and mysqld {their_bytes}")
            comparison.theirs.append(their_bytes / 1e6 / their_seconds)
            comparison.ours.append(our_bytes / 1e6 / our_seconds)
    return [comparison for comparison, _ in cases]


def _serve(login: Endpoint, pid: int, at_once: int) -> tuple[int, float]:
    """The bytes that all readers received, and the CPU seconds that the server spent."""
    before = cpu_seconds(pid)
    with ThreadPoolExecutor(at_once) as threads:
        received = sum(threads.map(read, [login] * READERS))
    # Let the server finish with the closed connections.
    time.sleep(0.1)
    return received, cpu_seconds(pid) - before


def read(login: Endpoint) -> int:
    """Dumps from the first file to the end without parsing, so that the reader costs little."""
    with socket.create_connection((HOST, login.port)) as stream:
        connection = login.connect(defer_connect=True)
        connection.connect(stream.dup())
        execute(connection, "SET @source_binlog_checksum = 'NONE'")
        request = struct.pack("<BIHI", COM_BINLOG_DUMP, 4, STOP_AT_END, 0) + loads.FILE.encode()
        stream.settimeout(600)
        stream.sendall(struct.pack("<I", len(request)) + request)
        buffer, received, last = bytearray(1 << 20), 0, b""
        while count := stream.recv_into(buffer):
            received += count
            last = (last + buffer[max(0, count - 5) : count])[-5:]
        if last[0] != EOF_PACKET:
            raise RuntimeError(f"the dump from port {login.port} ended early, after {received} bytes")
        return received
