import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from other_tasks import Errands, Vetoes
from torch.distributions import Categorical, Normal

import glueq
from glueq.agent.ppo import losses
from glueq.agent.ppo.policy import Distribution
from glueq.common.errors import DivergedError
from glueq.glue.gymnasium_spaces import to_gymnasium
from glueq.glue.spaces import Box, Dict, Discrete, MultiDiscrete, NumberedActions, from_row, row_of
from glueq.storage.action_layout import ActionLayout

from support import train_in_process

CPU = torch.device("cpu")
MIXED = Dict(
    {
        "turn": Box((2,), "float32", (-1.0,), (3.0,)),
        "gears": MultiDiscrete((2,), (3, 2), (1, 0)),
        "horn": Discrete(2),
    }
)


def train(**settings):
    return train_in_process(**{"agent": "ppo", "threads": 1, "write": "nothing"} | settings)


def test_advantages_by_hand():
    # Copy 0 is cut off and starts again; copy 1 ends. Their records alternate.
    copies = [0, 1, 0, 1, 0, 0, 0]
    starts = [True, True, False, False, False, True, False]
    rewards = [0, 0, 1, 5, 2, 0, 3]
    terminal = [False, False, False, True, False, False, False]
    values = [10, 7, 20, 99, 40, 8, 4]
    estimates = losses.advantages(copies, starts, rewards, terminal, values, 0.5, 0.25)
    second = 2 + 0.5 * 40 - 20
    first = 1 + 0.5 * 20 - 10 + 0.5 * 0.25 * second
    assert estimates == {0: first, 1: 5 - 7, 2: second, 5: 3 + 0.5 * 4 - 8}


def test_the_objective_gains_nothing_beyond_the_clip_but_still_loses():
    ratios = torch.tensor([[1.5], [0.5], [1.5], [0.5]], requires_grad=True)
    objective = losses.clipped_objective(ratios, torch.tensor([2.0, 2, -2, -2]), 0.2)
    objective.mean().backward()
    assert objective.tolist() == pytest.approx([2.4, 1, -3, -1.6])
    assert ratios.grad.ravel().tolist() == [0, 0.5, -0.5, 0]


def test_value_loss_with_and_without_a_clip():
    values, old, targets = torch.tensor([[3.0, -1], [0, 0], [4, 4]])
    assert losses.value_loss(values, old, targets, 0).tolist() == [1, 25]
    assert losses.value_loss(values, old, targets, 1).tolist() == [9, 25]


def test_each_key_has_the_probability_and_entropy_that_torch_gives():
    outputs = torch.randn((5, 9), generator=torch.Generator().manual_seed(0))
    logs, reals = torch.tensor([-1.0, 0.5]), outputs[:, :2] * 2
    choices = torch.tensor([[2, 1, 0], [0, 0, 1], [1, 1, 1], [2, 0, 0], [0, 1, 0]])
    found = Distribution(ActionLayout(MIXED), CPU).evaluate(outputs, logs, choices, reals, None)
    one, two, horn = (Categorical(logits=each) for each in outputs[:, :7].split([3, 2, 2], dim=1))
    turn = Normal(outputs[:, 7:], logs.exp())
    gears = one.log_prob(choices[:, 0]) + two.log_prob(choices[:, 1])
    taken = [gears, horn.log_prob(choices[:, 2]), turn.log_prob(reals).sum(1)]
    entropies = [one.entropy() + two.entropy(), horn.entropy(), turn.entropy().sum(1)]
    torch.testing.assert_close(found, (torch.stack(taken, 1), torch.stack(entropies, 1)))


