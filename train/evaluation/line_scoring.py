"""Counting of a site's lines in recordings, for comparison with a manual tally."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from runtime.common.errors import UserError
from runtime.common.release import SHORT_DIGEST_LENGTH, get_release
from runtime.config.site import SiteConfig
from runtime.pipeline.counter_pool import CounterKey, load_counter
from runtime.report.plan import ReportOptions, ReportPlan, create_plan
from runtime.report.time_format import format_duration
from runtime.site.runner import Runner
from runtime.site.settings import get_base_directory, load_site
from runtime.state.records import CrossingIncrement, Record
from train.evaluation.acceptance import AcceptanceResult, LineScore, PeriodScore
from train.evaluation.tally_file import TalliedLine, TallyEntry, read_tally

if TYPE_CHECKING:
    from runtime.counting.counter import Counter

_HASH_CHUNK_BYTES = 1 << 20


def score_lines(
    videos: Sequence[str],
    site_path: Path,
    tally_path: Path,
    tolerance_percent: float | None = None,
    options: ReportOptions | None = None,
    create_counter: Callable[[CounterKey], "Counter"] = load_counter,
) -> AcceptanceResult:
    """Count the lines in `videos` with the site's own settings, and compare the counts with a tally.

    Args:
        videos: Paths of video files, each optionally prefixed with `CAMERA=`.
        site_path: The site file. Its cameras, outputs and state are not touched.
        tally_path: The manual tally, which is validated before any frame is counted.
        tolerance_percent: The largest error with which a line and direction passes, or None for no verdict.
        options: A model, precision or maximum side that overrides the site's.
        create_counter: Returns the counter of the site's default model.
    """
    options = options or ReportOptions()
    base_site = load_site(site_path, allow_unset=True)
    plan = create_plan(videos, base_site, site_path, options)
    lines = [
        TalliedLine(camera, name, plan.recordings[camera].duration_s)
        for camera, settings in plan.site.cameras.items()
        for name in settings.lines
    ]
    if not lines:
        raise UserError(f"{site_path} has no line on {', '.join(plan.site.cameras)}", "draw one on the page first")
    entries = read_tally(tally_path, lines)
    tallied_places = {entry.place for entry in entries}
    site = _create_scoring_site(
        plan, base_site, {line.camera for line in lines if line.place in tallied_places}, options
    )

    runner = Runner(site, site_path, dry_run=True)
    collector = _CrossingCollector(entries)
    with (
        closing(create_counter(CounterKey.from_site(site, get_base_directory(site_path)))) as counter,
        tqdm(
            desc="counting", total=100, bar_format="{l_bar}{bar:20} {remaining} left", leave=False, disable=None
        ) as bar,
    ):

        def handle_record(record: Record) -> None:
            collector.add_record(record)
            bar.update(int(100 * min(1, runner.latest.snapshot.progress or 0)) - bar.n)

        is_read_completely = runner.run(counter, on_record=handle_record)
        inference = counter.description

    conditions = [("Site", f"{site.device}, {_describe_file(site_path)}"), ("Tally", _describe_file(tally_path))]
    for camera, model in runner.get_camera_models().items():
        video = _describe_file(Path(site.cameras[camera].source.get_secret_value()))
        duration_s = plan.recordings[camera].duration_s or collector.end_positions_s[camera]
        fps = collector.frame_counts[camera] / duration_s if duration_s else 0
        conditions += [
            ("Video", f"{camera}, {video}, {format_duration(duration_s)}, counted at {fps:.1f} frames a second"),
            ("Model", f"{camera}, {model.file_name} (SHA-256 {model.digest[:SHORT_DIGEST_LENGTH]})"),
        ]
    conditions += [("Software", f"l2hcount {get_release()}, {inference}"), ("Date", date.today().isoformat())]
    return AcceptanceResult(
        conditions=conditions,
        scores=collector.create_line_scores(),
        tolerance_percent=tolerance_percent,
        is_read_completely=is_read_completely,
        untallied_lines=[place for place in base_site.get_line_cameras() if place not in tallied_places],
        flag_messages=list(collector.flag_messages),
    )


def _create_scoring_site(
    plan: ReportPlan, base_site: SiteConfig, camera_names: set[str], options: ReportOptions
) -> SiteConfig:
    """Return a site that tracks the whole recordings of `camera_names` with the models and rates of `base_site`.

    A camera without `max_fps` is sampled at the rate of a report's tracking pass.
    """
    tracking_site = plan.create_tracking_site()
    assert tracking_site
    cameras = {}
    for name in filter(camera_names.__contains__, tracking_site.cameras):
        camera, deployed_camera = tracking_site.cameras[name], base_site.cameras[name]
        overrides = {
            "model": None if options.model else deployed_camera.model,
            "every_s": 1 / deployed_camera.max_fps if deployed_camera.max_fps else camera.every_s,
            "from_s": 0,
            "to_s": None,
        }
        cameras[name] = camera.model_copy(update=overrides)
    model = plan.site.model if options.model else base_site.model
    return tracking_site.model_copy(
        update={"cameras": cameras, "model": model, "groups": {}, "occupancy": {}, "alarms": {}}
    )


class _CrossingCollector:
    """Adds the crossings and the missed time in each record to the tally entry whose period contains it."""

    def __init__(self, entries: Sequence[TallyEntry]) -> None:
        self.frame_counts: dict[str, int] = defaultdict(int)
        self.end_positions_s: dict[str, float] = defaultdict(float)
        self.flag_messages: dict[str, None] = {}
        """An ordered set of the quality flags of the tallied lines."""
        self._periods: dict[str, dict[str, list[PeriodScore]]] = defaultdict(lambda: defaultdict(list))
        for entry in entries:
            to_s = entry.to_s if math.isfinite(entry.to_s) else None
            self._periods[entry.place][entry.direction].append(PeriodScore(entry.from_s, to_s, entry.count))

    def add_record(self, record: Record) -> None:
        if record.position_s is None:
            return
        previous_position_s = self.end_positions_s[record.camera]
        self.frame_counts[record.camera] += 1
        self.end_positions_s[record.camera] = record.position_s
        for reading in record.lines.values():
            if reading.place not in self._periods:
                continue
            self.flag_messages |= dict.fromkeys(f"{reading.place}: {message}" for message in reading.doubts)
            increment = reading.increment or CrossingIncrement()
            for direction, periods in self._periods[reading.place].items():
                for period in periods:
                    if period.contains(record.position_s):
                        period.counted += increment.inward if direction == "in" else increment.outward
                    if reading.status != "ok":
                        period.missed_s += period.measure_overlap_s(previous_position_s, record.position_s)

    def create_line_scores(self) -> list[LineScore]:
        return [
            LineScore(place, direction, periods)
            for place, directions in self._periods.items()
            for direction, periods in directions.items()
        ]


def _describe_file(path: Path) -> str:
    """Return the name and the shortened SHA-256 digest of the file at `path`."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_HASH_CHUNK_BYTES):
            digest.update(chunk)
    return f"{path.name} (SHA-256 {digest.hexdigest()[:SHORT_DIGEST_LENGTH]})"
