"""`glueq.Learner`, in loops that the tests step."""

import itertools
import re

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import glueq
from glueq.cli import main
from glueq.environment import tasks

from support import ROOT

tasks.register()

VECTOR, TWO = spaces.Box(-9, 9, (2,)), spaces.Discrete(2)
BATCH = {
    "observations": [[1, 0], [0, 1]],
    "actions": [0, 1],
    "rewards": [2, -3],
    "next_observations": [[0, 1], [1, 1]],
    "terminated": [False, True],
}


def table_learner(**settings):
    plain = {"network_type": "linear", "update_rule": "sgd", "learning_rate": 1, "discount": 0.5}
    return glueq.Learner(VECTOR, TWO, **plain | {"clip_delta": 0} | settings)


class DoubleDueling:
    """One tanh layer on a one-hot state, with squared errors and SGD, all by hand."""

    def __init__(self, weights):
        self.online = {name: array.astype(float) for name, array in weights.items()}
        self.target = dict(self.online)

    @staticmethod
    def forward(weights, states):
        hidden = np.tanh(weights["dense1.weight"].T[states] + weights["dense1.bias"])
        outputs = hidden @ weights["output.weight"].T + weights["output.bias"]
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - advantages.mean(axis=1, keepdims=True), hidden

    def update(self, states, actions, rewards, following, terminal, discount, rate):
        rows = np.arange(len(states))
        picked = self.forward(self.online, following)[0].argmax(axis=1)
        future = self.forward(self.target, following)[0][rows, picked] * ~terminal
        q_values, hidden = self.forward(self.online, states)
        errors = rewards + discount * future - q_values[rows, actions]
        slopes = np.hstack([np.ones((len(rows), 1)), np.eye(4)[actions] - 1 / 4])
        at_outputs = -errors[:, None] / len(rows) * slopes
        at_hidden = at_outputs @ self.online["output.weight"] * (1 - hidden**2)
        gradients = {
            "output.weight": at_outputs.T @ hidden,
            "output.bias": at_outputs.sum(axis=0),
            "dense1.weight": at_hidden.T @ np.eye(4)[states],
            "dense1.bias": at_hidden.sum(axis=0),
        }
        self.online = {name: self.online[name] - rate * each for name, each in gradients.items()}
        return (errors**2).mean() / 2, q_values


def test_a_double_dueling_agent_follows_a_numpy_model_step_by_step(device):
    environment = gymnasium.make("glueq/GridWorld-2x2-v0", max_episode_steps=4)
    learner = glueq.Learner(
        environment.observation_space,
        environment.action_space,
        **{"layer": "5 tanh", "double_q": True, "dueling": True, "freeze_interval": 7},
        **{"update_rule": "sgd", "learning_rate": 0.2, "clip_delta": 0, "discount": 0.98},
        **{"max_history": 12, "batch_size": 4, "epsilon_schedule": 0.7, "device": device},
    )
    model, state = DoubleDueling(learner.get_weights()), environment.reset()[0]
    # One entry for each observation: the transition that leads from it, once there is one.
    ring, endings = [None], set()
    names = "observations", "actions", "rewards", "next_observations", "terminated"
    for step in range(60):
        assert learner.act(state, explore=False) == model.forward(model.online, [state])[0].argmax()
        action = learner.act(state)
        following, reward, terminated, truncated, _ = environment.step(action)
        learner.add(state, action, reward, following, terminated, truncated)
        ring[-1:] = (state, action, np.float32(reward), following, terminated), None
        kept = [each for each in ring[-13:] if each]
        assert list(zip(*map(learner.replay().get, names), strict=True)) == kept

        loss = learner.train()
        batch = list(map(learner.last_batch.get, names))
        assert set(zip(*batch, strict=True)) <= set(kept)
        if step % 7 == 0:
            model.target = dict(model.online)
        expected_loss, expected_q_values = model.update(*batch, 0.98, 0.2)
        assert loss == pytest.approx(expected_loss, abs=1e-4)
        np.testing.assert_allclose(learner.last_q_values, expected_q_values, atol=1e-4)
        for target, expected in ((False, model.online), (True, model.target)):
            for name, weights in learner.get_weights(target=target).items():
                np.testing.assert_allclose(weights, expected[name], atol=1e-4)

        state = following
        if terminated or truncated:
            state = environment.reset()[0]
            ring.append(None)
            endings.add(terminated)
    assert endings == {True, False} and learner.steps == 60


def test_a_given_batch_is_learnt_with_or_without_moving_the_target():
    learner = table_learner(target_tau=0.25)
    learner.set_weights({"output.weight": [[0, 4], [0, 8]]}, target=True)
    assert learner.train() is None and learner.last_batch is None
    assert learner.train(BATCH, update_target=False) == (6**2 + 3**2) / 4
    assert learner.q_values([[1, 0], [0, 1]]).tolist() == [[3, 0], [0, -1.5]]
    assert learner.q_values([[0, 1]], target=True).tolist() == [[4, 8]]
    learner.train(BATCH | {"discounts": [1, 1], "next_action_masks": [[1, 0], [0, 0]]})
    assert learner.get_weights()["output.weight"].tolist() == [[4.5, 0], [0, -2.25]]
    assert learner.get_weights(target=True)["output.weight"].tolist() == [[1.125, 3], [0, 5.4375]]
    learner.update_target()
    assert learner.q_values([[1, 1]], target=True).tolist() == [[4.5, -2.25]]


