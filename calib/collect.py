"""Collect INT8 activation ranges on a site's frames, and store them in a copy of the model."""

import logging
from pathlib import Path

from calib.frame_selection import DEFAULT_CAPTURE_DURATION_S, DEFAULT_FRAME_COUNT, sample_diverse_frames
from runtime.common.cli import CommandParser, parse_positive_int, run_command

log = logging.getLogger(__name__)


def main() -> None:
    parser = CommandParser("calib.collect", __doc__, "rtsp://camera.local/stream -o site.onnx")
    parser.add_argument("source", help="a directory of images, a video or a camera")
    parser.add_model_option()
    parser.add_argument("-o", "--output", type=Path, default=Path("calibrated.onnx"), help="default: calibrated.onnx")
    parser.add_argument(
        "--frames",
        type=parse_positive_int,
        default=DEFAULT_FRAME_COUNT,
        help="number of frames to select (default: %(default)s)",
    )
    parser.add_argument(
        "--watch",
        type=parse_positive_int,
        default=DEFAULT_CAPTURE_DURATION_S,
        metavar="S",
        help="seconds to capture from a camera (default: %(default)s)",
    )
    args = parser.parse_args()

    from calib.calibration import calibrate_model, require_int8_support
    from runtime.backends.model_file import ModelFile

    require_int8_support(ModelFile.load(args.model))  # Report an unsupported model before capturing any frame.
    calibrate_model(args.model, sample_diverse_frames(args.source, args.frames, args.watch), args.output)
    log.info("wrote %s; next: python -m export.build_engine --int8 --model %s", args.output, args.output)


if __name__ == "__main__":
    run_command(main)
