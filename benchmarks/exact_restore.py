"""Check that every playable bundled game restores exactly in a fresh process.

    python benchmarks/exact_restore.py [GAME ...] [--points 0 1 150 400] [--steps 200]

Each game is played at random, with sticky actions, and saved at several points. Another process
restores each point into a new emulator, and must then see the same screens, RAM, rewards, lives
and ends of games. `tests/environment/test_atari.py` runs a short form.
"""

import argparse
import multiprocessing
import sys
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import ale_py.roms
import numpy as np

from glueq.environment.atari import AtariGame
from glueq.environment.roms import find_rom
from glueq.environment.settings import AtariSettings
from glueq.storage import inert_pickle

_TWO_PLAYERS_ONLY = ("combat", "joust", "maze_craze", "warlords")
_SETTINGS = AtariSettings(
    atari_observation="both", max_start_nullops=0, repeat_action_probability=0.25
)


class Saved(NamedTuple):
    game: str
    step: int
    state: bytes  # as a checkpoint stores it
    seen_next: list[tuple[Any, ...]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=playable_games())
    # Straight after a reset, some games are in the middle of a frame.
    parser.add_argument("--points", type=int, nargs="+", default=[0, 1, 150, 400], help="in steps")
    parser.add_argument("--steps", type=int, default=200, help="compared after each restore")
    options = parser.parse_args()
    faults = find_faults(options.games, options.points, options.steps)
    restores = len(options.games) * len(options.points)
    print(*faults, f"{restores - len(faults)} of {restores} restores were exact", sep="\n")
    return bool(faults)


def playable_games() -> list[str]:
    return [game for game in ale_py.roms.get_all_rom_ids() if game not in _TWO_PLAYERS_ONLY]


def find_faults(games: Sequence[str], points: Sequence[int], steps: int) -> list[str]:
    saves = [each for game in games for each in _play_and_save(game, points, steps)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return [fault for fault in fresh.map(_restore_and_compare, saves) if fault]


def _play_and_save(name: str, points: Sequence[int], steps: int) -> Iterator[Saved]:
    game, states, seen = _new_game(name, seed=1), {}, []
    game.start()
    for step in range(max(points) + steps):
        if step in points:
            states[step] = inert_pickle.dumps(game.get_state())
        seen.append(_step(game, step))
    return (Saved(name, step, state, seen[step : step + steps]) for step, state in states.items())


def _restore_and_compare(saved: Saved) -> str:
    game = _new_game(saved.game, seed=2)
    game.set_state(inert_pickle.loads(saved.state))
    for step, expected in enumerate(saved.seen_next, saved.step):
        if (seen := _step(game, step)) != expected:
            return f"{saved.game}, saved at step {saved.step}: {seen} at {step}, not {expected}"
    return ""


def _new_game(name: str, seed: int) -> AtariGame:
    return AtariGame(find_rom(name), _SETTINGS, np.random.default_rng(seed))


def _step(game: AtariGame, step: int) -> tuple[Any, ...]:
    """What a step shows. Each action is held for three, which gets further than a jitter does."""
    lives, was_over = game.ale.lives(), game.ale.game_over()
    action = zlib.crc32(b"%d" % (step // 3)) % len(game.action_codes)
    outcome = game.start() if was_over else game.step({"": np.array(action)})
    arrays = game.render(), *outcome.observation.values()
    checksums = [zlib.crc32(array.tobytes()) for array in arrays]
    return *checksums, outcome.reward, lives, outcome.life_lost, outcome.terminal


if __name__ == "__main__":
    sys.exit(main())
