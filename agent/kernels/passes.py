"""The forward and backward programs of a stack of layers, for one form of its arguments."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from glueq.agent.kernels.dense import ACTIVATIONS, DenseLayer, Weight
from glueq.agent.kernels.images import ImageLayers
from glueq.agent.kernels.library import load_library
from glueq.agent.kernels.plan import KEPT_SLOT, Plan, Program, spaced
from glueq.agent.kernels.screens import Frames
from glueq.agent.kernels.views import View
from glueq.storage.architecture import Convolution, Core, Dense, ImageSpec, ResidualStage, Shape

Spec: TypeAlias = ImageSpec | Dense
Layout: TypeAlias = tuple[Shape, Shape]
"""An array's shape and strides."""


class Form(NamedTuple):
    """All that a stack's programs depend on. Its layers are all dense, or all on feature maps."""

    instruction_set: str
    specs: tuple[Spec, ...]
    weights: tuple[Layout, ...]  # of every layer, in order
    input: Layout  # [B, F], maps [B, rows, columns, channels] or frames [B, history, *the same]
    reads_bytes: bool
    has_jitters: bool
    needs_gradients: tuple[bool, ...]  # the input's and then each weight's, or empty for none


class Passes(NamedTuple):
    """A stack's two programs.

    Both take the input, the output and the weights, and then frames' mean, divisor and any jitters.
    The backward one goes on with the output's gradient, and the gradients that it is to write.
    """

    forward: Program
    backward: Program | None
    output_shape: Shape
    kept_bytes: int


def covers(spec: Spec | Core) -> bool:
    """Whether the kernels can run a layer."""
    if isinstance(spec, Dense):
        return spec.activation in ACTIVATIONS
    return isinstance(spec, Convolution | Core) or spec.activation in ("linear", "relu")


@functools.lru_cache(256)
def plan_passes(form: Form) -> Passes:
    plan, needed = Plan(load_library(form.instruction_set)), form.needs_gradients
    given = plan.argument(*form.input, item_bytes=1 if form.reads_bytes else 4)
    output = plan.argument((len(given), _features(form)))
    values = [plan.argument(*each) for each in form.weights]
    x: Frames | View = given
    if form.reads_bytes:
        mean, divisor = plan.argument(given.shape[2:]), plan.argument((1,))
        jitters = plan.argument((len(given), 3)) if form.has_jitters else None
        x = Frames(given, mean, divisor, jitters, form.specs[0].reads_differences)
    of_output = plan.argument(output.shape)
    of_input, *gradients = (
        plan.argument(*layout) if is_needed else None
        for layout, is_needed in itertools.zip_longest((form.input, *form.weights), needed)
    )
    weights = map(Weight, values, gradients)
    layers = [(spec, list(itertools.islice(weights, _arrays_in(spec)))) for spec in form.specs]
    if dense := [(spec, own) for spec, own in layers if isinstance(spec, Dense)]:
        plan_backward = _plan_dense(plan, dense, given, output, bool(needed))
    else:
        on_maps = [(spec, own) for spec, own in layers if not isinstance(spec, Dense)]
        plan_backward = ImageLayers(plan, on_maps, x, output, bool(needed)).backward
    forward, backward = plan.finish(), None
    if needed:
        plan_backward(of_output, of_input)
        backward = plan.finish()
    return Passes(forward, backward, output.shape, plan.most[KEPT_SLOT])


def _plan_dense(
    plan: Plan, layers: Sequence[tuple[Dense, list[Weight]]], x: View, output: View, keeps: bool
) -> Callable[[View, View | None], None]:
    """Plan the forward pass, and return the function that plans the backward one."""
    batch, is_sparse, planned = len(x), True, []
    memory = plan.kept if keeps else plan.shared
    for number, (spec, weights) in enumerate(layers, 1):
        y = output if number == len(layers) else spaced(memory, batch, spec.units)
        planned.append(DenseLayer(plan, spec, weights, x, y, is_sparse))
        x, is_sparse = y, spec.activation == "relu"

    def backward(gradient: View, of_input: View | None) -> None:
        is_trained = [any(each.gradient is not None for each in own) for _, own in layers]
        lowest = is_trained.index(True) if of_input is None else 0
        for number in range(len(layers) - 1, lowest, -1):
            earlier = spaced(plan.shared, batch, layers[number - 1][0].units)
            planned[number].backward(gradient, earlier)
            gradient = earlier
        planned[lowest].backward(gradient, of_input)

    return backward


def _features(form: Form) -> int:
    shape: Shape = 0, *form.input[0][-3:-1]
    for spec in form.specs:
        shape = spec.output_shape(shape)
    return math.prod(shape)


def _arrays_in(spec: Spec) -> int:
    if isinstance(spec, ResidualStage):
        return 10
    return 1 + (not isinstance(spec, Dense) or spec.bias)
