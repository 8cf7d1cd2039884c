"""Recorded play in training: the file, the mixed batches, and the guide."""

import contextlib
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import zstandard

import glueq
from glueq.agent.dqn.agent import QAgent
from glueq.agent.dqn.learner import QLearner
from glueq.agent.trees import tree_map
from glueq.common.errors import BadInputError
from glueq.glue.messages import AgentCalls, AgentSetup, Call, Task
from glueq.glue.spaces import FRAME_SPACE, Discrete
from glueq.storage.demonstrations import SIGNATURE, Block, DemonstrationFile, Header, pack

from support import ROOT, flags, outcome, read_csv, run_glueq, train_in_process

GRID = Task("gymnasium", "glueq/GridWorld-4x4-v0", Discrete(16), Discrete(4))
SHORT = {
    "env": GRID.name,
    "epochs": 2,
    "steps_per_epoch": 120,
    "test_length": 0,
    "replay_start_size": 40,
    "batch_size": 8,
    "update_frequency": 4,
}
# Down twice, right, down, right twice: the shortest way to the goal.
STATES, ACTIONS = [0, 1, 2, 6, 7, 11, 15], [2, 2, 1, 2, 1, 1, 0]


def episode(**changes):
    fields = {
        "calls": np.array([0, 1, 1, 1, 1, 1, 2]),
        "observations": {"": np.array(STATES)},
        "rewards": np.array([0, -0.1, -0.1, -0.1, -0.1, -0.1, 5]),
        "life_lost": np.zeros(7, bool),
        "actions": np.array(ACTIONS),
    }
    return Block(**fields | changes)


def content(*blocks, task=GRID, **header):
    return SIGNATURE + b"".join(map(pack, (Header(task=task, **header), *blocks)))


def raw_part(value, rows):
    frame = zstandard.compress(pickle.dumps(value))
    return struct.pack("<II", len(frame), rows) + frame


@pytest.fixture
def way():
    Path("way.demo").write_bytes(content(episode()))
    return Path("way.demo")


def agent_with(file, task=GRID, **settings):
    names = [name for name in ("demonstrations", "guide") if name in settings]
    files = {name: np.frombuffer(file, np.uint8) for name in names}
    settings = {"network_type": "dense", "phi_length": 1, "replay_start_size": 0} | settings
    agent = QAgent()
    report = agent.init(AgentSetup(settings | {"max_history": 99}, 0, task, 1, files=files))
    agent.cleanup()
    return agent, report


@pytest.mark.parametrize("updates", ["direct", "queued"])
def test_each_batch_has_the_scheduled_share_and_only_the_replay_gets_priorities(
    updates, monkeypatch
):
    batches, prepare = [], QLearner.prepare

    def spy(learner, batch):
        batches.append(tree_map(np.copy, batch))
        return prepare(learner, batch)

    monkeypatch.setattr(QLearner, "prepare", spy)
    agent, _ = agent_with(
        content(episode()),
        demonstrations="way.demo",
        demonstration_share="piecewise(2: 1, 10: 0)",
        **{"batch_size": 8, "update_frequency": 1, "updates_per_training": 2, "n_step": 2},
        **{"replay": "prioritised", "discount": 0.5, "updates": updates},
    )
    for step in range(13):  # the agent itself never leaves state 3
        agent.step(AgentCalls([0], [Call(step > 0)], {"": np.array([3])}, [step % 2], [False]))
        agent.learn_pending()

    expected = {  # by state: the action, two rewards (clipped), the discount and the state reached
        **{STATES[i]: (ACTIONS[i], -0.15, 0.25, STATES[i + 2]) for i in range(4)},
        **{7: (1, 0.4, 0, 15), 11: (1, 1, 0, 15)},
    }
    counts, seen = [], set()
    for batch in batches:
        states, following = batch.states[0].ravel(), batch.next_states[0].ravel()
        shown = states != 3
        counts.append(shown.sum())
        for row in np.flatnonzero(shown):
            found = [each[row] for each in (batch.actions, batch.rewards, batch.discounts)]
            assert [*found, following[row]] == pytest.approx(expected[states[row]])
            seen.add(states[row])
        if 0 < shown.sum() < 8:
            np.testing.assert_allclose(batch.weights[shown], batch.weights[~shown].mean(), 1e-6)
    assert counts == np.repeat([8, 8, 7, 6, 5, 4, 3, 2, 1, 0, 0, 0], 2).tolist()
    assert seen == expected.keys()


