"""Tests of the HTTP API, including its agreement with docs/api.md."""

import csv
import io
import json
import re
import threading
from contextlib import ExitStack
from urllib.parse import urlencode

import cv2
import numpy as np
import pytest
import urllib3

from runtime.backends.model_file import DEMO_CLIP
from runtime.common.errors import SettingsError, UserError
from runtime.common.files import write_atomically
from runtime.config.editing import apply_changes
from runtime.config.saving import save_changes
from runtime.config.secrets_file import read_site_secrets
from runtime.config.variables import resolve_source
from runtime.counting.counter import Counter, Result
from runtime.pipeline import counter_pool
from runtime.site.settings import load_site
from runtime.sources.address import parse_source
from runtime.state.snapshot import SiteSnapshot
from runtime.web.error_labels import format_settings_error
from runtime.web.errors import HttpError
from runtime.web.rate_limiter import RateLimiter
from runtime.web.routes import count, monitoring
from runtime.web.source_validation import build_camera_source
from tests.support.cameras import PASSWORD, FakeHttpCamera
from tests.support.commands import REPOSITORY_ROOT
from tests.support.intervals import create_calibration
from tests.support.processes import wait_until
from tests.support.sites import LEFT_ZONE, RIGHT_ZONE, BlockCounter, RunningSite, write_site

API_DOCS = (REPOSITORY_ROOT / "docs" / "api.md").read_text()
ROUTE_PERMISSIONS = {
    (method, path): permission for method, path, permission in re.findall(r"(?m)^\| `(\w+) /(\S+)` \| (\w+)", API_DOCS)
}
RESPONSE_EXAMPLES = {
    (method, path): json.loads(example)
    for method, path, example in re.findall(r"(?ms)^## (\w+) /(\S+)\n(?:(?!^## ).)*?```json\n(.*?)```", API_DOCS)
}
TOKEN = "0123456789abcdef"
VIEW_TOKEN = "fedcba9876543210"


def assert_matches_example(actual, example, key_path):
    """Assert that `actual` has the keys and types of `example`. A null or empty example matches any content."""
    if isinstance(example, dict) and example:
        assert actual.keys() == example.keys(), key_path
        for key in example:
            assert_matches_example(actual[key], example[key], f"{key_path}.{key}")
    elif key_path.endswith(".interval"):
        assert actual is None or [type(bound) for bound in actual] == [int, int], key_path
    elif isinstance(example, list) and example:
        assert_matches_example(actual[0], example[0], key_path)
    elif example is not None and actual is not None:
        assert type(actual) is type(example) or {type(actual), type(example)} == {int, float}, key_path


@pytest.fixture(scope="module")
def png_image():
    frame = cv2.VideoCapture(str(DEMO_CLIP)).read()[1][100:340, 200:520]
    return cv2.imencode(".png", frame)[1].tobytes()


def test_responses_match_documented_examples(site, png_image):
    hall = {
        "zones": {"left": LEFT_ZONE},
        "ignore": {"m": RIGHT_ZONE},
        "lines": {"door": {"points": [[0.2, 0.2], [0.2, 0.9]]}},
    }
    alarms = {"full": {"watch": "all", "above": 5, "hold_s": 0}}
    site.apply_settings(hall, groups={"all": ["hall"]}, occupancy={"inside": {"lines": ["hall/door"]}}, alarms=alarms)
    raised = wait_until(lambda: site.send_request("api/alarms").json()["alarms"])[0]["raised"]
    query = urlencode({"camera": "hall", "place": "all", "alarm": "full", "raised": raised})
    wait_until(lambda: site.send_request(f"api/alarm-pictures?{query}").json()["pictures"])
    assert len(RESPONSE_EXAMPLES) >= 10
    for (method, path), example in RESPONSE_EXAMPLES.items():
        response = site.send_request(f"{path}?{query}", method, body=png_image if path == "api/count" else None)
        assert_matches_example(response.json(), example, path)


