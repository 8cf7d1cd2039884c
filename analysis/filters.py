"""The weights of a network's first layer."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from glueq.analysis import style

_MAX_FILTERS, _MAX_PLANES = 64, 12
_FILTERS_ACROSS = 16
_TILE_INCHES = 0.5
_COLOURS = "RdBu_r"


def plot_first_layer(subject: str, weights: np.ndarray, history_frames: int) -> Figure:
    """`weights` is filters × planes × rows × columns, or else units × inputs."""
    scale = CenteredNorm(0, float(np.abs(weights).max()) or 1.0)
    if weights.ndim == 2:
        with style.drawing(8, 4) as figure:
            axes = figure.subplots()
            image = axes.imshow(weights.T, _COLOURS, scale, aspect="auto", interpolation="nearest")
            axes.set(title=f"{subject}: first layer", xlabel="Unit", ylabel="Input")
            axes.grid(False)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            figure.colorbar(image, label="Weight")
        return figure

    count, planes, rows, columns = weights.shape
    names = _plane_names(planes, history_frames)[-_MAX_PLANES:]
    shown = weights[:_MAX_FILTERS, -_MAX_PLANES:]
    across = min(len(shown), _FILTERS_ACROSS if columns <= 16 else _FILTERS_ACROSS // 2)
    blocks, tile = math.ceil(len(shown) / across), _TILE_INCHES * (1 if across > 8 else 2)
    block_inches = len(names) * tile * min(rows / columns, 2) + 0.35
    part = f", the first {len(shown)} of {count}" * (len(shown) < count)
    part += f", {len(names)} of {planes} planes" * (len(names) < planes)
    with style.drawing(max(across * tile + 2, 6.5), blocks * block_inches + 0.8) as figure:
        grid = figure.subplots(blocks, squeeze=False)[:, 0]
        for block, axes in enumerate(grid):
            first = block * across
            _draw_block(axes, shown[first : first + across], first, across, names, scale)
        grid[0].set_title(f"{subject}: first layer ({rows}×{columns}{part})")
        grid[-1].set_xlabel("Filter")
        figure.colorbar(
            grid[0].images[0], ax=grid, label="Weight", shrink=0.8, aspect=15 + 5 * blocks
        )
    return figure


def _plane_names(planes: int, history_frames: int) -> list[str]:
    frames = [f"t − {age}" if age else "t" for age in reversed(range(history_frames))]
    channels = planes // history_frames
    if channels == 1:
        return frames
    colours = "RGB" if channels == 3 else range(channels)
    return [f"{frame}, {colour}" for frame in frames for colour in colours]


def _draw_block(
    axes: Axes, filters: np.ndarray, first: int, across: int, names: list[str], scale: CenteredNorm
) -> None:
    gap = max(filters.shape[3] // 10, 1)
    padding = ((0, across - len(filters)), (0, 0), (0, gap), (0, gap))
    tiles = np.pad(filters.astype(float), padding, constant_values=np.nan)
    rows, columns = tiles.shape[2:]
    mosaic = tiles.transpose(1, 2, 0, 3).reshape(len(names) * rows, across * columns)
    axes.imshow(mosaic, _COLOURS, scale, interpolation="nearest")
    numbers = np.arange(len(filters))
    axes.set_xticks(numbers * columns + (columns - gap - 1) / 2, map(str, first + numbers))
    axes.set_yticks(np.arange(len(names)) * rows + (rows - gap - 1) / 2, names)
    axes.set_ylabel("Frame")
    axes.tick_params(length=0)
    axes.grid(False)
    axes.spines[:].set_visible(False)
