"""Tests that the outputs state the direction in which a count may be wrong."""

import csv

import pytest

from runtime.common.quality_flags import QualityFlag
from runtime.config.loading import validate_site
from runtime.outputs.home_assistant import build_discovery_messages
from runtime.outputs.terminal import LogOutput, format_camera_summary
from runtime.outputs.text_files import CsvOutput
from runtime.state.records import Event, Reading, Record
from runtime.state.snapshot import CameraStatus, SiteSnapshot, SnapshotProvider
from runtime.web.metrics import SiteMetricsCollector

SITE = validate_site({"cameras": {"hall": {"source": "demo", "flow": True}}}, "test", {})


@pytest.mark.parametrize(
    ("codes", "label", "metric_values", "text"),
    [
        ((), "none", [0, 0], "12"),
        (("too_dark",), "may_be_low", [1, 0], "at least 12"),
        (("cross_check_lower",), "may_be_high", [0, 1], "at most 12"),
        (("camera_moved",), "unknown", [1, 1], "possibly 12"),
    ],
)
def test_uncertainty_reaches_metrics_csv_and_terminal(tmp_path, codes, label, metric_values, text):
    flags = tuple(QualityFlag(code, "a message") for code in codes)
    reading = Reading("hall", "camera", "ok", count=12, smoothed=12, quality_flags=flags)
    record = Record(0, 0, "board", 0, 1, None, None, reading, {}, 12, [], [], [])

    collector = SiteMetricsCollector(SnapshotProvider(SiteSnapshot(SITE, {"hall": reading}, {}, {})), dict)
    values = {sample.name: sample.value for family in collector.collect() for sample in family.samples}
    assert [values["l2hcount_may_be_low"], values["l2hcount_may_be_high"]] == metric_values

    CsvOutput(tmp_path / "counts.csv").write_batch([record])
    (row,) = csv.DictReader((tmp_path / "counts.csv").read_text().splitlines())
    assert row["uncertainty"] == label

    assert format_camera_summary(CameraStatus(record), brief=True).startswith(text)
    event = Event(unix_s=0, device="board", kind="alarm", state="raised", measure="count", value=12, uncertainty=label)
    (message,) = LogOutput().convert_event(event)
    assert f"{text}.0 people" in message


def test_home_assistant_averages_direction_as_angle():
    entities = build_discovery_messages(SITE, "homeassistant", lambda *levels: "/".join(levels)).values()
    (direction,) = [entity for entity in entities if entity.get("state_class") == "measurement_angle"]
    assert (direction["name"], direction["unit_of_measurement"]) == ("hall direction", "°")
