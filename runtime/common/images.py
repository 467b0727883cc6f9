"""Still image I/O. Training, evaluation, calibration and counting all use this decoder."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import IOBase
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from runtime.common.types import Frame

MAX_PIXELS = 120_000_000
_STRIP_PIXEL_COUNT = 2**18
IMAGE_SUFFIXES = frozenset(
    (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".gif", ".ppm", ".pgm")
) | {".heic", ".heif", ".hif"}


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


def list_images(directory: Path, recursive: bool = False) -> list[Path]:
    """Return the images in `directory` in natural sort order (2 before 10), excluding hidden files and directories."""
    image_paths = (
        path
        for path in directory.glob("**/*" if recursive else "*")
        if is_image(path)
        and not path.is_dir()
        and not any(part[0] == "." for part in path.relative_to(directory).parts)
    )
    return sorted(image_paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path).lower()))


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the width and height of the image at `path` after EXIF rotation, reading only its header."""
    with _open_image(path) as image:
        is_transposed = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if is_transposed else image.size  # Pillow has already rotated a TIFF's size


def read_image(path: Path | str, enough_side: int | None = None) -> Frame:
    """Decode the image at `path` to a uint8 BGR array, applying its EXIF rotation.

    Args:
        path: The image file.
        enough_side: If given, a JPEG may be decoded at a reduced size whose longer side has at least this many pixels.
    """
    with _open_image(path) as image:
        if enough_side:
            scale = enough_side / max(image.size)
            image.draft(None, (max(1, int(image.width * scale)), max(1, int(image.height * scale))))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F":
            raise UserError(f"{path} has floating-point pixels", "save it with 8 or 16 bits a channel")
        if image.mode.startswith("I"):  # integer grayscale with 10 to 16 significant bits, which Pillow would clip
            gray = np.asarray(image)
            shift_bits = max(0, int(gray.max()).bit_length() - 8)
            return cv2.cvtColor((gray >> shift_bits).astype(np.uint8), cv2.COLOR_GRAY2BGR)
        frame = _convert_to_bgr(image)
        tiling = image.info.get("tiling") if image.format == "HEIF" else None
        if tiling and _has_missing_tile(frame, (tiling["tile_width"], tiling["tile_height"])):
            raise UserError(f"{path} is corrupt or truncated: a tile cannot be decoded", "copy or save it again")
        return frame


def _has_missing_tile(frame: Frame, tile_wh: tuple[int, int]) -> bool:
    """Return whether a tile of a HEIF `frame` is uniformly pure green, which is the colour of all-zero YCbCr samples.

    libheif leaves a tile that it cannot decode in that state, and pillow-heif does not report it. The grid may start
    at any corner, because the frame has already been rotated.
    """
    for view in (frame, frame[::-1], frame[:, ::-1], frame[::-1, ::-1]):
        for width, height in {tile_wh, tile_wh[::-1]}:
            for top, left in product(range(0, view.shape[0], height), range(0, view.shape[1], width)):
                # Chroma upsampling blends the border pixels with the adjacent tiles.
                interior = view[top : top + height, left : left + width][2:-2, 2:-2]
                if not interior.size:
                    continue
                blue, green, red = interior[0, 0]
                if blue == red == 0 < green and (interior == interior[0, 0]).all():
                    return True
    return False


def _convert_to_bgr(image: Image.Image) -> Frame:
    """Return `image` over a grey background. It is converted in strips, because every step copies its pixels."""
    frame = np.empty((image.height, image.width, 3), np.uint8)
    strip_height = max(1, _STRIP_PIXEL_COUNT // image.width)
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        if image.has_transparency_data:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "grey"), strip.convert("RGBA"))
        frame[top : top + strip_height] = cv2.cvtColor(np.asarray(strip.convert("RGB")), cv2.COLOR_RGB2BGR)
    return frame


def write_image(path: Path, frame: Frame) -> None:
    write_atomically(path, cv2.imencode(path.suffix, frame)[1].tobytes())


def _create_size_error(subject: str, max_pixels: int) -> UserError:
    return UserError(
        f"{subject} over the limit of {max_pixels / 10**6:.3g} megapixels", "downscale it or split it into tiles"
    )


def _identify_image(path: Path | str) -> Image.Image:
    """Open `path`. The HEIF decoder is imported on demand, because a process that reads only video never needs it."""
    try:
        return Image.open(path)
    except UnidentifiedImageError:
        import pillow_heif

        if isinstance(path, IOBase):
            path.seek(0)
        if not pillow_heif.is_supported(path):
            raise
    return pillow_heif.HeifImageFile(path)  # Unlike `Image.open`, this reports why a corrupt file cannot be parsed.


@contextmanager
def _open_image(path: Path | str) -> Iterator[Image.Image]:
    """Open `path` with Pillow, and convert errors from opening or decoding it to `UserError`."""
    try:
        with _identify_image(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise _create_size_error(f"{path} is {image.width}x{image.height},", MAX_PIXELS)
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:  # Pillow's limit applied first
        pillow_limit = (Image.MAX_IMAGE_PIXELS or MAX_PIXELS) * (1 if isinstance(error, Warning) else 2)
        raise _create_size_error(f"{path} is", min(pillow_limit, MAX_PIXELS)) from None
    except UnidentifiedImageError:
        raise UserError(
            f"{path} is not an image that can be read", "save it as JPEG, HEIC, PNG, TIFF or WebP"
        ) from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        if reason := getattr(error, "strerror", None):
            raise UserError(f"{path}: {reason}", "check the path and its permissions") from None
        raise UserError(f"{path} is corrupt ({error})", "copy or save it again") from None
