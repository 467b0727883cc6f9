"""Checks that decide whether a frame can be counted and whether its count is reliable."""

import hashlib
import logging
import re
import threading
import time
from dataclasses import dataclass
from typing import Any

from runtime.common.errors import UserError
from runtime.common.quality_flags import CAMERA_FAULT_CODES, find_flag
from runtime.config.cameras import CameraConfig
from runtime.health.view_check import ViewChecker, ViewSourceKind
from runtime.health.view_result import ViewCheckResult
from runtime.sources.address import Source
from runtime.sources.feed import CapturedFrame

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckedFrame(CapturedFrame):
    """A captured frame with the result of its view check."""

    arrival_time_s: float = 0.0
    """The monotonic time at which the site received the frame.

    Durations use this time, because `capture_time_s` lags by a different amount for each camera.
    """
    fault_reason: str | None = None
    """The camera fault that makes the count only a lower bound, if there is one."""
    has_new_view: bool = False
    """Whether the frame differs from the reference view in a way that a user can accept."""
    is_last: bool = False
    """Whether this is known to be the last frame of a recording to be counted."""


class FrameChecker:
    """Compares one camera's frames with its reference view, which persists across changes of settings.

    Any thread may call its methods.
    """

    def __init__(self, source: Source, settings: CameraConfig, is_video: bool) -> None:
        self._lock = threading.Lock()
        self._source = source
        self._is_video = is_video
        target_without_credentials = re.sub(r"://[^/]*@", "://", source.target)
        view_identity = ascii((target_without_credentials, settings.rotate, settings.aspect))
        self.view_key = hashlib.sha256(view_identity.encode()).hexdigest()[:16]
        """The key of the saved reference view, which does not depend on the camera's name or password."""
        self.apply_settings(settings, None)

    @property
    def needs_saving(self) -> bool:
        """Whether the reference view has changed or aged enough since the last `export_view` to be saved again."""
        return self._view_checker.needs_saving

    def apply_settings(self, settings: CameraConfig, saved_view: str | None) -> None:
        """Create the view checker for `settings`, restoring `saved_view` unless it is None or invalid."""
        source_kind = self._get_source_kind(settings)
        try:
            self._view_checker = ViewChecker(saved_view, settings.mask_polygons, source_kind)
        except UserError as error:
            logger.warning("%s: %s", self._source.label, error)
            self._view_checker = ViewChecker(None, settings.mask_polygons, source_kind)

    def accept_view(self) -> None:
        """Make the next frame a reference view."""
        with self._lock:
            self._view_checker.accept_view()

    def export_view(self) -> str | None:
        """Return the serialized reference views, or None if there is no stable view yet."""
        with self._lock:
            return self._view_checker.export_state()

    def check_frame(self, captured_frame: CapturedFrame) -> CheckedFrame:
        """Run the view check on `captured_frame`, unless its source has already marked it as obscured."""
        if captured_frame.obscured_reason:
            view_result = ViewCheckResult(captured_frame.obscured_reason)
        else:
            with self._lock:
                view_result = self._view_checker.check_frame(captured_frame.frame, captured_frame.time_s)
        flags = (*view_result.quality_flags, *captured_frame.quality_flags)
        fault = find_flag(flags, CAMERA_FAULT_CODES)
        changed_fields: dict[str, Any] = {"obscured_reason": view_result.obscured_reason, "quality_flags": flags}
        return CheckedFrame(
            **vars(captured_frame) | changed_fields,
            arrival_time_s=time.monotonic(),
            fault_reason=fault.message if fault else None,
            has_new_view=view_result.can_accept_view,
        )

    def _get_source_kind(self, settings: CameraConfig) -> ViewSourceKind:
        if not settings.fixed:  # A moving camera has no reference view, like a directory of unrelated images.
            return "pictures"
        if self._source.is_live:
            return "camera"
        return "recording" if self._is_video else "pictures"
