"""Compute the accuracy tables of the model card.

The tables cover count errors, interval coverage, missed and low-resolution crowds, quality flags, INT8 drift, image
corruptions and false positives on textures. Density maps are cached in --cache, so an interrupted run resumes. The
texture table needs `pip install scikit-image` for its public-domain photographs.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from benchmarks.cached_counter import CachedFp32Counter
from calib import quantize
from runtime import read_image
from runtime.backends.onnx_runtime import OnnxRuntimeBackend
from runtime.benchmark.table import TableRow, print_rows
from runtime.common.cli import CommandParser, parse_positive_int, run_command
from runtime.common.resize import resize_frame
from runtime.common.types import Frame
from train.data.datasets import find_datasets, sample_evenly, select_dataset
from train.data.sample import Sample
from train.evaluation import robustness
from train.evaluation.metrics import compute_count_metrics

DATASET_NAMES = (
    "A",
    "B",
    "jhu",
    "brt",
    "classrooms",
    "drones",
    "overhead",
    "single",
    "empty",
    "rooms",
    "things",
    "patterns",
)
TABLE_NAMES = ("scores", "intervals", "missed", "tiny", "doubts", "drift", "faults", "phantoms")
# A count is a large error if it is off by more than both of these.
LARGE_ERROR_FRACTION = 0.3
LARGE_ERROR_PEOPLE = 3
CROWD_MIN_PEOPLE = 200
MISSED_FRACTION = 1 / 3  # A crowd is missed if the count is below this fraction of the true count.
LOW_RESOLUTION_SCALE = 0.28

SamplesByDataset = dict[str, Sequence[Sample]]


def measure_count_errors(counter: CachedFp32Counter, datasets: SamplesByDataset) -> Iterator[TableRow]:
    """Yield each data set's MAE, RMSE, bias and maximum error, its number of large errors, and how many are flagged."""
    for name, samples in datasets.items():
        true_counts = np.array([sample.count for sample in samples])
        results = (counter.count_frame(sample.load_image()) for sample in samples)
        counts, flag_counts = np.array([(result.count, len(result.doubts)) for result in results]).T
        is_bad = _is_large_error(counts, true_counts)
        metrics = compute_count_metrics(counts, true_counts)
        yield {
            "set": name,
            "images": len(samples),
            "people": true_counts.mean(),
            "mae": metrics.mae,
            "rmse": metrics.rmse,
            "bias": metrics.bias,
            "worst": np.abs(counts - true_counts).max(),
            "bad": int(is_bad.sum()),
            "bad_flagged": int(np.count_nonzero(flag_counts[is_bad])),
            "good_flagged": int(np.count_nonzero(flag_counts[~is_bad])),
        }


def measure_intervals(counter: CachedFp32Counter, datasets: SamplesByDataset) -> Iterator[TableRow]:
    """Yield each set's coverage, and the median width of its intervals as a percentage of the true count."""
    if not counter.model.info.interval_calibration:
        return
    for name, samples in datasets.items():
        true_count = np.array([sample.count for sample in samples])
        low, high = np.array([counter.count_frame(sample.load_image()).interval for sample in samples]).T
        yield {
            "set": name,
            "coverage_percent": 100 * float(np.mean((low <= true_count) & (true_count <= high))),
            "median_width_percent": 100 * float(np.median((high - low) / true_count.clip(1))),
        }


def find_missed_crowds(counter: CachedFp32Counter, datasets: SamplesByDataset) -> Iterator[TableRow]:
    """Yield how many images of over `CROWD_MIN_PEOPLE` people are missed, in colour and in greyscale."""
    for name, samples in datasets.items():
        if not (crowds := [sample for sample in samples if sample.count > CROWD_MIN_PEOPLE]):
            continue
        for colours, convert in (("colour", np.asarray), ("grey", _convert_to_grey)):
            results = [(counter.count_frame(convert(sample.load_image())), sample.count) for sample in crowds]
            missed = [result for result, true_count in results if result.count < MISSED_FRACTION * true_count]
            row = {"set": name, "colours": colours, "images": len(crowds), "missed": len(missed)}
            yield row | {"missed_without_flag": sum(not result.doubts for result in missed)}


