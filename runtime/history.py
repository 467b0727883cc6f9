"""Export a site's history as CSV: rows, events, or totals by local hour, day or week. The site may be running."""

import sys
from argparse import ArgumentTypeError, Namespace
from datetime import timezone
from pathlib import Path
from typing import TextIO

from runtime.common.cli import CommandParser, run_command
from runtime.common.errors import UserError
from runtime.config.time_zones import get_machine_time_zone
from runtime.storage.csv_export import export_csv, export_periods_csv
from runtime.storage.local_periods import PERIOD_UNITS, parse_local_time, parse_time_zone
from runtime.storage.site_time_zone import read_time_zone


def main() -> None:
    """Parse the command line, and write the CSV to standard output or to a new file."""
    args = _parse_arguments()
    if not args.output:
        _write_csv(args, sys.stdout)
        return
    if args.output.exists():
        raise UserError(f"--output {args.output} already exists", "remove it, or specify a new file")
    # Excel needs the byte order mark to detect UTF-8.
    with args.output.open("x", encoding="utf-8-sig", newline="") as target:
        try:
            _write_csv(args, target)
            target.flush()
        except BaseException:
            args.output.unlink(missing_ok=True)
            raise


def _parse_arguments() -> Namespace:
    example = "history.db --by day --since 2027-01-01 -o days.csv"
    parser = CommandParser("runtime.history", __doc__, example)
    parser.add_argument("database", type=Path, help="the file that outputs.history.path names")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="a new file (default: standard output)")
    parser.add_argument("--since", metavar="TIME", help="inclusive start, in ISO 8601 (default offset: --time-zone)")
    parser.add_argument("--until", metavar="TIME", help="exclusive end, in the same format")
    content = parser.add_mutually_exclusive_group()
    content.add_argument("--by", choices=PERIOD_UNITS, type=str.lower, help="one row for each place and local period")
    content.add_argument("--events", action="store_true", help="export events instead of counts")
    parser.add_argument(
        "--place", action="append", default=[], metavar="NAME", help="export only this place; it can be repeated"
    )
    parser.add_argument(
        "--time-zone",
        type=parse_time_zone,
        metavar="ZONE",
        help="an IANA name (default: the site's time zone with --by, otherwise UTC)",
    )
    args = parser.parse_args()
    if args.time_zone is None:
        args.time_zone = (read_time_zone(args.database) or get_machine_time_zone()) if args.by else timezone.utc
    for name in ("since", "until"):
        if (text := getattr(args, name)) is not None:
            try:
                setattr(args, name, parse_local_time(text, args.time_zone))
            except ArgumentTypeError as error:
                parser.error(f"argument --{name}: {error}")
    return args


def _write_csv(args: Namespace, target: TextIO) -> None:
    if args.by:
        export_periods_csv(args.database, target, args.by, args.since, args.until, args.place, args.time_zone)
    else:
        export_csv(args.database, target, args.since, args.until, args.events, args.time_zone, args.place)


if __name__ == "__main__":
    run_command(main)
