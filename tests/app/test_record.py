"""`glueq record`, with a real window that no screen shows."""

import re
import signal
from pathlib import Path

import numpy as np
import pygame
import pytest

from glueq.analysis.window import Window
from glueq.cli import main
from glueq.play.record import action_for, default_controls, read_controls
from glueq.storage.demonstrations import DemonstrationFile, DemonstrationWriter

from support import ROOT, TINY_ATARI, train_in_process

GRID = "--env=glueq/GridWorld-4x4-v0", "--fps=1000"


@pytest.fixture(autouse=True)
def offscreen(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")


@pytest.fixture
def typing(monkeypatch):
    """Taps one entry's keys, through SDL, for each picture shown. Then Escape."""
    show, script = Window.show, []

    def type_and_show(window, picture):
        for key in (script.pop(0) if script else "escape").split():
            for kind in (pygame.KEYDOWN, pygame.KEYUP):
                pygame.event.post(pygame.event.Event(kind, key=pygame.key.key_code(key)))
        return show(window, picture)

    monkeypatch.setattr(Window, "show", type_and_show)
    return script


def columns(path="play.demo"):
    file = DemonstrationFile(Path(path).read_bytes(), path)
    blocks = list(file.blocks(file.header.task))
    names = "calls", "actions", "rewards"
    found = {name: np.concatenate([getattr(b, name) for b in blocks]).tolist() for name in names}
    return found | {"observations": np.concatenate([block.observations[""] for block in blocks])}


def test_a_grid_waits_for_each_arrow_and_escape_keeps_the_unfinished_game(typing, capsys):
    typing += ["", "down", "x", "", "down", "right", "down", "right", "right", "", "right"]
    assert main(["record", *GRID]) == 0
    assert capsys.readouterr().out == "Wrote play.demo: 7 steps, 1 whole episode\n"
    found = columns()
    assert found["observations"].tolist() == [0, 1, 2, 6, 7, 11, 15, 0, 4]
    assert found["calls"] == [0, 1, 1, 1, 1, 1, 2, 0, 1]
    assert found["actions"][:8] == [2, 2, 1, 2, 1, 1, 0, 1]
    assert found["rewards"] == [0, *[-0.1] * 5, 1, 0, -0.1]


def test_atari_runs_on_from_the_first_key_and_its_file_trains_an_agent(typing):
    typing += ["", "", "space", "", "left", "right space", "up left", ""]
    assert main(["record", "--rom=pong", "--fps=1000"]) == 0
    assert columns()["actions"][:-1] == [1, 0, 3, 4, 3, 0]
    assert columns()["observations"].shape == (7, 84, 84)
    settings = TINY_ATARI | {"rom": "pong", "demonstrations": "play.demo", "test_length": 0}
    assert train_in_process(**settings, guide="play.demo", guide_updates=2).path.exists()
    for change, message in (
        ({"rom": "boxing"}, "recorded on pong, not on boxing"),
        ({"action_set": "0,1,4,3,11,12"}, "--action-set 0,1,3,4,11,12, not"),
    ):
        with pytest.raises(ValueError, match=message):
            train_in_process(**settings | change)


def test_a_file_is_added_to_only_on_request_even_after_a_crash(typing, capsys):
    typing += ["down"] * 3
    assert main(["record", *GRID, "--steps=2"]) == 0
    assert main(["record", *GRID]) == 2
    assert "pass --append" in capsys.readouterr().err
    whole = Path("play.demo").read_bytes()
    assert main(["record", "--env=glueq/GridWorld-2x2-v0", "--append"]) == 2
    Path("play.demo").write_bytes(whole + b"\xff\x00\x00\x00\x01\x00\x00\x00half a block")
    typing += ["d", "d"]
    assert main(["record", *GRID, "--append", "--controls", "D = 1; S = 2"]) == 0
    assert columns()["observations"].tolist() == [0, 1, 2, 0, 4, 8]


def test_ctrl_c_loses_nothing_of_a_networks_play(monkeypatch, capsys):
    add, added = DemonstrationWriter.add, []

    def add_until_interrupted(writer, sight):
        added.append(sight.action[""])
        if len(added) == 31:
            signal.raise_signal(signal.SIGINT)
        add(writer, sight)

    monkeypatch.setattr(DemonstrationWriter, "add", add_until_interrupted)
    assert main(["record", "pong", "--steps=1000000", "--threads=1"]) == 130
    assert "play.demo holds what was played: 30 steps" in capsys.readouterr().err
    assert columns()["actions"] == added


def test_the_manuals_reader_opens_a_networks_games():
    run = train_in_process(env="Taxi", epochs=1, steps_per_epoch=16, test_length=0)
    assert main(["record", str(run.path), "--episodes=2", "--test-frame-cap=5", "--quiet"]) == 0
    section = (ROOT / "docs/demonstrations.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], read := {})
    assert read["header"]["task"]["name"].startswith("Taxi")
    (block,) = read["blocks"]
    assert block["calls"].tolist() == [0, 1, 1, 1, 1, 3] * 2
    assert block["legal"][np.arange(12), block["actions"]][block["calls"] < 2].all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a NETWORK"),
        (["pong", "--fps=5"], "--fps and a NETWORK cannot combine"),
        ([*GRID, "--out=absent/play.demo"], "a folder that exists"),
        ([*GRID, "--controls=left=4"], "actions from 0 to 3"),
        ([*GRID, "--controls=lefft=1"], "did you mean left"),
        ([*GRID, "--controls=a=1,a=2"], "two actions"),
        (["--env=Pendulum-v1"], "discrete actions"),
    ],
)
def test_bad_input_is_named_and_leaves_no_file(arguments, message, capsys):
    assert main(["record", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_keys_give_the_legal_action_that_explains_most_of_them():
    joystick = default_controls(["noop", "fire", "up", "upleft", "upleftfire"])
    held = frozenset(["up", "left", "space"])
    assert action_for(joystick, held, None) == 4
    assert action_for(joystick, held, np.array([1, 1, 1, 1, 0], bool)) == 3
    assert action_for(joystick, frozenset(["down"]), None) == 0
    assert action_for(default_controls(["action 0", "action 1"]), frozenset(), None) is None
    assert read_controls("Left + Space: 2, none=1", 3) == {held - {"up"}: 2, frozenset(): 1}
