"""Recordings and histories with known counts, and a parser for the resulting reports."""

import json
from datetime import timezone
from html.parser import HTMLParser

from runtime.report.page import render_html
from runtime.report.plan import ReportOptions, create_plan
from runtime.report.recordings import build_recordings_report
from runtime.site.settings import load_site
from runtime.storage.database import open_for_writing
from tests.runtime.storage.support import insert_rows
from tests.support.cameras import render_block_scene, write_video
from tests.support.sites import BlockCounter

START_UNIX_S = 1798761600  # 2027-01-01T00:00:00Z


def write_count_video(path, counts, fps=2):
    """Write a video with one frame for each of `counts`, and return its path. None gives a black frame."""
    frames = [render_block_scene(count or 0, seed) * (count is not None) for seed, count in enumerate(counts)]
    return str(write_video(path, frames, fps))


def report_on_videos(videos, site_path=None, counter=None, image_mode="blurred", **options):
    """Return the report on `videos`, counted by `counter` or a `BlockCounter`. `options` are `ReportOptions` fields."""
    plan = create_plan(videos, load_site(site_path) if site_path else None, site_path, ReportOptions(**options))
    return build_recordings_report(plan, image_mode, lambda key: counter or BlockCounter())


def make_count_row(time_s, mean=5, **values):
    """Return a row at `START_UNIX_S + time_s`, of a site that has run since `START_UNIX_S` with 10 s intervals."""
    defaults = {"device": "board", "place": "hall", "kind": "camera", "status": "ok", "coverage": 1}
    return defaults | {"unix_s": START_UNIX_S + time_s, "run_s": time_s + 10, "mean": mean, "peak": mean} | values


def make_quarter_hour_rows(start_h, end_h, inward=10, lines=("hall/door",), peak=5):
    """Return 15-minute rows of the camera `hall` and of `lines`, between two hours after `START_UNIX_S`.

    In each row, `inward` people go in at each line and one goes out.
    """
    crossings = {"kind": "line", "crossed_in": inward, "crossed_out": 1, "crossed_uncertainty": 0}
    return [
        make_count_row(time_s, mean, duration_s=900, **values)
        for time_s in range(round(start_h * 3600), round(end_h * 3600), 900)
        for mean, values in [(5, {"peak": peak}), *((None, crossings | {"place": line}) for line in lines)]
    ]


def make_event_row(time_s, state, **values):
    """Return an alarm event with `state` at `START_UNIX_S + time_s`."""
    defaults = {"alarm": "full", "place": "hall", "measure": "count", "value": 30}
    return defaults | {"unix_s": START_UNIX_S + time_s, "state": state} | values


def write_history(path, count_rows, event_rows=()):
    """Insert `count_rows` and `event_rows` into the history at `path`, and return `path`."""
    with open_for_writing(path) as database:
        insert_rows(database, "counts", count_rows)
        insert_rows(database, "events", event_rows)
    return path


def parse_summary(report):
    """Return the JSON summary of `report` as a dictionary."""
    return json.loads(report.to_json())


class ParsedReportPage(HTMLParser):
    """Renders `report` as HTML, and collects the page's text and start tags."""

    def __init__(self, report, time_zone=timezone.utc, render=render_html):
        super().__init__()
        self.text = ""
        self._tags = []
        self.feed(render(report, time_zone).decode())

    def handle_starttag(self, tag, attributes):
        self._tags.append((tag, dict(attributes)))
        if tag in ("td", "p"):
            self.text += " "

    def handle_data(self, data):
        self.text += data

    def find_elements(self, tag_name):
        """Return the attributes of each element named `tag_name`."""
        return [attributes for tag, attributes in self._tags if tag == tag_name]
