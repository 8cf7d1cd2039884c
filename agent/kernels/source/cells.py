"""One step of a GRU or of an LSTM, and its gradient. `networks/cells.py` is their definition.

Every array is contiguous, with a row for each sequence. A row of `gates` comes with the state's
product with the weights, and leaves with what the gradient needs. A row of `later` comes with the
gradient of the new state, and leaves with that part of the old state's which skips the weights.
"""

from typing import Any

from glueq.agent.kernels.source.elementwise import tanh
from glueq.agent.kernels.source.language import (
    LANES,
    Floats,
    Int,
    helper,
    kernel,
    load,
    splat,
    store,
)


@helper
def _sigmoid(x: Any) -> Any:
    return 0.5 + 0.5 * tanh(0.5 * x)


@kernel
def choose_rows(
    to: Floats, flags: Floats, chosen: Floats, other: Floats, rows: Int, size: Int
) -> None:
    """Copy each row from `chosen` if its flag is set, and otherwise from `other`."""
    for row in range(rows):
        source = chosen if flags[row] else other
        for i in range(0, size, LANES):
            store(to + row * size + i, load(source + row * size + i, LANES, size - i), size - i)


@kernel
def gru_step(
    states: Floats, gates: Floats, inputs: Floats, olds: Floats, rows: Int, units: Int
) -> None:
    """`gates` leaves with reset, keep, the candidate's part of the product, and the candidate."""
    for row in range(rows):
        for i in range(0, units, LANES):
            left, at = units - i, row * units + i
            own, given = gates + row * 4 * units + i, inputs + row * 3 * units + i
            reset = _sigmoid(load(given, LANES, left) + load(own, LANES, left))
            keep = _sigmoid(load(given + units, LANES, left) + load(own + units, LANES, left))
            recalled = load(own + 2 * units, LANES, left)
            new = tanh(load(given + 2 * units, LANES, left) + reset * recalled)
            store(states + at, new + keep * (load(olds + at, LANES, left) - new), left)
            store(own, reset, left)
            store(own + units, keep, left)
            store(own + 3 * units, new, left)


@kernel
def gru_gradient(
    of_inputs: Floats,
    of_products: Floats,
    later: Floats,
    of_states: Floats,
    gates: Floats,
    olds: Floats,
    rows: Int,
    units: Int,
) -> None:
    for row in range(rows):
        for i in range(0, units, LANES):
            left, at, to = units - i, row * units + i, row * 3 * units + i
            own = gates + row * 4 * units + i
            reset, keep = load(own, LANES, left), load(own + units, LANES, left)
            recalled, new = load(own + 2 * units, LANES, left), load(own + 3 * units, LANES, left)
            of_state = load(of_states + at, LANES, left) + load(later + at, LANES, left)
            of_new = of_state * (1 - keep) * (1 - new * new)
            of_reset = of_new * recalled * reset * (1 - reset)
            of_keep = of_state * (load(olds + at, LANES, left) - new) * keep * (1 - keep)
            store(later + at, of_state * keep, left)
            store(of_inputs + to, of_reset, left)
            store(of_inputs + to + units, of_keep, left)
            store(of_inputs + to + 2 * units, of_new, left)
            store(of_products + to, of_reset, left)
            store(of_products + to + units, of_keep, left)
            store(of_products + to + 2 * units, of_new * reset, left)


@kernel
def lstm_step(
    states: Floats, gates: Floats, inputs: Floats, olds: Floats, rows: Int, units: Int
) -> None:
    """`gates` leaves with input, keep, output, the candidate, and the new cell's tanh."""
    for row in range(rows):
        own, given = gates + row * 5 * units, inputs + row * 4 * units
        for i in range(0, 3 * units, LANES):
            left = 3 * units - i
            sums = load(given + i, LANES, left) + load(own + i, LANES, left)
            store(own + i, _sigmoid(sums), left)
        for i in range(0, units, LANES):
            left, at, candidate = units - i, row * 2 * units + i, 3 * units + i
            new = tanh(load(given + candidate, LANES, left) + load(own + candidate, LANES, left))
            kept = load(own + units + i, LANES, left) * load(olds + at + units, LANES, left)
            cell = kept + load(own + i, LANES, left) * new
            shown = tanh(cell)
            store(states + at, load(own + 2 * units + i, LANES, left) * shown, left)
            store(states + at + units, cell, left)
            store(own + candidate, new, left)
            store(own + candidate + units, shown, left)


@kernel
def lstm_gradient(
    of_inputs: Floats,
    of_products: Floats,
    later: Floats,
    of_states: Floats,
    gates: Floats,
    olds: Floats,
    rows: Int,
    units: Int,
) -> None:
    for row in range(rows):
        for i in range(0, units, LANES):
            left, at, to = units - i, row * 2 * units + i, row * 4 * units + i
            own, cell = gates + row * 5 * units + i, at + units
            admit, keep = load(own, LANES, left), load(own + units, LANES, left)
            show, new = load(own + 2 * units, LANES, left), load(own + 3 * units, LANES, left)
            shown = load(own + 4 * units, LANES, left)
            of_output = load(of_states + at, LANES, left) + load(later + at, LANES, left)
            of_cell = load(of_states + cell, LANES, left) + load(later + cell, LANES, left)
            of_cell += of_output * show * (1 - shown * shown)
            store(later + at, splat(0, LANES), left)
            store(later + cell, of_cell * keep, left)
            of_sums = (
                of_cell * new * admit * (1 - admit),
                of_cell * load(olds + cell, LANES, left) * keep * (1 - keep),
                of_output * shown * show * (1 - show),
                of_cell * admit * (1 - new * new),
            )
            for gate in range(4):
                store(of_inputs + to + gate * units, of_sums[gate], left)
                store(of_products + to + gate * units, of_sums[gate], left)
