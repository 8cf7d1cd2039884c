"""Convolutions of feature maps [samples, rows, columns, channels], direct or by Winograd."""

import abc
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from glueq.agent.kernels import operations, sizes
from glueq.agent.kernels.dense import Weight
from glueq.agent.kernels.plan import Plan, spaced
from glueq.agent.kernels.views import View

Allocate: TypeAlias = Callable[..., View]
Backward: TypeAlias = Callable[[View, bool], View | None]
"""Plans a step's backward pass. From its output's gradient, it gives its input's if it is asked."""

_TILES_AT_ONCE = 48  # whose points stay in the second-level cache


class Geometry(NamedTuple):
    """How a convolution reads its input. With `rectifies`, that first passes through a ReLU."""

    kernel: int
    stride: int
    padding: int
    rectifies: bool

    def side(self, input_side: int) -> int:
        return (input_side + 2 * self.padding - self.kernel) // self.stride + 1


class Convolution(abc.ABC):
    """The weights in the layout that a method multiplies by, and the sums of their gradient.

    Each shard of a batch adds up its own gradient. `finish` adds the shards' in their order.
    """

    def __init__(self, plan: Plan, geometry: Geometry, weight: Weight, bias: Weight) -> None:
        self.plan, self.geometry, self.weight, self.bias = plan, geometry, weight, bias
        self.filters, self.channels = weight.values.shape[:2]
        self.is_trained = weight.gradient is not None or bias.gradient is not None

    @abc.abstractmethod
    def arranged(self, weight: View) -> View:
        """Return [filters, channels, rows, columns] with its axes in the method's order."""

    @abc.abstractmethod
    def forward(self, x: View, allocate: Allocate) -> tuple[View, Backward]: ...

    def prepare(self) -> None:
        """Lay out the weights for the forward pass."""
        self.packed = self.pack(self.arranged(self.weight.values))

    def prepare_backward(self, shards: int, to_input: bool) -> None:
        self._of_weights = self.plan.shared(shards, *self.arranged(self.weight.values).shape)
        self._of_biases = self.plan.shared(shards, self.filters)

    def begin_shard(self, shard: int) -> None:
        self.of_weight, self._of_bias = self._of_weights[shard], self._of_biases[shard]
        operations.clear(self.plan, self.of_weight.merge(0))
        operations.clear(self.plan, self._of_bias)

    def end_shard(self) -> None:  # noqa: B027
        """Leave the shard's gradient in `of_weight`, if it is not there yet."""

    def finish(self) -> None:
        plan = self.plan
        if self.weight.gradient is not None:
            total = plan.scratch(*self.of_weight.shape)
            operations.sum_rows(plan, total, self._of_weights)
            operations.rearrange(plan, self.arranged(self.weight.gradient), total)
        if self.bias.gradient is not None:
            operations.sum_rows(plan, self.bias.gradient, self._of_biases)

    def pack(self, source: View) -> View:
        packed = self.plan.shared(*source.shape)
        operations.rearrange(self.plan, packed, source)
        return packed

    def add_bias_gradient(self, of_y: View) -> None:
        """Whole rows of pixels are added first, since each sum of one pixel waits for the last."""
        with self.plan.temporaries():
            row = self.plan.scratch(*of_y.shape[2:])
            operations.sum_rows(self.plan, row, of_y.merge(0, 2))
            operations.add(self.plan, self._of_bias.repeated(len(row)), row)

    def output_for(self, x: View, allocate: Allocate) -> View:
        return allocate(len(x), *map(self.geometry.side, x.shape[1:3]), self.filters)

    def through_relu(self, of_x: View, x: View) -> View:
        if self.geometry.rectifies:
            operations.combine(self.plan, sizes.RELU_GRADIENT, of_x, of_x, x)
        return of_x


