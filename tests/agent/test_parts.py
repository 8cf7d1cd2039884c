"""Users' own encoders, auxiliary losses, augmentations and optimizers."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

import glueq
from glueq.agent.kernels.stack import Stack
from glueq.agent.replay.frame_buffer import FrameBuffer, Records
from glueq.agent.replay.storage import Field
from glueq.cli import main
from glueq.common.errors import BadInputError

from support import CATCH, ROOT, outcome, read_csv, train_in_process

IMPALA = f"{ROOT}/examples/impala.py:Impala"
SPR = {
    "auxiliary_loss": f"{ROOT}/examples/spr.py:SelfPrediction",
    "auxiliary_arg": ["steps=3"],
    "augmentation": f"{ROOT}/examples/spr.py:shift",
    "augmentation_arg": ["pixels=1"],
}
MUNCHAUSEN = {"loss": f"{ROOT}/examples/munchausen.py:loss", "double_q": True, "dueling": True}
SHORT = {"steps_per_epoch": 48, "test_length": 0, "num_envs": 4, "device": "cpu", "batch_size": 8}
IMAGES = CATCH | SHORT | {"replay_start_size": 24, "update_frequency": 4, "layer": ["16"]}
PRIORITISED = IMAGES | {"replay": "prioritised", "n_step": 3}
PENDULUM = SHORT | {"env": "Pendulum-v1", "epochs": 2, "frame_cap": 20}
PARTS = {
    "spr": SPR,
    "impala": {"encoder": IMPALA},
    "munchausen": MUNCHAUSEN,
    "radam": {"update_rule": "torch.optim:RAdam", "optimizer_arg": ["weight_decay=0.1"]},
}


class Noisy(nn.Sequential):
    """An encoder with state beside its parameters, which draws from torch's generator."""

    def __init__(self, shape):
        inputs = int(np.prod(shape))
        super().__init__(
            nn.Flatten(),
            nn.Linear(inputs, 6),
            nn.Unflatten(1, (2, 3)),
            nn.BatchNorm1d(2),
            nn.Dropout(0.2),
        )


def weights_of(run, epoch=2):
    return pickle.loads((run.path / f"network_file_{epoch}.pkl").read_bytes())["weights"]


def check_resumes_exactly(settings, **objects):
    whole = train_in_process(**settings, **objects)
    halted = train_in_process(**settings | {"epochs": 1}, **objects)
    resumed = outcome(train_in_process(resume=halted.path, epochs=2, **objects))
    assert resumed == outcome(whole)
    assert resumed["network_file_1.pkl"] != resumed["network_file_2.pkl"]
    return whole


@pytest.mark.parametrize("name", PARTS)
def test_each_part_changes_what_is_learnt_and_resumes_exactly(name):
    own = check_resumes_exactly(PRIORITISED | PARTS[name])
    plain = train_in_process(**PRIORITISED, dueling=name == "munchausen")
    assert outcome(own)["network_file_2.pkl"] != outcome(plain)["network_file_2.pkl"]


def test_all_parts_combine_and_their_metrics_are_logged():
    settings = PRIORITISED | SPR | MUNCHAUSEN | PARTS["radam"] | {"encoder": IMPALA, "atoms": 5}
    run = train_in_process(**settings, noisy=0.5)
    names = {row["name"] for row in read_csv(run.path / "metrics.csv")}
    assert {"auxiliary_loss", "distance", "bonus"} <= names
    assert main(["eval", str(run.path), "--episodes=1", "--transport=in-process"]) == 0


