"""Tests of the report's pages in a browser, at the width of a phone."""

from datetime import timezone

import pytest

from runtime.report.history import HistoryOptions
from runtime.report.page import render_html
from runtime.report.sites import compare_sites
from runtime.report.sites_page import render_comparison_html
from tests.runtime.report.support import (
    START_UNIX_S,
    make_quarter_hour_rows,
    report_on_videos,
    write_count_video,
    write_history,
)
from tests.support.processes import require_program
from tests.support.sites import LEFT_ZONE, write_site


@pytest.fixture(scope="module")
def page():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=require_program("chromium"))
        yield browser.new_page(viewport={"width": 390, "height": 800})


def test_page_escapes_names_loads_no_resources_and_prints(tmp_path, page):
    name, alarm = '"><img src=x onerror="document.title=1"> & é', "</style><i>full</i>"
    cameras = {
        name: {"source": write_count_video(tmp_path / "<b>.avi", [3, 3, 15, 15]), "zones": {"<u>left": LEFT_ZONE}}
    }
    path = write_site(tmp_path, cameras=cameras, alarms={alarm: {"watch": name, "above": 8, "hold_s": 0}})
    (tmp_path / "report.html").write_bytes(render_html(report_on_videos([], path), timezone.utc))
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url := (tmp_path / "report.html").as_uri())
    assert page.title() == "Crowd report: <b>.avi"
    assert all(text in page.inner_text("body") for text in (name, alarm, f"{name}/<u>left"))
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [960] * 3
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert [request_url for request_url in requests if not request_url.startswith("data:")] == [url]
    assert page.pdf().startswith(b"%PDF")


def test_comparison_escapes_names_and_needs_no_horizontal_scrolling(tmp_path, page):
    name, title = "<img src=x> & é", "</title><i>Region</i>"
    paths = {
        name: write_history(tmp_path / "a.db", make_quarter_hour_rows(0, 48, 12345, ("hall/east", "hall/west"))),
        "late": write_history(tmp_path / "b.db", make_quarter_hour_rows(12, 40, 12345)),
    }
    comparison = compare_sites(paths, START_UNIX_S + 86400, None, HistoryOptions())
    (tmp_path / "report.html").write_bytes(render_comparison_html(comparison, timezone.utc, title))
    page.goto((tmp_path / "report.html").as_uri())
    assert (page.title(), page.inner_text("h1"), page.inner_text(".sites a")) == (title, title, name)
    assert page.evaluate("[...document.querySelectorAll('section')].every(s => s.scrollWidth <= s.clientWidth)")
