"""Verify TensorRT inference end to end on this GPU.

The command builds a model's engines, streams a video through each engine with every installed CUDA library, and
compares each frame's count with a reference. The reference is PyTorch for the edge model if torch is installed, and
otherwise the FP32 model file on the CPU.
"""

import importlib.util
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from runtime.benchmark.table import TableRow, format_table
from runtime.common.cli import CommandParser, parse_positive_int, run_command
from runtime.common.errors import UserError
from runtime.common.precisions import PRECISIONS
from runtime.common.worker_process import PACKAGE_ROOT_DIRECTORY

log = logging.getLogger(__name__)

DEFAULT_FRAME_COUNT = 40


@dataclass(frozen=True)
class VerificationConfig:
    """The inputs of a GPU verification.

    Attributes:
        model: The model file. The default is the shipped model.
        source: The video, which is counted at its native resolution.
        frame_count: The maximum number of frames to compare.
        max_side: The engines' maximum input side in pixels. The default is the model's maximum.
    """

    model: Path | None = None
    source: str = "demo"
    frame_count: int = DEFAULT_FRAME_COUNT
    max_side: int | None = None


def compute_reference_counts(model_path: Path, config: VerificationConfig) -> tuple[str, tuple[int, int], list[float]]:
    """Return the name of the reference implementation, the frame size (width, height), and each frame's count."""
    from runtime.backends.model_file import SHIPPED_MODEL
    from runtime.counting.counter import Counter
    from runtime.sources import read_frames

    remaining_frames = islice(read_frames(config.source), config.frame_count)
    first_frame = next(remaining_frames)
    size_wh = first_frame.shape[1], first_frame.shape[0]
    frames = chain([first_frame], remaining_frames)
    if model_path == SHIPPED_MODEL and all(map(importlib.util.find_spec, ("torch", "timm", "safetensors"))):
        from export.verification import count_with_shipped_checkpoint

        return "PyTorch", size_wh, count_with_shipped_checkpoint(frames)
    # A backend alone would not match the stream, which blends the count of `large` with that of `edge`.
    with Counter(model_path, "fp32", size_wh=size_wh, on_cpu=True) as counter:
        return "ONNX Runtime in FP32", size_wh, [counter.count(frame).count for frame in frames]


def verify_gpu(config: VerificationConfig, precisions: Sequence[str], cache_directory: Path) -> Iterator[TableRow]:
    """Build engines in `cache_directory`, and yield a result row for each precision and CUDA library.

    If `precisions` is empty, FP16 is verified, and also INT8 if the model supports it.
    """
    import numpy as np

    from calib.drift import DRIFT_BUDGETS, CountDrift
    from runtime.backends.cuda import LIBRARIES, list_installed_libraries
    from runtime.backends.engine_cache import CPU_PLATFORM, EngineFile
    from runtime.backends.model_file import ModelFile
    from runtime.backends.selector import detect_platform

    platform, reason = detect_platform()
    if platform == CPU_PLATFORM:
        raise UserError(f"TensorRT cannot be verified, since {reason}")
    log.info("%s", platform)
    model = ModelFile.load(config.model)
    max_side = config.max_side or model.info.max_side
    reference_name, (width, height), expected_counts = compute_reference_counts(model.path, config)
    if max(width, height) > max_side:
        raise UserError(f"the frames are {width}x{height}, above the maximum side of {max_side} px", "raise --max-side")
    stream_options = f"--camera={config.source}", f"--size={width}x{height}", f"--max-frames={len(expected_counts)}"
    model_options = f"--model={model.path.absolute()}", f"--max-side={max_side}"
    default_precisions = ("fp16", "int8") if model.info.takes_int8 else ("fp16",)
    for precision in precisions or default_precisions:
        engine = EngineFile.open(_run_engine_build([*model_options, f"--{precision}"], cache_directory))
        for library in LIBRARIES:
            row: TableRow = {"precision": precision.upper(), "library": library}
            if library not in list_installed_libraries():
                yield row | {"verdict": "not checked, since it is not installed"}
                continue
            options = [*model_options, *stream_options, f"--precision={precision}"]
            counts = _run_stream(options, cache_directory, library, str(engine.info.key))
            drift = CountDrift({"video": np.array(counts, float)}, {"video": np.array(expected_counts)})
            violation = drift.describe_violation(DRIFT_BUDGETS[precision])
            yield row | {
                "verdict": f"FAILED: {violation}" if violation else "passed",
                "against": reference_name,
                "frames": len(counts),
                "drift_percent": 100 * drift.relative_error,
                "ms": engine.info.latency_ms,
                "memory_mb": engine.info.memory_mb,
            }


