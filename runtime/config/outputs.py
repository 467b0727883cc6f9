"""The schema of the site file's `outputs` section.

Error messages omit the values of hosts, URLs and tokens that may contain credentials.
"""

import difflib
import ipaddress
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, SecretStr, field_validator, model_validator

from runtime.common.errors import SettingsError, UserError
from runtime.config.values import CaseInsensitive, ConfigSection, EntryName, NumberToString, Port, Secret, UserPath
from runtime.config.variables import resolve_secret
from runtime.sources.address import ENV_VARIABLE_PATTERN

DEFAULT_WEB_PORT = 8080
NOTIFY_EVENT_KINDS = ("alarm", "camera", "line", "output", "site", "audit")
_MIN_REPEAT_INTERVAL_S = 1
_MQTT_TLS_PORT = 8883
_MIN_TOKEN_LENGTH = 16
_MAX_TOPIC_PREFIX_LENGTH = 1000
_PLANE_END_NONCHARACTERS = "".join(chr(plane << 16 | code) for plane in range(17) for code in (0xFFFE, 0xFFFF))
MQTT_FORBIDDEN_CHARACTERS = rf"\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef{_PLANE_END_NONCHARACTERS}"
"""The content of a regular expression's character class. A broker may disconnect a client whose topic contains one."""


class HistoryConfig(ConfigSection):
    """The path, retention period and row interval of the history database."""

    path: UserPath
    keep_days: PositiveFloat = 30
    interval_s: Annotated[float, Field(ge=0.1, le=3600)] = 10


class MqttConfig(ConfigSection):
    """The MQTT broker connection and the topics to publish to."""

    host: Annotated[str, Field(min_length=1)]
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    username: Secret | None = None
    password: Secret | None = None
    tls: bool = False
    ca_file: UserPath | None = None
    cert_file: UserPath | None = None
    key_file: UserPath | None = None
    topic: Annotated[str, Field(max_length=_MAX_TOPIC_PREFIX_LENGTH)] = "l2hcount"
    interval_s: PositiveFloat = 1
    home_assistant: bool = False
    discovery_topic: Annotated[str, Field(max_length=_MAX_TOPIC_PREFIX_LENGTH)] = "homeassistant"

    @field_validator("host")
    @classmethod
    def _validate_host(cls, host: str) -> str:
        if re.search(r"[/@\s]", host) or host.count(":") == 1:
            raise SettingsError(
                "expected only a host name or IP address", "set port, username, password and tls with their own keys"
            )
        return host

    @field_validator("topic", "discovery_topic")
    @classmethod
    def _validate_topic(cls, topic: str) -> str:
        if not re.fullmatch(rf"(?!\$)[^+#{MQTT_FORBIDDEN_CHARACTERS}]+", topic):
            raise SettingsError(
                f"expected a non-empty, printable topic without a leading $ or the wildcards + and #, got {topic!r}"
            )
        return topic.rstrip("/")

    @model_validator(mode="after")
    def _validate_dependent_keys(self) -> "MqttConfig":
        if not self.tls and (self.ca_file or self.cert_file or self.port == _MQTT_TLS_PORT):
            raise SettingsError(
                f"ca_file, cert_file and port {_MQTT_TLS_PORT} require TLS, but tls is false", "add tls: true"
            )
        if self.key_file and not self.cert_file:
            raise SettingsError("key_file is set without cert_file", "add cert_file")
        if self.password and not self.username:
            raise SettingsError("password is set without username", "add username")
        return self

    def get_tls_paths(self) -> list[Path]:
        """Return the configured certificate and key files."""
        return [path for path in (self.ca_file, self.cert_file, self.key_file) if path]


class WebhookConfig(ConfigSection):
    """The URL that events are posted to, and the additional HTTP headers."""

    url: Secret
    headers: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")], Secret] = Field({})

    @field_validator("url")
    @classmethod
    def _validate_url_scheme(cls, url: SecretStr) -> SecretStr:
        if not re.match(r"(?i)https?://[^/]|\$\{", url.get_secret_value()):
            raise SettingsError("the URL must start with https:// or http://")
        return url


class NotifyConfig(ConfigSection):
    """One notification target: its Apprise URL, and what is sent to it."""

    url: Secret
    alarms: list[Annotated[str, NumberToString]] | None = None
    """The names of the alarms to report, or None for all."""
    events: list[Annotated[str, CaseInsensitive]] = Field([])
    """The kinds of events to report in addition to `alarms`."""
    repeat_s: Annotated[float, Field(ge=0)] = 600
    """The interval between reminders of an unacknowledged alarm, or 0 for no reminders."""
    snapshot: bool = False

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthands(cls, values: Any) -> Any:
        """Read `events: true` as every kind and `events: false` as none, and a single name as a list of one."""
        if not isinstance(values, dict):
            return values
        if isinstance(values.get("events"), bool):
            values = values | {"events": list(NOTIFY_EVENT_KINDS) if values["events"] else []}
        return values | {key: [values[key]] for key in ("alarms", "events") if isinstance(values.get(key), str)}

    @field_validator("url")
    @classmethod
    def _validate_url_scheme(cls, url: SecretStr) -> SecretStr:
        if not re.match(r"\s*(\w+://|\$\{)", url.get_secret_value()):
            raise SettingsError("expected an Apprise URL", "start it with its service, such as ntfys:// or mailtos://")
        return url

    @field_validator("events")
    @classmethod
    def _validate_event_kinds(cls, kinds: list[str]) -> list[str]:
        for kind in kinds:
            if kind not in NOTIFY_EVENT_KINDS:
                raise SettingsError(
                    f"unknown kind of event {_quote_unless_url(kind)}", f"use any of {', '.join(NOTIFY_EVENT_KINDS)}"
                )
        return kinds

    @field_validator("repeat_s")
    @classmethod
    def _validate_repeat_interval(cls, repeat_s: float) -> float:
        if 0 < repeat_s < _MIN_REPEAT_INTERVAL_S:
            raise SettingsError(f"expected at least {_MIN_REPEAT_INTERVAL_S}, or 0 for no reminders, got {repeat_s:g}")
        return repeat_s

    def includes_alarm(self, name: str) -> bool:
        """Return whether the alarm `name` is reported to this target."""
        return self.alarms is None or name in self.alarms


