"""torch's global switches that decide whether a GPU's results are exact and repeatable."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def exact_gpu(device: torch.device, cudnn_deterministic: bool) -> Iterator[None]:
    """Make this GPU the current one, with TF32 off. The caller's switches are put back after.

    TF32 keeps 10 bits of fp32's 23, and torch's convolutions use it by default. Every card that
    has it also has bf16, which is what `--precision auto` takes for speed.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    operations = cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul
    with torch.cuda.device(device), contextlib.ExitStack() as restore:
        for name in ("deterministic", "benchmark"):
            restore.callback(setattr, cudnn, name, getattr(cudnn, name))
        cudnn.deterministic, cudnn.benchmark = cudnn_deterministic, not cudnn_deterministic
        for each in operations:
            restore.callback(setattr, each, "fp32_precision", each.fp32_precision)
        # Reading one of torch's older switches raises once it disagrees with `fp32_precision`.
        # So those that can still be read are kept in step, for users' code that reads them.
        with contextlib.suppress(RuntimeError):
            restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        with contextlib.suppress(RuntimeError):
            before = torch.get_float32_matmul_precision()
            restore.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
        for each in operations:
            each.fp32_precision = "ieee"
        yield
