"""Starts and controls `instrumented_site.py`, and simulates a browser that has the site's page open."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import urllib3

from benchmarks.processes import find_free_port, read_descendant_cpu_time_s, wait_until
from benchmarks.step_runner import REPOSITORY_ROOT
from runtime.common.errors import UserError
from runtime.common.files import write_atomically

SiteSample = dict[str, Any]
"""The result of `SiteMonitor.collect_sample`, with the capture processes' CPU time as `capture_s`."""

LINE_COUNT = 4
_START_TIMEOUT_S = 180
_VISIBLE_CAMERA_COUNT = 4
_PREVIEW_INTERVAL_S = 0.25
_PREVIEW_WIDTH_PX = 480
_PREVIEWS_PER_STATE_REQUEST = 4


class SiteProcess:
    """A site of looping cameras with a zone each, a group, an alarm, a page and a history, and no cross-check.

    Args:
        tree: The directory that contains the `runtime` package to measure.
        clip: The video that every camera plays in real time.
        camera_count: The number of cameras.
        replay_arguments: The maps file and the delay in seconds, or nothing for the real engine.
    """

    def __init__(self, tree: Path, clip: Path, camera_count: int, replay_arguments: Sequence[object]) -> None:
        self._clip = clip
        self._camera_names = [f"c{index}" for index in range(camera_count)]
        self._port = find_free_port()
        self._directory = tempfile.TemporaryDirectory()
        self._site_path = Path(self._directory.name, "site.yaml")
        self._log_path = self._site_path.with_name("log.txt")
        self.write_site_file(line_count=0)
        command = [sys.executable, "-m", "benchmarks.host.instrumented_site", self._site_path, *replay_arguments]
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=tree,
                env=os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=1,
                text=True,
            )

    def write_site_file(self, line_count: int) -> None:
        """Write the site file with `line_count` lines for each camera. A running site reloads it."""
        positions = [(index + 1) / (line_count + 1) for index in range(line_count)]
        camera = {
            "source": str(self._clip),
            "loop": True,
            "second_opinion": False,
            "zones": {"left": {"polygon": [[0, 0], [0.5, 0], [0.5, 1], [0, 1]]}},
            "lines": {f"line{index}": {"points": [[x, 0.05], [x, 0.95]]} for index, x in enumerate(positions)},
        }
        settings = {
            "state_dir": ".",
            "cameras": dict.fromkeys(self._camera_names, camera),
            "groups": {"all": self._camera_names},
            "alarms": {"full": {"watch": "all", "above": 100_000}},
            "outputs": {"web": {"port": self._port}, "history": {"path": "history.db"}},
        }
        write_atomically(self._site_path, json.dumps(settings).encode())

    def wait_for_counts(self, line_count: int) -> None:
        """Wait until every camera has delivered a count with `line_count` lines."""
        waiting_names = set(self._camera_names)

        def has_all_counts() -> bool:
            for name, people, _, record_line_count in self._request_sample()["records"]:
                if people is not None and record_line_count == line_count:
                    waiting_names.discard(name)
            return not waiting_names

        wait_until(has_all_counts, _START_TIMEOUT_S)

    def collect_sample(self) -> SiteSample:
        return self._request_sample() | {"capture_s": read_descendant_cpu_time_s(self.process.pid)}

    @contextmanager
    def open_page(self) -> Iterator[None]:
        """Poll the state and the previews of the first `_VISIBLE_CAMERA_COUNT` cameras at the page's own rates."""
        closed = threading.Event()
        failures = []

        def poll_routes() -> None:
            start_s = time.monotonic()
            with urllib3.HTTPConnectionPool("127.0.0.1", self._port) as pool:
                for index in count():
                    routes = [
                        f"picture?camera={name}&width={_PREVIEW_WIDTH_PX}"
                        for name in self._camera_names[:_VISIBLE_CAMERA_COUNT]
                    ]
                    for route in routes + ([] if index % _PREVIEWS_PER_STATE_REQUEST else ["state"]):
                        if (status := pool.request("GET", f"/api/{route}").status) >= 300:
                            failures.append(f"GET /api/{route} returned {status}")
                    if closed.wait(start_s + (index + 1) * _PREVIEW_INTERVAL_S - time.monotonic()):
                        return

        thread = threading.Thread(target=poll_routes)
        thread.start()
        try:
            yield
        finally:
            closed.set()
            thread.join()
        if failures:
            raise UserError(failures[0], "check the site's web server")

    def _request_sample(self) -> SiteSample:
        try:
            print(file=self.process.stdin)
            return json.loads(self.process.stdout.readline())
        except (OSError, ValueError):
            last_line = self._log_path.read_text().strip().rpartition("\n")[2]
            raise UserError(
                f"the measured site exited: {last_line}", "check the names in instrumented_site.py"
            ) from None

    def __enter__(self) -> "SiteProcess":
        return self

    def __exit__(self, *_: object) -> None:
        with self._directory:
            self.process.communicate()
