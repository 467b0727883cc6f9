"""The output that publishes counts, alarm states and events to an MQTT broker."""

import json
import re
import secrets
import socket
import ssl
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from paho.mqtt.client import Client, MQTTMessage, MQTTMessageInfo
from paho.mqtt.enums import CallbackAPIVersion

from runtime.common.errors import ErrorMessage, UserError
from runtime.common.quality_flags import serialize_flags
from runtime.config.outputs import MQTT_FORBIDDEN_CHARACTERS, MqttConfig
from runtime.config.site import SiteConfig
from runtime.config.variables import resolve_secret
from runtime.outputs import home_assistant
from runtime.outputs.base import EventOutput
from runtime.state.records import format_iso_time
from runtime.state.snapshot import SnapshotProvider

_DEFAULT_PORT = 1883
_DEFAULT_TLS_PORT = 8883
_KEEPALIVE_S = 15
_RESPONSE_TIMEOUT_S = 3.0
_CONNECTION_POLL_INTERVAL_S = 0.02
_ALARM_TOPIC_LEVELS = ("alarms", "judged")
_RESERVED_CHARACTERS = re.compile(f"[%/+#{MQTT_FORBIDDEN_CHARACTERS}]")
_NOT_CONNECTED = ErrorMessage("no connection", "check the broker, its port and the tls setting")


def escape_topic_level(name: str) -> str:
    """Return `name` as one topic level, percent-encoding separators, wildcards and characters that brokers reject."""
    return _RESERVED_CHARACTERS.sub(lambda match: quote(match[0], safe="", errors="surrogatepass"), name)


