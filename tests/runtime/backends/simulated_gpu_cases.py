"""Tests that read the fake GPU's counters. test_simulated_gpu.py runs them in a process that uses the fake GPU."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorrt

from calib.quantize import build_fp16_graph
from export.tensorrt.builder import compile_graph
from export.tensorrt.engine import BuildRequest, build_engine
from export.tensorrt.target import detect_tensorrt_platform
from runtime import Counter, UserError
from runtime.backends import nvidia, selector
from runtime.backends.cuda import list_installed_libraries
from runtime.backends.engine_cache import EngineFile, EngineInfo, EngineKey
from runtime.backends.model_file import SHIPPED_MODEL, ModelFile
from runtime.backends.onnx_runtime import OnnxRuntimeBackend
from runtime.backends.tensorrt import SLOT_COUNT, TensorRTBackend
from runtime.backends.tensorrt_contexts import DEDICATED_CONTEXT_MIN_RUNS, MAX_IDLE_RUNS
from tests.simulated_gpu import read_driver_counter

pytestmark = pytest.mark.gpu
MODEL = ModelFile.load()
MAX_WH = (576, 576)
WARMUP_FRAME_COUNT = SLOT_COUNT * (DEDICATED_CONTEXT_MIN_RUNS + 1)


def create_engine_key(precision, max_wh=MAX_WH):
    return EngineKey(
        model_digest=MODEL.digest,
        platform=detect_tensorrt_platform(),
        precision=precision,
        min_wh=(1, 1),
        max_wh=max_wh,
    )


@pytest.fixture(scope="module")
def plan():
    return compile_graph(build_fp16_graph(SHIPPED_MODEL), create_engine_key("fp16"), MAX_WH)


def test_timing_cache_merges_entries_of_concurrent_build(empty_cache_directory, monkeypatch):
    graph, key = build_fp16_graph(SHIPPED_MODEL), create_engine_key("fp16")
    original_build = tensorrt.Builder.build_serialized_network

    def build_after_concurrent_build(*arguments):
        monkeypatch.setattr(tensorrt.Builder, "build_serialized_network", original_build)
        compile_graph(graph, key, MAX_WH)
        return original_build(*arguments)

    monkeypatch.setattr(tensorrt.Builder, "build_serialized_network", build_after_concurrent_build)
    compile_graph(graph, key, MAX_WH)
    assert [path.read_bytes() for path in empty_cache_directory.glob("*.timings")] == [b"timed;timed;"]


def test_only_tensorrt_8_5_retries_with_the_preview_feature(empty_cache_directory, monkeypatch, caplog):
    monkeypatch.setenv("SIMULATED_NO_KERNEL", "1")
    arguments = build_fp16_graph(SHIPPED_MODEL), create_engine_key("fp16"), MAX_WH
    if tensorrt.__version__.startswith("8.5"):
        assert compile_graph(*arguments)
        assert "building again with FASTER_DYNAMIC_SHAPES_0805" in caplog.text
    else:
        with pytest.raises(UserError, match="Could not find any implementation"):
            compile_graph(*arguments)
    assert len(list(empty_cache_directory.glob("*.timings"))) == 1


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_failed_build_suggests_fp16_only_for_int8(precision, empty_cache_directory, monkeypatch):
    monkeypatch.setattr(tensorrt.Builder, "build_serialized_network", lambda *arguments: None)
    with pytest.raises(UserError, match="could not build the engine") as error:
        compile_graph(build_fp16_graph(SHIPPED_MODEL), create_engine_key(precision), MAX_WH)
    assert ("--fp16" in error.value.remedy) == (precision == "int8")


@pytest.fixture(params=list_installed_libraries())
def library(request):
    """Yield a CUDA library's name, then check that nothing has leaked and that the context is alive but not current."""
    yield request.param
    assert [read_driver_counter(name) for name in ("allocations", "handles", "destroyed", "depth")] == [0, 0, 0, 0]
    assert tensorrt.counts.contexts == 0


