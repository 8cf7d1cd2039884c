"""Several learners give one learner's run, within rounding."""

import json
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import glueq
from glueq.agent import compute
from glueq.agent.backends.distributed import lead
from glueq.agent.backends.distributed.collectives import FlatBuffer
from glueq.agent.backends.distributed.rendezvous import ChildRanks, Ranks
from glueq.agent.config import ComputeSettings
from glueq.common.errors import BadInputError
from glueq.config.schema import RunConfig
from glueq.storage.network_file import read_network
from glueq.sweeps.resources import needs_of

from support import ROOT, TINY_ATARI, outcome, read_csv, train_in_process

SHORT = {"epochs": 1, "test_length": 0, "num_envs": 4, "device": "cpu", "threads": 1}
TAXI = SHORT | {  # it masks its actions
    "env": "Taxi",
    "frame_cap": 25,
    "steps_per_epoch": 100,
    "replay_start_size": 40,
    "max_history": 200,
    "batch_size": 7,
    "update_frequency": 4,
    "freeze_interval": 24,
}
GRID = SHORT | {"env": "glueq/GridWorld-2x2-v0"}
PPO = SHORT | {"agent": "ppo", "steps_per_epoch": 128, "rollout_steps": 64, "rollout_passes": 2}
SWITCHES = {
    "summed": TAXI | {"batch_accumulator": "sum", "update_rule": "sgd", "freeze_interval": -1},
    "rainbow": TAXI | {"atoms": 11, "noisy": 0.5, "double_q": True, "replay": "prioritised"},
    "tightening": TAXI | {"tightening": "blend", "tightening_earlier": True, "n_step": 1},
    "queued": TAXI | {"updates": "queued", "replay": "prioritised", "clip_gradient_norm": 0.01},
    "normalised": TAXI | {"env": "CartPole-v1", "target_tau": 0.1, "freeze_interval": -1},
    "pictures": TAXI | {"env": "glueq/Catch-v0", "precision": "fp32", "adam_epsilon": 1.5e-4},
    "dropout": TINY_ATARI | SHORT | {"network_type": "ram_dropout", "replay_start_size": 90},
    "ppo": PPO | {"env": "Taxi", "frame_cap": 25, "batch_size": 21},
    "td3": {name: value for name, value in TAXI.items() if name != "freeze_interval"}
    | {"env": "Pendulum-v1", "twin_critics": True, "actor_delay": 2}
    | {"target_noise": 0.2, "replay": "prioritised"},
    "ppo with continuous actions": PPO | {"env": "Pendulum-v1", "frame_cap": 25, "batch_size": 21},
    "ppo with too few samples": PPO
    | {"env": "CartPole-v1", "num_envs": 1, "rollout_steps": 1, "steps_per_epoch": 12},
}


@pytest.fixture(scope="module")
def crew_of_two():
    crew = ChildRanks(2, {})
    yield crew
    crew.dismiss()


@pytest.fixture
def train(crew_of_two, monkeypatch):
    """One learner's process serves run after run, as under torchrun, and imports torch once."""
    monkeypatch.setattr(lead, "ChildRanks", lambda size, code: Ranks(crew_of_two.place))
    return train_in_process


def last_weights(run):
    last = max(Path(run).glob("network_file_*.pkl"))
    weights = pickle.loads(last.read_bytes())["weights"]
    return np.concatenate([weights[name].ravel() for name in sorted(weights)])


def check_alike(alone, shared):
    np.testing.assert_allclose(last_weights(shared), last_weights(alone), rtol=0, atol=1e-5)
    assert logged(shared) == pytest.approx(logged(alone), rel=1e-3, abs=1e-5)


def logged(run):
    """Every number in every log but the clock's: losses and metrics among them."""
    rows = [row for path in sorted(run.path.glob("*.csv")) for row in read_csv(path)]
    cells = [text for row in rows for name, text in row.items() if "second" not in name]
    return [float(text) for text in cells if re.match(r"-?\d", text)]


def test_two_learners_give_one_learners_weights_after_100_updates(train):
    settings = TAXI | {"steps_per_epoch": 440, "batch_size": 32, "average_steps": 0}
    alone, shared = train(**settings), train(**settings, learners=2)
    check_alike(alone, shared)
    unlearnt = train(**settings, learning_rate=0)
    assert np.abs(last_weights(alone) - last_weights(unlearnt)).max() > 0.01
    assert json.loads((shared.path / "run.json").read_text())["agent"]["learners"] == 2


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_works_on_a_batch_that_does_not_divide(train, switch):
    check_alike(train(**SWITCHES[switch]), train(**SWITCHES[switch], learners=2))


def test_three_learners_run_a_users_loss_and_module():
    Path("mine.py").write_text(
        "from torch import nn\n"
        "def make(shape, actions, units=1):\n"
        "    layers = nn.Linear(shape[1], units), nn.Tanh(), nn.Linear(units, actions)\n"
        "    return nn.Sequential(nn.Flatten(), *layers)\n"
    )
    settings = TAXI | {"network_module": "mine.py:make", "network_arg": ["units=5"]}
    settings |= {"loss": f"{ROOT}/examples/munchausen.py:loss", "loss_arg": ["alpha=0.5"]}
    check_alike(train_in_process(**settings), train_in_process(**settings, learners=3))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
@pytest.mark.parametrize("switch", ["queued", "ppo"])
def test_two_gpus_give_one_gpus_weights(switch):
    settings = SWITCHES[switch] | {"device": "cuda"}
    check_alike(train_in_process(**settings), train_in_process(**settings, learners=2))


