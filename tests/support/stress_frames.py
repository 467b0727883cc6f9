"""Smaller stress frames, for tests whose subject is not the accuracy of a calibration or a verification."""

import importlib

from calib.stress_frames import generate_stress_frames

ENGINE_MODULES = ("calib.calibration", "export.tensorrt.engine")
EXPORT_MODULES = ("export.verification", "calib.stress_frames")  # `export.to_onnx` imports from the latter on demand.


def patch_stress_frames(monkeypatch, module_names):
    """Make each module in `module_names` generate one 256x192 stress frame of each kind."""

    def generate_small_frames(indices, *_, **__):
        return generate_stress_frames(indices, frames_per_kind=1, size_wh=(256, 192))

    for module in [importlib.import_module(name) for name in module_names]:
        monkeypatch.setattr(module, "generate_stress_frames", generate_small_frames)