@pytest.fixture(scope="module")
def frames(demo_frame):
    return demo_frame[170:202, 500:564], demo_frame[170:234, 500:532]


@pytest.fixture(scope="module")
def reference():
    return OnnxRuntimeBackend(SHIPPED_MODEL)


def test_convolutions_use_fp16_and_output_activation_uses_fp32(plan, library):
    with TensorRTBackend(plan, MAX_WH, library) as backend:
        layers = json.loads(backend.inspect_layers())["Layers"]
    assert {(layer["Name"].split()[0], layer["Weights"]["Type"]) for layer in layers} == {
        ("Conv", "FP16"),
        ("Softplus", "FP32"),
    }


def test_recurring_shapes_run_without_reshapes_or_allocations(plan, library, frames):
    def read_counters():
        names = "allocations", "graph_launches", "waits", "copies"
        return np.array([tensorrt.counts.reshapes, *map(read_driver_counter, names)])

    with TensorRTBackend(plan, MAX_WH, library) as backend:
        frame_sequence = [*frames, frames[0]]  # an odd number, so that each shape uses each slot
        for frame in frame_sequence * WARMUP_FRAME_COUNT:
            backend.predict_density(frame)
        initial_counters = read_counters()
        for frame in frame_sequence * 4:
            backend.predict_density(frame)
        launch_count = 12 if library == "cuda-bindings" else 0
        copy_count = 0 if nvidia.has_integrated_gpu() else 24
        assert list(read_counters() - initial_counters) == [0, 0, launch_count, 12, copy_count]


def test_non_recurring_sizes_share_one_context(plan, library, frames):
    with TensorRTBackend(plan, MAX_WH, library) as backend:
        for width in range(1, 20):
            backend.predict_density(frames[0][:, :width])
        assert tensorrt.counts.contexts == 1


def test_idle_context_is_reassigned_to_new_size(plan, library, frames, monkeypatch):
    monkeypatch.setattr("runtime.backends.tensorrt_engine.MAX_CONTEXT_COUNT", SLOT_COUNT)
    monkeypatch.setattr("runtime.backends.tensorrt_contexts.MAX_IDLE_RUNS", min(MAX_IDLE_RUNS, 4))
    with TensorRTBackend(plan, MAX_WH, library) as backend:
        for frame in frames:
            for _ in range(WARMUP_FRAME_COUNT):
                backend.predict_density(frame)
        reshapes = tensorrt.counts.reshapes
        for _ in range(4):
            backend.predict_density(frames[1])
        assert (tensorrt.counts.reshapes, tensorrt.counts.contexts) == (reshapes, 1 + SLOT_COUNT)


@pytest.mark.skipif(nvidia.is_tensorrt_older_than(11), reason="the fake has a runtime config from version 11")
def test_rtx_contexts_share_scratch_memory_and_skip_graph_capture(plan, library, frames, monkeypatch):
    monkeypatch.setattr(nvidia, "is_rtx", lambda: True)
    launches = read_driver_counter("graph_launches")
    with TensorRTBackend(plan, MAX_WH, library) as backend:
        assert len({backend.predict_count(frames[0]) for _ in range(WARMUP_FRAME_COUNT)}) == 1
        assert tensorrt.counts.contexts == 1 + SLOT_COUNT
        assert read_driver_counter("bytes") < 2 * backend.scratch_bytes
    assert read_driver_counter("graph_launches") == launches


def test_capture_failure_is_logged_once_and_inference_continues(plan, library, frames, reference, monkeypatch, caplog):
    monkeypatch.setenv("SIMULATED_NO_CAPTURE", "1")
    with TensorRTBackend(plan, MAX_WH, library) as backend:
        counts = [backend.predict_count(frames[1]) for _ in range(WARMUP_FRAME_COUNT + 4)]
    assert counts == pytest.approx([reference.predict_count(frames[1])] * len(counts), rel=0.02)
    assert caplog.text.count("without CUDA graphs") == (library == "cuda-bindings")