def test_the_demonstrated_reward_is_learnt_by_an_agent_that_never_finds_it(way):
    settings = SHORT | {"steps_per_epoch": 400, "frame_cap": 2, "rewards": "raw", "n_step": 1}
    settings |= {"learning_rate": 0.01, "average_steps": 0, "write": "nothing"}
    shown, alone = (
        glueq.load_network(train_in_process(**settings, **more)).q_values([11])[0, 1]
        for more in ({"demonstrations": way, "demonstration_share": 0.5}, {})
    )
    assert shown == pytest.approx(5, abs=0.5) and alone < 1


@pytest.mark.parametrize(
    "more",
    [
        {"demonstrations": "way.demo", "replay": "prioritised", "phi_length": 2},
        {"demonstrations": "way.demo", "replay": "prioritised", "updates": "queued"},
        {"guide": "way.demo", "guide_updates": 20, "atoms": 5, "noisy": 0.5},
        {
            "guide": "way.demo",
            "guide_updates": 20,
            "network_module": f"{ROOT}/tests/user_networks.py:Wide",
        },
    ],
    ids=["mixed", "mixed and queued", "guide", "guide with a module"],
)
def test_a_run_resumes_exactly_without_the_file(way, more, device):
    settings = SHORT | more | {"device": device}
    whole, halted = train_in_process(**settings), train_in_process(**settings | {"epochs": 1})
    way.unlink()
    assert outcome(train_in_process(resume=halted.path, epochs=2)) == outcome(whole)
    if "network_module" not in more:
        assert train_in_process(nn_file=whole.path, epochs=1).path.exists()


def test_a_fitted_guide_leads_an_agent_in_another_process_to_the_goal(way):
    settings = SHORT | {"guide": way, "guide_updates": 100, "demonstrations": way, "epsilon_min": 0}
    done = run_glueq("train", *flags(**settings | {"epsilon_decay": 10**9, "run_dir": "run"}))
    assert done.returncode == 0 and "demonstrated action in 100%" in done.stdout + done.stderr
    assert {row["length"] for row in read_csv("run/learning.csv")} == {"6"}


def npz(*arrays, **named):
    np.savez("guide.npz", *arrays, **named)
    return Path("guide.npz").read_bytes()


def chosen_actions(agent, observations, **info):
    rows = len(observations)
    calls = AgentCalls(
        [0] * rows, [Call.START] * rows, {"": observations}, [0] * rows, [False] * rows
    )
    calls.copies, calls.info = np.arange(rows), info
    return agent.step(calls).actions[""]


def test_the_guide_acts_between_the_least_epsilon_and_epsilon_and_obeys_masks():
    file = npz(np.zeros((16, 2)), np.array([0.0, 1.0]))
    settings = {"epsilon_start": 0.7, "epsilon_min": 0.2, "network_type": "linear"}
    agent, _ = agent_with(file, guide="guide.npz", guide_actions="[1, 3]", **settings)
    states = np.zeros(2000, int)
    shares = np.bincount(chosen_actions(agent, states)) / 2000
    np.testing.assert_allclose(shares, [0.3 + 0.05, 0.05, 0.05, 0.5 + 0.05], atol=0.03)
    for mask, expected in (([1, 1, 0, 0], [0.4, 0.6]), ([1, 0, 1, 0], [0.65, 0, 0.35])):
        actions = chosen_actions(agent, states, action_mask=np.tile(mask, (2000, 1)))
        np.testing.assert_allclose(np.bincount(actions) / 2000, expected, atol=0.03)


