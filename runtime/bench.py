"""Benchmark each backend and each pipeline stage, or measure the frame rates that a site's cameras can sustain."""

import logging
from collections.abc import Sequence
from pathlib import Path

from runtime.benchmark.table import print_rows
from runtime.common.cli import CommandParser, parse_positive_int, parse_size_wh, run_command

log = logging.getLogger(__name__)

_DEFAULT_ROW_DURATION_S = 2
_DEFAULT_SITE_DURATION_S = 20


def main() -> int:
    parser = CommandParser("runtime.bench", __doc__, "--size 1280x720")
    parser.add_model_option()
    parser.add_argument(
        "--size", type=parse_size_wh, action="append", metavar="WxH", help="frame size; may repeat (default: VGA to 4K)"
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="run this site's cameras with the outputs disabled")
    parser.add_argument(
        "--seconds",
        type=parse_positive_int,
        help=f"duration of each row (default: {_DEFAULT_ROW_DURATION_S}), "
        f"or of the site's run (default: {_DEFAULT_SITE_DURATION_S})",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object per row")
    args = parser.parse_args()
    if args.config:
        return _benchmark_site(args.config, args.model, args.seconds or _DEFAULT_SITE_DURATION_S, args.json)
    _benchmark_model(args.model, args.size, args.seconds or _DEFAULT_ROW_DURATION_S, args.json)
    return 0


def _benchmark_model(
    model_path: Path | None, sizes_wh: Sequence[tuple[int, int]] | None, duration_s: int, as_json: bool
) -> None:
    from runtime.backends.model_file import ModelFile
    from runtime.benchmark.backends import benchmark_backends
    from runtime.benchmark.clip import DEFAULT_SIZES_WH
    from runtime.benchmark.stages import benchmark_stages
    from runtime.counting.counter import Counter
    from runtime.counting.size_selector import validate_side

    model = ModelFile.load(model_path)
    sizes_wh = sizes_wh or DEFAULT_SIZES_WH
    validate_side(max(max(size_wh) for size_wh in sizes_wh))
    with Counter(model_path) as counter:
        log.info("%s", counter.description)
        print_rows("backends", benchmark_backends(model, sizes_wh, duration_s), as_json)
        print_rows("stages", benchmark_stages(counter, sizes_wh, duration_s), as_json)


def _benchmark_site(site_path: Path, model_path: Path | None, duration_s: int, as_json: bool) -> int:
    """Print a row for each camera, and return the exit status, which is 1 if a camera delivered no frame."""
    from runtime.benchmark.capacity import benchmark_site_capacity
    from runtime.counting.counter import Counter
    from runtime.site.settings import load_site

    site = load_site(site_path)
    with Counter(model_path or site.get_model_path(site_path.parent), site.precision, site.max_side) as counter:
        log.info("%s", counter.description)
        rows = print_rows("cameras", benchmark_site_capacity(site, site_path, counter, duration_s), as_json)
    for row in rows:
        if "frame_ms" not in row:
            log.error(
                "error: %s delivered no frame, so the other rates are too high; use a recording as its source",
                row["camera"],
            )
            return 1
    return 0


if __name__ == "__main__":
    run_command(main)
