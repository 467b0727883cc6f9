"""Sends authenticated and verified HTTP requests to a camera."""

from typing import Any
from urllib.parse import unquote, urlsplit

import requests
from requests.adapters import HTTPAdapter
from requests.auth import HTTPBasicAuth, HTTPDigestAuth

from runtime.common.errors import UserError
from runtime.sources.messages import OPEN_TIMEOUT_S, CaptureRequest, LoginRefusedError
from runtime.sources.network import STREAM_NOT_FOUND_MESSAGE, TLS_FAILED_MESSAGE
from runtime.sources.tls import diagnose_certificate, get_ca_file


class PinnedCertificateAdapter(HTTPAdapter):
    """Accepts only the certificate with the SHA-256 `fingerprint`, regardless of its issuer and host name."""

    def __init__(self, fingerprint: str) -> None:
        super().__init__()
        self._fingerprint = fingerprint

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        super().cert_verify(conn, url, False, cert)
        conn.assert_fingerprint = self._fingerprint


class HttpCameraClient:
    """Requests URLs with digest authentication, or with basic authentication if the camera has no other.

    The credentials and the pinned certificate of `request` apply only to the scheme, host and port of its source.
    """

    def __init__(self, request: CaptureRequest) -> None:
        url = urlsplit(request.source.target)
        netloc = url.netloc.rpartition("@")[2]
        self._url = url._replace(netloc=netloc, path=url.path or "/").geturl()
        self._origin = f"{url.scheme}://{netloc}/".lower()
        self._credentials = unquote(url.username or ""), unquote(url.password or "")
        self._auth: HTTPBasicAuth | HTTPDigestAuth | None = HTTPDigestAuth(*self._credentials) if url.username else None
        self._fingerprint = request.options.certificate_sha256
        self.read_timeout_s = request.read_timeout_s
        self._session = requests.Session()
        self._session.headers.update({"Accept-Encoding": "identity", "Cache-Control": "no-cache"})
        if self._fingerprint:
            self._session.mount(self._origin, PinnedCertificateAdapter(self._fingerprint))

    def send_request(self, url: str | None = None, headers: dict[str, str] | None = None) -> requests.Response:
        """Return the streaming response to a GET of `url` (default: the source). Raise `UserError` for an error."""
        url = url or self._url
        auth = self._auth if self._is_camera_url(url) else None
        timeouts_s = OPEN_TIMEOUT_S, self.read_timeout_s
        try:
            response = self._session.get(
                url, headers=headers, auth=auth, stream=True, timeout=timeouts_s, verify=get_ca_file()
            )
        except requests.exceptions.SSLError as error:
            failed_url = (error.request and error.request.url) or url  # The request may have been redirected.
            if not self._is_camera_url(failed_url):
                raise UserError(
                    f"the TLS connection to {urlsplit(failed_url).hostname} failed",
                    "if its certificate is private, set SSL_CERT_FILE to its authority",
                ) from None
            raise UserError(diagnose_certificate(failed_url, self._fingerprint) or TLS_FAILED_MESSAGE) from None
        if response.ok:
            return response
        response.close()
        challenge = response.headers.get("WWW-Authenticate", "").lower()
        if response.status_code == 401 and "digest" not in challenge and isinstance(auth, HTTPDigestAuth):
            self._auth = HTTPBasicAuth(*(credential.encode() for credential in self._credentials))
            return self.send_request(url, headers)
        if response.status_code in (401, 403):
            raise LoginRefusedError
        if response.status_code == 404:
            raise UserError(STREAM_NOT_FOUND_MESSAGE)
        raise UserError(f"the camera responds with HTTP status {response.status_code}", "check the URL and the camera")

    def close(self) -> None:
        self._session.close()

    def _is_camera_url(self, url: str) -> bool:
        return url.lower().startswith(self._origin)
