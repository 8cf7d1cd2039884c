"""The recurrent core, which sits between a network's encoder and its head."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from glueq.agent.networks.cells import CELLS, unroll
from glueq.storage import architecture as specs


class Core(nn.Module):
    """It reads the encoder's features and a context, and gives the features with its output.

    A context is the core's memory, then the last action, then the last reward.
    """

    def __init__(self, spec: specs.Core, layer: specs.Layer) -> None:
        super().__init__()
        self.spec, self.cell, shapes = spec, CELLS[spec.cell], layer.weight_shapes()
        self.weight = nn.Parameter(torch.empty(shapes["weight"]))
        self.bias = nn.Parameter(torch.empty(shapes["bias"]))
        self.memory_weight = nn.Parameter(torch.empty(shapes["memory_weight"]))

    def forward(self, features: Tensor, contexts: Tensor) -> tuple[Tensor, Tensor]:
        """One step: [B, F], [B, C] -> [B, F + units], and the next memory."""
        memory = contexts[:, : self.spec.memory_size].split(self.spec.units, dim=1)
        state = self.cell.step(self._projected(features, contexts), memory, self.memory_weight.T)[0]
        return self._joined(features, state[0]), torch.cat(tuple(state), dim=1)

    def unroll(
        self, features: Tensor, contexts: Tensor, continues: Tensor, memory: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The same for [B, T, ...] sequences. `memory` is that of the step before their first.

        Where `continues` is false, a step takes the memory in its context, and no gradient passes.
        """
        stored, flags = contexts[:, :, : self.spec.memory_size], continues[:, :, None]
        if memory is not None:
            first = memory[:, None].where(flags[:, :1], stored[:, :1])
            stored = torch.cat([first, stored[:, 1:]], dim=1)
        inputs, stored, flags = (
            each.transpose(0, 1) for each in (self._projected(features, contexts), stored, flags)
        )
        outputs, memory = unroll(self.cell, inputs, self.memory_weight, stored, flags)
        return self._joined(features, outputs.transpose(0, 1)), memory

    def extra_repr(self) -> str:
        return f"{self.spec.cell}, units={self.spec.units}"

    def _joined(self, features: Tensor, outputs: Tensor) -> Tensor:
        return torch.cat([features, torch.layer_norm(outputs, (self.spec.units,))], dim=-1)

    def _projected(self, features: Tensor, contexts: Tensor) -> Tensor:
        inputs = [features, contexts[..., self.spec.memory_size : -1]]
        if self.spec.reads_reward:  # asinh bounds its size with no statistics to keep
            inputs.append(contexts[..., -1:].asinh())
        return functional.linear(torch.cat(inputs, dim=-1), self.weight, self.bias)
