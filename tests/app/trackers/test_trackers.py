"""W&B offline and MLflow on a local store, in a network namespace; and trackers that fail."""

import collections
import json
import os
import statistics
import subprocess
import sys
import threading
import tomllib
import types
from pathlib import Path

import av
import gymnasium
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import glueq
from glueq.cli import main
from glueq.trackers import tracker, tracking
from glueq.trackers.tracker import TrackedRun, Tracker
from glueq.trackers.wandb import WeightsAndBiases

import namespaces
from support import CATCH, outcome, train_in_process
from toys import Dice

DICE = {"env": "glueq/Tiger-v0", "agent": Dice, "epochs": 2, "steps_per_epoch": 30}
DICE |= {"test_episodes": 2}


def logged(run):
    """Each metric's steps and values, to the digits that the logs keep."""
    return {
        f"{phase}/{name}": rounded(zip(*metric, strict=True))
        for phase in ("train", "test")
        for name, metric in glueq.Run(run).metrics(phase).items()
    }


def rounded(points):
    return sorted((step, float(f"{value:.10g}")) for step, value in points)


def run_script(name, isolated, folder):
    """No variable says to stay offline, or that this is a test: glueq's defaults must do it."""
    script = Path(__file__).with_name(name)
    variables = {name: os.environ[name] for name in ("PATH", "OPENBLAS_NUM_THREADS")}
    result = subprocess.run(
        [*namespaces.watched(isolated), sys.executable, script],
        cwd=folder,
        env=variables | {"HOME": str(folder)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "failed" not in result.stderr
    return folder, json.loads((folder / "found.json").read_text())


@pytest.fixture(scope="module")
def tracked(isolated, tmp_path_factory):
    return run_script("tracked_run.py", isolated, tmp_path_factory.mktemp("tracked"))


def test_neither_tracker_tries_the_network(tracked):
    assert not namespaces.assert_stayed_inside(tracked[0])


def test_mlflow_has_one_run_with_each_point_once_although_it_crashed_and_moved(tracked):
    folder, found = tracked
    (crashed,), (run,) = found["after_crash"], found["mlflow"]
    assert (crashed["status"], run["status"]) == ("FAILED", "FINISHED")
    assert max(crashed["metrics"]["train/score"])[0] > 100  # past the checkpoint
    assert (run["params"]["agent"], run["params"]["epochs"]) == ("tabular", "2")
    assert run["tags"]["resumed.epochs"] == "3"
    assert sorted(run["files"]) == ["best_game_3.mp4", "config.toml"]
    expected = {name.replace("% &", "_ _"): each for name, each in logged(folder / "run").items()}
    assert {name.split("-")[0]: rounded(each) for name, each in run["metrics"].items()} == expected
    assert not list((folder / "elsewhere").iterdir())


def test_mlflow_gets_the_config_without_what_is_private(tracked):
    (uploaded,) = tracked[0].glob("mlruns/**/config.toml")
    own, shared = (
        tomllib.loads(path.read_text()) for path in (tracked[0] / "run/config.toml", uploaded)
    )
    assert own["wrapper"] == [f"{Path(__file__).with_name('tracked_run.py')}:Oddly"]
    assert (shared["wrapper"], shared["epochs"]) == (["tracked_run.py:Oddly"], 3)


def test_wandb_has_one_run_with_each_point_once_although_it_crashed(tracked):
    folder, found = tracked
    records = collections.defaultdict(list)
    for record in (record for session in found["wandb"] for record in session):
        records[record["type"]].append(record[record["type"]])
    first, resumed = records["run"]
    assert (first["run_id"], first["project"]) == (resumed["run_id"], "glueq")
    assert [each["config"]["update"]["epochs"] for each in (first, resumed)] == [2, 3]
    assert [each["exit_code"] for each in records["exit"]] == [1, 0]
    *rows, last = (each["item"] for each in records["history"])
    names = {name for row in rows for name in row if "/" in name}
    points = {n: rounded((row["step"], row[n]) for row in rows if n in row) for n in names}
    assert points == logged(folder / "run")
    (video,) = folder.glob(f"run/wandb/offline-*/files/{last['video.path']}")
    assert video.read_bytes() == (folder / "run/best_game_3.mp4").read_bytes()


@pytest.mark.long
def test_a_kill_and_an_artifact_store_that_refuses_files_cost_no_point(isolated, tmp_path):
    _, found = run_script("killed_run.py", isolated, tmp_path)
    expected = logged("run")
    assert 0 < found["kept_by_wandb"] < found["sent_before_the_kill"]
    assert {name: rounded(points) for name, points in found["wandb"].items()} == expected
    (run,) = found["mlflow"]
    assert (run["status"], run["files"]) == ("FINISHED", [])
    assert {name: rounded(points) for name, points in run["metrics"].items()} == expected
    assert not namespaces.assert_stayed_inside(tmp_path)


def test_online_the_points_that_arrived_are_counted_on_wandbs_server(monkeypatch, tmp_path):
    rows = [{"_step": n, "step": n, "train/score": 1.0, "test/score": None} for n in range(9)]
    runs = {"me/glueq/a": types.SimpleNamespace(scan_history=lambda min_step, **_: rows[min_step:])}
    server = types.SimpleNamespace(Api=lambda: types.SimpleNamespace(run=runs.get))
    monkeypatch.setitem(sys.modules, "wandb", server)
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    earlier = {"entity": "me", "project": "glueq", "id": "a", "folder": "run-a", "first_row": "4"}
    assert WeightsAndBiases(TrackedRun(tmp_path, {})).count_arrivals(earlier) == {"train/score": 5}


@pytest.fixture
def flaky(monkeypatch):
    """Takes MLflow's place, and calls `before` at each call's start."""

    class Flaky(Tracker):
        title, points, endings, before = "Flaky", [], [], staticmethod(lambda call: None)

        def __init__(self, run):
            self.before("import")

        def start(self, earlier):
            self.before("start")
            return earlier or {"id": "one"}

        def log(self, points):
            self.before("log")
            self.points += points

        def finish(self, ending, video):
            self.before("finish")
            self.endings.append((ending, video))

        @classmethod
        def by_name(cls):
            names = {point.name for point in cls.points}
            return {n: rounded(p[1:] for p in cls.points if p.name == n) for n in names}

    monkeypatch.setitem(sys.modules, "glueq.trackers.mlflow", types.SimpleNamespace(MLflow=Flaky))
    return Flaky


@pytest.mark.parametrize("broken", ["import", "start", "log", "finish", "hang"])
def test_a_tracker_that_fails_or_hangs_changes_nothing_and_can_catch_up(
    flaky, broken, monkeypatch, capsys
):
    released = threading.Event()

    def before(call):
        if (call, broken) == ("start", "hang"):
            released.wait()
        if call == broken:
            raise ConnectionError("no answer")

    with monkeypatch.context() as patch:
        patch.setattr(flaky, "before", staticmethod(before))
        if broken == "hang":
            patch.setitem(tracking._PATIENCE_SECONDS, "finished", 0.01)
        run = train_in_process(**DICE, mlflow=True)
    said = capsys.readouterr().err
    assert said.count("does not stop training (ConnectionError: no answer)") == (broken != "hang")
    assert ("train --resume" in said) == (broken != "import")
    assert outcome(run) == outcome(train_in_process(**DICE))

    for _ in range(2):
        assert main(["train", f"--resume={run.path}"]) == 0
        released.set()
    assert flaky.by_name() == logged(run)
    assert flaky.endings == [("finished", None)]


def test_a_tracker_that_comes_back_gets_what_it_missed_and_one_that_joins_late_gets_all(
    flaky, monkeypatch
):
    monkeypatch.setattr(tracker, "_RETRY_SECONDS", 0)
    failures, recovered = [OSError(), OSError()], threading.Event()

    def before(call):
        if call == "log" and failures:
            raise failures.pop()
        if call == "log":
            recovered.set()

    class Wait(glueq.Callback):
        def on_epoch_end(self, progress, result):
            recovered.wait()
            progress.stop()

    monkeypatch.setattr(tracker, "_SEND_SECONDS", 0.01)
    flaky.before = staticmethod(before)
    run = train_in_process(**DICE)
    train_in_process(resume=run, agent=Dice, epochs=4, mlflow=True, callbacks=Wait())
    assert flaky.by_name() == logged(run)
    assert flaky.endings == [("stopped", None)]


def test_a_finished_run_is_sent_from_where_its_receipt_ends_or_whole_if_that_is_damaged(flaky):
    run = train_in_process(**DICE, mlflow=True)
    train_in_process(resume=run, agent=Dice, epochs=3, mlflow=False)
    train_in_process(resume=run, agent=Dice, mlflow=True)
    assert flaky.by_name() == logged(run)
    flaky.points.clear()
    (run.path / "mlflow.json").write_text('{"points": 3')
    train_in_process(resume=run, agent=Dice, mlflow=True)
    assert flaky.by_name() == logged(run)


def test_without_a_kept_video_the_best_network_is_filmed(flaky):
    run = train_in_process(**CATCH | {"epochs": 1, "steps_per_epoch": 20}, mlflow=True)
    assert flaky.endings == [("finished", run.path.absolute() / "final.mp4")]
    with av.open(run.path / "final.mp4") as video:
        assert video.streams.video[0].frames > 5


def test_a_tensorboard_file_that_cannot_be_written_stops_no_run(capsys):
    class Block(glueq.Callback):
        def on_training_start(self, progress):
            Path("run/events.out.tfevents.glueq").symlink_to("absent/events")

    run = train_in_process(**DICE, run_dir="run", tensorboard=True, callbacks=Block())
    assert len(run.results) == 2
    assert capsys.readouterr().err.count("TensorBoard failed") == 1


class Coins(gymnasium.Env):
    """All episodes have two steps, so those of parallel environments end together."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 0, self.np_random.random(), self.steps == 2, False, {"luck": self.np_random.random()}


@pytest.mark.parametrize("from_the_start", [True, False])
def test_tensorboard_gets_the_mean_of_the_episodes_that_end_in_one_step(from_the_start):
    settings = {"env": Coins, "agent": "random", "num_envs": 8, "steps_per_epoch": 48}
    settings |= {"test_episodes": 3, "test_envs": 1}
    run = train_in_process(**settings, epochs=1, tensorboard=from_the_start)
    train_in_process(**settings, resume=run, epochs=2, tensorboard=True)
    board = EventAccumulator(str(run.path)).Reload()
    assert len(board.Scalars("train/score")) == 6
    assert "test/info/luck" in logged(run)
    for name, points in logged(run).items():
        shown = {point.step: point.value for point in board.Scalars(name)}  # the last, as served
        means = {step: statistics.fmean(v for s, v in points if s == step) for step, _ in points}
        assert shown == pytest.approx(means)


def test_a_stops_last_evaluation_costs_no_later_point(flaky):
    stopped = train_in_process(**DICE, mlflow=True, max_steps=40)
    run = train_in_process(resume=stopped.path, agent=Dice, max_steps=90)
    expected = logged(run.path)["test/score"]
    assert [step for step, _ in expected] == [30, 60]
    assert [each for each in flaky.by_name()["test/score"] if each[0] != 40] == expected
