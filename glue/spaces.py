"""What observations and actions look like, and how their values become named arrays.

A space is a tree. Its leaves are named by their paths ("camera", "joints/0"; "" where the space
is a single leaf). One value is a `Row`, an array for each leaf; a batch is `Columns`, the same
with a leading axis.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import msgspec
import numpy as np

from glueq.glue.errors import BadInputError

Row: TypeAlias = dict[str, np.ndarray]
Columns: TypeAlias = dict[str, np.ndarray]


class Box(msgspec.Struct, frozen=True, tag="box"):
    """An array. A bound is one number for all its elements, or one for each, in C order."""

    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...] = (-math.inf,)
    high: tuple[float, ...] = (math.inf,)


class Discrete(msgspec.Struct, frozen=True, tag="discrete"):
    """One of `count` consecutive integers."""

    count: int
    first: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def dtype(self) -> str:
        return "int64"

    @property
    def counts(self) -> tuple[int, ...]:
        return (self.count,)

    @property
    def firsts(self) -> tuple[int, ...]:
        return (self.first,)


class MultiDiscrete(msgspec.Struct, frozen=True, tag="multi_discrete"):
    """An array of `Discrete` values. `counts` and `firsts` run over its elements in C order."""

    shape: tuple[int, ...]
    counts: tuple[int, ...]
    firsts: tuple[int, ...]

    @property
    def dtype(self) -> str:
        return "int64"


class Dict(msgspec.Struct, frozen=True, tag="dict"):
    parts: dict[str, "Space"]


class Tuple(msgspec.Struct, frozen=True, tag="tuple"):
    parts: tuple["Space", ...]


Leaf: TypeAlias = Box | Discrete | MultiDiscrete
Space: TypeAlias = Box | Discrete | MultiDiscrete | Dict | Tuple

UNDECLARED = Dict({})
"""The space of a peer whose values the glue passes on without looking at them."""


def as_array(value: Any) -> np.ndarray:
    """As `np.asarray`, also for torch tensors with a gradient or on a GPU, and lists of them."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        is_narrow_float = value.is_floating_point() and value.element_size() < 4  # as bfloat16 is
        return (value.float() if is_narrow_float else value).numpy()
    try:
        return np.asarray(value)
    except (TypeError, RuntimeError):
        if not isinstance(value, Sequence):
            raise
        return np.asarray([as_array(item) for item in value])


def leaves(space: Space, path: str = "") -> dict[str, Leaf]:
    if not isinstance(space, Dict | Tuple):
        return {path: space}
    return {
        name: leaf
        for key, part in _parts(space)
        for name, leaf in leaves(part, _join(path, key)).items()
    }


def split(space: Space, value: Any, what: str, path: str = "") -> dict[str, Any]:
    """The part of `value` that belongs to each leaf. `what` names the value if it does not fit."""
    if not isinstance(space, Dict | Tuple):
        return {path: value}
    parts: dict[str, Any] = {}
    for key, part in _parts(space):
        try:
            element = value[key]
        except (LookupError, TypeError):
            raise BadInputError(
                f"the {what} lacks the part {_join(path, key)!r} that its space declares"
            ) from None
        parts |= split(part, element, what, _join(path, key))
    return parts


def to_row(space: Space, value: Any, what: str) -> Row:
    """Copy `value` into arrays of the space's shapes and types."""
    if not isinstance(space, Dict | Tuple):
        return {"": _to_array(space, value, what)}
    parts = split(space, value, what)
    return {
        name: _to_array(leaf, parts[name], f"{what} {name!r}")
        for name, leaf in leaves(space).items()
    }


def from_row(space: Space, row: Mapping[str, np.ndarray], path: str = "") -> Any:
    """The value as users' code expects it: ints, writable arrays, dictionaries and tuples."""
    if isinstance(space, Discrete):
        return int(row[path])
    if isinstance(space, Box | MultiDiscrete):
        return np.array(row[path])
    parts = {key: from_row(part, row, _join(path, key)) for key, part in _parts(space)}
    return parts if isinstance(space, Dict) else tuple(parts.values())


def nest(space: Space, columns: Columns, path: str = "") -> Any:
    """A copy of a batch: one array or, for a space with parts, a dictionary or tuple of arrays."""
    if not isinstance(space, Dict | Tuple):
        return np.array(columns[path])
    parts = {key: nest(part, columns, _join(path, key)) for key, part in _parts(space)}
    return parts if isinstance(space, Dict) else tuple(parts.values())


def stack_rows(rows: Sequence[Row]) -> Columns:
    if len(rows) == 1:
        return {name: array[np.newaxis] for name, array in rows[0].items()}
    return {name: np.array([row[name] for row in rows]) for name in rows[0]} if rows else {}


def row_of(columns: Columns, index: int) -> Row:
    return {name: column[index, ...] for name, column in columns.items()}


def describe(space: Space) -> str:
    """The space in a few words, for messages."""
    match space:
        case Box():
            return f"{'×'.join(map(str, space.shape)) or 1} {space.dtype}"
        case Discrete():
            return f"one of {space.count}"
        case MultiDiscrete():
            return f"one of {'×'.join(map(str, space.counts))}"
        case Dict():
            return "{" + ", ".join(f"{k}: {describe(v)}" for k, v in space.parts.items()) + "}"
        case Tuple():
            return "(" + ", ".join(map(describe, space.parts)) + ")"


def _parts(space: Dict | Tuple) -> list[tuple[Any, Space]]:
    return list(space.parts.items() if isinstance(space, Dict) else enumerate(space.parts))


def _join(path: str, key: str | int) -> str:
    return f"{path}/{key}" if path else str(key)


def _to_array(leaf: Leaf, value: Any, what: str) -> np.ndarray:
    try:
        array = np.array(as_array(value), order="C")
        if array.dtype != leaf.dtype:
            array = _converted(array, np.dtype(leaf.dtype))
    except (TypeError, ValueError, OverflowError):
        shown = " ".join(f"{value!r:.60}".split())
        raise BadInputError(f"the {what} is {shown}, but its space says {describe(leaf)}") from None
    if array.shape == leaf.shape:
        return array
    if array.size == math.prod(leaf.shape) == 1:
        return array.reshape(leaf.shape)
    raise BadInputError(f"the {what} has shape {array.shape}, but its space says {leaf.shape}")


def _converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Reals may be rounded to reals. NumPy would also make 0.5 a 0, 300 a byte and None a NaN."""
    if array.dtype.kind not in "biuf":
        raise TypeError
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if dtype.kind != "f" and (converted != array).any():
        raise ValueError
    return converted
