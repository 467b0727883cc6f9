"""The error metrics of predicted counts (Eq. 7 and Eq. 8 of the paper)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class CountMetrics:
    """The count errors over a set of images, in people. The field names are keys in checkpoints and JSON output."""

    images: int
    mae: float  # Eq. 7
    rmse: float  # Eq. 8, which the paper calls MSE
    bias: float  # the mean signed error, which is positive if the model overcounts

    def __str__(self) -> str:
        return f"MAE {self.mae:.2f}, RMSE {self.rmse:.2f}, bias {self.bias:+.2f} on {self.images} images"


def compute_count_metrics(predicted_counts: Sequence[float], true_counts: Sequence[float]) -> CountMetrics:
    errors = np.subtract(predicted_counts, true_counts, dtype=np.float64)
    return CountMetrics(
        images=len(errors),
        mae=float(np.abs(errors).mean()),
        rmse=float(np.sqrt(np.square(errors).mean())),
        bias=float(errors.mean()),
    )
