"""The small built-in tasks: Gymnasium ids under `glueq/`."""

from typing import Any

import gymnasium

# By id: the entry point in this package, its keywords, and the limit on an episode's steps.
TASKS: dict[str, tuple[str, dict[str, Any], int | None]] = {
    "glueq/Catch-v0": ("catch:Catch", {}, None),
    "glueq/GridWorld-2x2-v0": ("grids:GridWorld", {"rows": "SH/.G"}, 100),
    "glueq/GridWorld-4x4-v0": ("grids:GridWorld", {"rows": "S.../.H.H/...H/H..G"}, 100),
    "glueq/Maze-5x5-v0": ("grids:Maze", {}, 2_000),
    "glueq/CheeseMaze-v0": ("grids:CheeseMaze", {}, 300),
    "glueq/Tiger-v0": ("guessing:Tiger", {}, 300),
    "glueq/Voicemail-v0": ("guessing:Voicemail", {}, 300),
    "glueq/DeepSea-v0": ("deep_sea:DeepSea", {}, None),
    "glueq/Random-v0": ("noise:Noise", {}, None),
}


def register() -> None:
    """Register the `glueq/` ids with Gymnasium."""
    for name, (entry_point, keywords, steps) in TASKS.items():
        if name not in gymnasium.registry:
            gymnasium.register(
                name,
                f"glueq.environment.tasks.{entry_point}",
                max_episode_steps=steps,
                kwargs=keywords,
            )
