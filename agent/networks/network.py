"""What every network does, whoever wrote its layers: hold named weights, and scale its inputs."""

import abc
import itertools
from collections.abc import Mapping, Sequence
from typing import Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from glueq.agent.compute import Compute
from glueq.agent.networks.inputs import to_arrays
from glueq.agent.networks.stacks import Stacks
from glueq.storage.architecture import Architecture

Inputs: TypeAlias = Sequence[Tensor]
"""A tensor for each branch, laid out as `to_arrays` does."""

Noise: TypeAlias = Mapping[str, Tensor]

_MOST_DEVIATIONS = 10.0


class LayerWeights(nn.Identity):
    """Holds one layer's tensors. The network applies them, and calls this only for hooks."""

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(each.shape)}" for name, each in self.state_dict().items())


class Network(nn.Module, abc.ABC):
    """Its modules carry the architecture's names, so `state_dict` is the file's weights."""

    # To a user, who then sets its mode, and whose hooks on a layer's module see the layer's output.
    is_handed_over = False

    def __init__(self, architecture: Architecture, compute: Compute) -> None:
        super().__init__()
        self.architecture = architecture
        self.compute = compute
        self.tensors: dict[str, Tensor] = {}
        for name, shape in architecture.weight_shapes().items():
            if not name.startswith("module."):
                self._add_tensor(name, shape)
        self._one_hot_offsets = [
            torch.tensor([0, *itertools.accumulate(branch.counts[:-1])], device=compute.device)
            for branch in architecture.branches
        ]

    @abc.abstractmethod
    def forward(self, inputs: Inputs, noise: Noise | None = None) -> Tensor:
        """[B, A], in fp32."""

    @abc.abstractmethod
    def copy(self) -> Self: ...

    def draw_noise(self, random: np.random.Generator, rows: int = 0) -> dict[str, np.ndarray]:
        """The chance in one forward pass: for acting, or for training on this many `rows`."""
        return {}

    def find_tensors(self) -> None:
        """Again, since `to` and much else that users do with a module replaces them."""
        self.tensors = self.state_dict(keep_vars=True)

    def get_weights(self) -> dict[str, np.ndarray]:
        return {
            name: np.array(tensor.detach().float().cpu().numpy(), order="C")
            for name, tensor in self.tensors.items()
        }

    @torch.no_grad()
    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        for name, array in weights.items():
            self.tensors[name].copy_(torch.tensor(array))

    @torch.no_grad()
    def follow(self, other: "Network", share: float | Tensor | None = None) -> None:
        """Move this share of the way to the other's weights, or else copy them."""
        for ours, theirs in zip(self.tensors.values(), other.tensors.values(), strict=True):
            if share is None or not isinstance(ours, nn.Parameter):
                ours.copy_(theirs)
            else:
                ours.lerp_(theirs, share)

    def inputs(self, stacks: Stacks) -> list[Tensor]:
        arrays = to_arrays(self.architecture, stacks)
        return [torch.from_numpy(array).to(self.compute.device) for array in arrays]

    @torch.no_grad()
    def q_values(self, stacks: Stacks, noise: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        device = self.compute.device
        tensors = {name: torch.from_numpy(each).to(device) for name, each in (noise or {}).items()}
        return self.forward(self.inputs(stacks), tensors).cpu().numpy()

    def statistics(self, index: int) -> tuple[Tensor | None, Tensor | float]:
        """What a branch subtracts from its frames, and what it then divides them by."""
        name, divisor = f"branch{index + 1}_input", self.architecture.branches[index].divisor
        return self.tensors.get(f"{name}.mean"), self.tensors.get(f"{name}.deviation", divisor)

    def scaled(self, index: int, frames: Tensor) -> Tensor:
        """[B, history, *frame] -> the same as reals; for a discrete leaf, one-hot."""
        branch = self.architecture.branches[index]
        if branch.kind == "one_hot":
            hot = torch.zeros((*frames.shape[:2], branch.frame_size), device=frames.device)
            return hot.scatter(2, frames + self._one_hot_offsets[index].to(frames.device), 1.0)
        mean, divisor = self.statistics(index)
        if mean is None:
            return (frames / divisor).float()
        centred = frames - mean
        if branch.dtype == "float64":
            centred = centred - self.tensors[f"branch{index + 1}_input.mean_remainder"]
        return (centred / divisor).clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS).float()

    def _add_tensor(self, name: str, shape: tuple[int, ...]) -> None:
        module_name, _, part = name.partition(".")
        if not hasattr(self, module_name):
            self.add_module(module_name, LayerWeights())
        layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        tensor = torch.empty(shape, device=self.compute.device, memory_format=layout)
        if module_name.endswith("_input"):
            getattr(self, module_name).register_buffer(part, tensor)
        else:
            tensor = nn.Parameter(tensor)
            getattr(self, module_name).register_parameter(part, tensor)
        self.tensors[name] = tensor
