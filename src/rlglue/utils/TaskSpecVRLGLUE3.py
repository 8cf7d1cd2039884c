"""The codec's task-spec getters, over a parser that never evaluates text."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from glueq.common.errors import BadInputError
from glueq.glue.classic import task_spec
from glueq.glue.classic.task_spec import Bound, Dimensions, Range, TaskSpec

_ABSENT = (Range(0, 0, 0),)


class TaskSpecParser:
    """At first `valid` goes by the version alone. Once a getter has failed, all return ""."""

    def __init__(self, ts: str | bytes) -> None:
        self.ts = ts.decode("utf-8", "replace") if isinstance(ts, bytes) else ts
        self.valid = self.getVersion().upper() == task_spec.VERSION.upper()
        self.last_error = "" if self.valid else f"the task spec is not {task_spec.VERSION}"
        self._spec: TaskSpec | None = None

    def getVersion(self) -> str:
        words = self.ts.split(maxsplit=2)
        return words[1] if len(words) > 1 and words[0].upper() == "VERSION" else ""

    def Validate(self) -> bool:
        if self.valid and self._spec is None:
            try:
                self._spec = task_spec.parse(self.ts)
            except BadInputError as error:
                self.valid, self.last_error = False, str(error)
        if not self.valid:
            print(f"Warning: {self.last_error}", file=sys.stderr)
        return self.valid

    def getProblemType(self) -> Any:
        return self._get(lambda spec: spec.problem_type)

    def getDiscountFactor(self) -> Any:
        return self._get(lambda spec: spec.discount)

    def getExtra(self) -> Any:
        return self._get(lambda spec: " ".join(spec.extra.split()))

    def getObservations(self) -> Any:
        return self._get(lambda spec: _with_every_part(spec.observations))

    def getActions(self) -> Any:
        return self._get(lambda spec: _with_every_part(spec.actions))

    def getReward(self) -> Any:
        return self._get(lambda spec: task_spec.write_range(spec.rewards))

    def getRewardRange(self) -> Any:
        return self._get(lambda spec: _expanded([spec.rewards]))

    def getIntObservations(self) -> Any:
        return self._get(lambda spec: _expanded(spec.observations.ints))

    def getDoubleObservations(self) -> Any:
        return self._get(lambda spec: _expanded(spec.observations.doubles))

    def getCharCountObservations(self) -> Any:
        return self._get(lambda spec: spec.observations.chars)

    def getIntActions(self) -> Any:
        return self._get(lambda spec: _expanded(spec.actions.ints))

    def getDoubleActions(self) -> Any:
        return self._get(lambda spec: _expanded(spec.actions.doubles))

    def getCharCountActions(self) -> Any:
        return self._get(lambda spec: spec.actions.chars)

    def isSpecial(self, maxOrMin: object) -> bool:
        return maxOrMin in (task_spec.NEGINF, task_spec.POSINF, task_spec.UNSPEC)

    def _get(self, read: Callable[[TaskSpec], Any]) -> Any:
        return read(self._spec) if self.Validate() and self._spec else ""


def _expanded(ranges: Iterable[Range]) -> list[list[Bound]]:
    return [[each.low, each.high] for each in ranges for _ in range(each.repeat)]


def _with_every_part(dimensions: Dimensions) -> str:
    filled = Dimensions(dimensions.ints or _ABSENT, dimensions.doubles or _ABSENT)
    return f"{task_spec.write_dimensions(filled)} CHARCOUNT {dimensions.chars}"
