"""The values that a camera's pipeline passes to the site's state."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from runtime.common.quality_flags import QualityFlag
from runtime.flow.meter import FlowUpdate
from runtime.sources.feed import CapturedFrame

if TYPE_CHECKING:
    from runtime.counting.predictor import Result

CameraStatusCode = Literal["ok", "incomplete", "stale", "obscured"]


@dataclass(frozen=True)
class Timestamp:
    """A point in time on both a monotonic clock and the wall clock."""

    clock_s: float
    """The time used for durations: the system's monotonic clock, or the recordings' timeline."""
    unix_s: float
    """The wall-clock time, used for display."""
    position_s: float | None = None
    """The offset into a video file. It is set exactly when the timestamp is on the recordings' timeline."""

    @classmethod
    def now(cls) -> "Timestamp":
        return cls(time.monotonic(), time.time())


@dataclass(frozen=True)
class LineOverlay:
    """A counting line and the text of its totals, to be drawn on a preview."""

    name: str
    points: Sequence[tuple[float, float]]
    totals_label: str


@dataclass(frozen=True)
class PreviewFrame:
    """A frame with the counting result and lines that a renderer draws on it."""

    captured_frame: CapturedFrame
    result: "Result | None"
    lines: Sequence[LineOverlay] = ()


@dataclass(frozen=True)
class Observation:
    """The counts of one frame, or the reason why the camera has no count."""

    camera: str
    timestamp: Timestamp
    captured_frame: CapturedFrame | None = None
    reason: str | None = None
    """Why there is no `result`, or why the count in `result` is only a lower bound."""
    result: "Result | None" = None
    """The counting result with the masked areas removed."""
    zone_counts: Mapping[str, float] = field(default_factory=dict)
    unzoned_count: float | None = None
    quality_flags: tuple[QualityFlag, ...] = ()
    has_new_view: bool = False
    """Whether the frame differs from the reference view in a way that a user can accept."""
    flow: FlowUpdate | None = None

    @property
    def status(self) -> CameraStatusCode:
        if self.result:
            return "incomplete" if self.reason else "ok"
        return "obscured" if self.captured_frame else "stale"
