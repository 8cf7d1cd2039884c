"""With the real emulator."""

import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from msgspec.structs import astuple

from glueq.common import frames
from glueq.common.errors import BadInputError
from glueq.environment.atari import Atari, AtariGame
from glueq.environment.roms import find_rom
from glueq.environment.settings import AtariSettings
from glueq.glue.messages import Call, EnvironmentCalls, EnvironmentSetup

from support import ROOT, logged

NOOP, FIRE, RIGHT, LEFT = ({"": np.array(index)} for index in range(4))


def assert_same(time_step, other):
    np.testing.assert_equal(astuple(time_step), astuple(other))


def make_game(rom, seed=0, **settings):
    return AtariGame(find_rom(rom), AtariSettings(**settings), np.random.default_rng(seed))


@pytest.mark.parametrize(
    "name",
    [
        "ms_pacman",
        "MsPacman",
        "ms_pacman.bin",
        "ALE/MsPacman-v5",
        "MsPacmanNoFrameskip-v4",
        "Ms. Pac-Man",
    ],
)
def test_every_spelling_finds_the_same_game(name):
    assert find_rom(name) == find_rom("ms_pacman")
    assert find_rom(name).game == "ms_pacman"


def test_a_typo_gets_a_suggestion():
    with pytest.raises(BadInputError, match=r"did you mean ms_pacman\?"):
        find_rom("mspacmen")


@pytest.mark.parametrize("given", ["roms/my game.bin", "roms/my game"])
def test_a_rom_by_path_is_known_by_its_content(tmp_path, given):
    (tmp_path / "roms").mkdir()
    shutil.copy(find_rom("boxing").path, tmp_path / "roms" / "my game.bin")
    task = Atari().init(EnvironmentSetup({"rom": given}, 0, [0]))
    assert (task.name, task.actions.count) == ("boxing", 18)


@pytest.mark.parametrize(
    ("name", "why"),
    [
        *((name, "does not support") for name in ("combat", "joust", "warlords", "empty.bin")),
        ("junk.bin", "does not know the checksum.*name the file after that game"),
        ("pong.bin", "another checksum than pong's, and the emulator cannot start it"),
    ],
)
def test_a_rom_that_would_crash_the_emulator_is_refused(tmp_path, name, why, monkeypatch):
    monkeypatch.setattr("glueq.environment.roms._TRIAL_SECONDS", 1)
    for junk in ("junk.bin", "pong.bin"):
        (tmp_path / junk).write_bytes(b"x" * 4096)
    (tmp_path / "empty.bin").touch()
    with pytest.raises(BadInputError, match=why):
        find_rom(name)


def test_a_rom_with_another_checksum_plays_as_the_game_that_it_is_named_after(tmp_path):
    content = bytearray(find_rom("breakout").path.read_bytes())
    content[-100] ^= 1
    (tmp_path / "Breakout.a26").write_bytes(content)
    atari = Atari()
    with logged() as messages:
        task = atari.init(EnvironmentSetup({"rom": "Breakout.a26"}, 0, [0]))
    assert (task.name, task.action_codes) == ("breakout", (0, 1, 3, 4))
    assert "checksum is not the standard ROM's" in messages[0]
    game, random = atari.simulator(0), np.random.default_rng(0)
    game.start()
    assert any(game.step({"": random.integers(4)}).life_lost for _ in range(500))


@pytest.mark.parametrize(
    ("action_set", "codes"),
    [
        ("Minimal", (0, 1, 3, 4)),
        ("full", tuple(range(18))),
        ("4, 0", (4, 0)),
        ("noop;Fire", (0, 1)),
    ],
)
def test_action_sets(action_set, codes):
    assert make_game("breakout", action_set=action_set).action_codes == codes


def test_lives_run_from_five_to_none_in_one_game():
    game = make_game("breakout")
    game.start()
    lives, flags = [game.ale.lives()], []
    while not game.ale.game_over():
        outcome = game.step(FIRE)
        if outcome.life_lost:
            lives.append(game.ale.lives())
            flags.append(outcome.terminal)
    assert lives == [5, 4, 3, 2, 1, 0]
    assert flags == [False] * 4 + [True]


def test_a_game_that_ends_during_the_no_ops_is_reset():
    game = make_game("pong", max_start_nullops=1_000_000)
    assert game.start().frames == 0
    assert (game.ale.game_over(), game.ale.getEpisodeFrameNumber()) == (False, 0)
    assert not game.step(NOOP).terminal


def test_no_ops_vary_from_one_to_the_limit():
    game = make_game("pong", max_start_nullops=3)
    assert {game.start().frames for _ in range(20)} == {1, 2, 3}
    assert game.ale.getEpisodeFrameNumber() in (1, 2, 3)


@pytest.fixture(scope="module")
def end_of_a_game():
    """The state before, and the screen after, each of a Breakout game's last frames."""
    game = make_game("breakout", frame_skip=1, max_start_nullops=0)
    game.start()
    states, screens = [], []
    while not game.ale.game_over():
        states.append(game.get_state())
        game.step(FIRE)
        screens.append(game.ale.getScreenGrayscale())
    return states[-9:], screens[-9:]


