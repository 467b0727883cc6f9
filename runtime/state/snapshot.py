"""Immutable snapshots of a site's state, which any thread may read."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from runtime.config.audit import SettingNode
from runtime.config.site import SiteConfig
from runtime.pipeline.live_driver import STALLED_REASON
from runtime.pipeline.observation import PreviewFrame
from runtime.pipeline.scheduler import MIN_STALL_TIMEOUT_S
from runtime.state.alarms import AlarmEpisode, AlarmStatus
from runtime.state.line_totals import CrossingTotals
from runtime.state.records import Reading, Record
from runtime.state.renames import Fingerprints, Renames, rename_keys

ALARM_STATE_WRITER_NAME = "alarm state"
VIEWS_WRITER_NAME = "views"


@dataclass(frozen=True)
class CameraStatus:
    """The latest record, frame and frame rate of one camera."""

    record: Record | None = None
    preview_frame: PreviewFrame | None = None
    """The most recent frame, which may be older than `record`."""
    reason: str | None = "connecting"
    frame_count: int = 0
    fps: float = 0.0
    has_new_view: bool = False


@dataclass(frozen=True)
class OutputStatus:
    """The current error of one output, and the number of items that it has dropped."""

    error_message: str | None = None
    dropped_count: int = 0


@dataclass(frozen=True)
class PersistedState:
    """The state that is restored after a restart. The field names are keys of the alarm state file."""

    raised: tuple[str, ...] = ()
    """The names of the raised alarms."""
    unknown: tuple[str, ...] = ()
    """The names of the alarms that were reported as `unknown`."""
    down: tuple[str, ...] = ()
    """The cameras, lines and outputs that were reported as `down`."""
    episodes: Mapping[str, AlarmEpisode] = field(default_factory=dict)
    """When each raised alarm was raised and acknowledged. The files of earlier releases have only `raised`."""
    totals: Mapping[str, CrossingTotals] = field(default_factory=dict)
    fingerprints: Fingerprints = field(default_factory=Fingerprints)
    """The digests with which entries that are renamed while the site is stopped are recognized."""
    pending_renames: tuple[Renames, ...] = ()
    """The renames that the history may not have written yet."""

    def apply_renames(self, renames: Renames) -> "PersistedState":
        """Return a copy in which the places and alarms have their new names."""
        return replace(
            self,
            raised=tuple(renames.alarms.get(name, name) for name in self.raised),
            unknown=tuple(renames.alarms.get(name, name) for name in self.unknown),
            down=tuple(renames.places.get(place, place) for place in self.down),
            episodes=rename_keys(self.episodes, renames.alarms),
            totals=rename_keys(self.totals, renames.places),
        )


@dataclass(frozen=True)
class SiteSnapshot:
    """The settings, readings and statuses of a site at one point in time."""

    site: SiteConfig
    readings: Mapping[str, Reading]
    cameras: Mapping[str, CameraStatus]
    alarms: Mapping[str, AlarmStatus]
    outputs: Mapping[str, OutputStatus] = field(default_factory=dict)
    persisted_state: PersistedState = PersistedState()
    site_file_error: str | None = None
    """The reason why the saved site file was rejected, if it differs from `site`."""
    is_stalled: bool = False
    progress: float | None = None
    """The fraction of the recordings that has been processed, if the cameras are recordings."""
    totals_revision: int = 0
    """A number that increases whenever a crossing changes the totals in `persisted_state`."""
    audited_settings: SettingNode | None = None
    """The settings up to which the audit trail is complete."""

    def get_line_errors(self) -> dict[str, str]:
        """Return the reason why each line misses crossings although its camera delivers frames, by place name."""
        lines = (reading for reading in self.readings.values() if reading.kind == "line")
        return {line.place: line.flow_doubt for line in lines if line.flow_doubt}

    def copy_as_expired(self) -> "SiteSnapshot":
        """Return a copy without any counts or alarm values. Raised alarms remain raised."""
        return replace(
            self,
            readings={place: Reading.create_unknown(place, reading.kind) for place, reading in self.readings.items()},
            cameras={
                name: replace(status, record=None, reason=STALLED_REASON, fps=0.0)
                for name, status in self.cameras.items()
            },
            alarms={name: status.copy_without_value() for name, status in self.alarms.items()},
            is_stalled=True,
        )


class SnapshotProvider:
    """A callable that returns the latest snapshot, or an expired copy if the site's thread has stalled.

    The site's thread assigns `snapshot`, and sets `heartbeat_s` to the monotonic time in every iteration.
    """

    def __init__(self, snapshot: SiteSnapshot) -> None:
        self.snapshot = snapshot
        self.heartbeat_s = time.monotonic()

    @property
    def is_expired(self) -> bool:
        """Whether the last heartbeat is more than `MIN_STALL_TIMEOUT_S` seconds old."""
        return time.monotonic() - self.heartbeat_s > MIN_STALL_TIMEOUT_S

    def __call__(self) -> SiteSnapshot:
        return self.snapshot.copy_as_expired() if self.is_expired else self.snapshot
