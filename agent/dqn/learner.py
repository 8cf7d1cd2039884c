"""One update of the Q-network from one batch."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from glueq.agent import optimizers
from glueq.agent.config import LearnerSettings, NetworkSettings, TighteningSettings
from glueq.agent.dqn import batch as batches
from glueq.agent.dqn import objectives
from glueq.agent.dqn.batch import SHARED, Batch
from glueq.agent.dqn.objectives import UserLoss
from glueq.agent.networks.listed_layers import read_layers
from glueq.agent.networks.network import Network
from glueq.agent.optimizers import Optimizer
from glueq.agent.parts import seeded_torch
from glueq.agent.replay.frame_buffer import Transitions
from glueq.glue.errors import DivergedError
from glueq.glue.messages import State
from glueq.glue.seeding import generator, generator_state, set_generator_state


class Followers:
    """Either is the online network itself where the settings ask for none."""

    def __init__(self, online: Network, settings: LearnerSettings) -> None:
        self._online, self._settings = online, settings
        has_target = settings.freeze_interval > 0 or settings.freeze_episodes or settings.target_tau
        self.target = online.copy().requires_grad_(False) if has_target else online
        self.average = online.copy().requires_grad_(False) if settings.average_steps else online
        self.target_period = -1  # the one in which the target was last copied

    def copy_target_if_due(self, updates: int, step: int, episodes: int) -> None:
        settings = self._settings
        if settings.freeze_episodes:
            period = episodes // settings.freeze_episodes
        elif settings.target_tau or settings.freeze_interval <= 0:
            return
        elif settings.update_episodes:
            period = step // settings.freeze_interval
        else:  # in whole updates, as deep_q_rl counts
            period = updates // max(int(self._updates_in(settings.freeze_interval)), 1)
        if period != self.target_period:
            self.target_period = period
            self.target.follow(self._online)

    def shares(self, updates: int) -> Batch:
        """How far each moves after the next update. At first the average is a plain mean."""
        shares = {}
        if self._settings.target_tau:
            shares[f"{SHARED}target_share"] = self._settings.target_tau
        if self.average is not self._online:
            averaged = min(self._updates_in(self._settings.average_steps), updates + 1)
            shares[f"{SHARED}average_share"] = 1 / max(averaged, 1)
        return shares

    def follow(self, batch: Batch) -> None:
        for name, network in (("target", self.target), ("average", self.average)):
            if (share := batch.get(f"{SHARED}{name}_share")) is not None:
                network.follow(self._online, share)

    def _updates_in(self, steps: int) -> float:
        return steps * self._settings.updates_per_training / self._settings.update_frequency


class Outcome(NamedTuple):
    loss: Tensor
    priorities: Tensor
    metrics: Mapping[str, Tensor]
    q_values: Tensor | None


class QLearner:
    """An update is `begin`, `gradients`, `apply` and `account`; `update` does all four.

    Only the first and the last touch Python's state, so the middle two can be a CUDA graph.
    """

    def __init__(
        self,
        network: Network,
        settings: Mapping[str, Any],
        seed: int = 0,
        frozen_layers: Collection[str] = (),
        user_loss: UserLoss | None = None,
    ) -> None:
        self._settings = LearnerSettings.take_from(settings)
        self._tightening = TighteningSettings.take_from(settings)
        self._followers = Followers(network, self._settings)
        self.network = network
        self.target_network, self.test_network = self._followers.target, self._followers.average
        self.runs_users_code = bool(user_loss or network.architecture.module)
        self.frozen_layers = frozen_layers
        self.sums_losses = self._settings.batch_accumulator == "sum"
        # With several learners, this takes the place of `own_gradients`.
        self.team_gradients: Callable[[Batch, int], tuple[Outcome, list[Tensor]]] | None = None
        self.step = self.episodes = 0  # the agent's, on which schedules and target copies depend
        self.updates = 0
        # Over all updates. The first sums the batch losses' square roots, which deep_q_rl logs.
        self.totals = {"loss_total": 0.0}
        self.latest: Outcome | None = None

        for name in frozen_layers:
            network.get_submodule(name).requires_grad_(False)
        trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.parameters: list[Tensor] = list(trained.values())
        self._penalties = _penalties(list(trained), settings)
        self._rule = Optimizer(self.parameters, self._settings, network.compute)
        self._objective = self._choose_objective(user_loss)
        self._learning_rates = self._settings.learning_rates()
        self._tightening_weights = self._tightening.weights()
        self._random = generator(seed, "update noise")

    @property
    def can_be_captured(self) -> bool:
        """Users' code may wait for the GPU, or branch. A team does wait."""
        return not (self.runs_users_code or self.team_gradients)

    @property
    def learning_rate(self) -> float:
        return self._learning_rates(self.step)

    def update(self, transitions: Transitions, moves_target: bool = True) -> np.ndarray:
        """Returns the samples' priorities: with the built-in losses, their TD errors."""
        arrays = batches.flatten(transitions, self.network.architecture)
        batch = self.on_device(arrays | self.begin(len(transitions.actions), moves_target))
        self.latest, computed = self.gradients(batch)
        metrics = {name: value.item() for name, value in self.latest.metrics.items()}
        priorities = self.latest.priorities.cpu().numpy()
        self.account(self.latest.loss.item(), metrics, priorities, self.updates - 1)
        self.apply(computed, batch)
        return priorities

    def begin(self, samples: int, moves_target: bool = True) -> Batch:
        """Count an update, and return what it needs beside its transitions."""
        batch: Batch = {f"{SHARED}learning_rate": self.learning_rate}
        batch |= self._followers.shares(self.updates)
        if not moves_target:
            batch.pop(f"{SHARED}target_share", None)
        else:
            self._followers.copy_target_if_due(self.updates, self.step, self.episodes)
        self.updates += 1
        for owner, rows in (("online", samples), ("target", 0)):
            for name, noise in self.network.draw_noise(self._random, rows).items():
                batch[f"{SHARED * (noise.ndim == 1)}{owner}/{name}"] = noise
        if self._tightening.tightening != "off":
            weights = self._tightening_weights
            is_early = self._tightening.tightening_late and self.step < weights.steps[-1]
            batch[f"{SHARED}tightening_weight"] = weights(self.step)
            batch[f"{SHARED}uses_upper_bounds"] = float(not is_early)
        return batch

    def on_device(self, batch: Batch) -> Batch:
        device = self.network.compute.device
        return {
            name: torch.from_numpy(each).to(device) if isinstance(each, np.ndarray) else each
            for name, each in batch.items()
        }

    def gradients(self, batch: Batch) -> tuple[Outcome, list[Tensor]]:
        seed = int(self._random.integers(2**62)) if self.runs_users_code else 0
        return (self.team_gradients or self.own_gradients)(batch, seed)

    def own_gradients(self, batch: Batch, seed: int) -> tuple[Outcome, list[Tensor]]:
        """It depends on nothing but the weights and its arguments. The seed is for users' code."""
        with self._chance_for_users_code(seed):
            losses, priorities, metrics, q_values = self._objective(batch)
        losses = losses * batch["weights"] if "weights" in batch else losses
        loss = losses.sum() if self.sums_losses else losses.mean()
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()  # unlike autograd.grad, it lays each gradient out as its parameter
        return Outcome(
            loss.detach(),
            priorities.detach().float(),
            {name: value.detach() for name, value in metrics.items()},
            None if q_values is None else q_values.detach(),
        ), [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]

    def apply(self, computed: list[Tensor], batch: Batch) -> None:
        settings = self._settings
        if self._penalties:
            optimizers.add_penalties(computed, self.parameters, self._penalties)
        optimizers.clip(computed, settings.clip_gradient_norm, settings.clip_gradient_value)
        self._rule.apply(computed, batch[f"{SHARED}learning_rate"])
        self._followers.follow(batch)

    def account(
        self, loss: float, metrics: Mapping[str, float], priorities: np.ndarray, update: int
    ) -> None:
        if not math.isfinite(loss):
            raise _diverged(f"the loss became {'NaN' if math.isnan(loss) else 'infinite'}", update)
        if self.runs_users_code and not np.isfinite(priorities).all():
            raise _diverged("a priority became NaN or infinite", update)
        self.totals["loss_total"] += math.sqrt(abs(loss))
        for name, value in metrics.items():
            self.totals[f"total:{name}"] = self.totals.get(f"total:{name}", 0.0) + value

    def set_input_statistics(self, statistics: Mapping[str, np.ndarray]) -> None:
        for network in self._networks().values() if statistics else ():
            network.set_weights(statistics)

    def sound_weights(self, network: Network) -> dict[str, np.ndarray]:
        """The weights to store. A last update can ruin them before any loss shows it."""
        weights = network.get_weights()
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise _diverged("the weights became NaN or infinite", self.updates)
        return weights

    def get_state(self) -> State:
        return {
            "weights": {name: self.sound_weights(each) for name, each in self._networks().items()},
            "update_rule": self._rule.get_state(),
            "counts": [self.updates, self.step, self.episodes, self._followers.target_period],
            "totals": dict(self.totals),
            "generator": generator_state(self._random),
        }

    def set_state(self, state: State) -> None:
        for name, network in self._networks().items():
            network.set_weights(state["weights"][name])
        self._rule.set_state(state["update_rule"])
        self.updates, self.step, self.episodes, self._followers.target_period = state["counts"]
        self.totals = dict(state["totals"])
        set_generator_state(self._random, state["generator"])

    def _networks(self) -> dict[str, Network]:
        others = {"target": self.target_network, "test": self.test_network}
        distinct = {name: each for name, each in others.items() if each is not self.network}
        return {"online": self.network} | distinct

    def _choose_objective(self, user_loss: UserLoss | None) -> objectives.Objective:
        networks = self.network, self.target_network
        if user_loss:
            return functools.partial(user_loss, *networks)
        if self.network.architecture.support:
            return objectives.Distributional(*networks, self._settings)
        if self._tightening.tightening != "off":
            return objectives.Tightened(*networks, self._settings, self._tightening)
        return objectives.TemporalDifference(*networks, self._settings)

    def _chance_for_users_code(self, seed: int) -> contextlib.AbstractContextManager[None]:
        if not self.runs_users_code:
            return contextlib.nullcontext()
        return seeded_torch(seed, self.network.compute.device)


def _penalties(names: Sequence[str], settings: Mapping[str, Any]) -> list[tuple[float, float]]:
    """Each parameter's L1 and L2, or nothing if all are 0. Noise scales have none."""
    common = LearnerSettings.take_from(settings)
    by_layer = {
        f"dense{number}": (
            common.l1 if layer.l1 is None else layer.l1,
            common.l2 if layer.l2 is None else layer.l2,
        )
        for number, layer in enumerate(read_layers(NetworkSettings.take_from(settings).layer), 1)
    }
    sizes = [
        (0.0, 0.0)
        if name.endswith("_noise")
        else by_layer.get(name.partition(".")[0], (common.l1, common.l2))
        for name in names
    ]
    return sizes if any(map(any, sizes)) else []


def _diverged(what: str, update: int) -> DivergedError:
    return DivergedError(f"{what} at update {update:,}; try a lower --learning-rate")
