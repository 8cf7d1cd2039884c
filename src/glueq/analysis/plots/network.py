"""What a network has learnt: its first layer's weights, and its Q-values over a grid world."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator

from glueq.analysis.plots import style

_MAX_FILTERS, _MAX_PLANES = 64, 12
_FILTERS_ACROSS = 16
_TILE_INCHES = 0.5
_COLOURS = "RdBu_r"

_ENDINGS = ("goal", "hole")
_MAX_LETTERED_SIDE, _MAX_ARROWED_SIDE = 8, 30
_BOARD_POINTS = 320
_ARROWS = {(-1, 0): "↑", (1, 0): "↓", (0, 1): "→", (0, -1): "←"}
_SOLID, _ENDING = "#333333", "#EEEEEE"


def plot_first_layer(
    subject: str, weights: np.ndarray, history_frames: int, reads_differences: bool
) -> Figure:
    """The first layer's weights: [filters, planes, rows, columns], or [units, inputs]."""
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
    names = _plane_names(planes, history_frames, reads_differences)[-_MAX_PLANES:]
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


def _plane_names(planes: int, history_frames: int, reads_differences: bool) -> list[str]:
    frames = [f"t − {age}" if age else "t" for age in reversed(range(history_frames))]
    if reads_differences:
        frames[:-1] = [f"Δ({frame})" for frame in frames[:-1]]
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


Place: TypeAlias = tuple[int, int]  # row, column


class Grid:
    """A grid task's `layout` with a network's `q_values`: [B, history, ...] -> [B, actions]."""

    def __init__(
        self,
        layout: Mapping[str, Any],
        q_values: Callable[[np.ndarray], np.ndarray],
        history_frames: int,
        frame_skip: int,
    ) -> None:
        self.layout, self.history_frames = layout, history_frames
        self.side = max(layout["rows"], layout["columns"])
        self.cells = {cell["place"]: cell for cell in layout["cells"]}
        self._q_values, self._frame_skip = q_values, frame_skip

    def values(self) -> dict[Place, np.ndarray]:
        """The Q-values of each cell in which one can act, as if an episode began there."""
        places = [place for place, cell in self.cells.items() if cell["kind"] not in _ENDINGS]
        batch = [[self.cells[place]["observation"]] * self.history_frames for place in places]
        return dict(zip(places, self._q_values(np.array(batch)), strict=True))

    def greedy_path(self) -> list[Place]:
        """The greedy walk from the first start, until it ends or begins to repeat itself."""
        path = [self.layout["starts"][0]]
        history, seen = (path[0],) * self.history_frames, set()
        while history not in seen and self.cells[path[-1]]["kind"] not in _ENDINGS:
            seen.add(history)
            stack = np.array([[self.cells[place]["observation"] for place in history]])
            action = self._q_values(stack)[0].argmax()
            for _ in range(self._frame_skip):
                if self.cells[path[-1]]["kind"] not in _ENDINGS:
                    path.append(self.cells[path[-1]]["leads_to"][action])
            history = (*history[1:], path[-1])
        return path


def plot_heat_map(subject: str, grid: Grid) -> Figure:
    """Each cell's best Q-value and greedy action, and the greedy path from the start."""
    rows, columns = grid.layout["rows"], grid.layout["columns"]
    values = grid.values()
    best = np.full((rows, columns), np.nan)
    for place, each in values.items():
        best[place] = each.max()
    is_dark = best <= np.nanmin(best) + 0.55 * (np.nanmax(best) - np.nanmin(best))

    with style.drawing(6.4, max(5 * min(rows / columns, 1.3), 1.5) + 1.1) as figure:
        figure.suptitle(subject, weight="bold", size=10)
        axes = figure.subplots()
        image = axes.imshow(best, interpolation="nearest")
        figure.colorbar(image, label="Best Q-value (discounted reward)")
        axes.set(xlabel="Column", ylabel="Row", facecolor=_SOLID)
        if grid.history_frames > 1:
            note = "Each cell is valued as if the episode began there"
            axes.set_title(note, weight="normal", size=9)
        axes.grid(False)
        axes.spines[:].set_visible(True)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))

        for place in grid.cells:
            _draw_cell(axes, grid, place, values.get(place), "white" if is_dark[place] else "black")
        _draw_walls(axes, grid)
        _draw_path(axes, grid)
        figure.legend(loc="outside lower center")
    return figure


def _draw_cell(
    axes: Axes, grid: Grid, place: Place, values: np.ndarray | None, colour: str
) -> None:
    """Draw one cell. Its text goes in the corners, because the path crosses the middle."""

    def write(text: str, right: float, down: float, share_of_cell: float) -> None:
        size = min(share_of_cell * _BOARD_POINTS / grid.side, 16)
        axes.text(
            column + right, row + down, text, color=colour, size=size, ha="center", va="center"
        )

    (row, column), kind = place, grid.cells[place]["kind"]
    if kind in _ENDINGS:
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, color=_ENDING, lw=0))
    arrow = "" if values is None else _ARROWS[grid.layout["moves"][values.argmax()]]
    if grid.side <= _MAX_LETTERED_SIDE:
        write(arrow, 0.26, 0.27, 0.28)
        write(kind * (kind != "free"), -0.25, 0.27, 0.15)
        if values is not None:
            write(f"{values.max():.2f}".replace("-", "−"), -0.245, -0.27, 0.125)
    elif grid.side <= _MAX_ARROWED_SIDE:
        write(arrow if kind == "free" else kind[0].upper(), 0, 0, 0.6)


def _draw_walls(axes: Axes, grid: Grid) -> None:
    """A wall joins the two corners that its cells share."""
    ends = [
        [(second[1] - 0.5, second[0] - 0.5), (first[1] + 0.5, first[0] + 0.5)]
        for first, second in grid.layout["walls"]
    ]
    width = min(30 / grid.side, 4)
    for colour, points in (("white", 1.5 * width), ("black", width)):  # seen on dark cells too
        lines = LineCollection(ends, color=colour, linewidth=points, capstyle="projecting")
        axes.add_collection(lines, autolim=False)


def _draw_path(axes: Axes, grid: Grid) -> None:
    walk = grid.greedy_path()
    moves = f"{len(walk) - 1:,} move{'s' * (len(walk) > 2)}"
    fates = {"goal": f"reaches the goal in {moves}", "hole": f"falls into a hole in {moves}"}
    fate = fates.get(grid.cells[walk[-1]]["kind"], "never ends")
    width = min(30 / grid.side, 2.5)
    axes.plot(
        *np.transpose(walk)[::-1],
        color=style.COLOURS[1],
        linewidth=width,
        marker="o",
        markevery=[0],
        markersize=2 * width + 3,
        path_effects=[withStroke(linewidth=1.8 * width, foreground="white")],
        label=f"the greedy path from the dot {fate}",
    )
