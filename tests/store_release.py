"""Stores tiny runs of a release, and what that release does with them, as test data.

    python tests/store_release.py NAME PYTHON

PYTHON has the release installed, with its ray and video extras. The result is
tests/data/releases/NAME.tar.xz, which tests/storage/test_releases.py finds by itself. This needs
Linux, since the sweep runs in a network namespace.
"""

import argparse
import contextlib
import inspect
import itertools
import json
import lzma
import os
import pkgutil
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from unittest import mock

DATA = Path(__file__).resolve().parent / "data" / "releases"
WORKPLACE = Path("/tmp/glueq-release")  # stored runs name their folders
GLUEQ = [sys.executable, "-P", "-m", "glueq"]
ISOLATED = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]

SHORT = {"epochs": 2, "steps_per_epoch": 120, "test_length": 20, "num_envs": 2, "test_envs": 2}
REPLAY = {"replay_start_size": 40, "max_history": 200, "batch_size": 8}
DQN = SHORT | REPLAY | {"freeze_interval": 48, "epsilon_decay": 160, "average_steps": 40}
CARTPOLE = {"env": "CartPole-v1", "layer": ["6"]}
ATARI = DQN | {"rom": "asterix", "layer": ["4"], "env_processes": 1}
ATARI |= {"frame_cap": 260, "test_frame_cap": 200}
SWEEP = DQN | CARTPOLE | {"layer": "6", "pause": 0.05}  # the pause leaves time to stop it

# A probe's observations have a shape, a type and two bounds.
FOUR = [[4], "float32", -1, 1]
CARTPOLE_PROBE = {"policy": FOUR, "q_values": FOUR}
CARTPOLE_STEP = "gymnasium.envs.classic_control:CartPoleEnv", "step"
ATARI_FRAME = "ale_py:ALEInterface", "act"


def own_task(name, shape, dtype, high, stack, **settings):
    return {
        "settings": DQN | {"env": f"user_tasks.py:{name}", "phi_length": stack} | settings,
        "probe": {"policy": [shape, dtype, 0, high], "q_values": [[stack, *shape], dtype, 0, high]},
    }


