"""A sweep in tables: the list of a dry run, `summary.csv`, and the scores over seeds."""

import collections
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rich.cells import cell_len

from glueq.experiment import evaluation
from glueq.storage.files import write_atomically
from glueq.storage.logs import CsvLog, LogInMemory
from glueq.sweeps.needs import Needs, gigabytes
from glueq.sweeps.planning import PlannedRun
from glueq.sweeps.status import Status


class SummaryRow(NamedTuple):
    arm: str
    game: str
    seed: int
    status: str
    steps: int
    last_score: float | None
    best_score: float | None
    human_normalised: float | None  # of the last score
    seconds: float
    folder: str
    error: str
    truncated_games: int  # of the last test


def write_summary(path: Path, statuses: Sequence[Status]) -> None:
    log = CsvLog(LogInMemory(), SummaryRow._fields)
    log.append(*(_row(status) for group in _by_arm_and_game(statuses) for status in group))
    write_atomically(path, log.file.read())


def score_table(statuses: Sequence[Status]) -> str:
    rows = []
    for group in _by_arm_and_game(statuses):
        last = [each.scores[-1] for each in group if each.state == "finished" and each.scores]
        if last:
            error, run = evaluation.standard_error(last), group[0].plan.run
            mean = f"{statistics.fmean(last):.2f}" + ("" if error is None else f" ± {error:.2f}")
            mean += " (truncated games)" * any(each.truncated_games for each in group)
            rows.append((run.arm, run.game, str(len(last)), mean))
    return table(("arm", "game", "seeds", "last test (mean ± standard error)"), rows)


def needs_table(planned: Sequence[PlannedRun]) -> str:
    rows = [
        (
            plan.run.name,
            f"{plan.last_step:,}" if plan.last_step else "?",
            str(plan.needs.cores),
            gigabytes(plan.needs.memory_bytes),
            _gpus(plan.needs),
            plan.action,
        )
        for plan in planned
    ]
    return table(("run", "steps", "cores", "memory", "GPUs", "to do"), rows)


def _row(status: Status) -> SummaryRow:
    run, last = status.plan.run, status.scores[-1] if status.scores else None
    game = status.plan.published_game
    return SummaryRow(
        arm=run.arm,
        game=run.game,
        seed=run.seed,
        status=status.state,
        steps=status.steps,
        last_score=last,
        best_score=max(status.scores, default=None),
        human_normalised=None if last is None else evaluation.human_normalised(game, last),
        seconds=status.seconds,
        folder=status.path.relative_to(status.folder.path).as_posix(),
        error=status.error,
        truncated_games=status.truncated_games,
    )


def _by_arm_and_game(statuses: Sequence[Status]) -> list[list[Status]]:
    groups = collections.defaultdict(list)
    for status in statuses:
        groups[status.plan.run.arm, status.plan.run.game].append(status)
    return list(groups.values())


def _gpus(needs: Needs) -> str:
    amount = f"{needs.gpus:.2g}"
    if memory := needs.gpu_memory:
        amount = f"{gigabytes(memory.working_bytes + memory.mirror_bytes)} of one"
    return amount + (", if any" if needs.gpus_are_optional else "")


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Plain text, in which no name is cut or wrapped. Empty columns are left out."""
    columns = [column for column in zip(headings, *rows, strict=True) if any(column[1:])]
    widths = [max(map(cell_len, column)) for column in columns]
    padded = [
        [cell + " " * (width - cell_len(cell)) for cell in column]
        for column, width in zip(columns, widths, strict=True)
    ]
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*padded, strict=True))
