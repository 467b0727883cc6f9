"""Tests of where a site's state is stored, when it is saved, and what happens when it cannot be."""

import csv
import hashlib
import io
import json
import os
import shutil
import stat
import time
from contextlib import closing, contextmanager

import pytest

from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from runtime.config.editing import RenameKey
from runtime.site.alarm_state_file import AlarmStateFile, parse_saved_state
from runtime.site.publisher import WriteAheadPublisher
from runtime.site.settings import load_site
from runtime.site.state_directory import get_state_path
from runtime.site.state_store import StateStore
from runtime.state.site_state import SiteState
from runtime.state.snapshot import SnapshotProvider
from runtime.storage.csv_export import export_csv
from tests.runtime.state.support import DoorSiteDriver
from tests.support.cameras import FakeHttpCamera
from tests.support.processes import wait_until
from tests.support.sites import RunningSite, write_site

ALARMS = {"full": {"watch": "hall", "above": 5, "hold_s": 0}}
RAISED_STATE = '{"version": 1, "raised": ["full"]}'


@pytest.fixture(autouse=True)
def home_directory(tmp_path, monkeypatch):
    """Use the default directories, inside a temporary home directory."""
    for name in ("L2HCOUNT_STATE", "L2HCOUNT_CACHE", "XDG_STATE_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def write_hall_site(directory, source="0", **values):
    return write_site(directory, cameras={"hall": {"source": source}}, alarms=ALARMS, **values)


@contextmanager
def open_store(site_path):
    """Open the state store of `site_path` as a run does, and save its state once."""
    site = load_site(site_path)
    with closing(StateStore(site, site_path, has_live_cameras=True)) as store:
        state = SiteState(site, store.restored_state, lambda event: None)
        store.set_providers(state.create_snapshot, list, lambda: store.reference_views)
        store.alarm_file.write_pending()
        yield store


def read_raised_alarms(site_path):
    with open_store(site_path) as store:
        return store.restored_state.raised


def write_site_with_raised_alarm(directory):
    path = write_hall_site(directory)
    write_atomically(get_state_path(load_site(path), path, "alarms.json"), RAISED_STATE.encode())
    assert read_raised_alarms(path) == ("full",)
    return path


def test_cached_state_is_migrated_and_survives_a_cache_cleaner(tmp_path, home_directory):
    path = write_hall_site(tmp_path)
    key = hashlib.sha256(bytes(path)).hexdigest()[:16]
    write_atomically(home_directory / f".cache/l2hcount/sites/{key}.json", RAISED_STATE.encode())
    write_atomically(home_directory / f".cache/l2hcount/sites/{key}.views.json", b'{"key": "view"}')
    assert read_raised_alarms(path) == ("full",)
    shutil.rmtree(home_directory / ".cache")
    with open_store(path) as store:
        assert (store.restored_state.raised, store.reference_views) == (("full",), {"key": "view"})
        assert store.alarm_file.path.is_relative_to(home_directory / ".local/state/l2hcount")


def test_cached_state_is_copied_again_only_after_the_earlier_release_has_changed_it(tmp_path, home_directory):
    path = write_hall_site(tmp_path)
    cached_path = home_directory / f".cache/l2hcount/sites/{hashlib.sha256(bytes(path)).hexdigest()[:16]}.json"
    write_atomically(cached_path, RAISED_STATE.encode())
    with open_store(path) as store:
        state_path = store.alarm_file.path
    state_path.write_text('{"version": 1}')
    assert read_raised_alarms(path) == ()
    cached_path.write_text('{"version": 1, "raised": ["full"], "down": ["hall"]}')
    assert read_raised_alarms(path) == ("full",)


def test_state_follows_a_moved_site_file_but_not_a_copy_or_another_site(tmp_path):
    path = write_site_with_raised_alarm(tmp_path / "old")
    copied_path = shutil.copy(path, tmp_path / "copy.yaml")
    assert read_raised_alarms(copied_path) == ()
    moved_path = path.rename(tmp_path / "moved.yaml")
    assert read_raised_alarms(write_hall_site(tmp_path / "other", source="1")) == ()
    assert read_raised_alarms(moved_path) == ("full",)


def test_site_that_is_moved_while_running_cannot_be_started_again(tmp_path):
    path = write_site_with_raised_alarm(tmp_path)
    with open_store(path), pytest.raises(UserError, match="running already"):
        read_raised_alarms(path.rename(tmp_path / "moved.yaml"))


@pytest.mark.parametrize(
    "content",
    [
        '{"totals": {"a": {"since_unix_s": 1, "until_unix_s": 2, "inward": NaN}}}',
        '{"totals": {"a": {"since_unix_s": 1, "until_unix_s": 2, "inside": "inf"}}}',
        '{"totals": {"a": {"since_unix_s": 1e300, "until_unix_s": 2}}}',
        '{"undelivered": {"webhook": [{"value": 1e999}]}}',
        "[]",
    ],
)
def test_invalid_state_file_is_quarantined(tmp_path, content):
    (tmp_path / "alarms.json").write_text(content)
    with open_store(write_hall_site(tmp_path, state_dir=".")) as store:
        assert store.restored_state.totals == {}
        assert len(store.alarm_file.quarantine_messages) == 1
    assert [path.read_text() for path in tmp_path.glob("alarms.json.damaged-*")] == [content]


def test_unwritable_state_directory_is_reported_while_counting_continues(tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.state.debounce._STARTUP_DEBOUNCE_S", 0)
    monkeypatch.setattr("runtime.state.debounce._OUTAGE_DEBOUNCE_S", 0)
    (tmp_path / "card").touch()  # A file in place of the directory also stops the root user.
    with FakeHttpCamera(people=9, fps=10) as camera:
        path = write_hall_site(tmp_path, camera.url, state_dir="card/state")
        with RunningSite(path) as site:
            site.wait_for_record(count=9, alarms=["full"])
            wait_until(lambda: site.get_events(place="outputs/alarm state", state="down"))
            assert "card" in site.runner.latest().outputs["alarm state"].error_message
            (tmp_path / "card").unlink()
    assert json.loads((tmp_path / "card/state/alarms.json").read_text())["raised"] == ["full"]


class PublishingSite:
    """Connects a `DoorSiteDriver` to a publisher and a state file that saves only when a test tells it to."""

    def __init__(self, path):
        self.driver = DoorSiteDriver(cameras=["side"])
        self.state_file = AlarmStateFile(path, path)
        self.snapshot_provider = SnapshotProvider(self.driver.state.create_snapshot())
        self.publisher = WriteAheadPublisher(self.snapshot_provider, self.state_file)
        self.state_file.attach_sources(lambda: self.publisher.pending_snapshot, list)
        self.published_totals = []
        self.publisher.record_callbacks.append(
            lambda record: self.published_totals.append(record.lines["door"].flow["in"])
        )

    def submit_entries(self, *counts):
        for count in counts:
            record = self.driver.submit_crossings("side", (count, 0))
            self.publisher.submit_snapshot(self.driver.state.create_snapshot(), record)


def test_total_is_published_only_after_it_is_saved(tmp_path):
    site = PublishingSite(tmp_path / "alarms.json")
    site.submit_entries(0, 1, 0, 2)
    assert site.published_totals == [0]
    assert site.snapshot_provider.snapshot.readings["side/door"].flow["in"] == 0
    site.state_file.write_pending()
    site.submit_entries(4)
    assert site.published_totals == [0, 1, 1, 3]
    assert site.snapshot_provider.snapshot.readings["side/door"].flow["in"] == 3
    assert parse_saved_state((tmp_path / "alarms.json").read_bytes()).totals["side/door"].inward == 3


def test_hung_disk_delays_publication_only_until_the_timeout(tmp_path, monkeypatch):
    site = PublishingSite(tmp_path / "alarms.json")
    site.submit_entries(1)
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 3)
    site.submit_entries(1, 1)
    assert site.published_totals == [1, 2, 3]


def test_atomic_write_flushes_the_file_and_each_changed_directory(tmp_path, monkeypatch):
    flushed = []
    path = tmp_path / "new" / "file"

    def record_fsync(descriptor):
        status = os.fstat(descriptor)
        flushed.append((status.st_ino if stat.S_ISDIR(status.st_mode) else "file", path.exists()))

    monkeypatch.setattr(os, "fsync", record_fsync)
    write_atomically(path, b"content")
    assert flushed == [("file", False), (path.parent.stat().st_ino, True), (tmp_path.stat().st_ino, True)]


def test_edit_that_renames_and_changes_entries_keeps_the_alarm_and_the_history(tmp_path):
    changes = {
        ("cameras", RenameKey("hall")): "lobby",
        ("alarms", RenameKey("full")): "crowded",
        ("alarms", "crowded", "watch"): "lobby",
        ("alarms", "crowded", "above"): 6,
    }
    with FakeHttpCamera(people=9, fps=10) as camera:
        path = write_hall_site(tmp_path, camera.url, outputs={"history": {"path": "history.db"}})
        with RunningSite(path) as site:
            site.wait_for_record(alarms=["full"])
            site.runner.edit(lambda saved_site: changes)
            site.wait_for_record(camera="lobby", alarms=["crowded"])
    assert [event["state"] for event in site.get_events(kind="alarm")] == ["raised"]
    export_csv(tmp_path / "history.db", history := io.StringIO())
    assert {row["place"] for row in csv.DictReader(history.getvalue().splitlines())} == {"lobby"}
