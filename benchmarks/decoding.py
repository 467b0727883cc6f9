"""Measure the CPU time to decode and resize a frame from a camera or a file, and the cost of sampling a recording.

Needs ffmpeg on the PATH.
"""

import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

from benchmarks.processes import build_ffmpeg_command, find_free_port, read_descendant_cpu_time_s
from runtime.backends.model_file import DEMO_CLIP
from runtime.common.cli import CommandParser, parse_positive_int, run_command
from runtime.common.resize import downscale_frame
from runtime.counting.size_selector import DensityStats, InputSizeSelector
from runtime.sources import open_feed
from runtime.sources.address import parse_source
from runtime.sources.feed import CapturedFrame, FeedOptions, FrameFeed

# The size, codec and bit rate of each clip. A clip has a single key frame.
CLIP_FORMATS = {
    "1080p H.264": ("1920x1080", "libx264", "3M"),
    "1080p H.265": ("1920x1080", "libx265", "2M"),
    "4K H.264": ("3840x2160", "libx264", "10M"),
}
CLIP_FPS = 25
CLIP_DURATION_S = 2
WARM_UP_FRAME_COUNT = 10
MEASURED_FRAME_COUNT = 50
RECORDING_DURATION_S = 3600
SAMPLING_INTERVAL_S = 10
FRAME_TIMEOUT_S = 120


def encode_clip(path: Path, size: str, codec: str, bit_rate: str) -> Path:
    """Encode the start of the demo clip, with added sensor noise, to `path`. An existing file is reused."""
    filters = f"fps={CLIP_FPS},noise=alls=4:allf=t,scale={size.replace('x', ':')},setsar=1"
    encoding = ["-c:v", codec, "-preset", "superfast", "-b:v", bit_rate, "-bf", 0, "-x265-params", "log-level=none"]
    if not path.exists():
        command = build_ffmpeg_command("-i", DEMO_CLIP, "-t", CLIP_DURATION_S, "-vf", filters, *encoding, path)
        subprocess.run(command, check=True)
    return path


def write_looped_clip(clip_path: Path, output_path: Path, duration_s: int) -> Path:
    """Repeat `clip_path` for `duration_s` seconds without re-encoding, and return `output_path`."""
    repeat_count = duration_s // CLIP_DURATION_S - 1
    command = build_ffmpeg_command("-stream_loop", repeat_count, "-i", clip_path, "-c", "copy", output_path)
    subprocess.run(command, check=True)
    return output_path


def read_cpu_time_s() -> float:
    """Return the CPU time of this process and its capture processes, excluding the ffmpeg that simulates a camera."""
    return time.process_time() + read_descendant_cpu_time_s(os.getpid(), excluded_command="ffmpeg")


def iterate_frames(feed: FrameFeed, frame_available: threading.Event) -> Iterator[CapturedFrame]:
    """Yield the frames of `feed`, which sets `frame_available` whenever it has a new one."""
    while not feed.is_finished:
        frame_available.clear()
        if captured := feed.poll_frame():
            yield captured
        elif not feed.is_finished and not frame_available.wait(FRAME_TIMEOUT_S):
            raise TimeoutError(f"no frame arrived within {FRAME_TIMEOUT_S} s: {feed.get_stale_reason()}")


def measure_frame_cost_ms(source_text: str, decoder: str, fps: float, counted_fps: float | None) -> float:
    """Return the CPU time in ms per source frame, from the encoded bytes to a frame at the inference resolution."""
    source = parse_source(source_text)
    frame_available = threading.Event()
    size_selector = InputSizeSelector(3840)
    options = FeedOptions(decoder=decoder, max_fps=counted_fps, stale_after_s=20)
    counted_fraction = (counted_fps or fps) / fps
    first_index = -round(WARM_UP_FRAME_COUNT * counted_fraction)
    last_index = round(MEASURED_FRAME_COUNT * counted_fraction)
    with closing(open_feed(source, options, frame_available.set)) as feed:
        feed.start(size_selector.get_decode_size_wh)
        for index, captured in enumerate(iterate_frames(feed, frame_available), first_index):
            delivered_wh = captured.frame.shape[1::-1]
            size_wh = size_selector.select_size_wh(captured.source_wh, lambda _: DensityStats(0, 0), delivered_wh)
            downscale_frame(captured.frame, size_wh)
            if index == 0:
                start_cpu_s = read_cpu_time_s()
                start_s = captured.capture_time_s
            if index == last_index:
                frame_count = (captured.capture_time_s - start_s) * fps if source.is_live else MEASURED_FRAME_COUNT
                return 1000 * (read_cpu_time_s() - start_cpu_s) / frame_count
    raise ValueError(f"{source_text} ended before {last_index - first_index + 1} frames were delivered")


