"""Searches with Optuna. Most runs are trained here, one by one; the last test resumes on Ray."""

import contextlib
import math
import subprocess
import tomllib
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest
from hypothesis import given, strategies
from optuna.storages.journal import JournalFileBackend, JournalStorage

import glueq
from glueq import cli
from glueq.common.errors import GlueqError
from glueq.reports import report
from glueq.sweeps.config import Range, swept_options
from glueq.sweeps.trials import objective

import namespaces
from support import GLUEQ, flags, read_csv, train_in_process

# Each one-step game costs its price. With a file `dear`, more; and all but the first epoch is slow.
PAYS = """
import os, time, gymnasium

class Pays(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, price=0):
        self.price, self.steps = price + 100 * os.path.exists("dear"), 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if self.price == 7:
            raise ValueError("seven")
        self.steps += 1
        if os.path.exists("dear") and self.steps > 20:
            time.sleep(1)
        return 0, -self.price, True, False, {}
"""
SWEPT = swept_options()
SETTINGS = {"env": "pays.py:Pays", "agent": "random", "epochs": 2, "steps_per_epoch": 10}
SETTINGS |= {"test_episodes": 1, "test_envs": 1, "num_envs": 1, "transport": "in-process"}
SEARCH = ["sweep", "--run-dir=out", *flags(**SETTINGS), "--checkpoint-minutes=log:1..100"]


def study():
    storage = JournalStorage(JournalFileBackend("out/study.log"))
    return optuna.load_study(study_name="glueq", storage=storage)


def states():
    return [trial.state.name for trial in study().trials]


@pytest.fixture(autouse=True)
def here_in_place_of_ray(monkeypatch, work_outside_the_checkout):
    """Trains an epoch at a time, and asks for news between epochs as the dispatcher does."""
    control = SimpleNamespace(epochs_before_ctrl_c=math.inf)

    class OneEpoch(glueq.Callback):
        def on_epoch_end(self, progress, result):
            progress.stop()

    def run_here(expected, runs, next_runs, sweep, display, stop):
        going = []
        while going := [s for s in going + list(next_runs()) if s.state in ("waiting", "running")]:
            for status in going:
                status.state = "pruned" if status.is_pruned else "running"
                request = status.folder.request(status.name)
                status.folder.write_request(status.name, status.plan.request)
                with contextlib.suppress(GlueqError):
                    if not status.is_pruned:
                        status.state, status.error = "failed", "it raised"
                        place = {"run_dir": status.path, "resume": "auto"}
                        run = train_in_process(config=request, **place, callbacks=OneEpoch())
                        status.state = "finished" if run._record()["finished"] else "running"
                status.read_logs()
            control.epochs_before_ctrl_c -= 1
            if not control.epochs_before_ctrl_c:
                return stop.request("INT")
        return None

    Path("pays.py").write_text(PAYS)
    monkeypatch.setattr("glueq.sweeps.search.run_on_ray", run_here)
    monkeypatch.setattr(report, "write_report", lambda *_: None)
    return control


def write_prices(*prices):
    Path("prices.toml").write_text(f"env_arg = {[[f'price={each}'] for each in prices]}")


