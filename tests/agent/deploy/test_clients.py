"""Clients that stall, vanish or send rubbish, and servers that are full, guarded or gone."""

import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import zmq

import glueq
from glueq.glue.zmq import policy_hub
from glueq.glue.zmq.protocol import Codec

from plugin_support import command, refusal, train
from serving_support import RawClient, serving, trained
from support import started, wait_until
from user_environments import spec

HERE = [1.0, 2.0]


@pytest.fixture(autouse=True)
def ping_often(monkeypatch):
    monkeypatch.setattr(policy_hub, "_PING_SECONDS", 0.02)


def test_rubbish_is_named_to_its_sender_and_the_others_go_on():
    random = np.random.default_rng(0)
    with serving(trained("stacked")) as server, glueq.PolicyClient(server.address) as good:
        action = good.act(HERE)
        act = Codec().encode("act", {"observation": np.float32(HERE)})
        rubbish = [
            ([b""], "malformed header"),
            *(([random.bytes(30)], "malformed header") for _ in range(5)),
            (act[:1], "frame is missing"),
            ([*act, b"more"], "more frames"),
            ([*act, *[b""] * 1000], "256 arrays"),
            ([bytes(2**19 + 1)], "512 KiB"),
            ([*act, *[bytes(2**22)] * 3], "8 MiB"),
            ([b"\x92\xa3act\x81\xabobservation" + b"\x91" * 10**5 + b"\x01"], "malformed"),
            (Codec().encode("init"), "'init' in place of 'act'"),
        ]
        for frames, cause in rubbish:
            with RawClient(server.address) as bad:
                bad.socket.send_multipart(frames)
                name, goodbye = bad.receive()
            assert name == "goodbye"
            assert cause in goodbye["reason"]
            assert cause in server.notices[-1]
            assert good.act(HERE) == action
        assert server.histories() == 1


@pytest.mark.parametrize(
    ("name", "body", "cause"),
    [
        ("hello", {"version": 2, "role": "client"}, "version 2"),
        ("hello", {"version": 1, "role": "agent"}, "no experiment"),
        ("hello", {"version": 1, "role": "client", "copy": -1}, "copy"),
        ("act", {"observation": HERE}, "in place of 'hello'"),
    ],
)
def test_a_stranger_is_told_why_not(name, body, cause):
    with serving(trained("stacked")) as server, RawClient(server.address, False) as stranger:
        stranger.send(name, body)
        assert cause in stranger.receive()[1]["reason"]
        assert server.histories() == 0


def test_a_client_that_vanishes_or_sends_a_huge_frame_is_forgotten():
    with serving(trained("stacked")) as server, RawClient(server.address) as huge:
        with RawClient(server.address) as vanishing:
            for client in (huge, vanishing):
                client.send("act", {"observation": HERE})
                assert client.receive()[0] == "act"
            assert server.histories() == 2
        wait_until(lambda: server.histories() == 1)
        huge.socket.send(bytes(2**24))
        wait_until(lambda: server.histories() == 0)


def test_a_client_that_floods_and_never_reads_gets_one_turn_in_a_round():
    with (
        serving(trained("table")) as server,
        RawClient(server.address) as flooder,
        glueq.PolicyClient(server.address) as good,
    ):
        player, batches, flooded = server.server.policy._player, [], threading.Event()
        own_play = player.play
        player.play = lambda batch, epsilon: (
            flooded.wait(),
            batches.append(batch.copies),
            own_play(batch, epsilon),
        )[-1]
        for _ in range(900):
            flooder.send("act", {"observation": [4, 0]})
        threading.Timer(0.2, flooded.set).start()
        good.act([4, 0])
        assert 2 in [copy for batch in batches[:4] for copy in batch]
        assert all(len(set(batch)) == len(batch) for batch in batches)


def test_a_stalled_client_is_forgotten_and_may_start_anew():
    with (
        serving(trained("stacked"), idle_seconds=0.3) as server,
        glueq.PolicyClient(server.address) as stalled,
        glueq.PolicyClient(server.address) as between_episodes,
    ):
        action = stalled.act(HERE)
        wait_until(lambda: len(server.notices) == 2)
        assert server.histories() == 0
        with pytest.raises(ConnectionError, match=r"silent for --idle-seconds 0\.3"):
            stalled.act(HERE)
        with pytest.raises(ConnectionError, match=r"reset\(\) starts anew"):
            stalled.act(HERE)
        stalled.reset()
        assert stalled.act(HERE) == between_episodes.act(HERE) == action


