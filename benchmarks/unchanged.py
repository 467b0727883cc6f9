"""Compare the latency and the counts of incremental counting with those of counting every frame in full."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

from runtime import Counter, Recount, read_image
from runtime.benchmark.table import TableRow, print_rows
from runtime.common.cli import CommandParser, parse_positive_int, run_command
from runtime.common.types import Frame
from runtime.sources import read_frames

SIZE_WH = (1024, 768)
NOISE_SIGMA = 4  # In 8-bit gray levels.
MOVING_REGION = np.s_[200:443, 400:724]  # One tenth of the frame area.

FrameRenderer = Callable[[int], Frame]


def create_scenes(photo: "Frame | None") -> dict[str, FrameRenderer]:
    """Return the test scenes by name. `photo` adds a scene with a dense crowd."""
    clip = [cv2.resize(frame, SIZE_WH) for frame in read_frames("demo")]

    def get_clip_frame(frame_index: int) -> Frame:
        return clip[frame_index % len(clip)]

    scenes = {
        "all of it moves": lambda frame_index: np.roll(get_clip_frame(frame_index), 5 * frame_index, 1),
        "a tenth moves: the demo clip in a window": _create_inset_scene(clip[0], get_clip_frame),
        "still": lambda _: clip[0],
        "the whole demo clip: scattered walkers": get_clip_frame,
    }
    if photo is not None:
        crowd = cv2.resize(photo, SIZE_WH)
        scenes["a tenth moves: the photo slides in a window"] = _create_inset_scene(
            crowd, lambda frame_index: np.roll(crowd, 5 * frame_index, 1)
        )
    return scenes


def _create_inset_scene(background: Frame, foreground: FrameRenderer) -> FrameRenderer:
    """Return a scene that shows `foreground` inside `MOVING_REGION`, and `background` elsewhere."""

    def render_frame(frame_index: int) -> Frame:
        frame = background.copy()
        frame[MOVING_REGION] = foreground(frame_index)[MOVING_REGION]
        return frame

    return render_frame


def measure_scenes(counter: Counter, photo: "Frame | None", frame_count: int) -> Iterator[TableRow]:
    """Yield a row for each scene. The two methods alternate on each frame, so that they run under the same load."""
    rng = np.random.default_rng(0)
    for name, scene in create_scenes(photo).items():
        sizer = counter.sizer(SIZE_WH)
        recount = Recount()
        elapsed_s = np.zeros(2)  # Index 0 is full counting, and index 1 is incremental counting.
        counts = np.zeros((frame_count, 2))
        for frame_index in range(frame_count):
            noise = NOISE_SIGMA * rng.standard_normal((*SIZE_WH[::-1], 3), np.float32)
            frame = cv2.add(scene(frame_index), noise, dtype=cv2.CV_8U)
            for method_index, recount_state in enumerate((None, recount)):
                start_s = time.perf_counter()
                counts[frame_index, method_index] = counter.count(frame, sizer, recount_state).count
                elapsed_s[method_index] += time.perf_counter() - start_s
        errors = np.abs(counts[:, 1] - counts[:, 0])
        yield {
            "scene": name,
            "people": counts[:, 0].mean(),
            "afresh_ms": 1000 * elapsed_s[0] / frame_count,
            "ms": 1000 * elapsed_s[1] / frame_count,
            "speed_up": elapsed_s[0] / elapsed_s[1],
            "mean_difference": errors.mean(),
            "worst_difference": errors.max(),
            "over_2%_and_half_a_person": int((errors > np.maximum(0.02 * counts[:, 0], 0.5)).sum()),
        }


def main() -> None:
    parser = CommandParser("benchmarks.unchanged", __doc__, "--photo crowd.jpg")
    parser.add_argument("--photo", type=Path, help="an image of a dense crowd, for an additional scene")
    parser.add_argument(
        "--frames",
        type=parse_positive_int,
        default=102,
        help="frames per scene (default: 102, with two full refreshes)",
    )
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with Counter() as counter:
        photo = read_image(args.photo) if args.photo else None
        print_rows(counter.description, measure_scenes(counter, photo, args.frames), args.json)


if __name__ == "__main__":
    run_command(main)
