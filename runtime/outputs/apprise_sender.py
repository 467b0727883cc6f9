"""Delivery of one message to an Apprise URL. No error or log message contains any part of the URL."""

import logging
import re
import threading
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextvars import ContextVar

from apprise import Apprise, AppriseAsset, NotifyBase, NotifyFormat, NotifyType, OverflowMode
from apprise.attachment.memory import AttachMemory
from apprise.conversion import convert_between
from urllib3.exceptions import InsecureRequestWarning

from runtime.common.errors import UserError
from runtime.common.privacy import disable_loggers
from runtime.outputs.notification_text import Message

_SEND_TIMEOUT_S = 30.0
_MIN_READ_TIMEOUT_S = 10.0
_MARKDOWN_SERVICES = ("Discord", "Fluxer", "Guilded", "Mattermost", "Zulip")
"""These render Markdown even in a message that Apprise sends as plain text."""
_MENTION_START = re.compile(r"@|<(?=[!@#]|users/|at\b)")
_ZERO_WIDTH_SPACE = "\u200b"
_MARKDOWN_SYNTAX = re.compile(r"[*~`|\\<>\[\]]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)|^[#+-]", re.MULTILINE)
"""Apprise's own conversion also escapes every full stop and hyphen, and Slack would show those backslashes."""
_TITLE_MARKUP = re.compile(rf"[&@]|{_MARKDOWN_SYNTAX.pattern}")
"""These are removed, because some services insert the title into markup as it is, and others show any escaping."""
_STATUS_CODE = re.compile(r"\berror=(\d{3})\b|Exception: .*?\((\d{3}), b['\"]|was refused: (\d{3}) ")
_CREDENTIAL_STATUS_CODES = ("401", "403", "530", "534", "535")
_CONNECTION_FAILURES = {
    "Name or service not known|name resolution|Failed to resolve": ("unknown host", "check the url and the DNS server"),
    "Connection refused": ("the connection was refused", "check the url's host and port, and any proxy"),
    "unreachable|No route to host|ConnectTimeout": ("the host is unreachable", "check the network and the firewall"),
    "CERTIFICATE_VERIFY_FAILED": ("the server's certificate is not trusted", "check the url's host and the clock"),
}
"""The cause and the remedy of each failure that occurs before anything is sent, by the pattern of Apprise's log."""
_OTHER_FAILURES = {
    "timed out": ("the service did not answer in time", "check the service and the network"),
    r"\[SSL|STARTTLS": ("TLS failed", "check that the url's scheme and port match the server"),
    "(?i)\\bno\\b.* to notify": ("the url has no valid recipient", "add one"),
}

_captured_records: ContextVar[list[logging.LogRecord]] = ContextVar("captured_records")


class DeliveryError(UserError):
    """A message was not delivered to all of its recipients.

    Attributes:
        is_unsent: Whether the service was never reached, so that a retry cannot duplicate the message.
        is_partial: Whether some recipients did get the message.
    """

    def __init__(self, cause: str, remedy: str, is_unsent: bool = False, is_partial: bool = False) -> None:
        super().__init__(cause, remedy)
        self.is_unsent, self.is_partial = is_unsent, is_partial


def _capture_record(record: logging.LogRecord) -> bool:
    """Collect `record`, because Apprise reports why a delivery failed only in its log. As a filter, it rejects all."""
    _captured_records.get([]).append(record)
    return False


logging.getLogger("apprise").setLevel(logging.DEBUG)
logging.getLogger("apprise").addFilter(_capture_record)
disable_loggers("urllib3", "oauthlib", "requests_oauthlib")
warnings.filterwarnings("ignore", category=InsecureRequestWarning)  # It names the host of a URL with `verify=no`.


