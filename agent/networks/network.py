"""The torch module that runs any `Architecture`: an encoder to features, then a head."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from glueq.agent.backends.native.coverage import covered_layers, covers_output
from glueq.agent.backends.native.encoder import NativeEncoder, native_output
from glueq.agent.compute import Compute
from glueq.agent.networks import user_modules
from glueq.agent.networks.jitter import jittered
from glueq.agent.networks.preprocessing import Stacks, to_arrays
from glueq.agent.parts import Part
from glueq.common.errors import BadInputError
from glueq.storage.architecture import Activation, Architecture, Layer, Support

States: TypeAlias = Sequence[Tensor]
"""A tensor [B, history, *frame] for each branch, as `to_arrays` lays them out."""

Noise: TypeAlias = Mapping[str, Tensor]
"""What `draw_noise` and `draw_dropout` give, on the network's device."""

_MOST_DEVIATIONS = 10.0

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "linear": lambda x: x,
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "softmax": functools.partial(torch.softmax, dim=-1),
}


class LayerWeights(nn.Identity):
    """Holds one layer's tensors. The network applies them, and calls this only for hooks."""

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(each.shape)}" for name, each in self.state_dict().items())


class Network(nn.Module):
    """Its modules carry the architecture's names, so `state_dict` is a network file's weights.

    `part` is the user's module, where the architecture has one. That is in training mode only in
    passes whose gradient is taken. Without native kernels, only torch's public operations run.
    """

    # To a user, who then sets its mode, and whose hooks on a layer's module see the layer's output.
    is_handed_over = False

    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, np.ndarray],
        compute: Compute,
        part: Part | None = None,
    ) -> None:
        super().__init__()
        self.architecture, self.compute, self.part = architecture, compute, part
        self.has_features = architecture.has_own_layers
        self.tensors: dict[str, Tensor] = {}
        for name, shape in architecture.weight_shapes().items():
            if not name.startswith("module."):
                self._add_tensor(name, shape)
        if architecture.module:
            self.module = user_modules.rebuild_module(architecture, part).to(compute.device)
            self.tensors |= self.module.state_dict(prefix="module.", keep_vars=True)
        if support := architecture.support:
            self.atoms = nn.Buffer(atoms_of(support).to(compute.device), persistent=False)
        self._one_hot_offsets = [
            torch.tensor([0, *itertools.accumulate(branch.counts[:-1])], device=compute.device)
            for branch in architecture.branches
        ]
        indices = range(len(architecture.branches))
        self._branch_layers = [architecture.branch_layers(index)[0] for index in indices]
        self._joint_layers = architecture.joint_layers() if self.has_features else []
        self._use(compute)
        self.set_weights(weights)

    def forward(self, states: States, noise: Noise | None = None) -> Tensor:
        """[B, A] Q-values, or an actor's or a critic's outputs, in fp32."""
        return self.expected_values(self.outputs(states, noise))

    def outputs(
        self, states: States, noise: Noise | None = None, jitters: Tensor | None = None
    ) -> Tensor:
        """[B, A, atoms] logits, [B, A, quantiles] returns, or [B, A, 1] values."""
        if self.has_features:
            return self.head(self.features(states, noise or {}, jitters), noise or {})
        assert self.part is not None
        by_leaf, actions = self._for_module(states, jitters), self.architecture.actions
        with self.compute.autocast():
            q_values = self.part.call(self.module, by_leaf.get("", by_leaf))
        if not isinstance(q_values, Tensor) or q_values.shape != (states[0].shape[0], actions):
            found = user_modules.describe(q_values)
            raise BadInputError(f"{self.part} gave {found}, not one of shape (batch, {actions})")
        return q_values.float()[:, :, None]

    def features(self, states: States, noise: Noise, jitters: Tensor | None = None) -> Tensor:
        """[B, F] in fp32: the branches or the user's encoder, then the joint hidden layers."""
        if not self.has_features:
            raise BadInputError(f"{self.part} has no features apart from it; use --encoder")
        encoded, hidden_layers = (
            [],
            [] if self.architecture.action_input else self._joint_layers[:-1],
        )
        with self.compute.autocast():
            by_leaf = self._for_module(states, jitters) if self.architecture.module else {}
            if by_leaf and self.part:
                encoded.append(user_modules.encode(self.module, self.part, by_leaf))
            for index in range(len(by_leaf), len(states)):
                x, done = self._run_branch(index, states[index], jitters)
                encoded.append(x)
                hidden_layers = [layer for layer in hidden_layers if layer not in done]
            x = encoded[0] if len(encoded) == 1 else torch.cat(encoded, dim=1)
            return self._run_dense(hidden_layers, x, noise).float()

    def head(self, features: Tensor, noise: Noise) -> Tensor:
        """[B, F] -> [B, A, atoms]. In fp32, since Q-values can be closer than bf16's steps."""
        architecture, x = self.architecture, features
        if architecture.action_input:
            with self.compute.autocast():
                x = _beside_each_action(x, architecture.actions)
                x = self._run_dense(self._joint_layers[:-1], x, noise).float()
        if self._has_native_output:
            weight, bias = self.tensors["output.weight"], self.tensors["output.bias"]
            x = native_output(x, weight, bias, self.compute)
        else:
            x = self._run_dense(self._joint_layers[-1:], x, noise)
        x = x.reshape(x.shape[0], architecture.actions + architecture.dueling, -1)
        if architecture.dueling:  # Wang et al. 2016
            value, advantages = x.split_with_sizes([1, architecture.actions], dim=1)
            return advantages + (value - advantages.mean(dim=1, keepdim=True))
        return x

    def expected_values(self, outputs: Tensor) -> Tensor:
        """[B, A, atoms] -> [B, A]"""
        if self.architecture.support:
            return outputs.softmax(dim=2) @ self.atoms
        return outputs.mean(dim=2) if self.architecture.quantiles else outputs.flatten(1)

    def draw_noise(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        """One pass's factorised noise (Fortunato et al. 2018): for outputs, then for inputs."""
        noise = {}
        for layer in self._joint_layers if self.architecture.noisy else ():
            normal = random.standard_normal(sum(layer.weight_shape), np.float32)
            noise[f"{layer.name}.noise"] = np.copysign(np.sqrt(np.abs(normal)), normal)
        return noise

    def draw_dropout(self, random: np.random.Generator, samples: int) -> dict[str, np.ndarray]:
        """For each joint layer, [B, its inputs] factors."""
        rate = self.architecture.dropout
        return {
            f"{layer.name}.kept": (random.random((samples, layer.weight_shape[1])) >= rate)
            / np.float32(1 - rate)
            for layer in (self._joint_layers if rate else ())
        }

    def frozen_copy(self) -> Self:
        """One with the same weights, which no gradient reaches."""
        twin = type(self)(self.architecture, self.get_weights(), self.compute, self.part)
        return twin.requires_grad_(False)

    def in_fp32(self) -> Self:
        """A view of the same tensors that computes as a stored network is played."""
        view = copy.copy(self)
        view._use(self.compute.in_fp32())
        return view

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
    def move_towards(self, other: "Network", tau: float | Tensor | None = None) -> None:
        """Move the fraction `tau` of the way to the other's weights, or else copy them."""
        for ours, theirs in zip(self.tensors.values(), other.tensors.values(), strict=True):
            if tau is None or not isinstance(ours, nn.Parameter):
                ours.copy_(theirs)
            else:
                ours.lerp_(theirs, tau)

    def inputs(self, stacks: Stacks) -> list[Tensor]:
        arrays = to_arrays(self.architecture, stacks)
        return [torch.from_numpy(array).to(self.compute.device) for array in arrays]

    @torch.no_grad()
    def q_values(self, stacks: Stacks, noise: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        """`forward` from and to NumPy, without a gradient."""
        device = self.compute.device
        tensors = {name: torch.from_numpy(each).to(device) for name, each in (noise or {}).items()}
        return self.forward(self.inputs(stacks), tensors).cpu().numpy()

    def statistics(self, index: int) -> tuple[Tensor | None, Tensor | float]:
        """What a branch subtracts from its frames, and what it then divides them by."""
        name, divisor = f"branch{index + 1}_input", self.architecture.branches[index].divisor
        return self.tensors.get(f"{name}.mean"), self.tensors.get(f"{name}.deviation", divisor)

    def scaled(self, index: int, frames: Tensor) -> Tensor:
        """[B, history, *frame] -> the same as floats; for a discrete leaf, one-hot."""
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

    def _use(self, compute: Compute) -> None:
        self.compute = compute
        self._has_native_output = compute.is_native and covers_output(self.architecture)
        self._native_encoders = {
            index: NativeEncoder(covered, self.tensors, compute)
            for index in range(len(self.architecture.branches))
            if compute.is_native and (covered := covered_layers(self.architecture, index))
        }

    def _for_module(self, states: States, jitters: Tensor | None) -> dict[str, Tensor]:
        """The observed states, scaled, by leaf. It also sets the module's mode."""
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters())
        if self.module.training != trains and not self.is_handed_over:
            self.module.train(trains)
        branches = self.architecture.observed_branches
        return {each.leaf: self._prepared(i, states[i], jitters) for i, each in enumerate(branches)}

    def _prepared(self, index: int, frames: Tensor, jitters: Tensor | None) -> Tensor:
        """Scaled and, if the branch reads images, jittered."""
        x, is_image = (
            self.scaled(index, frames),
            self.architecture.branches[index].kind == "picture",
        )
        return jittered(x, jitters, row_axis=2) if is_image and jitters is not None else x

    def _run_branch(
        self, index: int, x: Tensor, jitters: Tensor | None
    ) -> tuple[Tensor, Sequence[Layer]]:
        """Also the layers that the native kernels ran, which may include joint ones."""
        layers, encoder = self._branch_layers[index], self._native_encoders.get(index)
        if encoder and x.dtype == torch.uint8:
            mean, divisor = self.statistics(index)
            x = encoder(x, mean, float(divisor), jitters)
            return self._run_dense(layers[len(encoder.layers) :], x, {}), encoder.layers
        if count := len(self.architecture.branches[index].convolutions):
            x, layers = self._run_convolutions(index, layers[:count], x, jitters), layers[count:]
        else:
            x = self._prepared(index, x, jitters)
        return self._run_dense(layers, x.flatten(1), {}), ()

    def _run_convolutions(
        self, index: int, layers: Sequence[Layer], x: Tensor, jitters: Tensor | None
    ) -> Tensor:
        """[B, history, *frame] -> [B, filters, rows, columns], channels last."""
        mean, divisor = self.statistics(index)
        x = x.movedim(1, 3).flatten(3).contiguous()  # each pixel's history becomes its channels
        if not x.is_floating_point():  # floats are centred before bf16 can round them
            x = x.to(self.compute.dtype)
        if mean is not None:
            frames = self.architecture.frames_read(self.architecture.branches[index])
            x = x - mean.to(x.dtype).reshape(*mean.shape[:2], -1).repeat(1, 1, frames)
        if jitters is not None:
            x = jittered(x, jitters, row_axis=1)
        for layer in layers:
            weight, bias = self.tensors[f"{layer.name}.weight"], self.tensors[f"{layer.name}.bias"]
            stride = layer.stride
            if layer is layers[0]:
                weight = weight / divisor  # far fewer numbers than the images have
                if x.is_cuda and weight.shape[2] % stride == weight.shape[3] % stride == 0:
                    # The same sums. With as few channels as images have, cuDNN is far slower.
                    filters = _space_to_depth(weight.permute(0, 2, 3, 1), stride)
                    x, weight, stride = _space_to_depth(x, stride), filters.permute(0, 3, 1, 2), 1
            x = functional.conv2d(x.permute(0, 3, 1, 2), weight, bias, stride)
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


def atoms_of(support: Support) -> Tensor:
    """[atoms]: the returns, from the lowest up."""
    if support.spacing == "even":
        return torch.linspace(support.low, support.high, support.atoms)
    ends = math.asinh(support.low), math.asinh(support.high)
    return torch.linspace(*ends, support.atoms, dtype=torch.float64).sinh().float()


def _space_to_depth(x: Tensor, side: int) -> Tensor:
    """[N, H, W, C] -> [N, H // side, W // side, side² C]: each whole square becomes a pixel."""
    rows, columns = x.shape[1] // side, x.shape[2] // side
    squares = x[:, : rows * side, : columns * side].unflatten(2, (columns, side))
    return squares.unflatten(1, (rows, side)).transpose(2, 3).flatten(3)


def _beside_each_action(features: Tensor, actions: int) -> Tensor:
    """[B, F] -> [B, A, F + A]: the features joined with each one-hot action in turn."""
    one_hot = torch.eye(actions, dtype=features.dtype, device=features.device)
    parts = features[:, None].expand(-1, actions, -1), one_hot.expand(features.shape[0], -1, -1)
    return torch.cat(parts, dim=2)
