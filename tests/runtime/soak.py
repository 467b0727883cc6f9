"""Soak test: run a site under repeated faults and edits, and check its counts, resource usage and frame latency.

    python -m tests.runtime.soak [MINUTES [RTSP_CAMERAS]]

The shipped model counts the RTSP cameras, 8 by default. Three reference cameras show a crowd whose true count is always
known and always above their alarm thresholds; they are occluded, throttled and stalled. No wrong count or false alarm
transition may be published. The test needs mediamtx, mosquitto and ffmpeg on the PATH. It runs for 20 minutes by
default, and injects every fault at least once.
"""

import itertools
import os
import signal
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path

import urllib3

from benchmarks.processes import list_child_pids
from benchmarks.view_faults import BLINDING_FAULTS, VIEW_CHANGES
from tests.support.cameras import MediaServer, write_demo_clip
from tests.support.capture_processes import list_capture_pids
from tests.support.faulty_cameras import ClockCamera
from tests.support.processes import create_mqtt_broker, find_free_port, wait_until
from tests.support.sites import LEFT_ZONE, RIGHT_ZONE, StreamProcess, write_site

REFERENCE_CAMERA_NAMES = ("occluded", "lagging", "intermittent")
FAULT_DURATION_S = 8
MEASUREMENT_DURATION_S = 10
MAX_FRAME_AGE_S = 5
MAX_GROWTH = {"memory MB": 10, "threads": 2, "open files": 4, "median age ms": 50}


