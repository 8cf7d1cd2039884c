"""This checkout's speed as a multiple of release 0.1.0's, each with its own `fast` preset."""

import argparse
import compileall
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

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


def compare(
    title: str, work: partial, own: dict, earlier: Path, rounds: int, turn_seconds: float
) -> None:
    """`own` has settings for this checkout alone."""
    entries = {"now": partial(work, **own), "then": partial(with_packages, earlier, work)}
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
    parser.add_argument("--same-recipe", action="store_true", help="0.1.0's, in both")
    options = parser.parse_args()
    own = {"config": str(ROOT / "examples/fast_0.1.toml")} if options.same_recipe else {}

    with tempfile.TemporaryDirectory() as scratch:
        earlier = lay_out(RELEASE, Path(scratch))
        timing = own, earlier, options.rounds, options.turn_seconds
        # Learning starts soon, and the input's statistics are settled by then.
        settings = contestants.SETTINGS | {"preset": "fast", "replay_start_size": 1000}
        print(f"{'now / then':<36}{'steps/s':>13}{'ratio':>23}{'MB':>13}{'first step, s':>14}")
        for rom in options.roms.split(","):
            for cores in map(int, options.cores.split(",")):
                if cores <= len(usable_cores()):
                    given = settings | {"rom": rom, "device": "cpu", "cores": cores}
                    work = partial(contestants.glueq_training, **given)
                    compare(f"{rom}, on {cores} of the cores", work, *timing)


if __name__ == "__main__":
    main()
