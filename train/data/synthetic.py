"""Generate the training set `textures`, which has no people, and optionally `pasted`, which has isolated people."""

import json
from pathlib import Path

import numpy as np
from tqdm import trange

from runtime.common import cli
from runtime.common.images import write_image
from runtime.common.types import Frame
from train.data.datasets import open_dataset
from train.data.pasted_people import extract_person_sprites, generate_pasted_image
from train.data.textures import generate_texture_image

_PASTED_IMAGES_PER_TEXTURE = 4


def generate_datasets(data_directory: Path, annotation_path: Path | None, image_count: int, seed: int = 0) -> None:
    """Write `data_directory`/textures/train, and pasted/train if there is an `annotation_path`.

    `pasted` has `image_count` images, and `textures` a quarter as many.
    """
    backgrounds = [sample.image_path for sample in open_dataset(data_directory / "empty").load_samples("train")]
    pasted_rng, texture_rng = (np.random.default_rng([seed, stream_index]) for stream_index in range(2))
    if annotation_path:
        people = extract_person_sprites(open_dataset(data_directory / "single").load_samples("train"), annotation_path)
        for index in trange(image_count, desc="pasted", disable=None):
            image, label = generate_pasted_image(pasted_rng, people, backgrounds)
            _write_labelled_image(data_directory / "pasted" / "train" / f"{index}.jpg", image, label)
    for index in trange(0, image_count, _PASTED_IMAGES_PER_TEXTURE, desc="textures", disable=None):
        image = generate_texture_image(texture_rng, backgrounds)
        _write_labelled_image(data_directory / "textures" / "train" / f"{index}.jpg", image, {"points": []})


def _write_labelled_image(path: Path, image: Frame, label: dict[str, list]) -> None:
    write_image(path, image)
    path.with_suffix(".json").write_text(json.dumps(label))


def main() -> None:
    parser = cli.CommandParser("train.data.synthetic", __doc__, "--data data")
    parser.add_argument("--data", type=Path, required=True, help="the directory with empty/train")
    parser.add_argument("--coco", type=Path, help="COCO annotations with the masks of single/train, to generate pasted")
    parser.add_argument(
        "--images",
        type=cli.parse_positive_int,
        default=6000,
        help="images in pasted; textures has a quarter as many (default: %(default)s)",
    )
    args = parser.parse_args()
    generate_datasets(args.data, args.coco, args.images)


if __name__ == "__main__":
    cli.run_command(main)
