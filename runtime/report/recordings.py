"""Report data from recordings, which are counted for the report."""

import logging
from collections.abc import Callable
from contextlib import closing
from itertools import pairwise
from typing import TYPE_CHECKING

from runtime.backends.model_file import MOST_ACCURATE_MODEL, resolve_model_path
from runtime.config.site import AlarmConfig, SiteConfig
from runtime.config.value_parsers import ensure_time_zone
from runtime.pipeline.counter_pool import CounterKey, load_counter
from runtime.pipeline.observation import PreviewFrame
from runtime.report.aggregation import Aggregator
from runtime.report.alarms import AlarmLog, build_alarm_logs
from runtime.report.images import ImageMode, render_heads_jpeg, render_lines_jpeg
from runtime.report.plan import ReportPlan
from runtime.report.replay import FramesByCamera, RecordingReplay
from runtime.report.report_data import ReportData, ReportImage
from runtime.report.time_format import TimeSpan, format_duration
from runtime.site.settings import get_base_directory
from runtime.state.places import get_place_kind

if TYPE_CHECKING:
    from runtime.counting.counter import Counter

logger = logging.getLogger(__name__)

_READ_ERROR_REASON = "the recording could not be read"
_RECORDING_ENDED_REASON = "a recording has ended"
_INCOMPLETE_NOTE = "Part of a recording is corrupt or missing, and was not counted."
_BLURRED_NOTE = "The images were blurred after counting, to protect the people in them. --sharp-pictures omits that."
_MOVING_CAMERA_NOTE = (
    "The camera moves in {cameras}, so its peak is one frame's view and not the crowd's total. "
    "People outside that frame are not in it."
)
_GROUP_SAMPLING_NOTE = "A group adds up its cameras' latest samples, which may be of moments that far apart."


def build_recordings_report(
    plan: ReportPlan,
    image_mode: ImageMode = "blurred",
    create_counter: Callable[[CounterKey], "Counter"] = load_counter,
) -> ReportData:
    """Count the recordings of `plan`, measure their flow if any camera requires it, and return the report.

    Args:
        plan: The recordings and their settings.
        image_mode: How to show the annotated frames of the peaks, alarms and lines.
        create_counter: Returns the counter for one pass. It is closed when that pass ends.
    """
    base_directory = get_base_directory(plan.site_path)
    site = plan.create_counting_site()
    replay = RecordingReplay(site, plan.site_path)
    model, every_s = _get_model_name(plan, site), _get_max_sampling_interval_s(plan, site)
    hint = "; --model edge is many times faster" if model == MOST_ACCURATE_MODEL else ""
    logger.info("Counting %s with %s%s", _describe_sampling(every_s), _describe_model(model), hint)
    with closing(create_counter(CounterKey.from_site(site, base_directory))) as counter:
        replay.process_recordings(counter, "counting")
    aggregators = _aggregate_places(plan, replay)
    report = ReportData(
        subject=", ".join(dict.fromkeys(recording.name for recording in plan.recordings.values())),
        span=TimeSpan.from_union(aggregator.span for aggregator in aggregators),
        places=aggregators,
        alarms=_collect_alarm_logs(plan, replay, aggregators),
        notes=[*_describe_method(plan, replay), *plan.notes],
        flag_summaries=replay.summarize_flags(),
        peak_flag_messages={place: log.peak_flag_messages for place, log in replay.place_logs.items()},
        peak_intervals={place: log.peak_interval for place, log in replay.place_logs.items()},
        images=_render_images(site, replay.alarm_frames | replay.get_peak_frames(), image_mode),
        recording_starts_s={name: _get_recording_start_s(site, name) for name in site.cameras},
        is_dated=plan.is_dated,
        model=model,
        every_s=every_s,
        is_complete=replay.is_complete,
        moving_cameras=replay.list_moving_cameras(),
    )
    if report.moving_cameras:
        report.warnings.append(_MOVING_CAMERA_NOTE.format(cameras=", ".join(report.moving_cameras)))
    if tracking_site := plan.create_tracking_site():
        replay = RecordingReplay(tracking_site, plan.site_path)
        logger.info("Tracking people with %s", _get_model_name(plan, tracking_site))
        with closing(create_counter(CounterKey.from_site(tracking_site, base_directory))) as counter:
            replay.process_recordings(counter, "tracking")
        _add_flow_results(report, plan, replay, image_mode)
    if image_mode == "blurred" and (report.images or report.line_images):
        report.notes.append(_BLURRED_NOTE)
    if not report.is_complete:
        report.warnings.append(_INCOMPLETE_NOTE)
    return report


