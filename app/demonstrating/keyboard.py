"""Whoever sits at the keyboard, as the agent."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from glueq import peers
from glueq.analysis.window import Window
from glueq.common.errors import BadInputError
from glueq.common.stopping import StopRequest
from glueq.demonstrating import controls
from glueq.demonstrating.settings import RecordSettings
from glueq.glue.machine import Glue
from glueq.glue.messages import (
    ACTION_MASK,
    Actions,
    AgentCalls,
    AgentDescription,
    AgentReport,
    AgentSetup,
)
from glueq.glue.roles import BatchAgent, BatchEnvironment
from glueq.glue.spaces import NumberedActions
from glueq.looking.moments import action_names
from glueq.looking.watching import natural_rate
from glueq.playing import Games
from glueq.request import make_request
from glueq.startup import start

_POLL_SECONDS = 0.01


class Keyboard(BatchAgent):
    """Once it `has_left`, its last action is a filler, which must not be played."""

    def __init__(self, window: Window, environment: BatchEnvironment, stop: StopRequest) -> None:
        self._window, self._environment, self._stop = window, environment, stop
        self.controls: controls.Controls = {}
        self.steps_per_second = 1.0
        self.while_waiting: Callable[[], None] = lambda: None
        self.has_left = False
        self._has_begun = False
        self._due_at = 0.0

    def describe(self) -> AgentDescription:
        return AgentDescription("keyboard", single_copy=True)

    def init(self, setup: AgentSetup) -> AgentReport:
        self._name, self._actions = setup.task.name, numbered(setup.task.actions)
        return AgentReport()

    def step(self, batch: AgentCalls) -> Actions:
        picture = self._environment.render(batch.copies[0])
        if picture is None:
            raise BadInputError(f"{self._name} draws no picture, so there is nothing to play by")
        if not batch.acting_rows():
            self.has_left = not self._window.show(picture)
            return Actions({})
        mask = batch.info.get(ACTION_MASK)
        action = self._await_action(picture, None if mask is None else mask[0])
        return Actions(self._actions.to_columns(np.array([action])))

    def _await_action(self, picture: np.ndarray, legal: np.ndarray | None) -> int:
        while self._window.show(picture) and not self._stop.signal_name:
            time.sleep(max(self._due_at - time.monotonic(), 0))
            held = self._window.keys_held()
            self._has_begun |= bool(held)
            action = controls.action_for(self.controls, held, legal)
            if self._has_begun and action is not None:
                # After a wait, the pace counts from now.
                now, period = time.monotonic(), 1 / self.steps_per_second
                self._due_at = (self._due_at if now - self._due_at < period / 4 else now) + period
                return action
            self.while_waiting()
            time.sleep(_POLL_SECONDS)
        self.has_left = True
        return 0


def numbered(actions: Any) -> NumberedActions:
    try:
        return NumberedActions(actions)
    except BadInputError as error:
        raise BadInputError(f"demonstrations are for Q-learning, and {error}") from None


@contextlib.contextmanager
def at_the_keyboard(
    flags: Mapping[str, Any], own: RecordSettings, notice: Callable[[str], None]
) -> Iterator[tuple[Games, Keyboard]]:
    request, stop = make_request({"transport": "in-process", **flags}), StopRequest()
    with contextlib.ExitStack() as resources:
        resources.enter_context(stop.on_signals())
        window = resources.enter_context(Window("glueq record: a key begins, Escape ends"))
        environment = peers.local_environment(request)
        resources.callback(environment.cleanup)
        keyboard = Keyboard(window, environment, stop)
        glue = Glue(keyboard, environment)
        started = start(request, glue, training=False, renders=True)
        play = Games(glue, started, stop, (lambda _: None) if request.place.quiet else notice)
        play.reports_progress = False

        names = action_names(play)
        keyboard.controls = (
            controls.read_controls(own.controls, len(names))
            if own.controls
            else controls.default_controls(names)
        )
        keyboard.steps_per_second = own.fps or natural_rate(play)
        for text in request.notices:
            notice(text)
        play.remark(f"{controls.explain(keyboard.controls, names)}; a key begins, and Escape ends")
        yield play, keyboard
