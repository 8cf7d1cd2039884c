"""A replay on the CPU gives the bits that calling the function gives."""

import pytest
import torch

from glueq.agent.backends import direct, recording
from glueq.agent.backends.recording import Recording, perform

from support import CATCH, TINY, outcome, train_in_process

SHORT = {"epochs": 1, "device": "cpu"}
VECTORS = TINY | SHORT | {"env": "CartPole-v1", "batch_size": 16}
PICTURES = CATCH | SHORT
RUNS = {
    "vectors": VECTORS,
    "scalar": VECTORS
    | {"atoms": 0, "update_rule": "deepmind_rmsprop", "momentum": 0.5, "l1": 1e-4},
    "quantiles": VECTORS | {"quantiles": 5, "target_tau": 0.1, "clip_gradient_norm": 0.1},
    "rainbow": PICTURES | {"hl_gauss": 0, "noisy": 0.5, "double_q": True, "replay": "prioritised"},
    "pictures": PICTURES | {"munchausen": 0.9, "random_shift": 1, "reset_interval": 40},
    "impala": PICTURES | {"network_type": "impala", "batch_size": 4},
    "tightening": VECTORS | {"tightening": "penalty", "atoms": 0, "n_step": 1},
    "ppo": SHORT
    | {
        "env": "CartPole-v1",
        "agent": "ppo",
        "steps_per_epoch": 256,
        "rollout_steps": 128,
        "test_length": 0,
    },
    "gaussian": SHORT
    | {
        "env": "Pendulum-v1",
        "agent": "ppo",
        "steps_per_epoch": 256,
        "rollout_steps": 128,
        "test_length": 0,
    },
    "td3": TINY
    | SHORT
    | {"env": "Pendulum-v1", "twin_critics": True, "actor_delay": 2, "target_noise": 0.2},
    "sac": TINY | SHORT | {"env": "Pendulum-v1", "twin_critics": True, "soft_actor": True},
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_replays_its_updates_and_equals_one_that_does_not(name, monkeypatch):
    made = []
    monkeypatch.setattr(direct, "Recording", lambda work: made.append(Recording(work)) or made[-1])
    replayed = outcome(train_in_process(**RUNS[name]))
    assert any(each.is_replayed for each in made)
    assert not any(each.fault for each in made)
    monkeypatch.setattr(recording, "_WARM_UP_CALLS", 10**9)
    assert outcome(train_in_process(**RUNS[name])) == replayed


def accumulating(x, total):
    count = torch.zeros(3)  # it looks like a constant, but is written to afterwards
    count += x
    total.add_(count * torch.arange(3))
    return total.clone()


def differentiating(x, total):
    weight = total.detach().requires_grad_()
    (gradient,) = torch.autograd.grad((weight * x).tanh().max(), weight)
    return total.sub_(gradient, alpha=0.1) + 0


FUNCTIONS = {
    "accumulating": (accumulating, True),
    "differentiating": (differentiating, True),
    "sorting": (lambda x, total: x.sort().indices[1:] * 2, True),
    "reading a value": (lambda x, total: total + x.sum().item(), False),
    "masking": (lambda x, total: x[x > 0], False),
    "drawing": (lambda x, total: x + torch.rand(3), False),
    "drawing in place": (lambda x, total: x + total.normal_(), False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_replayed_only_where_that_is_right(name):
    function, can_be_replayed = FUNCTIONS[name]
    x, total, other_total = torch.zeros(3), torch.ones(3), torch.ones(3)
    recorded = Recording(lambda: function(x, total))
    for seed in range(8):
        x.normal_(generator=torch.Generator().manual_seed(seed))
        torch.manual_seed(seed)
        found = recorded()
        torch.manual_seed(seed)
        assert torch.equal(found, function(x, other_total))
    assert recorded.is_replayed == can_be_replayed


def test_work_outside_torch_is_replayed_in_its_turn():
    x, seen = torch.zeros(()), []

    def work():
        doubled = x * 2
        perform(lambda: seen.append(doubled.item()))
        return doubled.zero_()

    recorded = Recording(work)
    for number in range(6):
        x.fill_(number)
        recorded()
    assert recorded.is_replayed and seen == [0, 2, 4, 6, 8, 10]