def test_every_route_is_documented_and_enforces_its_permission(tmp_path, site):
    def get_status(method, path, token):
        headers = {"Authorization": f"Bearer {token}"}
        with urllib3.request(
            method, separate_site.url + path, headers=headers, preload_content=False, timeout=120
        ) as response:
            return response.status

    web_settings = {"port": 0, "token": TOKEN, "view_token": VIEW_TOKEN}
    with RunningSite(
        write_site(tmp_path, cameras={"hall": {"source": site.camera.url}}, outputs={"web": web_settings})
    ) as separate_site:
        routes = {
            (route.method, route.resource.canonical[1:])
            for route in separate_site.runner.listeners.servers[0]._app.router.routes()
        }
        assert {route for route in routes if route[1].startswith("api/")} == ROUTE_PERMISSIONS.keys()
        for route, permission in ROUTE_PERMISSIONS.items():
            assert get_status(*route, "x" * 16) == 401
            assert (get_status(*route, VIEW_TOKEN) == 403) == (permission == "edit"), route
            assert get_status(*route, TOKEN) in (200, 400, 404), route
        separate_site.wait_for_record(status="ok")
        history_response = urllib3.request(
            "GET",
            separate_site.url + "api/history?place=hall",
            timeout=120,
            headers={"Authorization": f"Bearer {TOKEN}"},
        )
        assert history_response.json()["points"][0]["peak"] == 12  # This site has no history, so the buffer answers.


def test_record_stream_has_no_gaps_and_limits_clients(site):
    def can_open_stream():
        with site.send_request("api/records", preload_content=False) as response:
            return response.status == 200

    site.apply_settings()
    with ExitStack() as stack:
        streams = [
            stack.enter_context(site.send_request("api/records", preload_content=False))
            for _ in range(monitoring.MAX_RECORD_STREAMS)
        ]
        assert site.send_request("api/records").status == 429
        lines = []
        for chunk in streams[0].read_chunked():
            lines += [json.loads(line) for line in chunk.splitlines()]
            if len(lines) > 3:
                break
    start_index = site.records.index(lines[0])
    assert lines == site.records[start_index : start_index + len(lines)]
    wait_until(can_open_stream)


def test_history_csv_filters_by_time_and_escapes_formulas(site):
    site.apply_settings(groups={"=1+1": ["hall"]})
    since = site.wait_for_next_record(status="ok")["time"]

    def read_rows():
        text = site.send_request("api/history.csv", fields={"since": since}).data.decode("utf-8-sig")
        return list(csv.DictReader(io.StringIO(text)))

    rows = wait_until(read_rows)
    assert {row["place"] for row in rows} == {"hall", "'=1+1"}
    assert min(row["time"] for row in rows) >= since


@pytest.mark.parametrize(
    "path",
    [
        "history",
        "history?place=a&seconds=x",
        "events?since=May",
        "events?limit=0",
        "history.csv?since=9999-12-31",
        "picture",
    ],
)
def test_invalid_query_returns_cause_and_remedy(site, path):
    response = site.send_request(f"api/{path}")
    assert response.status == 400 and "; " in response.json()["error"]


def test_count_route_matches_python_api(site, png_image):
    body = site.send_request("api/count", "POST", body=png_image).json()
    with Counter(on_cpu=True, threads=1) as counter:
        result = counter.count(cv2.imdecode(np.frombuffer(png_image, np.uint8), cv2.IMREAD_COLOR))
    assert body["count"] == pytest.approx(result.count, abs=0.01)
    assert body["heads"] == result.heads
    assert body["interval"] == result.interval


def test_count_route_returns_calibrated_interval(site, png_image, monkeypatch):
    result = Result(
        12, np.full((8, 8), 12 / 64, np.float32), (8, 8), (64, 64), interval_calibration=create_calibration()
    )
    monkeypatch.setattr(Counter, "count", lambda *_: result)
    assert site.send_request("api/count", "POST", body=png_image).json()["interval"] == [6, 25]


