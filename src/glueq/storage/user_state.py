"""The value of a user's `get_state()`, packed so that it comes back with the same types.

It is a pickle of plain values, in which each container is a list that begins with its type's name.
"""

import collections
from typing import Any

import numpy as np

from glueq.common.errors import BadInputError
from glueq.common.user_code import hook
from glueq.storage import inert_pickle

_ATOMS = (type(None), bool, int, float, str, bytes)
_COLLECTIONS: dict[str, Any] = {each.__name__: each for each in (list, tuple, set, frozenset)}
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


def pack(state: Any, role: str) -> np.ndarray:
    """A `get_state()` value as an array of bytes. `role` names its owner in an error."""
    try:
        packed = inert_pickle.dumps(_encode(state, 0))
        inert_pickle.loads(packed)  # better to meet the reader's limits now than on resuming
    except inert_pickle.PickleError as error:
        raise BadInputError(
            f"the {role}'s get_state() gave a value that {error}; glueq saves only numbers, "
            "text, numeric arrays (best for bulk), and lists, tuples, sets and dicts of them"
        ) from None
    return np.frombuffer(packed, np.uint8)


def unpack(packed: np.ndarray) -> Any:
    """The value that `pack` was given, with the same types."""
    return _decode(inert_pickle.loads(packed.tobytes()))


def can_save(instance: Any) -> bool:
    """Whether the object has a `get_state()` and a `set_state(state)`."""
    return all((hook(instance, "get_state"), hook(instance, "set_state", 1)))


def _encode(value: Any, depth: int) -> Any:
    # By exact type: a defaultdict or a named tuple would come back as something else.
    kind = type(value)
    if kind in _ATOMS:
        return value
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf":
        return value
    if depth >= inert_pickle.MAX_DEPTH:
        raise inert_pickle.PickleError(f"is nested more than {inert_pickle.MAX_DEPTH} deep")
    if kind is dict:
        items = [part for pair in value.items() for part in pair]
    elif kind is collections.deque:
        items = [value.maxlen, *value]
    elif kind is np.random.Generator and type(value.bit_generator).__name__ in _BIT_GENERATORS:
        items = [value.bit_generator.state]
    elif kind in _COLLECTIONS.values():
        items = value
    else:
        what = f"an array of {value.dtype}" if kind is np.ndarray else f"a {kind.__name__}"
        raise inert_pickle.PickleError(f"holds {what}")
    return [kind.__name__, *(_encode(item, depth + 1) for item in items)]


def _decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    match [_decode(item) for item in value]:
        case ["dict", *items]:
            return dict(zip(items[::2], items[1::2], strict=True))
        case ["deque", length, *items]:
            return collections.deque(items, length)
        case ["Generator", {"bit_generator": name} as state] if name in _BIT_GENERATORS:
            bits = getattr(np.random, name)()
            bits.state = state
            return np.random.Generator(bits)
        case [str(name), *items] if name in _COLLECTIONS:
            return _COLLECTIONS[name](items)
    raise BadInputError("the checkpoint holds a get_state() value that glueq cannot read")
