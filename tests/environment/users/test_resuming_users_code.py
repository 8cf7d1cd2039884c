"""Stopping and resuming a run on a user's environment or agent."""

import shutil
import sys
import time
from pathlib import Path

import gymnasium
import pytest

import glueq

from plugin_support import ONE_COPY, column, command, evaluate, maze_source, refusal, train, write
from support import ROOT, logged, outcome
from user_environments import SavedCurriculum, Walk, spec

EXAMPLES = ROOT / "examples"


def resume(run, *arguments, epochs=2):
    return command("train", "--resume", run, f"--epochs={epochs}", "--quiet", *arguments)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (spec("SavedCurriculum"), {}),
        (spec("SavedCurriculum"), {"steps_per_epoch": 54}),  # between two episodes
        (spec("SavedCurriculum"), {"single_instance": True, **ONE_COPY}),
        (f"{EXAMPLES}/gymnasium_environment.py:Orchard", {}),
        (spec("Walk"), {"test_length": 1}),
        (spec("Curriculum"), {}),
        (spec("Curriculum"), {"steps_per_epoch": 54, "test_length": 1}),
        (spec("Promoted"), {}),
        (spec("Promoted"), {"wrapper": ["gymnasium.wrappers:NormalizeObservation"]}),
        (spec("SavedCurriculum"), {"wrapper": [spec("Smoothed")]}),
        (spec("OldGym"), {}),
        (spec("GlueWalk"), {}),
        (spec("MaskMethod"), {}),
        (spec("SavedWalk"), {"wrapper": [spec("Smoothed")]}),
        ("Taxi", {"agent": f"{EXAMPLES}/own_agent.py:TabularQ", **ONE_COPY}),
        ("Taxi", {"agent": f"{EXAMPLES}/own_agent.py:TabularQ", "test_length": 1, **ONE_COPY}),
    ],
    ids=lambda value: value.rpartition(":")[2] if isinstance(value, str) else "+".join(value),
)
def test_a_resumed_run_ends_as_an_unbroken_one(env, settings):
    run = train(env, **settings)
    assert resume(run, epochs=3) == (0, "", "")
    assert outcome(run) == outcome(train(env, epochs=3, **settings))


def test_a_time_limit_around_an_environment_that_saves_itself():
    def make():
        return gymnasium.wrappers.TimeLimit(SavedCurriculum(length=-1), 7)

    run = train(make)
    glueq.train(resume=run, env=make, epochs=2, quiet=True)
    assert outcome(run) == outcome(train(make, epochs=2))


def test_a_wrapper_that_forwards_get_state_is_still_replayed():
    class OldWrapper:
        def __init__(self, env):
            self.env, self.unwrapped = env, env

        def __getattr__(self, name):
            return getattr(self.env, name)

        def reset(self, **keywords):
            self.bonus = 0
            return self.env.reset(**keywords)

        def step(self, action):
            observation, reward, *rest = self.env.step(action)
            self.bonus += 1
            return observation, reward + self.bonus, *rest

    run = train(spec("SavedWalk"), wrapper=OldWrapper)
    glueq.train(resume=run, wrapper=OldWrapper, epochs=2, quiet=True)
    assert outcome(run) == outcome(train(spec("SavedWalk"), wrapper=OldWrapper, epochs=2))


@pytest.fixture
def late(monkeypatch):
    """As late in a run, when an instance has played too much for all of it to be replayed."""
    monkeypatch.setattr("glueq.environment.state.MAX_HISTORY_MOVES", 15)


def test_state_that_no_episode_shows_yet_is_named_once_it_cannot_be_replayed(late):
    ended = resume(train(spec("Promoted")))
    assert ended.status == 0, ended.err
    (notice,) = ended.err.splitlines()
    assert "resumes without Promoted.progress, which no replay can bring back" in notice


def test_a_count_that_the_class_keeps_is_named():
    def make_class():
        class Counted(Walk):
            episodes = 0

            def reset(self, **keywords):
                Counted.episodes += 1
                return super().reset(**keywords)

        return Counted

    run = train(make_class())
    with logged() as messages:
        glueq.train(resume=run, env=make_class(), epochs=2, quiet=True)
    assert any("resumes without Counted.__class__.episodes" in each for each in messages)


def test_a_clock_among_the_attributes_is_no_loss():
    class Timed(Walk):
        def reset(self, **keywords):
            self.began_at = time.perf_counter()
            return super().reset(**keywords)

    run = train(Timed)
    with logged() as messages:
        glueq.train(resume=run, env=Timed, epochs=2, quiet=True)
    assert not messages
    assert outcome(run) == outcome(train(Walk, epochs=2))


@pytest.mark.parametrize(
    ("name", "settings", "why"),
    [
        ("Curriculum", {}, "went another way"),
        ("Curriculum", {"steps_per_epoch": 54}, "went another way"),  # between two episodes
        ("UnseededMasked", {}, "went another way"),  # where replaying on would break the mask
        ("SavedCurriculum", {"wrapper": [spec("Smoothed")]}, "its wrapper Smoothed has no"),
        ("Walk", {"single_instance": True, **ONE_COPY}, "single instance"),
    ],
)
def test_what_cannot_be_restored_resumes_at_a_new_episode_and_says_so(name, settings, why, late):
    run = train(spec(name), **settings)
    ended = resume(run)
    assert ended.status == 0, ended.err
    (notice,) = ended.err.splitlines()
    assert f"{name} resumes at a new episode" in notice
    assert why in notice
    assert max(column(run, "step")) > 80
    assert set(column(run, "length")) == {9}


