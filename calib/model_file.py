"""Serialization of an ONNX graph and its metadata as a model file."""

import hashlib
from pathlib import Path

import onnx

from runtime.backends.model_file import BLANK_CHECKSUM, CHECKSUM_KEY, FORMAT_VERSION, INFO_KEY, VERSION_KEY, ModelInfo
from runtime.common.files import write_atomically


def write_model(path: Path, graph: bytes, info: ModelInfo) -> None:
    """Add `info` and a checksum to `graph`, validate it with the ONNX checker, and write it atomically to `path`."""
    model = onnx.load_from_string(graph)
    metadata = {VERSION_KEY: str(FORMAT_VERSION), INFO_KEY: info.model_dump_json(), CHECKSUM_KEY: BLANK_CHECKSUM}
    onnx.helper.set_model_props(model, metadata)
    onnx.checker.check_model(model, full_check=True)
    model.metadata_props[-1].value = hashlib.sha256(model.SerializeToString()).hexdigest()
    write_atomically(path, model.SerializeToString())
