"""The state files that preserve raised alarms, outages, totals, undelivered events and the audited settings."""

import json
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from runtime.config.audit import SettingNode
from runtime.outputs.base import Output
from runtime.site.state_directory import SETTINGS_FILE_NAME
from runtime.site.state_file import StateFile
from runtime.state.snapshot import ALARM_STATE_WRITER_NAME, PersistedState, SiteSnapshot

FORMAT_VERSION = 1

# Saving the totals is rate-limited to reduce the wear of flash memory.
_CHANGED_TOTALS_SAVE_INTERVAL_S = 0.5
_UNCHANGED_TOTALS_SAVE_INTERVAL_S = 15


class _FileHeader(BaseModel):
    version: int = FORMAT_VERSION


@dataclass(frozen=True)
class SavedState(PersistedState):
    """The content of the alarm state file. The field names are its keys."""

    version: int = FORMAT_VERSION
    site_path: str | None = None
    """The site file to which the state belongs, so that the state of a moved file can be recognized."""
    undelivered: dict[str, list[dict[str, Any]]] = field(default_factory=dict)


_STATE_ADAPTER = TypeAdapter(SavedState)
_SETTINGS_ADAPTER = TypeAdapter(SettingNode)


def parse_saved_state(content: bytes) -> SavedState:
    """Parse an alarm state file. Raise `ValueError` if it is corrupt, and `UserError` if its format is newer."""
    try:
        values = json.loads(content, parse_float=_parse_finite_number, parse_constant=_parse_finite_number)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if (version := _FileHeader.model_validate(values).version) > FORMAT_VERSION:
        raise UserError(f"state format {version} is newer than {FORMAT_VERSION}")
    return _STATE_ADAPTER.validate_python(values)


class AlarmStateFile(StateFile):
    """Loads `persisted_state` from `path`, and rewrites the file whenever the state of the site `site_path` changes.

    `audited_settings` has a separate file beside it, because it is larger and rarely changes.

    Call `attach_sources` before `start`.
    """

    poll_interval_s = 0.05

    def __init__(self, path: Path, site_path: Path) -> None:
        super().__init__(ALARM_STATE_WRITER_NAME, path)
        try:
            self.persisted_state = self.read_content(path, parse_saved_state) or SavedState()
        except UserError as error:
            raise UserError(f"{path}: {error.cause}", "upgrade l2hcount, or remove the file") from None
        settings_path = path.with_name(SETTINGS_FILE_NAME)
        self.audited_settings = self.read_content(settings_path, _SETTINGS_ADAPTER.validate_json)
        """The settings with which the site last ran, or None if they are unknown."""
        self._last_written_settings = (settings_path, self.audited_settings)
        self.saved_revision = 0
        """The `totals_revision` of the last snapshot that is on the disk."""
        self._site_path = str(site_path.resolve())
        self._saved_at_s = -math.inf
        self._last_written: tuple[Path, SavedState] | None = None

    def attach_sources(
        self, get_snapshot: Callable[[], SiteSnapshot], get_outputs: Callable[[], Iterable[Output]]
    ) -> None:
        """Set the sources of the state to save, and restore each output's undelivered events to its backlog."""
        self._get_snapshot = get_snapshot
        self._get_outputs = get_outputs
        for output in get_outputs():
            output.restore_backlog(self.persisted_state.undelivered.pop(output.name, ()))

    def expedite_save(self) -> None:
        """Lift the rate limit for the next save."""
        self._saved_at_s = -math.inf

    def write_pending(self) -> None:
        # The state is read before the backlogs, so that an alarm is never saved without its event.
        path, snapshot = self.path, self._get_snapshot()
        self._write_state(path, snapshot)
        if snapshot.audited_settings:
            self._write_settings(path.with_name(SETTINGS_FILE_NAME), snapshot.audited_settings)

    def _write_state(self, path: Path, snapshot: SiteSnapshot) -> None:
        backlogs = {
            output.name: output.get_undelivered_items() for output in self._get_outputs() if output.persists_backlog
        }
        undelivered = {name: events for name, events in backlogs.items() if events}
        state = SavedState(**vars(snapshot.persisted_state), site_path=self._site_path, undelivered=undelivered)
        if not self._is_save_due(path, state, has_crossings=snapshot.totals_revision != self.saved_revision):
            return
        self.quarantine_invalid_file(path)
        write_atomically(path, json.dumps(_STATE_ADAPTER.dump_python(state)).encode())
        self._last_written = (path, state)
        self._saved_at_s = time.monotonic()
        self.saved_revision = snapshot.totals_revision

    def _write_settings(self, path: Path, settings: SettingNode) -> None:
        """Save changed `settings` once the history has their events. After a crash, the next start repeats those."""
        if (path, settings) != self._last_written_settings:
            if any(output.name == "history" and output.has_backlog for output in self._get_outputs()):
                return
            self.quarantine_invalid_file(path)
            # The file is private because a weak password could be guessed from its digest.
            write_atomically(path, _SETTINGS_ADAPTER.dump_json(settings, exclude_defaults=True), is_private=True)
        self._last_written_settings = (path, settings)

    def _is_save_due(self, path: Path, state: SavedState, has_crossings: bool) -> bool:
        """Return whether anything but the totals has changed, or they have changed and the rate limit allows a save."""
        if not self._last_written:
            return True
        saved_path, saved_state = self._last_written
        if (path, replace(state, totals=saved_state.totals)) != (saved_path, saved_state):
            return True
        interval_s = _CHANGED_TOTALS_SAVE_INTERVAL_S if has_crossings else _UNCHANGED_TOTALS_SAVE_INTERVAL_S
        is_allowed = self._stop_requested.is_set() or time.monotonic() > self._saved_at_s + interval_s
        return is_allowed and (has_crossings or state.totals != saved_state.totals)


def _parse_finite_number(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number
