"""Tests of regions, totals, the CSV file, the annotated image and the report of a set of photos."""

import csv
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from runtime import count as count_command
from runtime.common.errors import UserError
from runtime.common.images import write_image
from runtime.common.interval import combine_intervals
from runtime.counting import visualization
from runtime.counting.quality import TOO_DARK
from runtime.pipeline import photos
from runtime.pipeline.photo_regions import assign_regions
from runtime.report import command as report_command
from tests.support.cameras import render_block_scene
from tests.support.intervals import create_calibration
from tests.support.sites import BlockCounter


class PhotoBlockCounter(BlockCounter):
    max_side = 2048
    description = "blocks"
    interval_calibration = create_calibration()

    def count(self, frame):
        return self.submit(frame).result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@pytest.fixture
def run_main(tmp_path, monkeypatch):
    """Return a function that runs a command in a directory of photos that show 20 and 12 blocks in their top row."""
    write_image(tmp_path / "a.png", render_block_scene(20))
    write_image(tmp_path / "=<b>.png", render_block_scene(12))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(photos, "Counter", lambda *_: PhotoBlockCounter())

    def run_with_arguments(command, *arguments):
        monkeypatch.setattr(sys, "argv", ["command", *arguments])
        return command.main()

    return run_with_arguments


def read_csv_rows():
    return list(csv.DictReader(Path("counts.csv").read_text().splitlines()))


def test_csv_has_each_image_once_and_a_total_narrower_than_the_sum_of_bounds(run_main):
    assert run_main(count_command, ".", "a.png", "--csv", "counts.csv") == 0
    rows = read_csv_rows()
    assert [(row["source"], float(row["count"])) for row in rows] == [("'=<b>.png", 12), ("a.png", 20), ("total", 32)]
    first, second, total = ([int(row["low"]), int(row["high"])] for row in rows)
    assert first[0] + second[0] < total[0] < 32 < total[1] < first[1] + second[1]


@pytest.mark.parametrize(
    ("options", "expected_counts"),
    [
        (["--region", "0,0 0.5,1"], [10, 10]),
        (["--region", "0.25, 0  1, 0  1, 1  0.25, 1"], [7, 15]),
        (["--region", "0,0,.5,1", "--mask", "0,0 0.1,1", "--mask", "a.png=0.4,0 1,1"], [8, 6]),
        (["--region", "0,0 0.5,1", "--region", "=<b>.png=0.5,0 1,1"], [2, 10]),
    ],
)
def test_region_and_masks_limit_counts(run_main, options, expected_counts):
    run_main(count_command, ".", "--csv", "counts.csv", *options)
    assert [float(row["count"]) for row in read_csv_rows()] == [*expected_counts, sum(expected_counts)]


@pytest.mark.parametrize(
    ("regions", "masks", "expected_message"),
    [
        (["0,0 640,480"], [], "fractions from 0 to 1"),
        (["0,0 1"], [], "two or more x,y vertices"),
        (["0,0 1,1 1,0 0,1"], [], "crosses itself"),
        (["b.jpg=0,0 1,1"], [], "matches 0 of the images"),
        ([], ["a.jpg=0,0 1,0.5"], "matches 2 of the images"),
        (["0,0 1,1", "0,0 1,0.5"], [], "given 2 times"),
        (["0,0 0.5,1"], ["0,0 0.6,1"], "leave no part"),
    ],
)
def test_invalid_region_is_rejected(regions, masks, expected_message):
    with pytest.raises(UserError, match=expected_message):
        assign_regions([Path("x/a.jpg"), Path("y/a.jpg")], regions, masks)


def test_unreadable_image_leaves_no_total(run_main):
    Path("b.jpg").write_text("not an image")
    assert run_main(count_command, ".", "--csv", "counts.csv") == 1
    *_, failed, total = read_csv_rows()
    assert "b.jpg is not an image" in failed["error"]
    assert (total["count"], total["low"], total["error"]) == ("", "", "1 of 3 inputs could not be counted")
    assert run_main(report_command, ".") == 1 and "1 of 3 inputs" in Path("report.html").read_text()


def test_combined_interval_keeps_one_interval_and_the_shared_error_of_many():
    assert combine_intervals([[900, 1500]], 1200) == [900, 1500]
    assert combine_intervals([[0, 0], [0, 0]], 0) == [0, 0]
    low, high = combine_intervals([[80, 125]] * 1000, 100_000)
    assert 80_000 < low < 90_000 and 110_000 < high < 125_000


def test_annotated_image_states_rounded_count_and_flags(monkeypatch):
    frame, lines = render_block_scene(12), []
    result = replace(PhotoBlockCounter().count(frame), count=1234.0, quality_flags=[TOO_DARK])
    monkeypatch.setattr(visualization, "draw_label", lambda image, text, *_: lines.append(text) or 0)
    assert visualization.annotate_photo(frame, result).shape == frame.shape
    assert " ".join(lines) == f"about 1,200 (600 to 2,500) In doubt: {TOO_DARK.message}"


def test_report_on_photos_has_total_peak_and_escaped_names(run_main, capsys):
    assert run_main(report_command, ".", "--json", "--mask", "a.png=0,0 0.1,1") == 0
    summary, html = json.loads(capsys.readouterr().out), Path("report.html").read_text()
    assert (summary["total"], summary["peak"], summary["place"]) == (30, 18, "a.png")
    assert "about 12 (6 to 25)" in html and "=&lt;b&gt;.png" in html and html.count("<img") == 2 and "blurred" in html
    run_main(report_command, "a.png", "--no-pictures")
    assert "<img" not in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["a.png", "a.mp4"], "a.mp4 is not a photo"),
        (["a.png", "--every", "5"], "--every does not apply"),
        (["demo", "--region", "0,0 1,1"], "are for photos"),
    ],
)
def test_report_rejects_mixed_inputs_and_options(run_main, arguments, expected_message):
    with pytest.raises(UserError, match=expected_message):
        run_main(report_command, *arguments)
