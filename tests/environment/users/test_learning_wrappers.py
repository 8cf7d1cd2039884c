"""What a wrapper learns in training is shared, saved with the network, and frozen in play."""

import functools
import pickle
import runpy
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from awkward_environments import (
    Centred,
    Offset,
    RealOffset,
    SavedCentred,
    stacked_after_normalising,
)
from gymnasium.wrappers import FlattenObservation, NormalizeObservation, NormalizeReward

import glueq
from glueq.storage import user_state

from plugin_support import ONE_COPY, command, evaluate, refusal, train
from serving_support import serving
from support import ROOT, logged, outcome, read_csv, train_in_process
from user_environments import QUICK, Smoothed, Walk
from user_environments import spec as walk_spec

NORMALISE = "gymnasium.wrappers:NormalizeObservation"
TESTED = {"test_length": 1, "test_episodes": 4, "test_envs": 4, "seed": 3}
SARSA = {"discount": 0.0, "average_steps": 0, "learning_rate": 0.003, "steps_per_epoch": 100}
SCHEDULE = {name: QUICK[name] for name in ("epochs", "steps_per_epoch", "num_envs", "threads")}


def spec(name):
    return f"{ROOT}/tests/awkward_environments.py:{name}"


def stored_state(run):
    return pickle.loads((run / "network_best.pkl").read_bytes())["wrapper_state"]


class Spy(Offset):
    """Notes each episode's seed and the actions taken in it."""

    def __init__(self, episodes, like=Offset):
        self.episodes, self.action_space = episodes, like.action_space

    def reset(self, *, seed=None, options=None):
        self.actions = self.episodes.setdefault(seed, [])
        return super().reset(seed=seed)

    def step(self, action):
        self.actions.append(action)
        return super().step(action)


class Stopping(glueq.Callback):
    """In the middle of the first epoch, and of an episode."""

    def on_step(self, progress, step):
        if progress.step >= 23:
            progress.stop()


def played(policy, env, seed):
    """The actions and observations of one episode."""
    policy.reset()
    observations, actions = [env.reset(seed=seed)[0]], []
    for _ in range(7):
        actions.append(policy.act(observations[-1]))
        observations.append(env.step(actions[-1])[0])
    return actions, observations[:-1]


def test_the_statistics_are_those_of_every_training_observation_and_no_other():
    seen = []

    class Noting(Offset):
        def show(self):
            seen.append(super().show())
            return seen[-1]

    run = train(Noting, wrapper=NormalizeObservation, num_envs=3, copy_groups=2, **TESTED)
    count, mean, variance = stored_state(run)["moments"]["NormalizeObservation/obs_rms"]
    trained = np.array(seen[: -4 * 8], float)
    assert count == pytest.approx(len(trained), abs=1e-3)
    # Gymnasium begins with a ten-thousandth of a sample, of mean 0 and variance 1.
    np.testing.assert_allclose(mean, trained.sum(axis=0) / count, 1e-7)
    squares = ((trained - mean) ** 2).sum(axis=0) + 1e-4 * (1 + mean**2)
    np.testing.assert_allclose(variance, squares / count, 1e-6)


@pytest.mark.parametrize("agent", ["dqn", "sarsa", "ppo", "ddpg"])
@pytest.mark.parametrize("wrappers", [[], [NormalizeObservation]], ids=["bare", "normalised"])
def test_every_way_to_play_takes_the_actions_of_the_runs_own_evaluation(agent, wrappers):
    kind, episodes = RealOffset if agent == "ddpg" else Offset, {}
    replaying = {"replay_start_size": 20, "update_frequency": 1}
    own = {"ppo": {"rollout_steps": 16, "test_policy": "final"}, "sarsa": SARSA}.get(
        agent, replaying
    )
    own |= {"atoms": 0} if agent == "dqn" else {}  # whose young network varies its action
    env = functools.partial(Spy, episodes, kind)
    run = train_in_process(
        env=env, agent=agent, wrapper=wrappers, test_epsilon=0, **SCHEDULE | TESTED | own
    )
    evaluated = list(episodes.items())[-4:]
    assert len({str(each) for _, actions in evaluated for each in actions}) > 1

    with serving(run.path) as server, glueq.PolicyClient(server.address) as client:
        wrapped = NormalizeObservation(kind()) if wrappers else kind()
        ways = [(glueq.load_policy(run), kind()), (client, kind())]
        for policy, bare in [*ways, (glueq.load_policy(run, env=wrapped), wrapped)]:
            for seed, actions in evaluated:
                np.testing.assert_allclose(played(policy, bare, seed)[0], actions, atol=1e-5)

    if wrappers and agent in ("dqn", "ddpg"):  # one of each kind of graph
        assert command("export", run.path, "--out=policy.onnx").status == 0
        import onnxruntime  # only now that the export has turned its telemetry off

        session = onnxruntime.InferenceSession("policy.onnx")
        for seed, actions in evaluated:
            observations = np.array(played(ways[0][0], kind(), seed)[1])
            (outputs,) = session.run(None, {"observation": observations})
            found = outputs if agent == "ddpg" else outputs.argmax(axis=1)
            np.testing.assert_allclose(found, actions, atol=1e-4)
            of_module = glueq.load_module(run)(observations).detach()
            np.testing.assert_allclose(of_module, outputs, atol=1e-4)
            if agent == "dqn":
                q_values = glueq.load_network(run).q_values(observations)
                np.testing.assert_allclose(q_values, outputs, atol=1e-4)


