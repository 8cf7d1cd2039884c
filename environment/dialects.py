"""The interfaces that users write environments in, each made to look like Gymnasium's."""

import abc
import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from glueq.environment.copies import unknown_message
from glueq.glue.errors import BadInputError
from glueq.glue.gymnasium_spaces import from_gymnasium, in_own_types
from glueq.glue.hooks import hook
from glueq.glue.messages import EnvironmentSetup, Task
from glueq.glue.user_code import call_user

TIMED_OUT = "TimeLimit.truncated"
"""The key in `info` by which the older gym tells a time limit from a terminal state."""


class Step(NamedTuple):
    observation: Any
    reward: Any = 0.0
    terminal: Any = False
    truncated: Any = False
    info: Any = None


def layers_of(instance: Any) -> list[Any]:
    """The wrappers from the outside in, and last the environment itself."""
    layers = [instance]
    while (inner := getattr(layers[-1], "__dict__", {}).get("env")) is not None and (
        getattr(layers[-1], "unwrapped", layers[-1]) is not layers[-1]
    ):
        layers.append(inner)
    return layers


class Dialect(abc.ABC):
    def __init__(self, instance: Any) -> None:
        self.instance = instance

    def task(self, name: str, setup: EnvironmentSetup | None) -> Task:
        """The raw spaces, or with a `setup` the final ones."""
        spaces = []
        for what in ("observation", "action"):
            space = getattr(self.instance, f"{what}_space", None)
            if space is None:
                raise BadInputError(f"the environment {name} has no {what}_space")
            spaces.append(from_gymnasium(space, what))
        return Task("gymnasium", name, spaces[0], spaces[1])

    @abc.abstractmethod
    def reset(self, seed: int) -> Step: ...

    @abc.abstractmethod
    def step(self, action: Any) -> Step: ...

    def close(self) -> None:
        self.call_if_present("close")

    def message(self, text: str) -> str:
        if self.method("message", 1) is None:
            return unknown_message(text)
        return str(self.call_if_present("message", text) or "")

    def layers(self) -> list[Any]:
        return layers_of(self.instance)

    def method(self, name: str, arguments: int = 0) -> Callable[..., Any] | None:
        """The outermost layer's hook of this name. Gymnasium's wrappers forward none."""
        return next(filter(None, (hook(layer, name, arguments) for layer in self.layers())), None)

    def call_if_present(self, name: str, *arguments: Any) -> Any:
        method = self.method(name, len(arguments))
        return None if method is None else call_user("environment", method, *arguments)

    def _call_step(self, action: Any) -> Any:
        if not isinstance(action, int):
            action = in_own_types(self.instance.action_space, action)
        return call_user("environment", self.instance.step, action)


class GymDialect(Dialect):
    """Gymnasium, and the older gym with its `seed()`, bare `reset()` and four-value `step`."""

    def __init__(self, instance: Any) -> None:
        super().__init__(instance)
        for method in ("reset", "step"):
            if not callable(getattr(instance, method, None)):
                raise BadInputError(f"the environment {type(instance).__name__} has no {method}()")
        *wrappers, core = (_seed_parameter(layer.reset) for layer in self.layers())
        self._seed = self.method("seed", 1)
        self._reset_takes_seed = all(wrappers) and (
            core == "named" or (core == "any" and self._seed is None)
        )

    def reset(self, seed: int) -> Step:
        if self._reset_takes_seed:
            result = call_user("environment", self.instance.reset, seed=seed)
        else:
            if self._seed is not None:
                call_user("environment", self._seed, seed)
            result = call_user("environment", self.instance.reset)
        if isinstance(result, tuple) and len(result) == 2 and self._is_info(result[1]):
            return Step(result[0], info=result[1])
        return Step(result)

    def step(self, action: Any) -> Step:
        result = self._call_step(action)
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            raise BadInputError(
                "the environment's step must return (observation, reward, terminated, truncated, "
                f"info) or (observation, reward, done, info), not {result!r:.80}"
            )
        if len(result) == 5:
            return Step(*result)
        observation, reward, done, info = result
        timed_out = isinstance(info, dict) and bool(info.get(TIMED_OUT))
        return Step(observation, reward, False if timed_out else done, timed_out, info)

    def _is_info(self, value: Any) -> bool:
        """Not so if it is the second half of an old-style observation that is a pair."""
        parts = getattr(self.instance.observation_space, "spaces", None)
        second = (
            getattr(parts[1], "spaces", None)
            if isinstance(parts, tuple) and len(parts) == 2
            else None
        )
        return isinstance(value, dict) and not (
            isinstance(second, dict) and second.keys() == value.keys()
        )


def _seed_parameter(reset: Callable[..., Any]) -> Literal["named", "any", ""]:
    try:
        parameters = inspect.signature(reset).parameters
    except ValueError:  # compiled code may not say
        return "any"
    if "seed" in parameters:
        return "named"
    return "any" if any(each.kind == each.VAR_KEYWORD for each in parameters.values()) else ""


class GlueqDialect(Dialect):
    """`glueq.Environment`."""

    def __init__(self, instance: Any) -> None:
        super().__init__(instance)
        self.call_if_present("init")

    def reset(self, seed: int) -> Step:
        return Step(call_user("environment", self.instance.start, seed))

    def step(self, action: Any) -> Step:
        result = self._call_step(action)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise BadInputError(
                "the environment's step must return (reward, observation, terminal), "
                f"not {result!r:.80}"
            )
        return Step(result[1], result[0], result[2])

    def close(self) -> None:
        self.call_if_present("cleanup")
