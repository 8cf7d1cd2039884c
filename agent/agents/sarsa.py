"""Deep SARSA(λ): the Q-learning agent's parts, taught each step once, as soon as it is taken."""

import msgspec
import numpy as np

from glueq.agent.agents.q_learning import QAgent
from glueq.agent.learning.learner import QLearner
from glueq.agent.learning.traces import TracedLearner
from glueq.agent.replay.history import Records
from glueq.agent.replay.hold_out import HOLD_OUT_STATES
from glueq.agent.replay.sampling import Draw
from glueq.agent.torch_defaults import under_torch_defaults
from glueq.glue.messages import AgentCalls, AgentDescription, AgentReport, AgentSetup, Call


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
