"""Secrets and paths stay in the run folder, and code or records that have changed are named."""

import json
import shutil
from pathlib import Path

import pytest

import glueq
from glueq.common.errors import BadInputError
from glueq.storage.network_file import read_network
from glueq.storage.sharing import shareable_arguments

from plugin_support import command, refusal
from support import train_in_process

SOURCE = """
import gymnasium, torch

class Paid(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, wage=1, word="", token=0, data=""):
        self.wage = wage * (word != "<withheld>")

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.wage + 0, True, False, {}

class Encoder(torch.nn.Linear):
    def __init__(self, shape, units, hub_token="", activation="relu"):
        super().__init__(2, units)
"""
SHORT = {"epochs": 1, "steps_per_epoch": 40, "test_episodes": 1, "env": "paid.py:Paid"}
DQN = SHORT | {"replay_start_size": 16, "max_history": 100}
SECRETS = ("hunter2", "90210555", "hf_abc")


@pytest.fixture(autouse=True)
def source():
    Path("paid.py").write_text(SOURCE)


def private_arguments(word="hunter2"):
    return {"wage": 3, "word": word, "token": 90210555, "data": Path("data").absolute()}


def assert_nothing_private_in(*paths):
    assert paths
    for path in paths:
        content = Path(path).read_bytes()
        assert [text for text in (*SECRETS, str(Path.cwd())) if text.encode() in content] == []


def mean_score(*words):
    ended = command("eval", *words, "--episodes=1", "--json")
    assert ended.status == 0, ended.err
    return json.loads(ended.out)["mean"]


def test_nothing_that_is_made_to_be_shared_holds_a_secret_or_a_path():
    parts = {"encoder": "paid.py:Encoder", "encoder_arg": {"units": 4, "hub_token": "hf_abc"}}
    run = train_in_process(**DQN, **parts, env_arg=private_arguments(), run_dir="a")
    train_in_process(**DQN, **parts, env_arg=private_arguments("hunter22"), run_dir="b")
    table = train_in_process(
        **SHORT, agent="tabular", env_arg=private_arguments(), evaluation_episodes=1
    )
    assert command("record", run.path, "--out=play.demo").status == 0
    found = glueq.report("a", "b", out="report.html", export="tables", video_seconds=0)
    Path("report.json").write_text(json.dumps(found))
    assert_nothing_private_in(
        *run.path.glob("*.pkl"),
        *table.path.glob("*.pkl"),
        *table.path.glob("*.yaml"),
        *Path("tables").iterdir(),
        *("play.demo", "report.html", "report.json"),
    )
    assert len(found["raw_scores"]) == 2  # the two words still make two arms
    assert "word='hunter2'" in run.settings["env_arg"]
    assert read_network(run).settings["encoder_arg"] == ["units=4", "hub_token='hf_abc'"]

    alone = shutil.copy(run.path / "network_best.pkl", "alone.pkl")
    assert glueq.load_network(alone, encoder="paid.py:Encoder").q_values([0]).shape == (1, 2)


def test_a_network_plays_with_its_arguments_in_its_folder_and_asks_for_them_elsewhere():
    run = train_in_process(**DQN, env_arg={"wage": 3, "word": "hunter2"})
    assert (
        mean_score(run.path)
        == mean_score(run.path / "network_file_1.pkl", "--env=paid.py:Paid")
        == 3
    )
    alone = shutil.copy(run.path / "network_best.pkl", "alone.pkl"), "--env=paid.py:Paid"
    assert "pass --env-arg word=VALUE" in refusal(command("eval", *alone))
    assert mean_score(*alone, "--env-arg=word=mine") == 3


def test_the_arguments_of_gymnasiums_own_environments_travel_with_the_file():
    run = train_in_process(**DQN | {"env": "FrozenLake-v1"}, env_arg="map_name=8x8")
    alone = shutil.copy(run.path / "network_best.pkl", "alone.pkl")
    assert read_network(alone).task.arguments == ("map_name=8x8",)


@pytest.mark.parametrize(
    ("argument", "is_kept", "is_kept_for_a_module"),
    [
        ("size=(3, 4.5)", True, True),
        ("num_keys=3", True, True),
        ("use_auth=false", True, True),
        ("mode=hard", False, True),
        ("servers={'main': [1, 'x']}", False, True),
        ("db=postgres://me:pw@host", False, False),
        ("weights=/home/me/w.pt", False, False),
        ("API_KEY=123", False, False),
        ("login={'password': 'x'}", False, False),
    ],
)
def test_which_values_are_withheld(argument, is_kept, is_kept_for_a_module):
    for keeps_text, expected in ((False, is_kept), (True, is_kept_for_a_module)):
        assert (shareable_arguments([argument], keeps_text) == [argument]) == expected


def test_changed_code_is_named_and_either_version_can_be_used():
    run = train_in_process(**DQN, run_dir="run")
    Path("paid.py").write_text(SOURCE.replace("self.wage + 0", "self.wage + 49"))
    for words in (["eval", "run"], ["watch", "run", "--out=a.gif"], ["train", "--nn-file", "run"]):
        assert "paid.py has changed since the run began" in refusal(command(*words))
    assert mean_score(run.path, "--accept-changed-code") == 50
    assert mean_score(run.path, "--use-kept-code") == 1
    resumed = train_in_process(resume="run", epochs=2, use_kept_code=True)
    assert [row["reward_per_epoch"] for row in resumed.results] == [1, 1]
    assert resumed.settings["env"] == f"{Path('paid.py').absolute()}:Paid"


def test_an_edit_of_the_kept_code_is_named():
    train_in_process(**DQN, run_dir="run")
    Path("paid.py").unlink()
    Path("run/code/env/paid.py").write_text(SOURCE.replace("+ 0", "+ 49"))
    with pytest.raises(BadInputError, match=r"run/code/env/paid\.py, the run's copy .* edited"):
        train_in_process(resume="run", epochs=2)
    assert "has been edited" in refusal(command("eval", "run"))


def test_an_edit_of_the_record_is_named_but_other_line_endings_are_none():
    train_in_process(**DQN, run_dir="run")
    record = Path("run/run.json")
    text = record.read_text()
    record.write_text(text.replace('"discount": 0.99', '"discount": 0.5'))
    with pytest.raises(BadInputError, match=r"run/run\.json has been edited"):
        train_in_process(resume="run", epochs=2)
    record.write_text(text, newline="\r\n")
    assert len(train_in_process(resume="run", epochs=2).results) == 2
