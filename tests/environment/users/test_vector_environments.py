"""A Gymnasium vector environment trains, in either of its automatic reset modes."""

import copy
import functools
import json

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import glueq
from glueq.cli import main
from glueq.common.errors import BadInputError

from plugin_support import write
from support import logged, outcome, read_csv, train_in_process
from toys import Dice

MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]
SCHEDULE = {"epochs": 2, "steps_per_epoch": 101, "test_length": 20}
TABLE = SCHEDULE | {"agent": "tabular", "num_envs": 4, "test_envs": 3}


class Ladder(gymnasium.Env):
    """Shows its rung, and pays that. An episode ends on rung 2 to 5; the odd ones are truncated.

    The rung's parity is the only legal action.
    """

    observation_space = gymnasium.spaces.Discrete(6)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rung, self.top = 0, int(self.np_random.integers(2, 6))
        return 0, {"action_mask": np.array([1, 0], np.int8)}

    def step(self, action):
        assert action == self.rung % 2
        self.rung += 1
        ends, mask = self.rung == self.top, np.eye(2, dtype=np.int8)[self.rung % 2]
        info = {"action_mask": mask, "rung": self.rung}
        is_odd = bool(self.top % 2)
        return self.rung, float(self.rung), ends and not is_odd, ends and is_odd, info


class Ladders(SyncVectorEnv):
    def __init__(self, num_envs, mode=AutoresetMode.NEXT_STEP):
        super().__init__([Ladder] * num_envs, autoreset_mode=mode)


class SavedLadders(Ladders):
    def get_state(self):
        each = [[env.rung, env.top, env.np_random] for env in self.envs]
        return copy.deepcopy([each, self._autoreset_envs])

    def set_state(self, state):
        each, self._autoreset_envs = state
        for env, saved in zip(self.envs, each, strict=True):
            env.rung, env.top, env.np_random = saved


def ladders(mode, kind=Ladders):
    return functools.partial(kind, mode=mode)


@pytest.fixture(autouse=True)
def draw_no_figures(monkeypatch):
    monkeypatch.setattr("glueq.launch.policy_export.export_if_tabular", lambda *_: None)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("given", ["function", "groups", "instance"])
def test_every_stored_transition_is_a_step_and_never_a_reset(mode, given):
    class Sampler(glueq.Callback):
        def on_training_end(self, progress):
            self.sample = progress.sample_replay(2000)

    settings = SCHEDULE | {"env": ladders(mode), "num_envs": 4, "test_envs": 3}
    settings |= {"groups": {"copy_groups": 2}, "instance": {"env": Ladders(4, mode)}}.get(given, {})
    run = train_in_process(**settings, rewards="raw", callbacks=(sampler := Sampler()))
    before, actions, rewards, after, terminal = sampler.sample
    assert set(zip(before.tolist(), after.tolist(), strict=True)) == {(n, n + 1) for n in range(5)}
    assert (rewards == after).all()
    assert (actions == before % 2).all()
    assert set(after[terminal].tolist()) == {2, 4}

    assert [row["step"] for row in run.results] == [101, 202]
    assert all(3 <= row["reward_per_epoch"] <= 15 for row in run.results)
    lengths = np.array(run.metric("length").values)
    assert run.metric("score").values == (lengths * (lengths + 1) / 2).tolist()
    rungs = [row for row in read_csv(run.path / "info.csv") if row["phase"] == "train"]
    assert [float(row["last"]) for row in rungs] == lengths.tolist()


