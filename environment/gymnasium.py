"""Gymnasium's and users' own environments as the glue's peer: checked, logged and saved."""

import contextlib
import functools
import itertools
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np

from glueq.common import stopping
from glueq.common.errors import BadInputError, GlueqError, RoleFailedError
from glueq.common.seeding import generator, generator_state, set_generator_state
from glueq.common.user_code import call_user
from glueq.environment import rendering
from glueq.environment.adapters import TIMED_OUT, Adapter, Step
from glueq.environment.factory import Factory
from glueq.environment.state import (
    MAX_REPLAYED_STEPS,
    EpisodeRecord,
    OwnState,
    fingerprint,
    recorded_moves,
)
from glueq.environment.vector import Info, Simulator, TimeStep, VectorEnvironment
from glueq.environment.wrappers import Wrappers, watched_layers
from glueq.glue.messages import (
    ACTION_MASK,
    EnvironmentSetup,
    State,
    Task,
    TaskSettings,
    WrapperReport,
    WrapperUpdate,
)
from glueq.glue.spaces import NumberedActions, Row, as_array, describe, from_row, stack_rows, to_row
from glueq.storage import user_state

MAX_INFO_NUMBERS = 128  # in one step
MAX_CHECKED_STEPS = 1_000
"""An episode up to this long is replayed even if the environment saves itself, since methods named
`get_state` and `set_state` may hold only a part of its state."""