@pytest.mark.parametrize("frame_skip", [1, 2, 3, 4])
def test_no_frame_is_stale_whichever_sub_frame_ends_the_game(end_of_a_game, frame_skip):
    states, screens = end_of_a_game
    game = make_game("breakout", frame_skip=frame_skip)

    def shows(outcome, *indices):
        expected = frames.resize(np.max([screens[index] for index in indices], axis=0))
        return np.array_equal(outcome.observation[""], expected)

    for last_frames in range(1, frame_skip + 1):
        game.set_state(states[-last_frames - frame_skip])
        before, last = game.step(FIRE), game.step(FIRE)
        assert (before.frames, before.terminal) == (frame_skip, False)
        assert shows(before, -last_frames - 2, -last_frames - 1)
        assert (last.frames, last.terminal) == (last_frames, True)
        assert shows(last, -2, -1) if last_frames in (1, frame_skip) else shows(last, -1)


@pytest.mark.parametrize(("stickiness", "low", "high"), [(0, 0, 0), (0.25, 0.15, 0.25)])
def test_sticky_actions_take_effect(stickiness, low, high):
    game = make_game("breakout", frame_skip=1, repeat_action_probability=stickiness)
    game.start()
    emulator, played = game.ale, []

    class Spy:
        def __getattr__(self, name):
            return getattr(emulator, name)

        def act(self, code):
            played.append(code)
            return emulator.act(code)

    game.ale = Spy()
    for _ in range(500):
        game.step(RIGHT), game.step(LEFT)
    # With alternating actions, a repeat is wrong unless it follows a wrong one: p / (1 + p).
    assert low <= np.mean(np.array(played) != [3, 4] * 500) <= high
    assert emulator.getFloat("repeat_action_probability") == 0


def test_crop_keeps_rows_18_to_101_of_110():
    screen = np.random.default_rng(0).integers(256, size=(210, 160), dtype="u1")
    np.testing.assert_array_equal(
        frames.resize(screen, "crop"), cv2.resize(screen, (84, 110))[18:102]
    )


@pytest.mark.parametrize(("method", "value"), [("max", 200), ("average", 150), ("none", 100)])
def test_pooling(method, value):
    assert (
        frames.pool(np.full((2, 2), 200, "u1"), np.full((2, 2), 100, "u1"), method)[0, 0] == value
    )


def test_a_game_restored_over_another_goes_on_exactly():
    game, twin = (make_game("breakout", seed, repeat_action_probability=0.25) for seed in (1, 2))
    random = np.random.default_rng(0)
    game.start()
    for _ in range(5):
        twin.set_state(game.get_state())
        for index in random.integers(len(game.action_codes), size=10):
            assert_same(twin.step({"": index}), game.step({"": index}))
    assert_same(twin.start(), game.start())


def test_games_that_the_emulator_saves_in_part_restore_exactly_in_a_fresh_process():
    games = "qbert", "tic_tac_toe_3d", "atlantis2", "video_cube"
    script = ROOT / "benchmarks" / "exact_restore.py"
    command = [sys.executable, script, *games, "--points", "0", "141", "--steps=20"]
    assert subprocess.check_output(command, text=True) == "8 of 8 restores were exact\n"


def test_a_state_without_a_record_restores_and_can_be_saved_again():
    game, twin, third = (make_game("qbert", seed) for seed in range(3))
    game.start()
    game.step(NOOP)
    state = game.get_state()
    state["record"] = None
    twin.set_state(state)
    assert_same(twin.step(FIRE), game.step(FIRE))
    third.set_state(twin.get_state())
    third.step(LEFT), game.step(LEFT)
    assert third.ale.getRAM().tolist() == game.ale.getRAM().tolist()


@pytest.mark.parametrize(
    ("rom", "nines", "points"),
    [
        ("asterix", (94, 95, 96), 50),
        ("frogger", (76, 78), 1),
        ("wizard_of_wor", (6, 8), 100),
        ("atlantis", (33, 34, 35), 200),
        ("centipede", (116, 117, 118), 100),
        ("crazy_climber", (2, 3, 4, 5), 100),
    ],
)
def test_a_score_that_rolls_over_pays_the_points_won(rom, nines, points):
    game, random = make_game(rom, max_start_nullops=0), np.random.default_rng(0)
    game.start()
    for _ in range(80):
        game.step(FIRE)
    nine = 9 if rom == "crazy_climber" else 0x99
    for address in nines:
        game.ale.setRAM(address, nine)
    game.ale.act(0)
    rewards = []
    while game.ale.getRAM()[list(nines)].min() == nine:
        rewards.append(game.step({"": random.integers(len(game.action_codes))}).reward)
    assert sum(rewards) == points


def test_a_game_that_takes_points_away_still_does():
    game = make_game("skiing", frame_skip=1000)
    game.start()
    rewards = [game.step(NOOP).reward for _ in range(3)]
    assert game.ale.game_over()
    assert max(rewards) < 0


def test_working_ahead_makes_the_training_copies_and_changes_no_game():
    environments = eager, lazy = Atari(), Atari()
    for each in environments:
        each.init(EnvironmentSetup({"rom": "pong", "num_envs": 2}, 0, [0, 1, 2]))
    eager.work_ahead()
    assert (list(eager.save().state), list(lazy.save().state)) == (["0", "1"], ["0"])
    starts = EnvironmentCalls([0, 1], [Call.START] * 2, {})
    assert eager.step(starts).frames.tolist() == lazy.step(starts).frames.tolist()
