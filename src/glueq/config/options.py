"""Every setting by its flat name, and the parsing of a value as people type it.

Texts are rewritten into the plain form that the roles read, so a stored setting has one meaning.
"""

import contextlib
import dataclasses
import decimal
import math
import os
import re
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import msgspec
from msgspec import inspect as types

from glueq.agent import config as agent
from glueq.agent.registry import OWN_GROUPS
from glueq.common.errors import BadInputError, did_you_mean
from glueq.common.settings import Settings, flag
from glueq.common.user_arguments import parse_argument, spell_arguments
from glueq.common.user_code import names_code
from glueq.config.schema import PlaceSettings, ProcessSettings, RunSettings, TaskSettings
from glueq.environment import settings as environment
from glueq.experiment import settings as experiment
from glueq.storage.config_file import WrittenFloat
from glueq.storage.files import plain_signs, with_home

_GROUPED = re.compile(r"([+-]?[1-9]\d{0,2}([,. '\u2019])\d{3}(?:\2\d{3})*)([.,]\d+)?")
_MULTIPLIERS = {"k": 10**3, "K": 10**3, "M": 10**6}


class AmbiguousError(ValueError):
    """The message gives the readings, and how to write each."""


def read_number(text: str, whole: bool, highest: float = math.inf) -> decimal.Decimal:
    """Parse a number such as 1e6, 50k or 1,000, exactly. `highest` may rule out thousands."""
    text = plain_signs(text).strip()
    # Where a fraction is allowed, m may be meant for minutes or thousandths.
    multiplier = (_MULTIPLIERS | {"m": 10**6} if whole else _MULTIPLIERS).get(text[-1:], 1)
    digits = text[:-1].rstrip() if multiplier > 1 else text
    if grouped := _GROUPED.fullmatch(digits):
        thousands, mark, fraction = grouped.groups("")
        number = decimal.Decimal(thousands.replace(mark, "") + fraction.replace(",", "."))
        may_be_fraction = mark in ".," and digits.count(mark) == 1 and not fraction
        if fraction.startswith(mark):
            raise ValueError(text)
        if not may_be_fraction or (mark == "," and multiplier == 1):
            return number * multiplier
        # No program prints 18.375 for 18,375, and few people type 18.370 for 18.37.
        if (whole or mark == "," or digits.endswith("0")) and abs(number * multiplier) <= highest:
            small, large = (f"{(number * multiplier / by).normalize():f}" for by in (1000, 1))
            raise AmbiguousError(f"{text} may be {small} or {large}; write one of those")
    elif not whole or multiplier > 1:
        digits = re.sub(r"^([+-]?\d+),(?=\d)", r"\1.", digits)  # a decimal comma
    try:
        return decimal.Decimal(digits) * multiplier if multiplier > 1 else decimal.Decimal(digits)
    except ArithmeticError:
        raise ValueError(text) from None


def plain_schedule(text: str) -> str:
    """The schedule with its numbers as Python writes them. Other text is left unchanged."""
    call = re.fullmatch(r"(?s)\s*([a-zA-Z]+)\s*\((.*)\)\s*", text)
    kind, arguments = call.groups() if call else ("", text)
    # Where commas part too much, only a semicolon or a comma and a space does.
    for separator in ("[,;]", r";|,\s"):
        parts = [part.split(":") for part in re.split(separator, arguments)]
        match kind.lower(), [len(part) for part in parts]:
            case ("" | "constant", [1]):
                are_steps = [[False]]
            case ("linear" | "exponential", [1, 1, 1]):
                are_steps = [[False], [False], [True]]
            case "piecewise", sizes if set(sizes) == {2}:
                are_steps = [[True, False]] * len(parts)
            case _:
                continue
        plain = [list(map(_plain_number, *each)) for each in zip(parts, are_steps, strict=True)]
        if plain == parts:
            return text
        joined = ", ".join(": ".join(word.strip() for word in part) for part in plain)
        return f"{kind}({joined})" if call else joined
    return text