def planned_runs(flags, policy_keywords):
    """Each run stops at `max_steps`, by a signal at `signal_step`, or by one in `signal_call`."""
    limit = {"max_steps": 150}
    colour = "Colour", [100, 120, 3], "uint8", 255, 1
    runs = {
        "dqn": {"settings": DQN | CARTPOLE | limit, "probe": CARTPOLE_PROBE},
        "sarsa": {
            "settings": SHORT | CARTPOLE | limit | {"agent": "sarsa", "epsilon_decay": 160},
            "probe": CARTPOLE_PROBE,
        },
        "ppo": {
            "settings": SHORT
            | CARTPOLE
            | limit
            | {"agent": "ppo", "rollout_steps": 64, "batch_size": 32, "rollout_passes": 2},
            "probe": {"policy": FOUR},
        },
        "ddpg": {
            "settings": SHORT
            | REPLAY
            | limit
            | {"env": "Pendulum-v1", "layer": ["8"], "frame_cap": 50, "test_frame_cap": 20}
            | {"update_frequency": 8},
            "probe": {"policy": [[3], "float32", -1, 1]},
        },
        "tabular": {
            "settings": {"env": "glueq/Tiger-v0", "agent": "tabular", "epochs": 2}
            | {"episodes_per_epoch": 20, "max_episodes": 30, "evaluation_episodes": 20}
            | {"test_length": 20, "test_envs": 2, "test_frame_cap": 20},
            "probe": {"policy": [[], "int64", 0, 2]},
        },
        "random": {"settings": SHORT | limit | {"env": "CartPole-v1", "agent": "random"}},
        "atari": {
            "settings": ATARI | {"save_after": 1, "test_after": 1},
            "signal_step": 170,
            "probe": {
                "policy": [[210, 160, 3], "uint8", 0, 255],
                "q_values": [[4, 84, 84], "uint8", 0, 255],
            },
        },
        # Where the release can, this evaluation goes on beside the second epoch's training.
        "atari_in_evaluation": {
            "settings": ATARI
            | {"atari_observation": "ram", "network_type": "just_ram", "phi_length": 1},
            "signal_call": (*ATARI_FRAME, 800),
        },
        "c51": {
            "settings": DQN
            | CARTPOLE
            | limit
            | {"preset": "rainbow", "network_type": "dense", "phi_length": 1, "atoms": 11}
            | {"learning_rate": 1e-3, "importance_schedule": "linear(0.4, 1, 240)"},
            "probe": CARTPOLE_PROBE,
        },
        "in_evaluation": {
            "settings": DQN | CARTPOLE | {"test_length": 100},
            "signal_call": (*CARTPOLE_STEP, 190),
            "probe": CARTPOLE_PROBE,
        },
        "video": {
            "settings": DQN | CARTPOLE | {"keep_video": True, "test_length": 40},
            "signal_call": (*CARTPOLE_STEP, 160),
        },
        "normalised": {
            "settings": DQN
            | CARTPOLE
            | limit
            | {"wrapper": ["gymnasium.wrappers:NormalizeObservation"]},
            "probe": {"policy": FOUR, "options": {"waive_wrappers": True}},
        },
        "from_network": {
            "settings": {"nn_file": "runs/dqn/network_file_1.pkl", "epochs": 2},
            "signal_step": 270,
            "probe": CARTPOLE_PROBE,
        },
        "demonstrations": {
            "settings": DQN | CARTPOLE | limit | {"demonstrations": "cartpole.demo"},
            "probe": CARTPOLE_PROBE,
        },
        "colour": own_task(*colour, network_type="linear", save_after=1, test_after=1)
        | {"signal_step": 150},
        "floats": own_task("Floats", [8, 8, 1], "float32", 1, 2, network_type="dense", layer=["4"])
        | {"signal_step": 150},
        "doubles": own_task("Doubles", [3], "float64", 1, 1, layer=["6"], **limit),
        "levels": own_task("Levels", [3], "float32", 1, 1, layer=["6"], **limit),
    }
    if "unnormalised" in policy_keywords:
        runs["normalised"]["probe"]["options"] = {"unnormalised": True}
    if "--loss-arg" in flags:
        own = {"loss": "user_losses.py:jittered", "noisy": 0.5}
        runs["own_loss"] = {"settings": DQN | CARTPOLE | limit | own, "probe": CARTPOLE_PROBE}
    if "--preprocessing-version" in flags:
        for name in ("colour", "floats", "doubles"):
            settings = runs[name]["settings"] | {"preprocessing_version": 1}
            runs[f"{name}_version_1"] = runs[name] | {"settings": settings}
    return runs


@contextlib.contextmanager
def interrupting(owner, method, call_number):
    """Press Ctrl-C in that call of a simulator's method."""
    owner, calls = pkgutil.resolve_name(owner), itertools.count(1)
    original = getattr(owner, method)

    def counted(*arguments):
        if next(calls) == call_number:
            signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    with mock.patch.object(owner, method, counted):
        yield


def make_run(folder, plan):
    import glueq

    from recorded import REPEATABLE, train

    class Interrupt(glueq.Callback):
        def on_step(self, progress, step):
            if progress.step >= plan["signal_step"] and not hasattr(self, "has_signalled"):
                self.has_signalled = True
                signal.raise_signal(signal.SIGINT)

    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        if "signal_call" in plan:
            stack.enter_context(interrupting(*plan["signal_call"]))
        callbacks = [Interrupt()] if "signal_step" in plan else []
        train(**plan["settings"], **REPEATABLE, run_dir=str(folder), callbacks=callbacks)


