"""A sample of the replay buffer for users to look at. Drawing it changes nothing that is learnt."""

from collections.abc import Callable

import numpy as np

from glueq.agent.networks.stacks import Stacks
from glueq.agent.replay.history import History
from glueq.agent.replay.sampling import UniformSampler
from glueq.glue.messages import ReplayColumns, ReplayQuery
from glueq.glue.seeding import generator
from glueq.glue.spaces import Box, Columns, Space, leaves
from glueq.storage.architecture import Architecture


def sample_for_user(
    history: History,
    query: ReplayQuery,
    architecture: Architecture,
    observations: Space,
    to_actions: Callable[[np.ndarray], Columns],
) -> ReplayColumns | None:
    """Single steps, drawn uniformly. None while the buffer has no whole transition."""
    draw = UniformSampler(history, generator(query.seed, "replay sample")).draw(query.count)
    if draw is None:
        return None
    copies, positions = draw.copies, draw.positions
    rewards, discounts, _ = history.returns(copies, positions, 1.0, np.ones_like(positions))
    return ReplayColumns(
        _as_observed(history.stacks(copies, positions), architecture, observations),
        to_actions(history.actions(copies, positions)),
        rewards,
        _as_observed(history.stacks(copies, positions + 1), architecture, observations),
        discounts == 0,
    )


def _as_observed(stacks: Stacks, architecture: Architecture, observations: Space) -> Columns:
    """Batch first, in the space's own shapes and values. Of an image, only the frame is kept."""
    columns, parts = {}, leaves(observations)
    for branch in architecture.branches:
        leaf, batch = parts[branch.leaf], stacks[branch.leaf].swapaxes(0, 1)
        if branch.kind != "picture":
            batch = batch if isinstance(leaf, Box) else batch + np.array(leaf.firsts)
            batch = batch.reshape(*batch.shape[:2], *leaf.shape).astype(leaf.dtype)
        columns[branch.leaf] = np.array(batch if batch.shape[1] > 1 else batch[:, 0], order="C")
    return columns
