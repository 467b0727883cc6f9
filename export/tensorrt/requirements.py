"""The TensorRT build requirements of each network preset."""

from dataclasses import dataclass

from calib.stress_frames import STRESS_FRAME_WH
from runtime.backends.model_file import ModelInfo
from runtime.common.types import Size


@dataclass(frozen=True)
class PresetRequirements:
    """The build and validation parameters of one network preset.

    Attributes:
        workspace_bytes_per_pixel: The workspace in FP16 or INT8. It includes the activations of fused layers.
        min_tensorrt_version: The oldest supported TensorRT, as (major, minor).
        validation_wh: The size of the frames on which an engine is compared with FP32 on the CPU.
        validation_frames_per_kind: The number of validation frames of each kind.
    """

    workspace_bytes_per_pixel: int
    min_tensorrt_version: tuple[int, int] = (8, 5)
    validation_wh: Size = STRESS_FRAME_WH
    validation_frames_per_kind: int = 4


_REQUIREMENTS_BY_PRESET = {
    "edge": PresetRequirements(workspace_bytes_per_pixel=130),
    "paper": PresetRequirements(workspace_bytes_per_pixel=1500),
    "large": PresetRequirements(
        workspace_bytes_per_pixel=300,
        min_tensorrt_version=(8, 6),  # Earlier ONNX parsers do not support LayerNormalization.
        validation_wh=(576, 288),
        validation_frames_per_kind=2,
    ),
}


def get_preset_requirements(model_info: ModelInfo) -> PresetRequirements:
    """Return the requirements of the preset in `model_info`, or those of `paper` for an unknown preset."""
    return _REQUIREMENTS_BY_PRESET.get(model_info.preset, _REQUIREMENTS_BY_PRESET["paper"])
