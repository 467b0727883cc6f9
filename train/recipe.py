"""The schema of a training recipe, and its loading from YAML files and `key=value` overrides."""

import math
from collections.abc import Sequence
from functools import reduce
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    model_validator,
)

from runtime.common.errors import SettingsError, UserError
from runtime.common.schema import StrictSettings, read_yaml, validate_settings
from runtime.common.yaml_loader import parse_yaml
from train.data.augmentations import AugmentationConfig, UnitInterval
from train.data.datasets import DEFAULT_VALIDATION_FRACTION
from train.data.label_options import LabelOptions
from train.model.config import NetworkConfig
from train.model.dinov2 import WINDOW_PX

RECIPE_DIRECTORY = Path(str(files("configs")))


def _check_ascending_bounds(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise SettingsError(f"[{bounds[0]:g}, {bounds[1]:g}] is in descending order", "give the lower bound first")
    return bounds


ZoomRange = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_check_ascending_bounds)]


class DatasetConfig(LabelOptions):
    """One entry of `data.sets`, which sets a dataset's sampling weight and overrides the recipe's settings for it."""

    of: str | None = None  # the name of another entry, whose images this entry crops with its own settings
    weight: NonNegativeFloat = 1  # the sampling weight, relative to the other entries
    zoom: ZoomRange | None = None  # overrides data.zoom
    on_heads: UnitInterval = 0  # the probability that a crop is positioned to contain a head
    distil: UnitInterval | None = None  # overrides the recipe's distil
    hdsm: UnitInterval | None = None  # overrides hdsm.share
    unlabelled: bool = False  # whether the directory has no labels, so that the teacher provides the whole target
    images: PositiveInt | None = None  # the maximum number of training images
    min_people: NonNegativeInt = 0  # images with fewer labelled people are not used for crops
    validation_images: NonNegativeInt | None = None  # overrides run.validation_images
    camera: AugmentationConfig | None = None  # the probabilities that it sets override those of the recipe's camera

    @field_serializer("camera")
    def _serialise_camera(self, camera: AugmentationConfig | None) -> dict[str, float] | None:
        return None if camera is None else self.camera_overrides

    @property
    def camera_overrides(self) -> dict[str, float]:
        """The probabilities that `camera` sets. A 0 disables an augmentation, and an absent key inherits it."""
        return self.camera.model_dump(exclude_unset=True) if self.camera else {}


class DataConfig(LabelOptions):
    """A recipe's `data` section: the datasets, the batch size and the geometric augmentations."""

    # The keys are dataset names, or paths relative to --data. If there are none, every dataset under --data is used.
    sets: dict[str, DatasetConfig] = Field(default_factory=dict)
    batch: PositiveInt = 32  # crops per step, summed over all processes
    crop_px: Annotated[int, Field(gt=32, multiple_of=32)] = 384
    zoom: ZoomRange = (1, 1)  # the range of the log-uniform scale factor
    aspect: Annotated[float, Field(ge=1)] = 1  # the maximum factor by which the aspect ratio is changed
    # The probability of a scale of exactly 1, at which most images are counted. It applies if the zoom range has 1.
    unscaled: UnitInterval = 0
    flip: UnitInterval = 0.5  # the probability of a horizontal flip
    # The probability of a rotation of about 20 degrees, which people have at the sides of a steep, wide-angle view.
    tilt: UnitInterval = 0
    paste: UnitInterval = 0  # the probability of pasting a patch from another crop of the same dataset
    max_side: PositiveInt = 2048  # images with a longer side, in pixels, are downscaled before cropping
    validation_share: Annotated[float, Field(ge=0, lt=1)] = DEFAULT_VALIDATION_FRACTION

    def get_label_options(self, dataset_name: str) -> LabelOptions:
        """Return the label options of the entry `dataset_name` of `sets`, which override those of this section."""
        dataset = self.sets.get(dataset_name, DatasetConfig())
        return LabelOptions(label=dataset.label or self.label, boxes=dataset.boxes or self.boxes)


class TargetConfig(StrictSettings):
    """A recipe's `target` section, which defines the Gaussian kernel of one head in the ground-truth density map."""

    sigma_px: Annotated[float, Field(ge=1)] = 6  # the minimum standard deviation
    sigma_per_head_px: NonNegativeFloat = 0.25  # the standard deviation as a fraction of the labelled head size
    cut_sigmas: Annotated[float, Field(ge=1)] = 4  # the truncation radius, in standard deviations


