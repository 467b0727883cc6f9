"""Tests of video files and directories of images as sources."""

import os
from contextlib import closing

import cv2
import numpy as np
import pytest

from runtime.backends.model_file import DEMO_CLIP
from runtime.common.errors import UserError
from runtime.common.images import write_image
from runtime.common.resize import downscale_frame
from runtime.sources import decoding, open_feed, read_frames
from runtime.sources.address import parse_source
from runtime.sources.decoded_frame import ASPECT_SQUEEZED_FLAG
from runtime.sources.feed import FeedOptions
from runtime.sources.recorded import RecordingReader
from tests.support.cameras import FeedCollector, render_block_scene, write_corrupt_clip, write_demo_clip, write_video
from tests.support.processes import run_ffmpeg, wait_until
from tests.support.sites import BlockCounter, RunningSite, write_site


@pytest.fixture(scope="module")
def clip_path(tmp_path_factory):
    return write_demo_clip(tmp_path_factory.mktemp("clip") / "clip.mp4")


def decode_recording(path, **options):
    reader = RecordingReader(parse_source(str(path)), FeedOptions(**options))
    return [(decoded, decoded.time_s) for decoded in reader.decode_frames()], reader.has_read_errors


def read_positions_s(path, **options):
    frames, has_read_errors = decode_recording(path, **options)
    assert not has_read_errors
    return [round(position_s, 2) for _, position_s in frames]


def test_video_delivers_every_frame_in_order_to_slow_counter(tmp_path):
    write_video(tmp_path / "clip.avi", [render_block_scene(people, people) for people in range(20)])
    path = write_site(tmp_path, cameras={"a": {"source": "clip.avi"}})
    records = RunningSite(path, BlockCounter(delay_s=0.01)).run_to_completion()
    assert [(record["frame"], record["count"], record["position_s"]) for record in records] == [
        (index, index, index / 10) for index in range(20)
    ]


def test_blank_video_frame_has_null_count(tmp_path):
    write_video(tmp_path / "clip.avi", [render_block_scene(2), render_block_scene(2) * 0, render_block_scene(2, 1)])
    records = RunningSite(write_site(tmp_path, cameras={"a": {"source": "clip.avi"}})).run_to_completion()
    assert [(record["status"], record["count"]) for record in records] == [("ok", 2), ("obscured", None), ("ok", 2)]


