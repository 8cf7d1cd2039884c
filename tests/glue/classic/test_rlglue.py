"""The `rlglue` package, and the examples that use it or the wire format."""

import concurrent.futures
import shutil
import socket
import subprocess
import types

import numpy as np
import pytest

from glueq.common.errors import BadInputError
from glueq.glue.classic.python_codec import CodecObject, to_value
from glueq.glue.classic.wire import Op, Value
from rlglue import versions
from rlglue.agent import AgentLoader
from rlglue.agent.Agent import Agent
from rlglue.environment.ClientEnvironment import ClientEnvironment
from rlglue.network import Network
from rlglue.types import Action, Observation, Reward_observation_action_terminal

from classic_peers import EXAMPLES, dialling, finish, glue_process, ints, message, text

STEPPING_EXPERIMENT = """
from rlglue.RLGlue import *
print(RL_env_message("what are you?"), repr(RL_agent_message(None)))
RL_init()
first = RL_start()
step = RL_step()
print(first.o.intArray, first.a.intArray, step.r, step.o.doubleArray, step.terminal)
print(RL_num_steps(), RL_episode(3), RL_return(), RL_episode(0), RL_num_episodes())
RL_cleanup()
"""


@pytest.fixture
def far_glue(monkeypatch):
    """Accepts one client, sends it the given bytes, and returns all that it sent."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        concurrent.futures.ThreadPoolExecutor(1) as thread,
    ):
        server.settimeout(60)
        port = server.getsockname()[1]
        monkeypatch.setenv("RLGLUE_HOST", "127.0.0.1")
        monkeypatch.setenv("RLGLUE_PORT", str(port))

        def talk(requests):
            with server.accept()[0] as link, link.makefile("rb") as incoming:
                link.sendall(requests)
                link.shutdown(socket.SHUT_WR)
                return incoming.read()

        yield types.SimpleNamespace(port=port, says=lambda requests: thread.submit(talk, requests))


@pytest.mark.parametrize("language", ["python", "c"])
def test_the_examples_learn_the_corridor(language, tmp_path):
    environment = [EXAMPLES / "corridor_environment.py"]
    options = {}
    if language == "c":
        if not shutil.which("cc"):
            pytest.skip("no C compiler")
        environment, options = [], {"program": [tmp_path / "corridor"]}
        compile_ = ["cc", "-std=c99", "-Wall", "-Werror", "-o", "corridor", EXAMPLES / "corridor.c"]
        subprocess.run(compile_, check=True)
    with (
        glue_process() as glue,
        dialling(glue.port, *environment, **options) as corridor,
        dialling(glue.port, EXAMPLES / "sarsa_agent.py") as agent,
        dialling(glue.port, EXAMPLES / "experiment.py") as experiment,
    ):
        assert finish(experiment).endswith("Epoch 3: test return -6.0\n")
        assert [finish(each) for each in (corridor, agent, glue)] == [""] * 3


def test_an_experiment_steps_by_hand_and_loaders_run_as_scripts(tmp_path):
    (tmp_path / "Walker.py").write_text("from sarsa_agent import Sarsa as Walker")
    (tmp_path / "Hall.py").write_text("from corridor_environment import Corridor as Hall")
    path = {"PYTHONPATH": str(EXAMPLES)}
    with (
        glue_process() as glue,
        dialling(glue.port, "-m", "rlglue.agent.AgentLoaderScript", "Walker", **path) as agent,
        dialling(glue.port, "-m", "rlglue.environment.EnvironmentLoaderScript", "Hall", **path),
        dialling(glue.port, "-c", STEPPING_EXPERIMENT) as experiment,
    ):
        assert finish(experiment).splitlines() == [
            "a corridor ''",
            "[0] [0] -1.0 [] 0",
            "2 0 -2.0 1 1",
        ]
        finish(agent)


def test_received_arrays_are_as_old_atari_agents_expect():
    chars = np.frombuffer(b"A\0\xff", np.uint8)
    observation = Observation.from_value(Value(np.frombuffer(bytes(24), ">i4"), chars=chars))
    observation.intArray[2:].reshape(2, 2)[0, 0] = 7
    assert (observation.intArray.dtype, observation.doubleArray) == (">i4", [])
    assert "".join(observation.charArray) == "A\0\xff"
    np.testing.assert_equal(to_value(observation, "echo"), ([0, 0, 7, 0, 0, 0], [], chars))


def test_the_types_have_the_codecs_defaults_and_methods():
    action = Action(2, 1, 1)
    assert (action.intArray, action.doubleArray, action.charArray) == ([0, 0], [0.0], [""])
    duplicate = Observation.fromAbstractType(action)
    assert isinstance(duplicate, Observation) and duplicate.sameAs(action)
    duplicate.intArray[0] = 1
    assert not duplicate.sameAs(action)
    step = Reward_observation_action_terminal()
    assert (step.r, step.terminal, step.o.intArray, step.a.intArray) == (0.0, False, [], [])
    assert versions.get_codec_version() == "2.02"


@pytest.mark.parametrize(
    ("name", "elements"),
    [
        ("intArray", [2**31]),
        ("intArray", [float("nan")]),
        ("intArray", ["1"]),
        ("doubleArray", [None]),
        ("charArray", ["ab"]),
        ("charArray", ["€"]),
    ],
)
def test_an_array_that_cannot_be_sent_is_named(name, elements):
    action = Action()
    setattr(action, name, elements)
    with pytest.raises(BadInputError, match=f"the agent's action's {name} must hold"):
        to_value(action, "agent's action")


def test_a_wrong_return_value_is_named():
    environment = types.SimpleNamespace(env_start=lambda: None, env_step=lambda _: (0, 0, 0))
    callee = CodecObject(environment, "environment")
    with pytest.raises(BadInputError, match="observation is None, which lacks intArray"):
        callee.call(Op.ENV_START)
    with pytest.raises(BadInputError, match="must return a Reward_observation_terminal"):
        callee.call(Op.ENV_STEP, Value())


@pytest.mark.parametrize(
    ("requests", "complaint"), [(b"", "glue is gone"), (message(11), "unknown opcode 11")]
)
def test_a_loader_exits_where_the_old_codec_spun(far_glue, requests, complaint, capsys):
    said = far_glue.says(message(10, text(b"hello")) + requests)
    with pytest.raises(SystemExit, match=r"^1$"):
        AgentLoader.loadAgent(Agent())
    assert said.result(60) == message(2) + message(10, text(b""))
    assert complaint in capsys.readouterr().err


def test_a_client_class_lets_the_users_own_exception_through(far_glue):
    far_glue.says(message(11))
    client = ClientEnvironment(types.SimpleNamespace(env_init=lambda: 1 / 0))
    client.connect("127.0.0.1", far_glue.port, Network.kRetryTimeout)
    with pytest.raises(ZeroDivisionError):
        client.runEnvironmentEventLoop()
    client.close()


def test_the_network_class_frames_by_hand(far_glue):
    said = far_glue.says(message(Network.kAgentStart, ints(4, 5)))
    network = Network.Network()
    network.connect("127.0.0.1", far_glue.port)
    network.recv(8)
    opcode, size = network.getInt(), network.getInt()
    network.clearRecvBuffer()
    network.recv(size)
    observation = network.getObservation()
    network.putInt(opcode)
    network.putInt(network.sizeOfAction(observation))
    network.putAction(observation)
    network.send()
    network.close()
    assert said.result(60) == message(5, ints(4, 5))
