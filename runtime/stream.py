"""Count people in live cameras or recordings, or run a complete site from its file."""

import argparse
import logging
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime.common.cli import CommandParser, parse_positive_int, parse_size_wh, run_command
from runtime.config.value_parsers import (
    parse_aspect_ratio,
    parse_datetime,
    parse_positive_number,
    parse_positive_seconds,
    parse_seconds,
)
from runtime.sources.address import redact_source

if TYPE_CHECKING:
    from runtime.config.site import SiteConfig

logger = logging.getLogger(__name__)

_CAMERA_OPTION_KEYS = ("size", "rotate", "aspect", "max_fps", "loop", "every_s", "from_s", "to_s", "started")
_SITE_OPTION_KEYS = ("precision", "max_side")
_MAX_PORT = 65535
_BROKEN_PIPE_EXIT_CODE = 141


def _select_given_options(args: argparse.Namespace, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: getattr(args, key) for key in keys if getattr(args, key) is not None}


def _apply_options(site: "SiteConfig", args: argparse.Namespace) -> "SiteConfig":
    """Return `site` with the command-line options applied to it and to every camera, except a camera's own model."""
    from runtime.backends.model_file import resolve_model_path
    from runtime.config.outputs import WebConfig

    updates = _select_given_options(args, _SITE_OPTION_KEYS)
    camera_updates = _select_given_options(args, _CAMERA_OPTION_KEYS)
    updates["cameras"] = {name: camera.model_copy(update=camera_updates) for name, camera in site.cameras.items()}
    if args.web is not None:
        web = (site.outputs.web or WebConfig()).model_copy(update={} if args.web is True else {"port": args.web})
        updates["outputs"] = site.outputs.model_copy(update={"web": web})
    if args.model:
        updates["model"] = resolve_model_path(args.model).absolute()
    return site.model_copy(update=updates)


def _parse_port(text: str) -> int:
    if not text.isdecimal() or int(text) > _MAX_PORT:
        raise argparse.ArgumentTypeError(
            f"expected a port number up to {_MAX_PORT}, got {text!r}; set the host under outputs.web in a site file"
        )
    return int(text)


def _create_parser() -> CommandParser:
    parser = CommandParser("runtime.stream", __doc__, "--camera demo --loop --web")
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument(
        "--camera",
        action="append",
        metavar="SOURCE",
        help="an index, /dev/videoN, csi://N, an RTSP, RTMP, SRT or HTTP URL, a video, a directory or demo; repeatable",
    )
    inputs.add_argument("--config", type=Path, metavar="FILE", help="a site file: cameras, zones, alarms and outputs")
    parser.add_counter_options()
    parser.set_defaults(precision=None)
    parser.add_argument("--size", type=parse_size_wh, metavar="WxH", help="fit every frame inside this size")
    parser.add_argument("--rotate", type=int, choices=(0, 90, 180, 270), help="rotate frames clockwise, in degrees")
    parser.add_argument("--aspect", type=parse_aspect_ratio, metavar="W:H", help="the true aspect ratio, such as 16:9")
    parser.add_argument("--max-fps", type=parse_positive_number, metavar="N", help="limit each camera's counting rate")
    parser.add_argument(
        "--max-frames", type=parse_positive_int, metavar="N", help="stop after this many frames of each camera"
    )
    parser.add_argument("--loop", action="store_const", const=True, help="loop videos in real time, like live cameras")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each frame")
    parser.add_argument(
        "--web", type=_parse_port, nargs="?", const=True, metavar="PORT", help="serve the live page (default port 8080)"
    )
    parser.add_argument("--video", type=Path, metavar="FILE", help="write the heat map as a video")
    parser.add_argument("--show", action="store_true", help="show the heat map in a window; Q quits")
    parser.add_argument("--check", action="store_true", help="validate the site file and exit")
    parser.add_argument(
        "--accept-view", metavar="CAMERA", help="make the running site use this camera's current view as its reference"
    )

    recordings = parser.add_argument_group("recordings", "TIME is seconds, MM:SS or H:MM:SS into the video")
    recordings.add_argument(
        "--every", dest="every_s", type=parse_positive_seconds, metavar="TIME", help="count one frame per interval"
    )
    recordings.add_argument("--from", dest="from_s", type=parse_seconds, metavar="TIME", help="the start position")
    recordings.add_argument("--to", dest="to_s", type=parse_positive_seconds, metavar="TIME", help="the end position")
    recordings.add_argument(
        "--started", type=parse_datetime, metavar="ISO_TIME", help="the recording's start time; UTC without an offset"
    )
    return parser


def _parse_arguments() -> argparse.Namespace:
    parser = _create_parser()
    args, unknown_arguments = parser.parse_known_args()
    if unknown_arguments:
        parser.error(f"unrecognized argument {redact_source(unknown_arguments[0])}; a source goes after --camera")
    if not args.camera and not args.config:
        parser.error("expected --camera SOURCE or --config FILE; try --camera demo")
    if args.accept_view and not args.config:
        parser.error("--accept-view requires the --config of the running site")
    return args


def _run_site(saved_site: "SiteConfig", args: argparse.Namespace) -> int:
    """Run `saved_site` with the command-line options until it ends or is signalled, and return the exit code."""
    from runtime.counting.counter import Counter
    from runtime.site.runner import Runner
    from runtime.site.settings import get_base_directory

    runner = Runner(saved_site, args.config, lambda site: _apply_options(site, args))
    runner.print_to_stdout(args.json)
    if args.video:
        runner.write_video(args.video)
    if args.show:
        runner.show_windows()
    runner.warm_up()
    site = _apply_options(saved_site, args)
    model_path = site.get_model_path(get_base_directory(args.config))
    with Counter(model_path, site.precision, site.max_side, args.size, wait_for_engine=False) as counter:
        logger.info("%s", counter.description)
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: runner.stop())
        is_complete = runner.run(counter, args.max_frames)
    if runner.is_stdout_closed:
        return _BROKEN_PIPE_EXIT_CODE
    return 0 if is_complete else 1


def main() -> int:
    args = _parse_arguments()
    from runtime.site.settings import check_site, create_site_from_sources, load_site

    if args.config and args.web is not None and not (args.config.exists() or args.check or args.accept_view):
        from runtime.web.first_run import wait_for_site_file

        wait_for_site_file(args.config, None if args.web is True else args.web)
    saved_site = load_site(args.config) if args.config else create_site_from_sources(args.camera)
    site = _apply_options(saved_site, args)
    for name, camera in site.cameras.items():
        if camera.ground:
            camera.ground.warn_if_height_missing(name)
    if args.check:
        check_site(site, args.config)
        logger.info("no error found (cameras: %d, alarms: %d)", len(site.cameras), len(site.alarms))
        return 0
    if args.accept_view:
        from runtime.site.state_directory import request_accept_view

        request_accept_view(site, args.config, args.accept_view)
        logger.info("%s: the current view is accepted", args.accept_view)
        return 0
    return _run_site(saved_site, args)


if __name__ == "__main__":
    run_command(main)
