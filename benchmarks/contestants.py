"""glueq's jobs in a contest, written as a user would write them.

Imports are inside the functions, because they are part of each job's start-up time.
"""

import contextlib
import itertools
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from contest import Clock

GLUEQ = [sys.executable, "-P", "-m", "glueq"]
CARTPOLE = "CartPole-v1"
_ENDLESS = {"epochs": 10**6, "save_after": 10**6, "test_length": 0, "quiet": True}
_SHORTEST_EPOCH_STEPS = 256
_REQUESTS_PER_TICK = 8


def train(clock: Clock, warm_up_steps: int, period_steps: int, **settings: Any) -> None:
    """A long period is an epoch, since a hook at each step would slow fast work down."""
    import glueq

    class EachStep(glueq.Callback):
        def on_step(self, progress: Any, step: Any) -> None:
            clock.tick()

    class EachEpoch(glueq.Callback):
        step = 0

        def on_epoch_start(self, progress: Any) -> None:
            clock.tick(progress.step - self.step)
            self.step = progress.step

    clock.warm_up_steps, clock.period_steps = warm_up_steps, period_steps
    by_epoch = period_steps >= _SHORTEST_EPOCH_STEPS
    epochs = {"steps_per_epoch": period_steps if by_epoch else 10**6, "episodes_per_epoch": 0}
    glueq.train(
        **_ENDLESS | epochs | settings,
        write="nothing",
        callbacks=[EachEpoch() if by_epoch else EachStep()],
    )


def store_run(clock: Clock, folder: str, steps: int, **settings: Any) -> None:
    import glueq

    glueq.train(
        **settings, run_dir=folder, epochs=1, steps_per_epoch=steps, test_length=0, quiet=True
    )
    clock.tick()


def resume(clock: Clock, folder: str) -> None:
    """Go on from a copy of that run, so that each repetition meets the same files."""
    import glueq

    class FirstStep(glueq.Callback):
        def on_step(self, progress: Any, step: Any) -> None:
            clock.tick()

    copy = shutil.copytree(folder, tempfile.mkdtemp(dir="."), dirs_exist_ok=True)
    glueq.train(resume=copy, epochs=2, quiet=True, callbacks=[FirstStep()])


def command(clock: Clock, arguments: Sequence[str]) -> None:
    subprocess.run([*GLUEQ, *arguments], check=True)
    clock.tick()


def update(clock: Clock, env: str, **settings: Any) -> None:
    """Call `Learner.train`, on a replay buffer of random play."""
    import glueq

    with make_env(env) as game:
        learner = glueq.Learner(game.observation_space, game.action_space, **settings)
        for transition in itertools.islice(random_play(game), 512):
            learner.add(*transition)
    clock.warm_up_steps = 4
    while True:
        if learner.train() is None:
            raise SystemExit("Learner.train did no update.")
        clock.tick()


def act(clock: Clock, env: str, network: str) -> None:
    import glueq

    keep_acting(clock, env, glueq.load_policy(network).act)


def serve(clock: Clock, clients: int) -> None:
    import glueq

    with server([*GLUEQ, "serve", "pong"]) as address, contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(glueq.PolicyClient(address)) for _ in range(clients)]
        keep_asking(clock, [client.act for client in crowd])


def keep_acting(clock: Clock, env: str, policy: Callable[[Any], object]) -> None:
    """The observations are recorded, so that the environment takes none of the time."""
    clock.warm_up_steps, clock.period_steps = 64, 16
    for observation in itertools.cycle(_observations(env)):
        policy(observation)
        clock.tick()


def keep_asking(clock: Clock, clients: Sequence[Callable[[Any], object]]) -> None:
    """Each client is a thread with one request in flight, which holds a frame of Pong."""
    frames = itertools.cycle(_observations("pong"))

    def ask(client: Callable[[Any], object]) -> None:
        for frame in itertools.islice(frames, _REQUESTS_PER_TICK):
            client(frame)

    clock.warm_up_steps = 256
    with ThreadPoolExecutor(len(clients)) as pool:
        while True:
            clock.tick(_REQUESTS_PER_TICK * len(list(pool.map(ask, clients))))


@contextlib.contextmanager
def server(arguments: Sequence[str]) -> Iterator[str]:
    """Run a server, and give the address with which its first line ends."""
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def make_env(env: str) -> Any:
    """A Gymnasium id's environment, or "pong" in single frames, or "stacked pong"."""
    import gymnasium

    import glueq

    if env == "stacked pong":
        return gymnasium.wrappers.FrameStackObservation(glueq.make_env("pong"), 4)
    return glueq.make_env(env) if env == "pong" else gymnasium.make(env)


def random_play(game: Any) -> Iterator[tuple[Any, ...]]:
    """Its transitions, for ever, as `Learner.add` takes them."""
    game.action_space.seed(0)
    observation, _ = game.reset(seed=0)
    while True:
        action = game.action_space.sample()
        following, reward, terminated, truncated, _ = game.step(action)
        yield observation, action, reward, following, terminated, truncated
        observation = game.reset()[0] if terminated or truncated else following


def _observations(env: str) -> list[Any]:
    with make_env(env) as game:
        return [transition[0] for transition in itertools.islice(random_play(game), 256)]
