"""Every loss and target, against numbers worked by hand. A linear network is a table of values."""

import math

import numpy as np
import pytest
import torch

from glueq.agent import optimizers
from glueq.agent.backends import eager
from glueq.agent.batch import Batch, Bounds
from glueq.agent.compute import Compute
from glueq.agent.dqn import losses
from glueq.agent.dqn.config import DqnSettings
from glueq.agent.dqn.learner import QLearner
from glueq.agent.networks.head import atoms_of
from glueq.agent.networks.network import Network
from glueq.agent.parts import Part, UserParts
from glueq.glue.spaces import Discrete
from glueq.storage.architecture import Support

from planned import q_network
from support import ROOT

INF = math.inf


def learner_of(online, target=None, user_loss=None, **settings):
    """The tables are states × outputs. One SGD update moves an entry by minus its gradient."""
    plain = {"network_type": "linear", "phi_length": 1, "update_rule": "sgd", "learning_rate": 1}
    settings = plain | {"clip_delta": 0} | settings
    architecture, weights = q_network(Discrete(len(online)), 2, **settings)
    if "layer" not in settings:
        weights["output.weight"] = np.float32(online).T
    module = Network(architecture, weights, Compute(torch.device("cpu")))
    learner = QLearner(module, DqnSettings.take_from(settings), parts=UserParts(loss=user_loss))
    if target is not None:
        learner.target_network.set_weights({"output.weight": np.float32(target).T})
    return learner


def stacks(*states):
    return [np.int32(states).reshape(-1, 1, 1)]


def q_values(learner, *states):
    return learner.network.forward([torch.tensor(stacks(*states)[0])]).detach().numpy()


def one(state, action, reward, discount, following, **more):
    numbers = np.float32([reward]), np.float32([discount])
    return Batch(stacks(state), np.array([action]), *numbers, stacks(following), **more)


def table(network):
    return network.get_weights()["output.weight"].T


def outcome(learner, transitions):
    """The loss, the priority, and how the table changed."""
    before = table(learner.network)
    learner.moves_target = False
    result = eager.train(learner, transitions)
    return result.loss.item(), result.priorities.item(), table(learner.network) - before


def close(found, expected):
    for each, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(each, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "legal", "error"),
    [
        ({}, None, 1 + 0.5 * 8 - 2),
        ({"double_q": True}, None, 1 + 0.5 * 4 - 2),
        ({"double_q": True}, [False, True], 1 + 0.5 * 8 - 2),
        ({}, [True, False], 1 + 0.5 * 4 - 2),
        ({"freeze_interval": -1}, None, 1 + 0.5 * 7 - 2),
    ],
)
def test_which_network_picks_the_next_action_and_which_values_it(settings, legal, error):
    target = None if "freeze_interval" in settings else [[0, 0], [4, 8]]
    learner = learner_of([[9, 2], [7, 3]], target, **settings)
    batch = one(0, 1, 1, 0.5, 1, legal_next=legal and np.array([legal]), weights=np.float32([0.5]))
    close(outcome(learner, batch), (error**2 / 4, error, [[0, error / 2], [0, 0]]))


def test_dueling_centres_the_advantages_of_each_state_alone():
    learner = learner_of([[5, 1, 3], [0, 10, 20]], dueling=True)
    assert q_values(learner, 0, 1).tolist() == [[4, 6], [-5, 5]]
    close(outcome(learner, one(0, 0, 6, 0, 1)), (2, 2, [[2, 1, -1], [0, 0, 0]]))


def test_quantile_regression_weighs_each_error_by_its_quantiles_level():
    """The levels are ¼ and ¾. The errors are 0.5 and 3 for one, and −0.5 and 2 for the other."""
    quantiles, targets = torch.tensor([[0.0, 1]]), torch.tensor([[0.5, 3]])
    close(losses.quantile_loss(quantiles, targets, 0), [(0.25 * 3.5 + 0.25 * 0.5 + 0.75 * 2) / 2])
    huber = (0.25 * (0.125 + 2.5) + 0.25 * 0.125 + 0.75 * 1.5) / 2
    close(losses.quantile_loss(quantiles, targets, 1), [huber])


