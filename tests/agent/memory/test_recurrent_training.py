"""Recurrent DQN and PPO: what they learn from, what they combine with, and exact resuming."""

import functools
import json

import numpy as np
import pytest
import torch
from gymnasium import spaces

import glueq
from glueq.storage.network_file import read_network

from memory_support import DQN, PPO, Contrary, Witness, spec
from plugin_support import command, refusal
from support import ROOT, logged, outcome, train_in_process
from user_environments import Sampled
from user_environments import spec as users

STILL = {"learning_rate": 0, "normalise_observations": False, "rewards": "raw", "discount": 0.5}
EXAMPLES = ROOT / "examples"
PARTS = spaces.Dict(camera=spaces.Box(0, 255, (10, 10), np.uint8), dial=spaces.Discrete(3))
MIXED = spaces.Dict(keys=spaces.MultiDiscrete([2, 3], start=[1, 0]), arm=spaces.Box(-1, 3, (2,)))


def witnessed(settings, addon=Witness):
    """Every update's batch. The add-on itself holds the sequences against the stored memories."""
    addon.seen.clear()
    train_in_process(**settings | STILL, env=spec("Numbered"), addon=addon, write="nothing")
    assert len(addon.seen) > 8
    return addon.seen


@pytest.mark.parametrize(
    "more",
    [{}, {"recurrent": "lstm", "replay": "prioritised"}, {"burn_in_steps": 0, "phi_length": 2}],
    ids=str,
)
def test_replayed_steps_have_their_own_episodes_returns_through_time_limits_and_wrapping(more):
    batches = witnessed(DQN | {"correct_returns": False, "atoms": 0} | more)
    for batch in batches:
        now, later = batch.states[0][:, -1], batch.next_states[0][:, -1]
        (names, steps, lengths), reached = now.T, later[:, 1]
        assert (later[:, 0] == names).all()
        assert (steps < lengths).all()
        assert (reached == torch.minimum(steps + 3, lengths)).all()
        returns = sum(0.5**k * (steps + k + 1) * (steps + k < lengths) for k in range(3))
        torch.testing.assert_close(batch.rewards, returns)
        has_ended = (reached == lengths) & (lengths % 2 == 1)
        torch.testing.assert_close(batch.discounts, 0.5 ** (reached - steps) * ~has_ended)
        contexts = batch.states[1][:, 0]
        assert (contexts[:, -1] == steps).all()  # the last reward
        assert (contexts.any(dim=1) == (steps > 0)).all()
        # Filler repeats the step before it, and has no weight.
        by_sequence = now.view(3, 6, 3)
        is_repeat = (by_sequence[:, 1:] == by_sequence[:, :-1]).all(dim=2)
        assert (is_repeat == (batch.weights.view(3, 6)[:, 1:] == 0)).all()
    assert any((batch.weights == 0).any() for batch in batches)


def test_the_core_reads_the_action_that_an_add_on_took():
    for batch in witnessed(DQN | {"n_step": 1}, Contrary):
        assert (batch.next_states[1][:, 0, -4:-1].argmax(dim=1) == batch.actions).all()


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_ppo_learns_from_each_step_once_in_a_pass_and_from_no_filler(cell):
    batches = witnessed(PPO | {"recurrent": cell, "rollout_passes": 1, "batch_size": 12})
    counted = [tuple(x.tolist()) for b in batches for x in b.states[0][b.weights > 0, 0]]
    assert len(set(counted)) == len(counted) >= 160
    for batch in batches:
        assert batch.weights.mean().item() == pytest.approx(1)
        assert (batch.next_states[1][:, 0, -5:-2].argmax(dim=1) == batch.actions).all()


RECALLING = {
    "dqn": {"recurrent": "gru", "max_steps": 9000, "sequence_steps": 8, "batch_size": 64},
    # In a shorter run, the seed and the processor's rounding decide whether PPO tells all apart.
    "ppo": {"recurrent": "lstm", "max_steps": 40_000},
}


@pytest.mark.parametrize("agent", RECALLING)
def test_it_learns_to_recall_a_cue_under_masks(agent):
    settings = {"env": spec("Recall"), "agent": agent, **RECALLING[agent]}
    run = train_in_process(**settings, threads=1, test_length=0)
    flags = f"--env={spec('Recall')}", "--episodes=60", "--json"
    assert json.loads(command("eval", run.path, *flags).out)["mean"] > 0.9  # chance is a third


class StopAt(glueq.Callback):
    def __init__(self, step):
        self.step, self.has_stopped = step, False

    def on_step(self, progress, step):
        if progress.step >= self.step and not self.has_stopped:
            self.has_stopped = True
            progress.stop()


