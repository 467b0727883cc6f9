"""The 1080p clips that the benchmark's cameras play, and the density maps that the real model gives for them."""

import hashlib
import subprocess
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from benchmarks.host.replay import draw_frame_index
from benchmarks.processes import build_ffmpeg_command
from runtime import Counter
from runtime.backends.model_file import ModelFile
from runtime.common.images import read_image
from runtime.common.resize import resize_frame
from runtime.common.types import Frame
from runtime.sources import read_frames

SCENE_NAMES = ("sparse", "dense")
FRAME_WH = (1920, 1080)
SOURCE_FPS = 10
_FRAME_COUNT = 33
_FIRST_DEMO_FRAME_INDEX = 60
_CLIP_DURATION_S = 120
_TILES_PER_SIDE = 5
_SLIDE_PX_PER_FRAME = 6


@dataclass(frozen=True)
class Scene:
    """A scene whose clips and density maps are created on demand, and cached in `directory`.

    The sparse scene is the demo clip. The dense scene is `photo` with two bands that slide in opposite directions, or
    without a photo, a mosaic of the demo clip's pedestrians.
    """

    name: str
    photo: Path | None
    directory: Path

    def prepare_clip(self, frame_step: int) -> Path:
        """Return an H.264 clip of every `frame_step`-th frame, which plays forward and backward without a cut."""
        path = self._get_cache_path(f"step{frame_step}.mp4")
        if path.exists():
            return path
        frames = self.render_frames()[::frame_step]
        cycle = frames + frames[-2:0:-1]
        fps = SOURCE_FPS / frame_step
        cycle_path = path.with_suffix(".cycle.mp4")
        raw_input = ["-f", "rawvideo", "-pix_fmt", "bgr24", "-s", "{}x{}".format(*FRAME_WH), "-r", fps, "-i", "-"]
        encoding = ["-pix_fmt", "yuv420p", "-c:v", "libx264", "-preset", "veryfast", "-bf", 0, "-g", 32]
        subprocess.run(build_ffmpeg_command(*raw_input, *encoding, cycle_path), input=b"".join(cycle), check=True)
        looped_input = ["-stream_loop", -1, "-i", cycle_path, "-t", _CLIP_DURATION_S]
        subprocess.run(build_ffmpeg_command(*looped_input, "-c", "copy", path), check=True)
        cycle_path.unlink()
        return path

    def prepare_maps(self) -> Path:
        """Return a file for `ReplayBackend`, with each frame's map at every resolution that a camera may evaluate."""
        path = self._get_cache_path(f"{ModelFile.load().digest[:12]}.npz")
        if path.exists():
            return path
        frames = self.render_frames()
        with Counter() as counter:
            selector = counter.sizer()
            sizes_wh = {*selector.get_size_range_wh(FRAME_WH), *selector.list_candidate_sizes(FRAME_WH)}
            maps = {
                "{}x{}".format(*size_wh): [
                    counter.predictor.submit_resized(resize_frame(frame, size_wh)).result().density for frame in frames
                ]
                for size_wh in sizes_wh
            }
        np.savez(path, **maps)
        return path

    def render_frames(self) -> list[Frame]:
        """Return the scene's distinct frames, each with its index drawn on it."""
        frames = list(islice(read_frames("demo"), _FIRST_DEMO_FRAME_INDEX, _FIRST_DEMO_FRAME_INDEX + _FRAME_COUNT))
        if self.name == "dense" and self.photo:
            photo = cv2.resize(read_image(self.photo), FRAME_WH)
            frames = [_slide_bands(photo, index * _SLIDE_PX_PER_FRAME) for index in range(_FRAME_COUNT)]
        elif self.name == "dense":
            frames = [np.tile(frame[120:360, 260:], (_TILES_PER_SIDE, _TILES_PER_SIDE, 1)) for frame in frames]
        frames = [cv2.resize(frame, FRAME_WH) for frame in frames]
        for index, frame in enumerate(frames):
            draw_frame_index(frame, index)
        return frames

    def _get_cache_path(self, suffix: str) -> Path:
        photo_bytes = self.photo.read_bytes() if self.photo and self.name == "dense" else b""
        return self.directory / f"{self.name}-{hashlib.sha256(photo_bytes).hexdigest()[:8]}-{suffix}"


def _slide_bands(photo: Frame, shift_px: int) -> Frame:
    """Return `photo` with its second quarter shifted right by `shift_px`, and its third quarter shifted left."""
    top, upper, lower, bottom = np.array_split(photo, 4)
    return np.vstack([top, np.roll(upper, shift_px, axis=1), np.roll(lower, -shift_px, axis=1), bottom])