@pytest.mark.parametrize(
    ("degrees", "expected_zone"), [(0, "top left"), (90, "top right"), (180, "bottom right"), (270, "bottom left")]
)
def test_rotation_is_clockwise_and_zones_use_rotated_frame(tmp_path, degrees, expected_zone):
    write_image(tmp_path / "one.png", render_block_scene(1))
    zones = {
        f"{row} {column}": {"polygon": [[x, y], [x + 0.5, y], [x + 0.5, y + 0.5], [x, y + 0.5]]}
        for row, y in (("top", 0), ("bottom", 0.5))
        for column, x in (("left", 0), ("right", 0.5))
    }
    path = write_site(tmp_path, cameras={"a": {"source": "one.png", "rotate": degrees, "zones": zones}})
    (record,) = RunningSite(path).run_to_completion()
    assert record["zones"][expected_zone] == record["count"] == 1


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_rotation_metadata_matches_ffmpeg_output(clip_path, tmp_path, degrees):
    rotated_path = run_ffmpeg(
        "-i", clip_path, "-t", 0.3, "-c", "copy", "-metadata:s:v", f"rotate={degrees}", tmp_path / "phone.MOV"
    )
    expected_frame = cv2.imread(str(run_ffmpeg("-i", rotated_path, "-frames:v", 1, tmp_path / "shown.png")))
    frame = next(read_frames(str(rotated_path)))
    assert frame.shape == expected_frame.shape
    assert cv2.absdiff(frame, expected_frame).mean() < 3


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_variable_frame_rate_preserves_frame_timestamps(clip_path, tmp_path, suffix):
    variable_rate_arguments = ["-vf", "select='lt(n,10)+not(mod(n,20))'", "-vsync", "vfr", "-preset", "ultrafast"]
    frames, has_read_errors = decode_recording(
        run_ffmpeg("-i", clip_path, *variable_rate_arguments, tmp_path / f"uneven.{suffix}")
    )
    assert [round(position_s, 1) for _, position_s in frames] == [index / 10 for index in (*range(10), 20, 40, 60, 80)]
    assert not has_read_errors


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_truncated_file_delivers_remaining_frames_and_logs_warning(clip_path, tmp_path, caplog, suffix):
    path = run_ffmpeg("-i", clip_path, "-c:v", "mpeg4", "-movflags", "faststart", tmp_path / f"cut.{suffix}")
    assert decode_recording(path)[1] is False
    os.truncate(path, path.stat().st_size // 2)
    frames, has_read_errors = decode_recording(path)
    assert 10 < len(frames) < 90 and has_read_errors
    assert "seems truncated" in caplog.text


def test_trimmed_file_is_not_reported_as_truncated(clip_path, tmp_path):
    frames, has_read_errors = decode_recording(
        run_ffmpeg("-ss", 1.9, "-i", clip_path, "-c", "copy", tmp_path / "trimmed.mp4")
    )
    assert (len(frames), has_read_errors) == (81, False)


@pytest.mark.parametrize("name", ["empty.mp4", "half.mp4", "notes.txt"])
def test_invalid_video_is_rejected_without_console_output(clip_path, tmp_path, capfd, name):
    content = {"empty.mp4": b"", "half.mp4": clip_path.read_bytes()[:20_000], "notes.txt": b"some words\n" * 500}
    (tmp_path / name).write_bytes(content[name])
    with pytest.raises(UserError, match="not a video, or is corrupt or truncated"):
        decode_recording(tmp_path / name)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "name", ["Gare de l'Est, été 100%d.AVI", "concat:a.avi", "18:00 @hall.avi", os.fsdecode(b"caf\xe9.avi")]
)
def test_file_name_with_special_characters_is_readable(tmp_path, monkeypatch, name):
    write_video(tmp_path / "plain.avi", [render_block_scene(1), render_block_scene(2)]).rename(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert len(list(read_frames(name))) == 2


def test_directory_is_read_in_natural_order_skipping_invalid_files(tmp_path, caplog):
    directory = tmp_path / "photos d'été"
    for number, size_wh in ((1, (160, 96)), (2, (96, 160)), (10, (80, 80))):
        write_image(directory / f"{number}.PNG", render_block_scene(number, size_wh=size_wh))
    for invalid_name in ("Thumbs.db", "._1.PNG", "3.jpg"):
        (directory / invalid_name).write_bytes(b"junk")
    site = RunningSite(write_site(tmp_path, cameras={"a": {"source": directory.name}}))
    assert [record["count"] for record in site.run_to_completion()] == [1, 2, 10]
    assert caplog.text.count("skipped") == 1 and "3.jpg" in caplog.text
    assert site.completed is False


def test_directory_without_images_is_rejected(tmp_path):
    with pytest.raises(UserError, match="contains no images"):
        next(read_frames(str(tmp_path)))


def test_demo_clip_has_100_frames():
    frames = list(read_frames("demo"))
    assert len(frames) == 100 and frames[0].dtype == np.uint8


@pytest.mark.parametrize(("codec", "suffix"), [("libx264", "h264"), ("libx265", "h265"), ("libx264", "avi")])
def test_stream_without_timestamps_uses_declared_frame_rate(clip_path, tmp_path, codec, suffix):
    log_arguments = ["-x265-params", "log-level=none"]
    raw_path = run_ffmpeg(
        "-i", clip_path, "-t", 3, "-c:v", codec, "-bf", 2, "-g", 12, *log_arguments, tmp_path / f"export.{suffix}"
    )
    assert read_positions_s(raw_path) == [index / 10 for index in range(30)]


def test_stream_without_frame_rate_logs_warning(clip_path, tmp_path, caplog):
    assert len(read_positions_s(run_ffmpeg("-i", clip_path, "-t", 1, tmp_path / "export.mjpeg"))) == 10
    assert "declares no frame rate" in caplog.text


def test_time_lapse_with_b_frames_preserves_timestamps(clip_path, tmp_path):
    time_lapse_path = run_ffmpeg(
        "-i", clip_path, "-vf", "setpts=20*PTS", "-r", 0.5, "-frames:v", 8, "-bf", 3, tmp_path / "lapse.mkv"
    )
    assert read_positions_s(time_lapse_path) == list(range(0, 16, 2))


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "avi", "ts"])
def test_longer_audio_stream_is_not_reported_as_truncation(clip_path, tmp_path, suffix):
    audio_arguments = ["-f", "lavfi", "-i", "sine=d=14:r=8000", "-c:a", "aac"]
    path = run_ffmpeg("-i", clip_path, *audio_arguments, "-c:v", "copy", tmp_path / f"audio.{suffix}")
    assert len(read_positions_s(path)) == 100


