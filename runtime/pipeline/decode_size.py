"""The choice of the size at which a recording's frames are decoded, independently of thread timing."""

from collections import deque
from typing import NamedTuple

from runtime.common.types import Size
from runtime.counting.size_selector import InputSizeSelector

MAX_PENDING_FRAMES = 4
"""The number of a recording's frames that may be queued or running, which fills the pipeline of any backend."""
_LAG_FRAMES = MAX_PENDING_FRAMES + 1  # A recording with lines is read one frame further ahead.


class _DecodeSizeEntry(NamedTuple):
    sequence_number: int
    source_wh: Size
    decode_wh: Size


class LaggedDecodeSize:
    """Decodes each frame at the size that the selector requested `_LAG_FRAMES` frames earlier.

    The selector's current request depends on how far inference has advanced when a frame is read. A count depends
    slightly on the decoded size, so using that request would make two runs over one recording differ.
    """

    def __init__(self) -> None:
        self._entries: deque[_DecodeSizeEntry] = deque(maxlen=_LAG_FRAMES)
        self._frame_count = 0

    def record_request(self, sequence_number: int, source_wh: Size, selector: InputSizeSelector) -> None:
        """Store the request of `selector` after it has processed the frame `sequence_number`."""
        self._entries.append(_DecodeSizeEntry(sequence_number, source_wh, selector.get_decode_size_wh(source_wh)))

    def clear_requests(self) -> None:
        self._entries.clear()

    def select_next_size_wh(self, source_wh: Size, selector: InputSizeSelector) -> Size:
        """Return the size for the recording's next frame. Call this once for each frame, from any thread."""
        self._frame_count += 1
        for entry in reversed(self._entries.copy()):
            if entry.sequence_number <= self._frame_count - _LAG_FRAMES:
                if entry.source_wh == source_wh:
                    return entry.decode_wh
                break
        return selector.get_max_size_wh(source_wh)
