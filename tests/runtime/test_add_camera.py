"""Tests of `runtime.add_camera`, against a fake ONVIF camera that has a wrong clock and reports a private address."""

import base64
import hashlib
import re
from urllib.parse import quote

import pytest

from runtime.add_camera import generate_cameras_yaml
from runtime.common.errors import UserError
from runtime.site.settings import load_site
from runtime.sources import read_frames
from tests.support.cameras import PASSWORD, FakeHttpCamera, MediaServer, write_demo_clip
from tests.support.certificates import SelfSignedCertificate
from tests.support.commands import run_module
from tests.support.processes import find_free_port

pytest.importorskip("onvif")

ONVIF_NAMESPACE = "http://www.onvif.org"
PRIVATE_HOST = "camera.invalid"
# Each profile lists its source token, codec, width, height and frame rate.
PROFILES = {
    "main": ("a", "H264", 3840, 2160, 25),
    "jpeg": ("a", "JPEG", 1280, 720, 5),
    "third": ("a", "H264", 1280, 720, 15),
    "sub": ("a", "H264", 640, 360, 15),
    "small": ("b", "H264", 704, 576, 25),
}


class FakeOnvifCamera(FakeHttpCamera):
    """Answers ONVIF requests. `api_level` 0 supports only GetCapabilities, 1 adds GetServices, and 2 adds Media2."""

    def __init__(self, api_level, rtsp_port=554, digest_algorithm=None, tls=None):
        super().__init__(login=digest_algorithm and f"viewer:{PASSWORD}", tls=tls)
        self.fault_codes = {}
        """Maps a URL path or a profile token to the code of the fault that it returns."""
        self.api_level, self.rtsp_port, self.digest_algorithm = api_level, rtsp_port, digest_algorithm
        self.routes = dict.fromkeys(("/onvif/device_service", "/m1", "/m2"), self._handle_soap_request)

    def _handle_soap_request(self, handler):
        request = handler.body.decode()
        operation = re.search(r"Body><\w+:(\w+)", request)[1]
        profile_match = re.search(r"ProfileToken>(\w+)", request)
        service = {"/m1": "ver10/media", "/m2": "ver20/media"}.get(handler.path, "ver10/device")
        if operation != "GetSystemDateAndTime" and not self.digest_algorithm and not self._has_valid_token(request):
            self.failed_login_count += 1
            status, body = 400, self._render_fault("NotAuthorized")
        elif code := self.fault_codes.get(handler.path) or self.fault_codes.get(profile_match and profile_match[1]):
            status, body = 500, self._render_fault(code)
        elif operation == "GetServices" and not self.api_level:
            status, body = 500, self._render_fault("ActionNotSupported")
        else:
            renderers = {
                "GetSystemDateAndTime": self._render_date_and_time,
                "GetServices": self._render_services,
                "GetCapabilities": self._render_capabilities,
                "GetProfiles": self._render_profiles,
                "GetStreamUri": self._render_stream_uri,
            }
            content = renderers[operation](request, handler.path == "/m2")
            tag = f"m:{operation}Response"
            status, body = 200, f'<{tag} xmlns:m="{ONVIF_NAMESPACE}/{service}/wsdl">{content}</{tag}>'
        namespaces = 'xmlns:s="http://www.w3.org/2003/05/soap-envelope"'
        namespaces += f' xmlns="{ONVIF_NAMESPACE}/ver10/schema" xmlns:e="{ONVIF_NAMESPACE}/e"'
        envelope = f"<s:Envelope {namespaces}><s:Body>{body}</s:Body></s:Envelope>"
        handler.send_reply(status, {"Content-Type": "application/soap+xml"}, envelope.encode())

    def _has_valid_token(self, request):
        nonce, created, received_digest = (
            re.search(rf":{name}[^>]*>([^<]+)", request)[1] for name in ("Nonce", "Created", "Password")
        )
        expected_digest = hashlib.sha1(base64.b64decode(nonce) + created.encode() + PASSWORD.encode()).digest()
        return base64.b64decode(received_digest) == expected_digest and created.startswith("2003-04-05T06")

    def _render_fault(self, code):
        codes = f"<s:Code><s:Value>s:Sender</s:Value><s:Subcode><s:Value>e:{code}</s:Value></s:Subcode></s:Code>"
        return f"<s:Fault>{codes}<s:Reason><s:Text>No</s:Text></s:Reason></s:Fault>"

    def _render_date_and_time(self, *_):
        time = "<Time><Hour>6</Hour><Minute>7</Minute><Second>8</Second></Time>"
        date = "<Date><Year>2003</Year><Month>4</Month><Day>5</Day></Date>"
        kind = "<DateTimeType>Manual</DateTimeType><DaylightSavings>false</DaylightSavings>"
        return f"<m:SystemDateAndTime>{kind}<UTCDateTime>{time}{date}</UTCDateTime></m:SystemDateAndTime>"

    def _render_services(self, *_):
        return "".join(
            f"<m:Service><m:Namespace>{ONVIF_NAMESPACE}/ver{version}0/media/wsdl</m:Namespace>"
            f"<m:XAddr>http://{PRIVATE_HOST}/m{version}</m:XAddr></m:Service>"
            for version in range(1, self.api_level + 1)
        )

    def _render_capabilities(self, *_):
        return f"<m:Capabilities><Media><XAddr>http://{PRIVATE_HOST}/m1</XAddr></Media></m:Capabilities>"

    def _render_profiles(self, _, is_media2):
        text = ""
        for token, (source_token, codec, width, height, fps) in PROFILES.items():
            common_fields = "<Name>n</Name><UseCount>1</UseCount>"
            source = f"{common_fields}<SourceToken>{source_token}</SourceToken>"
            source += '<Bounds x="0" y="0" width="1920" height="1080"/>'
            encoder = f"{common_fields}<Encoding>{codec}</Encoding>"
            encoder += f"<Resolution><Width>{width}</Width><Height>{height}</Height></Resolution>"
            encoder += "" if is_media2 else "<Quality>1</Quality>"
            encoder += f"<RateControl><FrameRateLimit>{fps}</FrameRateLimit></RateControl>"
            if is_media2:
                profile_xml = f"<m:Name>{token}</m:Name><m:Configurations><m:VideoSource>{source}</m:VideoSource>"
                profile_xml += f"<m:VideoEncoder>{encoder}</m:VideoEncoder></m:Configurations>"
            else:
                profile_xml = f"<Name>{token}</Name><VideoSourceConfiguration>{source}</VideoSourceConfiguration>"
                profile_xml += f"<VideoEncoderConfiguration>{encoder}</VideoEncoderConfiguration>"
            text += f'<m:Profiles token="{token}">{profile_xml}</m:Profiles>'
        return text

    def _render_stream_uri(self, request, is_media2):
        token = re.search(r"ProfileToken>(\w+)", request)[1]
        query = f"?pwd={quote(PASSWORD, safe='')}" if token == "sub" else ""
        url = f"rtsp://{PRIVATE_HOST}:{self.rtsp_port}/{token}{query}"
        return f"<m:Uri>{url}</m:Uri>" if is_media2 else f"<m:MediaUri><Uri>{url}</Uri></m:MediaUri>"


