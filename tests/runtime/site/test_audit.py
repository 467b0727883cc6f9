"""Tests of the audit trail of a site's settings."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from runtime.common.yaml_loader import parse_yaml
from runtime.config.audit import build_settings_tree, iterate_changes
from runtime.config.loading import validate_site
from runtime.site.settings import load_site
from runtime.site.state_directory import SETTINGS_FILE_NAME, get_state_path
from tests.support.cameras import FakeHttpCamera
from tests.support.processes import wait_until
from tests.support.sites import RunningSite, write_site

PAGE_ORIGIN = "page (192.0.2.5)"
HALL = "cameras: {hall: {source: '0'}}\n"
SITE_WITH_SECRETS = """
cameras:
  login: {source: 'rtsp://viewer:SECRET@192.0.2.1/stream'}
  key: {source: 'rtsps://192.0.2.1:7441/SECRET?token=SECRET'}
  variable: {source: 'rtsp://viewer:${VALUE}@192.0.2.1'}
state_dir: ${VALUE}/state
outputs:
  mqtt: {host: '${VALUE}', username: SECRET, password: SECRET}
  webhook: {url: 'https://example.com/SECRET', headers: {Authorization: SECRET}}
  notify: {phone: {url: 'ntfy://example.com/SECRET'}}
  web: {token: token-of-the-SECRET, view_token: view-token-of-the-SECRET}
"""


def build_tree(yaml_text, **secrets):
    return build_settings_tree(validate_site(parse_yaml(yaml_text, "site"), "site", secrets))


def list_changes(old_tree, new_tree):
    return [(".".join(key_path), *values) for key_path, *values in iterate_changes(old_tree, new_tree)]


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_changes"),
    [
        ("smoothing_s: 3", "smoothing_s: 3.0  # a comment", []),
        ("", "smoothing_s: 2", []),
        ("", "smoothing_s: 0.5", [("smoothing_s", "2", "0.5")]),
        ("time_zone: Europe/Paris", "", [("time_zone", "Europe/Paris", None)]),
        ("", "outputs: {web:}", [("outputs.web", None, "{}")]),
        (
            "alarms: {a: {watch: hall, above: 1}}",
            "alarms: {b: {watch: hall, above: 2, active: [Sat, Sun]}}",
            [
                ("alarms.a", '{"watch": "hall", "above": 1}', None),
                ("alarms.b", None, '{"watch": "hall", "above": 2, "active": "Sat; Sun"}'),
            ],
        ),
    ],
)
def test_changes_have_their_key_and_both_values(old_text, new_text, expected_changes):
    assert list_changes(build_tree(HALL + old_text), build_tree(HALL + new_text)) == expected_changes


def test_default_that_another_release_lacks_or_changes_is_not_a_change():
    tree = build_tree(HALL)
    old_children = {key: child for key, child in tree.children.items() if key not in ("precision", "outputs")}
    old_children["smoothing_s"] = replace(old_children["smoothing_s"], value=9)
    assert list_changes(replace(tree, children=old_children), tree) == []


def test_order_of_keys_with_variables_does_not_distinguish_two_sites():
    values = parse_yaml(HALL + "device: ${A}\nstate_dir: ${B}", "site")
    secrets = {"A": "a", "B": "b"}
    assert validate_site(values, "site", secrets) == validate_site(dict(reversed(values.items())), "site", secrets)


def test_every_changed_secret_and_variable_is_reported_without_its_value():
    old_tree, new_tree = (
        build_tree(SITE_WITH_SECRETS.replace("SECRET", secret), VALUE=secret) for secret in ("hunter2", "hunter3")
    )
    changes = list_changes(old_tree, new_tree)
    assert {key for key, _, _ in changes} == {
        *(f"cameras.{name}.source" for name in ("login", "key", "variable")),
        *(f"outputs.mqtt.{key}" for key in ("host", "username", "password")),
        *("outputs.webhook.url", "outputs.webhook.headers.Authorization", "outputs.notify.phone.url"),
        *("outputs.web.token", "outputs.web.view_token", "state_dir"),
    }
    assert "hunter" not in repr([changes, list_changes(build_tree(HALL), new_tree), new_tree])


def test_trail_has_each_change_in_order_with_its_origin_across_a_restart(tmp_path):
    def write_hall_site(above, **outputs):
        alarms = {"full": {"watch": "hall", "above": above, "hold_s": 0}}
        return write_site(tmp_path, cameras={"hall": {"source": camera.url}}, alarms=alarms, outputs=outputs)

    with FakeHttpCamera(20) as camera:
        path = write_hall_site(12, history={"path": "history.db"})
        with RunningSite(path) as site:
            site.wait_for_record(alarms=["full"])
            site.runner.acknowledge_alarm("full", PAGE_ORIGIN)
            site.runner.edit(lambda _: {("alarms", "full", "above"): 9999}, PAGE_ORIGIN)
            wait_until(lambda: site.get_events(state="cleared"))
        _, acknowledged, changed, cleared = site.get_events()
        assert (acknowledged["state"], acknowledged["origin"]) == ("acknowledged", PAGE_ORIGIN)
        assert f"alarms.full.above was changed from 12 to 9999. Origin: {PAGE_ORIGIN}. " in changed["message"]
        assert "(limit 9,999). The limit was 12 when the alarm was raised. " in cleared["message"]
        assert get_state_path(load_site(path), path, SETTINGS_FILE_NAME).stat().st_mode & 0o077 == 0

        write_hall_site(50, history={"path": "history.db"})
        with RunningSite(path) as site:
            site.wait_for_record()
            write_hall_site(60, history={"path": "history.db"})
            site.runner.edit(lambda _: {("outputs", "history"): None, ("outputs", "jsonl"): "a.jsonl"}, PAGE_ORIGIN)
            site.runner.edit(lambda _: {("outputs", "history"): {"path": "new.db"}}, PAGE_ORIGIN)
            site.runner.record_action("model uploaded", "the model hall.onnx was uploaded", PAGE_ORIGIN)
            wait_until(lambda: site.get_events(state="model uploaded"))

    keys = ("setting", "old_value", "new_value", "origin")
    history_json = json.dumps({"path": "history.db"})
    assert [tuple(event[key] for key in keys) for event in site.get_events(kind="audit")] == [
        ("alarms.full.above", "9999", "50", "site file (while stopped)"),
        ("alarms.full.above", "50", "60", "site file"),
        ("outputs.jsonl", None, "a.jsonl", PAGE_ORIGIN),
        ("outputs.history", history_json, None, PAGE_ORIGIN),
        ("outputs.history", None, json.dumps({"path": "new.db"}), PAGE_ORIGIN),
        (None, None, None, PAGE_ORIGIN),
    ]
    wait_until(lambda: count_audit_rows(tmp_path / "history.db") == 5)  # It has recorded its own removal.
    assert count_audit_rows(tmp_path / "new.db") == 2


def count_audit_rows(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT count(*) FROM events WHERE kind = 'audit'").fetchone()[0]
