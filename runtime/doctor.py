"""Check this machine's hardware and software, and print a remedy for each problem. Passwords are redacted."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.common import jetson_info
from runtime.common.cli import CommandParser, format_error, run_command
from runtime.common.errors import UserError, sanitize_message
from runtime.common.worker_process import PACKAGE_ROOT_DIRECTORY

if TYPE_CHECKING:
    from runtime.backends.engine_cache import EnginePlatform
    from runtime.backends.model_file import ModelFile, Provenance
    from runtime.sources.address import Source
    from runtime.sources.feed import FeedOptions

_SERVICE_NAME = "l2hcount.service"
_MAX_TEMPERATURE_CELSIUS = 90
_MIN_FREE_DISK_BYTES = 10**9
_INFERENCE_SIZE_WH = (288, 216)  # fits one attention window of `large`
_JETPACK_REMEDY = "sudo apt install nvidia-jetpack, and use a venv made with --system-site-packages"
_REINSTALL_REMEDY = "install l2hcount again"
_PACKAGES_BY_GSTREAMER_ELEMENT = {  # the elements that cameras need on a Jetson
    "nvarguscamerasrc": "nvidia-l4t-gstreamer",
    "nvv4l2decoder": "nvidia-l4t-gstreamer",
    "nvvidconv": "nvidia-l4t-gstreamer",
    "appsrc": "gstreamer1.0-plugins-base",
    "v4l2src": "gstreamer1.0-plugins-good",
    "h264parse": "gstreamer1.0-plugins-bad",
}


@dataclass(frozen=True)
class CheckResult:
    """One entry of the report. It is a problem if it has a `remedy`."""

    topic: str
    text: str
    remedy: str | None = None

    @classmethod
    def from_error(cls, topic: str, error: UserError, default_remedy: str = _REINSTALL_REMEDY) -> "CheckResult":
        return cls(topic, error.cause, error.remedy or default_remedy)

    def __str__(self) -> str:
        line = f"{'PROBLEM' if self.remedy else 'ok':<8}{self.topic:<13}{self.text}"
        return f"{line}\n{'':<21}-> {self.remedy}" if self.remedy else line


CheckResults = Iterator[CheckResult]


@dataclass(frozen=True)
class SystemChecker:
    """Checks the machine, the models and optionally a site.

    Each check imports its own dependencies, so that a broken package fails only the checks that need it.

    Attributes:
        model: The model to check. The default is the site's model, or else the shipped one.
        site_path: A site file whose settings and cameras are checked too.
        root: The root of the file system from which the Jetson information is read.
    """

    model: Path | None = None
    site_path: Path | None = None
    root: Path = Path("/")

    def run_checks(self) -> CheckResults:
        """Yield the results of all checks. An exception in a check is reported as a problem."""
        checks: dict[str, Callable[[], CheckResults]] = {
            "board": self._check_board,
            "power mode": self._check_power,
            "packages": self._check_packages,
            "OpenCV": self._check_opencv,
            "FFmpeg": self._check_ffmpeg,
            "GStreamer": self._check_gstreamer,
            "GPU": self._check_gpu,
            "engine": self._check_model_and_cache,
            "inference": self._check_inference,
            "service": self._check_service,
            "cameras": self._check_video_devices,
            "site": self._check_site,
        }
        for topic, run_check in checks.items():
            try:
                yield from run_check()
            except UserError as error:
                default_remedy = "correct the site file" if topic == "site" else _REINSTALL_REMEDY
                yield CheckResult.from_error(topic, error, default_remedy)
            except OSError as error:
                yield CheckResult(topic, format_error(error), "check the path and its permissions")
            except Exception as error:  # a numpy version conflict can raise almost any exception on import
                jetson_remedy = f"pip uninstall any numpy or OpenCV wheel; {_JETPACK_REMEDY}"
                yield CheckResult(topic, format_error(error), jetson_remedy if self._is_jetson else _REINSTALL_REMEDY)

    @property
    def _is_jetson(self) -> bool:
        return jetson_info.read_linux_release(self.root) is not None

    def _check_board(self) -> CheckResults:
        release = jetson_info.read_linux_release(self.root)
        if release is None:
            yield CheckResult("board", f"not a Jetson: {platform.system()} on {platform.machine()}")
            return
        yield CheckResult("board", jetson_info.read_board_name(self.root) or "a Jetson of unknown model")
        jetpack_version = jetson_info.get_jetpack_version(release)
        text = f"{jetpack_version} (Jetson Linux {'.'.join(map(str, release))})"
        yield CheckResult("JetPack", text, None if jetpack_version in (6, 7) else "flash JetPack 6 or 7")

    def _check_power(self) -> CheckResults:
        if not self._is_jetson:
            return
        active_id, mode_names = jetson_info.read_power_modes(self.root)
        if active_id in mode_names:
            fastest_id = max(mode_names, key=lambda mode_id: _rank_power_mode(mode_names[mode_id]))
            text = mode_names[active_id]
            if fastest_id != active_id:
                text += f" (faster: sudo nvpmodel -m {fastest_id}, for {mode_names[fastest_id]})"
            yield CheckResult("power mode", text)
        else:
            yield CheckResult("power mode", "unknown", "sudo nvpmodel -q shows the cause; sudo nvpmodel -m 0 sets one")
        readings = jetson_info.read_sensors(self.root)
        if celsius_by_zone := readings["temperature_celsius"]:
            is_overheating = max(celsius_by_zone.values()) >= _MAX_TEMPERATURE_CELSIUS
            text = ", ".join(f"{zone} {celsius:.0f} C" for zone, celsius in celsius_by_zone.items())
            remedy = "it is close to throttling; check the fan and airflow" if is_overheating else None
            yield CheckResult("temperature", text, remedy)
        if watts_by_rail := readings["power_watts"]:
            yield CheckResult("power", ", ".join(f"{rail} {watts:.1f} W" for rail, watts in watts_by_rail.items()))

    def _check_packages(self) -> CheckResults:
        yield CheckResult("Python", f"{platform.python_version()} at {sys.executable}")
        import numpy
        import onnxruntime

        versions = f"numpy {numpy.__version__}, ONNX Runtime {onnxruntime.__version__}"
        yield CheckResult("packages", f"l2hcount {metadata.version('l2hcount')}, {versions}")

    def _check_ffmpeg(self) -> CheckResults:
        import av

        yield CheckResult("FFmpeg", f"{av.ffmpeg_version_info}, through PyAV {av.__version__}")

    def _check_opencv(self) -> CheckResults:
        import cv2

        yield CheckResult("OpenCV", f"{cv2.__version__}, in {Path(cv2.__file__).parent}")

    def _check_gstreamer(self) -> CheckResults:
        from runtime.sources import gstreamer

        if not self._is_jetson:
            return
        missing_elements = [name for name in _PACKAGES_BY_GSTREAMER_ELEMENT if not gstreamer.has_element(name)]
        if not missing_elements:
            yield CheckResult("GStreamer", f"has {', '.join(_PACKAGES_BY_GSTREAMER_ELEMENT)}")
            return
        text = f"lacks {', '.join(missing_elements)}, so cameras are decoded on the CPU, and CSI cameras may not work"
        packages = sorted({_PACKAGES_BY_GSTREAMER_ELEMENT[name] for name in missing_elements})
        yield CheckResult("GStreamer", text, f"sudo apt install {' '.join(packages)}")

    def _check_gpu(self) -> CheckResults:
        from runtime.backends import cuda, nvidia

        gpu_name = nvidia.get_gpu_name()
        if gpu_name is None and not self._is_jetson:
            yield CheckResult("GPU", "no NVIDIA GPU, so counting runs on the CPU")
            return
        access_remedy = "sudo usermod -aG video,render $USER and log in again; if that is done, reboot"
        yield CheckResult("GPU", gpu_name or "CUDA does not start", None if gpu_name else access_remedy)
        for topic, get_name in (("TensorRT", nvidia.get_tensorrt_name), ("CUDA library", cuda.select_library_name)):
            try:
                yield CheckResult(topic, get_name())
            except UserError as error:
                if self._is_jetson and topic == "TensorRT":
                    yield CheckResult(topic, error.cause, _JETPACK_REMEDY)
                else:
                    yield CheckResult.from_error(topic, error)

    def _get_model_path(self) -> Path | None:
        from runtime.site.settings import load_site

        if self.model or not self.site_path:
            return self.model
        return load_site(self.site_path).get_model_path(self.site_path.parent)

    def _check_model_and_cache(self) -> CheckResults:
        from runtime.backends.engine_cache import CPU_PLATFORM, get_cache_directory
        from runtime.backends.model_file import ModelFile
        from runtime.backends.selector import detect_platform

        model = ModelFile.load(self._get_model_path())
        local_platform, _ = detect_platform()
        calibration_text = "with INT8 ranges" if model.info.calibration else "without INT8 ranges"
        yield CheckResult("model", f"{model.path} ({model.info.preset}, {model.digest[:12]}, {calibration_text})")
        cache_directory = get_cache_directory()
        existing_directory = next(path for path in (cache_directory, *cache_directory.parents) if path.exists())
        free_bytes = shutil.disk_usage(existing_directory).free
        remedy = "free disk space for engines and history" if free_bytes < _MIN_FREE_DISK_BYTES else None
        yield CheckResult("disk", f"{free_bytes / 1e9:.1f} GB free for {cache_directory}", remedy)
        if local_platform != CPU_PLATFORM:
            yield from self._check_gpu_engines(model, local_platform)

    def _check_gpu_engines(self, model: "ModelFile", local_platform: "EnginePlatform") -> CheckResults:
        from runtime.backends.engine_cache import CPU_PLATFORM, list_cached_engines

        gpu_engines = [engine for engine in list_cached_engines(model) if engine.info.key.platform != CPU_PLATFORM]
        local_engines = [engine for engine in gpu_engines if engine.info.key.platform == local_platform]
        for engine in local_engines:
            engine.read_payload()  # verifies the checksum
            info = engine.info
            text = f"fresh: {info.key.precision.upper()} up to {max(info.key.max_wh)} px"
            text += f", {info.latency_ms or 0:.1f} ms, drift {info.drift:.2%}"
            if info.memory_mb:
                text += f", {info.memory_mb:.0f} MB"
            yield CheckResult("engine", text)
        if local_engines:
            return
        if self._get_service_state():
            remedy = "sudo l2hcount-board configure"
        else:
            remedy = f"python -m export.build_engine --model {model.path}"
        if gpu_engines:
            text = f"stale: built for {gpu_engines[0].info.key.platform}, but this machine has {local_platform}"
        else:
            text = "none is built yet, so the first start spends minutes on one"
        yield CheckResult("engine", text, remedy)

    def _list_model_paths(self) -> Iterator[Path]:
        """Yield the shipped models first, so that an invalid site file does not prevent their check."""
        from runtime.backends.model_file import SHIPPED_NAMES, resolve_model_path
        from runtime.site.settings import load_site

        yield from map(resolve_model_path, SHIPPED_NAMES)
        if self.model:
            yield resolve_model_path(self.model)
        if self.site_path:
            site = load_site(self.site_path)
            yield from (site.get_model_path(self.site_path.parent, camera) for camera in (None, *site.cameras))

    def _check_inference(self) -> CheckResults:
        """Count one frame with each model. It uses the CPU, because a missing GPU engine takes minutes to build."""
        from runtime.counting.counter import Counter
        from runtime.sources import read_frames

        with closing(read_frames("demo")) as frames:
            frame = next(frames).copy()
        checked_paths = set()
        for path in self._list_model_paths():
            if path.resolve() in checked_paths:
                continue
            checked_paths.add(path.resolve())
            try:
                with Counter(path, size_wh=_INFERENCE_SIZE_WH, on_cpu=True) as counter:
                    counter.count(frame)
                    yield CheckResult("inference", f"{path.name} counted a frame with {counter.description}")
                    yield from _describe_provenance(path.name, counter.info)
            except UserError as error:
                yield CheckResult("inference", f"{path.name}: {error.cause}", error.remedy or _REINSTALL_REMEDY)

    def _get_service_state(self) -> str | None:
        """Return the systemd sub-state of the service, such as "running", or None if it is not installed."""
        is_installed = (self.root / "etc/systemd/system" / _SERVICE_NAME).exists() and shutil.which("systemctl")
        return _read_service_property("SubState") if is_installed else None

    def _check_service(self) -> CheckResults:
        if state := self._get_service_state():
            restart_count = _read_service_property("NRestarts")
            remedy = "journalctl -u l2hcount shows the cause; sudo systemctl restart l2hcount"
            text = f"{state}, restarted {restart_count} times"
            yield CheckResult("service", text, None if state == "running" else remedy)

    def _check_video_devices(self) -> CheckResults:
        device_paths = sorted(self.root.glob("dev/video*"))
        if not device_paths:
            yield CheckResult("cameras", "no USB or CSI camera is plugged in")
        for device_path in device_paths:
            name = jetson_info.read_video_device_name(device_path.name, self.root)
            text = f"/dev/{device_path.name}: {name}{' (CSI: use csi://N)' if name.startswith('vi-output') else ''}"
            has_access = os.access(device_path, os.R_OK | os.W_OK)
            yield CheckResult("camera", text, None if has_access else "sudo usermod -aG video $USER and log in again")

    def _check_site(self) -> CheckResults:
        if not self.site_path:
            return
        from runtime.config.variables import resolve_source
        from runtime.outputs.notify import check_targets
        from runtime.site.settings import load_site

        site = load_site(self.site_path)
        yield CheckResult("site", f"{self.site_path}: {len(site.cameras)} cameras, {len(site.alarms)} alarms")
        for name, camera in site.cameras.items():
            try:
                source = resolve_source(camera.source, self.site_path.parent)
                yield self._check_camera(f"{name} ({source.label})", source, camera.get_feed_options())
            except UserError as error:
                remedy = error.remedy or "check its address, login, cable and power"
                yield CheckResult("camera", f"{name}: {error.cause}", remedy)
        check_targets(site)

    def _check_camera(self, title: str, source: "Source", options: "FeedOptions") -> CheckResult:
        """Capture one frame from `source`, and report its size, its decoder and any image fault."""
        from runtime.sources import read_captured_frames
        from runtime.sources.address import check_source_exists

        check_source_exists(source)
        if source.kind in ("usb", "csi") and self._get_service_state() == "running":
            return CheckResult("camera", f"{title}: not opened, because the service is using it")
        with closing(read_captured_frames(source, options)) as captured_frames:
            captured = next(captured_frames)
        text = f"{title}: delivers {captured.frame.shape[1]}x{captured.frame.shape[0]}"
        if captured.decoder_name:
            text += f" through {captured.decoder_name}"
        if fault_message := captured.obscured_reason or next((flag.message for flag in captured.quality_flags), None):
            error = UserError(fault_message)
            return CheckResult("camera", f"{text}, but {error.cause}", error.remedy or "inspect the camera's image")
        return CheckResult("camera", text)


def _describe_provenance(file_name: str, provenance: "Provenance") -> CheckResults:
    yield CheckResult("licence", f"{file_name}: {sanitize_message(provenance.licence or 'not stated')}")
    if calibration := provenance.interval_calibration:
        text = f"calibrated on {calibration.image_count} images ({calibration.source})"
    else:
        text = "not calibrated, so its counts have no interval"
    yield CheckResult("interval", f"{file_name}: {text}")


def _rank_power_mode(mode_name: str) -> int:
    """Return a sort key for speed: the watts in a name such as MODE_15W. MAXN ranks higher, and MAXN_SUPER highest."""
    if "MAXN" in mode_name:
        return 1000 + len(mode_name)
    digits = "".join(filter(str.isdecimal, mode_name.partition("W")[0]))
    return int(digits or 0)


def _read_service_property(name: str) -> str | None:
    command = ["systemctl", "show", "--value", f"--property={name}", _SERVICE_NAME]
    process = subprocess.run(command, capture_output=True, text=True)
    return None if process.returncode else process.stdout.strip()


def _run_subcommand(module: str, *arguments: str) -> bool:
    """Run `python -m module` with its output on stdout, and return whether it succeeded."""
    print(f"\n$ python -m {' '.join((module, *arguments))}", flush=True)
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.run(command, cwd=PACKAGE_ROOT_DIRECTORY, stderr=subprocess.STDOUT).returncode == 0


def main() -> int:
    parser = CommandParser("runtime.doctor", __doc__, "--config site.yaml --full")
    parser.add_model_option()
    parser.add_argument("--config", type=Path, metavar="FILE", help="also check this site file and its cameras")
    parser.add_argument("--full", action="store_true", help="also run export.verify_gpu and runtime.bench (minutes)")
    args = parser.parse_args()
    is_healthy = True
    for result in SystemChecker(args.model, args.config).run_checks():
        print(result, flush=True)
        is_healthy &= not result.remedy
    if args.full:
        model_arguments = [f"--model={args.model.absolute()}"] if args.model else []
        is_healthy &= _run_subcommand("export.verify_gpu")
        is_healthy &= _run_subcommand("runtime.bench", *model_arguments)
    return 0 if is_healthy else 1


if __name__ == "__main__":
    run_command(main)