def test_an_npz_is_read_as_lasagne_laid_it_out():
    random = np.random.default_rng(0)
    shapes = (4, 1, 8, 8), (4,), (8, 4, 4, 4), (8,), (8 * 9 * 9, 32), (32,), (32, 4), (4,)
    arrays = [random.normal(0, 0.1 if len(s) > 1 else 1, s).astype("f4") for s in shapes]
    screens = random.integers(256, size=(32, 84, 84), dtype="u1") * (
        random.random((32, 84, 84)) < 0.01
    )
    x, tensors = torch.tensor(screens[:, None]).float(), list(map(torch.tensor, arrays))
    x = torch.conv2d(torch.conv2d(x, *tensors[:2], 4).relu(), *tensors[2:4], 2).relu().flatten(1)
    expected = ((x @ tensors[4] + tensors[5]).relu() @ tensors[6] + tensors[7]).argmax(1).tolist()

    task = Task("atari", "breakout", FRAME_SPACE, Discrete(4))
    settings = {"network_type": "fast", "normalise_observations": True, "precision": "fp32"}
    agent, _ = agent_with(npz(*arrays), task, guide="guide.npz", epsilon_min=0, **settings)
    assert chosen_actions(agent, screens).tolist() == expected and len(set(expected)) > 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"action,reward\n", "neither a file of demonstrations nor an .npz"),
        (lambda: npz(np.array([{}]), np.zeros(4)), "neither"),
        (lambda: npz(np.full((16, 4), np.nan), np.zeros(4)), "finite"),
        (lambda: npz(weights=np.zeros((16, 4))), "just the arrays arr_0"),
        (lambda: npz(np.zeros((16, 4))), "weights and biases in turn"),
        (lambda: npz(np.zeros((4, 16)), np.zeros(4)), r"need \(16, 16\)"),
        (lambda: npz(np.zeros((16, 3)), np.zeros(3)), "--guide-actions must list 3 actions"),
    ],
)
def test_a_faulty_guide_is_named(make, message):
    Path("guide").write_bytes(make())
    with pytest.raises(ValueError, match=message):
        train_in_process(**SHORT, guide="guide")
    assert not Path("results").exists()


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "not a file of demonstrations"),
        (content(), "holds no step"),
        (content(episode(), version=2), "version 2.*upgrade"),
        (content(episode(), frame_skip=4), "recorded with --frame-skip 4, not 1"),
        (
            content(task=Task("gymnasium", "x", Discrete(4), Discrete(4))),
            "one of 4, but .* one of 16",
        ),
        (content(episode(actions=np.full(7, 4))), "actions out of range"),
        (content(episode(observations={"": np.full(7, 16)})), "observations out of range"),
        (content(episode(rewards=np.full(7, np.nan))), "rewards out of range"),
        (content(episode(rewards=np.zeros(6))), "rewards of float64"),
        (content(episode(calls=np.ones(7, int))), "without a start"),
        (content() + raw_part(Trap(), 7), "runs nothing from a file"),
        (content() + raw_part({}, 10**7 + 1), "the limit is 10,000,000"),
        (content() + raw_part(bytes(2**26), 7), "limit of 64 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_is_named_and_nothing_in_it_runs(file, message):
    Path("bad.demo").write_bytes(file)
    with pytest.raises(ValueError, match=f"bad.demo.*{message}"):
        train_in_process(**SHORT, demonstrations="bad.demo")
    assert [path.name for path in Path().iterdir()] == ["bad.demo"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"demonstrations": "absent"}, "cannot read .*absent"),
        ({"demonstration_share": 0.5}, "--demonstration-share needs --demonstrations"),
        ({"guide": "way.demo", "guide_actions": "0,1"}, "--guide-actions is for an .npz"),
        ({"guide": "way.demo", "epsilon_schedule": 0.3}, "--guide and this --epsilon-schedule"),
        ({"demonstrations": "way.demo", "tightening": "blend"}, "--tightening blend and --demon"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(way, settings, message):
    with pytest.raises(ValueError, match=message):
        train_in_process(**SHORT, **settings)


def test_a_file_cut_short_gives_its_whole_blocks_with_a_notice():
    _, report = agent_with(content(episode(), episode())[:-3], demonstrations="way.demo")
    assert report.notices == ["way.demo is cut short; its first 6 steps are used"]


def test_a_flipped_bit_is_refused_or_changes_no_step():
    whole = content(episode(), episode())
    for bit in range(0, 8 * len(whole), 7):
        file = bytearray(whole)
        file[bit // 8] ^= 1 << bit % 8
        with contextlib.suppress(BadInputError):
            blocks = DemonstrationFile(bytes(file), "file").blocks(GRID)
            assert list(map(pack, blocks)) == [pack(episode())] * 2


@pytest.mark.parametrize("lost_bytes", [0, 3])
def test_two_files_joined_are_called_that(lost_bytes):
    first = content(episode(), episode())
    first = first[: len(first) - lost_bytes]
    with pytest.raises(BadInputError, match=f"joined, with the second at byte {len(first):,};"):
        DemonstrationFile(first + content(episode()), "both.demo")
