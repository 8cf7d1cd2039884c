"""Task specs as our spaces and back, and the old ALE's layouts."""

import math

import ale_py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glueq.common import frames
from glueq.common.errors import BadInputError
from glueq.glue.classic import views
from glueq.glue.classic.wire import Value
from glueq.glue.messages import AtariPreprocessing, Task
from glueq.glue.spaces import (
    FRAME_SPACE,
    UNDECLARED,
    Box,
    Dict,
    Discrete,
    MultiDiscrete,
    Tuple,
    leaves,
)

from classic_peers import spec

ALE = "Name: Arcade Learning Environment "
PALETTE, RGB = "INTS (128 0 255)(33600 0 127)", "INTS (128 0 255)(100800 0 255)"

LEAVES = (
    st.builds(Discrete, st.integers(1, 9), st.integers(-3, 3))
    | st.just(MultiDiscrete((1, 2), (2, 3), (0, -1)))
    | st.builds(
        Box,
        st.lists(st.integers(1, 3), max_size=3).map(tuple),
        st.sampled_from(["float32", "float64", "uint8", "int64", "bool"]),
    )
)
SPACES = st.recursive(
    LEAVES,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(tuple).map(Tuple)
        | st.dictionaries(st.sampled_from("abc"), parts, min_size=1).map(Dict)
    ),
    max_leaves=5,
)


@pytest.mark.parametrize(
    ("observations", "space"),
    [
        ("INTS (2 9)", Discrete(8, 2)),
        ("INTS (2 0 1) (-1 1)", MultiDiscrete((3,), (2, 2, 3), (0, 0, -1))),
        ("INTS (128 0 255)", Box((128,), "int32", (0,), (255,))),
        ("INTS (0 UNSPEC)", Box((1,), "int32", (0,))),
        ("DOUBLES (0 1) (NEGINF 1)", Box((2,), "float64", (0, -math.inf), (1,))),
        (
            "INTS (0 1) CHARCOUNT 2",
            Dict({"ints": Discrete(2), "chars": Box((2,), "uint8", (0,), (255,))}),
        ),
        ("", Box((0,), "int32", (0,), (0,))),
    ],
)
def test_dimensions_become_spaces(observations, space):
    task = views.learning_view(spec(observations), "classic", {}).task
    assert (task.kind, task.observations, task.actions) == ("classic", space, Discrete(4))


def test_a_picture_keeps_its_shape_across_the_protocol():
    ours = views.agent_view(Task("atari", "pong", FRAME_SPACE, Discrete(6)), 0.99)
    assert ours.text == (
        "VERSION RL-Glue-3.0 PROBLEMTYPE episodic DISCOUNTFACTOR 0.99 OBSERVATIONS INTS "
        "(7056 0 255) ACTIONS INTS (0 5) REWARDS (UNSPEC UNSPEC) EXTRA Name: pong Shape: 84x84"
    )
    theirs = views.learning_view(ours.text, "classic", {})
    frame = np.random.default_rng(0).integers(256, size=(84, 84), dtype=np.uint8)
    assert (theirs.read_observation(ours.write_observation({"": frame}))[""] == frame).all()


@given(SPACES)
def test_any_space_is_carried_as_its_written_spec_says(space):
    random = np.random.default_rng(0)
    row = {n: random.integers(9, size=x.shape).astype(x.dtype) for n, x in leaves(space).items()}
    ours = views.agent_view(Task("gymnasium", "any", space, space), 1.0)
    theirs = views.plain_view(ours.text, "classic")
    value = ours.write_observation(row)
    seen = theirs.read_observation(value)
    np.testing.assert_equal(views.agent_view(theirs.task, 1.0).write_observation(seen), value)
    np.testing.assert_equal(ours.read_action(value), row)


def test_values_that_do_not_fit_are_named():
    with pytest.raises(
        BadInputError, match=r"observation has 2 ints, 0 doubles .* says 1, 0 and 0"
    ):
        views.plain_view(spec(), "classic").read_observation(Value(np.array([1, 2])))
    wide = views.agent_view(Task("gymnasium", "wide", Box((1,), "int64"), Discrete(2)), 1.0)
    with pytest.raises(BadInputError, match="beyond the classic protocol's 32-bit ints"):
        wide.write_observation({"": np.array([2**31])})
    with pytest.raises(BadInputError, match="huge needs arrays of 4,000,000 elements"):
        views.agent_view(Task("gymnasium", "huge", Box((2000, 2000), "uint8"), Discrete(2)), 1.0)


def test_a_private_spec_suits_only_a_classic_agent():
    assert views.first_look("VERSION Chess-1").observations == UNDECLARED
    with pytest.raises(BadInputError, match="private format 'Chess-1'"):
        views.learning_view("VERSION Chess-1", "classic", {})


@pytest.mark.parametrize(
    ("actions", "extra", "count", "sent"),
    [
        ("INTS (0 17)(18 35)", ALE, 18, [3, 18]),
        ("INTS (0 18)", ALE, 18, [3]),
        ("INTS (0 6)", ALE, 6, [3]),
        ("INTS (0 17)", "an imitation, with no phantom action", 18, [3]),
    ],
)
def test_the_old_ales_actions(actions, extra, count, sent):
    view = views.learning_view(spec(RGB, actions, extra), "classic", {"frame_skip": 4})
    assert (view.task.kind, view.task.actions) == ("atari", Discrete(count))
    assert (view.task.applied, view.task.action_codes) == (
        AtariPreprocessing(4, "none", "scale"),
        (),
    )
    assert view.write_action({"": np.array(3)}).ints.tolist() == sent


@pytest.mark.parametrize("game", ["qbert", "yars_revenge", "turmoil"])
def test_both_of_the_old_ales_screens_become_the_same_frame(game):
    ale = ale_py.ALEInterface()
    ale.loadROM(ale_py.roms.get_rom_path(game))
    for _ in range(30):
        ale.act(1)
    expected = frames.resize(frames.to_grey(ale.getScreenRGB()), "crop")
    assert len(np.unique(ale.getScreen())) > 3
    for layout, screen in ((PALETTE, ale.getScreen()), (RGB, ale.getScreenRGB())):
        view = views.learning_view(spec(layout, "INTS (0 18)", ALE), "", {"resize_method": "crop"})
        value = Value(np.concatenate([ale.getRAM(), screen.ravel()]).astype(">i4"))
        assert (view.read_observation(value)[""] == expected).all()
