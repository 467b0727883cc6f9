"""The engine file format and the engine cache.

An engine file consists of `MAGIC`, one line of JSON (`EngineInfo`) and the payload. The payload is a TensorRT plan, or
an INT8 ONNX graph for the CPU.
"""

import hashlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from runtime.backends.model_file import SHIPPED_MODEL, ModelFile, ModelInfo
from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from runtime.common.precisions import PRECISIONS, Precision
from runtime.common.types import Size

log = logging.getLogger(__name__)

MAGIC = b"l2hcount engine 1\n"


class EnginePlatform(BaseModel, frozen=True):
    """The inference library version and the device that an engine requires."""

    library: str
    device: str

    def __str__(self) -> str:
        return f"{self.library} on {self.device}"


CPU_PLATFORM = EnginePlatform(library="ONNX Runtime", device="the CPU")


class EngineKey(BaseModel, frozen=True):
    """The build parameters that identify an engine in the cache."""

    model_digest: str
    platform: EnginePlatform
    precision: Precision
    min_wh: Size
    max_wh: Size
    tile_wh: Size | None = None  # larger frames are split into tiles of this size; None disables tiling

    @property
    def profile_range_wh(self) -> tuple[Size, Size]:
        """The minimum and maximum input sizes of the plan's optimization profile."""
        return ((1, 1), self.tile_wh) if self.tile_wh else (self.min_wh, self.max_wh)

    @property
    def file_name(self) -> str:
        sizes = filter(None, (self.min_wh, self.max_wh, self.tile_wh))
        digest = hashlib.sha256(repr((str(self.platform), *sizes)).encode()).hexdigest()
        return f"{self.model_digest[:16]}-{self.precision}-{digest[:12]}.engine"

    def __str__(self) -> str:
        return f"{self.platform.library}, {self.precision.upper()}, on {self.platform.device}"

    def supports_size(self, size_wh: Size) -> bool:
        return all(low <= side <= high for low, side, high in zip(self.min_wh, size_wh, self.max_wh, strict=True))


class EngineInfo(BaseModel):
    """The JSON header of an engine file."""

    key: EngineKey
    model: ModelInfo
    drift: float  # the count error relative to FP32, as a fraction of the count
    latency_ms: float | None  # None if it was built on a machine that cannot run it
    payload_digest: str
    seven_bit_weights: bool = False  # if True, a CPU graph can use the fast INT8 kernels with only AVX2
    memory_mb: float | None = None  # GPU memory including buffers; None for the CPU, or if it was not recorded


@dataclass(frozen=True)
class EngineFile:
    """An engine file's path and header. The payload is read on demand."""

    path: Path
    info: EngineInfo

    @classmethod
    def open(cls, path: Path) -> "EngineFile":
        """Read and validate the header of the file at `path`."""
        with path.open("rb") as file:
            try:
                if file.read(len(MAGIC)) == MAGIC:
                    return cls(path, EngineInfo.model_validate_json(file.readline()))
            except ValidationError:
                pass
        raise UserError(f"{path} is corrupt or not an l2hcount engine", "build one with python -m export.build_engine")

    @classmethod
    def write(cls, path: Path, info: EngineInfo, payload: bytes) -> "EngineFile":
        write_atomically(path, MAGIC + info.model_dump_json().encode() + b"\n" + payload)
        return cls(path, info)

    def read_payload(self) -> bytes:
        """Return the payload after verifying its SHA-256 digest against the header."""
        payload = self.path.read_bytes()[len(MAGIC) :].partition(b"\n")[2]
        if hashlib.sha256(payload).hexdigest() != self.info.payload_digest:
            raise UserError(f"{self.path} is corrupt", "build it again with python -m export.build_engine")
        return payload


def is_engine_file(path: Path) -> bool:
    """Return whether `path` is a file that starts with `MAGIC` or has the suffix of a TensorRT engine."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC or path.suffix.lower() in (".engine", ".plan", ".trt")


def get_cache_directory() -> Path:
    """Return `$L2HCOUNT_CACHE`, or by default the `l2hcount` subdirectory of the XDG cache directory."""
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "l2hcount")
    return Path(os.environ.get("L2HCOUNT_CACHE") or default_directory).expanduser().absolute()


def list_cached_engines(model: ModelFile) -> list[EngineFile]:
    """Return the engines of `model` for all platforms, from the cache and from the shipped models' directory."""
    cached_paths = sorted(get_cache_directory().glob(f"{model.digest[:16]}-*.engine"))
    engines = []
    for path in (*cached_paths, *SHIPPED_MODEL.parent.glob("*.engine")):
        try:
            engines.append(EngineFile.open(path))
        except UserError:
            log.warning("skipping the corrupt engine %s", path)
    return [engine for engine in engines if engine.info.key.model_digest == model.digest]


def select_fastest_engine(engines: list[EngineFile], size_wh: Size) -> EngineFile | None:
    """Return the fastest of `engines` that supports `size_wh` and has a measured latency, or None.

    Latencies are comparable only within one size range. Between ranges, the lowest precision is preferred, and then
    the narrowest range.
    """
    fastest_by_range: dict[tuple[Size, Size], EngineFile] = {}
    for engine in sorted(engines, key=lambda engine: engine.info.latency_ms or 0):
        if engine.info.latency_ms is not None and engine.info.key.supports_size(size_wh):
            fastest_by_range.setdefault((engine.info.key.min_wh, engine.info.key.max_wh), engine)

    def compute_rank(engine: EngineFile) -> tuple[int, int]:
        key = engine.info.key
        return -PRECISIONS.index(key.precision), sum(key.max_wh) - sum(key.min_wh)

    return min(fastest_by_range.values(), key=compute_rank, default=None)
