"""Build a TensorRT engine for this machine, validate its counts, and store it in the runtime's engine cache."""

import argparse
import json
import logging
import signal
from pathlib import Path

from runtime.common.cli import CommandParser, format_error, parse_positive_int, parse_size_wh, run_command
from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from runtime.common.precisions import PRECISIONS

log = logging.getLogger(__name__)


def _parse_percentage(text: str) -> float:
    """Convert a percentage such as "2" or "2%" to a fraction."""
    percentage = float(text.removesuffix("%"))
    if not 0 <= percentage <= 100:
        raise argparse.ArgumentTypeError(f"expected a percentage from 0 to 100, got {text!r}")
    return percentage / 100


def _parse_arguments() -> argparse.Namespace:
    parser = CommandParser("export.build_engine", __doc__, "--int8")
    precisions = parser.add_mutually_exclusive_group()
    for name in PRECISIONS:
        help_text = f"build in {name.upper()}{' (the default)' if name == 'fp16' else ''}"
        precisions.add_argument(f"--{name}", dest="precision", action="store_const", const=name, help=help_text)
    parser.set_defaults(precision="fp16")
    parser.add_model_option()
    parser.add_argument(
        "--size", type=parse_size_wh, metavar="WxH", help="optimize for one camera resolution (default: every size)"
    )
    parser.add_argument(
        "--max-side", type=parse_positive_int, metavar="PX", help="maximum input side (default: the model's maximum)"
    )
    parser.add_argument(
        "--tile",
        type=parse_positive_int,
        metavar="PX",
        help="tile side for larger frames, which determines GPU memory use (default: 1152; no tiling with --size)",
    )
    parser.add_argument("--calib", metavar="SOURCE", help="also calibrate INT8 on this directory, video or camera")
    parser.add_argument(
        "--budget", type=_parse_percentage, metavar="PERCENT", help="maximum count drift (default: FP16 1, INT8 2)"
    )
    parser.add_argument("--cpu", action="store_true", help="with --int8: build for ONNX Runtime on the CPU")
    parser.add_argument("--onnx-only", action="store_true", help="write the validated graph without running TensorRT")
    parser.add_argument("-o", "--output", type=Path, help="path for a copy of the engine, or for the --onnx-only graph")
    parser.add_argument("--report", type=Path, metavar="FILE", help='write {"path": ..., "error": ...} to this file')
    return parser.parse_args()


def _format_build_error(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed; run pip install '.[build]' in the l2hcount directory"
    if isinstance(error, UserError | OSError):
        return format_error(error)
    return f"{type(error).__name__}: {format_error(error)}"


def _run_build(args: argparse.Namespace) -> Path:
    """Build the engine or graph that `args` requests, and return its path."""
    from export.tensorrt.target import detect_tensorrt_platform

    if not (args.onnx_only or args.cpu):
        detect_tensorrt_platform()  # Report a missing TensorRT first, because its extra installs the other packages.

    from export.tensorrt.engine import BuildRequest, build_engine, write_graph
    from runtime.backends.model_file import ModelFile

    model = ModelFile.load(args.model)
    request = BuildRequest(
        model,
        args.precision,
        cpu=args.cpu,
        camera_wh=args.size,
        max_side=args.max_side,
        calibration_source=args.calib,
        budget=args.budget,
        tile_side=args.tile,
    )
    output_path = args.output or Path(f"{model.path.stem}.{args.precision}.onnx")
    if output_path.resolve() == model.path.resolve():
        raise UserError(f"--output {output_path} would overwrite the input model", "choose another path")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait minutes for TensorRT to return.
    if args.onnx_only:
        write_graph(request, output_path)
        return output_path
    engine_path = build_engine(request).path
    if not args.output:
        return engine_path
    write_atomically(output_path, engine_path.read_bytes())
    return output_path


def main() -> None:
    args = _parse_arguments()
    report: dict[str, str | None] = {"path": None, "error": "the build was interrupted"}
    try:
        report = {"path": str(_run_build(args)), "error": None}
    except Exception as error:
        report["error"] = _format_build_error(error)
        raise
    finally:
        if args.report:
            write_atomically(args.report, json.dumps(report).encode())
    log.info("wrote %s", report["path"])


if __name__ == "__main__":
    run_command(main)
