"""Tests of loading and validating site files."""

import re
from pathlib import Path

import pytest

import configs
from runtime.common.errors import UserError
from runtime.config.outputs import WebConfig
from runtime.config.values import find_environment_variables
from runtime.site.runner import Runner
from runtime.site.settings import check_site, load_site
from tests.support.sites import create_site_config

EXAMPLES_DIRECTORY = Path(configs.__file__).parent
CAMERA_YAML = "cameras:\n  hall:\n    source: rtsp://admin:hunter2@camera/main\n"
ZONE_YAML = "    zones:\n      door: {polygon: [[0, 0], [1, 0], [1, 1]]}\n"
GROUND_YAML = """\
    ground:
      picture: [[0.1, 0.9], [0.9, 0.9], [0.6, 0.3], [0.4, 0.3]]
      metres: [[0, 0], [4, 0], [4, 9], [0, 9]]
"""


def load_site_text(tmp_path, content):
    (tmp_path / "site.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_site(tmp_path / "site.yaml")


def test_example_sites_load_without_secrets_but_require_them_to_run(monkeypatch):
    monkeypatch.delenv("CAMERA_PASSWORD", raising=False)
    assert find_environment_variables(load_site(EXAMPLES_DIRECTORY / "site-demo.yaml")) == set()
    site = load_site(EXAMPLES_DIRECTORY / "site.yaml")
    assert find_environment_variables(site) == {"CAMERA_PASSWORD"}
    with pytest.raises(UserError, match="CAMERA_PASSWORD is not set"):
        Runner(site)


def test_commented_outputs_in_example_site_are_valid(tmp_path):
    head, tail = (EXAMPLES_DIRECTORY / "site.yaml").read_text().split("outputs:\n")
    site = load_site_text(tmp_path, head + "outputs:\n" + tail.replace("  # ", "  "))
    assert find_environment_variables(site.outputs) == {"MQTT_PASSWORD", "WEBHOOK_URL", "METRICS_TOKEN"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_load_identically(tmp_path, encoding):
    text = (EXAMPLES_DIRECTORY / "site.yaml").read_text().replace("waiting", "entrée")
    assert load_site_text(tmp_path, text.replace("\n", "\r\n").encode(encoding)) == load_site_text(tmp_path, text)


def test_legacy_encoding_is_rejected_with_remedy(tmp_path):
    with pytest.raises(UserError, match="save it as UTF-8"):
        load_site_text(tmp_path, CAMERA_YAML.replace("hall", "entrée").encode("cp1252"))


def test_case_variants_numeric_names_and_empty_keys_are_accepted(tmp_path):
    site = load_site_text(
        tmp_path, "precision: FP16\ncameras:\n  1:\n    source: 0\n    size: 640X480\n    zones:\noutputs:\n  web:\n"
    )
    assert (site.precision, site.cameras["1"].size, site.outputs.web) == ("fp16", (640, 480), WebConfig())


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "such as 'cameras"),
        ("cameras:\n  hall: rtsp://admin:hunter2@camera/", "cameras.hall: expected indented keys such as 'source"),
        ("cameras:\n  - source: demo", "cameras: expected named entries"),
        (CAMERA_YAML + "    max_fp: 2", "cameras.hall.max_fp: unknown key; did you mean 'max_fps'"),
        (CAMERA_YAML + "    rotate: 45", "cameras.hall.rotate: Input should be 0, 90, 180 or 270"),
        (CAMERA_YAML + "    size: big", "cameras.hall.size: expected WIDTHxHEIGHT"),
        (CAMERA_YAML + "  hall:\n    source: demo", "'hall' appears twice"),
        (CAMERA_YAML + "  admin:hunter2@camera/main:\n    source: demo", "cannot be a URL"),
        (CAMERA_YAML + "  rtsp://admin:hunter2@camera/main:\n    source: demo", "after 'source:'"),
        (CAMERA_YAML + "alarms: {a: {watch: 'rtsp://admin:hunter2@camera/main', above: 5}}", "there is no"),
        (CAMERA_YAML + "alarms: {a: {watch: hall, above: yes}}", "give a number"),
        (CAMERA_YAML + "alarms: {a: {watch: hall, measure: down, above: 5}}", "has no threshold"),
        (CAMERA_YAML + "alarms: {a: {watch: outputs/mqtt, measure: down}}", "there is no 'outputs/mqtt'"),
        (CAMERA_YAML + "    aspect: wide", "cameras.hall.aspect: expected an aspect ratio such as 16:9"),
        (CAMERA_YAML + "    started: yesterday", "cameras.hall.started: expected a time"),
        (CAMERA_YAML + "    started: 1800", "cameras.hall.started"),
        (CAMERA_YAML.replace("rtsp", "rstp"), "cameras.hall.source: rstp://camera/main"),
        (CAMERA_YAML + ZONE_YAML.replace("[1, 1]", "[640, 480]"), "zones.door.polygon.2: x and y are fractions"),
        (CAMERA_YAML + ZONE_YAML.replace("[1, 1]", "[0, 1], [0.8, 0.9]"), "crosses itself"),
        (CAMERA_YAML + ZONE_YAML + GROUND_YAML, "'door' reaches the horizon"),
        (
            CAMERA_YAML + GROUND_YAML.replace("[4, 9], [0, 9]", "[0, 9], [4, 9]"),
            "ground.metres: expected a convex quadrilateral",
        ),
        (CAMERA_YAML + ZONE_YAML + "groups: {all: [door]}", "groups.all: there is no 'door'; did you mean 'hall/door'"),
        (CAMERA_YAML + ZONE_YAML + "groups: {all: [hall, hall/door]}", "count twice"),
        (CAMERA_YAML + "groups: {hall: [hall]}", "'hall' names two"),
        (CAMERA_YAML + "alarms: {a: {watch: hal, above: 5}}", "alarms.a.watch: there is no 'hal'; did you mean 'hall'"),
        (CAMERA_YAML + "alarms: {a: {watch: hall, above: 5, clear_below: 6}}", "alarms.a.clear_below"),
        (CAMERA_YAML + "alarms: {a: {watch: hall, above: 5, measure: density}}", "give area_m2"),
        (CAMERA_YAML + "outputs: {web: {host: 0.0.0.0}}", "outputs.web: 0.0.0.0 is open to the network; add token"),
        (CAMERA_YAML + "outputs: {metrics: {host: '::', token: hunter2}}", "16 or more"),
        (CAMERA_YAML + "outputs: {mqtt: {host: 'mqtt://u:hunter2@b'}}", "outputs.mqtt.host"),
        (CAMERA_YAML + "outputs: {mqtt: {host: b, ca_file: ca.pem}}", "add tls: true"),
        (CAMERA_YAML + "outputs: {webhook: {url: hooks/hunter2}}", "must start with https"),
        (CAMERA_YAML + "outputs: {csv: a, jsonl: a}", "same file"),
        (CAMERA_YAML + "version: 2\nnew_key: 1", "upgrade l2hcount"),
    ],
)
def test_validation_error_is_one_line_with_key_and_remedy_and_no_password(tmp_path, text, expected_message):
    with pytest.raises(UserError, match=re.escape(expected_message)) as exc_info:
        load_site_text(tmp_path, text)
    assert "hunter2" not in str(exc_info.value) and "\n" not in str(exc_info.value)


