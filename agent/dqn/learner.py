"""One update of the Q-network from one batch."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from glueq.agent.dqn.augmentations import Augmentation
from glueq.agent.dqn.batch import Batch, StepInputs
from glueq.agent.dqn.config import (
    DqnSettings,
    SoftTarget,
    TargetByEpisodes,
    TargetBySteps,
    Tightening,
)
from glueq.agent.dqn.corrections import corrected
from glueq.agent.dqn.objectives import (
    EDGE_SHARE,
    AuxiliaryLoss,
    NetworkView,
    choose_objective,
    choose_target_rule,
)
from glueq.agent.networks.jitter import draw_jitters
from glueq.agent.networks.listed_layers import read_layers
from glueq.agent.networks.network import Network, States
from glueq.agent.networks.resets import reset_weights
from glueq.agent.optimizers import Optimizer
from glueq.agent.parts import NO_PARTS, UserParts, seeded_torch
from glueq.common.errors import DivergedError
from glueq.common.notices import logger
from glueq.common.seeding import generator, generator_state, set_generator_state
from glueq.glue.messages import State
from glueq.storage.architecture import Support


class UpdateResult(NamedTuple):
    """What an update reports. Nothing in it has a gradient."""

    loss: Tensor  # of the whole batch
    priorities: Tensor  # [B]: with the built-in losses, the TD errors
    metrics: Mapping[str, Tensor]
    q_values: Tensor | None  # [B, A]


class EdgeWatch:
    """Warns, once, if targets pile up at the ends of a categorical head's range."""

    _UPDATES = 100  # over which the share is averaged
    _MOST_SHARE = 0.002

    def __init__(self, support: Support) -> None:
        self._support, self._has_warned = support, False
        self._shares: list[float] = []

    def add(self, share: float) -> None:
        self._shares.append(share)
        if len(self._shares) < self._UPDATES:
            return
        mean, self._shares = sum(self._shares) / self._UPDATES, []
        if mean > self._MOST_SHARE and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"{mean:.1%} of the latest targets lie at an edge of the head's range, from "
                f"--value-min {self._support.low:g} to --value-max {self._support.high:g}, and "
                "returns beyond it cannot be learnt; if that lasts, train a network with a wider "
                "range, with --rewards scale or with --atoms 0"
            )


