"""Runs a site with CPU timers around its stages, and answers each line of standard input with a line of totals.

Its arguments are SITE_FILE [MAPS_FILE DELAY_S]. Without a maps file, the real engine counts.

It runs the `runtime` of this commit or of b6745b1, whichever is in the working directory, through the documented
`Counter`, `Runner` and `load_site`. Only the tables below name anything else.
"""

import collections
import functools
import json
import pkgutil
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.host.replay import ReplayBackend
from runtime import Counter
from runtime.site.runner import Runner
from runtime.site.settings import load_site

CURRENT_NAMES = {
    "backend": ["runtime.counting.counter:BackendSelector"],
    "copy": ["runtime.sources.capture_process:CaptureProcess.read_frame"],
    "view": ["runtime.pipeline.frame_checker:FrameChecker.check_frame"],
    "counting": ["runtime:Counter.submit", "runtime.counting.predictor:PendingResult.result"],
    "flow": ["runtime.pipeline.camera_flow:CameraFlowMeter.measure_flow"],
    "state": [
        "runtime.state.site_state:SiteState.process_observation",
        "runtime.state.site_state:SiteState.create_snapshot",
    ],
}
B6745B1_NAMES = {
    "backend": ["runtime.counter:Backends"],
    "copy": ["runtime.sources.live:LiveFeed.take"],
    "view": ["runtime.camera.judging:Judge.judged"],
    "counting": ["runtime:Counter.submit", "runtime.counting:Pending.result"],
    "flow": ["runtime.camera.flow:CameraFlow.measure"],
    "state": ["runtime.state.site_state:SiteState.observe", "runtime.state.site_state:SiteState.snapshot"],
}


def replace_attribute(name: str, create_replacement: Callable[[Any], Any]) -> None:
    """Replace the object `name`, which is "module:attribute", with the result of `create_replacement` for it."""
    module_name, _, path = name.partition(":")
    owner_path, _, attribute = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module_name}:{owner_path}")
    setattr(owner, attribute, create_replacement(getattr(owner, attribute)))


class SiteMonitor:
    """Accumulates the CPU time of each stage, the number of frames, and a summary of each record."""

    def __init__(self) -> None:
        self._stage_times_s: dict[tuple[str, int], float] = collections.defaultdict(float)
        """The totals by stage and thread ID, so that no two threads update the same entry."""
        self._records: collections.deque[Any] = collections.deque()
        self._frame_count = 0

    def add_timer(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a wrapper of `function` that adds its CPU time to `stage`."""

        def call_timed(*arguments: Any, **options: Any) -> Any:
            start_s = time.thread_time()
            try:
                return function(*arguments, **options)
            finally:
                self._stage_times_s[stage, threading.get_ident()] += time.thread_time() - start_s

        return call_timed

    def add_frame_counter(self, submit_frame: Callable[..., Any]) -> Callable[..., Any]:
        """Return a wrapper of `submit_frame` that counts its calls, which only the inference thread makes.

        The number of records is no substitute, because records with changed line totals are published in batches.
        """

        def call_counted(*arguments: Any, **options: Any) -> Any:
            self._frame_count += 1
            return submit_frame(*arguments, **options)

        return call_counted

    def add_record(self, record: Any) -> None:
        self._records.append((record.camera, record.count, record.latency_ms, len(record.lines)))

    def collect_sample(self) -> dict[str, Any]:
        """Return the cumulative CPU times and frame count, and the records since the previous call."""
        stage_times_s: dict[str, float] = collections.defaultdict(float)
        for (stage, _), time_s in self._stage_times_s.copy().items():
            stage_times_s[stage] += time_s
        return {
            "time_s": time.monotonic(),
            "frame_count": self._frame_count,
            "process_s": time.process_time() - time.thread_time(),
            "stages_s": stage_times_s,
            "threads_s": {
                f"{thread.name} {thread.ident}": time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
                for thread in threading.enumerate()
                if thread.is_alive() and thread is not threading.current_thread()
            },
            "records": [self._records.popleft() for _ in range(len(self._records))],
        }


def main() -> None:
    site_path = Path(sys.argv[1])
    names = dict(B6745B1_NAMES if Counter.__module__ == "runtime.counter" else CURRENT_NAMES)
    (backend_name,) = names.pop("backend")
    if sys.argv[2:]:
        backend = ReplayBackend(Path(sys.argv[2]), float(sys.argv[3]))
        replace_attribute(backend_name, lambda _: lambda *arguments: backend)
    monitor = SiteMonitor()
    replace_attribute("runtime:Counter.submit", monitor.add_frame_counter)
    for stage, function_names in names.items():
        for name in function_names:
            replace_attribute(name, functools.partial(monitor.add_timer, stage))
    runner = Runner(load_site(site_path), site_path)

    def serve_samples() -> None:
        try:
            for _ in sys.stdin:
                print(json.dumps(monitor.collect_sample()), flush=True)
        finally:
            runner.stop()

    with Counter() as counter:
        threading.Thread(target=serve_samples, daemon=True).start()
        runner.run(counter, on_record=monitor.add_record)


if __name__ == "__main__":
    main()
