"""Kill runs at random moments, again and again, and check that nothing was lost or left behind.

    python benchmarks/soak.py --kills 100

The kills are shared among ten games and an environment with a child process, and every other one
waits until a checkpoint is being written. No process may outlive a kill, and no temporary folder
the start of the next run. Each run must end with the networks and logs of one that was left alone.
"""

import argparse
import collections
import contextlib
import csv
import itertools
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from glueq import cli

GAMES = "qbert breakout pong seaquest ms_pacman asterix boxing hero frostbite montezuma_revenge"
TASKS = {
    "relay": [f"--env={Path(__file__).resolve().with_name('relay.py')}:Relay"],
    **{game: [f"--rom={game}", "--protocol=dopamine"] for game in GAMES.split()},
}
SETTINGS = [
    *("--quiet", "--threads=1", "--device=cpu", "--resume=auto"),
    *("--steps-per-epoch=200", "--test-length=10", "--test-envs=1", "--test-frame-cap=200"),
    *("--num-envs=2", "--max-history=500", "--replay-start-size=100", "--batch-size=4"),
    "--frame-cap=300",
]
# A signal, and who gets it: the launcher's process group, one of the run's processes, or all.
FAULTS = [
    ("SIGINT", "group"),
    ("SIGKILL", "one"),
    ("SIGKILL", "group"),
    ("SIGTERM", "all"),
    ("SIGKILL", "one"),
    ("SIGHUP", "group"),
    ("SIGKILL", "one"),
]
EXIT_SECONDS = 120


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, faults = random.Random(options.seed), itertools.cycle(FAULTS)
    tally, during_a_write, problems = collections.Counter(), 0, []

    with tempfile.TemporaryDirectory() as folder:
        os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(dir=folder)
        for number, task in enumerate(options.tasks):
            run, calm = Path(folder, task), Path(folder, f"{task}-calm")
            arguments = ["train", *TASKS[task], *SETTINGS]
            kills = range(number, options.kills, len(options.tasks))
            for kill, fault in zip(kills, faults, strict=False):
                during_a_write += kill_once(arguments, run, fault, chance, kill % 2 == 1)
                tally[fault] += 1
            # These two run here, which saves them a start-up.
            epochs = len(list(run.glob("network_file_*.pkl"))) + 1
            arguments += [f"--epochs={epochs}", "--transport=in-process", "--checkpoint-minutes=99"]
            if any(cli.main([*arguments, f"--run-dir={each}"]) for each in (run, calm)):
                sys.exit(f"{task} did not run to its end")
            ours, theirs = contents(run), contents(calm)
            wrong = [name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name)]
            problems += wrong + temporary_folders()
            verdict = f"these differ: {wrong}" if wrong else f"{len(ours)} networks and logs agree"
            print(f"{task}: {len(kills)} kills in {epochs} epochs; {verdict}", flush=True)

    for (name, target), count in tally.items():
        print(f"{name} to {target}: {count}")
    print(f"{tally.total()} kills, {during_a_write} while a checkpoint was being written")
    print(f"Wrong or left behind: {problems}" if problems else "Nothing was lost or left behind")
    return bool(problems)


def kill_once(
    arguments: list[str], run: Path, fault: tuple[str, str], chance: random.Random, at_write: bool
) -> bool:
    """Returns whether a checkpoint was half-written at the kill."""
    command = [sys.executable, "-P", "-m", "glueq", *arguments, f"--run-dir={run}"]
    command += ["--epochs=1000000", "--checkpoint-minutes=0.004"]
    record, (name, target) = run / "run.json", fault
    written_before = record.stat().st_mtime_ns if record.exists() else 0
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as launcher:

        def wait_until(condition: Callable[[], bool], poll_seconds: float = 0.001) -> None:
            while not condition():
                if launcher.poll() is not None:
                    sys.exit(f"The run ended by itself: {launcher.communicate()[1]}")
                time.sleep(poll_seconds)

        wait_until(lambda: record.exists() and record.stat().st_mtime_ns != written_before, 0.05)
        if len(left := temporary_folders()) > 1:
            launcher.terminate()
            sys.exit(f"A run left its temporary folder: {left}")
        last_step = saved_step(run) + chance.randrange(-20, 150)  # at times, before any save
        wait_until(lambda: saved_step(run) >= last_step, 0.02)
        time.sleep(chance.uniform(0, 0.3))
        roles = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children()]
        simulators = [each for role in roles[1:] for each in role.children(recursive=True)]
        if at_write:
            wait_until(lambda: not is_half_written(run))
            wait_until(lambda: is_half_written(run))
        half_written = is_half_written(run)
        if target == "group":
            os.killpg(launcher.pid, getattr(signal, name))
        elif target == "one":
            chance.choice(roles).send_signal(getattr(signal, name))
        else:
            for process in roles + simulators:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(getattr(signal, name))
        try:
            messages = launcher.communicate(timeout=EXIT_SECONDS)[1]
        except subprocess.TimeoutExpired:  # every process of the run holds the pipe
            launcher.kill()
            sys.exit(f"{name} to {target} left something running")
    if "damaged" in messages or "resumes at a new episode" in messages:
        sys.exit(f"{name} to {target} did damage: {messages}")
    expected_status = 130 if name == "SIGINT" else 143
    if name != "SIGKILL" and (
        launcher.returncode != expected_status or "and saved" not in messages
    ):
        sys.exit(f"{name} to {target} did not save, and gave {launcher.returncode}: {messages}")
    return half_written


def temporary_folders() -> list[str]:
    return [path.name for path in Path(tempfile.gettempdir()).glob("glueq-*")]


def saved_step(run: Path) -> int:
    try:
        return json.loads(max(run.glob("checkpoint/*.json")).read_bytes())["manifest"]["step"]
    except (ValueError, OSError):  # there is none yet, or a newer one has replaced it
        return 0


def is_half_written(run: Path) -> bool:
    names = sorted(path.name for path in run.glob("checkpoint/*"))
    return bool(names) and f"{names[-1][:6]}.json" not in names


def contents(run: Path) -> dict[str, object]:
    found: dict[str, object] = {}
    for path in run.glob("network_*.pkl"):
        weights = pickle.loads(path.read_bytes())["weights"]
        found[path.name] = {name: array.tobytes() for name, array in weights.items()}
    for path in run.glob("*.csv"):
        rows = csv.DictReader(path.read_text().splitlines())
        found[path.name] = [row | {"seconds": ""} for row in rows]
    return found


if __name__ == "__main__":
    sys.exit(main())
