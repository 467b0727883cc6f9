"""The output that writes the history: one row per place and interval, and one row per event."""

import sqlite3
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from runtime.config.outputs import HistoryConfig
from runtime.outputs.background_writer import quarantine_file
from runtime.outputs.base import Output
from runtime.outputs.interval_aggregation import IntervalAggregator
from runtime.state.records import Event, Record
from runtime.storage.database import SIDECAR_SUFFIXES, CorruptHistoryError, open_for_writing, validate_history_file
from runtime.storage.place_names import PlaceNames
from runtime.storage.queries import insert_row, query_last_run_s, register_rename, rename_alarms
from runtime.storage.retention import delete_expired_rows
from runtime.storage.site_time_zone import store_time_zone


class _PendingRow(NamedTuple):
    table: str
    values: dict[str, Any]
    created_s: float  # On the monotonic clock.


class _PendingRename(NamedTuple):
    place_names: Mapping[str, str]
    alarm_names: Mapping[str, str]
    rename_id: str | None


class HistoryWriter(Output):
    """Writes the history at `path`, and deletes rows that are older than `settings.keep_days` of running time.

    The file is opened for each batch, so it is consistent between batches and may be moved at any time.
    `time_zone_name` is the IANA name of the site's time zone, which readers use by default.
    """

    capacity = 100_000
    poll_interval_s = 0.5

    def __init__(self, path: Path, settings: HistoryConfig, time_zone_name: str | None = None) -> None:
        super().__init__("history")
        self._path = path
        self._keep_days = settings.keep_days
        self._time_zone_name = time_zone_name
        if path.is_file():
            with suppress(sqlite3.OperationalError, CorruptHistoryError):  # The first write handles these errors.
                validate_history_file(path)
        self._live_aggregator = IntervalAggregator(settings.interval_s)
        self._recording_aggregator = IntervalAggregator(settings.interval_s)
        self._start_s = time.monotonic()
        self._previous_run_s: float | None = None

    def convert_record(self, record: Record) -> Iterable[_PendingRow]:
        aggregator = self._live_aggregator if record.position_s is None else self._recording_aggregator
        return _create_pending_rows("counts", aggregator.add_record(record))

    def convert_event(self, event: Event) -> Iterable[_PendingRow]:
        return _create_pending_rows("events", [event.to_history_row()])

    def enqueue_renames(
        self,
        new_names: Mapping[str, str],
        new_alarm_names: Mapping[str, str] | None = None,
        rename_id: str | None = None,
    ) -> None:
        """Queue a rename of places and alarms, in order with the records. Call this from the site's thread.

        Args:
            new_names: The new name of each renamed place, by its old name. All apply simultaneously.
            new_alarm_names: The same for alarms.
            rename_id: A unique ID. A rename whose ID was applied before is ignored, so it can be repeated at a restart.
        """
        for aggregator in (self._live_aggregator, self._recording_aggregator):
            aggregator.rename_places(new_names)
        # A full backlog must not drop a rename, because all later rows depend on it.
        self.backlog.append(_PendingRename(dict(new_names), dict(new_alarm_names or {}), rename_id))

    def drain_pending_items(self) -> Iterable[_PendingRow]:
        rows = self._live_aggregator.finish_interval() + self._recording_aggregator.finish_interval()
        return _create_pending_rows("counts", rows)

    def write_batch(self, batch: list[_PendingRow | _PendingRename]) -> None:
        if batch or self._previous_run_s is None or not self._path.exists():
            try:
                self._write_items(batch)
            except CorruptHistoryError:
                self.quarantine_messages.append(quarantine_file(self._path.resolve(), SIDECAR_SUFFIXES))
                self._write_items(batch)

    def _write_items(self, items: list[_PendingRow | _PendingRename]) -> None:
        with open_for_writing(self._path) as database:
            if self._previous_run_s is None:
                self._previous_run_s = query_last_run_s(database)
            origin_s = self._start_s - self._previous_run_s  # The monotonic time that corresponds to run_s = 0.
            store_time_zone(database, self._time_zone_name)
            place_names = PlaceNames(database)
            for item in items:
                if isinstance(item, _PendingRow):
                    insert_row(database, place_names, item.table, item.values | {"run_s": item.created_s - origin_s})
                elif item.rename_id is None or register_rename(database, item.rename_id):
                    place_names.rename_places(item.place_names)
                    rename_alarms(database, item.alarm_names)
            delete_expired_rows(database, time.monotonic() - origin_s, self._keep_days)


def _create_pending_rows(table: str, rows: Iterable[dict[str, Any]]) -> list[_PendingRow]:
    return [_PendingRow(table, values, time.monotonic()) for values in rows]