class Direct(Convolution):
    """Any convolution, as one product over tables of offsets. The channels may be several axes."""

    def arranged(self, weight: View) -> View:
        return weight.permute(2, 3, 1, 0)

    def prepare_backward(self, shards: int, to_input: bool) -> None:
        super().prepare_backward(shards, to_input)
        if to_input:
            self._by_filter = self.pack(self.weight.values.permute(2, 0, 3, 1)).merge(2)

    def forward(self, x: View, allocate: Allocate) -> tuple[View, Backward]:
        plan, y = self.plan, self.output_for(x, allocate)
        with plan.temporaries():
            pixels = y.merge(0, 3)
            operations.combine(plan, sizes.COPY, pixels, self.bias.values.repeated(len(pixels)))
            weights = self.packed.split(2, *x.shape[3:]).repeated(1)
            operations.product(plan, y.repeated(1), self._patches(x), weights, True, row_axes=3)
        return y, lambda of_y, to_input: self._backward(x, of_y, to_input)

    def _backward(self, x: View, of_y: View, to_input: bool) -> View | None:
        plan, (kernel, stride, padding, _) = self.plan, self.geometry
        if self.is_trained:
            self.add_bias_gradient(of_y)
            with plan.temporaries():
                patches, of_weight = self._patches(x), self.of_weight.split(2, *x.shape[3:])
                turned = patches.permute(0, *range(4, len(patches.shape)), 1, 2, 3)
                for sample in range(len(x)):  # with rows as the first axis, each stays in the cache
                    rows = turned[(0, *[slice(None)] * (len(x.shape) - 1), sample)]
                    rows = rows.permute(len(x.shape) - 1, *range(len(x.shape) - 1), len(x.shape))
                    sums = of_weight.repeated(len(rows))
                    operations.product(plan, sums, rows, of_y[sample], True, len(x.shape) - 1)
        if not to_input:
            return None
        of_x = plan.scratch(*x.shape)
        with plan.temporaries():
            padded = self._room_for(x) if padding else of_x
            operations.clear(plan, padded)
            windows = padded.windows(2, kernel, stride).windows(1, kernel, stride)
            by_kernel_row = windows.permute(2, 0, 1, 3, 4, 5).merge(4)
            operations.product(plan, by_kernel_row, of_y.repeated(kernel), self._by_filter, True, 3)
            for sample in range(len(x) if padding else 0):
                inside = padded[sample, padding:-padding, padding:-padding]
                operations.combine(plan, sizes.COPY, of_x[sample], inside)
        return self.through_relu(of_x, x)

    def _patches(self, x: View) -> View:
        """Return [1, samples, rows, columns, kernel rows, kernel columns, *channels]."""
        kernel, stride, padding, rectifies = self.geometry
        if padding or rectifies:
            x = self._padded(x, sizes.RELU if rectifies else sizes.COPY)
        windows = x.windows(2, kernel, stride).windows(1, kernel, stride)
        return windows.permute(0, 1, 3, 2, *range(4, len(windows.shape))).repeated(1)

    def _padded(self, x: View, function: int) -> View:
        padded, padding = self._room_for(x), self.geometry.padding
        inside = padded[:, padding : padding + x.shape[1], padding : padding + x.shape[2]]
        if len(x.shape) == 4:
            operations.clear(self.plan, padded)
            planes = [(inside[sample], x[sample]) for sample in range(len(x))]
        else:
            operations.clear(self.plan, padded.permute(0, 3, 1, 2, 4))
            every = slice(None)
            keys = [(s, every, every, age) for s in range(len(x)) for age in range(x.shape[3])]
            planes = [(inside[key], x[key]) for key in keys]
        for to, source in planes:
            operations.combine(self.plan, function, to, source)
        return padded

    def _room_for(self, x: View) -> View:
        """Return padded maps with x's layout. Frames lie one after another, each by pixels."""
        rows, columns = (side + 2 * self.geometry.padding for side in x.shape[1:3])
        if len(x.shape) == 4:
            return self.plan.scratch(len(x), rows, columns, x.shape[3])
        frames = self.plan.scratch(len(x), x.shape[3], rows, columns, x.shape[4])
        return frames.permute(0, 2, 3, 1, 4)


