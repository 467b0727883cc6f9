"""The training loop, with logging, validation and checkpointing."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter

from runtime.backends.model_file import Provenance
from runtime.common.errors import UserError
from train.checkpoint import Checkpoint
from train.data.batches import Batch, BatchDataset
from train.data.feature_cache import FeatureCache
from train.data.mixture import DatasetMixture, load_mixture
from train.data.sample import Array
from train.data.scenes import CachedImageSampler
from train.device import DeviceContext, open_device_context
from train.engine.collapse_detection import CollapseDetector
from train.engine.encoder_init import initialise_from_plain_encoder
from train.engine.run_directory import RunDirectory
from train.engine.trainer import Trainer
from train.evaluation.metrics import CountMetrics, compute_count_metrics
from train.objectives.count import CountObjective
from train.objectives.factory import InheritedProvenance, build_objective
from train.progress import track_progress
from train.recipe import Recipe

log = logging.getLogger(__name__)

_CHECK_INTERVAL_STEPS = 10
_MIN_VALIDATION_INTERVAL_STEPS = 100  # a multiple of the check interval
_PREVIEWS_PER_DATASET = 2
_PREVIEW_WIDTH_PX = 384


def train_recipe(recipe: Recipe, data_directory: Path, output_directory: Path, resume: bool = False) -> Path:
    """Train `recipe` and return the path of its checkpoint.

    Unless `low_density` is set, method `l2hcount` first trains its low-density branch in `output_directory`/mpcount.
    """
    with open_device_context(recipe.run) as context:
        process_count = context.process_count
        if recipe.data.batch % process_count:
            raise UserError(
                f"data.batch={recipe.data.batch} is not divisible by the {process_count} processes", "change it"
            )
        if recipe.minutes and process_count > 1:
            raise UserError(f"minutes={recipe.minutes:g} needs one process, not {process_count}", "use steps")
        return _train_stage(recipe, data_directory, output_directory, resume, context)


def _train_stage(
    recipe: Recipe, data_directory: Path, output_directory: Path, resume: bool, context: DeviceContext
) -> Path:
    run_directory = RunDirectory(output_directory, recipe)
    if run_directory.is_finished(resume):
        log.info("%s is already finished", output_directory)
        return run_directory.model_path
    if recipe.method == "l2hcount" and not recipe.low_density:
        first_stage = recipe.to_first_stage()
        low_density_path = _train_stage(first_stage, data_directory, output_directory / "mpcount", resume, context)
        # `run_directory` keeps the recipe without this path, so that the same command can resume the run.
        recipe = recipe.model_copy(update={"low_density": str(low_density_path)})
    torch.cuda.empty_cache()  # release the memory of an earlier stage or table row
    objective, provenance = build_objective(recipe)
    mixture = load_mixture(data_directory, recipe.data, recipe.run.cache_gb, recipe.run.validation_images)
    provenance.descriptions += initialise_from_plain_encoder(objective.network, recipe, mixture, context.device)
    trainer = Trainer(objective, recipe, recipe.get_step_count(mixture.image_count), context)
    if state := run_directory.load_state(mixture.digest):
        trainer.load_state_dict(state)
    del state
    context.synchronise_processes()  # all processes must have read the directory before rank 0 writes to it
    try:
        cache = _build_feature_cache(trainer, mixture, output_directory) if recipe.cached_crops else None
        reporter = _TrainingReporter(trainer, mixture, run_directory, provenance, cache) if context.rank == 0 else None
        if reporter and not trainer.completed_steps and (recipe.low_density or recipe.init):
            reporter.validate_initial_weights()
        _run_steps(trainer, _iterate_remaining_batches(trainer, mixture, cache), reporter)
    except torch.OutOfMemoryError:
        raise UserError(
            "the GPU ran out of memory", f"lower data.batch={recipe.data.batch} or data.crop_px={recipe.data.crop_px}"
        ) from None
    context.synchronise_processes()
    return run_directory.model_path


def _build_feature_cache(trainer: Trainer, mixture: DatasetMixture, output_directory: Path) -> FeatureCache:
    """Return a complete cache of the teacher's or the network's features. The processes share the work."""
    recipe, context = trainer.recipe, trainer.context
    assert isinstance(trainer.objective, CountObjective)
    network = trainer.objective.teacher or trainer.network
    if network.stride != trainer.network.stride:
        raise UserError(
            f"cached_crops needs an edge or large teacher, not preset {network.config.preset}", "set cached_crops=0"
        )
    cache = FeatureCache(recipe.run.features or output_directory / "features", network, mixture, recipe, context.dtype)
    cache.write_missing_shards(cache.shards[context.rank :: context.process_count])
    context.synchronise_processes()
    return cache


def _iterate_remaining_batches(
    trainer: Trainer, mixture: DatasetMixture, cache: FeatureCache | None
) -> Iterator[Batch]:
    recipe, context = trainer.recipe, trainer.context
    steps = range(trainer.completed_steps, trainer.total_steps)
    if cache is None:
        dataset = BatchDataset(mixture, recipe, context.rank, context.process_count)
        return dataset.iterate_batches(steps, context.worker_count, pin_memory=context.is_cuda)
    if recipe.teacher:  # the teacher's decoder may be on the GPU, which a worker process cannot use
        dataset = BatchDataset(mixture, recipe, context.rank, context.process_count, cache.sample_teacher_crop)
        return dataset.iterate_batches(steps, worker_count=0, pin_memory=False)
    return cache.iterate_batches(steps, context.rank, context.process_count)


def _run_steps(trainer: Trainer, batches: Iterator[Batch], reporter: "_TrainingReporter | None") -> None:
    detector = CollapseDetector()
    try:
        for batch in batches:
            detector.record_metrics(trainer.train_step(batch))
            if trainer.completed_steps % _CHECK_INTERVAL_STEPS == 0 or trainer.is_finished:
                # The check precedes the report, so that a collapsed run never overwrites a valid state.
                mean_metrics = detector.check_metrics(trainer.completed_steps)
                if reporter:
                    reporter.report_step(mean_metrics)
            if trainer.is_finished:  # the time limit can end the run before the last batch
                break
    finally:
        if reporter:
            reporter.close()


class _TrainingReporter:
    """The tasks that only rank 0 performs: progress output, TensorBoard logging, validation and checkpointing."""

    def __init__(
        self,
        trainer: Trainer,
        mixture: DatasetMixture,
        run_directory: RunDirectory,
        provenance: InheritedProvenance,
        cache: FeatureCache | None,
    ) -> None:
        recipe, step = trainer.recipe, trainer.completed_steps
        self._trainer = trainer
        self._recipe = recipe
        self._mixture = mixture
        self._run_directory = run_directory
        self._provenance = provenance
        network = trainer.ema_network
        self._predict_density = (
            partial(cache.predict_density, network) if cache and not recipe.teacher else network.predict
        )
        self._split_description = f"val, long side at most {recipe.data.max_side} px"
        checks_per_validation = math.ceil(trainer.total_steps / _CHECK_INTERVAL_STEPS / (recipe.run.validations or 1))
        self._validation_interval_steps = max(
            _MIN_VALIDATION_INTERVAL_STEPS, checks_per_validation * _CHECK_INTERVAL_STEPS
        )
        log.info(
            "Training %s on %s, using %s%s",
            run_directory.path,
            mixture.description,
            trainer.context.description,
            f", resuming at step {step}" if step else "",
        )
        run_directory.write_recipe()
        self._summary_writer = SummaryWriter(str(run_directory.path / "tensorboard"), purge_step=step + 1)
        self._progress_bar = track_progress(None, recipe.method, "step", initial=step, total=trainer.total_steps)
        self._last_save_time_s = time.monotonic()

    def validate_initial_weights(self) -> None:
        """Make the initial weights a candidate for `keep: best`, so that a stage never ends with a worse validation."""
        recipe = self._recipe
        is_candidate = recipe.high_density.validate_start and recipe.keep == "best" and recipe.run.validations
        if is_candidate and (validation_metrics := self._validate_network()):
            self._run_directory.save_if_best(self._create_checkpoint(validation_metrics))

    def report_step(self, mean_metrics: dict[str, float]) -> None:
        """Log `mean_metrics`, and then validate and save the network if either is due."""
        trainer, step = self._trainer, self._trainer.completed_steps
        for name, value in (mean_metrics | {"rate": trainer.scheduler.get_last_lr()[-1]}).items():
            self._summary_writer.add_scalar(f"train/{name}", value, step)
        self._progress_bar.set_postfix(loss=mean_metrics["loss"], refresh=False)
        self._progress_bar.update(step - self._progress_bar.n)
        is_validation_step = trainer.is_finished or step % self._validation_interval_steps == 0
        validation_metrics = self._validate_network() if self._recipe.run.validations and is_validation_step else {}
        if validation_metrics and self._recipe.keep == "best":
            self._run_directory.save_if_best(self._create_checkpoint(validation_metrics))
        if trainer.is_finished:
            final_checkpoint = self._run_directory.finish_run(self._create_checkpoint(validation_metrics))
            if final_checkpoint.config.get("step") == 0:
                self._log_message("No step improved the validation error, so the initial weights are kept")
            self._log_message(f"Wrote {self._run_directory.model_path}")
        elif time.monotonic() - self._last_save_time_s >= self._recipe.run.save_every_s:
            checkpoint = self._create_checkpoint(validation_metrics)
            self._run_directory.save_state(trainer.state_dict(), self._mixture.digest, checkpoint)
            self._last_save_time_s = time.monotonic()

    def close(self) -> None:
        self._progress_bar.close()
        self._summary_writer.close()

    def _validate_network(self) -> dict[str, CountMetrics]:
        return {name: self._validate_on_dataset(name, split) for name, split in self._mixture.validation.items()}

    def _validate_on_dataset(self, name: str, split: CachedImageSampler) -> CountMetrics:
        step = self._trainer.completed_steps
        counts = []
        for index, sample in enumerate(split.samples):
            image = split.load_sample(sample).image
            with torch.backends.cudnn.flags(enabled=True, benchmark=False):  # avoid autotuning for each image size
                density = self._predict_density(image).cpu().numpy()
            counts.append(float(density.sum()))
            if index < _PREVIEWS_PER_DATASET:
                preview = _render_density_preview(image, density)
                self._summary_writer.add_image(f"{name}/{index}", preview, step, dataformats="HWC")
        true_counts = [sample.count for sample in split.samples]
        metrics = compute_count_metrics(counts, true_counts)
        for metric_name in ("mae", "rmse", "bias"):
            self._summary_writer.add_scalar(f"val_{metric_name}/{name}", getattr(metrics, metric_name), step)
        self._log_message(f"step {step}: {name} {self._split_description}: {metrics}")
        if not any(counts) and any(true_counts):
            self._log_message(f"step {step}: the network predicts 0 for every image of {name}; it needs more steps")
        return metrics

    def _create_checkpoint(self, validation_metrics: dict[str, CountMetrics]) -> Checkpoint:
        recipe, network, step = self._recipe, self._trainer.ema_network, self._trainer.completed_steps
        if not all(tensor.isfinite().all() for tensor in network.state_dict().values()):
            raise UserError(f"training stopped at step {step}: the weights are not finite", "lower optimiser.rate")
        configs = self._mixture.configs.values()
        hdsm_fraction = np.average(
            [recipe.get_hdsm_probability(config) for config in configs], weights=[config.weight for config in configs]
        )
        summary = (
            f"train.fit, method {recipe.method}, {step} steps of {recipe.data.batch} crops of "
            f"{recipe.data.crop_px} px from {self._mixture.description}, HDSM on {hdsm_fraction:.0%} of them"
        )
        provenance = Provenance(
            training=". ".join([summary, *self._provenance.descriptions]),
            scores={
                f"{name} {self._split_description}": asdict(metrics) for name, metrics in validation_metrics.items()
            },
            any_scale=self._mixture.has_scale_augmentation(recipe.data),
            licence=self._provenance.licence,
        )
        return Checkpoint(network, {"recipe": self._run_directory.recipe_values, "step": step}, provenance)

    def _log_message(self, message: str) -> None:
        self._progress_bar.clear()
        log.info("%s", message)


def _render_density_preview(image: Array, density: Array) -> Array:
    """Return a small RGB image with the BGR `image` on the left and a heat map of `density` on the right."""
    size_wh = _PREVIEW_WIDTH_PX, max(1, _PREVIEW_WIDTH_PX * image.shape[0] // image.shape[1])
    levels = cv2.convertScaleAbs(density, alpha=255 / max(density.max(), 0.05))
    panels = image, cv2.applyColorMap(levels, cv2.COLORMAP_TURBO)
    return np.hstack([cv2.resize(panel, size_wh, interpolation=cv2.INTER_AREA) for panel in panels])[..., ::-1]
