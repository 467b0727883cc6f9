"""Simulated camera faults, view changes and benign lighting changes, for exercising the view check."""

import cv2
import numpy as np

# The (top, bottom) and (left, right) pixel bounds of three pedestrians in the demo clip's first frame.
PEDESTRIAN_BOXES_YX = [((157, 233), (498, 530)), ((219, 308), (255, 287)), ((241, 323), (634, 676))]
COLOR_BARS_BGR = [(191, 191, 191), (0, 191, 191), (191, 191, 0), (0, 191, 0), (191, 0, 191), (0, 0, 191), (191, 0, 0)]


def add_noise(frame, deviation, seed=0):
    noise = np.random.default_rng(seed).standard_normal((*frame.shape[:2], 1), np.float32)
    return (frame + deviation * noise).clip(0, 255).astype(np.uint8)


def draw_clock(frame, time_s):
    scale = frame.shape[1] / 800
    text = f"2027-01-31 18:{int(time_s) // 60 % 60:02}:{int(time_s) % 60:02}"
    origin = (round(20 * scale), round(40 * scale))
    return cv2.putText(
        frame.copy(), text, origin, cv2.FONT_HERSHEY_SIMPLEX, scale, (255,) * 3, max(1, round(2 * scale))
    )


def blur_frame(frame, sigma_fraction):
    """Apply a Gaussian blur whose sigma is `sigma_fraction` of the frame width."""
    small = cv2.resize(frame, (320, 320 * frame.shape[0] // frame.shape[1]), interpolation=cv2.INTER_AREA)
    return cv2.resize(cv2.GaussianBlur(small, (0, 0), 320 * sigma_fraction), frame.shape[1::-1])


def occlude_frame(frame, width_fraction, gray_level=20):
    """Fill the left `width_fraction` of `frame` with `gray_level`."""
    frame = frame.copy()
    frame[:, : round(width_fraction * frame.shape[1])] = gray_level
    return frame


def warp_frame(frame, right=0.0, down=0.0, degrees=0.0, zoom=1.0):
    """Rotate and zoom `frame`, and translate it by `right` and `down`, which are fractions of its size."""
    height, width = frame.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, zoom)
    matrix[:, 2] += (right * width, down * height)
    return cv2.warpAffine(frame, matrix, (width, height), borderMode=cv2.BORDER_REFLECT)


def render_light_leak(frame):
    return np.broadcast_to(np.linspace(10, 50, frame.shape[1])[:, None], frame.shape).astype(np.uint8)


def render_static_noise(frame, seed, grain=1):
    height, width = frame.shape[:2]
    grains = np.random.default_rng(seed).integers(0, 256, (height // grain, width // grain), np.uint8)
    return cv2.cvtColor(cv2.resize(grains, (width, height), interpolation=cv2.INTER_NEAREST), cv2.COLOR_GRAY2BGR)


def render_color_bars(frame):
    rows = np.array([COLOR_BARS_BGR] * 3 + [COLOR_BARS_BGR[::-1]], np.uint8)
    return cv2.resize(rows, frame.shape[1::-1], interpolation=cv2.INTER_NEAREST)


def simulate_infrared(frame):
    """Convert `frame` to gray with near-infrared channel weights, and add the vignette of an on-camera illuminator."""
    gray = cv2.transform(frame, np.array([[-0.9, 1.5, 0.4]]))
    ys, xs = np.ogrid[-1 : 1 : frame.shape[0] * 1j, -1 : 1 : frame.shape[1] * 1j]
    return np.dstack([gray * (1.2 * np.exp(-(xs**2) - ys**2))] * 3)


def apply_uneven_lighting(frame):
    """Multiply `frame` by a smooth gain that varies between 0.3 and 1.8."""
    gain = np.array([[0.3, 1.5, 0.4, 1.2], [1.6, 0.5, 1.8, 0.3], [0.4, 1.3, 0.3, 1.5]], np.float32)
    return frame * cv2.resize(gain, frame.shape[1::-1], interpolation=cv2.INTER_CUBIC)[..., None]


def simulate_contrast_reversal(frame):
    """Convert `frame` to gray and invert it. Foliage and clothes that are dark by day are often bright in infrared."""
    return simulate_infrared(255 - frame)


def simulate_side_lighting(frame):
    """Replace most of the shading of `frame` by the highlights and shadows of a lamp at its upper left."""
    gray = cv2.GaussianBlur(cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY).astype(np.float32), (0, 0), frame.shape[1] / 400)
    offset = max(1, round(frame.shape[1] / 320))
    relief = np.roll(gray, (-offset, -offset), (0, 1)) - np.roll(gray, (offset, offset), (0, 1))
    return np.dstack([100 - 0.25 * gray + 0.5 * relief] * 3)


def paste_pedestrians(frame, first_demo_frame, people, seed=0):
    """Paste `people` pedestrians from `first_demo_frame` into `frame` at random positions.

    For a given `seed`, a smaller crowd is a subset of a larger one.
    """
    scale = frame.shape[1] / 768
    source = cv2.resize(first_demo_frame, frame.shape[1::-1])
    crops = [
        source[tuple(slice(round(start * scale), round(stop * scale)) for start, stop in box)]
        for box in PEDESTRIAN_BOXES_YX
    ]
    frame = frame.copy()
    rng = np.random.default_rng(seed)
    for index in range(people):
        crop = crops[index % len(crops)]
        y, x = (rng.integers(frame.shape[axis] - crop.shape[axis] + 1) for axis in (0, 1))
        frame[y : y + crop.shape[0], x : x + crop.shape[1]] = crop
    return frame


# Each value is a function of a frame and its index, and returns the modified frame.
BLINDING_FAULTS = {
    "black": lambda frame, index: add_noise(frame * 0 + 8, 4, index),
    "cover with a light leak": lambda frame, index: add_noise(render_light_leak(frame), 3, index),
    "smear": lambda frame, index: add_noise(blur_frame(frame, 12 / 320), 2, index),
    "snow": render_static_noise,
    "coarse snow": lambda frame, index: render_static_noise(frame, index, grain=max(2, frame.shape[1] // 160)),
    "colour bars under a clock": lambda frame, index: draw_clock(render_color_bars(frame), index),
    "glare": lambda frame, index: add_noise(blur_frame(frame, 0.05) * 0.5 + 170, 2, index),
}
VIEW_CHANGES = {
    "80% covered": lambda frame, index: add_noise(occlude_frame(frame, 0.8), 2, index),
    "50% covered": lambda frame, index: add_noise(occlude_frame(frame, 0.5, 150), 2, index),
    "out of focus": lambda frame, index: add_noise(blur_frame(frame, 4 / 320), 2, index),
    "turned by 10%": lambda frame, index: warp_frame(frame, right=0.1),
    "turned by 30%": lambda frame, index: warp_frame(frame, right=-0.3, down=0.1),
    "rolled by 15 degrees": lambda frame, index: warp_frame(frame, degrees=15),
    "zoomed 1.5 times": lambda frame, index: warp_frame(frame, zoom=1.5),
}
NIGHT_CHANGES = {
    "reversed contrast": lambda frame, index: add_noise(simulate_contrast_reversal(frame), 4, index),
    "side lighting": lambda frame, index: add_noise(simulate_side_lighting(frame), 3, index),
}
BENIGN_CHANGES = {
    "dusk": lambda frame, index: add_noise(frame * 0.3, 3, index),
    "night": lambda frame, index: add_noise(frame * 0.1, 3, index),
    "lights on": lambda frame, index: add_noise(frame * 1.7, 2, index),
    "lamps": lambda frame, index: add_noise(apply_uneven_lighting(frame), 2, index),
    "infrared": lambda frame, index: add_noise(simulate_infrared(frame), 5, index),
    "haze": lambda frame, index: add_noise(frame * 0.3 + 150, 1, index),
    "sway": lambda frame, index: warp_frame(frame, right=0.015 * np.sin(index + 1), down=0.01 * np.cos(index)),
}
