"""Controls glibc's allocator, which otherwise retains the peak memory of every thread. Other C libraries need none."""

import ctypes
import platform

_M_ARENA_MAX = -8  # This is the parameter's number in malloc.h.
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def share_heap_between_threads() -> None:
    """Make new threads allocate from existing heaps, so that a frame freed by one camera can be reused by another."""
    if _glibc:
        _glibc.mallopt(_M_ARENA_MAX, 1)


def release_free_memory() -> None:
    """Return the heap's unused pages to the kernel. Allocating them again causes page faults."""
    if _glibc:
        _glibc.malloc_trim(0)
