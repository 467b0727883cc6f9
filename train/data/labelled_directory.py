"""The reader for labelled directories, which finds the label files of all supported formats and merges them."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runtime.common.errors import UserError
from runtime.common.images import list_images
from train.data.file_names import ImageNameIndex, normalise_name, parse_split_name
from train.data.formats.coco import get_subset_name, is_coco, parse_coco
from train.data.formats.cvat import read_cvat
from train.data.formats.label_studio import is_label_studio, parse_label_studio
from train.data.formats.labelme import parse_labelme
from train.data.formats.shapes import ImageAnnotation
from train.data.formats.yolo import has_yolo_labels, read_yolo
from train.data.head_labels import convert_annotations
from train.data.label_options import LabelOptions
from train.data.sample import Sample, create_point_sample, wrap_parse_errors
from train.data.spreadsheet import SPREADSHEET_SUFFIXES, read_counts

log = logging.getLogger(__name__)

MODEL_LABELLED_KEY = "model_labelled"
"""The key of a JSON label file that is true if a model predicted the points and they have not been reviewed."""

_LABEL_SUFFIXES = frozenset((".json", ".xml", *SPREADSHEET_SUFFIXES)) - {".txt"}  # a .txt file is usually a readme


def list_dataset_images(directory: Path) -> list[Path]:
    """Return the images in `directory` or, if it has none, all images under its image directories.

    Those are `images` and Darknet's `obj_*_data`. A subset's own directory is searched recursively.
    """
    if _is_subset_directory(directory):
        return list_images(directory, recursive=True)
    image_directories = (directory / "images", *sorted(directory.glob("obj_*_data")))
    return list_images(directory) or [image for path in image_directories for image in list_images(path, True)]


def has_label_files(directory: Path, root: Path) -> bool:
    """Return whether there are label files for `directory`, which is the dataset `root` or one of its splits."""
    paths = [*directory.iterdir(), *directory.glob("images/*"), *root.glob("annotations/*.json")]
    if _is_subset_directory(directory):
        paths += root.iterdir()
    return any(path.suffix.lower() in _LABEL_SUFFIXES for path in paths) or has_yolo_labels(
        list_dataset_images(directory)
    )


def read_labelled_directory(
    directory: Path,
    options: LabelOptions | None = None,
    root: Path | None = None,
    split_directories: Sequence[Path] = (),
) -> list[Sample]:
    """Return a sample for each labelled image in `directory`, merging the labels of all supported formats.

    Args:
        directory: The directory of a dataset, or of one of its splits.
        options: The selection and interpretation of shapes.
        root: For a split, the dataset's directory, which may have label files that cover all of `split_directories`.
        split_directories: The directories of all splits.
    """
    images = list_dataset_images(directory)
    point_samples, annotations = _read_sidecar_files(images)
    label_files = _find_label_files(directory, images, root or directory, split_directories)
    is_yolo = has_yolo_labels(images)
    exported = _read_exports(label_files, images) + (read_yolo(directory, images) if is_yolo else [])
    exported_images = {annotation.image_path for annotation in exported}
    annotations = [
        entry for entry in annotations if not (entry.is_model_labelled and entry.image_path in exported_images)
    ]
    annotations += exported
    samples = {sample.image_path: sample for sample in point_samples}
    converted_samples = convert_annotations(annotations, options or LabelOptions(), directory)
    for annotation, sample in zip(annotations, converted_samples, strict=True):
        _merge_sample(samples, sample, annotation.label_path)
    if empty_count := sum(not samples[image].count for image in exported_images):
        log.warning("%s: %d of %d images have no annotations, so their count is 0", directory, empty_count, len(images))
    suffixes = set(SPREADSHEET_SUFFIXES) - ({".txt"} if is_yolo else set())
    spreadsheets = {path: name_index for path, name_index in label_files.items() if path.suffix.lower() in suffixes}
    has_counts = _merge_spreadsheets(samples, spreadsheets)
    _check_unlabelled_images(directory, images, samples, has_counts)
    labelled_samples = [samples[image] for image in images if image in samples]
    if unreviewed_count := sum(sample.is_model_labelled for sample in labelled_samples):
        log.warning("%s: %d of %d images have unreviewed model labels", directory, unreviewed_count, len(samples))
    return labelled_samples


def _is_subset_directory(directory: Path) -> bool:
    """Return whether `directory` is one split's directory of images, such as images/train or obj_train_data."""
    is_image_directory = directory.parent.name == "images" or directory.name.startswith("obj_")
    return is_image_directory and parse_split_name(directory.name) is not None


def _list_files(directory: Path) -> list[Path]:
    """Return the files in `directory`, and the JSON files in its `annotations`, except hidden and lock files.

    COCO's files for other tasks, such as captions and key points, are left out if there are files of instances.
    """
    json_paths = list(directory.glob("annotations/instances_*.json")) or directory.glob("annotations/*.json")
    paths = (*directory.iterdir(), *json_paths)
    return sorted(path for path in paths if path.is_file() and not path.name.startswith((".", "~$")))


