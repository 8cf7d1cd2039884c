"""Matrix products. All of every layer's multiplications end up here."""

from collections.abc import Callable
from typing import Any

import numpy as np

from glueq.agent.kernels.sizes import BLOCK_ROWS, PANEL_PADDING, PANEL_VECTORS
from glueq.agent.kernels.source.elementwise import transpose
from glueq.agent.kernels.source.language import (
    LANES,
    Floats,
    Int,
    Table,
    helper,
    kernel,
    load,
    lowest_bit,
    nonzero_bits,
    prefetch,
    splat,
    store,
    subroutine,
    total,
    where,
)

_PAIR, _FOUR = 2 * LANES, 4 * LANES
_PANEL = PANEL_VECTORS * LANES
_PITCH = _PANEL + PANEL_PADDING
_FEW_ROWS = 16  # of a, which read a block too seldom to repay its copy
_NO_FLOOR = np.float32(-np.inf)
_LAST_BIT = -(2**63)
_LINE = 16  # floats in a line of the cache


def _tile_of(most_rows: int, size: int) -> Callable[..., None]:
    """Return the product for up to 4 or 6 rows of `size` columns, whose sums stay in registers."""

    @helper
    def put(c: Floats, sums: Any, width: int, adds: int) -> None:
        store(c, sums + load(c, size, width) if adds else sums, width)

    @helper
    def tile(
        c: Floats,
        c_rows: Table,
        a: Floats,
        a_rows: Table,
        rows: int,
        a_columns: Table,
        depth: int,
        b: Floats,
        b_rows: Table,
        width: int,
        adds: int,
    ) -> None:
        last = rows - 1  # which stands in for the rows that are missing
        a0, a1, a2 = a + a_rows[0], a + a_rows[min(1, last)], a + a_rows[min(2, last)]
        a3, a4, a5 = a + a_rows[min(3, last)], a + a_rows[min(4, last)], a + a_rows[min(5, last)]
        s0 = s1 = s2 = s3 = s4 = s5 = splat(0, size)
        for j in range(depth):
            k, right = a_columns[j], load(b + b_rows[j], size, width)
            s0, s1, s2 = s0 + a0[k] * right, s1 + a1[k] * right, s2 + a2[k] * right
            s3, s4, s5 = s3 + a3[k] * right, s4 + a4[k] * right, s5 + a5[k] * right
        put(c + c_rows[0], s0, width, adds)
        if rows > 1:
            put(c + c_rows[1], s1, width, adds)
        if rows > 2:
            put(c + c_rows[2], s2, width, adds)
        if rows > 3:
            put(c + c_rows[3], s3, width, adds)
        if rows > 4 and most_rows > 4:  # or else the compiler drops these two sums
            put(c + c_rows[4], s4, width, adds)
        if rows > 5 and most_rows > 4:
            put(c + c_rows[5], s5, width, adds)

    return tile


_six_rows, _four_rows, _narrow = _tile_of(6, _PAIR), _tile_of(4, _PAIR), _tile_of(6, LANES)


@subroutine
@kernel
def product(
    c: Floats,
    c_rows: Table,
    a: Floats,
    a_rows: Table,
    rows: Int,
    a_columns: Table,
    depth: Int,
    b: Floats,
    b_rows: Table,
    width: Int,
    adds: Int,
    count: Int,
    c_step: Int,
    a_step: Int,
    b_step: Int,
) -> None:
    """c[c_rows[i] + n] = Σⱼ a[a_rows[i] + a_columns[j]] · b[b_rows[j] + n], for n below `width`.

    With `adds`, the sums are added to c, whose rows may then overlap. It does `count` such
    products, whose matrices lie those steps apart.
    """
    for _ in range(count):
        n = 0
        while n < width:
            is_wide, row, to, right = width - n >= _PAIR, 0, c + n, b + n
            while row < rows:
                left, at, of = rows - row, c_rows + row, a_rows + row
                if not is_wide:
                    _narrow(to, at, a, of, left, a_columns, depth, right, b_rows, width - n, adds)
                    row += 6
                elif left <= 4 or left == 7 or left == 8:
                    _four_rows(to, at, a, of, left, a_columns, depth, right, b_rows, _PAIR, adds)
                    row += 4
                else:
                    _six_rows(to, at, a, of, left, a_columns, depth, right, b_rows, _PAIR, adds)
                    row += 6
            n += _PAIR if is_wide else LANES
        c, a, b = c + c_step, a + a_step, b + b_step


