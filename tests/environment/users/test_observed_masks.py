"""A part of the observation named `action_mask` binds wherever the network is played."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import glueq

from plugin_support import command, evaluate
from serving_support import serving
from support import train_in_process
from user_environments import QUICK


class Gates(gymnasium.Env):
    """Just one value of each element is open, and any other raises."""

    def __init__(self, counts=(3,)):
        self.counts = counts
        self.action_space = spaces.MultiDiscrete(counts) if counts[1:] else spaces.Discrete(3)
        mask = spaces.Box(0, 1, (sum(counts),), np.int8)
        self.observation_space = spaces.Dict(action_mask=mask, observation=spaces.Discrete(2))

    def show(self):
        self.open = self.np_random.integers(self.counts)
        flags = [np.arange(n) == value for n, value in zip(self.counts, self.open, strict=True)]
        return {"action_mask": np.concatenate(flags).astype(np.int8), "observation": 0}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def step(self, action):
        assert np.array_equal(np.ravel(action), self.open), "a forbidden action"
        self.time += 1
        return self.show(), 1.0, self.time == 6, False, {}


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({"replay_start_size": 20, "phi_length": 2}, (3,)),
        ({"agent": "ppo", "rollout_steps": 8}, (2, 3)),
    ],
    ids=["dqn", "ppo"],
)
def test_it_is_obeyed_in_training_by_policies_by_the_server_and_by_onnx(settings, counts):
    schedule = {name: QUICK[name] for name in ("epochs", "steps_per_epoch", "num_envs", "threads")}
    run = train_in_process(
        env=f"{__file__}:Gates", env_arg={"counts": counts}, test_length=5, **schedule | settings
    )
    assert evaluate(run.path, "--test-epsilon=0.5")["mean"] == 6
    assert command("export", run.path, "--out=policy.onnx").status == 0
    import onnxruntime  # only now that the export has turned its telemetry off

    session, module = onnxruntime.InferenceSession("policy.onnx"), glueq.load_module(run)
    env, before = Gates(counts), Gates(counts).reset(seed=99)[0]
    with serving(run.path) as server, glueq.PolicyClient(server.address) as client:
        policies = glueq.load_policy(run), glueq.load_policy(run, test_epsilon=1), client
        for seed in range(12):
            now = env.reset(seed=seed)[0]
            actions = [policy.act(now) for policy in policies]
            is_stacked = "phi_length" in settings
            batch = {k: np.array([[before[k], now[k]] if is_stacked else now[k]]) for k in now}
            first = session.run(None, {f"observation/{k}": x for k, x in batch.items()})[0][0]
            if is_stacked:
                actions += [first.argmax(), module(batch).argmax()]
            else:
                actions += [first, module(batch)["action"][0]]
            assert [np.ravel(each).tolist() for each in actions] == [env.open.tolist()] * 5


def test_a_learner_obeys_it_and_gives_forbidden_actions_no_value():
    env = Gates()
    learner = glueq.Learner(env.observation_space, env.action_space)
    now, allowed = env.reset(seed=0)[0], []
    for _ in range(6):
        action = learner.act(now)
        values = learner.q_values({name: np.array([part]) for name, part in now.items()})
        assert np.flatnonzero(np.isfinite(values)).tolist() == [action] == env.open.tolist()
        following, reward, is_over, *_ = env.step(action)
        learner.add(now, action, reward, following, is_over)
        now = following
        allowed.append(now["action_mask"].astype(bool).tolist())
    assert learner.replay()["next_action_masks"].tolist()[:5] == allowed[:5]
