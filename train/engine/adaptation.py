"""Fine-tuning of a network to one site, with checks that reject a harmful result."""

import copy
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
import torch

from runtime.common.images import read_image_size
from runtime.common.resize import resize_frame
from runtime.common.types import Frame
from runtime.counting.localization import find_heads
from runtime.counting.predictor import Result
from runtime.sources import read_frames
from train.checkpoint import Checkpoint
from train.data.batches import BatchDataset
from train.data.mixture import DatasetMixture
from train.data.replay import generate_dense_crowd
from train.data.sample import Sample, create_point_sample
from train.data.scenes import AnnotatedImage, ImageSampler, load_annotated_image
from train.device import DeviceContext
from train.engine.collapse_detection import CollapseDetector
from train.engine.trainer import Trainer
from train.evaluation.checkpoint_counter import CheckpointCounter
from train.evaluation.intervals import IntervalRecord
from train.evaluation.metrics import CountMetrics, compute_count_metrics
from train.model import Network
from train.objectives.count import CountObjective
from train.objectives.factory import freeze_modules
from train.progress import track_progress
from train.recipe import Recipe

MIN_FRAMES = 4
HELD_OUT_STEP_FRACTION = 0.7  # the fraction of the steps that run before the held-out frames are scored and added
MAX_REGRESSION_STANDARD_ERRORS = 1.5
MAX_DENSE_DRIFT = 0.1
INTERPOLATION_FRACTIONS = (1, 0.8, 0.65, 0.5, 0.35, 0.2)  # tried in order, until the drift is within its limit

_MIN_HEADS_FOR_SITE_CROWDS = 20
_DEMO_FRAME_STRIDE = 25
_MAX_HEADS_PER_DEMO_FRAME = 10
_DEMO_REPLAY_REPEATS = 4
_DEMO_CROWD_COUNT = 24
_SITE_CROWD_COUNT = 48
_DRIFT_CROWD_COUNT = 12


@dataclass(frozen=True)
class AdaptationResult:
    """The report of one adaptation. The field names are the keys that `train.adapt --json` prints.

    Attributes:
        before: The original network's errors on the held-out frames.
        after: The tuned network's errors on the held-out frames, before it trained on them.
        change_error: The standard error of `after.mae - before.mae`, from the paired per-frame differences.
        model_labelled: Whether any held-out label is an unreviewed prediction, so that the errors measure agreement
            with a model instead of accuracy.
        kept_original_because: The reason for rejecting the tuned weights, or None if they are used.
        dense_drift: The relative change in the total count of synthetic dense crowds that were not trained on.
        share_of_change: The interpolation fraction from the original weights (0) to the tuned weights (1).
        interval_frames: The number of frames that the interval was calibrated on, or 0 if it was not recalibrated.
        interval_message: A description of the output's interval calibration.
    """

    before: CountMetrics
    after: CountMetrics
    change_error: float
    model_labelled: bool
    kept_original_because: str | None = None
    dense_drift: float | None = None
    share_of_change: float = 1
    interval_frames: int = 0
    interval_message: str | None = None

    @property
    def is_significantly_worse(self) -> bool:
        return self.after.mae - self.before.mae > MAX_REGRESSION_STANDARD_ERRORS * self.change_error

    def __str__(self) -> str:
        reference = "unreviewed model labels" if self.model_labelled else "your labels"
        lines = [
            f"Held out, against {reference}",
            f"Before:        {self.before}",
            f"After:         {self.after}",
            f"Change of MAE: {self.after.mae - self.before.mae:+.2f}, standard error {self.change_error:.2f}",
        ]
        if self.dense_drift is not None:
            fraction = f"{self.share_of_change:.0%} of the weight update"
            lines.append(f"Dense crowds:  counts changed by {self.dense_drift:+.1%}, with {fraction}")
        if self.kept_original_because:
            lines.append(f"The original weights are kept: {self.kept_original_because}")
        if self.interval_message:
            lines.append(f"Interval:      {self.interval_message}")
        return "\n".join(lines)


