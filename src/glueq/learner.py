"""`glueq.Learner`: the settings that it takes, and their defaults. Importing this loads torch."""

import warnings
from collections.abc import Mapping
from typing import Any

from glueq.agent.config import ComputeSettings, Transfer, user_parts_in
from glueq.agent.dqn.config import DqnSettings
from glueq.agent.dqn.own_loop import OwnLoopLearner
from glueq.agent.registry import AGENTS, AUTO, DEFAULT, has_image
from glueq.common import user_code
from glueq.common.errors import BadInputError
from glueq.common.settings import names_in
from glueq.config import inheritance
from glueq.config.options import fold_schedules, pick, read_settings
from glueq.config.resolve import resolve
from glueq.config.schema import RunConfig
from glueq.glue.gymnasium_spaces import from_gymnasium, unreadable_parts
from glueq.glue.messages import AgentDescription, AgentSetup, Task
from glueq.glue.spaces import describe
from glueq.storage.network_file import NetworkFile, read_network

# The user's loop decides these, so intervals count calls of `train`.
_FIXED = {
    "agent": DEFAULT,
    "phi_length": 1,
    "replay_start_size": 0,
    "update_frequency": 1,
    "updates": "direct",
}
_TAKEN = {
    *names_in(DqnSettings, ComputeSettings),
    *("seed", "nn_file"),
} - {
    *_FIXED,
    *("update_episodes", "updates_per_training", "average_steps", "death_ends_episode"),
    *names_in(Transfer),
    *("demonstrations", "demonstration_share", "guide", "guide_actions", "guide_updates"),
    *("addon", "addon_arg"),
    *("exploration_streak", "act_with_average", "latest_share"),
    *("threads", "learners", "cuda_graphs"),
}
_DEFAULTS = {
    "update_rule": "adam",
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-8,
    "batch_accumulator": "mean",
    "freeze_interval": 100,
    "rewards": "raw",
    "recover_scales": True,
    "max_history": 100_000,
    "epsilon_min": 0.05,
    "epsilon_decay": 10_000,
    "test_epsilon": 0.0,
}


class Learner(OwnLoopLearner):
    """Q-learning in a loop that you step: `act`, `add` and `train`.

    It takes Gymnasium's spaces, and the agent's settings as keywords. An observation is a whole
    state: to stack frames, wrap the environment. Bad input raises ValueError.

    The defaults are plain DQN: the `dense` network (`fast` for images), one-step returns, raw
    rewards, the Huber loss, Adam at 0.001 on the mean of batches of 32, γ 0.99, a uniform replay
    buffer of 100,000, and ε from 1 to 0.05 over 10,000 steps. The target network is copied before
    the first update, and every `freeze_interval` (100) calls of `train` after it.

    `nn_file=path` goes on from that file's weights and step, with an empty replay buffer. The
    buffer stores each observation once, so an episode takes one more of `max_history`'s places than
    it has steps. `replay()` and `last_batch` can be passed back to `train`; their images are as the
    network reads them. Torch's threads are left as you set them.
    """

    def __init__(self, observation_space: Any, action_space: Any, **settings: Any) -> None:
        task = Task(
            "gymnasium",
            f"{user_code.EXTERNAL}YourEnvironment",
            from_gymnasium(observation_space, "observation"),
            from_gymnasium(action_space, "action"),
            left_out=unreadable_parts(observation_space),
        )
        if task.left_out:
            warnings.warn(task.left_out_notice(), stacklevel=2)
        code = user_parts_in(settings)
        names = {n: user_code.external(x) for n, x in code.items() if not isinstance(x, str)}
        given = fold_schedules(read_settings(settings | names, "glueq.Learner()"))
        for name in given.keys() - _TAKEN:
            raise BadInputError(f"{name} is a setting of glueq.train(), but not of a Learner")
        code = {name: given[name] if isinstance(x, str) else x for name, x in code.items()}
        code = user_parts_in(code)
        stored = _starting_network(given["nn_file"]) if given.get("nn_file") else None
        config = _resolve(given, task, stored)
        taken = pick(config.to_settings(), sorted({*_TAKEN, *_FIXED}))
        network = stored.to_state() if stored else None
        super().__init__(AgentSetup(taken, config.run.seed, task, 1, network), code)


def _starting_network(path: str) -> NetworkFile:
    stored = read_network(path)
    if stored.agent != DEFAULT or stored.architecture.history_frames > 1:
        raise BadInputError(f"a Learner needs a Q-network that stacks no frames, unlike {path}")
    return stored


def _resolve(given: Mapping[str, Any], task: Task, stored: NetworkFile | None) -> RunConfig:
    if need := AGENTS[DEFAULT].unmet_need(task):
        raise BadInputError(f"a Learner needs {need}, not {describe(task.actions)}")
    inherited = {}
    if stored is not None:  # its shape, but not its recipe, whose intervals count other things
        inherited = pick(inheritance.inherited_settings(stored, {**given, "preset": AUTO}), _TAKEN)
    defaults = _DEFAULTS | {"network_type": "fast" if has_image(task) else "dense"}
    return resolve(
        {**given, **_FIXED}, inherited, task, AgentDescription(DEFAULT), defaults=defaults
    )
