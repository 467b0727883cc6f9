"""Evaluation of a model on one split of a dataset, with an optional report directory."""

import io
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from train.data.label_options import LabelOptions

if TYPE_CHECKING:
    from train.evaluation.scoring import EvaluationResult, Scorer


def evaluate_model(
    data: Path,
    model: Path | None = None,
    *,
    split: str | None = None,
    validation_share: float = 0.1,
    images: int | None = None,
    resize: str = "auto",
    max_side: int | None = None,
    precision: str | None = None,
    robustness: bool = False,
    report: Path | None = None,
    csv: Path | None = None,
    draw_labels: Path | None = None,
    label_options: LabelOptions | None = None,
    on_result: "Callable[[EvaluationResult], None] | None" = None,
) -> "EvaluationResult":
    """Count the images of one split and compare the counts with the labels.

    Args:
        data: The directory of one dataset.
        model: A checkpoint, model file, engine or shipped model's name. The default is `edge`.
        split: `train`, `val`, `test` or `all`. The default is `test` if it exists, else `val`, else `all`.
        validation_share: The fraction of the training images that form `val` in a dataset without that split.
        images: The maximum number of images, which are evenly spaced over the split.
        resize: The resize rule, which is a key of `RESIZE_DESCRIPTIONS`.
        max_side: The maximum long side of the inference resolution, in pixels.
        precision: The inference precision. The default is FP32, or an engine's precision.
        robustness: Whether to also count corrupted copies of the images.
        report: The directory for a scatter plot and the heat maps and labels of the images with the largest errors.
        csv: The CSV file to write, with a row for each image.
        draw_labels: The directory for a copy of each image with its labels drawn on it.
        label_options: The class that marks people, and what its boxes enclose.
        on_result: A callback that gets the result before the report is written, which fails without matplotlib.
    """
    from train.data.datasets import open_dataset, sample_evenly
    from train.evaluation.label_drawing import write_label_drawings
    from train.evaluation.scoring import EvaluationResult, count_samples, open_scorer

    if not 0 <= validation_share < 1:
        raise UserError(f"--validation-share is {validation_share}", "expected at least 0 and less than 1, such as 0.2")
    dataset = open_dataset(data, label_options)
    for option, path in (("--csv", csv), ("--draw-labels", draw_labels)):
        if path and path.resolve().is_relative_to(dataset.root.resolve()):
            raise UserError(
                f"{option} {path} is inside the data set, where it would be read as labels or images",
                f"choose a path outside {dataset.root}",
            )
    if csv and csv.is_dir():
        raise UserError(f"--csv {csv} is a directory", "give a file name, such as counts.csv")
    split = split or dataset.scoring_split
    all_samples = dataset.load_samples(split, validation_share)
    if not all_samples:
        raise UserError(f"the {split} split of {data} is empty", "raise --validation-share")
    samples = sample_evenly(all_samples, images)
    split_description = split
    if len(samples) < len(all_samples):
        split_description += f" ({len(samples)} of its {len(all_samples)} images)"
    if draw_labels:
        write_label_drawings(samples, dataset.root, draw_labels)
    with open_scorer(model, samples, resize, max_side, precision) as scorer:
        counts = count_samples(scorer, samples)
        result = EvaluationResult(str(data), split_description, scorer.resize_description, samples, counts)
        if robustness:
            from train.evaluation.robustness import create_robustness_report

            image_paths = [sample.image_path for sample in samples]
            table = create_robustness_report(lambda frame: scorer.count_frame(frame).count, image_paths)
            result = replace(result, robustness=table)
        if on_result:
            on_result(result)
        if csv:
            write_atomically(csv, result.to_csv().encode(errors="surrogateescape"))
        if report:
            _write_scatter_plot(result, report / "scatter.png")
            _write_worst_heat_maps(result, scorer, report)
    return result


def _write_scatter_plot(result: "EvaluationResult", path: Path) -> None:
    from matplotlib.figure import Figure

    true_counts = [sample.count for sample in result.samples]
    limits = (0, 1.05 * max(1, *true_counts, *result.counts))
    figure = Figure((6, 6), layout="constrained")
    axes = figure.add_subplot(xlabel="Labelled", ylabel="Counted", xlim=limits, ylim=limits)
    axes.set_title(f"{result.metrics}\nsplit {result.split}, at {result.resize}", fontsize=8, wrap=True)
    axes.plot(limits, limits, color="grey", linewidth=1)
    axes.scatter(true_counts, result.counts, s=14, alpha=0.7, clip_on=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    write_atomically(path, buffer.getvalue())


def _write_worst_heat_maps(result: "EvaluationResult", scorer: "Scorer", directory: Path) -> None:
    from runtime.common.images import write_image
    from runtime.counting.visualization import draw_heat_map
    from train.evaluation.label_drawing import draw_sample_labels

    for rank, (sample, _) in enumerate(result.list_worst_predictions(), 1):
        frame = sample.load_image(scorer.max_side)
        write_image(directory / f"worst-{rank}.jpg", draw_heat_map(frame, scorer.count_frame(frame)))
        write_image(directory / f"worst-{rank}-labels.jpg", draw_sample_labels(sample))