def check_resumes_exactly(settings):
    whole, halted = (train_in_process(**settings | {"epochs": n}, learners=2) for n in (2, 1))
    assert outcome(train_in_process(resume=halted.path, epochs=2)) == outcome(whole)


@pytest.mark.parametrize("switch", ["rainbow", "normalised", "ppo", "td3"])
def test_two_learners_resume_exactly(train, switch):
    check_resumes_exactly(SWITCHES[switch])


def test_a_module_with_statistics_and_dropout_resumes_exactly(monkeypatch, request):
    module = f"{ROOT}/tests/user_networks.py:Wide"
    crew = ChildRanks(2, {"network_module": module})
    request.addfinalizer(crew.dismiss)
    monkeypatch.setattr(lead, "ChildRanks", lambda size, code: Ranks(crew.place))
    check_resumes_exactly(TAXI | {"network_module": module})


def test_frozen_layers_stay_frozen(train):
    donor = train(**SWITCHES["pictures"]).path
    settings = SWITCHES["pictures"] | {"transfer_from": str(donor), "transfer_layers": "1"}
    settings |= {"freeze_transferred": True}
    alone, shared = train(**settings), train(**settings, learners=2)
    check_alike(alone, shared)
    given = read_network(donor).weights
    thawed = train(**settings | {"freeze_transferred": False}, learners=2)
    for run, stays in ((alone, True), (shared, True), (thawed, False)):
        weights = read_network(run.path).weights
        for name in ("branch1_conv1.weight", "branch1_conv1.bias"):
            assert np.array_equal(weights[name], given[name]) == stays


def test_a_resume_may_change_the_learners(train, capsys):
    halted = train(**TAXI)
    check_alike(train(**TAXI | {"epochs": 2}), train(resume=halted.path, epochs=2, learners=2))
    assert "learners 1 is now 2: rounding will differ" in capsys.readouterr().err


def test_two_learners_learn_the_small_grids_q_table(train):
    schedule = {"steps_per_epoch": 1400, "replay_start_size": 200, "update_frequency": 4}
    learning = {"discount": 0.98, "n_step": 1, "rewards": "raw", "clip_delta": 0, "atoms": 0}
    learning |= {"freeze_interval": 40, "average_steps": 0, "learning_rate": 0.003}
    run = train(**GRID, **schedule, **learning, epsilon_min=1, learners=2)
    q_values = glueq.load_network(run.path / "network_file_1.pkl").q_values(np.arange(2))
    expected = [[0.7624, -5, 0.88, 0.7624], [0.7624, 1, 0.88, 0.88]]
    assert q_values == pytest.approx(np.array(expected), abs=0.01)


def test_ppo_with_two_learners_finds_the_best_path_through_it(train):
    settings = GRID | {"steps_per_epoch": 4096, "test_length": 1}
    run = train(**settings, agent="ppo", test_policy="final", learners=2)
    assert run.results[-1]["reward_per_epoch"] == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learners": 8}, "--learners 8 and --batch-size 7 cannot combine"),
        ({"learners": 0}, "learners"),
        (
            {"learners": 2, "loss": lambda batch, online, target: 0},
            "2 and a Python object as --loss",
        ),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(settings, message):
    with pytest.raises(BadInputError, match=message):
        train_in_process(**TAXI | settings)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(("agent", "env"), [("tabular", "Taxi"), ("sarsa", "Taxi")])
def test_other_agents_are_refused(agent, env):
    with pytest.raises(BadInputError, match=f"--learners 2 and --agent {agent} cannot combine"):
        train_in_process(agent=agent, env=env, learners=2)


def test_each_learner_needs_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    lead.check_gpus(torch.device("cuda:2"), 8, on_this_host=2)
    with pytest.raises(BadInputError, match=r"--learners 3 and --device cuda:2 .* finds 4"):
        lead.check_gpus(torch.device("cuda:2"), 3, on_this_host=3)


@pytest.mark.parametrize(
    ("threads", "learners", "each"), [(8, 2, 4), (5, 2, 2), (1, 3, 1), (0, 2, 8), (0, 4, 7)]
)
def test_threads_are_divided_and_a_sweep_asks_for_them(monkeypatch, threads, learners, each):
    monkeypatch.setattr(compute, "usable_cores", lambda: 32)
    given = {"device": "cpu", "threads": threads, "learners": learners}
    assert compute.choose_compute(ComputeSettings(**given), 10**7, {}).threads == each
    if threads:
        given |= {"env_processes": 1, "process_per_copy": False}
        assert needs_of(RunConfig.from_settings(given), None, 1).cores == max(threads, learners)
        assert (
            needs_of(RunConfig.from_settings(given | {"device": "cuda"}), None, 4).gpus == learners
        )


def test_one_learner_needs_none_of_the_teams_machinery(monkeypatch):
    for name in ("lead", "collectives", "rendezvous"):
        monkeypatch.setitem(
            sys.modules, f"glueq.agent.backends.distributed.{name}", None
        )  # importing it fails
    assert last_weights(train_in_process(**TAXI)).any()
    with pytest.raises(ImportError):
        train_in_process(**TAXI, learners=2)


def test_a_bundle_keeps_types_and_layouts():
    kernel = torch.rand(4, 3, 2, 2).to(memory_format=torch.channels_last)
    tensors = [torch.rand(3), kernel, torch.tensor(2**40), torch.tensor([True, False])]
    bundle, copies = FlatBuffer(tensors), [torch.zeros_like(each) for each in tensors]
    bundle.pack(tensors)
    bundle.unpack(copies)
    assert all(map(torch.equal, copies, tensors))
    assert [each.stride() for each in bundle.views] == [each.stride() for each in tensors]
