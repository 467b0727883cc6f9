"""Compare automatic resolution selection with fixed size limits, on large images built from labelled small ones.

Upscaled images simulate an HD camera close to its subjects. Mosaics simulate a 4K view of a wide, detailed scene.
"""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from runtime import Counter, read_image
from runtime.common.cli import CommandParser, parse_positive_int, run_command
from runtime.common.types import Frame
from train.data.datasets import find_datasets, select_dataset
from train.data.sample import Sample

MAX_SIDES_PX = (1024, 2048, 3840)


def generate_upscaled_images(samples: list[Sample], side_px: int) -> Iterator[tuple[Frame, float]]:
    """Yield each image resized so that its longer side is `side_px`, with its true count."""
    for sample in samples:
        frame = read_image(sample.image_path)
        scale = side_px / max(frame.shape)
        yield cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC), sample.count


def generate_mosaics(samples: list[Sample], grid_size: int) -> Iterator[tuple[Frame, float]]:
    """Yield mosaics of `grid_size` x `grid_size` images, each with its true count."""
    for start in range(0, len(samples) - grid_size**2 + 1, grid_size**2):
        group = samples[start : start + grid_size**2]
        frames = [read_image(sample.image_path) for sample in group]
        height, width = np.max([frame.shape[:2] for frame in frames], 0)
        mosaic = np.full((grid_size * height, grid_size * width, 3), 114, np.uint8)
        for index, frame in enumerate(frames):
            row, column = divmod(index, grid_size)
            top, left = row * height, column * width
            mosaic[top : top + frame.shape[0], left : left + frame.shape[1]] = frame
        yield mosaic, sum(sample.count for sample in group)


def generate_cases(
    data_directory: Path, split: str, mosaic_count: int
) -> Iterator[tuple[str, Iterator[tuple[Frame, float]]]]:
    """Yield the name and the labelled images of each test case. `mosaic_count` sets the number of images."""
    datasets = find_datasets(data_directory)

    def select_samples(name: str, count: int) -> list[Sample]:
        samples = select_dataset(datasets, name, data_directory).load_samples(split)
        return samples[:: max(1, len(samples) // count)][:count]

    for name, side_px in (("single", 1920), ("brt", 1280), ("brt", 1920), ("B", 1920), ("A", 1920), ("empty", 1920)):
        yield f"{name} enlarged to {side_px}", generate_upscaled_images(select_samples(name, 2 * mosaic_count), side_px)
    if any(dataset.name == "demo" for dataset in datasets):  # Written by benchmarks.label_clip.
        clip = select_dataset(datasets, "demo", data_directory).load_samples("all")
        yield from ((f"demo mosaic {grid_size}x{grid_size}", generate_mosaics(clip, grid_size)) for grid_size in (2, 4))
    for name, grid_size in (("A", 2), ("A", 3), ("B", 2), ("B", 3), ("brt", 3), ("empty", 3)):
        yield (
            f"{name} mosaic {grid_size}x{grid_size}",
            generate_mosaics(select_samples(name, mosaic_count * grid_size**2), grid_size),
        )


def main() -> None:
    parser = CommandParser("benchmarks.sizing", __doc__, "--data data")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--split", default="test")
    parser.add_argument(
        "--each", type=parse_positive_int, default=4, help="mosaics per case; upscaled cases get twice as many"
    )
    args = parser.parse_args()
    counter = Counter()
    columns = ["MAE", "People", *(f"Cap {cap}" for cap in MAX_SIDES_PX), "Chosen"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name, images in generate_cases(args.data, args.split, args.each):
        rows = []
        for frame, true_count in images:
            size_selectors = [*(counter.sizer((cap, cap)) for cap in MAX_SIDES_PX), counter.sizer()]
            rows.append(
                [true_count, *(abs(counter.count(frame, sizer).count - true_count) for sizer in size_selectors)]
            )
        print(f"| {name} | {' | '.join(f'{mean:.1f}' for mean in np.mean(rows, 0))} |", flush=True)


if __name__ == "__main__":
    run_command(main)
