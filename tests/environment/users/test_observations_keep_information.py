"""Two observations that differ reach the network different, whatever their space."""

import shutil

import numpy as np
import pytest
from awkward_environments import Filled, Mixed
from gymnasium import spaces
from hypothesis import example, given, settings, strategies

import glueq

from plugin_support import train
from support import ROOT

LEARNING = {"steps_per_epoch": 300, "test_length": 40, "batch_size": 16, "n_step": 1}
LEARNING |= {"update_frequency": 4, "average_steps": 0, "phi_length": 1, "learning_rate": 2e-3}

_sides = strategies.integers(5, 140)
_shapes = strategies.one_of(
    strategies.tuples(strategies.integers(1, 300), strategies.integers(1, 40)),  # tables
    strategies.tuples(_sides, _sides),
    strategies.tuples(_sides, _sides, strategies.sampled_from([1, 3, 4])),
    strategies.tuples(strategies.integers(1, 4), _sides, _sides),
    strategies.tuples(strategies.integers(1, 3), _sides, _sides, strategies.sampled_from([1, 3])),
    strategies.tuples(strategies.integers(1, 3), strategies.just(3), _sides, _sides),
    strategies.tuples(*[strategies.integers(257, 700)] * 2, strategies.just(3)),
)
# The type, its bounds, the value of most elements, and that of one.
_contents = strategies.sampled_from(
    [
        ("uint8", 0, 255, 0, 1),
        ("uint8", 0, 255, 200, 190),
        ("int8", 0, 1, 1, 0),
        ("int64", 0, 6, 3, 4),
        ("float32", 0, 1, 0.1005, 0.1015),
        ("float32", 0, 255, 0.1, 0.4),
        ("float64", 0, 1, 1.5, 2.5),  # beyond its bounds
    ]
)


def learner_that_saw(space, observations, **more):
    learner = glueq.Learner(
        space, spaces.Discrete(2), normalise_observations=True, max_history=16, layer=["8"], **more
    )
    for observation in observations:
        learner.add(observation, 0, 0.0, observation, True)
    return learner


def tells_apart(learner, batch):
    first, second = learner.q_values(batch)
    return np.abs(first - second).max() > 1e-4


@settings(max_examples=40)
@given(_shapes, _contents, strategies.sampled_from([0, 0.37, 0.5, 1]), strategies.booleans())
@example((13, 15), ("uint8", 0, 255, 0, 255), 1, False)  # past a stride's last whole step
@example((64, 64, 3), ("uint8", 0, 255, 0, 255), 1, False)
@example((1080, 1920, 3), ("uint8", 0, 255, 200, 190), 0.37, False)
def test_one_element_is_enough(shape, content, place, is_nested):
    dtype, low, high, usual, odd = content
    pair = np.full((2, *shape), usual, dtype)
    pair[1].flat[int(place * (pair[1].size - 1))] = odd
    space, observations, batch = spaces.Box(low, high, shape, dtype), list(pair), pair
    if is_nested:
        space = spaces.Dict(view=space, mode=spaces.Discrete(2))
        observations = [{"view": each, "mode": 1} for each in pair]
        batch = {"view": pair, "mode": [1, 1]}
    assert tells_apart(learner_that_saw(space, observations), batch)


@pytest.mark.parametrize(
    ("dtype", "level", "gap"),
    [
        ("float32", 0, 1e-20),
        ("float32", -1e30, 1e26),
        ("float64", 1.7e9, 1e-3),
        ("float64", 1, 1e-10),
        ("int64", 2**40, 1),
    ],
)
def test_numbers_in_any_range(dtype, level, gap):
    pair = np.array([[level], [level + gap]], dtype)
    bound = 2**62 if dtype == "int64" else np.inf
    assert tells_apart(learner_that_saw(spaces.Box(-bound, bound, (1,), dtype), pair), pair)


@pytest.mark.parametrize("shape", [(48, 48, 3), (3, 48, 48)], ids=["colours", "three frames"])
def test_planes_of_one_brightness_in_grey(shape):
    pair = np.zeros((2, 48, 48, 3), np.uint8)
    pair[0, ..., 0], pair[1, ..., 1] = 255, 130
    pair = pair if shape[0] == 48 else pair.transpose(0, 3, 1, 2)
    space = spaces.Box(0, 255, shape, np.uint8)
    assert tells_apart(learner_that_saw(space, pair), pair)
    assert not tells_apart(learner_that_saw(space, pair, keep_colour=False), pair)


@pytest.mark.parametrize(
    ("space", "level", "gap"),
    [
        (spaces.Box(0, 1, (6, 6), np.float32), 0.1005, 0.001),
        (spaces.Box(0, 255, (12, 12, 1), np.float32), 0.1, 0.3),
        (spaces.Box(0, np.inf, (1,), np.float64), 1.7e9, 1),
    ],
    ids=["prices", "dim frames", "a clock"],
)
def test_a_small_difference_is_learnt(space, level, gap):
    run = glueq.Run(train(lambda: Filled(space, level, gap), **LEARNING))
    assert run.results[-1]["reward_per_epoch"] == 1
    policy, env = glueq.load_policy(run), Filled(space, level, gap)
    assert [policy.act(env.show(side)) for side in (0, 1)] == [0, 1]


def test_a_processor_with_bf16_does_not_round_floats_either(monkeypatch):
    monkeypatch.setattr("glueq.agent.compute.has_bf16", lambda _: True)
    learner = glueq.Learner(spaces.Box(0, 1, (84, 84, 3)), spaces.Discrete(2), max_history=16)
    pair = np.full((2, 84, 84, 3), 0.5, np.float32)
    pair[1, :40] += 5e-4  # less than half of bf16's step
    first, second = learner.q_values(pair)
    assert (first != second).all()


def test_a_run_of_version_1_goes_on_under_its_own_preprocessing():
    """The values are those of 0.1.0: its stored run, and an unbroken one of two epochs."""
    shutil.unpack_archive(ROOT / "tests/data/formats/images-v1.tar.xz", filter="data")
    batch = {
        name: np.array([Mixed().show(side)[name] for side in (0, 1)])
        for name in Mixed.observation_space
    }
    stored = [[0.005172036, 0], [-0.036203817, 0]]
    np.testing.assert_allclose(glueq.load_network("run").q_values(batch), stored, 1e-4)
    glueq.train(resume="run", env=Mixed, epochs=2, quiet=True)
    later = [[0.031154748, -0.065985367], [-0.093464918, 0.197956353]]
    np.testing.assert_allclose(glueq.load_network("run").q_values(batch), later, 1e-4)
