"""Minimal ctypes bindings for GStreamer.

OpenCV can neither push data into a pipeline nor report why one failed, and an offline Jetson may lack PyGObject.
"""

import ctypes
import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import numpy as np

from runtime.common.errors import UserError
from runtime.common.types import Frame, Size

_GST_STATE_NULL = 1
_GST_STATE_PLAYING = 4
_GST_MESSAGE_ERROR = 2
_GST_MAP_READ = 1
_NANOSECONDS_PER_SECOND = 10**9
_QUOTED_TEXT = re.compile(r'"(?:\\.|[^"\\])*"')


class GStreamerError(UserError):
    """A failure of a GStreamer pipeline. It omits GStreamer's own message, which may contain a URL."""


class _GstBuffer(ctypes.Structure):
    _fields_ = (("mini_object", ctypes.c_char * 64), ("pool", c_void_p), ("pts", c_uint64))


class _GstMapInfo(ctypes.Structure):
    _fields_ = (
        ("memory", c_void_p),
        ("flags", c_int),
        ("data", POINTER(ctypes.c_uint8)),
        ("size", c_size_t),
        ("unused", c_void_p * 9),
    )


# Each signature lists the return type, followed by the argument types.
_FUNCTION_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "gst_init": (None, c_void_p, c_void_p),
    "gst_element_factory_find": (c_void_p, c_char_p),
    "gst_parse_launch": (c_void_p, c_char_p, c_void_p),
    "gst_bin_get_by_name": (c_void_p, c_void_p, c_char_p),
    "gst_element_set_state": (c_int, c_void_p, c_int),
    "gst_util_set_object_arg": (None, c_void_p, c_char_p, c_char_p),
    "gst_element_get_bus": (c_void_p, c_void_p),
    "gst_bus_pop_filtered": (c_void_p, c_void_p, c_uint),
    "gst_object_unref": (None, c_void_p),
    "gst_mini_object_unref": (None, c_void_p),
    "gst_buffer_new_allocate": (POINTER(_GstBuffer), c_void_p, c_size_t, c_void_p),
    "gst_buffer_fill": (c_size_t, c_void_p, c_size_t, c_char_p, c_size_t),
    "gst_buffer_map": (c_int, c_void_p, POINTER(_GstMapInfo), c_int),
    "gst_buffer_unmap": (None, c_void_p, POINTER(_GstMapInfo)),
    "gst_sample_get_buffer": (POINTER(_GstBuffer), c_void_p),
    "gst_sample_get_caps": (c_void_p, c_void_p),
    "gst_caps_get_structure": (c_void_p, c_void_p, c_uint),
    "gst_structure_get_int": (c_int, c_void_p, c_char_p, POINTER(c_int)),
    "gst_app_src_push_buffer": (c_int, c_void_p, c_void_p),
    "gst_app_src_push_sample": (c_int, c_void_p, c_void_p),
    "gst_app_sink_try_pull_sample": (c_void_p, c_void_p, c_uint64),
    "gst_app_sink_is_eos": (c_int, c_void_p),
}


@functools.cache
def _load_library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libgstapp-1.0.so.0")  # GStreamer's core symbols also resolve through this library.
    except OSError:
        return None


def is_installed() -> bool:
    return _load_library() is not None


@functools.cache
def _get_initialized_library() -> ctypes.CDLL:
    if (library := _load_library()) is None:
        raise GStreamerError("GStreamer is not installed", "sudo apt install gstreamer1.0-plugins-base")
    for name, (return_type, *argument_types) in _FUNCTION_SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = return_type, argument_types
    library.gst_init(None, None)
    return library


def initialize_gstreamer() -> None:
    """Load and initialize GStreamer before its first use. Do nothing if it is not installed."""
    if is_installed():
        _get_initialized_library()


def has_element(name: str) -> bool:
    """Return whether GStreamer is installed and provides the element `name`."""
    if not is_installed():
        return False
    library = _get_initialized_library()
    if factory := library.gst_element_factory_find(name.encode()):
        library.gst_object_unref(factory)
    return bool(factory)


