"""A new network file takes over in mid-episode. One that cannot is named, and changes nothing."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import glueq
from glueq.agent.deploy import server as successors
from glueq.storage.network_file import read_network, write_network

from plugin_support import train
from serving_support import serving, trained
from support import wait_until
from user_environments import spec

OBSERVATIONS = np.random.default_rng(0).uniform(-9, 9, (60, 2))


@pytest.fixture(autouse=True)
def look_often(monkeypatch):
    monkeypatch.setattr(successors, "_LOOK_SECONDS", 0.01)


def actions_of(policy, observations=OBSERVATIONS):
    return list(map(policy.act, observations))


def test_clients_keep_their_histories_and_generators_through_a_change():
    old, new = (run / "network_best.pkl" for run in (trained("stacked"), trained("stacked", 1)))
    before, after = (actions_of(glueq.load_policy(each, test_epsilon=0.3)) for each in (old, new))
    shutil.copy(old, "served.pkl")
    with serving("served.pkl", test_epsilon=0.3) as server:
        clients = {step: glueq.PolicyClient(server.address) for step in range(20, 40)}
        for step, client in clients.items():
            assert actions_of(client, OBSERVATIONS[:step]) == before[:step]
        shutil.copy(new, "served.pkl")
        wait_until(lambda: any("now serving" in each for each in server.notices))
        for step, client in clients.items():
            assert actions_of(client, OBSERVATIONS[step:]) == after[step:] != before[step:]


def test_a_run_that_goes_on_training_is_followed():
    run = train(spec("Walk"))
    with serving(run) as server, glueq.PolicyClient(server.address) as client:
        client.act(OBSERVATIONS[0])
        glueq.train(resume=run, epochs=3, quiet=True)
        wait_until(lambda: server.notices and server.notices[-1].endswith("of step 150"))
        assert actions_of(client) == actions_of(glueq.load_policy(run))


def test_a_damaged_or_unfitting_file_is_named_and_the_old_network_kept():
    path, good = Path("served.pkl"), read_network(trained("stacked"))
    write_network(path, good)
    content, expected = path.read_bytes(), actions_of(glueq.load_policy(path))
    changes = [
        (lambda: path.write_bytes(content[:-50]), "served.pkl is cut off"),
        (path.unlink, "cannot read the network file served.pkl"),
        (lambda: write_network(path, read_network("pong")), "84×84 uint8, not 2 float32"),
        (lambda: write_network(path, read_network(trained("masked"))), "length: 1, not 3"),
        (lambda: write_network(path, read_network(trained("module"))), "pass --network-module"),
        (lambda: write_network(path, good), "now serving"),
    ]
    with serving(path) as server, glueq.PolicyClient(server.address) as client:
        for index, (change, said) in enumerate(changes):
            change()
            wait_until(lambda said=said: server.notices and said in server.notices[-1])
            part = slice(index * 10, index * 10 + 10)
            assert actions_of(client, OBSERVATIONS[part]) == expected[part]
