"""Scores on MuJoCo's tasks after a number of steps, and the time that SBX's SAC takes for them.

    pip install mujoco imageio sbx-rl
    python benchmarks/control.py scores [ENV...] [--seeds 1 2 3] [--settings '{"preset": "sac"}']
    python benchmarks/control.py time [ENV...]

A score is the mean of ten fresh episodes of the last network. Runs for scores have one thread.
The timed runs get all cores, and glueq's is the default run with its evaluations.
"""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import glueq
from glueq.play.evaluation import evaluate

TASKS = ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5"]
ALONE = {"transport": "in-process", "threads": 1}


def score(env: str, seed: int, steps: int, settings: dict[str, Any]) -> str:
    epochs = {"epochs": 5, "steps_per_epoch": steps // 5, "test_episodes": 4}
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        given = ALONE | epochs | settings
        run = glueq.train(env=env, seed=seed, run_dir=folder, quiet=True, **given)
        seconds = time.process_time() - started
        found = evaluate(Path(folder, "network_file_5.pkl"), {"threads": 1}, 10).mean
        curve = " ".join(f"{row['reward_per_epoch']:.0f}" for row in run.results)
    return f"{found:.0f} after {seconds:.0f} s (evaluations: {curve})"


def times(env: str, steps: int) -> str:
    from sbx import SAC

    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        glueq.train(env=env, max_steps=steps, run_dir=folder, quiet=True)
    ours, started = time.perf_counter() - started, time.perf_counter()
    SAC("MlpPolicy", env, seed=0).learn(steps)
    theirs = time.perf_counter() - started
    return f"glueq {ours:.0f} s, SBX {theirs:.0f} s, a ratio of {ours / theirs:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["scores", "time"])
    parser.add_argument("environments", nargs="*", default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--settings", type=json.loads, default={}, help="more of them, as JSON")
    own = parser.parse_args()
    if own.table == "time":
        for env in own.environments:
            print(f"{env}: {times(env, own.steps)}", flush=True)
        return
    for seed, env in itertools.product(own.seeds, own.environments):
        print(f"{env}, seed {seed}: {score(env, seed, own.steps, own.settings)}", flush=True)


if __name__ == "__main__":
    main()
