"""Tests of certificate verification and pinning for each protocol that uses TLS."""

import re
import ssl
from pathlib import Path
from urllib.parse import quote

import certifi
import pytest

from runtime.common.errors import UserError
from runtime.config.cameras import CameraConfig
from runtime.sources import open_feed
from runtime.sources.address import parse_source
from runtime.sources.feed import FeedOptions
from runtime.sources.tls import get_ca_file
from tests.runtime.sources.support import capture_frames
from tests.support.cameras import PASSWORD, FakeHttpCamera, MediaServer, write_demo_clip
from tests.support.certificates import SelfSignedCertificate
from tests.support.processes import find_free_port, run_ffmpeg, wait_until


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return SelfSignedCertificate(tmp_path_factory.mktemp("certificate"))


@pytest.fixture(scope="module")
def misnamed_certificate(tmp_path_factory):
    return SelfSignedCertificate(tmp_path_factory.mktemp("certificate"), "DNS:camera.invalid")


@pytest.fixture(scope="module")
def clip_path(tmp_path_factory):
    return write_demo_clip(tmp_path_factory.mktemp("clip") / "clip.mp4", seconds=2)


def serve_file(server, path, content=None):
    """Serve the file at `path`, or `content` in its place, with support for byte ranges."""
    content = content or path.read_bytes()

    def send_content(handler):
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d+)", handler.headers.get("Range", "")):
            return handler.send_reply(206, {}, content[int(byte_range[1]) : int(byte_range[2]) + 1])
        handler.send_reply(200, {}, content)

    server.routes[f"/{path.name}"] = send_content


def write_playlist(directory, clip_path, *options):
    return run_ffmpeg("-i", clip_path, "-c", "copy", "-hls_time", 1, *options, directory / "live.m3u8")


def test_certifi_is_used_if_system_has_no_default_ca_file(monkeypatch):
    paths = ssl.get_default_verify_paths()._replace(cafile=None)
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    assert get_ca_file() == certifi.where() and Path(get_ca_file()).is_file()


def test_only_pinned_certificate_is_accepted_for_every_protocol(tmp_path, monkeypatch, misnamed_certificate, clip_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(misnamed_certificate.path))  # Trusting it does not fix its name.
    certificate, rtsps_port, rtmps_port = misnamed_certificate, find_free_port(), find_free_port()
    settings = {"rtspsAddress": f"127.0.0.1:{rtsps_port}", "rtmpsAddress": f"127.0.0.1:{rtmps_port}"}
    for protocol in ("rtsp", "rtmp"):
        settings[f"{protocol}Encryption"] = "optional"
        settings[f"{protocol}ServerKey"] = str(certificate.key_path)
        settings[f"{protocol}ServerCert"] = str(certificate.path)
    with (
        FakeHttpCamera(tls=certificate.context) as camera,
        MediaServer(tmp_path, extra_protocols=["rtmp"], **settings) as server,
    ):
        server.publish_stream("public", clip_path)
        wait_until(lambda: is_streaming(f"rtsp://127.0.0.1:{server.port}/public"))
        write_playlist(tmp_path, clip_path)
        for path in (clip_path, *tmp_path.glob("live*")):
            serve_file(camera, path)
        urls = [f"https://{camera.address}/{name}" for name in ("video", "snapshot.jpg", "clip.mp4", "live.m3u8")]
        urls += [f"rtsps://viewer:{quote(PASSWORD, safe='')}@127.0.0.1:{rtsps_port}/public"]
        for url in (*urls, f"rtmps://127.0.0.1:{rtmps_port}/public"):
            request_count = camera.request_count
            with pytest.raises(UserError, match=f"not trusted.*{certificate.fingerprint}"):
                capture_frames(url)
            with pytest.raises(UserError, match="does not match certificate_sha256"):
                capture_frames(url, certificate_sha256="0" * 64)
            assert camera.request_count == request_count
            assert capture_frames(url, certificate_sha256=certificate.fingerprint)[0].stored_wh[0] == 160


def is_streaming(url):
    try:
        return capture_frames(url)
    except UserError:
        return False


@pytest.mark.parametrize("options", [(), ("-hls_segment_type", "fmp4", "-hls_flags", "single_file")])
def test_hls_over_https_plays_after_login_and_redirect(tmp_path, monkeypatch, certificate, clip_path, options):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate.path))
    write_playlist(tmp_path, clip_path, *options)
    with FakeHttpCamera(login="viewer:secret", tls=certificate.context) as camera:
        for path in tmp_path.iterdir():
            serve_file(camera, path)
        serve_file(camera, Path("index.m3u8"), b"#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1000\nold/live.m3u8\n")
        camera.routes["/old/live.m3u8"] = lambda handler: handler.send_reply(302, {"Location": "/live.m3u8"})
        frames = capture_frames(f"https://viewer:secret@{camera.address}/index.m3u8", frame_count=12)
    assert [frame.is_key_frame for frame in frames] == [index % 10 == 0 for index in range(12)]


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_hls_segments_on_another_host_are_verified_and_receive_no_credentials(
    tmp_path, monkeypatch, certificate, misnamed_certificate, clip_path, scheme
):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate.path))
    with (
        FakeHttpCamera(login="viewer:secret", tls=certificate.context if scheme == "https" else None) as camera,
        FakeHttpCamera(tls=misnamed_certificate.context) as untrusted_host,
        FakeHttpCamera(login="another:login", tls=certificate.context) as trusted_host,
    ):
        for host, expected_message in ((untrusted_host, "TLS connection"), (trusted_host, "refused the login")):
            serve_file(camera, write_playlist(tmp_path, clip_path, "-hls_base_url", f"https://{host.address}/"))
            with pytest.raises(UserError, match=expected_message):
                capture_frames(f"{scheme}://viewer:secret@{camera.address}/live.m3u8")
            (tmp_path / "live.m3u8").unlink()
    assert untrusted_host.request_count == trusted_host.failed_login_count == 0


def test_encrypted_hls_segments_are_refused_over_https(certificate):
    playlist = b'#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-KEY:METHOD=AES-128,URI="key"\n#EXTINF:1,\nlive0.ts\n'
    with FakeHttpCamera(tls=certificate.context) as camera:
        serve_file(camera, Path("live.m3u8"), playlist)
        with pytest.raises(UserError, match="AES-128"):
            capture_frames(f"https://{camera.address}/live.m3u8", certificate_sha256=certificate.fingerprint)


def test_fingerprint_is_normalized_from_openssl_notation():
    camera = CameraConfig.model_validate({"source": "https://127.0.0.1/a", "certificate_sha256": ":".join(["AB"] * 32)})
    assert camera.get_feed_options().certificate_sha256 == "ab" * 32


def test_pin_on_source_without_tls_is_rejected():
    with pytest.raises(UserError, match="does not use TLS"):
        open_feed(parse_source("rtsp://127.0.0.1/a"), FeedOptions(certificate_sha256="0" * 64))


def test_pinned_video_file_is_not_requested_through_the_http_proxy(monkeypatch, certificate, clip_path):
    with FakeHttpCamera(tls=certificate.context) as camera, FakeHttpCamera() as proxy:
        for name in ("no_proxy", "NO_PROXY", "https_proxy", "HTTPS_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", f"http://{proxy.address}")
        serve_file(camera, clip_path)
        assert capture_frames(f"https://{camera.address}/clip.mp4", certificate_sha256=certificate.fingerprint)
    assert proxy.request_count == 0
