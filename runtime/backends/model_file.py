"""The model file: an ONNX graph from a BGR frame to a density map, with its metadata."""

import filecmp
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import onnxruntime
from pydantic import BaseModel, PositiveInt, ValidationError

from runtime.common.errors import UserError
from runtime.common.interval import IntervalCalibration

FORMAT_VERSION = 1
VERSION_KEY = "l2hcount.format"
INFO_KEY = "l2hcount.info"
CHECKSUM_KEY = "l2hcount.sha256"
BLANK_CHECKSUM = "-" * 64
"""Replaces the checksum in the file's content while the checksum is computed."""
INPUT_NAME = "frame"
OUTPUT_NAME = "density"
PAD_GREY = 114
"""The pixel value with which the graph pads a frame."""

SHIPPED_MODEL = Path(__file__).parents[1] / "models" / "edge.onnx"
SHIPPED_CHECKPOINT = SHIPPED_MODEL.with_suffix(".safetensors")
DEMO_CLIP = Path(__file__).parents[1] / "sources" / "demo.mp4"
SHIPPED_NAMES = ("edge", "large")
MOST_ACCURATE_MODEL = "large"


def resolve_model_path(name_or_file: Path | str | None, base_directory: Path = Path()) -> Path:
    """Return the file of the shipped model `name_or_file` (default: `edge`), or else that path in `base_directory`."""
    name = "edge" if name_or_file is None else str(name_or_file).lower()
    if name in SHIPPED_NAMES:
        return SHIPPED_MODEL.with_stem(name)
    return base_directory / Path(str(name_or_file)).expanduser()


def resolve_checkpoint_path(name_or_file: Path | str | None) -> Path:
    """Return the checkpoint of the shipped model `name_or_file` (default: `edge`), or else the file at that path."""
    path = resolve_model_path(name_or_file)
    return path.with_suffix(".safetensors") if str(name_or_file or "edge").lower() in SHIPPED_NAMES else path


def is_shipped_large(path: Path) -> bool:
    """Return whether the file at `path` has the same content as the shipped `large` model."""
    return path.is_file() and filecmp.cmp(path, resolve_model_path("large"), shallow=False)


class Provenance(BaseModel):
    """The training metadata of a set of weights, which is copied from the checkpoint into the model file."""

    training: str = "not recorded"
    scores: dict[str, dict[str, float]] = {}  # "set, split and resize rule" -> {"mae": ..., "bias": ...}
    any_scale: bool = False  # trained with scale augmentation, so small frames may be upscaled
    licence: str | None = None  # the terms of use of the weights, which derived weights inherit
    interval_calibration: IntervalCalibration | None = None  # must not be copied to weights that have changed
    # True for the shipped weights, whose failures the scene model detects. Other weights may handle those views.
    uses_scene_model: bool = False


def combine_licences(sources: Iterable[Provenance]) -> str | None:
    """Return the licence of weights that derive from all of `sources`: each distinct licence, one to a line."""
    lines = (line for source in sources for line in (source.licence or "").splitlines())
    return "\n".join(dict.fromkeys(lines)) or None


class Int8Calibration(BaseModel):
    """The activation range of each tensor for INT8 quantization, and the method and data that produced it."""

    method: str
    source: str
    ranges: dict[str, tuple[float, float]]
    means: dict[str, list[float]]  # per channel, for bias correction after weight quantization


class ModelInfo(Provenance):
    """The metadata that a model file stores as JSON under `INFO_KEY`."""

    preset: str
    folded: bool
    precision: str = "fp32"  # `export.build_engine --onnx-only` writes the other precisions
    stride: PositiveInt  # the side of a density cell in pixels
    multiple: PositiveInt  # the graph pads each frame side to a multiple of this
    max_side: PositiveInt = 2048  # in pixels; frames with a longer side are downscaled
    takes_int8: bool = True  # if False, only FP16 and FP32 are supported
    takes_int8_products: bool = False  # the counts were verified with INT8 products for the packed matrices
    calibration: Int8Calibration | None = None
    # True for the shipped `large`, and for the engines and calibrated copies that inherit its metadata. A user's own
    # weights are not blended with `edge`, because they may be adapted to a scene on which `edge` is inaccurate.
    is_blended: bool = False


@dataclass(frozen=True)
class ModelFile:
    """A validated model file's path, SHA-256 digest and metadata."""

    path: Path
    digest: str
    info: ModelInfo

    @classmethod
    def load(cls, path: Path | str | None = None) -> "ModelFile":
        """Read and validate the model file at `path`, which may be a shipped model's name (default: `edge`)."""
        path = resolve_model_path(path)
        if not path.is_file():
            raise UserError(f"there is no model file at {path}", "check the path, or omit it for the shipped model")
        if path.suffix.lower() in (".safetensors", ".pt", ".pth"):
            raise UserError(
                f"{path} is a checkpoint", f"make a model file with python -m export.to_onnx {path} -o model.onnx"
            )
        content = path.read_bytes()
        info = _read_info(path, content)
        info.is_blended |= info.preset == "large" and is_shipped_large(path)
        return cls(path, hashlib.sha256(content).hexdigest(), info)


def _read_info(path: Path, content: bytes) -> ModelInfo:
    """Parse the metadata in `content`, and verify the format version and the checksum. `path` is for messages."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    corrupt_error = UserError(
        f"{path} is corrupt, modified or not an ONNX model", "copy it again, or make one with python -m export.to_onnx"
    )
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception:  # ONNX Runtime's errors share no narrower base class
        raise corrupt_error from None
    metadata = session.get_modelmeta().custom_metadata_map
    if VERSION_KEY not in metadata:
        raise UserError(f"{path} is not an l2hcount model", "make one with python -m export.to_onnx")
    if metadata[VERSION_KEY] != str(FORMAT_VERSION):
        raise UserError(
            f"{path} has model format {metadata[VERSION_KEY]} and this release reads {FORMAT_VERSION}",
            "upgrade l2hcount",
        )
    checksum = metadata.get(CHECKSUM_KEY, "")
    if hashlib.sha256(content.replace(checksum.encode(), BLANK_CHECKSUM.encode(), 1)).hexdigest() != checksum:
        raise corrupt_error
    try:
        return ModelInfo.model_validate_json(metadata.get(INFO_KEY, ""))
    except ValidationError:
        raise corrupt_error from None