def test_numeric_names_and_sexagesimal_values_are_not_reinterpreted(tmp_path):
    cameras = "".join(f"  {name}: {{source: 0, aspect: 16:9, from_s: 1:30}}\n" for name in ("1.1", "1.10", "010"))
    site = load_site_text(
        tmp_path, f"cameras:\n{cameras}groups: {{g: [1.10, 010]}}\nalarms: {{a: {{watch: 1.10, above: 0400}}}}"
    )
    assert (list(site.cameras), site.groups["g"]) == (["1.1", "1.10", "010"], ["1.10", "010"])
    assert (site.alarms["a"].watch, site.alarms["a"].above) == ("1.10", 400)
    assert (site.cameras["010"].aspect, site.cameras["010"].from_s) == (16 / 9, 90)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("  yard: {source: absent.mp4}", "absent.mp4 does not exist"),
        ("model: absent.onnx", "no model file"),
        ("  yard: {source: 0, model: clip.mp4}", "not an ONNX model"),
        ("outputs: {mqtt: {host: b, tls: true, ca_file: absent.pem}}", "no file absent.pem"),
        ("outputs: {jsonl: site.yaml}", "is the site file"),
        ("outputs: {csv: photos/../clip.mp4}", "is being counted"),
        ("outputs: {history: {path: link}}", "is being counted"),
        ("outputs: {jsonl: photos/1.jpg}", "is being counted"),
        ("model: own.onnx\noutputs: {jsonl: own.onnx}", "is a model"),
        ("state_dir: .\noutputs: {jsonl: alarms.json}", "is the site's state"),
        ("outputs: {jsonl: a, csv: photos/../a}", "is another output"),
        ("outputs: {jsonl: 2027-01-01, csv: '{date}'}", "is another output"),
        ("groups: {all: [clip, live]}", "has its own timestamps"),
    ],
)
def test_check_site_rejects_missing_or_conflicting_files(tmp_path, monkeypatch, text, expected_message):
    monkeypatch.delenv("UNSET", raising=False)
    (tmp_path / "photos").mkdir()
    for name in ("clip.mp4", "photos/1.jpg"):
        (tmp_path / name).write_text("pictures")
    (tmp_path / "link").hardlink_to(tmp_path / "clip.mp4")
    cameras = (
        "cameras:\n  clip: {source: clip.mp4}\n  photos: {source: photos}\n  live: {source: 'rtsp://u:${UNSET}@c/'}\n"
    )
    with pytest.raises(UserError, match=expected_message):
        check_site(load_site_text(tmp_path, cameras + text), tmp_path / "site.yaml")


@pytest.mark.parametrize(
    ("target", "expected_message"),
    [
        ({"url": "nope://example.com"}, "outputs.notify.phone.url: "),
        ({"url": "json://127.0.0.1", "alarms": ["full"]}, "outputs.notify.phone.alarms: there is no alarm 'full'"),
    ],
)
def test_check_rejects_an_invalid_notification_target(target, expected_message):
    with pytest.raises(UserError, match=expected_message):
        check_site(create_site_config(cameras={"hall": {"source": "0"}}, outputs={"notify": {"phone": target}}), None)
