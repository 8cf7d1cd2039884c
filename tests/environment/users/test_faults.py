"""A fault in a user's code is shown once, in the user's own terms."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from plugin_support import ONE_COPY, refusal, train, train_command, write
from support import outcome, run_glueq
from user_environments import Sampled, Walk, spec

AGENTS = """
import glueq

class Idle(glueq.Agent):
    def start(self, observation):
        return 0

    def step(self, reward, observation):
        return 0

class Raises(Idle):
    def step(self, reward, observation):
        return {}["plan"]

def answering(action):
    return type("Fixed", (Idle,), {"start": lambda self, observation: action})

TooLarge, Fraction, Nothing = answering(3), answering(0.5), answering(None)
"""


def assert_own_traceback(text, role, file, last_line):
    assert text.count("Traceback") == text.count(last_line) == 1
    assert text.startswith(f"glueq: the {role} failed:\nTraceback")
    files = [line for line in text.splitlines() if line.startswith("  File")]
    assert files
    assert all(file in line for line in files)


@pytest.mark.parametrize(
    ("fault", "last_line"),
    [
        ("raises", "ZeroDivisionError: division by zero"),
        ("constructor", "KeyError: 'no such level'"),
        ("exits", "SystemExit: 0"),
    ],
)
def test_an_environments_exception(fault, last_line):
    ended = train_command(spec("Faulty"), f"--env-arg=fault={fault}")
    assert ended.status == 1
    assert_own_traceback(ended.err, "environment", "user_environments.py", last_line)


@pytest.mark.parametrize("env", ["maze.py:Maze", "maze:Maze"])
@pytest.mark.parametrize(
    ("source", "error"), [("import no_such_thing", "ModuleNotFoundError"), ("def", "SyntaxError")]
)
def test_an_exception_on_import_shows_only_the_users_file(env, source, error):
    write("maze.py", source)
    ended = train_command(env)
    assert ended.status == 1
    (file,) = (line for line in ended.err.splitlines() if line.startswith("  File"))
    assert "maze.py" in file
    assert ended.err.count(error) == 1


@pytest.mark.parametrize(
    ("arguments", "role", "file", "last_line"),
    [
        (
            ["--agent=agents.py:Idle", "--env-arg=fault=raises"],
            "environment",
            "user_environments.py",
            "ZeroDivisionError",
        ),
        (["--agent=agents.py:Raises", "--env-arg=fault=x"], "agent", "agents.py", "KeyError"),
    ],
)
def test_an_exception_in_another_process_is_shown_once(arguments, role, file, last_line):
    write("agents.py", AGENTS)
    one_each = "--num-envs=1", "--test-envs=1"
    ended = run_glueq("train", "--env", spec("Faulty"), *arguments, *one_each)
    assert ended.returncode == 1
    assert_own_traceback(ended.stderr, role, file, last_line)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("shape", "observation has shape (3,), but its space says (2,)"),
        ("nothing", "observation is None"),
        ("nan_observation", "observation that holds NaN"),
        ("nan_reward", "reward of nan"),
        ("two_rewards", "reward is [1, 2], not one number"),
        ("three_values", "step must return"),
        ("empty_mask", "allows no action"),
        ("short_mask", "has 2 flags, but the action space needs 3"),
        ("logit_mask", "only 1 (legal) and 0"),
    ],
)
def test_a_wrong_value_is_named_at_the_first_step(fault, expected):
    settings = ONE_COPY | {"steps_per_epoch": 1}
    ended = train_command(spec("Faulty"), f"--env-arg=fault={fault}", **settings)
    assert expected in refusal(ended)


def test_a_state_that_cannot_be_saved_is_named_at_once():
    ended = train_command(spec("OpaqueState"), steps_per_epoch=2)
    assert ended.status == 0
    assert "get_state() gave a value that holds a SimpleNamespace" in ended.out + ended.err


def test_a_multi_agent_environment_is_called_one():
    class Duel(Sampled):
        possible_agents = ("black", "white")

        def __init__(self):
            pass

        def observation_space(self, agent):
            return spaces.Discrete(2)

        action_space = observation_space

    with pytest.raises(ValueError, match="Duel is a multi-agent environment"):
        train(Duel)


@pytest.mark.parametrize("last", [None, [], [np.nan, 0], "over"])
def test_a_terminal_observation_need_not_fit_the_space(last):
    class Vanishing(Walk):
        def observe(self):
            return last if self.time == self.length else super().observe()

    class Repeating(Walk):
        def observe(self):
            self.shown = self.shown if self.time == self.length else super().observe()
            return self.shown

    assert outcome(train(Vanishing)) == outcome(train(Repeating))


def test_continuous_actions_are_refused_before_a_folder_is_made():
    assert "needs discrete actions" in refusal(train_command("Pendulum-v1", agent="dqn"))
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"actions": spaces.MultiDiscrete([10] * 6)}, "65,536 combinations.*use --agent ppo"),
        ({"observations": spaces.Text(5)}, "not one that glueq can carry"),
        ({"observations": None}, "has no observation_space"),
    ],
)
def test_an_unsuitable_space_is_named(keywords, expected):
    with pytest.raises(ValueError, match=expected):
        train(lambda: Sampled(**keywords), agent="dqn")


def test_a_picture_of_fractions_is_not_rounded_to_black():
    class Dim(Sampled):
        def reset(self, *, seed=None, options=None):
            return np.full((8, 8), 0.5), {}

    with pytest.raises(ValueError, match="its space says 8×8 uint8") as refused:
        train(lambda: Dim(spaces.Box(0, 255, (8, 8), np.uint8)))
    assert "\n" not in str(refused.value)


@pytest.mark.parametrize(
    ("agent", "expected"),
    [
        ("agents.py:TooLarge", "action of 3, outside its space's 0 to 2"),
        ("agents.py:Fraction", "agent's action is 0.5"),
        ("agents.py:Nothing", "agent's action is None"),
        ("agents.py:Idel", "did you mean Idle?"),
        ("builtins:object", "is no agent"),
    ],
)
def test_a_wrong_agent_is_named(agent, expected):
    write("agents.py", AGENTS)
    assert expected in refusal(train_command(spec("Walk"), agent=agent, **ONE_COPY))
