"""Label images with a checkpoint's head points, so that other networks can train on them.

The command writes a JSON file next to each image, and skips images that already have one.
"""

import logging
from pathlib import Path

from runtime.common import cli

log = logging.getLogger(__name__)


def main() -> None:
    parser = cli.CommandParser(
        "train.label", __doc__, "--model runs/teacher/model.safetensors data/pedestrians data/night"
    )
    parser.add_argument("directories", type=Path, nargs="+", metavar="DIR", help="a directory of unlabelled images")
    parser.add_argument("--model", default="large", metavar="CHECKPOINT", help="a file, edge, or large (default)")
    args = parser.parse_args()
    from train.engine.pseudo_labels import label_directories

    log.info("Labelled %d images", label_directories(args.directories, args.model))


if __name__ == "__main__":
    cli.run_command(main)
