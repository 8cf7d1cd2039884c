"""The glue: RL-Glue's calls and counters for parallel environments, with no I/O of its own."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from glueq.common.errors import BadInputError, ProtocolError
from glueq.glue.messages import (
    Actions,
    AgentCalls,
    AgentReport,
    AgentSetup,
    Call,
    EnvironmentCalls,
    EnvironmentSetup,
    State,
    Task,
    TimeSteps,
)
from glueq.glue.roles import BatchAgent, BatchEnvironment
from glueq.glue.spaces import UNDECLARED, Box, Columns, Row, Space, leaves, row_of, stack_rows


class BatchChecks:
    def __init__(self, observations: Space, actions: Space) -> None:
        self._observations = _ColumnChecks(observations, "the environment", "observation")
        self._actions = _ColumnChecks(actions, "the agent", "action")

    def check_time_steps(self, outcomes: TimeSteps, rows: int) -> None:
        if not (
            len(outcomes.rewards)
            == len(outcomes.terminal)
            == len(outcomes.truncated)
            == len(outcomes.life_lost)
            == len(outcomes.frames)
            == rows
        ) or any(column.shape[:1] != (rows,) for column in outcomes.info.values()):
            raise ProtocolError(f"the environment was sent {rows} rows and answered other rows")
        self._observations.check(outcomes.observations, rows)
        if self._observations.declared and not math.isfinite(total := sum(outcomes.rewards)):
            raise BadInputError(f"the environment gave a reward of {total}; it must be finite")

    def check_actions(self, choices: Actions, rows: int) -> None:
        if rows:
            self._actions.check(choices.actions, rows)


class _ColumnChecks:
    def __init__(self, space: Space, sender: str, what: str) -> None:
        self._sender, self._what = sender, what
        self._leaves = [(name, leaf, np.dtype(leaf.dtype)) for name, leaf in leaves(space).items()]
        self.declared = bool(self._leaves)

    def check(self, columns: Columns, rows: int) -> None:
        for name, leaf, dtype in self._leaves:
            column = columns.get(name)
            shape = (rows, *leaf.shape)
            if column is None or column.shape != shape or column.dtype != dtype:
                found = "nothing" if column is None else f"{column.dtype} {column.shape}"
                raise ProtocolError(f"{self._sent(name)} as {found}, not as {dtype} {shape}")
            if not isinstance(leaf, Box):
                self._check_range(name, column, leaf.firsts, leaf.counts)
            elif dtype.kind == "f" and np.count_nonzero(np.isfinite(column)) < column.size:
                raise BadInputError(f"{self._sent(name)} that holds NaN or infinity")

    def _check_range(
        self, name: str, column: np.ndarray, firsts: tuple[int, ...], counts: tuple[int, ...]
    ) -> None:
        # On the few values of a round, lists are several times faster than NumPy.
        values = column.ravel().tolist()
        if len(counts) == 1 and firsts[0] <= min(values) and max(values) < firsts[0] + counts[0]:
            return
        for element, (first, count) in enumerate(zip(firsts, counts, strict=True)):
            taken = values[element :: len(counts)]
            for value in (min(taken), max(taken)):
                if not first <= value < first + count:
                    raise BadInputError(
                        f"{self._sent(name)} of {value}, outside its space's "
                        f"{first} to {first + count - 1}"
                    )

    def _sent(self, name: str) -> str:
        return f"{self._sender} sent an {self._what}" + (f" {name!r}" if name else "")


# Looking up an enum's member is slow, and the loops below run for every copy in every round.
_START, _STEP = Call.START, Call.STEP


@dataclasses.dataclass(slots=True)
class Counters:
    """One copy's current or latest episode."""

    steps: int = 0  # RL-Glue's count: 1 at the start, and not raised by the terminal step
    total_reward: float = 0.0
    frames: int = 0
    running: bool = False
    last_action: Row = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, slots=True)
class Episode:
    copy: int
    score: float
    steps: int
    frames: int
    capped: bool  # ended by the frame cap, not by the environment


@dataclasses.dataclass(slots=True)
class VectorStep:
    """One call to the environment and the call to the agent that follows it."""

    copies: list[int]
    steps: int  # starts do not count
    outcomes: TimeSteps
    choices: Actions
    finished: list[Episode]
    asked: EnvironmentCalls


@dataclasses.dataclass(slots=True)
class PendingVectorStep:
    """A round that the environment has been sent, and the agent has not yet heard of."""

    asked: EnvironmentCalls
    steps: int
    wait: Callable[[], TimeSteps]