class HdsmConfig(StrictSettings):
    """A recipe's `hdsm` section, which configures HDSM (Eq. 1) and GTGM (Eq. 5)."""

    share: UnitInterval = 0  # the probability that a crop is simulated
    shift_px: PositiveInt = 16  # S in Eq. 1
    blend: UnitInterval = 0.5  # lambda in Eq. 1


class HfemConfig(StrictSettings):
    """A recipe's `hfem` section, which configures HFEM (Eq. 2)."""

    scales: tuple[Annotated[int, Field(ge=1, le=3)], ...] = (3,)  # S1 to S3 in Table IV
    pooling: tuple[Literal["max", "mean"], ...] = ("max",)  # over channels (Table V); if empty, all are compared
    truth: Literal["scaled", "density", "mask"] = "scaled"  # GT in Eq. 2: people per pixel x 1000, x 1, or binary


class HighDensityConfig(StrictSettings):
    """A recipe's `high_density` section, with the settings of the second stage that the paper does not specify."""

    start: Literal["first_stage", "fresh"] = "first_stage"  # the source of the initial weights
    ldcm: Literal["frozen", "trained"] = "frozen"
    rate: PositiveFloat | None = None  # overrides optimiser.rate in the second stage
    steps: PositiveInt | None = None  # overrides steps and epochs in the second stage
    validate_start: bool = True  # whether `keep: best` may select this stage's initial weights


class LossWeights(StrictSettings):
    """A recipe's `loss` section, with the weight of each loss term."""

    # The terms of method `count`.
    poisson: NonNegativeFloat = 1
    count: NonNegativeFloat = 0.25
    phantom: NonNegativeFloat = 0
    # The theta coefficients of Eq. 6, for methods `mpcount` and `l2hcount`.
    den: NonNegativeFloat = 1
    enh: NonNegativeFloat = 1
    cls: NonNegativeFloat = 10
    con: NonNegativeFloat = 10


class OptimiserConfig(StrictSettings):
    """A recipe's `optimiser` section, which configures AdamW and the learning rate schedule."""

    rate: PositiveFloat = 1e-3  # the peak learning rate
    encoder_rate_share: PositiveFloat = 1  # the fraction of `rate` for the encoder and the transformer's adapters
    schedule: Literal["cosine", "one_cycle"] = "cosine"
    warm_up: Annotated[float, Field(gt=0, lt=1)] = 0.05  # the fraction of the steps before the peak
    weight_decay: NonNegativeFloat = 0.02
    clip_norm: PositiveFloat | None = None  # the maximum gradient norm
    # The decay of the exponential moving average of the weights. Checkpoints store the average.
    average: Annotated[float, Field(ge=0, lt=1)] = 0


