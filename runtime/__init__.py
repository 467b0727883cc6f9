"""Crowd counting on images and video streams. `from runtime import Counter` is the Python API."""

import importlib
from typing import TYPE_CHECKING, Any

from runtime.common.privacy import disable_telemetry

if TYPE_CHECKING:
    from runtime.common.errors import UserError
    from runtime.common.images import read_image
    from runtime.counting.counter import Counter, Recount, Result

__all__ = ["Counter", "Recount", "Result", "UserError", "read_image"]
_MODULES_BY_EXPORT = {
    "Counter": "counting.counter",
    "Recount": "counting.incremental",
    "Result": "counting.predictor",
    "UserError": "common.errors",
    "read_image": "common.images",
}

disable_telemetry()


def __getattr__(name: str) -> Any:
    """Import the export `name` on first use, so that capture processes and `--help` do not load ONNX Runtime."""
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module 'runtime' has no attribute {name!r}")
    return getattr(importlib.import_module(f"runtime.{_MODULES_BY_EXPORT[name]}"), name)
