"""Whole runs on the CPU kernels."""

import json
import pickle

import numpy as np
import pytest

from glueq.agent.kernels import library
from glueq.common.errors import BadInputError, DivergedError

from support import CATCH, TINY_ATARI, outcome, train_in_process

ON_CPU = {"device": "cpu", "epochs": 1, "test_length": 0}
PONG = TINY_ATARI | ON_CPU | {"steps_per_epoch": 160, "batch_size": 9}


def kernels_of(run):
    return json.loads((run.path / "run.json").read_text())["agent"]["kernels"]


def test_the_instruction_sets_are_those_that_torch_finds():
    from torch.backends.cpu import get_cpu_capability

    expected = {"AVX2": "avx2", "AVX512": "avx512"}.get(get_cpu_capability(), "generic")
    assert expected in library.instruction_sets()


def test_threads_change_no_bit_and_the_kernels_are_named(capsys):
    one, three = (train_in_process(**PONG | {"threads": n, "quiet": False}) for n in (1, 3))
    assert outcome(one) == outcome(three)
    assert kernels_of(one) == library.instruction_sets()[-1]
    assert f", {kernels_of(one)} kernels, 3 threads" in capsys.readouterr().out


@pytest.mark.parametrize(
    "settings",
    [
        {"update_rule": "adam", "momentum": 0.5},
        {"atoms": 11, "noisy": 0.5, "double_q": True},
        {"agent": "ppo", "rollout_steps": 32, "replay_start_size": None, "max_history": None},
    ],
    ids=["dqn", "rainbow", "ppo"],
)
def test_every_instruction_set_learns_what_torch_does(settings):
    settings = CATCH | ON_CPU | {"steps_per_epoch": 64, "replay_start_size": 32} | settings
    settings = {name: value for name, value in settings.items() if value is not None}

    def weights(**more):
        run = train_in_process(**settings | more)
        assert kernels_of(run) == more["kernels"]
        stored = pickle.loads((run.path / "network_best.pkl").read_bytes())
        return np.concatenate([w.ravel() for w in stored["weights"].values()])

    expected = weights(kernels="torch")
    learnt = np.linalg.norm(expected - weights(kernels="torch", learning_rate=0))
    for name in library.instruction_sets():
        assert np.linalg.norm(weights(kernels=name) - expected) < 0.01 * learnt


@pytest.mark.parametrize("network_type", ["fast", "nips"])
def test_a_run_that_diverges_stops(network_type):
    ruinous = {"update_rule": "sgd", "learning_rate": 1e18, "weight_decay": 0}
    with pytest.raises(DivergedError, match=r"NaN|infinite"):
        train_in_process(**CATCH | ON_CPU | ruinous, network_type=network_type)


@pytest.mark.parametrize(
    ("available", "wanted", "chosen"),
    [
        (["generic", "avx2"], "auto", "avx2"),
        (["generic", "avx2"], "generic", "generic"),
        (["generic", "avx2", "avx512"], "auto", "avx512"),
        (["generic", "avx2", "avx512"], "torch", "torch"),
    ],
)
def test_the_choice_of_kernels(monkeypatch, available, wanted, chosen):
    monkeypatch.setattr(library, "instruction_sets", lambda: available)
    assert library.choose_kernels(wanted) == chosen


def test_kernels_that_cannot_run_are_refused(monkeypatch):
    monkeypatch.setattr(library, "instruction_sets", lambda: ["generic"])
    with pytest.raises(BadInputError, match="--kernels avx2, but this processor lacks it"):
        train_in_process(**CATCH | ON_CPU, kernels="avx2")
