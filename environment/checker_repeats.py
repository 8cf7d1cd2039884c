"""Whether play can be repeated: from a seed, beside another copy, and from a saved state."""

import contextlib
import time
from collections.abc import Callable, Iterator

from glueq.environment import global_generators
from glueq.environment.checker_findings import Finding
from glueq.environment.checker_player import Move, Player
from glueq.environment.user_simulator import MAX_CHECKED_STEPS
from glueq.glue.errors import RoleFailedError

_MOVES = 150
_SECONDS = 1.0
_SAVE_AFTER_MOVES = (7, 31, 60)
_SHORT_TRIALS, _SHORT_TRIALS_SECONDS = 150, 3.0
_ADD_OWN_STATE = "add get_state() and set_state(state)"


class RepeatChecks:
    """`another` makes a new copy; without it, everything is tried on the one that there is."""

    def __init__(self, player: Player, another: Callable[[], Player] | None) -> None:
        self._player = player
        self._another = another
        with global_generators.fixed():
            before = global_generators.state()
            self._script = [player.restart(), *player.wander(_MOVES, _SECONDS)]
            self._uses_global_generator = global_generators.state() != before
        self._repeats_itself = self._repeats_on(player)
        self._new_copy_repeats = another is not None and self._repeats_on(another())

    def seeding(self) -> Finding:
        if self._uses_global_generator:
            text = "it uses the global generator of np.random or random, which all copies share"
            change = (
                "draw from a generator of its own, made from the episode's seed (in Gymnasium: "
                "super().reset(seed=seed), then self.np_random); until then runs may not repeat"
            )
            return Finding("warning", "seeding", text, change)
        if self._repeats_itself and (self._new_copy_repeats or self._another is None):
            return Finding("ok", "seeding", "the same seed and actions give the same episode")
        text = "the same seed and actions gave another episode, so --seed may not fix a run"
        change = (
            "draw all chance from the episode's seed (in Gymnasium: super().reset(seed=seed), "
            "then self.np_random), and reset all that one episode leaves for the next"
        )
        return Finding("warning", "seeding", text, change)

    def sharing(self) -> Finding:
        if self._another is None:
            return Finding("ok", "copies", "no two will be in one process")
        if not self._new_copy_repeats:
            text = "shared state could not be looked for, because episodes do not repeat"
            change = "mend the seeding; if it has global state, train with --process-per-copy"
            return Finding("note", "copies", text, change)
        watched, other = self._another(), self._another()

        def disturbed() -> Iterator[Move]:
            for move in self._script:
                yield move
                with global_generators.kept():  # seeding() has dealt with those
                    next(other.wander(1, _SECONDS))

        with global_generators.fixed(), contextlib.suppress(RoleFailedError):
            if watched.repeats(disturbed()):
                return Finding("ok", "copies", "two copies do not disturb each other")
        text = "stepping one copy changes another, so they share state"
        change = "move that state from the module or class to self, or pass --process-per-copy"
        return Finding("problem", "copies", text, change)

    def saving(self, single_instance: bool) -> Finding:
        own = self._player.simulator.own_state
        if single_instance and not own.is_complete:
            text = "a single instance is never replayed, so it will resume at a new episode"
            return Finding("note", "saving", text, f"to resume exactly, {_ADD_OWN_STATE}")
        try:
            exact = self._resumes(by_hooks=own.is_complete)
        except RoleFailedError as failure:
            change = "set_state() must take what get_state() gave, even in a new instance"
            return Finding("warning", "saving", f"on resuming, {failure}", change)
        if own.is_complete and exact:
            return Finding("ok", "saving", "get_state() and set_state() restore it exactly")
        if own.is_complete:
            text = (
                "after set_state(get_state()) the episode went another way, so it resumes exactly "
                f"only where its first {MAX_CHECKED_STEPS:,} steps can be replayed"
            )
            change = "save all that step() reads, and any generator other than self.np_random"
            return Finding("warning", "saving", text, change)
        # One copy can replay its draws from a global generator, but not when others drew too.
        if exact and not (self._uses_global_generator and self._another):
            return Finding("ok", "saving", "it resumes exactly, by replaying its seed and actions")
        text = "its episodes do not always replay, so it may resume at a new one"
        change = f"seed and reset all that step() reads, or {_ADD_OWN_STATE} to {own.lacking}"
        return Finding("warning", "saving", text, change)

    def _repeats_on(self, player: Player) -> bool:
        with global_generators.fixed():
            return player.repeats(self._script)

    def _resumes(self, by_hooks: bool) -> bool:
        """In new instances, and then in many short episodes, after others that differed.

        What an episode leaves for the next, such as the last of sticky actions, shows only rarely.
        """
        resumed = self._player
        for moves in _SAVE_AFTER_MOVES:
            resumed = self._another() if self._another else self._player
            if not self._resumes_after(moves, _MOVES // 2, resumed, by_hooks):
                return False
        deadline = time.monotonic() + _SHORT_TRIALS_SECONDS
        for _ in range(_SHORT_TRIALS):
            if time.monotonic() > deadline:
                break
            resumed.restart()
            list(resumed.wander(2, _SECONDS))
            if not self._resumes_after(3, 3, resumed, by_hooks):
                return False
        return True

    def _resumes_after(self, moves: int, more: int, resumed: Player, by_hooks: bool) -> bool:
        player = self._player
        player.restart()
        list(player.wander(moves, _SECONDS / 3))
        if not player.in_episode:
            player.restart()
        state = player.simulator.get_state()
        if by_hooks:
            state["record"] = None  # as in a long episode
        sequel = list(player.wander(more, _SECONDS / 3))
        return resumed.simulator.set_state(state) is None and resumed.repeats(sequel)
