"""Each runs on every device present."""

import math

import numpy as np
import pytest
import torch

from glueq.agent.backends import eager
from glueq.agent.batch import Batch, StepInputs
from glueq.agent.compute import Compute
from glueq.agent.config import NetworkSettings, OptimizerSettings
from glueq.agent.dqn.config import DqnSettings
from glueq.agent.dqn.exploration_config import EpsilonDecay
from glueq.agent.dqn.learner import QLearner
from glueq.agent.dqn.losses import q_target, td_loss
from glueq.agent.networks.initialization import initial_weights
from glueq.agent.networks.layouts import plan_architecture
from glueq.agent.networks.network import Network
from glueq.agent.optimizers import Optimizer
from glueq.agent.scales.normalization import Moments, ReturnScale
from glueq.agent.trees import to_tensors
from glueq.common.errors import DivergedError
from glueq.glue.spaces import FRAME_SPACE, Discrete


def make_learner(device, space, network, precision="fp32", **settings):
    architecture = plan_architecture(space, 2, network)
    weights = initial_weights(architecture, network, np.random.default_rng(0))
    module = Network(architecture, weights, Compute(torch.device(device), precision))
    return QLearner(module, DqnSettings.take_from(settings))


def table_learner(device, **settings):
    """A linear network on a one-hot state is a table of Q-values."""
    network = NetworkSettings(network_type="linear", phi_length=1)
    return make_learner(device, Discrete(2), network, update_rule="sgd", **settings)


def table(network):
    return network.get_weights()["output.weight"].T


def transitions(*rows):
    """Rows of (state, action, return, discount, next state)."""
    states, actions, returns, discounts, next_states = map(np.array, zip(*rows, strict=True))
    stacks, next_stacks = ([each.reshape(-1, 1, 1).astype("i4")] for each in (states, next_states))
    return Batch(stacks, actions, returns.astype("f4"), discounts.astype("f4"), next_stacks)


@pytest.mark.parametrize(
    ("error", "clip", "loss", "gradient"),
    [(5.0, 1, 4.5, 1), (-5.0, 1, 4.5, -1), (0.5, 1, 0.125, 0.5), (5.0, 0, 12.5, 5), (5.0, 2, 8, 2)],
)
def test_a_large_error_keeps_a_gradient_of_the_clip_size(device, error, clip, loss, gradient):
    errors = torch.tensor([error], device=device, requires_grad=True)
    losses = td_loss(errors, clip)
    losses.backward()
    assert (losses.item(), errors.grad.item()) == (loss, gradient)


def test_the_target_takes_the_best_legal_action(device):
    def tensor(values):
        return torch.tensor(values, device=device)

    q_next, legal = tensor([[1.0, 9.0, 4.0]] * 2), tensor([[True, False, True]] * 2)
    assert q_target(tensor([1.0, 1.0]), tensor([0.5, 0.0]), q_next, None).tolist() == [5.5, 1]
    assert q_target(tensor([1.0, 1.0]), tensor([0.5, 0.0]), q_next, legal).tolist() == [3, 1]


# For the gradients 2, -2, 4 with ρ = ½ and ε = 1: v is 2, 3, 9.5 and m is 1, -0.5, 1.75.
@pytest.mark.parametrize(
    ("rule", "momentum", "steps"),
    [
        ("sgd", 0, [2, -2, 4]),
        ("sgd", 0.5, [2, -1, 3.5]),
        ("rmsprop", 0, [2 / math.sqrt(3), -2 / math.sqrt(4), 4 / math.sqrt(10.5)]),
        ("rmsprop", 0.5, [2 / 3**0.5, 1 / 3**0.5 - 1, 0.5 / 3**0.5 - 0.5 + 4 / 10.5**0.5]),
        ("deepmind_rmsprop", 0, [2 / math.sqrt(2), -2 / math.sqrt(3.75), 4 / math.sqrt(7.4375)]),
    ],
)
def test_three_steps_of_each_rule_match_the_arithmetic(device, rule, momentum, steps):
    parameter = torch.zeros(1, device=device)
    settings = {
        "update_rule": rule,
        "learning_rate": 0.1,
        "rms_decay": 0.5,
        "rms_epsilon": 1.0,
        "momentum": momentum,
    }
    update_rule, positions = (
        Optimizer(
            [parameter], OptimizerSettings.take_from(settings), Compute(torch.device(device))
        ),
        [],
    )
    for gradient in (2.0, -2.0, 4.0):
        update_rule.step([torch.tensor([gradient], device=device)], 0.1)
        positions.append(parameter.item())
    assert positions == pytest.approx(-0.1 * np.cumsum(steps), rel=1e-5, abs=1e-7)


def gradients(learner, batch):
    tensors = to_tensors(batch, learner.compute.device)
    output = learner.objective(tensors, *learner.views(tensors, StepInputs(0)))
    return learner.optimizer.gradients_of(learner.combine(output.losses, tensors))


def picture_batch():
    random = np.random.default_rng(0)
    stacks, next_stacks = (
        [random.integers(256, size=(4, 3, 84, 84), dtype="u1").swapaxes(0, 1)] for _ in "ab"
    )
    return Batch(stacks, np.array([0, 1, 1]), np.ones(3, "f4"), np.zeros(3, "f4"), next_stacks)