class SiteAdapter:
    """The procedure that fine-tunes a copy of the `original` network on one site's `samples`."""

    def __init__(self, original: Checkpoint, samples: Sequence[Sample], recipe: Recipe, context: DeviceContext) -> None:
        self._original_network = original.network.to(context.device)
        self._allow_upscale = original.provenance.any_scale
        self._samples = samples
        self._recipe = recipe
        self._context = context
        self._held_out_indices = select_held_out_indices(samples)
        self._held_out_network: Network | None = None
        self._original_results: list[Result] = []
        self._site_images: list[AnnotatedImage] = []
        counter = self._create_counter(self._original_network)
        for sample in track_progress(samples, "Counting", "frame", leave=False):
            result = counter.count(sample.load_image(counter.max_side))
            self._original_results.append(result)
            self._site_images.append(_load_training_image(sample, result))
        with closing(read_frames("demo")) as frames:
            demo_frames = islice(frames, 0, None, _DEMO_FRAME_STRIDE)
            self._demo_images = [_annotate_demo_frame(frame, counter.count(frame)) for frame in demo_frames]

    def adapt_network(self) -> tuple[Network, AdaptationResult]:
        """Return the tuned network, or the original one if a check fails, and the report.

        1. Train without the held-out frames, and check that their error has not increased significantly.
        2. Finish training on all frames.
        3. Interpolate toward the original weights until the counts of dense crowds are within `MAX_DENSE_DRIFT`.
        4. Check that the error on all frames has decreased.
        """
        total_steps = self._recipe.steps or 1
        network = copy.deepcopy(self._original_network).requires_grad_(True)
        freeze_modules(network, self._recipe.freeze)
        trainer = Trainer(CountObjective(network, self._original_network), self._recipe, total_steps, self._context)
        images = [image for index, image in enumerate(self._site_images) if index not in self._held_out_indices]
        self._train_until_step(trainer, images, max(1, round(total_steps * HELD_OUT_STEP_FRACTION)), "Adapting")
        result = self._compare_with_original(trainer.ema_network, self._held_out_indices)
        self._held_out_network = copy.deepcopy(trainer.ema_network)
        if result.is_significantly_worse:
            return self._reject_tuning(result, "adapting raised the held-out error; check the labels, or add more")
        self._train_until_step(trainer, self._site_images, total_steps, "Finishing on all frames")
        fraction, drift = self._limit_dense_drift(trainer.ema_network)
        result = replace(result, dense_drift=drift, share_of_change=fraction)
        if abs(drift) > MAX_DENSE_DRIFT:
            return self._reject_tuning(result, "adapting changed dense counts too much; check the labels")
        training_result = self._compare_with_original(trainer.ema_network, range(len(self._samples)))
        if training_result.after.mae >= training_result.before.mae:
            return self._reject_tuning(result, "adapting did not lower the error on the training frames")
        return trainer.ema_network, result

    def collect_interval_records(self, result: AdaptationResult) -> list[IntervalRecord]:
        """Return out-of-sample predictions for the frames with reviewed labels. `result` is from `adapt_network`.

        The original weights trained on no frame, so they use all of them. Tuned weights are represented by their state
        before they trained on the held-out frames, interpolated by the same fraction as the final weights.
        """
        samples, predictions = self._samples, self._original_results
        if not result.kept_original_because:
            assert self._held_out_network
            network = copy.deepcopy(self._held_out_network)
            self._interpolate_weights(network, self._held_out_network.state_dict(), result.share_of_change)
            samples = [self._samples[index] for index in self._held_out_indices]
            predictions = self._count_samples(network, samples)
        return [
            IntervalRecord.from_result("site", sample.count, prediction)
            for sample, prediction in zip(samples, predictions, strict=True)
            if not sample.is_model_labelled
        ]

    def _create_counter(self, network: Network) -> CheckpointCounter:
        return CheckpointCounter(network, allow_upscale=self._allow_upscale)

    def _count_samples(self, network: Network, samples: Sequence[Sample]) -> list[Result]:
        counter = self._create_counter(network)
        return [counter.count(sample.load_image(counter.max_side)) for sample in samples]

    def _reject_tuning(self, result: AdaptationResult, reason: str) -> tuple[Network, AdaptationResult]:
        return self._original_network, replace(result, kept_original_because=reason)

    def _compare_with_original(self, network: Network, indices: Sequence[int]) -> AdaptationResult:
        """Return the errors of the original network and of `network` on the samples at `indices`."""
        samples = [self._samples[index] for index in indices]
        true_counts = [sample.count for sample in samples]
        counts_before = [self._original_results[index].count for index in indices]
        counts_after = [result.count for result in self._count_samples(network, samples)]
        changes = np.abs(np.subtract(counts_after, true_counts)) - np.abs(np.subtract(counts_before, true_counts))
        return AdaptationResult(
            before=compute_count_metrics(counts_before, true_counts),
            after=compute_count_metrics(counts_after, true_counts),
            change_error=float(changes.std(ddof=1) / np.sqrt(len(changes))),
            model_labelled=any(sample.is_model_labelled for sample in samples),
        )

    def _train_until_step(
        self, trainer: Trainer, site_images: Sequence[AnnotatedImage], end_step: int, description: str
    ) -> None:
        # Unlike closures, partial objects can be pickled for spawned data loader workers.
        samplers: dict[str, ImageSampler] = {
            "site": partial(_sample_uniformly, site_images),
            "crowds": partial(_sample_uniformly, self._generate_replay_images(site_images)),
        }
        mixture = DatasetMixture(samplers, self._recipe.data.sets, training={}, validation={})
        steps = range(trainer.completed_steps, end_step)
        dataset = BatchDataset(mixture, self._recipe)
        batches = dataset.iterate_batches(steps, self._context.worker_count, pin_memory=self._context.is_cuda)
        detector = CollapseDetector()
        for batch in track_progress(batches, description, "step", total=len(steps)):
            detector.record_metrics(trainer.train_step(batch))
            detector.check_metrics(trainer.completed_steps)

    def _generate_replay_images(self, site_images: Sequence[AnnotatedImage]) -> list[AnnotatedImage]:
        """Return dense crowds that are composed of the people in the demo clip and in `site_images`.

        Training on a nearly empty site would also make the network forget individual people. In that case the demo
        frames themselves replace the site's crowds.
        """
        rng = np.random.default_rng([self._recipe.seed, 0])
        demo_crowds = [generate_dense_crowd(self._demo_images, rng) for _ in range(_DEMO_CROWD_COUNT)]
        if sum(len(image.heads) for image in site_images) < _MIN_HEADS_FOR_SITE_CROWDS:
            return demo_crowds + self._demo_images * _DEMO_REPLAY_REPEATS
        return demo_crowds + [generate_dense_crowd(site_images, rng) for _ in range(_SITE_CROWD_COUNT)]

    def _limit_dense_drift(self, network: Network) -> tuple[float, float]:
        """Interpolate `network` in place toward the original, and return the fraction used and the remaining drift.

        The drift is measured on crowds from the demo clip, because the counts of the site's people should change.
        """
        rng = np.random.default_rng([self._recipe.seed, 1])
        images = [generate_dense_crowd(self._demo_images, rng).image for _ in range(_DRIFT_CROWD_COUNT)]
        original_total = _predict_total_count(self._original_network, images)
        tuned_weights = copy.deepcopy(network.state_dict())
        for fraction in INTERPOLATION_FRACTIONS:
            self._interpolate_weights(network, tuned_weights, fraction)
            drift = (_predict_total_count(network, images) - original_total) / max(original_total, 1)
            if abs(drift) <= MAX_DENSE_DRIFT:
                break
        return fraction, drift

    def _interpolate_weights(self, network: Network, tuned_weights: dict[str, torch.Tensor], fraction: float) -> None:
        """Load `network` with the linear interpolation from the original weights to `tuned_weights` at `fraction`."""
        original_weights = self._original_network.state_dict()
        interpolated = {
            key: original_weights[key].lerp(tensor, fraction)
            for key, tensor in tuned_weights.items()
            if tensor.is_floating_point()
        }
        network.load_state_dict(tuned_weights | interpolated)