def test_a_full_server_says_so_until_someone_leaves():
    with serving(trained("stacked"), max_clients=1) as server:
        with (
            glueq.PolicyClient(server.address),
            pytest.raises(ConnectionError, match="full, at --max-clients 1"),
        ):
            glueq.PolicyClient(server.address)
        wait_until(lambda: server.histories() == 0)
        assert glueq.PolicyClient(server.address).act(HERE) in range(3)
        wait_until(lambda: server.histories() == 0)  # nobody closed that one


def test_only_known_keys_are_admitted():
    assert command("keys", "keys", "experiment", "robot").status == 0
    assert command("keys", "other", "robot").status == 0
    shutil.copy("keys/experiment.key", "other")
    with serving(trained("stacked"), keys="keys") as server:
        for keys in ("", "other"):
            with pytest.raises(ValueError, match="refused the connection"):
                glueq.PolicyClient(server.address, keys=keys)
        with glueq.PolicyClient(server.address, keys=Path("keys")) as client:
            assert client.act(HERE) in range(3)


@pytest.mark.skipif(sys.platform == "win32", reason="needs ipc")
def test_bad_places_are_refused_and_nothing_there_is_lost():
    run = trained("stacked")
    assert "needs --keys" in refusal(command("serve", run, "--address=tcp://0.0.0.0:*"))
    assert "neither" in refusal(command("serve", run, "--address=5555"))
    Path("notes").write_text("mine")
    assert "a file has that name" in refusal(command("serve", run, "--address=ipc://notes"))
    assert Path("notes").read_text() == "mine"
    for address in ("ipc://policy", "tcp://127.0.0.1:*"):
        with serving(run, address=address) as server:
            assert "in use" in refusal(command("serve", run, "--address", server.address))
            assert glueq.PolicyClient(server.address).act(HERE) in range(3)


@pytest.mark.parametrize("name", ["serve", "export"])
def test_wrappers_and_modules_are_named_until_waived_or_supplied(name):
    wrapped = train(spec("Walk"), wrapper=[spec("Smoothed")])
    assert "Smoothed; wrap your environment likewise" in refusal(command(name, wrapped))
    with serving(wrapped, waive_wrappers=True) as server:
        assert glueq.PolicyClient(server.address).act(HERE) in range(3)
    file = trained("module") / "network_best.pkl"
    assert "pass --network-module user_networks.py:Wide" in refusal(command(name, file))
    assert "has no such module" in refusal(command(name, "pong", "--network-module=a.py:B"))
    assert "records its own" in refusal(command(name, "pong", "--resize-method=crop"))
    assert "cannot read" in refusal(command(name, "absent.pkl"))


def test_a_client_gives_up_on_a_server_that_never_answers():
    with zmq.Context() as context, context.socket(zmq.ROUTER) as silent:
        silent.bind("tcp://127.0.0.1:*")
        with pytest.raises(ConnectionError, match=r"no answer .* within 0\.1 seconds"):
            glueq.PolicyClient(silent.last_endpoint.decode(), timeout_seconds=0.1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_the_command_serves_a_client_without_torch_and_is_missed_when_it_ends():
    arguments = "serve", trained("stacked"), "--device=cpu"
    script = "import glueq, sys; print(glueq.PolicyClient(sys.argv[1]).act([1, 2]), *sys.modules)"
    with started(*arguments, "--address=tcp://127.0.0.1:*") as killed, started(*arguments) as ended:
        address, private = (each.stdout.readline().split()[-1] for each in (killed, ended))
        client, other = glueq.PolicyClient(address), glueq.PolicyClient(private)
        action = client.act(HERE)
        assert other.act(HERE) == action
        printed = subprocess.check_output([sys.executable, "-c", script, address], text=True)
        assert printed.split()[0] == str(action)
        assert "torch" not in printed.split()

        killed.kill()
        killed.wait()
        with pytest.raises(ConnectionError, match="is gone"):
            client.act(HERE)
        with serving(trained("stacked"), address=address):
            client.reset()
            assert client.act(HERE) == action

        folder = Path(private.removeprefix("ipc://")).parent
        assert folder.stat().st_mode & 0o077 == 0
        ended.send_signal(signal.SIGINT)
        assert ended.wait() == 130
        with pytest.raises(ConnectionError, match="was stopped"):
            other.act(HERE)
        assert not folder.exists()
