"""Loading the C++ extension, which an installation without a compiler lacks."""

import functools
import importlib
import importlib.util
from typing import TYPE_CHECKING, TypeAlias

from glueq.common.errors import BadInputError

if TYPE_CHECKING:
    from glueq.agent.backends.native import _kernels

    Kernels: TypeAlias = _kernels.Kernels

TORCH = "torch"  # in place of an instruction set: no native kernels
BF16 = "avx512-bf16"
NOT_BUILT = (
    "glueq's C++ kernels were not built, so training runs on torch, at about a third of the "
    "speed; install a C++ compiler (g++ or clang++), then reinstall glueq"
)

_EXTENSION = f"{__package__}._kernels"


def instruction_sets() -> list[str]:
    """Those that this processor has, the fastest last. Without the extension, none."""
    if importlib.util.find_spec(_EXTENSION) is None:
        return []
    return importlib.import_module(_EXTENSION).instruction_sets()


def choose_kernels(wanted: str, precision: str = "fp32") -> str:
    """The instruction set for a value of `--kernels`, or TORCH."""
    available = [TORCH, *instruction_sets()]
    fp32_sets = [name for name in available if name != BF16]
    if wanted not in ("auto", *fp32_sets):
        lacking = "this processor lacks it" if fp32_sets[1:] else "the C++ kernels were not built"
        raise BadInputError(f"--kernels {wanted}, but {lacking}; use --kernels auto")
    if precision == "bf16":
        return BF16 if wanted in ("auto", "avx512") and BF16 in available else TORCH
    return fp32_sets[-1] if wanted == "auto" else wanted


@functools.cache
def load_kernels(instruction_set: str, threads: int) -> "Kernels":
    """All of a process's networks share one pool of threads."""
    return importlib.import_module(_EXTENSION).Kernels(instruction_set, threads)
