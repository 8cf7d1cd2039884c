"""Which observations are images. The choice of preset and of network both go by this."""

from typing import NamedTuple

import numpy as np

from glueq.glue.spaces import Box, Leaf

MIN_LARGE_SIDE = 36  # the least that Nature's three convolutions can read
LONGEST_KEPT_SIDE = 100  # an image is shrunk only if both its sides are longer

_MIN_SIDE = 5


class Picture(NamedTuple):
    rows: int
    columns: int
    channels: int  # of each frame
    channels_first: bool
    brightest: float
    is_colour: bool  # three planes of small numbers are no colours: in grey they would vanish
    frames: int = 1  # stacked by the environment, along a fourth axis that comes first

    @property
    def is_large(self) -> bool:
        return max(self.rows, self.columns) >= MIN_LARGE_SIDE

    def channels_last(self, batch: np.ndarray) -> np.ndarray:
        """A view of [B, *leaf] as [B, rows, columns, frames, channels]."""
        if self.channels_first:
            shape = (len(batch), self.frames, self.channels, self.rows, self.columns)
            return batch.reshape(shape).transpose(0, 3, 4, 1, 2)
        shape = (len(batch), self.frames, self.rows, self.columns, self.channels)
        return batch.reshape(shape).transpose(0, 2, 3, 1, 4)


def as_picture(leaf: Leaf) -> Picture | None:
    """A grid of bytes or smaller integers, or of floats from 0 to 1 or to 255. It can be drawn."""
    if not isinstance(leaf, Box) or len(leaf.shape) not in (2, 3, 4):
        return None
    low, high = min(leaf.low), max(leaf.high)
    if leaf.dtype == "uint8":
        low, high = max(low, 0), min(high, 255)
    if np.dtype(leaf.dtype).kind == "f":
        if (low, high) not in ((0, 1), (0, 255)):
            return None
    elif not 0 <= low < high <= 255:
        return None

    frames = leaf.shape[0] if len(leaf.shape) == 4 else 1
    shape = leaf.shape[-3:] if len(leaf.shape) > 2 else (*leaf.shape, 1)
    square_first, square_last = shape[0] == shape[1], shape[1] == shape[2]
    channels_first = not square_first and (square_last or shape[0] < shape[2])
    rows, columns, channels = (*shape[1:], shape[0]) if channels_first else shape
    if min(rows, columns) < _MIN_SIDE:
        return None
    is_colour = channels == 3 and (high == 255 or np.dtype(leaf.dtype).kind == "f")
    return Picture(rows, columns, channels, channels_first, high, is_colour, frames)


def as_image(leaf: Leaf) -> Picture | None:
    """A picture that networks read as one. A table's cells each have a scale of their own."""
    is_table = (
        len(leaf.shape) == 2
        and min(leaf.shape) < MIN_LARGE_SIDE
        and (np.dtype(leaf.dtype).kind == "f" or max(leaf.shape) > LONGEST_KEPT_SIDE)
    )
    return None if is_table else as_picture(leaf)
