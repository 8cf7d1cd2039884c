"""A graph or a recording serves one form of its arguments: which are present, and their shapes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from glueq.agent.batch import Batch, StepInputs

_Kept = TypeVar("_Kept")


def form_of(batch: Batch[Any], inputs: StepInputs, leaves: Sequence[Any]) -> Hashable:
    """`leaves` are those of the other two."""
    shapes = [getattr(each, "shape", ()) for each in leaves]
    return *shapes, *[each is None for each in (*batch, *inputs)]


class ByForm(Generic[_Kept]):
    """Keeps what `make` has made for the forms that were used last.

    The usual limit allows for a few sizes of batch, with and without the diagnostics.
    """

    def __init__(self, make: Callable[[Any], _Kept], most_forms: int = 8) -> None:
        self._make, self._most_forms = make, most_forms
        self._kept: dict[Hashable, _Kept] = {}  # the one that was used last comes last

    def get(self, form: Hashable, example: Any) -> _Kept:
        """`example` has that form, and is passed to `make` if the form is new."""
        kept = self._kept[form] = self._kept.pop(form, None) or self._make(example)
        if len(self._kept) > self._most_forms:
            del self._kept[next(iter(self._kept))]
        return kept