class GStreamerSample:
    """Owns the `GstSample` at `pointer`. Its buffer stays in the decoder's memory until this object is deleted."""

    def __init__(self, pointer: int) -> None:
        self.pointer = pointer
        self._library = _get_initialized_library()
        self._buffer = self._library.gst_sample_get_buffer(pointer)
        self.time_s: float = self._buffer.contents.pts / _NANOSECONDS_PER_SECOND

    @property
    def size_wh(self) -> Size:
        structure = self._library.gst_caps_get_structure(self._library.gst_sample_get_caps(self.pointer), 0)
        width, height = c_int(), c_int()
        self._library.gst_structure_get_int(structure, b"width", byref(width))
        self._library.gst_structure_get_int(structure, b"height", byref(height))
        return width.value, height.value

    @contextmanager
    def map_buffer(self) -> Iterator[Frame]:
        """Yield a zero-copy view of the buffer's bytes, which is valid only inside the `with` block."""
        map_info = _GstMapInfo()
        if not self._library.gst_buffer_map(self._buffer, byref(map_info), _GST_MAP_READ):
            raise GStreamerError("a GStreamer buffer cannot be mapped", "run python -m runtime.doctor")
        try:
            yield np.ctypeslib.as_array(map_info.data, (map_info.size,))
        finally:
            self._library.gst_buffer_unmap(self._buffer, byref(map_info))

    def __del__(self) -> None:
        self._library.gst_mini_object_unref(self.pointer)


class GStreamerPipeline:
    """Runs the pipeline `description` with an `appsink` appended, which retains only one sample if `newest_only`.

    To accept pushed data, `description` must start with `appsrc name=in`. The boolean `decoder_property` is enabled on
    the element named `decoder`, if this version of that element has it.
    """

    def __init__(self, description: str, newest_only: bool = False, decoder_property: str | None = None) -> None:
        self._library = library = _get_initialized_library()
        for element in _QUOTED_TEXT.sub("", description).split(" ! "):
            name = element.split()[0]
            is_caps_filter = "/" in name
            if not is_caps_filter and not has_element(name):
                raise GStreamerError(
                    f"the GStreamer element {name} is not installed", "run python -m runtime.doctor to find its package"
                )
        sink = "appsink name=out sync=false async=false enable-last-sample=false"
        if newest_only:
            sink += " drop=true max-buffers=1"
        self._pipeline = library.gst_parse_launch(f"{description} ! {sink}".encode(), None)
        if not self._pipeline:
            raise GStreamerError("GStreamer cannot create the pipeline", "run python -m runtime.doctor")
        self._source = library.gst_bin_get_by_name(self._pipeline, b"in")
        self._sink = library.gst_bin_get_by_name(self._pipeline, b"out")
        self._bus = library.gst_element_get_bus(self._pipeline)
        if decoder_property and (decoder := library.gst_bin_get_by_name(self._pipeline, b"decoder")):
            library.gst_util_set_object_arg(decoder, decoder_property.encode(), b"true")
            library.gst_object_unref(decoder)
        library.gst_element_set_state(self._pipeline, _GST_STATE_PLAYING)

    def push_bytes(self, data: bytes, time_s: float) -> None:
        buffer = self._library.gst_buffer_new_allocate(None, len(data), None)
        self._library.gst_buffer_fill(buffer, 0, data, len(data))
        buffer.contents.pts = round(time_s * _NANOSECONDS_PER_SECOND)
        self._library.gst_app_src_push_buffer(self._source, buffer)

    def push_sample(self, sample: GStreamerSample) -> None:
        self._library.gst_app_src_push_sample(self._source, sample.pointer)

    def pull_sample(self, timeout_s: float) -> GStreamerSample | None:
        """Return the next sample, or None after `timeout_s`. Raise `GStreamerError` if the pipeline failed or ended."""
        timeout_ns = round(timeout_s * _NANOSECONDS_PER_SECOND)
        error = self._library.gst_bus_pop_filtered(self._bus, _GST_MESSAGE_ERROR)  # This discards all other messages.
        if error:
            self._library.gst_mini_object_unref(error)
        elif pointer := self._library.gst_app_sink_try_pull_sample(self._sink, timeout_ns):
            return GStreamerSample(pointer)
        if error or self._library.gst_app_sink_is_eos(self._sink):
            raise GStreamerError("the GStreamer pipeline stopped", "close any other program that uses the camera")
        return None

    def close(self) -> None:
        """Stop the pipeline, which releases the camera and the decoder."""
        self._library.gst_element_set_state(self._pipeline, _GST_STATE_NULL)
        for pointer in filter(None, (self._source, self._sink, self._bus, self._pipeline)):
            self._library.gst_object_unref(pointer)
