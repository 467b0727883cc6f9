"""Run the checks and measurements that need an NVIDIA GPU, in order of priority.

Each step has a time budget. Results are written to DIR/results.md after each command, and a second run resumes where
the first stopped. --rehearse is a dry run: it runs every step at minimal size on the CPU with a simulated GPU, to find
missing dependencies before a GPU is rented.
"""

import importlib.util
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.network_files import has_paper_models
from benchmarks.step_runner import REPOSITORY_ROOT, BenchmarkStep, StepRunner
from export.tensorrt.target import describe_unsupported_tensorrt
from runtime.backends.engine_cache import CPU_PLATFORM
from runtime.backends.model_file import ModelFile
from runtime.backends.selector import detect_platform
from runtime.common.cli import CommandParser, parse_positive_int, run_command
from runtime.common.errors import UserError

logger = logging.getLogger(__name__)

Command = tuple[object, ...]

DRY_RUN_TRAINING_OVERRIDES = ("data.batch=2", "run.device=cpu", "run.precision=fp32")
DRY_RUN_PAPER_OVERRIDES = (
    *DRY_RUN_TRAINING_OVERRIDES,
    "pretrained=false",
    "data.crop_px=64",
    "network.encoder=test_resnet",
    "network.width=8",
    "network.memory_channels=8",
    "network.memory_slots=8",
)
GPU_TRAINING_OVERRIDES = ("run.compile=true", "run.cache_gb=40")
TRAINING_MINUTES = {"teacher": 4, "edge": 8, "large": 8}
OVERHEAD_MINUTES = 4  # Covers image decoding, compilation, and labelling or scoring.
MODEL_LABELLED_DATASETS = ("pedestrians", "events", "night")


@dataclass(frozen=True)
class GpuRunConfig:
    """The directories and the capabilities of one run. A skip reason is None if those steps can run."""

    output_directory: Path
    data_directory: Path | None
    is_dry_run: bool = False
    gpu_environment: dict[str, str] = field(default_factory=dict)
    tensorrt_skip_reason: str | None = None
    training_skip_reason: str | None = None
    large_skip_reason: str | None = None

    def select_dry_run_arguments(self, *arguments: object) -> tuple[object, ...]:
        """Return `arguments` in a dry run, and an empty tuple otherwise."""
        return arguments if self.is_dry_run else ()


def create_tensorrt_steps(config: GpuRunConfig) -> list[BenchmarkStep]:
    if_dry_run = config.select_dry_run_arguments
    directory = config.output_directory
    environment = config.gpu_environment | {"L2HCOUNT_CACHE": str(directory / "engines")}

    def create_step(
        name: str, title: str, budget_minutes: float, *commands: Command, required_module: str = "onnx"
    ) -> BenchmarkStep:
        skip_reason = config.tensorrt_skip_reason or _describe_missing_module(required_module)
        return BenchmarkStep(name, title, budget_minutes, commands, environment, skip_reason)

    verify = "export.verify_gpu", "--keep", "--json", *if_dry_run("--video", directory / "clip.mp4", "--max-side=128")
    pytest = "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"
    bench = "runtime.bench", "--json", "--seconds=1", *if_dry_run("--size=64x64")
    networks = "benchmarks.networks", "--json", "--keep", directory / "networks"
    host = "benchmarks.host", "--json", "--engine", *if_dry_run("--scenes=sparse", "--max-side=128", "--seconds=1")
    site_step = create_step("site", "Live cameras on the engine", 5, (*host, "--only=cpu"))
    site_skip_reason = None if shutil.which("ffmpeg") else "ffmpeg is not on the PATH"
    if config.is_dry_run:
        site_skip_reason = "the simulated GPU is too slow for live 1080p cameras"
    large_step = create_step("large", "Counts of `large` against FP32", 5, (*verify, "--model=large"))
    return [
        create_step(
            "edge",
            "Counts of `edge` against PyTorch's",
            8,
            (*verify, "--precision=int8"),
            (*verify, "--precision=fp16"),
        ),
        create_step("tests", "The tests that need a GPU", 4, pytest, required_module="pytest"),
        create_step("sizes", "Each backend at each size", 2, bench),
        create_step("host", "From a frame to its count, against the engine alone", 2, (*host, "--only=engine")),
        replace(site_step, skip_reason=site_step.skip_reason or site_skip_reason),
        create_step(
            "networks",
            "Against the literal `paper` engine",
            10,
            (*networks, *if_dry_run("--size=64x64", "--seconds=1", "--paper", directory / "paper.safetensors")),
            required_module="onnx" if has_paper_models(directory / "networks", None) else "timm",
        ),
        replace(large_step, skip_reason=large_step.skip_reason or config.large_skip_reason),
    ]


