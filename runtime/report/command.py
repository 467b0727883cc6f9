"""Turn recordings, photos, or a time range of one or more sites' histories, into one printable HTML file."""

import argparse
import logging
import os
from collections import Counter
from collections.abc import Callable
from datetime import datetime, timezone, tzinfo
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from runtime.common.cli import CommandParser
from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from runtime.config.value_parsers import parse_positive_seconds, parse_seconds
from runtime.storage.footfall import COMPARE_CHOICES
from runtime.storage.local_periods import parse_local_time, parse_time_zone

if TYPE_CHECKING:
    from runtime.config.site import SiteConfig
    from runtime.report.report_data import ReportData

logger = logging.getLogger(__name__)

_HISTORY_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_RECORDING_OPTIONS = {"every_s": "--every", "started": "--started", "model": "--model", "max_side": "--max-side"}
_HISTORY_OPTIONS = {"compare": "--compare", "all_rows": "--all-rows"}
_NON_PHOTO_OPTIONS = _HISTORY_OPTIONS | {
    "config": "--config",
    "since": "--from",
    "until": "--to",
    "every_s": "--every",
    "started": "--started",
}
_Value = TypeVar("_Value")


def main() -> int:
    """Write the report, and return the exit status, which is 1 if an input could not be read completely."""
    args = _parse_arguments()
    if any(map(_is_photo_input, args.inputs)):
        return _report_on_photos(args)
    if args.region or args.mask:
        raise UserError("--region and --mask are for photos", "give a recording's zones and masks with --config")
    site = None
    if args.config:
        from runtime.site.settings import check_paths, load_site

        site = load_site(args.config)
        check_paths(site.model_copy(update={"groups": {}}), args.config, [args.output])
        args.time_zone = args.time_zone or site.time_zone
    _check_output_writable(args.output)  # Fail before counting, which may take hours.
    if histories := _find_histories(args, site):
        return _report_on_histories(args, histories)
    return _write_report(args, *_report_on_recordings(args, site))


def _write_report(args: argparse.Namespace, report: "ReportData", time_zone: tzinfo) -> int:
    """Write the page and the summary of `report`, and return the exit status."""
    from runtime.report.page import format_headline, render_html

    write_atomically(args.output, render_html(report, time_zone, args.title))
    logger.info("Wrote %s: %s", args.output, format_headline(report, time_zone))
    if args.json:
        print(report.to_json())
    return 0 if report.is_complete else 1


def _parse_arguments() -> argparse.Namespace:
    parser = CommandParser("runtime.report", __doc__, "gate.mp4 --started 2027-01-31T18:00+01:00 -o report.html")
    parser.add_argument(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="videos, each optionally as CAMERA=VIDEO; photos or their directory; or history files, each optionally as "
        "SITE=FILE",
    )
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("report.html"), metavar="FILE", help="default: report.html"
    )
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="a site file, for its zones, lines, groups and alarms"
    )
    parser.add_argument(
        "--from", "--since", dest="since", metavar="TIME", help="seconds, MM:SS or H:MM:SS; for a history, ISO 8601"
    )
    parser.add_argument("--to", "--until", dest="until", metavar="TIME", help="exclusive end, in the same format")
    parser.add_argument(
        "--time-zone",
        type=parse_time_zone,
        metavar="NAME",
        help="the time zone of the report and of arguments without an offset, such as Europe/Paris "
        "(default: the site's)",
    )
    parser.add_argument("--title", metavar="TEXT", help="the heading of the report")
    parser.add_argument("--json", action="store_true", help="print one JSON line, with peak and peak_time")
    histories = parser.add_argument_group("histories", "Several histories are compared as sites")
    histories.add_argument(
        "--compare",
        choices=COMPARE_CHOICES,
        help="show footfall beside the previous period (default), or beside the same days a week or a year earlier",
    )
    histories.add_argument(
        "--all-rows", action="store_true", help="read every row of a long range, for speeds and the causes of gaps"
    )
    recordings = parser.add_argument_group(
        "recordings", "By default they are counted by large, the most accurate model"
    )
    recordings.add_argument(
        "--every",
        dest="every_s",
        type=parse_positive_seconds,
        metavar="TIME",
        help="count one frame in each such interval (default: 1 s, and up to 60 s for a long video)",
    )
    recordings.add_argument(
        "--started", action="append", metavar="ISO_TIME", help="the start time: once for all videos, or once for each"
    )
    image_options = recordings.add_mutually_exclusive_group()
    for option, image_mode, description in (
        ("--no-pictures", "none", "omit the frames from the report"),
        ("--sharp-pictures", "sharp", "do not blur the frames, so that people are recognisable"),
    ):
        image_options.add_argument(option, dest="image_mode", action="store_const", const=image_mode, help=description)
    parser.add_counter_options()
    parser.add_region_options()
    parser.set_defaults(precision=None, image_mode="blurred")
    args = parser.parse_intermixed_args()
    if not args.inputs and not args.config:
        parser.error("give videos, photos, a history file or --config FILE; try demo")
    if args.output.suffix.lower() not in (".html", ".htm"):
        parser.error(f"--output must be an HTML file, got {args.output}; name it {args.output.stem or 'report'}.html")
    return args


