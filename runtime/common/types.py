"""Types that several packages share."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = "np.ndarray[Any, Any]"

Frame: TypeAlias = "np.ndarray[Any, Any]"
"""An image in OpenCV's layout: uint8, height x width x 3, in BGR order."""

Density: TypeAlias = "np.ndarray[Any, Any]"
"""A density map in people per cell: float32, rows x columns."""

Size: TypeAlias = tuple[int, int]
"""A width and a height, in that order."""


class ModelIdentity(NamedTuple):
    """The name of a model file or engine file, and the SHA-256 digest of the model file."""

    file_name: str
    digest: str
