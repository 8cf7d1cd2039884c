"""What an environment's wrappers learn in training, such as a normaliser's statistics.

A wrapper goes by its class's name, with `#2` after a second of that name. Running moments are one
array: count, mean and variance along its first axis.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import numpy as np

from glueq.glue.spaces import Columns

NORMALISER = "NormalizeObservation"

UpdateMode: TypeAlias = Literal["share", "train", "freeze"]
"""`share` gives only the moments, and may come in mid-episode. The others give all the state,
between episodes; after `freeze`, each episode begins from it."""


class Normaliser(msgspec.Struct, frozen=True):
    """Gymnasium's `NormalizeObservation`, where a policy can do its work without the wrapper."""

    moments: str  # its key in `WrapperState.moments`
    epsilon: Annotated[float, msgspec.Meta(ge=0)]
    dtype: Literal["float32", "float64"]  # which holds the observations that it takes


class WrapperState(msgspec.Struct):
    moments: Columns = {}  # by "wrapper/attribute"
    attributes: Columns = {}  # by wrapper: its other data, packed as a user's `get_state()` is
    observers: list[str] = []  # the wrappers whose state changes the observations
    normaliser: Normaliser | None = None

    def to_state(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self) | {"normaliser": msgspec.to_builtins(self.normaliser)}

    def mean_and_deviation(self) -> tuple[np.ndarray, np.ndarray]:
        """What the `normaliser` subtracts, and what it then divides by."""
        assert self.normaliser is not None
        _, mean, variance = self.moments[self.normaliser.moments]
        return mean, np.sqrt(variance + self.normaliser.epsilon)

    def normalise(self, observations: np.ndarray) -> np.ndarray:
        mean, deviation = self.mean_and_deviation()
        return ((observations - mean) / deviation).astype(np.float32)


class WrapperReport(msgspec.Struct):
    """One parallel environment's."""

    copy: int
    state: WrapperState
    shared_moments: Columns  # those that it was last given, to which it has added its own


class WrapperUpdate(msgspec.Struct):
    copies: list[int]
    state: WrapperState
    mode: UpdateMode


def merged(shared: Columns, reports: Sequence[WrapperReport]) -> Columns:
    """The shared moments, with what each environment has seen since it was last given them."""
    result = dict(shared)
    for key in dict.fromkeys(key for report in reports for key in report.state.moments):
        terms = []
        for report in reports:
            if key in report.state.moments:
                now = report.state.moments[key]
                before = report.shared_moments.get(key, np.zeros(3))
                terms += [(1, now), (-1, before)]
        terms.append((1, shared.get(key, terms[1][1])))
        result[key] = _signed_sum(terms)
    return result


def _signed_sum(terms: list[tuple[int, np.ndarray]]) -> np.ndarray:
    """The moments of the samples behind each term, added or taken away as its sign says."""
    centre = terms[0][1][1]  # sums about a nearby point lose no digits
    count = sum(sign * n for sign, (n, _, _) in terms)
    if not np.all(count > 0):
        return terms[0][1]
    shift = sum(sign * n * (mean - centre) for sign, (n, mean, _) in terms) / count
    squares = sum(sign * n * (var + (mean - centre) ** 2) for sign, (n, mean, var) in terms)
    return as_moments(count, centre + shift, np.maximum(squares / count - shift**2, 0))


def as_moments(count: object, mean: object, variance: object) -> np.ndarray:
    parts = [np.asarray(part, float) for part in (count, mean, variance)]
    return np.array(np.broadcast_arrays(*parts))
