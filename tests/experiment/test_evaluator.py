"""An evaluation plays a snapshot beside training, and gives what one between the epochs does."""

import gymnasium
import numpy as np
import pytest
from unruly import Coin

import glueq
from glueq import progress
from glueq.experiment import callbacks

from support import TINY_ATARI, outcome, train_in_process
from toys import Treadmill

SCHEDULE = {"epochs": 3, "steps_per_epoch": 40, "test_length": 30, "num_envs": 2, "test_envs": 2}
REPLAY = {"replay_start_size": 8, "batch_size": 4, "update_frequency": 2, "max_history": 1000}
REPLAY |= {"learning_rate": 0.03}
AGENTS = {
    "dqn": REPLAY | {"average_steps": 0},
    "sarsa": {"learning_rate": 0.03, "average_steps": 0},
    "ppo": {"rollout_steps": 8, "batch_size": 8, "learning_rate": 0.03},
    "ddpg": REPLAY | {"update_frequency": 8, "env_arg": {"is_continuous": True}},
    "tabular": {},
    "random": {},
}


class Watched(Coin):
    """Each step is noted with the instance's place among them all, and reports the side."""

    instances, steps = [], []

    def __init__(self, is_continuous=False):
        if is_continuous:
            self.action_space = gymnasium.spaces.Box(0, 1, (), np.float32)

    def step(self, action):
        if self not in self.instances:
            self.instances.append(self)
        self.steps.append(self.instances.index(self))
        reward = -abs(float(action) - self.side)
        observation, _, *ending, _ = super().step(action)
        return observation, reward, *ending, {"side": self.side}


class NeedsEachResult(glueq.Callback):
    def on_epoch_end(self, progress, result):
        assert (result["step"], result["epoch"]) == (progress.step, progress.epoch)


class Listener(glueq.Callback):
    def __init__(self):
        self.heard = []

    def on_step(self, progress, step):
        pass

    def on_evaluation_end(self, progress, result):
        self.heard.append((result["step"], progress.step))


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr("glueq.agent.replay.buffer.HOLD_OUT_STATES", 16)
    monkeypatch.setattr("glueq.launch.policy_export.export_if_tabular", lambda *_: None)


def train_and_count_turns(**settings):
    """The run's outcome, and how often a step of an evaluation followed one of training."""
    Watched.instances, Watched.steps = [], []
    run = train_in_process(**SCHEDULE | settings, env=Watched)
    evaluates = np.array(Watched.steps) >= SCHEDULE["num_envs"]
    return outcome(run), np.sum(evaluates[1:] & ~evaluates[:-1])


@pytest.mark.parametrize("agent", AGENTS)
def test_every_agent_trains_during_an_evaluation_and_every_file_is_the_same(agent, device):
    settings = AGENTS[agent] | {"agent": agent}
    if agent not in ("tabular", "random"):
        settings["device"] = device
    in_turn, turns = train_and_count_turns(**settings, callbacks=NeedsEachResult())
    assert turns == 3
    overlapped, turns = train_and_count_turns(**settings, callbacks=(listener := Listener()))
    assert turns > 20
    assert overlapped == in_turn
    assert [evaluated < now for evaluated, now in listener.heard] == [True, True, False]


def test_a_target_score_ends_the_run_at_the_step_that_met_it():
    run = train_in_process(**SCHEDULE, env=Coin, agent="tabular", target_score=0)
    assert (run.statistics["steps"], len(run.results)) == (40, 1)


def test_an_atari_evaluation_that_outlasts_an_epoch_changes_nothing_and_resumes(interrupted):
    settings = TINY_ATARI | {"rom": "boxing", "steps_per_epoch": 24, "replay_start_size": 8}
    settings |= {"test_frame_cap": 80, "learning_rate": 0.01, "average_steps": 0, "device": "cpu"}
    in_turn = outcome(train_in_process(**settings, callbacks=NeedsEachResult()))
    assert outcome(interrupted(22, **settings)) == in_turn


@pytest.mark.parametrize("resumed", [{"callbacks": NeedsEachResult()}, {"target_score": 9}])
def test_a_run_that_stopped_beside_an_evaluation_may_resume_as_one_that_waits(resumed):
    settings = SCHEDULE | {"env": Coin, "agent": "tabular"}

    class Raiser(glueq.Callback):
        def on_step(self, progress, step):
            assert progress.step < 50

    with pytest.raises(AssertionError):
        train_in_process(**settings, callbacks=Raiser(), run_dir="run")
    assert not glueq.Run("run").results
    found = outcome(train_in_process(resume="run", env=Coin, **resumed))
    assert found == outcome(train_in_process(**settings))


def test_the_progress_line_shows_an_evaluation_and_the_newest_score(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    monkeypatch.setattr(callbacks, "PROGRESS_SECONDS", 0)
    settings = SCHEDULE | {"epochs": 2, "test_length": 90}
    run = train_in_process(**settings, env=Coin, agent="tabular", quiet=False)
    lines = capsys.readouterr().out.splitlines()
    assert any("epoch 2  60/80 steps" in x and "evaluating epoch 1: " in x for x in lines)
    newest = f"epoch 1 scored {run.results[0]['reward_per_epoch']:.2f}"
    at_the_end = [line for line in lines if "80/80 steps" in line]
    assert all("evaluating epoch" in line for line in at_the_end)
    assert any("evaluating epoch 2: 48 steps, 16 episodes over  " + newest in x for x in at_the_end)


@pytest.mark.parametrize(
    ("settings", "frames"),
    [
        ({"steps_per_epoch": 10}, 1000),
        ({"steps_per_epoch": 2400}, 1200),
        ({"episodes_per_epoch": 1, "frame_cap": 5}, 2000),
        ({"steps_per_epoch": 10, "test_frame_cap": 1500}, 1500),
    ],
)
def test_an_endless_episode_is_truncated_in_proportion_to_the_epoch(capsys, settings, frames):
    class Still(glueq.Agent):
        start = step = lambda *_: 0

    settings = settings | {"epochs": 1, "test_length": 1000}
    run = train_in_process(env=Treadmill, agent=Still, quiet=False, **settings)
    (result,) = run.results
    assert (result["reward_per_epoch"], result["capped_episodes"]) == (frames, 1)
    assert "(1 episode, 1 truncated by --test-frame-cap)" in capsys.readouterr().out


def test_an_evaluation_on_the_cliff_costs_at_most_four_epochs_of_steps():
    steps = []

    class Counted(gymnasium.Wrapper):
        def step(self, action):
            steps.append(action)
            return super().step(action)

    run = train_in_process(env="CliffWalking-v1", wrapper=Counted, max_steps=8)
    (result,), settings = run.results, run.settings
    assert result["capped_episodes"] == result["num_episodes"] == settings["test_envs"]
    assert len(steps) == 8 + 4 * settings["steps_per_epoch"]


def test_an_environments_own_time_limit_is_played_to_its_end():
    limited = gymnasium.wrappers.TimeLimit(Treadmill(), 1100)
    (result,) = train_in_process(env=limited, agent="random", epochs=1, steps_per_epoch=10).results
    assert (result["reward_per_epoch"], result["capped_episodes"]) == (1100, 0)
