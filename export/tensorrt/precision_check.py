"""Verification of an engine's actual precision, using the report of TensorRT's engine inspector."""

import json
import logging
import re
from typing import Any

from runtime.common.errors import UserError

log = logging.getLogger(__name__)

# Each pattern must match at the start of a word, so that "UInt8" is not INT8 and a hash containing "f16" is not FP16.
_PRECISION_PATTERNS = {"int8": "int8|i8", "fp16": "fp16|half|f16|h884|h1688", "fp32": "fp32|float|f32"}


def check_precision(report: str, precision: str, convolutions_in_graph: int = 1) -> None:
    """Raise a `UserError` unless most convolutions in the inspector's JSON `report` run in `precision`.

    A fused layer does not list its convolutions, and its input types do not indicate their precision. If `report`
    describes at most half of `convolutions_in_graph`, only a warning is logged.
    """
    layers = [layer for layer in json.loads(report)["Layers"] if isinstance(layer, dict)]
    detected = [_detect_layer_precision(layer) for layer in layers if _is_convolution(layer)]
    known_count = len(detected) - detected.count(None)
    if 2 * known_count <= convolutions_in_graph:
        log.warning(
            "TensorRT's inspector shows the types of %d of %d convolutions, so the precision could not be checked",
            known_count,
            convolutions_in_graph,
        )
        return
    matching_count = detected.count(precision)
    summary = f"{matching_count} of {known_count} convolutions run in {precision.upper()}"
    if 2 * matching_count <= known_count:
        raise UserError(
            f"only {summary}, so the engine was discarded", "this GPU may not support that precision, so try another"
        )
    log.info("%s", summary)


def _is_convolution(layer: dict[str, Any]) -> bool:
    has_convolution_type = re.search("conv|correlation", layer.get("LayerType", ""), re.IGNORECASE) is not None
    return has_convolution_type or "fprop" in layer.get("TacticName", "")


def _detect_layer_precision(layer: dict[str, Any]) -> str | None:
    """Return the precision that the input types, the weight type or the tactic name of `layer` indicates.

    The last two are needed because an engine with dynamic shapes reports its tensor types as "N/A".
    """
    input_types = [value for tensor in layer.get("Inputs", []) for name, value in tensor.items() if "Datatype" in name]
    for description in (input_types, layer.get("Weights"), layer.get("TacticName")):
        for precision, pattern in _PRECISION_PATTERNS.items():
            if re.search(f"(?<![a-z0-9])({pattern})", str(description), re.IGNORECASE):
                return precision
    return None
