"""Measure the host's CPU time per frame, frame rate, latency, memory and start-up time for live 1080p cameras.

A backend replays the real model's density maps after a fixed delay, so no GPU is needed. Decoding is reported
separately. Needs Linux, ffmpeg on the PATH, and the `site` extra.
"""

import argparse
import math
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.host import tables
from benchmarks.host.engine import measure_engine_overhead
from benchmarks.host.frame_costs import measure_frame_costs
from benchmarks.host.measurements import measure_cpu, measure_memory, measure_startup
from benchmarks.host.scenes import SCENE_NAMES, SOURCE_FPS, Scene
from benchmarks.host.site_process import SiteProcess
from benchmarks.step_runner import REPOSITORY_ROOT
from runtime import Counter
from runtime.benchmark.table import TableRow, print_rows
from runtime.common.cli import CommandParser, parse_positive_int, run_command
from runtime.common.errors import UserError

_MAX_FRAME_STEP = 4
_STARTUP_FRAME_STEP = 16
"""At a higher frame rate, decoding for the first cameras would take the CPU time that the others need to start."""
_MEMORY_CAMERA_COUNT = 8


def unpack_commit(commit: str, directory: Path) -> Path:
    """Unpack the `runtime` package of `commit` into `directory`, and return `directory`."""
    archive = subprocess.run(["git", "-C", REPOSITORY_ROOT, "archive", commit, "runtime"], capture_output=True)
    if archive.returncode:
        raise UserError(f"git cannot read the commit {commit!r}", "give --baseline a commit of this repository")
    directory.mkdir()
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
    return directory


class HostBenchmark:
    """Runs the parts that the command-line `args` select, with temporary files in `directory`."""

    def __init__(self, args: argparse.Namespace, directory: Path) -> None:
        self._args = args
        cache_directory = args.cache or directory
        cache_directory.mkdir(parents=True, exist_ok=True)
        self._scenes = [Scene(name, args.photo, cache_directory.resolve()) for name in args.scenes]
        self._trees = {args.baseline: unpack_commit(args.baseline, directory / "baseline")} if args.baseline else {}
        self._trees[tables.CURRENT_TREE] = REPOSITORY_ROOT

    def run_engine_part(self) -> Iterator[TableRow]:
        """Print the real engine's times, and yield their targets. It builds the engine if there is none."""
        with Counter(max_side=self._args.max_side) as counter:
            rows = [
                {"scene": scene.name} | measure_engine_overhead(counter, scene.render_frames()[0], self._args.seconds)
                for scene in self._scenes
            ]
            print_rows(counter.description, rows, self._args.json)
        for row in rows:
            name = "frame to count against the engine alone, ratio"
            yield tables.create_target_row(name, row["scene"], row["pipelined_ratio"], tables.MAX_ENGINE_RATIO)

    def run_cpu_part(self) -> Iterator[TableRow]:
        """Print the CPU times and the estimates for boards, and yield their targets."""
        results = {}
        for scene in self._scenes:
            for camera_count in self._args.cameras:
                clip = self._prepare_clip(scene, camera_count)
                for tree_name, tree in self._trees.items():
                    with SiteProcess(tree, clip, camera_count, self._prepare_replay(scene)) as site:
                        key = tables.CaseKey(scene.name, camera_count, tree_name)
                        results[key] = list(measure_cpu(site, self._args.seconds))
        as_json = self._args.json
        print_rows("Rate, latency, and CPU time per frame", tables.list_rate_rows(results), as_json)
        print_rows("Host CPU ms per frame, by stage", tables.list_stage_rows(results), as_json)
        print_rows("Host CPU ms per frame, by thread", tables.list_thread_rows(results), as_json)
        if not self._args.engine:
            print_rows("Estimate for Orin boards", tables.list_estimate_rows(results), as_json)
            if not as_json:
                print(f"\n{tables.ESTIMATE_ASSUMPTIONS}")
        yield from tables.list_cpu_target_rows(results, self._args.baseline)

    def run_frame_part(self) -> Iterator[TableRow]:
        """Print the times to convert, draw and encode a frame, and yield their targets."""
        for scene in self._scenes:
            rows = list(measure_frame_costs(self._trees, scene))
            print_rows("CPU ms for one 1080p frame", rows, self._args.json)
            for name in ("draw", "encode_full", "encode_card") if self._args.baseline else ():
                ratio = rows[1][f"{name}_ms"] / rows[0][f"{name}_ms"]
                yield tables.create_target_row(f"{name}, ratio", scene.name, ratio, tables.MAX_PAGE_RATIO)

    def run_startup_part(self) -> Iterator[TableRow]:
        """Print the start-up time and the memory, and yield their targets."""
        scene, camera_count = self._scenes[0], self._args.startup_cameras
        startup_clip, replay_arguments = scene.prepare_clip(_STARTUP_FRAME_STEP), self._prepare_replay(scene)
        memory_clip = self._prepare_clip(scene, _MEMORY_CAMERA_COUNT)
        rows = [
            {"tree": tree_name}
            | measure_startup(tree, startup_clip, camera_count, replay_arguments)
            | measure_memory(tree, memory_clip, _MEMORY_CAMERA_COUNT, replay_arguments)
            for tree_name, tree in self._trees.items()
        ]
        print_rows(f"Start-up of {camera_count} cameras, and memory", rows, self._args.json)
        if self._args.baseline:
            for name, column, count in (
                ("start-up, ratio", "start_s", camera_count),
                ("memory per camera, ratio", "further_camera_mb", _MEMORY_CAMERA_COUNT),
            ):
                ratio = rows[1][column] / rows[0][column]
                yield tables.create_target_row(name, f"{count} cameras", ratio, tables.MAX_STARTUP_RATIO)

    def _prepare_clip(self, scene: Scene, camera_count: int) -> Path:
        return scene.prepare_clip(min(math.ceil(camera_count * SOURCE_FPS / self._args.total_fps), _MAX_FRAME_STEP))

    def _prepare_replay(self, scene: Scene) -> tuple[object, ...]:
        return () if self._args.engine else (scene.prepare_maps(), self._args.delay_ms / 1000)


