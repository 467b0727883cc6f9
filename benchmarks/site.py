"""Time the API and the web page of a site, for several camera counts and a long history.

Needs ffmpeg and chromium on the PATH, and the `dev` extra.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import urllib3
import yaml
from playwright.sync_api import sync_playwright

from benchmarks.processes import build_ffmpeg_command, find_free_port, wait_until
from runtime.backends.model_file import DEMO_CLIP
from runtime.benchmark.table import TableRow, print_rows
from runtime.common.cli import CommandParser, parse_positive_int, run_command
from runtime.common.errors import UserError
from runtime.sources import read_frames
from runtime.storage.database import open_for_writing
from runtime.storage.durations import DAY_S

HISTORY_INTERVAL_S = 10
RATE_WINDOW_S = 15


def write_history(path: Path, days: int) -> None:
    """Write a synthetic history of the last `days` days for the camera `c0`, with one alarm per hour."""
    steps = "WITH RECURSIVE steps(s) AS (SELECT 0 UNION ALL SELECT s + :step FROM steps WHERE s < :span)"
    counts = """INSERT INTO counts (unix_s, device, place, kind, status, mean, peak, coverage, run_s)
                SELECT :start + s, 'board', 'c0', 'camera', 'ok', s % 97, s % 97 + 3, 1, s FROM steps"""
    events = """INSERT INTO events (unix_s, device, alarm, state, place, measure, value, run_s)
                SELECT :start + s, '', 'full', iif(s % 3600, 'cleared', 'raised'), 'c0', 'count', 9, s FROM steps"""
    span = {"span": days * DAY_S, "start": time.time() - days * DAY_S - 60}
    with open_for_writing(path) as database:
        database.execute(f"{steps} {counts}", span | {"step": HISTORY_INTERVAL_S})
        database.execute(f"{steps} {events}", span | {"step": 1800})


def measure_call_ms(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the median wall time of `repeat_count` calls of `function`, without warm-up."""
    times_ms = []
    for _ in range(repeat_count):
        start_s = time.perf_counter()
        function()
        times_ms.append(1000 * (time.perf_counter() - start_s))
    return statistics.median(times_ms)


def write_site_file(path: Path, camera_count: int, days: int, port: int) -> None:
    """Write a site of `camera_count` looping cameras with a zone each, a group, an alarm, a web page and a history."""
    zones = {"left": {"polygon": [[0, 0], [0.5, 0], [0.5, 1], [0, 1]]}}
    camera = {"source": "clip.mp4", "loop": True, "second_opinion": False, "zones": zones}
    names = [f"c{index}" for index in range(camera_count)]
    settings = {
        "device": "board",
        "state_dir": ".",
        "smoothing_s": 0,
        "cameras": dict.fromkeys(names, camera),
        "groups": {"all": names},
        "alarms": {"full": {"watch": "all", "above": 1000}},
        "outputs": {"web": {"port": port}, "history": {"path": "history.db", "keep_days": days + 1}},
    }
    path.write_text(yaml.safe_dump(settings, sort_keys=False))


@contextmanager
def run_site_process(site_path: Path) -> Iterator[list[dict[str, Any]]]:
    """Run `runtime.stream` on `site_path`. Yield a list that its records are appended to."""
    records: list[dict[str, Any]] = []
    command = [sys.executable, "-m", "runtime.stream", "--json", "--config", site_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:

        def read_records() -> None:
            for line in process.stdout or ():
                records.append(json.loads(line))

        reader = threading.Thread(target=read_records)
        reader.start()
        try:
            yield records
        finally:
            process.terminate()
            reader.join()


def measure_site(directory: Path, camera_count: int, days: int) -> dict[str, float]:
    """Run a site of `camera_count` cameras, and return its measurements by name."""
    port = find_free_port()
    site_path = directory / "site.yaml"
    write_site_file(site_path, camera_count, days, port)

    def send_request(route: str, method: str = "GET", **options: Any) -> None:
        response = urllib3.request(method, f"http://127.0.0.1:{port}/api/{route}", timeout=300, **options)
        assert response.status < 300, f"{method} {route} returned {response.status}: {response.data!r}"

    with run_site_process(site_path) as records:

        def is_every_camera_counted() -> bool:
            return len({record["camera"] for record in records.copy() if record["status"] == "ok"}) == camera_count

        wait_until(is_every_camera_counted, timeout_s=300)
        start_index = len(records)
        time.sleep(RATE_WINDOW_S)
        statuses = [record["status"] for record in records[start_index:]]
        results = {"frames counted a second": statuses.count("ok") / RATE_WINDOW_S}
        results["records that are not ok, %"] = 100 - 100 * statuses.count("ok") / len(statuses)
        routes = ["state", "picture?camera=c0", "alarms", f"history.csv?seconds={DAY_S}"]
        routes += [f"history?place=c0&seconds={span_days * DAY_S}" for span_days in (1, 30, days)]
        results |= {f"GET {route}, ms": measure_call_ms(partial(send_request, route), 3) for route in routes}
        jpeg = cv2.imencode(".jpg", next(read_frames("demo")))[1].tobytes()
        results["POST count, ms"] = measure_call_ms(partial(send_request, "count", "POST", body=jpeg))
        patch = {"edits": [{"kind": "alarm", "was": "full", "name": "full", "values": {"above": 900}}]}
        results["PATCH settings, ms"] = measure_call_ms(partial(send_request, "settings", "PATCH", json=patch))
        page_load_ms = measure_page_load_ms(f"http://127.0.0.1:{port}/", camera_count)
        results["the page, until it shows every camera, ms"] = page_load_ms
    return results


def measure_page_load_ms(url: str, camera_count: int) -> float:
    """Return the time that Chromium takes to load `url` and attach `camera_count` camera cards."""
    if not (chromium_path := shutil.which("chromium")):
        raise UserError("chromium is not on the PATH", "install it")
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium_path).new_page()
        cards = page.locator("#cameras [data-status]")

        def load_page() -> None:
            page.goto(url)
            cards.nth(camera_count - 1).wait_for(state="attached", timeout=120_000)

        return measure_call_ms(load_page)


def measure_sites(directory: Path, camera_counts: list[int], days: int) -> Iterator[TableRow]:
    """Yield a row for each measurement, with a column for each of `camera_counts`."""
    encoding = ["-s", "640x360", "-r", 2, "-c:v", "libx264", "-preset", "veryfast"]
    subprocess.run(build_ffmpeg_command("-i", DEMO_CLIP, *encoding, directory / "clip.mp4"), check=True)
    columns = {}
    for camera_count in camera_counts:
        shutil.copy(directory / "year.db", directory / "history.db")
        columns[f"{camera_count} cameras"] = measure_site(directory, camera_count, days)
    for case in next(iter(columns.values())):
        yield {"case": case} | {name: results[case] for name, results in columns.items()}


def main() -> None:
    parser = CommandParser("benchmarks.site", __doc__, "--cameras 1 8")
    parser.add_argument("--cameras", type=parse_positive_int, nargs="+", default=[1, 8, 64], metavar="N")
    parser.add_argument("--days", type=parse_positive_int, default=365, help="length of the history (default: 365)")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_history(directory / "year.db", args.days)
        print_rows("site", measure_sites(directory, args.cameras, args.days), args.json)


if __name__ == "__main__":
    run_command(main)
