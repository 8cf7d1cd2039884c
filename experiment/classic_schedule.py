"""deep_q_rl's schedule, through someone else's glue. There the agent writes the files."""

import time

from glueq.experiment.observer import Observer, Status
from glueq.experiment.records import Position, summarise
from glueq.experiment.settings import ScheduleSettings
from glueq.glue.classic.wire import Callee, Op
from glueq.glue.machine import Episode

_MAX_STEP_LIMIT = 2**31 - 1
_PROGRESS_SECONDS = 0.2


class ClassicExperiment:
    """It comes after RL_init, since the task spec has a say in the settings."""

    def __init__(
        self, glue: Callee, settings: ScheduleSettings, frames_per_step: int, observer: Observer
    ) -> None:
        self._glue = glue
        self._settings = settings
        self._frames_per_step = frames_per_step
        self._observer = observer
        self._position = Position()
        self._began_at = self._reported_at = time.monotonic()

    def run(self) -> None:
        target = self._settings.target_score
        for epoch in range(1, self._settings.epochs + 1):
            self._position.epoch = epoch
            self._train()
            self._tell_agent(f"finish_epoch {epoch}")
            if self._settings.test_length:
                score = self._test()
                if target is not None and score >= target:
                    return

    def _train(self) -> None:
        position, settings = self._position, self._settings
        cap = self._steps_in(settings.frame_cap) if settings.frame_cap else _MAX_STEP_LIMIT
        while (steps_left := position.epoch * settings.steps_per_epoch - position.step) > 0:
            episode = self._play(min(steps_left, cap))
            position.step += episode.steps
            position.frames += episode.frames
            self._report(score=episode.score)

    def _test(self) -> float:
        """As in a run of ours, every game that begins is played to its end or to the cap."""
        position, games, steps = self._position, [], 0
        self._tell_agent("start_testing")
        while steps < self._settings.test_length:
            games.append(self._play(self._steps_in(self._settings.test_frame_cap)))
            steps += games[-1].steps
            self._report(score=None, test_steps=steps, test_games=len(games))
        self._tell_agent(f"finish_testing {position.epoch}")
        position.seconds = time.monotonic() - self._began_at
        result = summarise(games, position, None, "")
        self._observer.tested(result)
        return result.reward_per_epoch

    def _play(self, most_steps: int) -> Episode:
        # RL-Glue counts the start as a step, and the terminal step as none.
        (flag,) = self._glue.call(Op.RL_EPISODE, min(most_steps + 1, _MAX_STEP_LIMIT))
        (counted,), (score,) = self._glue.call(Op.RL_NUM_STEPS), self._glue.call(Op.RL_RETURN)
        if flag != 1:
            self._tell_agent("episode_end")
        steps = max(counted - (flag != 1), 1)
        return Episode(0, score, steps, steps * self._frames_per_step, capped=flag == 0)

    def _steps_in(self, frames: int) -> int:
        return -(-frames // self._frames_per_step)

    def _tell_agent(self, text: str) -> None:
        self._glue.call(Op.RL_AGENT_MESSAGE, text)

    def _report(self, score: float | None, test_steps: int = 0, test_games: int = 0) -> None:
        if time.monotonic() - self._reported_at >= _PROGRESS_SECONDS:
            self._reported_at, position = time.monotonic(), self._position
            last_step = self._settings.epochs * self._settings.steps_per_epoch
            run = position.step, last_step, position.frames, score
            test = {"test_steps": test_steps, "test_games": test_games}
            self._observer.progress(Status(position.epoch, test_games > 0, *run, False, **test))
