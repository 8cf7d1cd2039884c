"""glueq: fast deep Q-learning for Atari and your own environments, on RL-Glue's calls.

The names in `__all__` are the public API. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from glueq.api import load_module, load_network, load_policy, make_env, plot, report, train
from glueq.client import PolicyClient
from glueq.common.interfaces import Agent, Callback, Environment
from glueq.run import Run

if TYPE_CHECKING:
    from glueq.agent.views import builtin_loss
    from glueq.learner import Learner

__all__ = [
    "Agent",
    "Callback",
    "Environment",
    "Learner",
    "PolicyClient",
    "Run",
    "builtin_loss",
    "load_module",
    "load_network",
    "load_policy",
    "make_env",
    "plot",
    "report",
    "train",
]

_LOADING_TORCH = {"Learner": "glueq.learner", "builtin_loss": "glueq.agent.views"}


def __getattr__(name: str) -> Any:
    if name not in _LOADING_TORCH:
        raise AttributeError(f"module 'glueq' has no attribute {name!r}")
    return getattr(importlib.import_module(_LOADING_TORCH[name]), name)
