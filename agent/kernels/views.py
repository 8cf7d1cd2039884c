"""Arrays as a plan knows them: a place, a shape and strides, but no memory yet."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Region(NamedTuple):
    """The bytes that were set aside for one array, in one of a program's slots."""

    slot: int
    start_bytes: int
    size_bytes: int


class View:
    """Some of a region's items. The offset and the strides count items, and not bytes."""

    __slots__ = "item_bytes", "offset", "region", "shape", "strides"

    def __init__(
        self,
        region: Region,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        item_bytes: int = 4,
        offset: int = 0,
    ) -> None:
        self.region, self.shape, self.item_bytes = region, tuple(shape), item_bytes
        self.strides, self.offset = (
            dense_strides(shape) if strides is None else tuple(strides),
            offset,
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, keys: int | slice | tuple[int | slice, ...]) -> "View":
        """Index the first axes as NumPy would."""
        keys = keys if isinstance(keys, tuple) else (keys,)
        shape, strides, offset = [], [], self.offset
        for key, length, stride in zip(keys, self.shape, self.strides, strict=False):
            taken = range(length)[key]
            if isinstance(taken, range):
                shape.append(len(taken))
                strides.append(stride * taken.step)
            offset += stride * (taken.start if isinstance(taken, range) else taken)
        rest = slice(len(keys), None)
        return self._with((*shape, *self.shape[rest]), (*strides, *self.strides[rest]), offset)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(length == 1 or stride == dense for length, stride, dense in axes)

    @property
    def T(self) -> "View":
        """The view with its last two axes swapped."""
        last = len(self.shape) - 1
        return self.permute(*range(last - 1), last, last - 1)

    def permute(self, *axes: int) -> "View":
        return self._with([self.shape[i] for i in axes], [self.strides[i] for i in axes])

    def split(self, axis: int, *lengths: int) -> "View":
        """Return the view with that axis divided into several."""
        assert math.prod(lengths) == self.shape[axis]
        inner = [self.strides[axis] * each for each in dense_strides(lengths)]
        return self._replacing(axis, axis + 1, lengths, inner)

    def merge(self, first: int, stop: int | None = None) -> "View":
        """Return the view with those axes joined into one. They must lie end to end."""
        stop = stop or len(self.shape)
        lengths, strides = self.shape[first:stop], self.strides[first:stop]
        stride = next((s for n, s in zip(lengths[::-1], strides[::-1], strict=True) if n > 1), 1)
        axes = zip(lengths, strides, dense_strides(lengths), strict=True)
        assert all(length == 1 or own == stride * dense for length, own, dense in axes)
        return self._replacing(first, stop, [math.prod(lengths)], [stride])

    def windows(self, axis: int, size: int, step: int) -> "View":
        """Return the view with that axis as two: the windows, and the places within one."""
        count, stride = (self.shape[axis] - size) // step + 1, self.strides[axis]
        return self._replacing(axis, axis + 1, [count, size], [stride * step, stride])

    def repeated(self, times: int) -> "View":
        """Return the view with a new first axis, along which it stays the same."""
        return self._replacing(0, 0, [times], [0])

    def start_bytes(self) -> int:
        """Return where the view begins in its slot, once it is known to lie within its region."""
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        lowest = self.offset + sum(each for each in reaches if each < 0)
        highest = self.offset + sum(each for each in reaches if each > 0)
        if lowest < 0 or (highest + 1) * self.item_bytes > self.region.size_bytes or not self.size:
            raise IndexError(f"a kernel's view of shape {self.shape} leaves its array")
        return self.region.start_bytes + self.offset * self.item_bytes

    def _replacing(
        self, first: int, stop: int, lengths: Sequence[int], strides: Sequence[int]
    ) -> "View":
        shape = *self.shape[:first], *lengths, *self.shape[stop:]
        return self._with(shape, (*self.strides[:first], *strides, *self.strides[stop:]))

    def _with(
        self, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
    ) -> "View":
        start = self.offset if offset is None else offset
        return View(self.region, shape, strides, self.item_bytes, start)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the strides of a contiguous array."""
    return _dense_strides(tuple(shape))


@functools.lru_cache(4096)
def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def offsets(shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """Return an array of that shape with each item's distance from the first."""
    steps = (np.arange(length) * stride for length, stride in zip(shape, strides, strict=True))
    return sum(np.ix_(*steps), np.zeros((), np.int64))
