"""Tests of the webhook output against a local HTTP server."""

import json
import os
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from runtime import UserError
from runtime.config.outputs import WebhookConfig
from runtime.outputs import webhook as webhook_module
from tests.support.cameras import FakeHttpCamera
from tests.support.processes import wait_until
from tests.support.sites import RunningSite, write_site

ALARMS = {"full": {"watch": "hall", "above": 5, "hold_s": 0}}


@pytest.fixture
def webhook_server():
    """Yield a server that responds with its `status`, or not at all if that is None, and logs accepted events."""

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            event, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), server.status
            status = server.status_by_state.get(event["state"], status)
            if status == 200:
                server.received.append((self.path, self.headers["X-Key"], self.headers["Authorization"], event))
            if status:
                self.send_response(status)
                self.end_headers()

        def do_CONNECT(self):
            server.tunnel_requests.append((self.path, self.headers["Proxy-Authorization"]))
            self.send_error(502)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        server.status, server.status_by_state, server.received = None, {}, []
        server.tunnel_requests = []
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


def get_alarm_states(webhook_server):
    return [event["state"] for *_, event in webhook_server.received if event["kind"] == "alarm"]


def write_webhook_site(webhook_server, directory, camera, **extra_settings):
    cameras = {"hall": {"source": camera.url, "stale_after_s": 1}}
    outputs = {"webhook": {"url": f"http://127.0.0.1:{webhook_server.server_port}/"} | extra_settings}
    return write_site(directory, cameras=cameras, alarms=ALARMS, outputs=outputs)


@pytest.mark.parametrize("status", [400, 500])
def test_rejected_event_is_quarantined_and_later_events_are_delivered(tmp_path, webhook_server, monkeypatch, status):
    monkeypatch.setattr(webhook_module, "_RETRY_TIMEOUT_S", 0.5)
    webhook_server.status, webhook_server.status_by_state = 200, {"raised": status}
    with (
        FakeHttpCamera(people=9, fps=5) as camera,
        RunningSite(write_webhook_site(webhook_server, tmp_path, camera)) as site,
    ):
        site.wait_for_record(alarms=["full"])
        camera.people = 1
        (rejection_event,) = wait_until(lambda: site.get_events(state="set aside"))
        output = site.get_output("webhook")
        wait_until(lambda: get_alarm_states(webhook_server) and not output.error_message and not output.backlog)
    assert get_alarm_states(webhook_server) == ["cleared"]
    assert site.get_events(state="raised")[0]["id"] in rejection_event["reason"]


def test_unknown_and_known_events_are_delivered_across_restart(tmp_path, webhook_server):
    webhook_server.status = 200
    with FakeHttpCamera(people=9, fps=5) as camera:
        with RunningSite(write_webhook_site(webhook_server, tmp_path, camera)) as site:
            site.wait_for_record(alarms=["full"])
            camera.mode = "dead"
            wait_until(lambda: "unknown" in get_alarm_states(webhook_server))
        camera.mode = "live"
        with RunningSite(write_webhook_site(webhook_server, tmp_path, camera)):
            wait_until(lambda: "known" in get_alarm_states(webhook_server))
    assert get_alarm_states(webhook_server) == ["raised", "unknown", "known"]
    assert [event["state"] for *_, event in webhook_server.received if event["kind"] == "camera"] == ["down", "up"]


def test_undelivered_events_survive_settings_change(tmp_path, webhook_server):
    with (
        FakeHttpCamera(people=9, fps=5) as camera,
        RunningSite(write_webhook_site(webhook_server, tmp_path, camera)) as site,
    ):
        wait_until(lambda: (output := site.get_output("webhook")).error_message and output.backlog)
        write_webhook_site(webhook_server, tmp_path, camera, headers={"X-Key": "new"})
        wait_until(
            lambda: "X-Key" in site.get_output("webhook")._headers and not site.get_output("webhook")._predecessor
        )
        webhook_server.status = 200
        wait_until(lambda: get_alarm_states(webhook_server) == ["raised"])


def test_events_are_retried_in_order_and_url_is_not_logged(tmp_path, webhook_server, caplog, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    webhook = {"url": f"http://u:p@ss@127.0.0.1:{webhook_server.server_port}/${{KEY}}", "headers": {"X-Key": "${KEY}"}}
    with FakeHttpCamera(people=9) as camera:
        cameras = {"hall": {"source": camera.url}}
        with RunningSite(write_site(tmp_path, cameras=cameras, alarms=ALARMS, outputs={"webhook": webhook})) as site:
            wait_until(lambda: "no response" in caplog.text)
            webhook_server.status, camera.people = 500, 1
            wait_until(lambda: "answered 500" in caplog.text)
            webhook_server.status = 200
            wait_until(lambda: "cleared" in get_alarm_states(webhook_server))
    alarm_events = site.get_events(kind="alarm")
    assert [request for request in webhook_server.received if request[-1]["kind"] == "alarm"] == [
        ("/hunter2", "hunter2", "Basic dTpwQHNz", event) for event in alarm_events
    ]
    assert [(event["state"], event["device"], event["value"]) for event in alarm_events] == [
        ("raised", "board", 9),
        ("cleared", "board", 1),
    ]
    assert "hunter2" not in caplog.text


def test_raised_alarm_survives_restart_with_obscured_camera(tmp_path):
    with FakeHttpCamera(people=9) as camera:
        path = write_site(tmp_path, cameras={"hall": {"source": camera.url}}, alarms=ALARMS)
        with RunningSite(path) as site:
            site.wait_for_record(alarms=["full"])
        camera.mode = "blank"
        with RunningSite(path) as site:
            assert site.wait_for_record(status="obscured")["alarms"] == ["full"]
            camera.mode, camera.people = "live", 1
            assert site.wait_for_record(alarms=[])["events"][-1]["state"] == "cleared"


def test_proxy_variables_are_obeyed(webhook_server, monkeypatch):
    def post_event(url):
        with closing(webhook_module.WebhookSender(WebhookConfig(url=url))) as sender:
            sender.write_batch([{"id": "1", "state": "raised"}])

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    webhook_server.status = 200
    address = f"127.0.0.1:{webhook_server.server_port}"  # The server is both the proxy and the destination.
    monkeypatch.setenv("HTTPS_PROXY", f"http://u:p@{address}")
    with pytest.raises(UserError, match="HTTPS_PROXY"):
        post_event(f"https://{address}/hook")
    assert webhook_server.tunnel_requests == [(address, "Basic dTpw")]
    monkeypatch.setenv("HTTP_PROXY", address)
    post_event(f"http://{address}/proxied")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    post_event(f"http://{address}/direct")
    assert [path for path, *_ in webhook_server.received] == [f"http://{address}/proxied", "/direct"]
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.setenv("HTTP_PROXY", f"ftp://{address}")
    with pytest.raises(UserError, match="not a supported proxy URL"):
        post_event(f"http://{address}/hook")
