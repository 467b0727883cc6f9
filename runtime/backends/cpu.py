"""Detection of the CPU's instruction sets and of the process's core affinity."""

import os
import platform
from functools import cache
from pathlib import Path


@cache
def _read_cpu_features() -> set[str]:
    return set(Path("/proc/cpuinfo").read_text().split()) if platform.system() == "Linux" else set()


def has_int8_dot_product() -> bool:
    """Return whether the CPU has VNNI (x86) or the dot product extension (Arm)."""
    if platform.system() != "Linux":
        return platform.machine().lower() == "arm64"
    return has_vnni() or "asimddp" in _read_cpu_features()


def has_vnni() -> bool:
    return not {"avx512_vnni", "avx_vnni"}.isdisjoint(_read_cpu_features())


def has_avx2() -> bool:
    return "avx2" in _read_cpu_features()


def has_exact_int8_kernels(seven_bit_weights: bool) -> bool:
    """Return whether the fast INT8 kernels run on this CPU without overflow.

    AVX2 kernels sum two products in 16 bits, which is safe only with `seven_bit_weights`.
    """
    return has_int8_dot_product() or (seven_bit_weights and has_avx2())


def get_affinity_core_count() -> int | None:
    """Return the number of cores in this process's affinity mask, or None if it is unrestricted."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return None if core_count == os.cpu_count() else core_count
