"""Save diverse frames from a camera with predicted head points, for train.adapt. Correct the points in LabelMe."""

import itertools
import json
import logging
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runtime.common import cli
from runtime.common.files import write_atomically

log = logging.getLogger(__name__)

DEFAULT_FRAME_COUNT = 20
DEFAULT_WATCH_S = 120


def grab_frames(
    camera: str,
    output: Path,
    frames: int = DEFAULT_FRAME_COUNT,
    watch_s: float = DEFAULT_WATCH_S,
    model: Path | None = None,
    rotate: int = 0,
) -> list[Path]:
    """Save frames with LabelMe files, without overwriting existing files, and return the paths of the images.

    Args:
        camera: A camera, a video or a directory of images.
        output: The directory to write to.
        frames: The maximum number of frames to save.
        watch_s: The time in seconds over which a live camera is sampled.
        model: The model that predicts the head points. The default is `large`.
        rotate: The clockwise rotation in degrees to apply to each frame.
    """
    from calib.frame_selection import sample_diverse_frames
    from runtime.common.images import write_image
    from runtime.counting.counter import Counter
    from runtime.sources import is_live_source
    from runtime.sources.feed import rotate_frame

    with Counter(model or "large", "fp32", on_cpu=True) as counter:
        log.info("%s", counter.description)
        output.mkdir(parents=True, exist_ok=True)
        if is_live_source(camera):
            log.info("Watching for %g s", watch_s)
        saved_paths = []
        source_frames = sample_diverse_frames(camera, frames, watch_s)
        for source_frame, image_path in zip(source_frames, _iterate_unused_paths(output), strict=False):
            frame = rotate_frame(source_frame, rotate)
            result = counter.count(frame)
            for quality_flag in result.doubts:
                log.warning("%s: %s", image_path.name, quality_flag)
            labels = create_labelme_content(image_path, (frame.shape[1], frame.shape[0]), result.heads)
            write_image(image_path, frame)
            write_atomically(image_path.with_suffix(".json"), json.dumps(labels, indent=1).encode())
            saved_paths.append(image_path)
    argument = shlex.quote(str(output))
    log.info("Saved %d frames. For the best result, correct their labels with: labelme %s", len(saved_paths), argument)
    log.info("Then: python -m train.adapt --data %s -o site.onnx", argument)
    return saved_paths


def create_labelme_content(image_path: Path, size_wh: tuple[int, int], points: list[list[float]]) -> dict[str, Any]:
    """Return a LabelMe document for the predicted `points`, with a digest that reveals whether they are edited."""
    from train.data.formats.labelme import PREMARKS_KEY, compute_points_digest

    shape: dict[str, Any] = {"label": "head", "group_id": None, "description": "", "shape_type": "point", "flags": {}}
    return {
        "version": "5.4.1",
        "flags": {},
        "shapes": [shape | {"points": [point]} for point in points],
        "imagePath": image_path.name,
        "imageData": None,
        "imageHeight": size_wh[1],
        "imageWidth": size_wh[0],
        PREMARKS_KEY: compute_points_digest(points),
    }


def _iterate_unused_paths(directory: Path) -> Iterator[Path]:
    """Return the paths frame-001.jpg, frame-002.jpg and so on, except those whose stem exists in `directory`."""
    existing_stems = {path.stem.lower() for path in directory.iterdir()}
    stems = (f"frame-{number:03}" for number in itertools.count(1))
    return (directory / f"{stem}.jpg" for stem in stems if stem not in existing_stems)


def main() -> None:
    parser = cli.CommandParser("train.grab", __doc__, "--camera rtsp://camera.local/stream -o frames --watch 3600")
    add = parser.add_argument
    add("--camera", required=True, metavar="SOURCE", help="a camera, a video or a directory, as for runtime.stream")
    add("-o", "--output", type=Path, default=Path("frames"), metavar="DIR", help="default: %(default)s")
    add("--frames", type=cli.parse_positive_int, default=DEFAULT_FRAME_COUNT, metavar="N", help="default: %(default)s")
    add(
        "--watch",
        type=cli.parse_positive_int,
        default=DEFAULT_WATCH_S,
        metavar="S",
        help="seconds over which to sample a live camera (default: %(default)s)",
    )
    add("--rotate", type=int, choices=(0, 90, 180, 270), default=0, help="degrees clockwise, as for runtime.stream")
    add("--model", type=Path, metavar="MODEL", help="the model that labels the heads: large (default), edge or a file")
    args = parser.parse_args()
    grab_frames(args.camera, args.output, args.frames, args.watch, args.model, args.rotate)


if __name__ == "__main__":
    cli.run_command(main)
