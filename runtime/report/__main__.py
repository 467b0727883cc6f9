"""The entry point of `python -m runtime.report`."""

from runtime.common.cli import run_command
from runtime.report import main

run_command(main)
