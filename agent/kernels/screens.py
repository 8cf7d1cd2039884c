"""The first convolution, which reads bytes [samples, history, rows, columns, channels]."""

import itertools
from typing import NamedTuple

from glueq.agent.kernels import operations, sizes
from glueq.agent.kernels.convolutions import Allocate, Backward, Convolution, Direct, Geometry
from glueq.agent.kernels.dense import Weight
from glueq.agent.kernels.plan import Plan
from glueq.agent.kernels.views import View

_SIDE = sizes.BLOCK_SIDE
_VOTING_ROUNDS = 3  # of three frames each


class Frames(NamedTuple):
    """A batch that stands for (frames − mean) / divisor, shifted and scaled by any jitters."""

    pixels: View
    mean: View
    divisor: View
    jitters: View | None
    takes_differences: bool  # as `agent/networks/branches.py` defines them

    def gain(self, plan: Plan, sample: int) -> View:
        return plan.floats(1) if self.jitters is None else self.jitters[sample, 2:]

    def shifted(self, plan: Plan, frames: View, sample: int, unless: View | None = None) -> View:
        """Return [frames, rows, columns, channels] as that sample's jitter moves them.

        If the flag `unless` is set when the program runs, the result is left unwritten.
        """
        if self.jitters is None:
            return frames
        assert frames[0].is_contiguous and self.jitters[sample].is_contiguous
        moved, size = plan.scratch(*frames.shape, item_bytes=frames.item_bytes), frames.item_bytes
        shape = len(frames), frames.strides[0] * size, *frames.shape[1:3], frames.shape[3] * size
        plan.emit("shift", moved, frames, *shape, self.jitters[sample], unless or plan.zeros(1))
        return moved


class FirstLayer:
    """Either kind takes a range of the batch's samples in the place of feature maps."""

    frames: Frames


class Unpacking(FirstLayer, Direct):
    """Any convolution of frames, which are turned into floats as they are needed."""

    def read(self, samples: range, allocate: Allocate) -> tuple[View, Backward]:
        plan, frames = self.plan, self.frames
        floats = allocate(len(samples), *frames.pixels.shape[1:])
        for index, sample in enumerate(samples):
            with plan.temporaries():
                pixels = frames.shifted(plan, frames.pixels[sample], sample)
                mean = frames.shifted(plan, frames.mean.repeated(1), sample)
                assert pixels[0].is_contiguous and mean.is_contiguous
                counts = len(pixels), pixels.strides[0], mean.size
                scaling = mean, frames.gain(plan, sample), frames.divisor
                plan.emit("centre", floats[index], pixels, *counts, *scaling)
            if frames.takes_differences:
                plan.emit("take_differences", floats[index], len(pixels), mean.size)
        return self.forward(floats.permute(0, 2, 3, 1, 4), allocate)


class Changes(NamedTuple):
    """For each frame of a stack, the blocks that differ from a background."""

    values: View
    places: View
    counts: View


class Background(NamedTuple):
    """One frame's worth of floats, and the bytes that may equal them."""

    floats: View
    rounded: View
    is_exact: View


