"""A researcher's own loss function as the objective."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from glueq.agent.learning.batches import Batch
from glueq.agent.learning.objectives import Losses, noise_of, states_of
from glueq.agent.networks.network import Inputs, Network
from glueq.agent.torch_defaults import torch_defaults
from glueq.glue import user_code
from glueq.glue.errors import BadInputError
from glueq.glue.user_arguments import keywords_for

MAX_METRICS = 64


@dataclasses.dataclass(frozen=True)
class LossBatch:
    """What the function gets. The states are opaque: they are for the two networks."""

    states: Inputs
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    next_states: Inputs
    legal_next: Tensor


class UserLoss:
    def __init__(self, source: Any, arguments: Sequence[str]) -> None:
        with torch_defaults():  # its file may change them
            self._name, function = user_code.load_callable(source, "--loss", "agent")
        given = "batch", "online", "target"
        keywords = keywords_for(function, self._name, given, arguments, "--loss-arg")
        self._function = functools.partial(function, **keywords)

    def __call__(self, online: Network, target: Network, batch: Batch) -> Losses:
        actions = batch["actions"]
        every_action = actions.new_ones(len(actions), online.architecture.actions, dtype=torch.bool)
        shown = LossBatch(
            states_of(batch),
            actions,
            batch["returns"],
            batch["discounts"],
            states_of(batch, "next_states"),
            batch.get("legal_next", every_action),
        )
        run_online = functools.partial(online, noise=noise_of(batch, "online"))
        run_target = torch.no_grad()(functools.partial(target, noise=noise_of(batch, "target")))
        result = user_code.call_user("agent", self._function, shown, run_online, run_target)
        return self._checked(result, len(actions))

    def _checked(self, result: Any, samples: int) -> Losses:
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise self._refusal("must return three things: losses, priorities and metrics")
        losses, priorities, metrics = result
        for name, each in (("losses", losses), ("priorities", priorities)):
            if not isinstance(each, Tensor) or each.shape != (samples,):
                found = f"shape {tuple(each.shape)}" if isinstance(each, Tensor) else type(each)
                raise self._refusal(f"must return {name} of shape ({samples},), not {found}")
        if not losses.requires_grad:
            raise self._refusal("returned losses that do not depend on online(...)")
        if not isinstance(metrics, Mapping) or len(metrics) > MAX_METRICS:
            raise self._refusal(f"must return its metrics as a dictionary of at most {MAX_METRICS}")
        means = {}
        for name, value in metrics.items():
            try:
                means[str(name)] = torch.as_tensor(value, device=losses.device).float().mean()
            except (TypeError, ValueError, RuntimeError):
                raise self._refusal(f"gave the metric {name!r} as {value!r:.40}") from None
        return Losses(losses, priorities, means)

    def _refusal(self, problem: str) -> BadInputError:
        return BadInputError(f"--loss {self._name} {problem}")
