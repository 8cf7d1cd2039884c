"""From a batch to each sample's loss: which network sees what, and how the results combine.

The mathematics is in `losses.py`. `choose_objective` picks the run's objective.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from glueq.agent.dqn import losses
from glueq.agent.dqn.batch import Batch, Bounds, StepInputs
from glueq.agent.dqn.config import (
    C51Head,
    DqnSettings,
    HlGaussHead,
    Munchausen,
    QuantileHead,
    ScalarHead,
    Tightening,
)
from glueq.agent.networks.network import Network, Noise, States
from glueq.agent.networks.user_modules import describe
from glueq.agent.parts import Part
from glueq.agent.trees import tree_leaves, tree_map
from glueq.common.errors import BadInputError
from glueq.storage.architecture import Architecture, Support

MAX_METRICS = 64
MAX_FUTURE_STEPS = 64

EDGE_SHARE = "targets_at_edge"
"""A categorical head's metric: the share of its targets that the ends of its range hold back."""


class NetworkView:
    """A network as a loss sees it in one update: with that update's noise, encoding a state once.

    `selector` is the network that picks the next action for this one, under double Q-learning.
    `jitters` pairs those states that are to be augmented with their jitters.
    """

    def __init__(
        self,
        network: Network,
        noise: Noise,
        has_gradient: bool,
        selector: "NetworkView | None",
        jitters: Sequence[tuple[States, Tensor | None]] = (),
    ) -> None:
        self._jitters = jitters
        self._network, self._noise, self._has_gradient = network, noise, has_gradient
        self._encoded: list[tuple[States, object, Tensor]] = []
        self.selector, self.was_asked_to_select = selector, False

    def __call__(self, states: States) -> Tensor:
        """[B, A] Q-values."""
        return self.expected_values(self.outputs(states))

    def expected_values(self, outputs: Tensor) -> Tensor:
        """What `outputs` gives -> [B, A] Q-values."""
        return self._network.expected_values(outputs)

    def outputs(self, states: States) -> Tensor:
        """The head's own: [B, A, atoms] logits, [B, A, quantiles] or [B, A, 1] values."""
        if not self._network.has_features:
            with self._gradient_mode():
                return self._network.outputs(states, None, self._jitters_of(states))
        return self.head(self.features(states))

    def features(self, states: States) -> Tensor:
        """[B, F]: the last hidden layer's output, which the head reads."""
        with self._gradient_mode():
            # Torch counts writes, so states that a user's loss has changed are encoded again.
            stamp = torch.is_grad_enabled(), [(id(each), each._version) for each in states]
            for seen, seen_stamp, features in self._encoded:
                if seen is states and seen_stamp == stamp:
                    return features
            features = self._network.features(states, self._noise, self._jitters_of(states))
        self._encoded.append((states, stamp, features))
        return features

    def head(self, features: Tensor) -> Tensor:
        """[B, F] -> what `outputs` gives."""
        with self._gradient_mode():
            return self._network.head(features, self._noise)

    def selection_values(self, states: States) -> Tensor:
        """[B, A] by which to pick the next action: the online network's under `--double-q`."""
        self.was_asked_to_select = True
        return (self.selector or self)(states)

    @property
    def atoms(self) -> Tensor:
        """[atoms]: the returns that a distributional head's logits stand for."""
        return self._network.atoms

    def _jitters_of(self, states: States) -> Tensor | None:
        return next((jitters for known, jitters in self._jitters if known is states), None)

    def _gradient_mode(self) -> torch.set_grad_enabled:
        return torch.set_grad_enabled(self._has_gradient and torch.is_grad_enabled())


class LossOutput(NamedTuple):
    """What an objective gives for a batch."""

    losses: Tensor  # [B]
    priorities: Tensor  # [B]; only their sizes count
    metrics: Mapping[str, Tensor] = {}  # one number each
    q_values: Tensor | None = None  # [B, A]


Objective: TypeAlias = Callable[[Batch[Tensor], NetworkView, NetworkView, StepInputs], LossOutput]
"""It gets the batch, the online network, the target network and the step's inputs."""


def choose_objective(
    config: DqnSettings, architecture: Architecture, own: Part | None
) -> Objective:
    """The user's `--loss` if there is one, or else what the head and the targets call for."""
    if own:
        return UserLoss(own)
    head, targets = config.head, config.targets
    if isinstance(targets, Tightening):
        assert isinstance(head, ScalarHead)
        return Tightened(targets, head.clip_delta)
    rule = choose_target_rule(config)
    match head:
        case ScalarHead():
            return TemporalDifference(head.clip_delta, rule)
        case QuantileHead():
            return Quantile(head.clip_delta, rule)
        case C51Head():
            return Categorical(rule)
        case HlGaussHead():
            assert architecture.support is not None
            return HlGauss(architecture.support, head.hl_gauss, rule)


