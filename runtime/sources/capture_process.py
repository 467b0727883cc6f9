"""The feed's handle to a capture process. Each camera has its own process, because decoders can hang or crash."""

import math
import mmap
import os
import socket
import sys
import tempfile
from collections import deque
from contextlib import ExitStack, closing
from typing import IO

import numpy as np

from runtime.common.fork_server import ForkServer
from runtime.common.types import Frame, Size
from runtime.sources.channel import MessageChannel
from runtime.sources.messages import STARTUP_TIMEOUT_S

_SIZE_HISTORY_LENGTH = 8
_fork_server = ForkServer("runtime.sources.capture_worker", {"OPENBLAS_NUM_THREADS": "1"})


def _create_shared_memory() -> IO[bytes]:
    """Create an anonymous in-memory file, which cannot outlive the processes that have it open."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("l2hcount"), "rb")
    return tempfile.TemporaryFile(dir="/dev/shm" if sys.platform == "linux" else None)


class CaptureProcess:
    """Runs `capture_worker`, which has `release_timeout_s` seconds to exit on `close` before it is killed.

    The URL is sent through a socket, because every local user can read a process's arguments. The process's output is
    discarded, because it may contain the URL.
    """

    def __init__(self, release_timeout_s: float) -> None:
        self._release_timeout_s = release_timeout_s
        self._recent_byte_counts = deque([0], _SIZE_HISTORY_LENGTH)
        with ExitStack() as resources:
            feed_socket, worker_socket = socket.socketpair()
            with worker_socket:
                self.channel = resources.enter_context(closing(MessageChannel(feed_socket)))
                self._shared_memory = resources.enter_context(_create_shared_memory())
                descriptors = worker_socket.fileno(), self._shared_memory.fileno()
                self.worker = _fork_server.fork_worker(descriptors, STARTUP_TIMEOUT_S)
            self._resources = resources.pop_all()

    def read_frame(self, size_wh: Size) -> Frame:
        """Return a copy of the BGR frame of `size_wh` that is in shared memory."""
        shape = size_wh[1], size_wh[0], 3
        byte_count = math.prod(shape)
        # The heap would retain the memory of the occasional large frame that a resolution check needs.
        is_usual_size = byte_count <= min(self._recent_byte_counts)
        self._recent_byte_counts.append(byte_count)
        buffer = None if is_usual_size else mmap.mmap(-1, byte_count, mmap.MAP_PRIVATE)
        frame: Frame = np.ndarray(shape, np.uint8, buffer)
        os.preadv(self._shared_memory.fileno(), [frame.data], 0)
        return frame

    def close(self) -> None:
        self.channel.disconnect()  # This tells the worker to exit.
        with self._resources:
            self.worker.close(self._release_timeout_s)
