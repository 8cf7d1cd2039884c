"""`--correct-returns`. A linear network over one-hot states is a table of values."""

import pickle

import gymnasium
import numpy as np
import pytest
import torch
from simulated_gpu.device import PretendGpus

import glueq
from glueq.agent.backends import eager
from glueq.agent.compute import Compute
from glueq.agent.dqn.config import DqnSettings
from glueq.agent.dqn.learner import QLearner
from glueq.agent.networks.network import Network
from glueq.agent.parts import Part, UserParts
from glueq.agent.replay.config import Horizon
from glueq.agent.replay.demonstrations import mixed
from glueq.agent.replay.frame_buffer import FrameBuffer, Records
from glueq.agent.replay.storage import Field
from glueq.common.errors import BadInputError
from glueq.glue.spaces import Discrete

from planned import q_network
from support import CATCH, outcome, train_in_process


def learner_of(target, online=None, actions=2, loss=None, **settings):
    """The tables are states × outputs. Nothing is learnt."""
    settings |= {"network_type": "linear", "phi_length": 1, "learning_rate": 0}
    settings |= {"correct_returns": True}
    architecture, weights = q_network(Discrete(len(target)), actions, **settings)
    weights["output.weight"] = np.float32(target if online is None else online).T
    network = Network(architecture, weights, Compute(torch.device("cpu")))
    learner = QLearner(network, DqnSettings.take_from(settings), parts=UserParts(loss=loss))
    learner.target_network.set_weights({"output.weight": np.float32(target).T})
    return learner


def buffer_of(states, actions, rewards, n_step, starts=None, terminal=None, legal=None):
    count = len(states)
    buffer = FrameBuffer({"": Field((1,), np.dtype("i4"))}, 1, count + 1, 1, n_step)
    starts = np.arange(count) == 0 if starts is None else starts
    terminal = np.zeros(count, bool) if terminal is None else terminal
    frames = {"": np.int32(states)[:, None]}
    columns = starts, frames, np.float32(rewards), terminal, np.array(actions), legal
    buffer.extend(Records(np.zeros(count, int), *columns))
    return buffer


def sample(buffer, positions, discount=0.5):
    positions = np.array(positions)
    return buffer.transitions(0 * positions, positions, Horizon(buffer.n_step, discount, True))


def errors(learner, transitions):
    learner.moves_target = False
    return eager.train(learner, transitions).priorities.numpy()


# The episode visits the states in order, and is paid 1, 2 and 4. The first state's values are 0.
VALUES = [[0, 0], [10, 6], [20, 19.8], [0, 40]]


@pytest.mark.parametrize(
    ("actions", "legal", "target"),
    [
        ([1, 0, 0, 0], None, 1 + 2 / 2 + 4 / 4 + 40 / 8),
        ([1, 1, 0, 0], None, 1 + 10 / 2),
        ([1, 0, 1, 0], None, 1 + 2 / 2 + 4 / 4 + 40 / 8),
        ([1, 1, 0, 0], [[1, 1], [0, 1], [1, 1], [1, 0]], 1 + 2 / 2 + 4 / 4 + 0 / 8),
    ],
    ids=["the best actions", "a large regret cuts", "a small one does not", "a mask leaves none"],
)
def test_a_return_is_cut_where_the_policy_would_act_otherwise(actions, legal, target):
    buffer = buffer_of(range(4), actions, [0, 1, 2, 4], 3, legal=legal and np.array(legal, bool))
    assert errors(learner_of(VALUES), sample(buffer, [0])) == pytest.approx([target])


def test_under_double_q_the_online_network_says_what_the_policy_is():
    online = [[0, 0], [0, 1], [1, 0], [1, 0]]
    learner = learner_of(VALUES, online, double_q=True)
    followed, cut = (buffer_of(range(4), [0, a, 0, 0], [0, 1, 2, 4], 3) for a in (1, 0))
    assert errors(learner, sample(followed, [0])) == pytest.approx([1 + 2 / 2 + 4 / 4 + 0 / 8])
    assert errors(learner, sample(cut, [0])) == pytest.approx([1 + 6 / 2])


