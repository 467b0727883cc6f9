"""Fine-tune a model to one camera on about 20 labelled frames, and write a model file that is ready for streaming."""

import json
import logging
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.common import cli
from runtime.common.errors import UserError
from train.data.label_options import LabelOptions, add_label_arguments, create_label_overrides

if TYPE_CHECKING:
    from runtime.backends.model_file import Provenance
    from train.checkpoint import Checkpoint
    from train.data.sample import Sample
    from train.engine.adaptation import AdaptationResult
    from train.evaluation.intervals import IntervalRecord

log = logging.getLogger(__name__)

_INT8_CALIBRATION_FRAMES = 16


def adapt_model(
    data: Path, output: Path, model: Path | None = None, frames: int | None = None, overrides: Sequence[str] = ()
) -> "AdaptationResult":
    """Fine-tune a checkpoint on labelled frames, and export it as a model file.

    If fine-tuning does not help, the file has the original weights. In both cases its INT8 ranges are calibrated on the
    frames, and so is its count interval if enough frames have reviewed labels.

    Args:
        data: The directory of labelled frames.
        output: The .onnx file to write.
        model: A checkpoint of the `edge` preset. The default is the shipped one.
        frames: The maximum number of frames to use, or None for all.
        overrides: `key=value` settings for the `adapt` recipe.
    """
    from runtime.backends.model_file import Provenance
    from train.checkpoint import Checkpoint
    from train.device import open_device_context
    from train.engine.adaptation import SiteAdapter
    from train.recipe import load_recipe

    _check_output_path(output)
    recipe = load_recipe("adapt", overrides)
    samples = _load_site_samples(data, frames, recipe.data)
    original = _load_edge_checkpoint(model)
    with open_device_context(recipe.run) as context:
        log.info("Adapting to %d frames, using %s", len(samples), context.description)
        adapter = SiteAdapter(original, samples, recipe, context)
        network, result = adapter.adapt_network()
        records = adapter.collect_interval_records(result)
    provenance = original.provenance
    if not result.kept_original_because:
        model_labelled_count = sum(sample.is_model_labelled for sample in samples)
        summary = f"train.adapt on {len(samples)} frames of one site, {model_labelled_count} of them model-labelled"
        provenance = Provenance(
            training=f"{summary}. Started from: [{provenance.training}]",
            any_scale=provenance.any_scale,
            licence=provenance.licence,
        )
    provenance, result = _recalibrate_interval(provenance, result, records)
    _write_model(Checkpoint(network, original.config, provenance), samples, output)
    return result


def _recalibrate_interval(
    provenance: "Provenance", result: "AdaptationResult", records: "Sequence[IntervalRecord]"
) -> "tuple[Provenance, AdaptationResult]":
    """Fit the interval to `records`. If they are insufficient, `provenance` is unchanged and `result` explains why."""
    from train.evaluation.intervals import InsufficientDataError, fit_interval_calibration

    try:
        calibration = fit_interval_calibration(records)
    except InsufficientDataError as error:
        status = "the original's, not calibrated for this site" if provenance.interval_calibration else "none"
        remedy = "Check the labels of more frames with people, or run train.calibrate_interval on other frames"
        return provenance, replace(result, interval_message=f"{status}, because {error.cause}. {remedy}")
    message = f"calibrated for this site on {len(records)} held-out frames"
    return (
        provenance.model_copy(update={"interval_calibration": calibration}),
        replace(result, interval_frames=len(records), interval_message=message),
    )


def _check_output_path(output: Path) -> None:
    """Check that `output` is a writable .onnx path, so that an error is reported before minutes of training."""
    if output.suffix.lower() != ".onnx" or output.is_dir():
        raise UserError(f"{output} is not the path of an .onnx file", "give -o a name such as site.onnx")
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        tempfile.TemporaryFile(dir=output.parent).close()
    except OSError as error:
        raise UserError(f"{output.parent}: {error.strerror}", "choose another -o") from None


def _load_site_samples(directory: Path, max_frames: int | None, label_options: LabelOptions) -> "Sequence[Sample]":
    from train.data.datasets import open_dataset, sample_evenly
    from train.engine.adaptation import MIN_FRAMES

    train_samples, _ = open_dataset(directory, label_options).load_train_and_val(validation_fraction=0)
    samples = sample_evenly(train_samples, max_frames)
    if len(samples) < MIN_FRAMES:
        raise UserError(
            f"{directory} has {len(samples)} labelled frames", f"label at least {MIN_FRAMES}, and preferably 20"
        )
    return samples


def _load_edge_checkpoint(path: Path | None) -> "Checkpoint":
    from train.checkpoint import load_checkpoint

    if path and path.suffix.lower() == ".onnx":
        raise UserError(
            f"{path} is an exported model and cannot be trained", "give its .safetensors checkpoint, or omit --model"
        )
    checkpoint = load_checkpoint(path)
    preset = checkpoint.network.config.preset
    if preset != "edge":
        raise UserError(f"{path} has preset {preset}, and train.adapt needs edge", f"use train.fit init={path}")
    return checkpoint


def _write_model(checkpoint: "Checkpoint", samples: "Sequence[Sample]", output: Path) -> None:
    """Export `checkpoint` to `output`, with INT8 ranges that are calibrated on `samples`."""
    from calib.calibration import calibrate_model
    from export.to_onnx import export_model
    from runtime.common.images import read_image
    from train.checkpoint import save_checkpoint
    from train.data.datasets import sample_evenly

    calibration_samples = sample_evenly(samples, _INT8_CALIBRATION_FRAMES)
    frames = [read_image(sample.image_path, checkpoint.network.max_side) for sample in calibration_samples]
    with tempfile.TemporaryDirectory() as directory:
        checkpoint_file, exported_file = Path(directory, "site.safetensors"), Path(directory, "site.onnx")
        save_checkpoint(checkpoint_file, checkpoint)
        export_model(checkpoint_file, exported_file)
        calibrate_model(exported_file, frames, output)
    log.info("Wrote %s; count with it: python -m runtime.stream --model %s --camera ...", output, output)


def main() -> None:
    parser = cli.CommandParser("train.adapt", __doc__, "--data frames -o site.onnx")
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="DIR", help="frames with labels, or with a spreadsheet of counts")
    add("-o", "--output", type=Path, default=Path("site.onnx"), metavar="FILE", help="default: %(default)s")
    add("--model", type=Path, metavar="CHECKPOINT", help="the checkpoint to fine-tune (default: edge)")
    add("--frames", type=cli.parse_positive_int, metavar="N", help="use at most this many frames, evenly spaced")
    add("--steps", type=cli.parse_positive_int, metavar="N", help="the number of training steps")
    add("--json", action="store_true", help="print the result as one JSON line")
    add_label_arguments(parser)
    add("overrides", nargs="*", metavar="key=value", help="override a setting of the recipe")
    args = parser.parse_intermixed_args()

    from train.recipe import add_step_overrides

    overrides = add_step_overrides(args.overrides, args.steps) + create_label_overrides(args)
    logging.getLogger("export").setLevel(logging.WARNING)  # its INFO message would name a temporary file
    result = adapt_model(args.data, args.output, args.model, args.frames, overrides)
    print(json.dumps(asdict(result)) if args.json else result)


if __name__ == "__main__":
    cli.run_command(main)
