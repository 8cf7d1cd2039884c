"""`glueq check-env`: play an environment as training would, and say what to change."""

import itertools
from collections.abc import Iterator
from typing import Any

from glueq.environment.checker_episodes import Tally
from glueq.environment.checker_findings import Finding
from glueq.environment.checker_player import Player
from glueq.environment.checker_repeats import RepeatChecks
from glueq.environment.checker_values import ValueWatch
from glueq.environment.user import UserEnvironment
from glueq.glue.errors import BadInputError, RoleFailedError
from glueq.glue.messages import RENDERS, EnvironmentSetup, Task
from glueq.glue.wrapper_state import WrapperState

_MOVES = 3_000
_SECONDS = 5.0


class _NoSecondCopyError(Exception):
    pass


def check(environment: UserEnvironment, task: Task, process_per_copy: bool) -> Iterator[Finding]:
    """Findings as they are made, for an environment that has had its `init`."""
    copies, trained = itertools.count(), WrapperState()

    def new_player() -> Player:
        copy = next(copies)
        try:
            simulator = environment.user_simulator(copy)
        except (BadInputError, RoleFailedError) as error:
            raise _NoSecondCopyError(error) if copy else error from None
        if copy:
            simulator.wrappers.adopt(trained, frozen=True)
        return Player(simulator, task, seed=copy)

    try:
        player = new_player()
        yield from _random_play(player, task)
        # What wrappers learn is saved, so it is frozen here, as in evaluation.
        trained = player.simulator.wrappers.report(0).state
        player.simulator.wrappers.adopt(trained, frozen=True)
        yield from _wrappers(trained)
        alone = task.single_instance or process_per_copy
        repeats = RepeatChecks(player, None if alone else new_player)
        yield repeats.seeding()
        yield repeats.sharing()
        yield repeats.saving(task.single_instance)
    except _NoSecondCopyError as error:
        change = "pass --single-instance, or --process-per-copy if each process can have one"
        yield Finding("problem", "copies", f"another copy cannot be made: {error}", change)
    except (BadInputError, RoleFailedError) as error:
        change = "training would stop here; mend this, then check again for the rest"
        yield Finding("problem", "play", str(error), change)


def watching(environment: UserEnvironment, settings: dict[str, Any]) -> Finding:
    """It makes the environment anew, as `glueq watch` does."""
    try:
        environment.init(EnvironmentSetup(settings | {RENDERS: True}, settings["seed"], [0]))
        environment.simulator(0).start()
        picture = environment.render(0)
    except (BadInputError, RoleFailedError) as error:
        change = "training goes on without it, but glueq watch and videos would stop here"
        return Finding("warning", "watching", str(error), change)
    if picture is None:
        return Finding("ok", "watching", "it draws no picture, so glueq watch shows only values")
    return Finding("ok", "watching", "glueq watch shows {}×{} pictures".format(*picture.shape))


def _wrappers(trained: WrapperState) -> Iterator[Finding]:
    if trained.observers:
        text = f"what {' and '.join(trained.observers)} learns is saved with the network"
        if trained.normaliser:
            yield Finding("ok", "wrappers", text)
        else:
            change = "play it with glueq eval or load_policy(env=...); serve and export will refuse"
            yield Finding("note", "wrappers", text, change)


def _random_play(player: Player, task: Task) -> list[Finding]:
    values, tally = ValueWatch(task.observations), Tally()
    player.simulator.watch = values
    for _ in player.wander(_MOVES, _SECONDS):
        assert player.outcome is not None
        tally.add(player.outcome)
    player.simulator.watch = None
    return [*values.findings(), *tally.findings(player.seconds - values.seconds)]
