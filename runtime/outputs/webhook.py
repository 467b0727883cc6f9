"""The output that sends events as HTTP POST requests."""

import json
import time
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import get_environ_proxies, select_proxy

from runtime.common.errors import UserError
from runtime.common.privacy import disable_loggers
from runtime.config.outputs import WebhookConfig, format_output_place
from runtime.config.variables import resolve_secret, resolve_source
from runtime.outputs.base import EventOutput
from runtime.state.records import Event

_NON_RETRYABLE_STATUSES = (400, 406, 409, 413, 415, 422)  # These reject the event itself, so a retry cannot succeed.
_REQUEST_TIMEOUT_S = 5
_RETRY_TIMEOUT_S = 30.0


class WebhookSender(EventOutput):
    """Posts each event as JSON. No message contains any part of the URL, because the URL itself is often a secret."""

    def __init__(self, settings: WebhookConfig) -> None:
        super().__init__("webhook")
        disable_loggers("urllib3")
        try:
            url = urllib3.util.parse_url(resolve_source(settings.url).target)
        except ValueError:
            url = urllib3.util.Url()
        if url.scheme not in ("http", "https"):
            raise UserError("outputs.webhook.url is not an HTTP URL", "write it as https://host/path")
        self._url = url._replace(auth=None).url
        self._headers = urllib3.make_headers(basic_auth=unquote(url.auth, "latin-1") if url.auth else None)
        self._headers |= {name: resolve_secret(value).strip() for name, value in settings.headers.items()}
        for name, value in self._headers.items():
            if not (value.isascii() and value.isprintable()):
                raise UserError(
                    f"outputs.webhook.headers: the value of {name} contains a line break or is not ASCII",
                    "use only printable ASCII characters",
                )
        self._pool = _create_pool(self._url)
        self._server_rejection_message: str | None = None
        self._failing_since_s: float | None = None
        self._delivered_probe_id: str | None = None

    def convert_event(self, event: Event) -> Iterable[dict[str, Any]]:
        """Return the JSON fields of `event`, or nothing if it reports a rejection by this webhook.

        The server might reject that report too, which would cause an infinite loop.
        """
        is_own_rejection = event.state == "set aside" and event.place == format_output_place(self.name)
        return () if is_own_rejection else super().convert_event(event)

    def write_batch(self, batch: list[dict[str, Any]]) -> None:
        for event in batch:
            status = 200 if event["id"] == self._delivered_probe_id else self._post_event(event)
            if _is_success(status):
                self._server_rejection_message = None
            elif status in _NON_RETRYABLE_STATUSES or self._probe_with_next_event():
                self._server_rejection_message = f"the server answered {status} to an event; check what it expects"
                self.quarantine_messages.append(f"the server answered {status} to this event: {json.dumps(event)}")
            else:
                raise UserError(f"the server answered {status}, expected 2xx", "check the URL and the headers")
            self._failing_since_s = None

    def get_persistent_error(self) -> str | None:
        return self._server_rejection_message or super().get_persistent_error()

    def close(self) -> None:
        self._pool.clear()

    def _probe_with_next_event(self) -> bool:
        """Post the second event in the backlog once the first has failed for `_RETRY_TIMEOUT_S` seconds.

        Return whether the server accepted it, which means that the server is up and rejects only the first event.
        """
        self._failing_since_s = self._failing_since_s or time.monotonic()
        if time.monotonic() - self._failing_since_s < _RETRY_TIMEOUT_S or len(self.backlog) < 2:
            return False
        next_event = self.backlog[1]
        is_accepted = _is_success(self._post_event(next_event))
        if is_accepted:
            self._delivered_probe_id = next_event["id"]
        return is_accepted

    def _post_event(self, event: dict[str, Any]) -> int:
        """Post `event`, and return the HTTP status code."""
        try:
            response = self._pool.request("POST", self._url, json=event, headers=self._headers, preload_content=False)
        except urllib3.exceptions.HTTPError as error:
            self._failing_since_s = None
            route = "the network" if self._pool.proxy is None else "HTTPS_PROXY, HTTP_PROXY, NO_PROXY"
            raise UserError(f"no response ({type(error).__name__})", f"check the URL, {route} and TLS") from None
        response.close()
        return response.status


def _create_pool(url: str) -> urllib3.PoolManager:
    """Return a connection pool for `url`, which uses the proxy that the environment variables select for it.

    A `requests.Session` would also replace the system's certificate authorities, and add credentials from `.netrc`.
    """
    options: dict[str, Any] = {"timeout": _REQUEST_TIMEOUT_S, "retries": False}
    proxy_url = select_proxy(url, get_environ_proxies(url))
    if not proxy_url:
        return urllib3.PoolManager(**options)
    try:
        pool: urllib3.PoolManager = HTTPAdapter().proxy_manager_for(
            proxy_url if "://" in proxy_url else f"http://{proxy_url}", **options
        )
    except ValueError:
        raise UserError(
            "outputs.webhook: HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is not a supported proxy URL",
            "write it as http://host:port, or add the webhook's host to NO_PROXY",
        ) from None
    return pool


def _is_success(status: int) -> bool:
    return 200 <= status < 300
