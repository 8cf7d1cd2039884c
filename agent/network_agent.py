"""What PPO and DDPG share: their networks, their scaling, their tests and their files."""

import abc

import msgspec
import numpy as np

from glueq.agent.backends.native.coverage import covered_multiplications
from glueq.agent.base import BuiltInAgent, Progress
from glueq.agent.compute import choose_compute, keeping_floats
from glueq.agent.config import ComputeSettings, ExplorationSettings, LearnerSettings
from glueq.agent.networks import compatibility, layouts
from glueq.agent.networks.actor_critic import ActorCritic, untrained_file
from glueq.agent.networks.preprocessing import Preprocessor
from glueq.agent.normalization import InputStatistics, ReturnScale
from glueq.agent.player import BatchPolicy, FrameStacker, Generators, NetworkPlayer
from glueq.glue.errors import DivergedError
from glueq.glue.messages import AgentCalls, AgentReport, AgentSetup, Call, Choices, State
from glueq.glue.roles import Stateful
from glueq.glue.spaces import Columns
from glueq.storage.action_layout import ActionLayout


class ActorCriticAgent(BuiltInAgent, abc.ABC):
    @abc.abstractmethod
    def prepare(self, setup: AgentSetup) -> BatchPolicy:
        """Make the agent's own parts. Returns what chooses its actions in tests."""

    @abc.abstractmethod
    def explore(self, batch: AgentCalls) -> Choices:
        """A step of training."""

    def critic_count(self, setup: AgentSetup) -> int:
        return 1

    def init(self, setup: AgentSetup) -> AgentReport:
        self.cleanup()
        stored = compatibility.starting_network(setup)
        self.first = first = msgspec.structs.replace(
            stored or untrained_file(self.describe().name, setup, self.critic_count(setup)),
            task=setup.task,
            settings=setup.settings,
            test_epsilon=ExplorationSettings.take_from(setup.settings).test_epsilon,
        )
        architecture = first.architecture
        hardware = ComputeSettings.take_from(setup.settings)
        hardware = keeping_floats(hardware, architecture, setup.earlier_facts)
        compute, notices = choose_compute(
            msgspec.structs.replace(hardware, updates="direct"),
            architecture.multiplications(),
            setup.earlier_facts,
            covered_multiplications(architecture),
        )
        self.resources.enter_context(compute.applied())

        self.learning = LearnerSettings.take_from(setup.settings)
        self.progress = Progress(first.step or 0, first.reward_scale, stored is None)
        self.networks = ActorCritic(first, compute)
        self.layout = ActionLayout(setup.task.actions)
        self.make_frames = Preprocessor(setup.task.observations, architecture)
        self.stacker = FrameStacker(architecture.history_frames)
        self.generators = Generators(setup.seed, "explore")
        self._input_statistics = InputStatistics(architecture)
        self._return_scale = ReturnScale(setup.training_copies, self.learning.discount)
        decider = self.prepare(setup)
        self._tester = NetworkPlayer(decider, setup.task.observations, architecture, setup.seed)
        return AgentReport(compute.facts() | {"network": layouts.summarise(architecture)}, notices)

    def step(self, batch: AgentCalls) -> Choices:
        if self.testing:
            return Choices(self._tester.play(batch, self.first.test_epsilon).actions)
        return self.explore(batch)

    def take_in(self, batch: AgentCalls) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Count a round. Returns its starts, the rewards to learn from, and its terminals."""
        calls, rewards = np.array(batch.calls), np.array(batch.rewards)
        starts, terminal = calls == Call.START.value, calls == Call.END.value
        self.progress.steps += len(calls) - batch.calls.count(Call.START)
        if self.learning.death_ends_episode and any(batch.life_lost):
            terminal |= batch.life_lost
        if self.learning.rewards == "clip":
            rewards = rewards.clip(-1, 1)
        elif self.learning.rewards == "scale" and self.progress.gathers_statistics:
            for row in zip(batch.copies, batch.rewards, starts.tolist(), strict=True):
                self._return_scale.observe(*row)
            self.progress.reward_scale = self._return_scale.value
        return starts, rewards, terminal

    def follow_inputs(self, frames: Columns, learning: bool) -> None:
        if self.progress.gathers_statistics:
            self.networks.set_input_statistics(self._input_statistics.observe(frames, learning))

    def network(self) -> State:
        weights = self.networks.get_state()
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise self.diverged("the weights are")
        return msgspec.structs.replace(
            self.first,
            weights=weights,
            step=self.progress.step,
            reward_scale=self.progress.reward_scale,
        ).to_state()

    def diverged(self, subject: str) -> DivergedError:
        return DivergedError(
            f"{subject} no longer finite at step {self.progress.step:,}; lower --learning-rate, "
            "or use --rewards scale"
        )

    def stateful_parts(self) -> dict[str, Stateful]:
        return {
            "progress": self.progress,
            "networks": self.networks,
            "stacker": self.stacker,
            "generators": self.generators,
            "input_statistics": self._input_statistics,
            "return_scale": self._return_scale,
            "tester": self._tester,
        }
