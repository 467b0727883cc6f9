"""Outputs to standard output and to the log."""

import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from datetime import timedelta

from runtime.common.interval import format_interval_suffix
from runtime.common.quality_flags import CAMERA_FAULT_CODES, Uncertainty, find_flag, get_codes, get_messages
from runtime.outputs.base import Output
from runtime.state.measures import get_measure_unit
from runtime.state.records import Event, Record
from runtime.state.snapshot import CameraStatus, SnapshotProvider

logger = logging.getLogger(__name__)

_ERASE_LINE = "\x1b[K"
_STATUS_INTERVAL_S = 60
_MIN_FLAG_LOG_INTERVAL_S = 60
_MAX_DETAILED_CAMERAS = 2
_PREFIXES_BY_UNCERTAINTY = {
    Uncertainty.NONE.label: "",
    Uncertainty.MAY_BE_LOW.label: "at least ",
    Uncertainty.MAY_BE_HIGH.label: "at most ",
    Uncertainty.UNKNOWN.label: "possibly ",
}


class _StdoutOutput(Output):
    """Writes to the file descriptor of standard output, and calls `on_closed` if the reader closes the pipe.

    Python's buffers are bypassed, so that a blocked reader cannot prevent the process from exiting.
    """

    def __init__(self, on_closed: Callable[[], None]) -> None:
        super().__init__("standard output")
        self._on_closed = on_closed
        self._file_descriptor = sys.stdout.fileno()

    def _write_text(self, text: str) -> None:
        remaining = text.encode(sys.stdout.encoding, "replace")
        try:
            while remaining:
                remaining = remaining[os.write(self._file_descriptor, remaining) :]
        except BrokenPipeError:
            self._on_closed()


class JsonStdoutOutput(_StdoutOutput):
    """Prints each record as one line of JSON."""

    poll_interval_s = 0.02

    def convert_record(self, record: Record) -> Iterable[str]:
        return (record.json_line,)

    def write_batch(self, batch: list[str]) -> None:
        self._write_text("".join(batch))


class StatusLineOutput(_StdoutOutput):
    """Prints a one-line summary of the site.

    On a terminal the line is rewritten in place. Otherwise it is printed at the first record, every minute and at exit.
    """

    def __init__(self, snapshot_provider: SnapshotProvider, on_closed: Callable[[], None]) -> None:
        super().__init__(on_closed)
        self._snapshot_provider = snapshot_provider
        self._next_print_s = 0.0
        self._is_terminal = os.isatty(self._file_descriptor)
        self._log_handlers = list(logging.root.handlers) if self._is_terminal else []
        for handler in self._log_handlers:
            handler.addFilter(self._erase_line)

    def connect(self) -> None:
        self._start_s = time.monotonic()

    def write_batch(self, batch: list[None]) -> None:
        if self._is_terminal:
            max_length = shutil.get_terminal_size().columns - 1
            self._write_text(f"{self._format_status()[:max_length]}{_ERASE_LINE}\r")
        elif time.monotonic() >= self._next_print_s and self._has_any_record():
            self._next_print_s = time.monotonic() + _STATUS_INTERVAL_S
            self._write_text(self._format_status() + "\n")

    def close(self) -> None:
        for handler in self._log_handlers:
            handler.removeFilter(self._erase_line)
        self._write_text(self._format_status() + (_ERASE_LINE if self._is_terminal else "") + "\n")

    def _has_any_record(self) -> bool:
        return any(camera.record for camera in self._snapshot_provider().cameras.values())

    def _erase_line(self, _: logging.LogRecord) -> bool:
        """Erase the status line before a log message is printed. As a logging filter, it accepts every message."""
        self._write_text(_ERASE_LINE)
        return True

    def _format_status(self) -> str:
        snapshot = self._snapshot_provider()
        parts = [] if snapshot.progress is None else [self._format_progress(snapshot.progress)]
        parts += [f"ALARM {name}" for name, alarm in snapshot.alarms.items() if alarm.is_raised]
        brief = len(snapshot.cameras) > _MAX_DETAILED_CAMERAS
        parts += [f"{name}: {format_camera_summary(camera, brief)}" for name, camera in snapshot.cameras.items()]
        return " | ".join(parts)

    def _format_progress(self, fraction: float) -> str:
        from tqdm import tqdm

        bar_format = "{percentage:.0f}% {bar:10} {remaining} left" if self._is_terminal else "{percentage:.0f}%"
        return tqdm.format_meter(min(fraction, 1), 1, time.monotonic() - self._start_s, bar_format=bar_format)


