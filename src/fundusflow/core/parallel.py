"""Parallel maps, and settings of the worker process. This module also loads under Python 3.9."""

from __future__ import annotations

import ctypes
import multiprocessing
import platform
import signal
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

PR_SET_PDEATHSIG = 1  # prctl(2)
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # mallopt(3)
NEVER_TRIM = -1


def set_parent_death_signal() -> None:
    """Kill this process when its parent exits, so that no orphan writes beside the next run."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def retain_freed_memory(max_bytes: int = NEVER_TRIM) -> None:
    """Make glibc keep up to `max_bytes` of freed memory instead of unmapping each large block.

    This halves the time to decode a photograph, and saves a third of a CPU training step.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, max_bytes)


def map_threads(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    initializer: Callable[[], object] | None = None,
) -> list[Result]:
    """Apply `function` to `items` in a thread pool. Decoders, OpenCV and numba release the GIL."""
    with ThreadPoolExecutor(thread_count, initializer=initializer) as pool:
        return list(pool.map(function, items))


def map_blas_threads(
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> list[Result]:
    """Apply `function` in a thread pool, with BLAS limited to one thread per worker.

    On small matrices, BLAS's own threads only spin.
    """
    from threadpoolctl import threadpool_limits  # only environments with scikit-learn have it

    # MKL's limit is thread-local, so each worker sets it again.
    with threadpool_limits(1):
        return map_threads(function, items, thread_count, lambda: threadpool_limits(1))


def map_processes(
    function: Callable[[Item], Result], items: Iterable[Item], process_count: int
) -> list[Result]:
    """Apply `function` to `items` in forked processes, for single-threaded libraries."""
    if process_count <= 1:
        return list(map(function, items))
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(process_count, context, set_parent_death_signal) as pool:
        return list(pool.map(function, items))
