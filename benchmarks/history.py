"""Time the page's queries, the report and the CSV export on long synthetic histories, in CPU time.

To compare the export with an earlier commit, unpack that commit into a directory, and pass it as --baseline.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple, cast
from zoneinfo import ZoneInfo

from benchmarks.history_data import write_format_2_history, write_site_history
from runtime.benchmark.table import TableRow, print_rows
from runtime.common.cli import CommandParser, parse_positive_int, run_command
from runtime.config.outputs import HistoryConfig
from runtime.state.records import format_iso_time
from runtime.state.snapshot import SnapshotProvider
from runtime.storage.database import open_for_writing
from runtime.storage.durations import DAY_S
from runtime.web.history_query import HistoryQuery
from runtime.web.recent_buffer import RecentBuffer

REPOSITORY_ROOT = Path(__file__).parents[1]
TIME_ZONE = "Australia/Adelaide"  # It has daylight saving time and a half-hour offset.
ALARM_LOG_LIMIT = 200
# VmHWM starts again when a program is executed, whereas ru_maxrss includes the memory of the parent process.
RUN_MODULE_CODE = """
import atexit, pathlib, runpy, sys
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


class CommandCost(NamedTuple):
    """The CPU time and the peak resident memory of a command, including the start of Python."""

    cpu_s: float
    memory_mb: float


def measure_command(module: str, arguments: Sequence[object], source_directory: Path = REPOSITORY_ROOT) -> CommandCost:
    """Run `python -m module` from `source_directory`, and return its cost."""
    command = [sys.executable, "-c", RUN_MODULE_CODE, module, *map(str, arguments)]
    environment, start = os.environ | {"PYTHONPATH": str(source_directory)}, os.times()
    output = subprocess.run(command, cwd=source_directory, env=environment, stdout=subprocess.PIPE, check=True).stdout
    end = os.times()
    cpu_s = end.children_user + end.children_system - start.children_user - start.children_system
    return CommandCost(cpu_s, int(output.split()[-1]) * 1024 / 1e6)


def measure_queries(path: Path, days: int, end_s: float) -> Iterator[TableRow]:
    """Yield the time in which each query of the page is answered and encoded as JSON, for ranges until `end_s`."""
    recent_buffer = RecentBuffer(cast(SnapshotProvider, SimpleNamespace()))
    query, time_zone = HistoryQuery(recent_buffer, path.parent, HistoryConfig(path=path)), ZoneInfo(TIME_ZONE)
    queries: dict[str, Callable[[float, float], object]] = {
        "chart": partial(query.get_time_series, "hall-0"),
        "periods by hour": partial(query.get_periods, "hall-0", by="hour", time_zone=time_zone),
        "footfall by hour": partial(query.get_footfall, "hall-0/door", by="hour", time_zone=time_zone),
        "footfall by day": partial(query.get_footfall, "hall-0/door", by="day", time_zone=time_zone, compare="year"),
        "alarm log": partial(query.get_alarm_log, limit=ALARM_LOG_LIMIT),
        "audit trail": partial(query.get_events, limit=ALARM_LOG_LIMIT, kinds=["audit"]),
    }
    for index, (name, run_query) in enumerate(queries.items()):
        row: TableRow = {"query": name}
        until_s = end_s - index - 1  # Each query has its own range, so that no cache serves it.
        for span_days in (1, 2, 30, days):  # The chart reads count rows for up to two days.
            start_s = time.process_time()
            json.dumps(run_query(until_s - span_days * DAY_S, until_s))
            row[f"{span_days} days, ms"] = 1000 * (time.process_time() - start_s)
        yield row


def measure_commands(path: Path, days: int, end_s: float) -> Iterator[TableRow]:
    """Yield the cost of the report and of the export by period, for all places over `days` days."""
    arguments = [path, "--since", format_iso_time(end_s - days * DAY_S), "--time-zone", TIME_ZONE]
    for module, options, output_name in (
        ("runtime.report", [], "report.html"),
        ("runtime.history", ["--by", "day"], "days.csv"),
        ("runtime.history", ["--by", "hour"], "hours.csv"),
    ):
        cost = measure_command(module, [*arguments, *options, "-o", path.with_name(output_name)])
        yield {"command": " ".join([module, *options]), "s": cost.cpu_s, "memory, MB": cost.memory_mb}


def measure_export(directory: Path, days: int, baseline_directory: Path | None) -> Iterator[TableRow]:
    """Yield the time to migrate and to export `days` days of one camera's rows, beside the baseline's export."""
    old_path, path = directory / "format-2.db", directory / "migrated.db"
    write_format_2_history(old_path, days)
    shutil.copyfile(old_path, path)
    start_s = time.process_time()
    with open_for_writing(path):
        pass
    row: TableRow = {"days": days, "migration, s": time.process_time() - start_s}
    cost = measure_command("runtime.history", [path, "-o", directory / "rows.csv"])
    row |= {"export, s": cost.cpu_s, "memory, MB": cost.memory_mb}
    if baseline_directory:
        baseline = measure_command("runtime.history", [old_path, "-o", directory / "baseline.csv"], baseline_directory)
        row |= {"baseline, s": baseline.cpu_s, "% of baseline": 100 * cost.cpu_s / baseline.cpu_s}
        row["lines that differ"] = count_differing_lines(directory / "rows.csv", directory / "baseline.csv")
    yield row


def count_differing_lines(path: Path, baseline_path: Path) -> int:
    """Return the number of lines that differ in the baseline's columns. Later formats append columns."""
    with path.open("rb") as file, baseline_path.open("rb") as baseline_file:
        return sum(
            not (line.rstrip() + b",").startswith(baseline_line.rstrip() + b",")
            for line, baseline_line in zip_longest(file, baseline_file, fillvalue=b"")
        )


def main() -> None:
    parser = CommandParser("benchmarks.history", __doc__, "--baseline ../l2hcount-b6745b1")
    parser.add_argument("--places", type=parse_positive_int, default=50, help="at least 2 (default: 50)")
    parser.add_argument("--days", type=parse_positive_int, default=365, help="the longest range (default: 365)")
    parser.add_argument("--keep-days", type=parse_positive_int, default=30, help="days of count rows (default: 30)")
    parser.add_argument("--baseline", type=Path, metavar="DIRECTORY", help="the source tree of an earlier commit")
    parser.add_argument("--only", choices=("site", "export"))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.places < 2:
        parser.error(f"--places is {args.places}, expected at least 2 for a camera and a line")
    if args.baseline and not (args.baseline / "runtime/history.py").is_file():
        parser.error(f"--baseline {args.baseline} has no runtime/history.py")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, end_s = Path(temporary_directory), time.time()
        if args.only != "export":
            path = directory / "site.db"
            write_site_history(path, args.places, max(2 * args.days, args.keep_days), args.keep_days, end_s)
            print_rows("queries", measure_queries(path, args.days, end_s), args.json)
            print_rows("commands", measure_commands(path, args.days, end_s), args.json)
        if args.only != "site":
            baseline_directory = args.baseline and args.baseline.resolve()
            print_rows("export", measure_export(directory, args.days, baseline_directory), args.json)


if __name__ == "__main__":
    run_command(main)
