"""Recorded play, as the records of a frame buffer."""

from collections.abc import Iterator

import numpy as np

from glueq.agent.config import NetworkAgentSettings
from glueq.agent.networks import contexts
from glueq.agent.networks.preprocessing import Preprocessor
from glueq.agent.replay.frame_buffer import Records
from glueq.glue.messages import AgentSetup, Call
from glueq.storage.architecture import Architecture
from glueq.storage.demonstrations import Block, DemonstrationFile


def records_of(
    file: DemonstrationFile,
    setup: AgentSetup,
    config: NetworkAgentSettings,
    architecture: Architecture,
) -> Iterator[tuple[Block, Records]]:
    """Yield each block with its records, which have the run's frames, clipping and lost lives.

    For a recurrent network the records hold a blank memory, which only the burn-in fills.
    """
    make_frames = Preprocessor(setup.task.observations, architecture)
    last_action = -1
    for block in file.blocks_to_learn_from(setup):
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
        yield block, Records(env_ids, starts, frames, rewards, terminal, block.actions, legal)