@pytest.mark.parametrize("mask", [None, [1, 0, 0, 1, 1, 1]])
def test_actions_are_drawn_as_often_as_their_probabilities_say(mask):
    space, draws = MultiDiscrete((2,), (3, 2), (0, 0)), 6000
    distribution = Distribution(ActionLayout(space), CPU)
    outputs = np.tile(np.float32([1, 0, -1, 0.5, 0]), (draws, 1))
    legal = None if mask is None else np.tile(np.array(mask, bool), (draws, 1))
    choices = distribution.choose(outputs, legal, [np.random.default_rng(0)] * draws)
    shares = np.bincount(NumberedActions(space).to_numbers({"": choices}), minlength=6) / draws

    every = torch.tensor(list(itertools.product(range(3), range(2))))
    allowed = None if mask is None else torch.tensor(legal[:6])
    logs, _ = distribution.evaluate(torch.tensor(outputs[:6]), None, every, every[:, :0], allowed)
    np.testing.assert_allclose(shares, logs.exp()[:, 0], atol=0.02)
    assert logs.exp().sum().item() == pytest.approx(1)


@given(
    st.sampled_from(["float16", "float32", "float64", "int8", "int64"]),
    st.lists(
        st.integers(-100, 100) | st.sampled_from([-math.inf, math.inf]), min_size=2, max_size=2
    ),
    st.floats(-1e4, 1e4),
)
def test_any_output_becomes_an_action_inside_its_bounds(dtype, bounds, output):
    low, high = min(*bounds, 100), max(*bounds, -100)
    if dtype == "int8":
        low, high = max(low, -128), min(high, 127)
    box = Box((2,), dtype, (float(low),), (float(high),))
    columns = ActionLayout(box).to_columns(np.zeros((1, 0), int), np.array([[output, 1.0]]))
    assert from_row(box, row_of(columns, 0)) in to_gymnasium(box)
    assert columns[""][0, 1] == high or math.isinf(high - low)


@pytest.mark.parametrize("seed", range(3))
def test_it_balances_the_pole(seed):
    run = train(env="CartPole-v1", seed=seed, steps_per_epoch=3072, test_length=1, target_score=475)
    assert run.results[-1]["reward_per_epoch"] >= 475


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_the_best_path_through_the_small_grid(seed):
    schedule = {"epochs": 1, "steps_per_epoch": 4096, "test_length": 1}
    run = train(env="glueq/GridWorld-2x2-v0", seed=seed, test_policy="final", **schedule)
    assert run.results[-1]["reward_per_epoch"] == pytest.approx(0.9)


def test_it_learns_from_pictures(device):
    schedule = {"steps_per_epoch": 2048, "epochs": 12, "test_length": 700, "target_score": 0.9}
    run = train(env="glueq/Catch-v0", device=device, **schedule)
    assert run.results[-1]["reward_per_epoch"] >= 0.9


def test_it_learns_every_part_of_a_dictionary_action_from_a_dictionary_observation():
    schedule = {"steps_per_epoch": 1024, "epochs": 10, "test_length": 100, "target_score": 2.85}
    run = train(env=Errands, rollout_steps=256, rollout_passes=4, test_policy="final", **schedule)
    assert run.results[-1]["reward_per_epoch"] >= 2.85


def test_it_never_takes_a_masked_action():
    schedule = {"steps_per_epoch": 1024, "epochs": 1, "test_length": 50}
    run = train(env=Vetoes, rollout_steps=128, test_epsilon=0.2, **schedule)
    assert run.results[0]["reward_per_epoch"] > 0.7
    mask = np.array([0, 0, 0, 0, 1, 0], bool)
    assert glueq.load_policy(run).act(0, mask).tolist() == [2, 0]


def test_huge_rewards_leave_everything_finite_and_in_bounds():
    """The environment itself raises on an action outside its space."""
    run = train(
        env="glueq/Random-v0",
        env_arg=["example=dictionary", "end_probability=0.002"],
        **{"epochs": 1, "steps_per_epoch": 5000, "test_length": 0, "write": "all"},
    )
    metrics = run.metrics()
    for name in ("loss", "policy_loss", "value_loss", "entropy", "kl_divergence"):
        assert metrics[name].values
        assert np.abs(metrics[name].values).max() < 10


def test_a_loss_that_is_not_finite_stops_the_run():
    with pytest.raises(DivergedError, match="the loss became infinite"):
        train(env="glueq/Random-v0", env_arg=["rewards=1e30"], rewards="raw", rollout_steps=16)
