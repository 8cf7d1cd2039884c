"""How much of a GPU the mirror of the replay's frames takes. Sweeps use it too, without torch."""

from collections.abc import Mapping

from glueq.agent.replay.stores import Field

_MOST_OF_FREE_MEMORY = 0.6  # the rest is for the networks, their graphs and other programs


def free_bytes_needed(fields: Mapping[str, Field], slots: int) -> int:
    """The free memory below which the frames are not mirrored."""
    return int(slots * sum(field.raw_bytes for field in fields.values()) / _MOST_OF_FREE_MEMORY)
