"""Fake cameras with injectable image faults and bandwidth limits."""

import itertools
import time

import av
import cv2

from tests.support.cameras import FakeHttpCamera, render_block_scene


class FaultyCamera(FakeHttpCamera):
    """A fake HTTP camera that applies `fault` to each frame."""

    fault = None
    """A function of `(frame, frame_index)` from `benchmarks.view_faults`, or None."""

    def render_frame(self, people):
        self.frame_count += 1
        frame = render_block_scene(people, self.frame_count, self.size_wh)
        fault = self.fault  # Read once, because the test thread may reassign it.
        return fault(frame, self.frame_count) if fault else frame

    def encode_next_frame(self):
        return cv2.imencode(".jpg", self.render_frame(self.people))[1].tobytes()


class ClockCamera(FaultyCamera):
    """A fake camera that streams H.264 in MPEG-TS. The count in each frame encodes the frame's capture time."""

    bandwidth_fraction = 1.0
    """The fraction of the frame rate that is delivered. The remaining frames queue up, so that latency grows."""

    def __init__(self):
        super().__init__(fps=5)
        self.routes["/video"] = self._send_stream

    @staticmethod
    def get_expected_count(unix_s):
        return 20 + int(unix_s) % 20

    def _send_stream(self, handler):
        handler.send_reply(200, {"Content-Type": "video/mp2t"})
        with av.open(handler.wfile, "w", format="mpegts", options={"flush_packets": "1"}) as container:
            options = {"preset": "ultrafast", "tune": "zerolatency", "qp": "14", "g": str(self.fps)}
            stream = container.add_stream("libx264", self.fps, options)
            stream.width, stream.height = self.size_wh
            start_s = time.time()
            for frame_index in itertools.takewhile(lambda _: self.mode != "dead", itertools.count()):
                capture_time_s = start_s + frame_index / self.fps
                throttle_s = 1 / self.fps / self.bandwidth_fraction if self.bandwidth_fraction < 1 else 0
                time.sleep(max(capture_time_s - time.time(), throttle_s))
                if self.mode != "stalled":
                    pixels = self.render_frame(self.get_expected_count(capture_time_s))
                    frame = av.VideoFrame.from_ndarray(pixels, "bgr24")
                    frame.pts = frame_index
                    container.mux(stream.encode(frame))
