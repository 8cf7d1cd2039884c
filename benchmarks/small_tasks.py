"""How well the Q-learning family learns small tasks whose answers are known.

python benchmarks/small_tasks.py [grid] [maze] [sarsa] [--seeds 0 1 2]
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import glueq
from glueq.environment import tasks

EXAMPLES = Path(__file__).parent.parent / "examples"
QUIETLY = {"transport": "in-process", "quiet": True, "write": "nothing", "threads": 1}
MAZE_VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {"freeze_interval": -1, "dueling": False},
    "fixed target": {"dueling": False},
    "double": {"double_q": True, "dueling": False},
    "dueling": {"dueling": True},
    "double dueling": {"double_q": True, "dueling": True},
}


def greedy_game(run: glueq.Run, name: str) -> tuple[float, int]:
    """The best network's score and steps."""
    environment, policy = gymnasium.make(name), glueq.load_policy(run)
    observation, score = environment.reset(seed=0)[0], 0.0
    for steps in itertools.count(1):
        observation, reward, *endings, _ = environment.step(policy.act(observation))
        score += float(reward)
        if any(endings):
            return score, steps
    raise AssertionError


def shortest_path_steps(name: str) -> int:
    """By breadth-first search, over lists of actions that are each played from the start."""
    environment = gymnasium.make(name)
    seen, paths = set(), [[]]
    for path in paths:
        for action in range(4):
            environment.reset()
            observation, reward, ends, *_ = [environment.step(a) for a in (*path, action)][-1]
            if ends and reward > 0:
                return len(path) + 1
            if not ends and str(observation) not in seen:
                seen.add(str(observation))
                paths.append([*path, action])
    raise AssertionError


def grid(seed: int) -> Iterator[str]:
    for cost in (-1.0, -0.1):
        start, free = cost + 0.98, 1.0  # the two states' values
        exact = [
            [cost + 0.98 * start, -5, cost + 0.98 * free, cost + 0.98 * start],
            [cost + 0.98 * start, 1, cost + 0.98 * free, cost + 0.98 * free],
        ]
        config, argument = EXAMPLES / "exact_values.toml", {"step_reward": cost}
        run = glueq.train(config=config, env_arg=argument, seed=seed, **QUIETLY)
        error = np.abs(glueq.load_network(run).q_values([0, 1]) - exact).max()
        yield f"step reward {cost:g}: the worst of 8 Q-values is off by {error:.4f}"


def maze(seed: int) -> Iterator[str]:
    name = "glueq/Maze-5x5-v0"
    shortest = shortest_path_steps(name)
    target = 1 - 0.004 * (shortest - 1) - 1e-6
    for (variant, switches), replay in itertools.product(
        MAZE_VARIANTS.items(), ("uniform", "prioritised")
    ):
        settings = switches | {"replay": replay, "target_score": target, "seed": seed}
        run = glueq.train(config=EXAMPLES / "maze.toml", **settings, **QUIETLY)
        yield (
            f"{variant}, {replay}: a path of {greedy_game(run, name)[1]} (the shortest is "
            f"{shortest}) after {run.statistics['steps']:,} steps"
        )


def sarsa(seed: int) -> Iterator[str]:
    name = "glueq/GridWorld-4x4-v0"
    for decay in (0.0, 0.8):
        run = glueq.train(
            env=name,
            agent="sarsa",
            trace_decay=decay,
            **{"epochs": 80, "steps_per_epoch": 500, "test_episodes": 1, "target_score": 0.499},
            **{"seed": seed, **QUIETLY},
        )
        score, steps = greedy_game(run, name)
        yield (
            f"λ {decay:g}: score {score:.1f} by a path of {steps} (the shortest is "
            f"{shortest_path_steps(name)}) after {run.statistics['steps']:,} steps"
        )


def main() -> None:
    measures = {"grid": grid, "maze": maze, "sarsa": sarsa}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(measures))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - measures.keys():
        parser.error(f"there is no task {unknown.pop()}")
    tasks.register()
    for name, seed in itertools.product(arguments.names or measures, arguments.seeds):
        for line in measures[name](seed):
            print(f"{name}, seed {seed}, {line}", flush=True)


if __name__ == "__main__":
    main()
