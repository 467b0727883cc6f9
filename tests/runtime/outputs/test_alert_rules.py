"""Tests of the example Prometheus alerts, which promtool evaluates."""

import json
import subprocess
from pathlib import Path

import configs
from tests.support.processes import require_program

RULES_PATH = Path(configs.__file__).parent / "monitoring" / "rules.yaml"
TARGET_LABELS = {"job": "l2hcount", "instance": "north"}


def assert_alert_states(directory, alert, metric, labels, values, up_values, is_firing_by_time):
    """Assert when `alert` fires, given samples of `metric` and `up` in promtool's notation, 5 s apart."""

    def format_series(name, series_labels):
        return name + "{" + ",".join(f'{key}="{value}"' for key, value in series_labels.items()) + "}"

    labels = labels | TARGET_LABELS
    test = {
        "interval": "5s",
        "input_series": [
            {"series": format_series(metric, labels), "values": values},
            {"series": format_series("up", TARGET_LABELS), "values": up_values},
        ],
        "alert_rule_test": [
            {"alertname": alert, "eval_time": time, "exp_alerts": [{"exp_labels": labels}] if is_firing else []}
            for time, is_firing in is_firing_by_time.items()
        ],
    }
    path = directory / "test.yaml"
    path.write_text(json.dumps({"rule_files": [str(RULES_PATH)], "evaluation_interval": "5s", "tests": [test]}))
    subprocess.run([require_program("promtool"), "test", "rules", path], check=True)


def test_crowd_alarm_fires_during_outage_until_device_reports_it_cleared(tmp_path):
    expected = {"0s": False, "5s": True, "10s": True, "10m": True, "10m20s": False}
    values, up_values = "0 1 stale _x120 0x5", "1 1 0x120 1x5"
    assert_alert_states(tmp_path, "CrowdAlarm", "l2hcount_alarm_raised", {"alarm": "full"}, values, up_values, expected)


def test_crowd_alarm_resolves_when_alarm_is_removed(tmp_path):
    expected = {"5s": True, "10s": False}
    assert_alert_states(tmp_path, "CrowdAlarm", "l2hcount_alarm_raised", {}, "1 1 stale", "1x5", expected)


def test_line_alert_fires_despite_missed_scrape(tmp_path):
    expected = {"30s": False, "70s": True, "105s": False}
    values, up_values = "1 0x9 stale 0x8 1x5", "1x10 0 1x15"
    assert_alert_states(tmp_path, "LineNotCounting", "l2hcount_place_up", {"kind": "line"}, values, up_values, expected)
