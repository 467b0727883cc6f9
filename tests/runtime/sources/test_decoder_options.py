"""Tests of decoder preference and fallback. GStreamer's test source acts as the camera."""

import os
import signal
import statistics
from contextlib import closing

import pytest

from runtime.common.errors import UserError
from runtime.sources import decoder_options, gstreamer, hardware_decoding, live
from runtime.sources.address import Source, parse_source
from runtime.sources.decoder_options import DecoderOption, list_decoder_options
from runtime.sources.decoding import VideoDemuxer
from runtime.sources.hardware_decoding import GStreamerDecoder
from tests.support.cameras import FeedCollector, MediaServer, require_gstreamer, write_demo_clip
from tests.support.capture_processes import list_capture_pids
from tests.support.processes import run_ffmpeg, wait_until

TEST_SOURCE_PIPELINE = "videotestsrc is-live=true pattern=snow ! video/x-raw,width=160,height=120,framerate=10/1"
STALLED_PIPELINE = "appsrc is-live=true"


def patch_decoder_options(monkeypatch, *options):
    require_gstreamer()
    monkeypatch.setattr(live, "list_decoder_options", lambda *_: list(options))


def test_jetson_prefers_hardware_decoder_and_falls_back_to_non_gstreamer_option(monkeypatch):
    monkeypatch.setattr(decoder_options, "is_jetson", lambda: True)
    monkeypatch.setattr(gstreamer, "is_installed", lambda: True)
    (csi,), rtsp, usb = (list_decoder_options(parse_source(text), "auto") for text in ("csi://1", "rtsp://c/a", "0"))
    assert csi.pipeline.startswith("nvarguscamerasrc sensor-id=1 ")
    assert "nvv4l2decoder" in rtsp[0].pipeline and "nvv4l2decoder mjpeg=1" in usb[0].pipeline
    assert rtsp[0].low_latency_property == "disable-dpb" and "name=decoder" in rtsp[0].pipeline
    assert all(option.scaler.startswith("nvvidconv") for option in (csi, rtsp[0], usb[0]))
    assert rtsp[-1].pipeline is usb[-1].pipeline is None
    assert list_decoder_options(parse_source("rtsp://c/a"), "ffmpeg") == rtsp[-1:]


@pytest.mark.parametrize(
    ("source", "capture_wh", "expected_caps"),
    [
        ("csi://0", None, "width=1640,height=1232"),
        ("csi://1", None, "width=1920,height=1080"),
        ("csi://0", (1280, 720), "width=1280,height=720"),
        ("0", (640, 480), "width=640,height=480"),
    ],
)
def test_capture_size_defaults_to_full_view_of_imx219(tmp_path, monkeypatch, source, capture_wh, expected_caps):
    for index, name in enumerate(["Webcam", "vi-output, imx219 9-0010", "vi-output, imx477 10-001a"]):
        (tmp_path / f"video{index}").mkdir()
        (tmp_path / f"video{index}" / "name").write_text(name)
    monkeypatch.setattr(decoder_options, "_V4L2_DEVICES_DIRECTORY", tmp_path)
    monkeypatch.setattr(decoder_options, "is_jetson", lambda: True)
    monkeypatch.setattr(gstreamer, "is_installed", lambda: True)
    assert expected_caps in list_decoder_options(parse_source(source), "auto", capture_wh)[0].pipeline


@pytest.mark.parametrize(
    ("b_frame_count", "declares_b_frames", "property_name", "expects_frames"),
    [(0, False, "drop", False), (2, True, "drop", True), (2, False, "drop", True), (0, False, "unknown", True)],
)
def test_low_latency_property_is_set_only_without_b_frames(
    tmp_path, b_frame_count, declares_b_frames, property_name, expects_frames
):
    """A valve stands in for the hardware decoder, so setting its property `drop` stops every frame."""
    require_gstreamer()
    options = ["-t", 2, "-s", "160x120", "-g", 10, "-bf", b_frame_count, "-b_strategy", 0]
    clip_path = run_ffmpeg("-i", parse_source("demo").target, *options, tmp_path / "clip.mp4")
    pipeline = "{codec}parse ! valve name=decoder ! avdec_{codec} max-threads=1"
    with closing(VideoDemuxer(str(clip_path))) as demuxer:
        packets = list(demuxer.read_packets())
        decoder = GStreamerDecoder(demuxer, DecoderOption("valve", pipeline, low_latency_property=property_name))
        if b_frame_count and not declares_b_frames:
            decoder._low_latency_property = property_name
        with closing(decoder):
            assert any(decoder.decode_packet(packet) for packet in packets) == expects_frames


