"""Time the pipeline around the network: streams, outputs, start-up, image batches and one-off commands.

Needs ffmpeg and mosquitto on the PATH, and the `site` extra; the export row needs the `train` extra.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np

from benchmarks.processes import (
    ServerProcess,
    build_ffmpeg_command,
    find_free_port,
    is_running,
    list_child_pids,
    read_process_tree_memory_mb,
)
from runtime import Counter
from runtime.backends.model_file import DEMO_CLIP
from runtime.benchmark.capacity import measure_camera_fps
from runtime.benchmark.stages import create_benchmark_site
from runtime.benchmark.table import TableRow, print_rows
from runtime.benchmark.timing import measure_median_ms
from runtime.common.cli import CommandParser, parse_positive_int, run_command
from runtime.common.images import write_image
from runtime.common.schema import validate_settings
from runtime.common.types import Frame
from runtime.config.site import SiteConfig
from runtime.site.runner import Runner
from runtime.sources import read_frames

OUTPUT_BENCHMARK_FPS = 25


def write_h264_clip(directory: Path, size: str, loop_count: int = 1) -> str:
    """Encode the demo clip `loop_count` times in a row at `size` (WxH), and return the file's path."""
    path = directory / f"{size}-{loop_count}.mp4"
    encoding = ["-s", size, "-c:v", "libx264", "-preset", "veryfast"]
    subprocess.run(build_ffmpeg_command("-stream_loop", loop_count - 1, "-i", DEMO_CLIP, *encoding, path), check=True)
    return str(path)


def measure_total_fps(
    counter: Counter, source: str, camera_count: int, seconds: float, **camera_settings: object
) -> float:
    """Run `camera_count` cameras on `source` for `seconds`, and return the sum of their frame rates."""
    camera = {"source": source, "skip_unchanged": False, **camera_settings}
    cameras = {f"c{index}": camera for index in range(camera_count)}
    site = validate_settings(SiteConfig, {"cameras": cameras}, "the benchmark")
    return sum(measure_camera_fps(Runner(site), counter, seconds).values())


def measure_streams(directory: Path, seconds: float) -> Iterator[TableRow]:
    """Yield the frame rate of decoding, of inference, and of complete streams with one and with eight cameras."""
    clip = write_h264_clip(directory, "1920x1080", 3)
    with Counter() as counter:
        frame = next(read_frames(clip))
        sizer = counter.sizer()
        decode_fps = 100 * 1000 / measure_median_ms(lambda: sum(1 for _ in islice(read_frames(clip), 100)), 1)
        inference_fps = 1000 / measure_median_ms(lambda: counter.count(frame, sizer), seconds / 2)
        stream_fps = measure_total_fps(counter, clip, 1, seconds)
        yield {"case": "1080p H.264, decoding alone", "value": decode_fps, "unit": "fps"}
        yield {"case": "1080p, resizing and inference alone", "value": inference_fps, "unit": "fps"}
        yield {
            "case": "1080p H.264 file, streamed",
            "value": stream_fps,
            "unit": "fps",
            "ratio": stream_fps / min(decode_fps, inference_fps),
        }
        one_camera_fps, eight_camera_fps = (measure_total_fps(counter, "demo", cameras, seconds) for cameras in (1, 8))
        yield {"case": "one 768x576 file", "value": one_camera_fps, "unit": "fps"}
        yield {
            "case": "eight 768x576 files, in all",
            "value": eight_camera_fps,
            "unit": "fps",
            "ratio": eight_camera_fps / one_camera_fps,
        }
        for skip, description in ((False, "counted in full"), (True, "counted incrementally")):
            one_camera_fps, eight_camera_fps = (
                measure_total_fps(counter, "demo", count, 2 * seconds, loop=True, skip_unchanged=skip)
                for count in (1, 8)
            )
            case = f"eight live cameras of 10 fps against one, {description}"
            yield {"case": case, "value": eight_camera_fps, "unit": "fps", "ratio": eight_camera_fps / one_camera_fps}


