"""A stored network as an ordinary torch module, for `glueq.load_module`."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from glueq.agent.deploy.onnx_graphs import Normalise, graph_of
from glueq.agent.networks import compatibility
from glueq.agent.parts import Part
from glueq.agent.torch_defaults import under_torch_defaults
from glueq.common.errors import BadInputError
from glueq.glue.spaces import split
from glueq.storage.network_file import NetworkFile


@under_torch_defaults("__init__")
class PolicyModule(nn.Module):
    """From a batch of observations to Q-values, or to PPO's or DDPG's actions.

    It takes what `load_network(...).q_values` does, as tensors, and uses only torch's own
    operations. Where there are several outputs, they come in a dictionary. `action_mask` has a
    flag for each observation and action.
    """

    def __init__(self, stored: NetworkFile, module: Any = "") -> None:
        super().__init__()
        self._space = compatibility.observation_space(stored)
        self.policy = graph_of(stored, Part.of_network(stored.architecture, module))
        state = compatibility.normaliser_state(stored)
        self.normalise = Normalise(state) if state else None
        self.requires_grad_(True).eval()

    def forward(self, observations: Any, action_mask: Any = None) -> Tensor | dict[str, Tensor]:
        device = next(itertools.chain(self.parameters(), self.buffers())).device
        parts = split(self._space, observations, "batch")
        batches = {name: torch.as_tensor(part, device=device) for name, part in parts.items()}
        if self.normalise is not None:
            batches = {"": self.normalise(batches[""])}
        with device:  # where its constants are made
            outputs = self.policy.from_frames(
                self._frames(batches), self._legal(batches, action_mask)
            )
        named = dict(zip(self.policy.output_names, outputs, strict=True))
        return named if len(named) > 1 else outputs[0]

    def _legal(self, batches: dict[str, Tensor], action_mask: Any) -> Tensor | None:
        observed = self.policy.observed_mask(batches)
        if action_mask is None:
            return observed
        given = torch.as_tensor(action_mask) > 0
        wanted = len(next(iter(batches.values()))), self.policy.masks.numbered.count
        if given.shape != wanted:
            raise BadInputError(f"action_mask must have the shape {wanted}, not {(*given.shape,)}")
        return given if observed is None else given & observed

    def _frames(self, batches: dict[str, Tensor]) -> dict[str, Tensor]:
        """An image may come as its frame already, as a replay sample has it."""
        architecture, frames = self.policy.architecture, {}
        history = architecture.history_frames
        for branch in architecture.branches:
            batch, leaf = batches[branch.leaf], self.policy.leaves[branch.leaf]
            stack_axis = (history,) * (history > 1)
            # Floats in the place of bytes are not rounded, so that they can have a gradient.
            is_same_scale = leaf.dtype == branch.frame_dtype or batch.dtype == torch.uint8
            has_frames = batch.shape[1:] == (*stack_axis, *branch.frame_shape)
            if (
                branch.kind == "picture"
                and has_frames
                and (is_same_scale or leaf.shape != branch.frame_shape)
            ):
                frames[branch.leaf] = self.policy.frames_read(batch, branch)
            elif batch.ndim and batch.shape[1:] == (*stack_axis, *leaf.shape):
                frames[branch.leaf] = self.policy.frames_of(batch, branch)
            else:
                wanted = "×".join(map(str, ("B", *stack_axis, *leaf.shape)))
                raise BadInputError(
                    f"the module takes a batch of shape {wanted}, not {tuple(batch.shape)}"
                )
        return frames
