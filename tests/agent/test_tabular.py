import json
import math
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import yaml
from other_tasks import Vetoes
from PIL import Image

import glueq
from glueq.agent.tabular.agent import Rates, TableLearner, Totals
from glueq.agent.tabular.controller import Controller
from glueq.analysis.plots.returns import forward_average
from glueq.cli import main
from glueq.common.stopping import StopRequest
from glueq.glue.messages import AgentCalls, Call
from glueq.glue.spaces import Discrete
from glueq.storage.demonstrations import DemonstrationFile

from support import ROOT, train_in_process

exact_return = runpy.run_path(ROOT / "benchmarks" / "tabular_scores.py")["exact_return"]
TIGER = {"agent": "tabular", "env": "glueq/Tiger-v0", "softmax_beta": 0.05, "test_length": 0}


def call(kind, observation, reward=0.0):
    return AgentCalls([0], [kind], {"": np.array([observation])}, [reward], [False])


def test_the_exact_evaluation_by_hand():
    listens, opens_at_once = np.zeros((2, 1, 2, 3))
    listens[..., 2] = 1
    opens_at_once[0, [0, 1], [1, 0]] = 1
    assert exact_return("Tiger", listens) == pytest.approx(-20)
    assert exact_return("Tiger", opens_at_once) == pytest.approx(0.85 * 10 - 0.15 * 100)


def test_the_memory_is_blank_at_first_and_then_holds_the_last_observations():
    controller = Controller(np.zeros((16, 3, 2)), Discrete(3, first=10), Discrete(2), 0)
    rows = [(Call.START, 12), (Call.STEP, 10), (Call.STEP, 11), (Call.STEP, 12), (Call.START, 11)]
    places = [divmod(controller.observe(call(*row))[0][0], 3) for row in rows]
    assert places == [(0, 2), (3, 0), (3 * 4 + 1, 1), (1 * 4 + 2, 2), (0, 1)]


def test_updates_by_hand():
    table = np.array([[[0.0], [8.0]]])
    controller = Controller(table, Discrete(2), Discrete(1), 0)
    learner = TableLearner(controller, Rates(1.0, 0.5, math.log(2), 0.5), Totals())
    values = []
    for ending in (Call.TRUNCATED, Call.END):
        learner.step(call(Call.START, 0))
        learner.step(call(ending, 1, reward=2.0))
        values.append(table[0, 0, 0])
    assert values == [2 + 0.5 * 8, 6 + 0.5 * (2 - 6)]
    assert learner.epsilon == 0.25


def test_ties_are_broken_at_random():
    controller = Controller(np.array([[[1.0, 0, 1]]]), Discrete(1), Discrete(3), 0)
    assert {controller.play(call(Call.START, 0), 0).actions[""].item() for _ in range(30)} == {0, 2}


def test_the_moving_average_looks_forward():
    assert forward_average([1, 3, 8, 0], 2).tolist() == [2, 5.5, 4]


def test_tiger_with_the_defaults_reaches_the_known_scores_and_exports_them():
    run = train_in_process(**TIGER, evaluation_episodes=3000)
    assert run.statistics["episodes"] == 5250
    exported = pickle.loads((run.path / "Tiger-v0_k-1.pkl").read_bytes())
    summary = yaml.safe_load((run.path / "Tiger-v0_k-1.yaml").read_text())
    final, baseline = (exported.pop(f"{key}_policy") for key in ("final", "baseline"))
    assert exported == summary
    assert exact_return("Tiger", final) == pytest.approx(3.092, abs=5e-4)
    assert -4.73 <= exact_return("Tiger", baseline) <= -1.42
    for key, policy in (("final", final), ("baseline", baseline)):
        margin = 3 * summary[f"{key}_standard_error"]
        assert abs(summary[f"{key}_performance"] - exact_return("Tiger", policy)) < margin
    assert Image.open(run.path / "Tiger-v0_k-1.png").width > 500
    assert (run.path / "Tiger-v0_k-1.pdf").read_bytes().startswith(b"%PDF")

    policy = glueq.load_policy(run)
    assert [policy.act(hint) for hint in (0, 1, 1)] == [2, 2, 0]
    policy.reset()
    assert policy.act(1) == 2
    assert glueq.load_network(run).q_values([[0, 0], [0, 1], [1, 1]]).argmax(1).tolist() == [
        1,
        2,
        0,
    ]


