"""Tests of the release check and the precision selection, with the simulated GPU and without a GPU."""

import pytest

from calib.model_file import write_model
from export.jetson.check import check_release
from runtime import UserError
from runtime.backends import nvidia
from runtime.backends.engine_cache import EngineFile
from runtime.backends.model_file import SHIPPED_MODEL, ModelFile
from tests.support.commands import run_python

CHECK_AND_SELECT_PRECISION_SCRIPT = """
import logging, sys
from pathlib import Path
from export.jetson import check
logging.basicConfig(level="INFO")
release = Path(sys.argv[1])
check.check_release(release, release / "site.yaml", False, True)
with check.Counter(release / check.BundleManifest.from_directory(release).model, "auto", 256) as counter:
    print(counter.description.split(", ")[1].lower())
"""
BUNDLED_MODEL_PATH = "packages/runtime/models/edge.onnx"


@pytest.fixture
def release_directory(bundle_files, tmp_path, empty_cache_directory):
    for name in ("manifest.json", BUNDLED_MODEL_PATH, *(name for name in bundle_files if name.startswith("check/"))):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(bundle_files[name])
    (tmp_path / "site.yaml").write_text("cameras: {hall: {source: demo}}\nmax_side: 256")
    return tmp_path


def test_cpu_platform_requires_allow_cpu(release_directory, monkeypatch, caplog):
    monkeypatch.setattr(nvidia, "get_gpu_name", lambda: None)
    with pytest.raises(UserError, match="--allow-cpu"):
        check_release(release_directory, release_directory / "site.yaml", allow_cpu=False, new_site=True)
    with caplog.at_level("INFO"):
        check_release(release_directory, release_directory / "site.yaml", allow_cpu=True, new_site=True)
    assert "counts match" in caplog.text


def test_model_mismatch_is_rejected_only_for_new_site_file(release_directory, monkeypatch):
    monkeypatch.setattr(nvidia, "get_gpu_name", lambda: None)
    (release_directory / "site.yaml").write_text("cameras: {hall: {source: demo}}\nmodel: newer.onnx")
    check_release(release_directory, release_directory / "site.yaml", allow_cpu=True, new_site=False)
    with pytest.raises(UserError, match=r"names the model newer\.onnx"):
        check_release(release_directory, release_directory / "site.yaml", allow_cpu=True, new_site=True)


def test_auto_precision_checks_both_engines_and_selects_faster(
    release_directory, simulated_gpu_env, empty_cache_directory
):
    process = run_python("-c", CHECK_AND_SELECT_PRECISION_SCRIPT, release_directory, env=simulated_gpu_env)
    assert process.stderr.count("counts match") == 2, process.stderr
    engines = [EngineFile.open(path).info for path in empty_cache_directory.glob("*.engine")]
    latencies_ms = {engine.key.precision: engine.latency_ms for engine in engines}
    assert process.stdout.strip() == min("fp16", "int8", key=latencies_ms.__getitem__)


def test_int8_rejection_is_logged_and_cached(release_directory, simulated_gpu_env):
    info = ModelFile.load().info
    clipping_calibration = info.calibration.model_copy(
        update={"ranges": dict.fromkeys(info.calibration.ranges, (-0.1, 0.1))}
    )
    write_model(
        release_directory / BUNDLED_MODEL_PATH,
        SHIPPED_MODEL.read_bytes(),
        info.model_copy(update={"calibration": clipping_calibration}),
    )
    first_run, second_run = (
        run_python("-c", CHECK_AND_SELECT_PRECISION_SCRIPT, release_directory, env=simulated_gpu_env) for _ in range(2)
    )
    assert first_run.stdout == second_run.stdout == "fp16\n", first_run.stderr
    assert "INT8 was rejected" in second_run.stderr
    assert "being built" not in second_run.stderr


def test_camera_model_is_checked(release_directory, monkeypatch, caplog):
    monkeypatch.setattr(nvidia, "get_gpu_name", lambda: None)
    (release_directory / "site.yaml").write_text("cameras: {hall: {source: demo, model: hall.onnx}}")
    write_model(
        release_directory / "hall.onnx",
        SHIPPED_MODEL.read_bytes(),
        ModelFile.load().info.model_copy(update={"training": "x"}),
    )
    with caplog.at_level("INFO"):
        check_release(release_directory, release_directory / "site.yaml", allow_cpu=True, new_site=True)
    assert "hall.onnx: counts match" in caplog.text
