"""Compares the trees' CPU times for converting, drawing and encoding a 1080p frame."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks.host.scenes import Scene
from benchmarks.step_runner import REPOSITORY_ROOT
from runtime.benchmark.table import TableRow

_ROUND_COUNT = 3


def measure_frame_costs(trees: Mapping[str, Path], scene: Scene) -> Iterator[TableRow]:
    """Yield a row for each of `trees`, with its lowest times in `_ROUND_COUNT` rounds that alternate between them."""
    command = [sys.executable, "-m", "benchmarks.host.timed_functions", scene.prepare_clip(1), scene.prepare_maps()]
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    rounds: dict[str, list[dict[str, float]]] = {tree_name: [] for tree_name in trees}
    for _ in range(_ROUND_COUNT):
        for tree_name, tree in trees.items():
            rounds[tree_name].append(json.loads(subprocess.check_output(command, cwd=tree, env=environment)))
    for tree_name, samples in rounds.items():
        lowest_times_ms = {name: min(sample[name] for sample in samples) for name in samples[0]}
        yield {"scene": scene.name, "tree": tree_name} | lowest_times_ms
