"""RL-Glue's counters, as arrays with an element for each parallel environment."""

import dataclasses

import numpy as np

from glueq.glue.messages import PAID, START, EnvironmentCalls, State, TimeSteps
from glueq.glue.spaces import Columns, row_of, stack_rows

_NUMBERS = ("steps", "total_reward", "frames", "running")


@dataclasses.dataclass(frozen=True, slots=True)
class Episode:
    """An episode that has ended: its environment, its undiscounted score and its length."""

    env_id: int
    score: float
    steps: int
    frames: int
    capped: bool  # ended by the frame cap, not by the environment


class Counters:
    """The counters of each environment's current or latest episode, indexed by env_id."""

    def __init__(self, num_envs: int) -> None:
        # RL-Glue's count is 1 at the start, and is not raised by the terminal step.
        self.steps = np.zeros(num_envs, np.int64)
        self.total_reward = np.zeros(num_envs, np.float64)
        self.frames = np.zeros(num_envs, np.int64)
        self.running = np.zeros(num_envs, bool)
        self.last_actions: Columns = {}
        self.episodes = 0  # as in RL-Glue, only those that reached a terminal state

    def count(self, asked: EnvironmentCalls, time_steps: TimeSteps) -> None:
        """Begin the episodes that start, add the steps, and end the terminal ones."""
        env_ids, scores, terminal = asked.copies, time_steps.rewards, time_steps.terminal
        if (paid := time_steps.info.get(PAID)) is not None:
            scores = np.where(np.isnan(paid), scores, paid)
        if np.count_nonzero(asked.calls) < len(env_ids):
            starts = asked.calls == START
            started = env_ids[starts]
            self.steps[started] = self.total_reward[started] = self.frames[started] = 0
            self.running[started] = True
            scores, terminal = np.where(starts, 0.0, scores), terminal * asked.calls
        self.total_reward[env_ids] += scores
        self.frames[env_ids] += time_steps.frames
        self.steps[env_ids] += 1
        if np.count_nonzero(terminal):
            ended = env_ids[terminal == 1]
            self.steps[ended] -= 1
            self.running[ended] = False
            self.episodes += len(ended)

    def end_episode(self, env_id: int, is_terminal: bool, is_capped: bool) -> Episode:
        self.running[env_id] = False
        steps = self.steps.item(env_id) - (not is_terminal)
        score, frames = self.total_reward.item(env_id), self.frames.item(env_id)
        return Episode(env_id, score, steps, frames, is_capped)

    def keep_actions(self, env_ids: np.ndarray, actions: Columns) -> None:
        for name, column in actions.items():
            kept, shape = self.last_actions.get(name), (len(self.steps), *column.shape[1:])
            # A classic agent may give each action another length.
            if kept is None or kept.shape != shape or kept.dtype != column.dtype:
                kept = self.last_actions[name] = np.zeros(shape, column.dtype)
            kept[env_ids] = column

    def get_state(self) -> State:
        by_env = [
            {name: getattr(self, name).item(env_id) for name in _NUMBERS}
            | {"last_action": {n: x.copy() for n, x in row_of(self.last_actions, env_id).items()}}
            for env_id in range(len(self.steps))
        ]
        return {"episodes": self.episodes, "counters": list(map(list, enumerate(by_env)))}

    def set_state(self, state: State) -> None:
        self.episodes = state["episodes"]
        for env_id, fields in state["counters"]:
            for name in _NUMBERS:
                getattr(self, name)[env_id] = fields[name]
            self.keep_actions(np.array([env_id]), stack_rows([fields["last_action"]]))
