"""An agent is one folder and one registry entry, and no other source asks which agent it has."""

import ast
import pickle
from pathlib import Path

import numpy as np
import pytest

import glueq
from glueq.agent.registry import AGENTS
from glueq.storage.network_file import read_network

ROOT = Path(__file__).parents[2]
FOLDERS = {entry.implementation.partition(".")[0] for entry in AGENTS.values()}

MAY_KNOW_EVERY_AGENT = {"agent/registry.py", "src/glueq/storage/migrations.py"}
EXCEPTIONS = {
    # The end of a tabular run needs the experiment and the plots, which no agent may import.
    "src/glueq/launch/policy_export.py": {"tabular"},
    # These serve only DQN.
    "agent/replay/demonstrations.py": {"dqn"},
    "src/glueq/learner.py": {"dqn"},
}


def agents_known_to(source):
    """The folders of the agents that it imports, or with whose names it compares something."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if parts[:2] == ["glueq", "agent"]:
                    yield from FOLDERS.intersection(parts[2:3])
        for operand in compared_in(node):
            name = ast.unparse(operand).strip("'")
            name = "dqn" if name in ("DEFAULT", "registry.DEFAULT") else name
            if name in AGENTS and (isinstance(operand, ast.Constant) or name == "dqn"):
                yield AGENTS[name].implementation.partition(".")[0]


def compared_in(node):
    if isinstance(node, ast.Compare):
        for side in node.left, *node.comparators:
            yield from getattr(side, "elts", [side])
    elif isinstance(node, ast.MatchValue):
        yield node.value
    elif isinstance(node, ast.Subscript) and ast.unparse(node.value).endswith("AGENTS"):
        yield node.slice


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("from glueq.agent.ppo.config import PPO", ["ppo"]),
        ("def late():\n from glueq.agent import ddpg, player", ["ddpg"]),
        ("import glueq.agent.tabular.config, random", ["tabular"]),
        ("name in ('sarsa', 'other') or 'random' != name", ["dqn", "random"]),
        ("family == registry.DEFAULT and rank == Rank.DEFAULT", ["dqn"]),
        ("match name:\n case 'ppo': AGENTS['ddpg']", ["ddpg", "ppo"]),
        ("print('ppo', scores['random'], random is None)", []),
    ],
)
def test_the_search_finds_each_way_of_asking(source, found):
    assert sorted(agents_known_to(source)) == found


def test_no_source_outside_an_agents_folder_asks_for_it():
    paths = [
        p
        for top in ("agent", "environment", "experiment", "src")
        for p in (ROOT / top).rglob("*.py")
    ]
    sources = {path.resolve().relative_to(ROOT.resolve()).as_posix(): path for path in paths}
    assert sources.keys() >= MAY_KNOW_EVERY_AGENT
    allowed = EXCEPTIONS | {f"agent/{folder}/": {folder} for folder in FOLDERS}
    asked = {
        (name, agent)
        for name in sources.keys() - MAY_KNOW_EVERY_AGENT
        for agent in agents_known_to(sources[name].read_bytes())
        if not any(name.startswith(place) and agent in own for place, own in allowed.items())
    }
    assert not asked


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"agent": "other"}, "unknown agent 'other'"),
        ({"agent": "sarsa"}, "unknown agent 'sarsa'"),
        ({"agent": "ppo"}, "holds a q_network, but PPO plays a stochastic_actor"),
        ({"model": "deterministic_actor"}, "damaged"),
        ({"model": "table"}, "damaged"),
        ({"model": np.zeros(2)}, "damaged"),
    ],
)
def test_a_file_whose_agent_does_not_play_its_model_is_refused(change, message):
    state = read_network(ROOT / "tests/data/formats/network_v1.pkl").to_state()
    Path("network.pkl").write_bytes(pickle.dumps(state | change))
    for opener in glueq.load_policy, glueq.load_network, glueq.load_module:
        with pytest.raises(ValueError, match=message):
            opener("network.pkl")
    with pytest.raises(ValueError, match=message):
        glueq.train(nn_file="network.pkl", write="nothing")
