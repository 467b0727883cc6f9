"""Tests of the ONNX Runtime backend's errors, and of its session options for each simulated CPU class."""

from contextlib import closing

import cv2
import numpy as np
import onnxruntime
import pytest
from packaging.version import Version

from runtime import Counter, UserError
from runtime.backends import cpu
from runtime.backends.engine_cache import EngineFile
from runtime.backends.model_file import SHIPPED_MODEL, SHIPPED_NAMES, ModelFile, resolve_model_path
from runtime.backends.onnx_runtime import OnnxRuntimeBackend
from runtime.backends.selector import BackendSelector, load_engine
from runtime.pipeline.cross_check_worker import predict_large_density
from tests.support.commands import get_error_line, run_module
from tests.support.onnx_graphs import build_matmul_graph, write_failing_model

CPU_FEATURES = {"avx2": {"avx2"}, "vnni": {"avx2", "avx_vnni"}, "arm_dot_product": {"asimddp"}, "none": set()}
SIZE_WH = (288, 192)


@pytest.fixture(params=CPU_FEATURES)
def cpu_class(request, monkeypatch):
    monkeypatch.setattr(cpu, "_read_cpu_features", lambda: CPU_FEATURES[request.param])
    monkeypatch.setattr(cpu.platform, "system", lambda: "Linux")
    return request.param


@pytest.fixture(scope="module")
def frame(demo_frame):
    return demo_frame[130 : 130 + SIZE_WH[1], 330 : 330 + SIZE_WH[0]].copy()


@pytest.fixture(scope="module")
def expected_counts(frame):
    """Return each shipped model's count without graph optimisation, which no CPU-specific option affects."""
    counts = {
        name: OnnxRuntimeBackend(resolve_model_path(name), optimise=False).predict_count(frame)
        for name in SHIPPED_NAMES
    }
    assert min(counts.values()) > 1
    return {name: pytest.approx(count, rel=0.05) for name, count in counts.items()}


@pytest.fixture(scope="module")
def shipped_engine():
    return EngineFile.open(SHIPPED_MODEL.with_suffix(".cpu.engine"))


@pytest.mark.parametrize("precision", ["auto", "fp32"])
@pytest.mark.parametrize("name", SHIPPED_NAMES)
def test_shipped_model_counts_on_every_cpu_class(cpu_class, name, precision, frame, expected_counts):
    with Counter(name, precision, size_wh=SIZE_WH, on_cpu=True) as counter:
        assert counter.predictor.submit_resized(frame).result().count == expected_counts[name]


def test_shipped_engine_counts_on_every_cpu_class(cpu_class, shipped_engine, frame, expected_counts):
    with load_engine(shipped_engine) as backend:
        assert backend.predict_count(frame) == expected_counts["edge"]


def test_cross_check_counts_on_every_cpu_class(cpu_class, frame, expected_counts):
    assert predict_large_density(frame).sum() == expected_counts["large"]


def test_int8_activations_with_eight_bit_weights_get_overflow_protection(
    cpu_class, shipped_engine, frame, expected_counts
):
    with OnnxRuntimeBackend(shipped_engine.read_payload(), seven_bit_weights=False) as backend:
        option = backend._session.get_session_options().get_session_config_entry("session.x64quantprecision")
        assert option == ("1" if cpu_class in ("avx2", "none") else "0")
        assert backend.predict_count(frame) == expected_counts["edge"]


@pytest.mark.parametrize("cpu_class", ["avx2"], indirect=True)
def test_int8_model_file_gets_overflow_protection(cpu_class, shipped_engine, tmp_path):
    path = tmp_path / "int8.onnx"
    path.write_bytes(shipped_engine.read_payload())
    model = ModelFile(path, "0" * 64, shipped_engine.info.model.model_copy(update={"precision": "int8"}))
    with closing(BackendSelector(model, "fp32", 288, SIZE_WH, wait_for_engine=True, on_cpu=True)) as selector:
        options = selector.get_backend(SIZE_WH)._session.get_session_options()
    assert options.get_session_config_entry("session.x64quantprecision") == "1"


@pytest.mark.skipif(
    not cpu.has_avx2() or Version(onnxruntime.__version__) < Version("1.32"), reason="needs AVX2 and ONNX Runtime 1.32"
)
def test_int8_products_match_integer_arithmetic_without_overflow():
    random = np.random.default_rng(0)
    weights = random.choice(np.array([-127, 127], np.int8), (128, 32))
    weights[:, 0] = 127
    activations = random.uniform(100, 127, (8, 128)).astype(np.float32)
    activations[:, ::32] = 127  # sets the scale of each block of 32 values to 1
    with OnnxRuntimeBackend(build_matmul_graph(weights), int8_products=True) as backend:
        np.testing.assert_allclose(backend.predict_density(activations), activations.round() @ weights, atol=0.1)


def test_load_failure_raises_user_error(capfd):
    with pytest.raises(UserError, match=r"ONNX Runtime \S+ failed to load the graph: InvalidProtobuf"):
        OnnxRuntimeBackend(b"not a graph")
    assert capfd.readouterr() == ("", "")


def test_inference_failure_is_one_line_without_traceback(tmp_path, frame):
    cv2.imwrite(str(tmp_path / "photo.png"), frame)
    model = write_failing_model(tmp_path / "failing.onnx")
    process = run_module("runtime.count", str(tmp_path / "photo.png"), f"--model={model}")
    assert f"failed to run {model} on a " in get_error_line(process)
    assert process.stderr.count("Reshape node") == 1


def test_closed_backend_raises_user_error(frame):
    backend = OnnxRuntimeBackend(SHIPPED_MODEL)
    backend.close()
    with pytest.raises(UserError, match="closed"):
        backend.predict_density(frame)
