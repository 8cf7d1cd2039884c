"""The built-in tasks keep their published rules."""

import collections

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import glueq.tasks  # noqa: F401 (registers the ids)
from glueq.cli import main
from glueq.common.errors import BadInputError
from glueq.environment.factory import Factory
from glueq.environment.grid_layout import layout_of

DRAWN = ["GridWorld-2x2", "GridWorld-4x4", "Maze-5x5", "CheeseMaze", "Tiger", "Voicemail"]


def make(name, **keywords):
    return gymnasium.make(f"glueq.tasks:glueq/{name}-v0", **keywords)


def walk(environment, actions, seed=0):
    environment.reset(seed=seed)
    return [environment.step(action)[:3] for action in actions]


@pytest.mark.parametrize(
    "words", [*([name] for name in DRAWN), ["Random"], ["Random", "--env-arg=actions=[2,3]"]]
)
def test_each_passes_our_checker(capsys, words):
    assert main(["check-env", f"glueq/{words[0]}-v0", *words[1:]]) == 0
    report = capsys.readouterr().out
    assert "restore it exactly" in report
    assert not [line for line in report.splitlines() if line.startswith("warning")]


@pytest.mark.parametrize("name", DRAWN)
def test_each_passes_gymnasiums_checker_and_draws_what_happens(name):
    environment = make(name, render_mode="rgb_array")
    check_env(environment.unwrapped)
    environment.reset(seed=1)
    pictures = {environment.render().tobytes()}
    for action in (0, 2, 1):
        environment.step(action)
        pictures.add(environment.render().tobytes())
    assert len(pictures) > 1


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        (-1, [[-1.0196, -5, -0.02, -1.0196], [-1.0196, 1, -0.02, -0.02]]),
        (-0.1, [[0.7624, -5, 0.88, 0.7624], [0.7624, 1, 0.88, 0.88]]),
    ],
)
def test_the_2x2_grid_has_the_published_q_values(cost, expected):
    environment, q = make("GridWorld-2x2", step_reward=cost), np.zeros((4, 4))
    for _ in range(5):
        for state, way_there in enumerate(([], [2])):
            for action in range(4):
                after, reward, ended = walk(environment, [*way_there, action])[-1]
                q[state, action] = reward + 0.98 * q[after].max() * (not ended)
    assert q[:2] == pytest.approx(np.array(expected))


def test_fire_replaces_holes_and_does_not_end_the_episode():
    assert walk(make("GridWorld-4x4"), [1, 2]) == [(4, -0.1, False), (5, -5, True)]
    assert walk(make("GridWorld-4x4", fire=True), [1, 2])[-1] == (5, -3, False)
    assert walk(make("GridWorld-4x4"), [2, 2, 1, 1, 2, 1])[-1] == (15, 1, True)


@pytest.mark.parametrize(("size", "columns", "rows"), [("5", 5, 5), ("7,3", 7, 3)])
def test_a_maze_is_a_tree_and_its_layout_is_what_is_played(size, columns, rows):
    layout = layout_of("glueq/Maze-5x5-v0", [f"size={size}"])
    cells, ways = {cell["place"]: cell for cell in layout["cells"]}, {(0, 0): []}
    for place in (queue := [(0, 0)]):
        for action, there in enumerate(cells[place]["leads_to"]):
            if there not in ways:
                ways[there] = [*ways[place], action]
                queue.append(there)
    assert len(ways) == rows * columns
    assert len(layout["walls"]) == (rows - 1) * (columns - 1)  # so no loop is open
    *steps, last = walk(make("Maze-5x5", size=(columns, rows)), ways[rows - 1, columns - 1], seed=9)
    assert (last[0].tolist(), *last[1:]) == ([columns - 1, rows - 1], 1, True)
    assert {step[1:] for step in steps} == {(-0.1 / (rows * columns), False)}


def test_only_its_arguments_choose_a_maze():
    walls = layout_of("glueq/Maze-5x5-v0", ["size=3"])["walls"]
    assert walls == [[(0, 0), (1, 0)], [(0, 1), (1, 1)], [(1, 1), (1, 2)], [(2, 0), (2, 1)]]
    assert layout_of("glueq/maze-5x5", ["size=3", "maze_seed=1"])["walls"] != walls
    assert layout_of("glueq/Tiger-v0") is layout_of("os:getcwd") is None


