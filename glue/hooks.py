"""The optional methods that glueq looks for on users' environments and agents."""

import inspect
from collections.abc import Callable
from typing import Any


def hook(instance: Any, name: str, arguments: int = 0) -> Callable[..., Any] | None:
    """The method of this name, if it takes this many arguments.

    One that does not has the name for another purpose, as MuJoCo's `set_state(qpos, qvel)` has.
    """
    method = getattr(instance, name, None)
    if not callable(method):
        return None
    try:
        inspect.signature(method).bind(*[None] * arguments)
    except TypeError:
        return None
    except ValueError:  # compiled code may not say
        pass
    return method
