"""Detection of a training run whose output has become non-finite or zero."""

import math

import torch
from torch import Tensor, distributed

from runtime.common.errors import UserError

_MAX_ZERO_OUTPUT_STEPS = 20
_ZERO_OUTPUT_FRACTION = 1e-5  # a predicted count below this fraction of the true count is treated as zero


class CollapseDetector:
    """A buffer of per-step metrics that checks them in batches, so that the device is not synchronised every step."""

    def __init__(self) -> None:
        self._pending_metrics: list[dict[str, Tensor]] = []
        self._zero_output_steps = 0

    def record_metrics(self, metrics: dict[str, Tensor]) -> None:
        self._pending_metrics.append(metrics)

    def check_metrics(self, last_step: int) -> dict[str, float]:
        """Return the mean of each metric since the previous check. Raise UserError if training has collapsed.

        The metrics are averaged over all processes first, so that every process stops at the same step.
        """
        pending_metrics, self._pending_metrics = self._pending_metrics, []
        table = torch.stack([torch.stack(list(metrics.values())) for metrics in pending_metrics])
        if distributed.is_initialized():
            distributed.all_reduce(table)
            table /= distributed.get_world_size()
        rows = [dict(zip(pending_metrics[0], values, strict=True)) for values in table.tolist()]
        for step, row in enumerate(rows, last_step - len(rows) + 1):
            self._check_step(row, step)
        return {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}

    def _check_step(self, metrics: dict[str, float], step: int) -> None:
        for name in ("predicted", *metrics):
            if not math.isfinite(metrics[name]):
                subject = "the network's output" if name == "predicted" else f"the loss term {name}"
                raise UserError(
                    f"training stopped at step {step}: {subject} is not finite",
                    "lower optimiser.rate, or use run.precision=fp32",
                )
        if metrics["people"] > 0:
            is_zero = metrics["predicted"] < _ZERO_OUTPUT_FRACTION * metrics["people"]
            self._zero_output_steps = self._zero_output_steps + 1 if is_zero else 0
        if self._zero_output_steps >= _MAX_ZERO_OUTPUT_STEPS:
            raise UserError(
                f"training stopped at step {step}: "
                f"the network's output has been all zero for {_MAX_ZERO_OUTPUT_STEPS} batches that contain people",
                "lower optimiser.rate, or try another seed",
            )
