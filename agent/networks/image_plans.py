"""The frames that an image becomes, and the convolutions that read all of them."""

import math
from typing import NamedTuple

import msgspec
import numpy as np

from glueq.glue.frames import FRAME_SIZE
from glueq.glue.pictures import LONGEST_KEPT_SIDE, MIN_LARGE_SIDE, Picture
from glueq.glue.spaces import Box
from glueq.storage.architecture import Convolution

_LONGEST_TABLE_SIDE = 256  # with only two axes, anything up to this may be a table or a map
_MIN_FULL_STRIDE_SIDE = 60  # below it, the named networks' strides would leave too few features


class ImagePlan(NamedTuple):
    rows: int
    columns: int
    convolutions: tuple[Convolution, ...]
    block: tuple[int, int] | None  # as in `Branch`


def plan_image(leaf: Box, picture: Picture, convolutions: tuple[Convolution, ...]) -> ImagePlan:
    """Pixel for pixel, or shrunk by whole blocks. `convolutions` are those for 84×84."""
    block = _block(leaf, picture)
    rows, columns = math.ceil(picture.rows / block[0]), math.ceil(picture.columns / block[1])
    if convolutions and min(rows, columns) < MIN_LARGE_SIDE:
        convolutions = _small_convolutions(picture, convolutions[0].layer_norm)
    elif convolutions and min(rows, columns) < _MIN_FULL_STRIDE_SIDE:
        first, *later = convolutions
        halved = msgspec.structs.replace(first, kernel=first.kernel // 2, stride=first.stride // 2)
        convolutions = (halved, *later)
    rows, columns = (_covered_side(side, convolutions) for side in (rows, columns))
    return ImagePlan(rows, columns, convolutions, block)


def plan_resized_image(picture: Picture, convolutions: tuple[Convolution, ...]) -> ImagePlan:
    """As `--preprocessing-version 1` has it."""
    if picture.is_large:
        return ImagePlan(FRAME_SIZE, FRAME_SIZE, convolutions, None)
    if convolutions:
        convolutions = _small_convolutions(picture, convolutions[0].layer_norm)
    return ImagePlan(picture.rows, picture.columns, convolutions, None)


def _block(leaf: Box, picture: Picture) -> tuple[int, int]:
    """Small integers are codes or flags, which mean nothing once they are mixed."""
    is_brightness = picture.brightest == 255 or np.dtype(leaf.dtype).kind == "f"
    longest_kept = _LONGEST_TABLE_SIDE if len(leaf.shape) == 2 else LONGEST_KEPT_SIDE
    if not is_brightness or min(picture.rows, picture.columns) <= longest_kept:
        return 1, 1
    return math.ceil(picture.rows / FRAME_SIZE), math.ceil(picture.columns / FRAME_SIZE)


def _covered_side(side: int, convolutions: tuple[Convolution, ...]) -> int:
    """The least side from this one up of which the strides leave no last rows unread."""
    for each in convolutions:
        side = max(math.ceil((side - each.kernel) / each.stride), 0) + 1
    for each in reversed(convolutions):
        side = (side - 1) * each.stride + each.kernel
    return side


def _small_convolutions(picture: Picture, layer_norm: bool) -> tuple[Convolution, ...]:
    if min(picture.rows, picture.columns) <= 12:
        return (Convolution(16, 3, 1, layer_norm),)
    return Convolution(16, 4, 2, layer_norm), Convolution(32, 3, 1, layer_norm)
