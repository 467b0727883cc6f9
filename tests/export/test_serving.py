"""Tests of `export.to_onnx --layout nchw`."""

import configparser
import shlex

import numpy as np
import onnx
import pytest

torch = pytest.importorskip("torch")

from calib.drift import DRIFT_BUDGETS  # noqa: E402
from calib.quantize import build_fp16_graph, build_tensorrt_int8_graph  # noqa: E402
from calib.stress_frames import VALIDATION_FRAME_INDICES, generate_stress_frames  # noqa: E402
from export.serving.nchw_graph import convert_to_nchw, verify_nchw_graph  # noqa: E402
from export.tensorrt.builder import parse_graph  # noqa: E402
from export.to_onnx import export_nchw_model  # noqa: E402
from runtime import UserError  # noqa: E402
from runtime.backends import nvidia  # noqa: E402
from runtime.backends.model_file import ModelFile  # noqa: E402
from runtime.backends.onnx_runtime import open_session  # noqa: E402
from tests.export.test_to_onnx import SMALL_NETWORK_CONFIG, create_random_network  # noqa: E402
from tests.support.commands import get_error_line, run_module  # noqa: E402
from train.checkpoint import Checkpoint, load_checkpoint, save_checkpoint  # noqa: E402


def predict_batch(graph, frames):
    images = np.stack(frames)[..., ::-1].transpose(0, 3, 1, 2).astype(np.float32) / 255
    return open_session(graph, optimise=False).run(["density", "count"], {"image": images})


@pytest.fixture(scope="module", params=["fp32", "fp16", "int8"])
def precision(request):
    return request.param


@pytest.fixture(scope="module")
def shipped_nchw_graph(precision):
    model = ModelFile.load()
    builders = {
        "fp32": model.path.read_bytes,
        "fp16": lambda: build_fp16_graph(model.path),
        "int8": lambda: build_tensorrt_int8_graph(model.path, model.info.calibration),
    }
    return convert_to_nchw(builders[precision](), model.info)


def test_batch_counts_match_pytorch(shipped_nchw_graph, precision):
    dense_frames = generate_stress_frames(VALIDATION_FRAME_INDICES, frames_per_kind=2)["dense"]
    frames = [frame[:203, :301] for frame in dense_frames]
    network = load_checkpoint().network
    expected_counts = [float(network.predict(frame).sum()) for frame in frames]
    densities, counts = predict_batch(shipped_nchw_graph, frames)
    assert densities.shape == (2, 1, 26, 38)
    assert min(expected_counts) > 10
    assert counts[:, 0] == pytest.approx(expected_counts, rel=2 * DRIFT_BUDGETS[precision])


def test_tensorrt_builds_engine_with_dynamic_batch(shipped_nchw_graph):
    tensorrt = pytest.importorskip("tensorrt_rtx")
    builder = tensorrt.Builder(nvidia.get_tensorrt_logger())
    network, _parser = parse_graph(builder, shipped_nchw_graph)
    assert tuple(network.get_input(0).shape) == (-1, 3, -1, -1)
    profile = builder.create_optimization_profile()
    profile.set_shape("image", *((batch_size, 3, 576, 1024) for batch_size in (1, 8, 8)))
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    assert builder.build_serialized_network(network, config) is not None


def test_graph_states_the_licence_of_its_weights(shipped_nchw_graph):
    assert "non-commercial" in onnx.load_from_string(shipped_nchw_graph).doc_string


@pytest.mark.usefixtures("small_export_frames")
def test_checkpoint_exports_with_matching_server_configurations(tmp_path, demo_frame):
    network = create_random_network(demo_frame, preset="paper", **SMALL_NETWORK_CONFIG)
    save_checkpoint(tmp_path / "model.safetensors", Checkpoint(network))
    export_nchw_model(tmp_path / "model.safetensors", tmp_path / "my model.onnx", size_wh=(150, 90))

    frames = [demo_frame[130:220, 420:570], demo_frame[200:290, 300:450]]
    densities, counts = predict_batch((tmp_path / "my model.onnx").read_bytes(), frames)
    assert counts[:, 0] == pytest.approx([float(network.predict(frame).sum()) for frame in frames], rel=1e-3)
    triton_text = (tmp_path / "my model.pbtxt").read_text()
    assert "dims: [3, 90, 150]" in triton_text
    assert f"dims: {list(densities.shape[1:])}" in triton_text
    trtexec_arguments = shlex.split(triton_text.splitlines()[1].lstrip("# "))
    assert {"--onnx=my model.onnx", "--maxShapes=image:8x3x90x150", "--stronglyTyped"} <= set(trtexec_arguments)
    nvinfer = configparser.ConfigParser()
    nvinfer.read(tmp_path / "my model.nvinfer.txt")
    assert nvinfer["property"]["model-engine-file"] == "my model.plan"
    assert nvinfer["property"]["infer-dims"] == "3;90;150"


def test_verification_rejects_wrong_channel_order():
    model = ModelFile.load()
    nchw_model = onnx.load_from_string(convert_to_nchw(model.path.read_bytes(), model.info))
    [channel_order] = [tensor for tensor in nchw_model.graph.initializer if tensor.name == "nchw_bgr_order"]
    channel_order.CopyFrom(onnx.numpy_helper.from_array(np.arange(3), channel_order.name))
    with pytest.raises(UserError, match="differs from its single frames"):
        verify_nchw_graph(nchw_model.SerializeToString(), model.path.read_bytes())


def test_input_model_is_never_overwritten(tmp_path):
    model_path = tmp_path / "model.onnx"
    model_path.write_bytes(ModelFile.load().path.read_bytes())
    with pytest.raises(UserError, match="would overwrite the input model"):
        export_nchw_model(model_path, model_path)


def test_precision_without_nchw_layout_is_rejected():
    assert "require --layout nchw" in get_error_line(run_module("export.to_onnx", "--precision", "int8"))