class QLearner:
    """The networks, the optimizer and the loss.

    A backend calls `begin_update` on the host, then `update`, which touches only tensors and so
    can be a CUDA graph, and then `record` with the numbers that came back.
    """

    def __init__(
        self,
        network: Network,
        config: DqnSettings,
        seed: int = 0,
        parts: UserParts = NO_PARTS,
        frozen_layers: Collection[str] = (),
    ) -> None:
        self.network, self.config, self.frozen_layers = network, config, frozen_layers
        architecture, compute = network.architecture, network.compute
        # Either is the online network itself where the settings ask for none.
        self.target_network = network.frozen_copy() if config.has_target else network
        self.ema_network = network.frozen_copy() if config.average else network
        self.objective = choose_objective(config, architecture, parts.loss)
        self.runs_users_code = bool(parts or architecture.module)
        self.user_modules = nn.ModuleDict()  # those outside the network
        with seeded_torch(seed, torch.device("cpu")) if parts else contextlib.nullcontext():
            if parts.augmentation:
                self.user_modules["augmentation"] = Augmentation(parts.augmentation, architecture)
            if parts.auxiliary_loss:
                self.user_modules["auxiliary"] = AuxiliaryLoss(parts.auxiliary_loss, architecture)
        self.user_modules.to(compute.device)

        for name in frozen_layers:
            network.get_submodule(name).requires_grad_(False)
        named = (*network.named_parameters(), *self.user_modules.named_parameters())
        trained = {name: each for name, each in named if each.requires_grad}
        self.parameters: list[Tensor] = list(trained.values())
        penalties = _penalties(list(trained), config)
        self.optimizer = Optimizer(
            self.parameters, config.optimizer, compute, parts.update_rule, penalties
        )
        # With several ranks, the distributed backend puts its own function here.
        self.gradients = self.compute_gradients

        self.step = self.episodes = 0  # the agent's, on which schedules and target copies depend
        self.updates = 0
        # Over all updates. The first sums the batch losses' square roots, which deep_q_rl logs.
        self.totals = {"loss_total": 0.0}
        self._edges = EdgeWatch(architecture.support) if architecture.support else None
        self._target_period = -1  # the one in which the target was last copied
        self._last_reset: tuple[int, int] | None = None  # its number, and `updates` at the time
        # A shift leaves at least a row and a column of every image.
        sides = [min(b.frame_shape[:2]) for b in architecture.branches if b.kind == "picture"]
        self._shift_pixels = min(config.jitter.random_shift, min(sides, default=1) - 1)
        self._augments = bool(sides and (self._shift_pixels or config.jitter.random_intensity))
        self._random = generator(seed, "update noise")

    def update(
        self,
        batch: Batch[Tensor],
        inputs: StepInputs,
        seed: int = 0,
        check: Callable[[UpdateResult], None] = lambda result: None,
    ) -> UpdateResult:
        """`check` may raise, which leaves the weights as they were."""
        result, gradients = self.gradients(batch, inputs, seed)
        check(result)
        self.optimizer.step(gradients, inputs.learning_rate, seed)
        if inputs.target_tau is not None:
            self.target_network.move_towards(self.network, inputs.target_tau)
        if inputs.ema_tau is not None:
            self.ema_network.move_towards(self.network, inputs.ema_tau)
        return result

    def compute_gradients(
        self, batch: Batch[Tensor], inputs: StepInputs, seed: int
    ) -> tuple[UpdateResult, list[Tensor]]:
        """It depends on nothing but the weights and its arguments. The seed is for users' code."""
        if not self.runs_users_code:
            batch = self._corrected(batch, inputs)
            output = self.objective(batch, *self._views(batch, inputs), inputs)
        else:
            with seeded_torch(seed, self.network.compute.device):
                batch = self._for_users_code(self._corrected(batch, inputs))
                online, target = self._views(batch, inputs)
                output = self.objective(batch, online, target, inputs)
                if "auxiliary" in self.user_modules:
                    output = self.user_modules["auxiliary"](output, batch, online, target)
        losses = output.losses if batch.weights is None else output.losses * batch.weights
        loss = losses.sum() if self.sums_losses else losses.mean()
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()  # unlike autograd.grad, it lays each gradient out as its parameter
        return UpdateResult(
            loss.detach(),
            output.priorities.detach().float(),
            {name: value.detach() for name, value in output.metrics.items()},
            None if output.q_values is None else output.q_values.detach(),
        ), [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]

    def begin_update(
        self, batch: Batch[np.ndarray], moves_target: bool = True
    ) -> tuple[Batch[np.ndarray], StepInputs, int]:
        """Count an update, reset or copy whatever is due, and draw the update's arguments."""
        config, network, random = self.config, self.network, self._random
        updates_since_reset = self.updates - self._reset_if_due()
        if moves_target:
            self._copy_target_if_due()
        self.updates += 1
        online_noise = network.draw_noise(random)
        batch = batch._replace(dropout_masks=network.draw_dropout(random, len(batch.actions)))
        if self._augments:
            batch = self._with_jitters(batch)
        inputs = StepInputs(
            self.learning_rate, online_noise=online_noise, target_noise=network.draw_noise(random)
        )
        if isinstance(config.target_network, SoftTarget) and moves_target:
            inputs = inputs._replace(target_tau=config.target_network.target_tau)
        if config.average:  # at first the moving average is a plain mean
            updates = min(self._updates_in(config.average.average_steps), updates_since_reset + 1)
            inputs = inputs._replace(ema_tau=1 / max(updates, 1))
        if isinstance(tightening := config.targets, Tightening):
            weights = tightening.tightening_weight
            is_early = tightening.tightening_late and self.step < weights.steps[-1]
            inputs = inputs._replace(
                tightening_weight=weights(self.step), uses_upper_bounds=float(not is_early)
            )
        return batch, inputs, int(random.integers(2**62)) if self.runs_users_code else 0

    def record(
        self, loss: float, metrics: Mapping[str, float], priorities: np.ndarray, update: int
    ) -> None:
        """Add an update's numbers to `totals`. Raises if they show that training diverged."""
        if not math.isfinite(loss):
            raise _diverged(f"the loss became {'NaN' if math.isnan(loss) else 'infinite'}", update)
        if self.runs_users_code and not np.isfinite(priorities).all():
            raise _diverged("a priority became NaN or infinite", update)
        self.totals["loss_total"] += math.sqrt(abs(loss))
        for name, value in metrics.items():
            if name == EDGE_SHARE and self._edges:
                self._edges.add(value)
            else:
                self.totals[f"total:{name}"] = self.totals.get(f"total:{name}", 0.0) + value

    @property
    def learning_rate(self) -> float:
        return self.config.optimizer.learning_rate(self.step)

    @property
    def sums_losses(self) -> bool:
        return self.config.batch_accumulator == "sum"

    @property
    def future_steps(self) -> int:
        """How many a batch's `future` must hold."""
        modules = self.user_modules.values()
        return sum(each.future_steps for each in modules if isinstance(each, AuxiliaryLoss))

    @property
    def can_be_captured(self) -> bool:
        """Users' code may wait for the GPU, or branch. Several ranks do wait."""
        return not self.runs_users_code and self.gradients == self.compute_gradients

    def set_input_statistics(self, statistics: Mapping[str, np.ndarray]) -> None:
        for network in self._networks().values():
            network.set_weights(statistics)

    def finite_weights(self, network: Network) -> dict[str, np.ndarray]:
        """The weights to store. A last update can ruin them before any loss shows it."""
        weights = network.get_weights()
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise _diverged("the weights became NaN or infinite", self.updates)
        return weights

    def get_state(self) -> State:
        modules = self.user_modules.state_dict()
        return {
            "weights": {name: self.finite_weights(each) for name, each in self._networks().items()},
            "optimizer": self.optimizer.get_state(),
            "user_modules": {name: np.array(x.numpy(force=True)) for name, x in modules.items()},
            "counts": [self.updates, self.step, self.episodes, self._target_period],
            "last_reset": self._last_reset and list(self._last_reset),
            "totals": dict(self.totals),
            "generator": generator_state(self._random),
        }

    def set_state(self, state: State) -> None:
        for name, network in self._networks().items():
            network.set_weights(state["weights"][name])
        self.optimizer.set_state(state["optimizer"])
        modules = state["user_modules"]
        self.user_modules.load_state_dict({name: torch.tensor(x) for name, x in modules.items()})
        self.updates, self.step, self.episodes, self._target_period = state["counts"]
        self._last_reset = state["last_reset"] and tuple(state["last_reset"])
        self.totals = dict(state["totals"])
        set_generator_state(self._random, state["generator"])

    def _views(self, batch: Batch[Tensor], inputs: StepInputs) -> tuple[NetworkView, NetworkView]:
        """The online and the target network."""
        jitters = (batch.states, batch.jitters), (batch.next_states, batch.next_jitters)
        view, selector = functools.partial(NetworkView, jitters=jitters), None
        if self.config.double_q:
            selector = view(self.network, inputs.target_noise, False, None)
        online = view(self.network, inputs.online_noise | batch.dropout_masks, True, None)
        return online, view(self.target_network, inputs.target_noise, False, selector)

    def _corrected(self, batch: Batch[Tensor], inputs: StepInputs) -> Batch[Tensor]:
        if batch.path is None:
            return batch
        return corrected(batch, self._views(batch, inputs)[1], choose_target_rule(self.config))

    def _with_jitters(self, batch: Batch[np.ndarray]) -> Batch[np.ndarray]:
        settings = self.config.jitter
        sizes = self._shift_pixels, settings.random_intensity, settings.shifted_share
        draw = functools.partial(draw_jitters, self._random, len(batch.actions), *sizes)
        return batch._replace(
            jitters=draw(), next_jitters=draw() if settings.augment_targets else None
        )

    def _reset_if_due(self) -> int:
        """Nikishin et al. 2022. Returns the count of updates at the latest reset, or 0."""
        if (resets := self.config.resets) is None:
            return 0
        due = resets.due_by(self.step)
        done, updates = self._last_reset = self._last_reset or (due, 0)
        if due == done:
            return updates
        self._last_reset = due, self.updates
        fresh = reset_weights(self.network, self.config.network, resets.reset_keep, self._random)
        self.network.set_weights(fresh)
        self.optimizer.reset()
        if self.target_network is not self.network:
            self.target_network.move_towards(self.network)
        return self.updates

    def _for_users_code(self, batch: Batch[Tensor]) -> Batch[Tensor]:
        """Augmented, and with a mask even where every action is legal."""

        def augmented(states: States, batch_axes: int) -> list[Tensor]:
            flat = [each.flatten(0, batch_axes - 1) for each in states]
            changed = self.user_modules["augmentation"](flat)
            return [new.reshape(old.shape) for new, old in zip(changed, states, strict=True)]

        if batch.legal_next is None:
            shape = len(batch.actions), self.network.architecture.actions
            batch = batch._replace(legal_next=batch.actions.new_ones(shape, dtype=torch.bool))
        return batch.map_states(augmented) if "augmentation" in self.user_modules else batch

    def _copy_target_if_due(self) -> None:
        match self.config.target_network:
            case TargetByEpisodes(freeze_episodes=episodes):
                period = self.episodes // episodes
            case TargetBySteps(freeze_interval=steps) if steps > 0 and self.config.update_episodes:
                period = self.step // steps
            case TargetBySteps(freeze_interval=steps) if steps > 0:
                # It counts in whole updates, as deep_q_rl does.
                period = self.updates // max(int(self._updates_in(steps)), 1)
            case _:
                return
        if period != self._target_period:
            self._target_period = period
            self.target_network.move_towards(self.network)

    def _updates_in(self, steps: int) -> float:
        settings = self.config.updates
        return steps * settings.updates_per_training / settings.update_frequency

    def _networks(self) -> dict[str, Network]:
        """The distinct ones, by their names in a checkpoint."""
        others = {"target": self.target_network, "average": self.ema_network}
        distinct = {name: each for name, each in others.items() if each is not self.network}
        return {"online": self.network} | distinct


def _penalties(names: Sequence[str], config: DqnSettings) -> list[tuple[float, float]]:
    """Each parameter's L1 and L2. Noise scales have none."""
    by_layer = {
        f"dense{number}": (
            config.l1 if layer.l1 is None else layer.l1,
            config.l2 if layer.l2 is None else layer.l2,
        )
        for number, layer in enumerate(read_layers(config.network.layer), 1)
    }
    return [
        (0.0, 0.0)
        if name.endswith("_noise")
        else by_layer.get(name.partition(".")[0], (config.l1, config.l2))
        for name in names
    ]


def _diverged(what: str, update: int) -> DivergedError:
    return DivergedError(f"{what} at update {update:,}; try a lower --learning-rate")