def test_non_utf8_metadata_is_tolerated(clip_path, tmp_path):
    path = run_ffmpeg("-i", clip_path, "-c", "copy", "-metadata", "title=TITLE", tmp_path / "titled.mkv")
    path.write_bytes(path.read_bytes().replace(b"TITLE", b"\xc9\xe3\xcf\xf1\xff"))
    assert len(read_positions_s(path)) == 100


def test_recording_survives_resolution_change_and_clock_reset(tmp_path):
    parts = [write_demo_clip(tmp_path / f"{size}.ts", size, seconds=2) for size in ("160x120", "320x240")]
    (tmp_path / "both.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    captured_frames = FeedCollector(tmp_path / "both.ts").run_to_completion()
    assert [captured.frame.shape[0] for captured in captured_frames] == [120] * 20 + [240] * 20
    assert [round(captured.position_s, 2) for captured in captured_frames] == [index / 10 for index in range(40)]


@pytest.mark.parametrize(
    ("stored_size", "pixel_aspect", "options", "expected_wh"),
    [
        ("96x108", "2", {}, (192, 108)),
        ("96x108", "2", {"rotate": 90}, (108, 192)),
        ("96x108", "1", {"aspect": 16 / 9}, (192, 108)),
        ("96x108", "2", {"aspect": 4 / 3}, (144, 108)),
        ("704x240", "5/11", {}, (704, 528)),
        ("704x240", "1", {"aspect": 4 / 3}, (704, 528)),
    ],
)
def test_anamorphic_frames_are_resized_to_square_pixels(
    clip_path, tmp_path, stored_size, pixel_aspect, options, expected_wh
):
    filters = f"scale={stored_size.replace('x', ':')},setsar={pixel_aspect}"
    (captured,) = FeedCollector(
        run_ffmpeg("-i", clip_path, "-frames:v", 1, "-vf", filters, tmp_path / "a.mp4"), **options
    ).run_to_completion()
    assert (captured.frame.shape[1::-1], captured.source_wh, captured.quality_flags) == (expected_wh, expected_wh, ())


def test_anamorphic_size_is_flagged_unless_container_declares_aspect(clip_path, tmp_path):
    square_pixel_path = run_ffmpeg(
        "-i", clip_path, "-frames:v", 1, "-vf", "scale=704:240,setsar=1", tmp_path / "plain.mp4"
    )
    assert FeedCollector(square_pixel_path).run_to_completion()[0].quality_flags == (ASPECT_SQUEEZED_FLAG,)
    anamorphic_path = run_ffmpeg("-i", square_pixel_path, "-c", "copy", "-aspect", "4:3", tmp_path / "flagged.mkv")
    assert next(read_frames(str(anamorphic_path))).shape == (528, 704, 3)


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj422p", "yuv420p10le", "gray"])
@pytest.mark.parametrize("size_wh", [(80, 60), (61, 47)])
def test_downscaling_during_conversion_matches_downscaling_after_it(clip_path, tmp_path, pixel_format, size_wh):
    path = run_ffmpeg(
        "-i", clip_path, "-frames:v", 1, "-pix_fmt", pixel_format, "-colorspace", "bt709", tmp_path / "a.mkv"
    )
    (captured,) = FeedCollector(path, lambda _: size_wh).run_to_completion()
    assert captured.source_wh == (160, 120)
    assert cv2.absdiff(captured.frame, downscale_frame(next(read_frames(str(path))), size_wh)).mean() < 2


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mjpeg"])
def test_corrupt_frames_and_their_dependents_are_not_counted(tmp_path, caplog, codec):
    encoder_arguments = [
        "-c:v",
        codec,
        "-g",
        10,
        "-bf",
        0,
        "-q:v",
        3,
        "-x265-params",
        "log-level=none:wpp=0:open-gop=0",
    ]
    intact_path = run_ffmpeg(
        "-i", DEMO_CLIP, "-t", 3, "-s", "384x288", "-preset", "ultrafast", *encoder_arguments, tmp_path / "clean.mov"
    )
    collector = FeedCollector(write_corrupt_clip(tmp_path / "corrupt.mov", intact_path, [1]))
    counted_indexes = [
        round(10 * captured.position_s) for captured in collector.run_to_completion() if not captured.obscured_reason
    ]
    assert sorted(set(range(30)) - set(counted_indexes)) == ([1] if codec == "mjpeg" else list(range(10, 20)))
    assert collector.feed.has_read_errors and caplog.text.count("is corrupt at") == 1
    assert len(list(read_frames(str(tmp_path / "corrupt.mov")))) == len(counted_indexes)


def test_file_starting_between_key_frames_is_not_corrupt(clip_path, tmp_path):
    trimmed_path = run_ffmpeg("-i", clip_path, "-ss", 0.5, "-copyinkf", "-c", "copy", tmp_path / "cut.ts")
    assert len(read_positions_s(trimmed_path)) == 90


@pytest.fixture(scope="module")
def one_minute_clip_path(clip_path, tmp_path_factory):
    """Return the path of a 60 s clip with B-frames and a key frame every 3 s."""
    encoder_arguments = ["-s", "64x48", "-g", 30, "-sc_threshold", 0, "-bf", 2, "-preset", "veryfast"]
    return run_ffmpeg(
        "-stream_loop", 5, "-i", clip_path, *encoder_arguments, tmp_path_factory.mktemp("minute") / "minute.mp4"
    )


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "h264", "avi"])
def test_time_range_and_sampling_deliver_exact_frames(one_minute_clip_path, tmp_path, suffix):
    annex_b_arguments = ["-bsf:v", "h264_mp4toannexb"] if suffix == "avi" else []
    path = run_ffmpeg("-i", one_minute_clip_path, "-c", "copy", *annex_b_arguments, tmp_path / f"minute.{suffix}")
    all_frames = list(read_frames(str(one_minute_clip_path)))
    for options, expected_positions_s in (
        ({"from_s": 40.5, "to_s": 41}, [40.5, 40.6, 40.7, 40.8, 40.9]),
        ({"from_s": 59.7}, [59.7, 59.8, 59.9]),
        ({"every_s": 10}, [0, 12, 21, 30, 42, 51]),
        ({"every_s": 2, "from_s": 20, "to_s": 29}, [21, 22, 24, 27, 28]),
        ({"every_s": 0.5, "from_s": 58}, [58, 58.5, 59, 59.5]),
        ({"every_s": 10, "to_s": 25}, [0, 12, 21]),
        ({"every_s": 29}, [0, 30, 58]),
    ):
        collector = FeedCollector(path, **options)
        captured_frames = collector.run_to_completion()
        assert [round(captured.position_s, 2) for captured in captured_frames] == expected_positions_s
        assert all(
            (captured.frame == all_frames[round(10 * captured.position_s)]).all() for captured in captured_frames
        )
        assert (collector.feed.has_read_errors, collector.feed.get_progress()) == (False, 1)


