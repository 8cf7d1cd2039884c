"""Screens many changes to the Atari recipe at once, by a random factorial design.

Each trial is an Atari-100k run with one random level of every factor of a plan. A regression on
the table of trials then gives each level's worth. `run` goes on until it is stopped, and it uses
the glueq that its Python imports, so a frozen copy can serve while the checkout changes.
"""

import argparse
import csv
import random
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import tomllib
from importlib import resources
from pathlib import Path

import numpy as np
import pandas as pd

_FIXED = (
    "--protocol atari-100k --test-episodes 10 --test-frame-cap 18000 --max-history 110000 "
    "--transport in-process --compress-replay false --threads 1 --write logs --quiet"
)
_LEVEL_SEPARATOR = " | "
_SCORE_FLOOR = 0.05  # of a human's score; it keeps the logarithm of random play finite


def run_trial(game: str, levels: list[str], seed: int) -> dict[str, object]:
    began_seconds = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    with tempfile.TemporaryDirectory() as folder:
        flags = shlex.split(" ".join([_FIXED, *levels, f"--rom {game} --seed {seed}"]))
        command = [sys.executable, "-P", "-m", "glueq", "train", *flags, "--run-dir", folder]
        subprocess.run(command, check=True)
        episodes = pd.read_csv(Path(folder, "learning.csv"))
        score = pd.read_csv(Path(folder, "results.csv"))["reward_per_epoch"].iloc[-1]
    return {
        "game": game,
        "seed": seed,
        "levels": _LEVEL_SEPARATOR.join(levels),
        "score": round(score, 1),
        "last_ten_training": round(statistics.fmean(episodes["score"].tail(10)), 1),
        "cpu_seconds": round(resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - began_seconds),
    }


def run(plan_path: Path, table: Path) -> None:
    while True:
        plan = tomllib.loads(plan_path.read_text("utf-8"))  # it may be edited between trials
        done = pd.read_csv(table)["game"].tolist() if table.exists() else []
        game = min(plan["games"], key=lambda each: done.count(each) + random.random())
        levels = [level for factor in plan["factors"] if (level := random.choice(["", *factor]))]
        row = run_trial(game, levels, random.randrange(1000, 10_000))
        with table.open("a", newline="") as file:
            writer = csv.DictWriter(file, row, lineterminator="\n")
            if not file.tell():
                writer.writeheader()
            writer.writerow(row)


def fit(table: Path) -> None:
    """The response is the logarithm of the human-normalised score. Each game has an intercept."""
    trials = pd.read_csv(table, keep_default_na=False)
    scores = resources.files("glueq.experiment") / "atari_reference_scores.csv"
    scale = pd.read_csv(str(scores), index_col="game").loc[trials["game"]]
    low, high = scale["random"].to_numpy(), scale["human"].to_numpy()
    normalised = (trials[["score", "last_ten_training"]].to_numpy().T - low) / (high - low)
    response = np.log(normalised.clip(0) + _SCORE_FLOOR).mean(axis=0)
    levels = trials["levels"].str.get_dummies(_LEVEL_SEPARATOR)
    design = pd.concat([levels, pd.get_dummies(trials["game"])], axis=1).to_numpy(float)
    freedom = len(trials) - np.linalg.matrix_rank(design)
    if freedom < 1:
        sys.exit(f"{len(trials)} trials are too few to fit {design.shape[1]} effects.")
    effects = np.linalg.lstsq(design, response, rcond=None)[0]
    variance = ((response - design @ effects) ** 2).sum() / freedom
    errors = np.sqrt(variance * np.diag(np.linalg.pinv(design.T @ design)))
    for level, effect, error in zip(levels, effects, errors, strict=False):
        print(f"{level:48} ×{np.exp(effect):.2f} ± {error:.2f} in {levels[level].sum()} trials")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["run", "fit"])
    parser.add_argument("plan", type=Path, help="a TOML file; the table is the .csv beside it")
    options = parser.parse_args()
    if options.action == "run":
        run(options.plan, options.plan.with_suffix(".csv"))
    else:
        fit(options.plan.with_suffix(".csv"))