def test_count_route_enforces_limits_without_blocking_cameras(site, png_image, monkeypatch):
    def post_image(body=png_image):
        statuses.append(site.send_request("api/count", "POST", body=body).status)

    site.apply_settings()
    statuses = []
    unblock_event = threading.Event()
    monkeypatch.setattr(count, "MAX_IMAGE_PIXELS", 1000)
    for body in (b"text", png_image, bytes(count.MAX_IMAGE_BYTES + 1)):
        post_image(body)
    assert statuses == [400, 413, 413]
    statuses.clear()
    monkeypatch.setattr(count.CountRoutes, "_count_image", lambda *_: unblock_event.wait(120) and {})
    clients = [threading.Thread(target=post_image) for _ in range(count.MAX_CONCURRENT_IMAGES + 1)]
    for client in clients:
        client.start()
    wait_until(lambda: statuses == [429])
    site.wait_for_next_record(status="ok", count=12)
    unblock_event.set()
    wait_until(lambda: statuses == [429] + [200] * count.MAX_CONCURRENT_IMAGES)


def test_rate_limiter_reports_retry_delay():
    limiter = RateLimiter(2, "images")
    limiter.admit_request()
    limiter.admit_request()
    with pytest.raises(HttpError) as raised:
        limiter.admit_request()
    assert raised.value.status == 429
    assert 0 < raised.value.retry_after_s <= 60


@pytest.mark.parametrize(
    "values",
    [
        *(
            {"source": text}
            for text in ("demo.mp4", "site.yaml", "file:///clip.mp4", "/dev/video0/../clip.mp4", "${SOURCE}")
        ),
        {"source": "http://u:${CAMERA_PASSWORD}@CAMERA_ADDRESS/"},
        {"source": "http://CAMERA_ADDRESS/", "model": "site.yaml"},
        {"password": "alone"},
        {},
    ],
)
def test_invalid_camera_source_is_rejected(site, values):
    values = {key: text.replace("CAMERA_ADDRESS", site.camera.address) for key, text in values.items()}
    original_content = site.path.read_bytes()
    response = site.send_edits({"kind": "camera", "name": "new", "values": values})
    assert (response.status, response.json()["edit"], site.path.read_bytes()) == (400, 0, original_content)


def test_password_is_redacted_stored_literally_and_not_sent_to_new_host(site):
    site.apply_settings()
    password = PASSWORD + "${HOME}"
    with (
        FakeHttpCamera(login=f"viewer:{password}", fps=4) as first_camera,
        FakeHttpCamera(login="other:x") as second_camera,
    ):
        values = {"source": first_camera.url, "user": "viewer", "password": password}
        assert site.send_edits({"kind": "camera", "name": "door", "values": values}).status == 200
        site.wait_for_next_record(camera="door", status="ok")
        secrets_path = site.directory / "site.secrets.env"
        assert secrets_path.stat().st_mode & 0o777 == 0o600
        assert password in secrets_path.read_text() and "s3cr" not in site.path.read_text()
        assert not any(b"s3cr" in site.send_request(f"api/{path}").data for path in ("settings", "state", "events"))
        assert (
            site.send_edits(
                {"kind": "camera", "was": "door", "name": "door", "values": {"source": second_camera.url}}
            ).status
            == 200
        )
        wait_until(lambda: second_camera.request_count)
        assert not second_camera.failed_login_count and "s3cr" not in secrets_path.read_text()


@pytest.mark.parametrize(
    "address",
    [
        "rtsp://viewer:s3cr%40t$@192.0.2.11:554/a@b",
        "rtsp://s3cret@192.0.2.11",
        "rtsp://192.0.2.11/user=admin&password=s3cret&channel=1.sdp",
        "srt://192.0.2.11:9000?passphrase=s3cret",
        "https://viewer:s3cret@192.0.2.11/video?token=s3cret%20x",
    ],
)
def test_secrets_in_typed_address_are_saved_outside_site_file(tmp_path, address):
    path = tmp_path / "site.yaml"
    changes = {("cameras", "door"): {"source": build_camera_source(address)}}
    save_changes(path, b"cameras:\n", changes, apply_site=lambda site: None)
    assert "s3cr" not in path.read_text()
    assert resolve_source(load_site(path).cameras["door"].source).target == parse_source(address).target


