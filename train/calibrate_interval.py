"""Calibrate a model's count intervals on labelled images that it did not train on."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.common import cli
from runtime.common.errors import UserError
from train.data.label_options import LabelOptions, add_label_arguments, parse_label_arguments

if TYPE_CHECKING:
    from runtime.common.interval import IntervalCalibration
    from train.data.sample import Sample
    from train.evaluation.intervals import IntervalRecord

log = logging.getLogger(__name__)

_MODEL_SUFFIX = ".onnx"
_CHECKPOINT_SUFFIX = ".safetensors"


def calibrate_interval(
    data_directories: Sequence[Path],
    model: Path | None,
    output: Path,
    split: str | None = None,
    max_images: int | None = None,
    label_options: LabelOptions | None = None,
) -> "IntervalCalibration":
    """Count the sets in `data_directories`, and write `model` to `output` with a calibration fitted to the errors.

    Args:
        data_directories: The labelled datasets, which get equal weight.
        model: A model file, a checkpoint or a shipped model's name.
        output: The file to write, in the same format as `model`.
        split: The split to use. The default is each dataset's val split, else its test split, else all of its images.
        max_images: The maximum number of images per dataset.
        label_options: The class that marks people, and what its boxes enclose.
    """
    from runtime.backends.model_file import resolve_model_path
    from train.evaluation.intervals import fit_interval_calibration

    model = resolve_model_path(model)
    _check_paths(model, output)
    samples_by_set = dict(_load_samples(directory, split, max_images, label_options) for directory in data_directories)
    if len(samples_by_set) < len(data_directories):
        raise UserError("two --data directories have the same set name", "rename one, or give it only once")
    calibration = fit_interval_calibration(_collect_records(model, samples_by_set))
    store_interval_calibration(model, calibration, output)
    return calibration


def store_interval_calibration(model: Path, calibration: "IntervalCalibration", output: Path) -> None:
    """Write the model file or checkpoint `model` to `output` with `calibration`. The two paths may be the same."""
    _check_paths(model, output)
    update = {"interval_calibration": calibration}
    if model.suffix.lower() == _CHECKPOINT_SUFFIX:
        from train.checkpoint import load_checkpoint, save_checkpoint

        checkpoint = load_checkpoint(model)
        save_checkpoint(output, replace(checkpoint, provenance=checkpoint.provenance.model_copy(update=update)))
    else:
        from calib.model_file import write_model
        from runtime.backends.model_file import ModelFile

        write_model(output, model.read_bytes(), ModelFile.load(model).info.model_copy(update=update))


def _check_paths(model: Path, output: Path) -> None:
    suffix = model.suffix.lower()
    if suffix not in (_MODEL_SUFFIX, _CHECKPOINT_SUFFIX) or not model.is_file():
        raise UserError(
            f"{model} is not an existing {_MODEL_SUFFIX} or {_CHECKPOINT_SUFFIX} file",
            "give --model a model file or a checkpoint",
        )
    if output.suffix.lower() != suffix:
        raise UserError(f"{output} must have the same format as {model}", f"give -o a name that ends in {suffix}")


def _load_samples(
    directory: Path, split: str | None, max_images: int | None, label_options: LabelOptions | None
) -> "tuple[str, Sequence[Sample]]":
    """Return the dataset's name and samples. Unreviewed model labels are excluded, because they are not true counts."""
    from train.data.datasets import open_dataset, sample_evenly

    dataset = open_dataset(directory, label_options)
    split = split or ("val" if "val" in dataset.split_paths else dataset.scoring_split)
    samples = sample_evenly(
        [sample for sample in dataset.load_samples(split) if not sample.is_model_labelled], max_images
    )
    if not samples:
        raise UserError(f"the {split} split of {directory} has no checked labels", "label or correct its images")
    log.info("Calibrating on %d images with checked labels from %s, split %s", len(samples), directory, split)
    return dataset.name, samples


def _collect_records(model: Path, samples_by_set: "dict[str, Sequence[Sample]]") -> "list[IntervalRecord]":
    from train.evaluation.intervals import IntervalRecord
    from train.evaluation.scoring import open_scorer
    from train.progress import track_progress

    with open_scorer(model, samples=[], resize="auto", max_side=None, precision=None) as scorer:
        return [
            IntervalRecord.from_result(set_name, sample.count, scorer.count_sample(sample))
            for set_name, samples in samples_by_set.items()
            for sample in track_progress(samples, set_name, "image", leave=False)
        ]


def main() -> None:
    parser = cli.CommandParser(
        "train.calibrate_interval", __doc__, "--data held-out --model model.onnx -o calibrated.onnx"
    )
    add = parser.add_argument
    add("--data", type=Path, nargs="+", required=True, metavar="DIR", help="labelled sets, which get equal weight")
    add("--model", type=Path, metavar="FILE", help="edge (default), large, a model file or a checkpoint")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the calibrated copy, in the same format")
    add("--split", choices=("train", "val", "test", "all"), help="default: val, else test, else all")
    add("--images", type=cli.parse_positive_int, metavar="N", help="use at most this many images of each set")
    add_label_arguments(parser)
    args = parser.parse_args()
    calibration = calibrate_interval(
        args.data, args.model, args.output, args.split, args.images, parse_label_arguments(args)
    )
    log.info("Wrote %s, with intervals calibrated on %d images", args.output, calibration.image_count)


if __name__ == "__main__":
    cli.run_command(main)
