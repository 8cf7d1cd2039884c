"""Keeping torch's idle threads from spinning, in a process that has already loaded torch.

By default a waiting thread of GNU OpenMP spins for milliseconds. Where runs share cores, it holds
the core that the thread it waits for needs. The `glueq` command sets GOMP_SPINCOUNT, but OpenMP
reads that only as it is loaded.
"""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator

import torch

_USERS_CHOICES = "GOMP_SPINCOUNT", "OMP_WAIT_POLICY"


@contextlib.contextmanager
def without_spinning() -> Iterator[None]:
    """OpenMP hardly spins while it has more threads than cores, so this keeps that many asleep."""
    runtime = ctypes.CDLL(torch._C.__file__) if sys.platform == "linux" else None
    if not hasattr(runtime, "GOMP_parallel") or any(name in os.environ for name in _USERS_CHOICES):
        yield
        return
    has_team, is_over = threading.Event(), threading.Event()

    def keep_a_team() -> None:
        """A thread's team lasts until that thread ends."""
        assert runtime is not None
        runtime.GOMP_parallel(runtime.omp_get_thread_num, None, runtime.omp_get_num_procs() + 1, 0)
        has_team.set()
        is_over.wait()

    keeper = threading.Thread(target=keep_a_team, name="glueq-openmp", daemon=True)
    keeper.start()
    try:
        has_team.wait()
        yield
    finally:
        is_over.set()
        keeper.join()
