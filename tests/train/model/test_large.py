import shutil

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file

from calib import quantize
from calib.calibration import calibrate_model
from export.to_onnx import export_model
from runtime import Counter, UserError
from runtime.backends.model_file import ModelFile, resolve_model_path
from runtime.backends.onnx_runtime import OnnxRuntimeBackend, has_int8_products
from runtime.counting.predictor import blend_counts
from tests.support.intervals import create_calibration
from tests.train.support import TINY_OVERRIDES
from train.calibrate_interval import store_interval_calibration
from train.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from train.fit import fit_model
from train.model import NetworkConfig, build_network
from train.model.lora import LoraAdapter
from train.objectives.factory import build_objective
from train.recipe import load_recipe


@pytest.fixture(scope="module")
def image(demo_frame):
    return demo_frame[100:371, 300:711]  # two transformer windows, of which the second includes padding


def test_shipped_model_is_small_matches_checkpoint_and_blends_with_edge(image, tmp_path):
    def count_with_model(model):
        with Counter(model, "auto" if model == "edge" else "fp32", size_wh=(500, 500), on_cpu=True) as counter:
            return counter.count(image)

    assert resolve_model_path("large").stat().st_size < 30e6
    expected = load_checkpoint("large").network.predict(image).numpy()
    with Counter(
        shutil.copy(resolve_model_path("large"), tmp_path), "fp32", size_wh=(500, 500), on_cpu=True
    ) as counter:
        unblended, copy_count = counter.predictor.submit_resized(image).result(), counter.count(image).count
    assert expected.sum() > 3
    assert np.abs(unblended.density - expected).sum() < 0.001 * expected.sum()
    assert (
        count_with_model("large").count
        == copy_count
        == pytest.approx(blend_counts(unblended.count, count_with_model("edge").count), rel=1e-4)
    )


def test_fp16_graph_keeps_layer_norms_in_fp32_and_preserves_count(image):
    graph = quantize.build_fp16_graph(resolve_model_path("large"))
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph), check_type=True)
    types = {tensor.name: tensor.type.tensor_type.elem_type for tensor in model.graph.value_info}
    for op_type, expected_type in (("LayerNormalization", onnx.TensorProto.FLOAT), ("Gemm", onnx.TensorProto.FLOAT16)):
        assert {types[node.output[0]] for node in model.graph.node if node.op_type == op_type} == {expected_type}
    window = image[:, :288]
    with (
        OnnxRuntimeBackend(graph, optimise=False) as fp16_backend,
        OnnxRuntimeBackend(resolve_model_path("large")) as fp32_backend,
    ):
        assert fp16_backend.predict_count(window) == pytest.approx(fp32_backend.predict_count(window), rel=0.01)


def test_int8_calibration_is_rejected(tmp_path):
    with pytest.raises(UserError, match="do not hold in INT8"):
        calibrate_model(resolve_model_path("large"), [], tmp_path / "out.onnx")


@pytest.mark.usefixtures("small_export_frames")
def test_fine_tuning_starts_from_checkpoint_counts_and_exports(dot_dataset, image, tmp_path):
    window = image[:, :288]
    overrides = ["init=large", "steps=2", "data.batch=1", "run.validations=0"]
    overrides += ["optimiser.rate=3e-3", "optimiser.average=0", "freeze=[encoder]"]
    network = build_objective(load_recipe("large", overrides))[0].network.eval()
    expected = load_checkpoint("large").network.predict(window)
    assert network.predict(window).sum().item() == pytest.approx(expected.sum().item(), rel=1e-3)
    tuned = fit_model("large", dot_dataset, tmp_path / "run", overrides)
    up_weights = [weight for name, weight in load_file(tuned).items() if name.endswith(".up")]
    assert len(up_weights) == 4 * 12 and all(weight.any() for weight in up_weights) and tuned.stat().st_size < 17e6
    export_model(tuned, tmp_path / "tuned.onnx")  # raises if its counts differ from the checkpoint's
    assert (tmp_path / "tuned.onnx").stat().st_size < 30e6


def test_adding_adapters_to_checkpoint_preserves_counts(image, tmp_path):
    initial = build_network(NetworkConfig(preset="large", tuned_blocks=1, adapter_rank=4)).eval()
    save_checkpoint(path := tmp_path / "initial.safetensors", Checkpoint(initial))
    network = build_objective(load_recipe("large", [f"init={path}"]))[0].network.eval()
    assert (network.config.tuned_blocks, network.config.adapter_rank) == (12, 4)
    window = image[:, :288]
    assert network.predict(window).sum().item() == pytest.approx(initial.predict(window).sum().item(), rel=1e-3)


def test_adapter_output_matches_in_training_evaluation_and_merged_modes():
    torch.manual_seed(0)
    base_layer, tokens = torch.nn.Linear(48, 24), torch.randn(5, 48)
    adapter = LoraAdapter(base_layer, rank=16)
    torch.nn.init.normal_(adapter.up, std=0.1)
    training_output, eval_output = adapter.train()(tokens), adapter.eval()(tokens)
    assert (training_output - eval_output).abs().mean() < 0.03 * (training_output - base_layer(tokens)).abs().mean()
    assert torch.equal(adapter.to_linear()(tokens), eval_output)


@pytest.mark.skipif(not has_int8_products(), reason="needs VNNI")
def test_default_precision_uses_int8_matrix_products_and_reports_it(image):
    with Counter("large", on_cpu=True) as default_counter, Counter("large", "fp32", on_cpu=True) as fp32_counter:
        assert "INT8" in default_counter.description and "INT8" not in fp32_counter.description
        counts = [counter.predictor.submit_resized(image).result().count for counter in (default_counter, fp32_counter)]
    assert counts[0] != counts[1] == pytest.approx(counts[0], rel=0.02)


def test_large_teacher_rejects_crop_size_that_is_not_a_window_multiple(dot_dataset, tmp_path):
    with pytest.raises(UserError, match="teacher=large needs a multiple of 288"):
        fit_model("edge", dot_dataset, tmp_path, [*TINY_OVERRIDES, "teacher=large"])


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("cached_crops=64", "cached_crops=64 needs"),
        ("data.crop_px=320", "multiple of"),
        ("data.sets.A.of=C", "name of another entry"),
    ],
)
def test_invalid_large_recipe_is_rejected(override, expected_message):
    with pytest.raises(UserError, match=expected_message):
        load_recipe("large", [override])


def test_calibrated_copy_of_shipped_model_stays_blended(tmp_path):
    store_interval_calibration(resolve_model_path("large"), create_calibration(), tmp_path / "calibrated.onnx")
    assert ModelFile.load(tmp_path / "calibrated.onnx").info.is_blended and not ModelFile.load("edge").info.is_blended
