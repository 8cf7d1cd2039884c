"""Every agent and every part that only touches tensors is replayed. Any other part is named."""

import collections
import itertools
import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from simulated_gpu import CARTPOLE, REPLAYING, SHORT
from torch import nn

import glueq
from glueq.agent.backends.cuda_graph import CudaGraph
from glueq.agent.backends.python_state import PythonState
from glueq.agent.backends.queued import StagedUpdate

from support import ROOT, outcome, train_in_process

PPO = SHORT | {"agent": "ppo", "rollout_steps": 32, "rollout_passes": 4, "batch_size": 16}
DDPG = SHORT | {"agent": "ddpg", "env": "Pendulum-v1", "replay_start_size": 16, "batch_size": 8}
DDPG |= {"update_frequency": 4}
TD3 = DDPG | {"twin_critics": True, "actor_delay": 2, "target_noise": 0.2}
RND = {"addon": f"{ROOT}/examples/rnd.py:RandomDistillation"}
DEEP_SEA = REPLAYING | {"env": "glueq/DeepSea-v0"}


def jitter(observations):
    return observations + 0.1 * torch.randn_like(observations)


class Discounted(nn.Module):
    def __init__(self, sizes):
        super().__init__()

    def bonus(self, steps, online):
        return online.discount**steps.actions


class Decaying(nn.Module):
    """Its schedule is a buffer, which changes in place both in and between updates."""

    def __init__(self, sizes):
        super().__init__()
        self.weight = nn.Buffer(torch.ones(()))

    def act(self, step, online):
        self.weight.fill_(1 / (1 + step.steps))
        return step.actions

    def bonus(self, steps, online):
        return self.weight.mul_(0.9) * torch.rand_like(steps.actions, dtype=torch.float32)


CAPTURED = {
    "sarsa": SHORT | {"agent": "sarsa", "env": "CartPole-v1", "trace_decay": 0},
    "ppo, discrete": PPO | {"env": "CartPole-v1"},
    "ppo, masked": PPO | {"env": "Taxi"},
    "ppo, continuous": PPO | {"env": "Pendulum-v1"},
    "ppo, images": PPO | {"env": "glueq/Catch-v0"},
    "ddpg": DDPG,
    "td3": TD3,
    "sac": DDPG | {"twin_critics": True, "soft_actor": True},
    "rnd": DEEP_SEA | RND,
    "rnd on ppo": PPO | RND | {"env": "Pendulum-v1"},
    "rnd and an encoder on td3": TD3 | RND | {"encoder": f"{ROOT}/tests/user_networks.py:Flat"},
    "bootstrapped": DEEP_SEA
    | {"addon": f"{ROOT}/examples/bootstrapped.py:Bootstrapped", "addon_arg": ["heads=2"]},
    "a loss, and a module with dropout and batch normalisation": CARTPOLE
    | {"loss": f"{ROOT}/examples/munchausen.py:loss", "double_q": True}
    | {"network_module": f"{ROOT}/tests/user_networks.py:Wide"},
    "a discount that changes": CARTPOLE | {"addon": Discounted, "discount": "linear(0.5, 0.9, 99)"},
    "an augmentation and a schedule": CARTPOLE | {"augmentation": jitter, "addon": Decaying},
}


@pytest.fixture
def replayed_updates(replays, monkeypatch):
    """Gains an entry for each update: whether it was a replay."""
    seen, call = [], StagedUpdate.__call__

    def noting(*arguments):
        before = len(replays)
        result = call(*arguments)
        seen.append(len(replays) > before)
        return result

    monkeypatch.setattr(StagedUpdate, "__call__", noting)
    return seen


def messages(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if "CUDA graph" in line]


@pytest.mark.parametrize("case", CAPTURED)
def test_replayed_updates_equal_eager_ones(case, replayed_updates, capsys):
    replayed = outcome(train_in_process(**CAPTURED[case]))
    assert messages(capsys) == []
    assert sum(replayed_updates) >= 3
    assert replayed == outcome(train_in_process(**CAPTURED[case], cuda_graphs=False))


class Scaled(nn.Module):
    """An add-on that multiplies the losses by `self.scale(losses)`."""

    def __init__(self, sizes):
        super().__init__()
        self.count = 1

    def loss(self, batch, online, target):
        losses, priorities, metrics = glueq.builtin_loss(batch, online, target)
        return losses * self.scale(losses.detach()), priorities, metrics


class Counting(Scaled):
    def scale(self, losses):
        self.count += 1
        return 1 + (self.count > 8)


class ChangingLate(Scaled):
    def act(self, step, online):
        if step.steps > 50:
            self.count = 3
        return step.actions

    def scale(self, losses):
        return self.count


def scaled_by(function):
    return {"addon": type("Mine", (Scaled,), {"scale": staticmethod(function)})}