def create_training_steps(config: GpuRunConfig) -> list[BenchmarkStep]:
    if_dry_run = config.select_dry_run_arguments
    directory = config.output_directory
    data_directory = config.data_directory
    skip_reason = config.training_skip_reason or (None if data_directory else "--data was not given")
    part_a, part_b = _find_shanghaitech_parts(data_directory) if data_directory and not skip_reason else (None, None)
    save_interval = "run.save_every_s=30"

    def get_checkpoint_path(recipe: str) -> Path:
        return directory / recipe / "model.safetensors"

    def create_training_step(recipe: str, *further_commands: Command) -> BenchmarkStep:
        minutes = TRAINING_MINUTES[recipe]
        fit = "train.fit", "--config", recipe, "--data", data_directory, "-o", directory / recipe, "--resume"
        if config.is_dry_run:
            overrides = ["steps=1", "run.validations=0", *DRY_RUN_TRAINING_OVERRIDES]
        else:
            overrides = [f"minutes={minutes}", *GPU_TRAINING_OVERRIDES]
        commands = [(*fit, save_interval, *overrides), *further_commands]
        title = f"The recipe `{recipe}`"
        return BenchmarkStep(f"train-{recipe}", title, minutes + OVERHEAD_MINUTES, commands, skip_reason=skip_reason)

    def create_student_step(recipe: str) -> BenchmarkStep:
        evaluate = "train.evaluate", "--model", get_checkpoint_path(recipe), *if_dry_run("--images=1")
        return create_training_step(recipe, *((*evaluate, "--data", part) for part in (part_a, part_b)))

    unlabelled_directories = [(data_directory or Path()) / name for name in MODEL_LABELLED_DATASETS]
    label = "train.label", "--model", get_checkpoint_path("teacher"), *unlabelled_directories
    throughput = "benchmarks.training", "--data", part_b, *if_dry_run("--steps=1")
    throughput_commands = [
        (*throughput, "--config=edge", *if_dry_run(*DRY_RUN_TRAINING_OVERRIDES, "data.crop_px=64")),
        (*throughput, "--config=paper", *if_dry_run(*DRY_RUN_PAPER_OVERRIDES)),
    ]
    table = "train.tables", "1", "--data", data_directory, "-o", directory / "tables", "--seed=0", save_interval
    table_overrides = if_dry_run("steps=1", *DRY_RUN_PAPER_OVERRIDES) or ("plain_encoder=vgg16.tv_in1k",)
    return [
        BenchmarkStep(
            "training", "Training speed against a plain loop", 4, throughput_commands, skip_reason=skip_reason
        ),
        create_training_step("teacher", label),
        create_student_step("edge"),
        create_student_step("large"),
        BenchmarkStep("table-1", "The paper's Table I", 15, [(*table, *table_overrides)], skip_reason=skip_reason),
    ]


def create_steps(config: GpuRunConfig) -> list[BenchmarkStep]:
    return [*create_tensorrt_steps(config), *create_training_steps(config)]


def _describe_missing_module(module: str) -> str | None:
    """Return a skip reason if `module` is not installed, and None otherwise."""
    return None if importlib.util.find_spec(module) else f"{module} is not installed; run pip install '.[dev]'"


