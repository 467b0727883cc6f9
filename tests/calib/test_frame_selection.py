import tracemalloc

import numpy as np

from calib.frame_selection import sample_diverse_frames, select_diverse_frames
from calib.stress_frames import CALIBRATION_FRAME_INDICES, VALIDATION_FRAME_INDICES, generate_stress_frames
from runtime import Counter


def test_selection_retains_outlier_frames_in_bounded_memory():
    grey_levels = [100] * 300 + [10] + [100] * 300 + [200, 250] + [100] * 300
    tracemalloc.start()
    selected = select_diverse_frames((np.full((240, 320, 3), level, np.uint8) for level in grey_levels), 4)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sorted(frame[0, 0, 0] for frame in selected) == [10, 100, 200, 250]
    assert peak_bytes < 10 * selected[0].nbytes


def test_frames_sampled_from_video_are_distinct():
    assert len({frame.tobytes() for frame in sample_diverse_frames("demo", 5)}) == 5


def test_stress_frames_have_expected_density_and_brightness():
    assert max(CALIBRATION_FRAME_INDICES) < min(VALIDATION_FRAME_INDICES)
    frames, counter = (
        {kind: group[0] for kind, group in generate_stress_frames(VALIDATION_FRAME_INDICES, frames_per_kind=1).items()},
        Counter(),
    )
    assert {frame.shape for frame in frames.values()} == {(480, 640, 3)}
    assert counter.count(frames["dense"]).count > 10 * counter.count(frames["sparse"]).count > 30
    assert frames["dark"].mean() < 50
    assert (frames["saturated"] == 255).mean() > 0.3
