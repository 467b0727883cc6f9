"""Counting of a set of still images, each within its own region and outside its own masks."""

import argparse
import logging
import mimetypes
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from tqdm import tqdm

from runtime.backends.model_file import MOST_ACCURATE_MODEL
from runtime.common.cli import format_error
from runtime.common.errors import UserError
from runtime.common.images import list_images, read_image, read_image_size
from runtime.common.interval import Interval, combine_intervals
from runtime.common.quality_flags import QualityFlag, deduplicate_flags
from runtime.common.rounding import format_rounded_count
from runtime.common.types import Frame
from runtime.counting.counter import Counter, Result
from runtime.pipeline.photo_regions import PhotoRegion

log = logging.getLogger(__name__)

PREFETCH_IMAGE_COUNT = 2
HEAT_MAP_SUFFIX = ".heat.jpg"


@dataclass(frozen=True)
class PhotoCount:
    """The figures of one image, or the `error` that prevented counting it. It retains no pixels or density map."""

    path: Path
    count: float | None = None
    interval: Interval | None = None
    quality_flags: Sequence[QualityFlag] = ()
    error: str | None = None


@dataclass
class PhotoSet:
    """Accumulates the figures of each image, and derives their total."""

    photos: list[PhotoCount] = field(default_factory=list)

    @property
    def failed_count(self) -> int:
        return sum(photo.count is None for photo in self.photos)

    @property
    def total_count(self) -> float | None:
        """The sum of the counts, or None if an image could not be counted."""
        return None if self.failed_count else sum(photo.count or 0 for photo in self.photos)

    @property
    def total_interval(self) -> Interval | None:
        """The interval of `total_count`, or None unless every image has an interval."""
        intervals = [photo.interval for photo in self.photos if photo.interval]
        return combine_intervals(intervals, self.total_count or 0) if len(intervals) == len(self.photos) else None

    @property
    def total_error(self) -> str | None:
        """The reason why `total_count` is None."""
        return f"{self.failed_count} of {len(self.photos)} inputs could not be counted" if self.failed_count else None

    @property
    def quality_flags(self) -> tuple[QualityFlag, ...]:
        """One flag for each code that any image has."""
        return deduplicate_flags(flag for photo in self.photos for flag in photo.quality_flags)

    def describe_total(self) -> str:
        """Return the total as one line for the log."""
        if self.total_count is None:
            return f"no total, because {self.total_error}"
        suffix = "; some counts are in doubt" if self.quality_flags else ""
        total_text = format_rounded_count(self.total_count, self.total_interval)
        return f"{total_text} in total, if nobody is in two images{suffix}"

    def add_error(self, path: Path, error: UserError) -> None:
        """Record that `path` could not be counted, and print `error`."""
        self.photos.append(PhotoCount(path, error=format_error(error)))
        tqdm.write(f"error: {format_error(error)}", sys.stderr)


def find_images(paths: Sequence[Path]) -> tuple[list[Path], dict[Path, UserError]]:
    """Return each image in or under `paths` once, except heat maps, and the error of each video or empty directory.

    The first error is raised if there is no image.
    """
    image_paths: dict[Path, Path] = {}
    errors = {}
    for path in paths:
        entries = [path]
        if (mimetypes.guess_type(path)[0] or "").startswith("video/"):
            errors[path] = UserError(f"{path} is a video", "count it with python -m runtime.stream --camera FILE")
            continue
        if path.is_dir():
            entries = [entry for entry in list_images(path, recursive=True) if not _is_heat_map(entry)]
        if not entries:
            errors[path] = UserError(f"{path} contains no images", "pass a directory of JPEG, HEIC or PNG files")
        for entry in entries:
            image_paths.setdefault(entry.absolute(), entry)
    if not image_paths:
        raise next(iter(errors.values()))
    return list(image_paths.values()), errors


def _is_heat_map(path: Path) -> bool:
    return path.name.lower().endswith(HEAT_MAP_SUFFIX)


def get_photo_model(args: argparse.Namespace) -> Path | str:
    """Return --model, or by default the most accurate model that supports --precision."""
    return args.model or ("edge" if args.precision == "int8" else MOST_ACCURATE_MODEL)


def open_photo_counter(args: argparse.Namespace) -> Counter:
    """Open the counter that the options of `CommandParser.add_counter_options` select, and log its backend."""
    model = get_photo_model(args)
    counter = Counter(model, args.precision or "auto", args.max_side)
    log.info("%s", counter.description)
    if model == MOST_ACCURATE_MODEL:
        log.info("Counting with %s, the most accurate model; --model edge is many times faster", model)
    return counter


def count_photos(
    counter: Counter, regions: Mapping[Path, PhotoRegion], photo_set: PhotoSet
) -> Iterator[tuple[Path, Frame, Result]]:
    """Count each image in `regions`, add its figures or its error to `photo_set`, and yield those that were counted.

    The next images are decoded in the background.
    """
    paths = list(regions)
    with ThreadPoolExecutor(PREFETCH_IMAGE_COUNT) as pool:
        pending_reads: deque[Future[Frame]] = deque()
        for index, path in enumerate(tqdm(paths, delay=2, leave=False, disable=None)):
            prefetch_paths = paths[index + len(pending_reads) : index + 1 + PREFETCH_IMAGE_COUNT]
            pending_reads.extend(pool.submit(read_image, next_path, counter.max_side) for next_path in prefetch_paths)
            try:
                frame = pending_reads.popleft().result()
                # The frame may have been decoded at a reduced size, but head positions refer to the original size.
                result = regions[path].apply_masks(replace(counter.count(frame), image_wh=read_image_size(path)))
            except UserError as error:
                photo_set.add_error(path, error)
                continue
            photo_set.photos.append(PhotoCount(path, result.count, result.interval, result.quality_flags))
            yield path, frame, result
