"""Generation of images with small, isolated people, who are segmented from COCO images and pasted on empty scenes.

Crowd data sets have few isolated pedestrians, so a network trained only on them misses such people.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from pydantic import BaseModel, ValidationError

from runtime.common.errors import UserError
from runtime.common.types import Frame
from train.data.backgrounds import IMAGE_SIDE_PX, sample_background, sample_log_uniform, scale_image
from train.data.sample import Sample

MIN_CONTRAST_LEVELS = 28  # the mean absolute difference between a sprite and the pixels that it covers
MAX_SPRITE_HEAD_PX = 40  # sprites with larger heads are downscaled when they are extracted
_PERSON_CATEGORY_ID = 1


@dataclass(frozen=True)
class PersonSprite:
    """A segmented person, with the position and size of the head in pixels."""

    bgra: np.ndarray  # float32, with alpha in 0..1
    head_xy: np.ndarray
    head_px: float


class _CocoAnnotation(BaseModel):
    image_id: int
    category_id: int
    segmentation: list[list[float]] | dict[str, Any]  # polygons, or the run-length encoding of a crowd


class _CocoFile(BaseModel):
    annotations: list[_CocoAnnotation]


def extract_person_sprites(samples: list[Sample], annotation_path: Path) -> list[PersonSprite]:
    """Segment the upright people in the single-person `samples`, using the COCO masks in `annotation_path`."""
    polygons_by_image_id = _read_person_polygons(annotation_path)
    sprites = []
    for sample in samples:
        polygons = polygons_by_image_id.get(sample.image_path.stem.lstrip("0"))
        if polygons is None:
            raise UserError(
                f"{annotation_path} has no person mask for {sample.image_path.name}",
                "give the annotations of the COCO split that this image is from",
            )
        if sample.heads is None or len(sample.heads) != 1 or not sample.heads[0, 2]:
            raise UserError(f"{sample.image_path} does not have exactly one head with a head_px", "correct its label")
        image = sample.load_image()
        mask = np.zeros(image.shape[:2], np.uint8)
        for polygon in polygons:
            cv2.fillPoly(mask, [np.reshape(polygon, (-1, 2)).round().astype(np.int32)], (1,))
        left, top, width, height = cv2.boundingRect(mask)
        head_xy = sample.heads[0, :2] - (left, top)
        head_px = float(sample.heads[0, 2])
        is_upright = height > 2.2 * head_px and height > 0.9 * width and head_xy[1] < 0.35 * height
        if is_upright and height > 60:
            bgra = np.dstack([image, mask])[top : top + height, left : left + width].astype(np.float32)
            scale = min(1, MAX_SPRITE_HEAD_PX / head_px)
            sprites.append(PersonSprite(scale_image(bgra, scale, scale), head_xy * scale, head_px * scale))
    if not sprites:
        raise UserError(
            f"none of the {len(samples)} images shows an upright person",
            "put single-person COCO images in single/train",
        )
    return sprites


def generate_pasted_image(
    rng: Generator, people: list[PersonSprite], backgrounds: list[Path]
) -> tuple[Frame, dict[str, list]]:
    """Return a background with `people` pasted on it, larger toward the bottom, and the content of its label file."""
    image = sample_background(rng, backgrounds, sample_log_uniform(rng, 0.8, 3)).astype(np.float32)
    head_px = sample_log_uniform(rng, 6, 26)
    person_count = min(int(sample_log_uniform(rng, 2, 30)), int((IMAGE_SIDE_PX / head_px) ** 2 / 30))
    for _ in range(rng.integers(8)):  # distractors prevent the network from detecting people by their pasted edges
        distractor = _create_distractor(rng, sample_background(rng, backgrounds, 1), head_px)
        _blend_sprite(image, distractor, rng.integers(0, IMAGE_SIDE_PX, 2))
    positions = _sample_head_positions(rng, person_count, head_px)
    perspective_scales = 1 + rng.uniform(0, 0.7) * (positions[:, 1] / IMAGE_SIDE_PX - 0.5)
    head_sizes = head_px * perspective_scales * rng.uniform(0.9, 1.1, len(positions))
    foreshortening = rng.uniform(0.75, 1.05)  # people appear shorter to a camera that is tilted down
    label: dict[str, list] = {"points": [], "head_px": []}
    for position, head_size in zip(positions, head_sizes, strict=True):
        candidates = (people[index] for index in rng.integers(len(people), size=rng.integers(1, 5)))
        person = max(candidates, key=lambda sprite: len(sprite.bgra) / sprite.bgra.shape[1])  # prefer standing poses
        scale_xy = head_size / person.head_px * np.array([rng.uniform(0.8, 1.05), foreshortening])
        bgra = scale_image(_recolour_sprite(rng, person), *scale_xy)
        head_xy = person.head_xy * scale_xy
        if rng.random() < 0.5:
            bgra = bgra[:, ::-1]
            head_xy[0] = bgra.shape[1] - head_xy[0]
        if _blend_sprite(image, bgra, (position - head_xy).round().astype(int)):
            label["points"].append(position.tolist())
            label["head_px"].append(float(head_size))
    return cv2.GaussianBlur(image, (0, 0), rng.uniform(0.2, 0.8)).clip(0, 255).astype(np.uint8), label


def _read_person_polygons(annotation_path: Path) -> dict[str, list[list[float]]]:
    """Return the polygons of one person in each image, by image ID."""
    try:
        annotations = _CocoFile.model_validate_json(annotation_path.read_text("utf-8-sig", "replace")).annotations
    except ValidationError as error:
        raise UserError(
            f"{annotation_path} is not a COCO file with masks ({error.errors()[0]['msg']})",
            "give person_keypoints_val2017.json or instances_val2017.json",
        ) from None
    return {
        str(annotation.image_id): annotation.segmentation
        for annotation in annotations
        if annotation.category_id == _PERSON_CATEGORY_ID and isinstance(annotation.segmentation, list)
    }


def _sample_head_positions(rng: Generator, max_count: int, head_px: float) -> np.ndarray:
    """Return up to `max_count` (x, y) positions, sorted by y. About a quarter are placed next to another person."""
    positions = rng.uniform(0, IMAGE_SIDE_PX, (max_count, 2))
    for index in np.flatnonzero(rng.random(max_count) < 0.25):
        offset_xy = np.array([rng.choice([-1, 1]) * rng.uniform(1.2, 3), rng.normal()])
        positions[index] = positions[index - 1] + head_px * offset_xy
    positions = positions[((positions >= 0) & (positions < IMAGE_SIDE_PX)).all(1)]
    return positions[positions[:, 1].argsort()]


def _recolour_sprite(rng: Generator, person: PersonSprite) -> np.ndarray:
    """Randomise the colours of `person`, mostly darker, because COCO has few coats, hoods and backs of heads."""
    bgra = person.bgra.copy()
    neck_row = round(person.head_xy[1] + 0.5 * person.head_px)
    if rng.random() < 0.5:
        bgra[neck_row:, :, :3] = bgra[neck_row:, :, rng.permutation(3)]
    for region, probability in ((bgra[neck_row:], 0.55), (bgra[:neck_row], 0.35)):
        if rng.random() < probability:
            region[..., :3] *= rng.uniform(0.15, 0.7)
    bgra[..., :3] *= rng.uniform(0.7, 1.2)
    return bgra


def _create_distractor(rng: Generator, background: Frame, head_px: float) -> np.ndarray:
    """Return a BGRA sprite that is a random convex polygon of `background`, about the size of a person."""
    width, height = (int(min(IMAGE_SIDE_PX, head_px * rng.uniform(1, max_heads))) for max_heads in (4, 7))
    alpha = np.zeros((height, width), np.float32)
    cv2.fillConvexPoly(alpha, cv2.convexHull(rng.integers(0, (width, height), (7, 2)).astype(np.int32)), (1,))
    return np.dstack([background[-height:, -width:] * rng.uniform(0.15, 1.2), alpha])


def _blend_sprite(image: np.ndarray, bgra: np.ndarray, corner_xy: np.ndarray) -> bool:
    """Alpha-blend `bgra` into `image` if its contrast exceeds `MIN_CONTRAST_LEVELS`, and return whether it does."""
    left, top = corner_xy
    window = image[max(top, 0) : max(top + bgra.shape[0], 0), max(left, 0) : max(left + bgra.shape[1], 0)]
    bgra = bgra[max(-top, 0) :, max(-left, 0) :][: window.shape[0], : window.shape[1]]
    difference = bgra[..., 3:] * (bgra[..., :3] - window)
    is_visible = bool(np.abs(difference).sum() > 3 * MIN_CONTRAST_LEVELS * bgra[..., 3].sum())
    if is_visible:
        window += difference
    return is_visible
