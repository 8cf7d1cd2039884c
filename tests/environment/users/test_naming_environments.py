"""Every way of saying --env, --env-arg and --wrapper."""

import functools
import sys
from pathlib import Path

import gymnasium
import pytest

import glueq
from glueq.common.user_arguments import parse_argument

from plugin_support import (
    ONE_COPY,
    column,
    command,
    evaluate,
    maze_source,
    refusal,
    train,
    train_command,
    write,
)
from support import outcome
from user_environments import Doubled, Walk, spec


def lengths(run):
    return set(column(run, "length"))


def test_a_gymnasium_id_trains_and_glueq_says_what_it_chose():
    ended = train_command("CartPole-v1")
    assert ended.status == 0
    assert "preset vectors (chosen to suit it), network dense" in ended.out


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ("CartPol-v1", "did you mean CartPole-v1?"),
        ("Acrobot-v9", "did you mean Acrobot-v1?"),
        ("zzz", "path/file.py:Name"),
        ("absent.py:Maze", "there is no file"),
        ("maze.py:Mase", "did you mean Maze?"),
        ("maze.py", "maze.py:Maze"),
        ("maze:Mase", "did you mean Maze?"),
        ("no_such_package.maze:Maze", "there is no module no_such_package"),
        ("folder/maze:Maze", "neither a .py file nor a module"),
        ("maze.py:__name__", "neither a class nor a function"),
        ("builtins:object", "no environment"),
    ],
)
def test_a_wrong_name_is_refused_in_one_line(env, expected):
    write("maze.py", maze_source())
    assert expected in refusal(train_command(env))
    assert not Path("results").exists()


@pytest.mark.parametrize(
    "path", ["maze.py", "agent.py", "environment.py", "random.py", "my folder/maze-2.py"]
)
def test_a_file_may_have_any_name(path):
    write(path, maze_source())
    assert lengths(train(f"{path}:Maze")) == {3}
    assert hasattr(sys.modules["random"], "SystemRandom")


def test_a_factory_function():
    assert lengths(train(spec("make_walk"))) == {4}


def test_a_file_imports_its_neighbour():
    write("elsewhere/rules.py", maze_source(5))
    write("elsewhere/game.py", "import rules\n\ndef make():\n    return rules.Maze()\n")
    assert lengths(train("elsewhere/game.py:make")) == {5}


@pytest.mark.parametrize("env", ["games.grid.maze:Maze", "games/grid/maze.py:Maze"])
def test_a_module_in_a_package_with_relative_imports(env):
    write("games/__init__.py")
    write("games/grid/__init__.py")
    write("games/rules.py", maze_source(6))
    write("games/grid/maze.py", "from ..rules import Maze\n")
    assert lengths(train(env)) == {6}


@pytest.mark.parametrize("place", ["registering", "registering.py"])
def test_an_id_that_a_module_registers(place, monkeypatch):
    monkeypatch.delitem(gymnasium.registry, "Maze-v0", raising=False)
    register = "import gymnasium\ngymnasium.register('Maze-v0', Maze, max_episode_steps=2)\n"
    write("registering.py", maze_source() + register)
    assert lengths(train(f"{place}:Maze-v0")) == {2}


def test_an_edited_file_is_loaded_again_in_the_same_process():
    write("maze.py", maze_source(3))
    assert lengths(train("maze.py:Maze")) == {3}
    write("maze.py", maze_source(4))
    assert lengths(train("maze.py:Maze")) == {4}


def test_every_style_of_the_same_task_gives_the_same_run():
    expected = outcome(train(spec("Walk")))
    assert outcome(train(spec("GlueWalk"))) == expected
    assert outcome(train(Walk)) == expected
    assert outcome(train(functools.partial(Walk, 9))) == expected


def test_the_older_gym_is_seeded_and_its_time_limit_is_not_terminal():
    cut_off = train(lambda: gymnasium.wrappers.TimeLimit(Walk(length=-1), 9))
    old = outcome(train(spec("OldGym")))
    assert old == outcome(cut_off)
    assert old["network_best.pkl"] != outcome(train(Walk))["network_best.pkl"]


def test_an_instance_is_the_only_copy():
    run = train(gymnasium.make("CartPole-v1"), **ONE_COPY)
    assert "CartPoleEnv" in run.name
    with pytest.raises(ValueError, match="one environment"):
        train(Walk())