class RunConfig(StrictSettings):
    """A recipe's `run` section, with the execution settings. Only these may change when a run is resumed."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    cuda_graph: bool = True
    compile: bool = False  # apply torch.compile to the encoders, which needs a C compiler
    workers: NonNegativeInt | None = None  # data loader processes; the default is 0 when training on the CPU
    cache_gb: NonNegativeFloat = 4  # the memory budget for decoded images; other images are decoded on demand
    features: Path | None = None  # the cache directory for `cached_crops`; the default is in the run directory
    save_every_s: NonNegativeFloat = 120
    validations: NonNegativeInt = 10  # evenly spaced and at least 100 steps apart, with the last at the final step
    validation_images: PositiveInt = 100  # the maximum per dataset


class Recipe(StrictSettings):
    """The complete configuration of a training run."""

    method: Literal["count", "mpcount", "l2hcount"] = "count"
    seed: NonNegativeInt = 0
    steps: PositiveInt | None = None  # overrides epochs
    epochs: PositiveInt = 180  # one epoch has as many crops as there are training images
    minutes: PositiveFloat | None = None  # a limit on training time; the schedule is compressed to end within it
    keep: Literal["last", "best"] = "last"  # the last step's weights, or those with the lowest validation error
    network: NetworkConfig = Field(default_factory=lambda: NetworkConfig.model_validate({}))
    pretrained: bool | Path = True  # the encoder's initial weights: timm's (true), random (false) or a local file
    plain_encoder: str | None = None  # a timm model without batch norm, such as vgg16.tv_in1k, to initialise it from
    init: str | None = None  # the initial checkpoint: a path, `edge` or `large`
    freeze: tuple[str, ...] = ()  # module names, such as encoder or encoder.layer1
    fixed_batch_norm: bool = False  # freeze the statistics of all batch norms, not only of those in frozen modules
    cached_crops: NonNegativeInt = 0  # the number of crops to cache with their frozen encoder's or teacher's features
    teacher: str | None = None  # the checkpoint to distil from: a path, `edge` or `large`
    distil: UnitInterval = 0.3  # the weight of the teacher's density map in the target
    low_density: str | None = None  # the checkpoint of a finished first stage, or MPCount's released .pth file
    data: DataConfig = Field(default_factory=DataConfig)
    camera: AugmentationConfig = Field(default_factory=AugmentationConfig)
    target: TargetConfig = Field(default_factory=TargetConfig)
    hdsm: HdsmConfig = Field(default_factory=HdsmConfig)
    hfem: HfemConfig = Field(default_factory=HfemConfig)
    high_density: HighDensityConfig = Field(default_factory=HighDensityConfig)
    loss: LossWeights = Field(default_factory=LossWeights)
    optimiser: OptimiserConfig = Field(default_factory=OptimiserConfig)
    run: RunConfig = Field(default_factory=RunConfig)

    @model_validator(mode="after")
    def _check_method_and_schedule(self) -> "Recipe":
        preset = self.network.preset
        if (self.method == "count") == (preset == "paper"):
            raise SettingsError(
                f"method={self.method} cannot train network.preset={preset}",
                "use method count for edge and large, and mpcount or l2hcount for paper",
            )
        if preset == "large" and self.data.crop_px % WINDOW_PX:
            raise SettingsError(
                f"data.crop_px is {self.data.crop_px}", f"expected a multiple of {WINDOW_PX} for network.preset=large"
            )
        if self.minutes and self.optimiser.schedule != "cosine":
            raise SettingsError(f"minutes needs optimiser.schedule=cosine, not {self.optimiser.schedule}", "use steps")
        return self

    @model_validator(mode="after")
    def _check_cached_crops(self) -> "Recipe":
        if not self.cached_crops:
            return self
        if not (self.method == "count" and ("encoder" in self.freeze or self.teacher)):
            raise SettingsError(
                f"cached_crops={self.cached_crops} needs method count, and either freeze: [encoder] or a teacher"
            )
        uses_hdsm = self.hdsm.share or any(config.hdsm for config in self.data.sets.values())
        if uses_hdsm and not self.teacher:
            raise SettingsError(
                f"cached_crops={self.cached_crops} does not support HDSM without a teacher",
                "set hdsm.share and every data set's hdsm to 0, or set cached_crops=0",
            )
        return self

    @model_validator(mode="after")
    def _check_datasets(self) -> "Recipe":
        configs = self.data.sets
        labelled_names = [name for name, config in configs.items() if not (config.of or config.unlabelled)]
        for name, config in configs.items():
            key = f"data.sets.{name}"
            if config.hdsm and self.method != "count":
                raise SettingsError(f"{key}.hdsm needs method count, not {self.method}", "use hdsm.share")
            if config.of and config.of not in labelled_names:
                raise SettingsError(
                    f"{key}.of is {config.of}", "expected the name of another entry that has labels and no `of`"
                )
            if (config.distil or config.unlabelled) and not self.teacher:
                raise SettingsError(f"{key} sets distil or unlabelled, but teacher is unset", "set it to a checkpoint")
        if configs and not any(config.weight for config in configs.values()):
            raise SettingsError("every entry of data.sets has weight 0", "give at least one a positive weight")
        return self

    @model_validator(mode="after")
    def _check_weight_sources(self) -> "Recipe":
        if self.teacher and self.method != "count":
            raise SettingsError(f"teacher needs method count, not {self.method}")
        if self.low_density and self.method != "l2hcount":
            raise SettingsError(
                f"low_density needs method l2hcount, not {self.method}", "to start from a checkpoint, use init"
            )
        if self.plain_encoder and self.pretrained is not True:
            raise SettingsError(
                f"plain_encoder and pretrained={self.pretrained} both set the encoder's weights", "give only one"
            )
        if self.low_density and self.init:
            raise SettingsError(
                f"init={self.init} initialises the first stage, which low_density={self.low_density} replaces",
                "give only one",
            )
        return self

    @property
    def learning_rate(self) -> float:
        """The peak learning rate of this stage."""
        if self.method == "l2hcount" and self.high_density.rate:
            return self.high_density.rate
        return self.optimiser.rate

    def get_step_count(self, image_count: int) -> int:
        """Return the number of steps in this stage for a training set of `image_count` images."""
        if self.method == "l2hcount" and self.high_density.steps:
            return self.high_density.steps
        return self.steps or self.epochs * math.ceil(image_count / self.data.batch)

    def get_teacher_weight(self, dataset: DatasetConfig) -> float:
        """Return the weight of the teacher's density map in the targets of `dataset`, from 0 to 1."""
        if not self.teacher:
            return 0
        if dataset.unlabelled:
            return 1
        return self.distil if dataset.distil is None else dataset.distil

    def get_hdsm_probability(self, dataset: DatasetConfig) -> float:
        """Return the probability that HDSM is applied to a crop of `dataset`."""
        if dataset.unlabelled:
            return 0
        return self.hdsm.share if dataset.hdsm is None else dataset.hdsm

    def to_first_stage(self) -> "Recipe":
        """Return the recipe that trains MPCount on real crops, with all second-stage settings at their defaults."""
        return self.model_copy(
            update={
                "method": "mpcount",
                "network": self.network.model_copy(update={"memories": ("ldcm",), "fusion": "concat"}),
                "hdsm": HdsmConfig(),
                "hfem": HfemConfig(),
                "high_density": HighDensityConfig(),
                "loss": self.loss.model_copy(update={"enh": 1.0}),
            }
        )


