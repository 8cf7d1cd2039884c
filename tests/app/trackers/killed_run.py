"""A run that is killed while W&B holds points in memory, with an MLflow that can store no file."""

import collections
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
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


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def wait_until_all_is_sent():
    scores = len(glueq.Run("run").metric("score").steps)
    wait_until(lambda: sent().get("train/score") == scores)


class Kill(glueq.Callback):
    """W&B's process writes when it likes, so it is paused while the last points are sent."""

    def on_step(self, progress, step):
        if progress.step >= 550 and not hasattr(self, "paused"):
            wait_until_all_is_sent()
            wait_until(wandb_points)
            self.paused = psutil.Process().children()
            for process in self.paused:
                process.suspend()

    def on_epoch_end(self, progress, result):
        wait_until_all_is_sent()
        for process in (*self.paused, psutil.Process()):
            process.kill()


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
