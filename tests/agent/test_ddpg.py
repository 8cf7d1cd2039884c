from pathlib import Path

import numpy as np
import pytest
import torch
from other_tasks import Darts

import glueq
from glueq.agent.backends import eager
from glueq.agent.batch import Batch
from glueq.agent.compute import Compute
from glueq.agent.ddpg.agent import ActionNoise
from glueq.agent.ddpg.config import DdpgSettings
from glueq.agent.ddpg.learner import DdpgLearner
from glueq.agent.ddpg.policy import critic_values
from glueq.agent.ddpg.sizing import plan
from glueq.agent.networks.actor_critic import ActorCritic, untrained_file
from glueq.glue.messages import Q_VALUES, AgentSetup, Task
from glueq.glue.spaces import Box
from glueq.play.evaluation import playing

from support import train_in_process

RANDOM = np.random.default_rng(0)
STATES, NEXT_STATES = RANDOM.standard_normal((2, 64, 1, 3), np.float32)


def batch(**changes):
    actions, returns = np.zeros((64, 2), np.float32), np.ones(64, np.float32)
    discounts = np.float32([0.9, 0] * 32)
    return Batch([STATES], actions, returns, discounts, [NEXT_STATES], **changes)


def make_learner(**own):
    task = Task("gymnasium", "", Box((3,), "float32"), Box((2,), "float32", (-1.0,), (1.0,)))
    settings = {"network_type": "dense", "phi_length": 1, "update_rule": "sgd", "target_tau": 0.25}
    settings |= {"learning_rate": 0.1}
    setup, config = AgentSetup(settings, 0, task, 1), DdpgSettings.take_from(settings | own)
    stored = untrained_file(
        "ddpg", setup, plan(task, config), config.network, 1 + config.twin_critics, None
    )
    networks, targets = (ActorCritic(stored, Compute(torch.device("cpu"))) for _ in range(2))
    return DdpgLearner(networks, targets, config, 0), networks, targets


def target_values(learner):
    """The first critic's values, less its errors."""
    critics, states = learner.networks.critics, [torch.tensor(STATES)]
    values = critic_values(critics, states, torch.zeros(64, 2))[0].detach()
    return values - eager.train(learner, batch()).priorities


def test_the_target_takes_the_lesser_critic_and_ends_at_a_terminal():
    learner, _, targets = make_learner(twin_critics=True)
    inputs = [torch.tensor(NEXT_STATES)]
    first, second = critic_values(targets.critics, inputs, targets.actor.forward(inputs).tanh())
    assert (first < second).any()
    assert (second < first).any()
    found = target_values(learner)
    torch.testing.assert_close(found[::2], 1 + 0.9 * torch.minimum(first, second)[::2])
    torch.testing.assert_close(found[1::2], torch.ones(32))


def test_target_noise_changes_the_targets_only_where_they_look_ahead():
    plain, noisy = (target_values(make_learner(target_noise=n)[0]) for n in (0, 0.2))
    assert (plain != noisy).tolist() == [True, False] * 32


def test_a_delayed_actor_and_the_soft_targets_move_on_every_second_update():
    learner, networks, targets = make_learner(actor_delay=2)
    first = networks.get_state()

    def moved(owner):
        names = (name for name, array in owner.get_state().items() if (array != first[name]).any())
        return {"critic" if name.startswith("critic") else "actor" for name in names}

    eager.train(learner, batch())
    assert (moved(networks), moved(targets)) == ({"critic"}, set())
    eager.train(learner, batch())
    assert moved(networks) == {"critic", "actor"}
    for name, array in networks.get_state().items():
        expected = 0.75 * first[name] + 0.25 * array
        np.testing.assert_allclose(targets.get_state()[name], expected, atol=1e-6)


def test_importance_weights_scale_the_critics_step():
    steps = []
    for weights in (None, np.full(64, 0.5, np.float32)):
        learner, networks, _ = make_learner()
        before = networks.get_state()["critic1.output.bias"]
        eager.train(learner, batch(weights=weights))
        steps.append((networks.get_state()["critic1.output.bias"] - before).item())
    assert steps[1] == pytest.approx(steps[0] / 2, rel=1e-3)


@pytest.mark.parametrize(("kind", "kept"), [("gaussian", 0), ("ornstein-uhlenbeck", 0.85)])
def test_the_noise_has_its_spread_and_its_memory(kind, kept):
    noise, generators = ActionNoise(kind, 1, 4000), [np.random.default_rng(0)]
    *_, before, last = (noise.draw([0], [False], generators, 0.2)[0] for _ in range(40))
    assert last.std() == pytest.approx(0.2 / np.sqrt(1 - kept**2), rel=0.05)
    assert np.corrcoef(before, last)[0, 1] == pytest.approx(kept, abs=0.05)
    assert noise.draw([0], [True], generators, 0.2).std() == pytest.approx(0.2, rel=0.05)


@pytest.mark.parametrize(
    "switches",
    [
        {"action_noise": "ou", "replay": "prioritised"},
        {"twin_critics": True, "actor_delay": 2, "target_noise": 0.2},
    ],
    ids=["ddpg", "td3"],
)
def test_it_learns_to_aim_and_what_a_throw_is_worth(switches, device):
    sizes = {"epochs": 1, "steps_per_epoch": 900, "replay_start_size": 200, "batch_size": 32}
    settings = sizes | switches | {"test_length": 50, "threads": 1, "device": device}
    run = train_in_process(
        env="other_tasks:Darts", layer=["32", "32"], learning_rate=5e-3, **settings
    )
    assert run.results[0]["reward_per_epoch"] > 85
    assert run.results[0]["mean_q"] == pytest.approx(90, abs=15)
    action = glueq.load_policy(run).act(np.float32([0.5]))
    assert action in Darts.action_space
    assert action.item() == pytest.approx(10.5, abs=0.2)

    with playing(Path(run), {"test_epsilon": 1, "threads": 1}) as play:
        rounds = list(play.vector_steps(20))
    valued = [each.agent_reply.extras[Q_VALUES].item() for each in rounds[::2]]
    assert np.corrcoef(valued, [episode.score for episode in play.finished])[0, 1] > 0.9
