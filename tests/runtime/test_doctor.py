"""Tests of the system checks of `runtime.doctor`."""

import hashlib
from urllib.parse import quote

import pytest

from runtime import doctor
from runtime.backends import nvidia, selector
from runtime.backends.engine_cache import EngineFile, EngineInfo, EngineKey, EnginePlatform
from runtime.backends.model_file import ModelFile
from runtime.doctor import SystemChecker
from runtime.sources import gstreamer
from tests.runtime.common.test_jetson_info import create_jetson_root
from tests.support.cameras import PASSWORD, MediaServer, require_gstreamer, write_demo_clip
from tests.support.commands import run_module
from tests.support.onnx_graphs import write_failing_model
from tests.support.processes import find_free_port


def run_checks_by_topic(checker):
    return {result.topic: result for result in checker.run_checks()}


@pytest.fixture
def skip_inference_check(monkeypatch):
    """Omit the check that loads and runs every shipped model, which takes seconds."""
    monkeypatch.setattr(SystemChecker, "_check_inference", lambda self: iter(()))


def test_exit_status_reflects_reported_problems():
    process = run_module("runtime.doctor")
    assert "not a Jetson" in process.stdout or "JetPack" in process.stdout
    assert process.returncode == ("PROBLEM" in process.stdout)
    assert "with INT8 ranges" in process.stdout


def test_import_failure_is_reported_as_problem():
    process = run_module("runtime.doctor", blocked_modules=("cv2",))
    assert (process.returncode, process.stderr) == (1, "")
    assert "PROBLEM OpenCV" in process.stdout


@pytest.mark.usefixtures("skip_inference_check")
def test_jetson_problems_include_remedies(tmp_path, monkeypatch):
    monkeypatch.setattr(nvidia, "get_gpu_name", lambda: None)
    monkeypatch.setattr(gstreamer, "is_installed", lambda: False)
    overrides = {
        "etc/nv_tegra_release": "# R35 (release), REVISION: 6.0",
        "sys/class/thermal/thermal_zone0/temp": "96000",
        "dev/video0": "",
        "sys/class/video4linux/video0/name": "vi-output, imx219 9-0010\n",
    }
    results = run_checks_by_topic(SystemChecker(root=create_jetson_root(tmp_path, overrides)))
    assert "Orin Nano" in results["board"].text
    assert (results["JetPack"].text, results["JetPack"].remedy) == ("5 (Jetson Linux 35.6.0)", "flash JetPack 6 or 7")
    assert results["power mode"].text == "15W (faster: sudo nvpmodel -m 2, for MAXN_SUPER)"
    assert "fan" in results["temperature"].remedy
    assert results["power"].text == "VDD_IN 6.0 W"
    assert "nvidia-l4t-gstreamer" in results["GStreamer"].remedy
    assert "usermod" in results["GPU"].remedy
    assert "csi://" in results["camera"].text


@pytest.mark.usefixtures("skip_inference_check")
def test_engine_check_reports_missing_fresh_stale_and_corrupt_engines(empty_cache_directory, monkeypatch):
    def check_engine(library):
        monkeypatch.setattr(selector, "detect_platform", lambda: (EnginePlatform(library=library, device="Orin"), ""))
        return run_checks_by_topic(SystemChecker())["engine"]

    assert "build_engine" in check_engine("TensorRT 10.3").remedy
    model, platform = ModelFile.load(), EnginePlatform(library="TensorRT 10.3", device="Orin")
    key = EngineKey(model_digest=model.digest, platform=platform, precision="int8", min_wh=(1, 1), max_wh=(64, 64))
    digest = hashlib.sha256(b"plan").hexdigest()
    info = EngineInfo(key=key, model=model.info, drift=0.004, latency_ms=3, payload_digest=digest)
    EngineFile.write(empty_cache_directory / key.file_name, info, b"plan")
    assert str(check_engine("TensorRT 10.3")).split()[:4] == ["ok", "engine", "fresh:", "INT8"]
    stale = check_engine("TensorRT 11.4")
    assert stale.remedy
    assert all(word in stale.text for word in ("stale", "10.3", "11.4"))
    EngineFile.write(empty_cache_directory / key.file_name, info, b"pla")
    assert "corrupt" in check_engine("TensorRT 10.3").text


@pytest.mark.usefixtures("skip_inference_check")
def test_camera_check_reports_failures_with_redacted_passwords(tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.sources._FIRST_FRAME_TIMEOUT_S", 0)
    sources = {
        "clip": "demo",
        "usb": "/dev/video987",
        "unreachable": f"rtsp://viewer:hunter2@127.0.0.1:{find_free_port()}/a?key=k3y",
    }
    (tmp_path / "site.yaml").write_text(
        "cameras:\n" + "".join(f"  {name}: {{source: '{url}'}}\n" for name, url in sources.items())
    )
    results = [
        result for result in SystemChecker(site_path=tmp_path / "site.yaml").run_checks() if result.topic == "camera"
    ]
    clip, usb, unreachable = results[-3:]
    assert (clip.text, clip.remedy) == ("clip (demo): delivers 768x576", None)
    assert usb.remedy
    assert unreachable.remedy
    assert not any(secret in str(unreachable) for secret in ("hunter2", "k3y"))


@pytest.mark.usefixtures("skip_inference_check")
def test_camera_check_applies_camera_settings(tmp_path):
    require_gstreamer()
    with MediaServer(tmp_path) as server:
        server.publish_stream("a", write_demo_clip(tmp_path / "a.mp4", seconds=2))
        camera = f"{{source: '{server.get_url('a', quote(PASSWORD, safe=''))}', decoder: gstreamer, rotate: 90}}"
        (tmp_path / "site.yaml").write_text(f"cameras:\n  a: {camera}\n")
        assert run_checks_by_topic(SystemChecker(site_path=tmp_path / "site.yaml"))["camera"].text.endswith(
            "120x160 through GStreamer"
        )


@pytest.mark.parametrize("failing_module", ["export.verify_gpu", "runtime.bench", None])
def test_full_option_runs_both_subcommands_despite_failure(monkeypatch, failing_module):
    executed_modules = []
    monkeypatch.setattr(SystemChecker, "run_checks", lambda self: iter(()))
    monkeypatch.setattr(
        doctor, "_run_subcommand", lambda module: executed_modules.append(module) or module != failing_module
    )
    monkeypatch.setattr("sys.argv", ["doctor", "--full"])
    assert doctor.main() == bool(failing_module)
    assert executed_modules == ["export.verify_gpu", "runtime.bench"]


def test_every_shipped_and_site_model_counts_one_frame(tmp_path):
    write_failing_model(tmp_path / "failing.onnx")
    (tmp_path / "site.yaml").write_text("cameras:\n  a: {source: demo}\n  b: {source: demo, model: failing.onnx}\n")
    results = SystemChecker(site_path=tmp_path / "site.yaml").run_checks()
    edge, large, failing = [result for result in results if result.topic == "inference"]
    assert edge.text.startswith("edge.onnx counted a frame") and edge.remedy is None
    assert large.text.startswith("large.onnx counted a frame") and large.remedy is None
    assert failing.text.startswith("failing.onnx: ONNX Runtime") and "Reshape" in failing.text and failing.remedy
