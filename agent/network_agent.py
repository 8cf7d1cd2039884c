"""The skeleton of every agent that trains a network: Q-learning, SARSA, PPO and DDPG."""

import abc
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar, cast

import msgspec
import numpy as np

from glueq.agent import registry
from glueq.agent.addon_steps import AddonSteps
from glueq.agent.backends.frame_mirror import mirror_frames
from glueq.agent.base import BuiltInAgent, Progress
from glueq.agent.batch import Batch
from glueq.agent.compute import Compute, choose_compute, keeping_floats
from glueq.agent.config import ComputeSettings, NetworkAgentSettings
from glueq.agent.deploy.stored import open_player
from glueq.agent.learner import BaseLearner, Learner
from glueq.agent.networks import compatibility, layouts
from glueq.agent.networks.accelerated import covered_multiplications
from glueq.agent.networks.preprocessing import Preprocessor
from glueq.agent.parts import UserParts
from glueq.agent.player import NetworkPlayer, Player
from glueq.agent.replay.buffer import ReplayBuffer
from glueq.agent.replay.frame_buffer import Records
from glueq.agent.replay.recorded import records_of
from glueq.agent.scales.normalization import InputStatistics, ReturnScale
from glueq.agent.scales.recent import RecentReturns
from glueq.agent.torch_defaults import AGENT_CALLS, under_torch_defaults
from glueq.agent.trainer import Trainer
from glueq.common.notices import collected_notices
from glueq.glue.messages import (
    END,
    START,
    Actions,
    AgentCalls,
    AgentReport,
    AgentSetup,
    Restored,
    Snapshot,
    State,
)
from glueq.glue.roles import Stateful
from glueq.glue.spaces import Columns
from glueq.storage.architecture import Architecture
from glueq.storage.demonstrations import DemonstrationFile
from glueq.storage.network_file import NetworkFile

LEAST_STATISTICS_STEPS = 1000
"""An image's statistics are gathered until learning begins, but for no fewer steps than this."""

Section = TypeVar("Section", bound=NetworkAgentSettings)
OwnLearner = TypeVar("OwnLearner", bound=BaseLearner)