def test_command_prints_site_file_with_playable_camera(tmp_path, monkeypatch):
    monkeypatch.setenv("CAMERA_PASSWORD", PASSWORD)
    with MediaServer(tmp_path) as server, FakeOnvifCamera(2, server.port) as camera:
        server.publish_stream("third", write_demo_clip(tmp_path / "clip.mp4", seconds=2))
        process = run_module("runtime.add_camera", camera.address, "--user", "viewer")
        assert (process.returncode, process.stderr) == (
            0,
            "camera 2 has no stream of 1024 px, so distant people may be missed\n",
        )
        assert PASSWORD[:4] not in process.stdout and process.stdout.count('# aspect: "1920:1080"') == 1
        (tmp_path / "site.yaml").write_text(process.stdout)
        first_source, second_source = (
            entry.source.get_secret_value() for entry in load_site(tmp_path / "site.yaml").cameras.values()
        )
        assert (first_source, second_source) == (server.get_url("third"), server.get_url("small"))
        assert next(read_frames(first_source)).shape == (120, 160, 3)


@pytest.mark.parametrize(
    ("api_level", "digest_algorithm", "min_side_px", "expected_profile"),
    [(0, None, 2048, "main"), (1, "MD5", 600, "sub")],
)
def test_older_onvif_versions_and_http_digest_are_supported(api_level, digest_algorithm, min_side_px, expected_profile):
    with FakeOnvifCamera(api_level, digest_algorithm=digest_algorithm) as camera:
        text = generate_cameras_yaml(camera.address, "viewer", PASSWORD, "P", min_side_px)
        assert camera.failed_login_count == 0
    assert text.splitlines()[2].startswith(f'    source: "rtsp://viewer:${{P}}@127.0.0.1:554/{expected_profile}')


