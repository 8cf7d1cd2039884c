"""One copy's play, told in the terms that the pictures of it need."""

import math
from collections.abc import Iterator

from glueq.analysis.moments import Moment, Valuation
from glueq.common.errors import BadInputError
from glueq.environment import tasks
from glueq.glue.messages import Q_VALUES
from glueq.glue.spaces import Discrete, NumberedActions
from glueq.playing import Games, Play

_MOVES = {(-1, 0): "up", (1, 0): "down", (0, 1): "right", (0, -1): "left"}


def moments(
    play: Play, episodes: float, step_budget: float = math.inf, renders: bool = False
) -> Iterator[Moment]:
    (copy,) = play.started.test_copies
    actions, step = _numbered_actions(play), 0
    for played in play.rounds(episodes, step_budget):
        step = step + 1 if played.steps else 0
        outcomes, choices = played.outcomes, played.choices
        has_q_values = not played.finished and Q_VALUES in choices.extras
        q_values = choices.extras[Q_VALUES][0] if has_q_values else None
        is_one_of_many = actions is not None and q_values is not None and len(q_values) > 1
        is_terminal = outcomes.terminal[0] == 1
        yield Moment(
            step,
            play.glue.counters[copy].total_reward,
            outcomes.rewards[0] if step else 0.0,
            outcomes.life_lost[0],
            None if not played.finished else "terminal" if is_terminal else "cut-off",
            q_values,
            int(actions.to_numbers(choices.actions)[0]) if actions and is_one_of_many else 0,
            play.glue.environment.render(copy) if renders else None,
        )


def action_names(play: Games) -> list[str]:
    """Empty where the actions are continuous."""
    task, actions = play.started.task, _numbered_actions(play)
    if task.action_codes:
        from ale_py import Action

        return [Action(code).name.lower() for code in task.action_codes]
    if not task.wrappers and (layout := tasks.layout_of(task.name, task.arguments)):
        return [_MOVES[tuple(move)] for move in layout["moves"]]
    first = task.actions.firsts[0] if isinstance(task.actions, Discrete) else 0
    return [f"action {first + number}" for number in range(actions.count if actions else 0)]


def valuation_of(play: Play) -> Valuation:
    settings = play.started.settings | play.network.settings  # a protocol changes only the play
    return Valuation(
        settings["discount"], settings["rewards"] == "clip", settings["death_ends_episode"]
    )


def _numbered_actions(play: Games) -> NumberedActions | None:
    try:
        return NumberedActions(play.started.task.actions)
    except BadInputError:
        return None