@given(strategies.integers(1, 20), strategies.integers(1, 20), strategies.booleans())
def test_a_range_reads_back_as_it_is_written(low, width, is_log):
    whole, real = Range(low, low + width, is_log), Range(low / 1e7, (low + width) / 1e3, is_log)
    assert SWEPT["n_step"].read(str(whole), "") == [whole]
    assert SWEPT["learning_rate"].read(str(real), "") == [real]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--n-step=5..2"], "must rise"),
        (["--n-step=1..2.5"], "whole number"),
        (["--discount=0.9..1.5"], "at most 1"),
        (["--discount=log:0..1"], "must begin above 0"),
        (["--n-step=1..3,7"], "or one range"),
        (["--n-step=ln:1..3"], "or one range"),
        (["--trials=5"], "something to search"),
        (["--n-step=1,2", "--prune=false"], "--prune is for a search"),
        (["--n-step=1..3", "--test-length=0"], "compares evaluations"),
        (["--n-step=1..3", "--env=CartPole-v1,Acrobot-v1"], "CartPole-v1 has none"),
        (["--n-step=1..3", "--agent=dqn,nothing"], "--agent takes"),
        (["--n-step=1..3", "--seeds=1-600"], "12,000 runs"),
    ],
)
def test_a_search_that_cannot_work_is_refused_and_leaves_nothing(arguments, message, capsys):
    assert cli.main(["sweep", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not Path("results").exists()


def test_a_dry_run_lists_one_trials_runs(capsys):
    assert (
        cli.main(["sweep", "--dry-run", "--seeds=1..2", "--learning-rate=LOG: 1e-5 .. 1e-3"]) == 0
    )
    said = capsys.readouterr().out
    assert "pong_seed1" in said and "pong_seed2" in said and "20 trials" in said
    assert not Path("results").exists()


def test_several_games_count_by_the_iqm_of_their_human_normalised_scores():
    def run(game, *scores):
        plan = SimpleNamespace(run=SimpleNamespace(game=game), published_game=game)
        return SimpleNamespace(plan=plan, scores=scores)

    runs = [run("pong", 0, -20.7), run("pong", 14.6), run("freeway", 0, 14.8), run("boxing", 0, 99)]
    assert objective(runs, 2) == pytest.approx(0.75)  # of 0, 0.5, 1 and 8.2
    assert objective(runs[:2], 1) == 7.3


def test_it_prunes_bad_trials_survives_failed_ones_and_prints_the_best_config(capsys):
    write_prices(1, 2, 7, 50)
    search = [*SEARCH, "prices.toml", "--seeds=1,2", "--trials=10", "--parallel-trials=1"]
    assert cli.main(search) == 0
    said, trials = capsys.readouterr().out, study().trials
    assert set(states()) == {"COMPLETE", "PRUNED", "FAIL"}
    for trial, row in zip(trials, read_csv("out/trials.csv"), strict=True):
        price = int(trial.params["env_arg"].removeprefix("price="))
        assert (trial.state.name == "FAIL") == (price == 7) == bool(row["error"])
        assert 1 <= trial.params["checkpoint_minutes"] <= 100
        if price != 7:
            tests = len(glueq.Run(f"out/runs/trial_{trial.number}_pays.py-Pays_seed2").results)
            assert tests == (1 if row["status"] == "pruned" else 2)
            assert trial.intermediate_values == dict.fromkeys(range(1, tests + 1), -price)

    best = tomllib.loads(said[said.index("# The best config") :])
    assert best == tomllib.loads(Path("out/best.toml").read_text())
    assert best["env_arg"] == ["price=1"]
    assert best["checkpoint_minutes"] == study().best_params["checkpoint_minutes"]
    assert train_in_process(config="out/best.toml").results[-1]["reward_per_epoch"] == -1


def test_a_trial_is_pruned_only_beside_trials_that_had_trained_for_as_long():
    arms = "[arms.cheap]\nenv_arg = ['price=1']\n[arms.dear]\nenv_arg = ['price=50']\n"
    Path("arms.toml").write_text(f"steps_per_epoch = 10\n{arms}steps_per_epoch = 5\n")
    search = [each for each in SEARCH if not each.startswith("--steps-per-epoch")]
    assert cli.main([*search, "arms.toml", "--trials=10", "--parallel-trials=1"]) == 0
    assert {trial.value for trial in study().trials} == {-1, -50}
    assert set(states()) == {"COMPLETE"}


def test_a_stopped_search_goes_on_as_if_unbroken_and_refuses_another_space(
    here_in_place_of_ray, capsys
):
    Path("arms.toml").write_text("[arms.a]\nframe_cap = '5..9'\n[arms.b]\npause = [0, 1e-9]\n")
    search = [*SEARCH, "arms.toml", "--trials=4", "--parallel-trials=1"]
    assert cli.main(search) == 0
    unbroken = [trial.params for trial in study().trials]
    assert {name for each in unbroken for name in each} >= {"arm", "a/frame_cap", "b/pause"}
    Path("out").rename("unbroken")

    here_in_place_of_ray.epochs_before_ctrl_c = 3
    assert cli.main(search) == 130
    assert states() == ["COMPLETE", "RUNNING"]
    assert cli.main([*search, "--checkpoint-minutes=1..100"]) == 2
    assert "is 1.0..100.0, but was log:1.0..100.0" in capsys.readouterr().err
    assert cli.main(search) == 0
    assert [trial.params for trial in study().trials] == unbroken
    assert [row["status"] for row in read_csv("out/summary.csv")] == ["finished"] * 4

    Path("pays.py").write_text(PAYS + "# edited")
    assert cli.main(search) == 2
    assert "pays.py has changed since trial 0" in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["torn", "zeros", "torn midway", "lock"])
def test_a_search_goes_on_whatever_a_crash_left_of_its_journal(damage, capsys):
    search = [*SEARCH, "--epochs=1", "--parallel-trials=1"]
    assert cli.main([*search, "--trials=2"]) == 0
    journal, drawn = Path("out/study.log"), [trial.params for trial in study().trials]
    whole = journal.read_bytes()
    middle = whole.rindex(b'"trial_id":0')
    torn_midway = whole[:middle] + whole[middle + 9 :]
    journal.write_bytes(
        {"torn": whole[:-9], "zeros": whole + bytes(99), "torn midway": torn_midway}.get(
            damage, whole
        )
    )
    if damage == "lock":
        Path("out/study.log.lock").symlink_to(Path("before the move/study.log").absolute())
    assert cli.main([*search, "--trials=3"]) == 0
    assert states() == ["COMPLETE"] * 3
    assert drawn[0] == study().trials[0].params
    assert ("is kept as study.log.damaged_1" in capsys.readouterr().err) == (damage != "lock")
    assert len(list(Path("out").glob("superseded/trial_1_*"))) == (damage == "torn midway")
    assert not Path("out/study.log.lock").is_symlink()


def test_where_every_trial_fails_the_status_is_1_and_the_same_command_tries_more(capsys):
    for count in (2, 4):
        assert cli.main([*SEARCH, "--env-arg=price=7", "--trials=2"]) == 1
        assert states() == ["FAIL"] * count
    assert "no trial finished" in capsys.readouterr().err


@pytest.mark.long
def test_on_ray_a_search_resumes_and_stops_the_run_of_a_pruned_trial(
    here_in_place_of_ray, isolated
):
    search = [*SEARCH, "--epochs=4", "--steps-per-epoch=20", "--parallel-trials=1"]
    here_in_place_of_ray.epochs_before_ctrl_c = 3 * 4 + 3
    assert cli.main([*search, "--trials=4"]) == 130
    Path("dear").touch()
    command = [*namespaces.watched(isolated), *GLUEQ, *search, "--trials=5"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert states() == ["COMPLETE"] * 4 + ["PRUNED"]
    assert "going on from step 60" in next(Path("out/logs").glob("trial_3_*")).read_text()
    assert read_csv("out/summary.csv")[-1]["status"] == "pruned"
    assert "The best config: trial 0" in result.stdout
    assert Path("out/report.html").exists()
    namespaces.assert_stayed_inside(Path.cwd())
