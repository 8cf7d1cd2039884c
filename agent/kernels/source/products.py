"""Matrix products. All of every layer's multiplications end up here."""

from collections.abc import Callable
from typing import Any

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
)

_PAIR = 2 * LANES
_PANEL = PANEL_VECTORS * LANES
_PITCH = _PANEL + PANEL_PADDING
_FEW_ROWS = 16  # of a, which read a block too seldom to repay its copy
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


@helper
def _sparse_row(
    c: Floats, a: Floats, depth: int, b: Floats, pitch: int, width: int, adds: int
) -> None:
    """One row of a product with a block. It visits only the factors that are not zero."""
    sums, left = splat(0, _PANEL), nonzero_bits(load(a, BLOCK_ROWS, depth))
    while left:
        j = lowest_bit(left)
        sums += a[j] * load(b + j * pitch, _PANEL, _PANEL)
        left &= left - 1
    store(c, sums + load(c, _PANEL, width) if adds else sums, width)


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
    adds: Int,
    skips_zeros: Int,
    block: Floats,
    block_rows: Table,
) -> None:
    """A `product` with a large b, which is copied block by block into the first-level cache.

    With `skips_zeros`, each of a's rows must be contiguous. A ReLU leaves half of them or more.
    """
    for n in range(0, width, _PANEL):
        columns = min(width - n, _PANEL)
        for first in range(0, depth, BLOCK_ROWS):
            deep, does_add = min(depth - first, BLOCK_ROWS), 1 if first else adds
            read, pitch, copied = block, _PITCH, deep
            if b_is_transposed:
                source, lines = b + n * b_pitch + first, columns
                following, length = source + BLOCK_ROWS, BLOCK_ROWS
                transpose(block, _PITCH, source, b_pitch, columns, deep)
            else:
                source, lines = b + first * b_pitch + n, deep
                following, length = source + BLOCK_ROWS * b_pitch, _PANEL
                if skips_zeros and rows <= _FEW_ROWS and columns == _PANEL:
                    read, pitch, copied = source, b_pitch, 0
                for j in range(copied):
                    store(block + j * _PITCH, load(source + j * b_pitch, _PANEL, columns), _PANEL)
            taken = a_columns + first
            if not skips_zeros:
                arguments = rows, taken, deep, block, block_rows, columns, does_add
                product(c + n, c_rows, a, a_rows, *arguments, 1, 0, 0, 0)
                continue
            for row in range(rows):
                if row < lines:
                    for i in range(0, length, _LINE):
                        prefetch(following + row * b_pitch + i)
                factors = a + a_rows[row] + taken[0]
                _sparse_row(c + c_rows[row] + n, factors, deep, read, pitch, columns, does_add)
