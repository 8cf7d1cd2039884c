"""Callbacks, a run's metrics, and runs that write little or nothing."""

from pathlib import Path

import numpy as np
import pytest

import glueq
from glueq.agent.user_agent import UserAgent
from glueq.common.errors import BadInputError

from support import CATCH, outcome, read_csv, train_in_process
from toys import Dice

DICE = {
    "env": "glueq/Catch-v0",
    "agent": Dice,
    "epochs": 2,
    "steps_per_epoch": 14,
    "test_length": 1,
}
SMALL = CATCH | {"steps_per_epoch": 60, "network_type": "linear", "num_envs": 3, "test_envs": 2}


class Diary(glueq.Callback):
    def __init__(self, stop_at=None):
        self.lines, self.steps, self.stop_at = [], [], stop_at

    def on_training_start(self, progress):
        self.lines.append(f"start {progress.step}")

    def on_epoch_start(self, progress):
        self.lines.append(f"epoch {progress.epoch}")

    def on_episode_start(self, progress, copy):
        self.lines.append("(")

    def on_step(self, progress, step):
        self.steps.append((progress.step, step))
        if progress.step == self.stop_at:
            progress.stop()

    def on_episode_end(self, progress, episode):
        self.lines.append(f"{progress.episodes}: {episode.steps})")

    def on_epoch_end(self, progress, result):
        self.lines.append(f"tested {result and result['num_episodes']}")

    def on_training_end(self, progress):
        self.lines.append(f"end {progress.step}")


def test_hooks_come_in_order_with_what_happened():
    run = train_in_process(**DICE, test_after=1, callbacks=[diary := Diary()])
    assert " ".join(diary.lines) == (
        "start 0 epoch 1 ( 1: 7) ( 2: 7) tested None epoch 2 ( 3: 7) ( 4: 7) tested 1 end 28"
    )
    assert [number for number, _ in diary.steps] == list(range(1, 29))
    steps = [step for _, step in diary.steps]
    assert [step.reward for step in steps if step.terminal] == run.metric("score").values
    assert steps[0].observation[-1].argmax() == 2 + steps[0].action - 1  # the paddle moved so
    counts = read_csv(run.path / "actions.csv")
    taken = np.bincount([step.action for step in steps[:14]], minlength=3).tolist()
    assert [int(count) for count in counts[0].values()] == [1, *taken, 0, 0, 0]
    assert sum(int(counts[1][f"te_a_{action}"]) for action in range(3)) == 7


def test_a_callback_stops_a_run_that_then_resumes_as_if_it_had_none():
    stopped = train_in_process(**SMALL, callbacks=Diary(stop_at=80))
    assert stopped.statistics["steps"] == 81  # the round's third copy
    resumed = train_in_process(resume=stopped, callbacks=[diary := Diary()])
    assert outcome(resumed) == outcome(train_in_process(**SMALL))
    assert [number for number, _ in diary.steps] == list(range(82, 121))
    assert not [line for line in diary.lines if line.startswith("epoch")]


def test_a_stop_in_an_epochs_last_round_still_gets_its_test():
    assert len(train_in_process(**DICE, callbacks=Diary(stop_at=14)).results) == 1


def test_a_callbacks_exception_is_raised_once_the_run_and_the_callback_are_saved():
    class Fragile(glueq.Callback):
        steps = 0

        def on_step(self, progress, step):
            self.steps += 1
            assert self.steps != 9

        def get_state(self):
            return self.steps

        def set_state(self, state):
            self.steps = state

    with pytest.raises(AssertionError):
        train_in_process(**DICE, run_dir="run", callbacks=[Fragile()])
    resumed = train_in_process(resume="run", agent=Dice, callbacks=[Diary(), fragile := Fragile()])
    assert fragile.steps == 28
    assert outcome(resumed) == outcome(train_in_process(**DICE))


