"""A run that is killed while W&B holds points in memory, with an MLflow that can store no file."""

import collections
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tracked_run import read_mlflow, read_wandb

import glueq

SETTINGS = {"env": "glueq/Tiger-v0", "agent": "random", "transport": "in-process", "quiet": True}
SETTINGS |= {"epochs": 2, "steps_per_epoch": 600, "test_episodes": 2, "wandb": True}
SETTINGS |= {"run_dir": "run", "resume": "auto"}


def sent():
    receipt = Path("run/wandb.json")
    return json.loads(receipt.read_text())["points"] if receipt.exists() else {}


def wandb_points():
    points = collections.defaultdict(list)
    for folder in sorted(Path("run/wandb").glob("offline-*")):
        for row in (r["history"]["item"] for r in read_wandb(folder) if r["type"] == "history"):
            for name in (name for name in row if "/" in name):
                points[name].append((row["step"], row[name]))
    return points


class Kill(glueq.Callback):
    def on_epoch_end(self, progress, result):
        scores = len(glueq.Run("run").metric("score").steps)
        deadline = time.monotonic() + 100
        while sent().get("train/score") != scores and time.monotonic() < deadline:
            time.sleep(0.05)
        time.sleep(0.5)  # W&B's process writes the blocks that are full
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    if sys.argv[1:]:
        glueq.train(**SETTINGS, callbacks=Kill())
    Path("mlruns").touch()  # where the artifacts' folder would be
    assert subprocess.run([sys.executable, __file__, "kill"]).returncode == -signal.SIGKILL
    found = {
        "sent_before_the_kill": sum(sent().values()),
        "kept_by_wandb": sum(map(len, wandb_points().values())),
    }
    glueq.train(**SETTINGS, mlflow=True)
    Path("mlruns").unlink()
    found |= {"wandb": wandb_points(), "mlflow": read_mlflow(Path("mlflow.db").absolute())}
    Path("found.json").write_text(json.dumps(found))