@pytest.mark.parametrize(("second", "target"), [(0.085, 1 + 2 / 2), (0.075, 1 + 0.1 / 2)])
def test_among_small_values_the_tolerance_is_a_share_of_one(second, target):
    learner = learner_of([[0, 0], [0.1, second], [0, 0]])
    buffer = buffer_of(range(3), [0, 1, 0], [0, 1, 2], 2)
    assert errors(learner, sample(buffer, [0])) == pytest.approx([target])


@pytest.mark.parametrize(("second", "later"), [(9.5, 2 / 2 + 20 / 4), (7, 10 / 2)])
def test_munchausens_bonus_offsets_most_of_a_regret(second, later):
    """The gap of 0.5 leaves a regret of 0.05. That of 3 leaves 2.1, as the bonus is clipped."""
    learner = learner_of([[0, -5], [10, second], [20, 0]], munchausen=0.9)
    buffer = buffer_of(range(3), [0, 1, 0], [0, 1, 2], 2)
    assert errors(learner, sample(buffer, [0])) == pytest.approx([1 + later])


@pytest.mark.parametrize(
    "head", [{"quantiles": 3}, {"atoms": 3}, {"atoms": 3, "hl_gauss": 0.75}], ids=str
)
def test_every_head_learns_a_cut_return_as_it_would_a_single_step(head):
    table = [[0] * 6, [0, 1, 5, 2, 0, -3], [1] * 6, [3, 0, 0, 2, 0, 0]]
    learner, steps = learner_of(table, **head), (range(4), [0, 1, 0, 0], [0, 1, 2, 4])
    cut, single = (errors(learner, sample(buffer_of(*steps, n), [0])) for n in (3, 1))
    whole = sample(buffer_of(*steps, 3), [0])._replace(path=None)
    assert cut == pytest.approx(single) and cut != pytest.approx(errors(learner, whole))


def test_a_users_loss_gets_the_corrected_transitions():
    seen = []

    def loss(batch, online, target):
        seen.append([each.item() for each in (batch.rewards, batch.discounts, *batch.next_states)])
        return online(batch.states).sum(1), batch.rewards, {}

    learner = learner_of(VALUES, loss=Part("loss", "loss", loss, {}))
    errors(learner, sample(buffer_of(range(4), [1, 1, 0, 0], [0, 1, 2, 4], 3), [0]))
    assert seen == [[1, 0.5, 1]]


def naive_target(episode, t, n_step, discount, target, online):
    def value(step):
        allowed = np.flatnonzero(step["legal"])
        return target[step["state"], allowed[online[step["state"], allowed].argmax()]]

    following = episode[t + 1]
    if following["terminal"]:
        return following["reward"]
    regret = value(following) - target[following["state"], following["action"]]
    if n_step == 1 or t + 2 == len(episode) or abs(regret) > 0.02 * max(abs(value(following)), 1):
        return following["reward"] + discount * value(following)
    later = naive_target(episode, t + 1, n_step - 1, discount, target, online)
    return following["reward"] + discount * later


