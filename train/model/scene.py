"""The scene model's network: a ridge regression on the pooled features of a frozen ImageNet encoder."""

from typing import Any

import timm
import torch
from timm.data import resolve_model_data_config
from torch import Tensor, nn

ENCODER_NAME = "mobilenetv3_small_100.lamb_in1k"

_RIDGE_PENALTY = 0.03
_MIN_FEATURE_DEVIATION = 0.02  # added to each deviation, so that standardisation cannot amplify a constant feature


class SceneNetwork(nn.Module):
    """Maps a uint8 BGR thumbnail of shape (height, width, 3) to the two outputs that `estimate_scene` decodes."""

    mean: Tensor
    deviation: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.encoder: Any = timm.create_model(ENCODER_NAME, pretrained=True)
        data_config = resolve_model_data_config(self.encoder)
        self.register_buffer("mean", 255 * torch.tensor(data_config["mean"]).view(3, 1, 1))
        self.register_buffer("deviation", 255 * torch.tensor(data_config["std"]).view(3, 1, 1))
        self.head: nn.Module = nn.Identity()  # Until `fit_head` is called, the output is the feature vector.
        self.eval().requires_grad_(False)

    def forward(self, thumbnail: Tensor) -> Tensor:
        rgb = thumbnail.float().permute(2, 0, 1)[[2, 1, 0]]
        stages = self.encoder.forward_intermediates(
            ((rgb - self.mean) / self.deviation)[None], indices=2, intermediates_only=True
        )
        return self.head(torch.cat([stage.mean((2, 3)) for stage in stages], 1))[0]

    def fit_head(self, features: Tensor, targets: Tensor) -> None:
        """Fit one output to each column of `targets`, from the rows of `features` for which it is not NaN."""
        head = nn.Linear(features.shape[1], targets.shape[1]).requires_grad_(False)
        for index, column in enumerate(targets.T):
            is_known = ~column.isnan()
            head.weight[index], head.bias[index] = fit_ridge_regression(features[is_known], column[is_known])
        self.head = head


def fit_ridge_regression(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights and the bias that predict `targets`. The penalty applies to the standardised features."""
    features, targets = features.double(), targets.double()
    mean, deviation = features.mean(0), features.std(0) + _MIN_FEATURE_DEVIATION
    standardised = (features - mean) / deviation
    penalty = _RIDGE_PENALTY * len(features) * torch.eye(features.shape[1])
    weights = torch.linalg.solve(standardised.T @ standardised + penalty, standardised.T @ targets) / deviation
    return weights, targets.mean() - weights @ mean
