"""The vocabulary in which each role declares its settings.

A run's configuration is a tree of `Settings` structs. A leaf's name is also its flag, its TOML key
and its Python keyword, so the tree has a flat form, which is what users type and files store. A
field that holds one of several structs is a choice, and the flat form has only the settings of the
alternative that is in force.
"""

import functools
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import msgspec

from glueq.common.errors import BadInputError
from glueq.common.schedules import Schedule, read_schedule


class Settings(msgspec.Struct, kw_only=True, frozen=True):
    """A frozen group of settings."""

    topic: ClassVar[str] = ""
    """Where `--help` lists these settings. Without a topic, they go with the enclosing struct's."""

    switches: ClassVar[Mapping[str, Callable[[Any], bool]]] = {}
    """For an alternative, the settings that choose it, each with the test that it must pass.

    A switch is off at its default. An alternative without switches is the choice's fallback.
    """

    asked_for_by: ClassVar[tuple[str, ...]] = ()
    """For a fallback, the settings that bring it back where a preset or a file chose another."""

    is_strict: ClassVar[bool] = False
    """Whether an alternative's settings are refused while it is off, as an optional part's are.

    Otherwise the run only warns that they have no effect, so a sweep can vary the choice.
    """

    @classmethod
    def needed(cls, switch: str) -> str:
        """Say what the user must give to turn that switch on."""
        return flag(switch)

    @classmethod
    def take_from(cls, values: Mapping[str, Any]) -> Self:
        """Build the struct from flat settings, ignoring those that it has no place for."""
        fields = {
            name: leaf.convert(values[name])
            for name, leaf in leaves_of(cls).items()
            if name in values
        }
        for choice in choices_of(cls):
            chosen = choice.chosen_by(values)
            fields[choice.name] = chosen and chosen.take_from(values)
        return cls(**fields)

    def flat(self) -> dict[str, Any]:
        """Return the settings that are in force, and the switches that are off."""
        values = {name: flat_value(getattr(self, name)) for name in leaves_of(type(self))}
        for choice in choices_of(type(self)):
            chosen = getattr(self, choice.name)
            values |= choice.switches_off() | (chosen.flat() if chosen else {})
        return values


class Leaf(NamedTuple):
    """A field that holds one setting's value."""

    name: str
    annotation: Any
    default: Any  # in the flat form

    @property
    def is_scheduled(self) -> bool:
        return typing.get_args(self.annotation)[:1] == (Schedule,)

    @property
    def plain_annotation(self) -> Any:
        """The type of the flat value or, for a setting that takes a schedule, of a constant."""
        if not self.is_scheduled:
            return self.annotation
        number = int if isinstance(self.default, int) else float
        return typing.Annotated[number, typing.get_args(self.annotation)[1]]

    def convert(self, value: Any) -> Any:
        """Check a flat value, and return it in the field's type."""
        if self.is_scheduled and isinstance(value, str):
            limits = typing.get_args(self.annotation)[1]
            return read_schedule(value, flag(self.name), limits.le or float("inf"), limits.ge)
        try:
            value = msgspec.convert(value, self.plain_annotation)
        except msgspec.ValidationError as error:
            raise BadInputError(f"{flag(self.name)} {value!s:.60} is not valid: {error}") from None
        return Schedule.constant(value) if self.is_scheduled else value


class Choice(NamedTuple):
    """A field that holds one of some structs. It is an optional part if it may hold None."""

    name: str
    alternatives: tuple[type[Settings], ...]

    @property
    def fallback(self) -> type[Settings] | None:
        return next((each for each in self.alternatives if not each.switches), None)

    def switched_on(self, values: Mapping[str, Any]) -> list[type[Settings]]:
        """Return the alternatives that have switches, all of which are on."""
        return [each for each in self.alternatives if each.switches and not unmet(each, values)]

    def chosen_by(self, values: Mapping[str, Any]) -> type[Settings] | None:
        """Return the last alternative that is switched on, or else the fallback."""
        return next(reversed(self.switched_on(values)), self.fallback)

    def switches_off(self) -> dict[str, Any]:
        return {
            name: leaves_of(each)[name].default
            for each in self.alternatives
            for name in each.switches
        }


def unmet(alternative: type[Settings], values: Mapping[str, Any]) -> list[str]:
    """Return those of the alternative's switches that are off."""
    leaves = leaves_of(alternative)
    return [
        name
        for name, is_on in alternative.switches.items()
        if not is_on(values.get(name, leaves[name].default))
    ]


@functools.cache
def leaves_of(group: type[Settings]) -> dict[str, Leaf]:
    """Return the struct's own settings, without those of the structs inside it."""
    return {
        field.name: Leaf(
            field.name,
            field.type,
            flat_value(
                field.default_factory() if callable(field.default_factory) else field.default
            ),
        )
        for field in msgspec.structs.fields(group)
        if not _structs_in(field.type)
    }


@functools.cache
def choices_of(group: type[Settings]) -> list[Choice]:
    """Return the fields that hold structs. One with a single type is a choice of one."""
    fields = msgspec.structs.fields(group)
    return [Choice(each.name, found) for each in fields if (found := _structs_in(each.type))]


def structs_under(group: type[Settings], topic: str = "") -> Iterator[tuple[type[Settings], str]]:
    """Yield the struct and every struct that it can hold, each with its topic."""
    topic = group.topic or topic
    yield group, topic
    for choice in choices_of(group):
        for alternative in choice.alternatives:
            yield from structs_under(alternative, topic)


def names_in(*groups: type[Settings]) -> list[str]:
    """Return the name of every setting that those structs can hold."""
    structs = (each for group in groups for each, _ in structs_under(group))
    return list(dict.fromkeys(name for each in structs for name in leaves_of(each)))


def flat_value(value: Any) -> Any:
    """Return a field's value as the flat form has it."""
    if isinstance(value, Schedule):
        return value.written
    return list(value) if isinstance(value, list) else value


def _structs_in(annotation: Any) -> tuple[type[Settings], ...]:
    members = typing.get_args(annotation) or (annotation,)
    return tuple(each for each in members if isinstance(each, type) and issubclass(each, Settings))


def about(description: str, **limits: Any) -> msgspec.Meta:
    """Give a setting its help text and limits, in its `Annotated` type."""
    return msgspec.Meta(description=description, **limits)


def flag(name: str) -> str:
    """Return a setting's name as its flag: `frame_skip` becomes `--frame-skip`."""
    return "--" + name.replace("_", "-")