MASKED, CATCH = {"env": users("Masked")}, {"env": "glueq/Catch-v0"}
COMBINATIONS = {
    "masks and priorities": DQN | MASKED | {"replay": "prioritised", "double_q": True},
    "C51 and noise": DQN | MASKED | {"hl_gauss": 0, "noisy": 0.5, "recurrent": "lstm"},
    "quantiles and resets": DQN
    | MASKED
    | {"quantiles": 5, "reset_interval": 70, "munchausen": 0.9},
    "action input": DQN | MASKED | {"action_input": True, "atoms": 0, "reward_input": False},
    "shifted images": DQN | CATCH | {"random_shift": 1, "phi_length": 2},
    "queued": DQN | CATCH | {"updates": "queued", "device": "cpu", "random_shift": 1},
    "encoder": DQN | MASKED | {"encoder": spec("Encoder")},
    "loss": DQN | MASKED | {"loss": f"{EXAMPLES}/munchausen.py:loss"},
    "auxiliary loss": DQN
    | CATCH
    | {"auxiliary_loss": f"{EXAMPLES}/spr.py:SelfPrediction"}
    | {"augmentation": f"{EXAMPLES}/spr.py:shift"},
    "bonus": DQN | MASKED | {"addon": f"{EXAMPLES}/rnd.py:RandomDistillation"},
    "bootstrapped": DQN | MASKED | {"addon": f"{EXAMPLES}/bootstrapped.py:Bootstrapped"},
    "masked PPO": PPO | MASKED | {"recurrent": "lstm"},
    "queued PPO": PPO | CATCH | {"updates": "queued", "device": "cpu"},
    "PPO with a bonus": PPO | MASKED | {"addon": f"{EXAMPLES}/rnd.py:RandomDistillation"},
}


@pytest.mark.parametrize("name", COMBINATIONS)
def test_a_run_that_stops_in_mid_episode_resumes_bit_for_bit(name):
    settings = COMBINATIONS[name]
    stopped = train_in_process(**settings, callbacks=StopAt(130))
    assert 90 < stopped.statistics["steps"] < 180
    whole = train_in_process(**settings)
    assert outcome(train_in_process(resume=stopped)) == outcome(whole)
    first, last = (read_network(whole.path / f"network_file_{n}.pkl").weights for n in (1, 2))
    assert (first["core.memory_weight"] != last["core.memory_weight"]).any()


@pytest.mark.parametrize("settings", [DQN | {"replay": "prioritised"}, PPO], ids=["dqn", "ppo"])
@pytest.mark.parametrize("other", [{"kernels": "torch"}, {"learners": 2}], ids=str)
def test_plain_torch_and_two_ranks_learn_the_same(settings, other):
    settings = settings | MASKED | {"device": "cpu", "epochs": 1}
    runs = train_in_process(**settings), train_in_process(**settings | other)
    ours, theirs = (read_network(run.path / "network_file_1.pkl").weights for run in runs)
    for name, array in ours.items():
        np.testing.assert_allclose(theirs[name], array, atol=2e-4, err_msg=name)


def test_demonstrations_are_replayed_as_sequences_with_their_last_actions_and_rewards():
    env = f"--env={spec('Numbered')}"
    teacher = train_in_process(**DQN, env=spec("Numbered"))
    assert command("record", teacher.path, env, "--episodes=6", "--test-epsilon=1").status == 0

    class Reader(Witness):
        def loss(self, batch, online, target):
            self.seen.append(batch)
            return glueq.builtin_loss(batch, online, target)

    shown = {"demonstrations": "play.demo", "demonstration_share": 0.4, "replay": "prioritised"}
    for batch in witnessed(DQN | shown | {"n_step": 1}, Reader):
        contexts = batch.next_states[1][:, 0]
        assert contexts[:, :8].any(dim=1).tolist() == [True] * 12 + [False] * 6
        assert (contexts[:, 8:11].argmax(dim=1) == batch.actions).all()
        assert (contexts[:, -1] == batch.rewards).all()


def test_the_flag_alone_chooses_a_preset_and_says_so():
    for flags, preset in [
        (["--env=CartPole-v1"], "recurrent_vectors"),
        (["--env=glueq/Catch-v0"], "recurrent_pictures"),
        (["--rom=pong"], "recurrent_fast"),
        (["--env=Pendulum-v1"], "recurrent_ppo"),
    ]:
        ended = command("train", *flags, "--recurrent=lstm", "--show-settings")
        assert f'preset = "{preset}"' in ended.out
        assert 'recurrent = "lstm"' in ended.out
        assert f"--preset is {preset}" in ended.err


def test_a_training_wrapper_hides_rewards_from_the_core_and_says_so():
    with logged() as said:
        run = train_in_process(**DQN | MASKED, training_wrapper=users("Doubled"))
    assert any("--training-wrapper" in each and "--reward-input is false" in each for each in said)
    assert not read_network(run.path / "network_best.pkl").architecture.core.reads_reward


def test_a_run_goes_on_from_a_recurrent_file_with_its_core():
    env = functools.partial(Sampled, PARTS, MIXED)
    path = train_in_process(**PPO, env=env).path / "network_best.pkl"
    later = train_in_process(env=env, nn_file=path, epochs=1)
    assert later.settings["recurrent_units"] == 8
    with pytest.raises(ValueError, match="--recurrent lstm conflicts with the network file"):
        train_in_process(env=env, nn_file=path, recurrent="lstm")
    with pytest.raises(ValueError, match="a Learner and recurrent cannot combine"):
        glueq.Learner(PARTS, MIXED, nn_file=path, agent="ppo")


@pytest.mark.parametrize(
    "flag",
    [
        "--agent=sarsa",
        "--agent=tabular",
        "--tightening=blend",
        "--act-with-average",
        "--guide=classifier",
        "--network-module=mine:Network",
        "--network-type=ram_dropout",
        "--learners=64",
    ],
)
def test_what_cannot_combine_is_refused_by_name(flag):
    words = "--env=glueq/Tiger-v0", "--recurrent=gru", flag, "--show-settings"
    message = refusal(command("train", *words))
    assert flag.partition("=")[0] in message
    assert "--recurrent" in message or "--sequence-steps" in message
