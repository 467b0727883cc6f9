"""Writing a batched model together with its Triton and DeepStream configurations."""

import logging
import math
import shlex
from pathlib import Path

import jinja2

from export.serving.nchw_graph import convert_to_nchw, verify_nchw_graph
from export.tensorrt.engine import BuildRequest, build_verified_graph
from runtime.backends.model_file import ModelFile
from runtime.common.errors import UserError
from runtime.common.files import write_atomically
from runtime.common.precisions import Precision
from runtime.common.types import Size
from runtime.counting.size_selector import validate_side

log = logging.getLogger(__name__)

DEFAULT_SIZE_WH = (1024, 576)
MAX_BATCH_SIZE = 8

_TEMPLATE_BY_SUFFIX = {".pbtxt": "triton.txt", ".nvinfer.txt": "nvinfer.txt"}
_NVINFER_NETWORK_MODES = {"fp32": 0, "int8": 1, "fp16": 2}


def export_serving_model(
    model: ModelFile, output_path: Path, precision: Precision = "fp32", size_wh: Size = DEFAULT_SIZE_WH
) -> None:
    """Write `model` to `output_path` with a batched NCHW input, and write the server configurations beside it.

    Args:
        model: A folded FP32 model file. Its INT8 ranges are used if `precision` is int8.
        output_path: The .onnx file to write.
        precision: The precision of the graph's tensors.
        size_wh: The image size in the configurations. The graph itself accepts any size.
    """
    if output_path.resolve() == model.path.resolve():
        raise UserError(f"--output {output_path} would overwrite the input model", "choose another path")
    if not output_path.name.isprintable():
        raise UserError(f"--output {output_path.name!r} has a control character", "choose another name")
    if not model.info.folded:
        raise UserError(f"the model {model.path} was exported with --literal", "export it again without that option")
    validate_side(max(size_wh))

    frame_graph = build_verified_graph(BuildRequest(model, precision))
    nchw_graph = convert_to_nchw(frame_graph, model.info)
    verify_nchw_graph(nchw_graph, frame_graph)
    write_atomically(output_path, nchw_graph)

    width, height = size_wh
    engine_name = output_path.with_suffix(".plan").name
    values = {
        "trtexec_command": _format_trtexec_command(output_path.name, engine_name, precision, size_wh),
        "engine_name": engine_name,
        "network_mode": _NVINFER_NETWORK_MODES[precision],
        "max_batch_size": MAX_BATCH_SIZE,
        "width": width,
        "height": height,
        "columns": math.ceil(width / model.info.stride),
        "rows": math.ceil(height / model.info.stride),
    }
    environment = jinja2.Environment(loader=jinja2.PackageLoader("export.serving"), keep_trailing_newline=True)
    for suffix, template_name in _TEMPLATE_BY_SUFFIX.items():
        text = environment.get_template(template_name).render(values)
        write_atomically(output_path.with_suffix(suffix), text.encode())
    config_names = " and ".join(output_path.with_suffix(suffix).name for suffix in _TEMPLATE_BY_SUFFIX)
    log.info("wrote %s in %s, with %s", output_path, precision.upper(), config_names)


def _format_trtexec_command(model_name: str, engine_name: str, precision: Precision, size_wh: Size) -> str:
    """Return the command that builds the engine which both configurations load.

    The servers' own builders are weakly typed: they may run the head in FP16, where small densities underflow, and
    DeepStream replaces INT8 by FP16 unless it has a calibration table. Strong typing keeps the verified precisions.
    """
    image_shape = f"3x{size_wh[1]}x{size_wh[0]}"
    batch_sizes = {"min": 1, "opt": MAX_BATCH_SIZE, "max": MAX_BATCH_SIZE}
    shape_options = [f"--{bound}Shapes=image:{size}x{image_shape}" for bound, size in batch_sizes.items()]
    precision_options = ["--stronglyTyped", *(["--noTF32"] if precision == "fp32" else [])]
    file_options = [f"--onnx={model_name}", f"--saveEngine={engine_name}"]
    return shlex.join(["trtexec", *file_options, *precision_options, *shape_options])