class _WebhookSinkHandler(BaseHTTPRequestHandler):
    """Accepts and discards every POST request."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(204)
        self.end_headers()


def measure_output_overhead(directory: Path, seconds: float) -> Iterator[TableRow]:
    """Yield the CPU time per frame that zones, alarms and all outputs add to a minimal site.

    A fake counter returns a precomputed result, because the variance of inference time would exceed the difference.
    """
    clip = write_h264_clip(directory, "64x48", 20)
    mqtt_port = find_free_port()
    with Counter() as counter:
        result = counter.count(cv2.resize(next(read_frames("demo")), (1024, 768)))
        pending_result = SimpleNamespace(result=lambda: result)
        fake_counter = SimpleNamespace(in_flight=1, sizer=counter.sizer, submit=lambda *_: pending_result)

    def measure_frame_cost_ms(site: SiteConfig) -> float:
        camera = site.cameras["c"].model_copy(update={"max_fps": OUTPUT_BENCHMARK_FPS})
        runner = Runner(site.model_copy(update={"cameras": {"c": camera}}))
        cpu_times_s: list[float] = []
        runner.run(fake_counter, int(OUTPUT_BENCHMARK_FPS * seconds), lambda _: cpu_times_s.append(time.process_time()))
        del cpu_times_s[:OUTPUT_BENCHMARK_FPS]  # The first second is warm-up.
        return 1000 * (cpu_times_s[-1] - cpu_times_s[0]) / (len(cpu_times_s) - 1)

    with (
        ServerProcess(["mosquitto", "-p", str(mqtt_port)], mqtt_port),
        HTTPServer(("127.0.0.1", 0), _WebhookSinkHandler) as webhook,
    ):
        threading.Thread(target=webhook.serve_forever, daemon=True).start()
        minimal_settings = {"cameras": {"c": {"source": clip, "second_opinion": False}}}
        minimal_site = validate_settings(SiteConfig, minimal_settings, "the benchmark")
        full_site = create_benchmark_site(
            clip,
            jsonl=directory / "a.jsonl",
            csv=directory / "a.csv",
            history={"path": directory / "a.db"},
            web={"port": 0},
            metrics={"port": 0},
            webhook={"url": f"http://127.0.0.1:{webhook.server_port}"},
            mqtt={"host": "127.0.0.1", "port": mqtt_port, "home_assistant": True},
        )
        minimal_ms = measure_frame_cost_ms(minimal_site)
        full_ms = measure_frame_cost_ms(full_site)
        webhook.shutdown()
    yield {"case": "zones, alarms and all outputs, per frame", "value": full_ms - minimal_ms, "unit": "ms of CPU"}


def measure_startup(directory: Path) -> Iterator[TableRow]:
    """Yield the time to the first count and the memory of `runtime.stream`, for a file and a live source."""
    clip = write_h264_clip(directory, "1280x720")
    for kind, options in (("file", []), ("live", ["--loop"])):
        start_s = time.perf_counter()
        command = [sys.executable, "-m", "runtime.stream", "--json", "--camera", clip, *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as stream:
            counts = (line for line in stream.stdout if json.loads(line)["status"] == "ok")
            next(counts)
            yield {"case": f"720p {kind}: start to first count", "value": time.perf_counter() - start_s, "unit": "s"}
            list(islice(counts, 40))
            memory_mb = read_process_tree_memory_mb(stream.pid)
            yield {"case": f"720p {kind}: memory of all processes", "value": memory_mb, "unit": "MB"}
            if options:
                yield {
                    "case": "720p live: the same during a cross-check",
                    "value": measure_cross_check_memory_mb(stream),
                    "unit": "MB",
                }
            stream.terminate()


def measure_cross_check_memory_mb(stream: "subprocess.Popen[bytes]") -> float:
    """Wait for a cross-check worker to start and exit, and return the peak memory of all processes meanwhile."""
    baseline_pids = {stream.pid, *list_child_pids(stream.pid)}
    peak_mb = 0.0
    for _ in stream.stdout:
        running_pids = {pid for pid in (stream.pid, *list_child_pids(stream.pid)) if is_running(pid)}
        if running_pids != baseline_pids:
            peak_mb = max(peak_mb, read_process_tree_memory_mb(stream.pid))
        elif peak_mb:
            break
    return peak_mb


def write_images(directory: Path, image_count: int) -> list[Frame]:
    """Write `image_count` JPEG files to `directory`/photos, and return the demo frames that they were made from."""
    frames = list(read_frames("demo"))
    for index in range(image_count):
        path = directory / "photos" / f"{index}.jpg"
        if index < len(frames):
            write_image(path, cv2.resize(frames[index], (1024, 768)))
            path.with_suffix(".json").write_text('{"points": []}')
        else:
            shutil.copy(path.with_stem(str(index % len(frames))), path)
    return frames


def measure_image_batch(directory: Path, image_count: int) -> Iterator[TableRow]:
    """Yield the time of `runtime.count` on `image_count` images, and its ratio to the time of inference alone."""
    frame = cv2.resize(write_images(directory, image_count)[0], (1024, 768))
    with Counter() as counter:
        measure_inference_ms = partial(measure_median_ms, lambda: counter.count(frame), 5)
        before_ms = measure_inference_ms()
        start_s = time.perf_counter()
        command = [sys.executable, "-m", "runtime.count", "--model=edge", directory / "photos"]
        subprocess.run(command, check=True, capture_output=True)
        elapsed_s = time.perf_counter() - start_s
        after_ms = measure_inference_ms()
    inference_s = image_count * (before_ms + after_ms) / 2 / 1000
    yield {
        "case": f"count {image_count} photos of 1024x768",
        "value": elapsed_s,
        "unit": "s",
        "ratio": elapsed_s / inference_s,
    }


def measure_commands(directory: Path) -> Iterator[TableRow]:
    """Yield the wall time of each one-off command."""
    frames = write_images(directory / "labelled", 100)
    write_image(directory / "large.jpg", cv2.resize(np.tile(frames[80], (2, 2, 1)), (8192, 6144)))
    for case, arguments in {
        "count one photo of 50 megapixels": ["runtime.count", "--model=edge", directory / "large.jpg"],
        "export the shipped checkpoint": ["export.to_onnx", "-o", directory / "model.onnx"],
        "calibrate on the demo clip": ["calib.collect", "demo", "-o", directory / "site.onnx"],
        "build and check the INT8 graph for the CPU": ["export.build_engine", "--int8", "--cpu"],
        "evaluate 100 photos of 1024x768 in FP32": ["train.evaluate", "--data", directory / "labelled" / "photos"],
    }.items():
        start_s = time.perf_counter()
        environment = os.environ | ({"L2HCOUNT_CACHE": str(directory)} if "--cpu" in arguments else {})
        subprocess.run([sys.executable, "-m", *arguments], check=True, capture_output=True, env=environment)
        yield {"case": case, "value": time.perf_counter() - start_s, "unit": "s"}


def main() -> None:
    parser = CommandParser("benchmarks.pipeline", __doc__, "")
    parser.add_argument("--seconds", type=parse_positive_int, default=8, help="duration of each stream (default: 8)")
    parser.add_argument("--photos", type=parse_positive_int, default=1000)
    parser.add_argument("--only", choices=("streams", "outputs", "start", "photos", "commands"))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for title, rows in {
            "streams": measure_streams(directory, args.seconds),
            "outputs": measure_output_overhead(directory, args.seconds),
            "start": measure_startup(directory),
            "photos": measure_image_batch(directory, args.photos),
            "commands": measure_commands(directory),
        }.items():
            if args.only in (None, title):
                print_rows(title, rows, args.json)


if __name__ == "__main__":
    run_command(main)
