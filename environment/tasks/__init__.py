"""The small built-in tasks: Gymnasium ids under `glueq/`."""

from collections.abc import Sequence
from typing import Any

import gymnasium

# By id: the entry point in this package, its keywords, and the limit on an episode's steps.
_TASKS: dict[str, tuple[str, dict[str, Any], int | None]] = {
    "glueq/Catch-v0": ("catch:Catch", {}, None),
    "glueq/GridWorld-2x2-v0": ("grids:GridWorld", {"rows": "SH/.G"}, 100),
    "glueq/GridWorld-4x4-v0": ("grids:GridWorld", {"rows": "S.../.H.H/...H/H..G"}, 100),
    "glueq/Maze-5x5-v0": ("grids:Maze", {}, 2_000),
    "glueq/CheeseMaze-v0": ("grids:CheeseMaze", {}, 300),
    "glueq/Tiger-v0": ("guessing:Tiger", {}, 300),
    "glueq/Voicemail-v0": ("guessing:Voicemail", {}, 300),
    "glueq/Random-v0": ("noise:Noise", {}, None),
}


def register() -> None:
    """Register the `glueq/` ids with Gymnasium."""
    for name, (entry_point, keywords, steps) in _TASKS.items():
        if name not in gymnasium.registry:
            gymnasium.register(
                name,
                f"glueq.environment.tasks.{entry_point}",
                max_episode_steps=steps,
                kwargs=keywords,
            )


def layout_of(name: str, arguments: Sequence[str] = ()) -> dict[str, Any] | None:
    """`Grid.layout()` for a task's name and `--env-arg`s; None unless it is a grid of ours."""
    from glueq.environment.factory import Factory
    from glueq.environment.tasks.grids import Grid

    if name.lower() not in {n for id_ in _TASKS for n in (id_.lower(), id_.lower()[:-3])}:
        return None
    core = Factory(name, arguments)().layers()[-1]
    return core.layout() if isinstance(core, Grid) else None
