"""A policy's state goes wherever the policy goes. A policy that counts its steps shows it."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import glueq
from glueq.agent.deploy import server
from glueq.agent.dqn.policy import StoredQPolicy
from glueq.agent.networks.preprocessing import Preprocessor
from glueq.agent.player import GreedyPolicy, NetworkPlayer
from glueq.glue.messages import END, START, STEP, Actions, AgentCalls
from glueq.glue.spaces import Box
from glueq.play.evaluation import playing
from glueq.play.watch import moments
from glueq.storage.architecture import Architecture, Branch
from glueq.storage.demonstrations import DemonstrationFile

from plugin_support import command
from serving_support import serving
from support import outcome, train_in_process, wait_until
from user_environments import QUICK

ACTIONS = 9
BLANK = np.zeros(1, np.float32)


class Counter:
    """Its action is the number of steps so far. It changes the arrays that it is given."""

    combinations = ACTIONS
    first_state = {"count": np.array(0), "sums": np.zeros((2, 1), np.float32)}

    def decide(self, stacks, states, legal, explorers, randoms):
        actions = Actions({"": states["count"] % ACTIONS})
        states["count"] += 1
        states["sums"] += stacks[""][-1][:, np.newaxis]
        self.latest = states
        return actions, states


class Recital(gymnasium.Env):
    """It shows nothing, and pays 1 for naming the step. So only a true count scores its length."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(ACTIONS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.length = 0, self.np_random.integers(4, ACTIONS)
        return BLANK, {}

    def step(self, action):
        reward, self.steps = float(action == self.steps), self.steps + 1
        return BLANK, reward, bool(self.steps == self.length), False, {}


RECITAL = QUICK | {"env": f"{__file__}:Recital", "steps_per_epoch": 30, "num_envs": 3}


@pytest.fixture
def counting(monkeypatch):
    for policy in GreedyPolicy, StoredQPolicy:
        monkeypatch.setattr(policy, "first_state", Counter.first_state)
        monkeypatch.setattr(policy, "decide", Counter.decide)


def new_player(policy):
    architecture = Architecture((Branch("", "vector", (1,)),), 1, (), ACTIONS)
    return NetworkPlayer(policy, Preprocessor(Box((1,), "float32"), architecture), 0)


def test_each_environment_has_its_own_state_through_any_order_of_calls():
    random, policy, counts, sums = np.random.default_rng(0), Counter(), {}, {}
    player = new_player(policy)
    for _ in range(300):
        env_ids = random.permutation(5)[: random.integers(1, 6)]
        calls = random.choice([START, STEP, END], len(env_ids), p=[0.1, 0.8, 0.1])
        seen, rows = random.integers(9, size=(len(env_ids), 1)).astype(np.float32), len(env_ids)
        batch = AgentCalls(env_ids, calls, {"": seen}, np.zeros(rows), np.zeros(rows, bool))
        chosen = player.play(batch, 0.5).actions
        for index, row in enumerate(batch.acting_rows()):
            if (env_id := env_ids[row]) not in counts or calls[row] == START:
                counts[env_id] = sums[env_id] = 0
            assert chosen[""][index] == counts[env_id] % ACTIONS
            counts[env_id] += 1
            sums[env_id] += seen[row, 0]
            assert policy.latest["sums"][index].tolist() == [[sums[env_id]]] * 2
            policy.latest["sums"][index] = np.nan  # as if it used its arrays again
        if random.random() < 0.1:
            player.forget(int(env_ids[0]))
            counts.pop(env_ids[0], None)
        if random.random() < 0.1:
            state, player = player.get_state(), new_player(policy)
            player.set_state(state)


class StopAt(glueq.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, progress, step):
        if progress.step == self.step:
            progress.stop()


def test_training_and_evaluation_count_on_after_a_resume_in_mid_episode(counting):
    settings = RECITAL | {"epochs": 2, "test_length": 30}
    stopped = train_in_process(**settings, callbacks=StopAt(6))
    run = train_in_process(resume=stopped)
    assert run.metric("score").values == run.metric("length").values != []
    assert outcome(run) == outcome(train_in_process(**settings))
    assert min(run.metric("score", "test").values) >= 4


def test_an_evaluation_that_a_signal_interrupts_counts_on(counting, interrupted):
    settings = RECITAL | {"epochs": 2, "test_length": 30}
    assert outcome(interrupted(7, **settings)) == outcome(train_in_process(**settings))


def test_eval_and_load_policy_count_each_episode_from_its_start(counting):
    run = train_in_process(**RECITAL)
    scored = json.loads(
        command("eval", run.path, f"--env={RECITAL['env']}", "--episodes=12", "--json").out
    )
    assert scored["scores"] == scored["lengths"] != []
    policy = glueq.load_policy(run)
    assert [policy.act(BLANK) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(ValueError, match="NaN"):
        policy.act([np.nan])
    assert policy.act(BLANK) == 3
    policy.reset()
    assert [policy.act(BLANK) for _ in range(2)] == [0, 1]


def test_watch_and_record_count_each_episode_from_its_start(counting):
    run, env = train_in_process(**RECITAL), RECITAL["env"]
    with playing(run.path, {"env": env}) as play:
        assert {moment.reward for moment in moments(play, 2) if moment.step} == {1}
    assert command("record", run.path, f"--env={env}", "--episodes=2", "--quiet").status == 0
    file = DemonstrationFile(Path("play.demo").read_bytes(), "play.demo")
    (block,) = file.blocks(file.header.task)
    assert set(block.rewards[block.calls != START].tolist()) == {1}


def test_interleaved_clients_keep_their_own_counts_through_a_reload(counting, monkeypatch):
    monkeypatch.setattr(server, "_LOOK_SECONDS", 0.01)
    best, random = train_in_process(**RECITAL).path / "network_best.pkl", np.random.default_rng(0)
    with serving(shutil.copy(best, "served.pkl")) as served:
        clients, counts = [glueq.PolicyClient(served.address) for _ in range(3)], [0] * 3

        def interleave():
            for number in random.integers(3, size=40):
                if random.random() < 0.1:
                    clients[number].reset()
                    counts[number] = 0
                assert clients[number].act(BLANK) == counts[number] % ACTIONS
                counts[number] += 1

        def reload(notice):
            shutil.copy(best, "served.pkl")
            wait_until(lambda: any(notice in each for each in served.notices))

        interleave()
        reload("now serving")
        interleave()
        larger = Counter.first_state | {"sums": np.zeros((3, 1), np.float32)}
        monkeypatch.setattr(StoredQPolicy, "first_state", larger)
        reload("differs in its policy state")
        interleave()
        for client in clients:
            client.close()
        wait_until(lambda: not served.histories())
