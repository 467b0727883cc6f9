"""Tests of footfall in the API and on the page, over two weeks that end with a change to daylight saving time."""

import csv
import io
import re
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from runtime.storage.database import open_for_writing
from runtime.storage.durations import QUARTER_HOUR_S
from runtime.storage.rollup_arrays import ROLLUP_DTYPE
from runtime.storage.rollup_table import add_to_stored_rollups

expect = pytest.importorskip("playwright.sync_api").expect

TIME_ZONE = ZoneInfo("Europe/Paris")
LINE = {"points": [[0.7, 0.2], [0.7, 0.9]]}
GROUP_NAME = "<b>doors</b>"
LAST_WEEK = {"place": "hall/door", "since": "2025-03-24", "until": "2025-03-31"}


@pytest.fixture(scope="module", autouse=True)
def store_crossings(site):
    """Store 4 in and 4 out an hour from 17 March 2025, and 8 in and 4 out from 24 to 30 March.

    Nobody crosses on the 25th at 03:00, the 26th misses 10:00 to 12:00, and the 27th has 400 in at 17:00.
    """

    def get_time_s(day, hour=0):
        return datetime(2025, 3, day, hour, tzinfo=TIME_ZONE).timestamp()

    def is_within(day, first_hour, end_hour):
        return (get_time_s(day, first_hour) <= times_s) & (times_s < get_time_s(day, end_hour))

    times_s = np.arange(get_time_s(17), get_time_s(31), QUARTER_HOUR_S)
    rollups = np.zeros(len(times_s), ROLLUP_DTYPE)
    rollups["unix_s"], rollups["has_crossings"] = times_s, True
    rollups["recorded_s"] = rollups["complete_s"] = rollups["crossing_complete_s"] = QUARTER_HOUR_S
    rollups["peak"] = rollups["peak_s"] = rollups["peak_per_m2"] = np.nan
    rollups["inward"] = np.select(
        [is_within(25, 3, 4), is_within(27, 17, 18), times_s >= get_time_s(24)], [0, 100, 2], 1
    )
    rollups["outward"] = ~is_within(25, 3, 4)
    hall = {"lines": {"door": LINE, "gate": {"points": [[0.3, 0.2], [0.3, 0.9]]}}}
    site.apply_settings(hall, groups={GROUP_NAME: ["hall/door", "hall/gate"]}, time_zone=str(TIME_ZONE))
    with open_for_writing(site.directory / "history.db") as history:
        add_to_stored_rollups(history, "hall/door", "line", rollups[~is_within(26, 10, 12)], run_s=0)


def parse_csv(content):
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))


def select_dates(page, first_date, last_date):
    page.get_by_label("Line or group").select_option("hall/door")
    page.get_by_label("First day").fill(first_date)
    page.get_by_label("Last day").fill(last_date)


def test_periods_are_in_time_zone_of_site_unless_another_is_given(site):
    days = site.send_request("api/history", fields=LAST_WEEK | {"by": "day"}).json()["periods"]
    assert [day["in"] for day in days] == [192, 184, 176, 584, 192, 192, 184]
    assert (days[-1]["time"], days[-1]["duration_s"]) == ("2025-03-30T00:00:00+01:00", 23 * 3600)
    rows = parse_csv(site.send_request("api/history.csv", fields=LAST_WEEK | {"by": "day"}).data)
    assert [(row["time"], int(row["in"])) for row in rows] == [(day["time"], day["in"]) for day in days]
    query = LAST_WEEK | {"by": "week", "time_zone": "Asia/Kolkata"}
    (week,) = site.send_request("api/history", fields=query).json()["periods"]
    assert week["time"] == "2025-03-24T00:00:00+05:30"


def test_default_range_starts_with_a_complete_period(site):
    response = site.send_request("api/footfall", fields={"place": "hall/gate", "by": "week"}).json()
    assert response["since"] == response["periods"][0]["time"]
    assert f"{datetime.fromisoformat(response['since']):%a %H:%M}" == "Mon 00:00"