def _convert_to_grey(frame: Frame) -> Frame:
    return cv2.cvtColor(cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)


def _downscale_to_grey(frame: Frame, scale: float) -> Frame:
    grey = cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY)
    return cv2.cvtColor(cv2.resize(grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), cv2.COLOR_GRAY2BGR)


def measure_low_resolution_crowds(counter: CachedFp32Counter, datasets: SamplesByDataset) -> Iterator[TableRow]:
    """Yield the ratio of predicted to true count on the densest images of set A, at full and at low resolution."""
    samples = sorted(datasets["A"], key=lambda sample: -sample.count)[: min(40, len(datasets["A"]) // 2)]
    transforms = {
        "original": np.asarray,
        f"grey at {LOW_RESOLUTION_SCALE} size": lambda frame: _downscale_to_grey(frame, LOW_RESOLUTION_SCALE),
    }
    for name, transform in transforms.items():
        ratios = [counter.count_frame(transform(sample.load_image())).count / sample.count for sample in samples]
        yield {
            "A's densest": name,
            "pictures": len(ratios),
            "under_half": sum(ratio < 0.5 for ratio in ratios),
            "lowest": min(ratios),
            "median": float(np.median(ratios)),
            "highest": max(ratios),
        }


def measure_quality_flags(
    counter: CachedFp32Counter, cross_checker: CachedFp32Counter | None, datasets: SamplesByDataset
) -> Iterator[TableRow]:
    """Yield how many images with and without a large error get a quality flag.

    `cross_checker` runs `large`, whose flags are those that a stream's cross-check would raise.
    """
    totals = dict.fromkeys(("bad", "bad_doubted", "good", "good_doubted"), 0)
    for name, samples in datasets.items():
        row = dict.fromkeys(totals, 0)
        for sample in samples:
            frame = sample.load_image()
            result = counter.count_frame(frame)
            category = "bad" if _is_large_error(result.count, sample.count) else "good"
            is_flagged = bool(result.doubts or (cross_checker and cross_checker.count_frame(frame).doubts))
            row[category] += 1
            row[f"{category}_doubted"] += is_flagged
        totals = {key: total + row[key] for key, total in totals.items()}
        yield {"set": name, **row}
    yield {"set": "all", **totals}


def measure_int8_drift(counter: CachedFp32Counter, datasets: SamplesByDataset) -> Iterator[TableRow]:
    """Yield the count drift of each INT8 graph from FP32, in percent. A model without calibration yields no rows."""
    if not (calibration := counter.model.info.calibration):
        return
    backends = {
        "tensorrt_int8": OnnxRuntimeBackend(quantize.build_tensorrt_int8_graph(counter.model.path, calibration), False),
        "cpu_int8": OnnxRuntimeBackend(
            quantize.build_cpu_int8_graph(counter.model.path, calibration), seven_bit_weights=quantize.SEVEN_BIT_WEIGHTS
        ),
    }
    for name in ("A", "B"):
        frames = [sample.load_image() for sample in sample_evenly(datasets[name], 30)]
        references = [counter.count_frame(frame) for frame in frames]
        reference_total = sum(reference.count for reference in references)
        row: TableRow = {"set": name, "images": len(frames)}
        for graph_name, backend in backends.items():
            errors = [
                backend.predict_count(resize_frame(frame, reference.size_wh)) - reference.count
                for frame, reference in zip(frames, references, strict=True)
            ]
            row[f"{graph_name}_drift_percent"] = 100 * np.abs(errors).sum() / reference_total
        yield row


def measure_corruptions(counter: CachedFp32Counter, datasets: SamplesByDataset) -> Iterator[TableRow]:
    """Yield the mean count under each image corruption, as a fraction of the mean count on the clean images."""
    means = {}
    for name, image_count in (("A", 8), ("B", 8), ("brt", 24)):
        image_paths = [sample.image_path for sample in sample_evenly(datasets[name], image_count)]
        means[name] = robustness.compute_mean_counts(lambda frame: counter.count_frame(frame).count, image_paths)
    for corruption in list(robustness.CORRUPTIONS)[:-1]:
        yield {"fault": corruption} | {name: mean[corruption] / mean["clean"] for name, mean in means.items()}


def measure_false_positives(counter: CachedFp32Counter, datasets: SamplesByDataset) -> Iterator[TableRow]:
    """Yield the counts on textures and noise that contain no people."""
    import skimage

    def tile_texture(name: str) -> list[np.ndarray]:
        texture = read_image(Path(skimage.__file__).parent / "data" / f"{name}.png")
        return [
            cv2.resize(np.tile(texture, (repeats, repeats, 1)), (768, 768), interpolation=cv2.INTER_AREA)
            for repeats in (1, 2, 3)
        ]

    frames_by_name = {name: tile_texture(name) for name in ("gravel", "grass", "brick")}
    frames_by_name["grain"] = [robustness.generate_binary_noise(np.zeros((768, 1024, 3)))]
    frames_by_name["night, brightened"] = [
        robustness.simulate_amplified_low_light(sample.load_image()) for sample in sample_evenly(datasets["empty"], 30)
    ]
    for name, frames in frames_by_name.items():
        counts = [counter.count_frame(frame).count for frame in frames]
        yield {"nobody in": name, "pictures": len(counts), "mean": float(np.mean(counts)), "worst": max(counts)}


def _is_large_error(counts: "np.ndarray | float", true_count: "np.ndarray | float") -> np.ndarray:
    return np.abs(counts - true_count) > np.maximum(LARGE_ERROR_FRACTION * true_count, LARGE_ERROR_PEOPLE)


def main() -> None:
    parser = CommandParser("benchmarks.accuracy", __doc__, "--data data --model large --only scores tiny")
    add = parser.add_argument
    add("--data", type=Path, required=True, help=f"a directory with the data sets {', '.join(DATASET_NAMES)}")
    add("--model", default="edge", help="edge (default), large or a model file")
    add("--only", choices=TABLE_NAMES, nargs="+", default=TABLE_NAMES)
    add("--sets", nargs="+", default=DATASET_NAMES, metavar="NAME")
    add("--split", choices=("test", "val"), default="test", help="use val for model selection")
    add("--images", type=parse_positive_int, metavar="N", help="the maximum number of images from each data set")
    add("--cache", type=Path, default=Path("runs/counts"), metavar="DIR", help="default: %(default)s")
    add("--json", action="store_true")
    args = parser.parse_args()
    available_datasets = find_datasets(args.data)
    datasets = {
        name: sample_evenly(select_dataset(available_datasets, name, args.data).load_samples(args.split), args.images)
        for name in args.sets
    }
    counter = CachedFp32Counter(args.model, args.cache)
    is_large = counter.model.info.preset == "large"
    tables = {
        "scores": lambda: measure_count_errors(counter, datasets),
        "intervals": lambda: measure_intervals(counter, datasets),
        "missed": lambda: find_missed_crowds(counter, datasets),
        "tiny": lambda: measure_low_resolution_crowds(counter, datasets),
        "doubts": lambda: measure_quality_flags(
            counter, None if is_large else CachedFp32Counter("large", args.cache), datasets
        ),
        "drift": lambda: measure_int8_drift(counter, datasets),
        "faults": lambda: measure_corruptions(counter, datasets),
        "phantoms": lambda: measure_false_positives(counter, datasets),
    }
    for title in args.only:
        print_rows(f"{counter.name}: {title}", tables[title](), args.json)


if __name__ == "__main__":
    run_command(main)
