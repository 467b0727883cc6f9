"""Tests of notifications against an HTTP receiver and an SMTP server on loopback."""

import base64
import json
import logging
import socket
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
import requests

from runtime import UserError
from runtime.doctor import SystemChecker
from runtime.outputs import apprise_sender, notification_output, notification_policy
from runtime.outputs.apprise_sender import AppriseSender, DeliveryError
from runtime.outputs.background_writer import stop_writers
from runtime.outputs.manager import OutputManager
from runtime.outputs.notification_text import Message
from runtime.outputs.notify import check_targets, send_test_message
from runtime.state.health import HealthReport
from runtime.state.snapshot import SnapshotProvider
from tests.support.cameras import FakeHttpCamera
from tests.support.notification_receivers import URL_SECRET, run_http_receiver, run_smtp_server
from tests.support.processes import wait_until
from tests.support.sites import RunningSite, SiteStateDriver, create_site_config, write_site

FULL_ALARM = {"watch": "hall", "above": 5, "hold_s": 0}
MARKUP_NAME = "<b>x</b> [a](b.example) *y* @everyone <!channel> é"


@pytest.fixture(autouse=True)
def _remove_delivery_delays(monkeypatch):
    monkeypatch.setattr(notification_policy, "MIN_DELIVERY_INTERVAL_S", 0)
    monkeypatch.setattr(notification_output, "_MIN_REJECTION_DELAY_S", 0)
    monkeypatch.setattr(notification_output.NotificationOutput, "poll_interval_s", 0.01)


@pytest.fixture
def receiver():
    with run_http_receiver() as server:
        yield server


@pytest.fixture
def smtp_server():
    with run_smtp_server() as server:
        yield server


class NotifyingSite(SiteStateDriver):
    """A site's state and its outputs, whose messages are delivered in the test's thread unless `manager` is started."""

    def __init__(self, targets, **values):
        super().__init__(**{"alarms": {"full": FULL_ALARM}, "outputs": {"notify": targets}} | values)
        self.provider = SnapshotProvider(self.state.create_snapshot())
        self.manager = OutputManager(Path(), self.provider)
        self.manager.prepare_settings(self.state.site)()

    def publish_state(self):
        while self.events:
            self.manager.enqueue_event(self.events.pop(0))
        self.provider.snapshot = self.state.create_snapshot()
        self.provider.heartbeat_s = time.monotonic() + 60

    def deliver_messages(self):
        self.publish_state()
        for output in self.manager.outputs:
            output._try_write()

    def set_count(self, count):
        self.submit_count("hall", count, time.monotonic())
        self.deliver_messages()

    def reload_settings(self, **values):
        self.manager.prepare_settings(create_site_config(**self.values | values))()
        self.update_settings(**values)
        self.publish_state()


def list_titles(receiver):
    return [message["title"] for message in receiver.messages]


