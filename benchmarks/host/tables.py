"""The tables of the host benchmark: the measurements, their ratios to the baseline, and the estimates for boards."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from benchmarks.host.measurements import CpuMeasurement
from benchmarks.host.scenes import SOURCE_FPS
from runtime.benchmark.table import TableRow
from runtime.flow.cadence import MIN_FLOW_FPS

CURRENT_TREE = "current"
MAX_HOST_RATIO = 1 / 3
MAX_SITE_THREAD_MS = 0.5
MAX_PAGE_RATIO = 0.25
MAX_STARTUP_RATIO = 0.5
MAX_ENGINE_RATIO = 1.15

_CLOCKS_GHZ_BY_BOARD = {"Orin Nano Super": 1.7, "Orin NX 16 GB": 2.0, "AGX Orin 64 GB": 2.2}
_SLOWDOWN_RANGE_AT_2_GHZ = (3, 5)
_MAX_UTILIZATION = 0.8
_MAX_PARALLELISM = 2
ESTIMATE_ASSUMPTIONS = f"""\
This is an estimate, and no board was measured. It gives the 1080p cameras at {SOURCE_FPS} fps with four lines that the
site's process can serve, assuming that:
- a 2 GHz Cortex-A78AE core takes {_SLOWDOWN_RANGE_AT_2_GHZ[0]} to {_SLOWDOWN_RANGE_AT_2_GHZ[1]} times as long as a \
core of this machine, which holds for a recent x86 server;
- the process uses at most {_MAX_PARALLELISM} cores, because of Python's global lock, \
and each at most {_MAX_UTILIZATION:.0%} of the time;
- the hardware decodes and scales, and the remaining cores suffice for the capture processes and the cross-check;
- the GPU and the memory suffice. `benchmarks.networks` estimates the GPU's time."""


class CaseKey(NamedTuple):
    """Identifies one run of a site. `tree` is `CURRENT_TREE` or the baseline's commit."""

    scene: str
    camera_count: int
    tree: str


CpuResults = Mapping[CaseKey, list[CpuMeasurement]]


def _iterate_measurements(results: CpuResults) -> Iterator[tuple[TableRow, CpuMeasurement]]:
    """Yield each measurement with the columns that identify it."""
    for key, measurements in results.items():
        for item in measurements:
            columns = {"scene": key.scene, "cameras": key.camera_count, "tree": key.tree}
            yield columns | {"lines": item.line_count, "page": "open" if item.has_page else None}, item


def list_rate_rows(results: CpuResults) -> Iterator[TableRow]:
    for columns, item in _iterate_measurements(results):
        rates = {"people": item.mean_count, "fps": item.fps}
        latencies = {"median_latency_ms": item.median_latency_ms, "p99_latency_ms": item.p99_latency_ms}
        yield columns | rates | latencies | {"host_ms": item.host_ms, "decoding_ms": item.decoding_ms}


def list_stage_rows(results: CpuResults) -> Iterator[TableRow]:
    for columns, item in _iterate_measurements(results):
        yield columns | _add_remainder(item.stages_ms, item.host_ms)


def list_thread_rows(results: CpuResults) -> Iterator[TableRow]:
    for columns, item in _iterate_measurements(results):
        yield columns | _add_remainder(item.threads_ms, item.host_ms)


def _add_remainder(parts_ms: Mapping[str, float], total_ms: float) -> TableRow:
    return {name: round(value, 2) for name, value in {**parts_ms, "other": total_ms - sum(parts_ms.values())}.items()}


def create_target_row(name: str, case: str, value: float, limit: float) -> TableRow:
    return {"target": name, "case": case, "value": value, "limit": limit, "met": "yes" if value <= limit else "no"}


def list_cpu_target_rows(results: CpuResults, baseline: str | None) -> Iterator[TableRow]:
    """Yield the targets for sites with lines. Those that are ratios need the results of the commit `baseline`."""
    for key, measurements in results.items():
        if key.tree != CURRENT_TREE:
            continue
        case = f"{key.scene}, {key.camera_count} cameras"
        current = _find_measurement(measurements, has_page=False)
        yield create_target_row("the site's thread, ms", case, current.threads_ms["site"], MAX_SITE_THREAD_MS)
        if baseline:
            baseline_measurements = results[key._replace(tree=baseline)]
            previous = _find_measurement(baseline_measurements, has_page=False)
            # A site that drops frames spends more on each of the others, so the rates belong next to the ratio.
            rates = f"{case}, at {current.fps:.0f} fps against {previous.fps:.0f}"
            row = create_target_row("host CPU time, ratio", rates, current.host_ms / previous.host_ms, MAX_HOST_RATIO)
            is_flow_suspended = min(current.fps, previous.fps) < MIN_FLOW_FPS * key.camera_count
            yield row | {"met": "not comparable: too slow for flow"} if is_flow_suspended else row
            page_ratio = _compute_page_load(measurements) / _compute_page_load(baseline_measurements)
            yield create_target_row("serving the page, ratio", case, page_ratio, MAX_PAGE_RATIO)


def _find_measurement(measurements: list[CpuMeasurement], has_page: bool) -> CpuMeasurement:
    return next(item for item in measurements if item.line_count and item.has_page == has_page)


def _compute_page_load(measurements: list[CpuMeasurement]) -> float:
    """Return the web server's CPU milliseconds per second. The page's requests do not depend on the frame rate."""
    item = _find_measurement(measurements, has_page=True)
    return item.threads_ms["web"] * item.fps


def list_estimate_rows(results: CpuResults) -> Iterator[TableRow]:
    """Yield the estimate for each board, from the measured site that is closest to eight cameras."""
    keys = [key for key in results if key.tree == CURRENT_TREE]
    camera_count = min((key.camera_count for key in keys), key=lambda count: abs(count - 8))
    for board, clock_ghz in _CLOCKS_GHZ_BY_BOARD.items():
        row: TableRow = {"board": board}
        for key in keys:
            item = _find_measurement(results[key], has_page=False)
            if key.camera_count == camera_count and item.fps:
                serial_ms = max(item.host_ms / _MAX_PARALLELISM, item.threads_ms["site"], item.threads_ms["inference"])
                most, fewest = (
                    int(1000 * _MAX_UTILIZATION / (SOURCE_FPS * serial_ms * slowdown * 2 / clock_ghz))
                    for slowdown in _SLOWDOWN_RANGE_AT_2_GHZ
                )
                row[f"cameras, {key.scene}"] = f"{fewest} to {most}"
        yield row
