"""Gathers what each kind of plot needs, and hands it to `analysis`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from glueq.agent.registry import why_not_returns
from glueq.analysis.dashboard import Moment
from glueq.analysis.plots import returns, style
from glueq.analysis.plots.network import Grid, plot_first_layer, plot_heat_map
from glueq.common.errors import BadInputError
from glueq.common.notices import without_repeated_notices
from glueq.common.settings import flag, names_in
from glueq.config.commands import (
    PLAY_FLAGS,
    ComparisonSettings,
    CurveSettings,
    FigureSettings,
    PlotSettings,
)
from glueq.config.options import pick
from glueq.environment.grid_layout import layout_of
from glueq.play.evaluation import playing
from glueq.play.watch import moments, valuation_of
from glueq.reports.study import Study
from glueq.storage import run_folder
from glueq.storage.files import check_output, with_home
from glueq.storage.network_file import NetworkFile, read_network, resolve_network_path

_RETURN_STEPS = 5000  # after which `--kind returns` starts no more episodes
_ACROSS_GAMES = ("rom", *names_in(ComparisonSettings, FigureSettings))
_FLAGS_OF_KIND = {
    "curves": {*_ACROSS_GAMES, *names_in(CurveSettings)} - {"at_frames", "statistics"},
    "aggregates": _ACROSS_GAMES,
    "aggregate-curves": (*_ACROSS_GAMES, "against"),
    "profile": {*_ACROSS_GAMES} - {"statistics"},
    "improvement": {*_ACROSS_GAMES} - {"statistics", "baselines"},
    "filters": ("epoch",),
    "heat-map": ("epoch",),
    "episode": ("epoch", "load_code", *PLAY_FLAGS),
    "returns": ("epoch", "episodes", "load_code", *PLAY_FLAGS),
}


@without_repeated_notices()
def make_plot(paths: Sequence[Path], flags: Mapping[str, Any]) -> Figure:
    """The figure of the kind that the flags name. It is written to `out`, if they have one."""
    own = PlotSettings.take_from(flags)
    for name in flags:
        if name not in ("out", "kind", "quiet", *_FLAGS_OF_KIND[own.kind]):
            raise BadInputError(f"{flag(name)} has no meaning for --kind {own.kind}")
    if own.out:
        check_output(Path(own.out), style.FIGURE_SUFFIXES)
    if "epoch" in _FLAGS_OF_KIND[own.kind]:
        figure = _plot_network(paths, own, flags)
    else:
        figure = _plot_runs(Study(paths, flags), own.kind, flags.get("against", "frames"))
    if own.out:
        style.save(figure, Path(own.out))
    return figure


def _plot_runs(study: Study, kind: str, against: str) -> Figure:
    if kind == "curves":
        curves = study.curves
        if not any(run.results or run.learning for run in study.runs):
            raise BadInputError("there is nothing to draw yet: no episode or evaluation has ended")
        if not any(panel.seeds for panel in curves.panels):
            names = " or ".join(curve.title for curve in curves.curves) or "score"
            raise BadInputError(f"there is nothing to draw: no run has recorded its {names}")
        study.warn(curves.baselines, of_comparisons=False)
        return curves.figure(study.look)
    if against not in ("frames", "time"):
        raise BadInputError(f"--kind {kind} draws --against frames or time, not {against}")
    shown = []
    for each in study.comparisons:
        if kind in ("aggregates", "profile"):
            shown += each.published
        elif kind == "aggregate-curves" and against == "frames":
            shown += [baseline for row in each.curve_standings for baseline in row.baselines]
    study.warn(shown)
    return (
        study.plots.curves(against) if kind == "aggregate-curves" else getattr(study.plots, kind)()
    )


def _plot_network(paths: Sequence[Path], own: PlotSettings, flags: Mapping[str, Any]) -> Figure:
    if len(paths) > 1:
        raise BadInputError(f"--kind {own.kind} draws one network, but {len(paths)} are named")
    path = Path(with_home(paths[0]))
    if own.load_code and own.epoch is not None:
        raise BadInputError("--load-code plays a run's best network; with --epoch, give --env")
    file = path if own.epoch is None else _network_of_epoch(path, own.epoch)
    if own.kind == "filters":
        return _plot_filters(read_network(file))
    if own.kind == "heat-map":
        return _plot_heat_map(file)
    # Opening a run folder loads the code that it keeps, and opening a network file never does.
    if file.is_dir() and not own.load_code:
        file = resolve_network_path(file)
    return _plot_play(file, own, pick(flags, PLAY_FLAGS))


def _network_of_epoch(run: Path, epoch: int) -> Path:
    if not run.is_dir():
        raise BadInputError(f"--epoch needs a run folder, which {run} is not")
    saved = run_folder.epoch_networks(run)
    if epoch not in saved:
        have = f"; it has epochs {min(saved)} to {max(saved)}" if saved else ""
        raise BadInputError(f"{run} has no network of epoch {epoch}{have}")
    return saved[epoch]


def _subject(network: NetworkFile) -> str:
    name = network.task.name if network.task else "The network"
    return name if network.step is None else f"{name} after {network.step:,} steps"


def _plot_filters(network: NetworkFile) -> Figure:
    layers = [array for name, array in network.weights.items() if name.endswith(".weight")]
    if not layers:
        raise BadInputError("the network has no layers, so it has no filters to draw")
    weights = next((layer for layer in layers if layer.ndim == 4), layers[0])
    history, branch = network.architecture.history_frames, network.architecture.branches[0]
    image_shape = (history, *branch.frame_shape)
    if (
        weights.ndim == 2
        and branch.kind == "picture"
        and weights.shape[1] == math.prod(image_shape)
    ):
        planes = weights.reshape(len(weights), *image_shape[:3], -1)
        weights = np.moveaxis(planes, -1, 2).reshape(len(weights), -1, *image_shape[1:3])
    return plot_first_layer(_subject(network), weights, history, branch.reads_differences)


def _plot_heat_map(file: Path) -> Figure:
    network = read_network(file)
    task = network.task
    layout = layout_of(task.name, task.arguments) if task and not task.wrappers else None
    if layout is None:
        played = f"{task.name}{' behind wrappers' * bool(task.wrappers)}" if task else "Atari"
        raise BadInputError(
            f"a heat map needs one of glueq's grid worlds or mazes, but the network plays {played}"
        )
    history, frame_skip = network.architecture.history_frames, network.settings.get("frame_skip", 1)
    from glueq.agent.deploy.api import Network  # only this figure needs torch

    grid = Grid(layout, Network(network, "cpu", "").q_values, history, frame_skip)
    return _with_caveat(plot_heat_map(_subject(network), grid), network)


def _plot_play(file: Path, own: PlotSettings, flags: Mapping[str, Any]) -> Figure:
    episodes = 1 if own.kind == "episode" else own.episodes
    played: list[list[Moment]] = []
    with playing(file, flags) as play:
        for moment in moments(play, episodes or math.inf, math.inf if episodes else _RETURN_STEPS):
            if not moment.step:
                played.append([])
                if moment.q_values is None:
                    raise BadInputError(
                        f"--kind {own.kind} needs Q-values, and this agent has none"
                    )
            played[-1].append(moment)
    subject, valuation = _subject(play.network), valuation_of(play)
    if own.kind == "episode":
        return _with_caveat(returns.plot_episode(subject, played[0], valuation), play.network)
    return _with_caveat(returns.plot_returns(subject, played, valuation), play.network)


def _with_caveat(figure: Figure, network: NetworkFile) -> Figure:
    """Add a note to a figure of Q-values if the network's outputs do not estimate returns."""
    if reason := why_not_returns(network):
        figure.supylabel(f"Note: {reason}", size=7)
    return figure
