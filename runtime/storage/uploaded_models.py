"""Storage of uploaded models.

Each file is named after the hash of its content, because a running site identifies a model by its path.
"""

import hashlib
import tempfile
from pathlib import Path

import numpy as np

from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from runtime.config.site import SiteConfig
from runtime.counting.counter import Counter

UPLOAD_DIRECTORY = Path("uploaded-models")
# This is the protobuf encoding of "location", the key with which an ONNX tensor refers to an external file.
_EXTERNAL_DATA_MARKER = b"\n\x08location"
_TEST_FRAME_SIDE_PX = 288


def store_model(base_directory: Path, content: bytes) -> Path:
    """Validate and store the ONNX model `content`, and return its path relative to `base_directory`."""
    _validate_model(content)
    relative_path = UPLOAD_DIRECTORY / f"{hashlib.sha256(content).hexdigest()[:16]}.onnx"
    write_atomically(base_directory / relative_path, content)
    return relative_path


def delete_model_if_unused(base_directory: Path, site: SiteConfig, model_path: Path | None) -> None:
    """Delete `model_path` if it is an uploaded model that neither `site` nor any of its cameras uses."""
    used_paths = {site.model, *(camera.model for camera in site.cameras.values())}
    if model_path and model_path.parent == UPLOAD_DIRECTORY and model_path not in used_paths:
        (base_directory / model_path).unlink(missing_ok=True)


def _validate_model(content: bytes) -> None:
    """Raise `UserError` unless `content` is a self-contained model that can count a test frame."""
    if _EXTERNAL_DATA_MARKER in content:
        raise UserError(
            "the model refers to an external weights file", "upload a single-file model, as train.adapt writes"
        )
    frame_shape = (_TEST_FRAME_SIDE_PX, _TEST_FRAME_SIDE_PX, 3)
    test_frame = np.random.default_rng(0).integers(256, size=frame_shape, dtype=np.uint8)
    with tempfile.TemporaryDirectory() as temporary_directory:
        temporary_path = Path(temporary_directory, "model.onnx")
        temporary_path.write_bytes(content)
        try:
            with Counter(temporary_path, "fp32", _TEST_FRAME_SIDE_PX, on_cpu=True, threads=1) as counter:
                counter.count(test_frame)
        except UserError as error:
            cause, remedy = (text.replace(str(temporary_path), "the file") for text in (error.cause, error.remedy))
            raise UserError(cause, remedy) from None
