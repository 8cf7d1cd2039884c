"""The tabular agent's exported policies, each evaluated exactly, over five seeds.

The tasks' models are written out here, apart from the environments that the agent learns in.
"""

import argparse
import itertools
import pickle
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

import glueq

DISCOUNT = 0.95
ROWS = [  # the task, the memory length and β
    ("Tiger", 0, 0.05),
    ("Tiger", 1, 0.05),
    ("Voicemail", 0, 0.3),
    ("Voicemail", 1, 0.3),
    ("CheeseMaze", 1, 15.0),
]


class Model(NamedTuple):
    starts: np.ndarray  # by state
    seen: np.ndarray  # state × observation
    moves: np.ndarray  # state × action × next state; all 0 where the episode ends
    rewards: np.ndarray  # state × action


def guessing(first: float, hints: list[float], rewards: list[list[float]], asks: int) -> Model:
    moves = np.zeros((2, 3, 2))
    moves[:, asks] = np.eye(2)
    seen = np.array([[chance, 1 - chance] for chance in hints])
    return Model(np.array([first, 1 - first]), seen, moves, np.array(rewards))


def cheese_maze() -> Model:
    cheese, moves, rewards = 10, np.zeros((10, 4, 10)), np.zeros((10, 4))
    south = {0: 5, 5: 8, 2: 6, 6: cheese, 4: 7, 7: 9}
    east = {cell: cell + 1 for cell in range(4)}
    ways = [{b: a for a, b in south.items()}, south, east, {b: a for a, b in east.items()}]
    for cell, action in itertools.product(range(10), range(4)):
        if (reached := ways[action].get(cell, cell)) == cheese:
            rewards[cell, action] = 1
        else:
            moves[cell, action, reached] = 1
    return Model(np.full(10, 0.1), np.eye(7)[[0, 1, 2, 1, 3, 4, 4, 4, 5, 5]], moves, rewards)


MODELS = {
    "Tiger": guessing(0.5, [0.85, 0.15], [[-100, 10, -1], [10, -100, -1]], asks=2),
    "Voicemail": guessing(0.65, [0.8, 0.3], [[-1, 5, -20], [-1, -10, 5]], asks=0),
    "CheeseMaze": cheese_maze(),
}


def exact_return(task: str, policy: np.ndarray) -> float:
    """Solves the Markov chain over (state, memory). `policy` is memory × observation × action."""
    model, (memories, observations, _) = MODELS[task], policy.shape
    states = len(model.starts)
    chain = np.zeros((states, memories, states, memories))
    for memory, observation in itertools.product(range(memories), range(observations)):
        later = (memory * (observations + 1) + observation + 1) % memories
        chances = model.seen[:, observation], policy[memory, observation], model.moves
        chain[:, memory, :, later] += np.einsum("s,a,sat->st", *chances)
    rewards = np.einsum("so,moa,sa->sm", model.seen, policy, model.rewards).ravel()
    system = np.eye(len(rewards)) - DISCOUNT * chain.reshape(len(rewards), -1)
    return float(model.starts @ np.linalg.solve(system, rewards).reshape(states, -1)[:, 0])


def trained_policies(task: str, memory_length: int, beta: float, seed: int) -> list[np.ndarray]:
    """The final policy, and the behaviour policy."""
    with TemporaryDirectory() as folder:
        glueq.train(
            agent="tabular",
            env=f"glueq/{task}-v0",
            memory_length=memory_length,
            softmax_beta=beta,
            seed=seed,
            test_length=0,
            evaluation_episodes=1,
            transport="in-process",
            run_dir=folder,
            quiet=True,
        )
        exported = pickle.loads(Path(folder, f"{task}-v0_k-{memory_length}.pkl").read_bytes())
    return [exported[name] for name in ("final_policy", "baseline_policy")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(MODELS), default=list(MODELS))
    tasks = parser.parse_args().tasks
    for task, memory_length, beta in (row for row in ROWS if row[0] in tasks):
        trained = (trained_policies(task, memory_length, beta, seed) for seed in range(5))
        runs = [[exact_return(task, policy) for policy in both] for both in trained]
        final, behaviour = (
            f"{statistics.median(each):.3f} ({min(each):.3f} to {max(each):.3f})"
            for each in zip(*runs, strict=True)
        )
        print(f"{task}, K = {memory_length}: final {final}; behaviour {behaviour}", flush=True)


if __name__ == "__main__":
    main()
