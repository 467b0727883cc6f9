"""Measure line counting against DETR with ByteTrack, false crossings, CPU cost and head localization.

The detector needs `pip install transformers trackers`. Network outputs are cached in --cache.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from benchmarks.cached_counter import CachedStreamCounter
from benchmarks.crossings import detector, scenes, scoring
from benchmarks.crossings.scenes import EDGE_CASE_LINES, STRAIGHT_LINES, CrossingScene
from runtime import Counter, read_image
from runtime.benchmark.table import TableRow, print_rows
from runtime.common.cli import CommandParser, parse_positive_int, run_command
from runtime.common.images import read_image_size
from runtime.counting.localization import find_heads
from runtime.flow.meter import FlowMeter
from runtime.flow.points import NormalizedPoints
from train.data.datasets import find_datasets, sample_evenly, select_dataset
from train.data.sample import Sample

CLIPS = {"walkers": (400, 7), "crowd": (0, 7), "eye_level": (0, 7.5)}
"""The index of each clip's first scored frame, and its frame rate. Earlier frames are reserved for tuning."""
DETECTOR_MARGIN_PX = 4  # Keeps a box that jitters on a line from counting as errors of the detector.
DENSE_IMAGE_COUNT = 3


@dataclass(frozen=True)
class FlowBenchmark:
    """The inputs of the benchmark, with one `measure_` method for each table."""

    data_directory: Path
    model: Path | None
    counter: CachedStreamCounter
    detector_cache_directory: Path | None
    head_image_count: int
    clip_names: Sequence[str]
    max_frames: int | None

    def measure_tracked_clips(self) -> Iterator[TableRow]:
        """Yield each method's crossing error and bias on the videos with labelled tracks."""
        for name in self.clip_names:
            first_index, fps = CLIPS[name]
            frame_range = slice(first_index, first_index + self.max_frames if self.max_frames else None)
            scene = scenes.load_tracked_scene(self.data_directory / "tracks" / name, frame_range, fps)
            for kind, lines, step in (
                ("straight", STRAIGHT_LINES, 1),
                ("straight", STRAIGHT_LINES, 3),
                ("awkward", EDGE_CASE_LINES, 1),
            ):
                expected = scoring.count_trajectory_crossings(scene.trajectories, lines, scene.size_wh)
                row = {"clip": name, "lines": kind, "fps": scene.fps / step, "crossings": int(expected.sum())}
                for method, actual in self._count_crossings_by_method(scene.subsample_frames(step), lines).items():
                    row[f"{method}_error_%"] = scoring.compute_error_percent(actual, expected)
                    row[f"{method}_bias_%"] = float(100 * (actual.sum() / expected.sum() - 1))
                updates = scoring.run_flow_meter(scene.subsample_frames(step), [], self.counter)
                yield row | {"doubted_%": 100 * float(np.mean([flow.quality_flag is not None for flow in updates]))}

    def measure_sliding_crowds(self) -> Iterator[TableRow]:
        """Yield each method's crossing error on dense crowds that move in one direction or in two."""
        for index, sample in enumerate(self._select_dense_samples()):
            for counterflow in (False, True):
                scene = scenes.create_sliding_scene(
                    read_image(sample.image_path), _get_head_points(sample), counterflow
                )
                expected = scoring.count_trajectory_crossings(scene.trajectories, STRAIGHT_LINES, scene.size_wh)
                in_view = np.isfinite(scene.trajectories[..., 0]).sum()
                row = {
                    "picture": sample.image_path.stem,
                    "ways": 1 + counterflow,
                    "in_view": in_view / len(scene.frames),
                }
                row |= {"crossings": int(expected.sum())}
                counts = {"count": scoring.count_density_crossings(scene, STRAIGHT_LINES, self.counter, counterflow)}
                counts |= self._count_crossings_by_method(scene, STRAIGHT_LINES, with_detector=index == 0)
                yield row | {
                    f"{method}_error_%": scoring.compute_error_percent(crossings, expected)
                    for method, crossings in counts.items()
                }

    def measure_false_crossings(self) -> Iterator[TableRow]:
        """Yield the crossings per line and minute in scenes where nobody crosses."""
        street = read_image(
            max(sample_evenly(self._load_test_samples("B"), 10), key=lambda sample: sample.count).image_path
        )
        images = {"street": street, "dense": read_image(self._select_dense_samples()[0].image_path)}
        empty = cv2.resize(read_image(self._load_test_samples("empty")[0].image_path), (640, 480))
        cases = [(name, image, motion) for name, image in images.items() for motion in ("stand", "sway", "shake")]
        for name, image, motion in [*cases, ("empty", empty, "stand"), ("empty", empty, "shake")]:
            scene = scenes.create_stationary_scene(
                image, sway_px=8 * (motion == "sway"), shake_px=4 * (motion == "shake")
            )
            row = {"scene": name, "movement": motion, "in_view": self.counter.count_frame(scene.frames[0]).count}
            per_line = {
                method: crossings.sum(axis=1)
                for method, crossings in self._count_crossings_by_method(
                    scene, STRAIGHT_LINES, name == "street"
                ).items()
            }
            row |= {f"{method}_a_minute": float(crossings.mean()) for method, crossings in per_line.items()}
            yield row | {"flow_worst_line": int(per_line["flow"].max())}

    def measure_cpu_cost(self) -> Iterator[TableRow]:
        """Yield the median CPU time per frame of counting and of flow measurement with four lines."""
        crowd = scenes.load_tracked_scene(self.data_directory / "tracks" / "crowd", slice(100, 112))
        sample = self._select_dense_samples()[0]
        size_wh = tuple(np.subtract(read_image_size(sample.image_path), (60, 0)))
        dense = scenes.create_crop_scene(
            read_image(sample.image_path), _get_head_points(sample), np.arange(12)[:, None] * (5, 0), size_wh
        )
        with Counter(self.model, on_cpu=True) as counter:
            for name, scene in (("crowd", crowd), ("dense", dense)):
                meter = FlowMeter(dict(zip("abcd", STRAIGHT_LINES[1:], strict=False)))
                sizer = counter.sizer(scene.size_wh)
                cpu_times_s = []
                for index, frame in enumerate(scene.frames):
                    start_s = time.process_time()
                    result = counter.count(frame, sizer)
                    counted_s = time.process_time()
                    meter.process_frame(frame, result.density, result.extent_wh, index / scene.fps)
                    cpu_times_s.append((counted_s - start_s, time.process_time() - counted_s))
                count_ms, flow_ms = 1000 * np.median(cpu_times_s[1:], axis=0)
                row = {"scene": name, "size": "{}x{}".format(*scene.size_wh), "people": result.count}
                yield row | {"count_cpu_ms": count_ms, "flow_cpu_ms": flow_ms, "share": flow_ms / count_ms}

    def measure_localization(self) -> Iterator[TableRow]:
        """Yield the precision and recall of head positions, with optimal one-to-one matching to the labels."""
        from scipy.optimize import linear_sum_assignment
        from scipy.spatial.distance import cdist

        distance_matrices = []
        for sample in sample_evenly(self._load_test_samples("B"), self.head_image_count):
            result = self.counter.count_frame(read_image(sample.image_path))
            distance_matrices.append(
                cdist(find_heads(result.density, result.extent_wh, result.size_wh), _get_head_points(sample))
            )
        predicted_count, labelled_count = np.sum([matrix.shape for matrix in distance_matrices], axis=0)
        for within_px in (8, 16):
            match_count = sum(
                (matrix[linear_sum_assignment(matrix > within_px)] <= within_px).sum() for matrix in distance_matrices
            )
            row = {"images": len(distance_matrices), "heads": int(labelled_count), "within_px": within_px}
            yield row | {"precision": match_count / predicted_count, "recall": match_count / labelled_count}

    def _count_crossings_by_method(
        self, scene: CrossingScene, lines: Sequence[NormalizedPoints], with_detector: bool = True
    ) -> dict[str, np.ndarray]:
        counts = {"flow": scoring.count_flow_meter_crossings(scene, lines, self.counter)}
        if self.detector_cache_directory and with_detector:
            trajectories = detector.track_heads(scene, self.detector_cache_directory)
            counts["detr"] = scoring.count_trajectory_crossings(trajectories, lines, scene.size_wh, DETECTOR_MARGIN_PX)
        return counts

    def _load_test_samples(self, name: str) -> list[Sample]:
        return select_dataset(find_datasets(self.data_directory), name, self.data_directory).load_samples("test")

    def _select_dense_samples(self) -> Sequence[Sample]:
        """Select test images of set A that have over 500 people and are large enough for a sliding crop."""
        candidates = [
            sample
            for sample in self._load_test_samples("A")
            if sample.count > 500 and min(np.subtract(read_image_size(sample.image_path), (700, 400))) >= 0
        ]
        return sample_evenly(candidates, DENSE_IMAGE_COUNT)


