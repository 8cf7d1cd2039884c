"""Compiles every kernel for this processor, and writes the object file to the standard output."""

import importlib
import sys

import numba
from llvmlite import binding
from numba import types

from glueq.agent.kernels.library import SYMBOL_PREFIX, target_machine
from glueq.agent.kernels.source.language import KERNELS, OPTIONS, argument_types

# Numba calls this before it reports an exception. No kernel raises one, so LLVM may drop that code.
_NO_EXCEPTIONS = "define void @numba_gil_ensure(ptr %state) { unreachable }"


def compile_kernels() -> bytes:
    """Numba turns each kernel into LLVM's language, and LLVM then optimises them all together."""
    for name in ("elementwise", "products", "winograd", "frames", "cells", "threads"):
        importlib.import_module(f"{__package__}.{name}")
    whole, machine = binding.parse_assembly(_NO_EXCEPTIONS), target_machine()
    whole.triple, whole.data_layout = machine.triple, str(machine.target_data)
    for name, kernel in KERNELS.items():
        entry = numba.cfunc(types.void(*argument_types(kernel)), **OPTIONS)(kernel)
        module = binding.parse_assembly(entry.inspect_llvm())
        module.get_function(entry.native_name).name = SYMBOL_PREFIX + name
        whole.link_in(module)
    for each in (*whole.functions, *whole.global_variables):
        if not each.is_declaration and not each.name.startswith(SYMBOL_PREFIX):
            each.linkage = "internal"
    tuning = binding.create_pipeline_tuning_options(speed_level=3)
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(whole, passes)
    return machine.emit_object(whole)


if __name__ == "__main__":
    sys.stdout.buffer.write(compile_kernels())
