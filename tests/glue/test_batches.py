import numpy as np
import pytest

from glueq.common.errors import BadInputError, ProtocolError
from glueq.glue.machine import Glue
from glueq.glue.messages import Call

from peers import Counter, Enumerator, initialised, over_zeromq


def play(glue, copies=5, rounds=12):
    initialised(glue, copies)
    return [
        (played.time_steps.observations[""].tolist(), [*played.time_steps.rewards], played.finished)
        for played in (glue.advance(range(copies)) for _ in range(rounds))
    ]


def test_each_copy_has_its_own_episodes_and_gets_its_own_action():
    agent, environment = Enumerator(), Counter()
    rounds = play(Glue(agent, environment), copies=2, rounds=6)
    assert [observations for observations, _, _ in rounds] == [
        [0, 0], [1, 1], [2, 2], [3, 3], [0, 4], [1, 0],
    ]  # fmt: skip
    # Copy 0 ends in round 4 and so takes no action there: the 7th goes to copy 1.
    assert environment.actions[-2:] == [(1, 7), (0, 8)]
    assert (1, Call.END, 2.0) in agent.calls


@pytest.mark.parametrize("processes", [1, 2, 3])
def test_how_copies_are_spread_changes_nothing(processes):
    alone, environments = Counter(), [Counter() for _ in range(processes)]
    expected = play(Glue(Enumerator(), alone))
    with over_zeromq(Enumerator(), *environments) as glue:
        assert play(glue) == expected
    assert sorted(a for each in environments for a in each.actions) == sorted(alone.actions)
    assert all(each.times for each in environments)


@pytest.mark.parametrize(
    ("field", "value", "error", "words"),
    [
        ("rewards", [float("nan")], BadInputError, "reward of nan"),
        ("rewards", [], ProtocolError, "other rows"),
        ("observations", {"": np.zeros((1, 2), int)}, ProtocolError, r"int64 \(1, 2\)"),
        ("observations", {}, ProtocolError, "as nothing"),
        ("observations", {"": np.array([100])}, BadInputError, "100, outside its space's 0 to 99"),
    ],
)
def test_a_wrong_outcome_is_named_at_once(field, value, error, words):
    class Faulty(Counter):
        def step(self, batch):
            outcomes = super().step(batch)
            setattr(outcomes, field, np.array(value) if field == "rewards" else value)
            return outcomes

    with over_zeromq(Enumerator(), Faulty()) as glue, pytest.raises(error, match=words):
        initialised(glue).advance([0])
