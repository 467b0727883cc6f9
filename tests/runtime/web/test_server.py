"""Tests of the HTTP server's metrics, health check, authorization and connection limits."""

import json
import select
import socket
import subprocess
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import pytest
import urllib3
import yaml
from prometheus_client.parser import text_string_to_metric_families

import configs
from runtime.common import jetson_info
from runtime.common.errors import UserError
from runtime.web import connections
from runtime.web import preview as preview_module
from tests.support.cameras import FakeHttpCamera
from tests.support.processes import require_program, wait_until
from tests.support.sites import LEFT_ZONE, RunningSite, write_site

CAMERA_NAME = 'hall "é" \\ <b>'
TOKEN = "0123456789abcdef"
PROTECTED_PATHS = [
    "api/state",
    "api/picture?camera=x",
    "api/history?seconds=1",
    "api/events",
    "api/settings",
    "metrics",
    "health",
]
ADD_ZONE_REQUEST = {"edits": [{"kind": "zone", "camera": CAMERA_NAME, "name": "b", "values": LEFT_ZONE}]}


@pytest.fixture
def camera():
    with FakeHttpCamera(people=12) as camera:
        yield camera


def create_running_site(directory, camera, **outputs):
    cameras = {CAMERA_NAME: {"source": camera.url, "zones": {"left": LEFT_ZONE}, "area_m2": 6}}
    alarms = {"full": {"watch": "all", "above": 5, "hold_s": 0}}
    return RunningSite(
        write_site(directory, cameras=cameras, groups={"all": [CAMERA_NAME]}, alarms=alarms, outputs=outputs)
    )


def send_request(site, path, method="GET", **options):
    return urllib3.request(method, site.url + path, retries=False, timeout=20, **options)


def test_metrics_and_health_reflect_camera_status_and_pass_promtool(tmp_path, camera, monkeypatch):
    def scrape_metrics():
        text = send_request(site, "metrics").data.decode()
        subprocess.run([require_program("promtool"), "check", "metrics"], input=text.encode(), check=True)
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        assert all(sample.labels["device"] == "board" for sample in samples if sample.name.startswith("l2hcount"))
        return {
            (
                sample.name.removeprefix("l2hcount_"),
                sample.labels.get("place") or sample.labels.get("sensor"),
            ): sample.value
            for sample in samples
        }

    monkeypatch.setattr(
        jetson_info, "read_sensors", lambda: {"temperature_celsius": {"gpu": 51.5}, "power_watts": {"in": 7}}
    )
    with create_running_site(tmp_path, camera, metrics={"port": 0}) as site:
        site.wait_for_record(status="ok")
        expected = {
            ("people", CAMERA_NAME): 12,
            ("people", f"{CAMERA_NAME}/left"): 10,
            ("people_per_square_meter", "all"): 2,
        }
        expected |= {("board_temperature_celsius", "gpu"): 51.5, ("board_power_watts", "in"): 7}
        assert expected.items() <= scrape_metrics().items()
        metrics_text = send_request(site, "metrics").data.decode()
        assert f'l2hcount_release_info{{device="board",release="{version("l2hcount")}"}} 1' in metrics_text
        assert 'digest="bbbbbbbbbbbb",model="blocks.onnx"} 1' in metrics_text
        assert (send_request(site, "health").status, send_request(site, "api/state").status) == (200, 404)
        camera.mode = "blank"
        site.wait_for_next_record(status="obscured")
        obscured_metrics = scrape_metrics()
        health = send_request(site, "health")
    assert not [key for key in obscured_metrics if key[0].startswith("people")]
    assert (obscured_metrics["place_up", "all"], obscured_metrics["alarm_raised", "all"]) == (0, 1)
    assert (health.status, health.json()["cameras"]) == (503, {CAMERA_NAME: "obscured"})


def test_example_prometheus_rules_sum_counts_across_devices(tmp_path):
    config_directory = Path(configs.__file__).parent / "monitoring"
    subprocess.run([require_program("promtool"), "check", "config", config_directory / "prometheus.yaml"], check=True)
    series = {
        f'l2hcount_people_smoothed{{device="{device}",place="p",kind="group"}}': count
        for device, count in (("a", 30), ("b", 12))
    }
    series |= {'l2hcount_people_smoothed{device="a",place="cam",kind="camera"}': 30}
    series |= {'l2hcount_place_up{place="p",kind="group"}': 1}
    series |= {f'up{{job="l2hcount",instance="{name}"}}': up for name, up in (("a", 1), ("b", 1), ("c", 0))}
    checks = [
        {"expr": rule, "eval_time": "10s", "exp_samples": [{"labels": f'{rule}{{place="p"}}', "value": value}]}
        for rule, value in (("place:l2hcount_people:sum", 42), ("place:l2hcount_complete:min", 0))
    ]
    inputs = [{"series": name, "values": f"{value}x2"} for name, value in series.items()]
    rule_test = {"interval": "5s", "input_series": inputs, "promql_expr_test": checks}
    (tmp_path / "t.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(config_directory / "rules.yaml")], "tests": [rule_test]})
    )
    subprocess.run([require_program("promtool"), "test", "rules", tmp_path / "t.yaml"], check=True)


