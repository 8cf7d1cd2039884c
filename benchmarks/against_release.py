"""This checkout's speed as a multiple of release 0.1.0's, with that one's `fast` preset."""

import argparse
import compileall
import importlib
import io
import os
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from functools import partial
from pathlib import Path
from types import ModuleType

import contestants
from contest import Clock, hold, usable_cores

ROOT = Path(__file__).parent.parent
RELEASE = "e1411e1"


def lay_out(revision: str, folder: Path) -> Path:
    """Build a revision's packages. Returns the folder to import them from."""
    archive = subprocess.run(
        ["git", "archive", revision], cwd=ROOT, check=True, stdout=subprocess.PIPE
    )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    build = [sys.executable, "setup.py", "--quiet", "build", "--build-lib", "packages"]
    subprocess.run(build, cwd=folder, check=True, capture_output=True)
    compileall.compile_dir(folder / "packages", quiet=1)
    return folder / "packages"


def with_packages(folder: Path, work: partial, clock: Clock) -> None:
    sys.path.insert(0, str(folder))
    os.environ["PYTHONPATH"] = str(folder)  # for the run's other processes
    work(clock)


def released_learner(preset: str, hardware: dict) -> tuple:
    """What `contestants` makes of this checkout, in the release's own modules."""
    import numpy as np

    def of(module: str) -> ModuleType:
        return importlib.import_module(f"glueq.{module}")

    settings, groups = of("resolution").preset_values(preset), of("agent.settings")
    shape = groups.NetworkSettings.take_from(settings)
    architecture = of("agent.networks.layouts").plan_architecture(
        of("glue.frames").FRAME_SPACE, 6, shape
    )
    weights = of("agent.networks.first_weights").initial_weights(
        architecture, shape, np.random.default_rng(0)
    )
    compute, _ = of("agent.compute").choose_compute(
        groups.ComputeSettings(**hardware), architecture.multiplications(), {}
    )
    network = of("agent.networks.q_network").QNetwork(architecture, weights, compute)
    update = of("agent.learning.learner").QLearner(network, settings).update
    return update, of("agent.replay.history").Transitions, settings, network


def compare(title: str, work: partial, earlier: Path, rounds: int, turn_seconds: float) -> None:
    is_bare = work.func is contestants.bare_updates
    theirs = partial(work, make_learner=released_learner) if is_bare else work
    entries = {"now": work, "then": partial(with_packages, earlier, theirs)}
    now, then = hold(entries, rounds, turn_seconds, lambda name: contestants.VARIABLES).values()
    print(
        f"{title:<36}{now.median:>6,.0f} /{then.median:>5,.0f}{now.ratio(then):>23}"
        f"{now.peak_bytes / 1e6:>7,.0f} /{then.peak_bytes / 1e6:>4,.0f}"
        f"{now.start_up_seconds:>8.1f} /{then.start_up_seconds:>4.1f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--roms", default="pong,boxing,battle_zone")
    parser.add_argument("--cores", default="1,2")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--turn-seconds", type=float, default=1.0)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        earlier = lay_out(RELEASE, Path(scratch))
        timing = earlier, options.rounds, options.turn_seconds
        fast = tomllib.loads((earlier / "glueq/presets/fast.toml").read_text("utf-8"))
        # Learning starts soon, and the input's statistics are settled by then.
        settings = fast | contestants.SETTINGS | {"preset": "fast", "replay_start_size": 1000}
        print(f"{'now / then':<36}{'steps/s':>13}{'ratio':>23}{'MB':>13}{'first step, s':>14}")
        for rom in options.roms.split(","):
            for cores in map(int, options.cores.split(",")):
                if cores <= len(usable_cores()):
                    given = settings | {"rom": rom, "device": "cpu", "cores": cores}
                    work = partial(contestants.glueq_training, **given)
                    compare(f"{rom}, on {cores} of the cores", work, *timing)
            work = partial(
                contestants.bare_updates,
                screens=contestants.screens_of(rom),
                preset="fast",
                device="cpu",
                threads=1,
            )
            compare(f"{rom}, bare update, 1 thread", work, *timing)


if __name__ == "__main__":
    main()