class Glue:
    """Without `catches_up`, it is the caller who lets the agent learn after each round."""

    def __init__(
        self, agent: BatchAgent, environment: BatchEnvironment, catches_up: bool = True
    ) -> None:
        self._catches_up = catches_up
        self.agent = agent
        self.environment = environment
        self.counters: dict[int, Counters] = collections.defaultdict(Counters)
        self.episodes = 0  # as in RL-Glue, only those that reached a terminal state
        self._checks = BatchChecks(UNDECLARED, UNDECLARED)

    def init_environment(self, setup: EnvironmentSetup) -> Task:
        """The first half of RL_init."""
        task = self.environment.init(setup)
        self._checks = BatchChecks(task.observations, task.actions)
        return task

    def init_agent(self, setup: AgentSetup) -> AgentReport:
        """The second half of RL_init."""
        report = self.agent.init(setup)
        self.counters.clear()
        self.episodes = 0
        return report

    def cleanup(self) -> None:
        try:
            self.environment.cleanup()
        finally:
            self.agent.cleanup()

    def advance(
        self, copies: Sequence[int], frame_cap: float = math.inf, cut_off: bool = False
    ) -> VectorStep:
        """Step each copy that is in an episode, and start each that is not."""
        return self.finish(self.begin(list(copies)), frame_cap, cut_off)

    def play(self, copies: list[int], calls: list[Call]) -> VectorStep:
        """RL_start or RL_step on each copy."""
        return self.finish(self.begin(copies, calls))

    def begin(self, copies: list[int], calls: list[Call] | None = None) -> PendingVectorStep:
        """A round's first half. Rounds of other copies may begin or finish before its second."""
        counters = [self.counters[copy] for copy in copies]
        calls = calls or [_STEP if each.running else _START for each in counters]
        actions = [each.last_action for each, call in zip(counters, calls, strict=True) if call]
        asked = EnvironmentCalls(copies, calls, stack_rows(actions))
        return PendingVectorStep(asked, len(actions), self.environment.begin_step(asked))

    def finish(
        self, begun: PendingVectorStep, frame_cap: float = math.inf, cut_off: bool = False
    ) -> VectorStep:
        """A step that reaches `frame_cap` ends its episode; with `cut_off`, every step does."""
        copies, calls = begun.asked.copies, begun.asked.calls
        outcomes = self._count(begun.asked, begun.wait())

        agent_calls, finished = list(calls), []
        for row, copy in enumerate(copies):
            if calls[row] == _START:
                continue
            counters = self.counters[copy]
            if outcomes.terminal[row] == 1:
                agent_calls[row], steps, capped = Call.END, counters.steps, False
            elif outcomes.truncated[row] or counters.frames >= frame_cap or cut_off:
                agent_calls[row], steps = Call.TRUNCATED, counters.steps - 1
                capped = counters.frames >= frame_cap
                counters.running = False
            else:
                continue
            finished.append(Episode(copy, counters.total_reward, steps, counters.frames, capped))

        choices = self.call_agent(
            AgentCalls(
                copies,
                agent_calls,
                outcomes.observations,
                outcomes.rewards,
                outcomes.life_lost,
                outcomes.info,
            )
        )
        return VectorStep(copies, begun.steps, outcomes, choices, finished, begun.asked)

    def episode(self, step_limit: int = 0, copy: int = 0) -> int:
        """RL_episode: play until a terminal flag or `step_limit`, and return the last flag.

        As in RL-Glue, the start counts as a step, and the agent is not told of the limit.
        """
        self.play([copy], [Call.START])
        counters, terminal = self.counters[copy], 0
        while counters.running and not terminal and not 0 < step_limit <= counters.steps:
            terminal = self.play([copy], [Call.STEP]).outcomes.terminal[0]
        return terminal

    def abandon(self, copy: int) -> Episode:
        """End an episode between rounds, as a step limit does. The agent is not told."""
        counters = self.counters[copy]
        counters.running = False
        return Episode(copy, counters.total_reward, counters.steps - 1, counters.frames, True)

    def call_environment(self, batch: EnvironmentCalls) -> TimeSteps:
        """The environment's and the counters' half of a start or step."""
        return self._count(batch, self.environment.step(batch))

    def call_agent(self, batch: AgentCalls) -> Actions:
        """The agent's half: its actions become the copies' last actions."""
        choices = self.agent.step(batch)
        acting = batch.acting_rows()
        self._checks.check_actions(choices, len(acting))
        for index, row in enumerate(acting):
            self.counters[batch.copies[row]].last_action = row_of(choices.actions, index)
        if self._catches_up:
            self.agent.catch_up()
        return choices

    def get_state(self) -> State:
        counters = [[copy, dataclasses.asdict(each)] for copy, each in self.counters.items()]
        return {"episodes": self.episodes, "counters": counters}

    def set_state(self, state: State) -> None:
        self.episodes = state["episodes"]
        self.counters.clear()
        self.counters.update({copy: Counters(**fields) for copy, fields in state["counters"]})

    def _count(self, batch: EnvironmentCalls, outcomes: TimeSteps) -> TimeSteps:
        self._checks.check_time_steps(outcomes, len(batch.copies))
        for row, copy in enumerate(batch.copies):
            counters = self.counters[copy]
            if batch.calls[row] == _START:
                counters.steps, counters.total_reward, counters.running = 1, 0.0, True
                counters.frames = outcomes.frames[row]
                continue
            counters.total_reward += outcomes.rewards[row]
            counters.frames += outcomes.frames[row]
            if outcomes.terminal[row] == 1:
                self.episodes += 1
                counters.running = False
            else:
                counters.steps += 1
        return outcomes