def _add_flow_results(report: ReportData, plan: ReportPlan, replay: RecordingReplay, image_mode: ImageMode) -> None:
    """Add the results of the tracking pass `replay` to `report`."""
    site = replay.site
    aggregators = _aggregate_places(plan, replay)
    report.flow_places = [aggregator for aggregator in aggregators if aggregator.place in site.get_flow_measures()]
    report.span = TimeSpan.from_union([report.span, *(aggregator.span for aggregator in report.flow_places)])
    report.alarms += _collect_alarm_logs(plan, replay, aggregators)
    report.flag_summaries = [*(report.flag_summaries or ()), *replay.summarize_flags(camera_suffix=" (flow)")]
    report.peak_flag_messages |= {
        place: log.peak_flag_messages for place, log in replay.place_logs.items() if place in site.occupancy
    }
    report.is_complete &= replay.is_complete
    report.notes.append(
        f"Flow needs frames in close order, so it was measured apart, with {_get_model_name(plan, site)}, on "
        f"{replay.frame_count:,} frames."
    )
    if image_mode != "none":
        report.images = _render_images(site, replay.alarm_frames, image_mode) | report.images
        report.line_images = [
            ReportImage(camera, _get_frame_time_s(site, camera, frame), render_lines_jpeg(frame, image_mode != "sharp"))
            for camera, frame in replay.last_counted_frames.items()
            if frame.lines
        ]


def _aggregate_places(plan: ReportPlan, replay: RecordingReplay) -> list[Aggregator]:
    """Return an aggregator for each place of `replay`, over the union of the spans of its cameras' recordings."""
    site = replay.site
    expected_spans, counted_ends_s = {}, {}
    for camera in site.cameras:
        expected_spans[camera], counted_ends_s[camera] = _compute_recording_span(plan, replay, camera)
    aggregators = []
    for place, cameras in site.get_place_cameras().items():
        span = TimeSpan.from_union(expected_spans[camera] for camera in cameras)
        aggregator = Aggregator(place, get_place_kind(site, place), span)
        if log := replay.place_logs.get(place):
            # A complete count needs all of the cameras, and a lower bound needs any of them.
            ends_s = [counted_ends_s[camera] for camera in cameras]
            aggregator.add_rows(log.to_row_batch(min(ends_s) if log.is_last_reading_complete else max(ends_s)))
        aggregator.finalize_gaps(_READ_ERROR_REASON if len(cameras) == 1 else _RECORDING_ENDED_REASON)
        aggregators.append(aggregator)
    return aggregators


def _compute_recording_span(plan: ReportPlan, replay: RecordingReplay, camera: str) -> tuple[TimeSpan, float]:
    """Return the span that the recording of `camera` should cover, and the Unix time up to which it was counted.

    The span extends beyond that time only if the recording is truncated.
    """
    settings, recording = replay.site.cameras[camera], plan.recordings[camera]
    start_s, frame_times_s = _get_recording_start_s(replay.site, camera), replay.frame_times_s[camera]
    step_s = max(settings.every_s or 0, 1 / recording.fps)
    first_s = frame_times_s[0] if frame_times_s else start_s + settings.from_s
    last_frame_end_s = frame_times_s[-1] + step_s if frame_times_s else first_s
    expected_end_s = last_frame_end_s
    end_position_s = recording.get_end_position_s(settings)
    if end_position_s and start_s + end_position_s > max(frame_times_s, default=first_s):
        expected_end_s = start_s + end_position_s
    counted_end_s = min(last_frame_end_s, expected_end_s)
    is_truncated = not replay.is_complete and (expected_end_s - last_frame_end_s > step_s or not frame_times_s)
    return TimeSpan(first_s, max(expected_end_s, first_s + step_s) if is_truncated else counted_end_s), counted_end_s


def _collect_alarm_logs(plan: ReportPlan, replay: RecordingReplay, aggregators: list[Aggregator]) -> list[AlarmLog]:
    spans = {aggregator.place: aggregator.span for aggregator in aggregators}
    place_cameras = replay.site.get_place_cameras()
    logs = build_alarm_logs(replay.alarm_events, TimeSpan.from_union(spans.values()), replay.site.alarms)
    for log in logs:
        assert log.rule
        span = spans[log.place]
        log.unevaluated_s = max(0, round(span.length_s - replay.compute_evaluated_s(log.name, span.end_s), 3))
        if step_s := _measure_max_frame_step_s(plan, replay, place_cameras[log.place]):
            log.sampling_note = _describe_alarm_sampling(log.rule, step_s)
    return logs


def _describe_alarm_sampling(rule: AlarmConfig, step_s: float) -> str:
    """Return a note on what the alarm `rule` can miss if frames are up to `step_s` seconds apart."""
    # The hold time runs from the first sample above the threshold to the first sample that is hold_s later.
    max_delay_s = 2 * step_s if rule.hold_s else step_s
    is_too_sparse = step_s > max(1, rule.hold_s)
    warning = "The samples are too far apart to evaluate this alarm as a running site would. " if is_too_sparse else ""
    return (
        f"{warning}Evaluated on frames up to {format_duration(step_s)} apart: an exceedance shorter than "
        f"{format_duration(rule.hold_s + max_delay_s)} may be missed, a dip between two frames is not seen, "
        f"and a time may be {format_duration(max_delay_s)} late."
    )


