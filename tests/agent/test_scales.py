"""The scales of rewards and observations recover, and a head's range is never exceeded silently."""

import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from glueq.agent.scales.normalization import InputStatistics
from glueq.agent.scales.recent import RecentReturns
from glueq.storage.architecture import Architecture, Branch

from support import logged, outcome, read_csv, train_in_process


class Signs(gymnasium.Env):
    """Eight steps, each of which pays `prize` beside the `wage` for naming a number's sign.

    On its 50th step, an instance adds `spike` to the reward and the observation. From its
    step `shrink_step` on, observations are a thousandth as large.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def __init__(self, prize=1, wage=0, size=1, spike=0, shrink_step=0, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.prize, self.wage, self.size, self.spike = prize, wage, size, spike
        self.shrink_step, self.steps = shrink_step, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 8
        return self.show(), {}

    def step(self, action):
        self.left, self.steps = self.left - 1, self.steps + 1
        self.size /= 1000 if self.steps == self.shrink_step else 1
        spike = self.spike * (self.steps == 50)
        is_right = (np.sum(action) > 0) == (self.sign > 0)
        reward = self.wage + self.prize * float(is_right) + spike
        return self.show() + np.float32(spike), reward, self.left == 0, False, {}

    def show(self):
        self.sign = 1 if self.np_random.random() < 0.5 else -1
        return np.float32([self.sign * self.size])

    def get_state(self):
        return {"numbers": [self.left, self.steps, self.size, self.sign]}

    def set_state(self, state):
        self.left, self.steps, self.size, self.sign = state["numbers"]


SMALL = {"env": f"{__file__}:Signs", "epochs": 1, "test_length": 0, "device": "cpu", "threads": 1}
SMALL |= {"layer": ["16"], "num_envs": 8, "discount": 0.5, "learning_rate": 0.01}
AGENTS = {
    "dqn": {"update_frequency": 32, "batch_size": 64, "epsilon_decay": 1500, "average_steps": 0},
    "sarsa": {"epsilon_decay": 1500, "trace_decay": 0, "average_steps": 0},
    "ppo": {"rollout_steps": 256, "rollout_passes": 2},
    "ddpg": {"update_frequency": 8, "n_step": 1, "layer": ["64"], "learning_rate": 0.003},
}


def train(agent, steps, settings=None, **arguments):
    arguments["continuous"] = agent == "ddpg"
    env_arg = [f"{name}={value}" for name, value in arguments.items()]
    own = {"agent": agent, "steps_per_epoch": steps, "env_arg": env_arg}
    return train_in_process(**SMALL | AGENTS[agent] | own | (settings or {}))


def scales(run):
    stored = pickle.loads((run.path / "network_file_1.pkl").read_bytes())
    deviations = [x.item() for name, x in stored["weights"].items() if name.endswith("t.deviation")]
    return stored["reward_scale"], deviations[0]


def last_score(run):
    return np.mean([float(row["score"]) for row in read_csv(run.path / "learning.csv")[-30:]])


@pytest.mark.parametrize("agent", AGENTS)
def test_an_outlier_among_the_rewards_and_observations_leaves_the_task_learnable(agent):
    with logged() as messages:
        run = train(agent, 3000, spike=-1e6)
    assert all(0.5 < scale < 4 for scale in scales(run)) and last_score(run) > 7
    assert sum("a reward of size 1e+06" in each for each in messages) == 1


@pytest.mark.parametrize("agent", AGENTS)
def test_a_network_file_goes_on_where_rewards_and_observations_have_other_sizes(agent):
    first = train(agent, 1000, prize=0.001, size=1000)
    assert scales(first) == (pytest.approx(0.001, rel=0.5), pytest.approx(1000, rel=0.1))
    run = train(agent, 3000, {"nn_file": first.path}, prize=1, wage=1, size=1)
    assert scales(run) == (pytest.approx(3, rel=0.5), pytest.approx(1, rel=0.1))
    assert last_score(run) > 8 + 7


def test_a_network_file_keeps_scales_that_still_fit():
    first = train("ppo", 600)
    assert scales(train("ppo", 1600, {"nn_file": first.path}, prize=2, size=2)) == scales(first)


def test_observations_that_shrink_are_learnt_and_the_run_resumes_exactly():
    settings = {"epochs": 2, "replay_start_size": 5000, "max_history": 5000}
    whole = train("dqn", 3700, settings, shrink_step=100)
    assert last_score(whole) > 7
    halted = train("dqn", 3700, settings | {"epochs": 1}, shrink_step=100)
    assert outcome(train_in_process(resume=halted.path, epochs=2)) == outcome(whole)


def test_an_ordinary_run_is_the_same_with_and_without_recovery():
    runs = [train("ppo", 1600, {"recover_scales": each}) for each in (True, False)]
    assert scales(runs[0]) == scales(runs[1]) and last_score(runs[0]) == last_score(runs[1])


def paid(recent, scale, rewards):
    """Each reward is an episode of one environment."""
    for reward in rewards:
        recent.observe(0, reward, min(reward, recent.reward_limit))
        scale = recent.checked(scale)
    return scale


def test_a_large_reward_is_clipped_until_it_recurs_and_then_fits_the_scale():
    recent, block = RecentReturns(num_envs=1), [1.0] * 256
    jackpot = [1e4, *block[1:]] + block * 20
    assert (paid(recent, 1.0, block * 3 + jackpot * 2), recent.reward_limit) == (1, 10)
    assert (paid(recent, 1.0, jackpot), recent.reward_limit) == (500, 1e4)
    assert (paid(recent, 500.0, block * 400), recent.reward_limit) == (1, 10)


@pytest.mark.parametrize("factor", [1000, 0.1])
def test_the_reward_scale_follows_a_lasting_change(factor):
    recent = RecentReturns(num_envs=1)
    scale = paid(recent, 1.0, [1.0] * 256 * 30 + [factor] * 256 * 20)
    assert factor / 4 <= scale <= factor * 4 and recent.reward_limit >= factor


def statistics_after(branch, batches, is_watched=True):
    statistics, weights = InputStatistics(Architecture((branch,), 1, (), 2)), {}
    if is_watched:
        statistics.watch(8, None)
    for index, batch in enumerate(batches):
        weights |= statistics.observe({"": batch}, learning=index > 100)
    return weights["branch1_input.deviation"]


def test_blank_frames_do_not_darken_the_background():
    branch = Branch("", "picture", (4, 4), normalised=True)
    statistics = InputStatistics(Architecture((branch,), 1, (), 2), subtracts_background=True)
    frames = np.full((40, 4, 4), 87, np.uint8)
    frames[::2], frames[1, 0, 0] = 0, 236
    assert (statistics.observe({"": frames}, learning=False)["branch1_input.mean"] == 87).all()


def test_only_an_element_whose_variation_has_shrunk_gets_new_statistics():
    """The others go on as before, come to rest, and drift."""
    random, steps = np.random.default_rng(0), np.arange(3000)[:, None]
    frames = random.normal(size=(3000, 8, 4))
    frames[1000:, :, :3] *= [0.001, 1, 0]
    frames[:, :, 3] = steps.clip(max=2000) + frames[:, :, 3]
    branch = Branch("", "vector", (4,), normalised=True)
    watched, plain = (statistics_after(branch, frames, each) for each in (True, False))
    assert watched[0] == pytest.approx(0.001, rel=0.1) and plain[0] > 0.5
    assert watched[1:].tolist() == plain[1:].tolist()


@pytest.mark.parametrize("factor", [0.001, 1000])
def test_an_image_of_floats_recovers_after_learning_has_begun(factor):
    frames = np.random.default_rng(0).normal(size=(1000, 8, 5, 5)).astype(np.float32)
    frames[200:] *= factor
    branch = Branch("", "picture", (5, 5), normalised=True, dtype="float32")
    assert statistics_after(branch, frames) == pytest.approx(factor, rel=0.1)


@pytest.mark.parametrize("head", [{}, {"hl_gauss": 0, "value_min": -10, "value_max": 10}], ids=str)
@pytest.mark.parametrize(("prize", "warnings"), [(1, 0), (1000, 1)])
def test_targets_at_the_edge_of_a_heads_range_are_announced_once(head, prize, warnings):
    settings = {"rewards": "raw", "replay_start_size": 80, "update_frequency": 2, "batch_size": 8}
    with logged() as messages:
        train("dqn", 520, settings | head, prize=prize)
    assert sum("lie at an edge of the head's range" in each for each in messages) == warnings