def test_site_repeats_until_acknowledged_across_outage_and_restart(tmp_path, receiver, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(notification_policy, "LATE_AFTER_S", 0.1)
    (tmp_path / "site.secrets.env").write_text(f"DUTY_URL={receiver.url}\n")
    receiver.status = 503
    with FakeHttpCamera(people=9, fps=10) as camera:
        path = write_site(
            tmp_path,
            time_zone="Asia/Tokyo",
            state_dir="state",
            cameras={"hall": {"source": camera.url}},
            alarms={"full": FULL_ALARM},
            outputs={"notify": {"duty": {"url": "${DUTY_URL}", "repeat_s": 1}}},
        )
        with RunningSite(path) as site:
            wait_until(lambda: "503" in HealthReport.from_snapshot(site.runner.latest()).outputs.get("notify/duty", ""))
            health = HealthReport.from_snapshot(site.runner.latest())
        state_text = "".join(file.read_text() for file in (tmp_path / "state").rglob("*.json"))
        receiver.status = 200
        with RunningSite(path) as site:
            wait_until(lambda: len(receiver.messages) == 2)
            site.runner.acknowledge_alarm("full", "page")
            wait_until(lambda: "acknowledged" in list_titles(receiver)[-1])
            camera.people = 1
            wait_until(lambda: "cleared" in list_titles(receiver)[-1])
    assert [title.removesuffix(" (late)") for title in list_titles(receiver)] == [
        f"board: alarm full is {state}" for state in ("raised", "still raised", "acknowledged", "cleared")
    ]
    assert receiver.messages[0]["message"].startswith("This message is late")
    for message in receiver.messages[:2]:
        assert all(text in message["message"] for text in ("board", "hall has 9 people (limit 5)", "JST"))
    assert health.status == "degraded"
    assert "notify/duty" in state_text
    assert URL_SECRET not in f"{caplog.text}{health}{state_text}{site.records}"


def test_each_target_gets_only_what_it_selects(receiver):
    targets = {
        "default": {},
        "packed": {"alarms": ["packed"]},
        "technician": {"alarms": [], "events": ["camera", "audit"]},
    }
    targets = {name: target | {"url": f"{receiver.url}?:target={name}"} for name, target in targets.items()}
    site = NotifyingSite(targets, alarms={"full": FULL_ALARM, "packed": FULL_ALARM | {"above": 20}})
    site.set_count(9)
    site.set_count(30)
    for offset_s in (1, 4):
        site.submit_count("hall", None, time.monotonic() + offset_s)
    site.deliver_messages()
    site.state.record_action("view accepted", "the view of hall was accepted", "page")
    site.deliver_messages()
    assert [(message["target"], message["title"]) for message in receiver.messages] == [
        ("default", "board: alarm full is raised"),
        ("default", "board: alarm packed is raised"),
        ("packed", "board: alarm packed is raised"),
        ("technician", "board: camera hall is down"),
        ("technician", "board: settings or state changed"),
    ]
    assert "the view of hall was accepted" in receiver.messages[-1]["message"]
    assert not any(message["attachments"] for message in receiver.messages)


def test_raised_alarm_that_cannot_be_evaluated_is_reported_as_still_raised(receiver, monkeypatch):
    monkeypatch.setattr(notification_policy, "UNKNOWN_DELAY_S", 0)
    site = NotifyingSite({"duty": {"url": receiver.url}})
    site.set_count(9)
    for count, offsets_s in ((None, (1, 4)), (9, (5, 8))):
        for offset_s in offsets_s:
            site.submit_count("hall", count, time.monotonic() + offset_s)
        site.deliver_messages()
    _, unknown, known = (message["message"] for message in receiver.messages)
    assert "cannot be evaluated" in unknown and "still raised" in unknown
    assert "can be evaluated again, and is raised. hall has 9 people" in known


def test_raised_alarm_follows_changes_of_targets_and_of_its_name(receiver):
    def create_outputs(label, alarm, **settings):
        return {"notify": {"duty": {"url": f"{receiver.url}?:target={label}", "alarms": alarm} | settings}}

    site = NotifyingSite({})
    site.manager.start()
    site.set_count(9)
    site.reload_settings(outputs=create_outputs("added", ["full"]))
    wait_until(lambda: len(receiver.messages) == 1)
    site.reload_settings(outputs=create_outputs("changed", ["full"]))
    wait_until(lambda: len(receiver.messages) == 2)
    site.reload_settings(outputs=create_outputs("changed", ["crowded"], repeat_s=900), alarms={"crowded": FULL_ALARM})
    wait_until(lambda: "alarm/crowded" in site.manager.outputs[0].get_undelivered_items()[0]["policy"]["subjects"])
    site.reload_settings(outputs=create_outputs("changed", []), alarms={})
    stop_writers(site.manager.outputs, lambda: False)
    assert [(message["target"], message["title"]) for message in receiver.messages] == [
        ("added", "board: alarm full is raised"),
        ("changed", "board: alarm full is raised"),
        ("changed", "board: alarm crowded is removed"),
    ]
    assert "hall has 9 people (limit 5)" in receiver.messages[0]["message"]


def test_restart_repeats_a_delivered_alarm_only_for_a_new_url(receiver):
    site = NotifyingSite({"duty": {"url": receiver.url}})
    site.set_count(9)
    saved_items = json.loads(json.dumps(site.manager.outputs[0].get_undelivered_items()))
    for url, items, expected_count in (
        (receiver.url, saved_items, 1),
        (f"{receiver.url}/new", saved_items, 2),
        (receiver.url, [{"policy": "corrupt"}], 3),
    ):
        site = NotifyingSite({"duty": {"url": url}})
        site.submit_count("hall", 9, time.monotonic())
        site.events.clear()
        site.manager.outputs[0].restore_backlog(items)
        site.deliver_messages()
        assert len(receiver.messages) == expected_count
    assert site.manager.outputs[0].quarantine_messages


def test_hanging_target_delays_no_other_and_is_reported(receiver, monkeypatch):
    with run_http_receiver() as hanging_receiver:
        hanging_receiver.responding.clear()
        site = NotifyingSite({"hanging": {"url": hanging_receiver.url}, "duty": {"url": receiver.url}})
        site.manager.start()
        site.submit_count("hall", 9, time.monotonic())
        site.publish_state()
        wait_until(lambda: receiver.messages and hanging_receiver.request_count)
        monkeypatch.setattr(apprise_sender, "_SEND_TIMEOUT_S", 0.05)
        with pytest.raises(UserError, match="no result within"):
            send_test_message(site.manager.outputs, "hanging")
        monkeypatch.undo()
        assert hanging_receiver.request_count == 1
        hanging_receiver.responding.set()
        stop_writers(site.manager.outputs, lambda: False)


def test_rejected_message_backs_off_but_a_new_alarm_is_attempted(receiver, monkeypatch):
    monkeypatch.setattr(notification_output, "_MIN_REJECTION_DELAY_S", 100)
    receiver.status = 429
    alarms = {"full": FULL_ALARM, "packed": FULL_ALARM | {"above": 20}}
    site = NotifyingSite({"duty": {"url": receiver.url}}, alarms=alarms)
    for count in (9, 1, 9, 1, 9, 9):
        site.set_count(count)
    assert receiver.request_count == 2
    assert not site.manager.report_losses(backlog_is_persisted=False)
    receiver.status = 200
    site.set_count(30)
    assert list_titles(receiver) == ["board: alarm full is raised, and 1 more"]
    assert site.manager.get_statuses()["notify/duty"].error_message is None


def test_alarm_is_reported_again_after_a_recovery_that_may_have_arrived(receiver):
    site = NotifyingSite({"duty": {"url": receiver.url}})
    for status, count in ((200, 9), (504, 1), (200, 9), (200, 9)):
        receiver.status = status
        site.set_count(count)
    assert list_titles(receiver) == ["board: alarm full is raised"] * 2


def test_recording_is_marked_as_not_live_and_never_repeats(receiver):
    site = NotifyingSite({"duty": {"url": receiver.url}}, cameras={"hall": {"source": "demo"}})
    site.set_count(9)
    (message,) = receiver.messages
    assert (message["title"], message["type"]) == ("board: event in a recording", "info")
    assert message["message"].startswith("In a recording, not live: board: alarm full is raised")
    assert not site.manager.outputs[0].get_undelivered_items()[0]["policy"]["subjects"]


@pytest.mark.parametrize("rejects_images", [False, True])
def test_snapshot_is_blurred_and_never_blocks_the_alarm(receiver, rejects_images):
    receiver.rejects_images = rejects_images
    site = NotifyingSite({"duty": {"url": receiver.url, "snapshot": True}})
    site.submit_count("hall", 9, time.monotonic())
    captured_frame = site.state.create_snapshot().cameras["hall"].preview_frame.captured_frame
    object.__setattr__(captured_frame, "frame", np.random.default_rng(0).integers(0, 256, (540, 960, 3), np.uint8))
    site.deliver_messages()
    site.deliver_messages()
    (message,) = receiver.messages
    if rejects_images:
        assert message["message"].endswith("The snapshot could not be sent.")
    else:
        (attachment,) = message["attachments"]
        image = cv2.imdecode(np.frombuffer(base64.b64decode(attachment["base64"]), np.uint8), cv2.IMREAD_COLOR)
        assert image.shape == (540, 960, 3)
        assert image.std() < captured_frame.frame.std() / 10


@pytest.mark.parametrize("url_suffix", ["", "&format=html"])
def test_mail_has_a_snapshot_and_keeps_names_as_text(smtp_server, url_suffix):
    target = {"url": smtp_server.url + url_suffix, "snapshot": True}
    site = NotifyingSite({"duty": target}, alarms={MARKUP_NAME: FULL_ALARM}, device="x\u2028Bcc: a@example.org")
    site.set_count(9)
    (mail,) = smtp_server.messages
    assert (mail["To"], mail["Bcc"]) == ("duty@example.org", None)
    assert mail["Subject"].endswith("é is raised")
    assert [part.get_content_type() for part in mail.iter_attachments()] == ["image/jpeg"]
    expected_text = "&lt;b&gt;x&lt;/b&gt;" if url_suffix else "<b>x</b>"
    assert expected_text in mail.get_body(("html", "plain")).get_content()


def test_rejected_recipient_is_reported_without_repeating_the_mail_for_the_others(smtp_server):
    site = NotifyingSite({"duty": {"url": smtp_server.url + ",nobody@example.org"}})
    for _ in range(3):
        site.set_count(9)
    assert len(smtp_server.messages) == 1
    assert "only partly delivered: the service answered 550" in site.manager.get_statuses()["notify/duty"].error_message


@pytest.mark.parametrize(
    "url",
    [
        "discord://123456789/abcdefgh",
        "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ",
        "tgram://123456789:abcdefg_hijklmnop/12345",
        "mmost://chat.invalid/abcdefgh",
        "workflows://teams.invalid/abcdef/ghijkl",
        "zulip://bot@organization/abcdefghijklmnopqrstuvwxyz012345",
    ],
    ids=lambda url: url.partition(":")[0],
)
def test_names_are_neither_markup_nor_mentions_in_chat_services(url, monkeypatch):
    bodies = []

    def record_request(session, request, **options):
        bodies.append(requests.utils.unquote(request.body if isinstance(request.body, str) else request.body.decode()))
        response = requests.Response()
        response.status_code, response._content = 200, b"ok"
        return response

    monkeypatch.setattr(requests.Session, "send", record_request)
    AppriseSender(url).send_message(Message(MARKUP_NAME, f"alarm {MARKUP_NAME} at north-1: 9.5"))
    (body,) = bodies
    assert "everyone" in body
    assert not [text for text in ("@everyone", "<!channel", "<b>x") if text in body]
    assert url.startswith("tgram") or " *y* " not in body  # Telegram gets HTML.
    assert url.startswith(("tgram", "slack")) or "[a](" not in body  # Slack's links are written <url|text>.
    assert "north-1" in body.partition("alarm")[2] and "9.5" in body


def test_test_message_returns_the_real_result_without_the_url(receiver, smtp_server, caplog):
    caplog.set_level(logging.DEBUG)
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        urls = {
            "http": receiver.url,
            "closed": f"json://127.0.0.1:{closed_socket.getsockname()[1]}/{URL_SECRET}",
            "mail": smtp_server.url.replace(URL_SECRET, f"{URL_SECRET}x"),
            "tls": smtp_server.url.replace("mailto:", "mailtos:"),
        }
        site = NotifyingSite({name: {"url": url} for name, url in urls.items()})
        receiver.status = 401
        for name, expected_cause in (
            ("http", "the service answered 401"),
            ("closed", "the connection was refused"),
            ("mail", "the service answered 535"),
            ("tls", "TLS failed"),
            ("other", "there is no notification target 'other'"),
        ):
            with pytest.raises(UserError) as error:
                send_test_message(site.manager.outputs, name)
            assert error.value.cause == expected_cause
            assert getattr(error.value, "is_unsent", False) == (name == "closed")
    site.deliver_messages()
    assert "401" in site.manager.get_statuses()["notify/http"].error_message
    receiver.status = 200
    send_test_message(site.manager.outputs, "http")
    site.deliver_messages()
    assert site.manager.get_statuses()["notify/http"].error_message is None
    assert list_titles(receiver) == ["board: test message"]
    assert not [record for record in caplog.records if URL_SECRET in record.getMessage() and record.name != "mail.log"]


def test_exception_in_apprise_does_not_reveal_the_url(receiver, monkeypatch):
    def raise_error(*_, **__):
        raise ValueError(receiver.url)

    monkeypatch.setattr(requests.Session, "send", raise_error)
    with pytest.raises(DeliveryError, match=r"^Apprise failed with ValueError; check the url$"):
        AppriseSender(receiver.url).send_message(Message("title", "body"))


@pytest.mark.parametrize(
    ("targets", "expected_text"),
    [
        ({"duty": {"url": f"telegramm://{URL_SECRET}/1"}}, "outputs.notify.duty.url: Apprise does not accept the URL"),
        ({"duty": {"url": f"tgram://{URL_SECRET}"}}, "outputs.notify.duty.url: Apprise does not accept the URL"),
        ({"duty": {"url": URL_SECRET}}, "outputs.notify.duty.url: expected an Apprise URL"),
        ({"duty": {"url": "json://host", "alarms": ["ful"]}}, "duty.alarms: there is no alarm 'ful'; did you mean"),
        ({"duty": {"url": "json://host", "alarms": [f"tgram://{URL_SECRET}"]}}, "there is no alarm ***"),
        ({"duty": {"url": "json://host", "events": ["cameras"]}}, "unknown kind of event 'cameras'"),
        ({"duty": {"url": "json://host", "repeat_s": 0.1}}, "duty.repeat_s: expected at least 1"),
        ({"duty": {"url": "kodi://host", "snapshot": True}}, "duty.snapshot: this service cannot receive images"),
        ({"url": f"tgram://{URL_SECRET}"}, "outputs.notify: expected named targets"),
        ({f"tgram://{URL_SECRET}": None}, "outputs.notify: expected named targets"),
        ([f"tgram://{URL_SECRET}"], "outputs.notify: expected named targets"),
    ],
)
def test_invalid_target_is_rejected_without_showing_the_url(targets, expected_text):
    values = {"cameras": {"hall": {"source": "0"}}, "alarms": {"full": FULL_ALARM}, "outputs": {"notify": targets}}
    with pytest.raises(UserError) as error:
        check_targets(create_site_config(**values))
    assert expected_text in str(error.value)
    assert URL_SECRET not in str(error.value)


def test_doctor_reports_an_invalid_url(tmp_path):
    outputs = {"notify": {"duty": {"url": f"tgram://{URL_SECRET}"}}}
    path = write_site(tmp_path, cameras={"hall": {"source": "missing.mp4"}}, outputs=outputs)
    with pytest.raises(UserError, match=r"outputs\.notify\.duty\.url"):
        list(SystemChecker(site_path=path)._check_site())


def test_unset_variable_passes_the_check_and_stops_the_start():
    targets = {"duty": {"url": "${L2HCOUNT_UNSET_URL}"}}
    check_targets(create_site_config(cameras={"hall": {"source": "0"}}, outputs={"notify": targets}))
    with pytest.raises(UserError, match=r"outputs.notify.duty.url: .*L2HCOUNT_UNSET_URL is not set"):
        NotifyingSite(targets)
