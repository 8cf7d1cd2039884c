"""`--classic`: each of our roles as a client of a glue that is another process."""

import contextlib
import signal
import socket
import sys
import tomllib
from pathlib import Path

import pytest

import glueq
from glueq import cli
from glueq.common.errors import PeerLostError
from glueq.common.stopping import StopRequest
from glueq.glue.classic.connection import LOOPBACK, Connection
from glueq.glue.classic.wire import Op, Value

from classic_peers import EXAMPLES, dialling, finish, glue_process, spec
from support import GLUEQ, flags, read_csv

LEARNING = flags(replay_start_size=30, batch_size=8, max_history=1000, threads=1, run_dir="run")
CORRIDOR = EXAMPLES / "corridor_environment.py"

SILENT_EXPERIMENT = """
from rlglue.RLGlue import *
print(RL_agent_message("what?"))
for run in range(2):
    RL_init()
    for episode in range(10):
        RL_episode(5)
    RL_agent_message("finish_testing ../../elsewhere")
    RL_cleanup()
"""


def ours(port, role, **settings):
    return dialling(port, role, "--classic", *flags(**settings), program=GLUEQ)


def be_the_agent(port):
    """In this process, which has torch already."""
    return cli.main(
        ["agent", "--classic", f"--glue-host={LOOPBACK}", f"--glue-port={port}", *LEARNING]
    )


@contextlib.contextmanager
def glue_of(role, **settings):
    """A role's process, and the test's own connection to it as its glue."""
    with socket.create_server((LOOPBACK, 0)) as server:
        server.settimeout(60)
        with ours(server.getsockname()[1], role, **settings) as process:
            link = server.accept()[0]
            assert len(link.recv(8, socket.MSG_WAITALL)) == 8
            with contextlib.closing(Connection(link, role, StopRequest())) as connection:
                yield process, connection


def test_all_three_roles_train_and_the_agent_writes_the_files():
    Path("schedule.toml").write_text("epochs = 2\nsteps_per_epoch = 100\nnum_envs = 8\n")
    with (
        glue_process() as glue,
        ours(glue.port, "environment", env="CartPole-v1", seed=1) as environment,
        ours(glue.port, "experiment", config="schedule.toml", test_length=30) as experiment,
    ):
        assert be_the_agent(glue.port) == 0
        printed = finish(experiment)
        finish(environment), finish(glue)

    results, episodes = read_csv("run/results.csv"), read_csv("run/learning.csv")
    assert [(row["epoch"], row["step"]) for row in results] == [("1", "100"), ("2", "200")]
    for row in results:
        assert (
            f"epoch {row['epoch']}: evaluation score {float(row['reward_per_epoch']):.2f}"
            in printed
        )
        assert float(row["total_reward"]) >= 30 and row["mean_q"]
    assert sum(int(row["length"]) for row in episodes) == 200
    assert float(episodes[-1]["mean_loss"]) > 0
    names = {path.name for path in Path("run").glob("*.pkl")}
    assert names == {"network_file_1.pkl", "network_file_2.pkl", "network_best.pkl"}
    assert not Path("run/checkpoint").exists()
    assert glueq.load_policy("run").act([0.0] * 4) in (0, 1)


def test_an_experiment_that_knows_no_messages_still_gets_a_network_from_each_run():
    with (
        glue_process() as glue,
        dialling(glue.port, CORRIDOR),
        dialling(glue.port, "-c", SILENT_EXPERIMENT) as experiment,
    ):
        assert be_the_agent(glue.port) == 0
        assert "does not know the message 'what?'" in finish(experiment)
    for seed, folder in enumerate([Path("run"), Path("run/run_2")]):
        assert [row["length"] for row in read_csv(folder / "learning.csv")] == ["4"] * 10
        assert (folder / "network_file_1.pkl").is_file()
        assert tomllib.loads((folder / "config.toml").read_text())["seed"] == seed


