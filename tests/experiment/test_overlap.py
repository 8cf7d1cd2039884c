"""An Atari evaluation that goes on beside training leaves what one between the epochs does."""

import contextlib
import signal

import pytest

import glueq
from glueq.experiment.loop import Experiment

from support import TINY_ATARI, outcome, train_in_process

RUN = TINY_ATARI | {
    "rom": "boxing",
    "epochs": 3,
    "steps_per_epoch": 24,
    "replay_start_size": 8,
    "test_frame_cap": 80,  # longer than an epoch
    "learning_rate": 0.01,
    "average_steps": 0,
    "device": "cpu",
}


@pytest.fixture
def overlapped_steps(monkeypatch):
    """The training steps at which a held evaluation took one."""
    steps, step = [], Experiment._step_held_evaluation

    def spy(self, **options):
        steps.extend([self.position.step] if self._held else [])
        step(self, **options)

    monkeypatch.setattr(Experiment, "_step_held_evaluation", spy)
    return steps


@pytest.mark.parametrize("changes", [{}, {"test_frame_cap": 40, "save_every": 2, "max_steps": 56}])
def test_every_file_is_the_same(changes, overlapped_steps):
    in_turn = outcome(train_in_process(**RUN | changes, callbacks=glueq.Callback()))
    assert not overlapped_steps
    assert outcome(train_in_process(**RUN | changes)) == in_turn
    assert len(set(overlapped_steps)) > 3


@pytest.mark.parametrize("resumed", [{}, {"callbacks": glueq.Callback()}, {"epochs": 1}])
def test_a_run_that_is_stopped_in_such_an_evaluation_resumes_exactly(resumed, monkeypatch):
    whole = outcome(train_in_process(**RUN | {"epochs": resumed.get("epochs", 3)}))
    record = Experiment._record

    def interrupted(self, played):
        record(self, played)
        if self.position.step == 30:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(Experiment, "_record", interrupted)
        train_in_process(**RUN, run_dir="run")
    assert not glueq.Run("run").results
    found = outcome(train_in_process(resume="run", **resumed))
    assert found["results.csv"] == whole["results.csv"]
    assert found == whole or "epochs" in resumed
