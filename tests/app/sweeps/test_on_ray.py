"""Real sweeps. Each Ray runs in a network namespace of its own, which has only loopback."""

import contextlib
import os
import re
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from glueq.agent.resources import usable_cores

import namespaces
from support import (
    GLUEQ,
    TINY_ATARI,
    flags,
    outcome,
    read_csv,
    started,
    train_in_process,
    wait_until,
)

pytestmark = pytest.mark.long

# This agent needs no torch, which is slow to import.
TABULAR = {"agent": "tabular", "epochs": 2, "steps_per_epoch": 200, "test_length": 20}
TABULAR |= {"test_envs": 1, "evaluation_episodes": 1}

ENVIRONMENT = """
import os, time, gymnasium

class Slow(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0 if os.path.exists("go") else 0.01)
        return super().step(action)

def make():
    with open(f"home-{os.getpid()}", "w") as file:
        file.write(os.environ["HOME"])
    return Slow(gymnasium.make("FrozenLake-v1"))

class Broken(gymnasium.Wrapper):
    def step(self, action):
        raise ValueError("the ice broke")
"""

ARMS = """
env = "lake.py:make"
[arms."=good/one"]
[arms.broken]
wrapper = "lake.py:Broken"
"""


def training(namespace):
    """The launcher of each run that has begun to train, by the run's folder."""
    found = {}
    for process in namespaces.processes_in(namespace):
        with contextlib.suppress(psutil.Error):
            command = process.cmdline()  # read once, since it is empty after the process ends
            if {"train", "--resume=auto"} <= {*command}:
                run = Path(command[-1].removeprefix("--run-dir="))
                if (run / "learning.csv").exists() and read_csv(run / "learning.csv"):
                    found[run] = process
    return found


@pytest.fixture(scope="module")
def local_sweep(isolated, tmp_path_factory):
    """One sweep on a Ray of its own, in which one run fails and the other loses its worker."""
    folder = tmp_path_factory.mktemp("local")
    (folder / "lake.py").write_text(ENVIRONMENT)
    (folder / "arms.toml").write_text(ARMS)
    program = [*namespaces.watched(isolated), *GLUEQ]
    arguments = ["sweep", "arms.toml", "--run-dir=out", *flags(**TABULAR)]
    with started(*arguments, program=program, cwd=folder) as sweep:
        namespace = namespaces.namespace_entered_by(sweep)
        (launcher,) = wait_until(lambda: training(namespace)).values()
        listeners = namespaces.listeners(namespace)
        launcher.parent().kill()
        (folder / "go").touch()
        while sweep.poll() is None:
            listeners |= namespaces.listeners(namespace)
            time.sleep(0.5)
        stdout, stderr = sweep.communicate()
    return folder, sweep.returncode, stdout, stderr, listeners


def test_one_failure_stops_no_other_run_and_the_summary_and_status_say_so(local_sweep):
    folder, status, stdout, stderr, _ = local_sweep
    good, broken = read_csv(folder / "out/summary.csv")
    assert status == 1
    assert "1 of 2 runs failed" in stderr
    assert (broken["status"], broken["last_score"]) == ("failed", "")
    assert broken["error"] == "the environment failed: ValueError: the ice broke"
    assert (good["arm"], good["status"], good["steps"]) == ("'=good/one", "finished", "400")
    page = (folder / "out/report.html").read_text()
    assert good["folder"].removeprefix("runs/") in page
    assert "<span>=good/one</span>" in page
    assert read_csv(folder / "out/arms.csv")[0] == {name: good[name] for name in ("arm", "folder")}
    last_test = read_csv(folder / "out" / good["folder"] / "results.csv")[-1]
    assert good["last_score"] == last_test["reward_per_epoch"]
    assert re.search(rf"=good/one +lake.py:make +1 +{float(good['last_score']):.2f}", stdout)


def test_a_local_ray_listens_on_loopback_only_and_opens_no_dashboard(local_sweep):
    *_, listeners = local_sweep
    for server in ("gcs_server", "raylet", "ray::"):
        assert any(server in command for _, command in listeners)
    assert [each for each in listeners if not namespaces.is_loopback(each[0])] == []
    assert [each for each in listeners if "dashboard.py" in each[1]] == []


