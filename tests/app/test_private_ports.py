"""Where no private socket can be made, the port that takes its place needs keys."""

import os
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import zmq

import glueq
from glueq.glue.zmq import sockets

from support import flags, started, wait_until

TABLE = {"env": "FrozenLake-v1", "agent": "random", "test_episodes": 1, "epochs": 1}


@pytest.fixture
def long_tmpdir(tmp_path):
    (folder := tmp_path / ("t" * 92)).mkdir()
    return os.environ | {"TMPDIR": str(folder)}


def addresses_of(process):
    """Those of the ports on which the process or its children listen."""
    ids = {process.pid, *(each.pid for each in psutil.Process(process.pid).children(True))}
    listening = (c for c in psutil.net_connections() if c.pid in ids and c.status == "LISTEN")
    return [f"tcp://127.0.0.1:{each.laddr.port}" for each in listening]


def assert_needs_keys(address):
    with pytest.raises(ValueError, match="refused the connection: check that both ends use keys"):
        glueq.PolicyClient(address)


@pytest.mark.parametrize("launcher", ["command", "python"])
def test_training_admits_only_its_own_roles(launcher, long_tmpdir):
    settings = TABLE | {"steps_per_epoch": 10**9, "run_dir": "run"}
    words = ["-m", "glueq", "train", *flags(**settings)]
    if launcher == "python":
        words = ["-c", f"import glueq; glueq.train(**{settings})"]
    with started(*words, program=[sys.executable], env=long_tmpdir) as train:
        log = Path("run/learning.csv")
        wait_until(lambda: log.exists() and len(log.read_bytes().splitlines()) > 1)
        (address,) = addresses_of(train)
        assert_needs_keys(address)


def test_serving_admits_only_clients_with_the_keys_that_it_names(long_tmpdir):
    with started("serve", "pong", env=long_tmpdir) as server:
        address = server.stdout.readline().split()[-1]
        keys = server.stdout.readline().removeprefix("Keys: ").strip()
        assert addresses_of(server) == [address]
        assert_needs_keys(address)
        with glueq.PolicyClient(address, keys=keys) as client:
            assert client.act(np.zeros((84, 84), np.uint8)) in range(6)


def test_a_platform_without_ipc_gets_keys_unless_the_user_brings_some(monkeypatch, tmp_path):
    monkeypatch.setattr(zmq, "has", lambda feature: False)
    assert sockets.private_endpoint(tmp_path, "mine") == (sockets.ANY_LOOPBACK_PORT, "mine")
    secrets = Path(sockets.private_endpoint(tmp_path).keys).glob("*.key_secret")
    assert sorted(path.stem for path in secrets) == ["client", "experiment"]
