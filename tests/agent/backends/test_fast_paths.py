"""Each tuned path gives what the plain one does."""

import numpy as np
import pytest
import torch

import glueq
from glueq.agent.backends import frame_mirror
from glueq.agent.backends.queued import StagedActing
from glueq.agent.compute import Compute
from glueq.agent.networks.network import Network
from glueq.agent.networks.preprocessing import to_arrays
from glueq.agent.replay.config import ReplaySettings
from glueq.agent.replay.memory import frame_fields
from glueq.config.options import read_settings
from glueq.glue.spaces import Box, Dict, Discrete
from glueq.launch.peers import remote_peers
from glueq.launch.request import make_request

from planned import q_network
from support import CATCH, train_in_process

MIXED = Dict(
    {"colour": Box((9, 9, 3), "uint8", (0,), (255,)), "v": Box((2,), "float32"), "d": Discrete(3)}
)
# With an update a round, queueing changes no draw.
ONE_A_ROUND = CATCH | {"num_envs": 4, "update_frequency": 4, "epochs": 1, "test_length": 0}


def build(space, compute, **settings):
    architecture, weights = q_network(space, 3, **settings)
    return Network(architecture, weights, compute)


def random_stacks(network, rows):
    random, architecture = np.random.default_rng(1), network.architecture
    return {
        leaf: random.uniform(0, 3 if leaf == "d" else 255, (4, rows, *field.shape)).astype(
            field.dtype
        )
        for leaf, field in frame_fields(architecture, ReplaySettings()).items()
    }


@pytest.mark.parametrize("rule", ["adam", "deepmind_rmsprop", "sgd"])
def test_queued_updates_learn_what_direct_ones_do(rule, device):

    settings = ONE_A_ROUND | {"update_rule": rule, "device": device, "steps_per_epoch": 80}
    screens = np.random.default_rng(0).integers(256, size=(5, 4, 8, 5), dtype="u1")
    direct, queued, untrained = (
        glueq.load_network(train_in_process(**settings | more)).q_values(screens)
        for more in ({"updates": "direct"}, {"updates": "queued"}, {"learning_rate": 0})
    )
    assert abs(direct - queued).max() < 0.02 * abs(direct - untrained).max()


def test_frames_gathered_on_the_device_are_laid_out_as_the_hosts_are(device):
    network = build(MIXED, Compute(torch.device(device)), network_type="fast")
    architecture, stacks = network.architecture, random_stacks(network, 5)
    fields = frame_fields(architecture, ReplaySettings())
    mirror, slots = (
        frame_mirror.FrameMirror(architecture, fields, 20, torch.device(device)),
        np.arange(20),
    )
    mirror.write(slots, {leaf: each.reshape(20, *each.shape[2:]) for leaf, each in stacks.items()})
    gathered = mirror.gather(torch.tensor(slots.reshape(4, 5).T, device=device))
    np.testing.assert_equal([x.cpu().numpy() for x in gathered], to_arrays(architecture, stacks))


def test_staged_acting_pads_any_batch_and_follows_the_weights(device):
    compute = Compute(torch.device(device), cuda_graphs=device == "cuda")
    network = build(MIXED, compute, network_type="fast", noisy=0.5)
    acting, random = StagedActing(network), np.random.default_rng(0)
    for rows in (3, 1, 4, 3, 3, 4, 3):
        network.set_weights({"output.bias": random.normal(size=3).astype("f4")})
        stacks, noise = random_stacks(network, rows), network.draw_noise(random)
        np.testing.assert_allclose(acting(stacks, noise), network.predict(stacks, noise), atol=1e-2)


@pytest.mark.parametrize(
    ("settings", "cores", "processes"),
    [
        ({}, 2, 1),
        ({}, 16, 2),
        ({"preset": "large"}, 16, 14),
        ({"preset": "nature"}, 16, 1),
        ({"env": "CartPole-v1"}, 16, 1),
        ({"env_processes": 3}, 2, 3),
    ],
)
def test_emulators_spread_over_spare_cores(settings, cores, processes, monkeypatch):
    monkeypatch.setattr("glueq.launch.peers.usable_cores", lambda: cores)
    assert remote_peers(make_request(read_settings(settings)))["environment"] == processes
