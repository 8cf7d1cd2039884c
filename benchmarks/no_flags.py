"""What the default agent and preset reach on other people's environments, beside random play.

    pip install minatar minigrid highway-env box2d mujoco imageio vizdoom gym-anytrading
    python benchmarks/no_flags.py [ENV...] [--seeds 1 2 3]

The flags in `TASKS` only end a run. Each is one process with one thread, whose processor time is
given. Its best network then plays 30 fresh episodes, or more where `EPISODES` says so.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import glueq
from glueq.experiment.settings import ScheduleSettings

GLUEQ = [sys.executable, "-P", "-m", "glueq"]
ALONE = ["--transport=in-process", "--threads=1", "--quiet"]
TASKS = {
    "CartPole-v1": "",
    "Acrobot-v1": "",
    "FrozenLake-v1": "",
    "CliffWalking-v1": "",
    "Taxi-v4": "",
    f"{Path(__file__).with_name('scaled_cartpole.py')}:make": "",
    "MountainCar-v0": "--target-score -110",
    "LunarLander-v3": "--max-steps 300000 --target-score 230",
    "MinAtar/Breakout-v1": "--max-steps 500000 --target-score 13",
    "MiniGrid-DoorKey-5x5-v0": "--target-score 0.95",
    "highway-fast-v0": "--max-steps 5000",
    "InvertedPendulum-v5": "--target-score 1000",
    "VizdoomBasic-v1": "--max-steps 20000",
    "stocks-v0": "--max-steps 10000",
}
EPISODES = {"FrozenLake-v1": 1000, "Taxi-v4": 1000}


def random_score(spec: str) -> float:
    schedule = {"epochs": 1, "steps_per_epoch": 1, "test_episodes": 30, "num_envs": 1}
    # This is the cap of `glueq eval`. A run's own cap may go by its epoch, which is one step here.
    schedule["test_frame_cap"] = ScheduleSettings().test_frame_cap
    run = glueq.train(env=spec, agent="random", **schedule, write="nothing", quiet=True)
    return run.results[0]["reward_per_epoch"]


def trained(spec: str, seed: int) -> str:
    with tempfile.TemporaryDirectory() as run:
        flags = [f"--env={spec}", f"--seed={seed}", f"--run-dir={run}", *TASKS[spec].split()]
        before = os.times()
        subprocess.run([*GLUEQ, "train", *flags, *ALONE], check=True, stdout=subprocess.DEVNULL)
        seconds = sum(os.times()[2:4]) - sum(before[2:4])
        scoring = [f"--episodes={EPISODES.get(spec, 30)}", "--json", "--quiet"]
        result = json.loads(subprocess.check_output([*GLUEQ, "eval", run, *scoring]))
        steps = glueq.Run(run).statistics["steps"]
    return f"{result['mean']:.4g} after {steps:,} steps and {seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environments", nargs="*", help="a part of each one's name")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options = parser.parse_args()
    for spec in TASKS:
        if any(part in spec for part in options.environments or [""]):
            print(f"{spec}, random play: {random_score(spec):.4g}", flush=True)
            for seed in options.seeds:
                print(f"{spec}, seed {seed}: {trained(spec, seed)}", flush=True)


if __name__ == "__main__":
    main()