def select_held_out_indices(samples: Sequence[Sample]) -> list[int]:
    """Return the indices of a quarter of `samples`, considering only those with reviewed labels if there are enough.

    The frames are selected in adjacent pairs, because neighbouring frames may be near duplicates.
    """
    reviewed_indices = [index for index, sample in enumerate(samples) if not sample.is_model_labelled]
    candidates = reviewed_indices if len(reviewed_indices) >= MIN_FRAMES else list(range(len(samples)))
    return [index for position, index in enumerate(candidates) if position % 8 in (2, 3)]


def _load_training_image(sample: Sample, prediction: Result) -> AnnotatedImage:
    """Return `sample` at the inference resolution of the original network's `prediction`.

    A label that is only a count N is converted to the N most likely head positions in the predicted density map. This
    works because a missed person still produces a weak peak.
    """
    if sample.heads is None:
        image_wh = read_image_size(sample.image_path)
        points = find_heads(prediction.density, prediction.extent_wh, image_wh, round(sample.count))
        sample = create_point_sample(sample.image_path, points)
    image, heads = load_annotated_image(sample, max(prediction.size_wh))
    scale = prediction.size_wh[0] / image.shape[1]
    return AnnotatedImage(resize_frame(image, prediction.size_wh), heads * scale)


def _annotate_demo_frame(frame: Frame, prediction: Result) -> AnnotatedImage:
    """Return `frame` with the most likely heads in `prediction` as annotations of unknown size."""
    head_count = min(max(1, round(prediction.count)), _MAX_HEADS_PER_DEMO_FRAME)
    points = find_heads(prediction.density, prediction.extent_wh, frame.shape[1::-1], head_count)
    return AnnotatedImage(frame, np.pad(points, ((0, 0), (0, 1))))


def _predict_total_count(network: Network, images: Sequence[Frame]) -> float:
    return sum(float(network.predict(image).sum()) for image in images)


def _sample_uniformly(images: Sequence[AnnotatedImage], rng: np.random.Generator) -> AnnotatedImage:
    return images[int(rng.integers(len(images)))]
