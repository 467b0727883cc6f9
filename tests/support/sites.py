"""Helpers that run a site in a thread with a fake counter, or as a `runtime.stream` subprocess."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import yaml

import runtime
from benchmarks.processes import is_running as is_running
from benchmarks.processes import list_child_pids as list_child_pids
from runtime.common.files import write_atomically
from runtime.common.schema import validate_settings
from runtime.common.types import ModelIdentity
from runtime.config.site import SiteConfig
from runtime.counting.counter import PendingResult, Result
from runtime.counting.size_selector import InputSizeSelector
from runtime.pipeline.camera_pipeline import CameraPipeline
from runtime.pipeline.frame_checker import CheckedFrame
from runtime.pipeline.observation import Observation, Timestamp
from runtime.site.runner import Runner
from runtime.site.settings import load_site
from runtime.state.site_state import SiteState
from runtime.state.snapshot import PersistedState
from tests.support.cameras import PASSWORD
from tests.support.processes import wait_until

LEFT_ZONE = {"polygon": [[0, 0], [0.5, 0], [0.5, 1], [0, 1]]}
RIGHT_ZONE = {"polygon": [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]}


class BlockCounter:
    """A fake `Counter` that counts the white blocks of `render_block_scene`, so that a test knows the true count."""

    in_flight = 1
    info = SimpleNamespace(preset="blocks")
    interval_calibration = None
    model_identity = ModelIdentity("blocks.onnx", "b" * 64)

    def __init__(self, delay_s=0, people_per_block=1):
        self.delay_s = delay_s
        self.people_per_block = people_per_block
        self.closed = False
        self.running = threading.Event()
        """`submit` blocks while this event is cleared."""
        self.running.set()

    def sizer(self, size_wh=None):
        return InputSizeSelector(2048, size_wh)

    def submit(self, frame, sizer=None, source_wh=None, recount=None):
        time.sleep(self.delay_s)
        self.running.wait(120)
        cells = cv2.resize(frame[..., 0], None, fx=1 / 8, fy=1 / 8, interpolation=cv2.INTER_AREA)
        return PendingResult(
            lambda: (cells > 220).astype(np.float32) * self.people_per_block,
            frame.shape[1::-1],
            8,
            interval_calibration=self.interval_calibration,
        )

    def close(self):
        self.closed = True


def create_site_config(**values):
    return validate_settings(SiteConfig, {"device": "board"} | values, "site")


class SiteStateDriver:
    """Drives a `SiteState` synchronously with the counts and timestamps that a test supplies."""

    def __init__(self, **values):
        self.values = {"cameras": {"hall": {"source": "0"}}, "smoothing_s": 0} | values
        self.events = []
        self.state = SiteState(create_site_config(**self.values), PersistedState(), self.events.append)

    def update_settings(self, **values):
        self.values |= values
        self.state.apply_settings(create_site_config(**self.values))

    def submit_count(self, camera, count, time_s, quality_flags=(), lag_s=0):
        """Process one observation of `camera` at `time_s` and return its record.

        `count` is spread uniformly over the frame, and None reports a stale camera. The frame was captured `lag_s`
        seconds before `time_s`.
        """
        if count is None:
            return self.state.process_observation(Observation(camera, Timestamp(time_s, time.time()), reason="dark"))
        pipeline = CameraPipeline(camera, self.state.site.cameras[camera], Path(), lambda: None)
        result = Result(count, np.full((8, 8), count / 64, np.float32), (8, 8), quality_flags=list(quality_flags))
        frame = CheckedFrame(np.zeros((64, 64, 3), np.uint8), time_s - lag_s, arrival_time_s=time_s)
        return self.state.process_observation(pipeline.observe_outcome(frame, result))


def write_site(directory, **values):
    """Write `values` to `directory`/site.yaml and return its path. Smoothing and cross-checks default to off."""
    path = directory / "site.yaml"
    values["cameras"] = {name: {"second_opinion": False} | camera for name, camera in values["cameras"].items()}
    text = yaml.safe_dump({"device": "board", "smoothing_s": 0} | values, sort_keys=False, allow_unicode=True)
    write_atomically(path, text.encode())
    return path


class _RecordCollector:
    """Queries over `records`, the list of parsed JSON records that a subclass appends to."""

    def get_record_count(self):
        return len(self.records)

    def wait_for_record(self, start_index=0, **fields):
        """Wait for the first record at or after `start_index` that contains `fields`, and return it."""

        def find_record():
            return next((record for record in self.records[start_index:] if fields.items() <= record.items()), None)

        return wait_until(find_record)

    def get_events(self, start_index=0, **fields):
        """Return the events that contain `fields`, from the records at or after `start_index`."""
        events = (event for record in self.records[start_index:] for event in record["events"])
        return [event for event in events if fields.items() <= event.items()]

    def wait_for_next_record(self, **fields):
        return self.wait_for_record(self.get_record_count(), **fields)


class RunningSite(_RecordCollector):
    """Runs the site file at `path` in a thread for the duration of a `with` block, by default with `BlockCounter`."""

    def __init__(self, path, counter=None, max_frames=None):
        self.runner = Runner(load_site(path), path)
        self.records = []
        self.completed = None
        self.thread = threading.Thread(target=self._run_site, args=(counter or BlockCounter(), max_frames))

    def _run_site(self, counter, max_frames):
        self.completed = self.runner.run(counter, max_frames, self._append_record)

    def _append_record(self, record):
        self.records.append(json.loads(record.json_line))

    def get_output(self, name):
        return next(output for output in self.runner.outputs if output.name == name)

    @property
    def url(self):
        return self.runner.listeners.servers[0].url

    def run_to_completion(self):
        with self:
            self.thread.join(60)
            assert not self.thread.is_alive()
        return self.records

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.runner.stop()
        self.thread.join()


def build_command(*arguments, python=sys.executable, module="runtime.stream"):
    return [python, "-m", module, *map(str, arguments)]


def build_environment(**variables):
    """Return a subprocess environment that imports this checkout and defines CAMERA_PASSWORD and `variables`."""
    defaults = {"PYTHONPATH": str(Path(runtime.__file__).parents[1]), "CAMERA_PASSWORD": PASSWORD}
    return os.environ | defaults | variables


def run_stream(*arguments, **options):
    options.setdefault("env", build_environment())
    return subprocess.run(build_command(*arguments), capture_output=True, text=True, timeout=120, **options)


def create_system_venv(directory):
    """Create a virtual environment of the system Python in `directory`, and return its interpreter's path.

    As on a Jetson, OpenCV and numpy are the system's. All other packages come from the current environment.
    """
    check_script = (
        "import cv2, re, sys; assert re.search(r'GStreamer: +YES', cv2.getBuildInformation());"
        f"assert sys.version_info[:2] == {sys.version_info[:2]}"
    )
    if (
        not Path("/usr/bin/python3").exists()
        or subprocess.run(["/usr/bin/python3", "-I", "-c", check_script]).returncode
    ):
        pytest.skip("needs python3-opencv with GStreamer, for this version of Python")
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--system-site-packages", "--without-pip", directory], check=True)
    (site_packages,) = directory.glob("lib/*/site-packages")
    (site_packages / "others.pth").write_text(f"/usr/lib/python3/dist-packages\n{sysconfig.get_path('purelib')}\n")
    return str(directory / "bin" / "python")


class StreamProcess(_RecordCollector):
    """A `python -m runtime.stream --json` subprocess whose records and log lines are collected by reader threads."""

    def __init__(self, *arguments, python=sys.executable, module="runtime.stream", **variables):
        self.records = []
        self.log = []
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(
            build_command(*arguments, "--json", python=python, module=module),
            env=build_environment(**variables),
            **pipes,
        )
        self._readers = [threading.Thread(target=self._read_records), threading.Thread(target=self._read_log)]
        for reader in self._readers:
            reader.start()

    def _read_records(self):
        for line in self.process.stdout:
            self.records.append(json.loads(line))

    def _read_log(self):
        for line in self.process.stderr:
            self.log.append(line)

    def stop_with_signal(self, signal_number):
        """Send `signal_number`, wait for the process to exit, and return its exit code."""
        self.process.send_signal(signal_number)
        exit_code = self.process.wait(30)
        for reader in self._readers:
            reader.join()
        return exit_code

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop_with_signal(signal.SIGKILL)
        self.process.__exit__(None, None, None)