class SoakTest:
    """Injects faults into a running site, and records its recovery times and resource usage."""

    def __init__(self, directory, server, mosquitto, reference_cameras, rtsp_camera_count):
        self.directory = directory
        self.server = server
        self.mosquitto = mosquitto
        self.port = find_free_port()
        self.reference_cameras = reference_cameras
        self.rtsp_camera_names = [f"camera{index}" for index in range(rtsp_camera_count)]
        clip_formats = [("160x120", "libx264"), ("192x108", "libx265"), ("96x128", "libx264")]
        clips = [write_demo_clip(directory / f"{size}.mp4", size, codec, fps=5) for size, codec in clip_formats]
        self.clips = itertools.cycle(clips)  # A republished stream gets a different resolution and codec.
        self.view_faults_cycle = itertools.cycle(
            [*BLINDING_FAULTS.values(), VIEW_CHANGES["80% covered"], VIEW_CHANGES["50% covered"]]
        )
        self.edit_count = 0
        self.path = self.write_site_file()
        self.stale_delays_s = []
        self.reload_delays_s = []

    def write_site_file(self, **extra_alarms):
        """Write the site file, with `extra_alarms` added, and return its path.

        The settings alternate with the parity of `edit_count`. Each edit moves a zone boundary across stationary
        people, and restarts one camera and three outputs.
        """
        parity = self.edit_count % 2
        zones = {"left": LEFT_ZONE | {"area_m2": 10}, "right": RIGHT_ZONE}
        cameras = {
            name: {"source": self.server.get_url(name), "size": "192x128", "max_fps": 2, "zones": zones, "fixed": False}
            for name in self.rtsp_camera_names
        }
        cameras[self.rtsp_camera_names[-1]]["stale_after_s"] = 3 - parity / 10
        cameras |= {
            name: {"source": camera.url, "model": "blocks", "max_fps": 2}
            for name, camera in self.reference_cameras.items()
        }
        first_row = [[0, 0], [0.5 + parity / 2, 0], [0.5 + parity / 2, 1 / 12], [0, 1 / 12]]
        cameras["lagging"]["zones"] = {"first row": {"polygon": first_row}}
        alarms = {name: {"watch": name, "above": 0.2, "hold_s": 0} for name in self.rtsp_camera_names}
        alarms |= {
            name: {"watch": name, "above": 19, "clear_below": 19, "hold_s": 0} for name in REFERENCE_CAMERA_NAMES
        }
        alarms["still"] = {"watch": "lagging/first row", "measure": "rise", "above": 20, "window_s": 5, "hold_s": 0}
        return write_site(
            self.directory,
            cameras=cameras,
            groups={"all": self.rtsp_camera_names},
            alarms=alarms | extra_alarms,
            state_dir=".",
            outputs={
                "jsonl": "counts.jsonl",
                "csv": f"counts{parity}.csv",
                "history": {"path": "history.db", "keep_days": 0.002, "interval_s": 5 + parity},
                "mqtt": {
                    "host": "127.0.0.1",
                    "port": self.mosquitto.port,
                    "home_assistant": True,
                    "interval_s": 1 + parity,
                },
                "web": {"port": self.port},
            },
        )

    def publish_streams(self, camera_names):
        for name in camera_names:
            self.server.publish_stream(name, next(self.clips))

    def measure_outage(self, camera_names):
        """Record how long each of `camera_names` takes to become stale, then wait until `FAULT_DURATION_S` is over."""
        start_s = time.time()
        start_index = self.stream.get_record_count()
        for name in camera_names:
            record = self.stream.wait_for_record(start_index, camera=name, status="stale")
            self.stale_delays_s.append(parse_unix_time_s(record) - start_s)
        time.sleep(max(0, start_s + FAULT_DURATION_S - time.time()))

    def stop_camera(self):
        self.server.unpublish_stream(self.rtsp_camera_names[0])
        self.measure_outage(self.rtsp_camera_names[:1])
        self.publish_streams(self.rtsp_camera_names[:1])

    def suspend_server(self):
        self.server.process.send_signal(signal.SIGSTOP)
        self.measure_outage(self.rtsp_camera_names)
        self.server.process.send_signal(signal.SIGCONT)

    def kill_server(self):
        self.server.kill()
        self.measure_outage(self.rtsp_camera_names)
        self.server.start()
        self.publish_streams(self.rtsp_camera_names)

    def suspend_capture_and_kill_broker(self):
        os.kill(list_capture_pids(self.stream.process.pid)[0], signal.SIGSTOP)
        self.mosquitto.kill()
        time.sleep(FAULT_DURATION_S)
        self.mosquitto.start()

    def degrade_reference_cameras(self):
        """Occlude, throttle and stall the reference cameras for 30 s.

        An alarm that is added meanwhile must be raised, although no uninterrupted run of frames lasts its `hold_s`.
        """
        occluded, lagging, intermittent = self.reference_cameras.values()
        start_index = self.stream.get_record_count()
        lagging.bandwidth_fraction = 0.5
        intermittent.mode = "stalled"
        self.write_site_file(late={"watch": "intermittent", "above": 19, "hold_s": 6})
        for _ in range(4):
            for mode, duration_s in (("stalled", 3.5), ("live", 4)):
                intermittent.mode = mode
                occluded.fault = next(self.view_faults_cycle)
                time.sleep(duration_s)
        occluded.fault = None
        lagging.bandwidth_fraction = 1
        assert self.stream.get_events(start_index, alarm="late", state="raised"), "alarm 'late' was not raised"
        assert self.stream.get_events(start_index, alarm="occluded", state="unknown"), (
            "alarm 'occluded' was not unknown"
        )
        self.write_site_file()

    def corrupt_and_edit_site_file(self):
        start_index = self.stream.get_record_count()
        self.path.write_text("cameras: [")
        wait_until(lambda: self.stream.get_events(start_index, kind="site", state="refused"))
        self.edit_count += 1
        start_s = time.time()
        self.write_site_file()
        (event,) = wait_until(lambda: self.stream.get_events(start_index, kind="site", state="accepted"))
        self.reload_delays_s.append(parse_unix_time_s(event) - start_s)

    def measure_steady_state(self):
        """Wait for all cameras to recover, poll the API for `MEASUREMENT_DURATION_S`, and return usage and latency."""
        start_index = self.stream.get_record_count()
        for name in (*self.rtsp_camera_names, *REFERENCE_CAMERA_NAMES):
            self.stream.wait_for_record(start_index, camera=name, status="ok")
        start_index = self.stream.get_record_count()
        for name in itertools.islice(itertools.cycle(self.rtsp_camera_names), MEASUREMENT_DURATION_S):
            for path in ("api/state", f"api/picture?camera={name}", "api/history?place=all&seconds=3600", "metrics"):
                assert urllib3.request("GET", f"http://127.0.0.1:{self.port}/{path}").status in (200, 204)
            time.sleep(1)
        ages_ms = [record["latency_ms"] for record in self.stream.records[start_index:] if record["status"] == "ok"]
        ages = {"median age ms": statistics.median(ages_ms), "worst age ms": max(ages_ms)}
        pid = self.stream.process.pid
        return read_resource_usage([pid, *list_child_pids(pid), *list_capture_pids(pid)]) | ages

    def find_incorrect_outputs(self):
        """Return the false alarm events, and the records whose count was not true within `MAX_FRAME_AGE_S`."""
        records = [
            record
            for record in self.stream.records
            if record["camera"] in REFERENCE_CAMERA_NAMES and record["status"] == "ok"
        ]
        incorrect = []
        for record in records:
            valid_counts = [
                ClockCamera.get_expected_count(parse_unix_time_s(record) - age_s)
                for age_s in range(MAX_FRAME_AGE_S + 1)
            ]
            if record["count"] not in valid_counts:
                incorrect.append(record)
        incorrect += [
            event for name in REFERENCE_CAMERA_NAMES for event in self.stream.get_events(alarm=name, state="cleared")
        ]
        incorrect += self.stream.get_events(alarm="still", state="raised")
        print(f"{len(incorrect)} false counts or alarm transitions in {len(records)} records of reference cameras")
        for item in incorrect[:5]:
            print(item)
        return incorrect

    def run_faults(self, minutes):
        """Cycle through the faults for at least `minutes`, and return whether every check passed."""
        faults = (
            self.degrade_reference_cameras,
            self.corrupt_and_edit_site_file,
            self.stop_camera,
            self.suspend_server,
            self.kill_server,
            self.suspend_capture_and_kill_broker,
        )
        rows = []
        start_s = time.monotonic()
        self.publish_streams(self.rtsp_camera_names)
        with StreamProcess("--config", self.path, module="tests.support.block_stream") as self.stream:
            wait_until(lambda: self.stream.records)
            self.measure_steady_state()
            for fault in itertools.cycle(faults):
                fault()
                rows.append(self.measure_steady_state())
                elapsed_minutes = (time.monotonic() - start_s) / 60
                values = "  ".join(f"{key} {value:.0f}" for key, value in rows[-1].items())
                print(f"{elapsed_minutes:4.1f} min  {values}  after {fault.__name__}", flush=True)
                if elapsed_minutes >= minutes and len(rows) >= len(faults):
                    break
            self.server.process.send_signal(signal.SIGSTOP)
            signal_s = time.monotonic()
            exit_code = self.stream.stop_with_signal(signal.SIGTERM)
            exit_s = time.monotonic() - signal_s
        stale_s = max(self.stale_delays_s)
        edit_s = max(self.reload_delays_s)
        print(f"{len(self.stream.records)} records; at worst stale after {stale_s:.1f} s, edited after {edit_s:.1f} s")
        print(f"exit {exit_code} {exit_s:.2f} s after SIGTERM")
        tracebacks = "".join(self.stream.log).partition("Traceback")[2]
        print(tracebacks[:3000], end="")
        checks = [is_usage_stable(rows), not self.find_incorrect_outputs(), not tracebacks]
        return all(checks) and exit_code == 0 and exit_s < 2 and stale_s < 5 and edit_s < 5


