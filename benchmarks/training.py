"""Compare the throughput of train.fit's step with a plain FP32 DataLoader loop, and report its peak memory.

Both loops train the same network on the same crops, with the same loss and worker count. The baseline decodes a file
for every crop, and uses torch's default precision, memory format and AdamW.
"""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from runtime.common import cli
from train.data.batches import Batch, BatchDataset
from train.data.mixture import load_mixture
from train.device import DeviceContext, get_worker_count, open_device_context, select_device
from train.engine.trainer import Trainer
from train.model import PaperNetwork
from train.objectives.base import Objective
from train.objectives.factory import build_objective
from train.objectives.l2hcount import L2HCountObjective
from train.recipe import Recipe, load_recipe

WARM_UP_STEPS = 3


def build_untrained_objective(recipe: Recipe) -> Objective:
    """Build the objective of `recipe` with random weights, so that no download or first-stage checkpoint is needed."""
    objective = build_objective(recipe.model_copy(update={"pretrained": False}))[0]
    if recipe.method != "l2hcount":
        return objective
    assert isinstance(objective.network, PaperNetwork)
    low_density = PaperNetwork(recipe.to_first_stage().network).eval()
    return L2HCountObjective(objective.network, low_density, recipe.hdsm, recipe.hfem, recipe.high_density)


def measure_step_time_s(step: Callable[[Batch], object], batches: Iterator[Batch], context: DeviceContext) -> float:
    """Return the mean duration of `step` over `batches` in seconds, after `WARM_UP_STEPS`.

    On a GPU this is wall time. On the CPU it is process time per thread, which other programs do not affect.
    """

    def read_clock_s() -> float:
        if context.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() if context.is_cuda else time.process_time() / torch.get_num_threads()

    for _ in range(WARM_UP_STEPS):
        step(next(batches))
    start_s = read_clock_s()
    steps = sum(1 for _ in map(step, batches))
    return (read_clock_s() - start_s) / steps


def time_baseline_loop(recipe: Recipe, data: Path, steps: range) -> float:
    """Return the baseline loop's seconds per step."""
    device = select_device(recipe.run.device)
    context = DeviceContext(device, torch.float32, get_worker_count(recipe.run, device))
    objective = build_untrained_objective(recipe).to(device).train()
    for encoder in (module for name, module in objective.named_modules() if name.endswith("encoder")):
        encoder.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    optimiser = torch.optim.AdamW(objective.network.parameters(), recipe.optimiser.rate)
    torch.backends.cudnn.benchmark = False

    def run_step(batch: Batch) -> None:
        optimiser.zero_grad()
        with torch.no_grad():
            batch = objective.prepare_batch(batch)
        terms, _ = objective({key: tensor.to(device) for key, tensor in batch.items()})
        torch.autograd.backward(list(terms.values()))
        optimiser.step()

    batches = BatchDataset(load_mixture(data, recipe.data, cache_gb=0), recipe)
    return measure_step_time_s(run_step, batches.iterate_batches(steps, context.worker_count, context.is_cuda), context)


def report_speed(recipe: Recipe, data: Path, steps: range, baseline_step_s: float) -> None:
    """Time `Trainer`, and print its throughput relative to `baseline_step_s`, the baseline's seconds per step."""
    with open_device_context(recipe.run) as context:
        if context.is_cuda:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        mixture = load_mixture(data, recipe.data, recipe.run.cache_gb)
        trainer = Trainer(build_untrained_objective(recipe), recipe, len(steps), context)
        batches = BatchDataset(mixture, recipe).iterate_batches(steps, context.worker_count, context.is_cuda)
        step_s = measure_step_time_s(trainer.train_step, batches, context)
    batch_size = recipe.data.batch
    total_steps = recipe.get_step_count(mixture.image_count)
    peak = f"; peak {torch.cuda.max_memory_reserved() / 1e9:.1f} GB" if context.is_cuda else ""
    print(
        f"{recipe.method}, {batch_size} crops of {recipe.data.crop_px} px, on {context.description}: "
        f"{batch_size / step_s:.1f} crops/s against {batch_size / baseline_step_s:.1f} plain, "
        f"{baseline_step_s / step_s:.2f}x; "
        f"{total_steps} steps would take {total_steps * step_s / 60:.1f} min{peak}"
    )


class _Fp32InterpolateMode(TorchFunctionMode):
    """Runs `interpolate` in FP32, as CUDA autocast does and CPU autocast does not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "interpolate":
            args = (args[0].float(), *args[1:])
        return func(*args, **(kwargs or {}))


def report_traced_memory(recipe: Recipe, data: Path) -> None:
    """Print one step's peak tensor memory, traced with fake tensors. It excludes cuDNN and allocator overhead."""
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    objective = build_untrained_objective(
        recipe
    ).requires_grad_()  # MemTracker registers a gradient hook on every weight.
    tracker = MemTracker()
    batch = BatchDataset(load_mixture(data, recipe.data, cache_gb=0), recipe)[0]
    with FakeTensorMode(allow_non_fake_inputs=True), tracker:
        with torch.autocast("cpu", torch.bfloat16), _Fp32InterpolateMode():
            terms, _ = objective(batch)
        torch.autograd.grad(list(terms.values()), list(objective.network.parameters()))
    step_bytes = max(device["Total"] for device in tracker.get_tracker_snapshot("peak").values())
    # Four copies persist between steps: the weights, their moving average and the two moments of AdamW.
    persistent_bytes = 4 * sum(weight.nbytes for weight in objective.network.parameters())
    print(f"{recipe.method}: about {(step_bytes + persistent_bytes) / 1e9:.1f} GB of tensors at the peak, in bfloat16")


def main() -> None:
    parser = cli.CommandParser("benchmarks.training", __doc__, "--config paper --data ShanghaiTech/part_B")
    parser.add_argument("--config", default="edge", metavar="FILE_OR_NAME")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--steps", type=cli.parse_positive_int, default=200, help="timed steps of each loop (default: 200)"
    )
    parser.add_argument("--trace-memory", action="store_true", help="estimate GPU memory instead, with no GPU")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_intermixed_args()
    recipe, steps = load_recipe(args.config, args.overrides), range(WARM_UP_STEPS + args.steps)
    stages = [recipe.to_first_stage(), recipe] if recipe.method == "l2hcount" else [recipe]
    if args.trace_memory:
        for stage in stages:
            report_traced_memory(stage, args.data)
        return
    # The baseline runs first, because `Trainer` changes the allocator settings of the process.
    baseline_times_s = [time_baseline_loop(stage, args.data, steps) for stage in stages]
    for stage, baseline_step_s in zip(stages, baseline_times_s, strict=True):
        report_speed(stage, args.data, steps, baseline_step_s)


if __name__ == "__main__":
    cli.run_command(main)
