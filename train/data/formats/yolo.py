"""The reader for YOLO labels: a text file for each image, with a row of normalised coordinates for each object."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from runtime.common.errors import UserError
from runtime.common.images import read_image_size
from runtime.common.schema import read_yaml
from train.data.file_names import ImageNameIndex, parse_split_name
from train.data.formats.shapes import ImageAnnotation, Shape, ShapeKind, check_has_shapes, compute_bounds
from train.data.sample import wrap_parse_errors

_CLASS_LIST_GLOBS = ("classes.txt", "labels/classes.txt", "*.names", "_darknet.labels")
_ROW_PATTERN = re.compile(rb"\d(\s+[-+\d.,eE]+){4}")
_COORDINATE_TOLERANCE = 0.1  # tools let boxes extend slightly beyond the image


class _ClassList(NamedTuple):
    """The class `names` by index, which are empty if no file lists them."""

    path: Path
    names: dict[int, str]
    has_keypoints: bool = False


def has_yolo_labels(images: Sequence[Path]) -> bool:
    """Return whether `images` have a `labels` directory of text files, or have YOLO rows in text files beside them."""
    label_directories = filter(None, map(_get_label_directory, {image.parent for image in images}))
    if any(any(directory.glob("*.txt")) for directory in label_directories):
        return True
    text_paths = (image.with_suffix(".txt") for image in images)
    return any(path.is_file() and _ROW_PATTERN.search(path.read_bytes()) for path in text_paths)


def read_yolo(directory: Path, images: Sequence[Path]) -> list[ImageAnnotation]:
    """Return the annotations of the `images` of `directory`.

    As in Ultralytics, an image is empty if its `labels` directory has files, but none for that image.
    """
    classes = _find_class_list(directory)
    labels = list(classes.names.values())
    annotations = []
    for image, label_path in _match_label_files(images).items():
        with wrap_parse_errors(label_path):
            shapes = _read_shapes(label_path, image, classes) if label_path.exists() else []
        annotations.append(ImageAnnotation(image, label_path, shapes, labels))
    check_has_shapes(annotations, directory)
    return annotations


def _get_label_directory(image_directory: Path) -> Path | None:
    """Return `image_directory` with its last component `images` replaced by `labels`, or None if it has none."""
    parts = image_directory.absolute().parts
    indices = [index for index, part in enumerate(parts) if part == "images"]
    return Path(*parts[: indices[-1]], "labels", *parts[indices[-1] + 1 :]) if indices else None


def _match_label_files(images: Sequence[Path]) -> dict[Path, Path]:
    """Return the label path of each labelled image. The path does not exist for an image that is implicitly empty."""
    images_by_directory: dict[Path, list[Path]] = {}
    for image in images:
        images_by_directory.setdefault(image.parent, []).append(image)
    label_paths: dict[Path, Path] = {}
    for image_directory, siblings in images_by_directory.items():
        label_directory = _get_label_directory(image_directory)
        if label_directory and any(label_directory.glob("*.txt")):
            label_paths |= _match_label_directory(label_directory, siblings)
        else:
            label_paths |= {image: path for image in siblings if (path := image.with_suffix(".txt")).is_file()}
    return label_paths


def _match_label_directory(directory: Path, images: list[Path]) -> dict[Path, Path]:
    """Match the files in `directory` to `images`. An unmatched file may belong to an image that would seem empty."""
    label_paths = {image: directory / f"{image.stem}.txt" for image in images}
    files = {path for path in directory.iterdir() if path.suffix.lower() == ".txt" and not path.name.startswith(".")}
    unmatched_images = [image for image, path in label_paths.items() if path not in files]
    if unmatched_images:
        name_index = ImageNameIndex(unmatched_images)
        for path in sorted(files - {*label_paths.values(), directory / "classes.txt"}):
            image = name_index.find_exported_image(path.stem)
            if image is None or label_paths[image] in files:
                raise UserError(
                    f"{path} matches no image, and images such as {unmatched_images[0].name} have no label file",
                    "name it after its image, or remove it",
                )
            label_paths[image] = path
    return label_paths


def _find_class_list(directory: Path) -> _ClassList:
    """Return the classes in the nearest YAML file or text list, from `directory` up to the dataset's root."""
    for parent in (directory.absolute(), *directory.absolute().parents):
        class_lists = list(filter(None, map(_read_yaml_classes, _find_files(parent, ("*.yaml", "*.yml")))))
        class_lists = class_lists or list(map(_read_text_classes, _find_files(parent, _CLASS_LIST_GLOBS)))
        for other in class_lists[1:]:
            if other.names != class_lists[0].names:
                raise UserError(f"{class_lists[0].path} and {other.path} list different classes", "remove one of them")
        if class_lists:
            return class_lists[0]
        if parent.name != "images" and not parse_split_name(parent.name):
            break
    return _ClassList(directory, {})


