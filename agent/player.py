"""ε-greedy play for many environments at once, each with its own frame stack and generator."""

import abc
from collections.abc import Callable, Mapping
from typing import Protocol, TypeAlias

import numpy as np

from glueq.agent.networks.preprocessing import Preprocessor, Stacks
from glueq.glue.actions import NumberedActions
from glueq.glue.errors import BadInputError
from glueq.glue.messages import ACTION_MASK, Q_VALUES, AgentCalls, Call, Choices, State
from glueq.glue.seeding import generator, generator_state, set_generator_state
from glueq.glue.spaces import Columns, Space
from glueq.storage.architecture import Architecture


class FrameStacker:
    """Before an episode's start, its first frame is repeated."""

    def __init__(self, history_frames: int) -> None:
        self._history_frames = history_frames
        self._pasts: dict[int, Columns] = {}

    def push(self, batch: AgentCalls, frames: Columns) -> Stacks:
        """Take in a frame for each row, and return each row's stack."""
        depth = self._history_frames
        stacks = {leaf: column[np.newaxis].repeat(depth, 0) for leaf, column in frames.items()}
        for row, copy in enumerate(batch.copies if depth > 1 else ()):
            if batch.calls[row] != Call.START:
                for leaf, past in self._pasts.get(copy, {}).items():
                    stacks[leaf][:-1, row] = past
            self._pasts[copy] = {leaf: stack[1:, row].copy() for leaf, stack in stacks.items()}
        return stacks

    def forget(self, copy: int) -> None:
        self._pasts.pop(copy, None)

    def get_state(self) -> State:
        return {str(copy): past for copy, past in self._pasts.items()}

    def set_state(self, state: State) -> None:
        self._pasts = {int(copy): past for copy, past in state.items()}


class Generators(dict[int, np.random.Generator]):
    """By copy. Each is made when it is first used."""

    def __init__(self, seed: int, purpose: str) -> None:
        super().__init__()
        self._seed, self._purpose = seed, purpose

    def __missing__(self, copy: int) -> np.random.Generator:
        return self.setdefault(copy, self.fresh(copy))

    def fresh(self, copy: int) -> np.random.Generator:
        return generator(self._seed, self._purpose, copy)

    def get_state(self) -> State:
        return {str(copy): generator_state(each) for copy, each in self.items()}

    def set_state(self, state: State) -> None:
        for copy, saved in state.items():
            set_generator_state(self[int(copy)], saved)


def stacks_of(stacks: Stacks, rows: list[int]) -> Stacks:
    """Those of some rows, which rise."""
    return {
        leaf: stack if len(rows) == stack.shape[1] else stack.take(rows, axis=1)
        for leaf, stack in stacks.items()
    }


class Adviser(Protocol):
    random_share: float  # of all steps, which stay random while it guides the rest of ε

    def scores(self, stacks: Stacks) -> np.ndarray: ...


class Actor:
    def __init__(
        self,
        q_values: Callable[[Stacks], np.ndarray],
        actions: int,
        history_frames: int,
        seed: int,
        purpose: str,
        longest_streak: int = 1,
        guide: Adviser | None = None,
    ) -> None:
        self._q_values, self._guide = q_values, guide
        self._actions = actions
        self._longest_streak = longest_streak
        self._streaks: dict[int, list[int]] = {}  # the random actions still to be taken
        self._stacker = FrameStacker(history_frames)
        self._generators = Generators(seed, purpose)

    def act(
        self, batch: AgentCalls, frames: Columns, legal: np.ndarray | None, epsilon: float
    ) -> np.ndarray:
        """Take in every row's frame. Returns an action for each row that starts or goes on."""
        for copy, call in zip(batch.copies, batch.calls, strict=True):
            if call == Call.START or copy not in self._streaks:
                self._streaks[copy] = []
        rows = batch.acting_rows()
        stacks = stacks_of(self._stacker.push(batch, frames), rows)
        copies = [batch.copies[row] for row in rows]
        legal = None if legal is None else legal[rows]
        draws = [-1.0 if self._streaks[c] else self._generators[c].random() for c in copies]
        explorers = [index for index, draw in enumerate(draws) if draw < epsilon]
        actions = np.zeros(len(rows), np.int64)
        if len(explorers) < len(rows):
            actions = _masked(self._q_values(stacks), legal).argmax(axis=1)
        if self._guide and (
            guided := [i for i in explorers if draws[i] >= self._guide.random_share]
        ):
            scores = self._guide.scores(stacks_of(stacks, guided))
            scores = _masked(scores, None if legal is None else legal[guided])
            for index, each in zip(guided, scores, strict=True):
                if each.max() > -np.inf:  # else it knows no legal action
                    actions[index] = each.argmax()
                    explorers.remove(index)
        for index in explorers:
            actions[index] = self._random_action(
                copies[index], None if legal is None else legal[index]
            )
        return actions

    def get_state(self) -> State:
        return {
            "stacker": self._stacker.get_state(),
            "streaks": [[copy, list(streak)] for copy, streak in self._streaks.items()],
            "generators": self._generators.get_state(),
        }

    def set_state(self, state: State) -> None:
        self._stacker.set_state(state["stacker"])
        self._streaks = dict(state["streaks"])
        self._generators.set_state(state["generators"])

    def _random_action(self, copy: int, legal: np.ndarray | None) -> int:
        """Held for a while, it gets further than dithering does (Dabney et al. 2021)."""
        streak, random = self._streaks[copy], self._generators[copy]
        if not streak or (legal is not None and not legal[streak[0]]):
            choices = range(self._actions) if legal is None else np.flatnonzero(legal)
            action = int(choices[random.integers(len(choices))])
            steps = 1 if self._longest_streak == 1 else random.integers(self._longest_streak) + 1
            streak[:] = [action] * steps
        return streak.pop()


