"""Verifies a camera's TLS certificate, against the trusted authorities or against a pinned SHA-256 fingerprint."""

import hashlib
import select
import socket
import socketserver
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import certifi

from runtime.common.errors import ErrorMessage
from runtime.sources.address import TLS_SCHEMES, get_host_and_port
from runtime.sources.messages import OPEN_TIMEOUT_S

_SHUTDOWN_POLL_INTERVAL_S = 0.1
_CHUNK_BYTES = 2**16
"""This exceeds the size of a TLS record, so a read leaves no decrypted bytes that `select` would miss."""


def get_ca_file() -> str:
    """Return the path of the trusted certificates: SSL_CERT_FILE, the system's file, or else certifi's.

    Ubuntu 22.04 has no default file, and FFmpeg cannot read a directory of certificates.
    """
    return ssl.get_default_verify_paths().cafile or certifi.where()


def open_connection(url: str, fingerprint: str | None) -> socket.socket:
    """Connect to the host of `url`. A TLS certificate must have `fingerprint`, or be trusted if that is None."""
    if urlsplit(url).scheme not in TLS_SCHEMES:
        return socket.create_connection(get_host_and_port(url), OPEN_TIMEOUT_S)
    connection = _connect_tls(url, verifies_chain=not fingerprint)
    if fingerprint and _compute_fingerprint(connection) != fingerprint:
        connection.close()
        raise ssl.SSLCertVerificationError("the certificate does not have the pinned fingerprint")
    return connection


def diagnose_certificate(url: str, fingerprint: str | None, setting: str = "certificate_sha256") -> ErrorMessage | None:
    """Explain why the certificate at `url` is rejected, or return None if it is accepted or cannot be fetched.

    `setting` is the name under which the user gives `fingerprint`.
    """
    with suppress(OSError):
        with suppress(ssl.SSLCertVerificationError), open_connection(url, fingerprint):
            return None
        with _connect_tls(url, verifies_chain=False) as connection:
            actual_fingerprint = _compute_fingerprint(connection)
        remedy = f"if the camera's certificate has the fingerprint {actual_fingerprint}, set {setting} to that"
        if fingerprint:
            return ErrorMessage(f"the certificate does not match {setting}", remedy)
        return ErrorMessage("the certificate is not trusted", f"{remedy}, or set SSL_CERT_FILE to its authority")
    return None


@contextmanager
def open_pinned_tunnel(url: str, fingerprint: str | None) -> Iterator[str]:
    """Yield the URL through which FFmpeg reads `url`, which is `url` itself if `fingerprint` is None.

    FFmpeg cannot pin a certificate, so a relay on the loopback interface makes the TLS connections for it.
    """
    if not fingerprint:
        yield url
        return
    with _PinnedRelay(url, fingerprint) as relay:
        threading.Thread(target=relay.serve_forever, args=(_SHUTDOWN_POLL_INTERVAL_S,), daemon=True).start()
        parts = urlsplit(url)
        user_info, separator, _ = parts.netloc.rpartition("@")
        netloc = f"{user_info}{separator}127.0.0.1:{relay.server_address[1]}"
        try:
            yield parts._replace(scheme=parts.scheme.removesuffix("s"), netloc=netloc).geturl()
        finally:
            relay.shutdown()


class _PinnedRelay(socketserver.ThreadingTCPServer):
    """Forwards each loopback connection to the host of `url`, if its certificate has `fingerprint`."""

    daemon_threads = True

    def __init__(self, url: str, fingerprint: str) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self._url = url
        self._fingerprint = fingerprint

    def finish_request(self, request: Any, client_address: Any) -> None:
        with suppress(OSError), open_connection(self._url, self._fingerprint) as camera:
            while True:
                for sender in select.select([request, camera], [], [])[0]:
                    sender.setblocking(False)  # A TLS record may be incomplete, or contain no application data.
                    try:
                        data = sender.recv(_CHUNK_BYTES)
                    except ssl.SSLWantReadError:
                        continue
                    if not data:
                        return
                    receiver = camera if sender is request else request
                    receiver.settimeout(OPEN_TIMEOUT_S)
                    receiver.sendall(data)


def _connect_tls(url: str, verifies_chain: bool) -> ssl.SSLSocket:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if verifies_chain:
        context.load_verify_locations(get_ca_file())
    else:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    host, port = get_host_and_port(url)
    return context.wrap_socket(socket.create_connection((host, port), OPEN_TIMEOUT_S), server_hostname=host)


def _compute_fingerprint(connection: ssl.SSLSocket) -> str:
    return hashlib.sha256(connection.getpeercert(binary_form=True) or b"").hexdigest()
