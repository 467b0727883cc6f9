"""Captures a network source in the test's own process, which is faster than starting a feed."""

from contextlib import closing
from itertools import islice

from runtime.sources.address import parse_source
from runtime.sources.capture_worker import capture_source
from runtime.sources.decoded_frame import DecodedFrame
from runtime.sources.decoder_options import DecoderOption
from runtime.sources.feed import FeedOptions
from runtime.sources.messages import CaptureRequest


def capture_frames(url, frame_count=1, **options):
    """Connect to `url` once, and return its first `frame_count` decoded frames."""
    request = CaptureRequest(parse_source(url), FeedOptions(**options), DecoderOption("FFmpeg"))
    with closing(capture_source(request)) as events:
        return list(islice((event for event in events if isinstance(event, DecodedFrame)), frame_count))
