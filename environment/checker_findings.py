"""What `glueq check-env` has to say."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "note", "warning", "problem"]  # only a problem prevents training
    topic: str
    text: str
    change: str = ""  # what the user should do about it


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def called(leaf: str) -> str:
    return f"the observation {leaf!r}" if leaf else "the observation"
