"""Compiling the kernels, and keeping the result."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from glueq.agent.kernels import library
from glueq.common.errors import GlueqError

from support import CATCH, GLUEQ, flags

LANES = library.LANES[library.instruction_sets()[-1]]


@pytest.fixture
def compilations(monkeypatch):
    """With an empty cache, and a compiler that hands back what was compiled before."""
    code, calls = library._machine_code(LANES), []
    monkeypatch.setattr(library.platformdirs, "user_cache_path", lambda name: Path("cache", name))
    monkeypatch.setattr(library, "_compile", lambda lanes: calls.append(lanes) or code)
    return calls


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is Linux's")
def test_of_several_runs_that_start_at_once_one_compiles_and_says_so():
    variables = os.environ | {"XDG_CACHE_HOME": str(Path("cache").absolute())}
    settings = CATCH | {"epochs": 1, "steps_per_epoch": 64, "transport": "in-process"}

    def train(number):
        command = [*GLUEQ, "train", *flags(**settings, device="cpu", run_dir=f"run{number}")]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return (done.stdout + done.stderr).count("compiling the CPU kernels")

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(train, range(3))) == [0, 0, 1]


@pytest.mark.parametrize(
    "damage", [lambda x: x[:-1], lambda x: x[:99] + bytes(99) + x[198:], bytes]
)
def test_only_damaged_code_is_compiled_again(compilations, damage):
    library.Library(LANES)
    (path,) = Path("cache").rglob("*.bin")
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert library.Library(LANES).address("run")
    assert len(compilations) == 1 + (damage is not bytes)
    assert path.read_bytes() == whole


def test_the_kernels_run_where_no_cache_can_be_written(compilations, caplog):
    Path("cache").touch()
    assert library.Library(LANES).address("run")
    assert "every start will compile" in caplog.text


def test_a_failed_compilation_names_its_cause_and_the_way_out(monkeypatch):
    Path("numba.py").write_text("raise ImportError('Numba needs an older NumPy')")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(GlueqError, match=r"needs an older NumPy.*--kernels torch"):
        library._compile(LANES)


def test_a_run_does_not_import_numba():
    settings = CATCH | {"epochs": 1, "steps_per_epoch": 64, "transport": "in-process"}
    program = f"import glueq, sys; glueq.train(**{settings}); sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
