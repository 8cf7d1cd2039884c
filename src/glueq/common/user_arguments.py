"""KEY=VALUE settings for users' code."""

import ast
import base64
import contextlib
import inspect
import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from glueq.common.errors import BadInputError, did_you_mean

MAX_ARGUMENT_BYTES = 32 * 2**20  # of one setting, as text


def parse_argument(argument: str, flag: str = "--env-arg") -> tuple[str, Any]:
    """KEY=VALUE as a key and a value, which is never run.

    The value is a literal as `spell_arguments` writes it, true, false or none, or else text.
    """
    key, separator, text = (part.strip() for part in argument.partition("="))
    if not separator or not key.isidentifier():
        raise BadInputError(f"{flag} takes KEY=VALUE, not {argument!r}")
    words = {"true": True, "false": False, "none": None}
    if text.lower() in words:
        return key, words[text.lower()]
    if re.fullmatch(r"\[[][\d ,.e+-]*", text):  # a long list of numbers, which JSON reads faster
        with contextlib.suppress(ValueError, RecursionError):
            return key, json.loads(text)
    try:
        return key, ast.literal_eval(_MakeValues().visit(ast.parse(text, mode="eval")))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return key, text


def spell_arguments(keywords: Mapping[str, Any], label: str) -> list[str]:
    """Keywords as KEY=VALUE texts, which travel and are stored with the other settings."""
    arguments = []
    for key, value in keywords.items():
        try:
            arguments.append(f"{key}={_spell(value)}")
        except TypeError as error:
            raise BadInputError(
                f"{key} of {label} holds a {error}, but only numbers, text, paths, arrays and "
                "containers of them can be stored; bind others with functools.partial"
            ) from None
    if (size := sum(map(len, arguments))) > MAX_ARGUMENT_BYTES:
        raise BadInputError(
            f"{label} takes {size // 2**20} MiB as text, and the limit is "
            f"{MAX_ARGUMENT_BYTES // 2**20} MiB; pass a file's path, or use functools.partial"
        )
    return arguments


def _spell(value: Any) -> str:
    kind = type(value)
    if kind is float:
        return repr(value) if math.isfinite(value) else f"float('{value}')"
    if value is None or kind in (int, bool, str, bytes):
        return repr(value)
    if kind is dict:
        return "{" + ", ".join(f"{_spell(key)}: {_spell(value[key])}" for key in value) + "}"
    if kind in (list, tuple, set) and value:
        items = ", ".join(map(_spell, value)) + "," * (kind is tuple and len(value) == 1)
        return f"[{items}]" if kind is list else f"({items})" if kind is tuple else f"{{{items}}}"
    if isinstance(value, os.PathLike):
        return f"Path({os.fspath(value)!r})"
    import numpy as np

    if isinstance(value, np.number | np.bool_ | np.str_):
        return _spell(value.item())
    if kind in (np.ndarray, np.memmap) and value.dtype.kind not in "OVT":
        content = base64.b64encode(value.tobytes()).decode()
        return f"array({value.dtype.str!r}, {value.shape}, '{content}')"
    try:
        return repr(ast.literal_eval(repr(value)))
    except (ValueError, SyntaxError):
        raise TypeError(kind.__name__) from None


class _MakeValues(ast.NodeTransformer):
    """Replaces each of the three calls that `_spell` writes with its value."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        value: Any
        match getattr(node.func, "id", ""), list(map(ast.literal_eval, node.args)), node.keywords:
            case "Path", [str(text)], []:
                value = Path(text)
            case "float", [str(text)], []:
                value = float(text)
            case "array", [str(dtype), tuple(shape), str(content)], []:
                import numpy as np

                value = np.frombuffer(base64.b64decode(content), dtype).reshape(shape).copy()
            case _:
                return node
        return ast.Constant(value)


def keywords_for(
    function: Callable[..., Any],
    name: str,
    positional: Sequence[Any],
    arguments: Sequence[str],
    flag: str,
) -> dict[str, Any]:
    """The arguments as keywords, which the function takes after `positional`."""
    keywords = dict(parse_argument(argument, flag) for argument in arguments)
    check_keywords(function, keywords, name, flag=flag, positional=positional)
    return keywords


def check_keywords(
    function: Callable[..., Any],
    keywords: dict[str, Any],
    name: str,
    complete: bool = True,
    flag: str = "--env-arg",
    positional: Sequence[Any] = (),
) -> None:
    """Refuse keywords that the function does not take and, if `complete`, any that it lacks."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return
    try:
        (signature.bind if complete else signature.bind_partial)(*positional, **keywords)
    except TypeError as error:
        unknown = next((key for key in keywords if key not in signature.parameters), "")
        raise BadInputError(
            f"{name} and {flag} do not fit: {error}{did_you_mean(unknown, signature.parameters)}"
        ) from None
