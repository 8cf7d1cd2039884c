"""Whole runs on tasks whose answers are known. benchmarks/small_tasks.py has the longer ones."""

import pickle

import numpy as np
import pytest

import glueq

from support import ROOT, train_in_process


@pytest.mark.parametrize(
    ("step_reward", "exact"),
    [
        (-1.0, [[-1.0196, -5, -0.02, -1.0196], [-1.0196, 1, -0.02, -0.02]]),
        (-0.1, [[0.7624, -5, 0.88, 0.7624], [0.7624, 1, 0.88, 0.88]]),
    ],
)
def test_the_2x2_grids_q_values_are_learnt(step_reward, exact):
    config = ROOT / "examples/exact_values.toml"
    run = train_in_process(config=config, env_arg={"step_reward": step_reward}, write="nothing")
    np.testing.assert_allclose(glueq.load_network(run).q_values([0, 1]), exact, atol=0.05)


def test_double_dueling_dqn_finds_the_mazes_shortest_path():
    switches = {"double_q": True, "dueling": True, "replay": "prioritised"}
    best = 1 - 9 * 0.004
    run = train_in_process(
        config=ROOT / "examples/maze.toml", **switches, target_score=best - 1e-6, write="nothing"
    )
    assert run.statistics["best_test_score"] == pytest.approx(best)


def test_sarsa_with_traces_solves_the_4x4_grid():
    schedule = {"epochs": 40, "steps_per_epoch": 500, "test_episodes": 1, "target_score": 0.499}
    run = train_in_process(env="glueq/GridWorld-4x4-v0", agent="sarsa", **schedule, write="nothing")
    assert run.statistics["best_test_score"] == pytest.approx(1 - 5 * 0.1)


def test_large_penalties_shrink_every_tensor():
    def sizes(**penalties):
        run = train_in_process(
            env="CartPole-v1",
            **{"epochs": 1, "steps_per_epoch": 400, "test_length": 0, "replay_start_size": 40},
            **{"layer": ["16 tanh", "16"], "normalise_observations": False, "batch_size": 16},
            **penalties,
        )
        weights = pickle.loads((run.path / "network_file_1.pkl").read_bytes())["weights"]
        return np.array([np.abs(each).mean() for each in weights.values()])

    free = sizes()
    assert len(free) == 6
    for penalties in ({"l1": 1000}, {"l2": 1000}, {"l1": 1000, "l2": 1000}):
        assert (sizes(**penalties) < free).all()
