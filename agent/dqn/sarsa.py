"""Deep SARSA(λ): the Q-learning agent's parts, trained on each step once, as soon as it is taken."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from glueq.agent.dqn import losses
from glueq.agent.dqn.agent import QAgent
from glueq.agent.dqn.batch import SHARED, Batch
from glueq.agent.dqn.learner import Outcome, QLearner
from glueq.agent.dqn.objectives import Losses, Objective, TemporalDifference, UserLoss
from glueq.agent.replay.buffer import HOLD_OUT_STATES
from glueq.agent.replay.frame_buffer import Records
from glueq.agent.replay.samplers import Draw
from glueq.agent.torch_defaults import under_torch_defaults
from glueq.glue.messages import AgentCalls, AgentDescription, AgentReport, AgentSetup, Call, State


class TracedLearner(QLearner):
    """For each sample, e ← γλe + ∇Q(s, a) on its copy's trace; the gradient is then −δe."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.copies: Sequence[int] = ()  # whose samples the next batch holds, in its order
        self._traces: dict[int, list[Tensor]] = {}

    def forget(self, copies: Iterable[int]) -> None:
        for copy in copies:
            self._traces.pop(copy, None)

    def gradients(self, batch: Batch) -> tuple[Outcome, list[Tensor]]:
        settings, errors = self._settings, []
        total = [torch.zeros_like(each) for each in self.parameters]
        share = 1 if self.sums_losses else 1 / len(self.copies)
        decay, limit = settings.discount * settings.trace_decay, settings.clip_delta or math.inf
        for row, copy in enumerate(self.copies):
            sample = {n: x if n.startswith(SHARED) else x[row : row + 1] for n, x in batch.items()}
            outcome, trace = super().gradients(sample)
            if copy in self._traces:
                torch._foreach_add_(trace, self._traces[copy], alpha=decay)
            self._traces[copy] = trace
            errors.append(outcome.priorities)
            slope = float(np.clip(errors[-1].item(), -limit, limit))  # of Huber's loss
            torch._foreach_add_(total, trace, alpha=-slope * share)
        loss = losses.td_loss(torch.cat(errors), settings.clip_delta).sum() * share
        return Outcome(loss, torch.cat(errors), {}, None), total

    def get_state(self) -> State:
        traces = {
            str(copy): torch.cat([each.flatten() for each in trace]).cpu().numpy()
            for copy, trace in self._traces.items()
        }
        return super().get_state() | {"traces": traces}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        ends = np.cumsum([each.numel() for each in self.parameters])[:-1]
        self._traces = {
            int(copy): [
                torch.empty_like(like).copy_(torch.tensor(part).view(like.shape))
                for like, part in zip(self.parameters, np.split(flat, ends), strict=True)
            ]
            for copy, flat in state["traces"].items()
        }

    def _choose_objective(self, user_loss: UserLoss | None) -> Objective:
        """What is differentiated is Q(s, a) itself. Its priority is δ."""
        usual = TemporalDifference(self.network, self.target_network, self._settings)

        def value_of_action(batch: Batch) -> Losses:
            _, errors, _, q_values = usual(batch)
            assert q_values is not None
            return Losses(losses.of_action(q_values, batch["actions"]), errors)

        return value_of_action


@under_torch_defaults("init")
class SarsaAgent(QAgent):
    def describe(self) -> AgentDescription:
        return AgentDescription("sarsa")

    def init(self, setup: AgentSetup) -> AgentReport:
        self._setup = setup
        fixed = {
            # The replay is only a memory of the latest stacks, and the source of `mean_q`'s.
            "max_history": HOLD_OUT_STATES,
            "replay_start_size": 0,
            "updates": "direct",
            # An update a round. The target's and the average's intervals are counted by this.
            "update_frequency": max(
                setup.training_copies // setup.settings.get("copy_groups", 1), 1
            ),
        }
        kind = TracedLearner if setup.settings.get("trace_decay") else QLearner
        return self._prepare(msgspec.structs.replace(setup, settings=setup.settings | fixed), kind)

    def _learn(self, batch: AgentCalls, records: Records) -> None:
        learner, stepped = self._learner, ~records.starts
        if stepped.any():
            copies = records.copies[stepped]
            latest = Draw(copies, self._experience.history.written[copies] - 2)
            transitions = self._experience.transitions(latest, self._progress.reward_scale)
            # Where the chosen action is the only legal one, Q-learning's target is SARSA's.
            # After a cut-off none was chosen, so there the best stands in.
            chosen = records.actions[stepped, None] == np.arange(self._actions.count)
            legal = True if transitions.legal_next is None else transitions.legal_next
            goes_on = np.array(batch.calls)[stepped, None] == Call.STEP
            transitions.legal_next = np.where(goes_on, chosen, legal)
            if isinstance(learner, TracedLearner):
                learner.copies = copies.tolist()
            learner.update(transitions)
        if isinstance(learner, TracedLearner):
            learner.forget(records.copies[records.starts | records.terminal].tolist())