@pytest.mark.parametrize("memory_mb", [1, 20, 36])  # too little for the weights, the activations, the buffers
def test_out_of_memory_raises_user_error_without_leaks(plan, library, monkeypatch, memory_mb):
    monkeypatch.setenv("SIMULATED_MEMORY_MB", str(memory_mb))
    with pytest.raises(UserError, match="out of memory"):
        TensorRTBackend(plan, MAX_WH, library)


def test_sizes_share_context_when_context_allocation_fails(plan, library, frames, monkeypatch, caplog):
    with TensorRTBackend(plan, MAX_WH, library) as backend:
        monkeypatch.setenv("SIMULATED_MEMORY_MB", "0")
        assert len({backend.predict_count(frames[0]) for _ in range(WARMUP_FRAME_COUNT)}) == 1
    assert caplog.text.count("share a context") == 1


def test_oversized_frame_is_counted_in_tiles(plan, library, demo_frame, reference):
    frame = demo_frame[170:234]
    with TensorRTBackend(plan, MAX_WH, library, tiling_info=MODEL.info) as backend:
        collect_density = backend.submit_frame(frame)
    expected = reference.predict_density(frame)
    assert np.abs(collect_density() - expected).sum() < 0.01 * expected.sum()


def test_backends_can_be_created_used_and_closed_on_different_threads(plan, library, frames, reference):
    def call_in_new_thread(function, *arguments):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *arguments).result()

    def count_after_warmup(backend, frame):
        return [backend.predict_count(frame) for _ in range(WARMUP_FRAME_COUNT + 2)][-1]

    backends = [call_in_new_thread(TensorRTBackend, plan, MAX_WH, library) for _ in frames]
    with ThreadPoolExecutor(2) as pool:
        counts = list(pool.map(count_after_warmup, backends, frames))
    assert counts == pytest.approx(list(map(reference.predict_count, frames)), rel=0.02)
    call_in_new_thread(backends[0].close)
    assert backends[1].predict_count(frames[1]) == counts[1]
    with pytest.raises(UserError, match="closed"):
        backends[0].predict_count(frames[0])


@pytest.mark.skipif(not nvidia.is_tensorrt_older_than(8, 6), reason="this TensorRT supports large")
def test_large_model_error_names_minimum_tensorrt_version():
    large = ModelFile(MODEL.path, MODEL.digest, MODEL.info.model_copy(update={"preset": "large"}))
    with pytest.raises(UserError, match=r"needs TensorRT 8\.6 or later"):
        build_engine(BuildRequest(large))


def test_untiled_engine_file_loads_by_path_and_from_cache(
    library, frames, reference, empty_cache_directory, monkeypatch
):
    monkeypatch.setenv("L2HCOUNT_CUDA", library)
    key = create_engine_key("fp32", (3840, 3840))
    plan = compile_graph(SHIPPED_MODEL.read_bytes(), key, MAX_WH)
    info = EngineInfo(key=key, model=MODEL.info, drift=0, latency_ms=1, payload_digest=hashlib.sha256(plan).hexdigest())
    header = info.model_dump_json(exclude={"key": {"tile_wh"}, "memory_mb": True, "seven_bit_weights": True})
    path = empty_cache_directory / key.file_name
    path.write_bytes(b"l2hcount engine 1\n" + header.encode() + b"\n" + plan)
    with selector.load_engine(EngineFile.open(path)) as backend:
        assert backend.predict_count(frames[1]) == pytest.approx(reference.predict_count(frames[1]), rel=0.001)
    with Counter(wait_for_engine=False) as counter:
        assert counter.count(frames[1], counter.sizer(frames[1].shape[1::-1])).count == pytest.approx(
            reference.predict_count(frames[1]), rel=0.001
        )
        assert "is being built" not in counter.description
        assert read_driver_counter("bytes") > 0