def test_our_experiment_stops_at_its_target():
    settings = {"steps_per_epoch": 400, "test_length": 1, "test_frame_cap": 50, "target_score": -6}
    with (
        glue_process() as glue,
        dialling(glue.port, CORRIDOR),
        dialling(glue.port, EXAMPLES / "sarsa_agent.py"),
        ours(glue.port, "experiment", **settings) as experiment,
    ):
        lines = [line for line in finish(experiment).splitlines() if "evaluation score" in line]
    assert ["score -6.00" in line for line in lines] == [False] * (len(lines) - 1) + [True]


def test_a_time_limit_is_no_terminal_state_and_a_wrong_action_is_named():
    with glue_of("environment", env="CartPole-v1", env_arg="max_episode_steps=2") as (process, far):
        assert "ACTIONS INTS (0 1) REWARDS" in far.call(Op.ENV_INIT)[0]
        assert len(far.call(Op.ENV_START)[0].doubles) == 4
        assert [far.call(Op.ENV_STEP, Value([1]))[0] for _ in range(2)] == [0, 2]
        with pytest.raises(PeerLostError):
            far.call(Op.ENV_STEP, Value([2]))
        assert process.wait(60) == 2
        assert "action of 2, outside its space's 0 to 1" in process.stderr.read()


def test_a_message_before_init_reaches_the_copy_that_then_plays():
    Path("told.py").write_text(
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "class Told(CartPoleEnv):\n"
        "    def message(self, text):\n"
        "        self.x_threshold = 0\n"
        "        return 'heard ' + text\n"
    )
    with glue_of("environment", env="told.py:Told") as (process, far):
        assert far.call(Op.ENV_MESSAGE, "narrow") == ["heard narrow"]
        far.call(Op.ENV_INIT), far.call(Op.ENV_START)
        assert far.call(Op.ENV_STEP, Value([1]))[0] == 1
        far.dismiss()
        finish(process)


@pytest.mark.skipif(sys.platform == "win32", reason="no POSIX signals")
def test_a_users_agent_is_logged_too_and_stops_on_term():
    sarsa = f"{EXAMPLES / 'sarsa_agent.py'}:Sarsa"
    with glue_of("agent", agent=sarsa, run_dir="run") as (process, far):
        far.call(Op.AGENT_INIT, spec())
        far.call(Op.AGENT_START, Value([0])), far.call(Op.AGENT_STEP, 2.0, Value([1]))
        far.call(Op.AGENT_END, 3.0), far.call(Op.AGENT_MESSAGE, "")
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 143
    assert [(row["score"], row["length"]) for row in read_csv("run/learning.csv")] == [("5", "2")]


def test_atari_sends_frames_and_notices_that_its_glue_is_gone():
    with glue_of("environment", rom="pong", action_set="full") as (process, far):
        assert "(7056 0 255) ACTIONS INTS (0 17)" in far.call(Op.ENV_INIT)[0]
        far.call(Op.ENV_START)
        assert far.call(Op.ENV_STEP, Value([17]))[2].ints.std() > 0
        far.close()
        assert process.wait(60) == 1
        assert "the classic glue is gone" in process.stderr.read()


@pytest.mark.skipif(sys.platform == "win32", reason="no POSIX signals")
def test_a_role_keeps_dialling_until_it_is_interrupted():
    with socket.socket() as bound:  # but not listening
        bound.bind((LOOPBACK, 0))
        with ours(bound.getsockname()[1], "experiment") as process:
            assert "is connecting to the classic glue" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("agent --learning-rate=0.1", "--learning-rate needs --classic"),
        ("agent --classic --agent=classic", "to be such a client, pass --classic"),
        ("environment --classic --env=classic", "to be such a client, pass --classic"),
        ("environment --classic --env=CartPole-v1 --action-set=full", "is for Atari"),
        ("experiment --classic --run-dir=run", "--run-dir has no effect"),
        ("experiment --classic --glue-port=0", "name the port that the glue is on"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_dialling(
    arguments, complaint, capsys, monkeypatch
):
    monkeypatch.setattr("glueq.launch.classic.dial", lambda *_: pytest.fail("it dialled"))
    assert cli.main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line
