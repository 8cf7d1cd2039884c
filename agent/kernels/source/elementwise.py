"""The kernels that pass once or twice over their numbers: copies, activations, pooling and Adam."""

import math
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from glueq.agent.kernels.sizes import ADD, COPY, RELU, RELU_GRADIENT, TANH
from glueq.agent.kernels.source.language import (
    LANES,
    Floats,
    Int,
    Table,
    helper,
    kernel,
    load,
    splat,
    square_root,
    store,
    subroutine,
    total,
    transpose_square,
    where,
)

_SEVERAL = 4 * LANES  # in a sum, so that no addition waits for the one before
_LAYER_NORM_EPSILON = 1e-5  # torch's default
_TANH_IS_ONE = 9.0  # from here on, in float32


def _tanh_fraction(depth: int) -> list[tuple[float, ...]]:
    """Return the polynomials in x² of Lambert's x / (1 + x² / (3 + …)), highest power first."""
    above, below = Polynomial([1]), Polynomial([2 * depth + 1])
    for odd in range(2 * depth - 1, 0, -2):
        above, below = below, odd * below + Polynomial([0, 1]) * above
    return [tuple(each.coef[::-1] / below.coef[0]) for each in (above, below)]


_TANH_ABOVE, _TANH_BELOW = _tanh_fraction(14)


@helper
def tanh(x: Any) -> Any:
    x = where(x < -_TANH_IS_ONE, -_TANH_IS_ONE, where(x > _TANH_IS_ONE, _TANH_IS_ONE, x))
    above, below = splat(_TANH_ABOVE[0], LANES), splat(_TANH_BELOW[0], LANES)
    for power in range(1, len(_TANH_ABOVE)):
        above, below = above * (x * x) + _TANH_ABOVE[power], below * (x * x) + _TANH_BELOW[power]
    return x * above / below


@helper
def _combined(kind: int, a: Any, b: Any) -> Any:
    """A NaN passes through each of these, so that it reaches the loss."""
    if kind == COPY:
        return a
    if kind == ADD:
        return a + b
    if kind == RELU:
        return where(a < 0, 0, a)
    if kind == TANH:
        return tanh(a)
    if kind == RELU_GRADIENT:
        return where(b <= 0, 0, a)
    return a * (1 - b * b)


@helper
def _combine_run(kind: int, to: Floats, a: Floats, b: Floats, count: int) -> None:
    left = count % LANES
    whole = count - left
    for i in range(0, whole, LANES):
        store(to + i, _combined(kind, load(a + i, LANES, LANES), load(b + i, LANES, LANES)), LANES)
    if left:
        rest = _combined(kind, load(a + whole, LANES, left), load(b + whole, LANES, left))
        store(to + whole, rest, left)


@kernel
def combine(
    kind: Int,
    to: Floats,
    to_pitch: Int,
    a: Floats,
    a_pitch: Int,
    b: Floats,
    b_pitch: Int,
    rows: Int,
    columns: Int,
) -> None:
    """Write a function of a and b, row by row. A pitch of 0 repeats one row."""
    for row in range(rows):
        places = to + row * to_pitch, a + row * a_pitch, b + row * b_pitch
        if kind == ADD:  # the commonest kinds get loops of their own
            _combine_run(ADD, *places, columns)
        elif kind == COPY:
            _combine_run(COPY, *places, columns)
        elif kind == RELU_GRADIENT:
            _combine_run(RELU_GRADIENT, *places, columns)
        else:
            _combine_run(kind, *places, columns)


@kernel
def clear(to: Floats, count: Int) -> None:
    for i in range(count):
        to[i] = 0


@kernel
def gather(to: Floats, source: Floats, places: Table, count: Int) -> None:
    for i in range(count):
        to[i] = source[places[i]]


@subroutine
@kernel
def transpose(
    to: Floats, to_pitch: Int, source: Floats, pitch: Int, rows: Int, columns: Int
) -> None:
    """Copy the source's rows to the other's columns."""
    if rows < 8 or columns < 8:
        for row in range(rows):
            for column in range(columns):
                to[column * to_pitch + row] = source[row * pitch + column]
        return
    for top in range(0, rows, 8):
        for left in range(0, columns, 8):
            row, column = min(top, rows - 8), min(left, columns - 8)  # the last squares overlap
            square = source + row * pitch + column
            transpose_square(to + column * to_pitch + row, to_pitch, square, pitch)


