"""What torchrun's environment variables say. Nothing here is heavy."""

import os

from glueq.common.errors import BadInputError

# Rank 0's command sets it for its children. Without it, as in a script that trains a seed on
# each rank, the other ranks are no learners.
_JOINED = "GLUEQ_UNDER_TORCHRUN"


def has_just_started_this() -> bool:
    """Whether torchrun started this process, and it has yet to `join`."""
    is_worker = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1
    return is_worker and _JOINED not in os.environ


def join() -> None:
    """Note that this process is one of torchrun's ranks."""
    os.environ[_JOINED] = "1"


def learners() -> int:
    """How many torchrun has started for this agent, itself included; or 0."""
    return int(os.environ["WORLD_SIZE"]) if _JOINED in os.environ else 0


def check_learners(wanted: int) -> None:
    """Refuse a `--learners` that is not the number of torchrun's ranks."""
    if learners() not in (0, wanted):
        raise BadInputError(
            f"--learners is {wanted}, but torchrun started {learners()} processes "
            "(--nnodes × --nproc-per-node)"
        )