class AppriseSender:
    """Sends messages to `url`, one at a time. The constructor raises `UserError` if Apprise rejects `url`."""

    def __init__(self, url: str) -> None:
        asset = AppriseAsset(app_id="l2hcount", app_desc="l2hcount", app_url="", image_url_mask="", image_url_logo="")
        service = Apprise.instantiate(url, asset)
        if service is None:
            raise UserError(
                "Apprise does not accept the URL",
                "check its scheme and its parts in Apprise's documentation, and use json:// for a plain HTTP server",
            )
        service.socket_read_timeout = max(service.socket_read_timeout, _MIN_READ_TIMEOUT_S)
        if service.overflow_mode == OverflowMode.UPSTREAM:  # A service would reject a long message on every retry.
            service.overflow_mode = OverflowMode.SPLIT
        self._service: NotifyBase = service
        self._lock = threading.Lock()

    @property
    def supports_images(self) -> bool:
        return bool(self._service.attachment_support)

    def send_message(self, message: Message, jpegs: Sequence[bytes] = ()) -> None:
        """Send `message` with the images `jpegs`, or raise `DeliveryError` within `_SEND_TIMEOUT_S` seconds.

        Apprise's own timeout uses a shared pool of threads that delay the process's exit, so a daemon thread is used.
        """
        deadline_s = time.monotonic() + _SEND_TIMEOUT_S
        outcome: Future[DeliveryError | None] = Future()

        def deliver_and_unlock() -> None:
            try:
                outcome.set_result(self._deliver_message(message, jpegs))
            finally:
                self._lock.release()

        if self._lock.acquire(timeout=_SEND_TIMEOUT_S):
            threading.Thread(target=deliver_and_unlock, name="apprise", daemon=True).start()
        if not wait([outcome], deadline_s - time.monotonic()).done:
            raise DeliveryError(f"no result within {_SEND_TIMEOUT_S:g} s", "check the service and the network")
        if error := outcome.result():
            raise error

    def _deliver_message(self, message: Message, jpegs: Sequence[bytes]) -> DeliveryError | None:
        records: list[logging.LogRecord] = []
        _captured_records.set(records)
        body, body_format = _format_body(message.body, self._service)
        images = [AttachMemory(jpeg, f"snapshot-{number}.jpg", "image/jpeg") for number, jpeg in enumerate(jpegs, 1)]
        try:
            is_delivered = self._service.notify(
                title=" ".join(_TITLE_MARKUP.sub(" ", message.title).split()),
                body=body,
                body_format=body_format,
                notify_type=NotifyType(message.severity),
                attach=images or None,
            )
        except Exception as error:  # The exception's text may contain the URL.
            return DeliveryError(f"Apprise failed with {type(error).__name__}", "check the url")
        return None if is_delivered else _classify_failure(records)


def _format_body(text: str, service: NotifyBase) -> tuple[str, NotifyFormat]:
    """Return a body that `service` displays as the plain `text` without mentioning anyone, and the body's format."""
    text = _MENTION_START.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text)
    if service.resolve_format() == NotifyFormat.MARKDOWN or service.service_name in _MARKDOWN_SERVICES:
        return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text), NotifyFormat.MARKDOWN
    body_format = service.resolve_format(NotifyFormat.TEXT)
    return convert_between(NotifyFormat.TEXT, body_format, text), body_format


def _classify_failure(records: list[logging.LogRecord]) -> DeliveryError:
    """Return the error that Apprise's log `records` describe. Only a status code is copied from their text."""
    messages = [(record.levelno, record.getMessage()) for record in records]
    is_partial = any(level == logging.INFO and text.startswith("Sent ") for level, text in messages)
    log = "\n".join(text for level, text in messages if level >= logging.WARNING or "Exception: " in text[:40])
    prefix = "the message was only partly delivered: " if is_partial else ""
    if match := _STATUS_CODE.search(log):
        code = "".join(filter(None, match.groups()))
        remedy = "check the url's credentials" if code in _CREDENTIAL_STATUS_CODES else "check the url and the service"
        return DeliveryError(f"{prefix}the service answered {code}", remedy, is_partial=is_partial)
    for pattern, (cause, remedy) in (_CONNECTION_FAILURES | _OTHER_FAILURES).items():
        if re.search(pattern, log):
            return DeliveryError(prefix + cause, remedy, pattern in _CONNECTION_FAILURES, is_partial)
    return DeliveryError(f"{prefix}the service did not accept the message", "check the url", is_partial=is_partial)
