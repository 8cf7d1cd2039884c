"""Training rounds. The groups of copies take turns, and each may have one call in flight.

The agent and every copy meet the same calls in the same order however far ahead the environment
is sent. So overlap changes only the speed, and a save need only wait for the rounds in flight.
"""

import collections
import itertools
import math

from glueq.experiment.records import Position
from glueq.experiment.settings import ScheduleSettings
from glueq.experiment.wrappers import SharedWrappers
from glueq.glue.machine import BegunRound, Glue, Round
from glueq.glue.messages import State


class Turns:
    def __init__(
        self, glue: Glue, settings: ScheduleSettings, wrappers: SharedWrappers | None = None
    ) -> None:
        self._glue, self._wrappers = glue, wrappers
        self._frame_cap = settings.frame_cap or math.inf
        groups = settings.copy_groups
        edges = [settings.num_envs * number // groups for number in range(groups + 1)]
        self._groups = [list(range(*pair)) for pair in itertools.pairwise(edges)]
        self._next_group = 0
        self.in_flight: collections.deque[BegunRound] = collections.deque()
        self._steps_in_flight = 0
        # When the last episode ends, the other groups may be under way. They always get their turn.
        self.rounds_owed = 0
        self.last_step = self.last_episode = math.inf
        self.cut_off_step = math.inf  # the step that ends its episode, to make way for a test

    def has_more(self, position: Position) -> bool:
        return position.step < self.last_step and (
            position.episodes < self.last_episode or self.rounds_owed > 0
        )

    def send_ahead(self, position: Position) -> None:
        """Set every idle group stepping, as far as the last step and episode allow."""
        groups, in_flight = self._groups, self.in_flight
        most = len(groups) if position.episodes < self.last_episode else self.rounds_owed
        while len(in_flight) < most:
            steps_left = self.last_step - position.step - self._steps_in_flight
            if steps_left <= 0:
                return
            copies = groups[self._next_group]
            if self._wrappers:
                self._wrappers.before_vector_step(copies)
            begun = self._glue.begin(
                copies if steps_left >= len(copies) else copies[: int(steps_left)]
            )
            in_flight.append(begun)
            self._steps_in_flight += begun.steps
            self._next_group = (self._next_group + 1) % len(groups)

    def finish_round(self, position: Position) -> Round:
        """Let the agent answer the oldest round in flight, and count it in `position`."""
        begun = self.in_flight.popleft()
        self._steps_in_flight -= begun.steps
        position.step += begun.steps
        played = self._glue.finish(begun, self._frame_cap, position.step == self.cut_off_step)
        position.frames += sum(played.outcomes.frames)
        if self.rounds_owed:
            self.rounds_owed -= 1
        if played.finished:
            before, position.episodes = position.episodes, position.episodes + len(played.finished)
            if before < self.last_episode <= position.episodes:
                self.rounds_owed = len(self._groups) - 1
        return played

    def get_state(self) -> State:
        assert not self.in_flight
        return {"next_group": self._next_group, "rounds_owed": self.rounds_owed}

    def set_state(self, state: State) -> None:
        self._next_group, self.rounds_owed = state["next_group"], state["rounds_owed"]