@pytest.mark.parametrize(
    ("path", "parameters", "expected_text"),
    [
        ("history", {"by": "month"}, "give hour, day or week"),
        ("history", {"by": "day", "time_zone": "Paris"}, "time_zone is invalid"),
        ("history.csv", {"by": "day", "events": "true"}, "omit by or events"),
        ("history.csv", {"by": "hour", "since": "1980-01-01"}, "shorter range"),
        ("footfall", {"place": "hall/dor"}, "hall/dor"),
        ("footfall", {"compare": "month"}, "give previous, week or year"),
        ("footfall", {"until": "2025-03-01"}, "not earlier than until"),
    ],
)
def test_invalid_period_query_returns_cause_and_remedy(site, path, parameters, expected_text):
    response = site.send_request(f"api/{path}", fields=LAST_WEEK | parameters)
    assert response.status == 400 and expected_text in response.json()["error"] and "; " in response.json()["error"]


def test_page_distinguishes_missed_from_quiet_hours_with_keyboard(site, page):
    page.goto(site.url)
    expect(page.locator("#footfall-place option")).to_have_text([GROUP_NAME, "hall/door", "hall/gate"])
    expect(page.locator(".group .count")).to_have_text("0 in, 0 out")
    select_dates(page, "2025-03-24", "2025-03-30")
    expect(page.locator("#footfall-totals tbody td")).to_have_text(
        ["≥ 1,704", "≥ 656", "98%", "672", "672", "100%", "+158.2%", "-0.6%", ""]
    )
    expect(page.locator("#footfall-comparison")).to_contain_text("only the 165 hours")
    days = page.locator("#footfall-days tbody tr")
    expect(days.filter(has_text="27 Mar").locator("td")).to_have_text(["584", "96", "17:00400 in4 out", "100%"])
    expect(days.filter(has_text="26 Mar").locator("td")).to_contain_text(["≥ 176", "≥ 88", "91%"])

    chart, readout = page.locator("#footfall-chart"), page.locator("#footfall-readout")
    plot_box, missed_box = chart.locator(".u-over").bounding_box(), chart.locator(".missed").bounding_box()
    hour_width = plot_box["width"] / 167
    assert (missed_box["x"] - plot_box["x"]) / hour_width == pytest.approx(2 * 24 + 10, abs=0.1)
    assert missed_box["width"] / hour_width == pytest.approx(2, abs=0.1)
    chart.locator(".missed").hover(position={"x": hour_width / 2, "y": 10}, force=True)
    expect(readout).to_have_text(re.compile(r"26 Mar, 10:00: not counted.*19 Mar, 10:00: 4 in, 4 out"))
    chart.press("Home")
    for _ in range(24 + 3):
        page.keyboard.press("ArrowRight")
    expect(readout).to_contain_text("25 Mar, 03:00: 0 in, 0 out")

    expect(page.locator("#heat-map .missed")).to_have_count(3)  # The third is the hour that the clock skips.
    expect(page.locator("#heat-map-readout")).to_contain_text("fully counted hour is Thu 17:00: 400 in, 4 out")
    page.locator("#heat-map").press("ArrowUp")
    expect(page.locator("#heat-map-readout")).to_have_text("Wed 17:00: 8 in, 4 out")

    page.locator("#footfall-unit").select_option("week")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").press("Enter")
    (row,) = parse_csv(download.value.path().read_bytes())
    assert (row["time"], row["place"], row["in"]) == ("2025-03-24T00:00:00+01:00", "hall/door", "1704")


def test_footfall_fits_phone_and_hides_results_of_invalid_range(site, mobile_page):
    message, results = mobile_page.locator("#footfall-message"), mobile_page.locator("#footfall-results")
    mobile_page.goto(site.url)
    select_dates(mobile_page, "2025-03-17", "2025-03-30")
    expect(mobile_page.locator("#footfall-days tbody tr")).to_have_count(14)
    expect(mobile_page.locator("#footfall-unit")).to_have_value("day")
    expect(mobile_page.locator("#footfall-comparison")).to_contain_text("no hour was fully counted in both")
    for selector in ("html", "#footfall", "#footfall-days"):
        assert mobile_page.locator(selector).evaluate("element => element.scrollWidth <= element.clientWidth"), selector
    for first_date, expected_text in (("2025-04-01", "after the last day"), ("2020-01-01", "shorter range")):
        mobile_page.get_by_label("First day").fill(first_date)
        expect(message).to_contain_text(expected_text)
        expect(results).to_be_hidden()
    mobile_page.get_by_role("button", name="Today").tap()
    expect(mobile_page.locator("#footfall-days tbody th")).to_have_text(["Today so far"])
    expect(mobile_page.locator("#heat-map tbody tr:visible")).to_have_count(1)
    expect(message).to_be_hidden()
