"""Measure the false positives and false negatives of the view check on real images, and its CPU cost."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.view_faults import BENIGN_CHANGES, BLINDING_FAULTS, NIGHT_CHANGES, VIEW_CHANGES, add_noise
from runtime.common.cli import CommandParser, run_command
from runtime.common.images import list_images, read_image
from runtime.common.types import Frame
from runtime.health.freeze import FreezeDetector
from runtime.health.view_check import ViewChecker
from runtime.health.view_result import ViewCheckResult
from runtime.sources import read_frames

FRAME_WIDTH_PX = 400
MIN_MATCHING_CELLS = 8
"""Two images are from the same camera if keypoints are stationary in at least this many of 64 grid cells."""
OUTCOMES = ("trusted", "doubted", "obscured")


def load_frames(paths: Iterable[Path]) -> list[Frame]:
    """Read the images at `paths`, resized to `FRAME_WIDTH_PX`."""
    frames = (read_image(path, FRAME_WIDTH_PX) for path in paths)
    return [
        cv2.resize(
            frame, (FRAME_WIDTH_PX, FRAME_WIDTH_PX * frame.shape[0] // frame.shape[1]), interpolation=cv2.INTER_AREA
        )
        for frame in frames
    ]


def group_by_camera(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Group `frames` by camera, and return the groups with at least four members.

    The data sets have no camera IDs, so frames are matched by ORB features, which the view check does not use.
    """
    orb = cv2.ORB.create(400)
    matcher = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True)
    groups: list[tuple[Any, Any, list[Frame]]] = []
    for frame in frames:
        keypoints, descriptors = orb.detectAndCompute(cv2.resize(frame, (400, 400)), None)
        points = np.array([keypoint.pt for keypoint in keypoints])
        largest_groups = sorted(groups, key=lambda group: -len(group[2]))[:20]
        for first_points, first_descriptors, members in largest_groups + groups[-5:]:
            pairs = np.array(
                [(match.queryIdx, match.trainIdx) for match in matcher.match(descriptors, first_descriptors)]
            )
            matched_points = points[pairs[:, 0]]
            stationary_points = matched_points[np.hypot(*(matched_points - first_points[pairs[:, 1]]).T) < 2.5]
            if len(np.unique(stationary_points // 50, axis=0)) >= MIN_MATCHING_CELLS:
                members.append(frame)
                break
        else:
            groups.append((points, descriptors, [frame]))
    return [members for _, _, members in groups if len(members) >= 4]


def run_view_check(frames: Iterable[Frame], step_s: float, saved_state: str | None = None) -> list[ViewCheckResult]:
    """Check `frames`, spaced `step_s` seconds apart, with a new checker that starts from `saved_state`."""
    checker = ViewChecker(saved_state)
    return [checker.check_frame(frame, index * step_s) for index, frame in enumerate(frames)]


def learn_reference_view(frame: Frame) -> str | None:
    """Return the exported state of a checker that has learned `frame` as its reference view."""
    checker = ViewChecker()
    for second in range(3):
        checker.check_frame(add_noise(frame, 2, seed=9 + second), second)
    return checker.export_state()


def print_outcome_counts(name: str, results: Iterable[ViewCheckResult]) -> None:
    outcome_counts = Counter(map(_classify_result, results))
    cells = [name, outcome_counts.total(), *(outcome_counts[outcome] for outcome in OUTCOMES)]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _classify_result(result: ViewCheckResult) -> str:
    if result.obscured_reason:
        return "obscured"
    return "doubted" if result.quality_flags else "trusted"


def evaluate_normal_views(data: Path, videos: Sequence[Path]) -> Iterator[Frame]:
    """Print the results for unmodified frames, and yield a sample of each data set's views."""
    for directory in (data / "tracks/walkers", data / "tracks/crowd", *videos):
        frames = load_frames(list_images(directory)[::2])
        print_outcome_counts(f"{directory.name}: video", run_view_check(frames, 0.3))
        yield frames[0]
    for name, image_range in (("brt", slice(1, None, 2)), ("lectures", slice(4, None, 8))):
        cameras = group_by_camera(load_frames(list_images(data / name / "train")[image_range]))
        results = []
        for first_frame, *other_frames in cameras:
            state = learn_reference_view(first_frame)
            results += [run_view_check([frame], 0, state)[0] for frame in other_frames]
        print_outcome_counts(f"{name}: {len(cameras)} cameras, each image against its camera's first", results)
        yield from (camera[0] for camera in cameras[:12])
    for name in ("classrooms/test", "ShanghaiTech/part_B_final/train_data/images", "helmets/train"):
        frames = load_frames(list_images(data / name)[:100])
        print_outcome_counts(f"{name}: each as a first frame", (run_view_check([frame], 0)[0] for frame in frames))
        yield from frames[:10]


def evaluate_changed_views(views: Sequence[Frame]) -> None:
    """Print the results for `views` under each simulated change and fault."""
    states = [learn_reference_view(view) for view in views]
    for name, change in (BENIGN_CHANGES | VIEW_CHANGES | BLINDING_FAULTS).items():
        pairs = [[change(view, index) for index in range(2)] for view in views]
        print_outcome_counts(
            name, (run_view_check(pair, 0.5, state)[1] for pair, state in zip(pairs, states, strict=True))
        )
        if name in BLINDING_FAULTS:
            print_outcome_counts(f"{name}, from the first frame", (run_view_check(pair, 0.5)[1] for pair in pairs))
    for night_name, night_change in NIGHT_CHANGES.items():
        for name, change in ({"no fault": lambda frame, _: frame} | VIEW_CHANGES).items():
            clips = ([change(night_change(view, 0), 0)] * 6 for view in views)
            results = (run_view_check(clip, 3, state)[-1] for clip, state in zip(clips, states, strict=True))
            print_outcome_counts(f"{night_name}, {name}, after 15 s", results)


def evaluate_fault_onsets(views: Sequence[Frame]) -> None:
    """Print the results for the first frame of each change, when it follows a trusted frame closely and after 1 s.

    The two rows differ where the shortcut for similar frames delays a detection.
    """
    states = [learn_reference_view(view) for view in views]
    for step_s in (0.1, 1):
        print_outcome_counts(
            f"every change and fault, {step_s} s after a normal frame",
            (
                run_view_check([add_noise(view, 2, seed=1), change(view, 0)], step_s, state)[1]
                for change in (VIEW_CHANGES | BLINDING_FAULTS).values()
                for view, state in zip(views, states, strict=True)
            ),
        )


def print_cpu_cost() -> None:
    """Print the CPU time per frame of the view check and of the freeze detector."""
    frames = [cv2.resize(frame, (1024, 768)) for _, frame in zip(range(20), read_frames("demo"), strict=False)] * 20
    freeze_detector = FreezeDetector(3)
    start_s = time.thread_time()
    run_view_check(frames, 0.1)
    middle_s = time.thread_time()
    for index, frame in enumerate(frames):
        freeze_detector.check_frame(frame, index / 4, is_key_frame=True)
    freeze_ms = 1000 * (time.thread_time() - middle_s) / len(frames)
    view_ms = 1000 * (middle_s - start_s) / len(frames)
    print(f"CPU time for a frame of 1024x768 at 10 fps: view check {view_ms:.2f} ms, freeze check {freeze_ms:.2f} ms")


def main() -> None:
    parser = CommandParser("benchmarks.view", __doc__, "--data DATA --video caviar")
    parser.add_argument("--data", type=Path, required=True, help="the directory of data sets")
    parser.add_argument(
        "--video", type=Path, action="append", default=[], help="a directory of frames from another fixed camera"
    )
    args = parser.parse_args()
    cv2.setNumThreads(1)
    print(f"| Images | Number | {' | '.join(OUTCOMES)} |\n|---|---|---|---|---|")
    views = list(evaluate_normal_views(args.data, args.video))
    evaluate_changed_views(views)
    evaluate_fault_onsets(views)
    print_cpu_cost()


if __name__ == "__main__":
    run_command(main)
