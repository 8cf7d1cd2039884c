"""The Q-learning agent: it acts, remembers, and learns between one call and the next."""

from collections.abc import Callable
from typing import Any

import numpy as np

from glueq.agent.agents.actor import Actor, legal_actions
from glueq.agent.agents.assembly import assemble, network_file
from glueq.agent.agents.experience import Experience
from glueq.agent.agents.intake import Intake
from glueq.agent.agents.lifecycle import SavedAgent
from glueq.agent.agents.mixing import Mixer
from glueq.agent.device.acting import StagedActing
from glueq.agent.guidance.guide import Guide
from glueq.agent.learning.learner import QLearner
from glueq.agent.networks.inputs import FrameMaker
from glueq.agent.networks.network import Network
from glueq.agent.networks.stacks import Stacks
from glueq.agent.replay.history import Records
from glueq.agent.replay.inspection import sample_for_user
from glueq.agent.settings import ExplorationSettings
from glueq.agent.torch_defaults import AGENT_CALLS, under_torch_defaults
from glueq.glue import user_code
from glueq.glue.actions import NumberedActions
from glueq.glue.messages import (
    AgentCalls,
    AgentDescription,
    AgentReport,
    AgentSetup,
    Choices,
    Chunk,
    ReplayColumns,
    ReplayQuery,
    Restored,
    Snapshot,
    State,
)
from glueq.glue.roles import Stateful
from glueq.glue.seeding import generator, generator_state, set_generator_state
from glueq.glue.spaces import Columns