@kernel
def dot_products(
    c: Floats,
    c_pitch: Int,
    a: Floats,
    a_pitch: Int,
    rows: Int,
    b: Floats,
    b_pitch: Int,
    width: Int,
    depth: Int,
    biases: Floats,
    floor: Floats,
) -> None:
    """c = max(a bᵀ + biases, floor), for a c whose few columns would leave a vector empty."""
    for row in range(rows):
        for n in range(width):
            left, right, sums = a + row * a_pitch, b + n * b_pitch, splat(0, _FOUR)
            for j in range(0, depth, _FOUR):
                sums += load(left + j, _FOUR, depth - j) * load(right + j, _FOUR, depth - j)
            value = total(sums) + biases[n]
            c[row * c_pitch + n] = floor[0] if value < floor[0] else value


@helper
def _put_row(c: Floats, sums: Any, floor: Any, width: int) -> None:
    store(c, where(sums < floor, floor, sums), width)


@helper
def _sparse_sums(a: Floats, depth: int, b: Floats, pitch: int) -> Any:
    """One row of a product with a block. It visits only the factors that are not zero."""
    sums, left = splat(0, _PANEL), nonzero_bits(load(a, BLOCK_ROWS, depth))
    while left:
        j = lowest_bit(left)
        sums += a[j] * load(b + j * pitch, _PANEL, _PANEL)
        left &= left - 1
    return sums


@helper
def _rows_in_use(a: Floats, a_rows: Table, rows: int, depth: int, skips_zeros: int) -> int:
    """Return a bit for each of a block's rows that has to be read."""
    if depth <= 0:
        return 0
    if not skips_zeros or rows > BLOCK_ROWS:
        return -1 if depth >= BLOCK_ROWS else (1 << depth) - 1
    used = 0
    for row in range(rows):
        used |= nonzero_bits(load(a + a_rows[row], BLOCK_ROWS, depth))
    return used


@kernel
def blocked_product(
    c: Floats,
    c_rows: Table,
    a: Floats,
    a_rows: Table,
    rows: Int,
    a_columns: Table,
    depth: Int,
    b: Floats,
    b_pitch: Int,
    b_is_transposed: Int,
    width: Int,
    biases: Floats,
    floor: Floats,
    skips_zeros: Int,
    block: Floats,
    block_rows: Table,
) -> None:
    """c = max(a b + biases, floor), for a large b, which goes block by block into the L1 cache.

    With `skips_zeros`, each of a's rows must be contiguous. A ReLU leaves half of them or more.
    """
    for n in range(0, width, _PANEL):
        columns = min(width - n, _PANEL)
        used = _rows_in_use(a, a_rows, rows, depth, skips_zeros)
        for first in range(0, depth, BLOCK_ROWS):
            deep, later = min(depth - first, BLOCK_ROWS), first + BLOCK_ROWS
            read, pitch, least = block, _PITCH, floor[0] if later >= depth else _NO_FLOOR
            source = b + (n * b_pitch + first if b_is_transposed else first * b_pitch + n)
            if b_is_transposed:
                transpose(block, _PITCH, source, b_pitch, columns, deep)
            elif skips_zeros and rows <= _FEW_ROWS and columns == _PANEL:
                read, pitch = source, b_pitch
            else:
                while used:
                    j, used = lowest_bit(used), used & used - 1
                    store(block + j * _PITCH, load(source + j * b_pitch, _PANEL, columns), _PANEL)
            is_picky = 0 if b_is_transposed else skips_zeros
            used = ahead = _rows_in_use(a + later, a_rows, rows, depth - later, is_picky)
            if not skips_zeros:
                for row in range(0 if first else rows):
                    store(c + c_rows[row] + n, load(biases + n, _PANEL, columns), columns)
                arguments = rows, a_columns + first, deep, block, block_rows, columns
                product(c + n, c_rows, a, a_rows, *arguments, 1, 1, 0, 0, 0)
                for row in range(rows if least > _NO_FLOOR else 0):
                    own = c + c_rows[row] + n
                    _put_row(own, load(own, _PANEL, columns), least, columns)
                continue
            lines = -(-BLOCK_ROWS // rows)  # of the next block, which each row asks for
            for row in range(rows):
                for _ in range(lines if ahead else 0):
                    j, ahead = lowest_bit(ahead | _LAST_BIT), ahead & ahead - 1
                    for i in range(0, _PANEL, _LINE):
                        if b_is_transposed:
                            line = j * _PANEL + i
                            place = line // BLOCK_ROWS * b_pitch + BLOCK_ROWS + line % BLOCK_ROWS
                        else:
                            place = (BLOCK_ROWS + j) * b_pitch + i
                        prefetch(source + place)
                own = c + c_rows[row] + n
                sums = _sparse_sums(a + a_rows[row] + first, deep, read, pitch)
                sums += load(own if first else biases + n, _PANEL, columns)
                _put_row(own, sums, least, columns)
