"""Publication of records and snapshots, after the totals that they contain have been saved."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from runtime.site.alarm_state_file import AlarmStateFile
from runtime.state.records import Record
from runtime.state.snapshot import SiteSnapshot, SnapshotProvider

_SAVE_TIMEOUT_S = 2.0
_FLUSH_POLL_INTERVAL_S = 0.01


@dataclass
class _Batch:
    """The unpublished records that have the same `totals_revision`, and the latest snapshot of that revision."""

    snapshot: SiteSnapshot
    created_s: float
    records: list[Record] = field(default_factory=list)


class WriteAheadPublisher:
    """Delays each record and snapshot until `state_file` contains its totals, so that a restart never lowers them.

    Events are not delayed. Nothing is delayed while `state_file` is failing or is more than `_SAVE_TIMEOUT_S` behind.
    Only the site's thread may call the methods.

    Args:
        snapshot_provider: Receives the published snapshots.
        state_file: The writer that saves `pending_snapshot`, or None if the site persists nothing.
    """

    def __init__(self, snapshot_provider: SnapshotProvider, state_file: AlarmStateFile | None) -> None:
        self.pending_snapshot = snapshot_provider.snapshot
        """The latest snapshot, which may be unpublished. Any thread may read it."""
        self.record_callbacks: list[Callable[[Record], None]] = []
        """The functions that receive each published record."""
        self._snapshot_provider = snapshot_provider
        self._state_file = state_file
        self._batches: deque[_Batch] = deque()
        self._timed_out_revision = 0

    def submit_snapshot(self, snapshot: SiteSnapshot, record: Record | None = None) -> None:
        """Queue `snapshot` and the `record` that produced it, and publish everything that has been saved."""
        self.pending_snapshot = snapshot
        if not self._batches or self._batches[-1].snapshot.totals_revision != snapshot.totals_revision:
            self._batches.append(_Batch(snapshot, time.monotonic()))
        self._batches[-1].snapshot = snapshot
        if record:
            self._batches[-1].records.append(record)
        self.publish_saved()

    def publish_saved(self) -> None:
        """Publish, in order, the queued records and snapshots that no longer have to wait."""
        while self._batches and self._is_publishable(self._batches[0]):
            batch = self._batches.popleft()
            self._snapshot_provider.snapshot = batch.snapshot
            for record in batch.records:
                for callback in self.record_callbacks:
                    callback(record)

    def flush(self) -> None:
        """Wait until everything is published, which takes at most `_SAVE_TIMEOUT_S` seconds."""
        self.publish_saved()
        while self._batches and self._state_file:
            self._state_file.expedite_save()
            time.sleep(_FLUSH_POLL_INTERVAL_S)
            self.publish_saved()

    def _is_publishable(self, batch: _Batch) -> bool:
        state_file, revision = self._state_file, batch.snapshot.totals_revision
        if not state_file or state_file.saved_revision >= revision or state_file.error_message:
            return True
        if time.monotonic() - batch.created_s > _SAVE_TIMEOUT_S:
            self._timed_out_revision = revision
        return state_file.saved_revision < self._timed_out_revision