class NetworkAgent(BuiltInAgent, abc.ABC, Generic[Section, OwnLearner]):
    """It replies first and learns afterwards, while the environment steps.

    `sources` has the user's parts by setting, as import paths or objects. Without `owns_torch`,
    torch's process-wide switches are left to the caller.
    """

    # `build` makes these.
    evaluator: NetworkPlayer
    trainer: Trainer

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        under_torch_defaults(*AGENT_CALLS)(cls)

    def __init__(self, sources: Mapping[str, Any] = {}, owns_torch: bool = True) -> None:
        super().__init__()
        self.sources, self._owns_torch = sources, owns_torch
        self.ranks: Any = None  # with several learners, the `LeadRank`
        self._is_built = False
        self._held_player: Player | None = None
        self._pending: tuple[Any, ...] | None = None

    @abc.abstractmethod
    def configure(self, setup: AgentSetup) -> Section:
        """Return the agent's section of the run's settings."""

    @abc.abstractmethod
    def untrained_file(self, plain: Architecture) -> NetworkFile:
        """Return a network of that architecture, with any module of the user's added to it."""

    @abc.abstractmethod
    def make_learner(self, compute: Compute) -> OwnLearner:
        """Return the learner, with the weights of `self.first`. Every rank makes one."""

    @abc.abstractmethod
    def build(self, compute: Compute) -> None:
        """Make the agent's other parts."""

    @abc.abstractmethod
    def explore(self, calls: AgentCalls) -> tuple[Actions, tuple[Any, ...]]:
        """Choose the actions of a training step. Also the arguments for `learn`, if it is due."""

    @abc.abstractmethod
    def learn(self, *step: Any) -> None:
        """Remember a training step, and do the updates that are then due."""

    @abc.abstractmethod
    def weights(self) -> dict[str, np.ndarray]:
        """Those for a network file. Raises if any is not finite."""

    def hold_out_q(self) -> float | None:
        """The mean over the hold-out states of the best action's value, if the agent has any."""
        return None

    def _architecture(self) -> Architecture:
        """Return the checkpoint's architecture, or plan that of a new run."""
        if self.setup.architecture:
            return msgspec.convert(self.setup.architecture, Architecture)
        return registry.load(registry.AGENTS[self.name].plan)(self.setup.task, self.config)

    def init(self, setup: AgentSetup) -> AgentReport:
        self.cleanup()
        with collected_notices() as notices:
            self.setup, self.config = setup, self.configure(setup)
            self.parts = UserParts.load(self.sources, self.config)
            self.stored = compatibility.starting_network(setup)
            self._plain = self.stored.architecture if self.stored else self._architecture()
            self.first = self.stored or self.untrained_file(self._plain)
            architecture, hardware = (
                self.first.architecture,
                ComputeSettings.take_from(setup.settings),
            )
            compute = choose_compute(
                keeping_floats(hardware, architecture, setup.earlier_facts),
                architecture.multiplications(),
                setup.earlier_facts,
                covered_multiplications(architecture),
            )
            if self._owns_torch:
                self.resources.enter_context(compute.applied())
            self.compute = compute
            self.progress = Progress(self.first.step or 0, self.first.reward_scale, not self.stored)
            self.preprocess = Preprocessor(setup.task.observations, architecture)
            self._make_statistics()
            self.ranks, self._held_player, self.training_envs = None, None, setup.training_copies
            self.learner = learner = self.make_learner(compute)
            addon = learner.hooks.addon
            self.addon_steps = AddonSteps(addon, learner, setup.seed) if addon else None
            self.build(compute)
        self._is_built = True
        facts = compute.facts() | {"network": layouts.summarise(architecture)}
        return AgentReport(facts, notices, holds_networks=True)

    def open_replica(self, setup: AgentSetup, first: NetworkFile, compute: Compute) -> OwnLearner:
        """In another rank's process, stand in for `init` just far enough to make the learner."""
        self.setup, self.config = setup, self.configure(setup)
        self.parts = UserParts.load(self.sources, self.config, "learner")
        self.first, self.stored = first, None if setup.network is None else first
        return self.make_learner(compute)

    def make_trainer(self, replay: ReplayBuffer | None = None, mirrors: bool = True) -> Trainer:
        """Return what runs the learner on every rank. `replay` is where batches come from."""
        compute, learner, mirror = self.compute, cast(Learner, self.learner), None
        if compute.learners > 1:
            from glueq.agent.backends.distributed.lead import start_ranks

            arguments = self.name, self.setup, self.first, self.learner, self.sources
            learner = self.ranks = start_ranks(*arguments)
            self.resources.callback(self.ranks.close)
        elif replay and mirrors and compute.queues_updates:
            mirror = mirror_frames(replay.frame_buffer, self.first.architecture, compute.device)
        if replay and self.addon_steps and self.learner.hooks.has("sample"):
            replay.choose = self.addon_steps.sample
        return Trainer(learner, functools.partial(self.take_priorities, replay), mirror)

    def go_offline(
        self, replay: ReplayBuffer, sample: Callable[[int], list[Batch[np.ndarray]]]
    ) -> None:
        """Fill the replay buffer with the data, unless a checkpoint will, and update on request."""
        for hook in ("act", "store"):
            self.learner.hooks.refuse(hook, "--offline takes no steps in the environment")
        if "demonstrations" in self.setup.files:
            replay.fill(self._observed_data())

        def update() -> None:
            self.progress.steps += 1
            self.learner.step = self.progress.step
            self.trainer.train(1, sample)

        self.offline_update = update

    def _observed_data(self) -> Iterator[Records]:
        """Yield the data's records, and gather the statistics of its inputs and rewards."""
        setup, rows = self.setup, 0
        content, source = setup.files["demonstrations"].tobytes(), setup.settings["demonstrations"]
        file = DemonstrationFile(content, source)
        for block, records in records_of(file, setup, self.config, self.first.architecture):
            self.observe_inputs(records.frames, is_learning=rows >= LEAST_STATISTICS_STEPS)
            self.observe_rewards(block.as_calls())
            rows += len(block.calls)
            yield records

    def take_priorities(self, replay: ReplayBuffer | None, priorities: np.ndarray) -> None:
        """They are of the latest batches, which came from `replay` if there is one."""
        hooks = self.learner.hooks
        if replay is None:
            hooks.warn_of_unused_priorities("this agent has no replay buffer")
            return
        if not replay.is_prioritised:
            hooks.warn_of_unused_priorities("the replay is uniform; pass --replay prioritised")
        replay.update_priorities(priorities)

    def step(self, batch: AgentCalls) -> Actions:
        if self.ranks:
            self.ranks.check_alive()
        if self.is_evaluated(batch):
            return self.evaluate(batch)
        choices, step = self.explore(batch)
        self._pending = step if step and self.learns else None
        return choices

    def evaluate(self, calls: AgentCalls) -> Actions:
        """Play as the network file would: in fp32, whatever the precision of training."""
        epsilon = self.config.test_epsilon * self.explores
        return Actions(self._evaluating_player.play(calls, epsilon).actions)

    def hold(self, weights: dict[str, np.ndarray] | None) -> None:
        """A snapshot is played as a network file is, with the evaluator's generators."""
        super().hold(weights)
        state, self._held_player = self._evaluating_player.get_state(), None
        if weights is not None:
            stored = msgspec.structs.replace(
                self.first, weights=weights, task=self.setup.task, settings=self.setup.settings
            )
            compute, setup = self.compute.in_fp32(), self.setup
            self._held_player = open_player(
                stored, compute, setup.seed, self.parts.module, setup.task, gives_values=False
            )
        self._evaluating_player.set_state(state)

    @property
    def _evaluating_player(self) -> Player:
        return self._held_player or self.evaluator

    def finish_testing(self) -> None:
        if self._is_built:
            self.progress.mean_q = self.hold_out_q()

    def learn_pending(self) -> None:
        if self._pending is not None:
            step, self._pending = self._pending, None
            self.learn(*step)

    def network(self) -> State:
        return self.network_file().to_state()

    def network_file(self) -> NetworkFile:
        return msgspec.structs.replace(
            self.first,
            weights=self.weights(),
            task=self.setup.task,
            step=self.progress.step,
            test_epsilon=self.config.test_epsilon,
            reward_scale=self.progress.reward_scale,
            settings=self.setup.settings,
            wrapper_state=None,  # the experiment adds the current one
        )

    def metrics(self) -> dict[str, float]:
        self.trainer.synchronize()
        return self.learner.totals | self.progress.metrics() | {"updates": self.learner.updates}

    def restore(self, state: State) -> Restored:
        if self.ranks:
            self.ranks.send_state_again()
        return super().restore(state)

    def save(self) -> Snapshot:
        self.trainer.synchronize()
        if self.ranks:  # as a resume from here would, in case their rounding has differed
            self.ranks.send_state_again()
        return Snapshot(super().save().state, architecture=msgspec.to_builtins(self._plain))

    def stateful_parts(self) -> dict[str, Stateful]:
        parts: dict[str, Stateful] = {
            "learner": self.learner,
            "progress": self.progress,
            "input_statistics": self._input_statistics,
            "return_scale": self._return_scale,
            "evaluator": self._evaluating_player,
        }
        optional: dict[str, Stateful | None] = {
            "recent_returns": self._recent_returns,
            "addon_steps": self.addon_steps,
        }
        return parts | {name: part for name, part in optional.items() if part}

    def count_step(self, calls: AgentCalls) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Count a vector step. Returns its starts, the rewards to learn from, and its terminals."""
        rewards, starts, terminal = calls.rewards, calls.calls == START, calls.calls == END
        self.progress.steps += int(np.count_nonzero(calls.calls))
        self.learner.step = self.progress.step
        if self.config.death_ends_episode:
            terminal |= calls.life_lost
        if self.config.rewards == "clip":
            rewards = rewards.clip(-1, 1)
        return starts, rewards, terminal

    def observe_inputs(self, frames: Columns, is_learning: bool) -> None:
        """Update the statistics by which the networks normalise their inputs."""
        gathers = self.progress.gathers_statistics
        if statistics := self._input_statistics.observe(frames, is_learning, gathers):
            self.learner.set_input_statistics(statistics)

    def observe_rewards(self, calls: AgentCalls) -> None:
        """Update the scale of `--rewards scale`, and the limit on its rewards."""
        if self.config.rewards != "scale":
            return
        progress, scale, recent = self.progress, self._return_scale, self._recent_returns
        limit = self.reward_limit
        rows = calls.copies.tolist(), calls.rewards.tolist(), calls.calls.tolist()
        for env_id, reward, call in zip(*rows, strict=True):
            limited = reward if -limit <= reward <= limit else math.copysign(limit, reward)
            total = scale.observe(env_id, limited, call == START)
            if recent:
                recent.observe(env_id, reward, total)
        if progress.gathers_statistics:
            progress.reward_scale = scale.value
        if recent and (better := recent.checked(progress.reward_scale)) != progress.reward_scale:
            progress.reward_scale = better
            scale.replace(better)

    @property
    def reward_limit(self) -> float:
        """The size to which outliers among the rewards are clipped, whenever they are learnt."""
        return self._recent_returns.reward_limit if self._recent_returns else math.inf

    def _make_statistics(self) -> None:
        config, num_envs = self.config, self.setup.training_copies
        self._input_statistics = InputStatistics(
            self.first.architecture, config.network.subtract_background
        )
        self._return_scale = ReturnScale(num_envs, config.discount.last)
        self._recent_returns = RecentReturns(num_envs) if config.recover_scales else None
        if config.recover_scales:
            self._input_statistics.watch(num_envs, self.stored.weights if self.stored else None)
