"""Tests of a site that stalls, is started twice, or restarts."""

import hashlib
import threading
from pathlib import Path

import pytest
import urllib3

from runtime.common.errors import UserError
from tests.support.cameras import FakeHttpCamera
from tests.support.processes import wait_until
from tests.support.sites import BlockCounter, RunningSite, write_site

ALARMS = {"full": {"watch": "hall", "above": 5, "hold_s": 0}}


@pytest.fixture
def camera():
    with FakeHttpCamera(people=9, fps=5) as camera:
        yield camera


def write_camera_site(directory, camera, **values):
    return write_site(directory, cameras={"hall": {"source": camera.url}}, alarms=ALARMS, **values)


class BlockingRecordList(list):
    """A record list whose `append` blocks the site's thread while `running` is clear, like a slow `on_record`."""

    def __init__(self):
        self.running = threading.Event()
        self.running.set()

    def append(self, record):
        super().append(record)
        self.running.wait(120)


@pytest.mark.parametrize("blocked_component", ["inference", "site thread"])
def test_stall_invalidates_counts_and_discards_outdated_frame(tmp_path, camera, blocked_component):
    def send_get_request(path):
        return urllib3.request("GET", site.url + path, retries=False)

    site = RunningSite(write_camera_site(tmp_path, camera, outputs={"web": {"port": 0}}), counter := BlockCounter())
    site.records = BlockingRecordList()
    running_event = (counter if blocked_component == "inference" else site.records).running
    with site:
        site.wait_for_record(alarms=["full"])
        running_event.clear()
        try:
            wait_until(lambda: send_get_request("health").json()["status"] == "stalled")
            start_index, state = site.get_record_count(), send_get_request("api/state").json()
            assert [(place["status"], place["count"]) for place in state["places"]] == [("stale", None)]
            assert [(alarm["raised"], alarm["judged"], alarm["value"]) for alarm in state["alarms"]] == [
                (True, False, None)
            ]
            assert b"l2hcount_people{" not in send_get_request("metrics").data
            if blocked_component == "inference":
                wait_until(lambda: site.get_events(alarm="full", state="unknown"))
        finally:
            running_event.set()
        assert site.wait_for_record(start_index, status="ok")["latency_ms"] < 3500
        assert "stalled" in site.records[start_index]["reason"]


def test_equivalent_site_paths_share_one_lock_and_state(tmp_path, camera, monkeypatch):
    path = write_camera_site(tmp_path, camera)
    (tmp_path / "subdirectory").mkdir()
    monkeypatch.chdir(tmp_path / "subdirectory")
    with RunningSite(path) as site:
        site.wait_for_record(alarms=["full"])
        with pytest.raises(UserError, match="running already"):
            RunningSite(Path("../site.yaml"))
    assert RunningSite(Path("../site.yaml")).runner.latest().alarms["full"].is_raised


def test_legacy_state_keyed_by_unresolved_path_is_migrated(tmp_path, camera, empty_cache_directory):
    path = write_camera_site(tmp_path, camera).parent / ".." / tmp_path.name / "site.yaml"
    legacy_path = empty_cache_directory / "sites" / f"{hashlib.sha256(bytes(path)).hexdigest()[:16]}.json"
    legacy_path.parent.mkdir(parents=True)
    legacy_path.write_text('{"version": 1, "raised": ["full"], "undelivered": {}}')
    assert RunningSite(path).runner.latest().alarms["full"].is_raised


def test_corrupt_files_are_quarantined_and_reported_while_counting_continues(tmp_path, camera):
    outputs = {"csv": "a.csv", "jsonl": "a.jsonl", "history": {"path": "h.db", "interval_s": 0.1}}
    path = write_camera_site(tmp_path, camera, state_dir=".", outputs=outputs)
    with RunningSite(path) as site:
        site.wait_for_record(alarms=["full"])
    corrupt_contents = {}
    for name in ("a.csv", "h.db", "alarms.json"):
        corrupt_contents[name] = bytes(4096) + (tmp_path / name).read_bytes()[4096:]
    corrupt_contents["a.jsonl"] = (tmp_path / "a.jsonl").read_bytes() + bytes(300)
    for name, content in corrupt_contents.items():
        (tmp_path / name).write_bytes(content)
    with RunningSite(path) as site:
        wait_until(lambda: len(site.get_events(state="set aside")) == 4)
        site.wait_for_next_record(count=9)
    assert site.completed
    for name, content in corrupt_contents.items():
        assert [quarantined_path.read_bytes() for quarantined_path in tmp_path.glob(f"{name}.damaged-*")] == [content]
        assert (tmp_path / name).read_bytes()[0]


def test_output_outage_emits_events_and_raises_down_alarm(tmp_path, camera):
    alarms = {"no file": {"watch": "outputs/csv", "measure": "down", "hold_s": 0}}
    path = write_site(tmp_path, cameras={"a": {"source": camera.url}}, alarms=alarms, outputs={"csv": "out/a.csv"})
    with RunningSite(path) as site:
        wait_until((tmp_path / "out/a.csv").exists)
        (tmp_path / "out").rename(tmp_path / "moved")
        (tmp_path / "out").touch()
        wait_until(lambda: site.get_events(kind="output", state="down", place="outputs/csv"))
        (tmp_path / "out").unlink()
        wait_until(lambda: site.get_events(kind="output", state="up"))
    assert [event["state"] for event in site.get_events(alarm="no file")] == ["raised", "cleared"]


def test_inference_failure_in_one_camera_does_not_stop_others(tmp_path, camera, caplog):
    class PortraitRejectingCounter(BlockCounter):
        def submit(self, frame, *args):
            assert frame.shape[0] < frame.shape[1], "too tall"
            return super().submit(frame, *args)

    cameras = {"good": {"source": camera.url}, "bad": {"source": camera.url, "rotate": 90}}
    with RunningSite(write_site(tmp_path, cameras=cameras), PortraitRejectingCounter()) as site:
        wait_until(
            lambda: [event for event in site.get_events(place="bad", state="down") if "too tall" in event["reason"]]
        )
        site.wait_for_next_record(camera="good", count=9)
    assert caplog.text.count("please report this") == 1
