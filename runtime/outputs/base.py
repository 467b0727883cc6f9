"""Base classes of outputs, which queue records and events in a bounded backlog and write them in batches."""

import logging
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from runtime.common.errors import UserError, sanitize_message
from runtime.outputs.background_writer import BackgroundWriter
from runtime.state.records import Event, Record

logger = logging.getLogger(__name__)

_DROP_LOG_INTERVAL_S = 600


class Output(BackgroundWriter):
    """Converts records and events to items, queues up to `capacity` of them, and writes them in batches.

    `convert_record`, `convert_event` and `drain_pending_items` run in the site's thread and must not block.
    `connect`, `write_batch` and `close` run in the output's own thread.
    """

    capacity = 20_000
    batch_size = 2_000
    persists_backlog = False
    """Whether the backlog is saved in the alarm state file and restored after a restart."""
    item_errors: tuple[type[Exception], ...] = (ValueError, TypeError, LookupError, ArithmeticError)
    """The exceptions that an item's content can cause. Such an item is dropped, because a retry cannot succeed."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.backlog: deque[Any] = deque()
        self.dropped_count = 0
        self._rejection_message: str | None = None
        self._next_rejection_report_s = 0.0
        self._logged_dropped_count = 0
        self._next_drop_log_s = 0.0
        self._predecessor: Output | None = None

    def convert_record(self, record: Record) -> Iterable[Any]:
        """Return the items to write for `record`."""
        return ()

    def convert_event(self, event: Event) -> Iterable[Any]:
        """Return the items to write for `event`."""
        return ()

    def drain_pending_items(self) -> Iterable[Any]:
        """Return the items that `convert_record` still buffers when the output stops."""
        return ()

    @abstractmethod
    def write_batch(self, batch: list[Any]) -> None:
        """Write all items of `batch`, or raise an exception to have them retried. `batch` is empty when idle."""

    @property
    def has_backlog(self) -> bool:
        return bool(self.backlog)

    @property
    def is_congested(self) -> bool:
        """Whether the output works but its backlog is half full. Recordings then wait, and live cameras do not."""
        return len(self.backlog) >= self.capacity // 2 and not self.error_message

    def get_persistent_error(self) -> str | None:
        return self._rejection_message

    def restore_backlog(self, items: Iterable[Any]) -> None:
        """Queue `items`, which an earlier run did not deliver."""
        self.backlog.extend(items)

    def get_undelivered_items(self) -> list[Any]:
        """Return a copy of the backlog, preceded by any items that are still in the predecessor's backlog."""
        predecessor = self._predecessor
        inherited_items = predecessor.get_undelivered_items() if predecessor else []
        return [*inherited_items, *self.backlog.copy()]

    def count_undelivered_items(self) -> int:
        """Return the number of items that have not been written."""
        return len(self.backlog)

    def start(self, predecessor: "Output | None" = None) -> None:
        """Start the thread. If this output replaces `predecessor`, that one's undelivered items are written first."""
        self._predecessor = predecessor
        super().start()

    def enqueue_record(self, record: Record) -> None:
        """Queue the items of `record`, dropping those that exceed `capacity`."""
        self._enqueue_items(self.convert_record, record)

    def enqueue_event(self, event: Event) -> None:
        """Queue the items of `event`, dropping those that exceed `capacity`."""
        self._enqueue_items(self.convert_event, event)

    def request_stop(self) -> None:
        self.backlog.extend(self.drain_pending_items())
        super().request_stop()

    def write_pending(self) -> None:
        """Write up to `batch_size` items, and remove them from the backlog only if that succeeds.

        If the content of an item causes the failure, the other items are written and that one is dropped.
        """
        batch = list(self.backlog)[: self.batch_size]
        if self.dropped_count > self._logged_dropped_count and time.monotonic() > self._next_drop_log_s:
            logger.warning(
                "%s has dropped %d items in total, because its backlog was full or they were invalid",
                self.name,
                self.dropped_count,
            )
            self._logged_dropped_count = self.dropped_count
            self._next_drop_log_s = time.monotonic() + _DROP_LOG_INTERVAL_S
        if self._write_leading_items(batch) is None:
            return
        self.write_batch([])  # A failure that does not depend on any item raises here, so that nothing is dropped.
        for item in batch:
            if error := self._write_leading_items([item]):
                self.backlog.popleft()
                self._report_invalid_item(error)

    def _write_leading_items(self, items: list[Any]) -> Exception | None:
        """Write `items` and remove them from the backlog's start, or return the error that their content caused."""
        try:
            self.write_batch(items)
        except (OSError, UserError):  # Some subclasses of these are also in `item_errors`.
            raise
        except self.item_errors as error:
            return error
        for _ in items:
            self.backlog.popleft()
        if items:
            self._rejection_message = None
        return None

    def _report_invalid_item(self, error: Exception) -> None:
        """Count a dropped item. The report is rate-limited, because it is an event that every output receives."""
        self.dropped_count += 1
        self._rejection_message = sanitize_message(f"an invalid item was dropped ({type(error).__name__}: {error})")
        if time.monotonic() >= self._next_rejection_report_s:
            self._next_rejection_report_s = time.monotonic() + _DROP_LOG_INTERVAL_S
            self.quarantine_messages.append(self._rejection_message)

    def _enqueue_items(self, convert: Callable[[Any], Iterable[Any]], source: Record | Event) -> None:
        try:
            for item in convert(source):
                if len(self.backlog) < self.capacity:
                    self.backlog.append(item)
                else:
                    self.dropped_count += 1
        except self.item_errors as error:
            self._report_invalid_item(error)

    def _run_loop(self) -> None:
        if self._predecessor:
            self._predecessor._thread.join()
            self.backlog.extendleft(reversed(self._predecessor.backlog))
            self._predecessor = None
        super()._run_loop()


class EventOutput(Output):
    """Delivers events one at a time, in order and at least once."""

    batch_size = 1
    persists_backlog = True

    def convert_event(self, event: Event) -> Iterable[dict[str, Any]]:
        return (event.to_dict(),)

    def restore_backlog(self, items: Iterable[dict[str, Any]]) -> None:
        """Queue the saved events `items`, adding the fields that the release which saved them did not have.

        An event without `kind` is from a release that had only alarm events.
        """
        self.backlog.extend(Event(unix_s=0, device="", kind="alarm", state="").to_dict() | item for item in items)
