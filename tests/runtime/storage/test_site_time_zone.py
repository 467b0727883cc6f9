"""Tests of the time zone that a history stores, and of the commands that use it as their default."""

import csv
import json
from zoneinfo import ZoneInfo

import pytest

from runtime.config.site import SiteConfig
from runtime.outputs.manager import OutputManager
from runtime.storage.database import open_for_writing
from runtime.storage.site_time_zone import read_time_zone, store_time_zone
from tests.runtime.report.support import make_quarter_hour_rows, write_history
from tests.support.commands import get_error_line, run_module


def write_two_days(path, time_zone_name):
    """Write a history with 40 entries an hour from 2027-01-01T00:00Z, and return `path`."""
    write_history(path, make_quarter_hour_rows(0, 48))
    if time_zone_name:
        with open_for_writing(path) as database:
            store_time_zone(database, time_zone_name)
    return path


def export_first_row(path, *arguments):
    process = run_module("runtime.history", path, "--place", "hall/door", *arguments, env={"TZ": "America/New_York"})
    return next(csv.DictReader(process.stdout.splitlines()))


def test_history_follows_the_time_zone_of_a_running_site(tmp_path, monkeypatch):
    monkeypatch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")  # A POSIX rule has no IANA name.
    manager = OutputManager(tmp_path, lambda: None)
    manager.start()
    values = {"cameras": {"hall": {"source": "demo"}}, "outputs": {"history": {"path": "history.db"}}}
    for name in ("Asia/Tokyo", "Europe/Paris", None):
        site = SiteConfig.model_validate(values | ({"time_zone": name} if name else {}))
        manager.prepare_settings(site)()
        [writer] = manager.outputs
        writer.request_stop()
        writer._thread.join()
        assert read_time_zone(tmp_path / "history.db") == (name and ZoneInfo(name))


@pytest.mark.parametrize(
    ("stored_name", "arguments", "expected_time", "expected_entries"),
    [
        ("Asia/Tokyo", [], "2027-01-01T00:00:00+09:00", "600"),
        ("Asia/Tokyo", ["--since", "2027-01-02"], "2027-01-02T00:00:00+09:00", "960"),
        ("Asia/Tokyo", ["--time-zone", "UTC"], "2027-01-01T00:00:00+00:00", "960"),
        (None, [], "2026-12-31T00:00:00-05:00", "200"),
    ],
)
def test_periods_default_to_the_stored_zone_or_the_machines(
    tmp_path, stored_name, arguments, expected_time, expected_entries
):
    row = export_first_row(write_two_days(tmp_path / "history.db", stored_name), "--by", "day", *arguments)
    assert (row["time"], row["in"]) == (expected_time, expected_entries)


def test_raw_export_defaults_to_utc(tmp_path):
    row = export_first_row(write_two_days(tmp_path / "history.db", "Asia/Tokyo"), "--since", "2027-01-02")
    assert row["time"] == "2027-01-02T00:00:00.000+00:00"


@pytest.mark.parametrize(
    ("stored_names", "expects_warning"),
    [(["Asia/Tokyo"], False), ([None, "Asia/Tokyo"], False), (["Europe/Paris", "Asia/Tokyo", "Asia/Tokyo"], True)],
)
def test_report_defaults_to_the_most_common_stored_zone(tmp_path, stored_names, expects_warning):
    paths = [write_two_days(tmp_path / f"{index}.db", name) for index, name in enumerate(stored_names)]
    process = run_module("runtime.report", *paths, "--from", "2027-01-02", "--json", "-o", tmp_path / "report.html")
    assert json.loads(process.stdout)["from"] == "2027-01-01T15:00:00.000+00:00"
    assert "Times are in Asia/Tokyo" in (tmp_path / "report.html").read_text()
    assert ("different time zones (Europe/Paris, Asia/Tokyo)" in process.stderr) == expects_warning


def test_unknown_stored_zone_requires_the_option(tmp_path):
    path = write_two_days(tmp_path / "history.db", "Europe/Unknown")
    assert "give --time-zone" in get_error_line(run_module("runtime.report", path, "-o", tmp_path / "report.html"))
    assert export_first_row(path, "--by", "day", "--time-zone", "UTC")["in"] == "960"