def test_adam_moves_a_convolutional_network_as_its_formula_says(device):
    network = NetworkSettings(network_type="fast")
    learner = make_learner(device, FRAME_SPACE, network, update_rule="adam", learning_rate=0.01)
    parameters, batch = list(learner.network.parameters()), picture_batch()
    expected = [each.detach().contiguous().clone() for each in parameters]
    means, squares = [0] * len(expected), [0] * len(expected)
    for count in (1, 2):
        for i, gradient in enumerate(gradients(learner, batch)):
            means[i] = 0.9 * means[i] + 0.1 * gradient
            squares[i] = 0.999 * squares[i] + 0.001 * gradient**2
            root = (squares[i] / (1 - 0.999**count)).sqrt()
            expected[i] -= 0.01 * means[i] / (1 - 0.9**count) / (root + 1.5e-4)
        eager.train(learner, batch)
    for ours, theirs in zip(parameters, expected, strict=True):
        torch.testing.assert_close(ours.detach(), theirs, atol=1e-5, rtol=1e-4)


def test_bf16_gives_nearly_the_gradients_of_fp32(device):
    network = NetworkSettings(network_type="fast", normalise_observations=True)
    exact, rounded = (
        torch.cat([g.flatten() for g in gradients(learner, picture_batch())])
        for learner in (
            make_learner(device, FRAME_SPACE, network, each) for each in ("fp32", "bf16")
        )
    )
    assert rounded.dtype == torch.float32
    assert not torch.equal(exact, rounded)
    assert torch.cosine_similarity(exact, rounded, dim=0) > 0.98


@pytest.mark.parametrize(("accumulator", "q_value", "loss"), [("sum", 0.4, 5), ("mean", 0.2, 2.5)])
def test_the_batch_accumulator_and_the_logged_root_of_the_loss(device, accumulator, q_value, loss):
    learner = table_learner(device, learning_rate=0.1, clip_delta=0, batch_accumulator=accumulator)
    errors = eager.train(learner, transitions((0, 1, 1, 0, 1), (0, 1, 3, 0, 1))).priorities.cpu()
    assert errors.tolist() == [1, 3]
    np.testing.assert_allclose(table(learner.network), [[0, q_value], [0, 0]], rtol=1e-6)
    assert learner.totals["loss_total"] == pytest.approx(math.sqrt(loss))


@pytest.mark.parametrize(
    ("freeze_interval", "targets"),
    [(11, [0, 0, 2, 2, 4]), (-1, [1, 2, 3, 4, 5]), (1, [0, 1, 2, 3, 4])],
)
def test_the_freeze_interval_counts_steps(device, freeze_interval, targets):
    learner = table_learner(device, learning_rate=1, freeze_interval=freeze_interval)
    seen = []
    for _ in targets:
        eager.train(learner, transitions((0, 0, 100, 0, 0)))  # raises the value by 1
        seen.append(table(learner.target_network)[0, 0])
    assert seen == targets


def test_the_test_network_is_a_plain_mean_at_first_and_then_a_moving_one(device):
    learner = table_learner(device, learning_rate=1, update_frequency=4, average_steps=8)
    seen = []
    for _ in range(4):
        eager.train(learner, transitions((0, 0, 100, 0, 0)))  # raises the value by 1
        seen.append(table(learner.ema_network)[0, 0])
    assert seen == [1, 1.5, 2.25, 3.125]
    assert table(learner.network)[0, 0] == 4


def test_a_nan_loss_leaves_the_weights_alone(device):
    learner = table_learner(device)
    with pytest.raises(DivergedError, match="NaN at update 0"):
        eager.train(learner, transitions((0, 0, math.nan, 0, 0)))
    assert not table(learner.network).any()


def test_epsilon_falls_in_a_line_from_the_start_of_learning():
    falling = EpsilonDecay(epsilon_start=0.9, epsilon_min=0.1, epsilon_decay=100)
    assert [falling.schedule(7)(7 + step) for step in (-5, 0, 50, 100, 999)] == [
        0.9,
        0.9,
        0.5,
        0.1,
        0.1,
    ]
    assert EpsilonDecay(epsilon_start=0.7, epsilon_decay=0).schedule(0)(999) == 0.7


def test_running_moments_equal_those_of_all_the_data():
    data, moments = np.random.default_rng(0).normal(1e6, 3, (50, 2)), Moments((2,))
    for batch in np.split(data, [1, 4, 30]):
        moments.add(batch)
    np.testing.assert_allclose(
        [moments.mean, moments.variance], [data.mean(0), data.var(0)], rtol=1e-4
    )


def test_the_reward_scale_follows_the_size_of_returns():
    scale = ReturnScale(num_envs=1, discount=0.5)
    assert scale.value == 1
    for reward, starts in [(0, True), (0, False), (100, False), (100, False)]:
        scale.observe(0, reward, starts)
    assert scale.value == pytest.approx(math.sqrt((100**2 + 150**2) / 2))