def test_slow_gstreamer_decoder_skips_to_a_key_frame_instead_of_queuing_packets(tmp_path, monkeypatch):
    require_gstreamer()
    monkeypatch.setattr(hardware_decoding, "_OUTPUT_WAIT_S", 0.002)
    option = DecoderOption("slow", "{codec}parse ! identity sleep-time=20000 ! avdec_{codec} max-threads=1")
    lags_s = []
    clip_path = write_demo_clip(tmp_path / "clip.mp4", seconds=10, fps=20)
    with closing(VideoDemuxer(str(clip_path))) as demuxer, closing(GStreamerDecoder(demuxer, option)) as decoder:
        for packet in demuxer.read_packets():
            time_s = demuxer.get_packet_time_s(packet)
            frames = decoder.decode_packet(packet)
            lags_s += [time_s - frame.time_s for frame in frames]
    assert lags_s and statistics.median(lags_s[-5:]) < 4


def test_quoted_property_is_not_mistaken_for_an_element():
    require_gstreamer()
    with pytest.raises(UserError, match="element nosuchelement is not installed"):
        gstreamer.GStreamerPipeline(f"filesrc location={decoder_options.quote_property('a ! secret')} ! nosuchelement")


def test_csi_camera_requires_jetson(monkeypatch):
    monkeypatch.setattr(decoder_options, "is_jetson", lambda: False)
    with pytest.raises(UserError, match="needs a Jetson"):
        list_decoder_options(Source("csi", "csi://0", "0"), "auto")


@pytest.mark.parametrize("pipeline", ["{codec}parse ! nosuchdecoder", "{codec}parse ! valve drop=true"])
def test_missing_or_stalled_decoder_falls_back_to_ffmpeg_and_logs_warning(tmp_path, monkeypatch, caplog, pipeline):
    patch_decoder_options(monkeypatch, DecoderOption("the hardware decoder", pipeline), DecoderOption("FFmpeg"))
    with MediaServer(tmp_path) as server:
        server.publish_stream("public", write_demo_clip(tmp_path / "clip.mp4", seconds=2))
        with FeedCollector(f"rtsp://127.0.0.1:{server.port}/public") as collector:
            assert collector.wait_for_next_frame().decoder_name == "FFmpeg"
    assert caplog.text.count("decoded on the CPU by FFmpeg, since the hardware decoder failed") == 1


def test_decoder_that_crashes_its_process_is_skipped(monkeypatch):
    patch_decoder_options(
        monkeypatch, DecoderOption("first", STALLED_PIPELINE), DecoderOption("second", TEST_SOURCE_PIPELINE)
    )
    initial_pids = set(list_capture_pids(os.getpid()))
    with FeedCollector("csi://0") as collector:
        wait_until(lambda: collector.feed._decoder_selector.is_unconfirmed)
        (capture_pid,) = set(list_capture_pids(os.getpid())) - initial_pids
        os.kill(capture_pid, signal.SIGKILL)
        captured = collector.wait_for_next_frame()
    assert (captured.decoder_name, captured.frame.shape) == ("second", (120, 160, 3))


@pytest.mark.parametrize("is_hung", [False, True])
def test_capture_process_releases_camera_on_close_and_is_killed_only_if_hung(tmp_path, monkeypatch, is_hung):
    output_path = tmp_path / "frames"  # filesink flushes its buffer only when the pipeline is stopped.
    branch = f"tee name=t ! queue ! filesink buffer-size=100000000 async=false location={output_path} t."
    patch_decoder_options(monkeypatch, DecoderOption("Argus", f"{TEST_SOURCE_PIPELINE} ! {branch} ! queue"))
    with FeedCollector("csi://0") as collector:
        collector.wait_for_next_frame()
        capture_pid = collector.feed._process.worker.pid
        if is_hung:
            os.kill(capture_pid, signal.SIGSTOP)
    wait_until(lambda: capture_pid not in list_capture_pids(os.getpid()))
    assert (output_path.stat().st_size > 0) is not is_hung