@kernel
def normalise(x: Floats, pitch: Int, rows: Int, count: Int, scales: Floats) -> None:
    """LayerNorm of each row, in place and with no weights. `scales` gets 1 / σ."""
    for row in range(rows):
        sums = squares = splat(0, _SEVERAL)
        for i in range(0, count, _SEVERAL):
            sums += load(x + i, _SEVERAL, count - i)
        mean = np.float32(total(sums) / count)
        for i in range(0, count, _SEVERAL):
            store(x + i, load(x + i, _SEVERAL, count - i) - mean, count - i)
            centred = load(x + i, _SEVERAL, count - i)  # which has zeros past the end
            squares += centred * centred
        variance = total(squares) / count
        # An overflow must stop the run, and not silence the layer.
        scales[row] = 1 / math.sqrt(variance + _LAYER_NORM_EPSILON) + variance * 0
        for i in range(0, count, _SEVERAL):
            store(x + i, load(x + i, _SEVERAL, count - i) * scales[row], count - i)
        x = x + pitch


@kernel
def normalise_gradient(
    gradient: Floats,
    gradient_pitch: Int,
    x: Floats,
    pitch: Int,
    rows: Int,
    count: Int,
    scales: Floats,
) -> None:
    """In place, from the gradient of what `normalise` left in x to that of what it found."""
    for row in range(rows):
        sums = products = splat(0, _SEVERAL)
        for i in range(0, count, _SEVERAL):
            slopes = load(gradient + i, _SEVERAL, count - i)
            sums, products = sums + slopes, products + slopes * load(x + i, _SEVERAL, count - i)
        mean, along, scale = total(sums) / count, total(products) / count, scales[row]
        for i in range(0, count, _SEVERAL):
            slopes = load(gradient + i, _SEVERAL, count - i) - mean
            store(
                gradient + i, (slopes - along * load(x + i, _SEVERAL, count - i)) * scale, count - i
            )
        gradient, x = gradient + gradient_pitch, x + pitch


@kernel
def pool(
    to: Floats, winners: Floats, x: Floats, windows: Table, count: Int, size: Int, channels: Int
) -> None:
    """Write the greatest value of each window of `size` pixels, and its first place there."""
    for pixel in range(count):
        for channel in range(0, channels, LANES):
            left = channels - channel
            best, winner = load(x + windows[0] + channel, LANES, left), splat(0, LANES)
            for place in range(1, size):
                value = load(x + windows[place] + channel, LANES, left)
                winner = where(best < value, place, winner)
                best = where(best < value, value, best) + value * 0  # which keeps a NaN
            store(to + pixel * channels + channel, best, left)
            store(winners + pixel * channels + channel, winner, left)
        windows = windows + size


@kernel
def pool_gradient(
    gradient: Floats,
    winners: Floats,
    to: Floats,
    windows: Table,
    count: Int,
    size: Int,
    channels: Int,
) -> None:
    """Add each window's gradient to that of its greatest value."""
    for pixel in range(count):
        for channel in range(0, channels, LANES):
            left, at = channels - channel, pixel * channels + channel
            slopes, winner = load(gradient + at, LANES, left), load(winners + at, LANES, left)
            for place in range(size):
                sums = to + windows[place] + channel
                store(sums, load(sums, LANES, left) + where(winner == place, slopes, 0), left)
        windows = windows + size


@helper
def _power(base: float, exponent: int) -> float:
    """By squaring, since the kernels are linked with no library of mathematics."""
    result = 1.0
    while exponent:
        result, base, exponent = result * (base if exponent & 1 else 1), base * base, exponent >> 1
    return result


@kernel
def adam(
    parameters: Floats,
    gradients: Floats,
    means: Floats,
    mean_squares: Floats,
    count: Int,
    settings: Floats,
    steps: Floats,
    learning_rate: Floats,
) -> None:
    """Adam (Kingma and Ba 2015), with AdamW's decay. `settings` has 1 − β₁, 1 − β₂, ε and that."""
    share, square_share, epsilon = settings[0], settings[1], settings[2]
    step_size = learning_rate[0] / (1 - _power(1.0 - share, int(steps[0])))
    correction = 1 / math.sqrt(1 - _power(1.0 - square_share, int(steps[0])))
    kept = 1 - learning_rate[0] * settings[3]
    for i in range(0, count, LANES):
        left = count - i
        gradient, mean = load(gradients + i, LANES, left), load(means + i, LANES, left)
        mean_square = load(mean_squares + i, LANES, left)
        mean += share * (gradient - mean)
        mean_square += square_share * (gradient * gradient - mean_square)
        step = step_size * mean / (square_root(mean_square) * correction + epsilon)
        store(parameters + i, kept * load(parameters + i, LANES, left) - step, left)
        store(means + i, mean, left)
        store(mean_squares + i, mean_square, left)
