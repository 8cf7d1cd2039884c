"""Users' masks and saved states, on their way into glueq."""

import collections
import random

import numpy as np
import pytest

from glueq.glue.messages import ACTION_MASK, Call, EnvironmentCalls, EnvironmentSetup
from glueq.glue.spaces import Dict, Discrete, MultiDiscrete, NumberedActions
from glueq.launch.roles import make_environment
from glueq.storage import user_state

from user_environments import MaskMethod

PAIR = MultiDiscrete((2,), (2, 3), (0, 0))


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (PAIR, ([0, 1], [1, 0, 1])),
        (PAIR, [False, True, True, False, True]),
        (PAIR, np.array([[0, 0, 0], [1, 0, 1]])),
        (Dict({"a": Discrete(2), "b": Discrete(3)}), {"b": [1, 0, 1], "a": [0, 1]}),
        (Discrete(6), [0.0, 0.0, 0.0, 1.0, 0.0, 1.0]),
    ],
)
def test_each_form_of_a_mask(space, mask):
    assert np.flatnonzero(NumberedActions(space).flatten_mask(mask)).tolist() == [3, 5]


def test_a_truncated_step_keeps_its_mask_for_the_target():
    environment = make_environment(lambda: MaskMethod(length=1))
    environment.init(EnvironmentSetup({}, 0, [0]))
    legal = environment.step(EnvironmentCalls([0], [Call.START], {})).info[ACTION_MASK]
    last = environment.step(EnvironmentCalls([0], [Call.STEP], {"": legal.argmax(axis=1)}))
    assert last.truncated == [True]
    assert last.info[ACTION_MASK].sum() == 2


def test_a_state_comes_back_with_its_types():
    state = {
        "table": {((0, 1), (2, 3)): 0.5, tuple(range(64)): None, 3: b"x"},
        "seen": {1, frozenset({2})},
        "recent": collections.deque([1, 2], maxlen=3),
        "list that looks like a tag": ["dict", 1],
        "numbers": (np.float32(0.1), np.True_, 2**100, np.arange(4, dtype=np.uint8)),
        "random": random.Random(0).getstate(),
    }
    restored = user_state.unpack(user_state.pack(state, "agent"))
    assert restored.pop("seen") == state.pop("seen")
    assert repr(restored) == repr(state)
    restored["numbers"][3][0] = 1  # writable


@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.MT19937])
def test_a_generator_goes_on_where_it_was(bits):
    generator = np.random.Generator(bits(1))
    generator.random()
    assert user_state.unpack(user_state.pack(generator, "agent")).random() == generator.random()


def test_a_state_that_would_come_back_changed_is_refused():
    circular = []
    circular.append(circular)
    for state, expected in [
        (collections.defaultdict(float), "holds a defaultdict"),
        ([np.array(["a"])], "holds an array of <U1"),
        (circular, "nested more than"),
    ]:
        with pytest.raises(ValueError, match=expected):
            user_state.pack(state, "agent")
