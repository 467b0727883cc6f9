"""Tests of the fleet status in the states that the lifecycle tests do not reach."""

import json

import pytest

from export.jetson.fleet_status import format_status_table, parse_board_status

MANIFEST = {"release": "0.1.0-abc", "model": "runtime/models/edge.onnx", "model_name": None, "model_digest": "f" * 64}


def parse_properties(**properties):
    defaults = {"Manifest": json.dumps(MANIFEST), "ActiveState": "active", "SubState": "running", "NRestarts": 2}
    lines = [f"{name}={value}" for name, value in (defaults | {"StatusText": "ok"} | properties).items()]
    return parse_board_status("jetson@north", ["Authorized users only", *lines])


@pytest.mark.parametrize(
    ("properties", "expected_health"),
    [
        ({"StatusText": "camera a=b is stale"}, "camera a=b is stale"),
        ({"StatusText": ""}, "unknown: the service runs"),
        ({"ActiveState": "activating", "SubState": "auto-restart"}, "not counting: the service is activating"),
        ({"ActiveState": "inactive", "SubState": "dead"}, "not counting: the service is inactive"),
        ({"Manifest": "{"}, "/opt/l2hcount/current/manifest.json is corrupt"),
    ],
)
def test_board_is_unhealthy_unless_running_service_reports_ok(properties, expected_health):
    status = parse_properties(**properties)
    assert status.health.startswith(expected_health)
    assert not status.is_healthy


def test_table_lists_release_model_and_number_of_healthy_boards():
    table = format_status_table([parse_properties(), parse_board_status("jetson@south", [""])])
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:4]]
    assert rows == [
        ["jetson@north", "0.1.0-abc", "edge.onnx ffffffffffff", "2", "ok"],
        ["jetson@south", "-", "-", "-", "l2hcount is not installed"],
    ]
    assert table.endswith("Healthy boards: 1 of 2")