def make_sweep():
    """On one core the runs take turns, so stopping the second leaves the third not begun."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SWEEP.items()]
    arguments = ["sweep", *flags, "--device=cpu", "--seeds=1,2,3", "--run-dir=sweep"]
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    with subprocess.Popen([*ISOLATED, *one_core, *GLUEQ, *arguments]) as process:
        while not list(Path("sweep").glob("runs/*seed2/network_file_1.pkl")):
            assert process.poll() is None, "the sweep ended early"
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
    assert not list(Path("sweep").glob("runs/*seed3")), "the third run began"
    for log in Path("sweep").glob("logs/*.log"):  # a hint names the command by its path
        log.write_text(log.read_text().replace(f"{Path(sys.executable).parent}/", ""))
    return arguments


def observe(folder, probe, **changes):
    """What the release reads from a stored run, and what it does when it resumes a copy."""
    import glueq

    from recorded import answers, record_run, train

    copy = shutil.copytree(folder, Path("copies", folder))
    run = glueq.Run(copy)
    record = {"probe": probe, "changes": changes}
    totals = {key: run.statistics[key] for key in ("steps", "episodes", "mean_score")}
    record |= {"results": run.results, "statistics": totals}
    record["answers"] = {path.name: answers(path, probe) for path in copy.glob("network_*.pkl")}
    train(resume=str(copy), **changes)
    return record | {
        "resumed": record_run(copy),
        "resumed_answers": answers(copy, probe),
        "resumed_files": sorted(path.name for path in copy.iterdir()),
    }


def make_everything():
    """This runs in the release's Python, in an empty folder."""
    import glueq

    from recorded import REPEATABLE, record_run, train

    copies = [Path(shutil.copy(path, ".")) for path in DATA.glob("user_*.py")]
    flags = subprocess.check_output([*GLUEQ, "train", "--help", "all"], text=True)
    runs = planned_runs(flags, inspect.signature(glueq.load_policy).parameters)
    for name, plan in runs.items():
        print(name, flush=True)
        if name == "demonstrations":
            record = ["record", "runs/dqn", "--steps=60", "--episodes=9", "--out=cartpole.demo"]
            subprocess.run([*GLUEQ, *record], check=True)
        make_run(Path("runs", name), plan)
    for path in copies:  # from here on, the runs must find their kept code
        path.unlink()

    expected = {"runs": {}, "from_networks": {}}
    for name, plan in runs.items():
        print("resuming", name, flush=True)
        limits = {key: 0 for key in ("max_steps", "max_episodes") if key in plan["settings"]}
        expected["runs"][name] = observe(Path("runs", name), plan.get("probe", {}), **limits)
    shutil.copytree("copies/runs/tabular", "finished_tabular")  # it has exported its policies
    for name in ("dqn", "sarsa", "ppo", "ddpg", "tabular", "c51"):
        settings = {"nn_file": f"runs/{name}/network_file_1.pkl", "epochs": 1}
        run = train(**settings, **REPEATABLE, run_dir=f"copies/from_{name}")
        expected["from_networks"][name] = record_run(run)

    arguments = make_sweep()
    (stopped,) = Path("sweep").glob("runs/*seed2")
    expected["sweep"] = observe(stopped, CARTPOLE_PROBE, pause=0) | {"arguments": arguments}
    shutil.rmtree("copies")
    for figure in Path().glob("**/Tiger*.p[dn][fg]"):  # they are large, and nothing reads them
        figure.unlink()
    Path("expected.json").write_text(json.dumps(expected))


def pack(folder, archive):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(archive, "w:xz", preset=9 | lzma.PRESET_EXTREME) as tar:
        for path in sorted(folder.iterdir(), key=lambda path: path.name != "expected.json"):
            tar.add(path, path.name, filter=anonymous)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the release's name")
    parser.add_argument("python", help="a Python that has the release installed")
    options = parser.parse_args()
    folder = WORKPLACE / options.name
    folder.mkdir(parents=True)
    program = "import store_release; store_release.make_everything()"
    variables = {"PYTHONPATH": str(DATA.parent.parent), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [Path(options.python).absolute(), "-P", "-c", program]
    subprocess.run(command, cwd=folder, env=os.environ | variables, check=True)
    pack(folder, DATA / f"{options.name}.tar.xz")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