@pytest.mark.parametrize("mode", MODES)
def test_a_seed_fixes_the_run_and_evaluations_leave_training_alone(mode):
    first, again, untested, other = (
        outcome(train_in_process(env=ladders(mode), **TABLE | changes))
        for changes in ({}, {}, {"test_length": 0}, {"seed": 5})
    )
    assert first == again
    assert first["network_file_2.pkl"] == untested["network_file_2.pkl"]
    assert first["learning.csv"] != other["learning.csv"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_instance", [False, True])
def test_one_that_saves_itself_stops_at_any_limit_and_resumes_exactly(mode, is_instance):
    def train(**settings):
        env = SavedLadders(4, mode) if is_instance else ladders(mode, SavedLadders)
        return train_in_process(env=env, **TABLE | settings)

    stopping = {"run_dir": "run", "resume": "auto", "max_steps": 0, "max_episodes": 0}
    for name, limit in [("steps", 7), ("episodes", 9), ("steps", 101), ("steps", 103)]:
        assert train(**stopping | {f"max_{name}": limit}).statistics[name] == limit
    assert outcome(train(**stopping)) == outcome(train())


def test_one_that_cannot_save_itself_says_that_a_resume_starts_new_episodes(capsys):
    train_in_process(env=Ladders, **TABLE, max_steps=50, run_dir="run")
    run = train_in_process(env=Ladders, resume="run", max_steps=0)
    assert "so the resumed run starts new episodes" in capsys.readouterr().err
    lengths = np.array(run.metric("length").values)
    assert run.metric("score").values == (lengths * (lengths + 1) / 2).tolist()
    assert run.statistics["steps"] == 202


def test_gymnasiums_own_cartpole_trains_in_processes_and_its_network_plays(capsys):
    code = (
        "import gymnasium\ndef make(num_envs):\n return gymnasium.make_vec('CartPole-v1', num_envs)"
    )
    run = glueq.train(env=f"{write('vectors.py', code)}:make", **SCHEDULE, num_envs=3, quiet=True)
    assert run.metric("score").values == run.metric("length").values
    assert main(["eval", str(run.path), "--episodes=13", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["scores"] == result["lengths"]
    assert len(result["scores"]) == 13


def test_a_users_agent_plays_a_vector_of_one():
    def cartpoles(num_envs):
        return gymnasium.make_vec("CartPole-v1", num_envs)

    run = train_in_process(env=cartpoles, agent=Dice, **SCHEDULE)
    assert sum(run.metric("score").values) == 202


def test_a_function_with_num_envs_may_still_give_one_environment():
    run = train_in_process(env=lambda num_envs=1: Ladder(), **TABLE, frame_cap=2)
    assert set(run.metric("length").values) == {2}


def normalised(num_envs):
    return gymnasium.wrappers.vector.NormalizeReward(Ladders(num_envs))


def each_in(wrapper, mode):
    return lambda num_envs: gymnasium.make_vec("CartPole-v1", num_envs, mode, wrappers=[wrapper])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"env": lambda: Ladders(2)}, "must have a parameter num_envs"),
        ({"env": lambda num_envs: Ladders(2)}, "made 2 environments for num_envs=4"),
        ({"env": ladders(AutoresetMode.DISABLED)}, "autoreset mode"),
        ({"env": normalised}, "NormalizeReward, whose statistics"),
        ({"env": each_in(gymnasium.wrappers.NormalizeReward, "sync")}, "NormalizeReward, whose"),
        ({"env": each_in(gymnasium.wrappers.NormalizeObservation, "async")}, "Observation, whose"),
        ({"env": Ladders(2)}, "--num-envs 4 cannot be.* needs 2"),
        ({"env": Ladders, "frame_skip": 2}, "--frame-skip 2 cannot be"),
        ({"env": Ladders, "frame_cap": 9}, "--frame-cap 9 cannot be"),
        ({"env": Ladders, "wrapper": gymnasium.Wrapper}, "--wrapper and the vector environment"),
    ],
)
def test_what_cannot_work_is_refused_with_the_cause(settings, cause):
    with pytest.raises(BadInputError, match=cause):
        train_in_process(**TABLE | settings)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("count", [128, 129])
def test_each_episode_logs_128_numbers_of_info_and_more_are_announced(mode, count):
    class Talkative(Ladder):
        def step(self, action):
            *rest, info = super().step(action)
            # The names differ between episodes, and the last ones come only with a later step.
            numbers = range(100 if self.rung == 1 else count - 1)
            return *rest, info | {f"sensor{n}of{self.top}": n for n in numbers}

    def make(num_envs):
        return SyncVectorEnv([Talkative] * num_envs, autoreset_mode=mode)

    with logged() as messages:
        run = train_in_process(env=make, num_envs=2, epochs=1, steps_per_epoch=20, test_length=0)
    assert len(read_csv(run.path / "info.csv")) == 128 * len(run.metric("length").values) > 0
    assert sum("more than 128 numbers" in each for each in messages) == count - 128
