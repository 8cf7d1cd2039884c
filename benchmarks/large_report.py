"""Times `glueq report` on a sweep of 57 games × 5 seeds × 3 arms, start-up included.

The scores are random numbers. Each run has full-length logs and a network, so the page's video
is filmed too. Other flags, such as --json, go to the report.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from glueq.experiment.evaluation import reference_scores
from glueq.storage.config_file import read_config, write_config
from glueq.storage.logs import EpisodeRow, EpochRow
from glueq.storage.network_file import or_shipped
from glueq.sweeps.folder import SweepFolder, record_arm
from glueq.sweeps.grid import games_named

REFERENCE = Path(__file__).parent / "results" / "reference"
ARMS = {"baseline": 7, "shorter returns": 3, "one step": 1}  # and the n_step of each
EPISODES = 2000


def write_sweep(path: Path, games: list[str], seeds: int, epochs: int, steps: int) -> None:
    random, folder = np.random.default_rng(0), SweepFolder(path)
    config = read_config(REFERENCE / "pong" / "config.toml")
    del config["target_score"]
    episodes = ",".join(EpisodeRow._fields) + "\n"
    for step in np.linspace(0, steps, EPISODES + 1, dtype=int)[1:]:
        episodes += f"{random.random():.10g},0.01,{step},1,500,{step / 300:.3f},{4 * step}\n"
    with folder.held():
        network = shutil.copy(or_shipped("pong"), path)
        for game in games:
            known, ease = reference_scores(game), random.lognormal(-1, 0.9)
            for (arm, n_step), seed in ((each, n) for each in ARMS.items() for n in range(seeds)):
                run = folder.run(f"{n_step}_{game}_seed{seed}")
                run.mkdir()
                record_arm(folder, run.name, arm)
                write_config(
                    run / "config.toml", config | {"rom": game, "seed": seed, "n_step": n_step}
                )
                record = {"version": 1, "finished": True, "environment": game}
                (run / "run.json").write_text(json.dumps(record))
                (run / "learning.csv").write_text(episodes)
                os.link(network, run / "network_best.pkl")
                skill = ease * n_step**0.2 * random.lognormal(0, 0.3)
                rows = [",".join(EpochRow._fields)]
                for epoch in range(1, epochs + 1):
                    fraction = skill * (epoch / epochs) ** 0.8 * random.lognormal(0, 0.1)
                    score = known["random"] + fraction * (known["human"] - known["random"])
                    step = steps * epoch // epochs
                    seconds = step / (320 - 5 * n_step - seed)
                    rows.append(
                        f"{epoch},100,{100 * score:.10g},{score:.10g},{random.random():.10g},"
                        f"{step},{4 * step},{score:.0f},1.5,0,fast,{seconds:.3f}"
                    )
                (run / "results.csv").write_text("\n".join(rows) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40, help="evaluations in each run")
    own, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        write_sweep(Path(name), games_named("atari-57"), 5, own.epochs, steps=100_000)
        command = [sys.executable, "-P", "-m", "glueq", "report", name, *flags]
        began = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=name)
        used = os.times().children_user + os.times().children_system
        print(f"{time.perf_counter() - began:.1f} s ({used:.1f} s of CPU)")
