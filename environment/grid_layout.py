"""The layout of a built-in grid world, which heat maps and the names of its actions need."""

from collections.abc import Sequence
from typing import Any

from glueq.environment.factory import Factory
from glueq.environment.tasks import TASKS
from glueq.environment.tasks.grids import Grid


def layout_of(name: str, arguments: Sequence[str] = ()) -> dict[str, Any] | None:
    """Return `Grid.layout()` for a task's name and `--env-arg`s, or None if it is no such grid."""
    if name.lower() not in {n for id_ in TASKS for n in (id_.lower(), id_.lower()[:-3])}:
        return None
    core = Factory(name, arguments)().layers()[-1]
    return core.layout() if isinstance(core, Grid) else None