REFUSED = {
    "counter": ({"addon": Counting}, "Counting changes `self.count`"),
    "late change": ({"addon": ChangingLate}, "ChangingLate changes `self.count`"),
    "numpy": (scaled_by(lambda x: 1 + (np.random.rand() < 0.2)), "Mine draws from `np.random`"),
    "random": (scaled_by(lambda x: random.random()), "Mine draws from `random`"),
    "host": (scaled_by(lambda x: torch.rand(())), "not on the GPU (rand at test_captured_parts"),
    "wait": (scaled_by(lambda x: 2 if x.mean() > 1 else 1), "Mine waits for the GPU (__bool__ at"),
    "upload": (scaled_by(lambda x: x.new_tensor(2.0)), "Mine copies numbers from the host"),
    "file": (scaled_by(lambda x: Path(__file__).read_bytes()[0]), "Mine uses a file at test_"),
    "flag file": (scaled_by(lambda x: 1 + Path("stop").exists()), "Mine uses a file at test_"),
    "variable": (scaled_by(lambda x: int(os.getenv("SCALE", "1"))), "uses an environment variable"),
    "optimizer": ({"update_rule": "torch.optim:SGD"}, "torch.optim:SGD is a torch optimizer"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_part_that_a_graph_would_freeze_is_named_and_runs_eagerly(case, replayed_updates, capsys):
    parts, cause = REFUSED[case]
    watched = outcome(train_in_process(**CARTPOLE | parts))
    (message,) = messages(capsys)
    assert cause in message
    assert any(replayed_updates) == (case == "late change") and not replayed_updates[-1]
    assert watched == outcome(train_in_process(**CARTPOLE | parts, cuda_graphs=False))


def test_a_wait_that_only_the_capture_finds_is_named_too(pretend, capsys):
    """This is not for a real GPU, since torch does not undo all of a failed capture."""
    settings = CARTPOLE | scaled_by(lambda x: torch.where(x > 0)[0].sum() + torch.rand_like(x))
    watched = outcome(train_in_process(**settings))
    (message,) = messages(capsys)
    assert "Mine failed in the capture (CUDA error: operation not permitted" in message
    assert watched == outcome(train_in_process(**settings, cuda_graphs=False))


@pytest.mark.parametrize("case", ["bootstrapped", "an augmentation and a schedule"])
def test_a_run_with_captured_parts_resumes_exactly(case, replayed_updates):
    whole, halted = (train_in_process(**CAPTURED[case] | {"epochs": epochs}) for epochs in (2, 1))
    replayed_updates.clear()
    objects = {name: part for name, part in CAPTURED[case].items() if callable(part)}
    assert outcome(train_in_process(resume=halted.path, epochs=2, **objects)) == outcome(whole)
    assert sum(replayed_updates) >= 3


def test_numbers_that_vary_for_an_unseen_reason_are_found(replayed_updates, capsys, monkeypatch):
    monkeypatch.setattr(np, "unseen", itertools.count(1), raising=False)
    train_in_process(**CARTPOLE | scaled_by(lambda x: next(np.unseen)))
    (message,) = messages(capsys)
    assert "Mine varies its operations or their numbers (mul at test_captured_parts" in message
    assert not any(replayed_updates)


CALLS = 0


def count_globally():
    global CALLS
    CALLS += 1


def count_in_a_closure():
    calls = 0

    @torch.no_grad()
    def count():
        nonlocal calls
        calls += 1

    return count


class Changing(nn.Module):
    shared = 0

    def __init__(self, change):
        super().__init__()
        self.change, self.mean, self.layer = change, nn.Buffer(torch.ones(2)), nn.Dropout()
        self.table, self.visits, self.recent = np.zeros(3), collections.Counter(), [[0]]

    def forward(self):
        self.change(self)


@pytest.mark.parametrize(
    ("code", "named"),
    [
        (lambda: count_globally(), "`CALLS`"),
        (count_in_a_closure(), "`calls`"),
        (Changing(lambda self: setattr(self, "mean", self.mean + 1)), "`self.mean`"),
        (Changing(lambda self: setattr(self.mean, "data", self.mean + 1)), "`self.mean`"),
        (Changing(lambda self: setattr(self.layer, "p", 0.1)), "`self.layer.p`"),
        (Changing(lambda self: setattr(self, "new", 1)), "attributes of self"),
        (Changing(lambda self: setattr(Changing, "shared", object())), "`Changing.shared`"),
        (Changing(lambda self: self.table.fill(1)), "`self.table`"),
        (Changing(lambda self: self.visits.update("a")), "`self.visits`"),
        (Changing(lambda self: self.recent[0].pop()), "`self.recent[0]`"),
        (lambda own=np.random.default_rng(0): own.random(), "a Generator"),  # noqa: B008
        (lambda own=random.Random(0): own.random(), "a Random"),  # noqa: B008
        (lambda: time.time(), "clock"),
        (Changing(lambda self: self.mean.grad), "`.grad`"),
    ],
)
def test_python_state_that_changes_is_named(code, named, monkeypatch):
    monkeypatch.setattr(Changing, "shared", 0)
    state = PythonState(code)
    code()
    assert named in state.fault()


def test_a_tensor_that_changes_in_place_is_no_python_state():
    module = Changing(lambda self: (self.mean.add_(1), self.eval()))
    state = PythonState(module)
    module()
    assert state.fault() == ""


def test_a_replay_draws_anew_on_the_gpu_and_freezes_what_the_host_drew(pretend):
    def draws(call):
        return [(torch.manual_seed(seed), call().tolist())[1] for seed in range(6)]

    def on_gpu():
        return torch.rand(2, device="cuda")

    def on_host():
        return torch.full((2,), torch.rand(()).item(), device="cuda")

    device = torch.device("cuda:0")
    assert draws(CudaGraph(on_gpu, "drawing", device)) == draws(on_gpu)
    assert draws(CudaGraph(on_host, "drawing", device))[3:] == [draws(on_host)[3]] * 3
