"""Matching of the file names in label files and spreadsheets to image paths, and of directory names to splits."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from runtime.common.errors import UserError

_SPLIT_NAME_PATTERN = re.compile(r"(?:obj_)?(train|val|test)(ing|id|idation)?(_data|20\d\d)?", re.IGNORECASE)
_MAX_MATCHED_COMPONENTS = 6
# Label Studio adds a random prefix to an uploaded file, and a hash of its URL to an exported one.
_UPLOAD_PREFIX_PATTERN = re.compile(r"^([0-9a-f]{8}__)?([0-9a-f]{8}-)?")
_EXPORT_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}__")


def normalise_name(text: str) -> str:
    """Return `text` in Unicode form NFKC, case-folded and with whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def parse_split_name(name: str) -> str | None:
    """Return `train`, `val` or `test` for a `name` such as Validation, train2017 or obj_train_data, or else None."""
    match = _SPLIT_NAME_PATTERN.fullmatch(name)
    return match[1].lower() if match else None


class ImageNameIndex:
    """A case-insensitive index of `images` by stem, and by the trailing components of their paths."""

    def __init__(self, images: Sequence[Path]) -> None:
        self._images = images
        self._images_by_name: dict[str, list[Path]] = defaultdict(list)
        for image in images:
            for name in (*_list_path_suffixes(image.as_posix()), normalise_name(image.stem)):
                self._images_by_name[name].append(image)

    def find_image(self, name: str) -> Path | None:
        """Return the image that matches most trailing components of `name`, or None. Raise UserError on a tie."""
        matches = next(filter(None, map(self._images_by_name.get, _list_path_suffixes(name))), [])
        return _get_only_match(name, matches)

    def find_exported_image(self, name: str) -> Path | None:
        """Return the image for `name` as `find_image` does, but also if Label Studio has renamed either of them."""
        if image := self.find_image(name):
            return image
        file_name = _sanitise_file_name(_list_path_suffixes(name)[-1])
        candidates = (file_name, _EXPORT_PREFIX_PATTERN.sub("", file_name), _UPLOAD_PREFIX_PATTERN.sub("", file_name))
        return _get_only_match(name, next(filter(None, map(self._images_by_upload_name.get, candidates)), []))

    def resolve_exported_name(self, name: str, label_path: Path, subset: str = "") -> Path:
        """Return the image that `label_path` calls `name`, preferably in images/`subset`, or raise UserError."""
        qualified_name = "/".join(filter(None, ("images", subset, name)))
        if image := self.find_exported_image(qualified_name):
            return image
        raise UserError(f"{label_path} labels {name}, which is not in its directory", "copy the image there")

    @cached_property
    def _images_by_upload_name(self) -> dict[str, list[Path]]:
        images_by_name = defaultdict(list)
        for image in self._images:
            for name in (image.name, image.stem):
                images_by_name[_EXPORT_PREFIX_PATTERN.sub("", _sanitise_file_name(normalise_name(name)))].append(image)
        return images_by_name


def _list_path_suffixes(name: str) -> list[str]:
    """Return the normalised paths that the POSIX or Windows path `name` ends with, longest first."""
    parts = normalise_name(name).replace("\\", "/").split("/")[-_MAX_MATCHED_COMPONENTS:]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _sanitise_file_name(name: str) -> str:
    """Return `name` as Label Studio stores an upload: with underscores for spaces, and without other punctuation."""
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def _get_only_match(name: str, matches: list[Path]) -> Path | None:
    if len(matches) > 1:
        raise UserError(f"{name!r} matches both {matches[0]} and {matches[1]}", "rename one, or give its full name")
    return matches[0] if matches else None