TargetRule: TypeAlias = Callable[[Batch[Tensor], Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From the batch, its [B, A] Q-values, the next states' [B, A] values by which to pick an action,
and their [B, A, N] outputs: the [B] returns, and the [B, N] outputs to bootstrap from."""


def choose_target_rule(config: DqnSettings) -> TargetRule:
    """Return Munchausen's rule if the settings ask for it, and otherwise Q-learning's."""
    if isinstance(targets := config.targets, Munchausen):
        return MunchausenTargets(targets.munchausen, targets.munchausen_temperature)
    return greedy_targets


def greedy_targets(
    batch: Batch[Tensor], q_values: Tensor, q_next: Tensor, next_outputs: Tensor
) -> tuple[Tensor, Tensor]:
    """Q-learning's: the best legal action's."""
    best = losses.best_action(q_next, batch.legal_next)
    return batch.rewards, losses.of_action(next_outputs, best)


@dataclasses.dataclass
class MunchausenTargets:
    """Vieillard, Pietquin and Geist 2020: a soft maximum, and the taken action's log-policy.

    As in BTR (Clark et al. 2025), that log-policy is the online network's, which saves a pass.
    """

    alpha: float
    temperature: float

    def __call__(
        self, batch: Batch[Tensor], q_values: Tensor, q_next: Tensor, next_outputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        log_policy = losses.log_policy(q_values, batch.legal, self.temperature)
        bonus = losses.munchausen_bonuses(
            losses.of_action(log_policy, batch.actions), self.temperature
        )
        policy = losses.log_policy(q_next, batch.legal_next, self.temperature).exp()
        entropy = torch.special.entr(policy).sum(dim=1)
        returns = batch.rewards + self.alpha * bonus + self.temperature * batch.discounts * entropy
        return returns, (policy[:, :, None] * next_outputs).sum(dim=1)


def _next_outputs(batch: Batch[Tensor], target: NetworkView) -> tuple[Tensor, Tensor]:
    """The next states' values by which to pick an action, and the target network's outputs."""
    outputs, selector = target.outputs(batch.next_states), target.selector
    return selector(batch.next_states) if selector else target.expected_values(outputs), outputs


def td_target(
    target: NetworkView, states: States, returns: Tensor, discounts: Tensor, legal: Tensor | None
) -> Tensor:
    """[B]: the returns, plus the discounted value of the best action in `states`."""
    selection = target.selector(states) if target.selector else None
    return losses.q_target(returns, discounts, target(states), legal, selection)


def _batch_target(batch: Batch[Tensor], target: NetworkView) -> Tensor:
    return td_target(target, batch.next_states, batch.rewards, batch.discounts, batch.legal_next)


@dataclasses.dataclass
class TemporalDifference:
    """DQN's loss (Mnih et al. 2015)."""

    clip_delta: float
    rule: TargetRule = greedy_targets

    def __call__(
        self, batch: Batch[Tensor], online: NetworkView, target: NetworkView, inputs: StepInputs
    ) -> LossOutput:
        q_next, next_outputs = _next_outputs(batch, target)
        q_values = online(batch.states)
        returns, later = self.rule(batch, q_values.detach(), q_next, next_outputs)
        errors = returns + batch.discounts * later[:, 0] - losses.of_action(q_values, batch.actions)
        return LossOutput(losses.td_loss(errors, self.clip_delta), errors, {}, q_values)


@dataclasses.dataclass
class Quantile:
    """QR-DQN (Dabney, Rowland, Bellemare and Munos 2018). Priorities are the mean's TD errors."""

    clip_delta: float
    rule: TargetRule = greedy_targets

    def __call__(
        self, batch: Batch[Tensor], online: NetworkView, target: NetworkView, inputs: StepInputs
    ) -> LossOutput:
        q_next, next_outputs = _next_outputs(batch, target)
        outputs = online.outputs(batch.states)
        q_values = online.expected_values(outputs.detach())
        returns, later = self.rule(batch, q_values, q_next, next_outputs)
        targets = returns[:, None] + batch.discounts[:, None] * later
        quantiles = losses.of_action(outputs, batch.actions)
        each = losses.quantile_loss(quantiles, targets, self.clip_delta)
        return LossOutput(each, (targets - quantiles.detach()).mean(dim=1), {}, q_values)


@dataclasses.dataclass
class Categorical:
    """C51 (Bellemare, Dabney and Munos 2017)."""

    rule: TargetRule = greedy_targets

    def __call__(
        self, batch: Batch[Tensor], online: NetworkView, target: NetworkView, inputs: StepInputs
    ) -> LossOutput:
        q_next, next_logits = _next_outputs(batch, target)
        logits = online.outputs(batch.states)
        q_values = online.expected_values(logits.detach())
        returns, later = self.rule(batch, q_values, q_next, next_logits.softmax(dim=2))
        targets = losses.categorical_target(returns, batch.discounts, later, target.atoms)
        each = losses.categorical_loss(losses.of_action(logits, batch.actions), targets)
        share = losses.share_beyond_atoms(returns, batch.discounts, later, target.atoms)
        return LossOutput(each, each, {EDGE_SHARE: share}, q_values)


@dataclasses.dataclass
class HlGauss:
    """Farebrother et al. 2024: DQN's target, learnt by classification. Priorities are TD errors."""

    support: Support
    deviation_atoms: float
    rule: TargetRule = greedy_targets

    def __call__(
        self, batch: Batch[Tensor], online: NetworkView, target: NetworkView, inputs: StepInputs
    ) -> LossOutput:
        next_values, logits = target(batch.next_states), online.outputs(batch.states)
        q_next = target.selector(batch.next_states) if target.selector else next_values
        q_values = online.expected_values(logits.detach())
        returns, later = self.rule(batch, q_values, q_next, next_values[:, :, None])
        targets = returns + batch.discounts * later[:, 0]
        wanted = losses.gaussian_target(targets, self.support, self.deviation_atoms)
        each = losses.categorical_loss(losses.of_action(logits, batch.actions), wanted)
        errors = targets - losses.of_action(q_values, batch.actions)
        at_ends = wanted[:, :: self.support.atoms - 1]
        return LossOutput(each, errors, {EDGE_SHARE: at_ends.sum() / len(wanted)}, q_values)


class Tightened:
    """Optimality tightening (He, Liu, Schwing and Peng 2017)."""

    def __init__(self, settings: Tightening, clip_delta: float) -> None:
        self._settings, self._clip_delta = settings, clip_delta

    def __call__(
        self, batch: Batch[Tensor], online: NetworkView, target: NetworkView, inputs: StepInputs
    ) -> LossOutput:
        bounds, settings, clip_delta = batch.bounds, self._settings, self._clip_delta
        assert bounds is not None
        lower, targets = _lower_bound(bounds, target), _batch_target(batch, target)
        q_values = online(batch.states)
        q = losses.of_action(q_values, batch.actions)
        upper, tightest = _upper_bounds(bounds, target, inputs.uses_upper_bounds).min(dim=1)

        if settings.tightening == "penalty":
            each = losses.td_loss(targets - q, clip_delta)
            penalty = losses.bound_penalty(q, lower, upper, clip_delta)
            each = each + settings.tightening_penalty * penalty
        else:
            weight = inputs.tightening_weight
            blend = losses.blended_target(q.detach(), targets, lower, upper, weight)
            each = losses.td_loss(blend.where(batch.discounts > 0, targets) - q, clip_delta)
        if settings.tightening_earlier:
            errors = _earlier_errors(bounds, online, tightest, q.detach())
            each = each + losses.td_loss(errors, clip_delta) * (q > upper)
        broken = {"lower_bound_broken": q < lower, "upper_bound_broken": q > upper}
        shares = {name: flags.float().mean() for name, flags in broken.items()}
        return LossOutput(each, targets - q, shares, q_values)


def _lower_bound(bounds: Bounds[Tensor], target: NetworkView) -> Tensor:
    lower = bounds.episode_returns
    if bounds.later_states:
        assert bounds.later_returns is not None and bounds.later_discounts is not None
        later = td_target(
            target,
            [each.flatten(0, 1) for each in bounds.later_states],
            bounds.later_returns.flatten(),
            bounds.later_discounts.flatten(),
            None if bounds.later_legal is None else bounds.later_legal.flatten(0, 1),
        )
        lower = torch.cat([lower, later.view(len(lower), -1)], dim=1)
    return lower.amax(dim=1)


def _upper_bounds(bounds: Bounds[Tensor], target: NetworkView, are_used: Tensor | float) -> Tensor:
    q_values = target([each.flatten(0, 1) for each in bounds.earlier_states])
    actions = bounds.earlier_actions
    q_earlier = losses.of_action(q_values, actions.flatten()).view(actions.shape)
    discounts = bounds.earlier_discounts * are_used
    return losses.upper_bounds(q_earlier, bounds.earlier_returns, discounts)


def _earlier_errors(
    bounds: Bounds[Tensor], online: NetworkView, which: Tensor, q: Tensor
) -> Tensor:
    """Those of one earlier step each, whose return is bootstrapped from this step's Q."""
    states = [losses.of_action(each, which) for each in bounds.earlier_states]
    actions, returns, discounts = (
        losses.of_action(each, which)
        for each in (bounds.earlier_actions, bounds.earlier_returns, bounds.earlier_discounts)
    )
    return returns + discounts * q - losses.of_action(online(states), actions)


class UserLoss:
    """`--loss`: `function(batch, online, target)` gives losses, priorities and metrics."""

    def __init__(self, part: Part) -> None:
        self._part, self._keywords = part, part.keywords("batch", "online", "target")

    def __call__(
        self, batch: Batch[Tensor], online: NetworkView, target: NetworkView, inputs: StepInputs
    ) -> LossOutput:
        part = self._part
        result = part.call(part.code, batch, online, target, **self._keywords)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise BadInputError(f"{part} must return three things: losses, priorities and metrics")
        each = _per_sample(part, "losses", result[0], batch)
        priorities = _per_sample(part, "priorities", result[1], batch)
        if not each.requires_grad:
            raise BadInputError(f"{part} returned losses that do not depend on online(...)")
        if target.selector and not target.was_asked_to_select:
            raise BadInputError(
                f"--double-q does nothing to {part}, which never calls target.selection_values"
            )
        return LossOutput(each, priorities, _metric_means(part, result[2], each.device))


class AuxiliaryLoss(nn.Module):
    """`--auxiliary-loss`: a module built as `Name(features, actions)`, trained with the network.

    Called as a `--loss` is, it gives [B] losses to add, alone or with metrics. If it has the
    attribute `future_steps`, then `batch.future` holds that many.
    """

    def __init__(self, part: Part, architecture: Architecture) -> None:
        super().__init__()
        self._part = part
        self.module = part.build_module(architecture.features(), architecture.actions)
        self.future_steps = steps = getattr(self.module, "future_steps", 0)
        if not isinstance(steps, int) or not 0 <= steps <= MAX_FUTURE_STEPS:
            raise BadInputError(
                f"{part} must have future_steps from 0 to {MAX_FUTURE_STEPS}, not {steps!r:.40}"
            )

    def forward(
        self, main: LossOutput, batch: Batch[Tensor], online: NetworkView, target: NetworkView
    ) -> LossOutput:
        """`main` with this loss added. The priorities stay the main loss's."""
        before = tree_map(torch.clone, batch)
        result = self._part.call(self.module, batch, online, target)
        for name, old, new in zip(batch._fields, before, batch, strict=True):
            if not _are_equal(old, new):
                raise BadInputError(
                    f"{self._part} changed batch.{name} in place, which the main loss has already "
                    "read; work on a clone, or use --loss to learn from a changed batch"
                )
        own, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        own = _per_sample(self._part, "losses", own, batch)
        if not own.requires_grad:
            raise BadInputError(f"{self._part} returned losses that depend on no weight")
        metrics = {"auxiliary_loss": own.mean()} | _metric_means(self._part, metrics, own.device)
        return main._replace(losses=main.losses + own, metrics={**main.metrics, **metrics})


def _are_equal(first: Any, second: Any) -> bool:
    old, new = tree_leaves(first), tree_leaves(second)
    return len(old) == len(new) and all(map(torch.equal, old, new))


def _per_sample(part: Part, name: str, value: Any, batch: Batch[Tensor]) -> Tensor:
    if not isinstance(value, Tensor) or value.shape != batch.actions.shape:
        shape = tuple(batch.actions.shape)
        raise BadInputError(f"{part} must return {name} of shape {shape}, not {describe(value)}")
    return value


def _metric_means(part: Part, metrics: Any, device: torch.device) -> dict[str, Tensor]:
    if not isinstance(metrics, Mapping) or len(metrics) > MAX_METRICS:
        raise BadInputError(
            f"{part} must return its metrics as a dictionary of at most {MAX_METRICS}"
        )
    means = {}
    for name, value in metrics.items():
        try:
            means[str(name)] = torch.as_tensor(value, device=device).float().mean()
        except (TypeError, ValueError, RuntimeError):
            raise BadInputError(f"{part} gave the metric {name!r} as {value!r:.40}") from None
    return means