def parse_unix_time_s(record_or_event):
    return datetime.fromisoformat(record_or_event["time"]).timestamp()


def read_resource_usage(pids):
    """Return the total usage of `pids`. Memory is the proportional set size, which counts shared pages once."""
    total = {"memory MB": 0, "threads": 0, "open files": 0}
    for pid in pids:
        with suppress(OSError):
            total["memory MB"] += int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024
            total["threads"] += len(list(Path(f"/proc/{pid}/task").iterdir()))
            total["open files"] += len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return total


def is_usage_stable(rows):
    """Return whether growth from the second quarter of `rows`, when caches are warm, to the last is within limits."""
    quarter = max(1, len(rows) // 4)
    is_stable = True
    for key, max_growth in MAX_GROWTH.items():
        early = statistics.median(row[key] for row in rows[quarter : 2 * quarter])
        late = statistics.median(row[key] for row in rows[-quarter:])
        print(f"{key}: {early:.0f} in the second quarter, {late:.0f} in the last")
        is_stable &= late - early <= max_growth
    return is_stable


def main(minutes=20, rtsp_camera_count=8):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        rtsp = stack.enter_context(MediaServer(directory))
        mqtt = stack.enter_context(create_mqtt_broker(directory))
        reference_cameras = {name: stack.enter_context(ClockCamera()) for name in REFERENCE_CAMERA_NAMES}
        return SoakTest(directory, rtsp, mqtt, reference_cameras, rtsp_camera_count).run_faults(minutes)


if __name__ == "__main__":
    sys.exit(0 if main(*map(int, sys.argv[1:])) else "the soak test failed")
