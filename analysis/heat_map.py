"""The best Q-value in each cell of a grid world or maze, and the greedy path through it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator

from glueq.analysis import style

Place: TypeAlias = tuple[int, int]  # row, column

_ENDINGS = ("goal", "hole")
_MAX_LETTERED_SIDE, _MAX_ARROWED_SIDE = 8, 30
_BOARD_POINTS = 320
_ARROWS = {(-1, 0): "↑", (1, 0): "↓", (0, 1): "→", (0, -1): "←"}
_SOLID, _ENDING = "#333333", "#EEEEEE"


class Grid:
    """A task's `layout`, and a network's `q_values` for batch × history × observation."""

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
        """Of each cell in which one can act, as if an episode began there."""
        places = [place for place, cell in self.cells.items() if cell["kind"] not in _ENDINGS]
        batch = [[self.cells[place]["observation"]] * self.history_frames for place in places]
        return dict(zip(places, self._q_values(np.array(batch)), strict=True))

    def greedy_path(self) -> list[Place]:
        """From the first start, until the episode ends or the walker begins to repeat itself."""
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
    """Words go in the corners, since the path runs through the middles of a cell's sides."""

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
