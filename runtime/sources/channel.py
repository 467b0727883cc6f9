"""The channel between a live feed and its capture process."""

import pickle
import socket
from contextlib import suppress
from typing import Any

_BUFFER_BYTES = 4096


class MessageChannel:
    """Sends pickled messages through the socket `connection`, which it owns.

    It needs fewer system calls than a `multiprocessing` connection, and each of them has to reacquire the GIL.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._reader = connection.makefile("rb", _BUFFER_BYTES)

    def send_message(self, message: object) -> None:
        self._socket.sendall(pickle.dumps(message))

    def receive_message(self, timeout_s: float | None = None) -> Any:
        """Return the next message. After `TimeoutError` or `EOFError`, the channel can only be closed."""
        if timeout_s != self._socket.gettimeout():
            self._socket.settimeout(timeout_s)
        try:
            return pickle.load(self._reader)
        except pickle.UnpicklingError:
            raise EOFError("the connection ended inside a message") from None

    def disconnect(self) -> None:
        """Make `receive_message` raise `EOFError` at both ends. Any thread may call this."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self._socket.close()
