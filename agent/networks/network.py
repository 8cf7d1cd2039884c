"""The torch module that runs any `Architecture`: an encoder to features, then a head."""

import abc
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from glueq.agent.backends.native.coverage import covered_layers
from glueq.agent.backends.native.encoder import NativeEncoder
from glueq.agent.compute import Compute
from glueq.agent.networks.preprocessing import Stacks, to_arrays
from glueq.storage.architecture import Activation, Architecture, Layer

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


_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "linear": lambda x: x,
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "softmax": functools.partial(torch.softmax, dim=-1),
}


class QNetwork(Network):
    """Without native kernels in its `compute`, it uses only torch's public operations."""

    def __init__(
        self, architecture: Architecture, weights: Mapping[str, np.ndarray], compute: Compute
    ) -> None:
        super().__init__(architecture, compute)
        self._branch_layers = [
            architecture.branch_layers(index)[0] for index in range(len(architecture.branches))
        ]
        self._joint_layers = architecture.joint_layers()
        self._encoders: dict[int, NativeEncoder] = {}
        for index, own in enumerate(self._branch_layers) if compute.is_native else ():
            if covered := covered_layers(architecture, index):
                self._encoders[index] = NativeEncoder(covered, self.tensors, compute)
                self._branch_layers[index] = own[len(covered) :]
                self._joint_layers = [each for each in self._joint_layers if each not in covered]
        if support := architecture.support:
            atoms = torch.linspace(support.low, support.high, support.atoms).to(compute.device)
            self.atoms = nn.Buffer(atoms, persistent=False)
        self.set_weights(weights)

    def copy(self) -> Self:
        return type(self)(self.architecture, self.get_weights(), self.compute)

    def draw_noise(self, random: np.random.Generator, rows: int = 0) -> dict[str, np.ndarray]:
        architecture, noise = self.architecture, {}
        for layer in self._joint_layers if architecture.noisy or architecture.dropout else ():
            if architecture.noisy:  # Fortunato et al.'s factorised noise: outputs, then inputs
                normal = random.standard_normal(sum(layer.weight_shape), np.float32)
                noise[f"{layer.name}.noise"] = np.copysign(np.sqrt(np.abs(normal)), normal)
            if architecture.dropout and rows:
                kept = random.random((rows, layer.weight_shape[1])) >= architecture.dropout
                noise[f"{layer.name}.kept"] = kept / np.float32(1 - architecture.dropout)
        return noise

    def forward(self, inputs: Inputs, noise: Noise | None = None) -> Tensor:
        outputs = self.outputs(inputs, noise)
        if self.architecture.support:
            return outputs.softmax(dim=2) @ self.atoms
        return outputs.flatten(1)

    def outputs(self, inputs: Inputs, noise: Noise | None = None) -> Tensor:
        """[B, A, atoms] logits, or [B, A, 1] values."""
        architecture, noise = self.architecture, noise or {}
        *hidden_layers, output_layer = self._joint_layers
        with self.compute.autocast():
            features = [self._run_branch(index, tensor) for index, tensor in enumerate(inputs)]
            x = features[0] if len(features) == 1 else torch.cat(features, dim=1)
            if architecture.action_input:
                x = _beside_each_action(x, architecture.actions)
            x = self._run_dense(hidden_layers, x, noise)
        # In fp32, since the gaps between actions can be finer than bf16's steps.
        x = self._run_dense([output_layer], x.float(), noise)
        x = x.reshape(x.shape[0], architecture.actions + architecture.dueling, -1)
        if architecture.dueling:
            value, advantages = x.split_with_sizes([1, architecture.actions], dim=1)
            return advantages + (value - advantages.mean(dim=1, keepdim=True))
        return x

    def _run_branch(self, index: int, x: Tensor) -> Tensor:
        layers = self._branch_layers[index]
        if encoder := self._encoders.get(index):
            mean, divisor = self.statistics(index)
            x = encoder(x, mean, float(divisor))
        elif count := len(self.architecture.branches[index].convolutions):
            x, layers = self._run_convolutions(index, layers[:count], x), layers[count:]
        else:
            x = self.scaled(index, x)
        return self._run_dense(layers, x.flatten(1), {})

    def _run_convolutions(self, index: int, layers: Sequence[Layer], x: Tensor) -> Tensor:
        """[B, history, *frame] -> [B, filters, rows, columns], channels last."""
        mean, divisor = self.statistics(index)
        x = x.movedim(1, 3).flatten(3).contiguous()  # each pixel's history becomes its channels
        if not x.is_floating_point():  # floats are centred before bf16 can round them
            x = x.to(self.compute.dtype)
        if mean is not None:
            frames = self.architecture.frames_read(self.architecture.branches[index])
            x = x - mean.to(x.dtype).reshape(*mean.shape[:2], -1).repeat(1, 1, frames)
        for layer in layers:
            weight, bias = self.tensors[f"{layer.name}.weight"], self.tensors[f"{layer.name}.bias"]
            if layer is layers[0]:
                weight = weight / divisor  # far fewer numbers than the pictures have
            x = functional.conv2d(x.permute(0, 3, 1, 2), weight, bias, layer.stride)
            x = x.permute(0, 2, 3, 1)
            x = (functional.layer_norm(x, x.shape[1:]) if layer.layer_norm else x).relu()
            if self.is_handed_over:
                x = self.get_submodule(layer.name)(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return x.permute(0, 3, 1, 2)

    def _run_dense(self, layers: Sequence[Layer], x: Tensor, noise: Noise) -> Tensor:
        tensors = self.tensors
        for layer in layers:
            name = layer.name
            if (kept := noise.get(f"{name}.kept")) is not None:
                x = x * kept
            y = functional.linear(x, tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))
            if (factors := noise.get(f"{name}.noise")) is not None:
                of_outputs, of_inputs = factors.split(list(layer.weight_shape))
                scales = tensors[f"{name}.weight_noise"], tensors.get(f"{name}.bias_noise")
                y = y + functional.linear(x * of_inputs, *scales) * of_outputs
            if layer.layer_norm:
                y = functional.layer_norm(y, layer.weight_shape[:1])
            x = _ACTIVATIONS[layer.activation](y)
            if self.is_handed_over:
                x = self.get_submodule(name)(x)
        return x


def _beside_each_action(features: Tensor, actions: int) -> Tensor:
    """[B, F] -> [B, A, F + A]: the features joined with each one-hot action in turn."""
    one_hot = torch.eye(actions, dtype=features.dtype, device=features.device)
    parts = features[:, None].expand(-1, actions, -1), one_hot.expand(features.shape[0], -1, -1)
    return torch.cat(parts, dim=2)