def test_a_run_that_is_stopped_while_scoring_scores_the_same_on_resuming(monkeypatch):
    short = TIGER | {"epochs": 1, "episodes_per_epoch": 50, "evaluation_episodes": 40}
    monkeypatch.setattr("glueq.analysis.plots.returns.plot_policy_returns", lambda *_: None)
    train_in_process(**short, run_dir="whole")

    def stop_once_trained(self):
        if Path("broken/network_best.pkl").exists():
            self.request("TERM")
            usual(self)

    usual = StopRequest.raise_if_requested
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(StopRequest, "raise_if_requested", stop_once_trained)
        train_in_process(**short, run_dir="broken")
    assert not list(Path("broken").glob("*.yaml"))
    train_in_process(resume="broken")
    whole, broken = (Path(run, "Tiger-v0_k-1.yaml").read_text() for run in ("whole", "broken"))
    assert whole == broken


def test_the_behaviour_policy_is_played_by_load_policy_eval_record_and_tests(monkeypatch, capsys):
    monkeypatch.setattr("glueq.analysis.plots.returns.plot_policy_returns", lambda *_: None)
    short = TIGER | {"epochs": 1, "episodes_per_epoch": 300, "evaluation_episodes": 1}
    run = train_in_process(**short, memory_length=0)
    table = pickle.loads((run.path / "Tiger-v0_k-0.pkl").read_bytes())["baseline_policy"][0]

    def assert_drawn_from(probabilities, actions):
        shares = np.bincount(actions, minlength=3) / len(actions)
        assert shares == pytest.approx(probabilities, abs=2 / math.sqrt(len(actions)))

    for options, expected in (
        ({"test_policy": "behaviour"}, table[0]),
        ({"softmax_beta": 0}, [1 / 3] * 3),
        ({}, np.eye(3)[table[0].argmax()]),
    ):
        policy = glueq.load_policy(run, **options)
        assert_drawn_from(expected, [policy.act(0) for _ in range(1000)])
    assert 0.4 < table[0].max() < 0.9

    record = ["record", str(run.path), "--test-policy=behavior", "--steps=2000", "--quiet"]
    assert main(record) == 0
    file = DemonstrationFile(Path("play.demo").read_bytes(), "play.demo")
    blocks = file.blocks(file.header.task)
    chosen = [b.actions[(b.observations[""] == 0) & (b.calls <= Call.STEP)] for b in blocks]
    assert_drawn_from(table[0], np.concatenate(chosen))

    capsys.readouterr()
    assert main(["eval", str(run.path), "--softmax-beta=0", "--episodes=200", "--json"]) == 0
    scored = json.loads(capsys.readouterr().out)
    assert (scored["softmax_beta"], np.mean(scored["lengths"])) == (0, pytest.approx(1.5, abs=0.2))
    uniform = {"test_policy": "behaviour", "softmax_beta": 0, "test_length": 300}
    tested = train_in_process(**short | uniform, write="nothing")
    assert tested.results[0]["num_episodes"] == pytest.approx(200, rel=0.25)

    assert main(["eval", "pong", "--test-policy=behaviour"]) == 2
    assert "is for PPO and the tabular agent" in capsys.readouterr().err
    with pytest.raises(ValueError, match="but --test-policy is final"):
        glueq.load_policy(run, test_policy="final", softmax_beta=1)


def test_it_keeps_to_the_mask():
    run = train_in_process(
        agent="tabular",
        env=Vetoes,
        epochs=1,
        episodes_per_epoch=100,
        test_length=20,
        write="nothing",
    )
    assert run.results[0]["reward_per_epoch"] == 1