def _check_output_writable(output_path: Path) -> None:
    directory = next(parent for parent in output_path.resolve().parents if parent.exists())
    if output_path.is_dir() or not directory.is_dir() or not os.access(directory, os.W_OK):
        raise UserError(f"--output {output_path} cannot be written", "specify a file in a writable directory")


def _is_photo_input(argument: str) -> bool:
    from runtime.common.images import is_image

    return is_image(Path(argument)) or (argument != "demo" and Path(argument).is_dir())


def _report_on_photos(args: argparse.Namespace) -> int:
    """Write the report on the photos in `args.inputs`, and return the exit status."""
    from runtime.pipeline.photo_regions import assign_regions
    from runtime.pipeline.photos import find_images, get_photo_model, open_photo_counter
    from runtime.report.photos import PhotoReport

    for attribute, option in _NON_PHOTO_OPTIONS.items():
        if getattr(args, attribute):
            raise UserError(f"{option} does not apply to photos", "omit it; --region and --mask select an area")
    for argument in args.inputs:
        if not _is_photo_input(argument):
            raise UserError(f"{argument} is not a photo, but other inputs are", "make a separate report of it")
    _check_output_writable(args.output)
    image_paths, errors = find_images([Path(argument) for argument in args.inputs])
    regions = assign_regions(image_paths, args.region, args.mask)
    report = PhotoReport(Path(get_photo_model(args)).name, args.image_mode)
    with open_photo_counter(args) as counter:
        for path, error in errors.items():
            report.photo_set.add_error(path, error)
        report.add_photos(counter, regions)
    write_atomically(args.output, report.render_html(args.title))
    logger.info("Wrote %s: %s", args.output, report.photo_set.describe_total())
    if args.json:
        print(report.to_json())
    return 1 if report.photo_set.failed_count else 0


def _find_histories(args: argparse.Namespace, site: "SiteConfig | None") -> list[tuple[str | None, Path]]:
    """Return the given name and the path of each history to report on, which are none for a report on recordings.

    A site file without other inputs selects its history, unless all of its cameras are recordings that do not loop.
    """
    if site and not args.inputs:
        from runtime.report.plan import get_recording_sources

        recordings = get_recording_sources(site, args.config.parent)
        finite_recordings = [name for name in recordings if not site.cameras[name].loop]
        if site.outputs.history and len(finite_recordings) < len(site.cameras):
            return [(None, args.config.parent / site.outputs.history.path)]
        if not recordings:
            raise UserError(
                f"--config {args.config} has neither a recording nor outputs.history", "give videos of its cameras"
            )
    inputs = [_split_site_name(argument) for argument in args.inputs]
    histories = [(name, path) for name, path in inputs if _is_history_file(path)]
    if histories and (other_path := next((path for name, path in inputs if (name, path) not in histories), None)):
        raise UserError(
            f"{histories[0][1]} is a history file, and {other_path} is not", "give only histories, or only videos"
        )
    return histories


def _split_site_name(argument: str) -> tuple[str | None, Path]:
    """Return the name and the path in `SITE=FILE`. The path of an existing file may contain "=" too."""
    name, _, path = argument.partition("=")
    return (name, Path(path)) if name and path and not Path(argument).exists() else (None, Path(argument))


def _is_history_file(path: Path) -> bool:
    from runtime.storage.database import has_sqlite_header

    return path.suffix.lower() in _HISTORY_SUFFIXES or (
        path.is_file() and os.access(path, os.R_OK) and has_sqlite_header(path)
    )