def _find_shanghaitech_parts(data_directory: Path) -> tuple[Path, Path]:
    from train.data.datasets import find_datasets, select_dataset

    datasets = find_datasets(data_directory)
    return select_dataset(datasets, "A", data_directory).root, select_dataset(datasets, "B", data_directory).root


def configure_gpu_run(output_directory: Path, data_directory: Path | None) -> tuple[GpuRunConfig, str]:
    """Detect which steps this machine can run. Return the configuration and the heading for results.md."""
    from runtime.backends import nvidia

    platform, reason = detect_platform()
    if not (gpu_name := nvidia.get_gpu_name()):
        raise UserError("no NVIDIA GPU was found", "check nvidia-smi, or pass --rehearse for a dry run without a GPU")
    training_skip_reason = _describe_missing_module("timm")
    if data_directory and not training_skip_reason:
        import torch

        if not torch.cuda.is_available():
            training_skip_reason = f"torch {torch.__version__} cannot use the GPU"
    config = GpuRunConfig(output_directory, data_directory, training_skip_reason=training_skip_reason)
    if platform == CPU_PLATFORM:
        return replace(config, tensorrt_skip_reason=reason), gpu_name
    return replace(config, large_skip_reason=describe_unsupported_tensorrt(ModelFile.load("large"))), str(platform)


def configure_dry_run(output_directory: Path) -> tuple[GpuRunConfig, str]:
    """Write minimal inputs and build the simulated GPU. Return the configuration and the heading for results.md."""
    from benchmarks.dry_run_data import write_minimal_clip, write_minimal_datasets, write_random_paper_checkpoint

    data_directory = output_directory / "data"
    write_minimal_datasets(data_directory, list(TRAINING_MINUTES), MODEL_LABELLED_DATASETS)
    write_minimal_clip(output_directory / "clip.mp4")
    write_random_paper_checkpoint(output_directory / "paper.safetensors", DRY_RUN_PAPER_OVERRIDES)
    build_driver_command = [sys.executable, "-m", "tests.simulated_gpu", str(output_directory)]
    gpu_environment = json.loads(subprocess.check_output(build_driver_command, cwd=REPOSITORY_ROOT))
    config = GpuRunConfig(output_directory, data_directory, is_dry_run=True, gpu_environment=gpu_environment)
    return config, "Dry run on the CPU: these figures are not valid measurements"


def main() -> int:
    names = [step.name for step in create_steps(GpuRunConfig(Path(), None))]
    parser = CommandParser("benchmarks.gpu", __doc__, "--data datasets")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the directory of data sets, for the training steps")
    parser.add_argument("-o", "--output", type=Path, default=Path("runs/gpu"), metavar="DIR", help="default: runs/gpu")
    parser.add_argument("--minutes", type=parse_positive_int, default=30, help="timeout of this run (default: 30)")
    parser.add_argument("--only", nargs="+", choices=names, default=[], metavar="STEP", help=", ".join(names))
    parser.add_argument("--rehearse", action="store_true", help="dry run on generated data, in DIR/rehearsal")
    args = parser.parse_args()
    logging.getLogger("benchmarks").setLevel(logging.INFO)
    # Exit through SystemExit, so that the runner kills the process group of the current step.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))

    output_directory = args.output.absolute()
    if args.rehearse:
        config, heading = configure_dry_run(output_directory / "rehearsal")
    else:
        config, heading = configure_gpu_run(output_directory, args.data and args.data.absolute())
    steps = create_steps(config)
    if args.rehearse:  # The budgets assume a GPU, and are too short for the CPU.
        steps = [replace(step, budget_minutes=args.minutes) for step in steps]
    for step in steps:
        if step.skip_reason:
            logger.warning("%s is skipped: %s", step.name, step.skip_reason)
    runner = StepRunner(steps, config.output_directory, heading)
    has_passed = runner.run_steps(args.minutes, args.only)
    logger.info("wrote %s", os.path.relpath(runner.results_path))
    return 0 if has_passed else 1


if __name__ == "__main__":
    run_command(main)
