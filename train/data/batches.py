"""Training batches. Each crop follows from the seed, the step and its place in the batch, and from nothing else, so a
resumed run, another number of workers and another number of processes all see the same crops."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import TypeAlias

import cv2
import numpy as np
import torch
from numpy.random import Generator, default_rng
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from runtime.common.types import Frame
from train.data.augmentations import two_views
from train.data.mixture import DatasetMixture
from train.data.scenes import AnnotatedImage, cut, flip, paste, tilted, window
from train.data.targets import create_density_target
from train.model import EdgeNetwork, PaperNetwork
from train.recipe import Recipe
from train.simulation import apply_hdsm

Batch: TypeAlias = dict[str, Tensor]
"""`seen` and `clean`: uint8 BGR (n, h, w, 3), with and without camera faults. `target`: people per cell (n, 1, ., .).
`simulated`: whether HDSM applies (n,). `distil`: the teacher's share of the target (n,).
`opinion`, in place of `clean`: the teacher's map, where it is known already."""

Lessons: TypeAlias = Callable[[str, Generator], Batch]
"""Draws a crop of the named set that the teacher has already seen."""

_TILT_DEGREES = 20
_OVERHANG = 0.6
_DRAWS_FOR_A_HEAD = 8  # a crop that is to hold a head passes over pictures without one


