"""Queries one camera or recorder for its streams over ONVIF."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Any
from urllib.parse import urlsplit

import requests
from onvif import CacheMode
from onvif.services import Device, Media, Media2
from onvif.utils import ONVIFOperationException
from zeep.exceptions import Fault, TransportError
from zeep.wsse.username import UsernameToken

from runtime.common.errors import UserError
from runtime.common.types import Size
from runtime.sources.http_client import PinnedCertificateAdapter
from runtime.sources.messages import OPEN_TIMEOUT_S, LoginRefusedError
from runtime.sources.network import TLS_FAILED_MESSAGE
from runtime.sources.tls import diagnose_certificate, get_ca_file

logger = logging.getLogger(__name__)

_MEDIA_NAMESPACE = "http://www.onvif.org/ver10/media/wsdl"
_MEDIA2_NAMESPACE = "http://www.onvif.org/ver20/media/wsdl"
_DEFAULT_FPS = 25.0
_VIDEO_CONTENT_TYPES = ("multipart/x-mixed-replace", "video/")


@dataclass(frozen=True)
class OnvifStream:
    """One media profile of an ONVIF device."""

    source_token: str
    """Identifies the recorder channel or camera sensor that the stream shows."""
    name: str
    codec: str
    size_wh: Size
    fps: float | None
    sensor_wh: Size | None
    url: str
    """The URL on the queried host, without user information. Some cameras put the password in its path or query."""

    @property
    def pixels_per_second(self) -> float:
        return self.size_wh[0] * self.size_wh[1] * (self.fps or _DEFAULT_FPS)


def select_cheapest_stream(streams: list[OnvifStream], min_side_px: int) -> OnvifStream:
    """Return the stream with the lowest pixel rate whose long side is at least `min_side_px`, or else the largest.

    JPEG streams rank last, because they are not decoded in hardware.
    """
    required_side_px = min(min_side_px, max(max(stream.size_wh) for stream in streams))
    candidates = [stream for stream in streams if max(stream.size_wh) >= required_side_px]
    return min(candidates, key=lambda stream: ("JPEG" in stream.codec, stream.pixels_per_second))


def query_streams(address: str, user: str, password: str, fingerprint: str | None = None) -> list[OnvifStream]:
    """Return the streams of the device at `address`, which is a host, a host:port or an HTTP URL.

    No other host is contacted, and a rejected `user` and `password` are tried only once. If `fingerprint` is
    given, it identifies the only TLS certificate to accept.
    """
    logging.getLogger("onvif").setLevel(logging.CRITICAL)  # The library would log each fault with the camera's text.
    client = _OnvifClient(address, user, password, fingerprint)
    try:
        streams = client.fetch_streams()
    except ONVIFOperationException as error:
        if isinstance(error.original_exception, requests.exceptions.SSLError):
            message = diagnose_certificate(f"https://{client.netloc}", fingerprint, "--certificate-sha256")
            raise UserError(message or TLS_FAILED_MESSAGE) from None
        raise _translate_error(error.original_exception, client.netloc) from None
    if not streams:
        raise UserError(f"{client.netloc} has no video stream", "add a media profile in the camera's settings")
    return streams


class _OnvifClient:
    def __init__(self, address: str, user: str, password: str, fingerprint: str | None) -> None:
        try:
            url = urlsplit(address if "://" in address else f"http://{address}")
            self._port = url.port or (443 if url.scheme == "https" else 80)
        except ValueError:
            url = None
        if not url or not url.hostname or url.scheme not in ("http", "https") or "@" in address:
            # The message omits `address`, which may contain a password.
            raise UserError("the address is not a host", "use HOST or HOST:PORT, and pass the user name with --user")
        if fingerprint and url.scheme != "https":
            raise UserError("--certificate-sha256 is set, but the address does not use TLS", "start it with https://")
        self._url = url
        self._fingerprint = fingerprint
        self._faults: dict[str, Exception] = {}
        self._user = user
        self._password = password
        self._host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
        self.netloc = f"{self._host}:{self._port}"
        self._clock_offset = timedelta()

    def fetch_streams(self) -> list[OnvifStream]:
        """Return the streams of the first media service that has any. Raise the first fault if none has."""
        device_path = self._url.path if self._url.path.strip("/") else "/onvif/device_service"
        device = self._create_service(Device, device_path)
        self._measure_clock_offset(device)
        service_paths = self._fetch_service_paths(device)
        # Media2 is preferred because the older service cannot describe H.265.
        for namespace, service_class in ((_MEDIA2_NAMESPACE, Media2), (_MEDIA_NAMESPACE, Media)):
            if namespace not in service_paths:
                continue
            media = self._create_service(service_class, service_paths[namespace])
            if streams := self._fetch_service_streams(media):
                for name in self._faults:
                    logger.warning("%s is skipped, because the device returned an error for it", name)
                return streams
        if self._faults:
            raise next(iter(self._faults.values()))
        return []

    def _fetch_service_streams(self, media: Any) -> list[OnvifStream]:
        is_media2 = isinstance(media, Media2)
        profiles: list[Any] = []
        streams = []
        with self._record_fault("the Media2 service" if is_media2 else "the Media service", is_first_login=True):
            profiles = self._call_operation(media, "GetProfiles", **({"Type": ["All"]} if is_media2 else {})) or []
        for profile in profiles:
            with self._record_fault(f"profile {(profile.Name or profile.token)!r}"):
                if stream := (self._fetch_media2_stream if is_media2 else self._fetch_media_stream)(media, profile):
                    streams.append(stream)
        return streams

    def _fetch_media2_stream(self, media: Any, profile: Any) -> OnvifStream | None:
        if not ((configurations := profile.Configurations) and configurations.VideoEncoder):
            return None
        url = self._call_operation(media, "GetStreamUri", Protocol="RTSP", ProfileToken=profile.token)
        return self._build_stream(profile, configurations.VideoSource, configurations.VideoEncoder, url)

    def _fetch_media_stream(self, media: Any, profile: Any) -> OnvifStream | None:
        if not (encoder := profile.VideoEncoderConfiguration):
            return None
        setup = {"Stream": "RTP-Unicast", "Transport": {"Protocol": "RTSP"}}
        url = self._call_operation(media, "GetStreamUri", StreamSetup=setup, ProfileToken=profile.token).Uri
        return self._build_stream(profile, profile.VideoSourceConfiguration, encoder, url)

    @contextmanager
    def _record_fault(self, name: str, is_first_login: bool = False) -> Iterator[None]:
        """Record and suppress an error or an incomplete response for the service or profile `name`.

        If `is_first_login`, a rejected login propagates, because further attempts could lock the account. A later
        rejection means only that the user has no access to that profile.
        """
        try:
            yield
        except ONVIFOperationException as error:
            if is_first_login and _is_authentication_error(error.original_exception):
                raise
            self._faults[name] = error
        except (AttributeError, TypeError, ValueError):
            self._faults[name] = UserError(f"{self.netloc} sent an incomplete {name}", "check the camera's profiles")

    def _create_service(self, service_class: Any, path: str) -> Any:
        """Create a client for the service at `path` that answers HTTP digest challenges.

        `_call_operation` also adds a WS-Security token, because a camera may require either scheme.
        """
        service = service_class(
            xaddr=f"{self._url.scheme}://{self.netloc}{path}",
            host=self._host,
            port=self._port,
            username=self._user,
            password=self._password,
            http_digest=True,
            timeout=OPEN_TIMEOUT_S,
            cache=CacheMode.NONE,
            verify_ssl=get_ca_file(),
        )
        session = service.operator.client.transport.session
        session.hooks["response"].append(self._check_response)
        if self._fingerprint:
            session.mount("https://", PinnedCertificateAdapter(self._fingerprint))
        return service

    def _check_response(self, response: requests.Response, **_: Any) -> None:
        """Reject a redirect to another host, an endless body or a failed login, before the body is read.

        zeep discards the status code of a response whose body is well-formed XML, as many error pages are.
        """
        request = response.request
        if response.is_redirect and urlsplit(response.headers["Location"]).hostname not in (None, self._url.hostname):
            raise UserError(f"{self.netloc} redirects to another host", "give the camera's own address")
        if response.headers.get("Content-Type", "").lower().startswith(_VIDEO_CONTENT_TYPES):
            raise UserError(f"{self.netloc} sent video instead of an ONVIF response", "use its URL as a source")
        has_token = isinstance(request.body, bytes) and b"UsernameToken" in request.body
        if response.status_code in (401, 403) and (has_token or "Authorization" in request.headers):
            raise LoginRefusedError

    def _measure_clock_offset(self, device: Any) -> None:
        """Read the clock of `device`. It is often wrong, and the camera rejects a token that does not match it."""
        try:
            utc = device.operator.call("GetSystemDateAndTime").UTCDateTime
            date, time = utc.Date, utc.Time
            camera_time = datetime(
                date.Year, date.Month, date.Day, time.Hour, time.Minute, time.Second, tzinfo=timezone.utc
            )
            self._clock_offset = camera_time - datetime.now(timezone.utc)
        except ONVIFOperationException as error:
            if not isinstance(error.original_exception, Fault | TransportError):  # The request may need a token.
                raise
        except (AttributeError, TypeError, ValueError):
            pass  # The camera does not report a valid time, so the local time is used.

    def _call_operation(self, service: Any, operation: str, **arguments: Any) -> Any:
        created = datetime.now(timezone.utc) + self._clock_offset
        service.operator.client.wsse = UsernameToken(self._user, self._password, use_digest=True, created=created)
        return service.operator.call(operation, **arguments)

    def _fetch_service_paths(self, device: Any) -> dict[str, str]:
        """Return each service's URL path by namespace. The reported hosts are unreachable behind NAT."""
        try:
            services = self._call_operation(device, "GetServices", IncludeCapability=False)
            addresses = {service.Namespace: service.XAddr for service in services}
        except ONVIFOperationException as error:
            if _is_authentication_error(error.original_exception):
                raise
            media = self._call_operation(device, "GetCapabilities", Category=["Media"]).Media
            addresses = {_MEDIA_NAMESPACE: media.XAddr} if media else {}
        return {namespace: urlsplit(address).path for namespace, address in addresses.items()}

    def _build_stream(self, profile: Any, source: Any, encoder: Any, url: str) -> OnvifStream:
        url_parts = urlsplit(url)
        size_wh = encoder.Resolution.Width, encoder.Resolution.Height
        if not url_parts.scheme or min(size_wh) <= 0:
            raise ValueError("the profile has no URL or no resolution")
        bounds = source and source.Bounds
        return OnvifStream(
            source_token=source.SourceToken if source else "",
            name=profile.Name or profile.token,
            codec=str(encoder.Encoding).upper(),
            size_wh=size_wh,
            fps=encoder.RateControl.FrameRateLimit if encoder.RateControl else None,
            sensor_wh=(bounds.width, bounds.height) if bounds and bounds.width and bounds.height else None,
            url=url_parts._replace(netloc=self._host + (f":{url_parts.port}" if url_parts.port else "")).geturl(),
        )


def _is_authentication_error(error: Exception) -> bool:
    if isinstance(error, LoginRefusedError):
        return True
    subcodes = [str(code) for code in getattr(error, "subcodes", None) or ()]
    return bool(re.search(r"(?i)authori[sz]|authenticat", f"{error} {getattr(error, 'code', '')} {subcodes}"))


def _translate_error(error: Exception, netloc: str) -> UserError:
    if isinstance(error, requests.RequestException):
        return UserError(
            f"{netloc} does not respond", "check the address; ONVIF is often on port 80, 8000, 8080 or 2020"
        )
    if _is_authentication_error(error):
        refusal = LoginRefusedError()
        return UserError(refusal.cause, f"{refusal.remedy}; some cameras need a separate user for ONVIF")
    if isinstance(error, UserError):
        return error
    return UserError(f"{netloc} sent no valid ONVIF response", "enable ONVIF in the camera, and check its port")
