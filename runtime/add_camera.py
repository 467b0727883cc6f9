"""Query a camera or recorder over ONVIF, and print a site file that uses its cheapest stream of sufficient size."""

import getpass
import json
import logging
import os
import re
import sys
from collections import defaultdict
from typing import TYPE_CHECKING
from urllib.parse import quote

from runtime.common.cli import CommandParser, parse_positive_int, run_command
from runtime.common.errors import UserError
from runtime.sources.address import parse_fingerprint

if TYPE_CHECKING:
    from runtime.sources.onvif_camera import OnvifStream

logger = logging.getLogger(__name__)

_ASPECT_RATIO_TOLERANCE = 0.03


def generate_cameras_yaml(
    address: str, user: str, password: str, password_variable: str, min_side_px: int, fingerprint: str | None = None
) -> str:
    """Return the `cameras` section of a site file, with one camera for each video source of the device at `address`.

    Each camera uses the cheapest stream whose long side is at least `min_side_px`, and lists the others as comments.
    The URLs refer to the environment variable `password_variable` instead of containing `password`.
    `fingerprint` pins the TLS certificate of an HTTPS `address`.
    """
    from runtime.sources.onvif_camera import query_streams, select_cheapest_stream

    streams_by_source: defaultdict[str, list[OnvifStream]] = defaultdict(list)
    for stream in query_streams(address, user, password, fingerprint):
        streams_by_source[stream.source_token].append(stream)
    lines = ["cameras:"]
    for camera_number, streams in enumerate(streams_by_source.values(), 1):
        selected = select_cheapest_stream(streams, min_side_px)
        lines.append(f"  Camera {camera_number}:")
        for stream in sorted(streams, key=lambda stream: stream is not selected):
            source = json.dumps(_insert_credentials(stream.url, user, password, password_variable))
            comment_prefix = "" if stream is selected else "# "
            lines.append(f"    {comment_prefix}source: {source}  # {_describe_stream(stream)}")
        if max(selected.size_wh) < min_side_px:
            logger.warning(
                "camera %d has no stream of %d px, so distant people may be missed", camera_number, min_side_px
            )
        lines += _format_aspect_hint(selected)
    return "\n".join(lines)


def _insert_credentials(url: str, user: str, password: str, password_variable: str) -> str:
    """Add `user` and a reference to `password_variable` to `url`, and replace any `password` parameter in it too."""
    placeholder = f"${{{password_variable}}}"
    password_pattern = "|".join(re.escape(spelling) for spelling in (password, quote(password, safe="")))
    url = re.sub(rf"(?i:(pass\w*=|pwd=))(?:{password_pattern})", lambda match: match[1] + placeholder, url)
    return url.replace("://", f"://{quote(user, safe='')}:{placeholder}@", 1)


def _describe_stream(stream: "OnvifStream") -> str:
    text = f"{stream.name}: {stream.codec} {stream.size_wh[0]}x{stream.size_wh[1]}"
    return "".join(filter(str.isprintable, text)) + (f", {stream.fps:g} fps" if stream.fps else "")


def _format_aspect_hint(stream: "OnvifStream") -> list[str]:
    """Return a commented-out `aspect` line if the aspect ratio of `stream` differs from that of its sensor.

    Such a stream is either squeezed or cropped, and ONVIF does not report which.
    """
    width, height = stream.sensor_wh or stream.size_wh
    if abs(stream.size_wh[0] / stream.size_wh[1] * height / width - 1) < _ASPECT_RATIO_TOLERANCE:
        return []
    return [f'    # aspect: "{width}:{height}"  # the aspect ratio of the sensor: set this if people look squeezed']


def main() -> None:
    parser = CommandParser("runtime.add_camera", __doc__, "192.0.2.11 --user viewer > site.yaml")
    parser.add_argument("address", metavar="HOST[:PORT]", help="the camera's host, and its ONVIF port (default: 80)")
    parser.add_argument("--user", default="admin", help="the ONVIF user name (default: admin)")
    parser.add_argument(
        "--password-variable",
        default="CAMERA_PASSWORD",
        metavar="NAME",
        help="the environment variable that holds the password (default: CAMERA_PASSWORD); prompts if it is not set",
    )
    parser.add_argument(
        "--least-side",
        dest="min_side_px",
        type=parse_positive_int,
        default=1024,
        metavar="PX",
        help="the minimum length of the stream's long side (default: 1024; use 2048 for dense crowds)",
    )
    parser.add_argument(
        "--certificate-sha256",
        type=parse_fingerprint,
        metavar="HEX",
        help="the fingerprint of the self-signed certificate of an https:// address",
    )
    args = parser.parse_args()
    # Neither error repeats the value, which may be a password that was given by mistake.
    if not re.fullmatch(r"[A-Za-z_]\w*", args.password_variable):
        parser.error("--password-variable expects the name of an environment variable, not the password")
    password = os.environ.get(args.password_variable)
    if not password and not sys.stdin.isatty():
        raise UserError(
            "the environment variable named by --password-variable (default: CAMERA_PASSWORD) is not set",
            "export it, or run this command in a terminal",
        )
    password = password or getpass.getpass(f"Password for {args.user}: ")
    print(
        generate_cameras_yaml(
            args.address, args.user, password, args.password_variable, args.min_side_px, args.certificate_sha256
        )
    )


if __name__ == "__main__":
    run_command(main)