def parse_arguments() -> argparse.Namespace:
    parser = CommandParser("benchmarks.host", __doc__, "--baseline b6745b1 --cameras 8 --scenes sparse --only cpu")
    parser.add_argument(
        "--baseline", metavar="COMMIT", help="also measure this commit: b6745b1, or one that has this benchmark"
    )
    parser.add_argument("--cameras", type=parse_positive_int, nargs="+", default=[1, 8, 32], metavar="N")
    parser.add_argument("--scenes", choices=SCENE_NAMES, nargs="+", default=SCENE_NAMES)
    parser.add_argument("--photo", type=Path, help="a crowd for the dense scene (default: a mosaic of the demo clip)")
    parser.add_argument("--seconds", type=parse_positive_int, default=4, help="duration of each case (default: 4)")
    parser.add_argument(
        "--total-fps",
        type=parse_positive_int,
        default=80,
        help=f"above this total, each camera's rate falls from {SOURCE_FPS} to as low as "
        f"{SOURCE_FPS / _MAX_FRAME_STEP} fps, so that software decoding leaves CPU time for the site (default: 80)",
    )
    parser.add_argument("--delay-ms", type=parse_positive_int, default=4, help="the replay's delay (default: 4)")
    parser.add_argument("--engine", action="store_true", help="count with the real engine instead of the replay")
    parser.add_argument("--max-side", type=parse_positive_int, metavar="PX", help="limit for the part named engine")
    parser.add_argument("--startup-cameras", type=parse_positive_int, default=64, metavar="N", help="(default: 64)")
    parser.add_argument("--only", choices=("engine", "cpu", "frame", "startup"))
    parser.add_argument("--cache", type=Path, help="a directory that retains the clips and density maps between runs")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.photo and not args.photo.is_file():
        parser.error(f"--photo {args.photo} is not a file")
    args.engine |= args.only == "engine"
    return args


def main() -> None:
    args = parse_arguments()
    if args.only != "engine" and not shutil.which("ffmpeg"):
        raise UserError("ffmpeg is not on the PATH", "install it, or pass --only engine")
    with tempfile.TemporaryDirectory() as directory:
        benchmark = HostBenchmark(args, Path(directory))
        parts = {"engine": benchmark.run_engine_part} if args.engine else {}
        parts |= {
            "cpu": benchmark.run_cpu_part,
            "frame": benchmark.run_frame_part,
            "startup": benchmark.run_startup_part,
        }
        target_rows = [row for name, run_part in parts.items() if args.only in (None, name) for row in run_part()]
    if target_rows:
        print_rows("Targets", sorted(target_rows, key=lambda row: row["target"]), args.json)


if __name__ == "__main__":
    run_command(main)
