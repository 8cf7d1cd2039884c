"""RL-Glue's counters, with an element for each parallel environment."""

import dataclasses

import numpy as np

from glueq.glue.messages import PAID, START, EnvironmentCalls, State, TimeSteps
from glueq.glue.spaces import Columns, row_of, stack_rows

_NUMBERS = {"steps": int, "total_reward": float, "frames": int, "running": bool}


@dataclasses.dataclass(frozen=True, slots=True)
class Episode:
    """An episode that has ended: its environment, its undiscounted score and its length."""

    env_id: int
    score: float
    steps: int
    frames: int
    capped: bool  # ended by the frame cap, not by the environment


class Counters:
    """The counters of each environment's current or latest episode, indexed by env_id.

    Most are lists, which for the few rows of a vector step are several times faster than arrays.
    """

    def __init__(self, num_envs: int) -> None:
        # RL-Glue's count is 1 at the start, and is not raised by the terminal step.
        self.steps = [0] * num_envs
        self.total_reward = [0.0] * num_envs
        self.frames = [0] * num_envs
        self.running = np.zeros(num_envs, bool)
        self.last_actions: Columns = {}
        self.episodes = 0  # as in RL-Glue, only those that reached a terminal state

    def count(self, asked: EnvironmentCalls, time_steps: TimeSteps) -> None:
        """Begin the episodes that start, add the steps, and end the terminal ones."""
        scores = time_steps.rewards
        if (paid := time_steps.info.get(PAID)) is not None:
            scores = np.where(np.isnan(paid), scores, paid)
        for env_id, call, score, terminal, frames in zip(
            asked.copies.tolist(),
            asked.calls.tolist(),
            scores.tolist(),
            time_steps.terminal.tolist(),
            time_steps.frames.tolist(),
            strict=True,
        ):
            if call == START:
                self.steps[env_id], self.total_reward[env_id], self.frames[env_id] = 1, 0.0, frames
                self.running[env_id] = True
                continue
            self.total_reward[env_id] += score
            self.frames[env_id] += frames
            if terminal == 1:
                self.running[env_id] = False
                self.episodes += 1
            else:
                self.steps[env_id] += 1

    def end_episode(self, env_id: int, is_terminal: bool, is_capped: bool) -> Episode:
        self.running[env_id] = False
        steps = self.steps[env_id] - (not is_terminal)
        return Episode(env_id, self.total_reward[env_id], steps, self.frames[env_id], is_capped)

    def keep_actions(self, env_ids: np.ndarray, actions: Columns) -> None:
        for name, column in actions.items():
            kept, shape = self.last_actions.get(name), (len(self.steps), *column.shape[1:])
            # A classic agent may give each action another length.
            if kept is None or kept.shape != shape or kept.dtype != column.dtype:
                kept = self.last_actions[name] = np.zeros(shape, column.dtype)
            kept[env_ids] = column

    def get_state(self) -> State:
        by_env = [
            {name: kind(getattr(self, name)[env_id]) for name, kind in _NUMBERS.items()}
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
