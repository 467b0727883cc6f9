"""Tests of the selection of the fastest cached engine."""

from pathlib import Path

from runtime.backends.engine_cache import CPU_PLATFORM, EngineFile, EngineInfo, EngineKey, select_fastest_engine
from runtime.backends.model_file import ModelInfo


def create_engine_file(precision, latency_ms, min_wh=(1, 1), max_wh=(2048, 2048)):
    key = EngineKey(model_digest="0", platform=CPU_PLATFORM, precision=precision, min_wh=min_wh, max_wh=max_wh)
    model = ModelInfo(preset="edge", folded=True, stride=8, multiple=32)
    return EngineFile(
        Path(key.file_name), EngineInfo(key=key, model=model, drift=0, latency_ms=latency_ms, payload_digest="")
    )


def test_lowest_latency_wins_within_one_size_range():
    fp16, fast_int8, slow_int8 = (
        create_engine_file("fp16", 2),
        create_engine_file("int8", 1),
        create_engine_file("int8", 3),
    )
    assert select_fastest_engine([fp16, fast_int8], (640, 480)) is fast_int8
    assert select_fastest_engine([slow_int8, fp16], (640, 480)) is fp16


def test_narrow_range_engine_is_selected_only_for_its_sizes():
    wide_range, narrow_range = create_engine_file("fp16", 1), create_engine_file("fp16", 2, (1024, 576), (1280, 720))
    assert select_fastest_engine([wide_range, narrow_range], (1280, 720)) is narrow_range
    assert select_fastest_engine([wide_range, narrow_range], (640, 480)) is wide_range
    assert select_fastest_engine([wide_range, narrow_range], (4000, 100)) is None


def test_engine_without_measured_latency_is_not_selected():
    assert select_fastest_engine([create_engine_file("int8", None)], (640, 480)) is None
