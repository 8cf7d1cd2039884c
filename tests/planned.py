"""Q-networks and their first weights, planned from flat settings as a new run plans them."""

import numpy as np

from glueq.agent.dqn.config import DqnSettings
from glueq.agent.dqn.sizing import plan
from glueq.agent.networks.initialization import initial_weights
from glueq.glue.messages import Task
from glueq.glue.spaces import Discrete


def q_network(observations, actions, **settings):
    """The architecture, and its weights with seed 0."""
    config = DqnSettings.take_from(settings)
    architecture = plan(Task("gymnasium", "", observations, Discrete(actions)), config)
    random = np.random.default_rng(0)
    return architecture, initial_weights(architecture, config.network, random, config.network.noisy)
