"""A user's own `torch.nn.Module` as the Q-network."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from glueq.agent.compute import Compute
from glueq.agent.networks.layouts import MAX_WEIGHTS
from glueq.agent.networks.network import Inputs, Network, Noise, QNetwork
from glueq.agent.torch_defaults import torch_defaults
from glueq.glue import user_code
from glueq.glue.errors import BadInputError
from glueq.glue.user_arguments import keywords_for
from glueq.glue.user_code import call_user
from glueq.storage.architecture import Architecture, UserModule


@dataclasses.dataclass(frozen=True)
class ModuleMaker:
    """The class or function that `--network-module` names."""

    name: str
    make: Any

    @classmethod
    def load(cls, source: Any) -> "ModuleMaker | None":
        if not source:
            return None
        with torch_defaults():  # its file may change them
            return cls(*user_code.load_callable(source, "--network-module", "agent"))

    def __call__(self, architecture: Architecture, arguments: tuple[str, ...]) -> nn.Module:
        shapes = {
            branch.leaf: (
                architecture.history_frames,
                *((branch.frame_size,) if branch.kind == "one_hot" else branch.frame_shape),
            )
            for branch in architecture.branches
        }
        given = shapes.get("", shapes), architecture.actions
        keywords = keywords_for(self.make, self.name, given, arguments, "--network-arg")
        module = call_user("agent", self.make, *given, **keywords)
        if not isinstance(module, nn.Module) or not list(module.parameters()):
            raise BadInputError(
                f"--network-module {self.name} gave {module!r:.60}, not a torch.nn.Module "
                "with parameters"
            )
        return module


def plan_with_module(
    plain: Architecture, maker: ModuleMaker, arguments: tuple[str, ...], seed: int
) -> tuple[Architecture, dict[str, np.ndarray]]:
    """`plain`'s inputs with the module in place of its layers, and the module's first weights."""
    replace = msgspec.structs.replace
    branches = [replace(b, convolutions=(), hidden=(), stacked=True) for b in plain.branches]
    bare = Architecture(tuple(branches), plain.history_frames, (), plain.actions)
    with seeded_torch(seed, torch.device("cpu")):
        tensors = maker(bare, arguments).state_dict()
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    if sum(map(math.prod, shapes.values())) > MAX_WEIGHTS:
        raise BadInputError(f"{maker.name} has more weights than the limit of {MAX_WEIGHTS:,}")
    weights = {f"module.{name}": tensor.float().numpy() for name, tensor in tensors.items()}
    return replace(bare, module=UserModule(maker.name, arguments, shapes)), weights


def build_network(
    architecture: Architecture,
    weights: Mapping[str, np.ndarray],
    compute: Compute,
    maker: ModuleMaker | None = None,
) -> Network:
    if architecture.module is None:
        return QNetwork(architecture, weights, compute)
    if maker is None:
        raise architecture.module.not_supplied()
    return UserNetwork(architecture, weights, compute, maker)


@contextlib.contextmanager
def seeded_torch(seed: int, device: torch.device) -> Iterator[None]:
    """Users' code may draw from torch's generator. It is seeded, and afterwards put back."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.default_generators[device.index or 0].manual_seed(seed)
        yield


class UserNetwork(Network):
    """The module is in training mode only in passes whose gradient is taken."""

    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, np.ndarray],
        compute: Compute,
        maker: ModuleMaker,
    ) -> None:
        super().__init__(architecture, compute)
        assert architecture.module is not None
        self._maker = maker
        with seeded_torch(0, torch.device("cpu")):
            self.module = maker(architecture, architecture.module.arguments).to(compute.device)
        own = self.module.state_dict(keep_vars=True)
        if {name: tuple(each.shape) for name, each in own.items()} != architecture.module.shapes:
            raise BadInputError(
                f"--network-module {maker.name} does not have the weights of the stored "
                f"network, which was {architecture.module.name}"
            )
        self.tensors |= {f"module.{name}": tensor for name, tensor in own.items()}
        self.set_weights(weights)

    def copy(self) -> Self:
        return type(self)(self.architecture, self.get_weights(), self.compute, self._maker)

    def forward(self, inputs: Inputs, noise: Noise | None = None) -> Tensor:
        branches = self.architecture.branches
        states = {each.leaf: self.scaled(i, inputs[i]) for i, each in enumerate(branches)}
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters())
        if self.module.training != trains and not self.is_handed_over:
            self.module.train(trains)
        with self.compute.autocast():
            q_values = call_user("agent", self.module, states.get("", states))
        expected = (inputs[0].shape[0], self.architecture.actions)
        if not isinstance(q_values, Tensor) or q_values.shape != expected:
            found = tuple(q_values.shape) if isinstance(q_values, Tensor) else type(q_values)
            raise BadInputError(
                f"--network-module {self._maker.name} gave {found}, not a tensor of shape "
                f"(batch, {expected[1]})"
            )
        return q_values.float()
