"""Tests of the MQTT output against a local Mosquitto broker."""

import json
import re
import signal
import subprocess
from contextlib import contextmanager

import pytest
from paho.mqtt.client import CallbackAPIVersion, Client

from runtime.config.outputs import MqttConfig
from runtime.outputs.background_writer import stop_writers
from runtime.outputs.mqtt import MqttPublisher
from runtime.outputs.terminal import LogOutput
from runtime.state.snapshot import SnapshotProvider
from tests.runtime.state.support import DoorSiteDriver
from tests.support.cameras import PASSWORD, FakeHttpCamera
from tests.support.processes import create_mqtt_broker, find_free_port, require_program, wait_until
from tests.support.sites import LEFT_ZONE, RunningSite, StreamProcess, write_site

ALARMS = {"full": {"watch": "hall", "above": 5, "hold_s": 0}}


@contextmanager
def subscribe_to_all_topics(port, persistent_session=False):
    """Yield a list that collects each message as (topic, text).

    With `persistent_session`, the broker queues messages while the client is disconnected.
    """
    messages, subscribed = [], []
    client = Client(
        CallbackAPIVersion.VERSION2, "persistent" if persistent_session else "", clean_session=not persistent_session
    )
    client.on_message = lambda _, __, message: messages.append((message.topic, message.payload.decode()))
    client.on_subscribe = lambda *_: subscribed.append(True)
    client.connect("127.0.0.1", port)
    client.subscribe("#", qos=1)
    client.loop_start()
    try:
        wait_until(lambda: subscribed)
        yield messages
    finally:
        client.disconnect()
        client.loop_stop()


def get_json_payloads(messages, topic):
    return [json.loads(text) for message_topic, text in list(messages) if message_topic == topic and text]


def get_alarm_events(messages):
    return [event for event in get_json_payloads(messages, "l2hcount/board/events") if event["kind"] == "alarm"]


def write_mqtt_site(directory, camera, zones=None, **mqtt):
    cameras = {"hall": {"source": camera.url, "zones": zones}}
    outputs = {"mqtt": {"host": "127.0.0.1", "interval_s": 0.1} | mqtt}
    return write_site(directory, cameras=cameras, alarms=ALARMS, outputs=outputs, state_dir=".")


def test_readings_and_home_assistant_discovery_are_published(tmp_path):
    jinja2 = pytest.importorskip("jinja2")
    topic = "l2hcount/board/places/hall%2Fa%2B%23 {{é}}"

    def find_state(**fields):
        return next((state for state in get_json_payloads(messages, topic) if fields.items() <= state.items()), None)

    def get_entities():
        return {
            name: json.loads(text) for name, text in dict(messages).items() if name.startswith("homeassistant") and text
        }

    with (
        create_mqtt_broker(tmp_path) as server,
        subscribe_to_all_topics(server.port) as messages,
        FakeHttpCamera(people=3) as camera,
    ):
        zones = {"a+# {{é}}": LEFT_ZONE | {"area_m2": 2}}
        with RunningSite(write_mqtt_site(tmp_path, camera, zones, port=server.port, home_assistant=True)):
            ok_state = wait_until(lambda: find_state(count=3))
            camera.mode = "blank"
            obscured_state = wait_until(lambda: find_state(status="obscured"))
        wait_until(lambda: dict(messages)["l2hcount/board/status"] == "offline")
        assert len({entity["unique_id"] for entity in get_entities().values()}) == 8
        for name, entity in get_entities().items():
            assert re.fullmatch(r"homeassistant/(binary_)?sensor/[a-zA-Z0-9_-]+/[a-zA-Z0-9_-]+/config", name)
            assert {entity["state_topic"], entity["availability_topic"]} <= dict(messages).keys()
        templates = [
            jinja2.Template(entity["value_template"])
            for entity in get_entities().values()
            if entity["state_topic"] == topic
        ]
        assert [template.render(value_json=ok_state) for template in templates] == ["3.0", "1.5", "none"]
        assert [template.render(value_json=obscured_state) for template in templates] == ["None", "None", "unknown"]
        with RunningSite(write_mqtt_site(tmp_path, camera, port=server.port, home_assistant=True)):
            wait_until(lambda: len(get_entities()) == 5)  # The removed zone's entities are deleted.


