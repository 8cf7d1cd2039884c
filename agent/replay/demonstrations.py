"""Recorded play as a second replay buffer, which never changes, and mixing it into batches."""

import functools
import math

import numpy as np

from glueq.agent.batch import Batch
from glueq.agent.dqn.config import DqnSettings
from glueq.agent.networks import contexts
from glueq.agent.networks.preprocessing import Preprocessor, to_arrays
from glueq.agent.replay.buffer import Wanted, read_batch
from glueq.agent.replay.frame_buffer import FrameBuffer, Records
from glueq.agent.replay.memory import MemoryBudget, frame_fields
from glueq.agent.trees import tree_map
from glueq.common.errors import BadInputError
from glueq.common.notices import logger
from glueq.common.seeding import generator, generator_state, set_generator_state
from glueq.glue.messages import AgentSetup, Call, State
from glueq.storage.architecture import Architecture
from glueq.storage.demonstrations import DemonstrationFile, check_fits


class Demonstrations:
    """A file of recorded play, as a frame buffer.

    It has the run's stacking, n-step returns, reward clipping and lost lives, but no priorities.
    For a recurrent network its records hold a blank memory, which only the burn-in fills.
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
        sizes = 1, file.rows + 1, architecture.history_frames, config.updates.most_n_step
        to_states = functools.partial(to_arrays, architecture)
        self.frame_buffer = FrameBuffer(fields, *sizes, to_states=to_states)
        make_frames = Preprocessor(task.observations, architecture)
        last_action = -1
        for block in file.blocks(task):
            rewards = block.rewards.clip(-1, 1) if config.rewards == "clip" else block.rewards
            terminal = (block.calls == Call.END) | (block.life_lost & config.death_ends_episode)
            legal = block.legal
            if legal is not None:  # a last row may allow nothing, but its best value must be finite
                legal = legal | ~legal.any(axis=1, keepdims=True)
            env_ids, starts = np.zeros(len(rewards), np.int64), block.calls == Call.START
            frames = make_frames(block.observations)
            if core := architecture.core:
                earlier = np.where(starts, -1, np.append(last_action, block.actions[:-1]))
                states = {
                    contexts.MEMORY: np.zeros((len(starts), core.memory_size)),
                    contexts.LAST_ACTION: contexts.one_hot(earlier, architecture.actions),
                }
                frames = contexts.with_contexts(frames, states, block.rewards, starts)
                last_action = int(block.actions[-1])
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

    def sample(self, count: int, random: np.random.Generator, wanted: Wanted) -> Batch[np.ndarray]:
        positions = self._positions[random.integers(len(self), size=count)]
        return read_batch(self.frame_buffer, 0 * positions, positions, wanted)


def mixed(own: Batch[np.ndarray], shown: Batch[np.ndarray]) -> Batch[np.ndarray]:
    """Return one batch, in which `own`'s samples come first."""
    if own.weights is not None:
        # The mean of their batch's weights, so that their share of it is their share of the loss.
        shown = shown._replace(weights=own.weights.mean().repeat(len(shown.actions)))
    if (mask := shown.legal if own.legal is None else own.legal) is not None:
        own, shown = _with_masks(own, mask.shape[1]), _with_masks(shown, mask.shape[1])
    return tree_map(lambda first, second: np.concatenate([first, second]), own, shown)


def _with_masks(batch: Batch[np.ndarray], actions: int) -> Batch[np.ndarray]:
    if batch.legal is not None:
        return batch
    path, legal = batch.path, np.ones((*batch.actions.shape, actions), bool)
    path = path and path._replace(legal=np.ones((*path.actions.shape, actions), bool))
    return batch._replace(legal=legal, legal_next=legal, path=path)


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

    def sample(self, count: int, wanted: Wanted) -> Batch[np.ndarray]:
        return self._demonstrations.sample(count, self._random, wanted)

    def dump(self) -> State:
        return {"file": self._file}

    def load(self, content: State) -> None:
        self._file: np.ndarray = content["file"]
        self._demonstrations = self._open(self._file.tobytes())

    def get_state(self) -> State:
        return {"generator": generator_state(self._random)}

    def set_state(self, state: State) -> None:
        set_generator_state(self._random, state["generator"])
