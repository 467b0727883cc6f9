"""Tests of the `runtime.count` command."""

import cv2

from runtime.common.images import read_image, write_image
from tests.support.commands import get_error_line, parse_json_lines, run_module

OPTIONAL_MODULES = ("torch", "onnx", "scipy", "aiohttp")


def test_invalid_file_does_not_abort_batch(tmp_path, demo_frame):
    directory = tmp_path / "fête de l'été"
    write_image(directory / "a.png", demo_frame[100:300, 300:700])
    write_image(directory / "more" / "a.JPG", demo_frame[400:, :200])
    (directory / "b.jpg").write_text("not an image")
    (directory / "notes.txt").touch()
    process = run_module(
        "runtime.count",
        directory,
        "--model=edge",
        "--json",
        "--heatmap",
        tmp_path / "maps",
        blocked_modules=OPTIONAL_MODULES,
    )
    assert "b.jpg is not an image" in get_error_line(process)
    process.returncode = 0
    crowd_record, empty_record = parse_json_lines(process)
    assert (crowd_record["source"], empty_record["source"]) == (
        str(directory / "a.png"),
        str(directory / "more" / "a.JPG"),
    )
    assert crowd_record["count"] > 3 > 0.5 > empty_record["count"]
    assert [read_image(path).shape for path in sorted((tmp_path / "maps").iterdir())] == [(176, 200, 3), (200, 400, 3)]


def test_count_defaults_to_large_skips_heat_maps_and_reports_original_coordinates(tmp_path, demo_frame):
    write_image(tmp_path / "a.jpg", cv2.resize(demo_frame[100:380, 200:770], None, fx=4, fy=4))
    write_image(tmp_path / "maps" / "a.heat.jpg", demo_frame)
    process = run_module(
        "runtime.count", tmp_path, "--json", "--heads", "--max-side=570", blocked_modules=OPTIONAL_MODULES
    )
    [record] = parse_json_lines(process)
    assert "large, the most accurate" in process.stderr and record["doubts"] == record["doubt_codes"] == []
    assert len(record["heads"]) == round(record["count"]) > 3 and max(x for x, _ in record["heads"]) > 1200


def test_uncountable_input_prints_one_error_line(tmp_path):
    assert "contains no images" in get_error_line(run_module("runtime.count", tmp_path))
    assert "runtime.stream" in get_error_line(run_module("runtime.count", tmp_path / "clip.MP4"))
    assert "No such file" in get_error_line(run_module("runtime.count", tmp_path / "missing.jpg"))
