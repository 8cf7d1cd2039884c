"""Playing a network that was trained behind wrappers, where glueq does not make the environment."""

from collections.abc import Callable
from typing import Any

import msgspec

from glueq.common.errors import BadInputError
from glueq.glue.messages import NORMALISER
from glueq.storage.network_file import NetworkFile


def check_wrappers(
    stored: NetworkFile, subject: str, waived: bool, unnormalised: bool, spell: Callable[[str], str]
) -> None:
    """Refuse unless the user's program will give the observations that the network needs.

    `spell` gives a switch as that user writes it.
    """
    state, wrappers = stored.wrapper_state, stored.wrappers_to_apply()
    if state is None or not state.observers:
        if unnormalised:
            raise BadInputError(f"{subject} has no statistics; leave {spell('unnormalised')} out")
        if wrappers and not waived:
            raise BadInputError(
                f"{subject} was trained behind {', '.join(wrappers)}; wrap your environment "
                f"likewise, and pass {spell('waive_wrappers')}"
            )
    elif state.normaliser is None:
        raise BadInputError(
            f"{subject} needs what {' and '.join(state.observers)} learnt in training, which only "
            "the wrapper itself can apply; play it with glueq eval, or with "
            "glueq.load_policy(network, env=your_wrapped_environment)"
        )
    # With only `--wrapper NormalizeObservation`, the bare environment's observations are right.
    elif not unnormalised and (waived or wrappers or not (stored.task and stored.task.wrappers)):
        others = f" but with {', '.join(wrappers)}" if wrappers else ""
        instead = f" in place of {spell('waive_wrappers')}" if waived else ""
        raise BadInputError(
            f"{subject} applies the statistics of its {NORMALISER} itself; make your environment "
            f"without that wrapper{others}, and pass {spell('unnormalised')}{instead}"
        )


def behind_own_wrappers(stored: NetworkFile, env: Any) -> NetworkFile:
    """Freeze the environment's wrappers at what they learnt. The result needs nothing more."""
    from glueq.environment.adapters import is_environment
    from glueq.environment.wrappers import Wrappers

    if not is_environment(env):
        raise BadInputError(f"env must be an instance of the environment, not {env!r:.60}")
    if stored.wrapper_state is not None:
        wrappers = Wrappers(env)
        for name in stored.wrapper_state.observers:
            if name not in wrappers.names:
                raise BadInputError(f"the network was trained behind {name}, which env lacks")
        wrappers.keep_frozen(stored.wrapper_state)
    return msgspec.structs.replace(stored, wrapper_state=None)