@pytest.mark.parametrize(
    ("double", "mean", "moves"), [(False, 4, [0.25, 0.75]), (True, 1.5, [-0.25, 0.25])]
)
def test_qr_dqn_bootstraps_from_the_quantiles_of_the_action_with_the_best_mean(double, mean, moves):
    online, target = [[0, 2, 9, 9], [5, 5, 0, 0]], [[0, 0, 0, 0], [-8, 10, 4, 8]]
    learner = learner_of(online, target, quantiles=2, double_q=double)
    close(q_values(learner, 0), [[1, 9]])
    close(outcome(learner, one(0, 0, 1, 0.5, 1))[1:], (mean - 1, [[*moves, 0, 0], [0] * 4]))


@pytest.mark.parametrize(
    ("legal", "legal_next", "bonus", "value"),
    [
        (None, None, math.log(0.25) / 2, math.log(5) / 2),
        ([True, False], None, 0, math.log(5) / 2),
        (None, [True, False], math.log(0.25) / 2, 0),
    ],
)
def test_munchausen_adds_the_log_policy_and_takes_a_soft_maximum(legal, legal_next, bonus, value):
    """At τ = ½ the policy is (¼, ¾) here and (⅕, ⅘) next. A soft value is τ ln Σ exp(Q/τ)."""
    online, target = np.log([[1, 3], [1, 1]]) / 2, np.log([[1, 1], [1, 4]]) / 2
    learner = learner_of(online, target, munchausen=0.9, munchausen_temperature=0.5)
    masks = {
        "legal": legal and np.array([legal]),
        "legal_next": legal_next and np.array([legal_next]),
    }
    close(outcome(learner, one(0, 0, 1, 0.5, 1, **masks))[1:2], [1 + 0.9 * bonus + 0.5 * value])


def test_munchausens_bonus_is_clipped_and_stays_on_a_terminal_step():
    learner = learner_of([[0, 50], [0, 0]], munchausen=0.9)
    close(outcome(learner, one(0, 0, 1, 0, 1))[1:2], [1 - 0.9])


def test_hl_gauss_gives_each_atom_its_share_of_a_gaussian():
    within_1, within_3 = math.erf(1 / 2**0.5), math.erf(3 / 2**0.5)
    side = (within_3 - within_1) / 2
    found = losses.gaussian_target(torch.tensor([0.0, 1, 1e30]), Support(3, -1, 1), 0.5)
    close(found[0], np.array([side, within_1, side]) / within_3)
    close(found[2], found[1])


@pytest.mark.parametrize("spacing", ["even", "sinh"])
def test_a_categorical_target_keeps_the_returns_mean(spacing):
    """A bias of a hundredth in each target would act as a discount that much higher."""
    support, returns = Support(45, -100, 100, spacing), torch.linspace(-40, 40, 801)
    atoms = atoms_of(support)
    spread = losses.gaussian_target(returns, support, 0.75)
    split = losses.categorical_target(returns, 0 * returns, spread, atoms)
    for probabilities in (spread, split):
        np.testing.assert_allclose(probabilities @ atoms, returns, rtol=1e-4, atol=1e-3)


def test_hl_gauss_bootstraps_from_the_mean_alone():
    online, target = np.zeros((2, 6)), np.log([[1] * 6, [2, 1, 1, 1, 1, 2]])
    learner = learner_of(online, target, atoms=3, value_min=-1, value_max=1, hl_gauss=0.5)
    wanted = losses.gaussian_target(torch.tensor([0.5 + 0.5 * 0.25]), Support(3, -1, 1), 0.5)[0]
    moves = [[0, 0, 0, *(wanted - 1 / 3)], [0] * 6]
    close(outcome(learner, one(0, 1, 0.5, 0.5, 1))[1:], (0.625, moves))