class BatchDataset(Dataset[Batch]):
    """This process's part of the batch of each step."""

    def __init__(
        self, mixture: DatasetMixture, recipe: Recipe, rank: int = 0, processes: int = 1, lessons: Lessons | None = None
    ) -> None:
        self.mixture, self.recipe, self.lessons = mixture, recipe, lessons
        self.places = range(rank, recipe.data.batch, processes)
        self.names = list(mixture.uses)
        weights = np.array([use.weight for use in mixture.uses.values()])
        self.bounds = np.cumsum(weights / weights.sum())[:-1]

    def __getitem__(self, step: int) -> Batch:
        """The sets are spaced evenly over the batch, so that every batch holds each in proportion."""
        offset = default_rng([self.recipe.seed, step, 0]).random()
        chosen = np.searchsorted(self.bounds, (np.array(self.places) + offset) / self.recipe.data.batch, "right")
        crops = [
            self._draw(self.names[index], default_rng([self.recipe.seed, step, place + 1]))
            for index, place in zip(chosen, self.places, strict=True)
        ]
        return torch.utils.data.default_collate(crops)

    def _draw(self, name: str, rng: Generator) -> Batch:
        use = self.mixture.uses[name]
        simulated = rng.random() < self.recipe.get_hdsm_probability(use)
        share = 0 if simulated else self.recipe.get_teacher_weight(use)
        if not self.lessons:
            crop = self.crop(name, rng, simulated)
        elif share:
            crop = self.lessons(name, rng)
            if rng.random() < self.recipe.data.flip:
                crop = {key: part.flip(1 if key == "seen" else 2) for key, part in crop.items()}
        else:
            fresh = self.crop(name, rng, simulated)
            crop = {"seen": fresh["seen"], "target": fresh["target"], "opinion": fresh["target"]}
        return crop | {"simulated": torch.tensor(simulated), "distil": torch.tensor(float(share))}

    def crop(self, name: str, rng: Generator, simulated: bool) -> Batch:
        recipe = self.recipe
        counting = recipe.method == "count"
        picture, target = self._for_counting(name, simulated, rng) if counting else self._for_the_paper(name, rng)
        use = self.mixture.uses[name]
        own_faults = use.camera.model_dump(exclude_defaults=True) if use.camera else {}
        clean, seen = two_views(picture, recipe.camera.model_copy(update=own_faults), rng)
        crop = {"seen": torch.from_numpy(np.ascontiguousarray(seen)), "target": target[None]}
        return (
            crop | {"clean": torch.from_numpy(np.ascontiguousarray(clean))} if recipe.teacher or not counting else crop
        )

    def _for_counting(self, name: str, simulated: bool, rng: Generator) -> tuple[Frame, Tensor]:
        crop_wh = (self.recipe.data.crop_px,) * 2
        scene = self._simulated(name, rng) if simulated else self._scene(name, crop_wh, rng)
        return scene.picture, create_density_target(scene.heads, crop_wh, EdgeNetwork.stride, self.recipe.target)

    def _for_the_paper(self, name: str, rng: Generator) -> tuple[Frame, Tensor]:
        """The target is per pixel, and cut from a larger map, so that a head on the border counts in part.

        The crop has room for HDSM's shift. The objective applies that itself, since HFEM needs the original.
        """
        recipe, side = self.recipe, self.recipe.data.crop_px
        room = math.ceil(recipe.hdsm.shift_px / PaperNetwork.multiple) * PaperNetwork.multiple
        margin = math.ceil(2 * recipe.target.sigma_px * recipe.target.cut_sigmas)
        larger_wh = side + (room if recipe.hdsm.share else 0) + 2 * margin, side + 2 * margin
        scene, inner = self._scene(name, larger_wh, rng), np.s_[margin:-margin, margin:-margin]
        return scene.picture[inner], create_density_target(scene.heads, larger_wh, 1, recipe.target)[inner]

    def _scene(self, name: str, crop_wh: tuple[int, int], rng: Generator) -> AnnotatedImage:
        scene = self._cut(name, crop_wh, rng)
        if rng.random() < self.recipe.data.paste:
            width, height = (rng.uniform(0.3, 0.7, 2) * crop_wh).astype(int)
            scene = paste(scene, self._cut(name, (width, height), rng), rng)
        return flip(scene) if rng.random() < self.recipe.data.flip else scene

    def _cut(self, name: str, crop_wh: tuple[int, int], rng: Generator) -> AnnotatedImage:
        use, data = self.mixture.uses[name], self.recipe.data
        lowest, highest = use.zoom or data.zoom
        zoom = np.exp(rng.uniform(np.log(lowest), np.log(highest)))
        stretch = data.aspect ** rng.uniform(-0.5, 0.5)
        zoom_xy = np.array([zoom * stretch, zoom / stretch])
        if data.unscaled and lowest <= 1 <= highest and rng.random() < data.unscaled:
            zoom_xy = np.ones(2)
        on_head = rng.random() < use.on_heads
        for _ in range(_DRAWS_FOR_A_HEAD if on_head else 1):
            if len((scene := self.mixture.sources[name](rng)).heads):
                break
        overhang = _OVERHANG if self.recipe.method == "count" else 0  # the paper's crops are placed as MPCount's
        if rng.random() < data.tilt:
            wider = cut(scene, (crop_wh[0] * 4 // 3, crop_wh[1] * 4 // 3), zoom_xy, rng, on_head, overhang)
            return tilted(wider, rng.normal(0, _TILT_DEGREES), crop_wh)
        return cut(scene, crop_wh, zoom_xy, rng, on_head, overhang)

    def _simulated(self, name: str, rng: Generator) -> AnnotatedImage:
        """HDSM, and GTGM on the points, of a wider crop. The part where both copies overlap is kept."""
        side, shift = self.recipe.data.crop_px, self.recipe.hdsm.shift_px
        wide = self._scene(name, (side + shift, side), rng)
        overlaid = apply_hdsm(torch.from_numpy(wide.picture).permute(2, 0, 1), shift, self.recipe.hdsm.blend)
        picture = overlaid.round_().byte().permute(1, 2, 0).contiguous().numpy()
        doubled = AnnotatedImage(picture, np.concatenate([np.add(wide.heads, (shift, 0, 0)), wide.heads]))
        return window(doubled, np.array([shift, 0]), np.array([side, side]))

    def iterate_batches(self, steps: range, workers: int, pinned: bool) -> Iterator[Batch]:
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=workers,
            pin_memory=pinned,
            worker_init_fn=use_one_thread,
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        )
        return iter(loader)


def use_one_thread(worker: int) -> None:
    cv2.setNumThreads(0)


def to_rgb(pictures: Tensor) -> Tensor:
    """uint8 BGR (n, h, w, 3) as the network takes it: RGB in 0..1, (n, 3, h, w), laid out channels-last."""
    return pictures.flip(-1).permute(0, 3, 1, 2) / 255
