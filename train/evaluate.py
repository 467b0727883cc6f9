"""Evaluate a model on labelled images, or a site's counting lines against a manual tally of a video."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.common import cli
from runtime.common.precisions import PRECISION_CHOICES
from runtime.config.value_parsers import parse_positive_number
from train.data.label_options import add_label_arguments, parse_label_arguments
from train.evaluation.evaluator import evaluate_model

if TYPE_CHECKING:
    from train.evaluation.scoring import EvaluationResult

_SHARED_OPTIONS = ("model", "max_side", "precision", "json")
_REQUIRED_TALLY_OPTIONS = ("video", "config", "tally")
_TALLY_OPTIONS = (*_REQUIRED_TALLY_OPTIONS, "tolerance")


def _parse_arguments() -> argparse.Namespace:
    parser = cli.CommandParser("train.evaluate", __doc__, "--data ShanghaiTech/part_B --model runs/b/model.safetensors")
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="one data set, or a directory of labelled images")
    add_label_arguments(parser)
    add("--model", type=Path, metavar="FILE", help="edge (default), large, or a checkpoint, model file or engine")
    add("--split", choices=("train", "val", "test", "all"), help="default: test, else val, else all")
    add("--validation-share", type=float, default=0.1, metavar="SHARE", help="as in the recipe (default: 0.1)")
    add("--images", type=cli.parse_positive_int, metavar="N", help="score at most this many images, evenly spaced")
    add(
        "--resize",
        choices=("auto", "native", "mpcount"),
        default="auto",
        help="auto: as the runtime does (default); native: no resizing; mpcount: short side clamped to 512-2048 px",
    )
    add("--max-side", type=cli.parse_positive_int, metavar="PX", help="downscale images to at most this long side")
    add("--precision", choices=PRECISION_CHOICES, type=str.lower, help="default: fp32, or an engine's precision")
    add("--robustness", action="store_true", help="also count under simulated noise, blur and compression")
    add("--report", type=Path, metavar="DIR", help="write a scatter plot and the worst images' heat maps and labels")
    add("--csv", type=Path, metavar="FILE", help="write a row for each image, with its label, count and error")
    add("--draw-labels", type=Path, metavar="DIR", help="write each image with its labels as they were read")
    add("--json", action="store_true", help="print one JSON line")
    add = parser.add_argument_group("to score counting lines, instead of --data").add_argument
    add("--video", action="append", metavar="[CAMERA=]FILE", help="a camera's recording; it can be repeated")
    add("--config", type=Path, metavar="SITE", help="the site file with the lines, whose model is the default")
    add("--tally", type=Path, metavar="CSV", help="the manual tally: the columns line, in, out, optionally from, to")
    add("--tolerance", type=parse_positive_number, metavar="PERCENT", help="the agreed limit of each count's error")
    args = parser.parse_args()

    given_options = [name for name, value in vars(args).items() if value != parser.get_default(name)]
    if any(name in _TALLY_OPTIONS for name in given_options):
        if missing := [name for name in _REQUIRED_TALLY_OPTIONS if name not in given_options]:
            parser.error(f"scoring lines requires --video, --config and --tally, but --{missing[0]} is missing")
        if unrelated := [name for name in given_options if name not in (*_TALLY_OPTIONS, *_SHARED_OPTIONS)]:
            parser.error(f"--{unrelated[0].replace('_', '-')} applies to images, and cannot be combined with --video")
    elif not args.data:
        parser.error("give --data DIR, or --video, --config and --tally")
    return args


def _evaluate_images(args: argparse.Namespace) -> None:
    excluded_options = ("json", "label", "boxes", *_TALLY_OPTIONS)
    options = {name: value for name, value in vars(args).items() if name not in excluded_options}

    def print_result(result: "EvaluationResult") -> None:
        print(json.dumps(result.to_dict()) if args.json else result, flush=True)

    evaluate_model(**options, label_options=parse_label_arguments(args), on_result=print_result)


def _evaluate_lines(args: argparse.Namespace) -> int:
    from runtime.report.plan import ReportOptions
    from train.evaluation.line_scoring import score_lines

    options = ReportOptions(model=args.model, precision=args.precision, max_side=args.max_side)
    result = score_lines(args.video, args.config, args.tally, args.tolerance, options)
    print(json.dumps(result.to_dict()) if args.json else result.format_certificate())
    return 0 if result.verdict in (None, "pass") else 1


def main() -> int | None:
    args = _parse_arguments()
    if args.video:
        return _evaluate_lines(args)
    _evaluate_images(args)
    return None


if __name__ == "__main__":
    cli.run_command(main)