def _run_engine_build(options: Sequence[str], cache_directory: Path) -> Path:
    """Run `export.build_engine` with `options`, and return the path of the engine."""
    with tempfile.TemporaryDirectory() as directory:
        report_path = Path(directory, "report.json")
        environment = {"L2HCOUNT_CACHE": str(cache_directory)}
        _run_module("export.build_engine", [*options, f"--report={report_path}"], environment, stderr=None)
        return Path(json.loads(report_path.read_bytes())["path"])


def _run_stream(options: Sequence[str], cache_directory: Path, library: str, engine_name: str) -> list[float]:
    """Run `runtime.stream` with `options` and the CUDA `library`, and return each frame's count."""
    environment = {"L2HCOUNT_CACHE": str(cache_directory), "L2HCOUNT_CUDA": library}
    process = _run_module("runtime.stream", [*options, "--json"], environment)
    # The stream falls back to the CPU if the engine does not load, so its log must name the engine.
    if f"{engine_name}: through {library}" not in process.stderr:
        print(process.stderr, file=sys.stderr)
        raise UserError(f"runtime.stream did not use {engine_name} through {library}", "see its log above")
    return [json.loads(line)["count"] for line in process.stdout.splitlines()]


def _run_module(
    module: str, arguments: Sequence[str], environment: dict[str, str], stderr: int | None = subprocess.PIPE
) -> "subprocess.CompletedProcess[str]":
    process = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        cwd=PACKAGE_ROOT_DIRECTORY,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
    )
    if process.returncode:
        print(process.stderr or "", end="", file=sys.stderr)
        raise UserError(
            f"python -m {module} {' '.join(arguments)} failed with exit code {process.returncode}", "see its log above"
        )
    return process


def main() -> int:
    parser = CommandParser("export.verify_gpu", __doc__, "--keep")
    parser.add_model_option()
    parser.add_argument("--precision", choices=PRECISIONS, action="append", help="repeatable (default: fp16 and int8)")
    parser.add_argument(
        "--frames",
        type=parse_positive_int,
        default=DEFAULT_FRAME_COUNT,
        help="number of frames to compare (default: %(default)s)",
    )
    parser.add_argument(
        "--video", type=Path, metavar="FILE", help="video to count at its native resolution (default: the demo clip)"
    )
    parser.add_argument(
        "--max-side", type=parse_positive_int, metavar="PX", help="maximum input side (default: the model's maximum)"
    )
    parser.add_argument("--keep", action="store_true", help="store the engines in the runtime's engine cache")
    parser.add_argument("--json", action="store_true", help="print one JSON object per row")
    args = parser.parse_args()

    from runtime.backends.engine_cache import get_cache_directory

    source = str(args.video.absolute()) if args.video else "demo"
    config = VerificationConfig(args.model, source, args.frames, args.max_side)
    rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache_directory = get_cache_directory() if args.keep else Path(temporary_directory)
        for row in verify_gpu(config, args.precision, cache_directory):
            rows.append(row)
            if args.json:
                print(json.dumps(row), flush=True)
    if not args.json:
        print(format_table(rows))
    return int(any(row["verdict"].startswith("FAILED") for row in rows))


if __name__ == "__main__":
    run_command(main)
