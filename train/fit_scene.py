"""Train the scene model, which flags aerial views and missed crowds."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.common import cli

if TYPE_CHECKING:
    from train.model.scene import SceneNetwork

log = logging.getLogger(__name__)


def fit_scene_model(data_directory: Path, output_path: Path) -> None:
    """Fit the scene model to the training splits of the data sets in `data_directory`, and write it as ONNX."""
    import numpy as np
    import torch

    from runtime.backends.onnx_runtime import OnnxRuntimeBackend
    from runtime.common.files import write_atomically
    from runtime.counting.scene_model import SCENE_OUTPUT_NAME
    from train.data.datasets import find_datasets, sample_evenly, select_dataset
    from train.data.scene_examples import SCENE_SOURCES, generate_examples
    from train.model.scene import SceneNetwork
    from train.progress import track_progress

    available_datasets = find_datasets(data_directory)
    datasets = {name: select_dataset(available_datasets, name, data_directory) for name in SCENE_SOURCES}
    network = SceneNetwork()
    feature_extractor = OnnxRuntimeBackend(_export_network(network))
    rng = np.random.default_rng(0)
    features, targets = [], []
    for name, source in SCENE_SOURCES.items():
        samples = sample_evenly(datasets[name].load_samples("train"), source.max_images)
        for sample in track_progress(samples, name, "image", leave=False):
            for example in generate_examples(sample, source, rng):
                features.append(feature_extractor.compute_output(SCENE_OUTPUT_NAME, example.thumbnail))
                targets.append(example.targets)
    network.fit_head(torch.from_numpy(np.stack(features)), torch.tensor(targets))
    write_atomically(output_path, _export_network(network))
    log.info("Wrote %s, fitted to %d examples", output_path, len(targets))


def _export_network(network: "SceneNetwork") -> bytes:
    """Return `network` as a serialized ONNX graph, which carries the licence of the shipped weights."""
    import onnx
    import torch

    from export.onnx_graph import IR_VERSION, trace_module
    from runtime.backends.model_file import INPUT_NAME, ModelFile
    from runtime.counting.scene_model import SCENE_OUTPUT_NAME

    example = torch.zeros(192, 256, 3, dtype=torch.uint8)
    model = trace_module(network, example, {INPUT_NAME: {0: "height", 1: "width"}, SCENE_OUTPUT_NAME: {}})
    model.ir_version = IR_VERSION
    onnx.helper.set_model_props(model, {"licence": ModelFile.load().info.licence or ""})
    return model.SerializeToString()


def main() -> None:
    parser = cli.CommandParser("train.fit_scene", __doc__, "--data data -o runtime/models/scene.onnx")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="the model card's data sets")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the ONNX file to write")
    args = parser.parse_args()
    fit_scene_model(args.data, args.output)


if __name__ == "__main__":
    cli.run_command(main)