def test_each_moved_atom_is_split_between_its_neighbours():
    returns, discounts = torch.tensor([[0.25, 1, -9, 0.4, 0], [0.5, 1, 1, 0, 1]])
    chances, atoms = torch.tensor([[0.2, 0.3, 0.5]] * 5), torch.tensor([-1.0, 0, 1])
    expected = [
        [0.05, 0.15 + 0.225 + 0.125, 0.075 + 0.375],  # to -0.25, 0.25 and 0.75
        [0, 0.2, 0.8],
        [1, 0, 0],
        [0, 0.6, 0.4],
        [0.2, 0.3, 0.5],
    ]
    close(losses.categorical_target(returns, discounts, chances, atoms), expected)


@pytest.mark.parametrize(("double", "high"), [(False, 0.4), (True, 0.125)])
def test_c51_moves_the_taken_actions_logits_to_the_projected_target(double, high):
    """The atoms are 0 and 1, so a discount of a half leaves half the next state's upper chance."""
    online = np.log([[0.9, 0.1, 0.5, 0.5], [0.1, 0.9, 0.9, 0.1]])
    target = np.log([[0.5, 0.5, 0.5, 0.5], [0.75, 0.25, 0.2, 0.8]])
    learner = learner_of(online, target, atoms=2, value_min=0, value_max=1, double_q=double)
    close(q_values(learner, 0), [[0.1, 0.5]])
    divergence = high * math.log(2 * high) + (1 - high) * math.log(2 * (1 - high))
    change = [[0, 0, 0.5 - high, high - 0.5], [0] * 4]
    close(outcome(learner, one(0, 1, 0, 0.5, 1)), (divergence, divergence, change))


def test_munchausen_adds_the_clipped_log_policy_and_takes_the_soft_value():
    """At temperature ½, these values are the policy (¼, ¾) and the soft value ½ ln 8."""
    target = np.log([[1, 3], [2, 6]]) / 2
    for floor, bonus in ((-1, 0.9 * math.log(0.25) / 2), (-0.1, -0.09)):
        arguments = ["temperature=0.5", f"floor={floor}"]
        loss = Part.load("loss", f"{ROOT}/examples/munchausen.py:loss", arguments)
        learner = learner_of([[1, 0], [0, 0]], target, loss)
        error = 1 + bonus + 0.5 * math.log(8) / 2 - 1
        close(
            outcome(learner, one(0, 0, 1, 0.5, 1)), (error**2 / 2, abs(error), [[error, 0], [0, 0]])
        )
        assert learner.totals["total:bonus"] == pytest.approx(bonus)


def test_the_blend_goes_by_the_bounds_that_are_broken_by_a_margin():
    lower = torch.tensor([-INF, 0.05, 2, -INF, 4])
    upper = torch.tensor([INF, -0.05, INF, -3, -2])
    blend = losses.blended_target(torch.zeros(5), torch.full((5,), 10.0), lower, upper, 0.75)
    close(blend, [10, 10, 7.5 + 0.5, 7.5 - 0.75, 7.5 + 0.25])


def tightened(episode_return=-INF, discount=0.5):
    """Q is 4, and the usual target 3. The later bound is 1.5 + 20/4; the earlier (2 - 1)/0.5."""
    numbers = {
        "episode_returns": [episode_return],
        "later_returns": [1.5],
        "later_discounts": [0.25],
        "earlier_returns": [1, -50],
        "earlier_discounts": [0.5, 0],
    }
    arrays = {name: np.float32([each]) for name, each in numbers.items()}
    later, earlier = ([each[0][None]] for each in (stacks(2), stacks(3, 1)))
    arrays |= {"earlier_actions": np.array([[1, 0]]), "later_states": later}
    return one(0, 0, 1, discount, 1, bounds=Bounds(earlier_states=earlier, **arrays))


