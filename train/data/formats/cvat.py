"""The reader for the "CVAT for images" format."""

from pathlib import Path
from xml.etree import ElementTree

from runtime.common.errors import UserError
from train.data.file_names import ImageNameIndex
from train.data.formats.shapes import (
    ImageAnnotation,
    Shape,
    ShapeKind,
    check_image_size,
    create_ellipse,
    create_point,
    rotate_box,
)
from train.data.sample import wrap_parse_errors


def read_cvat(path: Path, name_index: ImageNameIndex) -> list[ImageAnnotation]:
    """Return the annotations of a task or project export, or an empty list for any other XML file."""
    with wrap_parse_errors(path):
        root = ElementTree.parse(path).getroot()
        if root.tag != "annotations":
            return []
        if root.find("track") is not None:
            raise UserError(f"{path} contains video tracks", "export it from CVAT as 'CVAT for images 1.1'")
        labels = [name.text or "" for name in root.iterfind("meta/*/labels/label/name")]
        annotations = []
        for element in root.iter("image"):
            image_path = name_index.resolve_exported_name(element.attrib["name"], path, element.get("subset", ""))
            check_image_size(image_path, element.get("width"), element.get("height"))
            shapes = [shape for child in element if child.tag != "tag" for shape in _parse_shapes(child)]
            annotations.append(ImageAnnotation(image_path, path, shapes, labels))
        return annotations


def _parse_shapes(element: ElementTree.Element) -> list[Shape]:
    label = element.get("label", "")
    if element.tag == "points":
        pairs = (pair.split(",") for pair in element.attrib["points"].split(";"))
        return [create_point(label, float(x), float(y)) for x, y in pairs]
    if element.tag == "box":
        left, top, right, bottom = (float(element.attrib[key]) for key in ("xtl", "ytl", "xbr", "ybr"))
        centre_xy = (left + right) / 2, (top + bottom) / 2
        box = rotate_box((left, top, right, bottom), float(element.get("rotation", 0)), centre_xy)
        return [Shape(label, ShapeKind.RECTANGLE, box)]
    if element.tag == "ellipse":
        return [create_ellipse(label, *(float(element.attrib[key]) for key in ("cx", "cy", "rx", "ry")))]
    return [Shape(label, element.tag)]
