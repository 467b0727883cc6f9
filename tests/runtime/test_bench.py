"""Tests of the `runtime.bench` command and of its rate and table computations."""

import pytest

from runtime.benchmark.capacity import compute_fair_rates
from runtime.benchmark.table import format_table
from tests.support.commands import get_error_line, parse_json_lines, run_module


def test_bench_prints_row_for_each_backend_and_stage():
    fp32, int8, stages = parse_json_lines(run_module("runtime.bench", "--size=320x240", "--seconds=1", "--json"))[:3]
    assert (fp32["precision"], int8["precision"], stages["input"]) == ("fp32", "int8", "320x240")
    assert fp32["drift_percent"] == 0 < int8["drift_percent"] < 10
    for row in (fp32, int8):
        assert 0 < row["median_ms"] <= row["p99_ms"]
        assert row["memory_mb"] > 30
    assert all(stages[f"{stage}_ms"] > 0 for stage in ("decode", "resize", "network", "zones_alarms", "draw", "encode"))


def test_site_benchmark_reports_rates_without_writing_outputs(tmp_path):
    cameras = "cameras: {a: {source: demo, size: 160x120, max_fps: 2}, b: {source: demo, size: 320x240}}"
    (tmp_path / "site.yaml").write_text(f"{cameras}\noutputs: {{csv: counts.csv}}")
    first, second = parse_json_lines(
        run_module("runtime.bench", "--config", tmp_path / "site.yaml", "--seconds=2", "--json")
    )
    assert (first["counted_at"], second["counted_at"]) == ("160x120", "320x240")
    assert first["unlimited_fps"] == pytest.approx(1000 / (first["frame_ms"] + second["frame_ms"]))
    assert first["sustainable_fps"] <= 2
    assert not (tmp_path / "counts.csv").exists()


def test_bench_rejects_size_above_limit():
    assert "up to 8192" in get_error_line(run_module("runtime.bench", "--size=99999x9"))


def test_fair_rates_redistribute_time_of_limited_camera():
    rates = compute_fair_rates({"a": 0.1, "b": 0.1, "c": 0.3}, {"a": 1, "b": None, "c": 50})
    assert rates == pytest.approx({"a": 1, "b": 2.25, "c": 2.25})


def test_format_table_aligns_columns_and_marks_missing_values():
    assert format_table([{"a": 1234.5}, {"b": 0.12345}]).splitlines()[2:] == ["| 1234 | -     |", "| -    | 0.123 |"]
