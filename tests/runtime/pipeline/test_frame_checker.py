"""Tests of covered and changed camera views in a running site."""

import pytest
import urllib3

from benchmarks.view_faults import BLINDING_FAULTS, VIEW_CHANGES
from runtime.common.quality_flags import QualityFlag
from runtime.pipeline.cross_check import CrossChecker
from tests.support.faulty_cameras import FaultyCamera
from tests.support.processes import wait_until
from tests.support.sites import LEFT_ZONE, RunningSite, run_stream, write_site

ALARMS = {"full": {"watch": "hall", "above": 15, "hold_s": 0}}


@pytest.fixture
def camera():
    with FaultyCamera(people=20, fps=5) as camera:
        yield camera


def write_camera_site(directory, camera, **camera_settings):
    cameras = {"hall": {"source": camera.url} | camera_settings}
    return write_site(directory, cameras=cameras, alarms=ALARMS, state_dir=".", outputs={"web": {"port": 0}})


def test_covered_view_retains_alarm_across_reload_and_restart_until_accepted(tmp_path, camera):
    with RunningSite(path := write_camera_site(tmp_path, camera)) as first_run:
        wait_until((tmp_path / "views.json").exists)
        camera.fault = BLINDING_FAULTS["cover with a light leak"]
        first_run.wait_for_next_record(status="obscured", count=None)
        camera.fault = VIEW_CHANGES["50% covered"]
        record = first_run.wait_for_next_record(status="incomplete", count=10)
        assert "hidden" in record["reason"] and record["doubts"] == [record["reason"]]
        assert record["doubt_codes"] == ["view_partly_hidden"]
        old_pipeline = first_run.runner._cameras.pipelines["hall"]
        write_camera_site(tmp_path, camera, max_fps=4)
        wait_until(lambda: first_run.runner._cameras.pipelines["hall"] is not old_pipeline)
        first_run.wait_for_next_record(status="incomplete")
    assert not first_run.get_events(state="cleared")
    with RunningSite(path) as second_run:
        assert second_run.wait_for_record(count=10)["alarms"] == ["full"]
        assert urllib3.request("GET", second_run.url + "api/state").json()["cameras"][0]["new_view"]
        assert run_stream("--config", path, "--accept-view", "hall").returncode == 0
        second_run.wait_for_next_record(status="ok", count=10, alarms=[], doubts=[])


def test_camera_with_fixed_false_skips_reference_view_check(tmp_path, camera):
    with RunningSite(write_camera_site(tmp_path, camera, fixed=False)) as site:
        site.wait_for_record(frame=15)
        camera.fault = VIEW_CHANGES["turned by 10%"]
        site.wait_for_record(frame=site.wait_for_next_record(status="ok")["frame"] + 4)
    assert {record["status"] for record in site.records} <= {"ok", "stale"}


def test_cross_check_flags_appear_only_in_records_of_enabled_cameras(tmp_path, camera, monkeypatch):
    monkeypatch.setattr(
        CrossChecker,
        "submit_frame",
        lambda self, camera, frame, result, timeline_s, unmasked_weights: [
            QualityFlag("cross_check_lower", f"{result.count:.0f} seen")
        ],
    )
    cameras = {name: {"source": camera.url, "second_opinion": name == "a", "ignore": {"x": LEFT_ZONE}} for name in "ab"}
    with RunningSite(write_site(tmp_path, cameras=cameras)) as site:
        assert [site.wait_for_record(camera=name, status="ok")["doubts"] for name in "ab"] == [["10 seen"], []]