def test_an_agent_with_no_get_state_starts_afresh_and_says_so():
    source = """
class Counting:
    def start(self, observation):
        self.steps = 0
        return 0

    def step(self, reward, observation):
        self.steps += 1  # which fails unless a start came first
        return self.steps % 3
"""
    write("agent.py", source)
    run = train(spec("Walk"), agent="agent.py:Counting", **ONE_COPY)
    ended = resume(run)
    assert ended.status == 0, ended.err
    assert "agent.py:Counting starts afresh" in ended.err
    assert column(run, "step")[4:6] == [45, 59]


def test_a_run_on_a_python_object_asks_for_it_again():
    run = train(Walk)
    assert "pass it again with --env" in refusal(resume(run))
    assert resume(run, "--env", spec("Walk")).status == 0
    assert outcome(run) == outcome(train(Walk, epochs=2))


def three_files():
    sources = {
        "env": write("mine/maze.py", maze_source(7)),
        "wrapper1": write("mine/same.py", "def same(env):\n    return env\n"),
        "agent": write("mine/agent.py", (EXAMPLES / "own_agent.py").read_text()),
    }
    with sources["env"].open("a") as file:
        file.write(
            "    observation_space = type(Walk.action_space)(8)\n"
            "    def observe(self):\n"
            "        return self.time\n"
        )
    settings = {"wrapper": "mine/same.py:same", "agent": "mine/agent.py:TabularQ", **ONE_COPY}
    return sources, settings


@pytest.mark.parametrize("label", ["env", "wrapper1", "agent"])
def test_changed_code_is_refused_until_it_is_accepted(label):
    sources, settings = three_files()
    run, source = train("mine/maze.py:Maze", **settings), sources[label]
    kept, original = run / "code" / label / source.name, source.read_text()
    assert kept.read_text() == original

    source.write_text(original + "open('edited', 'w').close()\n")
    line = refusal(resume(run))
    assert f"{source.name} has changed" in line
    assert "--accept-changed-code" in line
    assert kept.read_text() == original

    assert resume(run, "--accept-changed-code").status == 0
    assert Path("edited").exists()
    assert resume(run, epochs=3).status == 0  # accepted once is enough


def test_changed_spaces_are_refused_even_when_the_code_is_accepted():
    source = write("maze.py", maze_source())
    run = train("maze.py:Maze")
    write(source, maze_source() + "    action_space = type(Walk.action_space)(4)\n")
    assert "actions one of 4, but the run had" in refusal(resume(run, "--accept-changed-code"))
    write(source, maze_source())
    assert resume(run) == (0, "", "")


def test_a_moved_run_whose_sources_are_gone_uses_its_copies():
    _, settings = three_files()
    expected = outcome(train("mine/maze.py:Maze", epochs=3, **settings))
    train("mine/maze.py:Maze", **settings).rename("moved")
    shutil.rmtree("mine")
    ended = resume("moved")
    assert ended.status == 0, ended.err
    assert "the run folder's copy" in ended.err
    Path("moved").rename("moved again")
    assert resume("moved again", epochs=3).status == 0
    assert outcome("moved again") == expected


@pytest.mark.parametrize("env", ["maze.py:Maze", "maze:Maze"])
def test_eval_uses_the_copy_too(env):
    source = write("maze.py", maze_source(7))
    run = train(env)
    source.unlink()
    del sys.modules["maze"]
    assert evaluate(run)["lengths"] == [7] * 3
    assert resume(run).status == 0


def test_a_source_that_has_moved_can_be_named_again():
    source = write("maze.py", maze_source())
    run = train("maze.py:Maze")
    source.rename("labyrinth.py")
    assert resume(run, "--env=labyrinth.py:Maze") == (0, "", "")
    assert "conflicts" in refusal(resume(run, "--env", spec("Walk"), epochs=3))


def forget(*packages):
    """As a new process has."""
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


PROJECTS = {
    "maze.py:Maze": {"maze.py": "from rules import Maze\n", "rules.py": maze_source(7)},
    "games.grid:Maze": {
        "games/__init__.py": "",
        "games/grid/__init__.py": "from .. import rules\n\nMaze = rules.Maze\n",
        "games/rules.py": "from sizes import Maze\n",
        "sizes.py": maze_source(7),
    },
}


@pytest.mark.parametrize("run_dir", ["results/run", "../run"])
@pytest.mark.parametrize("env", PROJECTS)
def test_a_run_outlives_the_renaming_of_a_project_of_several_files(env, run_dir, monkeypatch):
    for name, source in PROJECTS[env].items():
        write(Path("old", name), source)
    with monkeypatch.context() as inside:
        inside.chdir("old")
        train(env, run_dir=run_dir)
    Path("old").rename("new")
    run = Path("new", run_dir).resolve()
    assert evaluate(run)["lengths"] == [7] * 3
    forget("maze", "_maze", "rules", "games", "sizes")
    ended = resume(run)
    assert ended.status == 0, ended.err
    assert ("the run folder's copy" in ended.err) == (run_dir == "../run")


def test_a_renamed_project_still_has_its_data():
    level = "import pathlib\nassert pathlib.Path(__file__).with_name('level.txt').exists()\n"
    write("old/source/level.txt")
    write("old/source/maze.py", maze_source() + level)
    train("old/source/maze.py:Maze", run_dir="old/run")
    Path("old").rename("new")
    assert resume("new/run") == (0, "", "")


def test_a_change_in_a_file_that_the_environment_imports_is_refused_too():
    write("maze.py", "def make():\n    import rules\n    return rules.Maze()\n")
    write("rules.py", maze_source(7))
    run = train("maze.py:make")
    write("rules.py", maze_source(8))
    assert "rules.py has changed" in refusal(resume(run))
