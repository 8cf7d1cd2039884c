"""The parts that learn more from few steps: shifts, the background, decay, horizons and resets."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import glueq
from glueq.agent.networks.jitter import draw_jitters, jittered
from glueq.agent.networks.network import Network
from glueq.agent.scales.normalization import InputStatistics
from glueq.storage.architecture import Architecture, Branch

from support import ROOT, train_in_process

IMAGE, TWO = spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(2)
VECTOR = spaces.Box(-9, 9, (2,))


def fill(learner, space, steps):
    space.seed(0)
    now = space.sample()
    for _ in range(steps):
        following = space.sample()
        learner.add(now, 0, 1.0, following, False)
        now = following


def test_a_jitter_is_drqs_pad_crop_and_gain():
    random = np.random.default_rng(0)
    images, jitters = random.random((400, 2, 7, 9)), draw_jitters(random, 400, 2, 0.05)
    padded = np.pad(images, [(0, 0), (0, 0), (2, 2), (2, 2)], mode="edge")
    expected = [
        each[:, int(down) + 2 :, int(right) + 2 :][:, :7, :9] * gain
        for each, (down, right, gain) in zip(padded, jitters, strict=True)
    ]
    found = jittered(torch.tensor(images), torch.tensor(jitters), row_axis=2)
    np.testing.assert_allclose(found, expected)
    assert len(np.unique(jitters[:, :2], axis=0)) == 25
    np.testing.assert_allclose([jitters[:, 2].min(), jitters[:, 2].max()], [0.9, 1.1])


@pytest.fixture
def seen_jitters(monkeypatch):
    """Those of each pass through a network."""
    seen, features = [], Network.features

    def watched(self, states, noise, jitters=None):
        seen.append(jitters)
        return features(self, states, noise, jitters)

    monkeypatch.setattr(Network, "features", watched)
    return seen


@pytest.mark.parametrize("share", [0.25, 1.0])
def test_only_a_share_of_the_states_is_shifted_but_all_have_a_gain(share, seen_jitters):
    settings = {"random_shift": 2, "random_intensity": 0.05, "shifted_share": share}
    learner = glueq.Learner(IMAGE, TWO, batch_size=1000, **settings)
    fill(learner, IMAGE, 12)
    learner.train()
    of_targets, of_states, of_diagnostics = seen_jitters
    assert of_diagnostics is None
    for jitters in of_targets, of_states:
        moved = jitters[:, :2].any(dim=1).float().mean()
        assert moved == pytest.approx(share * 24 / 25, abs=0.04)
        assert (jitters[:, 2] != 1).all()


@pytest.mark.parametrize("augments_targets", [False, True])
def test_each_pass_has_jitters_of_its_own_and_acting_has_none(augments_targets, seen_jitters):
    learner = glueq.Learner(IMAGE, TWO, random_shift=3, augment_targets=augments_targets)
    fill(learner, IMAGE, 12)
    learner.train()
    learner.act(IMAGE.sample(), explore=False)
    of_targets, of_states, *_, of_acting = seen_jitters
    assert of_states[:, :2].abs().max() == 3 and of_acting is None
    assert not torch.equal(of_targets, of_states) if augments_targets else of_targets is None


@pytest.mark.parametrize("encoder", ["", f"{ROOT}/tests/user_networks.py:Flat"])
def test_a_shift_changes_the_loss_alike_on_any_kernels(encoder):
    def loss(**settings):
        shape = {"encoder": encoder} if encoder else {"network_type": "fast"}
        learner = glueq.Learner(IMAGE, TWO, precision="fp32", **shape, **settings)
        fill(learner, IMAGE, 12)
        return learner.train()

    shifted = loss(random_shift=4)
    assert shifted == pytest.approx(loss(random_shift=4, kernels="torch"), rel=1e-5)
    assert shifted != pytest.approx(loss(), rel=1e-4)


def test_the_background_is_each_pixels_usual_value_or_else_its_rounded_mean():
    branch = Branch("", "picture", (1, 3), divisor=255, normalised=True)
    statistics = InputStatistics(Architecture((branch,), 1, (), 2), subtracts_background=True)
    frames = np.uint8([[[200 if t % 5 == 4 else 7, 30, t]] for t in range(101)])
    found = statistics.observe({"": frames}, learning=False)
    assert found["branch1_input.mean"].tolist() == [[7, 30, 50]]
    assert found["branch1_input.deviation"] == 255 / 4


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_adam_with_weight_decay_is_torchs_adamw_on_the_matrices(kernels):
    def adamw(parameters, lr):
        groups = [{"params": [each], "weight_decay": 2 * (each.ndim > 1)} for each in parameters]
        return torch.optim.AdamW(groups, lr, eps=1.5e-4)

    def weights(**settings):
        learner = glueq.Learner(
            VECTOR, TWO, learning_rate=0.05, layer="4 tanh", kernels=kernels, **settings
        )
        fill(learner, VECTOR, 12)
        for _ in range(5):
            learner.train()
        return np.concatenate([each.ravel() for each in learner.get_weights().values()])

    expected = weights(update_rule=adamw)
    built_in = weights(update_rule="adam", adam_epsilon=1.5e-4, weight_decay=2)
    np.testing.assert_allclose(built_in, expected, atol=1e-5)
    own = weights(update_rule="torch.optim:Adam", optimizer_arg="eps=1.5e-4", weight_decay=2)
    np.testing.assert_allclose(own, expected, atol=1e-5)


def test_n_and_the_discount_follow_their_schedules_and_begin_again_after_a_reset():
    learner = glueq.Learner(
        VECTOR,
        TWO,
        **{"n_step_schedule": "linear(3, 1, 20)", "discount_schedule": "linear(0.25, 0.75, 20)"},
        **{"reset_interval": 30, "reset_count": 1},
    )
    found = []
    for _ in range(6):
        fill(learner, VECTOR, 10)
        learner.train()
        found.append((learner.last_batch["rewards"].max(), learner.last_batch["discounts"].min()))
    middle, late, early = (1.5, 0.25), (1, 0.75), (1 + 1 / 4 + 1 / 16, 1 / 64)
    np.testing.assert_allclose(found, [middle, late, early, middle, late, late])


def test_a_reset_redraws_the_head_shrinks_the_encoder_and_copies_the_target():
    learner = glueq.Learner(
        IMAGE, TWO, network_type="fast", learning_rate=0, reset_interval=10, reset_keep=0.75
    )
    learner.set_weights({name: 0 * each + 4 for name, each in learner.get_weights().items()})
    for steps, means in ((9, (4, 4, 4)), (1, (3, 0, 0)), (9, (3, 0, 0)), (1, (2.25, 0, 0))):
        fill(learner, IMAGE, steps)
        learner.train()
        for weights in (learner.get_weights(), learner.get_weights(target=True)):
            layers = [weights[f"{name}.weight"] for name in ("branch1_conv2", "dense1", "output")]
            np.testing.assert_allclose([each.mean() for each in layers], means, atol=0.01)
    assert all(each.std() > 0 for each in layers)


def test_after_a_reset_adam_takes_a_first_step_again():
    learner = glueq.Learner(
        IMAGE,
        TWO,
        network_type="fast",
        update_rule="adam",
        adam_epsilon=1e-12,
        learning_rate=1e-3,
        reset_interval=10,
        reset_keep=1,
    )
    fill(learner, IMAGE, 9)
    for _ in range(3):
        learner.train()
    fill(learner, IMAGE, 1)
    before = learner.get_weights()["branch1_conv1.bias"]
    learner.train()
    moves = learner.get_weights()["branch1_conv1.bias"] - before
    np.testing.assert_allclose(abs(moves), 1e-3, rtol=1e-3)


@pytest.mark.parametrize("env", ["CartPole-v1", "glueq/Catch-v0"])
def test_a_wide_support_begins_with_q_values_well_below_one_reward(env):
    run = train_in_process(env=env, epochs=1, steps_per_epoch=400, test_length=1)
    assert abs(run.results[0]["mean_q"]) < 0.2