def test_an_agents_own_metrics_are_logged_by_episode_and_resume(monkeypatch, interrupted):
    def metrics(self):
        updates = self._instance.rolls  # the k-th has an error of k
        total = updates * (updates + 1) / 2
        return {"updates": updates, "total:error": total, "=rate": 1 / (1 + updates), "score": 5}

    monkeypatch.setattr(UserAgent, "metrics", metrics)
    run = train_in_process(**DICE | {"test_length": 0})
    assert run.metric("error") == ([7, 14, 21, 28], [4, 11, 18, 25])
    assert run.metric("=rate").values[0] == 1 / 8
    assert run.metric("agent/score").values == [5] * 4
    assert read_csv(run.path / "metrics.csv")[0]["name"] == "'=rate"
    assert outcome(interrupted(10, **DICE | {"test_length": 0})) == outcome(run)
    with pytest.raises(ValueError, match="no train metric 'eror'; did you mean error"):
        run.metric("eror")


def test_a_run_that_writes_less_has_the_same_metrics_statistics_and_policy():
    nothing = train_in_process(**SMALL, write="nothing")
    assert not list(Path().iterdir())
    logs, full = train_in_process(**SMALL, write="logs"), train_in_process(**SMALL)
    assert {path.suffix for path in logs.path.glob("[!.]*")} == {".csv", ".toml", ".json"}
    scores = [float(row["score"]) for row in read_csv(full.path / "learning.csv")]
    pictures = np.random.default_rng(0).integers(256, size=(5, 4, 8, 5))
    for run in (nothing, logs, glueq.Run(str(full.path))):
        assert run.metrics() == full.metrics()
        assert run.metric("score", "test").values == [r["reward_per_epoch"] for r in full.results]
        statistics = run.statistics
        assert [statistics[name] for name in ("steps", "frames", "episodes")] == [120, 120, 15]
        assert [statistics[f"{name}_score"] for name in ("mean", "best", "last")] == pytest.approx(
            [np.mean(scores), max(scores), scores[-1]]
        )
        assert statistics["steps_per_second"] == 120 / statistics["seconds"]
        q_values = glueq.load_network(run).q_values(pictures)
        assert (q_values == glueq.load_network(full.path).q_values(pictures)).all()
        assert glueq.load_policy(run).act(pictures[0, 0]) == q_values_choice(full, pictures[0, 0])
    with pytest.raises(BadInputError, match=r"--resume.*--write logs"):
        train_in_process(resume=logs, epochs=3)


def q_values_choice(run, picture):
    return glueq.load_network(run).q_values(np.array([[picture] * 4])).argmax()


def test_a_run_that_is_still_going_can_be_read():
    class Reader(glueq.Callback):
        def on_epoch_end(self, progress, result):
            self.statistics = glueq.Run("run").statistics

    train_in_process(**DICE, run_dir="run", callbacks=[reader := Reader()])
    assert (reader.statistics["steps"], reader.statistics["episodes"]) == (28, 4)
    with Path("run/learning.csv").open("a") as file:
        file.write(",,35,")
    assert len(glueq.Run("run").metric("score").values) == 4
    with pytest.raises(ValueError, match="no run folder"):
        glueq.Run("elsewhere").metrics()


@pytest.mark.parametrize(
    ("actions", "action", "column"),
    [([2, 3], [1, 1], "tr_a_4"), ({"a": "bool", "b": 3}, {"a": 0, "b": 2}, "tr_a_2")],
)
def test_combined_actions_are_counted_by_their_number(actions, action, column):
    run = train_in_process(**constant(actions, action))
    counts = read_csv(run.path / "actions.csv")[0]
    assert len(counts) == 13
    assert [name for name in counts if counts[name] != "0"] == ["epoch", column]


@pytest.mark.parametrize(("actions", "action"), [({"shape": 1}, [0.5]), (257, 0)])
def test_real_or_countless_actions_are_not_counted(actions, action):
    assert not (train_in_process(**constant(actions, action)).path / "actions.csv").exists()


def constant(actions, action):
    class Constant(glueq.Agent):
        start = step = lambda *_: action

    task = {"env": "glueq/Random-v0", "env_arg": {"actions": actions}}
    return DICE | task | {"agent": Constant, "test_length": 0}
