import json
import re

import pytest

from calib.model_file import write_model
from calib.quantize import build_fp16_graph
from export.build_engine import main as build_engine_main
from export.tensorrt.builder import compile_graph, find_fp32_head_nodes, read_logged_scratch_bytes
from export.tensorrt.engine import BuildRequest, build_engine, compute_workspace_bytes, create_engine_key
from export.tensorrt.target import NO_GPU
from runtime import Counter, UserError
from runtime.backends.engine_cache import CPU_PLATFORM, EngineFile, EngineKey
from runtime.backends.model_file import SHIPPED_MODEL, ModelFile, ModelInfo, resolve_model_path
from runtime.common.images import write_image
from runtime.counting.size_selector import DensityStats, InputSizeSelector
from tests.support.commands import get_error_line, run_module

TENSORRT_AND_TORCH_MODULES = ("tensorrt", "tensorrt_rtx", "torch")


@pytest.mark.parametrize(("options", "precision"), [([], "fp16"), (["--int8"], "int8")], ids=["fp16", "int8"])
def test_default_build_produces_engine_without_torch(empty_cache_directory, options, precision):
    pytest.importorskip("tensorrt_rtx")
    process = run_module("export.build_engine", *options, blocked_modules=("torch",))
    assert process.returncode == 0, process.stderr
    assert all(word in process.stderr for word in ("drift", "dense", "dark", "saturated"))
    [engine] = map(EngineFile.open, empty_cache_directory.glob("*.engine"))
    assert engine.info.key.precision == precision
    assert engine.info.key.supports_size((ModelFile.load().info.max_side,) * 2)
    assert len(engine.read_payload()) > 1_000_000
    assert (engine.info.latency_ms is None) == (engine.info.key.platform.device == NO_GPU)
    if engine.info.latency_ms is None:  # Without a GPU, the memory comes from TensorRT for RTX's log.
        assert 2 * engine.info.memory_mb < 400, "two engines must fit in 400 MB during an upgrade"
        assert "without the limit" not in process.stderr


@pytest.mark.parametrize("camera_wh", [(320, 180), (768, 576), (1024, 768), (1920, 1080), (1080, 1920), (3840, 2160)])
@pytest.mark.parametrize(("tile_side", "any_scale"), [(None, False), (None, True), (640, True)])
def test_camera_engine_supports_every_candidate_resolution(camera_wh, tile_side, any_scale):
    info = ModelInfo(preset="edge", folded=True, stride=8, multiple=32, max_side=3840, any_scale=any_scale)
    model, candidate_sizes = ModelFile(SHIPPED_MODEL, "", info), []
    key, optimal_wh = create_engine_key(BuildRequest(model, camera_wh=camera_wh, tile_side=tile_side), CPU_PLATFORM)
    size_selector = InputSizeSelector(info.max_side, allow_upscale=any_scale)
    candidate_sizes.append(
        size_selector.select_size_wh(
            camera_wh, lambda size_wh: candidate_sizes.append(size_wh) or DensityStats(1, sum(size_wh))
        )
    )
    assert all(map(key.supports_size, candidate_sizes))
    assert not key.supports_size((1, 1))
    min_wh, max_wh = key.profile_range_wh
    assert all(low <= side <= high for low, side, high in zip(min_wh, optimal_wh, max_wh, strict=True))


@pytest.mark.skipif(not resolve_model_path("large").exists(), reason="this checkout lacks the large model")
def test_large_fp16_engine_fits_memory_limit(caplog):
    pytest.importorskip("tensorrt_rtx")
    model = ModelFile.load("large")
    key, optimal_wh = create_engine_key(BuildRequest(model), CPU_PLATFORM)
    serialized_engine = compile_graph(
        build_fp16_graph(model.path), key, optimal_wh, compute_workspace_bytes(key, model.info)
    )
    assert key.supports_size((model.info.max_side,) * 2)
    assert read_logged_scratch_bytes() + len(serialized_engine) < 250e6
    assert "without the limit" not in caplog.text


def test_insufficient_workspace_limit_is_dropped_with_warning(caplog):
    pytest.importorskip("tensorrt_rtx")
    key = EngineKey(model_digest="", platform=CPU_PLATFORM, precision="fp32", min_wh=(1, 1), max_wh=(512, 512))
    assert len(compile_graph(SHIPPED_MODEL.read_bytes(), key, (512, 512), workspace_bytes=1 << 20)) > 1_000_000
    assert "without the limit of 1 MB" in caplog.text


def test_build_failure_is_written_to_json_report(tmp_path):
    process = run_module("export.build_engine", "--onnx-only", "--tile=300", "--report", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["path"], f"error: {report['error']}") == (None, get_error_line(process))
    assert "--tile 576" in report["error"]


def test_missing_tensorrt_is_reported_and_onnx_only_succeeds(tmp_path, demo_frame):
    error_line = get_error_line(
        run_module("export.build_engine", blocked_modules=(*TENSORRT_AND_TORCH_MODULES, "onnx"))
    )
    assert "TensorRT is not installed" in error_line
    assert "--onnx-only" in error_line
    output = tmp_path / "half.onnx"
    assert (
        run_module(
            "export.build_engine",
            "--onnx-only",
            "--max-side=256",
            "-o",
            output,
            blocked_modules=TENSORRT_AND_TORCH_MODULES,
        ).returncode
        == 0
    )
    assert ModelFile.load(output).info.precision == "fp16"
    assert any("Softplus" in name for name in find_fp32_head_nodes(output.read_bytes()))
    assert not any("Conv/" in name or name.endswith("Conv") for name in find_fp32_head_nodes(output.read_bytes()))


@pytest.mark.usefixtures("small_stress_frames")
def test_clipping_ranges_exceed_budget_and_write_no_engine(tmp_path, empty_cache_directory):
    info = ModelFile.load().info
    narrow_ranges = {tensor: (low / 6, high / 6) for tensor, (low, high) in info.calibration.ranges.items()}
    clipped_info = info.model_copy(
        update={"calibration": info.calibration.model_copy(update={"ranges": narrow_ranges})}
    )
    write_model(tmp_path / "clipped.onnx", SHIPPED_MODEL.read_bytes(), clipped_info)
    with pytest.raises(UserError, match=r"over the budget of 2\.0%"):
        build_engine(BuildRequest(ModelFile.load(tmp_path / "clipped.onnx"), "int8", cpu=True))
    assert not list(empty_cache_directory.glob("*"))


@pytest.mark.usefixtures("small_stress_frames", "empty_cache_directory")
def test_site_calibration_is_validated_on_held_out_frames(tmp_path, demo_frame, monkeypatch, caplog):
    for index in range(4):
        write_image(tmp_path / "site" / f"{index}.png", demo_frame[140:300, 300 + 60 * index :][:, :200])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["build_engine", "--int8", "--cpu", "--calib=site", "-o", "site.engine"])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with caplog.at_level("INFO"):
        build_engine_main()
    assert re.search(r"drift against FP32: .*\bsite [+-]", caplog.text)
    assert Counter(tmp_path / "site.engine").count(demo_frame).count == pytest.approx(
        Counter().count(demo_frame).count, abs=0.5
    )


def test_output_path_cannot_overwrite_input_model():
    assert "would overwrite the input model" in get_error_line(
        run_module("export.build_engine", "--onnx-only", "-o", SHIPPED_MODEL)
    )
