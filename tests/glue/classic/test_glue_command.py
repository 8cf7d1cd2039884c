"""`glueq glue` as a process: the recorded transcripts, its address, and its endings."""

import contextlib
import json
import signal
import socket
import sys

import pytest

from glueq import cli
from glueq.glue.classic.connection import dialling_address, listening_address

from classic_peers import DATA, HELLOS, Wire, glue_process, message

TRANSCRIPTS = (
    *("sanity", "sanity_c", "episode_cutoff", "empty"),
    *("doubles_chars", "messages", "reinit", "split_calls"),
)


@pytest.mark.parametrize("name", TRANSCRIPTS)
def test_a_transcript_of_rl_glue_replays_byte_for_byte(name):
    text = (DATA / "transcripts" / f"{name}.jsonl").read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    with glue_process() as glue, contextlib.ExitStack() as sockets:
        wires = {role: sockets.enter_context(Wire(glue.port)) for role in HELLOS}

        def play(line):
            if line["dir"] == "to_glue":
                wires[line["role"]].send(bytes.fromhex(line["hex"]))
            else:
                assert wires[line["role"]].receive().hex() == line["hex"]

        for line in lines[:-4]:
            play(line)
        wires["experiment"].close()
        for line in lines[-4:]:
            play(line)
        assert wires["agent"].receive() == wires["environment"].receive() == b""
        assert (glue.wait(60), glue.stderr.read()) == (0, "")


@pytest.mark.skipif(sys.platform == "win32", reason="no POSIX signals")
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
@pytest.mark.parametrize("in_call", [False, True])
def test_a_signal_ends_any_wait_and_dismisses_the_clients(name, status, in_call):
    with glue_process() as glue, contextlib.ExitStack() as sockets:
        wires = {r: sockets.enter_context(Wire(glue.port, r)) for r in HELLOS if in_call}
        if in_call:
            wires["experiment"].send(message(20))
            assert wires["environment"].receive() == message(11)
        glue.send_signal(getattr(signal, name))
        for wire in wires.values():
            assert wire.receive() == message(35)
            wire.close()
        assert (glue.wait(60), glue.stderr.read()) == (status, f"glueq: stopped by {name[3:]}\n")


def test_a_port_in_use_is_bad_input(monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setenv("RLGLUE_PORT", str(port))
        assert cli.main(["glue"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"cannot listen for classic clients on 127.0.0.1:{port}" in line


def test_flags_override_the_variables_and_no_variable_opens_an_interface(monkeypatch, capsys):
    monkeypatch.setenv("RLGLUE_HOST", "127.0.0.2")
    monkeypatch.setenv("RLGLUE_PORT", "0")
    assert listening_address() == ("127.0.0.1", 4096)
    assert dialling_address() == ("127.0.0.2", 4096)
    assert dialling_address("127.0.0.3", 7) == listening_address("127.0.0.3", 7) == ("127.0.0.3", 7)
    monkeypatch.setenv("RLGLUE_PORT", "many")
    assert cli.main(["glue"]) == 2
    assert "RLGLUE_PORT must be a port number" in capsys.readouterr().err
