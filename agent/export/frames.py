"""`FrameMaker`'s work in torch's operations, so that it can go into a graph.

A pixel that is one level off can move a Q-value by far more than rounding does. So pictures are
made grey and resized in whole numbers, with the same steps and roundings as OpenCV's.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from glueq.glue.pictures import as_picture
from glueq.glue.spaces import Box, Leaf
from glueq.glue.wrapper_state import WrapperState
from glueq.storage.architecture import Branch

_GREY_WEIGHTS, _GREY_UNIT = (9798, 19235, 3735), 2**15
_FLOAT_GREY_WEIGHTS = 0.299, 0.587, 0.114
_RESIZE_UNIT = 2**11


class Normalise(nn.Module):
    """`NormalizeObservation`, with its statistics frozen."""

    def __init__(self, state: WrapperState) -> None:
        super().__init__()
        self.mean, self.deviation = (nn.Buffer(torch.tensor(x)) for x in state.mean_and_deviation())

    def forward(self, batch: Tensor) -> Tensor:
        return ((batch.double() - self.mean) / self.deviation).float()


class Normalised(nn.Module):
    """A graph behind its `NormalizeObservation` wrapper."""

    def __init__(self, graph: nn.Module, state: WrapperState) -> None:
        super().__init__()
        self.normalise = Normalise(state)
        self.inner = graph  # the exporter keeps the name `graph` for itself

    def forward(self, *batches: Tensor) -> tuple[Tensor, ...]:
        return self.inner(self.normalise(batches[0]))


def to_frames(stack: Tensor, leaf: Leaf, branch: Branch) -> Tensor:
    """[B, history, *leaf] -> [B, history, *frame]: reals, or for a discrete leaf indices."""
    shape = (*stack.shape[:2], *branch.frame_shape)
    if not isinstance(leaf, Box):
        return stack.reshape(shape) - torch.tensor(leaf.firsts)
    picture = as_picture(leaf)
    if branch.kind == "vector" or picture is None:
        return (stack.double() if branch.dtype else stack.float()).reshape(shape)

    if stack.is_floating_point() and not branch.dtype:
        stack = (stack.clamp(0.0, float(picture.brightest)) * (255 / picture.brightest)).round()
    rows, columns, channels = picture[:3]
    if picture.channels_first:
        pixels = stack.float().reshape(*shape[:2], -1, channels, rows, columns)
        pixels = pixels.permute(0, 1, 4, 5, 2, 3)
    else:
        pixels = stack.float().reshape(*shape[:2], -1, rows, columns, channels)
        pixels = pixels.permute(0, 1, 3, 4, 2, 5)
    if math.prod(branch.frame_shape[2:]) < picture.frames * channels:
        if branch.dtype:
            pixels = (pixels * torch.tensor(_FLOAT_GREY_WEIGHTS)).sum(5)
        else:
            weighted = (pixels * torch.tensor(_GREY_WEIGHTS, dtype=torch.float32)).sum(5)
            pixels = (weighted / _GREY_UNIT + 0.5).floor()
    pixels = pixels.flatten(4)
    if branch.block:
        pixels = _shrunk(pixels, branch, branch.block)
    elif picture[:2] != branch.frame_shape[:2]:
        pixels = _resized(pixels, *branch.frame_shape[:2])
    return pixels.reshape(shape)


def _shrunk(pixels: Tensor, branch: Branch, block: tuple[int, int]) -> Tensor:
    """`frames.padded` and `frames.shrink`, on [B, history, rows, columns, channels]."""
    for axis, kept, length in zip((2, 3), branch.frame_shape, block, strict=False):
        if (side := pixels.shape[axis]) < kept * length:
            pixels = pixels.index_select(axis, torch.arange(kept * length).clamp(max=side - 1))
    if block == (1, 1):
        return pixels
    blocks = pixels.unflatten(3, (-1, block[1])).unflatten(2, (-1, block[0]))
    area, axes = math.prod(block), (3, 5)
    extremes = blocks.amin(axes).double() + blocks.amax(axes).double()
    means = (2 * blocks.double().sum(axes) + area * extremes) / (4 * area)
    return means.float() if branch.dtype else means.float().ceil()


def _resized(pixels: Tensor, rows: int, columns: int) -> Tensor:
    """[B, history, rows, columns, channels]. No sum leaves float32's whole numbers."""
    left, right = (
        pixels.index_select(3, places) * weights[:, None]
        for places, weights in _neighbours(pixels.shape[3], columns, holds_edges=True)
    )
    across = ((left + right) / 2**4).floor()
    # These products can pass 2**24.
    upper, lower = (
        (across.index_select(2, places).int() * weights.int()[:, None, None]).div(
            2**16, rounding_mode="trunc"
        )
        for places, weights in _neighbours(pixels.shape[2], rows, holds_edges=False)
    )
    return ((upper + lower).float() / 4 + 0.5).floor()


def _neighbours(old_size: int, new_size: int, holds_edges: bool) -> list[tuple[Tensor, Tensor]]:
    """For each new pixel along an axis, the places and weights of the old ones on either side."""
    scale = 1 / (new_size / old_size)
    centres = ((np.arange(new_size) + 0.5) * scale - 0.5).astype(np.float32)
    if holds_edges:
        centres = centres.clip(0, old_size - 1)
    before = np.floor(centres)
    return [
        (
            torch.tensor(places.clip(0, old_size - 1).astype(np.int64)),
            torch.tensor(np.rint(shares * _RESIZE_UNIT)),
        )
        for places, shares in ((before, 1 - (centres - before)), (before + 1, centres - before))
    ]
