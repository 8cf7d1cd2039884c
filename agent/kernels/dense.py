"""A dense layer's two passes, each over the whole batch."""

from collections.abc import Iterator
from typing import NamedTuple

from glueq.agent.kernels import operations, sizes
from glueq.agent.kernels.plan import Plan, spaced
from glueq.agent.kernels.views import View
from glueq.storage.architecture import Dense

ACTIVATIONS = {
    "linear": (sizes.COPY, sizes.COPY),
    "relu": (sizes.RELU, sizes.RELU_GRADIENT),
    "tanh": (sizes.TANH, sizes.TANH_GRADIENT),
}
"""Those that the kernels have: each one's function, and its gradient's."""

_TASK_ROWS = 256
_TRANSPOSED_TASK_ROWS = 64  # of a result that waits in the cache to be transposed


class Weight(NamedTuple):
    """A parameter's values and, if it is being trained, the place for its gradient."""

    values: View
    gradient: View | None


class DenseLayer:
    """Its forward pass is planned as it is made. `is_sparse` says that x may come from a ReLU."""

    def __init__(
        self, plan: Plan, spec: Dense, weights: list[Weight], x: View, y: View, is_sparse: bool
    ) -> None:
        self._plan, self._spec, self._weights = plan, spec, weights
        self._x, self._y, self._is_sparse = x, y, is_sparse
        self._sums = sums = spaced(plan.kept, *y.shape) if spec.layer_norm else y
        self._scales, function = plan.kept(len(x)), ACTIVATIONS[spec.activation][0]
        with plan.stage():
            for rows, units in self._tasks(sums):
                part, factors = sums[rows, units], (x[rows], weights[0].values[units].T)
                biases = weights[1].values[units] if spec.bias else None
                at_once = sizes.COPY if spec.layer_norm else function
                operations.blocked_product(
                    plan, part, *factors, is_sparse, biases, at_once == sizes.RELU
                )
                if at_once == sizes.TANH:
                    operations.combine(plan, function, part, part)
        if spec.layer_norm:
            with plan.alone():
                operations.normalise(plan, sums, self._scales)
                operations.combine(plan, function, y, sums)

    def backward(self, of_y: View, of_x: View | None) -> None:
        plan, spec, x, (weight, *bias) = self._plan, self._spec, self._x, self._weights
        of_sums = spaced(plan.shared, *of_y.shape)
        with plan.alone():
            operations.combine(plan, ACTIVATIONS[spec.activation][1], of_sums, of_y, self._y)
            if spec.layer_norm:
                operations.normalise_gradient(plan, of_sums, self._sums, self._scales)
        is_masked = spec.activation == "relu" and not spec.layer_norm
        with plan.stage():
            if of_x is not None:
                for rows, inputs in self._tasks(of_x):
                    factors = of_sums[rows], weight.values[:, inputs]
                    operations.blocked_product(plan, of_x[rows, inputs], *factors, is_masked)
            if weight.gradient is not None:
                # Whichever factor has the zeros goes on the left, or else the layout decides.
                by_inputs = not weight.gradient.is_contiguous
                is_turned = by_inputs if self._is_sparse == is_masked else self._is_sparse
                c, a, b = (
                    (weight.gradient.T, x.T, of_sums)
                    if is_turned
                    else (weight.gradient, of_sums.T, x)
                )
                has_zeros = self._is_sparse if is_turned else is_masked
                for first in range(0, len(c), _TRANSPOSED_TASK_ROWS):
                    rows = slice(first, first + _TRANSPOSED_TASK_ROWS)
                    with plan.task():
                        operations.blocked_product(plan, c[rows], a[rows], b, has_zeros)
            if bias and bias[0].gradient is not None:
                with plan.task():
                    operations.sum_rows(plan, bias[0].gradient, of_sums)

    def _tasks(self, result: View) -> Iterator[tuple[slice, slice]]:
        """Begin a task for each part of a product's result, and give its rows and columns."""
        (rows, columns), panel = result.shape, sizes.PANEL_VECTORS * self._plan.lanes
        for top in range(0, rows, _TASK_ROWS):
            for left in range(0, columns, panel):
                with self._plan.task():
                    yield slice(top, top + _TASK_ROWS), slice(left, left + panel)
