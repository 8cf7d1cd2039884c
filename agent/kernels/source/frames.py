"""The kernels that read frames of bytes: shifts, centring, and a screen's changed blocks."""

from typing import Any

import numpy as np

from glueq.agent.kernels import sizes
from glueq.agent.kernels.sizes import BLOCK_SIDE
from glueq.agent.kernels.source.language import (
    LANES,
    Bytes,
    Floats,
    Int,
    Table,
    cast,
    helper,
    kernel,
    load,
    lowest_bit,
    nonzero_bits,
    store,
    to_floats,
    where,
)
from glueq.agent.kernels.source.products import product

_BLOCK = BLOCK_SIDE**2
_RUN = 4 * LANES  # bytes that are copied at once
_LIMIT, _HALFWAY, _NEWEST_GAIN = map(
    np.float32, (sizes.DIFFERENCE_LIMIT, sizes.HALFWAY_DIFFERENCE, sizes.NEWEST_FRAME_GAIN)
)


@helper
def _copy(to: Bytes, source: Bytes, count: int) -> None:
    if count < _RUN:
        for i in range(count):
            to[i] = source[i]
        return
    for start in range(0, count, _RUN):
        i = min(start, count - _RUN)
        store(to + i, load(source + i, _RUN, _RUN), _RUN)


@kernel
def shift(
    to: Bytes,
    frames: Bytes,
    count: Int,
    step: Int,
    rows: Int,
    columns: Int,
    pixel_bytes: Int,
    jitter: Floats,
    is_needless: Table,
) -> None:
    """Copy frames, reading pixel (y, x) at (y + down, x + right) or at the nearest edge."""
    down = min(max(int(jitter[0]), 1 - rows), rows - 1)
    right = min(max(int(jitter[1]), 1 - columns), columns - 1)
    width, lost, kept_rows = columns * pixel_bytes, abs(right) * pixel_bytes, rows - abs(down)
    edge, gap = (width - pixel_bytes, width - lost) if right > 0 else (0, 0)
    for frame in range(0 if is_needless[0] else count):
        source, own = frames + frame * step + max(down, 0) * width, to + frame * rows * width
        inside = own + max(-down, 0) * width
        # One long copy moves every row, and only the columns at one edge are then wrong.
        ends = (inside, source + lost) if right > 0 else (inside + lost, source)
        _copy(*ends, kept_rows * width - lost)
        for i in range(lost):
            column, origin = inside + (gap + i), source + (edge + i % pixel_bytes)
            for y in range(0, kept_rows * width, width):
                column[y] = origin[y]
        nearest = inside + (kept_rows - 1) * width if down > 0 else inside
        for y in range(abs(down)):
            _copy(own + (y + kept_rows * (down > 0)) * width, nearest, width)


@kernel
def centre(
    to: Floats,
    frames: Bytes,
    count: Int,
    step: Int,
    size: Int,
    mean: Floats,
    gain: Floats,
    divisor: Floats,
) -> None:
    """Write (frame − mean) · gain / divisor for each frame."""
    factor = gain[0] / divisor[0]
    for frame in range(count):
        for i in range(size):
            to[frame * size + i] = (np.float32(frames[frame * step + i]) - mean[i]) * factor


@helper
def _squashed(changes: Any) -> Any:
    return _LIMIT * changes / (where(changes < 0, 0 - changes, changes) + _HALFWAY)


@kernel
def take_differences(frames: Floats, count: Int, size: Int) -> None:
    """Replace each centred frame but the newest by its squashed difference from the next one."""
    for frame in range(count):
        for i in range(0, size, LANES):
            own, left = frames + frame * size + i, size - i
            pixels = load(own, LANES, left)
            if frame == count - 1:
                store(own, pixels * _NEWEST_GAIN, left)
            else:
                store(own, _squashed(pixels - load(own + size, LANES, left)), left)


@kernel
def round_to_bytes(to: Bytes, mean: Floats, size: Int, is_exact: Table) -> None:
    wrong = 0
    for i in range(size):
        to[i] = np.uint8(np.int32(min(max(mean[i], 0), 255)))
        wrong |= np.float32(to[i]) != mean[i]
    is_exact[0] = not wrong


