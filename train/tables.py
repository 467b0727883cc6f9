"""Train and score every row of one of the paper's tables. Repeat the command to resume after an interruption."""

import os
from collections.abc import Sequence
from pathlib import Path

from runtime.common import cli
from runtime.common.errors import UserError
from train.data.label_options import add_label_arguments, create_label_overrides

DEFAULT_SEEDS = (0, 1, 2)


def run_table(
    table: str,
    data: Path,
    output: Path,
    seeds: Sequence[int] = DEFAULT_SEEDS,
    overrides: Sequence[str] = (),
    config: str | None = None,
) -> str:
    """Return `table` in Markdown, with the mean and standard deviation over `seeds` and the published results.

    Args:
        table: A YAML file, or the name of a shipped table.
        data: The directory that contains the datasets.
        output: The parent directory of the run directories.
        seeds: The seeds that every row is trained with.
        overrides: `key=value` settings for every row.
        config: A recipe variant to apply to every row, such as `paper_small`.
    """
    from train.engine.experiments import ExperimentRunner, load_table

    process_count = int(os.environ.get("WORLD_SIZE", 1))
    if process_count > 1:
        raise UserError(
            f"a table needs one process, not {process_count}",
            "to use several GPUs, start it on each with a different --seed",
        )
    runner = ExperimentRunner(load_table(table, config), data, output, overrides)
    results = {name: [runner.run_row(row, seed) for seed in seeds] for name, row in runner.table.rows.items()}
    return runner.format_results(results, seeds)


def main() -> None:
    parser = cli.CommandParser("train.tables", __doc__, "4 --data datasets --config paper_small")
    add = parser.add_argument
    add("table", help="1 to 7, claims, sweep, edge_b, or a YAML file")
    add("--data", type=Path, required=True, metavar="DIR", help="the directory that contains the data sets")
    add("-o", "--output", type=Path, default=Path("runs/tables"), metavar="DIR", help="default: %(default)s")
    add("--config", metavar="FILE_OR_NAME", help="run every row as this variant, such as paper_small")
    add("--seed", type=int, action="append", metavar="N", help="may be repeated (default: 0, 1 and 2)")
    add("--steps", type=cli.parse_positive_int, metavar="N", help="the number of steps in each run")
    add_label_arguments(parser)
    add("overrides", nargs="*", metavar="key=value", help="override a setting in every row")
    args = parser.parse_intermixed_args()

    from train.recipe import add_step_overrides

    seeds = sorted(set(args.seed or DEFAULT_SEEDS))
    overrides = add_step_overrides(args.overrides, args.steps) + create_label_overrides(args)
    print(run_table(args.table, args.data, args.output, seeds, overrides, args.config))


if __name__ == "__main__":
    cli.run_command(main)
