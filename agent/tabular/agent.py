"""The tabular agent. Its network file holds the table."""

import math

import msgspec
import numpy as np

from glueq.agent.agents.lifecycle import SavedAgent
from glueq.agent.networks import fit
from glueq.agent.settings import ExplorationSettings, LearnerSettings
from glueq.agent.tabular.controller import Controller
from glueq.agent.tabular.learner import Rates, TableLearner, Totals
from glueq.agent.tabular.settings import PLAY_POLICY, RETURN_METRIC, TabularSettings
from glueq.glue.actions import NumberedActions
from glueq.glue.errors import BadInputError
from glueq.glue.messages import (
    AgentCalls,
    AgentDescription,
    AgentReport,
    AgentSetup,
    Choices,
    State,
)
from glueq.glue.roles import Stateful
from glueq.glue.spaces import Box, leaves
from glueq.storage.agent_arrays import MAX_TABLE_ENTRIES, TABLE, TABULAR, table_shape
from glueq.storage.architecture import Architecture, Branch
from glueq.storage.network_file import NetworkFile


class TabularAgent(SavedAgent):
    def describe(self) -> AgentDescription:
        return AgentDescription(TABULAR)

    def init(self, setup: AgentSetup) -> AgentReport:
        self.cleanup()
        self._own = own = TabularSettings.take_from(setup.settings)
        learning = LearnerSettings.take_from(setup.settings)
        exploration = ExplorationSettings.take_from(setup.settings)
        if learning.learning_rate > 1:
            raise BadInputError("--learning-rate is the tabular agent's first α, so at most 1")
        first = fit.starting_network(setup) or _empty_table(setup, own.memory_length)
        self._file = msgspec.structs.replace(
            first, task=setup.task, settings=setup.settings, test_epsilon=exploration.test_epsilon
        )
        self._table = first.weights[TABLE].astype(np.float64)
        spaces = setup.task.observations, setup.task.actions
        self._learner = TableLearner(
            Controller(self._table, *spaces, setup.seed, "explore"),
            Rates(
                learning.learning_rate, exploration.epsilon_start, own.decay_rate, learning.discount
            ),
            Totals(first.step or 0, first.episodes),
        )
        self._tester = Controller(self._table, *spaces, setup.seed)
        self._test_epsilon, self._tester.beta = exploration.test_epsilon, own.test_beta
        return AgentReport({"table": "×".join(map(str, self._table.shape))})

    def step(self, batch: AgentCalls) -> Choices:
        if self.testing or not self.learns:
            epsilon = self._test_epsilon if self.testing else self._learner.epsilon
            return Choices(self._tester.play(batch, epsilon * self.explores).actions)
        return self._learner.step(batch, self.explores)

    def message(self, text: str) -> str:
        match text.split():
            case [verb, "final" | "behaviour" as policy] if verb == PLAY_POLICY:
                self.testing, self._test_epsilon = True, 0.0
                self._tester.beta = self._own.softmax_beta if policy == "behaviour" else None
                return ""
            case ["finish_testing", *_] if self.testing:
                self._test_epsilon, self._tester.beta = self._file.test_epsilon, self._own.test_beta
        return super().message(text)

    def metrics(self) -> dict[str, float]:
        totals = self._learner.totals
        return {
            "step": totals.steps,
            "updates": totals.updates,
            "loss_total": totals.error,
            "epsilon": self._learner.epsilon,
            RETURN_METRIC: totals.latest_return,
        }

    def network(self) -> State:
        totals, weights = self._learner.totals, {TABLE: self._table.astype(np.float32)}
        return msgspec.structs.replace(
            self._file, weights=weights, step=totals.steps, episodes=totals.episodes
        ).to_state()

    def stateful_parts(self) -> dict[str, Stateful]:
        return {"learner": self._learner, "tester": self._tester}


def _empty_table(setup: AgentSetup, memory_length: int) -> NetworkFile:
    branches = tuple(
        Branch(name, "one_hot", (len(leaf.counts),), leaf.counts)
        for name, leaf in leaves(setup.task.observations).items()
        if not isinstance(leaf, Box)
    )
    actions = NumberedActions(setup.task.actions).count
    architecture = Architecture(branches, memory_length + 1, (), actions)
    shape = table_shape(architecture)
    if math.prod(shape) > MAX_TABLE_ENTRIES:
        raise BadInputError(
            f"--memory-length {memory_length} makes a table of {math.prod(shape):,} entries, above "
            f"the limit of {MAX_TABLE_ENTRIES:,}; remember less, or use --agent dqn --phi-length"
        )
    return NetworkFile(
        agent=TABULAR,
        architecture=architecture,
        weights={TABLE: np.zeros(shape, np.float32)},
        task=setup.task,
        step=0,
        test_epsilon=0.0,
    )
