"""glueq: fast deep Q-learning for Atari and your own environments, on RL-Glue's calls.

The names in `__all__` are the public API. Every submodule is private.
"""

from typing import TYPE_CHECKING

from glueq.api import load_module, load_network, load_policy, make_env, plot, report, train
from glueq.client import PolicyClient
from glueq.common.interfaces import Agent, Callback, Environment
from glueq.run import Run

if TYPE_CHECKING:
    from glueq.learner import Learner

__all__ = [
    "Agent",
    "Callback",
    "Environment",
    "Learner",
    "PolicyClient",
    "Run",
    "load_module",
    "load_network",
    "load_policy",
    "make_env",
    "plot",
    "report",
    "train",
]


def __getattr__(name: str) -> "type[Learner]":
    if name != "Learner":
        raise AttributeError(f"module 'glueq' has no attribute {name!r}")
    from glueq.learner import Learner  # only now, since it loads torch

    return Learner