class ListenerConfig(ConfigSection):
    """The bind address and access token of an HTTP server."""

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Port = 9120
    token: Secret | None = None

    @model_validator(mode="after")
    def _validate_access_token(self) -> "ListenerConfig":
        if not self.token and not is_loopback(self.host):
            raise SettingsError(f"{self.host} is open to the network", "add token: ${L2HCOUNT_TOKEN}, or use 127.0.0.1")
        _validate_literal_token(self.token)
        return self

    def resolve_token(self) -> str | None:
        """Return the validated `token` with its environment variables expanded, or None if it is not set."""
        return _resolve_token(self.token)


class WebConfig(ListenerConfig):
    """The web page's server, with an optional read-only `view_token`."""

    port: Port = DEFAULT_WEB_PORT
    pictures: bool = True
    view_token: Secret | None = None
    alarm_pictures_days: Annotated[float, Field(ge=0)] = 0

    @model_validator(mode="after")
    def _validate_view_token(self) -> "WebConfig":
        if self.view_token and (not self.token or self.token == self.view_token):
            raise SettingsError(
                "view_token is set, but token is missing or equal to it", "set a different token, which allows editing"
            )
        _validate_literal_token(self.view_token)
        return self

    def resolve_view_token(self) -> str | None:
        """Return the validated `view_token` with its environment variables expanded, or None if it is not set."""
        view_token = _resolve_token(self.view_token)
        if view_token and view_token == self.resolve_token():
            raise UserError("view_token is the same as token, so viewers could edit", "generate a different view_token")
        return view_token


class OutputsConfig(ConfigSection):
    """The enabled outputs. An output whose value is None is disabled."""

    jsonl: UserPath | None = None
    csv: UserPath | None = None
    history: HistoryConfig | None = None
    mqtt: MqttConfig | None = None
    webhook: WebhookConfig | None = None
    notify: dict[EntryName, NotifyConfig] = Field(default={})
    web: WebConfig | None = None
    metrics: ListenerConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _enable_empty_sections(cls, values: Any) -> Any:
        """Treat a section key without a value, such as `web:`, as that output with its default settings."""
        if not isinstance(values, dict):
            return values
        section_keys = ("history", "mqtt", "webhook", "web", "metrics")
        return {key: {} if key in section_keys and value is None else value for key, value in values.items()}

    @field_validator("notify", mode="before")
    @classmethod
    def _validate_target_names(cls, targets: Any) -> Any:
        """Reject targets without names, before an error message can show a URL as a part of its key path."""
        if (
            not isinstance(targets, dict)
            or isinstance(targets.get("url"), str)
            or any("://" in str(name) for name in targets)
        ):
            raise SettingsError("expected named targets", "write each as 'name:', with 'url: ...' indented below it")
        return targets

    @model_validator(mode="after")
    def _validate_unique_paths(self) -> "OutputsConfig":
        paths = self.get_file_paths()
        if len(set(paths)) < len(paths):
            raise SettingsError(
                f"two outputs write to the same file, {max(paths, key=paths.count)}", "give each output its own path"
            )
        return self

    def get_file_paths(self) -> list[Path]:
        """Return the paths that the JSON Lines, CSV and history outputs write to."""
        return [path for path in (self.jsonl, self.csv, self.history and self.history.path) if path]

    def get_places(self) -> list[str]:
        """Return the place names of the enabled outputs that a `down` alarm can watch."""
        names = [name for name, value in self if value and not isinstance(value, ListenerConfig | dict)]
        return [format_output_place(name) for name in (*names, *map(format_notify_output_name, self.notify))]

    def validate_notified_alarms(self, alarm_names: Collection[str]) -> None:
        """Raise `SettingsError` if a notification target selects an alarm that is not in `alarm_names`."""
        for target_name, target in self.notify.items():
            for name in target.alarms or ():
                if name not in alarm_names:
                    similar_names = difflib.get_close_matches(name, alarm_names, n=1, cutoff=0)
                    raise SettingsError(
                        f"there is no alarm {_quote_unless_url(name)}",
                        f"did you mean {similar_names[0]!r}?" if similar_names else "define it under alarms",
                        key_path=("outputs", "notify", target_name, "alarms"),
                    )


def format_output_place(name: str) -> str:
    return f"outputs/{name}"


def format_notify_output_name(target_name: str) -> str:
    return f"notify/{target_name}"


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _quote_unless_url(text: str) -> str:
    return "***" if "://" in text else repr(text)


def _resolve_token(token: SecretStr | None) -> str | None:
    return _validate_token(resolve_secret(token)) if token else None


def _validate_literal_token(token: SecretStr | None) -> None:
    """Validate `token` unless it refers to an environment variable, which is resolved when the server starts."""
    if token and not ENV_VARIABLE_PATTERN.search(token.get_secret_value()):
        _validate_token(token.get_secret_value())


def _validate_token(token: str) -> str:
    if len(token) < _MIN_TOKEN_LENGTH or not re.fullmatch(r"[!-~]+", token):
        raise SettingsError(
            f"expected a token of {_MIN_TOKEN_LENGTH} or more ASCII characters without spaces",
            "generate one with openssl rand -hex 16",
        )
    return token