@pytest.mark.parametrize(
    "settings",
    [
        PENDULUM | {"agent": "ppo", "rollout_steps": 24, "rollout_passes": 1},
        PENDULUM | {"replay_start_size": 40, "update_frequency": 4, "twin_critics": True},
        {n: x for n, x in PENDULUM.items() if n != "batch_size"}
        | {"env": "CartPole-v1", "agent": "sarsa", "trace_decay": 0},
        IMAGES | {"env": "CartPole-v1", "action_input": True},
    ],
    ids=["ppo", "ddpg", "sarsa", "action input"],
)
def test_every_agent_takes_an_encoder_and_an_optimizer_as_objects(settings):
    run = check_resumes_exactly(settings, encoder=Noisy, update_rule=torch.optim.NAdam)
    assert (weights_of(run)["module.1.weight"] != weights_of(run, 1)["module.1.weight"]).any()
    observation = np.zeros(3 if settings["env"] == "Pendulum-v1" else 4, "f4")
    assert np.isfinite(glueq.load_policy(run, encoder=Noisy).act(observation))
    with pytest.raises(BadInputError, match=r"pass --encoder FILE\.py:Noisy"):
        glueq.load_policy(run)


def test_a_ready_made_encoder_is_copied_and_left_as_it_was():
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(4, 5))
    before = encoder[1].weight.detach().clone()
    run = train_in_process(**IMAGES | {"env": "CartPole-v1"}, encoder=encoder)
    assert torch.equal(encoder[1].weight, before)
    assert 0 < abs(weights_of(run)["module.1.weight"] - before.numpy()).max() < 0.05


def test_torchs_adam_learns_what_the_built_in_one_does():
    settings = IMAGES | {"weight_decay": 0.1}
    ours = weights_of(train_in_process(**settings, update_rule="Adam", adam_epsilon=1e-4))
    arguments = {"update_rule": "torch.optim:Adam", "optimizer_arg": {"eps": 1e-4}}
    for name, theirs in weights_of(train_in_process(**settings, **arguments)).items():
        np.testing.assert_allclose(theirs, ours[name], atol=1e-5)


def test_a_network_files_optimizer_is_never_loaded():
    first = train_in_process(**IMAGES | PARTS["radam"])
    later = train_in_process(nn_file=first.path / "network_best.pkl", epochs=1)
    assert 'update_rule = "adam"' in (later.path / "config.toml").read_text()


def test_the_kernels_stay_in_use_for_images_of_bytes_and_of_floats(monkeypatch):
    call, trained = Stack.__call__, []

    def spy(self, x, *arguments):
        output = call(self, x, *arguments)
        if x.ndim > 2 and output.requires_grad:
            trained.append(x.dtype)
        return output

    monkeypatch.setattr(Stack, "__call__", spy)
    train_in_process(**IMAGES | SPR | MUNCHAUSEN | {"epochs": 1})
    assert trained == [torch.uint8] * 6  # once an update, although both losses use the features

    as_bytes = weights_of(train_in_process(**IMAGES, augmentation=lambda x: x))
    trained.clear()
    as_floats = weights_of(train_in_process(**IMAGES, augmentation=lambda x: x.float()))
    assert set(trained) == {torch.float32}
    np.testing.assert_allclose(as_floats["output.weight"], as_bytes["output.weight"], atol=1e-5)


def test_an_augmentation_that_writes_in_place_harms_no_other_state():
    changed, pure = (
        outcome(train_in_process(**IMAGES | {"n_step": 1}, augmentation=each))
        for each in (lambda x: x.add_(1), lambda x: x + 1)
    )
    assert changed == pure


def test_the_steps_ahead_stop_at_an_episodes_end_a_terminal_and_the_newest_step():
    buffer = FrameBuffer({"": Field((), np.dtype("i4"))}, 1, 20, 1, 1)
    numbers = np.arange(9)  # an episode of 0 to 4, with a life lost on reaching 2; then 5 to 8
    starts, terminal = np.isin(numbers, [0, 5]), numbers == 2
    buffer.extend(Records(0 * numbers, starts, {"": numbers}, numbers * 10.0, terminal, numbers))
    ahead = buffer.steps_ahead(np.zeros(4, int), np.array([0, 3, 5, 7]), 3)
    assert ahead.mask.tolist() == [[1, 1, 0], [1, 0, 0], [1, 1, 1], [1, 0, 0]]
    assert ahead.actions.tolist() == [[0, 1, 0], [3, 0, 0], [5, 6, 7], [7, 0, 0]]
    assert ahead.rewards.tolist() == [[10, 20, 0], [40, 0, 0], [60, 70, 80], [80, 0, 0]]
    reached = [each[0][:, 0].tolist() for each in ahead.states]
    assert reached == [[1, 4, 6, 8], [2, 4, 7, 8], [2, 4, 8, 8]]


