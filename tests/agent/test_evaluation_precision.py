"""A run that trains in bf16 evaluates the very policy that its network file plays."""

import numpy as np
import pytest

from glueq.agent.deploy.api import Policy
from glueq.agent.factory import make_built_in
from glueq.glue.messages import AgentCalls, AgentSetup, Call, Task
from glueq.glue.spaces import Box, Discrete

CONTINUOUS = Box((2,), "float32", (-1.0,), (1.0,))


@pytest.mark.parametrize(
    ("name", "actions"), [("dqn", Discrete(50)), ("ppo", CONTINUOUS), ("ddpg", CONTINUOUS)]
)
def test_evaluation_chooses_the_files_actions(name, actions):
    settings = {"network_type": "dense", "phi_length": 1, "precision": "bf16", "device": "cpu"}
    settings |= {"test_epsilon": 0.0, "target_tau": 0.1, "max_history": 9, "replay_start_size": 0}
    agent = make_built_in(name, {})
    agent.init(AgentSetup(settings, 0, Task("gymnasium", "", Box((4,), "float32"), actions), 1))
    agent.message("start_testing")
    policy = Policy(agent.network_file(), "cpu", 0.0, 0)
    for observation in np.random.default_rng(0).normal(size=(400, 4)).astype("f4"):
        calls = AgentCalls([0], [Call.START], {"": observation[None]}, [0.0], [False])
        np.testing.assert_array_equal(agent.step(calls).actions[""][0], policy.act(observation))
    agent.cleanup()
