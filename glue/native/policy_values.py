"""Between the values that a policy client's user holds and those that travel."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from glueq.glue.spaces import Dict, Discrete, Space, Tuple, as_array


def plain(value: Any) -> Any:
    """Maps, lists, numbers and arrays, in place of whatever is like them."""
    if isinstance(value, np.ndarray | np.generic | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [plain(part) for part in value]
    return as_array(value)


def in_form_of(space: Space, value: Any) -> Any:
    """Tuples travel as lists, and arrays arrive read-only."""
    if isinstance(space, Dict):
        return {key: in_form_of(part, value[key]) for key, part in space.parts.items()}
    if isinstance(space, Tuple):
        return tuple(map(in_form_of, space.parts, value))
    return value if isinstance(space, Discrete) else np.array(value)
