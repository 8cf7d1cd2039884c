"""TensorBoard, the window and the videos show a run without changing it."""

import subprocess
import sys
from pathlib import Path

import av
import gymnasium
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import glueq
from glueq.analysis.window import Window
from glueq.common.errors import BadInputError
from glueq.experiment.visualisation import Clip

from support import CATCH, ROOT, TINY_ATARI, outcome, train_in_process
from toys import Dice

DICE = {"agent": Dice, "epochs": 2, "steps_per_epoch": 30, "test_episodes": 3}
MAZE = DICE | {"env": "glueq/GridWorld-4x4-v0"}


class Lottery(gymnasium.Env):
    """Pays a drawn number after 6 steps, and draws that number as its brightness."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prize, self.steps = int(self.np_random.integers(256)), 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 0, self.prize * (self.steps == 6), self.steps == 6, False, {}

    def render(self):
        return np.full((16, 16, 3), self.prize, np.uint8)


def brightnesses(path):
    with av.open(path) as video:
        return [frame.to_ndarray(format="rgb24").mean() for frame in video.decode(video=0)]


def test_the_video_is_of_the_best_game_even_across_resumes(interrupted):
    settings = CATCH | {"env": Lottery, "steps_per_epoch": 8, "test_envs": 2, "test_episodes": 5}
    run = interrupted(9, **settings, keep_video=True)
    assert outcome(run) == outcome(train_in_process(**settings))
    for test in run.results:
        shown = brightnesses(run.path / f"best_game_{test['epoch']}.mp4")
        assert shown == pytest.approx([test["best_reward"]] * 7, abs=3)


def test_filming_atari_changes_nothing_and_falls_back_on_a_gif(monkeypatch):
    monkeypatch.setattr("glueq.analysis.video.can_write_mp4", lambda: False)
    settings = {"rom": "pong", "agent": Dice, "steps_per_epoch": 10, "test_length": 1, "epochs": 2}
    settings |= {"test_frame_cap": TINY_ATARI["test_frame_cap"], "repeat_action_probability": 0.25}
    run = train_in_process(**settings, keep_video=True)
    assert outcome(run) == outcome(train_in_process(**settings))
    assert len(brightnesses(run.path / "best_game_2.gif")) > 10


def test_a_long_game_is_thinned_evenly_to_fit_its_memory():
    reel, noise = Clip(), np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8)
    for step in range(250):
        if step % reel.rounds_a_picture == 0:
            noise[0, 0, 0] = step
            reel.add(noise, max_bytes=50_000)
        assert reel.size_bytes <= 50_000
    assert [picture[0, 0, 0] for picture in reel] == list(range(0, 250, 32))


def test_the_window_shows_any_environment_until_it_is_closed(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr("glueq.experiment.visualisation._SCREEN_SECONDS", 0)
    show, shown = Window.show, []

    def show_forty(self, picture):
        shown.append(picture.tobytes())
        return show(self, picture) and len(shown) < 40

    monkeypatch.setattr(Window, "show", show_forty)
    assert outcome(train_in_process(**MAZE, display_screen=True)) == outcome(
        train_in_process(**MAZE)
    )
    assert len(shown) == 40
    assert len(set(shown)) > 2


def test_with_nothing_to_show_the_run_says_so_and_goes_on(monkeypatch, capsys):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    run = train_in_process(**DICE, env="glueq/Random-v0", display_screen=True, keep_video=True)
    assert len(run.results) == 2
    assert capsys.readouterr().err.count("has nothing to show") == 2


def test_a_faulty_render_shows_before_an_epoch_is_spent():
    class Faulty(Lottery):
        def step(self, action):
            raise AssertionError("too late")

        def render(self):
            raise gymnasium.error.DependencyNotInstalled("pygame is not installed")

    with pytest.raises(BadInputError, match="cannot draw itself: pygame"):
        train_in_process(**DICE, env=Faulty, keep_video=True)


def test_without_a_display_nothing_is_made(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "none-such")
    with pytest.raises(BadInputError, match="cannot open a window"):
        train_in_process(**MAZE, display_screen=True)
    assert not list(Path().iterdir())


def test_tensorboard_has_each_point_once_after_a_crash():
    class Crash(glueq.Callback):
        def on_step(self, progress, step):
            if progress.step == 55:
                raise SystemExit  # no Exception, so nothing is saved

    settings = DICE | {"env": "glueq/Catch-v0", "run_dir": "run", "tensorboard": True}
    with pytest.raises(SystemExit):
        train_in_process(**settings, callbacks=[Crash()])
    run = train_in_process(**settings, resume="run")
    board = EventAccumulator("run", purge_orphaned_data=False).Reload()
    for phase in ("train", "test"):
        for name, metric in run.metrics(phase).items():
            points = board.Scalars(f"{phase}/{name}")
            assert [point.step for point in points] == metric.steps
            assert [point.value for point in points] == pytest.approx(metric.values)
    assert len(board.Scalars("train/score")) == 10
    next(run.path.glob("events*")).unlink()
    assert len(train_in_process(resume="run", agent=Dice, epochs=3).results) == 3


def test_tensorboard_needs_no_torch():
    script = (
        "import sys, glueq; glueq.train(env='glueq/Tiger-v0', epochs=1, steps_per_epoch=9, "
        f"test_length=1, agent={f'{ROOT}/tests/toys.py:Dice'!r}, tensorboard=True, "
        "transport='in-process'); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
    assert list(Path("results").glob("*/events.out.tfevents.*"))