class MqttPublisher(EventOutput):
    """Publishes readings every `settings.interval_s` seconds, alarm states as retained messages, and events."""

    def __init__(
        self, settings: MqttConfig, device: str, snapshot_provider: SnapshotProvider, base_directory: Path
    ) -> None:
        super().__init__("mqtt")
        self._settings = settings
        self._device = device
        self._snapshot_provider = snapshot_provider
        self._status_topic = self._build_topic("status")
        self._port = settings.port or (_DEFAULT_TLS_PORT if settings.tls else _DEFAULT_PORT)
        self._connection_error: ErrorMessage | None = None
        self._published_site: SiteConfig | None = None
        self._retained_payloads: dict[str, str] = {}
        self._expected_topics: set[str] = set()
        self._in_flight: MQTTMessageInfo | None = None
        self._next_publish_s = 0.0
        # The client ID is random: devices cloned from one image share a name, and equal IDs disconnect each other.
        self._client = client = Client(CallbackAPIVersion.VERSION2, f"l2hcount{secrets.token_hex(6)}")
        if settings.username:
            username = resolve_secret(settings.username)
            client.username_pw_set(username, resolve_secret(settings.password) if settings.password else None)
        if settings.tls:
            client.tls_set_context(_create_tls_context(settings, base_directory))
        client.will_set(self._status_topic, "offline", qos=1, retain=True)
        client.reconnect_delay_set(min_delay=1, max_delay=10)
        client.on_connect = self._on_connect
        client.on_connect_fail = self._on_connect_fail
        client.on_message = self._on_message

    def connect(self) -> None:
        self._client.connect_async(self._settings.host, self._port, _KEEPALIVE_S)
        self._client.loop_start()

    def write_batch(self, batch: list[dict[str, Any]]) -> None:
        self._wait_for_connection()
        snapshot = self._snapshot_provider()
        if self._published_site is not snapshot.site:
            self._publish_site(snapshot.site)
        self._publish_retained(self._status_topic, "online")
        if time.monotonic() >= self._next_publish_s:
            self._publish_readings()
        for name, alarm in snapshot.alarms.items():
            state = "raised" if alarm.is_raised else "cleared" if alarm.is_active else "inactive"
            self._publish_retained(self._build_topic("alarms", name), state)
            self._publish_retained(self._build_topic("judged", name), "yes" if alarm.is_judged else "no")
        for event in batch:
            # A retry only waits again, because paho resends an unacknowledged message after it reconnects.
            self._in_flight = self._in_flight or self._publish_event(event)
            self._in_flight.wait_for_publish(_RESPONSE_TIMEOUT_S)
            if not self._in_flight.is_published():
                raise UserError(
                    f"the broker did not acknowledge an event within {_RESPONSE_TIMEOUT_S:g} s",
                    "check the broker and the network",
                )
            self._in_flight = None

    def close(self) -> None:
        if self._client.is_connected():
            self._publish_readings()
            with suppress(RuntimeError):  # If the connection was lost, the last will publishes the same status.
                self._client.publish(self._status_topic, "offline", qos=1, retain=True).wait_for_publish(1)
        self._client.disconnect()
        # paho closes its wake-up sockets only when it is garbage-collected, which this reference cycle would delay.
        self._client.on_connect = self._client.on_connect_fail = self._client.on_message = None

    def _build_topic(self, *levels: str) -> str:
        return "/".join([self._settings.topic, *map(escape_topic_level, (self._device, *levels))])

    def _wait_for_connection(self) -> None:
        deadline_s = time.monotonic() + _RESPONSE_TIMEOUT_S
        while not self._client.is_connected():
            if self._connection_error or time.monotonic() > deadline_s:
                error = self._connection_error or _NOT_CONNECTED
                raise UserError(f"{self._settings.host}:{self._port}: {error.cause}", error.remedy)
            time.sleep(_CONNECTION_POLL_INTERVAL_S)

    def _publish_site(self, site: SiteConfig) -> None:
        """Publish the online status and the discovery messages, and subscribe to find obsolete retained messages."""
        self._published_site = site
        self._next_publish_s = 0
        prefix = self._settings.discovery_topic
        entities = {}
        if self._settings.home_assistant:
            entities = home_assistant.build_discovery_messages(site, prefix, self._build_topic)
        alarm_topics = [self._build_topic(level, name) for name in site.alarms for level in _ALARM_TOPIC_LEVELS]
        self._retained_payloads = {}
        self._expected_topics = {*entities, *alarm_topics}
        self._publish_retained(self._status_topic, "online")
        self._client.subscribe(self._status_topic)
        for topic, entity in entities.items():
            self._publish_retained(topic, json.dumps(entity))
        if entities:
            self._client.subscribe(f"{prefix}/+/{home_assistant.make_identifier(self._device)}/+/config")
        for level in _ALARM_TOPIC_LEVELS:
            self._client.subscribe(self._build_topic(level) + "/+")

    def _publish_readings(self) -> None:
        """Publish the reading of every place. It is not retained, so that an old count is never taken as current."""
        self._next_publish_s = time.monotonic() + self._settings.interval_s
        iso_time = format_iso_time(time.time())
        for place, reading in self._snapshot_provider().readings.items():
            payload = {
                "time": iso_time,
                "device": self._device,
                "place": place,
                "kind": reading.kind,
                "status": reading.status,
                **reading.serialize_counts(),
                **reading.serialize_flow(),
                **(reading.serialize_flow_flag() if reading.flow_flag else {}),
                "interval": reading.interval,
                **serialize_flags(reading.quality_flags),
            }
            self._client.publish(self._build_topic("places", place), json.dumps(payload))

    def _publish_event(self, event: dict[str, Any]) -> MQTTMessageInfo:
        message = self._client.publish(self._build_topic("events"), json.dumps(event), qos=1)
        # After "not connected" the message is still queued, but that code would make every wait_for_publish raise.
        message.rc = type(message.rc)(0)
        return message

    def _publish_retained(self, topic: str, payload: str) -> None:
        """Publish `payload` as the retained message of `topic`, unless it is unchanged."""
        if self._retained_payloads.get(topic) != payload:
            self._retained_payloads[topic] = payload
            self._client.publish(topic, payload, qos=1, retain=True)

    def _on_connect(self, client: Client, userdata: object, flags: object, reason: Any, properties: object) -> None:
        refused = ErrorMessage(f"refused ({reason})", "check the user name and password")
        self._connection_error = refused if reason.is_failure else None
        self._published_site = None

    def _on_connect_fail(self, client: Client, userdata: object) -> None:
        error = sys.exc_info()[1]  # paho calls this from its exception handler.
        if isinstance(error, ssl.SSLError):
            detail = getattr(error, "verify_message", error.reason)
            self._connection_error = ErrorMessage(f"TLS failed ({detail})", "check ca_file and the host")
        else:
            cause = "unknown host" if isinstance(error, socket.gaierror) else "cannot connect"
            self._connection_error = ErrorMessage(cause, "check the broker, its address and its port")

    def _on_message(self, client: Client, userdata: object, message: MQTTMessage) -> None:
        """Delete `message` from the broker if it is retained and belongs to a place or alarm that no longer exists.

        A status other than `online` is the last will of an earlier connection, which the broker publishes only after
        that connection's keep-alive timeout. It makes `write_batch` publish the status again.
        """
        if message.topic == self._status_topic:
            if message.payload != b"online":
                self._retained_payloads.pop(self._status_topic, None)
        elif message.retain and message.topic not in self._expected_topics:
            client.publish(message.topic, "", qos=1, retain=True)


def _create_tls_context(settings: MqttConfig, base_directory: Path) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.ca_file and base_directory / settings.ca_file)
        if settings.cert_file:
            key_path = settings.key_file and base_directory / settings.key_file
            context.load_cert_chain(base_directory / settings.cert_file, key_path, password="")
    except OSError as error:
        raise UserError(
            f"outputs.mqtt: ca_file, cert_file or key_file cannot be loaded ({error.strerror})",
            "specify unencrypted PEM files",
        ) from None
    return context