def test_sampling_decodes_only_samples_and_seeks_between_them(one_minute_clip_path, monkeypatch):
    read_packets_log, decoded = [], []
    original_read_packets, original_decode_packet = (
        decoding.VideoDemuxer.read_packets,
        decoding.FFmpegDecoder.decode_packet,
    )
    monkeypatch.setattr(
        decoding.VideoDemuxer,
        "read_packets",
        lambda *args: (read_packets_log.append(packet) or packet for packet in original_read_packets(*args)),
    )
    monkeypatch.setattr(
        decoding.FFmpegDecoder,
        "decode_packet",
        lambda self, packet: decoded.append(packet) or original_decode_packet(self, packet),
    )
    assert read_positions_s(one_minute_clip_path, every_s=15) == [0, 15, 30, 45]
    assert sum(packet is not None for packet in decoded) == 4 and len(read_packets_log) < 100


def test_progress_is_relative_to_selected_time_range(one_minute_clip_path):
    with closing(
        open_feed(parse_source(str(one_minute_clip_path)), FeedOptions(from_s=30, to_s=50, every_s=5))
    ) as feed:
        feed.start(lambda size_wh: size_wh)
        observations = [(wait_until(feed.poll_frame).position_s, feed.get_progress()) for _ in range(3)]
    assert observations == [(30, 0), (36, 0.3), (42, 0.6)] and feed.fps == 0.2


@pytest.mark.parametrize(
    ("source", "options", "expected_message"),
    [
        ("demo", {"from_s": 11}, "ends at 10.0 s"),
        ("demo", {"from_s": 5, "to_s": 5}, "is empty"),
        ("demo", {"every_s": 2, "loop": True}, "cannot be sampled"),
        ("rtsp://127.0.0.1:1/a", {"every_s": 2}, "--max-fps"),
    ],
)
def test_invalid_time_range_or_sampling_is_rejected_on_open(source, options, expected_message):
    with pytest.raises(UserError, match=expected_message):
        open_feed(parse_source(source), FeedOptions(**options))
