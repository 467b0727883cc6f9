"""Tests of the precision in which an engine is rebuilt after a Jetson's power mode changes its number of SMs."""

from types import SimpleNamespace

import pytest

from runtime import UserError
from runtime.backends import selector
from runtime.backends.engine_cache import EngineFile, EngineInfo, EngineKey, EnginePlatform
from runtime.backends.model_file import ModelFile

OLD_PLATFORM = EnginePlatform(library="TensorRT 10.3.0", device="Orin (sm_87, 8 SMs)")
NEW_PLATFORM = EnginePlatform(library="TensorRT 10.3.0", device="Orin (sm_87, 4 SMs)")


@pytest.mark.parametrize(
    ("latencies_ms", "expected_builds"),
    [({"fp16": 9, "int8": 5}, ["int8", "fp16"]), ({"fp16": 5, "int8": 9}, ["fp16"]), ({"fp16": 9}, ["fp16"])],
)
def test_selected_precision_is_rebuilt_first_and_cpu_is_refused(
    empty_cache_directory, monkeypatch, latencies_ms, expected_builds
):
    def start_failing_build(model, precision, max_side, for_cpu):
        builds.append(precision)
        return SimpleNamespace(wait_for_error=lambda: "the build failed")

    builds, model = [], ModelFile.load()
    for precision, latency_ms in latencies_ms.items():
        key = EngineKey(
            model_digest=model.digest, platform=OLD_PLATFORM, precision=precision, min_wh=(1, 1), max_wh=(256, 256)
        )
        info = EngineInfo(key=key, model=model.info, drift=0, latency_ms=latency_ms, payload_digest="")
        EngineFile.write(empty_cache_directory / key.file_name, info, b"")
    monkeypatch.setattr(selector, "detect_platform", lambda: (NEW_PLATFORM, "simulated"))
    monkeypatch.setattr(selector, "EngineBuildProcess", start_failing_build)
    monkeypatch.setenv(selector.REQUIRE_GPU_VARIABLE, "1")
    with pytest.raises(UserError, match="the build failed"):
        selector.BackendSelector(model, "auto", 256, (256, 192), wait_for_engine=True, on_cpu=False)
    assert builds == expected_builds
