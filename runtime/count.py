"""Count the people in still images, by default with large, the most accurate model."""

from __future__ import annotations

import argparse
import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.common.cli import CommandParser, run_command
from runtime.common.files import write_atomically
from runtime.common.quality_flags import get_codes, get_messages, serialize_flags
from runtime.common.rounding import format_rounded_count

if TYPE_CHECKING:
    from runtime.counting.counter import Result
    from runtime.pipeline.photos import PhotoSet

log = logging.getLogger(__name__)

_CSV_COLUMNS = ("source", "count", "low", "high", "summary", "doubts", "doubt_codes", "error")


def assign_heat_map_paths(image_paths: Sequence[Path], output_directory: Path) -> dict[Path, Path]:
    """Map each of `image_paths` to NAME.heat.jpg in `output_directory`.

    A number is appended to NAME if the path would collide with another heat map or with an input image.
    """
    from runtime.pipeline.photos import HEAT_MAP_SUFFIX

    reserved_keys = {_normalize_path(path) for path in image_paths}
    last_number_by_stem: dict[str, int] = {}
    heat_map_paths = {}
    for image_path in image_paths:
        stem = image_path.stem
        output_path = output_directory / f"{stem}{HEAT_MAP_SUFFIX}"
        while _normalize_path(output_path) in reserved_keys:
            last_number_by_stem[stem] = last_number_by_stem.get(stem, 1) + 1
            output_path = output_directory / f"{stem}-{last_number_by_stem[stem]}{HEAT_MAP_SUFFIX}"
        reserved_keys.add(_normalize_path(output_path))
        heat_map_paths[image_path] = output_path
    return heat_map_paths


def _normalize_path(path: Path) -> str:
    """Return a key under which paths are equal if they can be the same file on a case-insensitive file system."""
    return str(path.resolve()).lower()


def _format_json(path: Path, result: Result, include_heads: bool) -> str:
    record = {
        "source": str(path),
        "count": round(result.count, 2),
        "interval": result.interval,
        **serialize_flags(result.quality_flags),
    }
    return json.dumps(record | {"heads": result.heads} if include_heads else record)


def _format_text(path: Path, result: Result) -> str:
    from runtime.common.interval import format_interval

    interval_text = f"  ({format_interval(result.interval)})" if result.interval else ""
    flags_text = "".join(f"  (doubt: {message})" for message in result.doubts)
    return f"{result.count:8.1f}  {path}{interval_text}{flags_text}"


def write_csv(path: Path, photo_set: PhotoSet) -> None:
    """Write a row for each image of `photo_set` to `path`, and a last row whose `source` is "total"."""
    from runtime.pipeline.photos import PhotoCount
    from runtime.storage.csv_format import format_csv

    total = PhotoCount(
        Path("total"), photo_set.total_count, photo_set.total_interval, photo_set.quality_flags, photo_set.total_error
    )
    rows = [
        (
            str(photo.path),
            None if photo.count is None else round(photo.count, 2),
            *(photo.interval or (None, None)),
            None if photo.count is None else format_rounded_count(photo.count, photo.interval),
            " | ".join(get_messages(photo.quality_flags)),
            " ".join(get_codes(photo.quality_flags)),
            photo.error,
        )
        for photo in (*photo_set.photos, total)
    ]
    write_atomically(path, format_csv([_CSV_COLUMNS, *rows]).encode(errors="backslashreplace"))


def _parse_arguments() -> argparse.Namespace:
    parser = CommandParser("runtime.count", __doc__, "photos/ --heatmap maps/")
    parser.add_argument("paths", type=Path, nargs="+", metavar="FILE_OR_DIRECTORY")
    parser.add_counter_options()
    parser.add_argument("--json", action="store_true", help="print one JSON object per line")
    parser.add_argument("--heads", action="store_true", help="with --json: add each head's x and y in pixels")
    parser.add_argument("--heatmap", type=Path, metavar="DIR", help="write each image to DIR with its density overlaid")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write a row for each image, and their total")
    parser.add_region_options()
    args = parser.parse_intermixed_args()
    if args.csv and args.csv.suffix.lower() != ".csv":  # Otherwise "--csv *.jpg" would overwrite the first image.
        parser.error(f"--csv must name a .csv file, got {args.csv}")
    if args.heads and not args.json:
        parser.error("--heads needs --json")
    return args


def main() -> int:
    args = _parse_arguments()

    from tqdm import tqdm

    from runtime.common.images import write_image
    from runtime.counting.visualization import annotate_photo
    from runtime.pipeline.photo_regions import assign_regions
    from runtime.pipeline.photos import PhotoSet, count_photos, find_images, open_photo_counter

    image_paths, errors = find_images(args.paths)
    regions = assign_regions(image_paths, args.region, args.mask)
    heat_map_paths = assign_heat_map_paths(image_paths, args.heatmap) if args.heatmap else {}
    sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    photo_set = PhotoSet()
    with open_photo_counter(args) as counter:
        for path, error in errors.items():
            photo_set.add_error(path, error)
        for path, frame, result in count_photos(counter, regions, photo_set):
            tqdm.write(_format_json(path, result, args.heads) if args.json else _format_text(path, result))
            if heat_map_paths:
                write_image(heat_map_paths[path], annotate_photo(frame, result, regions[path].outlines))
    if args.csv:
        write_csv(args.csv, photo_set)
        log.info("Wrote %s: %s", args.csv, photo_set.describe_total())
    return 1 if photo_set.failed_count else 0


if __name__ == "__main__":
    run_command(main)
