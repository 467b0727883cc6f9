"""The background thread and the retry loop that outputs and state files share."""

import logging
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from itertools import count
from pathlib import Path

from runtime.common.cli import format_error

logger = logging.getLogger(__name__)

_DEFAULT_POLL_INTERVAL_S = 0.1
_MAX_RETRY_DELAY_S = 10.0
_JOIN_TIMEOUT_S = 0.02
_MAX_QUARANTINE_MESSAGES = 100


class BackgroundWriter(ABC):
    """Calls `write_pending` in its own thread every `poll_interval_s` seconds, with exponential backoff on errors.

    An error is logged when its message changes, and not on every retry.
    """

    poll_interval_s = _DEFAULT_POLL_INTERVAL_S

    def __init__(self, name: str) -> None:
        self.name = name
        self.error_message: str | None = None
        self.quarantine_messages: deque[str] = deque(maxlen=_MAX_QUARANTINE_MESSAGES)
        """A description of each file or event that was quarantined. The site removes these and emits them as events."""
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name=name, daemon=True)

    def connect(self) -> None:  # noqa: B027
        """Acquire resources before the first write."""

    @abstractmethod
    def write_pending(self) -> None:
        """Write whatever is due, or raise an exception to be retried later."""

    def close(self) -> None:  # noqa: B027
        """Release files and connections after the last write."""

    def get_persistent_error(self) -> str | None:
        """Return an error message that still applies although the last write succeeded, or None."""
        return None

    @property
    def has_backlog(self) -> bool:
        """Whether `write_pending` should be called again without a delay."""
        return False

    def start(self) -> None:
        """Start the writer's thread."""
        self._thread.start()

    def request_stop(self) -> None:
        """Make the writer's thread flush and close, without waiting for it."""
        self._stop_requested.set()

    def _run_loop(self) -> None:
        self.connect()
        delay_s = 0.0
        while not self._stop_requested.wait(delay_s):
            if self._try_write():
                delay_s = 0 if self.has_backlog else self.poll_interval_s
            else:
                delay_s = min(2 * max(delay_s, _DEFAULT_POLL_INTERVAL_S), _MAX_RETRY_DELAY_S)
        while self._try_write() and self.has_backlog:
            pass
        self.close()

    def _try_write(self) -> bool:
        """Call `write_pending`, update `error_message`, and return whether the call succeeded."""
        try:
            self.write_pending()
        except Exception as error:
            error_message = format_error(error) or type(error).__name__
            if error_message != self.error_message:
                logger.warning("%s is failing and will be retried: %s", self.name, error_message)
            self.error_message = error_message
            return False
        if self.error_message and not self.get_persistent_error():
            logger.info("%s works again", self.name)
        self.error_message = self.get_persistent_error()
        return True


def stop_writers(writers: Sequence[BackgroundWriter], is_timed_out: Callable[[], bool]) -> None:
    """Flush and close `writers` concurrently, and wait until all have finished or `is_timed_out()` is true."""
    for writer in writers:
        writer.request_stop()
    for writer in writers:
        while writer._thread.is_alive() and not is_timed_out():
            writer._thread.join(_JOIN_TIMEOUT_S)


def quarantine_file(path: Path, sidecar_suffixes: Sequence[str] = (), reason: str = "damaged") -> str:
    """Rename `path` to `PATH.REASON-TIME`, and return a message that reports it.

    A file whose name is `path` plus one of `sidecar_suffixes` is renamed too.
    """
    stem = f"{path}.{reason}-{datetime.now(timezone.utc):%Y%m%dT%H%M%S}"
    candidates = (f"{stem}-{index}" if index else stem for index in count())
    target = next(candidate for candidate in candidates if not Path(candidate).exists())
    for suffix in (*sidecar_suffixes, ""):
        source = Path(f"{path}{suffix}")
        if source.exists():
            source.rename(target + suffix)
    return f"{path} was {reason}; it was renamed to {Path(target).name}, and a new file was started"
