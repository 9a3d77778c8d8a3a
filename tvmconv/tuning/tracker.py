"""A client of TVM's RPC tracker.

TVM's own client waits for a board and starts its session in one blocking call. These need separate timeouts, as
starting a session imports TVM on the board.
"""

import contextlib
import select
import socket
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

from tvm.rpc import base

from tvmconv.tuning.workers import summarize_error

# In seconds.
RESPONSE_TIMEOUT = 10
POLL_INTERVAL = 0.5

REQUEST_PRIORITY = 1


class Reservation(NamedTuple):
    """The arguments of `tvm.rpc.connect` for one session on a board."""

    host: str
    port: int
    match_key: str


class TrackerClient:
    def __init__(self, address: str) -> None:
        self.address = address
        self._socket_address = _parse_address(address)

    def list_keys(self) -> list[str]:
        """Return the key of each registered board."""
        with self._connect() as connection, self._translate_errors():
            base.sendjson(connection, [base.TrackerCode.SUMMARY])
            return [server["key"].removeprefix("server:") for server in base.recvjson(connection)[1]["server_info"]]

    def reserve_board(self, key: str, on_wait: Callable[[], None]) -> Reservation:
        """Wait in the queue of `key`. `on_wait` is called periodically, and cancels the request by raising."""
        with self._connect() as connection:
            with self._translate_errors():
                base.sendjson(connection, [base.TrackerCode.REQUEST, key, "", REQUEST_PRIORITY])
            while not select.select([connection], [], [], POLL_INTERVAL)[0]:
                on_wait()
            with self._translate_errors():
                return Reservation(*base.recvjson(connection)[1])

    @contextlib.contextmanager
    def _connect(self) -> Iterator[socket.socket]:
        magic = struct.pack("<i", base.RPC_TRACKER_MAGIC)
        with contextlib.ExitStack() as stack:
            with self._translate_errors():
                connection = stack.enter_context(socket.create_connection(self._socket_address, RESPONSE_TIMEOUT))
                connection.sendall(magic)
                if base.recvall(connection, len(magic)) != magic:
                    raise ValueError("the server is not a tracker")
            yield connection

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise ConnectionError(f"cannot reach an RPC tracker at {self.address}: {summarize_error(error)}") from None


def _parse_address(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{address.strip()}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    raise ValueError(f"tracker must be HOST:PORT, such as 127.0.0.1:9190, not {address!r}")