class Sparse(FirstLayer, Convolution):
    """A convolution of grey screens with a stride of 4, which visits only the blocks that changed.

    It uses conv(x − mean) = conv(x − background) + conv(background − mean). The background is voted
    from the batch itself, so it follows a game from level to level, and a poor one costs only
    time. Jittered frames have the mean as theirs, since only that leaves zeros wherever it moves.
    """

    @staticmethod
    def suits(geometry: Geometry, frames: View) -> bool:
        kernel, stride, padding, _ = geometry
        return stride == _SIDE and not kernel % stride and not padding and frames.shape[4] == 1

    def __init__(self, plan: Plan, geometry: Geometry, weight: Weight, bias: Weight) -> None:
        super().__init__(plan, geometry, weight, bias)
        self._taps = geometry.kernel // _SIDE

    def arranged(self, weight: View) -> View:
        """[history, tap rows, a block's rows, its columns, tap columns, filters], taps reversed."""
        blocks = weight.split(3, self._taps, _SIDE).split(2, self._taps, _SIDE)
        return blocks[:, :, ::-1, :, ::-1].permute(1, 2, 3, 5, 4, 0)

    def prepare(self) -> None:
        super().prepare()
        plan, frames = self.plan, self.frames
        self._shape = (*map(self.geometry.side, frames.pixels.shape[2:4]), self.filters)
        self._base = self._room(plan.shared)
        pixels = self._base.merge(0, 2)
        operations.combine(plan, sizes.COPY, pixels, self.bias.values.repeated(len(pixels)))
        self._background = mean = self._with_bytes(frames.mean)
        if frames.jitters is None:
            voted = self._vote()
            self._background = self._with_bytes(plan.shared(*voted.shape), voted)
            stack = voted.repeated(frames.pixels.shape[1])
            self._base_changes = self._find(stack, mean, plan.floats(1), plan.kept)
            self._convolve(self._base_changes, self._base, self.packed)

    def read(self, samples: range, allocate: Allocate) -> tuple[View, Backward]:
        plan, frames = self.plan, self.frames
        y, changes = allocate(len(samples), *self._shape), []
        for index, sample in enumerate(samples):
            with plan.temporaries():
                floats, rounded, is_exact = self._background
                floats = frames.shifted(plan, floats.repeated(1), sample, unless=is_exact)[0]
                rounded = frames.shifted(plan, rounded.repeated(1), sample)[0]
                stack = frames.shifted(plan, frames.pixels[sample], sample)
                background = Background(floats, rounded, is_exact)
                changes.append(self._find(stack, background, frames.gain(plan, sample), allocate))
                room = self._room(plan.scratch)
                operations.clear(plan, room)
                self._convolve(changes[-1], room, self.packed)
                parts = self._inside(room), self._inside(self._base)
                operations.combine(plan, sizes.ADD, y[index], *parts)
        return y, lambda of_y, to_input: self._backward(changes, of_y)

    def forward(self, x: View, allocate: Allocate) -> tuple[View, Backward]:
        raise TypeError("it reads only frames")

    def prepare_backward(self, shards: int, to_input: bool) -> None:
        super().prepare_backward(shards, to_input)
        self._of_bases = self.plan.shared(shards, *self._shape)

    def begin_shard(self, shard: int) -> None:
        super().begin_shard(shard)
        self._of_base, self._of_room = self._of_bases[shard], self._room(self.plan.scratch)
        operations.clear(self.plan, self._of_base)
        operations.clear(self.plan, self._of_room)

    def finish(self) -> None:
        """The base is part of every sample's output, so its gradient is the sum of theirs."""
        total, room = self.plan.scratch(*self._shape), self._room(self.plan.scratch)
        operations.sum_rows(self.plan, total, self._of_bases)
        self.add_bias_gradient(total.repeated(1))
        if self.frames.jitters is None:
            operations.clear(self.plan, room)
            operations.combine(self.plan, sizes.COPY, self._inside(room), total)
            self._convolve(self._base_changes, room, self.of_weight, is_backward=True)
        super().finish()

    def _backward(self, changes: list[Changes], of_y: View) -> None:
        operations.add(self.plan, self._of_base.repeated(len(of_y)), of_y)
        for index, each in enumerate(changes):
            operations.combine(self.plan, sizes.COPY, self._inside(self._of_room), of_y[index])
            self._convolve(each, self._of_room, self.of_weight, is_backward=True)

    def _room(self, allocate: Allocate) -> View:
        """Return one map with a border, for the shares of blocks that fall outside it."""
        rows, columns = (side + 2 * (self._taps - 1) for side in self._shape[:2])
        return allocate(rows, columns, self.filters)

    def _inside(self, room: View) -> View:
        border, (rows, columns, _) = self._taps - 1, self._shape
        return room[border : border + rows, border : border + columns]

    def _with_bytes(self, floats: View, pixels: View | None = None) -> Background:
        """Given `pixels`, the floats are first written from them."""
        plan, one = self.plan, self.plan.floats(1)
        assert floats.is_contiguous
        if pixels is not None:
            plan.emit(
                "centre", floats, pixels, 1, 0, floats.size, plan.zeros(floats.size), one, one
            )
        rounded, is_exact = plan.shared(*floats.shape, item_bytes=1), plan.shared(1)
        plan.emit("round_to_bytes", rounded, floats, floats.size, is_exact)
        return Background(floats, rounded, is_exact)

    def _vote(self) -> View:
        pixels = self.frames.pixels
        places = itertools.cycle(itertools.product(range(pixels.shape[1]), range(len(pixels))))
        ballots = [pixels[s, age] for age, s in itertools.islice(places, 3**_VOTING_ROUNDS)]
        assert ballots[0].is_contiguous
        while len(ballots) > 1:
            winner = self.plan.scratch(*ballots[0].shape, item_bytes=1)
            self.plan.emit("majority", winner, *ballots[:3], winner.size)
            ballots = [*ballots[3:], winner]
        return ballots[0]

    def _find(self, stack: View, background: Background, gain: View, allocate: Allocate) -> Changes:
        room = self._base.windows(1, self._taps, 1).windows(0, self._taps, 1)
        corners = room.permute(0, 2, 1, 3, 4)  # of the outputs that each block lies under
        history, (rows, columns) = len(stack), corners.shape[:2]
        assert stack[0].is_contiguous and stack.shape[1:] == background.floats.shape
        assert rows * _SIDE <= stack.shape[1] and columns * _SIDE <= stack.shape[2]
        blocks = history, rows * columns
        changes = Changes(allocate(*blocks, _SIDE**2), allocate(*blocks), allocate(history))
        frames = stack, history, stack.strides[0], stack.shape[2], rows, columns
        scaling = gain, self.frames.divisor, self.frames.takes_differences
        places = self.plan.table(corners, 0, 2)
        self.plan.emit("find_changes", *changes, *frames, places, *background, *scaling)
        return changes

    def _convolve(
        self, changes: Changes, room: View, weights: View, is_backward: bool = False
    ) -> None:
        plan, values = self.plan, changes.values
        assert room.shape == self._base.shape and room.is_contiguous and weights.is_contiguous
        by_pixel = weights[0, 0].merge(2).merge(0, 2)
        assert len(weights) == len(values)
        blocks = len(values), values.shape[1], plan.table(values, 1, 2), plan.table(values, 2)
        layer = self._taps, weights, plan.table(by_pixel, 0, 1), by_pixel.shape[1]
        plan.emit("convolve_changes", *changes, *blocks, room, room.strides[0], *layer, is_backward)
        plan.multiplications += values.size * self._taps * by_pixel.shape[1] // 4  # a usual share
