"""Whether the default agent, and each example of an add-on, finds Deep Sea's treasure.

python benchmarks/exploration.py [--size 8] [--steps 30000] [--seeds 0 1 2]
"""

import argparse
from pathlib import Path

import glueq

EXAMPLES = Path(__file__).parent.parent / "examples"
QUIETLY = {"transport": "in-process", "quiet": True, "write": "nothing", "threads": 1}
ADDONS = {
    "the default": "",
    "`rnd.py`": f"{EXAMPLES}/rnd.py:RandomDistillation",
    "`bootstrapped.py`": f"{EXAMPLES}/bootstrapped.py:Bootstrapped",
}
SOLVED_SCORE = 0.9  # no episode without the treasure scores above 0


def outcome(run: glueq.Run) -> str:
    """The last evaluation's score, and the step from which every evaluation found the treasure."""
    cell = last = f"{round(run.results[-1]['reward_per_epoch'], 2) + 0:.2f}"
    for row in reversed(run.results):
        if row["reward_per_epoch"] < SOLVED_SCORE:
            break
        cell = f"{last} from {row['step']:,}"
    return cell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    settings = {"env": "glueq/DeepSea-v0", "env_arg": {"size": arguments.size}, **QUIETLY}
    settings |= {"max_steps": arguments.steps, "test_episodes": 1}
    print("| Agent |", *(f"Seed {seed} |" for seed in arguments.seeds))
    print("|---" * (1 + len(arguments.seeds)) + "|")
    for name, addon in ADDONS.items():
        runs = (glueq.train(**settings, addon=addon, seed=seed) for seed in arguments.seeds)
        print(f"| {name} |", *(f"{outcome(run)} |" for run in runs), flush=True)


if __name__ == "__main__":
    main()
