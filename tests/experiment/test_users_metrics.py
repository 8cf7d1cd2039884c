"""`progress.log`: a callback's own numbers among a run's metrics."""

import math

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import glueq
from glueq.agent.user_agent import UserAgent
from glueq.cli import main

from support import read_csv, train_in_process
from toys import Dice

DICE = {
    "env": "glueq/Catch-v0",
    "agent": Dice,
    "epochs": 2,
    "steps_per_epoch": 14,
    "test_length": 1,
}


class AtStart(glueq.Callback):
    def __init__(self, *pairs):
        self.pairs = pairs

    def on_training_start(self, progress):
        self.progress = progress
        for name, value in self.pairs:
            progress.log(name, value)


class Everywhere(glueq.Callback):
    def __init__(self, stop_at=None, die_at=None):
        self.stop_at, self.die_at = stop_at, die_at

    def on_epoch_start(self, progress):
        progress.log("epoch", progress.epoch)

    def on_step(self, progress, step):
        progress.log("twice", 2 * progress.step)
        if progress.step == self.stop_at:
            progress.stop()
        if progress.step == self.die_at:
            raise SystemExit  # which saves nothing

    def on_evaluation_end(self, progress, result):
        progress.log("evaluated", result["step"])


@pytest.mark.parametrize("ending", ["stop_at", "die_at"])
def test_a_resume_neither_doubles_nor_loses_a_row_in_the_log_or_a_tracker(ending):
    settings = DICE | {"run_dir": "run", "tensorboard": True}
    try:
        train_in_process(**settings, callbacks=Everywhere(**{ending: 20}))
    except SystemExit:
        assert ending == "die_at"
    assert glueq.Run("run").metric("twice").steps[-1] >= 19
    run = train_in_process(resume="run", agent=Dice, callbacks=Everywhere())
    assert run.metric("twice") == (list(range(1, 29)), list(range(2, 57, 2)))
    assert run.metric("epoch") == ([0, 14], [1, 2])
    assert run.metric("evaluated").values == [14, 28]
    events = EventAccumulator(str(next(run.path.rglob("*tfevents*")))).Reload()
    assert [each.value for each in events.Scalars("train/twice")] == list(range(2, 57, 2))


def test_each_parallel_environments_step_has_its_own_row_even_without_a_folder():
    settings = DICE | {"agent": "random", "num_envs": 2, "write": "nothing"}
    run = train_in_process(**settings, callbacks=Everywhere())
    assert run.metric("twice") == (list(range(1, 29)), list(range(2, 57, 2)))


def test_scalars_of_any_library_are_taken_and_names_stay_text():
    logged = {
        "=x": (np.float32(0.5), 0.5),
        '@ "quoted" $\\é$': (np.array([[3]], np.uint8), 3),
        "nan": (torch.tensor(1.5, requires_grad=True) * 2, 3),
        "-1": (torch.tensor([0.25], dtype=torch.bfloat16), 0.25),
        "won": (np.True_, 1),
        "far": (-math.inf, -math.inf),
    }
    pairs = [(name, value) for name, (value, _) in logged.items()]
    run = train_in_process(**DICE, callbacks=AtStart(*pairs, ("unknown", math.nan)))
    for name, (_, number) in logged.items():
        assert run.metric(name) == ([0], [number])
    assert math.isnan(run.metric("unknown").values[0])
    assert read_csv(run.path / "metrics.csv")[0]["name"] == "'=x"


def test_the_plots_draw_it(tmp_path):
    run = train_in_process(**DICE, callbacks=[Everywhere(), AtStart(("=$\\x$", 1))])
    figure = tmp_path / "curves.svg"
    assert main(["plot", str(run.path), "--curves", "twice,=$\\x$", "--out", str(figure)]) == 0
    assert "train/twice" in figure.read_text()


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        *((name, 1, "takes a name of") for name in (3, [], "", " a", "a\nb", "a;=b", "'=x")),
        ("x" * 129, 1, "1 to 128"),
        *((name, 1, "the run's own metrics") for name in ("score", "info/lives", "agent/x")),
        *(("x", value, "one real number for 'x'") for value in ("1", None, 1j, [1], 10**400)),
        ("x", np.ones(3), r"not an array of shape \(3,\)"),
        ("x", torch.ones(2, 2), r"not an array of shape \(2, 2\)"),
    ],
    ids=lambda each: f"{each!r:.12}",
)
def test_bad_input_is_refused(name, value, cause):
    with pytest.raises(ValueError, match=cause):
        train_in_process(**DICE, write="nothing", callbacks=AtStart((name, value)))


def test_the_limit_on_names_spans_a_resume_and_earlier_rows_are_kept():
    pairs = [(f"n{number}", number) for number in range(257)]
    with pytest.raises(ValueError, match="up to 256 names in a run, and 'n256'"):
        train_in_process(**DICE, run_dir="run", callbacks=AtStart(*pairs))
    with pytest.raises(ValueError, match="'other' is one more"):
        train_in_process(resume="run", agent=Dice, callbacks=AtStart(("other", 1)))
    assert glueq.Run("run").metric("n255") == ([0], [255])


def test_it_is_refused_once_the_run_is_over():
    train_in_process(**DICE, write="nothing", callbacks=(callback := AtStart()))
    with pytest.raises(ValueError, match="only while one of a callback's hooks runs"):
        callback.progress.log("late", 1)


def test_it_never_mixes_with_a_metric_of_the_agents(monkeypatch):
    def metrics(self):
        return {"total:error": 0.0} | ({"late": 5.0} if self._instance.rolls else {})

    monkeypatch.setattr(UserAgent, "metrics", metrics)
    with pytest.raises(ValueError, match="such as 'my_error'"):
        train_in_process(**DICE, callbacks=AtStart(("error", 1)))
    run = train_in_process(**DICE, callbacks=AtStart(("late", 1)))
    assert run.metric("late").values == [1]
    assert run.metric("agent/late").values == [5] * 4