def format_camera_summary(camera: CameraStatus, brief: bool) -> str:
    """Return the status line's text for `camera`. If `brief` is true, line totals and timing are omitted."""
    record = camera.record
    if not record:
        return "stale" if camera.frame_count else "connecting"
    if record.count is None:
        return record.status
    prefix = _PREFIXES_BY_UNCERTAINTY[record.camera_reading.uncertainty.label]
    suffix = format_interval_suffix(record.camera_reading.interval) + (" (in doubt)" if record.doubts else "")
    if brief:
        return f"{prefix}{record.count:.0f}{suffix}"
    line_totals = "".join(f", {name} ({line.format_totals()})" for name, line in record.lines.items())
    timing = f"frame {record.frame}, {camera.fps:.1f} fps, {record.latency_ms:.0f} ms"
    return f"{prefix}{record.count:.1f} people{suffix}{line_totals}, {timing}"


class _ChangeThrottle:
    """Reports a changed value at most once per camera in `_MIN_FLAG_LOG_INTERVAL_S` seconds."""

    def __init__(self, initial_value: object) -> None:
        self._initial_value = initial_value
        self._logged: dict[str, tuple[object, float]] = {}

    def should_log(self, camera: str, value: object) -> bool:
        """Return whether `value` should be logged for `camera` now, and if so, record it as logged."""
        logged_value, next_log_s = self._logged.get(camera, (self._initial_value, 0.0))
        if value == logged_value or time.monotonic() < next_log_s:
            return False
        self._logged[camera] = value, time.monotonic() + _MIN_FLAG_LOG_INTERVAL_S
        return True


class LogOutput(Output):
    """Logs events, changes of quality flags, and camera failures and recoveries."""

    def __init__(self) -> None:
        super().__init__("log")
        self._logged_reasons: dict[str, str | None] = {}
        self._quality_flag_throttle = _ChangeThrottle(initial_value=[])
        self._flow_flag_throttle = _ChangeThrottle(initial_value=None)

    def convert_record(self, record: Record) -> Iterable[str]:
        camera, reading = record.camera, record.camera_reading
        if record.reason != self._logged_reasons.get(camera):
            self._logged_reasons[camera] = record.reason
            yield f"{camera} is " + (f"{record.status}: {record.reason}" if record.reason else "counting")
        if record.count is None:
            return
        fault_flag = find_flag(reading.quality_flags, CAMERA_FAULT_CODES)  # It is logged above, as record.reason.
        flags = [flag for flag in reading.quality_flags if flag is not fault_flag]
        if self._quality_flag_throttle.should_log(camera, get_codes(flags)):
            yield f"{camera} is in doubt: {'; '.join(get_messages(flags))}" if flags else f"{camera} is not in doubt"
        if self._flow_flag_throttle.should_log(camera, reading.flow_flag.code if reading.flow_flag else None):
            yield f"{camera}: {reading.flow_doubt or 'flow is measured again'}"

    def convert_event(self, event: Event) -> Iterable[str]:
        if event.state in ("down", "up"):  # The camera's record or the failing output has logged this already.
            return
        if event.kind == "audit" or event.state in ("acknowledged", "inactive"):
            yield event.message
        elif event.kind == "alarm":
            position = "" if event.position_s is None else f" at {timedelta(seconds=round(event.position_s))}"
            yield f"alarm {event.alarm} {event.state}{position}: {_format_alarm_detail(event)}"
        elif event.kind == "site":
            yield f"the site runs on unchanged: {event.reason}" if event.reason else "the site file is valid again"
        else:
            yield f"{event.place}: {event.reason}"

    def write_batch(self, batch: list[str]) -> None:
        for message in batch:
            logger.warning("%s", message)


def _format_alarm_detail(event: Event) -> str:
    unit = get_measure_unit(str(event.measure))
    if event.value is None or not unit or event.state in ("unknown", "removed"):
        return event.reason or f"{event.place} works"
    decimals = 1 if event.value >= 1 else 3
    prefix = _PREFIXES_BY_UNCERTAINTY.get(str(event.uncertainty)) or "at "
    return f"{event.place} is {prefix}{event.value:.{decimals}f} {unit}"
