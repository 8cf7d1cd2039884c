"""The report's tables, as rows of text."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from glueq.analysis import intervals
from glueq.analysis.comparison import Comparison, Contest
from glueq.analysis.grouping import Setting, differing_names, grouped
from glueq.analysis.intervals import Estimate
from glueq.analysis.runs import SCORE, RunData

_NONE = "—"
_COMPARISON_COLUMNS = ("B − A", "Score of A", "Score of B", "Seeds", "At frames")
_STATUS = {True: "finished", False: "not finished", None: _NONE}


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    figures: Collection[str]  # the columns that hold numbers
    caption: str = ""


class RunRow(NamedTuple):
    run: str
    environment: str
    setting: str
    protocol: str
    status: str
    seed: int | None
    steps: float | None
    frames: float | None
    seconds: float | None
    final_score: float | None
    best_score: float | None
    human_normalised: float | None
    truncated_games: str  # of the last test


def number(value: float | None, sign: str = "") -> str:
    """To about three figures, but never with an exponent for a large one."""
    if value is None:
        return _NONE
    return format(value, f"{sign},.0f" if abs(value) >= 100 else f"{sign}.3g").replace("-", "−")


def percent(value: float | None, sign: str = "") -> str:
    return _NONE if value is None else format(value, f"{sign},.1%").replace("-", "−")


def run_rows(settings: Sequence[Setting]) -> list[RunRow]:
    rows = []
    for setting in settings:
        for run in setting.runs:
            final, scores = run.last(SCORE), run.tests(SCORE)[0]
            rows.append(
                RunRow(
                    *(run.name, run.environment, setting.label, run.protocol),
                    *(_STATUS[run.finished], run.seed),
                    *(run.last("step"), run.last("frames"), run.last("seconds")),
                    final_score=final,
                    best_score=float(scores.max()) if len(scores) else None,
                    human_normalised=run.normalised(final)
                    if final is not None and run.references
                    else None,
                    truncated_games=run.truncated_games,
                )
            )
    return rows


def runs_table(rows: Sequence[RunRow]) -> Table:
    """Columns in which no run has a value are left out."""
    columns = {
        "Run": [row.run for row in rows],
        "Final score": [number(row.final_score) for row in rows],
        "Truncated games": [row.truncated_games or _NONE for row in rows],
        "Best test": [number(row.best_score) for row in rows],
        "Human-normalised": [percent(row.human_normalised) for row in rows],
        "Steps": [number(row.steps) for row in rows],
        "Frames": [number(row.frames) for row in rows],
        "Time (h:m:s)": [_clock(row.seconds) for row in rows],
        "Seed": [_NONE if row.seed is None else str(row.seed) for row in rows],
        "Status": [row.status for row in rows],
        "Environment": [row.environment or _NONE for row in rows],
        "Protocol": [row.protocol or _NONE for row in rows],
        "Setting": [row.setting if row.setting != row.run else _NONE for row in rows],
    }
    kept = {name: cells for name, cells in columns.items() if set(cells) != {_NONE}}
    figures = columns.keys() - {"Run", "Status", "Environment", "Protocol", "Setting"}
    return Table(list(kept), list(zip(*kept.values(), strict=True)), figures)


def differences_table(settings: Sequence[Setting]) -> Table | None:
    known = [setting for setting in settings if setting.differences]
    names = differing_names([setting.differences for setting in known])
    if not names:
        return None
    columns = ["Setting", *names]
    rows = [[each.label, *(each.differences[name] for name in names)] for each in known]
    if len(names) > len(known):  # the longer side goes down the page
        columns, *rows = map(list, zip(["Name", *names], *rows, strict=True))
    return Table(columns, rows, ())


def normalised_table(settings: Sequence[Setting]) -> Table | None:
    rows = []
    known: dict[str, RunData] = {}
    for setting in settings:
        runs = [run for run in setting.runs if run.references and run.last(SCORE) is not None]
        if not runs:
            continue
        known |= {run.environment: run for run in runs}
        games = grouped(runs, lambda run: run.environment).values()
        scores = [[run.normalised(run.last(SCORE) or 0) for run in seeds] for seeds in games]
        frames = sorted(filter(None, (run.last("frames") for run in runs))) or [0]
        span = " to ".join(
            dict.fromkeys(f"{number(each / 1e6)}M" for each in (frames[0], frames[-1]))
        )
        figures = [_with_interval(each, as_percent=True) for each in intervals.across_games(scores)]
        rows.append(
            [setting.label, *figures, str(len(games)), str(len(runs)), span if frames[0] else _NONE]
        )
    published = [
        [run.normalised(run.references["dqn_nature"])]
        for run in known.values()
        if "dqn_nature" in run.references
    ]
    if published:
        figures = [percent(each.value) for each in intervals.across_games(published)]
        rows.append(["Nature DQN, as published", *figures, *[str(len(published))] * 2, "200M"])
    columns = ("Setting", "Median", "Interquartile mean", "Games", "Runs", "Frames")
    return Table(columns, rows, columns[1:]) if rows else None


def contest_tables(contests: Sequence[Contest]) -> list[Table]:
    """One for each baseline, and if it met its rivals in several environments, for each rival."""
    tables = []
    for baseline, met in grouped(contests, lambda contest: contest.baseline).items():
        places = {each.environment for contest in met for each in contest.comparisons}
        if len(places) == 1:
            rows = [[each.rival.label, *_comparison_cells(each.comparisons[0])] for each in met]
            caption = f"{places.pop()}\nA: {baseline.label}".lstrip()
            tables.append(Table(("B", *_COMPARISON_COLUMNS), rows, _COMPARISON_COLUMNS, caption))
        else:
            tables += map(_table_by_environment, met)
    return tables


def _table_by_environment(contest: Contest) -> Table:
    rows = [[each.environment or _NONE, *_comparison_cells(each)] for each in contest.comparisons]
    if contest.across_games:
        for name, each in zip(("median", "interquartile mean"), contest.across_games, strict=True):
            figure = _with_interval(each, as_percent=True, sign="+")
            rows.append([f"Human-normalised {name}", figure, "", "", "", ""])
    caption = f"A: {contest.baseline.label}\nB: {contest.rival.label}"
    return Table(("Environment", *_COMPARISON_COLUMNS), rows, _COMPARISON_COLUMNS, caption)


def _comparison_cells(comparison: Comparison) -> list[str]:
    sides = comparison.baseline, comparison.rival
    is_partial = not comparison.across_seeds and comparison.difference.interval is not None
    return [
        _with_interval(comparison.difference, sign="+") + " *" * is_partial,
        *(number(float(np.mean(side))) for side in sides),
        ", ".join(str(len(side)) for side in sides),
        number(comparison.frames),
    ]


def _with_interval(estimate: Estimate, as_percent: bool = False, sign: str = "") -> str:
    write = percent if as_percent else number
    if estimate.interval is None:
        return f"{write(estimate.value, sign)}\n(no interval)"
    low, high = (write(end, sign) for end in estimate.interval)
    return f"{write(estimate.value, sign)}\n({low} to {high})"


def _clock(seconds: float | None) -> str:
    if seconds is None:
        return _NONE
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
