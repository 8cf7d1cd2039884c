"""The kernels as functions of views. Each checks the shapes, and adds its calls to a plan.

A kernel touches only the items of the views that it is given, and a plan checks those views.
"""

import math

from glueq.agent.kernels import sizes
from glueq.agent.kernels.plan import Plan, spaced
from glueq.agent.kernels.views import View

_MOST_SHALLOW_DEPTH = 8
_MOST_THIN = 3  # rows or columns of a result, which fill too little of a tile


def combine(plan: Plan, kind: int, to: View, a: View, b: View | None = None) -> None:
    """Write one of the functions in `sizes.py` of a and b. Only the first axis may have gaps."""
    views = to, a, a if b is None else b
    assert all(each.shape == to.shape for each in views)
    if all(each.is_contiguous for each in views):
        matrices = [each.merge(0).repeated(1) for each in views]
    else:
        matrices = [each.merge(1) for each in views]
    pairs = [part for each in matrices for part in (each, _pitch(each))]
    plan.emit("combine", kind, *pairs, *matrices[0].shape)


def add(plan: Plan, to: View, a: View) -> None:
    combine(plan, sizes.ADD, to, to, a)


def clear(plan: Plan, to: View) -> None:
    """Write zeros. Any gaps between the rows are cleared too."""
    assert to[0].is_contiguous if len(to.shape) > 1 else to.is_contiguous
    plan.emit("clear", to, (len(to) - 1) * to.strides[0] + to.size // len(to))


def sum_rows(plan: Plan, to: View, rows: View) -> None:
    """Write the sum over the first axis, in that axis's order."""
    combine(plan, sizes.COPY, to, rows[0])
    if len(rows) > 1:
        add(plan, to.repeated(len(rows) - 1), rows[1:])


def rearrange(plan: Plan, to: View, source: View) -> None:
    """Copy between any two layouts, of which the first has no gaps. It is for small arrays."""
    assert to.shape == source.shape
    forwards = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in to.strides)
    to, source = to[forwards], source[forwards]
    order = sorted(range(len(to.shape)), key=lambda axis: -to.strides[axis])
    assert to.permute(*order).is_contiguous
    plan.emit("gather", to, source, plan.table(source.permute(*order)), to.size)


def transpose(plan: Plan, to: View, source: View) -> None:
    assert to.shape == source.T.shape
    plan.emit("transpose", to, _pitch(to), source, _pitch(source), *source.shape)


def normalise(plan: Plan, x: View, scales: View) -> None:
    assert scales.shape == (len(x),) and scales.is_contiguous
    plan.emit("normalise", x, _pitch(x), *x.shape, scales)


def normalise_gradient(plan: Plan, gradient: View, x: View, scales: View) -> None:
    assert gradient.shape == x.shape and scales.shape == (len(x),) and scales.is_contiguous
    plan.emit("normalise_gradient", gradient, _pitch(gradient), x, _pitch(x), *x.shape, scales)


def product(plan: Plan, c: View, a: View, b: View, adds: bool = False, row_axes: int = 1) -> None:
    """Write or add c = a b, for each entry along the first axis of all three.

    The rows are the next `row_axes` axes of c and of a, and the rest of a's are summed over. The
    last axis of c and of b is contiguous.
    """
    rows, depth = a.shape[1 : 1 + row_axes], a.shape[1 + row_axes :]
    width = b.shape[-1]
    assert c.shape == (len(a), *rows, width) and b.shape == (len(a), *depth, width)
    assert width == 1 or c.strides[-1] == b.strides[-1] == 1
    left = a, plan.table(a, 1, 1 + row_axes), math.prod(rows), plan.table(a, 1 + row_axes)
    right = math.prod(depth), b, plan.table(b, 1, -1), width
    steps = len(a), c.strides[0], a.strides[0], b.strides[0]
    plan.emit("product", c, plan.table(c, 1, -1), *left, *right, adds, *steps)
    plan.multiplications += a.size * width


def matrix_product(plan: Plan, c: View, a: View, b: View) -> None:
    """Write c = a b, for three small matrices."""
    product(plan, c.repeated(1), a.repeated(1), b.repeated(1))


def blocked_product(
    plan: Plan,
    c: View,
    a: View,
    b: View,
    is_sparse: bool,
    biases: View | None = None,
    rectifies: bool = False,
) -> None:
    """Write c = a b + biases, or its ReLU, for large matrices with contiguous rows or columns.

    `is_sparse` says that a has many zeros.
    """
    (rows, depth), width = a.shape, b.shape[1]
    assert c.shape == (rows, width) and len(b) == depth
    panel = sizes.PANEL_VECTORS * plan.lanes
    biases = plan.zeros(width) if biases is None else biases
    assert biases.shape == (width,) and biases.is_contiguous
    floor = plan.floats(0 if rectifies else -math.inf)
    plan.multiplications += a.size * width
    if width <= _MOST_THIN and all(map(_has_rows, (c, a, b.T))):
        factors = a, _pitch(a), rows, b, _pitch(b.T), width, depth
        plan.emit("dot_products", c, _pitch(c), *factors, biases, floor)
        return
    # Going row by row also pays where there is so little to add up that moving data is the work.
    is_light = depth <= _MOST_SHALLOW_DEPTH or rows <= _MOST_THIN
    skips_zeros = (is_sparse or is_light) and width > panel // 2
    with plan.temporaries():
        if skips_zeros and not _has_rows(a):
            a, columns = spaced(plan.scratch, rows, depth), a.T
            transpose(plan, a, columns)
        result = c if _has_rows(c) else spaced(plan.scratch, rows, width)
        block = plan.scratch(sizes.BLOCK_ROWS, panel + sizes.PANEL_PADDING)
        left = a, plan.table(a, 0, 1), rows, plan.table(a, 1), depth
        right = b, _pitch(b if _has_rows(b) else b.T), not _has_rows(b), width
        rest = biases, floor, skips_zeros, block, plan.table(block, 0, 1)
        plan.emit("blocked_product", result, plan.table(result, 0, 1), *left, *right, *rest)
        if result is not c:
            transpose(plan, c.T, result)


def _has_rows(matrix: View) -> bool:
    return matrix.shape[1] == 1 or matrix.strides[1] == 1


def _pitch(matrix: View) -> int:
    assert len(matrix.shape) == 2 and _has_rows(matrix)
    return matrix.strides[0]
