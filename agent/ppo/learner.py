"""Learning from a rollout. Computing a batch's gradients and applying them are separate steps."""

import math
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from glueq.agent.networks.actor_critic import ActorCritic, gradients_of
from glueq.agent.networks.preprocessing import Stacks
from glueq.agent.optimizers import Optimizer
from glueq.agent.parts import NO_PARTS, UserParts
from glueq.agent.ppo import losses
from glueq.agent.ppo.config import PpoSettings
from glueq.agent.ppo.policy import Distribution
from glueq.common.seeding import generator, generator_state, set_generator_state
from glueq.glue.messages import State
from glueq.glue.spaces import Columns
from glueq.storage.action_layout import LOG_DEVIATION

Batch: TypeAlias = dict[str, Tensor]
"""Every tensor has the samples on its first axis."""

METRICS = "policy_loss", "value_loss", "entropy", "kl_divergence"
"""Each is a mean over a batch's samples."""

_LOG_DEVIATIONS = math.log(0.005), math.log(3.0)  # beyond these, a bonus or noise has run away
_MOST_LOG_RATIO = 20.0  # far beyond any clip, and exp() of it is finite
_VALUED_AT_ONCE = 256


class PpoLearner:
    """Several passes of minibatch updates over a rollout."""

    def __init__(
        self,
        networks: ActorCritic,
        distribution: Distribution,
        config: PpoSettings,
        seed: int,
        parts: UserParts = NO_PARTS,
    ) -> None:
        self.networks, self._distribution = networks, distribution
        self._config = config
        self.parameters = [each for each in networks.tensors.values() if each.requires_grad]
        self._optimizer = Optimizer(
            self.parameters, config.optimizer, networks.compute, parts.update_rule
        )
        self._random = generator(seed, "batches")
        self.updates = 0
        self.totals = dict.fromkeys(("root_value_loss", *METRICS), 0.0)
        # With several ranks, the distributed backend puts its own function here.
        self.gradients = self.compute_gradients

    def samples(
        self, stacks: Stacks, records: Columns, reward_scale: float, discount: float
    ) -> Batch:
        """A sample for each record whose action's outcome is known."""
        device = self.networks.compute.device
        batch = {f"input{i}": each for i, each in enumerate(self.networks.actor.inputs(stacks))}
        with torch.no_grad():
            parts = zip(*(each.split(_VALUED_AT_ONCE) for each in batch.values()), strict=True)
            batch["old_values"] = torch.cat([self._values(list(inputs)) for inputs in parts])
        estimates = losses.advantages(
            records["copies"].tolist(),
            records["starts"].tolist(),
            (records["rewards"] / reward_scale).tolist(),
            records["terminal"].tolist(),
            batch["old_values"].tolist(),
            discount,
            self._config.gae_lambda,
        )
        for name in ("outputs", "log_deviations", "choices", "reals", "legal"):
            if name in records:
                batch[name] = torch.from_numpy(records[name]).to(device)
        batch = _rows(batch, torch.tensor(list(estimates), device=device))
        batch["advantages"] = torch.tensor(list(estimates.values()), device=device)
        batch["targets"] = batch["advantages"] + batch["old_values"]
        acted_by = batch.pop("outputs"), batch.pop("log_deviations", None)
        batch["old_logs"] = self._evaluate(*acted_by, batch)[0]
        return batch

    def learn(self, samples: Batch, learning_rate: float) -> bool:
        """False, with that batch not applied, if a loss is not finite."""
        count = len(samples["targets"])
        batches = max(round(count / self._config.batch_size), 1)
        for _ in range(self._config.rollout_passes):
            order = torch.from_numpy(self._random.permutation(count))
            for rows in order.to(self.networks.compute.device).tensor_split(batches):
                batch = _rows(samples, rows)
                if self._config.standardise_advantages and len(rows) > 1:
                    deviation, mean = torch.std_mean(batch["advantages"])
                    batch["advantages"] = (batch["advantages"] - mean) / (deviation + 1e-8)
                gradients, metrics = self.gradients(batch)
                if not self._note(metrics.tolist()):
                    return False
                self.apply_gradients(gradients, learning_rate)
        return True

    def compute_gradients(self, batch: Batch) -> tuple[list[Tensor], Tensor]:
        """The gradient of the mean loss for each of `parameters`, and the `METRICS`."""
        config, networks = self._config, self.networks
        inputs = [tensor for name, tensor in batch.items() if name.startswith("input")]
        outputs = networks.actor.forward(inputs)
        values = self._values(inputs) if networks.critics else outputs[:, -1]
        logs, entropies = self._evaluate(outputs, networks.tensors.get(LOG_DEVIATION), batch)
        log_ratios = (logs - batch["old_logs"]).clamp(max=_MOST_LOG_RATIO)
        ratios, entropy = log_ratios.exp(), entropies.mean()
        objective = losses.clipped_objective(ratios, batch["advantages"], config.clip_ratio)
        error = losses.value_loss(values, batch["old_values"], batch["targets"], config.clip_value)
        loss = config.value_weight * error - objective - config.entropy_bonus * entropy
        gradients = gradients_of(loss, self.parameters)
        with torch.no_grad():
            metrics = torch.stack([-objective, error, entropy, (ratios - 1 - log_ratios).mean()])
        return gradients, metrics

    def apply_gradients(self, gradients: list[Tensor], learning_rate: float) -> None:
        self._optimizer.step(gradients, learning_rate)
        if LOG_DEVIATION in self.networks.tensors:
            self.networks.tensors[LOG_DEVIATION].detach().clamp_(*_LOG_DEVIATIONS)

    def get_state(self) -> State:
        return {
            "optimizer": self._optimizer.get_state(),
            "generator": generator_state(self._random),
            "updates": self.updates,
            "totals": dict(self.totals),
        }

    def set_state(self, state: State) -> None:
        self._optimizer.set_state(state["optimizer"])
        set_generator_state(self._random, state["generator"])
        self.updates = state["updates"]
        self.totals = dict(state["totals"])

    def _values(self, inputs: list[Tensor]) -> Tensor:
        (network,) = self.networks.critics or [self.networks.actor]
        return network.forward(inputs)[:, -1]

    def _evaluate(
        self, outputs: Tensor, log_deviations: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        taken = batch["choices"], batch["reals"], batch.get("legal")
        return self._distribution.evaluate(outputs, log_deviations, *taken)

    def _note(self, metrics: list[float]) -> bool:
        if not np.isfinite(metrics).all():
            return False
        self.updates += 1
        for name, metric in zip(METRICS, metrics, strict=True):
            self.totals[name] += metric
        self.totals["root_value_loss"] += math.sqrt(metrics[METRICS.index("value_loss")])
        return True


def _rows(batch: Batch, rows: Tensor) -> Batch:
    return {name: tensor.index_select(0, rows) for name, tensor in batch.items()}
