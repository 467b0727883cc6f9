"""Counting of labelled images under a resize rule, and the formatting of the errors. Only checkpoints need torch."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import cv2

from runtime.backends.engine_cache import is_engine_file
from runtime.common.errors import UserError
from runtime.common.images import read_image_size
from runtime.common.resize import MAX_SIDE_PX, downscale_frame
from runtime.common.types import Frame, Size
from runtime.counting.counter import Counter
from runtime.counting.predictor import Result
from runtime.storage.csv_format import format_csv
from train.data.sample import Sample
from train.evaluation.metrics import CountMetrics, compute_count_metrics
from train.progress import track_progress

log = logging.getLogger(__name__)

RESIZE_DESCRIPTIONS = {
    "auto": "the runtime's own choice of size",
    "native": "native size",
    "mpcount": "short side scaled into 512 to 2048 px",
}
_CROWD_SIZE_UPPER_BOUNDS = {"0": 0, "1-10": 10, "11-100": 100, "101-500": 500, "501-1000": 1000, "over 1000": math.inf}
_CHECKPOINT_SUFFIXES = (".safetensors", ".pth", ".pt")
_MPCOUNT_MIN_SHORT_SIDE_PX = 512
_MPCOUNT_MAX_SHORT_SIDE_PX = 2048


@dataclass(frozen=True)
class Scorer:
    """The counting function of a model, combined with one resize rule."""

    count_frame: Callable[[Frame], Result]
    resize_description: str
    max_side: int

    def count_sample(self, sample: Sample) -> Result:
        return self.count_frame(sample.load_image(self.max_side))


@dataclass(frozen=True)
class EvaluationResult:
    """The predicted `counts` for `samples`, with descriptions of the dataset, split and resize rule."""

    data: str
    split: str
    resize: str
    samples: Sequence[Sample]
    counts: Sequence[float]
    robustness: str | None = None  # the formatted robustness table, if it was requested

    @property
    def metrics(self) -> CountMetrics:
        return compute_count_metrics(self.counts, [sample.count for sample in self.samples])

    def compute_metrics_by_crowd_size(self) -> dict[str, CountMetrics]:
        """Return the metrics for each range of labelled counts that has at least one image."""
        pairs_by_range: dict[str, list[tuple[float, float]]] = {name: [] for name in _CROWD_SIZE_UPPER_BOUNDS}
        for sample, count in zip(self.samples, self.counts, strict=True):
            name = next(name for name, bound in _CROWD_SIZE_UPPER_BOUNDS.items() if sample.count <= bound)
            pairs_by_range[name].append((count, sample.count))
        return {
            name: compute_count_metrics(*zip(*pairs, strict=True)) for name, pairs in pairs_by_range.items() if pairs
        }

    def list_worst_predictions(self, max_count: int = 5) -> list[tuple[Sample, float]]:
        """Return up to `max_count` samples with their predicted counts, in descending order of absolute error."""
        predictions = zip(self.samples, self.counts, strict=True)
        return sorted(predictions, key=lambda pair: -abs(pair[1] - pair[0].count))[:max_count]

    def to_dict(self) -> dict[str, Any]:
        """Return the record that `train.evaluate --json` prints."""
        record = asdict(self.metrics) | {
            "data": self.data,
            "split": self.split,
            "resize": self.resize,
            "by_crowd_size": {name: asdict(metrics) for name, metrics in self.compute_metrics_by_crowd_size().items()},
            "worst": [
                {"image": str(sample.image_path), "labelled": sample.count, "count": count}
                for sample, count in self.list_worst_predictions()
            ],
        }
        if self.robustness:
            record["robustness"] = self.robustness
        return record

    def to_csv(self) -> str:
        """Return the table that `train.evaluate --csv` writes. `error` is the count minus the labelled count."""
        rows = [
            (str(sample.image_path), sample.count, round(count, 3), round(count - sample.count, 3))
            for sample, count in zip(self.samples, self.counts, strict=True)
        ]
        return format_csv([("image", "labelled", "count", "error"), *rows])

    def __str__(self) -> str:
        lines = [f"{self.data}, split {self.split}, at {self.resize}", str(self.metrics), ""]
        lines.append(f"{'People':<10}{'Images':>7}{'MAE':>9}{'RMSE':>9}{'Bias':>9}")
        for name, metrics in self.compute_metrics_by_crowd_size().items():
            lines.append(f"{name:<10}{metrics.images:7}{metrics.mae:9.2f}{metrics.rmse:9.2f}{metrics.bias:+9.2f}")
        lines += ["", f"{'Labelled':>8}{'Counted':>9}  Worst images"]
        for sample, count in self.list_worst_predictions():
            lines.append(f"{sample.count:8g}{count:9.1f}  {sample.image_path}")
        if self.robustness:
            lines += ["", self.robustness]
        return "\n".join(lines)


@contextmanager
def open_scorer(
    model: Path | None, samples: Sequence[Sample], resize: str, max_side: int | None, precision: str | None
) -> Iterator[Scorer]:
    """Open `model` with the rule `resize`. Unless that is `auto`, the largest of `samples` is the default `max_side`.

    If `precision` is None, a model file runs in FP32 and an engine runs at the precision that it was built for.
    """
    size_wh = None
    if resize != "auto":
        sizes_wh = [read_image_size(sample.image_path) for sample in samples]
        if resize == "mpcount":
            sizes_wh = list(map(_compute_mpcount_size, sizes_wh))
        max_side = max_side or min(max(map(max, sizes_wh)), MAX_SIDE_PX)
        size_wh = (max_side, max_side)
    counter: Any
    if model and model.suffix.lower() in _CHECKPOINT_SUFFIXES:
        if precision not in (None, "fp32"):
            raise UserError(
                f"--precision is {precision}, but a checkpoint runs only in FP32",
                "export it with python -m export.to_onnx",
            )
        from train.evaluation.checkpoint_counter import CheckpointCounter

        counter = CheckpointCounter.from_file(model, max_side, size_wh)
    else:
        default_precision = "auto" if model and is_engine_file(model) else "fp32"
        counter = Counter(model, precision or default_precision, max_side, size_wh)

    def count_frame(frame: Frame) -> Result:
        return counter.count(_resize_as_mpcount(frame) if resize == "mpcount" else frame)

    with closing(counter):
        log.info("%s", counter.description)
        description = f"{RESIZE_DESCRIPTIONS[resize]}, long side at most {counter.max_side} px"
        yield Scorer(count_frame, description, counter.max_side)


def count_samples(scorer: Scorer, samples: Sequence[Sample]) -> list[float]:
    return [scorer.count_sample(sample).count for sample in track_progress(samples, "Counting", "image", leave=False)]


def _compute_mpcount_size(size_wh: Size) -> Size:
    """Return `size_wh` scaled so that its short side is within the range that MPCount evaluates at."""
    short_side_px = min(size_wh)
    scale = min(max(short_side_px, _MPCOUNT_MIN_SHORT_SIDE_PX), _MPCOUNT_MAX_SHORT_SIDE_PX) / short_side_px
    return round(size_wh[0] * scale), round(size_wh[1] * scale)


def _resize_as_mpcount(frame: Frame) -> Frame:
    size_wh = _compute_mpcount_size((frame.shape[1], frame.shape[0]))
    return downscale_frame(frame, size_wh) if size_wh[0] <= frame.shape[1] else cv2.resize(frame, size_wh)
