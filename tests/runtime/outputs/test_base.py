"""Tests of the backlog that all outputs share, and of the settings that could make an item invalid."""

import json
import math

import pytest

from runtime import UserError
from runtime.config.loading import validate_site
from runtime.outputs.base import EventOutput, Output
from runtime.state.records import Event


class JsonListOutput(Output):
    """Appends items to `lines` as JSON, or raises `error` if that is set."""

    def __init__(self):
        super().__init__("list")
        self.lines, self.error = [], None

    def convert_record(self, record):
        return (record["value"],)

    def write_batch(self, batch):
        if self.error:
            raise self.error
        self.lines += [json.dumps(item, allow_nan=False) for item in batch]


class IdleEventOutput(EventOutput):
    def write_batch(self, batch):
        pass


def test_invalid_items_are_dropped_and_reported_once():
    output = JsonListOutput()
    for record in ({"value": 1}, {"value": math.inf}, {}, {"value": 2}, {"value": math.nan}):
        output.enqueue_record(record)
    output.write_pending()
    assert (output.lines, output.dropped_count, len(output.backlog)) == (["1", "2"], 3, 0)
    assert len(output.quarantine_messages) == 1
    assert "ValueError" in output.get_persistent_error()
    output.enqueue_record({"value": 3})
    output.write_pending()
    assert output.get_persistent_error() is None


@pytest.mark.parametrize("error", [OSError("disk full"), UserError("no connection"), ValueError("a defect")])
def test_failure_that_no_item_causes_drops_nothing(error):
    output = JsonListOutput()
    output.error = error
    output.enqueue_record({"value": 1})
    with pytest.raises(type(error)):
        output.write_pending()
    assert (list(output.backlog), output.dropped_count) == ([1], 0)


def test_restored_event_gains_missing_fields():
    saved_event = {
        "id": "5c0f",
        "time": "2027-01-02T11:00:00.000+00:00",
        "device": "board",
        "alarm": "full",
        "state": "raised",
        "place": "hall",
        "measure": "count",
        "value": 9.0,
        "limit": 5.0,
    }
    current_event = Event(unix_s=1, device="board", kind="camera", state="down").to_dict()
    output = IdleEventOutput("events")
    output.restore_backlog([saved_event, current_event])
    migrated_event, unchanged_event = output.backlog
    assert list(migrated_event) == list(current_event)
    assert migrated_event.items() >= (saved_event | {"kind": "alarm", "reason": None, "doubts": []}).items()
    assert unchanged_event == current_event


@pytest.mark.parametrize(
    ("camera", "mqtt", "key"),
    [
        ({"area_m2": "1e-320"}, {}, "area_m2"),
        ({}, {"topic": "a\U0001fffe"}, "topic"),
        ({}, {"topic": "a" * 70_000}, "topic"),
    ],
    ids=["tiny area", "noncharacter", "long topic"],
)
def test_setting_that_would_block_an_output_is_rejected(camera, mqtt, key):
    values = {"cameras": {"hall": {"source": "demo"} | camera}, "outputs": {"mqtt": {"host": "localhost"} | mqtt}}
    with pytest.raises(UserError, match=key):
        validate_site(values, "site.yaml", {})
