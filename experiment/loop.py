"""The run loop: epochs of training, each followed by a network file, an evaluation and a save.

The agent and every environment meet the same calls in the same order, however far ahead the
environments are sent. So overlap changes only the speed, and a save need only wait for the vector
steps in flight.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Sequence

from glueq.common.errors import DivergedError, GlueqError, StoppedError
from glueq.common.stopping import StopRequest
from glueq.experiment import checkpointing
from glueq.experiment.callbacks import Callbacks
from glueq.experiment.evaluation import EvaluationPhase
from glueq.experiment.metrics import ActionLog, EpisodeLog, EpochRecords, HeldEpoch
from glueq.experiment.progress import Plan, Position
from glueq.experiment.settings import ScheduleSettings
from glueq.experiment.wrappers import SharedWrappers
from glueq.glue.machine import Glue, PendingVectorStep, VectorStep
from glueq.glue.messages import HOLD_NETWORK, RELEASE_NETWORK, State, Task
from glueq.glue.roles import Stateful
from glueq.storage.checkpoints import Manifest
from glueq.storage.logs import EpochRow
from glueq.storage.run_folder import RunStore


class VectorStepper:
    """Steps the training environments in groups, each with at most one vector step in flight.

    It stops at `last_step` or `last_episode`, which the caller sets. Both are totals over the run.
    """

    def __init__(
        self, glue: Glue, settings: ScheduleSettings, wrappers: SharedWrappers | None = None
    ) -> None:
        self._glue, self._wrappers = glue, wrappers
        self._frame_cap = settings.frame_cap or math.inf
        groups = settings.copy_groups
        edges = [settings.num_envs * number // groups for number in range(groups + 1)]
        self._groups = [list(range(*pair)) for pair in itertools.pairwise(edges)]
        self._next_group = 0
        self.in_flight: collections.deque[PendingVectorStep] = collections.deque()
        self._steps_in_flight = 0
        # When the last episode ends, the other groups may be under way. They always get their turn.
        self.vector_steps_owed = 0
        self.last_step = self.last_episode = math.inf
        # The step that ends its episode, to make way for an evaluation.
        self.truncation_step = math.inf

    def has_more(self, position: Position) -> bool:
        """Whether there are steps left before `last_step` and `last_episode`."""
        return position.step < self.last_step and (
            position.episodes < self.last_episode or self.vector_steps_owed > 0
        )

    def send_ahead(self, position: Position) -> None:
        """Set every idle group stepping, as far as the last step and episode allow."""
        groups, in_flight = self._groups, self.in_flight
        most = len(groups) if position.episodes < self.last_episode else self.vector_steps_owed
        while len(in_flight) < most:
            steps_left = self.last_step - position.step - self._steps_in_flight
            if steps_left <= 0:
                return
            env_ids = groups[self._next_group]
            if self._wrappers:
                self._wrappers.before_vector_step(env_ids)
            pending = self._glue.begin(
                env_ids if steps_left >= len(env_ids) else env_ids[: int(steps_left)]
            )
            in_flight.append(pending)
            self._steps_in_flight += pending.steps
            self._next_group = (self._next_group + 1) % len(groups)

    def finish_vector_step(self, position: Position) -> VectorStep:
        """Let the agent answer the oldest vector step in flight, and count it in `position`."""
        pending = self.in_flight.popleft()
        self._steps_in_flight -= pending.steps
        position.step += pending.steps
        played = self._glue.finish(pending, self._frame_cap, position.step == self.truncation_step)
        position.frames += sum(played.time_steps.frames)
        if self.vector_steps_owed:
            self.vector_steps_owed -= 1
        if played.finished:
            before, position.episodes = position.episodes, position.episodes + len(played.finished)
            if before < self.last_episode <= position.episodes:
                self.vector_steps_owed = len(self._groups) - 1
        return played

    def get_state(self) -> State:
        assert not self.in_flight
        return {"next_group": self._next_group, "rounds_owed": self.vector_steps_owed}

    def set_state(self, state: State) -> None:
        self._next_group, self.vector_steps_owed = state["next_group"], state["rounds_owed"]


class Experiment:
    """One run, from its start or from a checkpoint until it ends or is stopped.

    Where environment 0 both trains and evaluates, its training episode is truncated for each
    evaluation. If the agent `holds_networks`, an Atari evaluation may go on beside the next epoch's
    training, so that its emulators run during the updates. That changes only the speed.
    """

    def __init__(
        self,
        glue: Glue,
        store: RunStore,
        plan: Plan,
        task: Task,
        evaluation_env_ids: Sequence[int],
        protocol: str,
        callbacks: Callbacks,
        stop: StopRequest,
        holds_networks: bool = False,
    ) -> None:
        self._glue, self._store, self._stop = glue, store, stop
        self._plan, self._settings = plan, plan.schedule
        self._evaluation_env_ids = evaluation_env_ids
        self._new_evaluation = functools.partial(
            EvaluationPhase.scheduled, glue, evaluation_env_ids, plan.schedule
        )
        self._callbacks, self._user_callbacks = callbacks, callbacks.users
        self._wrappers = None
        if task.watched_wrappers:
            self._wrappers = SharedWrappers(glue.environment, plan.schedule.num_envs)
        self._records = EpochRecords(
            glue.agent, store, callbacks.observer, protocol, self._wrappers
        )
        self._user_callbacks.network = self._records.network
        first_step = int(glue.agent.metrics().get("step", 0))
        self.position = Position(first_step, first_step)
        self.limit_reached = ""  # the name of the setting, if one ended the run
        self.rescued_epoch: int | None = None  # whose network file was written after a failure
        self._stepper = VectorStepper(glue, plan.schedule, self._wrappers)
        self._log = EpisodeLog(store, glue.agent)
        self._actions = ActionLog(store.actions, task.actions)
        self._evaluation: EvaluationPhase | None = None
        self._held: HeldEpoch | None = None  # whose evaluation goes on beside training
        # Nothing may depend on the result, or watch for the order of events.
        self._may_overlap = (
            holds_networks
            and task.kind == "atari"
            and 0 not in evaluation_env_ids
            and plan.schedule.target_score is None
            and not plan.schedule.pause
            and not (callbacks.users.are_present or callbacks.screen or callbacks.video)
        )
        self._clock_origin = self._saved_at = time.monotonic()
        self._max_seconds = 60 * plan.limits.max_minutes or math.inf

    @property
    def reached_target(self) -> bool:
        """Whether an evaluation has met `--target-score`."""
        return self.position.target_met_with == (self._settings.epochs, self._settings.target_score)

    @property
    def is_finished(self) -> bool:
        """Whether the epochs, the target or a limit is reached. A callback's stop is not."""
        has_epochs = self.position.epoch <= self._settings.epochs
        return not has_epochs or self.reached_target or bool(self.limit_reached)

    def restore(self, manifest: Manifest) -> None:
        """Put every role, the logs and the loop's own state back to a checkpoint."""
        state = checkpointing.restore_checkpoint(self._glue, self._store, manifest)
        self.position = Position(**state["position"])
        self._evaluation = self._new_evaluation() if state.get("trial") else None
        self._held = HeldEpoch.from_state(state["held"]) if state.get("held") else None
        for name, part in self._stateful_parts().items():
            if name in state:  # callbacks and videos may join a run when it is resumed
                part.set_state(state[name])
        self._clock_origin = time.monotonic() - self.position.seconds

    def run(self) -> None:
        """Train to the end. A request to stop saves, and then raises `StoppedError`."""
        self._user_callbacks.call("on_training_start", self.position)
        try:
            if self._held and (self.is_finished or not self._may_overlap):  # resumed otherwise
                self._finish_held_evaluation()
            while not self.is_finished:
                if not self._play_epoch():
                    self._stop_short()
                    break
        except (StoppedError, DivergedError):
            raise
        except Exception as error:
            self._rescue_network()
            if self._stop.signal_name and isinstance(error, GlueqError):
                error.exit_status = StoppedError(self._stop.signal_name).exit_status
            raise
        self._user_callbacks.call("on_training_end", self.position)
        if self._user_callbacks.failure is not None:
            raise self._user_callbacks.failure

    def _play_epoch(self) -> bool:
        """False if a limit or a callback stops the run before the epoch is over."""
        position, result = self.position, None
        if self._evaluation is None or self._held:
            has_trained = self._train()
            if not self._finish_held_evaluation() or not has_trained:
                return False
            self._finish_training()
            if self._evaluation and self._may_overlap and position.epoch < self._settings.epochs:
                self._hold_epoch()
                return True
        if self._evaluation is not None and (result := self._evaluate(self._evaluation)) is None:
            return False
        is_saved = self._plan.saves_after(position.epoch)
        if self.is_finished and not is_saved:
            self._records.add_network(position)
        self._actions.end_epoch(position.epoch)
        self._user_callbacks.call("on_epoch_end", position, result and result._asdict())
        position.begin_next_epoch()
        if is_saved or self.is_finished:
            self._save()
        return True

    def _train(self) -> bool:
        position, stepper, user_callbacks = self.position, self._stepper, self._user_callbacks
        epoch_step, epoch_episode = self._plan.epoch_ends_at(position)
        run_step, run_episode = self._plan.run_ends_at(position)
        stepper.last_step = min(epoch_step, run_step)
        stepper.last_episode = min(epoch_episode, run_episode)
        makes_way = self._plan.evaluates_after(position.epoch) and 0 in self._evaluation_env_ids
        stepper.truncation_step = epoch_step if makes_way else math.inf
        while stepper.has_more(position) and self._may_go_on():
            if not position.epoch_has_begun:
                position.epoch_has_begun = True
                user_callbacks.call("on_epoch_start", position)
                continue
            stepper.send_ahead(position)
            if stepper.in_flight:  # unless a save has just played the last of them
                played = stepper.finish_vector_step(position)
                if not user_callbacks.follow_steps:
                    stepper.send_ahead(position)  # the environment need not wait for the logs
                self._record(played)
                self._step_held_evaluation()
                if played.agent_reply.stop_reason:
                    self._save()
                    raise GlueqError(played.agent_reply.stop_reason)
        self._finish_pending()
        if stepper.has_more(position):
            return False
        if position.step >= epoch_step or position.episodes >= epoch_episode:
            stepper.vector_steps_owed = 0
            return True
        self.limit_reached = "max_steps" if position.step >= run_step else "max_episodes"
        return False

    def _record(self, played: VectorStep) -> None:
        self._log.add_training(played, self.position)
        self._actions.add(played, evaluating=False)
        self._callbacks.on_training_step(played, self.position)

    def _finish_pending(self) -> None:
        while self._stepper.in_flight:
            self._record(self._stepper.finish_vector_step(self.position))
        if self._evaluation and self._evaluation.in_flight:
            self._step_held_evaluation(sends_ahead=False)

    def _hold_epoch(self) -> None:
        """Go on to the next epoch, leaving this one's evaluation to `_step_held_evaluation`."""
        position, agent, network = self.position, self._glue.agent, self._records.network()
        assert network is not None
        agent.message(f"finish_testing {position.epoch}")  # which works out `mean_q`
        agent.message(HOLD_NETWORK)
        self._held = HeldEpoch(position.epoch, position.step, position.frames, network)
        self._actions.end_training()
        position.begin_next_epoch()
        if self._plan.saves_after(self._held.epoch):
            self._save()

    def _step_held_evaluation(self, sends_ahead: bool = True) -> None:
        """Its next vector step is sent ahead, so the environments take it during an update."""
        held, evaluation = self._held, self._evaluation
        if held is None or evaluation is None:
            return
        if played := evaluation.vector_step():
            self._actions.add(played, evaluating=True)
            if sends_ahead:
                evaluation.send_ahead()
            return
        self._glue.agent.message(RELEASE_NETWORK)
        self._records.add_evaluation(evaluation.episodes, self.position, held)
        self._actions.end_epoch(held.epoch)
        self._held = self._evaluation = None

    def _finish_held_evaluation(self) -> bool:
        """False if `--max-minutes` is over first."""
        while self._held:
            self._step_held_evaluation()
            if not self._may_go_on() and self.limit_reached == "max_minutes":
                break
        return self._held is None

    def _finish_training(self) -> None:
        epoch = self.position.epoch
        self._glue.agent.message(f"finish_epoch {epoch}")
        if self._wrappers:
            self._wrappers.gather()
        if self._plan.saves_after(epoch):
            self._records.add_network(self.position)
        if self._plan.evaluates_after(epoch):
            self._glue.agent.message("start_testing")
            if self._wrappers:
                self._wrappers.begin_evaluation(self._evaluation_env_ids)
            self._evaluation = self._new_evaluation()

    def _evaluate(self, evaluation: EvaluationPhase) -> EpochRow | None:
        position, settings = self.position, self._settings
        while played := evaluation.vector_step():
            self._log.add_info(played, position.step, "test")
            self._actions.add(played, evaluating=True)
            self._callbacks.on_evaluation_step(played)
            # A callback that asked to stop in the epoch's last step still gets the evaluation.
            if not self._may_go_on() and (self.limit_reached or self._user_callbacks.failure):
                return None
        self._evaluation = None
        if self._wrappers:
            self._wrappers.end_evaluation(self._evaluation_env_ids)
        self._glue.agent.message(f"finish_testing {position.epoch}")
        result = self._records.add_evaluation(evaluation.episodes, position)
        if self._callbacks.video is not None:
            self._callbacks.video.end_evaluation(position.epoch)
        if settings.target_score is not None and result.reward_per_epoch >= settings.target_score:
            position.target_met_with = settings.epochs, settings.target_score
        return result

    def _stop_short(self) -> None:
        """Leave the latest network, and a checkpoint from which the epoch goes on."""
        if self._wrappers and self._evaluation is None:
            self._wrappers.gather()
        self._keep_network()
        self._save()

    def _rescue_network(self) -> None:
        """A step that failed allows no exact checkpoint, but the agent may still be whole."""
        self._stop.has_failed = True
        with contextlib.suppress(Exception):  # as from a GPU that no longer works
            self.rescued_epoch = self._keep_network()

    def _keep_network(self) -> int | None:
        """Write the network so far as its epoch's. Returns that epoch, if there is a network."""
        position = self.position
        epoch = position.epoch if position.epoch_has_begun else position.epoch - 1
        has_trained = position.step > position.first_step
        if has_trained and self._records.add_network(dataclasses.replace(position, epoch=epoch)):
            return epoch
        return None

    def _may_go_on(self) -> bool:
        self._between_vector_steps()
        if self.position.seconds >= self._max_seconds:
            self.limit_reached = "max_minutes"
            return False
        return not self._user_callbacks.progress.stopping

    def _between_vector_steps(self) -> None:
        now, position = time.monotonic(), self.position
        position.seconds = now - self._clock_origin
        if self._stop.signal_name:
            self._save()
            self._stop.raise_if_requested()
        if now - self._saved_at >= 60 * self._settings.checkpoint_minutes:
            self._save()
        if now >= self._callbacks.progress_due_at:
            self._stop.reclaim_signals()
            self._callbacks.on_progress(
                self._plan,
                position,
                None if self._held else self._evaluation,
                self._log.recent_score,
            )

    def _save(self) -> None:
        self._finish_pending()
        self.position.seconds = time.monotonic() - self._clock_origin
        if self._store.checkpoints is not None:
            state: State = {name: part.get_state() for name, part in self._stateful_parts().items()}
            state["held"] = self._held and self._held.to_state()
            state["position"] = dataclasses.asdict(self.position)
            checkpointing.save_checkpoint(self._glue, self._store, self.position.step, state)
        self._saved_at = time.monotonic()

    def _stateful_parts(self) -> dict[str, Stateful]:
        parts: dict[str, Stateful | None] = {
            "turns": self._stepper,
            "wrappers": self._wrappers,
            "log": self._log,
            "actions": self._actions,
            "trial": self._evaluation,
            "callbacks": self._user_callbacks,
            "best_games": self._callbacks.video,
        }
        return {name: part for name, part in parts.items() if part is not None}