class UserSimulator(Simulator):
    """One instance of a user's environment, with its values checked and its actions repeated.

    It is saved as the episode's seed and actions, and by its own `get_state()` if it has one. It is
    never pickled or copied: environments that use EzPickle would silently restart.
    """

    def __init__(
        self, adapter: Adapter, task: Task, random: np.random.Generator, frame_skip: int = 1
    ) -> None:
        self.adapter = adapter
        self.own_state = OwnState(adapter)
        self.wrappers = Wrappers(adapter.instance)
        self._most_replayed_steps = (
            MAX_CHECKED_STEPS if self.own_state.is_complete else MAX_REPLAYED_STEPS
        )
        self.watch: Callable[[Step], None] | None = None  # is shown each step as the user gave it
        # After a call that failed: another instance that is where this one was before it, if any.
        self.replace: Callable[[], UserSimulator | None] = lambda: None
        self._task = task
        self._random = random
        self._frame_skip = frame_skip
        self._action_masks = adapter.method("action_masks")
        self._numbered_actions: NumberedActions | None = None
        self._has_started = False
        self._in_episode = False
        self._episode_seed = 0
        self._observation: Row | None = None  # the latest
        self._record: EpisodeRecord | None = None  # None if there is nothing to replay

    def start(self) -> TimeStep:
        before = self._random.bit_generator.state, self._episode_seed, self._in_episode
        try:
            return self.start_from(int(self._random.integers(2**31)))
        except RoleFailedError:
            self._random.bit_generator.state, self._episode_seed, self._in_episode = before
            if successor := self.replace():
                return successor.start()
            raise

    def start_from(self, seed: int) -> TimeStep:
        self.wrappers.begin_episode()
        return self._reset(seed)

    def step(self, action: Row) -> TimeStep:
        try:
            return self._hold(action)
        except RoleFailedError:
            if successor := self.replace():
                return successor.step(action)
            raise

    @property
    def is_only_its_record(self) -> bool:
        """Whether its state can be had without the instance, even after a call that failed."""
        holds_more = any(map(user_state.can_save, self.adapter.layers())) or self.wrappers.names
        return not (holds_more or self._task.single_instance)

    def _hold(self, action: Row) -> TimeStep:
        time_step = self._play_frame(action)
        while time_step.frames < self._frame_skip and self._may_repeat(action, time_step):
            earlier, time_step = time_step, self._play_frame(action)
            numbers = {name: each for name, each in earlier.info.items() if name != ACTION_MASK}
            time_step = time_step._replace(
                reward=earlier.reward + time_step.reward,
                frames=earlier.frames + 1,
                info={**numbers, **time_step.info},
            )
        if time_step.terminal or time_step.truncated:
            self._in_episode = False
        if self._record is not None and self._record.steps < self._most_replayed_steps:
            self._record.add(action, time_step)
        else:
            self._record = None
        return time_step

    def render(self) -> np.ndarray | None:
        if self._observation is None:
            return None  # Gymnasium refuses to draw before a reset
        image = rendering.rendered_image(self.adapter)
        if image is None:
            return rendering.observed_image(self._task.observations, self._observation)
        return image

    def message(self, text: str) -> str:
        return self.adapter.message(text)

    def close(self) -> None:
        self.adapter.close()

    def update_wrappers(self, update: WrapperUpdate) -> None:
        if update.mode == "share":
            next_move = self._record.steps + 1 if self._record else None
            self.wrappers.share(update.state.moments, next_move)
        else:
            self.wrappers.adopt(update.state, frozen=update.mode == "freeze")

    def get_state(self) -> State:
        return {
            "generator": generator_state(self._random),
            "spaces": self._spaces(),
            "in_episode": self._in_episode,
            "episode_seed": self._episode_seed,
            "record": None if self._record is None else self._record.get_state(),
            "own": self.own_state.get() if self._has_started else None,
            "wrappers": self.wrappers.get_state(),
        }

    def set_state(self, state: State) -> str | None:
        if state["spaces"] != self._spaces():
            raise BadInputError(
                f"{self._task.name} now has {self._spaces()}, but the run had {state['spaces']}; "
                "put the spaces back, or start a new run"
            )
        set_generator_state(self._random, state["generator"])
        seed, in_episode = state["episode_seed"], state["in_episode"]
        saves_itself = self.own_state.is_complete and state["own"] is not None
        self.wrappers.set_state(state.get("wrappers"))
        exact, was_replayed = saves_itself or not in_episode, False
        # Even a finished episode: if it differs, earlier ones left something behind.
        if state["record"] is not None and (in_episode or not saves_itself):
            was_replayed = self._replay(seed, state["record"])
            exact = saves_itself or was_replayed
        if saves_itself and in_episode and not was_replayed:
            self._reset(seed)  # Gymnasium refuses a step before a reset
            self._record = None
        if state["own"] is not None:
            self.own_state.set(state["own"], was_replayed)
            self._has_started = True
        self.wrappers.set_state(state.get("wrappers"))  # again, since playing has moved them on
        if exact:
            return None
        self._in_episode, self._record = False, None
        if state["record"] is not None:
            why = "its episode went another way when replayed from the seed and the actions"
        elif self._task.single_instance:
            why = "a single instance is never made to replay its episode"
        else:
            why = "its episode is too long to replay, or was not recorded"
        return (
            f"{self._task.name} resumes at a new episode: {self.own_state.lacking} has no "
            f"get_state() and set_state(), and {why}"
        )

    def _reset(self, seed: int) -> TimeStep:
        self._episode_seed, self._in_episode = seed, True
        time_step = self._time_step(self.adapter.reset(seed), frames=0)
        # Replaying would drive a robot through the whole episode again.
        replayable = not self._task.single_instance
        self._record = EpisodeRecord(self._task.actions, time_step) if replayable else None
        if not self._has_started:
            self._has_started = True
            self.own_state.get()  # so that a faulty get_state() does not cost a whole epoch
        return time_step

    def _play_frame(self, action: Row) -> TimeStep:
        return self._time_step(self.adapter.step(from_row(self._task.actions, action)), frames=1)

    def _may_repeat(self, action: Row, time_step: TimeStep) -> bool:
        if time_step.terminal or time_step.truncated:
            return False
        mask = time_step.info.get(ACTION_MASK)
        if mask is None or self._numbered_actions is None:
            return True
        return bool(np.asarray(mask)[self._numbered_actions.to_numbers(stack_rows([action]))[0]])

    def _spaces(self) -> str:
        task = self._task
        return f"observations {describe(task.observations)} and actions {describe(task.actions)}"

    def _replay(self, seed: int, record: State) -> bool:
        for move, (action, expected) in enumerate(recorded_moves(record)):
            self.wrappers.replay(move)
            if fingerprint(self._reset(seed) if action is None else self._hold(action)) != expected:
                return False
        return True

    def _time_step(self, step: Step, frames: int) -> TimeStep:
        if self.watch is not None:
            self.watch(step)
        observation = to_row(self._task.observations, step.observation, "environment's observation")
        self._observation = observation
        reward = _scalar(step.reward, "reward")
        terminal = bool(_scalar(step.terminal, "terminal flag"))
        truncated = bool(_scalar(step.truncated, "truncated flag"))
        info = self._info(step.info if isinstance(step.info, dict) else {}, terminal)
        return TimeStep(observation, reward, terminal, truncated, False, frames, info)

    def _info(self, given: dict[Any, Any], terminal: bool) -> Info:
        info: dict[str, Any] = {}
        if given:
            info.update(itertools.islice(_numbers_in(given), MAX_INFO_NUMBERS))
        # A truncated step keeps its mask: the learner looks for the best legal action there.
        if terminal:
            return info
        mask = given.get(ACTION_MASK)
        if mask is None and self._action_masks is not None:
            mask = call_user("environment", self._action_masks)
        if mask is not None:
            self._numbered_actions = self._numbered_actions or NumberedActions(self._task.actions)
            info[ACTION_MASK] = self._numbered_actions.flatten_mask(mask)
        return info


