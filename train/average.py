"""Average the weights of checkpoints that were fine-tuned from the same one. The mean is often more accurate."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.common import cli
from runtime.common.errors import UserError

if TYPE_CHECKING:
    from train.model import Network

log = logging.getLogger(__name__)

# The cosine similarity of a layer's weights is about 0 for independent runs, and above 0.8 after a long fine-tuning.
_MIN_COSINE_SIMILARITY = 0.5


def average_checkpoints(paths: Sequence[Path], output: Path) -> None:
    """Write the element-wise mean of the checkpoints at `paths` to the new file `output`."""
    import torch

    from runtime.backends.model_file import Provenance, combine_licences
    from train.checkpoint import Checkpoint, load_checkpoint, save_checkpoint

    if len(paths) < 2:
        raise UserError(f"averaging needs at least two checkpoints, got {len(paths)}", "add another")
    if output.exists():
        raise UserError(f"{output} already exists", "choose another -o")
    checkpoints = [load_checkpoint(path) for path in paths]
    network = checkpoints[0].network
    for path, checkpoint in zip(paths[1:], checkpoints[1:], strict=True):
        if not _have_common_initialisation(network, checkpoint.network):
            raise UserError(
                f"{paths[0]} and {path} were not fine-tuned from the same checkpoint, so they cannot be averaged",
                "train both with the same init",
            )
    state_dicts = [checkpoint.network.state_dict() for checkpoint in checkpoints]
    mean_weights = {
        key: torch.stack([state_dict[key] for state_dict in state_dicts]).mean(0)
        for key, tensor in state_dicts[0].items()
        if tensor.is_floating_point()
    }
    network.load_state_dict(state_dicts[0] | mean_weights)
    sources = [checkpoint.provenance for checkpoint in checkpoints]
    provenance = Provenance(
        training="train.average of " + " and ".join(f"[{source.training}]" for source in sources),
        any_scale=all(source.any_scale for source in sources),
        licence=combine_licences(sources),
    )
    save_checkpoint(output, Checkpoint(network, provenance=provenance))
    log.info("Wrote %s; score it with python -m train.evaluate --split val", output)


def _have_common_initialisation(first: "Network", second: "Network") -> bool:
    """Return whether the two networks have the same architecture and similar weights in every convolution."""
    from torch.nn.functional import cosine_similarity

    return first.config == second.config and all(
        cosine_similarity(first_weight.flatten(), second_weight.flatten(), dim=0) > _MIN_COSINE_SIMILARITY
        for first_weight, second_weight in zip(first.parameters(), second.parameters(), strict=True)
        if first_weight.ndim == 4
    )


def main() -> None:
    parser = cli.CommandParser(
        "train.average", __doc__, "runs/1/model.safetensors runs/2/model.safetensors -o mean.safetensors"
    )
    parser.add_argument("checkpoints", type=Path, nargs="+", metavar="CHECKPOINT")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a new .safetensors file")
    args = parser.parse_args()
    average_checkpoints(args.checkpoints, args.output)


if __name__ == "__main__":
    cli.run_command(main)
