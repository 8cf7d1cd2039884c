"""What a search may try, and the runs of one trial."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from glueq.common.errors import BadInputError
from glueq.options import names_in
from glueq.settings import PlaceSettings
from glueq.sweeps.choices import Actions, Range
from glueq.sweeps.grid import REPEATS, SweepRun, as_text, list_runs
from glueq.sweeps.sweep_file import SweepFile

ARM = "arm"
"""The parameter that chooses among a file's arms."""


@dataclasses.dataclass(frozen=True)
class SearchSpace:
    """Each range or list is one of Optuna's parameters. Every trial plays all games and seeds."""

    arms: dict[str, Actions]

    def __post_init__(self) -> None:
        first, *others = self.arms
        for arm in others:
            for name in REPEATS:
                if self.arms[arm].get(name) != self.arms[first].get(name):
                    raise BadInputError(
                        f"a search compares its trials on the same games and seeds, but the arms "
                        f"{first!r} and {arm!r} differ in {name}"
                    )
        if not others and not self._varied(first):
            raise BadInputError(
                "--trials needs something to search: a range such as --learning-rate "
                "log:1e-5..1e-3, or a list"
            )

    def definition(self) -> dict[str, str]:
        """In words, by setting. A search goes on only while these stay the same."""
        return {
            f"{name} of the arm {arm!r}" if arm else name: ",".join(sorted(map(as_text, values)))
            for arm, choices in self.arms.items()
            for name, values in choices.items()
            if name not in names_in(PlaceSettings)
        }

    def draw(self, suggest: Callable[[str, BaseDistribution], Any]) -> Actions:
        """One value for each setting, but for the games and seeds."""
        arm = next(iter(self.arms))
        if len(self.arms) > 1:
            arm = suggest(ARM, CategoricalDistribution(sorted(self.arms)))
        drawn = dict(self.arms[arm])
        for name, values in self._varied(arm).items():
            is_shared = all(each.get(name) == values for each in self.arms.values())
            parameter = name if is_shared else f"{arm}/{name}"
            if isinstance(span := values[0], Range):
                kind = IntDistribution if isinstance(span.low, int) else FloatDistribution
                drawn[name] = [suggest(parameter, kind(span.low, span.high, log=span.is_log))]
            else:
                by_label = {each if _is_plain(each) else as_text(each): each for each in values}
                labels = CategoricalDistribution(sorted(by_label, key=as_text))
                drawn[name] = [by_label[suggest(parameter, labels)]]
        return drawn

    def examples(self) -> Iterator[tuple[str, Actions]]:
        """To check before any trial: each arm at its ranges' middles, with each listed value."""
        for arm, choices in self.arms.items():
            varied = self._varied(arm)
            middle = choices | {
                name: [values[0].middle if isinstance(values[0], Range) else values[0]]
                for name, values in varied.items()
            }
            yield arm, middle
            for name, values in varied.items():
                yield from ((arm, middle | {name: [value]}) for value in values[1:])

    def _varied(self, arm: str) -> Actions:
        return {
            name: values
            for name, values in sorted(self.arms[arm].items())
            if name not in REPEATS and (len(values) > 1 or isinstance(values[0], Range))
        }


def runs_of(label: str, drawn: Actions) -> list[SweepRun]:
    return list_runs(SweepFile(arms={label: drawn}), {})


def _is_plain(value: Any) -> bool:
    return isinstance(value, bool | int | float | str)