@under_torch_defaults(*AGENT_CALLS)
class QAgent(SavedAgent):
    """`loss` and `network_module` are SPECs or, from Python, the objects themselves."""

    def __init__(self, loss: Any = "", network_module: Any = "") -> None:
        super().__init__()
        self._code = {"loss": loss, "network_module": network_module}
        self._ready = False
        # The last step's rows, frames, masks and actions. Storing them can wait for the reply.
        self._unrecorded: tuple[AgentCalls, Columns, np.ndarray | None, np.ndarray] | None = None

    def describe(self) -> AgentDescription:
        return AgentDescription("dqn")

    def init(self, setup: AgentSetup) -> AgentReport:
        self._setup = setup
        return self._prepare(setup, QLearner)

    def step(self, batch: AgentCalls) -> Choices:
        if self._team:
            self._team.call_roll()
        frames = self._make_frames(batch.observations)
        legal = legal_actions(batch, self._actions.count)
        if self.testing or not (self.learns or self.explores):  # as its network file plays
            actions = self._tester.act(batch, frames, legal, self._test_epsilon * self.explores)
            return Choices(self._actions.to_columns(actions))
        if self.learns:
            self._intake.gather_statistics(batch, frames)
        actions = self._trainer.act(batch, frames, legal, self._intake.epsilon * self.explores)
        self._unrecorded = (batch, frames, legal, actions) if self.learns else None
        return Choices(
            self._actions.to_columns(actions), stop_reason=self._experience.reason_to_stop()
        )

    def catch_up(self) -> None:
        if self._unrecorded is None:
            return
        unrecorded, self._unrecorded = self._unrecorded, None
        records = self._intake.count(*unrecorded)
        self._experience.append(records)
        self._learn(unrecorded[0], records)

    def message(self, text: str) -> str:
        if self._ready and text.split()[:1] == ["finish_testing"]:
            self._progress.mean_q = self._experience.hold_out_q(self._learner.test_network.q_values)
        return super().message(text)

    def metrics(self) -> dict[str, float]:
        self._experience.settle()
        progress = self._progress
        metrics = self._learner.totals | {
            "step": progress.step,
            "updates": self._learner.updates,
            "epsilon": self._intake.epsilon,
            "replay_bytes": self._experience.history.size_bytes,
        }
        if self._setup.settings.get("learning_rate_schedule"):
            metrics["learning_rate"] = self._learner.learning_rate
        if progress.mean_q is not None:
            metrics["mean_q"] = progress.mean_q * progress.reward_scale
        return metrics

    def network(self) -> State:
        self._experience.settle()
        return network_file(self._learner, self._setup, self._progress).to_state()

    def sample_replay(self, query: ReplayQuery) -> ReplayColumns | None:
        history, architecture = self._experience.history, self._learner.network.architecture
        observations = self._setup.task.observations
        return sample_for_user(history, query, architecture, observations, self._actions.to_columns)

    def save(self) -> Snapshot:
        self._experience.settle()
        state = super().save().state | {"acting_noise": generator_state(self._acting_noise)}
        return Snapshot(state, [*self._experience.chunk_names(), *self._whole_chunks])

    def save_chunk(self, name: str) -> State:
        if name in self._whole_chunks:
            return self._whole_chunks[name].dump()
        return self._experience.dump_chunk(name)

    def restore(self, state: State) -> Restored:
        set_generator_state(self._acting_noise, state["acting_noise"])
        return super().restore(state)

    def restore_chunk(self, chunk: Chunk) -> None:
        if chunk.name in self._whole_chunks:
            self._whole_chunks[chunk.name].load(chunk.content)
        else:
            self._experience.load_chunk(chunk.name, chunk.content)

    def stateful_parts(self) -> dict[str, Stateful]:
        return {
            "learner": self._learner,
            "experience": self._experience,
            "input_statistics": self._intake.input_statistics,
            "return_scale": self._intake.return_scale,
            "trainer": self._trainer,
            "tester": self._tester,
            "progress": self._progress,
        }

    def _prepare(self, setup: AgentSetup, kind: type[QLearner]) -> AgentReport:
        self.cleanup()
        settings, copies, seed = setup.settings, setup.training_copies, setup.seed
        exploration = ExplorationSettings.take_from(settings)
        self._actions = NumberedActions(setup.task.actions)
        user_code.check_same_code(self._code, settings, "agent")
        self._learner, stored, maker, report = assemble(setup, self._code, self.resources, kind)
        network, architecture = self._learner.network, self._learner.network.architecture

        self._intake = Intake(self._learner, settings, copies, stored)
        self._progress = self._intake.progress
        mixer = Mixer(setup, architecture) if settings.get("demonstrations") else None
        self._experience = Experience(self._learner, settings, copies, seed, mixer)
        guide = Guide(setup, network, maker) if exploration.guide else None
        report.notices += self._experience.notices + (guide.notices if guide else [])
        # These never change, so a run's checkpoints share one copy of each.
        unchanging: dict[str, Mixer | Guide | None] = {"demonstrations": mixer, "guide": guide}
        self._whole_chunks = {name: part for name, part in unchanging.items() if part}

        self._make_frames = FrameMaker(setup.task.observations, architecture)
        self._acting_noise = generator(seed, "acting noise")
        play = self._actions.count, architecture.history_frames, seed
        explore = _q_function(network, lambda: self._acting_noise if self.explores else None)
        streak = exploration.exploration_streak
        self._trainer = Actor(explore, *play, "explore", streak, guide)
        self._tester = Actor(_q_function(self._learner.test_network), *play, "test")
        self._test_epsilon = exploration.test_epsilon
        self._team = None
        if network.compute.learners > 1:
            from glueq.agent.team.forming import share_q_learning

            self._team = share_q_learning(self._learner, setup, self._code)
            self.resources.callback(self._team.close)
        self._ready = True
        return report

    def _learn(self, batch: AgentCalls, records: Records) -> None:
        """The replay has just been given these records."""
        self._experience.teach(self._intake.take_updates_owed(), self._progress.reward_scale)


def _q_function(
    network: Network, noise: Callable[[], np.random.Generator | None] = lambda: None
) -> Callable[[Stacks], np.ndarray]:
    q_values = StagedActing(network) if network.compute.queues_updates else network.q_values
    return lambda stacks: q_values(
        stacks, network.draw_noise(random) if (random := noise()) else None
    )