def _find_label_files(
    directory: Path, images: list[Path], root: Path, split_directories: Sequence[Path]
) -> dict[Path, ImageNameIndex]:
    """Return the files that may label the `images` of `directory`, each with an index of the images that it covers."""
    suffixes = _LABEL_SUFFIXES | {".txt"}
    sidecar_names = {normalise_name(f"{image.stem}.json") for image in images}
    own_paths = [
        path
        for path in _list_files(directory)
        if path.suffix.lower() in suffixes and normalise_name(path.name) not in sidecar_names
    ]
    label_files = dict.fromkeys(own_paths, ImageNameIndex(images)) if own_paths else {}
    if root == directory:
        return label_files
    shared_suffixes = suffixes if _is_subset_directory(directory) else {".json"}
    shared_paths = [
        path
        for path in _list_files(root)
        if path.suffix.lower() in shared_suffixes
        and parse_split_name(get_subset_name(path)) in (None, parse_split_name(directory.name))
    ]
    if shared_paths:
        all_images = [image for path in split_directories for image in list_dataset_images(path)]
        label_files |= dict.fromkeys(shared_paths, ImageNameIndex(all_images))
    return label_files


def _read_sidecar_files(images: list[Path]) -> tuple[list[Sample], list[ImageAnnotation]]:
    """Read the JSON file with the stem of each image. Return the head point files and the LabelMe files separately."""
    directories = {image.parent for image in images}
    files = {(path.parent, normalise_name(path.name)): path for parent in directories for path in parent.iterdir()}
    samples, annotations = [], []
    for image in images:
        if label_path := files.get((image.parent, normalise_name(f"{image.stem}.json"))):
            with wrap_parse_errors(label_path):
                content = json.loads(label_path.read_bytes())
                if "shapes" in content:
                    annotations.append(parse_labelme(content, label_path, image))
                else:
                    samples.append(_parse_point_labels(image, content))
    return samples, annotations


def _parse_point_labels(image_path: Path, content: dict[str, Any]) -> Sample:
    return create_point_sample(
        image_path,
        content["points"],
        head_px=content.get("head_px"),
        is_model_labelled=content.get(MODEL_LABELLED_KEY) is True,
        ignore_boxes=content.get("ignore", ()),
    )


def _read_exports(label_files: dict[Path, ImageNameIndex], images: list[Path]) -> list[ImageAnnotation]:
    """Return the annotations of `images` in the CVAT, COCO and Label Studio exports among `label_files`."""
    readers = {".xml": read_cvat, ".json": _read_json_export}
    image_set = set(images)
    annotations = []
    for path, name_index in label_files.items():
        if read_export := readers.get(path.suffix.lower()):
            annotations += [entry for entry in read_export(path, name_index) if entry.image_path in image_set]
    _check_repeated_images(annotations)
    return annotations


def _read_json_export(path: Path, name_index: ImageNameIndex) -> list[ImageAnnotation]:
    """Return the annotations of a COCO or Label Studio export, or an empty list for any other JSON file."""
    with wrap_parse_errors(path):
        content = json.loads(path.read_bytes())
        if is_coco(content):
            return parse_coco(content, path, name_index)
        return parse_label_studio(content, path, name_index) if is_label_studio(content) else []


def _check_repeated_images(annotations: list[ImageAnnotation]) -> None:
    """Reject a file with two different annotations of an image, from two annotators or for two images of one name."""
    shapes_by_key: dict[tuple[Path, Path], object] = {}
    for image_path, label_path, shapes, *_ in annotations:
        if shapes_by_key.setdefault((label_path, image_path), shapes) != shapes:
            raise UserError(
                f"{label_path} has two different annotations of {image_path}",
                "remove one, or add the other image if two have that name",
            )


def _merge_sample(samples: dict[Path, Sample], sample: Sample, label_path: Path) -> None:
    """Add `sample` to `samples`. It replaces a model's label, and must have the same count as any other label."""
    existing = samples.get(sample.image_path)
    if existing is None or existing.is_model_labelled:
        samples[sample.image_path] = sample
    elif existing.count != sample.count:
        raise UserError(
            f"{label_path} gives {sample.image_path.name} a count of {sample.count:g}, "
            f"but it is also labelled with {existing.count:g}",
            "remove one of the two labels",
        )


def _merge_spreadsheets(samples: dict[Path, Sample], spreadsheets: dict[Path, ImageNameIndex]) -> bool:
    """Add the counts in `spreadsheets` to `samples`, and return whether there were any."""
    rows = [(path, sample) for path, name_index in spreadsheets.items() for sample in read_counts(path, name_index)]
    if rows:  # a user who enters counts in a spreadsheet has not reviewed the model's points
        for image in [image for image, sample in samples.items() if sample.is_model_labelled]:
            del samples[image]
    for path, sample in rows:
        _merge_sample(samples, sample, path)
    if spreadsheets and not samples:
        raise UserError(
            f"{next(iter(spreadsheets))} lists none of the images in its directory",
            "list their file names, and save it as CSV UTF-8 or .xlsx",
        )
    return bool(rows)


def _check_unlabelled_images(
    directory: Path, images: list[Path], samples: dict[Path, Sample], has_spreadsheet: bool
) -> None:
    """Warn about images that a spreadsheet omits. Without a spreadsheet, an unlabelled image is an error."""
    unlabelled_images = [image for image in images if image not in samples]
    if len(unlabelled_images) == len(images):
        raise UserError(
            f"{directory} has no labels for its images",
            "add a COCO, YOLO, Label Studio, CVAT or LabelMe export, a .json of head points for each image, "
            "or a spreadsheet of file names and counts",
        )
    if not unlabelled_images:
        return
    example = unlabelled_images[0]
    if not has_spreadsheet:
        raise UserError(
            f"{example} has no labels",
            f'label it, remove it, or if it shows no people save {{"points": []}} as {example.stem}.json',
        )
    log.warning("Skipping %d images that have no count, such as %s", len(unlabelled_images), example)