def test_failed_change_restores_site_file_and_secrets(tmp_path):
    def reject_site(site):
        raise UserError("the port is in use")

    path = tmp_path / "site.yaml"
    changes = {("cameras", "door"): {"source": build_camera_source("rtsp://192.0.2.11/1", "viewer", PASSWORD)}}
    with pytest.raises(UserError, match="in use"):
        save_changes(path, b"cameras:\n", changes, reject_site)
    assert (path.read_bytes(), read_site_secrets(path)) == (b"cameras:\n", {})


@pytest.mark.parametrize("encoding", ["gzip", "br"])
def test_false_content_encoding_returns_json_error(site, encoding):
    response = site.send_request("api/count", "POST", body=b"plain", headers={"Content-Encoding": encoding})
    assert response.status == 415 and "send the body uncompressed" in response.json()["error"]


@pytest.mark.parametrize(
    ("values", "expected_text"),
    [
        ({"watch": "hall", "measure": "speed_m_s"}, '"Speed, waiting and jams"'),
        ({"watch": "hall/door", "measure": "count"}, 'no measure "People"; set measure to "In a minute" or "Out a'),
        ({"watch": "hall", "measure": "density"}, '"People per m²" needs the area'),
    ],
)
def test_settings_error_uses_labels_of_page(values, expected_text):
    content = b"cameras: {hall: {source: demo, lines: {door: {points: [[0, 0], [1, 1]]}}}}"
    with pytest.raises(SettingsError) as raised:
        apply_changes(content, {("alarms", "busy"): values | {"above": 1}})
    message = format_settings_error(raised.value)
    assert expected_text in message and "_" not in message


def test_camera_rename_and_removal_update_dependents(site, monkeypatch):
    monkeypatch.setattr(counter_pool, "load_counter", lambda key: BlockCounter())
    model_path = site.directory / "uploaded-models" / "own.onnx"
    write_atomically(model_path, b"")
    yard = {"source": site.camera.url, "lines": {"gate": {"points": [[0.2, 0.2], [0.2, 0.9]]}}}
    yard["model"] = "uploaded-models/own.onnx"
    dependents = {
        "occupancy": {"inside": {"lines": ["yard/gate"]}},
        "alarms": {"full": {"watch": "inside", "above": 5}},
    }
    site.apply_settings(cameras={"yard": yard}, groups={"all": ["hall", "yard"]}, **dependents)
    assert site.send_edits({"kind": "camera", "was": "yard", "name": "hall"}).json()["field"] == "name"
    assert site.send_edits({"kind": "camera", "was": "yard", "name": "court"}).status == 200
    assert site.saved_config.occupancy["inside"].lines == ["court/gate"] and model_path.exists()
    assert len(site.send_edits({"kind": "camera", "was": "court"}).json()["uses"]) == 3
    assert site.send_edits({"kind": "camera", "was": "court"}, with_uses=True).status == 200
    assert (site.saved_config.groups, site.saved_config.occupancy, site.saved_config.alarms) == (
        {"all": ["hall"]},
        {},
        {},
    )
    assert not model_path.exists()
    assert "needs a camera" in site.send_edits({"kind": "camera", "was": "hall"}, with_uses=True).json()["error"]


def test_line_that_counts_nothing_degrades_health_and_is_listed_as_problem(site, monkeypatch):
    site.apply_settings()
    monkeypatch.setattr(SiteSnapshot, "get_line_errors", lambda _: {"hall/door": "the frame rate is too low"})
    response = site.send_request("health")
    assert (response.status, response.json()["lines"]) == (503, {"hall/door": "the frame rate is too low"})
    assert site.send_request("api/state").json()["problems"] == ["Line hall/door: the frame rate is too low"]
