"""Derivation of the site that a report counts: it has only recordings, samples their frames, and has no outputs."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from runtime.backends.model_file import MOST_ACCURATE_MODEL, SHIPPED_NAMES, is_shipped_large, resolve_model_path
from runtime.common.errors import UserError
from runtime.config.cameras import CameraConfig
from runtime.config.flow import FLOW_MEASURES
from runtime.config.outputs import OutputsConfig
from runtime.config.site import AlarmConfig, SiteConfig
from runtime.config.variables import resolve_source
from runtime.pipeline.camera_pipeline import is_recording
from runtime.site.settings import create_site_from_sources, get_base_directory
from runtime.sources.address import Source, check_source_exists, parse_source
from runtime.sources.video_file import get_creation_time_unix_s, get_duration_s, open_video

_TARGET_FRAME_COUNT = 300
_MIN_TRACKING_FPS = 5
_SAMPLING_INTERVALS_S = (1, 2, 5, 10, 15, 30, 60)
_UNIX_EPOCH = datetime.fromtimestamp(0, timezone.utc)


@dataclass(frozen=True)
class ReportOptions:
    """The command-line options for recordings. None selects the value in the site file, or the default."""

    every_s: float | None = None
    from_s: float | None = None
    to_s: float | None = None
    started: Sequence[datetime] = ()
    """One start time for all recordings, or one for each."""
    model: Path | None = None
    precision: str | None = None
    max_side: int | None = None


@dataclass(frozen=True)
class RecordingMetadata:
    """The name, frame rate, duration and creation time of a video file."""

    name: str
    fps: float
    duration_s: float | None
    creation_time_unix_s: float | None

    @classmethod
    def from_source(cls, source: Source) -> "RecordingMetadata":
        """Read the metadata of `source`, or raise `UserError` if it is not a video file."""
        check_source_exists(source)
        if not is_recording(source, loop=False):
            raise UserError(f"{source.label} is not a video file", "give recordings, or a site's history")
        with closing(open_video(source)) as video:
            return cls(Path(source.target).name, video.fps, get_duration_s(video), get_creation_time_unix_s(video))

    def get_end_position_s(self, camera: CameraConfig) -> float | None:
        """Return the position at which counting ends, given `camera.to_s`, or None if the duration is unknown."""
        return min(self.duration_s, camera.to_s or math.inf) if self.duration_s else None


@dataclass
class ReportPlan:
    """The recordings of a report and their settings. They are counted in one pass, and tracked in a second one."""

    site: SiteConfig
    site_path: Path | None
    recordings: dict[str, RecordingMetadata]
    """The metadata of each camera's video file."""
    is_dated: bool
    notes: list[str] = field(default_factory=list)

    def create_counting_site(self) -> SiteConfig:
        """Return the site of the counting pass, which samples frames and measures no flow."""
        alarms = {name: rule for name, rule in self.site.alarms.items() if not _needs_flow(self.site, rule)}
        every_s = _select_sampling_interval_s(self, list(alarms.values()))
        cameras = {
            name: camera.model_copy(update={"lines": {}, "flow": False, "every_s": camera.every_s or every_s})
            for name, camera in self.site.cameras.items()
        }
        line_groups = self.site.get_line_groups()
        groups = {name: members for name, members in self.site.groups.items() if name not in line_groups}
        return self.site.model_copy(update={"cameras": cameras, "alarms": alarms, "groups": groups, "occupancy": {}})

    def create_tracking_site(self) -> SiteConfig | None:
        """Return the site of the tracking pass, or None if no camera measures flow.

        Tracking needs consecutive frames, so it uses `_MIN_TRACKING_FPS` to twice that rate, regardless of `every_s`.
        """
        cameras = {}
        for name, camera in self.site.cameras.items():
            if camera.needs_tracking:
                fps = self.recordings[name].fps
                frame_stride = int(fps // _MIN_TRACKING_FPS)
                cameras[name] = camera.model_copy(update={"every_s": frame_stride / fps if frame_stride > 1 else None})
        if not cameras:
            return None
        site = _restrict_to_cameras(self.site, cameras)
        alarms = {name: rule for name, rule in site.alarms.items() if _needs_flow(site, rule)}
        model_path = site.get_model_path(get_base_directory(self.site_path))
        model = Path("edge") if is_shipped_large(model_path) else site.model
        return site.model_copy(update={"alarms": alarms, "groups": site.get_line_groups(), "model": model})


def get_recording_sources(site: SiteConfig, base_directory: Path) -> dict[str, Source]:
    """Return the source of each camera that is a video file. URLs are not parsed, so their passwords may be unset."""
    sources = {
        name: resolve_source(camera.source, base_directory)
        for name, camera in site.cameras.items()
        if "://" not in camera.source.get_secret_value()
    }
    return {name: source for name, source in sources.items() if is_recording(source, loop=False)}


def create_plan(
    videos: Sequence[str], base_site: SiteConfig | None, site_path: Path | None, options: ReportOptions
) -> ReportPlan:
    """Return the plan of a report on `videos`, or on the recordings of `base_site` if `videos` is empty.

    Args:
        videos: Paths of video files, each optionally prefixed with `CAMERA=`.
        base_site: The site whose zones, lines, groups and alarms apply, if there is one.
        site_path: The file from which `base_site` was loaded.
        options: The command-line options, which override the settings of `base_site`.
    """
    if base_site:
        site_sources = get_recording_sources(base_site, get_base_directory(site_path))
        sources = _assign_videos_to_cameras(videos, base_site, site_sources) if videos else site_sources
    else:
        base_site = create_site_from_sources(list(videos))
        cameras_by_file_name = {Path(name).name: camera for name, camera in base_site.cameras.items()}
        if len(cameras_by_file_name) == len(videos):
            base_site = base_site.model_copy(update={"cameras": cameras_by_file_name})
        site_sources = sources = dict(zip(base_site.cameras, map(parse_source, videos), strict=True))
    recordings = {name: RecordingMetadata.from_source(source) for name, source in sources.items()}

    cameras = {}
    for name, source in sources.items():
        camera = base_site.cameras[name]
        overrides: dict[str, Any] = {
            "source": SecretStr(source.target),
            "loop": False,
            "max_fps": None,
            "second_opinion": False,
            "model": _get_custom_model(camera.model),
        }
        if not _is_same_file(source, site_sources.get(name)):  # The site's values of these keys describe another file.
            overrides |= {"started": None, "every_s": None, "from_s": 0, "to_s": None}
        cameras[name] = camera.model_copy(update=overrides | _get_set_options(options, "every_s", "from_s", "to_s"))
    site_overrides = _get_set_options(options, "precision", "max_side") | {"model": _select_model(base_site, options)}
    site = _restrict_to_cameras(base_site, cameras).model_copy(update=site_overrides)
    plan = ReportPlan(site, site_path, recordings, is_dated=True, notes=_describe_omitted_entries(base_site, site))
    _assign_start_times(plan, options.started)
    return plan


def _restrict_to_cameras(site: SiteConfig, cameras: dict[str, CameraConfig]) -> SiteConfig:
    """Return `site` with only `cameras`, the places and alarms that need no other camera, and no outputs."""
    covered = {place for place, required in site.get_place_cameras().items() if cameras.keys() >= set(required)}
    return site.model_copy(
        update={
            "cameras": cameras,
            "groups": {name: members for name, members in site.groups.items() if name in covered},
            "occupancy": {name: settings for name, settings in site.occupancy.items() if name in covered},
            "alarms": {name: rule for name, rule in site.alarms.items() if rule.watch in covered},
            "outputs": OutputsConfig(),
        }
    )


def _needs_flow(site: SiteConfig, rule: AlarmConfig) -> bool:
    flow_places = {*site.get_line_cameras(), *site.get_line_groups(), *site.occupancy}
    return rule.measure in FLOW_MEASURES or rule.watch in flow_places


def _assign_videos_to_cameras(
    videos: Sequence[str], site: SiteConfig, site_sources: dict[str, Source]
) -> dict[str, Source]:
    """Return the source of each of `videos`, by the name of the camera of `site` that recorded it.

    A video is matched by its `CAMERA=` prefix, then by its path in `site_sources`, then by its file name. An ambiguous
    video raises `UserError`, because the zones of one camera give wrong counts on the view of another.
    """
    sources: dict[str, Source] = {}
    for argument in videos:
        prefixes = [name for name in site.cameras if argument.startswith(f"{name}=")]
        explicit_camera = max(prefixes, key=len, default=None)
        source = parse_source(argument[len(explicit_camera) + 1 :] if explicit_camera else argument)
        path_matches = [name for name, site_source in site_sources.items() if _is_same_file(source, site_source)]
        name_matches = [name for name in site.cameras if name.lower() == Path(source.target).stem.lower()]
        cameras = [explicit_camera] if explicit_camera else path_matches or name_matches or list(site.cameras)
        if len(cameras) > 1 and not path_matches:
            raise UserError(
                f"the video {source.label} matches {len(cameras)} cameras, expected 1",
                f"write CAMERA={source.label}, with one of {', '.join(cameras)}",
            )
        for name in cameras:
            if name in sources:
                raise UserError(
                    f"the videos {sources[name].label} and {source.label} both match the camera {name!r}",
                    "make a report of each, or concatenate them into one file",
                )
            sources[name] = source
    return sources


def _is_same_file(source: Source, other: Source | None) -> bool:
    return other is not None and Path(source.target).resolve() == Path(other.target).resolve()


def _get_set_options(options: ReportOptions, *names: str) -> dict[str, Any]:
    """Return the fields `names` of `options` that are not None."""
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


def _get_custom_model(model: Path | None) -> Path | None:
    """Return `model` if it is a custom file, or None if it names a shipped model.

    A custom model was adapted to the site. A shipped model was selected for its speed, which a report does not need.
    """
    return None if str(model).lower() in SHIPPED_NAMES else model


def _select_model(site: SiteConfig, options: ReportOptions) -> Path:
    if options.model:
        return resolve_model_path(options.model).absolute()
    return _get_custom_model(site.model) or Path("edge" if options.precision == "int8" else MOST_ACCURATE_MODEL)


def _describe_omitted_entries(base_site: SiteConfig, site: SiteConfig) -> list[str]:
    """Return a note that lists the entries of `base_site` that `site` lacks, or no note if there are none."""
    omitted = [
        f"the {kind} {name}"
        for kind, key in (("camera", "cameras"), ("group", "groups"), ("occupancy", "occupancy"), ("alarm", "alarms"))
        for name in getattr(base_site, key)
        if name not in getattr(site, key)
    ]
    return [f"Left out, since the recordings do not cover them: {', '.join(omitted)}."] if omitted else []


def _assign_start_times(plan: ReportPlan, requested: Sequence[datetime]) -> None:
    """Set `started` for every camera of `plan`: from `requested`, the site file, or the video's creation time.

    Creation times are not used if the site has groups, because they are too imprecise to synchronize cameras.
    """
    cameras = plan.site.cameras
    if len(requested) not in (0, 1, len(cameras)):
        raise UserError(
            f"--started gives {len(requested)} start times for {len(cameras)} recordings", "give one, or one for each"
        )
    start_times = [camera.started for camera in cameras.values()]
    if requested:
        start_times = [*requested] if len(requested) == len(cameras) else [requested[0]] * len(cameras)
    creation_times_s = [recording.creation_time_unix_s for recording in plan.recordings.values()]
    if not any(start_times) and all(creation_times_s) and not plan.site.groups:
        start_times = [datetime.fromtimestamp(unix_s or 0, timezone.utc) for unix_s in creation_times_s]
        plan.notes.append(
            "Times go by the date stored in each file, which may be when it was finished or exported. "
            "If it is not when the recording began, give --started."
        )
    earliest = min((start for start in start_times if start), default=None, key=datetime.timestamp)
    if not earliest:
        plan.is_dated = False
        # The time of day is unknown, so there is no daily reset.
        for name, settings in plan.site.occupancy.items():
            plan.site.occupancy[name] = settings.model_copy(update={"reset_at": None})
        if scheduled_alarms := [name for name, rule in plan.site.alarms.items() if rule.active]:
            plan.notes.append(f"The time of day is unknown, so {', '.join(scheduled_alarms)} counted as always active.")
        for name in scheduled_alarms:
            plan.site.alarms[name] = plan.site.alarms[name].model_copy(update={"active": None})
        plan.notes.append("No start was given with --started, so times are positions in the recording.")
    elif not all(start_times):
        undated = ", ".join(name for name, start in zip(cameras, start_times, strict=True) if not start)
        plan.notes.append(f"No start is known for {undated}, which is taken to begin with the earliest recording.")
    for name, start in zip(cameras, start_times, strict=True):
        cameras[name] = cameras[name].model_copy(update={"started": start or earliest or _UNIX_EPOCH})


def _select_sampling_interval_s(plan: ReportPlan, rules: list[AlarmConfig]) -> float:
    """Return the shortest of `_SAMPLING_INTERVALS_S` that yields at most `_TARGET_FRAME_COUNT` frames per recording.

    The interval is limited so that each of `rules` can be evaluated, even if that yields more frames.
    """
    max_duration_s = max(
        (plan.recordings[name].get_end_position_s(camera) or 0) - camera.from_s
        for name, camera in plan.site.cameras.items()
    )
    limits_s = [rule.hold_s for rule in rules] + [rule.window_s / 2 for rule in rules if rule.measure == "rise"]
    max_interval_s = max(1, min(limits_s, default=math.inf))
    allowed_s = [every_s for every_s in _SAMPLING_INTERVALS_S if every_s <= max_interval_s]
    return next((every_s for every_s in allowed_s if max_duration_s / every_s <= _TARGET_FRAME_COUNT), allowed_s[-1])
