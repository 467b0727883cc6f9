"""Tests of image decoding and listing."""

import io
import struct
import tracemalloc
import zlib
from functools import partial

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from runtime.common.errors import UserError
from runtime.common.images import list_images, read_image, read_image_size


@pytest.fixture(scope="module")
def reference_frame(demo_frame):
    return demo_frame[140:260, 440:600]


def to_pil_image(frame):
    return Image.fromarray(np.ascontiguousarray(frame[..., ::-1]))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize(
    ("orientation", "transform_frame"),
    [(1, np.copy), (2, np.fliplr), (3, partial(np.rot90, k=2)), (6, np.rot90), (8, partial(np.rot90, k=-1))],
)
def test_read_image_applies_exif_orientation(tmp_path, reference_frame, suffix, orientation, transform_frame):
    exif, path = Image.Exif(), tmp_path / f"phone{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    to_pil_image(transform_frame(reference_frame)).save(
        path, exif=exif, **({} if suffix == ".tif" else {"quality": 98})
    )
    assert read_image_size(path) == (160, 120)
    assert np.abs(read_image(path) - reference_frame.astype(int)).mean() < 4


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "a.png"), ("CMYK", "a.JPG"), ("CMYK", "a.tiff"), ("P", "é a.gif")])
def test_read_image_converts_colour_modes_to_bgr(tmp_path, reference_frame, mode, name):
    to_pil_image(reference_frame).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name)
    assert np.abs(read_image(tmp_path / name) - reference_frame.astype(int)).mean() < 6


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_read_image_scales_grayscale_of_any_bit_depth(tmp_path, reference_frame, name, bits):
    gray = reference_frame[..., 1].copy()
    gray[0, 0] = 255
    Image.fromarray(gray if bits == 8 else gray.astype(np.uint16) << (bits - 8)).save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name), np.dstack([gray] * 3))


def test_transparent_pixels_are_replaced_by_uniform_background(tmp_path, reference_frame):
    transparent_image = to_pil_image(reference_frame).convert("RGBA")
    transparent_image.putalpha(0)
    transparent_image.save(tmp_path / "a.png")
    assert np.ptp(read_image(tmp_path / "a.png")) == 0


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".webp"])
def test_truncated_file_error_names_file(tmp_path, reference_frame, suffix):
    path = tmp_path / f"truncated{suffix}"
    to_pil_image(reference_frame).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match="truncated"):
        read_image(path)


def test_oversized_image_is_rejected_from_header(tmp_path):
    def encode_chunk(chunk_type, data):
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))

    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", 50_000, 50_000, 8, 2, 0, 0, 0))
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT", b""))
    with pytest.raises(UserError, match="over the limit of 120 megapixels"):
        read_image(tmp_path / "huge.png")


def test_enough_side_reduces_decoded_jpeg_size(tmp_path):
    Image.new("RGB", (1600, 1200)).save(tmp_path / "a.jpg")
    assert read_image(tmp_path / "a.jpg", enough_side=390).shape == (300, 400, 3)
    assert read_image(tmp_path / "a.jpg", enough_side=410).shape == (600, 800, 3)


def test_list_images_sorts_naturally_and_skips_hidden_and_other_files(tmp_path):
    (tmp_path / ".thumbnails").mkdir()
    for name in ("10.JPG", "2.png", "._2.png", "Thumbs.db", "notes.txt", ".thumbnails/2.png"):
        (tmp_path / name).touch()
    assert [path.name for path in list_images(tmp_path, recursive=True)] == ["2.png", "10.JPG"]


def test_large_transparent_image_is_converted_without_full_size_copies(tmp_path):
    pixels = np.full((2001, 2000, 4), 255, np.uint8)
    pixels[..., 0] = np.arange(2001)[:, None] % 251
    Image.fromarray(pixels).save(tmp_path / "large.png", compress_level=1)
    tracemalloc.start()
    frame = read_image(tmp_path / "large.png")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(frame, pixels[..., 2::-1]) and peak_bytes < 1.5 * frame.nbytes


def encode_heic(frame, orientation=1, **options):
    """Return `frame` as the content of a HEIC file with the EXIF `orientation`."""
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    heif_file = pillow_heif.from_bytes("RGB", frame.shape[1::-1], to_pil_image(frame).tobytes())
    heif_file.save(buffer, quality=90, exif=exif.tobytes(), enc_params={"preset": "ultrafast"}, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("tile_size", [0, 64])
@pytest.mark.parametrize(("orientation", "transform_frame"), [(1, np.copy), (6, np.rot90)])
def test_heic_is_read_upright_and_complete(tmp_path, reference_frame, tile_size, orientation, transform_frame):
    content = encode_heic(transform_frame(reference_frame), orientation, tile_size=tile_size)
    assert (b"grid" in content) == bool(tile_size)
    (path := tmp_path / "IMG_0001.HEIC").write_bytes(content)
    assert read_image_size(io.BytesIO(content)) == (160, 120)
    assert np.abs(read_image(path) - reference_frame.astype(int)).mean() < 4


@pytest.mark.parametrize("tile_size", [0, 64])
@pytest.mark.parametrize("orientation", [1, 6])
def test_truncated_heic_is_rejected(tmp_path, reference_frame, tile_size, orientation):
    frame = np.tile(reference_frame, (2, 2, 1))
    (path := tmp_path / "a.heic").write_bytes(encode_heic(frame, orientation, tile_size=tile_size)[:-100])
    with pytest.raises(UserError, match=r"a\.heic is corrupt"):
        read_image(path)
