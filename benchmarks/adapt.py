"""Measure train.adapt: the error on an unseen camera and on dense crowds before and after, and the run time."""

import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from runtime.common import cli
from train.adapt import adapt_model
from train.data.datasets import find_datasets, sample_evenly, select_dataset
from train.data.sample import Sample
from train.evaluation.evaluator import evaluate_model
from train.grab import grab_frames

TRAINING_FRAME_COUNT = 20


def write_training_directory(samples: Sequence[Sample], directory: Path, labels: str) -> Path:
    """Copy `samples` into `directory` with labels of the kind `labels`, and return the input for train.adapt."""
    for sample in samples:
        shutil.copy(sample.image_path, directory)
        if labels == "points":
            shutil.copy(sample.image_path.with_suffix(".json"), directory)
    if labels == "counts":
        (directory / "counts.csv").write_text(
            "".join(f"{sample.image_path.name},{sample.count}\n" for sample in samples)
        )
    return grab_frames(str(directory), directory / "marked")[0].parent if labels == "none" else directory


def main() -> None:
    parser = cli.CommandParser("benchmarks.adapt", __doc__, "--data datasets")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="contains brt and ShanghaiTech A")
    parser.add_argument(
        "--labels",
        choices=("points", "counts", "none"),
        default="points",
        help="none uses the points that large predicts",
    )
    parser.add_argument("--split", choices=("val", "test"), default="test", help="use val while tuning the method")
    parser.add_argument(
        "--images", type=cli.parse_positive_int, default=60, help="images to score from each data set (default: 60)"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_intermixed_args()
    camera_dataset, dense_dataset = (select_dataset(find_datasets(args.data), name, args.data) for name in ("brt", "A"))
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_path = Path(temporary_directory, "site.onnx")
        samples = sample_evenly(camera_dataset.load_samples("train"), TRAINING_FRAME_COUNT)
        directory = write_training_directory(samples, Path(temporary_directory), args.labels)
        wall_start_s = time.perf_counter()
        cpu_start_s = time.process_time()
        print(adapt_model(directory, model_path, overrides=args.overrides))
        print(f"{time.perf_counter() - wall_start_s:.0f} s; {time.process_time() - cpu_start_s:.0f} s of CPU time")
        for dataset in (camera_dataset, dense_dataset):
            before, after = (
                evaluate_model(dataset.root, model, split=args.split, images=args.images)
                for model in (None, model_path)
            )
            print(f"{dataset.name} {before.split}, at {before.resize}\n  was {before.metrics}\n  now {after.metrics}")


if __name__ == "__main__":
    cli.run_command(main)
