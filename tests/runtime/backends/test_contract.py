"""Contract tests for every backend. The TensorRT cases need a GPU; test_simulated_gpu.py runs them on a fake one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from runtime.backends import nvidia
from runtime.backends.cuda import list_installed_libraries
from runtime.backends.model_file import SHIPPED_MODEL, ModelFile
from runtime.backends.onnx_runtime import OnnxRuntimeBackend
from runtime.backends.tensorrt import SLOT_COUNT, TensorRTBackend
from runtime.backends.tensorrt_contexts import DEDICATED_CONTEXT_MIN_RUNS
from runtime.common.errors import UserError

GPU_LIBRARIES = [pytest.param(library, marks=pytest.mark.gpu) for library in ("cuda-bindings", "pycuda")]
MAX_SIDE = 256
WARMUP_FRAME_COUNT = SLOT_COUNT * (DEDICATED_CONTEXT_MIN_RUNS + 1)  # after these, equal sizes use CUDA graphs


@pytest.fixture(scope="module")
def plan():
    from export.tensorrt.engine import BuildRequest, build_engine

    return build_engine(BuildRequest(ModelFile.load(), max_side=MAX_SIDE)).read_payload()


def open_backend(request, library):
    if library == "cpu":
        return OnnxRuntimeBackend(SHIPPED_MODEL)
    if not nvidia.get_gpu_name() or library not in list_installed_libraries():
        pytest.skip(f"needs a GPU and {library}")
    return TensorRTBackend(request.getfixturevalue("plan"), (MAX_SIDE, MAX_SIDE), library)


@pytest.fixture(params=["cpu", *GPU_LIBRARIES])
def backend(request):
    with open_backend(request, request.param) as opened_backend:
        yield opened_backend


@pytest.fixture(scope="module")
def assert_matches_reference():
    reference = OnnxRuntimeBackend(SHIPPED_MODEL)

    def assert_matches(density, frame):
        expected = reference.predict_density(frame)
        assert (density.shape, density.dtype) == (expected.shape, np.float32)
        assert np.abs(density - expected).sum() <= 0.02 * expected.sum() + 0.01

    return assert_matches


@pytest.fixture(scope="module")
def crops(demo_frame):
    return [demo_frame[170:266, left : left + 96] for left in range(300, 600, 20)]


@pytest.mark.parametrize("size_wh", [(1, 1), (33, 31), (250, 97), (MAX_SIDE, MAX_SIDE)])
def test_density_map_has_stride_8_for_any_frame_size(backend, assert_matches_reference, demo_frame, size_wh):
    frame = demo_frame[140:, 400:][: size_wh[1], : size_wh[0]]
    density = backend.predict_density(frame)
    assert density.shape == (-(-size_wh[1] // 8), -(-size_wh[0] // 8))
    assert_matches_reference(density, frame)


def test_in_flight_results_are_independent_of_reused_input_buffer(backend, assert_matches_reference, crops):
    assert len(crops) > WARMUP_FRAME_COUNT + 2
    buffer, collectors = crops[0].copy(), []
    for crop in crops:
        buffer[:] = crop
        collectors.append(backend.submit_frame(buffer))
        buffer[:] = 0
    for collect_density, crop in zip(collectors, crops, strict=True):
        assert_matches_reference(collect_density(), crop)


def test_frame_size_can_change_after_graph_capture(backend, assert_matches_reference, crops):
    frames = [*crops[: WARMUP_FRAME_COUNT + 3], crops[0][:64], crops[1], crops[2][:, :50]]
    for collect_density, frame in [(backend.submit_frame(frame), frame) for frame in frames]:
        assert_matches_reference(collect_density(), frame)


def test_alternating_frame_sizes_return_correct_maps(backend, assert_matches_reference, crops):
    frames = [crop[:64] if index % 3 else crop[:, :64] for index, crop in enumerate(crops * 3)]
    for collect_density, frame in [(backend.submit_frame(frame), frame) for frame in frames]:
        assert_matches_reference(collect_density(), frame)


def test_backend_is_usable_from_another_thread(backend, assert_matches_reference, crops):
    with ThreadPoolExecutor(1) as pool:
        assert_matches_reference(pool.submit(backend.predict_density, crops[3]).result(), crops[3])


@pytest.mark.parametrize("library", GPU_LIBRARIES)
def test_engine_remains_usable_after_rejecting_oversized_frame(
    request, library, assert_matches_reference, demo_frame, crops
):
    with open_backend(request, library) as backend:
        with pytest.raises(UserError, match="768x576"):
            backend.predict_density(demo_frame)
        assert_matches_reference(backend.predict_density(crops[0]), crops[0])