def test_line_group_inactive_alarm_and_audit_reach_mqtt_home_assistant_and_log(tmp_path):
    jinja2 = pytest.importorskip("jinja2")
    driver = DoorSiteDriver(above=2)
    driver.update_settings(groups={"doors": ["entrance/door", "exit/door"]})
    driver.advance(3, entrance=(2, 0), exit=(1, 0))
    driver.state.acknowledge_alarm("full", "page")
    driver.state.set_occupancy_count("hall", 5, "page")
    driver.update_settings(alarms={"full": {"watch": "hall", "above": 2, "active": "Mon 07:00-08:00"}})
    driver.advance()
    with create_mqtt_broker(tmp_path) as server, subscribe_to_all_topics(server.port) as messages:
        provider = SnapshotProvider(driver.state.create_snapshot())
        provider.heartbeat_s += 60
        settings = MqttConfig(host="127.0.0.1", port=server.port, home_assistant=True)
        publisher = MqttPublisher(settings, "board", provider, tmp_path)
        for event in driver.events:
            publisher.enqueue_event(event)
        publisher.start()
        stop_writers([publisher], lambda: False)
        wait_until(lambda: dict(messages).get("l2hcount/board/status") == "offline")

    events = get_json_payloads(messages, "l2hcount/board/events")
    assert [event["state"] for event in events] == ["raised", "acknowledged", "count set", "inactive"]
    assert (events[1]["origin"], events[2]["new_value"]) == ("page", "5")
    log_lines = [line for event in driver.events[1:] for line in LogOutput().convert_event(event)]
    assert log_lines == [event["message"] for event in events[1:]]
    payloads = dict(messages)
    assert (payloads["l2hcount/board/alarms/full"], payloads["l2hcount/board/judged/full"]) == ("inactive", "yes")
    assert json.loads(payloads["l2hcount/board/places/doors"])["in"] == 9
    entities = [json.loads(text) for topic, text in payloads.items() if topic.startswith("homeassistant")]
    entities_by_name = {entity["name"]: entity for entity in entities}
    alarm_sensor = entities_by_name["full"]
    template = jinja2.Template(alarm_sensor["value_template"])
    assert template.render(value="inactive") == template.render(value="cleared") == alarm_sensor["payload_off"]
    assert template.render(value="raised") == alarm_sensor["payload_on"]
    group_sensors, line_sensors = (
        {name.removeprefix(place) for name in entities_by_name if name.startswith(place)}
        for place in ("doors", "exit/door")
    )
    assert group_sensors == line_sensors


def test_events_are_delivered_after_broker_outage_and_site_restart(tmp_path):
    def raise_and_clear_alarm(site):
        for count, expected_alarms in ((9, ["full"]), (1, [])):
            camera.people = count
            site.wait_for_next_record(alarms=expected_alarms)

    with create_mqtt_broker(tmp_path) as server, FakeHttpCamera(people=1) as camera:
        path = write_mqtt_site(tmp_path, camera, port=server.port)
        with subscribe_to_all_topics(server.port, persistent_session=True) as messages, RunningSite(path) as first_site:
            wait_until(lambda: ("l2hcount/board/status", "online") in messages)
            server.process.terminate()
            server.process.wait()
            wait_until(lambda: first_site.get_output("mqtt").error_message)
            raise_and_clear_alarm(first_site)
        with RunningSite(path) as second_site:
            raise_and_clear_alarm(second_site)
            server.start()
            with subscribe_to_all_topics(server.port, persistent_session=True) as messages:
                wait_until(lambda: len(get_alarm_events(messages)) >= 4)
    assert get_alarm_events(messages) == first_site.get_events(kind="alarm") + second_site.get_events(kind="alarm")


