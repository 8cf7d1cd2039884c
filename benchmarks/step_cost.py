"""Training steps per CPU second without updates: what glueq itself spends on a step.

Give it other checkouts' Pythons to compare them. They take turns, so all meet the same load.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import psutil

import glueq

CARTPOLE = {"env": "CartPole-v1", "transport": "in-process", "steps_per_epoch": 20_000}
CASES: dict[str, dict[str, Any]] = {
    "cartpole-8": CARTPOLE | {"num_envs": 8},
    "cartpole-256": CARTPOLE | {"num_envs": 256, "steps_per_epoch": 40_000},
    "frozen-lake-8": CARTPOLE | {"env": "FrozenLake-v1", "num_envs": 8, "steps_per_epoch": 10_000},
    "three-processes-8": CARTPOLE | {"num_envs": 8, "transport": "zeromq", "steps_per_epoch": 8000},
    "pong-8": {"rom": "pong", "num_envs": 8, "transport": "in-process", "steps_per_epoch": 2000},
}
NO_UPDATES = {"agent": "dqn", "replay_start_size": 50_000, "max_history": 100_000, "threads": 1}
ONE_EPOCH = {"epochs": 1, "test_length": 0, "write": "logs", "device": "cpu", "quiet": True}


class CpuClock(glueq.Callback):
    """Times the training, in this process and its children."""

    def on_training_start(self, progress: Any) -> None:
        self.seconds = -cpu_seconds()

    def on_training_end(self, progress: Any) -> None:
        self.seconds += cpu_seconds()


def cpu_seconds() -> float:
    seconds = time.process_time()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:2])
    return seconds


def steps_per_cpu_second(case: str) -> float:
    settings, clock = CASES[case] | NO_UPDATES | ONE_EPOCH, CpuClock()
    with tempfile.TemporaryDirectory() as folder:
        glueq.train(**settings, run_dir=f"{folder}/run", callbacks=[clock])
    return float(settings["steps_per_epoch"] / clock.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="*", default=[sys.executable])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repetitions", type=int, default=3)
    parser.add_argument("--once", action="store_true", help="print this Python's bare rates")
    options = parser.parse_args()
    if options.once:
        print(*map(steps_per_cpu_second, options.cases))
        return
    rates: dict[str, list[list[float]]] = {python: [] for python in options.pythons}
    for python in options.pythons * options.repetitions:
        command = [python, __file__, "--once", "--cases", *options.cases]
        rates[python].append(list(map(float, subprocess.check_output(command).split())))
    for python, repetitions in rates.items():
        print(python)
        for case, each in zip(options.cases, zip(*repetitions, strict=True), strict=True):
            spread = f"{min(each):,.0f} to {max(each):,.0f}"
            print(f"  {case:<20}{statistics.median(each):>8,.0f} steps per CPU second ({spread})")


if __name__ == "__main__":
    main()
