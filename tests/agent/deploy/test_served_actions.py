"""A client gets the actions that eval and `load_policy` choose, whoever else is served."""

import concurrent.futures
import itertools
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import glueq
from glueq.common.frames import resize
from glueq.play.evaluation import playing

from serving_support import KINDS, MODULE, RawClient, environment_of, old_file, serving, trained
from user_environments import Walk


def play(policy, env, seed, steps=25, masks=True):
    actions, ended = [], True
    for step in range(steps):
        if ended:
            policy.reset()
            observation, info = env.reset(seed=seed + step)
        actions.append(policy.act(observation, info.get("action_mask") if masks else None))
        observation, _, *endings, info = env.step(actions[-1])
        ended = any(endings)
    return actions


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_file_is_served_as_load_policy_plays_it(kind):
    run, module = trained(kind), MODULE if kind == "module" else ""
    own = glueq.load_policy(run, test_epsilon=0.3, seed=4, network_module=module)
    with serving(run, test_epsilon=0.3, seed=4) as server, glueq.PolicyClient(server.address) as it:
        served = play(it, environment_of(kind), 0)
    expected = play(own, environment_of(kind), 0)
    assert len(set(map(repr, served))) > 1
    assert repr(served) == repr(expected)  # the same types too


def eval_games(network, copies, rounds, **flags):
    """For each copy, what eval's agent was shown and what it chose."""
    games = {copy: [] for copy in range(copies)}
    with playing(Path(network), flags | {"device": "cpu"}, copies) as evaluation:
        agent_step = evaluation.glue.agent.step

        def noting(batch):
            choices = agent_step(batch)
            for action, row in zip(choices.actions.get("", ()), batch.acting_rows(), strict=True):
                mask = (
                    batch.info["action_mask"][row].copy() if "action_mask" in batch.info else None
                )
                shown = batch.observations[""][row].copy(), mask
                games[batch.copies[row]].append((not batch.calls[row], shown, action))
            return choices

        evaluation.glue.agent.step = noting
        list(itertools.islice(evaluation.vector_steps(1000), rounds))
    return games


@pytest.mark.parametrize("network", ["pong", "masked", "masked ppo"])
def test_clients_at_once_get_the_actions_of_evals_copies(network):
    network = network if network == "pong" else trained(network)
    games = eval_games(network, 3, 80, seed=7, test_epsilon=0.2)

    def replay(copy):
        with glueq.PolicyClient(server.address, copy=copy) as client:
            for starts, shown, _ in games[copy]:
                if starts:
                    client.reset()
                yield client.act(*shown)

    with (
        serving(network, seed=7, test_epsilon=0.2) as server,
        concurrent.futures.ThreadPoolExecutor(6) as pool,
    ):
        served = list(pool.map(list, map(replay, [*games, *games])))
    expected = [[action for *_, action in game] for game in games.values()]
    assert served == expected * 2
    assert min(map(len, expected)) > 60
    assert expected[0] != expected[1]


def test_waiting_requests_share_one_forward_pass():
    with serving(trained("stacked")) as server:
        player, sizes = server.server.policy._player, []
        clients = [RawClient(server.address) for _ in range(8)]
        own_play = player.play

        def play_while_the_others_ask(batch, epsilon):
            sizes.append(len(batch.copies))
            if len(sizes) == 1:
                for client in clients[1:]:
                    client.send("act", {"observation": [1, 2]})
                time.sleep(0.3)
            return own_play(batch, epsilon)

        player.play = play_while_the_others_ask
        clients[0].send("act", {"observation": [1, 2]})
        for client in clients:
            with client:
                assert client.receive()[0] == "act"
    assert sizes == [1, 7]


def test_it_is_greedy_and_takes_screens_as_gymnasium_gives_them():
    env = gymnasium.make("ale_py:ALE/Pong-v5")
    with serving("pong") as server, glueq.PolicyClient(server.address) as client:
        assert play(client, env, 0, 60) == play(glueq.load_policy("pong"), env, 0, 60)
        own, random = glueq.load_policy("pong"), np.random.default_rng(0)
        client.reset()
        for shape in [(250, 160, 3), (210, 160), (84, 84)] * 5:
            screen = random.integers(256, size=shape, dtype=np.uint8)
            assert client.act(screen) == own.act(screen)
        for screen in (np.zeros((0, 5), np.uint8), np.zeros((10**6, 1), np.uint8), [1.5]):
            with pytest.raises(ValueError, match="screen"):
                client.act(screen)


def test_a_whole_screen_is_shrunk_beside_the_ram_too():
    policy, random = glueq.load_policy(old_file("old.pkl")), np.random.default_rng(0)
    screens = random.integers(256, size=(20, 210, 160), dtype=np.uint8)
    ram = random.integers(256, size=128)
    whole = [policy.act({"screen": screen, "ram": ram}) for screen in screens]
    policy.reset()
    small = [policy.act({"screen": resize(each, "scale"), "ram": ram}) for each in screens]
    assert whole == small


def test_deep_q_rls_file_is_served_with_its_guess_named():
    random = np.random.default_rng(0)
    observations = [
        {"screen": random.integers(256, size=(84, 84)), "ram": random.integers(256, size=128)}
        for _ in range(20)
    ]
    own = glueq.load_policy(old_file("old.pkl"))
    with serving("old.pkl") as server, glueq.PolicyClient(server.address) as client:
        assert list(map(client.act, observations)) == list(map(own.act, observations))
    assert "assuming --resize-method" in server.notices[0]


def test_a_refused_observation_or_mask_changes_nothing():
    run = trained("stacked")
    own = glueq.load_policy(run, test_epsilon=0.5)
    faults = [
        (([1, 2, 3],), "shape"),
        (([1, float("nan")],), "NaN"),
        (("text",), "cannot send"),
        ((object(),), "cannot send"),
        ((None,), "its space says"),
        (([1, 2], [0, 0, 0]), "allows no action"),
        (([1, 2], [1, 0]), "2 flags"),
        (([1, 2], {"a": 1}), "mask"),
        ((np.zeros(2**21),), "limit of 8 MiB"),
        (([0.5] * 300_000,), "as arrays"),
    ]
    with serving(run, test_epsilon=0.5) as server, glueq.PolicyClient(server.address) as client:
        for number, (arguments, cause) in enumerate(faults * 2):
            with pytest.raises(ValueError, match=cause):
                client.act(*arguments)
            observation = Walk().reset(seed=number)[0] * 50
            assert client.act(observation) == own.act(observation)


def test_an_atari_screen_may_come_as_nested_lists():
    random = np.random.default_rng(0)
    with serving("pong") as server, glueq.PolicyClient(server.address) as client:
        for shape, low in (((210, 160, 3), 0), ((250, 160, 3), 128), ((84, 84), 0)):
            screen = random.integers(low, 256, shape, np.uint8)
            client.reset()
            action = client.act(screen)
            client.reset()
            assert client.act(screen.tolist()) == action
        with pytest.raises(ValueError, match="whole numbers from 0 to 255"):
            client.act([[256] * 160] * 210)
