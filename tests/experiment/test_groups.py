"""Groups of copies overlap the environment with the agent, and change nothing else."""

import threading

import pytest

from glueq.experiment.progress import Plan, Position
from glueq.experiment.settings import LimitSettings, ScheduleSettings
from glueq.experiment.stepper import VectorStepper
from glueq.glue.machine import Glue

from peers import Counter, Enumerator, initialised, over_zeromq
from support import TINY, TINY_ATARI, outcome, read_csv, train_in_process

GROUPED = TINY | {
    "env": "CartPole-v1",
    "num_envs": 7,
    "copy_groups": 3,
    "test_envs": 2,
    "steps_per_epoch": 151,
    "batch_size": 8,
}


def stepper_for(glue, num_envs, groups, steps=1000):
    settings = {"num_envs": num_envs, "copy_groups": groups, "steps_per_epoch": steps}
    plan = Plan(ScheduleSettings.take_from(settings), LimitSettings())
    stepper = VectorStepper(initialised(glue, num_envs), plan)
    stepper.begin_epoch(Position())
    return stepper


def play(glue, steps, groups, copies=5):
    turns, position, rounds = stepper_for(glue, copies, groups, steps), Position(), []
    while turns.has_more(position):
        turns.send_ahead(position)
        assert glue.environment.message("hello") == "env:hello"  # it must not take a step's reply
        played = turns.finish_vector_step(position)
        rounds.append(
            (played.env_ids.tolist(), played.time_steps.observations[""].tolist(), played.finished)
        )
    assert (position.step, len(turns.in_flight)) == (steps, 0)
    return rounds


@pytest.mark.parametrize("processes", [1, 3])
def test_groups_take_turns_whatever_the_transport(processes):
    alone, agent = Enumerator(), Enumerator()
    expected = play(Glue(alone, Counter()), 61, groups=2)
    assert [copies for copies, _, _ in expected[:4]] == [[0, 1], [2, 3, 4]] * 2
    with over_zeromq(agent, *(Counter() for _ in range(processes))) as glue:
        assert play(glue, 61, groups=2) == expected
    assert agent.calls == alone.calls


def test_one_group_steps_while_the_agent_chooses_for_the_other():
    second_group_stepped, first_group_asked = threading.Event(), threading.Event()

    class Environment(Counter):
        def step(self, batch):
            if batch.copies == [1]:
                assert first_group_asked.wait(20)
                second_group_stepped.set()
            return super().step(batch)

    class Agent(Enumerator):
        def step(self, batch):
            first_group_asked.set()
            assert second_group_stepped.wait(20)
            return super().step(batch)

    with over_zeromq(Agent(), Environment()) as glue:
        turns = stepper_for(glue, 2, 2)
        turns.send_ahead(position := Position())
        assert [turns.finish_vector_step(position).env_ids for _ in range(2)] == [[0], [1]]


@pytest.mark.parametrize("ends", [{}, {"episodes_per_epoch": 4, "epochs": 9, "max_episodes": 13}])
def test_saving_and_resuming_change_nothing(interrupted, ends):
    expected = outcome(train_in_process(**GROUPED | ends))
    assert outcome(interrupted(47, **GROUPED | ends)) == expected
    if not ends:
        assert [row["step"] for row in expected["results.csv"]] == ["151", "302"]


def test_atari_groups_with_ram_resume_exactly(interrupted, monkeypatch):
    monkeypatch.setattr("glueq.agent.replay.buffer.HOLD_OUT_STATES", 16)
    settings = TINY_ATARI | {"rom": "breakout", "atari_observation": "both", "copy_groups": 2}
    settings |= {"epochs": 1, "replay_start_size": 30, "repeat_action_probability": 0.25}
    assert outcome(interrupted(37, **settings)) == outcome(train_in_process(**settings))


def test_a_save_in_any_round_changes_no_epochs_end(monkeypatch):
    settings = GROUPED | {"episodes_per_epoch": 2, "epochs": 4, "replay_start_size": 1000}
    expected = outcome(train_in_process(**settings))
    monkeypatch.setattr("glueq.experiment.checkpointing.save_checkpoint", lambda *_: None)
    assert outcome(train_in_process(**settings, checkpoint_minutes=1e-9)) == expected


def test_real_processes_give_the_same_run():
    apart = train_in_process(**GROUPED, transport="zeromq", env_processes=2, threads=1)
    assert outcome(apart) == outcome(train_in_process(**GROUPED, threads=1))
    assert len(read_csv(apart.path / "learning.csv")) > 5
