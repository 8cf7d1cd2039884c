"""What an environment shows: pictures, RAM, and every few frames."""

import gymnasium
import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import glueq
from glueq.common.errors import BadInputError
from glueq.environment import rendering
from glueq.environment.atari import Atari
from glueq.glue.classic.remote import ClassicEnvironment
from glueq.glue.classic.wire import Op, Value
from glueq.glue.messages import Call, EnvironmentCalls, EnvironmentSetup
from glueq.glue.spaces import describe
from glueq.launch.roles import make_environment

SPEC = (
    "VERSION RL-Glue-3.0 PROBLEMTYPE episodic DISCOUNTFACTOR 1 OBSERVATIONS INTS (0 4) "
    "ACTIONS INTS (0 1) REWARDS (0 1) EXTRA"
)


def started(source, arguments=(), **settings):
    environment = make_environment(source, arguments=arguments)
    environment.describe()
    environment.init(EnvironmentSetup(settings, 0, [0]))
    environment.step(EnvironmentCalls([0], [Call.START], {}))
    return environment


def step(environment, action=0):
    return environment.step(EnvironmentCalls([0], [Call.STEP], {"": np.array([action])}))


class Stairs(gymnasium.Env):
    """Pays the number of each of its 7 stairs. Action 1 is forbidden on stair 2."""

    observation_space = gymnasium.spaces.Discrete(8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.stair = 0
        return 0, {}

    def step(self, action):
        assert (self.stair, action) != (2, 1)
        self.stair += 1
        info = {"action_mask": [1, self.stair != 2]} | ({"coin": 1} if self.stair == 1 else {})
        return self.stair, self.stair, self.stair == 7, False, info

    def render(self):
        raise AssertionError("this might open a window")


class Drawn(Stairs):
    def __init__(self, render_mode=None, dtype="uint8"):
        self.render_mode, self.dtype = render_mode, dtype

    def render(self):
        return np.full((2, 3, 3), 9, self.dtype)


class OldGym(Stairs):
    def render(self, mode="human"):
        return np.full((2, 3, 4), 9, np.uint8) if mode == "rgb_array" else None


class Native(glueq.Environment):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def start(self, seed):
        return 0

    def step(self, action):
        return 0, 0, True

    def render(self):
        return np.full((2, 3), 9, np.uint8)


@pytest.mark.parametrize("source", [Drawn, OldGym, Native])
def test_each_style_of_environment_is_drawn(source):
    assert started(source, renders=True).render(0).tolist() == [[[9] * 3] * 3] * 2


def test_what_cannot_draw_itself_shows_its_observation_or_nothing():
    assert started("glueq/Maze-5x5-v0", renders=True).render(0).shape == (320, 320, 3)
    assert started("glueq/Maze-5x5-v0").render(0) is None
    assert started(Stairs, renders=True).render(0) is None
    catch = started("glueq/Catch-v0", renders=True).render(0)
    assert (catch.shape, catch.sum()) == ((8, 5, 3), 2 * 3 * 255)
    with pytest.raises(BadInputError, match=r"render\(\) gave complex64"):
        started(Drawn, ["dtype=complex64"], renders=True).render(0)


GREY = np.full((6, 5, 3), 51, np.uint8)


@pytest.mark.parametrize(
    "drawn",
    [
        GREY / 255,
        GREY.astype("f4"),
        GREY[..., :1],
        GREY.transpose(2, 0, 1),
        GREY.tolist(),
        [0 * GREY, GREY],
        Image.fromarray(GREY).convert("P", palette=Image.Palette.ADAPTIVE),
        Figure((5, 6), dpi=1, facecolor="0.2"),
    ],
    ids=["fractions", "floats", "grey", "channels first", "lists", "frames", "PIL", "figure"],
)
def test_whatever_render_gives_is_shown(drawn):
    assert np.array_equal(rendering.to_image(drawn), GREY)


def test_text_is_drawn_as_a_terminal_would():
    class Typed(Drawn):
        metadata = {"render_modes": ["human", "ansi"]}

        def render(self):
            return {"ansi": "\x1b[41mS\x1b[0mFF\nFHG"}[self.render_mode]

    image = started(Typed, renders=True).render(0)
    assert image.shape == (66, 60, 3)
    assert image[11, 12].tolist() == [255, 99, 71] and image[11, 24].tolist() == [0, 0, 0]
    assert image[33:55, 36:48].max() > 200


def test_an_environment_that_draws_only_in_a_window_is_not_asked_to():
    class Windowed(Stairs):
        metadata = {"render_modes": ["human"]}

        def render(self, mode="human"):
            raise AssertionError("this opens a window in any mode")

    assert started(Windowed, renders=True).render(0) is None


def test_without_opengl_the_cure_is_named():
    class Unlit(Drawn):
        def render(self):
            raise RuntimeError("an OpenGL platform library has not been loaded")

    with pytest.raises(BadInputError, match=r"needs OpenGL.*xvfb-run"):
        started(Unlit, renders=True).render(0)


def test_skipped_frames_are_paid_and_counted_until_the_end():
    environment = started(Stairs, frame_skip=3)
    steps = [step(environment) for _ in range(3)]
    assert [(*each.rewards, *each.frames, *each.terminal) for each in steps] == [
        (1 + 2 + 3, 3, 0), (4 + 5 + 6, 3, 0), (7, 1, 1),
    ]  # fmt: skip
    assert steps[0].info["coin"] == 1


def test_a_classic_environment_skips_frames_too():
    class Ladder:
        def call(self, op, *arguments):
            if op is Op.ENV_INIT:
                return [SPEC]
            self.rung = 0 if op is Op.ENV_START else self.rung + 1
            seen = Value(np.array([self.rung], np.int32))
            return [seen] if op is Op.ENV_START else [int(self.rung == 4), 0.5, seen]

    environment = ClassicEnvironment(Ladder())
    environment.init(EnvironmentSetup({"frame_skip": 3}, 0, [0]))
    environment.step(EnvironmentCalls([0], [Call.START], {}))
    steps = [step(environment) for _ in range(2)]
    assert [(*each.rewards, *each.frames, *each.terminal) for each in steps] == [
        (1.5, 3, 0),
        (0.5, 1, 1),
    ]


def test_an_action_is_not_held_once_it_is_forbidden():
    assert step(started(Stairs, frame_skip=3), action=1).frames == [2]


def test_an_episode_with_skipped_frames_is_replayed():
    original, resumed = (started("CartPole-v1", frame_skip=2) for _ in range(2))
    step(original, 0), step(original, 1)
    assert not resumed.restore(original.save().state).restarted_copies
    assert (step(resumed).observations[""] == step(original).observations[""]).all()


def test_ram_alone_or_beside_the_screen_is_the_same_game_and_resumes():
    games = {}
    for kind, space in [
        ("screen", "84×84 uint8"),
        ("ram", "128 uint8"),
        ("both", "{screen: 84×84 uint8, ram: 128 uint8}"),
    ]:
        setup = EnvironmentSetup({"rom": "breakout", "atari_observation": kind}, 0, [0])
        game, games[kind] = Atari(), Atari()
        assert describe(game.init(setup).observations) == space
        game.step(EnvironmentCalls([0], [Call.START], {}))
        step(game, 1)
        if kind == "both":  # the other two are unbroken
            games[kind].init(setup)
            games[kind].restore(game.save().state)
        else:
            games[kind] = game
    seen = set()
    for _ in range(20):
        screen, ram, both = (step(game, 2) for game in games.values())
        assert (both.observations["screen"] == screen.observations[""]).all()
        assert (both.observations["ram"] == ram.observations[""]).all()
        assert ram.frames == both.frames == [4]
        seen.add(ram.observations[""].tobytes())
    assert len(seen) == 20
