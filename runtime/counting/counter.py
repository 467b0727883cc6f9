"""The Python API: `Counter().count(frame)`."""

from collections import deque
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from runtime.backends.base import Backend
from runtime.backends.engine_cache import EngineFile, is_engine_file
from runtime.backends.model_file import ModelFile, resolve_model_path
from runtime.backends.selector import BackendSelector, FixedEngineSelector
from runtime.common.errors import UserError
from runtime.common.precisions import PRECISION_CHOICES
from runtime.common.types import Frame, ModelIdentity, Size
from runtime.counting.incremental import DensityCollector, NetworkHandle, Recount
from runtime.counting.predictor import PendingResult, Predictor, Result
from runtime.counting.scene_model import SceneEstimateCache
from runtime.counting.size_selector import InputSizeSelector, get_typical_size_wh, validate_side

__all__ = ["Counter", "PendingResult", "Recount", "Result"]


class Counter:
    """Counts the people in frames with the fastest available backend. Use it from one thread at a time.

    Args:
        model: "edge" (the default, and fast), "large" (the most accurate, blended with "edge"), or the path of a
            model file or an engine file.
        precision: "fp32", "fp16" or "int8". "auto" selects the fastest precision whose counts were verified.
        max_side: The maximum inference resolution, in pixels of the longer side. The default is the model's limit.
        size_wh: A fixed bounding size in pixels for every frame, which disables automatic resolution selection.
        wait_for_engine: If False, count on the CPU while a missing TensorRT engine is built, and then switch to it.
        on_cpu: If True, do not use the GPU.
        threads: The maximum number of CPU threads for inference. The default is one for each core.
    """

    def __init__(
        self,
        model: Path | str | None = None,
        precision: str = "auto",
        max_side: int | None = None,
        size_wh: Size | None = None,
        wait_for_engine: bool = True,
        on_cpu: bool = False,
        threads: int | None = None,
    ) -> None:
        if precision not in PRECISION_CHOICES:
            raise UserError(f"unknown precision {precision!r}", f"use one of {', '.join(PRECISION_CHOICES)}")
        self._size_wh = size_wh
        self._backend_selector: BackendSelector | FixedEngineSelector
        model_path = resolve_model_path(model)
        if is_engine_file(model_path):
            engine = EngineFile.open(model_path)
            if precision not in ("auto", engine.info.key.precision):
                raise UserError(
                    f"{model} is an {engine.info.key.precision} engine, but precision is {precision}",
                    "pass the model file instead",
                )
            self.info = engine.info.model
            self.model_identity = ModelIdentity(model_path.name, engine.info.key.model_digest)
            self.max_side = min(self._resolve_max_side(max_side), max(engine.info.key.max_wh))
            self._backend_selector = FixedEngineSelector(engine, threads)
        else:
            model_file = ModelFile.load(model)
            self.info = model_file.info
            self.model_identity = ModelIdentity(model_path.name, model_file.digest)
            self.max_side = self._resolve_max_side(max_side)
            expected_size_wh = size_wh or get_typical_size_wh(self.max_side)
            self._backend_selector = BackendSelector(
                model_file, precision, self.max_side, expected_size_wh, wait_for_engine, on_cpu, threads
            )
        self._probe_counter = open_probe_counter(self.info.preset, self.max_side, wait_for_engine, on_cpu, threads)
        # The patch margins were not measured for the `paper` preset.
        supports_patches = self._backend_selector.on_cpu and self.info.preset != "paper"
        patch_grid_px = self.info.multiple if supports_patches else None
        self.predictor: Predictor = Predictor(
            network=NetworkHandle(self._submit_to_backend, self.info.stride, patch_grid_px),
            probe=self._probe_counter.predictor if self._probe_counter else None,
            blend=self.info.is_blended,
            interval_calibration=self.info.interval_calibration,
            scene_estimates=SceneEstimateCache() if self.info.uses_scene_model else None,
        )

    def _resolve_max_side(self, max_side: int | None) -> int:
        """Return `max_side`, or by default the larger of the model's limit and the fixed `size_wh`."""
        fixed_side = max(self._size_wh) if self._size_wh else 0
        return validate_side(max_side or max(self.info.max_side, fixed_side))

    @property
    def description(self) -> str:
        """The active backend and the reason why it was selected."""
        return self._backend_selector.description

    @property
    def in_flight(self) -> int:
        """The number of frames that the backend can process concurrently. It can change after an engine build."""
        return self._backend_selector.in_flight

    def sizer(self, size_wh: Size | None = None) -> InputSizeSelector:
        """Create a resolution selector. Pass the same one with each frame of a camera to keep its resolution stable.

        Args:
            size_wh: A fixed bounding size in pixels, which overrides the counter's own.
        """
        size_wh = size_wh or self._size_wh
        if size_wh:
            size_wh = min(size_wh[0], self.max_side), min(size_wh[1], self.max_side)
        return InputSizeSelector(self.max_side, size_wh, allow_upscale=self.info.any_scale)

    def count(self, frame: Frame, sizer: InputSizeSelector | None = None, recount: Recount | None = None) -> Result:
        """Count one uint8 BGR frame of any size. See `submit` for `sizer` and `recount`."""
        return self.submit(frame, sizer, recount=recount).result()

    def count_batch(self, frames: Iterable[Frame]) -> list[Result]:
        """Return the result of `count` for each of `frames`, which are unrelated and may differ in size.

        `frames` may be a generator or a [batch, height, width, 3] array. On a GPU, uploads overlap inference.
        """
        if isinstance(frames, np.ndarray) and frames.ndim != 4:
            raise UserError(
                f"expected a batch x height x width x 3 array, got {frames.shape}", "use count for a single frame"
            )
        results = []
        pending_results: deque[PendingResult] = deque()
        for index, frame in enumerate(frames):
            try:
                pending_results.append(self.submit(frame))
            except UserError as error:
                raise UserError(f"frames[{index}]: {error.cause}", error.remedy) from None
            if len(pending_results) >= self.in_flight:
                results.append(pending_results.popleft().result())
        return results + [pending.result() for pending in pending_results]

    def submit(
        self,
        frame: Frame,
        sizer: InputSizeSelector | None = None,
        source_wh: Size | None = None,
        recount: Recount | None = None,
    ) -> PendingResult:
        """Start counting `frame`. On a GPU, the next frame's upload can overlap this frame's inference.

        Args:
            frame: A uint8 BGR array. The caller may reuse its memory as soon as this method returns.
            sizer: The camera's resolution selector, from `Counter.sizer`.
            source_wh: The camera's native size, if the decoder has downscaled `frame` to `sizer.get_decode_size_wh`.
            recount: Pass the same `Recount()` with every frame of a fixed camera to recount only changed regions.
        """
        _validate_frame(frame)
        return self.predictor.submit_frame(frame, sizer or self.sizer(), source_wh, recount)

    def get_backend(self, size_wh: Size) -> Backend:
        """Return the backend that counts frames at the inference resolution `size_wh`."""
        return self._backend_selector.get_backend(size_wh)

    def _submit_to_backend(self, resized_frame: Frame) -> DensityCollector:
        height, width = resized_frame.shape[:2]
        return self.get_backend((width, height)).submit_frame(resized_frame)

    def close(self) -> None:
        self._backend_selector.close()
        if self._probe_counter:
            self._probe_counter.close()

    def __enter__(self) -> "Counter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_probe_counter(
    preset: str, max_side: int, wait_for_engine: bool, on_cpu: bool, threads: int | None = None
) -> Counter | None:
    """Open the counter that selects the inference resolution for `preset`, or return None if it needs none.

    `large` uses `edge` for this, because `edge` needs a tenth of the computation.
    """
    if preset != "large":
        return None
    return Counter("edge", max_side=max_side, wait_for_engine=wait_for_engine, on_cpu=on_cpu, threads=threads)


def _validate_frame(frame: object) -> None:
    if not isinstance(frame, np.ndarray):
        raise UserError(
            f"expected a frame as a numpy array, got {type(frame).__name__}", "use runtime.read_image for a file"
        )
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
        raise UserError(
            f"expected a uint8 BGR frame of height x width x 3, got {frame.dtype} {frame.shape}", "convert the array"
        )
