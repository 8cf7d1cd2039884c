"""From a batch to each sample's loss: which network sees what, and how the results combine."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from glueq.agent.config import LearnerSettings, TighteningSettings
from glueq.agent.dqn import losses
from glueq.agent.dqn.batch import SHARED, Batch, under
from glueq.agent.networks.network import Inputs, Network, Noise, QNetwork
from glueq.agent.torch_defaults import torch_defaults
from glueq.glue import user_code
from glueq.glue.errors import BadInputError
from glueq.glue.user_arguments import keywords_for


class Losses(NamedTuple):
    losses: Tensor  # [B]
    priorities: Tensor  # [B]; only their sizes count
    metrics: Mapping[str, Tensor] = {}  # one number each
    q_values: Tensor | None = None  # [B, A]


Objective: TypeAlias = Callable[[Batch], Losses]


def states_of(batch: Batch, name: str = "states") -> list[Tensor]:
    return list(under(batch, f"{name}/").values())


def noise_of(batch: Batch, network: str) -> Noise:
    return under(batch, f"{network}/") | under(batch, f"{SHARED}{network}/")


class TemporalDifference:
    def __init__(self, online: Network, target: Network, settings: LearnerSettings) -> None:
        self._online, self._target, self._settings = online, target, settings

    def __call__(self, batch: Batch) -> Losses:
        targets = self._targets(batch)
        q_values = self._online(states_of(batch), noise_of(batch, "online"))
        errors = targets - losses.of_action(q_values, batch["actions"])
        return Losses(losses.td_loss(errors, self._settings.clip_delta), errors, {}, q_values)

    @torch.no_grad()
    def _targets(self, batch: Batch) -> Tensor:
        following = batch["returns"], batch["discounts"], batch.get("legal_next")
        return self._bootstrapped(batch, states_of(batch, "next_states"), *following)

    def _bootstrapped(
        self, batch: Batch, states: Inputs, returns: Tensor, discounts: Tensor, legal: Tensor | None
    ) -> Tensor:
        noise = noise_of(batch, "target")
        picker = self._online(states, noise) if self._settings.double_q else None
        return losses.q_target(returns, discounts, self._target(states, noise), legal, picker)


class Distributional(TemporalDifference):
    """C51 (Bellemare, Dabney and Munos 2017)."""

    _online: QNetwork
    _target: QNetwork

    def __call__(self, batch: Batch) -> Losses:
        targets = self._targets(batch)
        logits = self._online.outputs(states_of(batch), noise_of(batch, "online"))
        each = losses.categorical_loss(losses.of_action(logits, batch["actions"]), targets)
        return Losses(each, each, {}, logits.detach().softmax(dim=2) @ self._online.atoms)

    @torch.no_grad()
    def _targets(self, batch: Batch) -> Tensor:
        states, noise = states_of(batch, "next_states"), noise_of(batch, "target")
        chances, atoms = self._target.outputs(states, noise).softmax(dim=2), self._target.atoms
        q_next = self._online(states, noise) if self._settings.double_q else chances @ atoms
        best = losses.of_action(chances, losses.best_action(q_next, batch.get("legal_next")))
        return losses.categorical_target(batch["returns"], batch["discounts"], best, atoms)


class Tightened(TemporalDifference):
    """Optimality tightening (He, Liu, Schwing and Peng 2017)."""

    def __init__(
        self,
        online: Network,
        target: Network,
        settings: LearnerSettings,
        tightening: TighteningSettings,
    ) -> None:
        super().__init__(online, target, settings)
        self._tightening = tightening

    def __call__(self, batch: Batch) -> Losses:
        clip_delta, weight = self._settings.clip_delta, batch[f"{SHARED}tightening_weight"]
        targets, lower = self._targets_and_lower_bound(batch)
        q_values = self._online(states_of(batch), noise_of(batch, "online"))
        q = losses.of_action(q_values, batch["actions"])
        upper, tightest = self._upper_bounds(batch).min(dim=1)
        metrics = {"lower_bound_broken": q < lower, "upper_bound_broken": q > upper}

        if self._tightening.tightening == "penalty":
            weight = self._tightening.tightening_penalty
            each = losses.td_loss(targets - q, clip_delta)
            each = each + weight * losses.bound_penalty(q, lower, upper, clip_delta)
        else:
            blend = losses.blended_target(q.detach(), targets, lower, upper, weight)
            each = losses.td_loss(blend.where(batch["discounts"] > 0, targets) - q, clip_delta)
        if self._tightening.tightening_earlier:
            errors = self._earlier_errors(batch, tightest, q.detach())
            each = each + losses.td_loss(errors, clip_delta) * (q > upper)
        shares = {name: broken.float().mean() for name, broken in metrics.items()}
        return Losses(each, targets - q, shares, q_values)

    @torch.no_grad()
    def _targets_and_lower_bound(self, batch: Batch) -> tuple[Tensor, Tensor]:
        lower = batch["episode_returns"]
        if "later_returns" in batch:
            legal = batch.get("later_legal")
            later = self._bootstrapped(
                batch,
                [each.flatten(0, 1) for each in states_of(batch, "later_states")],
                batch["later_returns"].flatten(),
                batch["later_discounts"].flatten(),
                None if legal is None else legal.flatten(0, 1),
            )
            lower = torch.cat([lower, later.view(len(lower), -1)], dim=1)
        return self._targets(batch), lower.amax(dim=1)

    @torch.no_grad()
    def _upper_bounds(self, batch: Batch) -> Tensor:
        states = [each.flatten(0, 1) for each in states_of(batch, "earlier_states")]
        q_values, actions = (
            self._target(states, noise_of(batch, "target")),
            batch["earlier_actions"],
        )
        q_earlier = losses.of_action(q_values, actions.flatten()).view(actions.shape)
        discounts = batch["earlier_discounts"] * batch[f"{SHARED}uses_upper_bounds"]
        return losses.upper_bounds(q_earlier, batch["earlier_returns"], discounts)

    def _earlier_errors(self, batch: Batch, which: Tensor, q: Tensor) -> Tensor:
        """Those of one earlier step each, whose return is bootstrapped from this step's Q."""
        states = [losses.of_action(each, which) for each in states_of(batch, "earlier_states")]
        actions, returns, discounts = (
            losses.of_action(batch[f"earlier_{name}"], which)
            for name in ("actions", "returns", "discounts")
        )
        q_earlier = losses.of_action(self._online(states, noise_of(batch, "online")), actions)
        return returns + discounts * q - q_earlier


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
