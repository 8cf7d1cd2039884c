"""Compiling the kernels on their first use, keeping the result, and loading it.

Numba runs in a process of its own. Later starts only load the machine code with llvmlite, which
spares every process the second and the memory that Numba would take.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import platformdirs

from glueq.common.errors import BadInputError, GlueqError
from glueq.common.notices import logger
from glueq.storage.files import WriteError, write_atomically
from glueq.storage.locks import locked

TORCH = "torch"  # in place of an instruction set: no kernels of glueq's
LANES = {"generic": 4, "avx2": 8, "avx512": 16}
"""The floats in a vector of each instruction set."""

SYMBOL_PREFIX = "glueq_"

_FOLDER = Path(__file__).parent
_NEEDED_FEATURES = {"generic": (), "avx2": ("avx2", "fma"), "avx512": ("avx512f", "avx512bw")}
_DIGEST_BYTES = 32


class Library:
    """The kernels for vectors of `lanes` floats, loaded into this process."""

    def __init__(self, lanes: int) -> None:
        binding = _binding()
        self.lanes = lanes
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())
        self._engine.add_object_file(binding.ObjectFileRef.from_data(_machine_code(lanes)))
        self._engine.finalize_object()
        self.address = functools.cache(self._address)

    def _address(self, kernel: str) -> int:
        address: int = self._engine.get_function_address(SYMBOL_PREFIX + kernel)
        assert address, kernel
        return address


@functools.cache
def load_library(instruction_set: str) -> Library:
    return Library(LANES[instruction_set])


@functools.cache
def instruction_sets() -> list[str]:
    """Return those that this processor has, with the fastest last."""
    has = _binding().get_host_cpu_features()
    return [name for name, needed in _NEEDED_FEATURES.items() if all(map(has.get, needed))]


def choose_kernels(wanted: str) -> str:
    """Return the instruction set for a value of `--kernels`, or TORCH."""
    if wanted not in ("auto", TORCH) and wanted not in instruction_sets():
        raise BadInputError(f"--kernels {wanted}, but this processor lacks it; use --kernels auto")
    return instruction_sets()[-1] if wanted == "auto" else wanted


def target_machine() -> Any:
    """Return LLVM's description of this processor."""
    binding = _binding()
    target = binding.Target.from_triple(binding.get_process_triple())
    features = binding.get_host_cpu_features().flatten()
    return target.create_target_machine(binding.get_host_cpu_name(), features, opt=3, jit=True)


def _binding() -> Any:
    """Import llvmlite only now, since a run on a GPU has no use for it."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def _machine_code(lanes: int) -> bytes:
    """Of several processes that start at once, one compiles. Without a cache, each does."""
    path = platformdirs.user_cache_path("glueq") / "kernels" / f"{_fingerprint(lanes)}.bin"
    if code := _read(path):
        return code
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(locked(path.with_suffix(".lock")))
        if code := _read(path):
            return code
        logger.info("compiling the CPU kernels for this processor, which is done only once")
        code = _compile(lanes)
        try:
            write_atomically(path, hashlib.sha256(code).digest() + code)
        except WriteError as error:
            logger.warning(f"{error}, so every start will compile the CPU kernels again")
    return code


def _fingerprint(lanes: int) -> str:
    """Return a digest of all that the machine code depends on."""
    binding = _binding()
    processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    versions = importlib.metadata.version("numba"), binding.llvm_version_info
    digest = hashlib.sha256(
        repr((lanes, binding.get_process_triple(), processor, versions)).encode()
    )
    for source in (_FOLDER / "sizes.py", *sorted(_FOLDER.glob("source/*.py"))):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


def _read(path: Path) -> bytes:
    """Return the code that was kept, or nothing if it is missing or damaged."""
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(code := content[_DIGEST_BYTES:]).digest() == content[:_DIGEST_BYTES]:
            return code
    return b""


def _compile(lanes: int) -> bytes:
    """Numba's own optimiser is off, since it would work on each kernel several times."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA")}
    variables |= {"GLUEQ_LANES": str(lanes), "NUMBA_OPT": "0"}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    command = [sys.executable, "-P", "-m", f"{__package__}.source"]
    done = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        *_, cause = ["it was stopped", *done.stderr.decode(errors="replace").splitlines()]
        raise GlueqError(f"compiling the CPU kernels failed ({cause}); --kernels torch needs none")
    return done.stdout