def test_n_step_returns_stop_where_transitions_do_not_join():
    learner = table_learner(n_step=2, rewards="clip")
    assert len(learner.replay()["actions"]) == 0
    for first, reward, second in ((0, 5, 1), (1, 0.5, 2), (7, -1, 8), (8, 0, 9)):
        learner.add([first, 0], 1, reward, [second, 0], False)
    replay = learner.replay()
    assert replay["rewards"].tolist() == [1.25, 0.5, -1]
    assert replay["discounts"].tolist() == [0.25, 0.5, 0.25]
    assert replay["next_observations"][:, 0].tolist() == [2, 2, 9]
    learner.train(replay)
    assert learner.last_batch["rewards"].tolist() == [1.25, 0.5, -1]


@pytest.mark.parametrize(
    "settings",
    [
        {"atoms": 5, "noisy": 0.5, "replay": "prioritised", "rewards": "scale"},
        {"loss": f"{ROOT}/examples/munchausen.py:loss", "normalise_observations": True},
    ],
    ids=["rainbow", "own loss"],
)
@pytest.mark.filterwarnings("ignore:the Q-values are whatever")
def test_nested_spaces_come_back_from_the_replay_and_play_from_a_file(settings):
    observations = spaces.Dict(
        camera=spaces.Box(0, 255, (3, 40, 50), np.uint8),
        body=spaces.Tuple([spaces.Box(-1, 1, (2, 2)), spaces.Discrete(3, start=5)]),
        seed=0,
    )
    actions = spaces.Tuple([spaces.Discrete(2, start=1), spaces.MultiDiscrete([2, 2])], seed=0)
    learner = glueq.Learner(observations, actions, batch_size=2, precision="fp32", **settings)
    assert learner.replay()["observations"]["camera"].shape == (0, 42, 50, 3)
    seen, taken = [observations.sample() for _ in range(4)], []
    for now, following in itertools.pairwise(seen):
        taken.append(learner.act(now))
        learner.add(now, taken[-1], 3.0, following, False)
    replay = learner.replay()
    assert replay["observations"]["body"][1].tolist() == [each["body"][1] for each in seen[:3]]
    np.testing.assert_array_equal(replay["next_observations"]["body"][0][2], seen[3]["body"][0])
    np.testing.assert_array_equal(replay["actions"][1], [each[1] for each in taken])
    assert learner.train() > 0 and learner.train(replay) > 0

    learner.save("learnt.pkl")
    again = glueq.Learner(observations, actions, nn_file="learnt.pkl", precision="fp32")
    np.testing.assert_allclose(
        again.q_values(replay["observations"]), learner.q_values(replay["observations"]), atol=1e-6
    )
    np.testing.assert_equal(
        glueq.load_policy("learnt.pkl").act(seen[0]), learner.act(seen[0], explore=False)
    )
    assert again.steps == 3


def test_exploration_follows_its_schedule_and_obeys_masks():
    learner = glueq.Learner(VECTOR, spaces.Discrete(3), epsilon_schedule="linear(1, 0, 2)")
    assert {learner.act([0, 0], action_mask=[1, 0, 1]) for _ in range(40)} == {0, 2}
    learner.add([0, 0], 0, 0, [0, 0], False)
    assert learner.epsilon == 0.5


def test_the_manuals_loop_runs_and_its_file_can_be_scored():
    page = (ROOT / "docs/training-loop.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace("20_000", "1_050"), {})
    assert main(["eval", "cartpole.pkl", "--env=CartPole-v1", "--episodes=1", "--quiet"]) == 0


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: glueq.Learner(VECTOR, VECTOR, agent="dqn"), "discrete actions"),
        (lambda: table_learner(learnig_rate=1), "did you mean learning_rate"),
        (lambda: table_learner(phi_length=4), "not of a Learner"),
        (lambda: table_learner(nn_file="pong"), "conflicts with the network file"),
        (lambda: table_learner(double_q=True, freeze_interval=-1), "needs a target network"),
        (lambda: table_learner().act([1, 2, 3]), r"shape \(3,\)"),
        (lambda: table_learner().q_values([1, 2]), "shape B×2"),
        (lambda: table_learner().add([0, 0], 2, 0, [0, 0], False), "action holds a value outside"),
        (lambda: table_learner().add([0, 0], 0, np.nan, [0, 0], False), "reward holds NaN"),
        (lambda: table_learner().train({"states": []}), "a batch is a dictionary of"),
        (lambda: table_learner().train(BATCH | {"rewards": [1]}), "differ in length"),
        (lambda: table_learner(tightening="blend").train(BATCH), "takes no batch"),
        (lambda: table_learner().set_weights({"w": 0}), "its weights are output.weight"),
        (lambda: table_learner().set_weights({"output.weight": [1, 2]}), r"shape \(2,\)"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse()
