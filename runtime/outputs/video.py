"""Outputs that render heat maps to a video file or to windows."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from runtime.common.errors import UserError
from runtime.common.types import Frame
from runtime.counting.visualization import draw_heat_map
from runtime.outputs.base import Output
from runtime.outputs.line_drawing import draw_lines
from runtime.pipeline.observation import PreviewFrame
from runtime.state.records import Record
from runtime.state.snapshot import SnapshotProvider

_CODECS_BY_SUFFIX = {".mp4": "mp4v", ".mov": "mp4v", ".mkv": "mp4v", ".avi": "MJPG"}
_DEFAULT_FPS = 10.0
_MAX_GAP_S = 2.0
_WINDOW_WIDTH_PX = 960
_QUIT_KEY_CODES = (ord("q"), ord("Q"), ord("\x1b"))


def render_preview(preview_frame: PreviewFrame) -> Frame:
    """Return a copy of the captured frame with its heat map, if it was counted, and its counting lines."""
    frame, result = preview_frame.captured_frame.frame, preview_frame.result
    rendered = draw_heat_map(frame, result) if result else frame.copy()
    draw_lines(rendered, preview_frame.lines)
    return rendered


def get_video_paths(path: Path, cameras: Iterable[str]) -> dict[str, Path]:
    """Return the video file of each of `cameras`: `path` for a single camera, else `path` with a number appended."""
    if path.suffix.lower() not in _CODECS_BY_SUFFIX:
        raise UserError(
            f"the video file {path} has the unsupported extension {path.suffix!r}",
            f"use one of {', '.join(_CODECS_BY_SUFFIX)}",
        )
    numbered_paths = {name: path.with_stem(f"{path.stem}-{number}") for number, name in enumerate(cameras, 1)}
    return numbered_paths if len(numbered_paths) > 1 else dict.fromkeys(numbered_paths, path)


class VideoFileOutput(Output):
    """Writes the rendered frames of `camera` to the video file at `path`.

    Each frame of a recording is written once. Frames of a live camera are repeated or skipped so that the video plays
    in real time, and an outage is shortened to `_MAX_GAP_S` seconds.
    """

    capacity = 16
    batch_size = 1
    poll_interval_s = 0.01

    def __init__(
        self, path: Path, camera: str, snapshot_provider: SnapshotProvider, is_live: bool, fps: float | None
    ) -> None:
        super().__init__(f"video {path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path if path.exists() else path.parent, os.W_OK) or path.is_dir():
            raise UserError(f"the video file {path} cannot be written", "specify a writable file")
        self._path = _to_opencv_path(path)
        self._camera = camera
        self._snapshot_provider = snapshot_provider
        self._is_live = is_live
        self._fps = fps or _DEFAULT_FPS
        self._writer: cv2.VideoWriter | None = None
        self._size_wh = (0, 0)
        self._next_frame_s = 0.0

    def convert_record(self, record: Record) -> Iterable[tuple[PreviewFrame, int]]:
        """Return the frame of `record` with its repeat count, or nothing if the frame is skipped."""
        if record.camera != self._camera or record.frame is None:
            return ()
        preview_frame = self._snapshot_provider.snapshot.cameras[self._camera].preview_frame
        assert preview_frame
        repeat_count = 1
        if self._is_live:
            capture_time_s = preview_frame.captured_frame.capture_time_s
            self._next_frame_s = max(self._next_frame_s or capture_time_s, capture_time_s - _MAX_GAP_S)
            repeat_count = int((capture_time_s - self._next_frame_s) * self._fps + 1)
            self._next_frame_s += repeat_count / self._fps
        return [(preview_frame, repeat_count)] if repeat_count > 0 else []

    def write_batch(self, batch: list[tuple[PreviewFrame, int]]) -> None:
        for preview_frame, repeat_count in batch:
            frame = render_preview(preview_frame)
            self._writer = self._writer or self._open_writer(frame)
            frame = _letterbox_frame(frame, self._size_wh)
            for _ in range(repeat_count):
                self._writer.write(frame)

    def close(self) -> None:
        if self._writer:
            self._writer.release()
            with _suppress_opencv_logging():  # VideoWriter does not report write errors, so the file is read back.
                is_readable = cv2.VideoCapture(self._path, cv2.CAP_FFMPEG).grab()
            if not is_readable:
                self.error_message = "the video is incomplete; check the free disk space"

    def _open_writer(self, first_frame: Frame) -> cv2.VideoWriter:
        height, width = first_frame.shape[:2]
        self._size_wh = (width + width % 2, height + height % 2)
        codec = _CODECS_BY_SUFFIX[Path(self._path).suffix.lower()]
        fourcc = int.from_bytes(codec.encode(), "little")
        with _suppress_opencv_logging():
            writer = cv2.VideoWriter(self._path, cv2.CAP_FFMPEG, fourcc, round(self._fps, 2), self._size_wh)
        if not writer.isOpened():
            raise UserError(
                f"OpenCV cannot open {self._path} with the codec {codec}",
                "check the directory, or use the extension .avi",
            )
        return writer


class PreviewWindows:
    """Shows one window per camera. The site's loop updates them, because some GUI toolkits need the main thread."""

    def __init__(self, snapshot_provider: SnapshotProvider) -> None:
        has_display = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
        if not has_display or re.search(r"GUI:\s+NONE", cv2.getBuildInformation()):
            cause = "OpenCV is built without GUI support" if has_display else "there is no display"
            raise UserError(f"--show cannot open a window, since {cause}", "use --web to watch in a browser")
        self._snapshot_provider = snapshot_provider
        self._displayed_records: dict[str, Record | None] = {}

    def update_windows(self) -> bool:
        """Display each camera's latest frame. Return False if the user pressed Q or Escape, or closed a window."""
        for name, status in self._snapshot_provider().cameras.items():
            if name in self._displayed_records and cv2.getWindowProperty(name, cv2.WND_PROP_VISIBLE) == 0:
                return False
            if status.preview_frame and status.record and self._displayed_records.get(name) is not status.record:
                frame = status.preview_frame.captured_frame.frame
                if name not in self._displayed_records:
                    cv2.namedWindow(name, cv2.WINDOW_NORMAL)
                    cv2.resizeWindow(name, _WINDOW_WIDTH_PX, _WINDOW_WIDTH_PX * frame.shape[0] // frame.shape[1])
                # A frame without a current count is dimmed.
                cv2.imshow(name, frame // 4 if status.record.count is None else render_preview(status.preview_frame))
                cv2.setWindowTitle(name, f"{name}: {status.record.status}")
                self._displayed_records[name] = status.record
        return cv2.waitKey(1) & 0xFF not in _QUIT_KEY_CODES

    def close(self) -> None:
        """Close all windows."""
        cv2.destroyAllWindows()


@contextmanager
def _suppress_opencv_logging() -> Iterator[None]:
    """Disable OpenCV's log inside the block, for callers that report the failure themselves."""
    opencv_logging = getattr(cv2.utils, "logging", cv2)
    level = opencv_logging.getLogLevel()
    opencv_logging.setLogLevel(0)
    try:
        yield
    finally:
        opencv_logging.setLogLevel(level)


def _to_opencv_path(path: Path) -> str:
    """Return `path` as an absolute path, which OpenCV cannot mistake for a URL. Invalid UTF-8 would crash OpenCV."""
    absolute_path = str(path.absolute())
    if os.fsencode(absolute_path).decode(errors="replace") != absolute_path:
        raise UserError(f"the video path {absolute_path!a} is not UTF-8", "rename the file or its directory")
    return absolute_path


def _letterbox_frame(frame: Frame, size_wh: tuple[int, int]) -> Frame:
    """Return `frame` scaled to fit `size_wh`, with black padding on the right or at the bottom."""
    height, width = frame.shape[:2]
    if (width, height) == size_wh:
        return frame
    scale = min(size_wh[0] / width, size_wh[1] / height)
    return cv2.warpAffine(frame, np.array([[scale, 0, 0], [0, scale, 0]]), size_wh)
