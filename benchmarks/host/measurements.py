"""The measurements of one source tree: CPU time per frame, start-up time and memory."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.host.site_process import LINE_COUNT, SiteProcess, SiteSample
from benchmarks.processes import read_process_tree_memory_mb
from runtime.benchmark.table import TableRow

STAGES = ("copy", "view", "counting", "flow", "state")
_THREAD_GROUPS_BY_PREFIX = {
    "MainThread": "site",
    "camera": "camera",
    "inference": "inference",
    "capture": "capture",
    "http": "web",
    "asyncio": "web",
}
THREAD_GROUPS = tuple(dict.fromkeys(_THREAD_GROUPS_BY_PREFIX.values()))
_WARM_UP_S = 2.5
_MEMORY_SAMPLE_COUNT = 10
_MEMORY_SAMPLE_INTERVAL_S = 1.1


@dataclass(frozen=True)
class CpuMeasurement:
    """The cost of a running site. Each time in `_ms` is CPU time per counted frame, except for the latencies."""

    line_count: int
    has_page: bool
    fps: float
    mean_count: float
    median_latency_ms: float
    p99_latency_ms: float
    host_ms: float
    """The time of the site's process."""
    decoding_ms: float
    """The time of the capture processes, which decode, scale and check for a frozen stream."""
    stages_ms: dict[str, float]
    threads_ms: dict[str, float]

    @classmethod
    def from_samples(cls, first: SiteSample, last: SiteSample, line_count: int, has_page: bool) -> "CpuMeasurement":
        """Compute the cost of the frames between the samples `first` and `last`, which is NaN if there are none."""
        records = [(people, latency_ms) for _, people, latency_ms, _ in last["records"] if people is not None]
        counts, latencies_ms = zip(*records or [(math.nan, math.nan)], strict=True)
        frame_count = last["frame_count"] - first["frame_count"]
        scale = 1000 / frame_count if frame_count else math.nan
        threads_ms: dict[str, float] = defaultdict(float)
        for name, time_s in last["threads_s"].items():
            for prefix, group in _THREAD_GROUPS_BY_PREFIX.items():
                if name.startswith(prefix):
                    threads_ms[group] += scale * (time_s - first["threads_s"].get(name, 0))
        return cls(
            line_count=line_count,
            has_page=has_page,
            fps=frame_count / (last["time_s"] - first["time_s"]),
            mean_count=statistics.fmean(counts),
            median_latency_ms=statistics.median(latencies_ms),
            p99_latency_ms=float(np.percentile(latencies_ms, 99)),
            host_ms=scale * (last["process_s"] - first["process_s"]),
            decoding_ms=scale * (last["capture_s"] - first["capture_s"]),
            stages_ms={
                stage: scale * (last["stages_s"].get(stage, 0) - first["stages_s"].get(stage, 0)) for stage in STAGES
            },
            threads_ms={group: threads_ms[group] for group in THREAD_GROUPS},
        )


def measure_cpu(site: SiteProcess, duration_s: float) -> Iterator[CpuMeasurement]:
    """Measure `site` for `duration_s` in each of four states: without and with lines, and without and with a page."""
    for line_count in (0, LINE_COUNT):
        if line_count:
            site.write_site_file(line_count)
        site.wait_for_counts(line_count)
        time.sleep(_WARM_UP_S)
        for has_page in (False, True):
            with site.open_page() if has_page else nullcontext():
                first = site.collect_sample()
                time.sleep(duration_s)
                last = site.collect_sample()
            yield CpuMeasurement.from_samples(first, last, line_count, has_page)


def measure_startup(tree: Path, clip: Path, camera_count: int, replay_arguments: Sequence[object]) -> TableRow:
    """Return the wall time and all processes' CPU time until each of `camera_count` cameras has been counted.

    The wall time is comparable only on an idle machine, because Linux may share the CPU by session, and the trees
    differ in their number of sessions.
    """
    start_s = time.perf_counter()
    with SiteProcess(tree, clip, camera_count, replay_arguments) as site:
        site.wait_for_counts(line_count=0)
        elapsed_s, sample = time.perf_counter() - start_s, site.collect_sample()
    return {"start_s": elapsed_s, "start_cpu_s": sample["process_s"] + sample["capture_s"]}


def measure_memory(tree: Path, clip: Path, camera_count: int, replay_arguments: Sequence[object]) -> TableRow:
    """Return the mean memory of a site with one camera, and what each further one adds up to `camera_count`."""
    memory_mb = {}
    for count in (1, camera_count):
        with SiteProcess(tree, clip, count, replay_arguments) as site:
            site.wait_for_counts(line_count=0)
            time.sleep(_WARM_UP_S)
            samples_mb = []
            for _ in range(_MEMORY_SAMPLE_COUNT):  # The periodic resolution checks briefly need more memory.
                time.sleep(_MEMORY_SAMPLE_INTERVAL_S)
                samples_mb.append(read_process_tree_memory_mb(site.process.pid))
            memory_mb[count] = statistics.fmean(samples_mb)
    further_camera_mb = (memory_mb[camera_count] - memory_mb[1]) / (camera_count - 1)
    return {"first_camera_mb": memory_mb[1], "further_camera_mb": further_camera_mb}