class Winograd(Convolution):
    """A kernel of two or three strides, on whole vectors of channels and of filters.

    A square of stride × stride pixels counts as one cell, with all their channels.
    """

    @staticmethod
    def suits(geometry: Geometry, weight: View, lanes: int) -> bool:
        taps = geometry.kernel / geometry.stride
        return taps in sizes.WINOGRAD_INPUTS and not any(n % lanes for n in weight.shape[:2])

    def __init__(self, plan: Plan, geometry: Geometry, weight: Weight, bias: Weight) -> None:
        super().__init__(plan, geometry, weight, bias)
        self._taps = taps = geometry.kernel // geometry.stride
        self._tile_side, self._points_side = sizes.WINOGRAD_OUTPUTS[taps].shape
        self._points, self._depth = self._points_side**2, geometry.stride**2 * self.channels
        matrix = sizes.WINOGRAD_WEIGHTS[taps].astype(np.float32)
        self._to_points = plan.constant(("points", taps), lambda: np.kron(matrix, matrix))

    def arranged(self, weight: View) -> View:
        """[tap rows, tap columns, a cell's rows, a cell's columns, channels, filters]"""
        cells = self._taps, self.geometry.stride
        return weight.split(3, *cells).split(2, *cells).permute(2, 4, 3, 5, 1, 0)

    def prepare(self) -> None:
        points = self._transformed(self.arranged(self.weight.values))
        self.packed = points.split(1, self._depth, self.filters)

    def prepare_backward(self, shards: int, to_input: bool) -> None:
        super().prepare_backward(shards, to_input)
        if to_input:
            points = self._transformed(self.arranged(self.weight.values).permute(0, 1, 5, 2, 3, 4))
            self._by_filter = points.split(1, self.filters, self._depth)

    def begin_shard(self, shard: int) -> None:
        super().begin_shard(shard)
        self._of_points = spaced(self.plan.scratch, self._points, self._depth, self.filters)
        self._has_sums = False

    def end_shard(self) -> None:
        to, points = self.of_weight.merge(2).merge(0, 2), self._of_points.merge(1)
        operations.matrix_product(self.plan, to, self._to_points.T, points)

    def forward(self, x: View, allocate: Allocate) -> tuple[View, Backward]:
        plan, y = self.plan, self.output_for(x, allocate)
        for tiles, count in self._runs(y):
            with plan.temporaries():
                inputs = self._read_inputs(x, y, tiles, count)
                outputs = spaced(plan.scratch, self._points, count, self.filters)
                operations.product(plan, outputs, inputs, self.packed)
                places = self._output_places(y)[tiles]
                self._transform("write_outputs", outputs, y, places, self.bias.values)
        return y, lambda of_y, to_input: self._backward(x, of_y, to_input)

    def _backward(self, x: View, of_y: View, to_input: bool) -> View | None:
        plan, of_x = self.plan, self.plan.scratch(*x.shape)
        if to_input:
            operations.clear(plan, of_x)
        if self.is_trained:
            self.add_bias_gradient(of_y)
        for tiles, count in self._runs(of_y):
            with plan.temporaries():
                of_outputs = spaced(plan.scratch, self._points, count, self.filters)
                places, no_floor = self._output_places(of_y)[tiles], plan.floats(-np.inf)
                self._transform("read_output_gradients", of_outputs, of_y, places, no_floor)
                with plan.temporaries():
                    if self.is_trained:
                        inputs = self._read_inputs(x, of_y, tiles, count).T
                        operations.product(
                            plan, self._of_points, inputs, of_outputs, self._has_sums
                        )
                        self._has_sums = True
                if to_input:
                    of_inputs = spaced(plan.scratch, self._points, count, self._depth)
                    operations.product(plan, of_inputs, of_outputs, self._by_filter)
                    places, zeros = self._input_places(of_x, of_y)[tiles], plan.zeros(self.channels)
                    self._transform("add_input_gradients", of_inputs, of_x, places, zeros)
        return self.through_relu(of_x, x) if to_input else None

    def _transformed(self, weights: View) -> View:
        """[tap rows, tap columns, ...] -> [points, the rest]"""
        plan = self.plan
        points = spaced(plan.shared, self._points, self._depth * self.filters)
        with plan.temporaries():
            taps = plan.scratch(*weights.shape)
            operations.rearrange(plan, taps, weights)
            operations.matrix_product(plan, points, self._to_points, taps.merge(2).merge(0, 2))
        return points

    def _runs(self, y: View) -> list[tuple[slice, int]]:
        """Return the runs of tiles that are worked on at once, and each one's length."""
        tiles = len(y) * int(np.prod([-(-side // self._tile_side) for side in y.shape[1:3]]))
        firsts = range(0, tiles, _TILES_AT_ONCE)
        return [(slice(i, i + _TILES_AT_ONCE), min(tiles - i, _TILES_AT_ONCE)) for i in firsts]

    def _read_inputs(self, x: View, y: View, tiles: slice, count: int) -> View:
        inputs = spaced(self.plan.scratch, self._points, count, self._depth)
        floor = self.plan.floats(0 if self.geometry.rectifies else -np.inf)
        self._transform("read_inputs", inputs, x, self._input_places(x, y)[tiles], floor)
        return inputs

    def _transform(self, name: str, points: View, maps: View, places: View, last: View) -> None:
        plan, channels = self.plan, maps.shape[3]
        pixels = len(places) * places.shape[1]
        assert points[0].is_contiguous and points[0].size == pixels * channels
        assert maps.strides[3] == 1 and len(points) == self._points
        is_read = name.startswith("read")
        assert len(last) == (1 if is_read else channels)
        spare = plan.zeros(channels) if is_read else plan.scratch(channels)
        arguments = points, points.strides[0], maps, places, pixels, channels, spare, last
        plan.emit(f"{name}_{self._taps}", *arguments)

    def _input_places(self, x: View, y: View) -> View:
        return self._places(x, y, self._points_side, self.geometry.stride, self.geometry.padding)

    def _output_places(self, y: View) -> View:
        return self._places(y, y, self._tile_side, 1, 0)

    def _places(self, maps: View, y: View, side: int, stride: int, padding: int) -> View:
        """Return [tiles, the pixels of a cell, the side × side cells of a tile]."""
        starts = [np.arange(0, length, self._tile_side) for length in y.shape[1:3]]

        def pick(pixels: np.ndarray) -> np.ndarray:
            ranges = map(np.arange, (stride, stride, side, side))
            top, left, down, right, i, j = np.ix_(*starts, *ranges)
            row, column = (top + i) * stride + down - padding, (left + j) * stride + right - padding
            bordered = np.pad(pixels, ((0, 0), (0, 1), (0, 1)), constant_values=-1)
            rows, columns = pixels.shape[1:]
            picked = bordered[:, row.clip(-1, rows), column.clip(-1, columns)]
            return picked.reshape(-1, stride**2, side**2)

        return self.plan.places(maps, (y.shape, self._tile_side, side, stride, padding), pick)