LEARNING = {"steps_per_epoch": 600, "batch_size": 32, "n_step": 1, "discount": 0.0}
LEARNING |= {"update_frequency": 4, "average_steps": 0, "normalise_observations": False}


@pytest.mark.parametrize(
    "wrapper", [NORMALISE, spec("SavedCentred")], ids=["Gymnasium's", "a user's"]
)
def test_eval_and_a_policy_score_as_the_run_did(wrapper):
    run = train(spec("Offset"), wrapper=[wrapper], **LEARNING | TESTED)
    assert float(read_csv(run / "results.csv")[-1]["reward_per_epoch"]) == 7
    assert evaluate(run, episodes=20)["mean"] == 7
    named = f"--env={spec('Offset')}", f"--wrapper={wrapper}"
    assert evaluate(run / "network_best.pkl", *named)["mean"] == 7

    env = (NormalizeObservation if wrapper == NORMALISE else SavedCentred)(Offset())
    policy = glueq.load_policy(run, env=env)
    first = played(policy, env, 0)
    assert first[0] == [int(each[0] > 0) for each in first[1]]
    played(policy, env, 1)
    np.testing.assert_equal(played(policy, env, 0), first)  # it has learnt nothing since


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (spec("Offset"), {"wrapper": [NORMALISE], "num_envs": 3, "copy_groups": 2}),
        (spec("Offset"), {"wrapper": [spec("SavedCentred")]}),
        (spec("stacked_after_normalising"), {}),
        (walk_spec("SavedWalk"), {"wrapper": [NORMALISE], "single_instance": True, **ONE_COPY}),
    ],
    ids=["groups", "a user's", "built in", "one instance"],
)
def test_a_resumed_run_ends_as_an_unbroken_one(env, settings):
    settings = {"test_length": 10, "steps_per_epoch": 40} | settings
    run = train(env, callbacks=Stopping(), **settings)
    assert command("train", "--resume", run, "--epochs=2", "--quiet") == (
        0,
        "",
        "",
    )
    unbroken = train(env, epochs=2, **settings)
    assert outcome(run) == outcome(unbroken)
    np.testing.assert_equal(stored_state(run)["moments"], stored_state(unbroken)["moments"])


class Shifted(gymnasium.Wrapper):
    """It learns only in `step`, and in a tensor."""

    def __init__(self, env):
        super().__init__(env)
        self.learnt = {"mean": torch.zeros(2)}

    def step(self, action):
        observation, *rest = self.env.step(action)
        self.learnt["mean"] += 0.1 * (torch.tensor(observation) - self.learnt["mean"])
        return torch.tensor(observation) - self.learnt["mean"], *rest


class Fading(gymnasium.RewardWrapper):
    steps = 0

    def reward(self, reward):
        self.steps += 1
        return reward / self.steps


@pytest.mark.parametrize(
    ("wrapper", "kept", "unsaved"),
    [(Centred, "count, mean", True), (Shifted, "learnt", True), (Fading, "steps", False)],
)
def test_what_a_wrapper_learns_without_get_state_is_announced_and_replayed(wrapper, kept, unsaved):
    code = {"env": Offset, "wrapper": wrapper}
    with logged() as messages:
        run = train(test_length=5, **code)
    (notice,) = [each for each in messages if "wrapper" in each]
    assert f"{wrapper.__name__} seems to keep {kept} from one episode to the next" in notice
    assert "Each parallel environment has its own" in notice
    if unsaved:
        with pytest.warns(UserWarning, match=f"what {wrapper.__name__} learnt in training"):
            glueq.load_policy(run, env=wrapper(Offset()))
    glueq.train(resume=run, epochs=2, quiet=True, **code)
    assert outcome(run) == outcome(train(test_length=5, epochs=2, **code))


class SavedSmoothed(Smoothed):
    def get_state(self):
        return self.average

    def set_state(self, state):
        self.average = state


@pytest.mark.parametrize("wrapper", [Smoothed, SavedSmoothed])
def test_state_that_lasts_one_episode_is_not_learning(wrapper):
    with logged() as messages:
        run = train(Walk, wrapper=[NormalizeReward, wrapper], test_length=5)
    assert not [each for each in messages if "wrapper" in each]
    assert glueq.load_policy(run, waive_wrappers=True).act([0, 0]) in range(3)


