"""The Q-learning agent: it acts, remembers, and learns between one call and the next."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from glueq.agent.backends.native.coverage import covered_multiplications
from glueq.agent.backends.queued import StagedActing
from glueq.agent.base import BuiltInAgent, Progress
from glueq.agent.compute import choose_compute, keeping_floats
from glueq.agent.config import (
    ComputeSettings,
    ExplorationSettings,
    LearnerSettings,
    NetworkSettings,
    ReplaySettings,
)
from glueq.agent.dqn.guide import Guide
from glueq.agent.dqn.learner import QLearner
from glueq.agent.dqn.objectives import UserLoss
from glueq.agent.dqn.replay import QReplayBuffer
from glueq.agent.networks import compatibility, layouts, transfer
from glueq.agent.networks.initialization import initial_weights
from glueq.agent.networks.network import Network
from glueq.agent.networks.preprocessing import Preprocessor, Stacks
from glueq.agent.normalization import InputStatistics, ReturnScale
from glueq.agent.parts import ModuleMaker, build_network, plan_with_module
from glueq.agent.player import Actor, legal_actions
from glueq.agent.replay.buffer import sample_for_user
from glueq.agent.replay.demonstrations import DemonstrationMixer
from glueq.agent.replay.frame_buffer import Records
from glueq.agent.torch_defaults import AGENT_CALLS, under_torch_defaults
from glueq.glue import user_code
from glueq.glue.actions import NumberedActions
from glueq.glue.messages import (
    AgentCalls,
    AgentDescription,
    AgentReport,
    AgentSetup,
    Call,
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
from glueq.storage.architecture import Architecture
from glueq.storage.network_file import NetworkFile


class Origin(NamedTuple):
    architecture: Architecture
    weights: dict[str, np.ndarray]
    stored: NetworkFile | None
    frozen_layers: list[str]
    notices: list[str]


def first_network(setup: AgentSetup, actions: int, maker: ModuleMaker | None) -> Origin:
    if setup.network is not None:
        stored = NetworkFile.from_state(setup.network)
        compatibility.check_observations_fit(stored, setup.task)
        compatibility.check_actions_fit(stored, setup.task)
        return Origin(stored.architecture, stored.weights, stored, [], [])

    settings = NetworkSettings.take_from(setup.settings)
    architecture = layouts.plan_architecture(setup.task.observations, actions, settings)
    weights: dict[str, np.ndarray] = {}
    notices: list[str] = []
    if maker is not None:
        arguments = tuple(setup.settings.get("network_arg", ()))
        architecture, weights = plan_with_module(architecture, maker, arguments, setup.seed)
    weights |= initial_weights(architecture, settings, generator(setup.seed, "weights"))
    if setup.donor is not None:
        donor = NetworkFile.from_state(setup.donor)
        weights |= transfer.transferred_weights(architecture, donor, settings)
        notices = transfer.cautions(architecture, donor, settings)
    transferred = transfer.chosen_layers(architecture, settings.transfer_layers).values()
    frozen = [layer.name for layer in transferred if settings.freeze_transferred]
    return Origin(architecture, weights, None, frozen, notices)


class Assembly(NamedTuple):
    learner: QLearner
    stored: NetworkFile | None  # the file that it began from
    maker: ModuleMaker | None
    report: AgentReport


def assemble(
    setup: AgentSetup,
    code: Mapping[str, Any],
    resources: contextlib.ExitStack | None,
    kind: type[QLearner] = QLearner,
) -> Assembly:
    """`code` has the `loss` and `network_module`. Without `resources`, torch is left as it is."""
    maker, loss = ModuleMaker.load(code["network_module"]), code["loss"]
    user_loss = UserLoss(loss, setup.settings.get("loss_arg", ())) if loss else None
    origin = first_network(setup, NumberedActions(setup.task.actions).count, maker)
    architecture = origin.architecture
    compute, notices = choose_compute(
        keeping_floats(
            ComputeSettings.take_from(setup.settings), architecture, setup.earlier_facts
        ),
        architecture.multiplications(),
        setup.earlier_facts,
        covered_multiplications(architecture),
    )
    if resources is not None:
        resources.enter_context(compute.applied())
    network = build_network(architecture, origin.weights, compute, maker)
    learner = kind(network, setup.settings, setup.seed, origin.frozen_layers, user_loss)
    facts = compute.facts() | {"network": layouts.summarise(architecture)}
    return Assembly(learner, origin.stored, maker, AgentReport(facts, notices + origin.notices))


def network_file(learner: QLearner, setup: AgentSetup, progress: Progress) -> NetworkFile:
    return NetworkFile(
        architecture=learner.network.architecture,
        weights=learner.sound_weights(learner.test_network),
        task=setup.task,
        step=progress.step,
        test_epsilon=ExplorationSettings.take_from(setup.settings).test_epsilon,
        reward_scale=progress.reward_scale,
        settings=setup.settings,
    )


_LEAST_STATISTICS_STEPS = 1000


class Intake:
    def __init__(
        self,
        learner: QLearner,
        settings: Mapping[str, Any],
        copies: int,
        stored: NetworkFile | None,
    ) -> None:
        self._learner = learner
        self._learning = LearnerSettings.take_from(settings)
        self._start_steps = ReplaySettings.take_from(settings).replay_start_size
        exploration = ExplorationSettings.take_from(settings)
        self._epsilons = exploration.epsilons(self._start_steps)
        self.input_statistics = InputStatistics(learner.network.architecture)
        self.return_scale = ReturnScale(copies, self._learning.discount)
        self.progress = Progress()
        if stored is not None:
            # A file that records no step has done its exploring: it should not play at random.
            explored = self._start_steps + exploration.epsilon_decay
            self.progress = Progress(
                earlier_steps=explored if stored.step is None else stored.step,
                reward_scale=stored.reward_scale,
                gathers_statistics=False,
            )

    @property
    def epsilon(self) -> float:
        return self._epsilons(self.progress.step)

    def gather_statistics(self, batch: AgentCalls, frames: Columns) -> None:
        if not self.progress.gathers_statistics:
            return
        learning = self.progress.steps >= max(self._start_steps, _LEAST_STATISTICS_STEPS)
        self._learner.set_input_statistics(self.input_statistics.observe(frames, learning))
        if self._learning.rewards == "scale":
            for copy, call, reward in zip(batch.copies, batch.calls, batch.rewards, strict=True):
                self.return_scale.observe(copy, reward, call == Call.START)
            self.progress.reward_scale = self.return_scale.value

    def count(
        self, batch: AgentCalls, frames: Columns, legal: np.ndarray | None, actions: np.ndarray
    ) -> Records:
        """`actions` has one for each row that starts or goes on."""
        calls, rewards = np.array(batch.calls), np.array(batch.rewards)
        starts, terminal = calls == Call.START, calls == Call.END
        if self._learning.death_ends_episode:
            terminal |= batch.life_lost
        if self._learning.rewards == "clip":
            rewards = rewards.clip(-1, 1)
        action_of_row = np.zeros(len(calls), np.int64)
        action_of_row[calls <= Call.STEP] = actions

        progress, ended = self.progress, len(calls) - len(actions)
        progress.steps += int(len(calls) - starts.sum())
        progress.episodes += ended
        if progress.steps > self._start_steps:
            progress.learning_episodes += ended
        self._learner.step, self._learner.episodes = progress.step, progress.episodes
        copies = np.array(batch.copies)
        return Records(copies, starts, frames, rewards, terminal, action_of_row, legal)

    def take_updates_owed(self) -> int:
        progress, learning = self.progress, self._learning
        due = (progress.steps - self._start_steps) // learning.update_frequency
        if learning.update_episodes:
            due = progress.learning_episodes // learning.update_episodes
        owed = max(due - progress.trainings_done, 0)
        progress.trainings_done += owed
        return owed * learning.updates_per_training


@under_torch_defaults(*AGENT_CALLS)
class QAgent(BuiltInAgent):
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
        mixer = DemonstrationMixer(setup, architecture) if settings.get("demonstrations") else None
        self._experience = QReplayBuffer(self._learner, settings, copies, seed, mixer)
        guide = Guide(setup, network, maker) if exploration.guide else None
        report.notices += self._experience.notices + (guide.notices if guide else [])
        # These never change, so a run's checkpoints share one copy of each.
        unchanging: dict[str, DemonstrationMixer | Guide | None] = {
            "demonstrations": mixer,
            "guide": guide,
        }
        self._whole_chunks = {name: part for name, part in unchanging.items() if part}

        self._make_frames = Preprocessor(setup.task.observations, architecture)
        self._acting_noise = generator(seed, "acting noise")
        play = self._actions.count, architecture.history_frames, seed
        explore = _q_function(network, lambda: self._acting_noise if self.explores else None)
        streak = exploration.exploration_streak
        self._trainer = Actor(explore, *play, "explore", streak, guide)
        self._tester = Actor(_q_function(self._learner.test_network), *play, "test")
        self._test_epsilon = exploration.test_epsilon
        self._team = None
        if network.compute.learners > 1:
            from glueq.agent.backends.distributed.lead import share_q_learning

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
