"""Whether a run uses a GPU, how much of its memory, and so what share of one to ask Ray for."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from glueq.agent.config import ReplaySettings, TighteningSettings
from glueq.agent.registry import entry_of
from glueq.agent.replay.memory import frame_fields, free_bytes_needed
from glueq.storage.architecture import Architecture

_RAY_FRACTIONS = 10_000  # Ray counts a resource in ten-thousandths

# Generous estimates, since Ray does not hold a run to its share.
_CONTEXT_BYTES = 2**30  # CUDA's own, and the workspaces of cuDNN and of each graph's cuBLAS
_BYTES_PER_WEIGHT = 48  # in the networks, the gradients and the optimizer, in warm-up and graph
_BYTES_PER_INPUT = 64  # of each state in a batch: queued batches, and the activations


@dataclasses.dataclass(frozen=True)
class GpuMemory:
    working_bytes: int
    mirror_bytes: int  # what must be free beside that, for the replay's frames to be mirrored

    def share_of(self, gpu_bytes: int) -> float:
        """Frames too many for the whole GPU stay on the host, and so take none of it."""
        total_bytes = self.working_bytes + self.mirror_bytes
        needed_bytes = total_bytes if total_bytes <= gpu_bytes else self.working_bytes
        return min(math.ceil(needed_bytes / gpu_bytes * _RAY_FRACTIONS) / _RAY_FRACTIONS, 1.0)


def one_in(runs: int) -> float:
    """The largest share of which this many fit a GPU."""
    return math.floor(_RAY_FRACTIONS / runs) / _RAY_FRACTIONS


def gpu_memory(settings: Mapping[str, Any], architecture: Architecture) -> GpuMemory:
    weights = sum(map(math.prod, architecture.weight_shapes().values()))
    inputs = sum(each.frame_size * architecture.frames_read(each) for each in architecture.branches)
    tightening = TighteningSettings.take_from(settings)
    bounds = 0 if tightening.tightening == "off" else tightening.tightening_bounds
    states = settings.get("batch_size", settings["num_envs"]) * 2 * (1 + bounds)
    working_bytes = _CONTEXT_BYTES + weights * _BYTES_PER_WEIGHT
    working_bytes += states * inputs * _BYTES_PER_INPUT

    is_queued = entry_of(settings["agent"]).queues_updates and settings["updates"] != "direct"
    if not is_queued or settings.get("demonstrations"):
        return GpuMemory(working_bytes, 0)
    replay = ReplaySettings.take_from(settings)
    fields = frame_fields(architecture, replay)
    return GpuMemory(working_bytes, free_bytes_needed(fields, replay.max_history))
