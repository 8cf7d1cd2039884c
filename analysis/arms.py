"""Which runs are seeds of one arm, and what to call each arm."""

import collections
import dataclasses
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from glueq.analysis.runs import RunData
from glueq.common.errors import BadInputError

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)
_MAX_LABEL_NAMES = 4
_TELLING = ("agent", "preset", "protocol")  # each stands for many other differences


@dataclasses.dataclass(eq=False)
class Arm:
    """Runs that differ only in their seed and environment."""

    label: str
    runs: list[RunData]
    differences: dict[str, str]  # its value of each name in which the arms differ

    def runs_on(self, environment: str) -> list[RunData]:
        return [run for run in self.runs if run.environment == environment]


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def environments_of(arms: Sequence[Arm]) -> list[str]:
    return sorted({run.environment for arm in arms for run in arm.runs})


def as_text(value: Any) -> str:
    match value:
        case None | "" | []:
            return "none"
        case bool():
            return str(value).lower()
        case list():
            return " ".join(map(as_text, value))
    return str(value)


def differing_names(tables: Sequence[Mapping[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for table in tables for name in table)
    return [name for name in names if len({as_text(table.get(name)) for table in tables}) > 1]


def group_runs(runs: Sequence[RunData]) -> list[Arm]:
    """In the order in which they were named, and no two with one label.

    An arm keeps the name that its sweep or the user gave it. Otherwise its label says how its
    settings differ from the others', and a run without a config is an arm of its own.
    """
    configured = [run for run in runs if run.settings]
    names = differing_names([run.settings for run in configured])

    # A sweep's arm stays whole although each environment may resolve its settings differently.
    firsts: dict[Hashable, RunData] = {}
    first_of = {
        run: firsts.setdefault((run.sweep, run.arm, repr(run.protocol and run.rules)), run)
        if run.sweep
        else run
        for run in runs
    }

    def values(run: RunData) -> tuple[str, ...]:
        table = first_of[run].settings | first_of[run].hardware
        return tuple(as_text(table.get(name)) for name in names) if run.settings else ()

    # One seed run twice on other hardware is a comparison of the hardware.
    twins = grouped(configured, lambda run: (run.arm, values(run), run.environment, run.seed))
    names += dict.fromkeys(
        name for each in twins.values() for name in differing_names([r.hardware for r in each])
    )

    def name_of(run: RunData) -> str:
        return run.arm if run.settings or run.label else run.name

    groups = grouped(runs, lambda run: (name_of(run), run.label, values(run)))
    arms = [
        Arm(label or name, each, dict(zip(names, own, strict=False)))
        for (name, label, own), each in groups.items()
    ]
    for namesakes in grouped(arms, lambda arm: arm.label).values():
        _tell_apart(namesakes)
    for namesakes in grouped(arms, lambda arm: arm.label).values():
        for number, arm in enumerate(namesakes[1:], 2):
            arm.label += f" ({number})"
    return arms


def _tell_apart(namesakes: list[Arm]) -> None:
    """Adds to their label, which may be empty, the arm's name or settings in which they differ."""
    tables = [arm.differences for arm in namesakes]
    names = differing_names(tables)
    if len(names) > _MAX_LABEL_NAMES:
        names = _fewest_telling_names(tables, names)
    columns = {name: [table.get(name, "none") for table in tables] for name in names}
    uses = {name: collections.Counter(column) for name, column in columns.items()}
    brief = {name: _brief(set(column)) for name, column in columns.items()}
    for index, arm in enumerate(namesakes):
        first = arm.runs[0]
        own = ", ".join(
            f"{name}={brief[name][column[index]]}"
            for name, column in columns.items()
            if 2 * uses[name][column[index]]
            <= len(namesakes)  # what most share goes without saying
        )
        if len(namesakes) > 1 and first.label and first.arm:
            own = first.arm
        arm.label = f"{arm.label} {own}" if arm.label and own else arm.label or own
        if not arm.label:
            is_alone = len(arm.runs) == 1
            arm.label = (
                first.name
                if is_alone
                else "agent={agent}, preset={preset}".format_map(first.settings)
            )


def renamed(arms: list[Arm], labels: Mapping[str, str]) -> list[Arm]:
    """`labels` has the new label under the old."""
    known = [arm.label for arm in arms]
    for old in labels:
        if old not in known:
            raise BadInputError(f"no arm is called {old!r}; the arms are {listed(known, 10)}")
    for arm in arms:
        arm.label = labels.get(arm.label, arm.label)
    for label, namesakes in grouped(arms, lambda arm: arm.label).items():
        if len(namesakes) > 1:
            raise BadInputError(f"{len(namesakes)} arms would have the label {label!r}")
    return arms


def listed(names: Iterable[str], most: int = 5) -> str:
    """As `a, b and 3 more`."""
    names = list(dict.fromkeys(names))
    if len(names) > most + 1:
        names = [*names[:most], f"{len(names) - most} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def span(counts: Sequence[int]) -> str:
    """As `5`, or `3 to 5`."""
    return " to ".join(dict.fromkeys(map(str, (min(counts), max(counts)))))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _brief(values: set[str]) -> dict[str, str]:
    """Numbers drawn at random are rounded and paths lose their folders, if they still differ."""
    brief = {}
    for text in values:
        is_long_number = re.fullmatch(r"-?\d+\.\d{7,}(e[+-]\d+)?", text)
        brief[text] = (
            f"{float(text):.3g}" if is_long_number else re.sub(r"\S*/(\S+/)", r"…/\1", text)
        )
    return brief if len(set(brief.values())) == len(values) else {text: text for text in values}


def _fewest_telling_names(tables: list[dict[str, str]], names: list[str]) -> list[str]:
    """Enough names to tell all the tables apart."""
    chosen: list[str] = []

    def kinds(*more: str) -> int:
        return len({tuple(table.get(name) for name in (*chosen, *more)) for table in tables})

    for name in _TELLING:
        if name in names and kinds(name) > kinds():
            chosen.append(name)
    while kinds() < kinds(*names):
        chosen.append(max(names, key=kinds))
    return chosen
