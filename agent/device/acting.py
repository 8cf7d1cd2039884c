"""Q-values for acting, with one copy to the device, one launch and one copy back."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from glueq.agent.device.graphs import CudaGraph
from glueq.agent.device.staging import Staging
from glueq.agent.networks.inputs import to_arrays
from glueq.agent.networks.network import Network
from glueq.agent.networks.stacks import Stacks


class StagedActing:
    """Stands in for `Network.q_values`. Batches are padded to a power of two: a graph for each."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._by_size: dict[int, tuple[Staging, Callable[[], Tensor]]] = {}

    def __call__(self, stacks: Stacks, noise: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        states, noise = to_arrays(self._network.architecture, stacks), noise or {}
        rows = len(states[0])
        size = 1 << (rows - 1).bit_length()
        if size not in self._by_size:
            self._by_size[size] = self._build(states, noise, size)
        staging, run = self._by_size[size]
        for index, array in enumerate(states):
            staging.arrays[str(index)][0, :rows] = array
            staging.arrays[str(index)][0, rows:] = 0
        for name, array in noise.items():
            staging.arrays[name][0] = array
        staging.upload(slice(1))
        staging.select(0)
        return run()[:rows].cpu().numpy()

    def _build(
        self, states: list[np.ndarray], noise: Mapping[str, np.ndarray], size: int
    ) -> tuple[Staging, Callable[[], Tensor]]:
        network, names = self._network, list(noise)
        padded = {str(i): np.empty((size, *x.shape[1:]), x.dtype) for i, x in enumerate(states)}
        staging = Staging({**padded, **noise}, 1, network.compute.device)
        inputs = [staging.tensors[name] for name in padded]

        @torch.no_grad()
        def forward() -> Tensor:
            return network(inputs, {name: staging.tensors[name] for name in names})

        if network.compute.cuda_graphs and not network.architecture.module:
            return staging, CudaGraph(forward, "acting", network.compute.device)
        return staging, forward
