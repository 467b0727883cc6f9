import numpy as np
import onnx
import pytest

torch = pytest.importorskip("torch")

from calib import quantize  # noqa: E402
from calib.calibration import select_calibration  # noqa: E402
from calib.graph import OnnxGraph  # noqa: E402
from export import fold  # noqa: E402
from export.tensorrt.builder import compile_graph, parse_graph  # noqa: E402
from export.to_onnx import export_model  # noqa: E402
from runtime import Counter, UserError  # noqa: E402
from runtime.backends import nvidia  # noqa: E402
from runtime.backends.engine_cache import CPU_PLATFORM, EngineKey  # noqa: E402
from runtime.backends.model_file import ModelFile  # noqa: E402
from tests.support.stress_frames import EXPORT_MODULES, patch_stress_frames  # noqa: E402
from tests.support.vgg import omit_vgg_classifier  # noqa: E402
from train.checkpoint import Checkpoint, load_checkpoint, save_checkpoint  # noqa: E402
from train.model import NetworkConfig, build_network  # noqa: E402

SMALL_NETWORK_CONFIG = {"encoder": "resnet10t", "width": 8, "memory_channels": 16, "memory_slots": 32}


def create_random_network(frame, **config):
    """Return a network with random weights in which every component affects the output.

    Its batch norm statistics come from `frame`, its attention is peaked, and its patch gate is partly open.
    """
    torch.manual_seed(0)
    network = build_network(NetworkConfig(**config))
    rgb = torch.from_numpy(frame[128:256, 416:608, ::-1].copy()).permute(2, 0, 1)[None] / 255
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            module.weight.data.uniform_(0.5, 1.5)
    with torch.no_grad():
        network.memory *= 4
        network.memory += 0.5
        network.head.weight.abs_()
        network.train()(rgb)
        attention = network.eval().apply_head(network.decode(network.encode(rgb)))[1][0]
    assert attention.amax(-1).mean() > 8 / attention.shape[-1]
    return network


def export_network(directory, network, **options):
    save_checkpoint(directory / "model.safetensors", Checkpoint(network))
    export_model(directory / "model.safetensors", directory / "model.onnx", **options)
    return directory / "model.onnx"


@pytest.mark.usefixtures("small_export_frames")
@pytest.mark.parametrize(
    ("preset", "variant", "literal"),
    [
        ("edge", {}, False),
        ("edge", {}, True),
        ("edge", {"fusion": "adaptive"}, False),
        ("paper", {}, True),
        ("paper", {"fusion": "add"}, False),
        ("paper", {"fusion": "adaptive"}, False),
        ("paper", {"memories": ["hdcm"]}, False),
    ],
)
def test_exported_variant_matches_pytorch_count(tmp_path, demo_frame, preset, variant, literal):
    network = create_random_network(demo_frame, preset=preset, **SMALL_NETWORK_CONFIG, **variant)
    counter = Counter(export_network(tmp_path, network, literal=literal), "fp32")
    for frame in (demo_frame[:201, :303], demo_frame[150:200, 400:433]):
        expected = float(network.predict(frame).sum())
        assert expected > 0.01
        assert counter.count(frame).count == pytest.approx(expected, rel=1e-3)


@pytest.fixture(scope="module")
def paper_model(tmp_path_factory, demo_frame):
    with pytest.MonkeyPatch.context() as monkeypatch:
        omit_vgg_classifier(monkeypatch)
        network = create_random_network(demo_frame, **SMALL_NETWORK_CONFIG | {"preset": "paper", "encoder": "vgg11_bn"})
        patch_stress_frames(monkeypatch, EXPORT_MODULES)
        return ModelFile.load(export_network(tmp_path_factory.mktemp("paper"), network))


@pytest.mark.parametrize("preset", ["edge", "paper"])
def test_folded_graph_is_opset_17_without_feature_reconstruction(paper_model, preset):
    path = (paper_model if preset == "paper" else ModelFile.load()).path
    model, graph = onnx.load(path), OnnxGraph(path)
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, [opset.version for opset in model.opset_import]) == (8, [17])
    assert model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
    assert not graph.find_outputs("BatchNormalization")
    for softmax in graph.find_outputs("Softmax"):
        [product] = graph.consumers[softmax]
        assert graph.constants[product.input[1]].shape[1] == 1


@pytest.mark.usefixtures("small_stress_frames")
def test_paper_preset_compiles_in_fp16_and_int8(paper_model):
    tensorrt = pytest.importorskip("tensorrt_rtx")
    int8_graph = quantize.build_tensorrt_int8_graph(paper_model.path, select_calibration(paper_model, [], ""))
    for precision, graph in (("fp16", quantize.build_fp16_graph(paper_model.path)), ("int8", int8_graph)):
        builder = tensorrt.Builder(nvidia.get_tensorrt_logger())
        network, _parser = parse_graph(builder, graph)
        convolutions = [layer for layer in network if layer.type == tensorrt.LayerType.CONVOLUTION]
        fp16_layer_names = [layer.name for layer in convolutions if layer.get_input(0).dtype == tensorrt.float16]
        assert len(fp16_layer_names) == (len(convolutions) if precision == "fp16" else 2)
        assert precision == "fp16" or all("gate" in name for name in fp16_layer_names)
        key = EngineKey(model_digest="", platform=CPU_PLATFORM, precision=precision, min_wh=(1, 1), max_wh=(2048, 2048))
        assert len(compile_graph(graph, key, (1024, 768))) > 1_000_000


def test_incorrect_fold_fails_verification_and_writes_no_file(tmp_path, demo_frame, monkeypatch):
    original_init = fold.FoldedMemory.__init__
    monkeypatch.setattr(
        fold.FoldedMemory, "__init__", lambda self, memory, weights: original_init(self, memory * 1.02, weights)
    )
    with pytest.raises(UserError, match="where PyTorch counts"):
        export_network(tmp_path, create_random_network(demo_frame, **SMALL_NETWORK_CONFIG))
    assert not (tmp_path / "model.onnx").exists()


def test_shipped_model_matches_shipped_checkpoint(demo_frame):
    checkpoint = load_checkpoint()
    expected = checkpoint.network.predict(demo_frame).numpy()
    assert np.abs(Counter(precision="fp32").count(demo_frame).density - expected).sum() < 1e-3 * expected.sum()
    assert ModelFile.load().info.training == checkpoint.provenance.training
