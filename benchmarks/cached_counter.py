"""Counters that cache each network output on disk, so that a benchmark is cheap to repeat.

Only density maps are cached. All post-processing runs each time, so a change to it is never hidden by the cache.
"""

import hashlib
import io
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from runtime import Counter, Recount, Result
from runtime.backends.model_file import ModelFile
from runtime.common.files import write_atomically
from runtime.common.types import Density, Frame
from runtime.counting.predictor import Predictor


class CachedFp32Counter:
    """Counts still images with the model `name` in FP32. The probe model of `large` keeps its default precision."""

    def __init__(self, name: str, cache_directory: Path) -> None:
        self.name = Path(name).stem
        self.model = ModelFile.load(name)
        self._counter = Counter(name, "fp32", on_cpu=True)
        self._predictor = wrap_with_cache(self._counter.predictor, cache_directory / self.model.digest[:16])
        if probe := self._predictor.probe:
            probe_directory = cache_directory / f"{ModelFile.load().digest[:16]}-scout"
            self._predictor = replace(self._predictor, probe=wrap_with_cache(probe, probe_directory))

    def count_frame(self, frame: Frame) -> Result:
        return self._predictor.submit_frame(frame, self._counter.sizer()).result()


class CachedStreamCounter:
    """Counts video frames at their native resolution, in the precision that a stream uses on this CPU."""

    def __init__(self, model: Path | None, cache_directory: Path) -> None:
        self._counter = Counter(model, on_cpu=True)
        cache_key = hashlib.sha1(f"{ModelFile.load(model).digest} {self._counter.description}".encode()).hexdigest()
        self._predictor = wrap_with_cache(Predictor(self._counter.predictor.network), cache_directory / cache_key[:16])

    def count_frame(self, frame: Frame, recount: Recount | None = None) -> Result:
        size_selector = self._counter.sizer((frame.shape[1], frame.shape[0]))
        return self._predictor.submit_frame(frame, size_selector, recount=recount).result()


def wrap_with_cache(predictor: Predictor, cache_directory: Path) -> Predictor:
    """Return a copy of `predictor` whose network reads and writes density maps in `cache_directory`."""

    def predict_density(frame: Frame) -> Density:
        return predictor.network.submit_frame(frame)()

    def submit_frame(frame: Frame) -> Callable[[], Density]:
        density = load_or_compute(cache_directory, frame, predict_density)
        return lambda: density

    return replace(predictor, network=predictor.network._replace(submit_frame=submit_frame))


def load_or_compute(cache_directory: Path, frame: Frame, compute: Callable[[Frame], np.ndarray]) -> np.ndarray:
    """Return `compute(frame)`, cached in `cache_directory` under a hash of the frame's pixels."""
    path = cache_directory / f"{hashlib.sha256(frame.tobytes()).hexdigest()[:20]}-{frame.shape[1]}.npy"
    if not path.exists():
        buffer = io.BytesIO()
        np.save(buffer, compute(frame))
        write_atomically(path, buffer.getvalue())
    return np.load(path)
