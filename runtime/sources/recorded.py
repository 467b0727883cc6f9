"""Reads video files and directories of images in order, decoding ahead of the counter."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from runtime.common.errors import UserError
from runtime.common.images import is_image, list_images, read_image
from runtime.common.resize import downscale_frame
from runtime.common.types import Frame, Size
from runtime.sources.address import Source, check_source_exists
from runtime.sources.decoded_frame import (
    DecodedFrame,
    FrameInspector,
    InspectionResult,
    compute_upright_size,
    render_frame,
)
from runtime.sources.decoding import CORRUPT_FRAME_MESSAGE
from runtime.sources.feed import CapturedFrame, FeedOptions, FrameFeed, OutputSizeCallback
from runtime.sources.video_file import VideoFileReader

logger = logging.getLogger(__name__)

_PREFETCH_FRAME_COUNT = 3

_QueueItem: TypeAlias = tuple[DecodedFrame, InspectionResult] | Exception | None
"""An inspected frame, the error that stopped decoding, or None at the end of the recording."""


@dataclass(kw_only=True)
class _StillImageFrame(DecodedFrame):
    frame: Frame

    def to_bgr(self, size_wh: Size) -> Frame:
        return downscale_frame(self.frame, size_wh)

    def get_luma(self) -> Frame:
        return self.frame


class RecordingReader:
    """Decodes a video file, an image or a directory of images.

    The constructor raises `UserError` if `source` cannot be opened. Later errors are logged and set `has_read_errors`.
    """

    def __init__(self, source: Source, options: FeedOptions) -> None:
        check_source_exists(source)
        self._source = source
        self.has_read_errors = False
        path = Path(source.target)
        if source.kind == "folder":
            self._image_paths = list_images(path)
            if not self._image_paths:
                raise UserError(
                    f"{source.label} contains no images", "use a directory of JPEG or PNG files, or one video file"
                )
        else:
            self._image_paths = [path] if is_image(path) else []
        self.video = None if self._image_paths else VideoFileReader(source, options, self._report_error)

    def decode_frames(self) -> Generator[DecodedFrame, None, None]:
        """Yield the frames in order. `time_s` is the position of a video's frame, or the index of an image."""
        yield from self.video.decode_frames() if self.video else self._decode_images()

    def compute_progress(self, decoded: DecodedFrame) -> float:
        """Return the fraction of the recording, from 0 to 1, that has been read at the frame `decoded`."""
        if self.video:
            return self.video.compute_progress(decoded.time_s)
        return (decoded.time_s + 1) / len(self._image_paths)

    def _report_error(self, message: str) -> None:
        self.has_read_errors = True
        logger.warning("%s", message)

    def _decode_images(self) -> Iterator[DecodedFrame]:
        has_readable_image = False
        for index, path in enumerate(self._image_paths):
            try:
                frame = read_image(path)
            except UserError as error:
                if len(self._image_paths) == 1:
                    raise
                self._report_error(f"skipped: {error}")
            else:
                has_readable_image = True
                yield _StillImageFrame(stored_wh=(frame.shape[1], frame.shape[0]), time_s=index, frame=frame)
        if not has_readable_image:
            raise UserError(f"no image in {self._source.label} can be read", "save them as JPEG or PNG")


class RecordedFeed(FrameFeed):
    """Delivers every frame of a recording.

    A background thread decodes, but `poll_frame` scales, so a frame's size and count do not depend on thread timing.
    """

    def __init__(self, source: Source, options: FeedOptions, notify: Callable[[], None]) -> None:
        self._reader = RecordingReader(source, options)
        if video := self._reader.video:
            self.fps = video.fps
            self.creation_time_unix_s = video.creation_time_unix_s
        self._options = options
        self._notify = notify
        self._inspector = FrameInspector(options)
        self._queue: queue.Queue[_QueueItem] = queue.Queue(_PREFETCH_FRAME_COUNT)
        self._closed = threading.Event()
        self._sequence_number = 0
        self._progress = 0.0
        self._thread = threading.Thread(target=self._prefetch_frames, name=f"decode {source.label}", daemon=True)

    def start(self, get_output_size: OutputSizeCallback) -> None:
        self._get_output_size = get_output_size
        self._thread.start()

    def poll_frame(self) -> CapturedFrame | None:
        try:
            item = self._queue.get_nowait()
        except queue.Empty:
            return None
        if isinstance(item, Exception):
            raise item
        self.is_finished = item is None
        self.has_read_errors = self._reader.has_read_errors
        if item is None:
            return None
        decoded, inspection = item
        capture_time_s = time.monotonic()  # Time spent in the prefetch queue is not latency.
        self._sequence_number += 1
        self._progress = self._reader.compute_progress(decoded)
        source_wh = compute_upright_size(decoded, self._options)
        position_s = decoded.time_s if self._reader.video else None
        return CapturedFrame(
            frame=render_frame(decoded, self._options, self._get_output_size(source_wh)),
            capture_time_s=capture_time_s,
            obscured_reason=inspection.obscured_reason,
            position_s=position_s,
            time_s=capture_time_s if position_s is None else position_s,
            sequence_number=self._sequence_number,
            source_wh=source_wh,
            quality_flags=inspection.quality_flags,
        )

    def get_progress(self) -> float:
        return 1.0 if self.is_finished else self._progress

    def close(self) -> None:
        self._closed.set()
        while not self._queue.empty():
            self._queue.get()
        if self._thread.is_alive():
            self._thread.join(1)

    def _prefetch_frames(self) -> None:
        period_s = 1 / self._options.max_fps if self._options.max_fps else 0
        try:
            with closing(self._reader.decode_frames()) as decoded_frames:
                for decoded in decoded_frames:
                    self._enqueue_item((decoded, self._inspect_frame(decoded)))
                    if self._closed.wait(period_s):
                        return
            self._enqueue_item(None)
        except Exception as error:
            self._enqueue_item(error)

    def _inspect_frame(self, decoded: DecodedFrame) -> InspectionResult:
        if decoded.is_corrupt:
            return InspectionResult(CORRUPT_FRAME_MESSAGE)
        return self._inspector.inspect_frame(decoded, decoded.time_s) if self._reader.video else InspectionResult()

    def _enqueue_item(self, item: _QueueItem) -> None:
        self._queue.put(item)
        self._notify()
