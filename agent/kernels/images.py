"""The layers on feature maps. A task takes a few samples through all of them while they are cached.

The groups, the shards and the order of every sum depend on the shapes alone. So any number of
threads gives the same bits.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from glueq.agent.kernels import operations, sizes
from glueq.agent.kernels.convolutions import (
    Allocate,
    Backward,
    Convolution,
    Direct,
    Geometry,
    Winograd,
)
from glueq.agent.kernels.dense import Weight
from glueq.agent.kernels.plan import Plan
from glueq.agent.kernels.screens import Frames, Sparse, Unpacking
from glueq.agent.kernels.views import View
from glueq.storage import architecture as specs

Step: TypeAlias = Callable[[View, Allocate], tuple[View, Backward]]
"""Plans one group's forward pass through a part of a layer."""

_MOST_GROUP_SAMPLES = 4
_GROUP_FLOATS = 2**16  # in the first layer's output, beyond which a group overflows the cache
_MOST_SHARDS = 8
_POOL = Geometry(kernel=3, stride=2, padding=1, rectifies=False)


class ImageLayers:
    """The forward pass is planned as it is made. x is frames, or maps with their channels last.

    A ReLU is left to whatever reads its output. Without `keeps`, there can be no backward pass.
    """

    def __init__(
        self,
        plan: Plan,
        layers: Sequence[tuple[specs.ImageSpec, list[Weight]]],
        x: Frames | View,
        features: View,
        keeps: bool,
    ) -> None:
        self._plan, self._x, self._rectifies = plan, x, False
        self._convolutions: list[Convolution] = []
        self._steps: list[tuple[Step, int]] = []  # each with the convolutions before it
        for spec, weights in layers:
            self._add_layer(spec, iter(weights))
        with plan.stage():
            for each in self._convolutions:
                with plan.task():
                    each.prepare()
        self._groups: list[tuple[range, View, list[Backward]]] = []
        with plan.stage():
            size = min(max(_GROUP_FLOATS // self._first_floats(), 1), _MOST_GROUP_SAMPLES)
            for first in range(0, len(features), size):
                samples = range(len(features))[first : first + size]
                with plan.task():
                    self._forward(samples, features, plan.kept if keeps else plan.scratch)

    def backward(self, of_features: View, of_x: View | None) -> None:
        # A shard's own sums cost half of what a small group does, so it takes two groups or more.
        plan, shards = self._plan, min(max(len(self._groups) // 2, 1), _MOST_SHARDS)
        trained = [each for each in self._convolutions if each.is_trained]
        # A step's input needs a gradient only if more than this many convolutions come before it.
        frozen = -1 if of_x is not None else self._convolutions.index(trained[0])
        with plan.stage():
            for number, each in enumerate(self._convolutions):
                with plan.task():
                    each.prepare_backward(shards, to_input=number > frozen)
        with plan.stage():
            for shard, numbers in enumerate(np.array_split(range(len(self._groups)), shards)):
                with plan.task():
                    for each in trained:
                        each.begin_shard(shard)
                    for number in numbers:
                        with plan.temporaries():
                            self._backward(number, of_features, of_x, frozen)
                    for each in trained:
                        each.end_shard()
        with plan.stage():
            for each in trained:
                with plan.task():
                    each.finish()

    def _first_floats(self) -> int:
        first, x = self._convolutions[0], self._x
        rows, columns = (x.pixels if isinstance(x, Frames) else x).shape[-3:-1]
        return first.geometry.side(rows) * first.geometry.side(columns) * first.filters

    def _forward(self, samples: range, features: View, allocate: Allocate) -> None:
        plan, first, steps = self._plan, self._convolutions[0], [step for step, _ in self._steps]
        if isinstance(first, Sparse | Unpacking):
            maps, backward = first.read(samples, allocate)
        else:
            assert isinstance(self._x, View)
            maps, backward = steps[0](self._x[samples.start : samples.stop], allocate)
        backwards = [backward]
        for step in steps[1:]:
            maps, backward = step(maps, allocate)
            backwards.append(backward)
        for index, sample in enumerate(samples):
            operations.transpose(plan, _by_channel(features[sample], maps), maps[index].merge(0, 2))
        if self._rectifies:
            own = features[samples.start : samples.stop]
            operations.combine(plan, sizes.RELU, own, own)
        self._groups.append((samples, maps, backwards))

    def _backward(self, group: int, of_features: View, of_x: View | None, frozen: int) -> None:
        plan, (samples, maps, backwards) = self._plan, self._groups[group]
        gradient = plan.scratch(*maps.shape)
        for index, sample in enumerate(samples):
            by_channel = _by_channel(of_features[sample], maps)
            operations.transpose(plan, gradient[index].merge(0, 2), by_channel)
        if self._rectifies:
            operations.combine(plan, sizes.RELU_GRADIENT, gradient, gradient, maps)
        for backward, (_, before) in zip(backwards[::-1], self._steps[::-1], strict=True):
            if (earlier := backward(gradient, before > frozen)) is None:
                return
            gradient = earlier
        assert of_x is not None
        operations.combine(plan, sizes.COPY, of_x[samples.start : samples.stop], gradient)

    def _add_layer(self, spec: specs.ImageSpec, weights: Iterator[Weight]) -> None:
        def add(step: Step, before: int) -> None:
            self._steps.append((step, before))

        plan, count = self._plan, len(self._convolutions)
        if isinstance(spec, specs.Convolution):
            geometry = Geometry(spec.kernel, spec.stride, spec.padding, self._rectifies)
            add(self._convolution(geometry, weights).forward, count)
            if spec.pools:
                add(functools.partial(_pooled, plan), count + 1)
            if spec.layer_norm:
                add(functools.partial(_normalised, plan), count + 1)
            self._rectifies = True
            return
        add(self._convolution(Geometry(3, 1, 1, self._rectifies), weights).forward, count)
        add(functools.partial(_pooled, plan), count + 1)
        for before in (count + 1, count + 3):
            first, second = (self._convolution(Geometry(3, 1, 1, True), weights) for _ in range(2))
            add(functools.partial(_residual, plan, first, second), before)
        self._rectifies = spec.activation == "relu"

    def _convolution(self, geometry: Geometry, weights: Iterator[Weight]) -> Convolution:
        """Return one by the fastest method that suits it, with the next two weights."""
        plan, weight, bias = self._plan, next(weights), next(weights)
        made: Convolution
        if isinstance(self._x, Frames) and not self._convolutions:
            kind = Sparse if Sparse.suits(geometry, self._x.pixels) else Unpacking
            made = first = kind(plan, geometry, weight, bias)
            first.frames = self._x
        elif Winograd.suits(geometry, weight.values, plan.lanes):
            made = Winograd(plan, geometry, weight, bias)
        else:
            made = Direct(plan, geometry, weight, bias)
        self._convolutions.append(made)
        return made


def _by_channel(features: View, maps: View) -> View:
    """Return one sample's features as [channels, pixels], which is how torch flattens maps."""
    return features.split(0, maps.shape[3], maps.shape[1] * maps.shape[2])


def _normalised(plan: Plan, x: View, allocate: Allocate) -> tuple[View, Backward]:
    scales = allocate(len(x))
    operations.normalise(plan, x.merge(1), scales)

    def backward(gradient: View, to_input: bool) -> View:
        operations.normalise_gradient(plan, gradient.merge(1), x.merge(1), scales)
        return gradient

    return x, backward


def _pooled(plan: Plan, x: View, allocate: Allocate) -> tuple[View, Backward]:
    """A window that overhangs the edge has the edge's pixels twice, which changes no maximum."""
    shape = len(x), *map(_POOL.side, x.shape[1:3]), x.shape[3]
    y, winners = allocate(*shape), allocate(*shape)

    def pick(pixels: np.ndarray) -> np.ndarray:
        padded = np.pad(pixels, ((0, 0), (_POOL.padding,) * 2, (_POOL.padding,) * 2), "edge")
        windows = np.lib.stride_tricks.sliding_window_view(padded, (_POOL.kernel,) * 2, (1, 2))
        return windows[:, :: _POOL.stride, :: _POOL.stride].reshape(-1, _POOL.kernel**2)

    def emit(kernel: str, small: View, large: View) -> None:
        windows = plan.places(large, "pool", pick)
        assert small.is_contiguous and small.shape == shape and large.is_contiguous
        assert len(windows) * shape[3] == small.size
        plan.emit(kernel, small, winners, large, windows, *windows.shape, shape[3])

    def backward(gradient: View, to_input: bool) -> View:
        of_x = plan.scratch(*x.shape)
        operations.clear(plan, of_x)
        emit("pool_gradient", gradient, of_x)
        return of_x

    emit("pool", y, x)
    return y, backward


def _residual(
    plan: Plan, first: Convolution, second: Convolution, x: View, allocate: Allocate
) -> tuple[View, Backward]:
    inner, first_backward = first.forward(x, allocate)
    y, second_backward = second.forward(inner, allocate)
    operations.add(plan, y, x)

    def backward(gradient: View, to_input: bool) -> View | None:
        with plan.temporaries():
            of_inner = second_backward(gradient, to_input or first.is_trained)
            of_x = None if of_inner is None else first_backward(of_inner, to_input)
            if of_x is None:
                return None
            operations.add(plan, gradient, of_x)
        return gradient

    return y, backward