def test_a_local_ray_contacts_nothing_outside(local_sweep):
    folder, *_ = local_sweep
    assert namespaces.assert_stayed_inside(folder) != []


def test_runs_keep_the_users_home_although_ray_has_another(local_sweep):
    homes = [path.read_text() for path in local_sweep[0].glob("home-*")]
    assert len(homes) >= 3  # the sweep's own look at the spaces, and two runs
    assert set(homes) == {os.environ["HOME"]}


def test_a_run_that_loses_its_worker_saves_and_goes_on(local_sweep):
    folder, _, _, stderr, _ = local_sweep
    (log,) = folder.glob("out/logs/good*")
    assert f"{log.stem} lost its worker" in stderr
    assert "going on from step" in log.read_text()


def test_ctrl_c_saves_and_leaves_nothing_running(isolated):
    settings = TABULAR | {
        "env": "FrozenLake-v1",
        "steps_per_epoch": 10**9,
        "threads": usable_cores(),
    }
    arguments = ["sweep", "--run-dir=out", "--seeds=1-3", *flags(**settings)]
    with started(*arguments, program=[*isolated, *GLUEQ], start_new_session=True) as sweep:
        namespace = namespaces.namespace_entered_by(sweep)
        (run,) = wait_until(lambda: training(namespace))
        os.killpg(sweep.pid, signal.SIGINT)
        _, stderr = sweep.communicate(timeout=120)
        assert namespaces.processes_in(namespace) == []
    assert sweep.returncode == 130
    assert [line for line in stderr.splitlines() if "no longer applies" not in line] == [
        "glueq: stopped by INT, with 2 waiting, 1 stopped; the same command goes on from there"
    ]
    assert list(run.glob("checkpoint/*.json"))
    states = {row["folder"]: row["status"] for row in read_csv("out/summary.csv")}
    assert states.pop(f"runs/{run.name}") == "stopped"
    assert list(states.values()) == ["waiting", "waiting"]


def test_a_sweep_outlives_a_node_and_each_run_equals_one_made_alone(isolated):
    settings = {name: value for name, value in TINY_ATARI.items() if name != "threads"}
    settings |= {"epochs": 3, "rom": "pong,breakout", "seeds": "1,2", "run_dir": "out"}
    program = [*isolated, sys.executable, Path(__file__).with_name("two_nodes.py")]
    with started(*flags(**settings), program=program) as cluster:
        _, stderr = cluster.communicate(timeout=280)
    assert cluster.returncode == 0, stderr
    victim = Path("victim").read_text()
    assert f"{victim} lost its worker" in stderr
    assert ("a node's GPUs are of no use: torch" in stderr) != torch.cuda.is_available()
    assert "going on from step" in Path("out/logs", f"{victim}.log").read_text()

    rows = read_csv("out/summary.csv")
    assert [(row["game"], row["seed"], row["status"]) for row in rows] == [
        (game, seed, "finished") for game in ("pong", "breakout") for seed in "12"
    ]
    runs = [Path("out", row["folder"]) for row in rows]
    assert len({outcome(run)["network_file_3.pkl"] for run in runs}) == 4
    for run in runs:
        assert outcome(run) == outcome(train_in_process(config=run / "config.toml"))


LICENSED = """
import os, gymnasium

def make():
    if "NO_LICENCE" in os.environ:
        raise RuntimeError("this node has no licence")
    return gymnasium.make("FrozenLake-v1")
"""


def test_the_runs_that_faulty_nodes_take_go_to_the_others(isolated):
    Path("licensed.py").write_text(LICENSED)
    settings = TABULAR | {"env": "licensed.py:make", "transport": "in-process", "seeds": "1-4"}
    program = [*isolated, sys.executable, Path(__file__).with_name("faulty_nodes.py")]
    with started(*flags(**settings), program=program) as cluster:
        _, stderr = cluster.communicate(timeout=170)
    assert cluster.returncode == 0, stderr
    assert [row["status"] for row in read_csv("out/summary.csv")] == ["finished"] * 4
    for fault in ("does not see", "cannot import glueq", "has no licence"):
        assert re.search(f"goes to another node: .*{fault}", stderr)
    assert "lost its worker" not in stderr
