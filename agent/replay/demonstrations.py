"""Recorded play as a second replay buffer, which never changes, and mixing it into batches."""

import functools
import math

import numpy as np

from glueq.agent.dqn.config import DqnSettings
from glueq.agent.networks.preprocessing import Preprocessor, Stacks
from glueq.agent.replay.config import Horizon
from glueq.agent.replay.frame_buffer import (
    FrameBuffer,
    InnerSteps,
    Records,
    StepsAhead,
    Transitions,
)
from glueq.agent.replay.memory import MemoryBudget, frame_fields
from glueq.common.errors import BadInputError
from glueq.common.notices import logger
from glueq.common.seeding import generator, generator_state, set_generator_state
from glueq.glue.messages import AgentSetup, Call, State
from glueq.storage.architecture import Architecture
from glueq.storage.demonstrations import DemonstrationFile, check_fits


class Demonstrations:
    """A file of recorded play, as a frame buffer.

    It has the run's stacking, n-step returns, reward clipping and lost lives, but no priorities.
    """

    def __init__(
        self,
        content: bytes,
        source: str,
        setup: AgentSetup,
        config: DqnSettings,
        architecture: Architecture,
    ) -> None:
        task = setup.task
        file = DemonstrationFile(content, source)
        check_fits(file.header, source, task, setup.settings.get("frame_skip", 1))
        fields = frame_fields(architecture, config.replay)
        MemoryBudget(
            file.rows,
            FrameBuffer.estimated_record_bytes(fields),
            any(field.compressed for field in fields.values()),
            advice=f"use a shorter file than {source}",
        )
        # With room to spare, so that the records after the last read as those of a new episode.
        self.frame_buffer = FrameBuffer(
            fields, 1, file.rows + 1, architecture.history_frames, config.updates.most_n_step
        )
        make_frames = Preprocessor(task.observations, architecture)
        for block in file.blocks(task):
            rewards = block.rewards.clip(-1, 1) if config.rewards == "clip" else block.rewards
            terminal = (block.calls == Call.END) | (block.life_lost & config.death_ends_episode)
            legal = block.legal
            if legal is not None:  # a last row may allow nothing, but its best value must be finite
                legal = legal | ~legal.any(axis=1, keepdims=True)
            env_ids, starts = np.zeros(len(rewards), np.int64), block.calls == Call.START
            frames = make_frames(block.observations)
            self.frame_buffer.extend(
                Records(env_ids, starts, frames, rewards, terminal, block.actions, legal)
            )
        positions = np.arange(file.rows)
        self._positions = positions[self.frame_buffer.was_acted_on(0 * positions, positions)]
        if not len(self._positions):
            raise BadInputError(f"{source} holds no step")

        if file.is_cut_short:
            logger.warning(f"{source} is cut short; its first {len(self):,} steps are used")
        if (own := file.header.task.name) != task.name:
            logger.warning(f"{source} was recorded on {own!s:.100}, not on {task.name}")

    def __len__(self) -> int:
        return len(self._positions)

    def sample(
        self, count: int, random: np.random.Generator, horizon: Horizon, future_steps: int = 0
    ) -> Transitions:
        positions = self._positions[random.integers(len(self), size=count)]
        transitions = self.frame_buffer.transitions(0 * positions, positions, horizon)
        if future_steps:
            transitions.future = self.frame_buffer.steps_ahead(
                0 * positions, positions, future_steps
            )
        return transitions


def mixed(own: Transitions, shown: Transitions, batches: int) -> Transitions:
    """Both hold this many batches end to end. So does the result: in each, `own`'s come first."""

    def join(first: np.ndarray, second: np.ndarray, axis: int = 0) -> np.ndarray:
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        parts = [each.reshape(*before, batches, -1, *after) for each in (first, second)]
        return np.concatenate(parts, axis + 1).reshape(*before, -1, *after)

    def join_stacks(first: Stacks | np.ndarray, second: Stacks | np.ndarray) -> Stacks:
        assert isinstance(first, dict) and isinstance(second, dict)
        return {leaf: join(stack, second[leaf], axis=1) for leaf, stack in first.items()}

    def join_masks(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
        if (known := second if first is None else first) is None:
            return None
        first, second = (
            np.ones((len(each.actions), *known.shape[1:]), bool) if mask is None else mask
            for each, mask in ((own, first), (shown, second))
        )
        return join(first, second)

    result = Transitions(
        join_stacks(own.stacks, shown.stacks),
        join(own.actions, shown.actions),
        join(own.returns, shown.returns),
        join(own.discounts, shown.discounts),
        join_stacks(own.next_stacks, shown.next_stacks),
    )
    result.legal = join_masks(own.legal, shown.legal)
    result.legal_next = join_masks(own.legal_next, shown.legal_next)
    if own.future and shown.future:
        stacks = list(map(join_stacks, own.future.stacks, shown.future.stacks))
        result.future = StepsAhead(stacks, *map(join, own.future[1:], shown.future[1:]))
    if own.path and shown.path:
        result.path = InnerSteps(
            join_stacks(own.path.stacks, shown.path.stacks),
            join(own.path.actions, shown.path.actions),
            join(own.path.returns, shown.path.returns),
            join(own.path.discounts, shown.path.discounts),
            join_masks(own.path.legal, shown.path.legal),
        )
    if own.weights is not None:
        # The mean of their batch's weights, so that their share of it is their share of the loss.
        means = own.weights.reshape(batches, -1).mean(axis=1)
        result.weights = join(own.weights, means.repeat(len(shown.actions) // batches))
    return result


class DemonstrationMixer:
    """A checkpoint keeps the file's bytes as one chunk, which a resumed run `load`s."""

    def __init__(self, setup: AgentSetup, config: DqnSettings, architecture: Architecture) -> None:
        assert config.demonstrations is not None
        self._shares = config.demonstrations.demonstration_share
        self._random = generator(setup.seed, "demonstrations")
        self._open = functools.partial(
            Demonstrations,
            source=config.demonstrations.demonstrations,
            setup=setup,
            config=config,
            architecture=architecture,
        )
        if "demonstrations" in setup.files:
            self.load({"file": setup.files["demonstrations"]})

    def samples_in(self, batch_size: int, step: int) -> int:
        return math.floor(batch_size * self._shares(step) + 1e-9)

    def sample(
        self, count: int, horizon: Horizon, reward_scale: float, future_steps: int
    ) -> Transitions:
        return self._demonstrations.sample(count, self._random, horizon, future_steps).scaled(
            reward_scale
        )

    def dump(self) -> State:
        return {"file": self._file}

    def load(self, content: State) -> None:
        self._file: np.ndarray = content["file"]
        self._demonstrations = self._open(self._file.tobytes())

    def get_state(self) -> State:
        return {"generator": generator_state(self._random)}

    def set_state(self, state: State) -> None:
        set_generator_state(self._random, state["generator"])