def test_a_loss_reaches_the_raw_outputs_and_the_features():
    seen = []

    def loss(batch, online, target):
        features, logits = online.features(batch.states), online.outputs(batch.states)
        seen.append((features.shape, logits.shape, online.atoms.tolist()))
        assert torch.equal(online.head(features), logits)
        assert not target.features(batch.states).requires_grad
        return logits.sum((1, 2)), batch.rewards, {}

    train_in_process(**IMAGES | {"epochs": 1}, loss=loss, atoms=3, value_min=-1, value_max=1)
    assert seen[0] == ((8, 16), (8, 3, 3), [-1, 0, 1])


class Constant(nn.Module):
    def __init__(self, features, actions, steps=0):
        super().__init__()
        self.future_steps = steps

    def forward(self, batch, online, target):
        return batch.rewards


class Meddling(nn.Linear):
    def __init__(self, features, actions, change):
        super().__init__(features, 1)
        self.change = change

    def forward(self, batch, online, target):
        self.change(batch)
        return super().forward(online.features(batch.states))[:, 0]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("rewards", lambda batch: batch.rewards.add_(100)),
        ("discounts", lambda batch: batch.discounts.numpy().fill(0.5)),
        ("next_states", lambda batch: batch.next_states.append(batch.next_states.pop() + 1)),
    ],
)
def test_an_auxiliary_loss_that_changes_the_batch_is_refused(name, change):
    with pytest.raises(BadInputError, match=f"changed batch.{name} in place"):
        train_in_process(**IMAGES, auxiliary_loss=lambda *sizes: Meddling(*sizes, change))


def test_a_loss_that_changes_the_states_gets_the_values_of_the_changed_ones():
    pairs = []

    def loss(batch, online, target):
        target(batch.next_states)
        batch.next_states[0].zero_()
        pairs.append((target(batch.next_states), target([batch.next_states[0].clone()])))
        return plain_loss(batch, online, target)

    train_in_process(**IMAGES | {"epochs": 1}, loss=loss)
    assert pairs and all(torch.equal(*pair) for pair in pairs)


def plain_loss(batch, online, target):
    return online(batch.states).sum(1), batch.rewards, {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": lambda shape: 3}, "not a torch.nn.Module"),
        ({"encoder": lambda shape: nn.Flatten(0)}, r"not one of shape \(batch, features\)"),
        ({"encoder": IMPALA, "encoder_arg": "widht=2"}, "did you mean width"),
        ({"encoder": IMPALA, "network_module": IMPALA, "layer": []}, "cannot combine"),
        ({"encoder_arg": "width=2"}, "--encoder-arg needs --encoder"),
        ({"augmentation": lambda x: x[:, :, 1:]}, "must keep the shape"),
        ({"auxiliary_loss": Constant}, "depend on no weight"),
        ({"auxiliary_loss": Constant, "auxiliary_arg": "steps=65"}, "future_steps from 0 to 64"),
        ({"loss": plain_loss, "double_q": True}, "--double-q does nothing to --loss"),
        ({"update_rule": "adamm"}, "did you mean adam"),
        ({"update_rule": "torch.optim:SGD", "optimizer_arg": "lr=1"}, "use --learning-rate"),
        ({"update_rule": "torch.optim:SGD", "momentum": 0.5}, "use --optimizer-arg"),
        ({"update_rule": lambda parameters, lr: 0}, "not a torch optimizer"),
        ({"optimizer_arg": "eps=1"}, "needs an import path as --update-rule"),
    ],
)
def test_a_faulty_part_is_named(settings, message):
    with pytest.raises(BadInputError, match=message):
        train_in_process(**IMAGES | settings)


def test_a_part_that_an_agent_has_no_use_for_is_refused():
    with pytest.raises(BadInputError, match="--augmentation and --agent ppo cannot combine"):
        train_in_process(**PENDULUM, agent="ppo", augmentation=SPR["augmentation"])
