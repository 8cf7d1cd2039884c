"""The glue: RL-Glue's calls and counters for parallel environments, with no I/O of its own."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from glueq.common.errors import BadInputError, PeerLostError, ProtocolError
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

# Looking up an enum's member is slow, and the loops below run for each environment at each step.
_START, _STEP = Call.START, Call.STEP


class BatchChecks:
    """Checks each batch against the spaces, so that a fault is named at the step that has it."""

    def __init__(self, observations: Space, actions: Space) -> None:
        self._observations = _ColumnChecks(observations, "the environment", "observation")
        self._actions = _ColumnChecks(actions, "the agent", "action")

    def check_time_steps(self, time_steps: TimeSteps, rows: int) -> None:
        if not (
            len(time_steps.rewards)
            == len(time_steps.terminal)
            == len(time_steps.truncated)
            == len(time_steps.life_lost)
            == len(time_steps.frames)
            == rows
        ) or any(column.shape[:1] != (rows,) for column in time_steps.info.values()):
            raise ProtocolError(f"the environment was sent {rows} rows and answered other rows")
        self._observations.check(time_steps.observations, rows)
        if self._observations.declared and not math.isfinite(total := sum(time_steps.rewards)):
            raise BadInputError(f"the environment gave a reward of {total}; it must be finite")

    def check_actions(self, reply: Actions, rows: int) -> None:
        if rows:
            self._actions.check(reply.actions, rows)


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
        # On the few values of a vector step, lists are several times faster than NumPy.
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


@dataclasses.dataclass(slots=True)
class Counters:
    """RL-Glue's counters for one environment's current or latest episode."""

    steps: int = 0  # RL-Glue's count: 1 at the start, and not raised by the terminal step
    total_reward: float = 0.0
    frames: int = 0
    running: bool = False
    last_action: Row = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, slots=True)
class Episode:
    """An episode that has ended: its environment, its undiscounted score and its length."""

    env_id: int
    score: float
    steps: int
    frames: int
    capped: bool  # ended by the frame cap, not by the environment


@dataclasses.dataclass(slots=True)
class VectorStep:
    """One call to the environments and the call to the agent that follows it."""

    env_ids: list[int]
    steps: int  # starts do not count
    time_steps: TimeSteps
    agent_reply: Actions
    finished: list[Episode]
    asked: EnvironmentCalls


@dataclasses.dataclass(slots=True)
class PendingVectorStep:
    """A vector step that has been sent to the environments, and not yet to the agent."""

    asked: EnvironmentCalls
    steps: int
    wait: Callable[[], TimeSteps]
    time_steps: TimeSteps | None = None  # once `Glue.receive` has waited for them

    def take(self, rows: Sequence[int]) -> "PendingVectorStep":
        """Some of its rows as a vector step of their own. It must have been received."""
        asked, given, chosen = self.asked, self.time_steps, list(rows)
        assert given is not None
        steps_before = list(itertools.accumulate(map(bool, asked.calls), initial=0))
        stepped = [steps_before[row] for row in rows if asked.calls[row]]
        part = EnvironmentCalls(
            [asked.copies[row] for row in rows],
            [asked.calls[row] for row in rows],
            {name: column[stepped] for name, column in asked.actions.items()},
        )
        columns: list[Any] = [
            {name: column[chosen] for name, column in field.items()}
            if isinstance(field, dict)
            else field and [field[row] for row in rows]
            for field in msgspec.structs.astuple(given)
        ]
        time_steps = TimeSteps(*columns)
        return PendingVectorStep(part, len(stepped), lambda: time_steps, time_steps)


class Glue:
    """RL-Glue's state machine, between one agent and any number of parallel environments.

    Without `learns_after_step`, the caller calls the agent's `learn_pending` after each step.
    """

    def __init__(
        self, agent: BatchAgent, environment: BatchEnvironment, learns_after_step: bool = True
    ) -> None:
        self._learns_after_step = learns_after_step
        self.agent = agent
        self.environment = environment
        self.counters: dict[int, Counters] = collections.defaultdict(Counters)
        self.episodes = 0  # as in RL-Glue, only those that reached a terminal state
        self.has_agent_failed = False  # in the middle of a step, so that it cannot be saved
        self._checks = BatchChecks(UNDECLARED, UNDECLARED)
        self._restarted: set[int] = set()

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
        self, env_ids: Sequence[int], frame_cap: float = math.inf, truncate: bool = False
    ) -> VectorStep:
        """Step each environment that is in an episode, and start each that is not."""
        return self.finish(self.begin(list(env_ids)), frame_cap, truncate)

    def play(self, env_ids: list[int], calls: list[Call]) -> VectorStep:
        """RL_start or RL_step on each environment."""
        return self.finish(self.begin(env_ids, calls))

    def begin(self, env_ids: list[int], calls: list[Call] | None = None) -> PendingVectorStep:
        """Send the environments their calls. Others may begin or finish before `finish`."""
        counters = [self.counters[env_id] for env_id in env_ids]
        calls = calls or [_STEP if each.running else _START for each in counters]
        actions = [each.last_action for each, call in zip(counters, calls, strict=True) if call]
        asked = EnvironmentCalls(env_ids, calls, stack_rows(actions))
        return PendingVectorStep(asked, len(actions), self.environment.begin_step(asked))

    def receive(self, pending: PendingVectorStep) -> TimeSteps:
        """Wait for a vector step's time steps, and check them. Nothing is counted yet."""
        if pending.time_steps is None:
            time_steps = pending.wait()
            self._checks.check_time_steps(time_steps, len(pending.asked.copies))
            pending.time_steps = time_steps
        return pending.time_steps

    def ending_rows(self, pending: PendingVectorStep, frame_cap: float = math.inf) -> list[int]:
        """The rows whose episodes `finish` would end."""
        time_steps, asked = self.receive(pending), pending.asked
        return [
            row
            for row, env_id in enumerate(asked.copies)
            if asked.calls[row] != _START
            and (
                time_steps.terminal[row] == 1
                or time_steps.truncated[row]
                or self.counters[env_id].frames + time_steps.frames[row] >= frame_cap
            )
        ]

    def finish(
        self, pending: PendingVectorStep, frame_cap: float = math.inf, truncate: bool = False
    ) -> VectorStep:
        """Wait for the time steps, and have the agent answer them.

        A step that reaches `frame_cap` truncates its episode; with `truncate`, every step does.
        """
        env_ids, calls = pending.asked.copies, pending.asked.calls
        time_steps = self._count(pending.asked, self.receive(pending))

        agent_calls, finished = list(calls), []
        for row, env_id in enumerate(env_ids):
            if calls[row] == _START:
                continue
            counters = self.counters[env_id]
            if time_steps.terminal[row] == 1:
                agent_calls[row], steps, capped = Call.END, counters.steps, False
            elif time_steps.truncated[row] or counters.frames >= frame_cap or truncate:
                agent_calls[row], steps = Call.TRUNCATED, counters.steps - 1
                capped = counters.frames >= frame_cap
                counters.running = False
            else:
                continue
            finished.append(Episode(env_id, counters.total_reward, steps, counters.frames, capped))

        reply = self.call_agent(
            AgentCalls(
                env_ids,
                agent_calls,
                time_steps.observations,
                time_steps.rewards,
                time_steps.life_lost,
                time_steps.info,
            )
        )
        return VectorStep(env_ids, pending.steps, time_steps, reply, finished, pending.asked)

    def episode(self, step_limit: int = 0, env_id: int = 0) -> int:
        """RL_episode: play until a terminal flag or `step_limit`, and return the last flag.

        As in RL-Glue, the start counts as a step, and the agent is not told of the limit.
        """
        self.play([env_id], [Call.START])
        counters, terminal = self.counters[env_id], 0
        while counters.running and not terminal and not 0 < step_limit <= counters.steps:
            terminal = self.play([env_id], [Call.STEP]).time_steps.terminal[0]
        return terminal

    def abandon(self, env_id: int) -> Episode:
        """End an episode between vector steps, as a step limit does. The agent is not told."""
        counters = self.counters[env_id]
        counters.running = False
        return Episode(env_id, counters.total_reward, counters.steps - 1, counters.frames, True)

    def abandon_all(self) -> None:
        for counters in self.counters.values():
            counters.running = False

    def is_running(self, env_id: int) -> bool:
        """Whether the environment is in the middle of an episode."""
        return self.counters[env_id].running

    def call_environment(self, batch: EnvironmentCalls) -> TimeSteps:
        """The environment's and the counters' half of a start or step."""
        time_steps = self.environment.step(batch)
        self._checks.check_time_steps(time_steps, len(batch.copies))
        return self._count(batch, time_steps)

    def call_agent(self, batch: AgentCalls) -> Actions:
        """The agent's half: its actions become the environments' last actions."""
        try:
            reply, acting = self.agent.step(batch), batch.acting_rows()
            self._checks.check_actions(reply, len(acting))
            if self._learns_after_step:
                self.agent.learn_pending()
        except Exception as error:
            # The peer that is lost may be an environment, which was missed during the agent's call.
            self.has_agent_failed = not isinstance(error, PeerLostError)
            raise
        for index, row in enumerate(acting):
            self.counters[batch.copies[row]].last_action = row_of(reply.actions, index)
        return reply

    def restart(self, env_id: int) -> None:
        """Give up an episode that a resume could not bring back."""
        self.counters[env_id].running = False
        self._restarted.add(env_id)

    def save_pending(self, pending: PendingVectorStep) -> State:
        """A vector step in flight, which the environments have taken and the agent has not seen."""
        asked = msgspec.structs.asdict(pending.asked) | {
            "calls": list(map(int, pending.asked.calls))
        }
        return {"asked": asked, "time_steps": msgspec.structs.asdict(self.receive(pending))}

    def restore_pending(self, state: State) -> PendingVectorStep:
        """That vector step again, without the rows of the episodes that have been given up."""
        asked, time_steps = EnvironmentCalls(**state["asked"]), TimeSteps(**state["time_steps"])
        asked.calls = list(map(Call, asked.calls))
        kept = [row for row, env_id in enumerate(asked.copies) if env_id not in self._restarted]
        return PendingVectorStep(asked, 0, lambda: time_steps, time_steps).take(kept)

    def get_state(self) -> State:
        counters = [[env_id, dataclasses.asdict(each)] for env_id, each in self.counters.items()]
        return {"episodes": self.episodes, "counters": counters}

    def set_state(self, state: State) -> None:
        self.episodes = state["episodes"]
        self.counters.clear()
        self.counters.update({env_id: Counters(**fields) for env_id, fields in state["counters"]})

    def _count(self, batch: EnvironmentCalls, time_steps: TimeSteps) -> TimeSteps:
        for row, env_id in enumerate(batch.copies):
            counters = self.counters[env_id]
            if batch.calls[row] == _START:
                counters.steps, counters.total_reward, counters.running = 1, 0.0, True
                counters.frames = time_steps.frames[row]
                continue
            counters.total_reward += time_steps.rewards[row]
            counters.frames += time_steps.frames[row]
            if time_steps.terminal[row] == 1:
                self.episodes += 1
                counters.running = False
            else:
                counters.steps += 1
        return time_steps