@kernel
def majority(to: Bytes, a: Bytes, b: Bytes, c: Bytes, size: Int) -> None:
    """Write the value on which two of the three agree, where they do."""
    for i in range(size):
        to[i] = a[i] & b[i] | c[i] & (a[i] | b[i])


@kernel
def find_changes(
    values: Floats,
    places: Table,
    counts: Table,
    frames: Bytes,
    history: Int,
    step: Int,
    width: Int,
    block_rows: Int,
    block_columns: Int,
    block_places: Table,
    background: Floats,
    rounded: Bytes,
    is_exact: Table,
    gain: Floats,
    divisor: Floats,
    takes_differences: Int,
) -> None:
    """List each frame's blocks that differ from the background, with room for all of them.

    A block gets its entry of `block_places`, and its differences times gain / divisor. Unless the
    background is exactly its `rounded` bytes, every block differs. If it is, it is not read.

    With `takes_differences`, the values are those of `take_differences`. Each frame but the newest
    then has the next one as its background.
    """
    blocks = block_rows * block_columns
    for age in range(history):
        frame, count, factor = frames + age * step, age * blocks, gain[0] / divisor[0]
        is_difference = takes_differences and age < history - 1
        usual_frame = frame + step if is_difference else rounded
        has_bytes = is_difference or is_exact[0] != 0
        if takes_differences and not is_difference:
            factor *= _NEWEST_GAIN
        for row in range(block_rows):
            for first in range(0, block_columns, LANES):
                left, corner = block_columns - first, (row * width + first) * BLOCK_SIDE
                changed = 0 if has_bytes else (1 << min(left, LANES)) - 1
                for y in range(BLOCK_SIDE):  # a block's row is one word
                    seen = load(cast(frame + corner + y * width, np.int32), LANES, left)
                    usual = load(cast(usual_frame + corner + y * width, np.int32), LANES, left)
                    changed |= nonzero_bits(seen ^ usual)
                while changed:
                    column = lowest_bit(changed)
                    for y in range(BLOCK_SIDE):
                        at = corner + column * BLOCK_SIDE + y * width
                        pixels = to_floats(load(frame + at, BLOCK_SIDE, BLOCK_SIDE))
                        if has_bytes:
                            behind = to_floats(load(usual_frame + at, BLOCK_SIDE, BLOCK_SIDE))
                        else:
                            behind = load(background + at, BLOCK_SIDE, BLOCK_SIDE)
                        centred = (pixels - behind) * factor
                        to = values + count * _BLOCK + y * BLOCK_SIDE
                        store(to, _squashed(centred) if is_difference else centred, BLOCK_SIDE)
                    places[count] = block_places[row * block_columns + first + column]
                    count, changed = count + 1, changed & changed - 1
        counts[age] = count - age * blocks


@kernel
def convolve_changes(
    values: Floats,
    places: Table,
    counts: Table,
    history: Int,
    blocks: Int,
    block_starts: Table,
    pixels: Table,
    outputs: Floats,
    pitch: Int,
    taps: Int,
    weights: Floats,
    weight_rows: Table,
    width: Int,
    is_backward: Int,
) -> None:
    """Add each changed block's share to the outputs that it lies under.

    The weights are [history, taps, a block's pixels, width]. With `is_backward`, `outputs` has
    their gradient, and the weights' gradient is added to `weights`.
    """
    size = _BLOCK * width
    for age in range(history):
        own, at, count = values + age * blocks * _BLOCK, places + age * blocks, counts[age]
        layer = weights + age * taps * size
        if is_backward:
            factors = own, pixels, _BLOCK, block_starts, count, outputs, at
            product(layer, weight_rows, *factors, width, 1, taps, size, 0, pitch)
        else:
            factors = own, block_starts, count, pixels, _BLOCK, layer, weight_rows
            product(outputs, at, *factors, width, 1, taps, pitch, 0, size)