def measure_decoder_cost_ms(clip_path: Path, decoder: str | None, fps: float, counted_fps: float | None) -> float:
    """Return the CPU time in ms per frame to decode `clip_path` from a simulated camera with `decoder`.

    The camera sends MPEG-TS over HTTP at `fps`, which can be lowered for a slow machine. If `decoder` is None, the
    clip is read as a file instead.
    """
    looped_path = write_looped_clip(clip_path, clip_path.with_name("looped.mp4"), 8 * CLIP_DURATION_S)
    retimed_path = clip_path.with_name("retimed.mkv")
    retime_command = build_ffmpeg_command("-itsscale", CLIP_FPS / fps, "-i", looped_path, "-c", "copy", retimed_path)
    subprocess.run(retime_command, check=True)
    if decoder is None:
        return measure_frame_cost_ms(str(retimed_path), "auto", fps, counted_fps)
    url = f"http://127.0.0.1:{find_free_port()}/camera.ts"
    camera_command = build_ffmpeg_command("-re", "-i", retimed_path, "-c", "copy", "-f", "mpegts", "-listen", 1, url)
    with subprocess.Popen(camera_command, stderr=subprocess.DEVNULL) as camera:  # It logs the client's disconnect.
        try:
            return measure_frame_cost_ms(url, decoder, fps, counted_fps)
        finally:
            camera.kill()


def measure_sampling_cost(clip_path: Path, timed_sample_count: int) -> str:
    """Sample an hour of video, and return a summary of the CPU time for reading and for counting.

    The counting time is extrapolated from `timed_sample_count` samples.
    """
    from runtime import Counter

    recording_path = write_looped_clip(clip_path, clip_path.with_name("hour.mp4"), RECORDING_DURATION_S)
    source = parse_source(str(recording_path))
    frame_available = threading.Event()
    with Counter() as counter:
        size_selector = counter.sizer()
        start_s = time.process_time()
        with closing(open_feed(source, FeedOptions(every_s=SAMPLING_INTERVAL_S), frame_available.set)) as feed:
            feed.start(size_selector.get_max_size_wh)
            samples = iterate_frames(feed, frame_available)
            frames = [captured.frame for captured in islice(samples, timed_sample_count + 1)]
            sample_count = len(frames) + sum(1 for _ in samples)
        reading_s = time.process_time() - start_s
        counter.count(frames[0], size_selector)  # Selects the inference resolution, which is not timed.
        start_s = time.process_time()
        for frame in frames[1:]:
            counter.count(frame, size_selector)
        counting_s = (time.process_time() - start_s) / timed_sample_count * sample_count
    recording_path.unlink()
    return (
        f"{sample_count} samples of an hour: reading {reading_s:.1f} s, counting {counting_s:.1f} s "
        f"(from {timed_sample_count} of them; {counter.description}), "
        f"together {1 + reading_s / counting_s:.2f} times the counting"
    )


def main() -> None:
    parser = CommandParser("benchmarks.decoding", __doc__, "--only frames --fps 5")
    parser.add_argument("--only", choices=("frames", "sampling", *CLIP_FORMATS))
    parser.add_argument("--fps", type=parse_positive_int, default=25, help="the cameras' frame rate (default: 25)")
    parser.add_argument("--counted", type=parse_positive_int, default=20, help="samples whose counting is timed")
    parser.add_argument("--clips", type=Path, metavar="DIR", help="store the clips in DIR for later runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (args.clips or Path(temporary_directory)).absolute()
        clip_paths = {
            name: encode_clip(directory / f"{name}.mp4", *clip_format) for name, clip_format in CLIP_FORMATS.items()
        }
        if args.only in (None, "sampling"):
            print(measure_sampling_cost(clip_paths["1080p H.264"], args.counted), flush=True)
        if args.only == "sampling":
            return
        print("| Stream | Decoder | Counted | CPU ms per frame |")
        for name, clip_path in clip_paths.items():
            if args.only in CLIP_FORMATS and name != args.only:
                continue
            for decoder, stride in ((None, 1), ("ffmpeg", 1), ("ffmpeg", 5), ("gstreamer", 1), ("gstreamer", 5)):
                counted_fps = args.fps / stride if stride > 1 else None
                cost_ms = measure_decoder_cost_ms(clip_path, decoder, args.fps, counted_fps)
                print(f"| {name} | {decoder or 'a file'} | 1 in {stride} | {cost_ms:.1f} |", flush=True)


if __name__ == "__main__":
    run_command(main)
