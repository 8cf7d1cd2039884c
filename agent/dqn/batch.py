"""A batch as one flat dictionary, the form in which it goes to a device or to other learners.

Each array has the samples on its first axis, unless its name starts with `SHARED`.
"""

from typing import Any, TypeAlias

import numpy as np

from glueq.agent.networks.preprocessing import Stacks, to_arrays
from glueq.agent.replay.frame_buffer import Transitions
from glueq.storage.architecture import Architecture

Batch: TypeAlias = dict[str, Any]
"""Arrays or tensors; and numbers, which become tensors on their way to a queue."""

SHARED = "shared/"
SLOTS = "/slots"  # ends the name of states whose frames are on the device already


def flatten(transitions: Transitions, architecture: Architecture) -> Batch:
    samples = len(transitions.actions)

    def by_sample(array: np.ndarray) -> np.ndarray:
        return array.reshape(samples, -1, *array.shape[1:])

    def states(name: str, stacks: Stacks | np.ndarray | None) -> Batch:
        if stacks is None:
            return {}
        if isinstance(stacks, np.ndarray):
            return {name + SLOTS: stacks.T}
        return {f"{name}/{i}": array for i, array in enumerate(to_arrays(architecture, stacks))}

    batch = states("states", transitions.stacks) | states("next_states", transitions.next_stacks)
    batch |= {
        "actions": transitions.actions,
        "returns": transitions.returns,
        "discounts": transitions.discounts,
        "legal_next": transitions.legal_next,
        "weights": transitions.weights,
    }
    if bounds := transitions.bounds:
        several = states("later_states", bounds.later_stacks)
        several |= states("earlier_states", bounds.earlier_stacks) | bounds.arrays
        batch |= {name: by_sample(array) for name, array in several.items()}
    return {name: array for name, array in batch.items() if array is not None}


def under(batch: Batch, prefix: str) -> Batch:
    """The entries whose names start so, without that start."""
    return {name[len(prefix) :]: each for name, each in batch.items() if name.startswith(prefix)}
