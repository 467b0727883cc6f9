"""Train a crowd counter from a recipe."""

from collections.abc import Sequence
from pathlib import Path

from runtime.common import cli
from train.data.label_options import add_label_arguments, create_label_overrides


def fit_model(
    config: str | Path, data: Path, output: Path, overrides: Sequence[str] = (), resume: bool = False
) -> Path:
    """Train the recipe `config` on the datasets under `data`, and return the path of `output`/model.safetensors."""
    from train.engine.loop import train_recipe
    from train.recipe import load_recipe

    return train_recipe(load_recipe(config, overrides), data, output, resume)


def main() -> None:
    parser = cli.CommandParser(
        "train.fit", __doc__, "--config edge --data ShanghaiTech/part_B -o runs/b optimiser.rate=5e-4"
    )
    add = parser.add_argument
    add("--config", default="edge", metavar="FILE_OR_NAME", help="a recipe: edge (default), paper, ...")
    add("--data", type=Path, required=True, metavar="DIR", help="a data set, or a directory of several")
    add("-o", "--output", type=Path, metavar="DIR", help="default: runs/NAME, where NAME is the recipe's name")
    add("--steps", type=cli.parse_positive_int, metavar="N", help="the number of steps in each stage")
    add("--resume", action="store_true", help="resume the run in the output directory, if there is one")
    add_label_arguments(parser)
    add("overrides", nargs="*", metavar="key=value", help="override a setting of the recipe")
    args = parser.parse_intermixed_args()

    from train.recipe import add_step_overrides

    output_directory = args.output or Path("runs", Path(args.config).stem)
    overrides = add_step_overrides(args.overrides, args.steps) + create_label_overrides(args)
    fit_model(args.config, args.data, output_directory, overrides, args.resume)


if __name__ == "__main__":
    cli.run_command(main)
