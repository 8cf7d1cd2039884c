"""Every kind of observation and action trains, and comes back as a policy."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.toy_text import TaxiEnv

import glueq
from glueq.agent.networks.preprocessing import Preprocessor
from glueq.storage.network_file import read_network

from plugin_support import ONE_COPY, evaluate, train
from support import logged, read_csv
from user_environments import Masked, Sampled, Walk, spec

BRIEF = {"steps_per_epoch": 10, "replay_start_size": 5, "update_frequency": 4, "batch_size": 2}


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def trained_on(observations=Walk.observation_space, actions=Walk.action_space, **settings):
    def make():
        return Sampled(copy.deepcopy(observations), actions)

    return train(make, **BRIEF | ONE_COPY | settings)


def branches(run):
    stored = pickle.loads((run / "network_best.pkl").read_bytes())
    return [(each["kind"], *each["frame_shape"]) for each in stored["architecture"]["branches"]]


OBSERVATIONS = {
    "colour": (pixels(210, 160, 3), [("picture", 76, 84, 3)]),
    "channels first": (pixels(3, 64, 48), [("picture", 66, 50, 3)]),
    "grey with an axis": (pixels(100, 90, 1), [("picture", 100, 92)]),
    "stacked": (pixels(2, 84, 84), [("picture", 84, 84, 2)]),
    "stacked colour": (pixels(4, 64, 64, 3), [("picture", 68, 68, 12)]),
    "float": (spaces.Box(0, 1, (3, 40, 40), np.float64), [("picture", 42, 42, 3)]),
    "planes of flags": (spaces.MultiBinary((40, 40, 3)), [("picture", 42, 42, 3)]),
    "table": (spaces.Box(0, 1, (50, 6), np.float32), [("vector", 300)]),
    "small grid": (pixels(7, 7, 3), [("picture", 7, 7, 3)]),
    "middling grid": (spaces.Box(0, 1, (13, 20), np.bool_), [("picture", 14, 20)]),
    "matrix": (spaces.Box(-np.inf, np.inf, (6, 5), np.float64), [("vector", 30)]),
    "scalar": (spaces.Box(-1, 1, (), np.float32), [("vector", 1)]),
    "integers": (spaces.Box(-5, 500, (3,), np.int16), [("vector", 3)]),
    "discrete": (spaces.Discrete(5, start=-2), [("one_hot", 1)]),
    "multi-discrete": (spaces.MultiDiscrete([[2, 3], [4, 5]]), [("one_hot", 4)]),
    "binary": (spaces.MultiBinary(6), [("vector", 6)]),
    "tuple": (spaces.Tuple([spaces.Discrete(3), pixels(8)]), [("one_hot", 1), ("vector", 8)]),
    "nested": (
        spaces.Dict(camera=pixels(9, 9), arm=spaces.Tuple([spaces.Dict(on=spaces.Discrete(2))])),
        [("picture", 9, 9), ("one_hot", 1)],
    ),
}


@pytest.mark.parametrize(("space", "expected"), OBSERVATIONS.values(), ids=OBSERVATIONS)
def test_observations(space, expected):
    run = trained_on(space)
    assert branches(run) == expected
    assert any(row["mean_loss"] for row in read_csv(run / "learning.csv"))
    policy = glueq.load_policy(run)
    assert all(policy.act(space.sample()) in range(3) for _ in range(2))


def test_a_picture_gives_the_same_frame_in_any_channel_order_and_type():
    picture = np.random.default_rng(0).integers(256, size=(10, 12, 3), dtype=np.uint8)
    for space, value in [
        (pixels(10, 12, 3), picture),
        (pixels(3, 10, 12), picture.transpose(2, 0, 1)),
        (pixels(1, 3, 10, 12), picture.transpose(2, 0, 1)[np.newaxis]),
        (spaces.Box(0, 255, (10, 12, 3)), picture.astype(np.float32)),
    ]:
        stored = read_network(trained_on(space))
        frames = Preprocessor(stored.task.observations, stored.architecture)(
            {"": value[np.newaxis]}
        )
        assert (frames[""][0] == picture).all()


ACTIONS = {
    "from -1": (spaces.Discrete(3, start=-1), 3),
    "multi-discrete": (spaces.MultiDiscrete([2, 3], start=[5, -1]), 6),
    "small integers": (spaces.MultiDiscrete([2, 3], dtype=np.int8), 6),
    "binary": (spaces.MultiBinary(2), 4),
    "dictionary": (spaces.Dict(turn=spaces.Discrete(3), go=spaces.MultiBinary(1)), 6),
    "tuple": (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2, start=7)]), 4),
}


@pytest.mark.parametrize(("space", "count"), ACTIONS.values(), ids=ACTIONS)
def test_actions(space, count):
    run = trained_on(actions=space)  # which raises on an action outside the space
    assert glueq.load_network(run).q_values(np.zeros((1, 2))).shape == (1, count)
    policy = glueq.load_policy(run, test_epsilon=1)
    assert len({repr(policy.act([0, 0])) for _ in range(100)}) == count


@pytest.mark.parametrize("name", ["Masked", "MaskMethod"])
def test_a_mask_binds_exploration_tests_and_eval(name):
    run = train(spec(name), steps_per_epoch=100, epsilon_decay=50, test_length=40, test_epsilon=0.3)
    for epsilon in (0, 1):
        assert evaluate(run, f"--test-epsilon={epsilon}", episodes=10)["lengths"] == [9] * 10


def test_without_its_mask_that_environment_would_raise():
    class Unmasked(Masked):
        def info(self):
            return {}

    with pytest.raises(Exception, match="an illegal action"):
        train(Unmasked)


def test_a_mask_for_each_element_of_a_multi_discrete_action():
    taken = set()

    class Partly(Sampled):
        def action_masks(self):
            return [1, 0], [0, 1, 1]

        def step(self, action):
            taken.add(tuple(action))
            return super().step(action)

    train(lambda: Partly(actions=spaces.MultiDiscrete([2, 3])))
    assert taken == {(0, 1), (0, 2)}


def test_taxi_never_takes_an_illegal_action():
    checked = []

    class Strict(gymnasium.Wrapper):
        def step(self, action):
            checked.append(self.unwrapped.action_mask(self.unwrapped.s)[action])
            return super().step(action)

    run = train(
        "Taxi",
        wrapper=Strict,
        env_arg="max_episode_steps=40",
        steps_per_epoch=300,
        epsilon_decay=150,
        test_length=1,
    )
    taxi = Strict(gymnasium.wrappers.TimeLimit(TaxiEnv(), 40))
    for epsilon in (0, 0.5):
        policy = glueq.load_policy(run, test_epsilon=epsilon, waive_wrappers=True)
        observation, info = taxi.reset(seed=0)
        for _ in range(40):
            observation, *_, info = taxi.step(policy.act(observation, info["action_mask"]))
    assert len(checked) > 400
    assert all(checked)


def test_a_policy_refuses_what_its_network_cannot_read():
    discrete = glueq.load_policy(trained_on(spaces.Discrete(3)))
    vector = glueq.load_policy(trained_on())
    for policy, arguments, expected in [
        (discrete, [3], "outside the observation space"),
        (discrete, [0.5], "one of 3"),
        (vector, [[0, 0, 0]], "shape"),
        (vector, [[0, np.nan]], "NaN"),
        (vector, [[0, 0], [0, 0, 0]], "allows no action"),
    ]:
        with pytest.raises(ValueError, match=expected):
            policy.act(*arguments)


def test_numbers_in_info_are_logged_and_their_names_stay_text():
    class Informative(Walk):
        def step(self, action):
            *rest, _ = super().step(action)
            info = {"time": self.time, "=1+1": np.True_, "arm": {"load": np.array(0.5)}}
            return *rest, info | {"text": "no", "list": [1, 2], "never": np.nan, "huge": 2**2000}

    rows = read_csv(train(Informative, test_length=1) / "info.csv")
    assert {row["phase"] for row in rows} == {"train", "test"}
    assert {(row["name"], row["mean"], row["last"]) for row in rows} == {
        ("time", "5", "9"),
        ("'=1+1", "1", "1"),
        ("arm/load", "0.5", "0.5"),
    }


def test_numbers_in_info_beyond_the_limit_are_announced():
    class Talkative(Walk):
        def step(self, action):
            return *super().step(action)[:4], {f"sensor{n}": n for n in range(129)}

    with logged() as messages:
        run = train(Talkative)
    assert len({row["name"] for row in read_csv(run / "info.csv")}) == 128
    assert sum("more than 128 numbers" in each for each in messages) == 1
