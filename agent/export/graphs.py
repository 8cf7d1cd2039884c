"""For each kind of network file, a torch module from batches of observations to named outputs."""

import abc
import math

import numpy as np
import torch
from torch import Tensor, nn

from glueq.agent.compute import Compute
from glueq.agent.export.frames import to_frames
from glueq.agent.networks import fit
from glueq.agent.networks.user_network import ModuleMaker
from glueq.agent.playing.stored import open_network
from glueq.glue.messages import Q_VALUES
from glueq.glue.spaces import Box, leaves
from glueq.storage.action_layout import ActionLayout
from glueq.storage.agent_arrays import DDPG, PPO, TABLE, TABULAR
from glueq.storage.architecture import Branch
from glueq.storage.network_file import NetworkFile

LOGITS = "logits"


def graph_of(stored: NetworkFile, maker: ModuleMaker | None) -> "Graph":
    if stored.agent == TABULAR:
        return _Table(stored).eval()
    return (_Actor if stored.agent in (PPO, DDPG) else _QValues)(stored, maker).eval()


def named(kind: str, leaf: str) -> str:
    return f"{kind}/{leaf}" if leaf else kind


class Graph(nn.Module, abc.ABC):
    """It takes a batch for each leaf, in the space's order, and gives its `output_names`."""

    def __init__(self, stored: NetworkFile) -> None:
        super().__init__()
        self.architecture = stored.architecture
        self.leaves = leaves(fit.observation_space(stored))
        self.output_names = [Q_VALUES]

    def forward(self, *batches: Tensor) -> tuple[Tensor, ...]:
        by_leaf, branches = dict(zip(self.leaves, batches, strict=True)), self.architecture.branches
        return self.from_frames({b.leaf: self.frames_of(by_leaf[b.leaf], b) for b in branches})

    @abc.abstractmethod
    def from_frames(self, frames: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """By leaf, in the branches' order: [B, the frames that its branch reads, *frame]."""

    def frames_of(self, batch: Tensor, branch: Branch) -> Tensor:
        return to_frames(self.frames_read(batch, branch), self.leaves[branch.leaf], branch)

    def frames_read(self, batch: Tensor, branch: Branch) -> Tensor:
        stack = batch[:, None] if self.architecture.history_frames == 1 else batch
        return stack if branch.stacked else stack[:, -1:]


class _Table(Graph):
    def __init__(self, stored: NetworkFile) -> None:
        super().__init__(stored)
        table = stored.weights[TABLE]
        self._observation_count = table.shape[1]
        self.rows = nn.Buffer(torch.tensor(table).flatten(0, 1))

    def from_frames(self, frames: dict[str, Tensor]) -> tuple[Tensor, ...]:
        elements = torch.cat([frames[name] for name in self.leaves], dim=2)
        counts = [
            n for leaf in self.leaves.values() if not isinstance(leaf, Box) for n in leaf.counts
        ]
        place_values = [math.prod(counts[index + 1 :]) for index in range(len(counts))]
        *earlier, current = (elements * torch.tensor(place_values)).sum(dim=2).unbind(dim=1)
        memory = torch.zeros_like(current)
        for observation in earlier:
            memory = memory * (self._observation_count + 1) + observation + 1
        return (self.rows.index_select(0, memory * self._observation_count + current),)


class _Layers(Graph):
    def __init__(self, stored: NetworkFile, maker: ModuleMaker | None) -> None:
        super().__init__(stored)
        self.network = open_network(stored, Compute(torch.device("cpu")), maker)
        self.requires_grad_(False)

    def outputs(self, frames: dict[str, Tensor]) -> Tensor:
        return self.network(list(frames.values()))


class _QValues(_Layers):
    def __init__(self, stored: NetworkFile, maker: ModuleMaker | None) -> None:
        super().__init__(stored, maker)
        self._reward_scale = stored.reward_scale

    def from_frames(self, frames: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return (self.outputs(frames) * self._reward_scale,)


class _Actor(_Layers):
    """PPO's likeliest action or DDPG's only one, as the environment takes it. No critic goes in."""

    def __init__(self, stored: NetworkFile, maker: ModuleMaker | None) -> None:
        super().__init__(stored, maker)
        actions = fit.action_space(stored)
        self._parts, self._layout = leaves(actions), ActionLayout(actions)
        self._squashes = stored.agent == DDPG
        self.output_names = [named("action", name) for name in self._parts]
        self.output_names += [LOGITS] if self._layout.logits else []

    def from_frames(self, frames: dict[str, Tensor]) -> tuple[Tensor, ...]:
        layout, outputs = self._layout, self.outputs(frames)
        logits = outputs[:, : layout.logits]
        reals = outputs[:, layout.logits : layout.logits + layout.reals]
        centre, radius, low, high = map(torch.tensor, layout.scaling())
        reals = centre + radius * (reals.tanh() if self._squashes else reals).double()
        reals = reals.maximum(low).minimum(high)

        actions, first_logit, first_real = [], 0, 0
        for leaf in self._parts.values():
            if isinstance(leaf, Box):
                part = reals[:, first_real : first_real + math.prod(leaf.shape)]
                first_real += math.prod(leaf.shape)
                part = part if np.dtype(leaf.dtype).kind == "f" else part.round()
            else:
                choices = []
                for count in leaf.counts:
                    choices.append(logits[:, first_logit : first_logit + count].argmax(dim=1))
                    first_logit += count
                part = torch.stack(choices, dim=1) + torch.tensor(leaf.firsts)
            actions.append(part.to(getattr(torch, leaf.dtype)).reshape(-1, *leaf.shape))
        return (*actions, logits) if layout.logits else tuple(actions)
