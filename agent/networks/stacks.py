"""The form that observations have between the environment and the network. It needs no torch."""

from typing import TypeAlias

import numpy as np

Stacks: TypeAlias = dict[str, np.ndarray]
"""For each leaf: history × batch × frame, oldest first. Each age is then one block of memory."""
