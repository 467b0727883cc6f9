"""The training examples of the scene model."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from runtime.common.images import read_image
from runtime.common.types import Frame
from runtime.counting.scene_model import COUNT_OFFSET_PEOPLE, create_thumbnail
from train.data.augmentations import AugmentationConfig, create_views
from train.data.sample import Sample

_AUGMENTATIONS = AugmentationConfig(grey=0.6, colour=0.5, dim=0.08, noise=0.1, blocks=0.2, blur=0.1, shade=0.05)
_DECODE_SIDE_PX = 512
_CROP_ASPECT_RANGE = (0.55, 1.8)


class SceneSource(NamedTuple):
    """How one data set contributes examples.

    Attributes:
        max_images: The maximum number of training images to use.
        is_aerial: Whether the whole images are distant views from above.
        close_up_count: The number of random crops of each image, which are labelled as not aerial. Without them, the
            model confuses a steep, close camera with a drone.
        close_up_scale: The range of a crop's size, as a fraction of the image's side.
    """

    max_images: int
    is_aerial: bool = False
    close_up_count: int = 0
    close_up_scale: tuple[float, float] = (0.35, 0.7)


SCENE_SOURCES = {
    "overhead": SceneSource(200, is_aerial=True),
    "drones": SceneSource(500, is_aerial=True, close_up_count=3, close_up_scale=(0.12, 0.28)),
    "jhu": SceneSource(1200),
    "B": SceneSource(300, close_up_count=1),
    "pedestrians": SceneSource(300, close_up_count=1),
    "lectures": SceneSource(60, close_up_count=1),
    "empty": SceneSource(300, close_up_count=1),
    "helmets": SceneSource(100),
    "single": SceneSource(150),
    "rooms": SceneSource(100),
    "things": SceneSource(80),
    "patterns": SceneSource(200),
}


class SceneExample(NamedTuple):
    """A thumbnail and its targets, which are in the order of the model's outputs. An unknown target is NaN."""

    thumbnail: Frame
    targets: tuple[float, float]


def generate_examples(sample: Sample, source: SceneSource, rng: Generator) -> Iterator[SceneExample]:
    """Yield the image of `sample`, a mirrored and augmented copy, and the close-ups that `source` specifies."""
    # `Sample.load_image` would add grey boxes, from which the model could recognise the data set.
    image = read_image(sample.image_path, None if source.close_up_count else _DECODE_SIDE_PX)
    thumbnail = create_thumbnail(image)
    # The people in an aerial thumbnail are invisible, so their number cannot be learned.
    targets = (1.0, math.nan) if source.is_aerial else (0.0, math.log(sample.count + COUNT_OFFSET_PEOPLE))
    yield SceneExample(thumbnail, targets)
    yield SceneExample(_augment_image(np.ascontiguousarray(thumbnail[:, ::-1]), rng), targets)
    for _ in range(source.close_up_count):
        close_up = create_thumbnail(_crop_close_up(image, rng.uniform(*source.close_up_scale), rng))
        yield SceneExample(_augment_image(close_up, rng), (0.0, math.nan))


def _augment_image(image: Frame, rng: Generator) -> Frame:
    return create_views(image, _AUGMENTATIONS, rng)[1]


def _crop_close_up(image: Frame, scale: float, rng: Generator) -> Frame:
    """Return a random crop with about `scale` squared of the area. It favours low rows, which are nearer the camera."""
    height, width = image.shape[:2]
    crop_area_px = scale**2 * height * width
    aspect = math.exp(rng.uniform(*np.log(_CROP_ASPECT_RANGE)))
    crop_height = min(height, math.ceil(math.sqrt(crop_area_px / aspect)))
    crop_width = min(width, math.ceil(math.sqrt(crop_area_px * aspect)))
    top = rng.integers((height - crop_height) // 2, height - crop_height + 1)
    left = rng.integers(width - crop_width + 1)
    return image[top : top + crop_height, left : left + crop_width]
