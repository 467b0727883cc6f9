"""Fold a checkpoint into a model file, and verify its counts against PyTorch."""

import logging
import tempfile
from pathlib import Path

from runtime.common.cli import CommandParser, parse_positive_int, parse_size_wh, run_command
from runtime.common.errors import UserError
from runtime.common.precisions import PRECISIONS, Precision
from runtime.common.types import Size

log = logging.getLogger(__name__)


def export_model(
    checkpoint_path: Path | None,
    output_path: Path,
    literal: bool = False,
    max_side: int | None = None,
    dynamic_batch: bool = False,
) -> None:
    """Export a checkpoint to a model file, after verifying that both predict the same counts.

    Args:
        checkpoint_path: The checkpoint to export, or None for the shipped one.
        output_path: The .onnx file to write.
        literal: Whether to export the network without folding it.
        max_side: The maximum input side in pixels to store in the model. The default is the network's maximum.
        dynamic_batch: Whether the network's nodes must also be valid for batches, as `export_nchw_model` requires.
    """
    from calib.equalization import equalise_channels
    from calib.model_file import write_model
    from calib.stress_frames import CALIBRATION_FRAME_INDICES, generate_stress_frames
    from calib.weight_packing import pack_weights
    from export.fold import FoldedNetwork, UnfoldedNetwork
    from export.onnx_graph import trace_network
    from export.verification import validate_int8_products, verify_graph
    from runtime.backends.model_file import ModelInfo
    from train.checkpoint import load_checkpoint

    _validate_output_path(output_path)
    checkpoint = load_checkpoint(checkpoint_path)
    network = checkpoint.network
    module = UnfoldedNetwork(network) if literal else FoldedNetwork(network)
    graph = trace_network(module, dynamic_batch).SerializeToString()
    if not literal and network.takes_int8:
        stress_frames = generate_stress_frames(CALIBRATION_FRAME_INDICES, frames_per_kind=2, size_wh=(448, 320))
        graph = equalise_channels(graph, [frame for group in stress_frames.values() for frame in group])
    graph = pack_weights(graph)
    relative_error = verify_graph(graph, network)
    info = ModelInfo(
        **checkpoint.provenance.model_dump(),
        preset=network.config.preset,
        folded=not literal,
        takes_int8=network.takes_int8,
        takes_int8_products=not network.takes_int8 and validate_int8_products(graph),
        stride=module.stride,
        multiple=network.multiple,
        max_side=max_side or network.max_side,
    )
    write_model(output_path, graph, info)
    log.info("exported %s; its counts are within %.4f%% of PyTorch's", output_path.name, 100 * relative_error)


def export_nchw_model(
    source: Path | None, output_path: Path, precision: Precision = "fp32", size_wh: Size | None = None
) -> None:
    """Export `source` with a batched float input, for Triton and DeepStream.

    `source` is a checkpoint, a model file, or None for `edge`. A model file is converted directly, because it has
    been verified against PyTorch and may carry INT8 ranges. The other arguments are those of `export_serving_model`.
    """
    from export.serving.exporter import DEFAULT_SIZE_WH, export_serving_model
    from runtime.backends.model_file import ModelFile

    _validate_output_path(output_path)
    with tempfile.TemporaryDirectory() as directory:
        model_path = source
        if source and str(source).lower() != "edge" and source.suffix.lower() != ".onnx":
            model_path = Path(directory, source.name).with_suffix(".onnx")
            export_model(source, model_path, dynamic_batch=True)
        export_serving_model(ModelFile.load(model_path), output_path, precision, size_wh or DEFAULT_SIZE_WH)


def _validate_output_path(output_path: Path) -> None:
    if output_path.suffix.lower() != ".onnx":
        raise UserError(f"--output must end in .onnx, got {output_path}", "try -o model.onnx")


def main() -> None:
    parser = CommandParser("export.to_onnx", __doc__, "runs/edge/model.safetensors -o model.onnx")
    parser.add_argument("checkpoint", type=Path, nargs="?", help="a checkpoint file, edge (default) or large")
    parser.add_argument("-o", "--output", type=Path, default=Path("model.onnx"), help="default: model.onnx")
    parser.add_argument("--literal", action="store_true", help="export without folding, as a baseline")
    parser.add_argument(
        "--max-side", type=parse_positive_int, metavar="PX", help="maximum input side to store in the model"
    )
    parser.add_argument(
        "--layout",
        choices=("frame", "nchw"),
        default="frame",
        type=str.lower,
        help="frame: one uint8 BGR frame, for this runtime (default); nchw: a float RGB batch, for Triton and "
        "DeepStream, which can also be made from a model file",
    )
    parser.add_argument("--precision", choices=PRECISIONS, type=str.lower, help="with nchw (default: fp32)")
    parser.add_argument(
        "--size", type=parse_size_wh, metavar="WxH", help="with nchw: the servers' image size (default: 1024x576)"
    )
    args = parser.parse_args()
    if args.layout == "nchw":
        if args.literal or args.max_side:
            parser.error("--literal and --max-side do not apply to --layout nchw")
        export_nchw_model(args.checkpoint, args.output, args.precision or "fp32", args.size)
    else:
        if args.precision or args.size:
            parser.error("--precision and --size require --layout nchw; for this runtime, use export.build_engine")
        export_model(args.checkpoint, args.output, args.literal, args.max_side)


if __name__ == "__main__":
    run_command(main)
