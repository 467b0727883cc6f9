"""Tests that a site resumes from the history, totals, views, alarm images and checked frames of commit b6745b1."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import requests

from runtime.config.cameras import CameraConfig
from runtime.health.view_check import ViewChecker
from runtime.pipeline.frame_checker import FrameChecker
from runtime.sources.address import parse_source
from tests.released.store import serve_camera_and_webhook
from tests.support.sites import RunningSite

STORED_SITE_DIRECTORY = Path(__file__).parent / "stored_site"
STORED_RESPONSES = json.loads((STORED_SITE_DIRECTORY / "responses.json").read_text())
STORED_VIEWS = json.loads((STORED_SITE_DIRECTORY / "state" / "views.json").read_text())


@pytest.fixture(scope="module")
def resumed_site(tmp_path_factory):
    directory = shutil.copytree(STORED_SITE_DIRECTORY, tmp_path_factory.mktemp("resumed") / "site")
    with serve_camera_and_webhook(webhook_status=200) as (variables, _), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("CAMERA", variables["CAMERA"])
        with RunningSite(directory / "site.yaml") as site:
            site.wait_for_record(camera="hall", status="ok")
            yield site


def get_json(site, route, **parameters):
    response = requests.get(f"{site.url.rstrip('/')}/api/{route}", params=parameters, timeout=60)
    response.raise_for_status()
    return response.json()


def test_line_totals_continue(resumed_site):
    [stored_line] = [place for place in STORED_RESPONSES["state"]["places"] if place["kind"] == "line"]
    line = resumed_site.wait_for_record(camera="hall", status="ok")["lines"]["door"]
    assert line["since"] == stored_line["flow"]["since"]
    assert (line["in"], line["out"]) == (stored_line["flow"]["in"], stored_line["flow"]["out"])


def test_alarm_keeps_its_state_and_heat_maps(resumed_site):
    [stored_alarm] = STORED_RESPONSES["alarms"]["alarms"]
    assert stored_alarm["raised"] in [alarm["raised"] for alarm in get_json(resumed_site, "alarms")["alarms"]]
    images = get_json(resumed_site, "alarm-pictures", alarm="busy", raised=stored_alarm["raised"])["pictures"]
    assert images and all(image["heat"] for image in images)
    assert not resumed_site.get_events(alarm="busy", state="raised")


def test_checked_frame_is_listed(resumed_site):
    summary = get_json(resumed_site, "checks", camera="hall")
    assert (summary["frames"], summary["mean_marked"]) == (1, 2)


def test_history_rows_survive_migration(resumed_site):
    url = f"{resumed_site.url.rstrip('/')}/api/history.csv?since=2027-01-01&until=2027-02-01"
    exported_rows = list(csv.DictReader(requests.get(url, timeout=60).content.decode("utf-8-sig").splitlines()))
    stored_rows = list(csv.DictReader((STORED_SITE_DIRECTORY / "history-counts.csv").read_text().splitlines()))
    exported_by_key = {(row["time"], row["place"]): row for row in exported_rows}
    for stored_row in stored_rows:
        assert stored_row.items() <= exported_by_key[stored_row["time"], stored_row["place"]].items()


def test_reference_view_keeps_its_key_and_detects_a_different_scene(demo_frame):
    settings = CameraConfig(source=STORED_RESPONSES["snapshot_url"])
    view_key = FrameChecker(parse_source(STORED_RESPONSES["snapshot_url"]), settings, is_video=False).view_key
    mirrored_frame = np.ascontiguousarray(demo_frame[:, ::-1])
    assert ViewChecker(STORED_VIEWS[view_key]).check_frame(demo_frame, 0).is_trusted
    assert not ViewChecker(STORED_VIEWS[view_key]).check_frame(mirrored_frame, 0).is_trusted
