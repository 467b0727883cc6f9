"""Selection of the torch device and precision, and setup of the process group under torchrun."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import distributed

from runtime.common.errors import UserError
from train.recipe import RunConfig

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_BARRIER_TIMEOUT = timedelta(hours=1)  # the other processes wait while one validates or loads a large dataset
_MAX_DEFAULT_WORKERS = 14
_M_TRIM_THRESHOLD = -1  # the mallopt parameter numbers from glibc's malloc.h
_M_MMAP_MAX = -4


@dataclass(frozen=True)
class DeviceContext:
    """The device, autocast dtype, data loader worker count and distributed rank of one training process."""

    device: torch.device
    dtype: torch.dtype
    worker_count: int = 0
    rank: int = 0
    process_count: int = 1

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def description(self) -> str:
        device_name = torch.cuda.get_device_name(self.device) if self.is_cuda else "the CPU"
        suffix = f", {self.process_count} processes" if self.process_count > 1 else ""
        return f"{device_name} in {str(self.dtype).removeprefix('torch.')}{suffix}"

    def autocast(self) -> torch.autocast:
        """Return an autocast context for `dtype`. It has no weight cache, which CUDA graphs do not support."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def synchronise_processes(self) -> None:
        if self.process_count > 1:
            distributed.barrier()


@contextmanager
def open_device_context(config: RunConfig) -> Iterator[DeviceContext]:
    """Select the device and precision for `config` and, under torchrun, join the process group for the block."""
    rank = int(os.environ.get("RANK", 0))
    process_count = int(os.environ.get("WORLD_SIZE", 1))
    device = select_device(config.device)
    dtype = _select_fastest_dtype(device) if config.precision == "auto" else _DTYPES[config.precision]
    if device.type == "cpu":
        _disable_malloc_trimming()
    if process_count > 1:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_BARRIER_TIMEOUT)
    try:
        yield DeviceContext(device, dtype, get_worker_count(config, device), rank, process_count)
    finally:
        if process_count > 1:
            distributed.destroy_process_group()


def select_device(requested: str = "auto") -> torch.device:
    """Return the device for `requested`, which is `auto`, `cpu` or `cuda`. LOCAL_RANK selects the GPU."""
    if requested == "cpu" or (requested == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    gpu_count = torch.cuda.device_count()
    if index >= gpu_count:
        raise UserError(
            f"torch detects {gpu_count} GPUs and needs {index + 1}", "start fewer processes, or set run.device=cpu"
        )
    if not is_capability_supported(torch.cuda.get_device_capability(index), torch.cuda.get_arch_list()):
        raise UserError(
            f"torch {torch.__version__} was not built for the {torch.cuda.get_device_name(index)}",
            "install a build that supports it (see pytorch.org), or set run.device=cpu",
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def is_capability_supported(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Return whether a torch build for `architectures` runs on a GPU with compute `capability`.

    A binary target such as sm_86 supports later minor versions of the same major version. A PTX target such as
    compute_90 supports all later versions.
    """
    targets = re.findall(r"(sm|compute)_(\d+)", " ".join(architectures))
    for target_type, number in targets:
        target_capability = divmod(int(number), 10)
        if target_capability <= capability and (target_type == "compute" or target_capability[0] == capability[0]):
            return True
    return not targets  # ROCm builds name their architectures differently


def get_worker_count(config: RunConfig, device: torch.device) -> int:
    """Return `config.workers` if it is set, else 0 on the CPU, else this process's CPU cores less two, from 1 to 14."""
    if config.workers is not None or device.type == "cpu":
        return config.workers or 0
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores_per_process = core_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(_MAX_DEFAULT_WORKERS, max(1, cores_per_process - 2))


def _select_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 only if `device` supports it natively, because emulated bfloat16 is slower than FP32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def _disable_malloc_trimming() -> None:
    """Stop glibc from returning freed tensors to the kernel, because the page faults take a seventh of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_MAX, 0)
