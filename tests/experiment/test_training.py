"""Whole runs, in this process."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import glueq
from glueq.agent import resources
from glueq.agent.backends.direct import DirectBackend
from glueq.agent.dqn.agent import QAgent
from glueq.common.errors import DivergedError, GlueqError

from support import CATCH, TINY, TINY_ATARI, outcome, read_csv, train_in_process, weights_digest
from toys import Dice, Noise, Treadmill

# A linear network on one-hot states is a table, whose values can be worked out.
TABULAR = {
    "env_arg": {"length": 5},
    "epochs": 1,
    "steps_per_epoch": 1200,
    "test_length": 1,
    "replay_start_size": 50,
    "network_type": "linear",
    "dueling": False,
    "atoms": 0,
    "clip_delta": 1,
    "update_rule": "sgd",
    "weight_decay": 0,
    "learning_rate": 1.0,
    "update_frequency": 2,
    "freeze_interval": -1,
    "average_steps": 0,
    "epsilon_decay": 0,
    "n_step": 2,
    "discount": 0.9,
    "rewards": "raw",
}


def test_the_run_folder_has_deep_q_rls_name_files_and_columns():
    run = train_in_process(**CATCH, experiment_prefix="trial", learning_rate=0.0002, discount=0.95)
    assert re.fullmatch(r"results/trial_(\d\d-){3}\d\d_0p0002_0p95", run.path.as_posix())
    assert {path.name for path in run.path.iterdir()} - {".lock", ".logs"} == {
        *("config.toml", "run.json", "results.csv", "learning.csv", "actions.csv", "checkpoint"),
        *("network_file_1.pkl", "network_file_2.pkl", "network_best.pkl", "metrics.csv"),
    }
    first_columns = ["epoch", "num_episodes", "total_reward", "reward_per_epoch", "mean_q"]
    assert list(run.results[0])[:5] == first_columns
    assert [(row["epoch"], row["step"]) for row in run.results] == [(1, 200), (2, 400)]
    episodes = read_csv(run.path / "learning.csv")
    assert list(episodes[0])[:6] == ["mean_loss", "epsilon", "step", "score", "length", "seconds"]
    assert {row["length"] for row in episodes} == {"7"}
    assert float(episodes[-1]["mean_loss"]) > 0
    assert json.loads((run.path / "run.json").read_text())["agent"]["threads"] == 1

    best = max(run.results, key=lambda row: (row["reward_per_epoch"], row["epoch"]))["epoch"]
    assert outcome(run)["network_best.pkl"] == outcome(run)[f"network_file_{best}.pkl"]


def test_config_toml_repeats_the_run_even_with_a_drawn_seed():
    first = train_in_process(**CATCH, deterministic=False)
    assert outcome(train_in_process(config=first.path / "config.toml")) == outcome(first)
    assert outcome(train_in_process(**CATCH, deterministic=False)) != outcome(first)


def test_testing_never_changes_the_weights():
    tested, untested = (train_in_process(**CATCH | {"test_length": length}) for length in (100, 0))
    assert outcome(tested)["network_file_2.pkl"] == outcome(untested)["network_file_2.pkl"]
    assert untested.results == []


def test_the_agent_hears_deep_q_rls_messages():
    heard = []

    class Listener(Dice):
        def message(self, text):
            heard.append(text)

    train_in_process(
        env=Treadmill, agent=Listener, epochs=1, steps_per_epoch=5, test_frame_cap=3, test_length=1
    )
    assert heard == [
        "episode_end",
        "finish_epoch 1",
        "start_testing",
        "episode_end",
        "finish_testing 1",
    ]


def test_a_target_score_ends_the_run():
    run = train_in_process(
        env=Treadmill,
        env_arg={"length": 5},
        agent=Dice,
        epochs=9,
        steps_per_epoch=5,
        test_length=1,
        target_score=5,
    )
    assert [row["reward_per_epoch"] for row in run.results] == [5]


class Lucky(Treadmill):
    """Episodes of one step. Of each ten, the first four pay 1, and the rest pay `later`."""

    def __init__(self, later):
        self.later, self.episodes = later, 0

    def step(self, action):
        self.episodes += 1
        return 1, 1.0 if self.episodes % 10 in (1, 2, 3, 4) else self.later, True, False, {}


@pytest.mark.parametrize(("later", "episodes"), [(0.0, [12, 4]), (0.9, [30])])
def test_a_few_lucky_episodes_do_not_meet_a_target(later, episodes):
    schedule = {"epochs": 2, "steps_per_epoch": 10, "test_episodes": 4, "target_score": 0.9}
    run = train_in_process(env=Lucky, env_arg={"later": later}, agent=Dice, test_envs=1, **schedule)
    assert [row["num_episodes"] for row in run.results] == episodes


def test_confirming_a_target_resumes_exactly(interrupted):
    settings = {"env": "CartPole-v1", "steps_per_epoch": 16, "test_episodes": 2, "target_score": 1}
    whole = train_in_process(**settings)
    assert whole.results[0]["num_episodes"] == 30
    assert outcome(interrupted(9, **settings)) == outcome(whole)


def test_a_cut_off_is_no_terminal_so_q_tends_to_ten(device):
    run = train_in_process(**TABULAR, env=Treadmill, device=device)
    np.testing.assert_allclose(glueq.load_network(run).q_values([0, 1]), 10, atol=0.05)
    assert run.results[0]["mean_q"] == pytest.approx(10, abs=0.05)


def test_the_true_last_observation_is_stored_not_the_reset_one(monkeypatch):
    next_states, update = set(), DirectBackend.train

    def spy(self, batch):
        next_states.update(batch.next_states[0].ravel().tolist())
        return update(self, batch)

    monkeypatch.setattr(DirectBackend, "train", spy)
    train_in_process(**TINY, env=Treadmill, env_arg={"length": 5}, n_step=1)
    assert next_states == {1}


def test_never_firing_in_breakout_stops_at_the_cap_and_says_so(capsys):
    settings = {"epochs": 1, "test_length": 1, "action_set": "NOOP,RIGHT", "quiet": False}
    (result,) = train_in_process(**TINY_ATARI | settings, rom="breakout").results
    assert (result["num_episodes"], result["capped_episodes"], result["reward_per_epoch"]) == (
        1,
        1,
        0,
    )
    assert np.isfinite(result["mean_q"])
    assert "0.00 (1 episode, 1 truncated by --test-frame-cap)" in capsys.readouterr().out


def test_scores_are_whole_games_unclipped_while_the_replay_sees_lives_and_signs(monkeypatch):
    agents, init = [], QAgent.init
    monkeypatch.setattr(
        QAgent, "init", lambda self, setup: agents.append(self) or init(self, setup)
    )
    settings = {
        "epochs": 1,
        "steps_per_epoch": 500,
        "replay_start_size": 500,
        "test_length": 0,
        "num_envs": 1,
    }
    run = train_in_process(**TINY_ATARI | settings, rom="space_invaders", n_step=1, frame_skip=8)
    game = read_csv(run.path / "learning.csv")[0]
    steps = np.arange(int(game["length"]))
    stored = agents[0].replay.frame_buffer.transitions(0 * steps, steps, agents[0].wanted.horizon)
    assert (stored.discounts == 0).sum() == 3
    assert stored.rewards.max() == 1
    assert float(game["score"]) >= 5 * stored.rewards.sum() > 0


@pytest.mark.parametrize("flag", ["nn_file", "resume"])
def test_a_network_file_goes_on_from_its_step_and_refills_the_replay_itself(flag):
    class Tally(Treadmill):
        actions = []

        def step(self, action):
            self.actions.append(action)
            return super().step(action)

    settings = TINY | {"epsilon_decay": 100, "epsilon_min": 0.0, "test_length": 0}
    first = train_in_process(**settings, env=Tally, env_arg={"length": 5})
    Tally.actions.clear()
    network = first.path / "network_file_2.pkl"
    second = train_in_process(**{flag: network}, env=Tally, epochs=1, steps_per_epoch=48)

    assert second.path != first.path
    assert {row["epsilon"] for row in read_csv(second.path / "learning.csv")} == {"0"}
    greedy = glueq.load_network(network).q_values([0, 1]).argmax(axis=1)
    assert Tally.actions == ([greedy[0]] * 8 + [greedy[1]] * 32 + [greedy[0]] * 8)
    assert pickle.loads((second.path / "network_best.pkl").read_bytes())["step"] == 448
    assert weights_digest(second.path / "network_best.pkl") == weights_digest(network)


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_network():
    settings = {
        "replay_start_size": 200,
        "update_rule": "sgd",
        "learning_rate": 1e18,
        "weight_decay": 0,
        "atoms": 0,
        "clip_delta": 0,
    }
    with pytest.raises(DivergedError, match=r"last good network is run.network_file_1\.pkl"):
        train_in_process(**CATCH | settings, network_type="nips", run_dir="run")
    assert not Path("run/network_file_2.pkl").exists()
    assert np.isfinite(glueq.load_network("run").q_values(np.zeros((1, 4, 8, 5), "u1"))).all()


def test_frames_that_stop_compressing_save_and_stop_the_run(monkeypatch):
    settings = TINY | {"env": Noise, "max_history": 1000, "steps_per_epoch": 300}
    settings |= {"network_type": "linear", "phi_length": 1}
    with monkeypatch.context() as patch:
        patch.setattr(resources, "available_memory_bytes", lambda: 400 * 2**20 + 300_000)
        with pytest.raises(
            GlueqError, match=r"compress less than expected.*last checkpoint is whole"
        ):
            train_in_process(**settings, run_dir="run")
    assert outcome(train_in_process(env=Noise, resume="run")) == outcome(
        train_in_process(**settings)
    )


def test_an_illegal_action_never_counts_in_a_target():
    class Forbidden(Treadmill):
        """Costs 1 a step, so the untried action's first value of 0 would look best."""

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, -reward, *rest

        def action_masks(self):
            return [True, False]

    run = train_in_process(**TABULAR, env=Forbidden)
    np.testing.assert_allclose(glueq.load_network(run).q_values([1]), [[-10, 0]], atol=0.05)


@pytest.mark.parametrize(("longest", "repeats"), [(1, 0.5), (5, 5 / 6)])
def test_an_exploration_streak_holds_random_actions(longest, repeats):
    actions = []

    class Tally(Treadmill):
        def step(self, action):
            actions.append(action)
            return super().step(action)

    idle = {"epochs": 1, "steps_per_epoch": 1000, "test_length": 0, "num_envs": 1}
    train_in_process(**idle, env=Tally, exploration_streak=longest)
    assert np.mean(np.diff(actions) == 0) == pytest.approx(repeats, abs=0.05)
