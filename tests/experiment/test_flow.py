"""When a run tests, saves and stops."""

import shlex
import time
from pathlib import Path

import pytest

import glueq
from glueq.cli import main
from glueq.common.errors import BadInputError

from support import CATCH, ROOT, flags, outcome, read_csv, train_in_process

# One copy and no torch: each episode is 7 steps.
DICE = {
    "env": "glueq/Catch-v0",
    "agent": f"{ROOT}/tests/toys.py:Dice",
    "epochs": 3,
    "steps_per_epoch": 30,
    "test_length": 10,
}
SMALL = CATCH | {"steps_per_epoch": 40, "network_type": "linear", "num_envs": 2, "test_envs": 2}


def networks(run):
    return sorted(int(path.stem.split("_")[-1]) for path in Path(run).glob("network_file_*"))


def test_tests_and_saves_have_their_own_period_and_warm_up(interrupted):
    settings = SMALL | {"epochs": 10, "test_every": 2, "test_after": 4, "test_episodes": 3}
    settings |= {"save_every": 3, "save_after": 3}
    run = train_in_process(**settings)
    tests = [(row["epoch"], row["step"], row["num_episodes"]) for row in run.results]
    assert tests == [(6, 240, 3), (8, 320, 3), (10, 400, 3)]
    assert networks(run) == [6, 9, 10]
    assert (run.path / "checkpoint/000003.json").exists()
    assert not (run.path / "checkpoint/000004.json").exists()
    assert outcome(interrupted(83, **settings)) == outcome(run)


def test_epochs_can_count_episodes():
    run = train_in_process(**DICE, episodes_per_epoch=5)
    assert [row["step"] for row in run.results] == [35, 70, 105]


def test_copies_that_end_together_make_no_epoch_empty():
    run = train_in_process(**SMALL | {"num_envs": 4, "epochs": 3}, episodes_per_epoch=1)
    assert [row["step"] for row in run.results] == [28, 56, 84]


def test_a_flag_in_steps_replaces_a_network_files_count_of_episodes():
    first = train_in_process(**SMALL, episodes_per_epoch=2, test_episodes=9)
    run = train_in_process(nn_file=first, steps_per_epoch=10, test_length=1, epochs=1)
    assert [(row["step"], row["num_episodes"]) for row in run.results] == [(28 + 10, 2)]


def test_a_single_copy_is_cut_off_only_for_a_test():
    run = train_in_process(**DICE, test_every=2)
    assert [row["epoch"] for row in run.results] == [2, 3]  # the last network is evaluated too
    assert run.metric("length").values == [7] * 8 + [4] + [7] * 4


@pytest.mark.parametrize(
    ("limit", "steps"),
    [({"max_steps": 47}, 47), ({"max_steps": 30}, 30), ({"max_episodes": 7}, 44)],
)
def test_a_limit_ends_the_run_and_a_larger_one_extends_it(capsys, limit, steps):
    assert main(["train", *flags(**DICE, **limit, run_dir="run", transport="in-process")]) == 0
    said = capsys.readouterr().out
    assert f"Reached {flags(**limit)[0].replace('=', ' ')} after {steps} steps" in said
    assert main(["train", "--resume=run"]) == 0
    assert "is finished" in capsys.readouterr().out
    further = shlex.split(next(line for line in said.splitlines() if "--resume" in line))
    assert main(further[further.index("train") :]) == 0
    assert int(read_csv("run/learning.csv")[-1]["step"]) > steps
    extended = train_in_process(resume="run", **dict.fromkeys(limit, 0))
    assert outcome(extended) == outcome(train_in_process(**DICE))


def test_without_epochs_a_limit_is_what_ends_the_run():
    settings = {name: value for name, value in DICE.items() if name != "epochs"}
    settings |= {"steps_per_epoch": 7, "test_length": 0, "save_every": 1000}  # 30 by the preset
    assert train_in_process(**settings, max_steps=250).statistics["steps"] == 250
    assert train_in_process(**settings, max_steps=250, epochs=3).statistics["steps"] == 21
    run = train_in_process(**settings, epochs=3)
    assert train_in_process(resume=run, max_steps=50).statistics["steps"] == 50
    assert train_in_process(**settings, max_episodes=40).statistics["episodes"] == 40
    run = train_in_process(**settings, max_episodes=2)
    assert train_in_process(resume=run, max_episodes=0).statistics["steps"] == 210
    assert train_in_process(resume=run, max_steps=300).statistics["steps"] == 300


def test_a_limit_leaves_the_latest_network():
    assert networks(train_in_process(**SMALL, max_steps=51)) == [1, 2]
    assert networks(train_in_process(**SMALL, max_steps=40)) == [1]
    assert networks(train_in_process(**SMALL, target_score=-1, save_every=5)) == [1]


def test_a_time_limit_ends_training_and_the_run_goes_on_exactly():
    class Slow(glueq.Callback):
        def on_step(self, progress, step):
            time.sleep(0.3 * (progress.step == 40))

    stopped = train_in_process(**DICE, callbacks=Slow(), max_minutes=0.004)
    assert stopped.statistics["steps"] <= 40
    assert stopped.results[-1]["step"] == stopped.statistics["steps"]
    assert outcome(train_in_process(resume=stopped, max_minutes=0)) == outcome(
        train_in_process(**DICE)
    )


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"copy_groups": 2}, "--copy-groups 2.*--num-envs is 1"),
        ({"test_episodes": 2, "test_length": 0}, "--test-episodes.*--test-length"),
        ({"target_score": 1, "test_every": 2, "test_after": 2}, "--target-score.*--test-after"),
        ({"keep_video": True, "test_length": 0}, "--keep-video.*--test-length"),
        ({"write": "nothing", "run_dir": "run"}, "--run-dir.*--write"),
        ({"write": "nothing", "tensorboard": True}, "--tensorboard.*--write"),
        ({"write": "nothing", "keep_video": True}, "--keep-video.*--write"),
        ({"callbacks": [print]}, "instances of glueq.Callback"),
    ],
)
def test_settings_that_cannot_combine_are_both_named(settings, names):
    with pytest.raises(BadInputError, match=names):
        train_in_process(**DICE | settings)
    assert not list(Path().iterdir())


def test_skipped_frames_are_recorded_for_eval_and_resume(interrupted, capsys):
    settings = SMALL | {"frame_skip": 3}
    run = train_in_process(**settings)
    assert set(run.metric("length").values) == {3}
    assert outcome(interrupted(23, **settings)) == outcome(run)
    assert main(["eval", str(run.path / "network_best.pkl"), "--episodes=2", "--json"]) == 0
    assert '"frames": 14' in (said := capsys.readouterr().out)
    assert '"lengths": [3, 3]' in said
    assert set(train_in_process(**DICE, preset="nature").metric("length").values) == {7, 2}