def _scalar(value: Any, what: str) -> float:
    if isinstance(value, float | int):
        return float(value)
    array = as_array(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise BadInputError(f"the environment's {what} is {value!r:.60}, not one number")
    return float(array.item())


def _numbers_in(info: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in info.items():
        if key in (ACTION_MASK, TIMED_OUT):
            continue
        if hasattr(value, "detach") and value.shape == ():
            value = as_array(value)
        if isinstance(value, numbers.Real) or (
            isinstance(value, np.ndarray | np.bool_)
            and value.shape == ()
            and value.dtype.kind in "biuf"
        ):
            try:
                number = float(value)
            except OverflowError:  # a bitboard, say
                continue
            yield f"{prefix}{key}", number
        elif isinstance(value, dict) and prefix.count("/") < 4:
            yield from _numbers_in(value, f"{prefix}{key}/")


class UserEnvironment(VectorEnvironment):
    """Parallel instances of a Gymnasium or user's environment, each made at its first use."""

    def __init__(self, factory: Factory, single_instance: bool = False) -> None:
        super().__init__()
        self._factory = factory
        self._single_instance = single_instance or factory.is_instance
        # The instance that described the task goes on to play, so no spare one ever exists.
        self._first: Adapter | None = None
        self._in_use: list[Any] = []

    def describe(self) -> Task:
        return self._describe(None)

    def init(self, setup: EnvironmentSetup) -> Task:
        self._close_instances()
        self._first_env_id = min(setup.copies, default=0)
        return self.configure(setup)

    def cleanup(self) -> None:
        unused, self._first = self._first, None
        try:
            self._close_instances()
        finally:
            if unused is not None:
                unused.close()

    def configure(self, setup: EnvironmentSetup) -> Task:
        self._setup = setup
        settings = TaskSettings.take_from(setup.settings)
        if settings.renders:
            self._first = self._first or self._factory()
            if self._factory.ask_for_images(self._first):
                self._first.close()
                self._first = None
        skips_by_itself = self.describe().applied is not None  # the old ALE does
        self._frame_skip = 1 if skips_by_itself else settings.frame_skip
        self._task = self._describe(setup)
        return self._task

    def make_simulator(self, env_id: int) -> Simulator:
        simulator = self._make_simulator(env_id)
        simulator.replace = functools.partial(self._replace_if_signalled, env_id)
        return simulator

    def _replace_if_signalled(self, env_id: int) -> UserSimulator | None:
        """A scheduler's TERM also ends the simulators' processes. New ones let the run save."""
        failed = self.user_simulator(env_id)
        if not (failed.is_only_its_record and stopping.is_signalled()):
            return None
        state = failed.get_state()
        with contextlib.suppress(GlueqError):
            self._simulators.pop(env_id).close()
        successor = self._simulators[env_id] = self._make_simulator(env_id)
        return successor if successor.set_state(state) is None else None

    def _make_simulator(self, env_id: int) -> UserSimulator:
        adapter = self._first = self._first or self._factory()  # so `cleanup` finds it on failure
        core = adapter.layers()[-1]
        if any(core is other for other in self._in_use):
            self._first = None
            raise BadInputError(
                f"{self._factory.name} returns the same instance each time; make a new one in "
                "each call, or pass --single-instance"
            )
        self._in_use.append(core)
        adapter.task(self._factory.name, self._setup)
        random = generator(self._setup.seed, "episodes", env_id)
        simulator = UserSimulator(adapter, self._task, random, self._frame_skip)
        self._first = None
        return simulator

    def report_wrappers(self, env_ids: list[int]) -> list[WrapperReport]:
        return [self.user_simulator(env_id).wrappers.report(env_id) for env_id in env_ids]

    def update_wrappers(self, update: WrapperUpdate) -> None:
        for env_id in update.copies:
            self.user_simulator(env_id).update_wrappers(update)

    def user_simulator(self, env_id: int) -> UserSimulator:
        simulator = self.simulator(env_id)
        assert isinstance(simulator, UserSimulator)
        return simulator

    def _close_instances(self) -> None:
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
