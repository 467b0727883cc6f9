"""The part of each still image that is counted, as the --region and --mask options define it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter, ValidationError

from runtime.common.errors import UserError
from runtime.config.cameras import CameraConfig, MaskConfig
from runtime.config.geometry import FULL_FRAME_POLYGON, SAMPLE_GRID, Vertices, rasterize_complement
from runtime.config.values import Polygon
from runtime.pipeline.zones import ZoneWeights

if TYPE_CHECKING:
    from runtime.counting.predictor import Result

_POLYGON_ADAPTER = TypeAdapter(Polygon)
_NUMBER = r"-?(?:\d+\.?\d*|\.\d+)"
_VERTICES_PATTERN = re.compile(rf"{_NUMBER},{_NUMBER}(?:[ ,]{_NUMBER},{_NUMBER})+")


@dataclass(frozen=True)
class PhotoRegion:
    """The `polygon` to count, which is the entire image if None, and the `masks` to exclude from it."""

    polygon: Vertices | None = None
    masks: tuple[Vertices, ...] = ()

    @property
    def outlines(self) -> list[Vertices]:
        return [*filter(None, [self.polygon]), *self.masks]

    @property
    def excluded_polygons(self) -> list[Vertices]:
        """The masks and the exterior of `polygon`, which is the frame with a hole under the even-odd fill rule."""
        if not self.polygon:
            return list(self.masks)
        return [*self.masks, [*FULL_FRAME_POLYGON, FULL_FRAME_POLYGON[0], *self.polygon, self.polygon[0]]]

    def apply_masks(self, result: "Result") -> "Result":
        """Return `result` without the density outside this region."""
        if not self.outlines:
            return result
        masks = {str(index): MaskConfig.model_construct(polygon=p) for index, p in enumerate(self.excluded_polygons)}
        camera = CameraConfig.model_construct(ignore=masks)
        return ZoneWeights(camera, result.density.shape, result.extent_wh).apply_masks(result)


def assign_regions(paths: Sequence[Path], regions: Sequence[str], masks: Sequence[str]) -> dict[Path, PhotoRegion]:
    """Return the region of each of `paths`, given the values of --region and of --mask.

    An image's own region replaces the region of all images, and its own masks are added to the masks of all images.
    """
    regions_by_path, masks_by_path = (
        _parse_polygons("--region", regions, paths),
        _parse_polygons("--mask", masks, paths),
    )
    assigned: dict[Path, PhotoRegion] = {}
    validated: set[PhotoRegion] = set()
    for path in paths:
        polygons = regions_by_path[path] or regions_by_path[None]
        if len(polygons) > 1:
            raise UserError(f"--region is given {len(polygons)} times for {path}", "give one, and exclude with --mask")
        region = PhotoRegion(polygons[0] if polygons else None, (*masks_by_path[None], *masks_by_path[path]))
        if region not in validated and not rasterize_complement(region.excluded_polygons, *[SAMPLE_GRID] * 2).any():
            raise UserError(f"--region and --mask leave no part of {path} to count", "change the polygons")
        validated.add(region)
        assigned[path] = region
    return assigned


def _parse_polygons(option: str, values: Sequence[str], paths: Sequence[Path]) -> dict[Path | None, list[Vertices]]:
    """Parse `values` of the form [IMAGE=]VERTICES. The key None holds the polygons that apply to all of `paths`."""
    polygons: dict[Path | None, list[Vertices]] = defaultdict(list)
    for value in values:
        name, _, vertices_text = value.rpartition("=")
        polygons[_find_named_image(option, name, paths) if name else None].append(_parse_polygon(option, vertices_text))
    return polygons


def _find_named_image(option: str, name: str, paths: Sequence[Path]) -> Path:
    """Return the one of `paths` that is `name` or ends with it."""
    parts = Path(name).parts
    matches = [path for path in paths if path.parts == parts]
    matches = matches or [path for path in paths if path.absolute().parts[-len(parts) :] == parts]
    if len(matches) != 1:
        raise UserError(
            f"{option} names {name}, which matches {len(matches)} of the images, expected 1",
            f"give the image's path, such as {(matches or paths)[0]}",
        )
    return matches[0]


def _parse_polygon(option: str, text: str) -> Vertices:
    """Parse "x,y x,y ...". Two vertices are the opposite corners of a rectangle."""
    normalized_text = re.sub(r" ?, ?", ",", " ".join(text.split()))
    if not _VERTICES_PATTERN.fullmatch(normalized_text):
        raise UserError(
            f"{option} expects two or more x,y vertices, got {text!r}", 'write the lower half as "0,0.5 1,1"'
        )
    numbers = [float(number) for number in re.split("[ ,]", normalized_text)]
    if len(numbers) == 4:
        x0, y0, x1, y1 = numbers
        numbers = [x0, y0, x1, y0, x1, y1, x0, y1]
    try:
        return tuple(_POLYGON_ADAPTER.validate_python(list(zip(numbers[::2], numbers[1::2], strict=True))))
    except ValidationError as error:
        raise UserError(f"{option} {text!r}: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