def test_unacknowledged_event_is_delivered_after_broker_crash(tmp_path):
    with create_mqtt_broker(tmp_path) as server, FakeHttpCamera(people=1) as camera:
        with subscribe_to_all_topics(server.port, persistent_session=True):
            server.process.send_signal(signal.SIGUSR1)  # This makes Mosquitto save the subscription.
            wait_until((tmp_path / "mosquitto.db").exists)
        with RunningSite(write_mqtt_site(tmp_path, camera, port=server.port)) as site:
            site.wait_for_record(status="ok")
            server.process.send_signal(signal.SIGSTOP)
            camera.people = 9
            wait_until(lambda: site.get_output("mqtt").error_message)
            server.kill()
            server.start()
            with subscribe_to_all_topics(server.port, persistent_session=True) as messages:
                assert wait_until(lambda: get_alarm_events(messages))[0]["state"] == "raised"
                wait_until(lambda: not site.get_output("mqtt").backlog)


def test_tls_login_errors_are_reported_and_last_will_is_published(tmp_path):
    certificate, key, password_file = tmp_path / "broker.pem", tmp_path / "key.pem", tmp_path / "users"
    port = find_free_port()
    openssl_arguments = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=b -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [require_program("openssl"), *openssl_arguments.split(), "-keyout", key, "-out", certificate], check=True
    )
    subprocess.run([require_program("mosquitto_passwd"), "-b", "-c", password_file, "board", PASSWORD], check=True)
    tls_config = f"listener {port} 127.0.0.1\ncertfile {certificate}\nkeyfile {key}\npassword_file {password_file}\n"
    login = {"port": port, "tls": True, "username": "board"}
    with (
        create_mqtt_broker(tmp_path, tls_config) as server,
        subscribe_to_all_topics(server.port) as messages,
        FakeHttpCamera() as camera,
    ):
        for extra_settings, cause in (({}, "TLS failed"), ({"ca_file": "broker.pem"}, "check the user name")):
            with RunningSite(write_mqtt_site(tmp_path, camera, **login, password="wrong", **extra_settings)) as site:
                wait_until(lambda cause=cause: cause in (site.get_output("mqtt").error_message or ""))
        assert not messages
        path = write_mqtt_site(tmp_path, camera, **login, password="${CAMERA_PASSWORD}", ca_file="broker.pem")
        with StreamProcess("--config", path) as stream:
            wait_until(lambda: ("l2hcount/board/status", "online") in messages)
            stream.stop_with_signal(signal.SIGKILL)
            wait_until(lambda: ("l2hcount/board/status", "offline") in messages)


def test_late_last_will_of_earlier_connection_is_overwritten(tmp_path):
    def get_statuses():
        return [text for topic, text in list(messages) if topic == "l2hcount/board/status"]

    with (
        create_mqtt_broker(tmp_path) as server,
        subscribe_to_all_topics(server.port) as messages,
        FakeHttpCamera(people=3) as camera,
    ):
        earlier_client = Client(CallbackAPIVersion.VERSION2)
        earlier_client.will_set("l2hcount/board/status", "offline", qos=1, retain=True)
        earlier_client.connect("127.0.0.1", server.port)
        # Mosquitto disconnects a client whose topic contains a noncharacter, such as U+1FFFE.
        with RunningSite(write_mqtt_site(tmp_path, camera, {"a\U0001fffe": LEFT_ZONE}, port=server.port)):
            wait_until(lambda: get_json_payloads(messages, "l2hcount/board/places/hall%2Fa%F0%9F%BF%BE"))
            earlier_client.socket().close()
            wait_until(lambda: get_statuses() == ["online", "offline", "online"])
        wait_until(lambda: get_statuses() == ["online", "offline", "online", "offline"])