def plain_layer(text: str) -> str:
    """A `--layer` with its number of units as Python writes it."""
    units = r"(?i)(?:^\s*|units['\"]?\s*=\s*)(\d(?:[\w.]|,(?=\d{3}\b))*)"
    return re.sub(
        units,
        lambda match: match[0].removesuffix(match[1]) + _plain_number(match[1], True),
        plain_signs(text),
    )


def plain_argument(argument: str) -> str:
    """KEY=VALUE, with quotes around a text that Python would take for something else."""
    key, separator, text = (part.strip() for part in argument.partition("="))
    if not separator or not key.isidentifier() or re.search("['\"]", text):
        return argument
    is_name = re.fullmatch(r"[\d_]+", text) and not re.fullmatch(r"\d+|[1-9]\d?\d?(_\d{3})+", text)
    plain = plain_signs(text)
    if isinstance(parse_argument(f"{key}={plain}")[1], str):
        return argument
    if is_name or "#" in text or re.fullmatch(r"00+|\d+[jJ]", text):
        return f"{key}={text!r}"
    as_text = f"\"{key}='{text}'\" for the text"
    if re.fullmatch(r"[+-]?\d+\.\d+0", plain):
        raise AmbiguousError(
            f"{argument} would lose its last zero; write {key}={float(plain)} for that number, "
            f"or {as_text}"
        )
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", plain) or re.search(r"\d,00+\b", plain):
        raise AmbiguousError(
            f"the comma in {argument:.60} may mark thousands or part values; leave it out of a "
            f"number, put a space after it between values, or write {as_text:.80}"
        )
    return argument if plain == text else f"{key}={plain}"


def stored_argument(argument: str) -> str:
    """A stored KEY=VALUE is a Python literal. This spells it so that it may be typed again."""
    with contextlib.suppress(AmbiguousError):
        if plain_argument(argument) == argument:
            return argument
    key, value = parse_argument(argument)
    return f"{key}={value!r}"


def _plain_number(word: str, whole: bool) -> str:
    """The word itself if Python reads it rightly, or if it is no number."""
    try:
        number = read_number(word, whole, math.inf if whole else 1)
    except AmbiguousError:
        raise
    except ValueError:
        return word
    with contextlib.suppress(ValueError):
        float(word)
        return word
    return f"{number.normalize():f}" if abs(number.adjusted()) < 30 else str(number)


GROUPS: tuple[type[Settings], ...] = (
    RunSettings,
    PlaceSettings,
    *experiment.GROUPS,
    *environment.GROUPS,
    TaskSettings,
    *agent.GROUPS,
    *OWN_GROUPS,
    ProcessSettings,
)

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_SCHEDULE_ENDINGS = ("_schedule", "_share", "_weight", "_scale")
_OTHER_SPELLINGS = {
    # deep_q_rl's suffixes only chose a Theano back end.
    **{f"{name}-{end}": name for name in ("nips", "nature") for end in ("cuda", "dnn")},
    "prioritized": "prioritised",
    **dict.fromkeys(("behavior", "baseline", "softmax"), "behaviour"),
    "ou": "ornstein-uhlenbeck",
}


# Stable-Baselines3's and CleanRL's names: our setting, and how its meaning differs.
_FOREIGN_NAMES = {
    "lr": ("learning_rate", ""),
    "env_id": ("env", ""),
    "n_envs": ("num_envs", ""),
    "total_timesteps": ("max_steps", ""),
    "gamma": ("discount", ""),
    "buffer_size": ("max_history", ""),
    "learning_starts": ("replay_start_size", ""),
    "train_freq": ("update_frequency", "in steps, so multiplied by the number of environments"),
    "train_frequency": ("update_frequency", ""),
    "gradient_steps": ("updates_per_training", ""),
    "target_update_interval": ("freeze_interval", "in steps"),
    "target_network_frequency": ("freeze_interval", "in steps"),
    "tau": ("target_tau", "applied after every update"),
    "exploration_initial_eps": ("epsilon_start", ""),
    "start_e": ("epsilon_start", ""),
    "exploration_final_eps": ("epsilon_min", ""),
    "end_e": ("epsilon_min", ""),
    "exploration_fraction": ("epsilon_decay", "in steps from when learning starts"),
    "max_grad_norm": ("clip_gradient_norm", ""),
    "net_arch": ("layer", "one for each hidden layer"),
    "optimizer_class": ("update_rule", ""),
    "n_steps": ("rollout_steps", "over all environments; for DQN's returns it is n_step"),
    "num_steps": ("rollout_steps", "over all environments"),
    "n_epochs": ("rollout_passes", ""),
    "update_epochs": ("rollout_passes", ""),
    "clip_range": ("clip_ratio", ""),
    "clip_coef": ("clip_ratio", ""),
    "clip_range_vf": ("clip_value", ""),
    "ent_coef": ("entropy_bonus", ""),
    "vf_coef": ("value_weight", ""),
}