def load_recipe(file_or_name: str | Path, overrides: Sequence[str] = (), variant: str | None = None) -> Recipe:
    """Load a recipe, merge it with its chain of `base` recipes, and validate it.

    Args:
        file_or_name: A YAML file, or the name of a shipped recipe.
        overrides: Settings such as `optimiser.rate=1e-4`, which are applied last.
        variant: Another recipe with a common base. Its differences from that base are applied to this recipe.
    """
    values_by_file = _load_base_chain(find_config(str(file_or_name), RECIPE_DIRECTORY))
    if variant:
        variant_values_by_file = _load_base_chain(find_config(variant, RECIPE_DIRECTORY))
        if not values_by_file.keys() & variant_values_by_file.keys():
            raise UserError(f"{variant} and {file_or_name} have no base in common", "use a variant with the same base")
        values_by_file |= variant_values_by_file
    values = reduce(_merge_values, values_by_file.values())
    for override in overrides:
        _apply_override(values, override)
    return validate_settings(Recipe, values, file_or_name)


def add_step_overrides(overrides: Sequence[str], step_count: int | None) -> list[str]:
    """Return `overrides`, followed by the overrides that set every stage to `step_count` steps if it is given."""
    return [*overrides, f"steps={step_count}", "high_density.steps=null"] if step_count else list(overrides)


def find_config(file_or_name: str, shipped_directory: Path, base_directory: Path = Path()) -> Path:
    """Return `file_or_name` as a path in `base_directory`, else as a shipped name, else as a name in the former."""
    file_name = f"{file_or_name}.yaml"
    for path in (base_directory / file_or_name, shipped_directory / file_name, base_directory / file_name):
        if path.is_file():
            return path
    names = sorted(path.stem for path in shipped_directory.glob("*.yaml") if not path.stem.startswith("site"))
    raise UserError(f"there is no config {file_or_name}", f"give a YAML file, or one of {', '.join(names)}")


def _load_base_chain(path: Path, visited_paths: tuple[Path, ...] = ()) -> dict[Path, dict[str, Any]]:
    """Return the values of the recipe at `path` and of its transitive bases, keyed by file, root base first."""
    resolved_path = path.resolve()
    if resolved_path in visited_paths:
        raise UserError(f"{path} is its own base", "set base to another recipe")
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise UserError(f"{path} is not a YAML mapping", "write lines such as 'base: edge' and 'steps: 1000'")
    base_name = values.pop("base", None)
    if not base_name:
        return {resolved_path: values}
    base_path = find_config(str(base_name), RECIPE_DIRECTORY, path.parent)
    return _load_base_chain(base_path, (*visited_paths, resolved_path)) | {resolved_path: values}


def _merge_values(base: dict[str, Any], updates: dict[str, Any]) -> dict[str, Any]:
    """Merge `updates` into `base` recursively. `sets` is replaced, so that no unlisted dataset is inherited."""
    merged = base | updates
    for key, value in updates.items():
        if key != "sets" and isinstance(base.get(key), dict) and isinstance(value, dict):
            merged[key] = _merge_values(base[key], value)
    return merged


def _apply_override(values: dict[str, Any], override: str) -> None:
    """Set the dotted key of the `key=value` string `override` in `values`, parsing the value as YAML."""
    dotted_key, separator, text = override.partition("=")
    if not separator:
        raise UserError(f"{override!r} is not an override", "write key=value, such as optimiser.rate=1e-4")
    *parent_keys, key = dotted_key.split(".")
    for parent_key in parent_keys:
        values[parent_key] = dict(values[parent_key]) if isinstance(values.get(parent_key), dict) else {}
        values = values[parent_key]
    values[key] = parse_yaml(text, override)
