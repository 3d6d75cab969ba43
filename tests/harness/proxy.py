"""A TCP proxy that watches a binlog dump and breaks it on request."""

import contextlib
import dataclasses
import socket
import threading
from collections.abc import Callable
from io import BufferedReader

from pymysql.constants import CLIENT, COMMAND

from harness.endpoint import Endpoint
from harness.events import Event, Type
from harness.ports import HOST
from harness.wait import until

_FULL_PACKET = 0xFFFFFF
_DUMP_COMMANDS = (COMMAND.COM_BINLOG_DUMP, COMMAND.COM_BINLOG_DUMP_GTID)


class Link:
    """One connection through the proxy."""

    def __init__(self, client: socket.socket) -> None:
        self.sockets = [client]
        self.uses_tls: bool | None = None  # Until the client has logged in.
        self.dumping = False
        self.silent = False
        self.admitted = False
        self.closed = False
        self.events: list[Event] = []

    def close(self) -> None:
        self.closed = True
        for end in self.sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Forwards `endpoint` to `target`. Events can be seen only on connections without TLS.

    `cut_after` says whether to close the connection once an event is sent, and `rewrite` may replace
    an event by bytes of the same length.
    """

    def __init__(self, target: Endpoint) -> None:
        self.target = target
        self.links: list[Link] = []
        self.cuts = 0
        self.cut_after: Callable[[Event], bool] = lambda _: False
        self.rewrite: Callable[[Event], bytes] = lambda event: event.raw
        self._sent = bytearray()
        self._admitting = threading.Event()
        self._admitting.set()
        self._listener = socket.create_server((HOST, 0))
        self.endpoint = dataclasses.replace(target, port=self._listener.getsockname()[1])
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def dumps(self) -> list[Link]:
        return [link for link in self.links if link.dumping]

    @property
    def events(self) -> list[Event]:
        return [event for link in self.links for event in link.events]

    def traffic(self) -> bytes:
        """Every byte sent to clients, then the contents of the compressed transactions among them."""
        compressed = [event.expanded() for event in self.events if event.type == Type.TRANSACTION_PAYLOAD]
        return b"".join([self._sent, *compressed])

    def cut(self) -> None:
        """Closes the open connections."""
        for link in list(self.links):
            link.close()

    def cut_dumps(self) -> None:
        """Closes the connections that are dumping, once none is on its way there. Use this for replicas.

        A MySQL replica that is cut between two queries of its handshake reconnects in silence and continues with the
        next query. It then lacks its session variables, and stops with error 13117, whatever its source is.
        """
        until(lambda: all(it.dumping or it.closed or not it.admitted for it in self.links), "handshakes to end")
        for link in self.dumps:
            link.close()

    def cut_after_every_event(self, unless: Callable[[Event], bool] = lambda _: False) -> None:
        """Cuts after each event the first time that it is sent, so a client that resends still advances."""
        seen: set[bytes] = set()

        def is_new(event: Event) -> bool:
            opening = len(self.dumps[-1].events) <= 2
            if opening or event.is_heartbeat or event.raw in seen or unless(event):
                return False
            seen.add(event.raw)
            return True

        self.cut_after = is_new

    def cut_once_and_hold(self, after: Callable[[Event], bool]) -> None:
        """Cuts after the first matching event, and keeps new connections waiting until `admit`."""

        def once(event: Event) -> bool:
            if not after(event):
                return False
            self.hold()
            self.cut_after = lambda _: False
            return True

        self.cut_after = once

    def wait_for_cut(self) -> None:
        until(lambda: self.cuts, "the proxy to cut a connection")

    def wait_for_heartbeat(self) -> None:
        """Waits for one more heartbeat, which shows that the server has nothing else to send."""
        seen = len(self.events)
        until(lambda: any(event.is_heartbeat for event in self.events[seen:]), "a heartbeat")

    def hold(self) -> None:
        """Keeps new connections waiting until `admit`."""
        self._admitting.clear()

    def admit(self) -> None:
        self._admitting.set()

    def go_silent(self) -> None:
        """The open connections stay open but carry nothing more. New ones work."""
        for link in list(self.links):
            link.silent = True

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
        self.admit()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                link = Link(self._listener.accept()[0])
                self.links.append(link)
                threading.Thread(target=self._serve, args=(link,), daemon=True).start()

    def _serve(self, link: Link) -> None:
        self._admitting.wait()
        link.admitted, client = True, link.sockets[0]
        with client, contextlib.suppress(OSError), socket.create_connection((HOST, self.target.port)) as server:
            link.sockets.append(server)
            for end in link.sockets:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            requests = threading.Thread(target=self._forward_requests, args=(link, client, server), daemon=True)
            requests.start()
            with contextlib.suppress(OSError, EOFError), server.makefile("rb") as replies:
                self._forward_replies(link, replies, client)
            if not link.silent:
                link.close()
            requests.join()
        link.closed = True

    def _forward_requests(self, link: Link, client: socket.socket, server: socket.socket) -> None:
        with contextlib.suppress(OSError, EOFError), client.makefile("rb") as requests:
            login = _read_packet(requests)
            link.uses_tls = bool(int.from_bytes(login[4:6], "little") & CLIENT.SSL)
            server.sendall(login)
            while request := requests.read1() if link.uses_tls else _read_packet(requests):
                if not link.uses_tls and request[3] == 0 and request[4] in _DUMP_COMMANDS:
                    link.dumping = True
                server.sendall(request)
        link.close()

    def _forward_replies(self, link: Link, replies: BufferedReader, client: socket.socket) -> None:
        # Peeking first, because what a reply is depends on the request that came just before it.
        while replies.peek(1):
            data = replies.read1() if link.uses_tls else _read_packet(replies)
            if link.silent:
                continue
            if not (link.dumping and data[4] == 0):
                self._send(client, data)
                continue
            packets = [data]
            while len(packets[-1]) == 4 + _FULL_PACKET:
                packets.append(_read_packet(replies))
            event = Event(b"".join(packet[4:] for packet in packets)[1:])
            link.events.append(event)
            cut = self.cut_after(event)
            payload = b"\0" + self.rewrite(event)
            for index, packet in enumerate(packets):
                self._send(client, packet[:4] + payload[index * _FULL_PACKET : (index + 1) * _FULL_PACKET])
            if cut:
                self.cuts += 1
                return

    def _send(self, client: socket.socket, data: bytes) -> None:
        self._sent += data
        client.sendall(data)


def _read_packet(stream: BufferedReader) -> bytes:
    header = stream.read(4)
    length = int.from_bytes(header[:3], "little")
    packet = header + stream.read(length)
    if len(packet) != 4 + length:
        raise EOFError
    return packet