@dataclasses.dataclass(frozen=True)
class Option:
    """One setting: its group, type, default and help, and how a value for it is parsed."""

    name: str
    group: type[Settings]
    annotation: Any
    default: Any
    kind: types.Type
    description: str

    def read(self, value: Any, label: str) -> Any:
        """The value in its proper type. `label` names the setting as the user gave it."""
        return self._read(value, label, stored=False)

    def read_stored(self, value: Any, label: str) -> Any:
        """Likewise for a run's or a network file's value, which keeps the meaning that it had."""
        return self._read(value, label, stored=True)

    def _read(self, value: Any, label: str, stored: bool) -> Any:
        if isinstance(self.kind, types.ListType) and isinstance(value, Mapping):
            value, stored = spell_arguments(value, label), True
        try:
            converted = msgspec.convert(self._tidy(value), self.annotation)
            converted = self._with_plain_numbers(converted, stored)
            if isinstance(converted, int | float) and not (
                math.isfinite(converted) and abs(converted) < 2**63
            ):
                raise ValueError
        except AmbiguousError as error:
            raise BadInputError(f"{label} must be unambiguous, but {error}") from None
        except (ValueError, TypeError, LookupError, ArithmeticError, SyntaxError):
            if self._is_too_large(value):
                raise BadInputError(
                    f"{label} must be below 2**63 (about 9.2e18) in size, not {value!r:.60}"
                ) from None
            choices = map(str, getattr(self.kind, "values", ()))
            raise BadInputError(
                f"{label} must be {self.allowed()}, not {value!r:.60}"
                + did_you_mean(str(value).lower(), choices)
            ) from None
        return converted

    def _is_too_large(self, value: Any) -> bool:
        """Whether it is beyond the limit on all numbers, and the setting has no lower one."""
        kind = self.kind
        if not isinstance(kind, types.IntType | types.FloatType) or kind.le or kind.lt:
            return False
        try:
            number = read_number(str(value), isinstance(kind, types.IntType))
        except ValueError:
            return False
        return number.is_finite() and number.copy_abs() >= 2**63

    def allowed(self) -> str:
        match self.kind:
            case types.BoolType():
                return "true or false"
            case types.LiteralType(values=values):
                return "one of " + ", ".join(map(str, values))
            case types.IntType() | types.FloatType():
                words = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
                bounds = [
                    f"{word} {bound:,}"
                    for name, word in words.items()
                    if (bound := getattr(self.kind, name)) is not None
                ]
                noun = "a whole number" if isinstance(self.kind, types.IntType) else "a number"
                return ", ".join([noun, " and ".join(bounds)]) if bounds else noun
            case types.StrType(pattern=str()):
                return self.description
        return "a list of texts" if isinstance(self.kind, types.ListType) else "text"

    def _tidy(self, value: Any) -> Any:
        if hasattr(value, "dtype") and hasattr(value, "item"):  # a NumPy number
            value = value.item()
        match self.kind, value:
            case types.BoolType(), str() | int():
                return _TRUTH[str(value).strip().lower()]
            case types.IntType() | types.FloatType(), WrittenFloat():
                return self._tidy(value.text)
            case types.IntType(), float() if value.is_integer():
                return int(value)
            case types.IntType(), str():
                number = read_number(value, whole=True)
                return int(number) if abs(number) < 2**63 and number % 1 == 0 else value
            case types.FloatType(le=most, lt=below), str():
                return float(read_number(value, False, most or below or math.inf))
            case types.LiteralType(values=values), str():
                word = value.strip().lower().replace("_", "-")
                word = _OTHER_SPELLINGS.get(word, word)
                return next((each for each in values if str(each).replace("_", "-") == word), value)
            case types.StrType(pattern=str()), str():
                return value.strip().lower()
            case types.StrType(), str() if self.name == "agent" and value.strip().isalpha():
                return value.strip().lower()
            case types.StrType(), str() if self.name == "update_rule" and not names_code(value):
                return value.strip().lower().replace("-", "_")
            case types.StrType(), str() | os.PathLike():
                return with_home(value)
            case types.StrType(), int() | float() if self.name.endswith(_SCHEDULE_ENDINGS):
                return str(value)
            case types.StrType(), list() | tuple() | int() if self.name in (
                "action_set",
                "transfer_layers",
                "guide_actions",
            ):
                return str(value) if isinstance(value, int) else ",".join(map(str, value))
            case types.ListType(), list() | tuple() if self.name == "layer":
                return [re.sub(r"[{}]", "", str(each)).replace(":", "=") for each in value]
            case types.ListType(), str():
                return [with_home(value)]
            case types.ListType(), list() | tuple():
                return [with_home(each) for each in value]
        return value

    def _with_plain_numbers(self, value: Any, stored: bool) -> Any:
        if self.name.endswith("_arg"):
            plain = stored_argument if stored else plain_argument
            return list(map(plain, value))
        if self.name == "layer" and not stored:
            return list(map(plain_layer, value))
        if self.name.endswith(_SCHEDULE_ENDINGS) and isinstance(value, str) and not stored:
            return plain_schedule(value)
        return value


