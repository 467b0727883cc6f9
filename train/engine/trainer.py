"""The optimisation step, with its optimiser, learning rate schedule and moving average of the weights."""

import copy
import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler

from train.data.batches import Batch
from train.device import DeviceContext
from train.engine.cuda_graph import CudaGraphStep
from train.engine.time_limit import TimeLimit
from train.model import Network
from train.objectives.base import Objective
from train.recipe import LossWeights, OptimiserConfig, Recipe


class Trainer:
    """The resumable state of one training stage, which `train_step` advances by one batch.

    Attributes:
        network: The network that is being optimised.
        ema_network: The exponential moving average of `network`, which is validated and saved. If the recipe's
            `optimiser.average` is 0, it equals `network`.
        completed_steps: The number of steps so far, including those before the run was resumed.
        total_steps: The length of the stage. It is set to `completed_steps` when the time limit elapses.
    """

    def __init__(self, objective: Objective, recipe: Recipe, total_steps: int, context: DeviceContext) -> None:
        self.objective = objective
        self.recipe = recipe
        self.context = context
        self.total_steps = total_steps
        self.completed_steps = 0
        objective.to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.network = objective.network
        self._set_training_modes()
        self._trainable_parameters = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        self.optimiser = _create_optimiser(self.network, recipe.optimiser, recipe.learning_rate)
        self.time_limit = TimeLimit(recipe.minutes)
        self.scheduler = _create_scheduler(self.optimiser, recipe.optimiser, total_steps, self.time_limit)
        self.scaler = torch.amp.GradScaler(context.device.type, enabled=context.dtype == torch.float16)
        module: nn.Module = objective
        if context.process_count > 1:
            module = DistributedDataParallel(objective, [context.device] if context.is_cuda else None)
        self.ema_network: Network = copy.deepcopy(self.network).eval().requires_grad_(False)
        self._ema_tensors = _list_float_tensors(self.ema_network)
        self._network_tensors = _list_float_tensors(self.network)
        if recipe.run.compile:
            self.network.compile_encoders()
        # A bound method would create a reference cycle, which retains GPU memory until the garbage collector runs.
        compute_gradients = partial(_compute_gradients, module, recipe.loss, self.optimiser, self.scaler, context)
        use_cuda_graph = context.is_cuda and recipe.run.cuda_graph and context.process_count == 1
        self._compute_gradients = CudaGraphStep(compute_gradients, objective) if use_cuda_graph else compute_gradients
        torch.backends.cudnn.benchmark = True

    @property
    def is_finished(self) -> bool:
        return self.completed_steps == self.total_steps

    def train_step(self, batch: Batch) -> dict[str, Tensor]:
        """Optimise on `batch` and return the step's metrics, which stay on the device to avoid a synchronisation."""
        self._seed_dropout()
        with torch.no_grad(), self.context.autocast():
            batch = self.objective.prepare_batch(batch)
        batch = {key: tensor.to(self.context.device, non_blocking=True) for key, tensor in batch.items()}
        metrics = self._compute_gradients(batch)
        if self.recipe.optimiser.clip_norm:
            self.scaler.unscale_(self.optimiser)
            nn.utils.clip_grad_norm_(self._trainable_parameters, self.recipe.optimiser.clip_norm)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.completed_steps += 1
        self.time_limit.record_step()
        if self.time_limit.elapsed_fraction == 1:
            self.total_steps = self.completed_steps
        if self.completed_steps < self.total_steps:
            self.scheduler.step()
        self._update_ema()
        return metrics

    def state_dict(self) -> dict[str, Any]:
        progress = {"done": self.completed_steps, "elapsed_s": self.time_limit.elapsed_s}
        return progress | {key: component.state_dict() for key, component in self._get_stateful_components().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.completed_steps = state["done"]
        self.time_limit.elapsed_s = state.get("elapsed_s", 0)
        for key, component in self._get_stateful_components().items():
            if state[key]:  # the scaler's state is empty unless the run used FP16
                component.load_state_dict(state[key])

    def _get_stateful_components(self) -> dict[str, Any]:
        """Return the objects that have a state dict, by their key in a run directory's state.pt."""
        return {
            "network": self.network,
            "result": self.ema_network,
            "optimiser": self.optimiser,
            "schedule": self.scheduler,
            "scaler": self.scaler,
        }

    def _set_training_modes(self) -> None:
        """Put `network` in training mode. A teacher, a low-density branch and frozen batch norms stay in eval mode."""
        self.objective.eval()
        self.objective.training = True
        self.network.train()
        for module in self.network.modules():
            if isinstance(module, nn.BatchNorm2d) and (self.recipe.fixed_batch_norm or not module.weight.requires_grad):
                module.eval()

    def _seed_dropout(self) -> None:
        """Seed torch from the recipe's seed, the step and the rank, so that resuming needs no saved random state."""
        entropy = [self.recipe.seed, self.completed_steps, self.context.rank]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        if self.context.is_cuda:
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    @torch.no_grad()
    def _update_ema(self) -> None:
        """Update `ema_network`. The decay ramps up, so that the initial weights do not dominate a short run."""
        decay = min(self.recipe.optimiser.average, self.completed_steps / (self.completed_steps + 9))
        torch._foreach_lerp_(self._ema_tensors, self._network_tensors, 1 - decay)


def _compute_gradients(
    objective: nn.Module,
    loss_weights: LossWeights,
    optimiser: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    context: DeviceContext,
    batch: Batch,
) -> dict[str, Tensor]:
    """Backpropagate the weighted loss. Return its terms, its total, and the predicted and true counts of `batch`."""
    optimiser.zero_grad()
    with context.autocast():
        terms, predicted = objective(batch)
    loss = torch.stack([getattr(loss_weights, name) * term for name, term in terms.items()]).sum()
    scaler.scale(loss).backward()
    metrics = terms | {"loss": loss, "predicted": predicted.sum(), "people": batch["target"].sum()}
    return {name: value.detach() for name, value in metrics.items()}


def _list_float_tensors(network: Network) -> list[Tensor]:
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]


