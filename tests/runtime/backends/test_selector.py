"""Tests of backend selection on the CPU, and of the selector's state transitions with a fake GPU and builder."""

from pathlib import Path
from unittest.mock import Mock

import pytest

from runtime.backends import cpu, selector
from runtime.backends.engine_cache import CPU_PLATFORM, EngineFile, EngineInfo, EnginePlatform, list_cached_engines
from runtime.backends.model_file import ModelFile
from runtime.backends.selector import BackendSelector
from runtime.common.errors import UserError

SIZE_WH = (64, 64)
GPU_PLATFORM = EnginePlatform(library="TensorRT 10.3", device="Fake GPU")


@pytest.fixture(scope="module")
def model():
    return ModelFile.load()


@pytest.fixture
def shipped_engine(model, empty_cache_directory):
    [engine] = [engine for engine in list_cached_engines(model) if engine.info.key.platform == CPU_PLATFORM]
    return engine


@pytest.fixture
def gpu_engine(shipped_engine):
    key = shipped_engine.info.key.model_copy(update={"platform": GPU_PLATFORM, "precision": "fp16"})
    return EngineFile(Path("gpu.engine"), shipped_engine.info.model_copy(update={"key": key}))


@pytest.fixture
def fake_gpu(monkeypatch, shipped_engine):
    """Replace the platform, the cache, the loader and the builder with mocks, and return their parent mock."""
    mocks = Mock()
    mocks.detect_platform.return_value = GPU_PLATFORM, "through a mock"
    mocks.list_cached_engines.return_value = []
    mocks.EngineBuildProcess.return_value.has_ended = False
    for name in ("detect_platform", "list_cached_engines", "load_engine", "EngineBuildProcess"):
        monkeypatch.setattr(selector, name, getattr(mocks, name))
    return mocks


def finish_build(fake_gpu, error_message=None):
    process = fake_gpu.EngineBuildProcess.return_value
    process.has_ended = True
    process.wait_for_error.return_value = error_message


def get_session_options(backend_selector):
    return backend_selector.get_backend(SIZE_WH)._session.get_session_options()


@pytest.mark.parametrize(
    ("features", "seven_bit_weights", "expected_precision"),
    [({"avx2"}, True, "INT8"), ({"avx2"}, False, "FP32"), ({"sse2"}, True, "FP32"), ({"avx_vnni"}, False, "INT8")],
)
def test_auto_selects_int8_only_if_fast_kernels_cannot_overflow(
    monkeypatch, model, shipped_engine, features, seven_bit_weights, expected_precision
):
    info = shipped_engine.info.model_copy(update={"seven_bit_weights": seven_bit_weights})
    monkeypatch.setattr(cpu, "_read_cpu_features", lambda: features)
    monkeypatch.setattr(selector, "list_cached_engines", lambda _: [EngineFile(shipped_engine.path, info)])
    backend_selector = BackendSelector(model, "auto", 64, SIZE_WH, wait_for_engine=True, on_cpu=True)
    assert expected_precision in backend_selector.description
    if expected_precision == "INT8":
        assert get_session_options(backend_selector).get_session_config_entry("session.x64quantprecision") == "0"


def test_seven_bit_weights_defaults_to_false(shipped_engine):
    header = shipped_engine.info.model_dump_json(exclude={"seven_bit_weights"})
    assert EngineInfo.model_validate_json(header).seven_bit_weights is False


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_thread_count_is_passed_to_session(model, precision):
    backend_selector = BackendSelector(model, precision, 64, SIZE_WH, wait_for_engine=True, on_cpu=True, threads=3)
    assert get_session_options(backend_selector).intra_op_num_threads == 3


def test_successful_background_build_switches_to_engine(model, fake_gpu, gpu_engine):
    backend_selector = BackendSelector(model, "auto", 64, SIZE_WH, wait_for_engine=False, on_cpu=False)
    assert "is being built" in backend_selector.description
    fake_gpu.list_cached_engines.return_value = [gpu_engine]
    finish_build(fake_gpu)
    assert backend_selector.get_backend(SIZE_WH) is fake_gpu.load_engine.return_value
    assert backend_selector.description == "TensorRT 10.3, FP16, on Fake GPU: through a mock"


def test_failed_build_falls_back_to_cpu_with_one_warning(model, fake_gpu, caplog):
    backend_selector = BackendSelector(model, "auto", 64, SIZE_WH, wait_for_engine=False, on_cpu=False)
    finish_build(fake_gpu, "no memory")
    for _ in range(3):
        backend_selector.get_backend(SIZE_WH)
    assert backend_selector.description.endswith("could not be built or loaded: no memory")
    assert [record.levelname for record in caplog.records].count("WARNING") == 1
    assert fake_gpu.EngineBuildProcess.call_count == 1


def test_failed_build_raises_for_every_frame_with_explicit_precision(model, fake_gpu):
    backend_selector = BackendSelector(model, "fp16", 64, SIZE_WH, wait_for_engine=False, on_cpu=False)
    finish_build(fake_gpu, "no memory")
    for _ in range(2):
        with pytest.raises(UserError, match="no memory"):
            backend_selector.get_backend(SIZE_WH)


def test_load_failure_starts_build_and_close_cancels_it(model, fake_gpu, gpu_engine):
    fake_gpu.list_cached_engines.return_value = [gpu_engine]
    fake_gpu.load_engine.side_effect = UserError("corrupt")
    BackendSelector(model, "auto", 64, SIZE_WH, wait_for_engine=False, on_cpu=False).close()
    fake_gpu.EngineBuildProcess.return_value.cancel.assert_called_once()