def _masked(values: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
    return values if legal is None else np.where(legal, values, -np.inf)


def legal_actions(batch: AgentCalls, actions: int) -> np.ndarray | None:
    """Rows × actions, or None without a mask. An episode's last row may allow nothing."""
    mask = batch.info.get(ACTION_MASK)
    if mask is None:
        return None
    if mask.shape[1:] != (actions,):
        raise BadInputError(
            f"the action mask has shape {mask.shape[1:]}, but there are {actions} actions"
        )
    legal = mask.astype(bool)
    stuck = legal.sum(axis=1) == 0
    if stuck[batch.acting_rows()].any():
        raise BadInputError("the action mask allows no action, but the episode has not ended")
    legal[stuck] = True  # so that the best next value stays finite
    return legal


Explorers: TypeAlias = Mapping[int, np.random.Generator]
"""The rows that are to act at random, each with its copy's generator."""


class Player(abc.ABC):
    """A copy is any number from 0. Each has its own history and generator."""

    _generators: Generators

    @abc.abstractmethod
    def play(self, batch: AgentCalls, epsilon: float) -> Choices:
        """Take in every row, and act on those that start or go on. A copy has one row at most.

        Where the policy has Q-values, they are among the extras, in reward units.
        """

    @abc.abstractmethod
    def forget(self, copy: int) -> None:
        """Free all that is kept for a copy. Its next row then counts as a start."""

    @abc.abstractmethod
    def get_state(self) -> State:
        """The histories and generators, and no weights."""

    @abc.abstractmethod
    def set_state(self, state: State) -> None: ...

    def draw_as(self, copy: int, other: int) -> None:
        """Give a copy a generator like the one that `other` starts with."""
        self._generators[copy] = self._generators.fresh(other)


class BatchPolicy(Protocol):
    """What differs between kinds of network."""

    combinations: int  # the length of an action mask; 0 where there can be none

    def decide(self, stacks: Stacks, legal: np.ndarray | None, explorers: Explorers) -> Choices: ...


class NetworkPlayer(Player):
    def __init__(
        self, decider: BatchPolicy, observations: Space, architecture: Architecture, seed: int
    ) -> None:
        self._decider = decider
        self._make_frames = Preprocessor(observations, architecture)
        self._stacker = FrameStacker(architecture.history_frames)
        self._generators = Generators(seed, "test")

    def play(self, batch: AgentCalls, epsilon: float) -> Choices:
        legal = legal_actions(batch, self._decider.combinations)
        stacks = self._stacker.push(batch, self._make_frames(batch.observations))
        rows = batch.acting_rows()
        if not rows:
            return Choices({})
        generators = [self._generators[batch.copies[row]] for row in rows] if epsilon else []
        explorers = {
            index: each for index, each in enumerate(generators) if each.random() < epsilon
        }
        legal = None if legal is None else legal[rows]
        return self._decider.decide(stacks_of(stacks, rows), legal, explorers)

    def forget(self, copy: int) -> None:
        self._stacker.forget(copy)
        self._generators.pop(copy, None)

    def get_state(self) -> State:
        return {"stacker": self._stacker.get_state(), "generators": self._generators.get_state()}

    def set_state(self, state: State) -> None:
        self._stacker.set_state(state["stacker"])
        self._generators.set_state(state["generators"])


class GreedyPolicy:
    """`outputs` has the network's output for each action, or -1 for one that it does not know."""

    def __init__(
        self,
        q_values: Callable[[Stacks], np.ndarray],
        actions: Space,
        outputs: np.ndarray,
        reward_scale: float,
    ) -> None:
        self._q_values = q_values
        self._actions = NumberedActions(actions)
        self._outputs = outputs
        self._reward_scale = np.float32(reward_scale)
        self.combinations = self._actions.count

    def decide(self, stacks: Stacks, legal: np.ndarray | None, explorers: Explorers) -> Choices:
        values = np.where(self._outputs >= 0, self._q_values(stacks)[:, self._outputs], -np.inf)
        numbers = (values if legal is None else np.where(legal, values, -np.inf)).argmax(axis=1)
        for row, random in explorers.items():
            choices = range(self.combinations) if legal is None else np.flatnonzero(legal[row])
            numbers[row] = choices[random.integers(len(choices))]
        return Choices(self._actions.to_columns(numbers), {Q_VALUES: values * self._reward_scale})
