"""Training under this Python's glueq beside another's: speed, memory and time to the first step.

Both get the settings that the other version's preset has, so a preset that was retuned in between
changes nothing, unless you pass --own-presets. Both run `glueq.train` in its three processes, and
take turns on the same cores.
"""

import argparse
import shutil
import sys
import tempfile
import tomllib
from functools import partial
from pathlib import Path
from typing import Any

import contest
import contestants

_UPDATING_STEPS = 400  # of the warm-up, once learning has begun
_PERIOD_STEPS = 80


def stored_settings(python: str, folder: Path, settings: dict[str, Any]) -> Path:
    """Return the config.toml of a run of a few steps under that Python."""
    run = tempfile.mkdtemp(dir=folder)
    job = partial(contestants.store_run, folder=run, steps=8, **settings)
    contest.hold({python: job}, contest.Rules(folder, repetitions=0), {python: python})
    return Path(run, "config.toml")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the Python in which the other version is installed")
    parser.add_argument("--roms", nargs="+", default=["pong", "boxing", "battle_zone"])
    parser.add_argument("--cores", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--preset", default="fast")
    parser.add_argument("--own-presets", action="store_true", help="give each version its preset")
    contest.add_options(parser, repetitions=5, turn_seconds=1.0)
    options = parser.parse_args()
    if (found := shutil.which(options.python)) is None:
        parser.error(f"{options.python} is no program")
    if not 0 < min(options.cores) <= max(options.cores) <= len(contest.usable_cores()):
        parser.error(f"--cores must be from 1 to {len(contest.usable_cores())}")
    pythons = {"this": sys.executable, "other": str(Path(found).absolute())}

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        given = {"preset": options.preset, "rom": options.roms[0], "device": "cpu"}
        config = stored_settings(pythons["other"], folder, given | dict(options.set))
        ours = given | dict(options.set) if options.own_presets else {"config": str(config)}
        # This short run also fills this version's caches.
        configs = {"this": stored_settings(pythons["this"], folder, ours), "other": config}
        random_steps = tomllib.loads(config.read_text("utf-8")).get("replay_start_size", 0)
        job = partial(
            contestants.train,
            warm_up_steps=random_steps + _UPDATING_STEPS,
            period_steps=_PERIOD_STEPS,
        )
        print("Each pair is this version's figure, and then the other's.\n")
        print("| Game | Cores | Steps/s | Ratio | Peak memory in MB | First step in seconds |")
        print("|---|--:|--:|---|--:|--:|")
        for cores in options.cores:
            rules = contest.Rules(
                folder, cores, options.repetitions, options.turn_seconds, options.cpu_time
            )
            for rom in options.roms:
                jobs = {side: partial(job, rom=rom, config=str(configs[side])) for side in pythons}
                this, other = contest.hold(jobs, rules, pythons).values()
                print(
                    f"| {rom} | {cores} | {this.median:,.0f} / {other.median:,.0f} "
                    f"| {this.ratio(other)} "
                    f"| {this.peak_bytes / 1e6:,.0f} / {other.peak_bytes / 1e6:,.0f} "
                    f"| {this.start_up_seconds:.1f} / {other.start_up_seconds:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