@pytest.mark.parametrize("digest_algorithm", [None, "SHA-256"])
def test_wrong_password_is_tried_once(digest_algorithm):
    with FakeOnvifCamera(1, digest_algorithm=digest_algorithm) as camera:
        with pytest.raises(UserError, match="refused the login"):
            generate_cameras_yaml(camera.address, "viewer", "wrong", "P", 1024)
        assert camera.failed_login_count == 1


@pytest.mark.parametrize("page", [b"<html><body>Error 401</body></html>", b"<p>not XML"])
def test_login_that_is_rejected_with_an_html_page_is_tried_once(page):
    def reject_request(handler):
        login_flags.append(b"UsernameToken" in handler.body)
        handler.send_reply(401, {"Content-Type": "text/html"}, page)

    login_flags = []
    with FakeHttpCamera() as camera:
        camera.routes["/onvif/device_service"] = reject_request
        with pytest.raises(UserError, match="refused the login"):
            generate_cameras_yaml(camera.address, "viewer", "wrong", "P", 1024)
    assert login_flags == [False, True]


def test_redirect_to_another_host_is_not_followed():
    with FakeHttpCamera() as camera, FakeOnvifCamera(1) as other_camera:
        headers = {"Location": f"http://{other_camera.address.replace('127.0.0.1', 'localhost')}/onvif/device_service"}
        camera.routes["/onvif/device_service"] = lambda handler: handler.send_reply(307, headers, b"moved")
        with pytest.raises(UserError, match="redirects to another host"):
            generate_cameras_yaml(camera.address, "viewer", PASSWORD, "P", 1024)


def test_profile_without_a_resolution_is_skipped(monkeypatch, caplog):
    monkeypatch.setitem(PROFILES, "small", ("b", "H264", 0, 0, 25))
    with FakeOnvifCamera(1) as camera:
        text = generate_cameras_yaml(camera.address, "viewer", PASSWORD, "P", 600)
    assert "Camera 2" not in text and "profile 'small' is skipped" in caplog.text


@pytest.mark.parametrize(
    ("fault_codes", "expected_stream_count", "expected_warning"),
    [
        ({"main": "IncompleteConfiguration", "sub": "NotAuthorized"}, 3, "profile 'main' is skipped"),
        ({"/m2": "ActionNotSupported"}, 5, "Media2 service is skipped"),
    ],
)
def test_faulting_profile_or_service_is_skipped(caplog, fault_codes, expected_stream_count, expected_warning):
    with FakeOnvifCamera(2) as camera:
        camera.fault_codes = fault_codes
        text = generate_cameras_yaml(camera.address, "viewer", PASSWORD, "P", 600)
    assert text.count("source:") == expected_stream_count and expected_warning in caplog.text


def test_self_signed_certificate_can_be_pinned(tmp_path):
    certificate = SelfSignedCertificate(tmp_path, "DNS:camera.invalid")
    with FakeOnvifCamera(1, tls=certificate.context) as camera:
        arguments = f"https://{camera.address}", "viewer", PASSWORD, "P", 600
        with pytest.raises(UserError, match=f"{certificate.fingerprint}, set --certificate-sha256"):
            generate_cameras_yaml(*arguments, "0" * 64)
        assert "source:" in generate_cameras_yaml(*arguments, certificate.fingerprint)


def test_non_onvif_address_raises_descriptive_error():
    with FakeHttpCamera() as server:
        server.routes["/onvif/device_service"] = lambda handler: handler.send_reply(404, {}, b"nothing")
        for address, expected_message in (
            (server.address, "enable ONVIF"),
            (f"{server.address}/video", "sent video instead"),
            (f"127.0.0.1:{find_free_port()}", "does not respond;"),
            ("viewer:secret@127.0.0.1", "not a host"),
        ):
            with pytest.raises(UserError, match=expected_message):
                generate_cameras_yaml(address, "viewer", "secret", "P", 1024)