def test_the_cheese_maze_starts_anywhere_but_at_the_cheese():
    layout = layout_of("glueq/CheeseMaze-v0")
    assert [cell["observation"] for cell in layout["cells"]] == [0, 1, 2, 1, 3, 4, 4, 4, 5, 6, 5]
    environment = make("CheeseMaze")
    starts = collections.Counter(environment.reset(seed=seed)[0] for seed in range(2000))
    assert [starts[seen] / 200 for seen in range(7)] == pytest.approx(
        [1, 2, 1, 1, 3, 2, 0], abs=0.3
    )
    seed = next(seed for seed in range(99) if environment.reset(seed=seed)[0] == 0)
    assert walk(environment, [3, 2, 2, 1, 1], seed)[-2:] == [(4, 0, False), (6, 1, True)]


@pytest.mark.parametrize(
    ("name", "ask", "first_state", "hints", "payoffs"),
    [
        ("Tiger", 2, 0.5, [0.85, 0.15], {0: [-100, 10], 1: [10, -100]}),
        ("Voicemail", 0, 0.65, [0.8, 0.3], {1: [5, -10], 2: [-20, 5]}),
    ],
)
def test_the_guessing_tasks_have_their_odds_and_payoffs(name, ask, first_state, hints, payoffs):
    environment, heard = make(name), {0: [], 1: []}
    for seed in range(3000):
        first, action = environment.reset(seed=seed)[0], list(payoffs)[seed % 2]
        second, *rest = environment.step(ask)[:3]
        state, reward, ended = environment.step(action)[:3]
        assert (rest, reward, ended) == ([-1, False], payoffs[action][state], True)
        heard[state] += [first, second]
    assert len(heard[0]) / 6000 == pytest.approx(first_state, abs=0.03)
    assert [1 - np.mean(heard[state]) for state in (0, 1)] == pytest.approx(hints, abs=0.03)
    environment.reset()
    assert [environment.step(ask)[3] for _ in range(300)].index(True) == 299


def test_the_random_task_takes_any_spaces_and_watches_the_actions():
    parts = {"eye": {"shape": [6, 6], "dtype": "uint8"}, "rest": (3, "bool", [2, 4], {"shape": 2})}
    environment = make("Random", example="dictionary", observations=parts)
    steps = walk(environment, [environment.action_space.sample() for _ in range(50)])
    assert all(step[0] in environment.observation_space and not step[2] for step in steps)
    assert all(-100_000 <= step[1] <= -1_000 for step in steps)
    assert max(step[0]["eye"].max() for step in steps) == 255
    with pytest.raises(ValueError, match="outside"):
        environment.step(environment.action_space.sample() | {"first": np.float32([1.5])})
    assert walk(make("Random", rewards=2, end_probability=1), [0])[0][1:] == (2, True)


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        *(("Maze-5x5", each) for each in ("size=1", "size=big", "size=5,5,5", "maze_seed=-1")),
        *(("GridWorld-2x2", each) for each in ("fire=maybe", "step_reward=-0,1", "rows=SG/.")),
        *(("Random", each) for each in ("example=x", "actions=0", "end_probability=2")),
        *(("Random", f"observations={each}") for each in ("{'low': 1}", "{'shape': 2, 'low': 3}")),
    ],
)
def test_a_bad_argument_is_named(name, argument):
    with pytest.raises(BadInputError, match=f"the task's {argument.partition('=')[0]} must be"):
        Factory(f"glueq/{name}-v0", [argument])()


@pytest.mark.parametrize(
    "rows", [["SH", ".G"], ("sh", ".g"), [["S", "H"], [".", "G"]], "\ufeffSH\r\n.G\r\n"]
)
def test_a_map_may_be_a_list_of_rows_or_the_text_of_a_file(rows):
    found, usual = (make("GridWorld-2x2", **each).unwrapped for each in ({"rows": rows}, {}))
    assert found.layout() == usual.layout()