@pytest.mark.parametrize("seed", range(12))
def test_the_targets_equal_a_naive_recursions(seed):
    """Two buffers are mixed as demonstrations are. Only the second has masks."""
    random, n_step, is_double = np.random.default_rng(seed), 2 + seed % 5, bool(seed % 2)
    target = np.float32(random.choice([-5, 5], (6, 1)) + random.normal(0, 0.08, (6, 3)))
    online = np.float32(random.normal(size=(6, 3))) if is_double else target
    parts, expected = [], []
    for has_masks in (False, True):
        steps, wanted = [], {}
        while len(steps) < 60:
            episode = []
            for t in range(random.integers(2, 12)):
                action = random.integers(3)
                legal = (np.arange(3) == action) | (random.random(3) > 0.4 * has_masks)
                step = {"state": random.integers(6), "action": action, "legal": legal}
                is_terminal = t > 0 and random.random() < 0.15  # as a lost life is
                episode.append(step | {"reward": random.normal(), "terminal": is_terminal, "t": t})
            for t, step in enumerate(episode[:-1]):
                q = online[step["state"], step["action"]]
                wanted[len(steps) + t] = naive_target(episode, t, n_step, 0.9, target, online) - q
            steps += episode
        of = {name: np.array([step[name] for step in steps]) for name in steps[0]}
        masks = of["legal"] if has_masks else None
        columns = of["state"], of["action"], of["reward"]
        buffer = buffer_of(*columns, n_step, of["t"] == 0, of["terminal"], masks)
        parts.append(sample(buffer, list(wanted), 0.9))
        expected += wanted.values()
    learner = learner_of(target, online, actions=3, double_q=is_double)
    np.testing.assert_allclose(errors(learner, mixed(*parts)), expected, atol=1e-4)


@pytest.mark.parametrize(("corrects", "values"), [(True, [0.5, 0.2]), (False, [-0.25, 0.2])])
def test_random_play_teaches_the_best_policys_values(corrects, values):
    """Action 1 pays 0.2 at once. Action 0 leads to a choice between losing 1 and a bet on 1."""
    spaces = gymnasium.spaces.Discrete(3), gymnasium.spaces.Discrete(2)
    settings = {"network_type": "linear", "discount": 1, "n_step": 2, "clip_delta": 0}
    settings |= {"learning_rate": 0.02, "batch_size": 512, "freeze_interval": 10, "seed": 1}
    learner = glueq.Learner(*spaces, **settings, correct_returns=corrects)
    for _ in range(10):
        learner.add(0, 1, 0.2, 2, True)
        for action, reward in [(0, 1), (0, 0), (1, -1), (1, -1)]:
            learner.add(0, 0, 0, 1, False)
            learner.add(1, action, reward, 2, True)
    for _ in range(200):
        learner.train()
    assert learner.q_values([0])[0] == pytest.approx(values, abs=0.08)
    if corrects:
        with pytest.raises(BadInputError, match="correct_returns"):
            learner.train(learner.replay())


SHRINKING = CATCH | {
    **{"epochs": 2, "steps_per_epoch": 48, "test_length": 0, "num_envs": 4, "batch_size": 8},
    **{"update_frequency": 4, "replay_start_size": 24, "layer": ["16"], "precision": "fp32"},
    **{"update_rule": "sgd", "learning_rate": 0.01, "threads": 1, "device": "cpu"},
    **{"n_step": "piecewise(30: 4, 90: 1)", "replay": "uniform", "munchausen": 0.9},
}


def weights(settings):
    stored = pickle.loads((train_in_process(**settings).path / "network_file_2.pkl").read_bytes())
    return np.concatenate([each.ravel() for each in stored["weights"].values()])


@pytest.mark.simulated_gpu
def test_queued_updates_and_graphs_correct_alike_while_n_falls(monkeypatch):
    direct = weights(SHRINKING)
    effect = np.linalg.norm(direct - weights(SHRINKING | {"correct_returns": False}))
    assert np.linalg.norm(weights(SHRINKING | {"updates": "queued"}) - direct) < 0.01 * effect
    with PretendGpus().installed(monkeypatch):
        assert np.linalg.norm(weights(SHRINKING | {"device": "cuda"}) - direct) < 0.01 * effect


def test_a_run_with_priorities_and_tightening_resumes_exactly():
    settings = SHRINKING | {"replay": "prioritised", "tightening": "penalty", "n_step": 3}
    del settings["munchausen"]
    whole, halted = train_in_process(**settings), train_in_process(**settings | {"epochs": 1})
    assert outcome(train_in_process(resume=halted.path, epochs=2)) == outcome(whole)
