"""Synthetic frames of textured people on a textured floor, with their ground-truth density maps."""

import cv2
import numpy as np

SIZE_WH = (256, 160)
EXTENT_WH = (32, 20)


def generate_texture(shape_hw, seed):
    noise = np.random.default_rng(seed).normal(0, 1, shape_hw).astype(np.float32)
    return (128 + 220 * cv2.GaussianBlur(noise, (0, 0), 1.5)).clip(0, 255).astype(np.uint8)


def render_density(heads, size_wh=SIZE_WH):
    """Return a stride-8 density map with a unit-mass Gaussian (sigma 6 px) at each (x, y) in `heads`."""
    xs, ys = (np.arange(side // 8) * 8 + 4 for side in size_wh)
    heads = np.reshape(heads, (-1, 2))
    x_weights = np.exp(-((xs - heads[:, :1]) ** 2) / 72)
    y_weights = np.exp(-((ys - heads[:, 1:]) ** 2) / 72)
    return (np.einsum("ny,nx->yx", y_weights, x_weights) * 64 / (72 * np.pi)).astype(np.float32)


def render_pedestrians(heads):
    """Return a frame with a person at each (x, y) in `heads`, and its density map. A NaN position is not drawn."""
    gray = np.pad(generate_texture(SIZE_WH[::-1], 0) // 4 + 96, 64)
    visible_heads = [(index, head) for index, head in enumerate(heads) if np.isfinite(head).all()]
    for index, head in visible_heads:
        x, y = np.rint(head).astype(int).clip(-50, np.add(SIZE_WH, 30)) + 64
        gray[y - 6 : y + 24, x - 8 : x + 8] = generate_texture((30, 16), index + 1)
    return cv2.cvtColor(gray[64:-64, 64:-64], cv2.COLOR_GRAY2BGR), render_density([head for _, head in visible_heads])


class DenseCrowdScene:
    """A crowd too dense for per-head density peaks. It fills the frame and wraps around at the edges."""

    def __init__(self, people=300):
        self.people = people
        self._heads = np.random.default_rng(1).uniform(0, SIZE_WH, (people, 2))
        self._gray = generate_texture(SIZE_WH[::-1], 2)

    def render_shifted(self, x, y=0):
        """Return the frame and the density map after a translation by (`x`, `y`) pixels."""
        tile_offsets = np.array([(column, row) for column in (-1, 0, 1) for row in (-1, 0, 1)]) * SIZE_WH
        heads = (self._heads + np.array([x, y])) % SIZE_WH + tile_offsets[:, None]
        return cv2.cvtColor(np.roll(self._gray, (y, x), (0, 1)), cv2.COLOR_GRAY2BGR), render_density(heads)

    def render_counterflow(self, x):
        """Return the frame and the density map with the upper half shifted by `x` pixels and the lower by `-x`."""
        pairs = zip(self.render_shifted(x), self.render_shifted(-x), strict=True)
        return tuple(np.vstack([upper[: len(upper) // 2], lower[len(lower) // 2 :]]) for upper, lower in pairs)