def options_of(group: type[Settings]) -> dict[str, Option]:
    """The group's settings, by name."""
    options = {}
    for field in msgspec.structs.fields(group):
        info = types.type_info(field.type)
        info = info.types[0] if isinstance(info, types.UnionType) else info
        assert isinstance(info, types.Metadata)
        assert info.extra_json_schema is not None
        default = field.default_factory() if callable(field.default_factory) else field.default
        description = info.extra_json_schema["description"]
        options[field.name] = Option(field.name, group, field.type, default, info.type, description)
    return options


OPTIONS = {name: option for group in GROUPS for name, option in options_of(group).items()}


def names_in(*groups: type[Settings]) -> list[str]:
    """The names of those groups' settings."""
    return [name for group in groups for name in group.__struct_fields__]


def pick(values: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Those of the named values that are present."""
    return {name: values[name] for name in names if name in values}


def our_name_for(word: str, known: Container[str], spell: Callable[[str], str] = str) -> str:
    """The tail of an error message for another library's name of a `known` setting, or nothing."""
    name, difference = _FOREIGN_NAMES.get(word.lstrip("-").replace("-", "_").lower(), ("", ""))
    if name not in known:
        return ""
    return f"; glueq calls it {spell(name)}" + (f" ({difference})" if difference else "")


def is_a_runs_config(values: Mapping[str, Any]) -> bool:
    """Whether glueq wrote the file: only a run's `config.toml` lists all of these together."""
    return values.keys() >= {"waive_wrappers", "single_instance", "agent_arg", "process_per_copy"}


def read_settings(
    values: Mapping[str, Any], source: str = "", stored: bool = False
) -> dict[str, Any]:
    """Check names and values. `source` says where they are from, if not from flags.

    `stored` is for values that glueq wrote, as it did a run's whole config.
    """
    settings, stored = {}, stored or is_a_runs_config(values)
    for name, value in values.items():
        if name not in OPTIONS:
            is_table = isinstance(value, dict)
            hint = "; settings stand at the top, under no [section]" if is_table else ""
            hint = hint or our_name_for(name, OPTIONS)
            raise BadInputError(
                f"unknown setting {name!r} in {source}{hint or did_you_mean(name, OPTIONS)}"
            )
        if value is not None:
            read = OPTIONS[name].read_stored if stored else OPTIONS[name].read
            settings[name] = read(value, f"{name} in {source}" if source else flag(name))
    return settings
