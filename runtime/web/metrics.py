"""Prometheus metrics, which are computed from the site's snapshot at each scrape."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from runtime.common import jetson_info
from runtime.common.quality_flags import Uncertainty
from runtime.common.release import SHORT_DIGEST_LENGTH, get_release
from runtime.common.types import ModelIdentity
from runtime.config.flow import FLOW_MEASURES
from runtime.pipeline.observation import CameraStatusCode
from runtime.state.snapshot import SiteSnapshot, SnapshotProvider

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Each row has a metric's name, the attribute of `Reading` that it exports, and its description.
_COUNT_METRICS = (
    ("people", "count", "People in the latest frame."),
    ("people_smoothed", "smoothed", "People, smoothed over time."),
    ("people_per_square_meter", "per_m2", "Smoothed count divided by the floor area."),
)
# The same for `AlarmStatus`.
_ALARM_METRICS = (
    ("alarm_raised", "is_raised", "1 while the alarm is raised."),
    ("alarm_judged", "is_judged", "0 while the alarm cannot be evaluated during its active hours."),
    ("alarm_acknowledged", "is_acknowledged", "1 while the alarm is raised and acknowledged."),
    ("alarm_active", "is_active", "0 outside the alarm's active hours."),
)


class SiteMetricsCollector(Collector):
    """Collects the metrics of the site's places, cameras, alarms and outputs, and of the board and this process."""

    def __init__(
        self, snapshot_provider: SnapshotProvider, get_camera_models: Callable[[], Mapping[str, ModelIdentity]]
    ) -> None:
        self._get_camera_models = get_camera_models
        self._release = get_release()
        self._snapshot_provider = snapshot_provider
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def render_text(self) -> bytes:
        """Return all metrics in the Prometheus text exposition format."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        snapshot = self._snapshot_provider()
        yield from self._collect_place_metrics(snapshot)
        yield from self._collect_camera_metrics(snapshot)
        yield from self._collect_alarm_metrics(snapshot)
        yield from self._collect_output_metrics(snapshot)
        is_in_use = not snapshot.site_file_error
        yield self._create_family("site_file_in_use", "0 while the saved site file is rejected.", [], {(): is_in_use})
        yield from self._collect_version_metrics()
        yield from self._collect_board_metrics()

    def _collect_place_metrics(self, snapshot: SiteSnapshot) -> Iterator[Metric]:
        labels = ["place", "kind"]
        # A group of lines has its own kind, so that a sum over all lines counts no crossing twice.
        line_groups = snapshot.site.get_line_groups()
        readings = {
            (place, "line_group" if place in line_groups else reading.kind): reading
            for place, reading in snapshot.readings.items()
        }
        for name, attribute, description in _COUNT_METRICS:
            values = {key: getattr(reading, attribute) for key, reading in readings.items()}
            yield self._create_family(name, f"{description} Absent while unknown.", labels, values)
        for field, measure in FLOW_MEASURES.items():
            values = {key: reading.flow[field] for key, reading in readings.items() if field in reading.flow}
            if values:
                description = f"Flow: {measure.label}, in {measure.unit}. Absent while unknown."
                yield self._create_family(measure.metric, description, labels, values)
        values = {key: reading.status == "ok" for key, reading in readings.items()}
        yield self._create_family("place_up", "1 while the place has a complete, current count.", labels, values)
        for direction, word in ((Uncertainty.MAY_BE_LOW, "below"), (Uncertainty.MAY_BE_HIGH, "above")):
            values = {key: direction in reading.uncertainty for key, reading in readings.items()}
            description = f"1 while the count, or a line's totals, may be {word} the true value."
            yield self._create_family(direction.label, description, labels, values)
        values = {key: len(reading.quality_flags) for key, reading in readings.items()}
        yield self._create_family("doubts", "Number of quality flags on the count.", labels, values)

    def _collect_camera_metrics(self, snapshot: SiteSnapshot) -> Iterator[Metric]:
        statuses = {
            (name, status): snapshot.readings[name].status == status
            for name in snapshot.cameras
            for status in get_args(CameraStatusCode)
        }
        yield self._create_family("camera_status", "1 for the camera's current status.", ["camera", "status"], statuses)
        frame_counts = {(name,): camera.frame_count for name, camera in snapshot.cameras.items()}
        yield self._create_family("frames_total", "Frames processed.", ["camera"], frame_counts)
        latencies_s = {
            (name,): camera.record.latency_ms / 1000
            for name, camera in snapshot.cameras.items()
            if camera.record and camera.record.latency_ms
        }
        description = "Time from the capture of the latest frame to its count."
        yield self._create_family("latency_seconds", description, ["camera"], latencies_s)

    def _collect_alarm_metrics(self, snapshot: SiteSnapshot) -> Iterator[Metric]:
        labels = ["alarm", "place"]
        alarms = {(name, alarm.rule.watch): alarm for name, alarm in snapshot.alarms.items()}
        for name, attribute, description in _ALARM_METRICS:
            values = {key: getattr(alarm, attribute) for key, alarm in alarms.items()}
            yield self._create_family(name, description, labels, values)

    def _collect_output_metrics(self, snapshot: SiteSnapshot) -> Iterator[Metric]:
        statuses = {(name,): not output.error_message for name, output in snapshot.outputs.items()}
        yield self._create_family("output_up", "0 while the output is failing.", ["output"], statuses)
        dropped_counts = {(name,): output.dropped_count for name, output in snapshot.outputs.items()}
        description = "Items dropped because the backlog was full."
        yield self._create_family("output_dropped_total", description, ["output"], dropped_counts)

    def _collect_version_metrics(self) -> Iterator[Metric]:
        yield self._create_family("release_info", "The running release.", ["release"], {(self._release,): 1})
        models = {
            (camera, model.file_name, model.digest[:SHORT_DIGEST_LENGTH]): 1
            for camera, model in self._get_camera_models().items()
        }
        yield self._create_family("model_info", "The camera's model.", ["camera", "model", "digest"], models)

    def _collect_board_metrics(self) -> Iterator[Metric]:
        for quantity, sensors in jetson_info.read_sensors().items():
            values = {(name,): value for name, value in sensors.items()}
            description = f"The board's {quantity.partition('_')[0]}."
            yield self._create_family(f"board_{quantity}", description, ["sensor"], values)

    def _create_family(
        self, name: str, description: str, labels: Sequence[str], values: Mapping[Any, float | None]
    ) -> Metric:
        """Create a counter if `name` ends in "_total", and otherwise a gauge.

        The keys of `values` are tuples of the values of `labels`. Samples whose value is None are omitted.
        """
        family_class = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = family_class(f"l2hcount_{name}", description, labels=["device", *labels])
        for label_values, value in values.items():
            if value is not None:
                family.add_metric([self._snapshot_provider.snapshot.site.device, *label_values], value)
        return family
