"""Tests of the live page in headless Chromium."""

import re
import socket
import time
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from benchmarks.view_faults import VIEW_CHANGES
from runtime.common.quality_flags import QualityFlag
from runtime.counting.counter import Result
from runtime.storage.database import open_for_writing
from runtime.web.routes.count import CountRoutes
from tests.support.faulty_cameras import FaultyCamera
from tests.support.intervals import create_calibration
from tests.support.processes import find_free_port, wait_until
from tests.support.sites import LEFT_ZONE, RunningSite, write_site

expect = pytest.importorskip("playwright.sync_api").expect

HTML_NAME = '<img src=x onerror="document.title=1"> & é'
TOKEN = "0123456789abcdef"
VIEW_TOKEN = "fedcba9876543210"
BROWSER_TIME_ZONE = timezone(timedelta(hours=5.5))


@pytest.fixture
def unreachable_camera_url():
    """Yield the URL of a port that is bound but not listening, so that every connection is refused."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved_socket.getsockname()[1]}/video"


def insert_history_rows(site, place, rows):
    """Insert `rows` of (Unix seconds, count) for `place` into the history of `site`."""
    with open_for_writing(site.directory / "history.db") as history:
        insert = "INSERT INTO counts (unix_s, place, status, mean, peak, run_s) VALUES (?, ?, 'ok', ?, ?, 0)"
        history.executemany(insert, [(unix_s, place, count, count) for unix_s, count in rows])


def test_page_escapes_names_and_shows_line_totals(site, page):
    hall = {"zones": {HTML_NAME: LEFT_ZONE}, "lines": {"door": {"points": [[0.7, 0.2], [0.7, 0.9]]}}}
    alarms = {"<i>full</i>": {"watch": "all", "above": 5, "hold_s": 0}}
    site.apply_settings(hall, groups={"all": ["hall"]}, occupancy={"inside": {"lines": ["hall/door"]}}, alarms=alarms)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(site.url)
    expect(page.locator(".camera .figure .count")).to_have_text("12")
    expect(page.locator(".chips li")).to_contain_text([f"{HTML_NAME}10", "door0 in, 0 out"])
    expect(page.locator(".group h2")).to_have_text(["all", "inside"])
    expect(page.locator("#banners")).to_contain_text("<i>full</i>")
    # A rotation of 0 points to the right.
    assert page.locator(".camera .arrow").evaluate("arrow => parseFloat(arrow.style.rotate)") == 0
    expect(page.locator(".camera canvas")).to_have_attribute("width", "160")
    red, _, blue, _ = page.locator(".camera canvas").evaluate(
        "c => [...c.getContext('2d').getImageData(12, 2, 1, 1).data]"
    )
    assert red > blue + 50  # The heat map tints the white block at this pixel.
    site.camera.mode = "blank"
    expect(page.locator(".camera .status")).to_have_text("Obscured")
    expect(page.locator(".camera .figure .count")).not_to_contain_text("0")
    expect(page.locator(".group .pill").first).to_be_visible()
    assert all(url.startswith(site.url) for url in requests)


def test_camera_card_and_check_dialog_show_interval(site, page, monkeypatch):
    site.apply_settings()
    page.goto(site.url)
    expect(page.locator(".camera .figure .count")).to_have_text("12")
    expect(page.locator(".camera .interval")).to_be_hidden()
    monkeypatch.setattr(site.counter, "interval_calibration", create_calibration())
    expect(page.locator(".camera .interval")).to_have_text("Latest frame: likely 6 to 25")
    page.locator(".camera .check").click()
    expect(page.locator("#count-comparison")).to_contain_text("Counted 12 (likely 6 to 25), marked")
    site.camera.mode = "blank"
    expect(page.locator(".camera .interval")).to_have_text("")


def test_chart_shows_same_stored_peak_in_every_range(site, page):
    peak_s = int(time.time()) - 400
    insert_history_rows(site, "earlier", [(peak_s + offset, 31 if offset == 0 else 6) for offset in range(-60, 60, 2)])
    site.apply_settings(groups={"earlier": ["hall"]})
    page.goto(site.url)
    for name in ("10 min", "1 h", "24 h", "7 d"):
        with page.expect_response("**/api/history*"):
            page.get_by_role("button", name=name, exact=True).click()
        expect(page.locator("#readout")).to_have_text(
            re.compile(f"Peak (at least )?31 at .*{datetime.fromtimestamp(peak_s, BROWSER_TIME_ZONE):%H:%M:%S}")
        )
    page.route("**/api/history*", lambda route: route.abort())
    page.get_by_role("button", name="24 h").click()
    expect(page.locator("#readout")).to_contain_text("Not loaded")
    page.unroute("**/api/history*")
    expect(page.locator("#readout")).to_contain_text("31 at")
    with page.expect_download() as download:
        page.get_by_role("button", name="CSV").click()
    (peak_row,) = (line for line in download.value.path().read_text().splitlines() if ",31.0,31.0," in line)
    assert peak_row.startswith(datetime.fromtimestamp(peak_s, BROWSER_TIME_ZONE).isoformat(timespec="milliseconds"))
    page.get_by_role("button", name="Dates").click()
    for label, offset_s in (("From", -3600), ("To", -70)):
        local_time = datetime.fromtimestamp(peak_s + offset_s, BROWSER_TIME_ZONE)
        page.locator("#dates").get_by_label(label).fill(f"{local_time:%Y-%m-%dT%H:%M}")
    expect(page.locator("#readout")).to_have_text("No counts in this time")


def test_mobile_layout_fits_large_counts_and_selects_tapped_point(site, mobile_page):
    site.apply_settings()  # Otherwise an earlier test's group with the same members would be renamed to "stadium".
    row_time_s = time.time() - 43200
    insert_history_rows(site, "stadium", [(row_time_s, 15000)])
    site.apply_settings(
        {"zones": {"Entrance and ticket hall, north side": LEFT_ZONE}, "area_m2": 9}, groups={"stadium": ["hall"]}
    )
    site.counter.people_per_block = 128
    mobile_page.goto(site.url)
    count = mobile_page.locator(".chips .count")
    expect(count).to_have_text("≥ 1,280")  # Heads this dense are flagged as too small.
    assert count.bounding_box()["height"] < 25 and mobile_page.evaluate("document.documentElement.scrollWidth") <= 390
    mobile_page.get_by_role("button", name="24 h").tap()
    expect(mobile_page.locator("#readout")).to_contain_text("Peak 15,000")
    mobile_page.locator("#chart").tap()
    bucket_start = datetime.fromtimestamp(row_time_s // 288 * 288, BROWSER_TIME_ZONE)
    expect(mobile_page.locator("#readout")).to_have_text(re.compile(f"15,000 at .*{bucket_start:%H:%M} GMT.5:30, peak"))
    assert mobile_page.locator("#chart .u-axis").last.bounding_box()["width"] > 7 * len("15,000")
    mobile_page.locator("#chart").press("ArrowRight")
    expect(mobile_page.locator("#readout")).not_to_contain_text("15,000")


def test_alarm_is_clear_only_with_complete_count_below_threshold(site, page, unreachable_camera_url):
    alarms = {
        "incomplete": {"watch": "both", "above": 80},
        "unknown": {"watch": "offline", "above": 80},
        "holding": {"watch": "hall", "above": 5, "hold_s": 3600},
        "clear": {"watch": "hall", "above": 80},
    }
    site.apply_settings(
        cameras={"offline": {"source": unreachable_camera_url}}, groups={"both": ["hall", "offline"]}, alarms=alarms
    )
    page.goto(site.url)
    expect(page.locator("#alarms .pill")).to_have_text(["Unknown", "Unknown", "Over the limit", "Clear"])
    expect(page.locator("#alarms .value").first).to_have_text("≥ 12 of 80 people")
    expect(page.locator("#alarms .pill.good")).to_have_count(1)


def test_raised_alarm_is_shown_in_banner_log_and_chart_with_local_times(site, mobile_page):
    site.apply_settings(
        {"zones": {"left": LEFT_ZONE}}, alarms={"crowded": {"watch": "hall/left", "above": 15, "hold_s": 0}}
    )
    mobile_page.goto(site.url)
    mobile_page.locator("#download").scroll_into_view_if_needed()
    start_index = site.get_record_count()
    site.camera.people = 40
    expect(mobile_page.locator(".banner.bad")).to_contain_text("crowded, at hall/left, since")
    expect(mobile_page.locator(".banner.bad")).to_be_in_viewport()
    for selector in (".camera.raised", ".chips .raised", "polygon.raised"):
        expect(mobile_page.locator(selector)).to_have_count(1)
    site.camera.people = 3
    wait_until(lambda: site.get_events(start_index, state="cleared"))
    times = [
        datetime.fromisoformat(site.get_events(start_index, state=state)[0]["time"]) for state in ("raised", "cleared")
    ]
    raised, cleared = (f"{event_time.astimezone(BROWSER_TIME_ZONE):%H:%M:%S}" for event_time in times)
    expect(mobile_page.locator("#log li").first).to_have_text(re.compile(f"crowded.*{raised} GMT.5:30 to .*{cleared}"))
    expect(mobile_page.locator("#chart .mark[title^=crowded]")).to_have_count(1)
    mobile_page.locator("#log button").first.tap()
    expect(mobile_page.locator("#incident-readout")).to_contain_text(re.compile("Peak 20 .* during this alarm"))
    expect(mobile_page.locator("#incident-summary")).to_contain_text("at 20 people, over its limit of 15")
    expect(mobile_page.locator("#incident polygon")).to_have_attribute("points", "0,0 0.5,0 0.5,1 0,1")
    expect(mobile_page.locator("#incident-chart .mark")).to_have_count(1)
    expect(mobile_page.locator("#incident-captures button")).to_have_text(["When raised"])
    expect(mobile_page.locator("#incident canvas").first).to_have_attribute("width", "160")


def test_place_selection_persists_and_unresponsive_server_shows_offline(site, page):
    alarms = {"clear": {"watch": "hall", "above": 80}}
    site.apply_settings({"zones": {"b": LEFT_ZONE}}, alarms=alarms)
    page.goto(site.url)
    page.get_by_label("Place").select_option("hall/b")
    site.apply_settings({"zones": {"a": LEFT_ZONE, "b": LEFT_ZONE}}, groups={"all": ["hall"]}, alarms=alarms)
    expect(page.locator("#place option")).to_have_count(4)
    expect(page.get_by_label("Place")).to_have_value("hall/b")
    page.route("**/api/state*", lambda route: None)  # The request never gets a response.
    expect(page.locator(".camera .status")).to_have_text("Offline")
    expect(page.locator(".camera .figure .count")).to_have_text("\N{EN DASH}")
    expect(page.locator("#alarms .pill")).to_have_text("Unknown")


def test_login_clears_site_data_and_view_token_hides_controls(tmp_path, site, page):
    def write_settings(**tokens):
        cameras, alarms = {"hall": {"source": site.camera.url}}, {"full": {"watch": "hall", "above": 5, "hold_s": 0}}
        return write_site(tmp_path, cameras=cameras, alarms=alarms, outputs={"web": web_settings | tokens})

    def sign_in(token):
        page.get_by_label("Token").fill(token)
        page.get_by_label("Token").press("Enter")
        expect(page.locator(".camera")).to_be_visible()

    site.apply_settings()  # This resets the number of people that the shared camera shows.
    web_settings = {"port": find_free_port()}
    with RunningSite(write_settings()) as separate_site:
        page.goto(separate_site.url)
        expect(page.locator(".camera canvas")).to_have_attribute("width", "160")
        write_settings(token=TOKEN, view_token=VIEW_TOKEN)
        expect(page.locator("#login")).to_be_visible()
        expect(page.locator(".camera, .has-image")).to_have_count(0)
        sign_in(VIEW_TOKEN)
        expect(page.locator("#banners")).to_contain_text("Alarm: full")
        expect(page.get_by_role("button", name=re.compile("Set up|Edit zones|Check|Acknowledge"))).to_have_count(0)
        page.get_by_role("button", name="Sign out").click()
        sign_in(TOKEN)
        expect(page.get_by_role("button", name="Edit zones")).to_be_visible()
    expect(page.locator("#health")).to_have_text("Offline")


def test_cross_origin_page_cannot_read_or_write(site, page):
    script = """async (url) => {
        const requests = [fetch(url + "api/state"), fetch(url + "api/state", {mode: "no-cors"}),
                          fetch(url + "api/settings", {method: "PATCH", body: "{}"})];
        return (await Promise.allSettled(requests)).map((outcome) => outcome.status);
    }"""
    page.goto(f"http://{site.camera.address}/snapshot.jpg")
    assert page.evaluate(script, site.url) == ["rejected"] * 3


def test_partial_occlusion_shows_lower_bound_until_view_is_accepted(site, page):
    with FaultyCamera(people=4, fps=5) as camera:
        site.apply_settings(cameras={"yard": {"source": camera.url}}, alarms={"full": {"watch": "yard", "above": 5}})
        page.goto(site.url)
        card = page.locator(".camera", has_text="yard")
        camera_manager = site.runner._cameras
        wait_until(lambda: camera_manager.pipelines["yard"].frame_checker.view_key in camera_manager.reference_views)
        expect(page.locator("#alarms .pill")).to_have_text("Clear")
        camera.fault = VIEW_CHANGES["50% covered"]
        expect(card.locator(".quality-flags")).to_contain_text("hidden")
        expect(card.locator(".figure .count")).to_have_text("≥ 0")
        expect(page.locator("#alarms .pill")).to_have_text("Unknown")
        card.get_by_role("button", name="Accept this view").click()
        expect(card.locator(".status")).to_have_text("Live")
        expect(card.locator(".accept")).to_be_hidden()


def test_chart_breaks_at_outage_and_sums_crossings_of_line(site, page):
    def serve_history(route):
        is_line = "door" in route.request.url
        values = {"mean": None, "peak": None, "in": 2, "out": 1} if is_line else {"mean": 5.4, "peak": 5.4}
        times = [f"2027-01-31T18:00:{second:02}+00:00" for second in (0, 10, 36, 46)]
        common_fields = {"duration_s": 10, "peak_time": times[0], "complete": True, "uncertainty": "none"}
        points = [{"time": iso_time} | common_fields | values for iso_time in times]
        route.fulfill(json={"since": times[0], "until": "2027-01-31T18:01:00+00:00", "points": points})

    site.apply_settings({"lines": {"door": {"points": [[0.7, 0.2], [0.7, 0.9]]}}})
    page.route("**/api/history?*", serve_history)
    page.goto(site.url)
    expect(page.locator("#readout")).to_contain_text("Peak 5.4")
    is_drawn_script = """(chart, seconds) => {
        const { offsetLeft, offsetTop, offsetWidth, offsetHeight } = chart.querySelector(".u-over");
        const context = chart.querySelector("canvas").getContext("2d");
        const getColumn = (second) =>
            context.getImageData(offsetLeft + (offsetWidth * second) / 60, offsetTop, 1, offsetHeight).data;
        return seconds.map((second) => getColumn(second).filter(Boolean).length > offsetHeight);
    }"""
    assert page.locator("#chart").evaluate(is_drawn_script, [5, 28, 41]) == [True, False, True]
    page.locator("#chart").press("ArrowLeft")
    expect(page.locator("#readout")).to_have_text(re.compile(r"^5\.4 at .*, peak 5\.4$"))
    page.get_by_label("Place").focus()
    page.get_by_label("Place").select_option("hall/door")
    expect(page.locator("#readout")).to_contain_text("At least 8 in, 4 out from")


def test_direction_of_error_is_shown_for_places_and_alarms(site, page):
    def serve_state(route):
        state = route.fetch().json()
        for item in (*state["places"], *state["alarms"]):
            item["uncertainty"] = item["name"].removeprefix("alarm ").replace("hall", "may_be_low")
        route.fulfill(json=state)

    names = ("may_be_high", "unknown", "none")
    alarms = {f"alarm {name}": {"watch": name, "above": 80} for name in names}
    site.apply_settings(groups={name: ["hall"] for name in names}, alarms=alarms)
    page.route("**/api/state*", serve_state)
    page.goto(site.url)
    expect(page.locator(".figure .count")).to_have_text(["≥ 12", "≤ 12", "≈ 12", "12"])
    expected_texts = ["This count may be low.", "This count may be high.", "This count may be low or high.", ""]
    expect(page.locator(".uncertainty")).to_have_text(expected_texts)
    expect(page.locator("#alarms .value")).to_have_text([f"{symbol}12 of 80 people" for symbol in ("≤ ", "≈ ", "")])
    page.unroute_all(behavior="wait")


def compute_luminance(css_color):
    channels = np.array(re.findall(r"[\d.]+", css_color), float) / 255
    return np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4) @ (
        0.2126,
        0.7152,
        0.0722,
    )


def test_newest_banner_is_first_and_no_banner_is_cut_off(site, mobile_page):
    alarms = {f"older {index}": {"watch": "hall", "above": 5, "hold_s": 0} for index in range(3)}
    site.apply_settings(alarms=alarms | {"newest": {"watch": "hall", "above": 15, "hold_s": 0}})
    mobile_page.goto(site.url)
    site.camera.people = 20
    banners = mobile_page.locator(".banner")
    expect(banners.first).to_contain_text("newest, at hall, since")
    mobile_page.get_by_role("button", name="Show 1 more").tap()
    expect(banners.nth(3)).to_be_in_viewport(ratio=1)
    for color_scheme in ("light", "dark"):
        mobile_page.emulate_media(color_scheme=color_scheme)
        colors = banners.first.evaluate(
            "item => [getComputedStyle(item).color, getComputedStyle(item).backgroundColor]"
        )
        darker, lighter = sorted(map(compute_luminance, colors))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5


def test_chosen_or_dropped_photo_is_counted_with_interval_and_quality_flags(site, touch_page, monkeypatch, tmp_path):
    flags = [QualityFlag("too_dark", "the image is too dark")]
    density = np.full((8, 8), 123 / 64, np.float32)
    result = Result(123, density, (8, 8), (64, 64), quality_flags=flags, interval_calibration=create_calibration())
    monkeypatch.setattr(CountRoutes, "_load_counter", lambda *_: SimpleNamespace(count=lambda image: result))
    cv2.imwrite(str(tmp_path / "crowd.png"), np.zeros((64, 64, 3), np.uint8))
    touch_page.goto(site.url)
    with touch_page.expect_file_chooser() as chooser:
        touch_page.get_by_role("button", name="Count a photo").tap()
    chooser.value.set_files(tmp_path / "crowd.png")
    expect(touch_page.locator("#photo-count")).to_have_text("People: about 120 (60 to 250)")
    expect(touch_page.locator("#photo .quality-flags")).to_have_text("The image is too dark")
    expect(touch_page.locator("#photo canvas")).to_be_in_viewport(ratio=1)
    data_transfer = touch_page.evaluate_handle("new DataTransfer()")
    data_transfer.evaluate("transfer => transfer.items.add(new File(['text'], 'notes.txt'))")
    touch_page.dispatch_event("body", "drop", {"dataTransfer": data_transfer})
    expect(touch_page.locator("#photo .error")).to_contain_text("Not counted. The uploaded image is not an image")
    expect(touch_page.locator("#photo-count")).to_be_empty()