@pytest.mark.parametrize(
    ("settings", "batch", "loss", "change", "earlier_change"),
    [
        ({"tightening": "penalty"}, tightened(), (1 + 4 * 2.5**2 + 4 * 2**2) / 2, -1 + 10 - 8, 0),
        ({"tightening": "penalty"}, tightened(9), (1 + 4 * 5**2 + 4 * 2**2) / 2, -1 + 20 - 8, 0),
        ({"tightening": "penalty", "clip_delta": 1}, tightened(), 0.5 + 4 * 2 + 4 * 1.5, -1, 0),
        # The online network picks the later action whose target value is 12, not 20.
        ({"tightening": "penalty", "double_q": True}, tightened(), (1 + 1 + 16) / 2, -1 + 2 - 8, 0),
        # 0.8 × 3 + 0.2 × (6.5 + 2)/2 is 3.25.
        ({"tightening": "blend"}, tightened(), 0.75**2 / 2, -0.75, 0),
        ({"tightening": "blend"}, tightened(discount=0), 3**2 / 2, -3, 0),
        # With the upper bound ignored, 0.5 × 3 + 0.5 × 6.5 is 4.75.
        (
            {
                "tightening": "blend",
                "tightening_late": True,
                "tightening_weight": "linear(.5, 0, 9)",
            },
            *(tightened(), 0.75**2 / 2, 0.75, 0),
        ),
        # The earlier step's value, 1, goes to 1 + 0.5 × 4.
        (
            {"tightening": "blend", "tightening_earlier": True},
            tightened(),
            0.75**2 / 2 + 2,
            -0.75,
            2,
        ),
    ],
)
def test_optimality_tightening(settings, batch, loss, change, earlier_change):
    online, target = [[4, 0], [0, 1], [1, 0], [0, 1]], [[0, 0], [2, 4], [12, 20], [7, 2]]
    found, _, moved = outcome(learner_of(online, target, **settings), batch)
    close((found, moved), (loss, [[change, 0], [0, 0], [0, 0], [0, earlier_change]]))


def test_elements_are_clipped_first_and_then_the_norm_of_them_all():
    for limits, expected in (
        ({"value": 4}, [3, -4, 0]),
        ({"norm": 1, "value": 4}, [0.6, -0.8, 0]),
        ({"norm": 100}, [3, -12, 0]),
    ):
        tensors = [torch.tensor([3.0]), torch.tensor([-12.0, 0])]
        optimizers.clip(tensors, **limits)
        close(torch.cat(tensors), expected)


def test_a_layers_own_penalties_replace_the_common_ones():
    learner = learner_of([0, 0], layer=["3 l1=0.01 l2=0", "3"], l1=0.02, l2=0.5, noisy=0.5)
    before = learner.network.get_weights()
    eager.train(learner, one(0, 0, 0, 0, 0, weights=np.float32([0])))
    for name, after in learner.network.get_weights().items():
        l1, l2 = (0, 0) if "noise" in name else (0.01, 0) if "dense1" in name else (0.02, 0.5)
        close([after], [before[name] - l1 * np.sign(before[name]) - l2 * before[name]])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"target_tau": 0.5}, [0.5, 1.25, 2.125, 3.0625, 4.03125]),
        ({"freeze_episodes": 3}, [0, 0, 2, 2, 4]),  # before the updates at 0, 4 and 6 episodes
        ({"freeze_interval": 30, "update_episodes": 1}, [0, 0, 0, 3, 3]),
        ({"freeze_interval": 4, "update_frequency": 4, "updates_per_training": 2}, [0, 0, 2, 2, 4]),
    ],
)
def test_when_the_target_follows(settings, expected):
    """The online value is 1 after the first update, 2 after the second, and so on."""
    learner, seen = learner_of([[0, 0]], **settings), []
    for update, episodes in enumerate([0, 2, 4, 5, 6]):
        learner.step, learner.episodes = 10 * update, episodes
        eager.train(learner, one(0, 0, update + 1, 0, 0))
        seen.append(table(learner.target_network)[0, 0])
    assert seen == expected


def test_the_learning_rate_follows_its_schedule():
    learner = learner_of([[0, 0]], learning_rate="linear(1, 0, 100)")
    learner.step = 75
    close(outcome(learner, one(0, 0, 8, 0, 0))[2], [[2, 0]])
