"""The argument parser, common options and error handling that all commands share."""

import argparse
import logging
import os
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from runtime.common.errors import UserError, sanitize_message
from runtime.common.precisions import PRECISION_CHOICES
from runtime.common.privacy import redact_passwords

_MODULES_BY_EXTRA = {
    "train": (
        "torch",
        "torchvision",
        "timm",
        "onnxsim",
        "safetensors",
        "scipy",
        "matplotlib",
        "tensorboard",
        "python_calamine",
    ),
    "build": ("onnx",),
    "site": ("aiohttp", "paho", "prometheus_client"),
    "notify": ("apprise",),
    "onvif": ("onvif", "zeep"),
}


class CommandParser(argparse.ArgumentParser):
    """An argument parser that appends the `example` arguments to its help, and prints errors on one line."""

    def __init__(self, command: str, description: str | None, example: str) -> None:
        super().__init__(
            prog=f"python -m {command}",
            description=description,
            epilog=f"example:\n  python -m {command} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {sanitize_message(message)} (see --help)\n")

    def add_model_option(self) -> None:
        self.add_argument("--model", type=Path, metavar="MODEL", help="edge, large or a model file")

    def add_counter_options(self) -> None:
        """Add --model, --precision and --max-side, which are `Counter`'s arguments of the same names."""
        self.add_model_option()
        self.add_argument(
            "--precision",
            choices=PRECISION_CHOICES,
            default="auto",
            type=str.lower,
            help="default: the fastest whose counts were verified",
        )
        self.add_argument(
            "--max-side",
            type=parse_positive_int,
            metavar="PX",
            help="downscale frames to this longer side (default: the model's limit)",
        )

    def add_region_options(self) -> None:
        """Add --region and --mask, whose values `runtime.pipeline.photo_regions` parses."""
        for option, description in (
            ("--region", 'count only inside these x,y fractions of the image; "0,0.5 1,1" is the lower half'),
            ("--mask", "exclude this polygon or rectangle; it can be repeated"),
        ):
            self.add_argument(option, action="append", default=[], metavar='"[IMAGE=]X,Y X,Y ..."', help=description)


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def parse_size_wh(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)[xX]([1-9]\d*)", text.strip())
    if not match:
        raise argparse.ArgumentTypeError(f"expected WIDTHxHEIGHT such as 1280x720, got {text!r}")
    return int(match[1]), int(match[2])


def run_command(main: Callable[[], int | None]) -> NoReturn:
    """Run `main` with logging to stderr, and exit with its status. A user error is printed as one line."""
    _install_password_redaction()
    # `runtime.common.images` enforces its own limit, so Pillow's warning is redundant.
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")
    for package in ("runtime", "calib", "export", "train", "__main__"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # otherwise the flush at exit also fails
        sys.exit(141)
    except (UserError, OSError) as error:
        sys.exit(f"error: {format_error(error)}")
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        for extra, modules in _MODULES_BY_EXTRA.items():
            if module in modules:
                sys.exit(f"error: {module} is not installed; run pip install '.[{extra}]' in the l2hcount directory")
        raise


def format_error(error: Exception) -> str:
    """Return the message of `error` on one line, with passwords redacted."""
    if isinstance(error, OSError) and error.filename:
        return sanitize_message(f"{error.filename}: {error.strerror}")
    return sanitize_message(str(error))


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact_passwords(super().format(record))


def _install_password_redaction() -> None:
    """Redact passwords in all log records, warnings and tracebacks of uncaught exceptions, in every thread."""
    handler = logging.StreamHandler()
    handler.setFormatter(_RedactingFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    sys.excepthook = lambda _error_type, error, _traceback: _print_traceback(error)
    threading.excepthook = lambda hook_args: _print_traceback(hook_args.exc_value)


def _print_traceback(error: BaseException | None) -> None:
    if error is not None and not isinstance(error, SystemExit):
        sys.stderr.write(redact_passwords("".join(traceback.format_exception(error))))
