"""Time the deployed graphs against the paper's unfolded graph in PyTorch and TensorRT.

With a GPU, the first run builds five engines in sequence, which takes 10 to 20 minutes. After --prepare, building and
timing the engines does not need torch.
"""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.network_engines import ENGINES, create_request, get_or_build_engine, time_engines
from benchmarks.network_files import get_model_paths, has_paper_models
from benchmarks.roofline import estimate_latencies
from runtime.backends.engine_cache import CPU_PLATFORM
from runtime.backends.selector import detect_platform
from runtime.benchmark.clip import create_tiled_frame
from runtime.benchmark.table import TableRow, print_rows
from runtime.common.cli import CommandParser, parse_positive_int, parse_size_wh, run_command
from runtime.common.errors import UserError
from runtime.common.types import Size

log = logging.getLogger(__name__)


def add_speedups(rows: Iterator[TableRow]) -> Iterator[TableRow]:
    """Add a `speed_up` column relative to the first row. It is omitted from all rows if the first has no `ms`."""
    baseline_ms = None
    for index, row in enumerate(rows):
        if index == 0:
            baseline_ms = row.get("ms")
        yield row | {"speed_up": baseline_ms / row["ms"]} if baseline_ms and "ms" in row else row


def prepare_models(directory: Path, paper_checkpoint: Path | None) -> None:
    """Export the model files that `directory` lacks. Torch is imported only when this is called."""
    from benchmarks.network_export import export_missing_models

    export_missing_models(directory, paper_checkpoint)


def build_named_engine(
    engine_name: str, directory: Path, paper_checkpoint: Path | None, sizes_wh: Sequence[Size]
) -> None:
    """Build one engine for each size into the cache. Processes may share `directory`, which is only read."""
    model_paths = get_model_paths(directory, paper_checkpoint)
    if not (path := model_paths[ENGINES[engine_name][0]]).exists():
        raise UserError(f"{path} does not exist", f"run python -m benchmarks.networks --prepare --keep {directory}")
    for size in sizes_wh:
        log.info("%s is %s", engine_name, get_or_build_engine(create_request(engine_name, model_paths, size)).path)


def print_pytorch_gpu_latency(
    paper_checkpoint: Path | None, sizes_wh: Sequence[Size], seconds: float, as_json: bool
) -> None:
    from benchmarks.network_baselines import time_pytorch

    for width, height in sizes_wh:
        row = time_pytorch(paper_checkpoint, create_tiled_frame((width, height)), "cuda", seconds)
        print_rows(f"PyTorch on the GPU at {width}x{height}", [row], as_json)


def compare_networks(
    directory: Path,
    paper_checkpoint: Path | None,
    sizes_wh: Sequence[Size],
    seconds: float,
    as_json: bool,
    cached_only: bool,
) -> None:
    """Print the latency tables for this platform at each of `sizes_wh`, followed by the roofline table."""
    platform, reason = detect_platform()
    if platform == CPU_PLATFORM and cached_only:
        raise UserError(f"--cached times TensorRT engines, and {reason}")
    if platform == CPU_PLATFORM or not has_paper_models(directory, paper_checkpoint):
        prepare_models(directory, paper_checkpoint)
    models = get_model_paths(directory, paper_checkpoint)
    for width, height in sizes_wh:
        title = f"{platform} at {width}x{height} ({reason})"
        if platform == CPU_PLATFORM:
            from benchmarks.network_baselines import time_cpu_graphs, time_large_model

            frame = create_tiled_frame((width, height))
            _print_speedups(title, time_cpu_graphs(models, paper_checkpoint, frame, seconds), as_json)
            _print_speedups(f"large at {width}x{height}", time_large_model(frame, seconds), as_json)
        else:
            _print_speedups(title, time_engines(models, (width, height), seconds, cached_only), as_json)
    estimates = estimate_latencies({name: path for name, path in models.items() if name != "edge literal"}, (1024, 768))
    print_rows("roofline bounds at 1024x768, with estimates in brackets", estimates, as_json)


def _print_speedups(title: str, rows: Iterator[TableRow], as_json: bool) -> None:
    """Print `rows` with their speed-ups. JSON rows are printed one at a time, so an interrupted run keeps them."""
    rows = add_speedups(rows)
    if not as_json:
        print_rows(title, rows, as_json)
        return
    for row in rows:
        print_rows(title, [row], as_json)


def main() -> None:
    parser = CommandParser("benchmarks.networks", __doc__, "--size 1024x768")
    parser.add_argument(
        "--paper", type=Path, metavar="CHECKPOINT", help="default: random weights, with the same latency"
    )
    parser.add_argument(
        "--size", type=parse_size_wh, action="append", metavar="WxH", help="may repeat (default: 1024x768)"
    )
    parser.add_argument(
        "--seconds", type=parse_positive_int, default=3, help="measurement time for each row (default: 3)"
    )
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="store the model files in DIR for later runs")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--prepare", action="store_true", help="with --keep: only write the model files (needs torch)")
    modes.add_argument(
        "--build", choices=ENGINES, metavar="ENGINE", help=f"with --keep: only build one of {', '.join(ENGINES)}"
    )
    modes.add_argument("--cached", action="store_true", help="with --keep: time the cached engines, and build none")
    modes.add_argument("--pytorch", action="store_true", help="only time the literal paper network in PyTorch on a GPU")
    args = parser.parse_args()
    if (args.prepare or args.build or args.cached) and not args.keep:
        parser.error("--prepare, --build and --cached need --keep")
    sizes_wh = args.size or [(1024, 768)]
    if args.prepare:
        prepare_models(args.keep, args.paper)
    elif args.build:
        build_named_engine(args.build, args.keep, args.paper, sizes_wh)
    elif args.pytorch:
        print_pytorch_gpu_latency(args.paper, sizes_wh, args.seconds, args.json)
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            compare_networks(
                args.keep or Path(temporary_directory), args.paper, sizes_wh, args.seconds, args.json, args.cached
            )


if __name__ == "__main__":
    run_command(main)