def test_a_factory_that_returns_one_instance_is_refused():
    walk = Walk()
    with pytest.raises(ValueError, match=r"same instance each time.*--single-instance"):
        train(lambda: walk)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3", 3),
        ("0.5", 0.5),
        ("false", False),
        ("None", None),
        ("[1, (2, 'a')]", [1, (2, "a")]),
        ("8x8", "8x8"),
        ("a=b", "a=b"),
        ("'3'", "3"),
        ("print(1)", "print(1)"),
    ],
)
def test_an_argument_is_a_literal_or_text(text, value):
    assert parse_argument(f"key={text}") == ("key", value)


def test_arguments_reach_the_environment_and_come_back_with_the_network():
    run = train(spec("Walk"), env_arg=["length=5"])
    assert lengths(run) == {5}
    assert evaluate(run)["lengths"] == [5] * 3
    assert evaluate(run / "network_best.pkl", "--env", spec("Walk"))["lengths"] == [5] * 3
    assert evaluate(run, "--env-arg=length=2")["lengths"] == [2] * 3


def test_arguments_given_in_python_come_back_with_the_network():
    run = train(Walk, env_arg={"length": 5})
    assert "pass --env FILE.py:Walk" in refusal(command("eval", run))
    assert evaluate(run, "--env", spec("Walk"))["lengths"] == [5] * 3


def test_gymnasiums_own_time_limit_is_an_argument():
    assert lengths(train("CartPole-v1", env_arg=["max_episode_steps=4"])) == {4}


@pytest.mark.parametrize(
    ("env", "argument", "expected"),
    [
        (spec("Walk"), "lenght=3", "did you mean length?"),
        ("FrozenLake-v1", "slippery=false", "did you mean is_slippery?"),
        (spec("Walk"), "length", "KEY=VALUE"),
    ],
)
def test_a_wrong_argument_is_refused(env, argument, expected):
    assert expected in refusal(train_command(env, "--env-arg", argument))


def test_wrappers_apply_from_the_inside_out():
    bare = column(train(Walk, replay_start_size=100), "score")
    wrapped = train(Walk, wrapper=[Doubled, spec("Plus100")], replay_start_size=100)
    assert column(wrapped, "score") == bare
    assert column(wrapped, "last", "info.csv") == pytest.approx([2 * x + 900 for x in bare])


def test_a_wrapper_from_gymnasium():
    ended = train_command("FrozenLake-v1", "--wrapper=gymnasium.wrappers:FlattenObservation")
    assert "observations 16 int64" in ended.out


def test_a_wrapper_that_returns_nothing_is_named():
    ended = train_command("CartPole-v1", "--wrapper=builtins:print")
    assert "the wrapper builtins:print gave None" in refusal(ended)


def test_a_network_is_refused_until_its_wrappers_are_supplied_or_waived():
    wrappers = [f"--wrapper={spec(name)}" for name in ("Doubled", "brief")]
    assert train_command("CartPole-v1", *wrappers, run_dir="run").status == 0
    network = "run/network_best.pkl"
    wanted = "--wrapper user_environments.py:Doubled --wrapper user_environments.py:brief"
    assert wanted in refusal(command("eval", network))
    assert wanted in refusal(command("eval", network, wrappers[0]))
    with pytest.raises(ValueError, match=r"Doubled.* as env=, or else pass waive_wrappers=True"):
        glueq.load_policy(network)
    assert glueq.load_policy(network, waive_wrappers=True).act([0, 0, 0, 0]) in (0, 1)

    bare = evaluate(network, "--waive-wrappers")["scores"]
    assert evaluate("run", "--waive-wrappers")["scores"] == bare
    assert evaluate(network, *wrappers)["scores"] == [5] * 3 != bare
    assert evaluate("run")["scores"] == [5] * 3


def test_a_run_folder_may_import_code_but_a_network_file_never_does():
    write("maze.py", maze_source() + "open('imported', 'w').close()\n")
    run = train("maze.py:Maze")
    Path("imported").unlink()
    del sys.modules["maze"]
    network = run / "network_best.pkl"

    assert "pass --env maze.py:Maze" in refusal(command("eval", network))
    assert "pass --env maze.py:Maze" in refusal(command("train", "--nn-file", network))
    glueq.load_policy(network).act([0, 0])
    assert not Path("imported").exists()

    assert evaluate(run)["lengths"] == [3] * 3
    assert Path("imported").exists()
