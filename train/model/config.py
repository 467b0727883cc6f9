"""The settings that determine a network's architecture."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from runtime.common.errors import SettingsError
from runtime.common.schema import StrictSettings

_PRESET_DEFAULTS: dict[str, dict[str, Any]] = {
    "edge": {"encoder": "resnet18", "width": 96, "memory_channels": 32, "memory_slots": 64},
    "large": {"encoder": "resnet18", "width": 96, "memory_channels": 32, "memory_slots": 64},
    "paper": {"encoder": "vgg16_bn", "width": 128, "memory_channels": 256, "memory_slots": 1024},
}
TRANSFORMER_DEPTHS = {
    "vit_small_patch14_dinov2.lvd142m": 12,
    "vit_base_patch14_dinov2.lvd142m": 12,
    "vit_large_patch14_dinov2.lvd142m": 24,
}
"""The number of blocks of each timm model that `network.transformer` accepts."""


class NetworkConfig(StrictSettings):
    """A recipe's `network` section. The preset supplies the defaults of `encoder`, `width` and the memory sizes."""

    preset: Literal["edge", "large", "paper"] = "edge"
    encoder: str = ""  # a timm model name
    width: PositiveInt = 1  # decoder channels: at every scale for `edge` and `large`, at the finest scale for `paper`
    memory_channels: PositiveInt = 1  # c2 in Eq. 3
    memory_slots: PositiveInt = 1  # l in Eq. 3
    memories: tuple[Literal["ldcm", "hdcm"], ...] = Field(("ldcm", "hdcm"), min_length=1, max_length=2)  # Table VI
    fusion: Literal["concat", "add", "adaptive"] = "concat"  # how DDMEM combines the memories (Eq. 4, Table VII)
    transformer: str = "vit_small_patch14_dinov2.lvd142m"  # used by the `large` preset only
    tuned_blocks: NonNegativeInt = 0  # the number of final transformer blocks that have LoRA adapters
    adapter_rank: PositiveInt = 16  # the rank of those adapters

    @model_validator(mode="before")
    @classmethod
    def _apply_preset_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return _PRESET_DEFAULTS.get(str(values.get("preset", "edge")), {}) | values

    @model_validator(mode="after")
    def _check_memories(self) -> "NetworkConfig":
        memories = f"[{', '.join(self.memories)}]"
        if self.memories not in (("ldcm",), ("hdcm",), ("ldcm", "hdcm")):
            raise SettingsError(f"memories is {memories}", "expected [ldcm], [hdcm] or [ldcm, hdcm]")
        if self.fusion == "adaptive" and len(self.memories) != 2:
            raise SettingsError(f"fusion=adaptive needs two memories, got {memories}", "list both, or use concat")
        return self

    @model_validator(mode="after")
    def _check_transformer(self) -> "NetworkConfig":
        if self.tuned_blocks and self.preset != "large":
            raise SettingsError(
                f"tuned_blocks is {self.tuned_blocks}, but preset {self.preset} has no transformer",
                "remove tuned_blocks, or use preset large",
            )
        if self.transformer not in TRANSFORMER_DEPTHS:
            raise SettingsError(
                f"transformer is {self.transformer!r}", f"expected one of {', '.join(TRANSFORMER_DEPTHS)}"
            )
        depth = TRANSFORMER_DEPTHS[self.transformer]
        if self.tuned_blocks > depth:
            raise SettingsError(
                f"tuned_blocks is {self.tuned_blocks}", f"expected at most {depth} for {self.transformer}"
            )
        return self