def test_merge_states_gives_all_environments_one_state():
    made = []

    class Widest(gymnasium.ObservationWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.widest = 0.0
            made.append(self)

        def observation(self, observation):
            self.widest = max(self.widest, float(abs(observation[0])))
            return observation / self.widest

        def get_state(self):
            return self.widest

        def set_state(self, state):
            self.widest = state

    class Merged(Widest):
        def merge_states(self, states):
            self.widest = max(self.widest, *states)

    class Outlier(Walk):
        """Only the third instance ever sees a large value."""

        def observe(self):
            is_third = len(made) > 2 and made[2].env is self
            return np.float32([99, 0]) if is_third else super().observe()

    settings = {"num_envs": 4, "copy_groups": 2, "steps_per_epoch": 80}
    with logged() as messages:
        train(Outlier, wrapper=Widest, **settings)
    assert [each.widest == 99 for each in made[:4]] == [False, False, True, False]
    assert any("to share it, add merge_states(states)" in each for each in messages)

    made.clear()
    with logged() as messages:
        train(Outlier, wrapper=Merged, **settings)
    assert [each.widest for each in made[:4]] == [99] * 4
    assert not [each for each in messages if "wrapper" in each]

    run = train(Walk, wrapper=Merged, callbacks=Stopping(), **settings)
    glueq.train(resume=run, env=Walk, wrapper=Merged, epochs=2, quiet=True)
    assert outcome(run) == outcome(train(Walk, wrapper=Merged, epochs=2, **settings))


def test_several_processes_give_the_same_run():
    settings = {"wrapper": [NORMALISE], "num_envs": 4, "copy_groups": 2, **TESTED}
    apart = train(spec("Offset"), transport="zeromq", env_processes=2, **settings)
    assert outcome(apart) == outcome(train(spec("Offset"), **settings))


def test_a_run_from_a_network_file_goes_on_from_its_statistics():
    first = train(spec("Offset"), wrapper=[NORMALISE])
    second = train(spec("Offset"), wrapper=[NORMALISE], nn_file=first / "network_best.pkl")
    counts = [next(iter(stored_state(run)["moments"].values()))[0, 0] for run in (first, second)]
    assert counts[1] == pytest.approx(2 * counts[0], rel=1e-4)


def test_what_cannot_apply_the_state_refuses_and_says_why():
    for run in (train(Offset, wrapper=SavedCentred), train(stacked_after_normalising)):
        with pytest.raises(ValueError, match=r"needs what \w+ learnt.*env="):
            glueq.load_policy(run, waive_wrappers=True)
        with pytest.raises(ValueError, match="which env lacks"):
            glueq.load_policy(run, env=Offset())
        for arguments in (("serve", run), ("export", run, "--out=never.onnx")):
            assert "learnt in training" in refusal(command(*arguments, "--waive-wrappers"))


def test_observations_are_never_normalised_twice():
    for run, advice in [
        (train(Offset, wrapper=NormalizeObservation), "wrapper, and pass unnormalised=True in"),
        (train(Offset, wrapper=[FlattenObservation, NormalizeObservation]), "but with Flatten"),
    ]:
        with pytest.raises(ValueError, match=advice):
            glueq.load_policy(run, waive_wrappers=True)
    built_in = train(lambda: NormalizeObservation(Offset()))
    for load in (glueq.load_policy, glueq.load_network, glueq.load_module):
        with pytest.raises(ValueError, match="without that wrapper"):
            load(built_in)
    wrapped = NormalizeObservation(Offset())
    expected = played(glueq.load_policy(built_in, env=wrapped), wrapped, 0)[0]
    assert played(glueq.load_policy(built_in, unnormalised=True), Offset(), 0)[0] == expected


def test_wrappers_that_learn_nothing_about_observations_need_only_a_waiver():
    class Counting(gymnasium.ObservationWrapper):
        calls = 0

        def observation(self, observation):
            self.calls += 1
            return observation + np.random.normal(size=2)

    run = train(Walk, wrapper=[Counting, NormalizeReward])
    with pytest.warns(UserWarning, match="lacks what Counting learnt"):
        assert glueq.load_policy(run, waive_wrappers=True).act([0, 0]) in range(3)


def test_attributes_that_the_last_release_saved_are_played_and_go_on():
    """The numbers are those of adce6e4, which made the run and resumed a copy of it."""

    def learnt(network):
        state = pickle.loads(Path("run", network).read_bytes())["wrapper_state"]
        _, seen = user_state.unpack(state["attributes"]["Scaled"])[("seen",)]
        return seen["count"], seen["total"], *state["moments"]["NormalizeReward/return_rms"]

    shutil.unpack_archive(ROOT / "tests/data/learning_wrapper.tar.xz", filter="data")
    run = train_in_process(resume="run", epochs=2)
    expected = 50, 2525.887897491455, 100.0001, 1.88324956, 0.92778687
    assert learnt("network_file_2.pkl") == pytest.approx(expected)
    assert [row["reward_per_epoch"] for row in run.results] == pytest.approx([3.868977, 3.633657])

    code = runpy.run_path("run/code/env/scaled.py")
    env = code["Scaled"](code["Drifting"]())
    glueq.load_policy("run/network_file_1.pkl", env=env)
    assert env.seen == {"count": 25, "total": pytest.approx(1260.8567352294922)}