def _create_optimiser(network: Network, config: OptimiserConfig, peak_learning_rate: float) -> torch.optim.AdamW:
    """Return AdamW for the trainable parameters. Biases, batch norms and DDMEM's memories have no weight decay."""
    parameters_by_setting: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            is_encoder = name.startswith(("encoder.", "tokens."))
            learning_rate = peak_learning_rate * (config.encoder_rate_share if is_encoder else 1)
            weight_decay = config.weight_decay if parameter.ndim > 1 and name != "memory" else 0
            parameters_by_setting.setdefault((learning_rate, weight_decay), []).append(parameter)
    groups = [
        {"params": parameters, "lr": learning_rate, "weight_decay": weight_decay}
        for (learning_rate, weight_decay), parameters in parameters_by_setting.items()
    ]
    return torch.optim.AdamW(groups, fused=True)


def _create_scheduler(
    optimiser: torch.optim.Optimizer, config: OptimiserConfig, total_steps: int, time_limit: TimeLimit
) -> lr_scheduler.LRScheduler:
    """Return the one-cycle schedule, or a linear warm-up with cosine decay that also advances with `time_limit`."""
    warm_up_steps = math.ceil(config.warm_up * total_steps)
    if config.schedule == "one_cycle" and total_steps > warm_up_steps > 1:  # OneCycleLR needs a step in each phase
        peak_rates = [group["lr"] for group in optimiser.param_groups]
        return lr_scheduler.OneCycleLR(optimiser, peak_rates, total_steps, pct_start=warm_up_steps / total_steps)

    def compute_rate_factor(step: float) -> float:
        step = max(step, time_limit.elapsed_fraction * (total_steps - 1))
        if step + 1 <= warm_up_steps:
            return (step + 1) / warm_up_steps
        return (1 + math.cos(math.pi * (step + 1 - warm_up_steps) / (total_steps + 1 - warm_up_steps))) / 2

    return lr_scheduler.LambdaLR(optimiser, compute_rate_factor)
