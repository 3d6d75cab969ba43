"""Just enough of the binlog format to split it into events, and a client that asks for them."""

import itertools
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, cast

import zstandard
from pymysql.constants import COMMAND

from harness.endpoint import Endpoint, Position

_MAGIC_LENGTH = 4
_HEADER_LENGTH = 19
_IN_USE_FLAG_OFFSET = 21
_ROWS_TYPES = (23, 24, 25, 30, 31, 32, 39, 166, 167, 168, 169, 170, 171)
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class Type(IntEnum):
    QUERY = 2
    STOP = 3
    ROTATE = 4
    FORMAT_DESCRIPTION = 15
    XID = 16
    TABLE_MAP = 19
    WRITE_ROWS_V1 = 23
    INCIDENT = 26
    HEARTBEAT = 27
    ROWS_QUERY = 29
    WRITE_ROWS = 30
    GTID = 33
    PARTIAL_UPDATE_ROWS = 39
    TRANSACTION_PAYLOAD = 40
    HEARTBEAT_V2 = 41
    TAGGED_GTID = 42
    ANNOTATE_ROWS = 160
    QUERY_COMPRESSED = 165


@dataclass(frozen=True)
class Event:
    raw: bytes

    def __repr__(self) -> str:
        return f"Event(type={self.type}, length={len(self.raw)}, log_pos={self.log_pos})"

    @property
    def type(self) -> int:
        return self.raw[4]

    @property
    def log_pos(self) -> int:
        return int.from_bytes(self.raw[13:17], "little")

    @property
    def is_heartbeat(self) -> bool:
        return self.type in (Type.HEARTBEAT, Type.HEARTBEAT_V2)

    @property
    def is_insert(self) -> bool:
        return self.type in (Type.WRITE_ROWS, Type.WRITE_ROWS_V1)

    @property
    def continues_statement(self) -> bool:
        """Whether it holds rows, and more of the same statement are to follow."""
        return self.type in _ROWS_TYPES and not self.raw[_HEADER_LENGTH + 6] & 1

    @property
    def is_stored(self) -> bool:
        """Whether it is part of a file, rather than made up for a connection."""
        return self.log_pos != 0 and not self.is_heartbeat

    def expanded(self) -> bytes:
        """Its bytes, followed by those inside it if it is a compressed transaction."""
        start = self.raw.find(_ZSTD_MAGIC, _HEADER_LENGTH) if self.type == Type.TRANSACTION_PAYLOAD else -1
        if start < 0:
            return self.raw
        return self.raw + zstandard.ZstdDecompressor().decompressobj().decompress(self.raw[start:])


def file_bytes(path: Path) -> bytes:
    """A binlog file without its in-use flag, which a source never sends."""
    data = bytearray(path.read_bytes())
    if len(data) > _IN_USE_FLAG_OFFSET:
        data[_IN_USE_FLAG_OFFSET] &= 0xFE
    return bytes(data)


def read(*paths: Path) -> list[Event]:
    """The events of complete binlog files."""
    events = []
    for path in paths:
        data, offset = file_bytes(path), _MAGIC_LENGTH
        while offset < len(data):
            (length,) = struct.unpack_from("<I", data, offset + 9)
            if not _HEADER_LENGTH <= length <= len(data) - offset:
                raise ValueError(f"{path} has no whole event at {offset}")
            events.append(Event(data[offset : offset + length]))
            offset += length
    return events


class Dump:
    """A dump by file and offset, which reads from its socket only while it is iterated.

    Without a `server_id` it ends with the log. The server's errors are raised as PyMySQL's.
    """

    def __init__(
        self, endpoint: Endpoint, start: Position | None = None, *, server_id: int = 0, as_replica: bool = False
    ) -> None:
        # PyMySQL has no public way to send a command of one's own.
        self._connection = cast(Any, endpoint.connect(program_name="mysqld") if as_replica else endpoint.connect())
        self._connection.query(
            "SET @master_binlog_checksum = @@global.binlog_checksum, @source_binlog_checksum = @@global.binlog_checksum"
        )
        self._connection.query("SET @mariadb_slave_capability = 4")
        if as_replica:
            self._connection.query("SET @master_heartbeat_period = 30000000000")
        file, offset = start or Position("", _MAGIC_LENGTH)
        stop_at_end = 0 if server_id else 1
        send_annotate_rows = 2 if "MariaDB" in self._connection.server_version else 0
        request = struct.pack("<IHI", offset, stop_at_end | send_annotate_rows, server_id) + file.encode()
        self._connection._execute_command(COMMAND.COM_BINLOG_DUMP, request)

    def __iter__(self) -> Iterator[Event]:
        while not (packet := self._connection._read_packet()).is_eof_packet():
            yield Event(packet.get_all_data()[1:])

    def __enter__(self) -> "Dump":
        return self

    def __exit__(self, *_: object) -> None:
        self._connection._force_close()


def stored(events: Iterable[Event]) -> list[Event]:
    return [event for event in events if event.is_stored]


def take_stored(events: Iterable[Event], count: int) -> list[Event]:
    """The next `count` stored events of a dump that does not end."""
    return list(itertools.islice((event for event in events if event.is_stored), count))


def dump(endpoint: Endpoint, start: Position | None = None) -> list[Event]:
    """Everything that `endpoint` sends from `start`, or from its oldest file, to the end of its log."""
    with Dump(endpoint, start) as events:
        return list(events)