def test_server_without_token_accepts_only_same_origin_loopback_requests(tmp_path, camera):
    cross_origin_headers = [
        {"Host": "other.example"},
        {"Origin": "http://other.example"},
        {"Sec-Fetch-Site": "same-site"},
    ]
    with create_running_site(tmp_path, camera, web={"port": 0}) as site:
        assert site.url.startswith("http://127.0.0.1:")
        original_content = (tmp_path / "site.yaml").read_bytes()
        for headers in cross_origin_headers:
            assert {send_request(site, path, headers=headers).status for path in PROTECTED_PATHS} == {403}
            assert send_request(site, "api/settings", "PATCH", json=ADD_ZONE_REQUEST, headers=headers).status == 403
        assert (tmp_path / "site.yaml").read_bytes() == original_content
        assert "frame-ancestors 'none'" in send_request(site, "").headers["Content-Security-Policy"]
        assert send_request(site, "api/settings", "PATCH", json=ADD_ZONE_REQUEST).status == 200
        site.wait_for_next_record(zones={"left": 10, "b": 10})


def test_token_is_required_for_all_but_static_files(tmp_path, camera, monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    with create_running_site(tmp_path, camera, web={"port": 0, "token": "${TOKEN}"}) as site:
        for headers in ({}, {"Authorization": "Bearer é"}):
            assert {send_request(site, path, headers=headers).status for path in PROTECTED_PATHS} == {401}
            assert send_request(site, "api/settings", "PATCH", json=ADD_ZONE_REQUEST, headers=headers).status == 401
        assert send_request(site, "").status == 200
        state = send_request(site, "api/state", headers={"Authorization": f"Bearer {TOKEN}", "Host": "board.lan"})
        assert state.status == 200 and camera.address not in json.dumps(state.json())
    monkeypatch.setenv("TOKEN", "short")
    with pytest.raises(UserError, match="16 or more"):
        create_running_site(tmp_path, camera, web={"port": 0, "token": "${TOKEN}"})


@pytest.mark.parametrize("include_frames", [True, False])
def test_preview_is_encoded_on_demand_and_respects_pictures_setting(tmp_path, camera, monkeypatch, include_frames):
    def record_and_encode(*arguments):
        calls.append(arguments)
        return encode_preview(*arguments)

    calls = []
    encode_preview = preview_module.encode_preview
    monkeypatch.setattr(preview_module, "encode_preview", record_and_encode)
    with create_running_site(tmp_path, camera, web={"port": 0, "pictures": include_frames}) as site:
        site.wait_for_record(frame=3)
        assert not calls
        preview = send_request(site, "api/picture", fields={"camera": CAMERA_NAME, "width": 100}).json()
        assert send_request(site, "api/picture", fields={"camera": CAMERA_NAME, "width": 0}).status == 400
    assert preview["size"][0] == 128
    assert ("jpeg" in preview, "heat" in preview, len(calls)) == (include_frames, True, 1)


def test_occupied_port_is_rejected_at_startup(tmp_path, camera):
    with (
        socket.create_server(("127.0.0.1", 0)) as occupied_socket,
        pytest.raises(UserError, match="choose another port"),
    ):
        create_running_site(tmp_path, camera, web={"port": occupied_socket.getsockname()[1]})


def test_incomplete_requests_are_limited_and_time_out(tmp_path, camera, monkeypatch, caplog):
    def count_open_connections():
        return len(clients) - len(select.select(clients, [], [], 0)[0])

    incomplete_requests = (
        b"GET /health HTTP/1.1\r\n",
        b"PATCH /api/settings HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{",
    )
    with create_running_site(tmp_path, camera, web={"port": 0}) as site, ExitStack() as stack:
        address = ("127.0.0.1", urllib3.util.parse_url(site.url).port)
        clients = []
        monkeypatch.setattr(connections, "REQUEST_TIMEOUT_S", 1000)
        for index in range(250):
            clients.append(stack.enter_context(socket.create_connection(address)))
            clients[-1].sendall(incomplete_requests[index % 2])
        assert send_request(site, "api/state").status == 200
        wait_until(lambda: count_open_connections() <= connections.MAX_CONNECTIONS)
        monkeypatch.setattr(connections, "REQUEST_TIMEOUT_S", 0.2)
        clients = [stack.enter_context(socket.create_connection(address))]
        wait_until(lambda: not count_open_connections())
    assert "Traceback" not in caplog.text
