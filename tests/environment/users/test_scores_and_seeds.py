"""A score is what the environment pays, and a seed fixes even the global generators."""

import random

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import NormalizeReward

import glueq
from glueq.common.global_generators import GlobalGenerators

from plugin_support import ONE_COPY, column, evaluate, train
from support import outcome, read_csv
from user_environments import GlobalGenerator, Plus100, Walk, spec


def wrapped_returns(run, phase):
    rows = read_csv(run / "info.csv")
    assert {row["name"] for row in rows} == {"wrapped_return"}
    return [float(row["last"]) for row in rows if row["phase"] == phase]


@pytest.mark.parametrize(
    "code",
    [
        {"env": "CartPole-v1", "wrapper": ["gymnasium.wrappers:NormalizeReward"]},
        {"env": "CartPole-v1", "wrapper": [spec("Doubled")], "transport": "zeromq"},
        {"env": lambda: NormalizeReward(gymnasium.make("CartPole-v1"))},
    ],
    ids=["normalised", "in a process", "built in"],
)
def test_a_score_on_cartpole_is_the_episodes_length_behind_any_wrapper(code):
    run = train(**code, steps_per_epoch=100, test_length=5)
    assert column(run, "score") == column(run, "length") != wrapped_returns(run, "train")
    assert column(run, "total_reward", "results.csv")[0].is_integer()
    if "wrapper" in code:
        played = evaluate(run)
        assert played["scores"] == played["lengths"]


def test_the_wrapped_return_is_logged_and_the_best_network_is_not_chosen_by_it():
    class Inverted(gymnasium.RewardWrapper):
        def reward(self, reward):
            return -reward

    run = train(Walk, wrapper=Inverted, epochs=4, test_length=5, test_epsilon=1, frame_skip=2)
    assert wrapped_returns(run, "train") == pytest.approx([-x for x in column(run, "score")])
    scores = column(run, "reward_per_epoch", "results.csv")
    assert max(scores) < 0
    networks = outcome(run)
    assert networks["network_best.pkl"] == networks[f"network_file_{np.argmax(scores) + 1}.pkl"]


def test_a_wrapper_that_steps_twice_is_paid_for_both_steps():
    class Twice(gymnasium.Wrapper):
        def step(self, action):
            assert self.env.length == 8  # nothing has come between it and its environment
            self.env.step(action)
            return self.env.step(action)

    class Waged(Walk):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, 1, *rest

    assert set(column(train(lambda: Waged(8), wrapper=Twice), "score")) == {8}


def test_where_the_environment_pays_no_single_number_the_wrappers_reward_is_the_score():
    class TwoObjectives(Walk):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, np.array([1.0, 2.0]), *rest

    run = train(TwoObjectives, wrapper=lambda env: gymnasium.wrappers.TransformReward(env, sum))
    assert set(column(run, "score")) == {27}


def test_the_scores_of_a_resumed_run_are_an_unbroken_ones():
    code = {"env": spec("SavedWalk"), "wrapper": [NormalizeReward, Plus100]}
    run = train(**code)
    glueq.train(resume=run, epochs=2, quiet=True, **code)
    assert outcome(run) == outcome(train(epochs=2, **code))


@pytest.mark.parametrize("name", ["GlobalGenerator", "TorchGenerator"])
def test_a_seed_fixes_a_run_that_draws_from_the_global_generators(name):
    def callers_state():
        return np.random.get_state()[1].tobytes(), random.getstate(), torch.get_rng_state().tolist()

    random.random()
    env, before = spec(name), callers_state()
    whole = outcome(train(env, epochs=2, test_length=5))
    assert callers_state() == before
    np.random.random(), random.random(), torch.rand(())

    halted = train(env, test_length=5)
    glueq.train(resume=halted, epochs=2, quiet=True, transport="in-process")
    assert outcome(halted) == whole
    assert outcome(train(env, epochs=2))["learning.csv"] == whole["learning.csv"]  # unevaluated
    assert outcome(train(env, epochs=2, seed=9))["learning.csv"] != whole["learning.csv"]
    assert len({row["score"] for row in whole["learning.csv"]}) == len(whole["learning.csv"])
    if name == "GlobalGenerator":
        apart = train(env, epochs=2, test_length=5, transport="zeromq", env_processes=2)
        assert outcome(apart) == whole


def test_an_environment_that_seeds_pythons_generator_gets_the_numbers_that_it_would_alone():
    drawn = []

    class Fixed(Walk):
        def reset(self, **keywords):
            random.seed(7)
            drawn.append([])
            self.drawn = drawn[-1]
            return super().reset(**keywords)

        def draw(self):
            self.drawn += [random.gauss(0, 1), *(random.getrandbits(32) for _ in range(155))]
            return 0.0

    train(Fixed)
    alone = random.Random(7)
    expected = [
        [alone.gauss(0, 1), *(alone.getrandbits(32) for _ in range(155))] for _ in range(10)
    ]
    assert drawn[0] == drawn[1] == [number for step in expected for number in step]


def test_a_set_of_global_generators_holds_pythons_documented_state():
    first, second = GlobalGenerators.seeded(3), GlobalGenerators.seeded(4)
    alone = random.Random(3)
    for _ in range(301):  # past the end of the generator's 624 words, and up to a spare normal
        with first.in_force():
            assert random.gauss(0, 1) == alone.gauss(0, 1)
        with second.in_force():
            random.random()
    assert first.get_state()[1] == alone.getstate()
    second.set_state(first.get_state())
    with second.in_force():
        assert random.getstate() == alone.getstate()


def test_the_global_generators_are_saved_beside_an_environments_own_state(monkeypatch):
    monkeypatch.setattr("glueq.environment.state.MAX_CHECKED_STEPS", 2)  # so nothing is replayed

    class Saved(GlobalGenerator):
        def get_state(self):
            return self.position, self.time

        def set_state(self, state):
            self.position, self.time = state

    run = train(Saved)
    glueq.train(resume=run, env=Saved, epochs=2, quiet=True)
    assert outcome(run) == outcome(train(Saved, epochs=2))


def test_a_seed_fixes_a_users_agent_that_draws_from_the_global_generators():
    class Dice(glueq.Agent):
        def __init__(self):
            self.bias = np.random.randint(3)

        def start(self, observation):
            return (self.bias + np.random.randint(2) + random.randrange(2)) % 3

        def step(self, reward, observation):
            return self.start(observation)

        def get_state(self):
            return None

        def set_state(self, state):
            pass

    code = {"env": GlobalGenerator, "agent": Dice}
    run = train(**code, **ONE_COPY)
    glueq.train(resume=run, epochs=2, quiet=True, **code)
    assert outcome(run) == outcome(train(epochs=2, **code, **ONE_COPY))