def _find_files(directory: Path, patterns: Sequence[str]) -> list[Path]:
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    return sorted(path for path in paths if path.is_file() and not path.name.startswith("."))


def _read_yaml_classes(path: Path) -> _ClassList | None:
    with wrap_parse_errors(path):
        if b"names" not in path.read_bytes().replace(b"\0", b""):  # an unrelated file need not be valid YAML
            return None
        content = read_yaml(path)
        if not (isinstance(content, dict) and (names := content.get("names"))):
            return None
        if not isinstance(names, list | dict):
            raise ValueError(f"names is {names!r}, and not a list or a mapping")
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return _ClassList(path, {int(index): str(name) for index, name in pairs}, "kpt_shape" in content)


def _read_text_classes(path: Path) -> _ClassList:
    with wrap_parse_errors(path):
        return _ClassList(path, dict(enumerate(map(str.strip, path.read_text("utf-8-sig").strip().splitlines()))))


def _read_shapes(path: Path, image_path: Path, classes: _ClassList) -> list[Shape]:
    """Return the shapes in the label file `path`. As in Ultralytics, a repeated row is one object."""
    size_wh = read_image_size(image_path)
    shapes = {}
    for line_number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
        try:
            if row := tuple(map(float, line.split())):
                shapes[row] = _parse_row(row, size_wh, classes)
        except ValueError as error:
            raise ValueError(f"line {line_number}: {error}") from None
    return list(shapes.values())


def _parse_row(row: tuple[float, ...], size_wh: tuple[int, int], classes: _ClassList) -> Shape:
    """Parse a box, which key points, a track id or a confidence may follow, or a polygon."""
    class_index, *values = row
    if not class_index.is_integer() or class_index < 0:
        raise ValueError(f"the class is {class_index:g}, and not an index")
    if classes.names and class_index not in classes.names:
        raise ValueError(f"class {class_index:g} is not in {classes.path}")
    is_box = len(values) in (4, 5) or (classes.has_keypoints and len(values) > 4)
    if not is_box and (len(values) < 6 or len(values) % 2):
        raise ValueError(
            f"{len(row)} values are neither a box nor a polygon, and key points need kpt_shape in data.yaml"
        )
    coordinates = values[:4] if is_box else values
    for value in coordinates:
        if not -_COORDINATE_TOLERANCE <= value <= 1 + _COORDINATE_TOLERANCE:
            raise ValueError(f"the coordinate {value:g} is not a fraction of the image size")
    xs, ys = [x * size_wh[0] for x in coordinates[::2]], [y * size_wh[1] for y in coordinates[1::2]]
    if is_box:
        xs, ys = ([centre - extent / 2, centre + extent / 2] for centre, extent in (xs, ys))
    label = classes.names.get(int(class_index), str(int(class_index)))
    return Shape(label, ShapeKind.RECTANGLE, compute_bounds(xs, ys))
