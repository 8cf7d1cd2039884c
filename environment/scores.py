"""Scores are what the environment itself pays, whatever its wrappers make of the rewards."""

import contextlib
from typing import Any

import gymnasium

from glueq.glue.spaces import as_array


class RewardMeter:
    """Stands in for the `step` of the layer that pays, and adds up its rewards.

    A further layer would come between a wrapper and the attributes that it expects of `self.env`.
    """

    __slots__ = ("_layer", "_paid", "_place", "_step", "is_usable")

    def __init__(self, layer: Any) -> None:
        self._layer, self._step = layer, layer.step
        self._place = 1 if hasattr(layer, "reset") else 0  # of the reward, in what `step` returns
        self._paid: float | None = None  # until the first step, since a wrapper may bypass it
        self.is_usable = True  # until a reward is no single number
        with contextlib.suppress(AttributeError):  # compiled code may take no attributes
            layer.step = self

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = self._step(*arguments, **keywords)
        try:
            reward = result[self._place]
            number = reward if isinstance(reward, float) else float(as_array(reward).item())
            self._paid = (self._paid or 0.0) + number
        except (LookupError, TypeError, ValueError):
            self.is_usable = False
        return result

    def take(self) -> float | None:
        """What has been paid since the last call, or None if that is not known."""
        paid = self._paid
        if paid is None or not self.is_usable:
            return None
        self._paid = 0.0
        return paid

    def remove(self) -> None:
        if self._layer.step is self:
            self._layer.step = self._step


def meter_for(layers: list[Any], will_be_wrapped: bool) -> RewardMeter | None:
    """A meter inside any `--wrapper` and any `NormalizeReward`. None if there are neither."""
    inside = [x.env for x in layers if isinstance(x, gymnasium.wrappers.NormalizeReward)]
    payers = [layers[0]] * will_be_wrapped + inside
    return RewardMeter(payers[-1]) if payers and hasattr(payers[-1], "step") else None