def _describe_method(plan: ReportPlan, replay: RecordingReplay) -> list[str]:
    """Return the notes on the models and the sampling of the counting pass."""
    site = replay.site
    camera_models = "".join(
        f", and {name} with {_get_model_name(plan, site, name)}"
        for name, camera in site.cameras.items()
        if camera.model
    )
    models = _describe_model(_get_model_name(plan, site)) + camera_models
    sampling = _describe_sampling(_get_max_sampling_interval_s(plan, site))
    notes = [
        f"Counted with {models}: {sampling}, {replay.frame_count:,} in all. "
        "Each count is an estimate, and a peak is the highest of them, unsmoothed."
    ]
    if step_s := _measure_max_frame_step_s(plan, replay, list(site.cameras)):
        has_multi_camera_group = any(len(site.get_place_cameras()[group]) > 1 for group in site.groups)
        notes.append(
            f"The frames were up to {format_duration(step_s)} apart, so a shorter peak or fault may have been missed, "
            "and the true peak may be higher. To look closer, cut the recording with --from and --to and lower --every."
            + (f" {_GROUP_SAMPLING_NOTE}" if has_multi_camera_group else "")
        )
    return notes


def _render_images(
    site: SiteConfig, frames_by_key: dict[tuple[str, float], FramesByCamera], image_mode: ImageMode
) -> dict[tuple[str, float], list[ReportImage]]:
    """Render the frames of each (place, Unix time) key, with their heads and the zones that belong to the place."""
    zones = {place: (camera, zone.polygon) for place, camera, zone in site.iter_regions() if place not in site.cameras}

    def render_image(place: str, camera: str, frame: PreviewFrame) -> ReportImage:
        assert frame.result
        place_zones = [zones[member] for member in site.groups.get(place, [place]) if member in zones]
        polygons = [polygon for zone_camera, polygon in place_zones if zone_camera == camera]
        jpeg = render_heads_jpeg(frame.captured_frame.frame, frame.result, polygons, image_mode != "sharp")
        unix_s = _get_frame_time_s(site, camera, frame)
        return ReportImage(camera, unix_s, jpeg, frame.result.count, frame.result.interval)

    return {
        (place, unix_s): [render_image(place, camera, frame) for camera, frame in frames.items()]
        for (place, unix_s), frames in frames_by_key.items()
        if image_mode != "none"
    }


def _measure_max_frame_step_s(plan: ReportPlan, replay: RecordingReplay, cameras: list[str]) -> float | None:
    """Return the longest time between two counted frames of `cameras`, or None if every frame was counted.

    It can exceed `every_s`, because sampling prefers key frames. More than twice `every_s` is a gap, and is ignored.
    """
    steps_s = []
    for camera in cameras:
        if every_s := _get_sampling_interval_s(plan, replay.site, camera):
            actual_steps_s = (later - earlier for earlier, later in pairwise(replay.frame_times_s[camera]))
            steps_s += [every_s, *(step_s for step_s in actual_steps_s if step_s <= 2 * every_s)]
    return round(max(steps_s), 3) if steps_s else None


def _get_sampling_interval_s(plan: ReportPlan, site: SiteConfig, camera: str) -> float | None:
    """Return `every_s` of `camera`, or None if it is too short to skip any frame."""
    every_s = site.cameras[camera].every_s
    return every_s if every_s and every_s > 1.001 / plan.recordings[camera].fps else None


def _get_max_sampling_interval_s(plan: ReportPlan, site: SiteConfig) -> float | None:
    intervals_s = (_get_sampling_interval_s(plan, site, camera) for camera in site.cameras)
    return max((every_s for every_s in intervals_s if every_s), default=None)


def _describe_sampling(every_s: float | None) -> str:
    return f"one frame every {every_s:g} s" if every_s else "every frame"


def _get_model_name(plan: ReportPlan, site: SiteConfig, camera: str | None = None) -> str:
    """Return the short name of a shipped model, or the file name of a custom one, for `camera` or for the site."""
    path = site.get_model_path(get_base_directory(plan.site_path), camera)
    return path.stem if path == resolve_model_path(path.stem) else path.name


def _describe_model(model: str) -> str:
    return f"{model}, the most accurate model" if model == MOST_ACCURATE_MODEL else model


def _get_recording_start_s(site: SiteConfig, camera: str) -> float:
    started = site.cameras[camera].started
    assert started
    return ensure_time_zone(started).timestamp()


def _get_frame_time_s(site: SiteConfig, camera: str, frame: PreviewFrame) -> float:
    return _get_recording_start_s(site, camera) + frame.captured_frame.time_s
