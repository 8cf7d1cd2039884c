"""The CUDA tests, the benchmark and a Pong run, with whatever Python and torch run this.

The benchmark times DQN and PPO on Pong, each in bf16 and in fp32.

It installs nothing: the checkout is built as packages in a temporary folder.
"""

import argparse
import importlib.metadata
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).parent.parent
_TOOLS = (
    "hypothesis",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
    "stable-baselines3",
    "tensorboard",
)
# Every agent with a network, and both add-on examples, is replayed and equals its eager run.
_GRAPH_TESTS = (
    "tests/agent/backends/gpu/test_graphs.py::test_graphs_change_no_bit_of_a_run",
    "tests/agent/backends/gpu/test_captured_parts.py::test_replayed_updates_equal_eager_ones",
)
# `make run`, for a dozen cores. An evaluation there takes as long as an epoch, so there are few.
_PONG = (
    "--config examples/pong.toml --num-envs 48 --copy-groups 2 --compress-replay false "
    "--steps-per-epoch 48000 --test-after 2 --test-envs 30 --target-score 18 --max-minutes 1.5"
)


def missing_packages(tools: Sequence[str]) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    needed = *project["build-system"]["requires"], *project["project"]["dependencies"], *tools
    installed = {_plain(each.name or "") for each in importlib.metadata.distributions()}
    names = [re.split("[<>=~]", each)[0] for each in needed]
    return [name for name in names if _plain(name) not in installed]


def _plain(name: str) -> str:
    return re.sub("[-_.]", "-", name.lower()).removesuffix("-headless")


def steps_for(device: str) -> list[tuple[str, int]]:
    """Python's arguments, and limits in seconds that add up to less than 10 minutes."""
    tests = "cuda and not simulated_gpu" if device == "cuda" else "cpu or simulated_gpu"
    workers = min(os.cpu_count() or 1, 6)
    folders = "tests/agent tests/experiment --ignore tests/agent/deploy"
    folders += " --ignore tests/experiment/test_viewing.py"  # which needs PyAV, and no GPU
    folders += "".join(f" --deselect {test}" for test in _GRAPH_TESTS)
    rows = "--gpu" if device == "cuda" else "dqn-pong ppo-pong"
    return [
        (f"-m pytest -q -rp -n {workers} {' '.join(_GRAPH_TESTS)} -k '{tests}'", 70),
        (f"-m pytest -q -n {workers} {folders} -k '{tests}'", 160),
        (f"benchmarks/throughput.py {rows}", 210),
        (f"benchmarks/time_to_score.py --device {device} --seeds 3 --no-peer {_PONG}", 150),
    ]


def sweep_steps(device: str, folder: Path) -> list[tuple[str, int]]:
    flags = f"--rom atari-100k --protocol atari-100k --test-episodes 10 --device {device}"
    return [(f"-P -m glueq sweep {flags} --run-dir {shlex.quote(str(folder))}", 600)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu rehearses it without a GPU")
    parser.add_argument("--sweep", action="store_true", help="time Atari-100k's 26 games instead")
    options = parser.parse_args()
    device = options.device
    if missing := missing_packages(["ray"] if options.sweep else _TOOLS):
        sys.exit(f"First: {sys.executable} -m pip install {' '.join(missing)}")
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA GPU")

    failed = False
    with tempfile.TemporaryDirectory() as packages:
        steps = sweep_steps(device, Path(packages, "sweep")) if options.sweep else steps_for(device)
        build = ["build", "--build-base", str(Path(packages, "build")), "--build-lib", packages]
        subprocess.run([sys.executable, "setup.py", "--quiet", *build], cwd=ROOT, check=True)
        path = os.pathsep.join(filter(None, [packages, os.environ.get("PYTHONPATH")]))
        for command, limit_seconds in steps:
            print(f"\n$ python {command}", flush=True)
            began = time.perf_counter()
            try:
                subprocess.run(
                    [sys.executable, *shlex.split(command)],
                    cwd=ROOT,
                    env=os.environ | {"PYTHONPATH": path},
                    timeout=limit_seconds,
                    check=True,
                )
            except subprocess.SubprocessError as error:
                print(error)
                failed = True
            print(f"{time.perf_counter() - began:.0f} s", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
