"""A user's environment as the glue's peer: N instances, each made when it is first used."""

import contextlib
import functools
from typing import Any

import msgspec

from glueq.environment.copies import Copies, Simulator
from glueq.environment.dialects import Dialect
from glueq.environment.factory import Factory
from glueq.environment.user_simulator import UserSimulator
from glueq.environment.wrappers import watched_layers
from glueq.glue import stopping
from glueq.glue.errors import BadInputError, GlueqError
from glueq.glue.messages import RENDERS, EnvironmentSetup, Task
from glueq.glue.seeding import generator
from glueq.glue.wrapper_state import WrapperReport, WrapperUpdate


class UserEnvironment(Copies):
    def __init__(self, factory: Factory, single_instance: bool = False) -> None:
        super().__init__()
        self._factory = factory
        self._single_instance = single_instance or factory.is_instance
        # The instance that described the task becomes a copy, so no spare one ever exists.
        self._first: Dialect | None = None
        self._in_use: list[Any] = []

    def describe(self) -> Task:
        return self._describe(None)

    def init(self, setup: EnvironmentSetup) -> Task:
        self._close_copies()
        self._first_copy = min(setup.copies, default=0)
        return self.configure(setup)

    def cleanup(self) -> None:
        unused, self._first = self._first, None
        try:
            self._close_copies()
        finally:
            if unused is not None:
                unused.close()

    def configure(self, setup: EnvironmentSetup) -> Task:
        self._setup = setup
        if setup.settings.get(RENDERS):
            self._first = self._first or self._factory()
            if self._factory.ask_for_pictures(self._first):
                self._first.close()
                self._first = None
        skips_by_itself = self.describe().applied is not None  # the old ALE does
        self._frame_skip = 1 if skips_by_itself else setup.settings.get("frame_skip", 1)
        self._task = self._describe(setup)
        return self._task

    def make_simulator(self, copy: int) -> Simulator:
        simulator = self._make_simulator(copy)
        simulator.replace = functools.partial(self._replace_if_signalled, copy)
        return simulator

    def _replace_if_signalled(self, copy: int) -> UserSimulator | None:
        """A scheduler's TERM also ends the simulators' processes. New ones let the run save."""
        failed = self.user_simulator(copy)
        if not (failed.is_only_its_record and stopping.is_signalled()):
            return None
        state = failed.get_state()
        with contextlib.suppress(GlueqError):
            self._simulators.pop(copy).close()
        successor = self._simulators[copy] = self._make_simulator(copy)
        return successor if successor.set_state(state) is None else None

    def _make_simulator(self, copy: int) -> UserSimulator:
        dialect = self._first = self._first or self._factory()  # so `cleanup` finds it on failure
        core = dialect.layers()[-1]
        if any(core is other for other in self._in_use):
            self._first = None
            raise BadInputError(
                f"{self._factory.name} returns the same instance each time; make a new one in "
                "each call, or pass --single-instance"
            )
        self._in_use.append(core)
        dialect.task(self._factory.name, self._setup)
        random = generator(self._setup.seed, "episodes", copy)
        simulator = UserSimulator(dialect, self._task, random, self._frame_skip)
        self._first = None
        return simulator

    def report_wrappers(self, copies: list[int]) -> list[WrapperReport]:
        return [self.user_simulator(copy).wrappers.report(copy) for copy in copies]

    def update_wrappers(self, update: WrapperUpdate) -> None:
        for copy in update.copies:
            self.user_simulator(copy).update_wrappers(update)

    def user_simulator(self, copy: int) -> UserSimulator:
        simulator = self.simulator(copy)
        assert isinstance(simulator, UserSimulator)
        return simulator

    def _close_copies(self) -> None:
        self._in_use.clear()
        super().cleanup()

    def _describe(self, setup: EnvironmentSetup | None) -> Task:
        self._first = self._first or self._factory()
        task = self._first.task(self._factory.name, setup)
        return msgspec.structs.replace(
            task,
            arguments=self._factory.arguments,
            wrappers=self._factory.wrapper_names,
            watched_wrappers=tuple(watched_layers(self._first.layers())),
            single_instance=task.single_instance or self._single_instance,
        )
