"""Tests of the report command, and of its page in a browser."""

import base64
import re

import cv2
import numpy as np
import pytest

from runtime.common.errors import UserError
from runtime.report import recordings
from tests.runtime.report.support import make_count_row, write_count_video, write_history
from tests.support.cameras import write_video
from tests.support.commands import parse_json_lines, run_module
from tests.support.sites import BlockCounter, write_site

OPTIONAL_MODULES = ("torch", "onnx", "scipy", "matplotlib", "aiohttp", "paho", "prometheus_client", "yaml")


def test_command_reports_on_demo_without_optional_modules(tmp_path):
    options = ["--model", "edge", "--max-side", 320, "--from", 2, "--to", 4, "--started", "2027-07-01T18:00"]
    options += ["--time-zone", "Europe/Paris", "-o", tmp_path / "new" / "a.html", "--json"]
    [summary] = parse_json_lines(run_module("runtime.report", "demo", *options, blocked_modules=OPTIONAL_MODULES))
    assert 0 < summary["peak"] < 20
    assert summary["peak_time"].startswith(("2027-07-01T16:00:02.", "2027-07-01T16:00:03."))
    assert "2027-07-01 18:00:02 CEST" in (tmp_path / "new" / "a.html").read_text()


def test_images_are_blurred_unless_sharp_pictures_are_requested(tmp_path, run_report, monkeypatch, demo_frame):
    def measure_detail(*options):
        assert run_report("a.avi", *options) == 0
        jpegs = re.findall(r"data:image/jpeg;base64,([^\"]+)", (tmp_path / "report.html").read_text())
        images = [cv2.imdecode(np.frombuffer(base64.b64decode(jpeg), np.uint8), cv2.IMREAD_GRAYSCALE) for jpeg in jpegs]
        return [np.abs(cv2.Laplacian(image, cv2.CV_32F, ksize=5)).mean() for image in images]

    monkeypatch.setattr(recordings.build_recordings_report, "__defaults__", ("blurred", lambda key: BlockCounter()))
    write_video(tmp_path / "a.avi", [cv2.resize(demo_frame, (960, 540))])
    [blurred_detail], [sharp_detail] = measure_detail(), measure_detail("--sharp-pictures")
    assert blurred_detail < sharp_detail / 5
    assert measure_detail("--no-pictures") == []


def test_site_file_selects_its_history(tmp_path, run_report, capsys):
    write_history(tmp_path / "stored", [make_count_row(time_s, time_s) for time_s in range(0, 200, 10)])
    path = write_site(tmp_path, cameras={"hall": {"source": "0"}}, outputs={"history": {"path": "stored"}})
    for source in (["--config", path], ["stored"]):
        assert run_report(*source, "--to", "2027-01-01T01:01+01:00", "--json") == 0
        assert capsys.readouterr().out.startswith('{"peak": 50.0, "peak_time": "2027-01-01T00:00:50.000+00:00"')
    assert "Times are in UTC+01:00" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("source", ["a.avi", "history.db", "--config=site.yaml"])
def test_output_never_overwrites_input(tmp_path, run_report, source):
    write_history(tmp_path / "history.db", [make_count_row(0)])
    write_site(tmp_path, cameras={"hall": {"source": write_count_video(tmp_path / "a.avi", [3, 3])}})
    path = tmp_path / source.rpartition("=")[2]
    original_content = path.read_bytes()
    (tmp_path / "link.html").symlink_to(path)
    with pytest.raises(UserError, match="would be overwritten"):
        run_report(source, "-o", "link.html")
    with pytest.raises(SystemExit):
        run_report(source, "-o", path)
    assert path.read_bytes() == original_content


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.mp4", "does not exist"),
        ("missing.db", "history file missing.db does not exist"),
        ("empty.db", "has no rows yet"),
        (".", "contains no images"),
        ("a.avi history.db", "give only histories, or only videos"),
        ("a.avi --from 2027-01-01", "--from: expected seconds"),
        ("a.avi --from 9", "ends at 1.0 s"),
        ("a.avi --from 0.5 --to 0.2", "is empty"),
        ("a.avi --started 2027-01-01 --started 2027-01-02", "2 start times for 1 recordings"),
        ("a.avi -o a.avi/report.html", "cannot be written"),
        ("history.db --from 10:00", "--from: expected a time such as"),
        ("history.db --from 2027-01-02 --to 2027-01-01", "is empty"),
        ("history.db ./history.db", "are the same file"),
        ("a=history.db a=empty.db", "are both called 'a'"),
        ("missing.db empty.db", "none of the 2 histories can be compared: the history file missing.db does not exist"),
        ("history.db --from 0001-01-02", "outside the years"),
        ("a.avi --compare year", "--compare is for histories"),
        ("history.db --every 5", "--every is for recordings"),
    ],
)
def test_invalid_arguments_are_rejected_before_counting(tmp_path, run_report, arguments, message):
    write_history(tmp_path / "history.db", [make_count_row(0)])
    write_history(tmp_path / "empty.db", [])
    write_count_video(tmp_path / "a.avi", [3, 3])
    with pytest.raises(UserError, match=message):
        run_report(*arguments.split())
    assert not (tmp_path / "report.html").exists()


def test_site_time_zone_is_the_default_and_title_is_the_heading(tmp_path, run_report):
    write_history(tmp_path / "history.db", [make_count_row(0)])
    values = {"outputs": {"history": {"path": "history.db"}}, "time_zone": "Asia/Kolkata"}
    assert (
        run_report("--config", write_site(tmp_path, cameras={"hall": {"source": "0"}}, **values), "--title", "A & B")
        == 0
    )
    html = (tmp_path / "report.html").read_text()
    assert "2027-01-01 05:30:00 IST" in html
    assert "<h1>A &amp; B</h1>" in html
