"""The real Python 2 codec, `rlglue` 2.02 from PyPI, as each role against glueq."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from classic_peers import EXAMPLES, dialling, finish, glue_process
from support import read_csv, train_in_process


def find_python2():
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    candidates = [
        *pyenv.glob("versions/2.7*/bin/python"),
        *map(shutil.which, ("python2.7", "python2")),
    ]
    check = "import sys; sys.exit(sys.version_info[:2] != (2, 7))"
    for python in filter(None, candidates):
        if not subprocess.run([python, "-c", check], capture_output=True).returncode:
            return python
    return None


@pytest.fixture(scope="module")
def python2(tmp_path_factory):
    """Starts a script with the old codec, and no other `rlglue`, on its path."""
    python = find_python2()
    if python is None:
        pytest.skip("no Python 2.7, on PATH or under pyenv")
    site = tmp_path_factory.mktemp("python2")
    # Our own pip, since many a Python 2 has none. It only copies the files.
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-compile",
        "--target",
        site,
        "rlglue==2.02",
    ]
    result = subprocess.run(install, capture_output=True, text=True, cwd=site)
    assert (site / "rlglue" / "RLGlue.py").is_file(), result.stderr

    def start(script, port):
        return dialling(port, EXAMPLES / script, program=[python, "-B"], PYTHONPATH=str(site))

    return start


def test_all_three_roles_run_through_glueq_glue(python2):
    with (
        glue_process() as glue,
        python2("experiment.py", glue.port) as experiment,
        python2("sarsa_agent.py", glue.port) as agent,
        python2("corridor_environment.py", glue.port) as environment,
    ):
        assert "Epoch 3: test return -6.0" in finish(experiment)
        for process in (agent, environment, glue):
            finish(process)


def test_our_agent_learns_from_its_environment(python2, when_listening):
    clients = when_listening(in_processes=[functools.partial(python2, "corridor_environment.py")])
    schedule = {"epochs": 3, "steps_per_epoch": 500, "test_length": 1, "test_frame_cap": 50}
    learning = {"replay_start_size": 100, "batch_size": 32, "epsilon_decay": 1000, "threads": 1}
    learning |= {"freeze_interval": 20, "update_frequency": 2}
    train_in_process(
        env="classic", glue_port=0, run_dir="run", target_score=-6, **schedule, **learning
    )
    finish(*clients)
    assert read_csv("run/results.csv")[-1]["reward_per_epoch"] == "-6"


def test_its_agent_learns_from_our_environment(python2, when_listening):
    clients = when_listening(in_processes=[functools.partial(python2, "sarsa_agent.py")])
    train_in_process(
        agent="classic",
        env="CliffWalking-v1",
        glue_port=0,
        run_dir="run",
        epochs=1,
        steps_per_epoch=4000,
        test_length=1,
        test_frame_cap=100,
    )
    finish(*clients)
    scores = [float(row["score"]) for row in read_csv("run/learning.csv")]
    assert scores[0] < -100 and max(scores[-20:]) >= -25
