"""Loopback ports that stay free while the server on them restarts."""

import random
import socket
from collections.abc import Callable

HOST = "127.0.0.1"

# Below Linux's ephemeral range, where any outgoing connection could take the port.
_RANGE = range(15_000, 32_000)

_reservations: dict[int, socket.socket] = {}


def reserve() -> int:
    """A free port that no other user of this module, in any process, gets before `release`."""
    for port in random.SystemRandom().sample(_RANGE, 200):
        # An abstract socket name is a lock that ends with its process.
        reservation = socket.socket(socket.AF_UNIX)
        try:
            reservation.bind(f"\0binrelay-tests-port-{port}")
            with socket.socket() as probe:
                probe.bind((HOST, port))
        except OSError:
            reservation.close()
            continue
        _reservations[port] = reservation
        return port
    raise RuntimeError(f"no free port in {_RANGE}")


def release(port: int) -> None:
    _reservations.pop(port).close()


def is_open(port: int, check: Callable[[], None]) -> bool:
    """Whether something listens on `port`. `check` raises an error if nothing ever will."""
    check()
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
