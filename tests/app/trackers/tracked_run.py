"""A run with W&B and MLflow that crashes and is resumed, and what their libraries read of it."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium

import glueq
from glueq.trackers import tracking


class Oddly(gymnasium.Wrapper):
    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, info | {"50% & more": 2.0}


class Crash(glueq.Callback):
    def on_step(self, progress, step):
        if progress.step == 150:  # between two checkpoints
            raise SystemExit


def read_wandb(folder):
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", folder]
    offline = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    return list(map(json.loads, subprocess.check_output(command, env=offline).splitlines()))


def read_mlflow(database):
    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{database}")
    return [
        {
            "status": run.info.status,
            "params": run.data.params,
            "tags": run.data.tags,
            "files": [each.path for each in client.list_artifacts(run.info.run_id)],
            "metrics": {
                name: [(p.step, p.value) for p in client.get_metric_history(run.info.run_id, name)]
                for name in run.data.metrics
            },
        }
        for run in client.search_runs([client.get_experiment_by_name("glueq").experiment_id])
    ]


if __name__ == "__main__":
    tracking._PATIENCE_SECONDS["failed"] = 120  # a busy machine is slow to make a database
    here = Path.cwd()
    settings = {"transport": "in-process", "run_dir": here / "run", "wrapper": f"{__file__}:Oddly"}
    with contextlib.suppress(SystemExit):
        glueq.train(
            **settings,
            agent="tabular",
            env="glueq/GridWorld-2x2-v0",
            epochs=2,
            steps_per_epoch=100,
            num_envs=4,
            test_episodes=2,
            test_envs=1,
            test_frame_cap=5,
            evaluation_episodes=1,
            keep_video=True,
            wandb=True,
            mlflow=True,
            callbacks=Crash(),
        )
    after_crash = read_mlflow(here / "mlflow.db")
    Path("elsewhere").mkdir()
    with contextlib.chdir("elsewhere"):
        glueq.train(**settings, resume="auto", epochs=3)
    found = {
        "after_crash": after_crash,
        "mlflow": read_mlflow(here / "mlflow.db"),
        "wandb": [read_wandb(each) for each in sorted(Path("run/wandb").glob("offline-*"))],
    }
    Path("found.json").write_text(json.dumps(found))