TABLES = {
    "tracks": FlowBenchmark.measure_tracked_clips,
    "sliding": FlowBenchmark.measure_sliding_crowds,
    "still": FlowBenchmark.measure_false_crossings,
    "cost": FlowBenchmark.measure_cpu_cost,
    "heads": FlowBenchmark.measure_localization,
}


def _get_head_points(sample: Sample) -> np.ndarray:
    assert sample.heads is not None
    return sample.heads[:, :2]


def main() -> None:
    parser = CommandParser("benchmarks.flow", __doc__, "--data data --cache runs/flow")
    parser.add_argument("--data", type=Path, required=True, help="a directory with tracks, ShanghaiTech and empty")
    parser.add_argument("--cache", type=Path, required=True, metavar="DIR")
    parser.add_model_option()
    parser.add_argument("--only", choices=TABLES, nargs="+", default=list(TABLES))
    parser.add_argument("--clips", choices=CLIPS, nargs="+", default=list(CLIPS))
    parser.add_argument(
        "--frames", type=parse_positive_int, metavar="N", help="the maximum number of frames to score in each clip"
    )
    parser.add_argument("--no-detector", action="store_true")
    parser.add_argument(
        "--head-images",
        type=parse_positive_int,
        default=20,
        metavar="N",
        help="how many of B's test images to localize heads in",
    )
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    detector_cache_directory = None if args.no_detector else args.cache
    counter = CachedStreamCounter(args.model, args.cache)
    benchmark = FlowBenchmark(
        args.data, args.model, counter, detector_cache_directory, args.head_images, args.clips, args.frames
    )
    for title in args.only:
        print_rows(title, TABLES[title](benchmark), args.json)


if __name__ == "__main__":
    run_command(main)
