"""A run stops exactly at its limit, evaluates its last network, and resumes as if it had not."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

import psutil
import pytest
from unruly import Coin

import glueq
from glueq.common.errors import RoleFailedError
from glueq.storage.network_file import read_network

from support import flags, outcome, read_csv, started, train_in_process, wait_until
from toys import Dice

STEPS = 3 * 61
SHORT = {"env": "CartPole-v1", "epochs": 3, "steps_per_epoch": 61, "test_length": 1}
PARALLEL = SHORT | {"num_envs": 5, "test_envs": 2, "test_frame_cap": 9, "frame_cap": 11}
REPLAY = {"replay_start_size": 20, "batch_size": 4, "update_frequency": 4, "max_history": 1000}
AGENTS = {
    "dqn": PARALLEL | REPLAY | {"agent": "dqn", "copy_groups": 2},
    "sarsa": PARALLEL | {"agent": "sarsa", "wrapper": "gymnasium.wrappers:NormalizeObservation"},
    "ppo": PARALLEL | {"agent": "ppo", "rollout_steps": 48, "batch_size": 24},
    "ddpg": PARALLEL | REPLAY | {"agent": "ddpg", "env": "Pendulum-v1", "update_frequency": 16},
    "tabular": PARALLEL | {"agent": "tabular", "env": "FrozenLake-v1", "copy_groups": 3},
    "random": PARALLEL | {"agent": "random", "env": "FrozenLake-v1"},
    "a user's": SHORT | {"agent": Dice},
}
TABLE = {"agent": "tabular", "num_envs": 8, "test_envs": 2, "test_length": 1, "env": Coin}


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr("glueq.agent.replay.buffer.HOLD_OUT_STATES", 16)
    monkeypatch.setattr("glueq.launch.policy_export.export_if_tabular", lambda *_: None)


class StopAt(glueq.Callback):
    def __init__(self, step, by_signal):
        self.step, self.by_signal = step, by_signal

    def on_step(self, progress, step):
        if progress.step == self.step:
            signal.raise_signal(signal.SIGTERM) if self.by_signal else progress.stop()


@pytest.mark.parametrize("name", AGENTS)
def test_stopping_at_any_step_in_any_way_and_resuming_gives_the_unbroken_run(name):
    settings, draw = AGENTS[name], random.Random(name)
    whole = train_in_process(**settings)
    ends = whole.metric("score").steps
    ways = draw.sample(["max_steps", "max_episodes", "callback", "signal"] * 2, 8)
    for way, step in zip(ways, sorted(draw.sample(range(1, STEPS), 8)), strict=True):
        limits, callbacks = {"max_steps": 0, "max_episodes": 0}, []
        if way in limits:
            limits[way] = step if way == "max_steps" else 1 + sum(end < step for end in ends)
        else:
            callbacks = [StopAt(step, by_signal=way == "signal")]
        with contextlib.suppress(SystemExit):
            train_in_process(**settings | limits, callbacks=callbacks, run_dir="r", resume="auto")
    resumed = train_in_process(**settings, max_steps=0, max_episodes=0, run_dir="r", resume="auto")
    assert outcome(resumed) == outcome(whole)


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("episodes", [1, 5, 8, 13])
def test_a_limit_of_episodes_is_not_overshot_by_those_that_end_together(episodes, groups):
    run = train_in_process(**TABLE, max_episodes=episodes, copy_groups=groups)
    assert run.statistics["episodes"] == episodes
    assert read_network(run.path / "network_best.pkl").step == run.statistics["steps"]


def test_a_limit_of_episodes_holds_where_epochs_count_episodes_too():
    run = train_in_process(**TABLE, episodes_per_epoch=10, max_episodes=20)
    assert run.statistics["episodes"] == 20


def test_no_environment_steps_past_a_limit_of_steps():
    steps = []

    class Counted(Coin):
        def step(self, action):
            steps.append(action)
            return super().step(action)

    run = train_in_process(**TABLE | {"env": Counted, "test_length": 0}, max_steps=43)
    assert len(steps) == read_network(run.path / "network_best.pkl").step == 43


@pytest.mark.parametrize(
    ("ending", "rows"),
    [
        ({"max_steps": 93}, [(1, 50), (2, 93)]),
        ({"max_steps": 100}, [(1, 50), (2, 100)]),
        ({"max_episodes": 3}, [(1, 19)]),
        ({"callbacks": StopAt(70, by_signal=False)}, [(1, 50), (2, 74)]),
        ({"epochs": 3, "test_every": 2}, [(2, 100), (3, 150)]),
    ],
)
def test_the_last_network_is_evaluated_and_may_be_the_best(ending, rows):
    class Constant(Coin):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, 1.0, *rest

    run = train_in_process(**TABLE | {"env": Constant, "steps_per_epoch": 50} | ending)
    found = [(row["epoch"], row["step"]) for row in run.results]
    assert found == rows
    assert read_network(run.path / "network_best.pkl").step == rows[-1][1]


def test_a_resume_takes_back_the_best_network_with_the_row_that_chose_it():
    class Fading(Coin):
        prize = 1.0

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, Fading.prize, *rest

    settings = TABLE | {"env": Fading, "steps_per_epoch": 50, "epochs": 2}
    train_in_process(**settings, max_steps=75, run_dir="run")
    Fading.prize = 0.0
    run = train_in_process(resume="run", env=Fading, max_steps=0)
    assert [row["step"] for row in run.results] == [50, 100]
    assert read_network("run/network_best.pkl").step == 50


class Doomed(Coin):
    """It saves itself, so no replay can replace it. TERM ends it, in a step or in a save."""

    steps, dies_in, is_dead = 0, "", False

    def step(self, action):
        Doomed.steps += 1
        if Doomed.steps == 130:
            os.kill(os.getpid(), signal.SIGTERM)
            Doomed.is_dead = True
        if Doomed.is_dead and Doomed.dies_in == "step":
            raise BrokenPipeError
        return super().step(action)

    def get_state(self):
        if Doomed.is_dead:
            raise BrokenPipeError
        return [self.throws, self.side]

    def set_state(self, state):
        self.throws, self.side = state


@pytest.mark.parametrize("steps_per_epoch", [80, 400])
@pytest.mark.parametrize("dies_in", ["step", "get_state"])
def test_the_agent_is_saved_when_term_ends_the_simulator_first(
    monkeypatch, capsys, dies_in, steps_per_epoch
):
    for name, value in {"steps": 0, "dies_in": dies_in, "is_dead": False}.items():
        monkeypatch.setattr(Doomed, name, value)
    settings = TABLE | {"env": Doomed, "steps_per_epoch": steps_per_epoch, "epochs": 2}
    with pytest.raises(RoleFailedError) as failure:
        train_in_process(**settings, run_dir="run")
    assert failure.value.exit_status == 143
    logged = read_csv("run/learning.csv")
    reached = read_network(max(Path("run").glob("network_file_*"))).step
    assert reached > 110

    class First(glueq.Callback):
        def on_training_start(self, progress):
            self.steps = progress.step, progress.metrics()["step"]

    Doomed.is_dead = False
    run = train_in_process(resume="run", env=Doomed, callbacks=(first := First()))
    assert first.steps == (reached, reached)
    assert "so it starts new episodes" in capsys.readouterr().err
    assert read_csv("run/learning.csv")[: len(logged)] == logged
    assert [row["step"] for row in run.results] == [steps_per_epoch, 2 * steps_per_epoch]


@pytest.mark.long
@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="pauses a process")
def test_a_stop_that_takes_over_a_minute_is_waited_for():
    arguments = flags(env="FrozenLake-v1", agent="tabular", steps_per_epoch=10**9, run_dir="run")
    with started("train", *arguments) as launcher:
        wait_until(lambda: Path("run/learning.csv").exists() and glueq.Run("run").metrics())
        children = psutil.Process(launcher.pid).children()
        (agent,) = [each for each in children if "agent" in each.cmdline()]
        agent.suspend()
        launcher.terminate()
        time.sleep(65)
        agent.resume()
        error = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 143
    assert "and saved" in error
