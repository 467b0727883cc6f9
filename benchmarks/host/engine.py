"""Compares the time from a frame in host memory to its count with the time of the engine alone."""

from collections import deque

from runtime import Counter
from runtime.backends.tensorrt import TensorRTBackend
from runtime.benchmark.backends import measure_engine_only_ms
from runtime.benchmark.table import TableRow
from runtime.benchmark.timing import measure_median_ms
from runtime.common.resize import resize_frame
from runtime.common.types import Frame

_BURST_FRAME_COUNT = 20


def measure_engine_overhead(counter: Counter, source_frame: Frame, duration_s: float) -> TableRow:
    """Time `source_frame` at the resolution that `counter` selects, to which a camera's decoder has scaled it.

    `pipelined_ms` is the time per frame while frames overlap, as in a busy site. `single_ms` is one frame's latency.
    """
    size_wh = counter.count(source_frame).size_wh
    frame, selector = resize_frame(source_frame, size_wh), counter.sizer(size_wh)
    backend = counter.get_backend(size_wh)
    if isinstance(backend, TensorRTBackend):
        engine_ms = measure_engine_only_ms(backend, frame, duration_s)
    else:
        engine_ms = measure_median_ms(lambda: backend.predict_density(frame), duration_s)
    single_ms = measure_median_ms(lambda: counter.count(frame, selector), duration_s)
    pending_results = deque(counter.submit(frame, selector) for _ in range(counter.in_flight - 1))

    def count_burst() -> None:
        for _ in range(_BURST_FRAME_COUNT):
            pending_results.append(counter.submit(frame, selector))
            pending_results.popleft().result()

    pipelined_ms = measure_median_ms(count_burst, duration_s) / _BURST_FRAME_COUNT
    return {
        "size": "{}x{}".format(*size_wh),
        "engine_ms": engine_ms,
        "pipelined_ms": pipelined_ms,
        "pipelined_ratio": pipelined_ms / engine_ms,
        "single_ms": single_ms,
        "single_ratio": single_ms / engine_ms,
    }
