"""Lists the decoders that can handle a live source, in order of preference."""

from dataclasses import dataclass
from pathlib import Path

from runtime.common import jetson_info
from runtime.common.errors import UserError
from runtime.common.types import Size
from runtime.sources import gstreamer
from runtime.sources.address import Source
from runtime.sources.feed import DecoderSetting

_NVIDIA_SCALER = "nvvidconv interpolation-method=2"  # This selects the 5-tap filter. The default is nearest-neighbor.
_CPU_SCALER = "videoscale add-borders=false ! videoconvert"
USB_RESOLUTION_WH = (1280, 720)
_IMX219_RESOLUTION_WH = (1640, 1232)
"""This mode covers the whole sensor, of which the 1920x1080 mode is a crop."""
_OTHER_CSI_RESOLUTION_WH = (1920, 1080)
_V4L2_DEVICES_DIRECTORY = Path("/sys/class/video4linux")


@dataclass(frozen=True)
class DecoderOption:
    """One method of decoding a source. It uses GStreamer if it has a `pipeline`, and FFmpeg or V4L2 otherwise."""

    name: str
    pipeline: str | None = None
    """The GStreamer elements that produce decoded frames. For a network stream, `{codec}` becomes h264 or h265."""
    scaler: str = _CPU_SCALER
    """The GStreamer elements that scale and convert those frames."""
    low_latency_property: str | None = None
    """A boolean property of the element named `decoder` that stops it from holding frames back to reorder them."""


def is_jetson() -> bool:
    return jetson_info.read_linux_release() is not None


def list_decoder_options(
    source: Source, decoder: DecoderSetting, capture_wh: Size | None = None
) -> list[DecoderOption]:
    """Return the options for `source` that the `decoder` setting allows, in order of preference.

    GStreamer provides a Jetson's hardware decoder and CSI cameras. Except for CSI, the last option does not need it.
    `capture_wh` overrides the resolution that is requested from a USB or CSI camera.
    """
    on_jetson = is_jetson()
    if source.kind == "csi":
        if not (on_jetson and gstreamer.is_installed()):
            raise UserError(f"{source.label} needs a Jetson with GStreamer", "run python -m runtime.doctor")
        width, height = capture_wh or _select_csi_resolution(int(source.target))
        caps = f"video/x-raw(memory:NVMM),width={width},height={height},format=NV12"
        return [DecoderOption("Argus", f"nvarguscamerasrc sensor-id={source.target} ! {caps}", _NVIDIA_SCALER)]
    if decoder == "gstreamer" and not gstreamer.is_installed():
        raise UserError(f"{source.label}: GStreamer is not installed", "install it, or set decoder: ffmpeg")
    fallback = DecoderOption("V4L2" if source.kind == "usb" else "FFmpeg")
    if not source.is_live or decoder == "ffmpeg" or (decoder == "auto" and not on_jetson):
        return [fallback]
    if source.kind == "network":
        if on_jetson:
            pipeline = "{codec}parse ! nvv4l2decoder name=decoder"
            return [DecoderOption("the hardware decoder", pipeline, _NVIDIA_SCALER, "disable-dpb"), fallback]
        return [DecoderOption("GStreamer", "{codec}parse ! avdec_{codec} max-threads=2"), fallback]
    width, height = capture_wh or USB_RESOLUTION_WH
    camera = f"v4l2src device={quote_property(source.target)} ! image/jpeg,width={width},height={height} ! jpegparse"
    options = [DecoderOption("GStreamer's jpegdec", f"{camera} ! jpegdec"), fallback]
    if on_jetson:
        options.insert(0, DecoderOption("the hardware decoder", f"{camera} ! nvv4l2decoder mjpeg=1", _NVIDIA_SCALER))
    return options


def _select_csi_resolution(sensor_index: int) -> Size:
    """Return the default resolution for the CSI sensor `sensor_index`, which is an IMX219 unless its driver differs.

    Other sensors have 16:9 modes, which Argus would distort to fit the IMX219's resolution.
    """
    device_names = (path.read_text() for path in sorted(_V4L2_DEVICES_DIRECTORY.glob("video*/name")))
    sensor_names = [name for name in device_names if name.startswith("vi-output")]
    is_other_sensor = sensor_index < len(sensor_names) and "imx219" not in sensor_names[sensor_index]
    return _OTHER_CSI_RESOLUTION_WH if is_other_sensor else _IMX219_RESOLUTION_WH


def quote_property(text: str) -> str:
    """Quote `text` for use as a property value in a GStreamer pipeline description."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