def _report_on_histories(args: argparse.Namespace, histories: list[tuple[str | None, Path]]) -> int:
    """Write the report on one of `histories`, or the comparison of several, and return the exit status."""
    from runtime.report.history import DEFAULT_MAX_ROW_COUNT, HistoryOptions, build_history_report
    from runtime.report.sites import assign_site_names, compare_sites
    from runtime.report.sites_page import format_comparison_headline, render_comparison_html

    for attribute, option in _RECORDING_OPTIONS.items():
        if getattr(args, attribute):
            raise UserError(f"{option} is for recordings, and {histories[0][1]} is a history file", "omit the option")
    if args.output.exists() and any(path.exists() and args.output.samefile(path) for _, path in histories):
        raise UserError(f"--output {args.output} is the history file, and would be overwritten", "specify another file")
    time_zone = args.time_zone or _select_stored_time_zone([path for _, path in histories])
    since = _parse_datetime_option("--from", args.since, time_zone) if args.since else None
    until = _parse_datetime_option("--to", args.until, time_zone) if args.until else None
    if since and until and until <= since:
        raise UserError(f"the range --from {args.since} --to {args.until} is empty", "make --to later than --from")
    since_s, until_s = since.timestamp() if since else None, until.timestamp() if until else None
    time_zone = _select_display_time_zone(time_zone, [since, until])
    options = HistoryOptions(time_zone, args.compare or "previous", None if args.all_rows else DEFAULT_MAX_ROW_COUNT)
    if len(histories) == 1:
        [(name, path)] = histories
        report = build_history_report(path, since_s, until_s, options)
        report.subject = name or report.subject
        return _write_report(args, report, time_zone)
    comparison = compare_sites(assign_site_names(histories), since_s, until_s, options)
    write_atomically(args.output, render_comparison_html(comparison, time_zone, args.title))
    logger.info("Wrote %s: %s", args.output, format_comparison_headline(comparison))
    if args.json:
        print(comparison.to_json())
    return 0 if comparison.is_complete else 1


def _select_stored_time_zone(paths: list[Path]) -> tzinfo | None:
    """Return the time zone that most of the histories at `paths` store, or None if none stores one."""
    from runtime.storage.site_time_zone import UnknownTimeZoneError, read_time_zone

    time_zones = []
    for path in paths:
        try:
            time_zones.append(read_time_zone(path))
        except UnknownTimeZoneError:
            raise
        except UserError:
            continue  # Building the report raises or lists this error.
    site_counts = Counter(filter(None, time_zones))
    selected = max(site_counts, key=site_counts.__getitem__, default=None)
    if len(site_counts) > 1:
        logger.warning(
            "The sites have different time zones (%s), and the report uses %s; select another with --time-zone",
            ", ".join(map(str, site_counts)),
            selected,
        )
    return selected


def _report_on_recordings(args: argparse.Namespace, site: "SiteConfig | None") -> "tuple[ReportData, tzinfo]":
    from runtime.report.plan import ReportOptions, create_plan
    from runtime.report.recordings import build_recordings_report
    from runtime.site.settings import check_paths

    for attribute, option in _HISTORY_OPTIONS.items():
        if getattr(args, attribute):
            raise UserError(f"{option} is for histories, and the inputs are recordings", "omit the option")
    options = ReportOptions(
        every_s=args.every_s,
        from_s=_parse_option("--from", parse_seconds, args.since) if args.since else None,
        to_s=_parse_option("--to", parse_positive_seconds, args.until) if args.until else None,
        started=[_parse_datetime_option("--started", text, args.time_zone) for text in args.started or ()],
        model=args.model,
        precision=args.precision,
        max_side=args.max_side,
    )
    plan = create_plan(args.inputs, site, args.config, options)
    check_paths(plan.site, args.config, [args.output])
    start_times = [camera.started for camera in plan.site.cameras.values()]
    return build_recordings_report(plan, args.image_mode), _select_display_time_zone(args.time_zone, start_times)


def _parse_option(option: str, parse: Callable[[str], _Value], text: str) -> _Value:
    """Return `parse(text)`, and report a failure as a `UserError` that names `option`."""
    try:
        return parse(text)
    except argparse.ArgumentTypeError as error:
        raise UserError(f"argument {option}: {error}") from None


def _parse_datetime_option(option: str, text: str, time_zone: tzinfo | None) -> datetime:
    """Parse `text` as ISO 8601. If it has no UTC offset, it is in `time_zone`, or in UTC if that is None."""
    return _parse_option(option, partial(parse_local_time, time_zone=time_zone or timezone.utc), text)


def _select_display_time_zone(requested: tzinfo | None, input_times: list[datetime | None]) -> tzinfo:
    """Return `requested` if it is set, else the UTC offset of the first of `input_times`, else UTC."""
    offset = next((input_time.utcoffset() for input_time in input_times if input_time), None)
    return requested or (timezone(offset) if offset else timezone.utc)
