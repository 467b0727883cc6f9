"""Tests of the images that are recorded around a raised alarm."""

import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import urllib3

from runtime.storage import alarm_images as alarm_image_storage
from runtime.web import alarm_images
from tests.support.cameras import FakeHttpCamera
from tests.support.processes import wait_until
from tests.support.sites import RunningSite, write_site


def test_alarm_frames_are_stored_only_when_enabled_and_within_size_limit(tmp_path, monkeypatch):
    def write_settings(alarm_name="full", **web_settings):
        outputs = {"web": {"port": 0} | web_settings, "history": {"path": "history.db"}}
        alarms = {alarm_name: {"watch": "hall", "above": 15, "hold_s": 0}}
        return write_site(tmp_path, cameras={"hall": {"source": camera.url}}, alarms=alarms, outputs=outputs)

    def count_values(column):
        with closing(sqlite3.connect(tmp_path / "history.db.pictures", timeout=30)) as database:
            return database.execute(f"SELECT count({column}) FROM pictures").fetchone()[0]

    def fetch_images(alarm_name="full"):
        query = {"alarm": alarm_name, "raised": raised_time}
        return urllib3.request("GET", site.url + "api/alarm-pictures", fields=query, timeout=60).json()["pictures"]

    (tmp_path / "history.db.pictures").write_bytes(b"corrupt" * 1000)
    monkeypatch.setattr(alarm_images, "CAPTURE_INTERVAL_S", 0)
    monkeypatch.setattr(alarm_images, "_PRUNE_INTERVAL_S", 0)
    with FakeHttpCamera(people=3, fps=4) as camera, RunningSite(write_settings(alarm_pictures_days=1)) as site:
        site.wait_for_record(frame=20)
        assert len(list(tmp_path.glob("history.db.pictures.damaged-*"))) == 1
        wait_until(lambda: b"pictures was damaged" in urllib3.request("GET", site.url + "api/events").data)
        camera.people = 20
        raised_time = wait_until(lambda: site.get_events(state="raised"))[0]["time"]
        wait_until(lambda: sum(image["time"] > raised_time for image in fetch_images()) >= 3)
        images = fetch_images()
        assert min(image["time"] for image in images) < raised_time
        assert all("jpeg" in image for image in images)

        write_settings("renamed")
        wait_until(lambda: count_values("jpeg") == 0)
        assert count_values("heat") > 4
        wait_until(lambda: "renamed" in site.runner.latest().site.alarms)
        assert len(fetch_images("renamed")) > 4

        monkeypatch.setattr(alarm_image_storage, "MAX_TOTAL_BYTES", 1)
        wait_until(lambda: count_values("heat") == 0)

        monkeypatch.setattr(alarm_image_storage, "_SETUP_STATEMENTS", ["PRAGMA query_only = ON"])
        wait_until(lambda: "alarm images" in urllib3.request("GET", site.url + "health").json()["outputs"])
        assert urllib3.request("GET", site.url + "health").status == 503


def test_images_expire_by_age_but_not_after_brief_clock_jump(tmp_path, monkeypatch):
    def count_images_after_pruning(elapsed_s, clock_error_s=0):
        fake_time = SimpleNamespace(time=lambda: start_s + elapsed_s + clock_error_s, monotonic=lambda: elapsed_s)
        monkeypatch.setattr(alarm_images, "time", fake_time)
        alarm_image_storage.write_alarm_images(path, [], 30, 1, clock.get_trusted_time_s())
        captures = alarm_image_storage.read_alarm_images(path, "full", "noon")
        return len(captures), sum(capture.jpeg is not None for capture in captures)

    path, clock, start_s, day_s = tmp_path / "images.db", alarm_images.SettledClock(), time.time(), 86400
    image = alarm_image_storage.AlarmImage("full", "noon", alarm_image_storage.CameraCapture("hall", start_s, {}, "x"))
    alarm_image_storage.write_alarm_images(path, [image], 30, 1, start_s)
    assert count_images_after_pruning(0, clock_error_s=365 * day_s) == (1, 1)
    assert count_images_after_pruning(2) == count_images_after_pruning(3600) == (1, 1)
    assert count_images_after_pruning(3601, clock_error_s=365 * day_s) == count_images_after_pruning(3603) == (1, 1)
    assert count_images_after_pruning(2 * day_s) == (1, 0)
    assert count_images_after_pruning(31 * day_s) == (0, 0)
