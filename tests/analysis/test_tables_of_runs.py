"""Tables that hold an arm's runs: users' own, and the published results."""

import statistics
from pathlib import Path

import pytest

import glueq
from glueq.experiment.evaluation import reference_scores
from glueq.reports.study import read_arms

from support import ROOT

PUBLISHED = ROOT / "benchmarks" / "results"
TABLE = """\
Environment;Seed;Epoch;Frames;Reward per epoch
pong;1;2;800;14,6
Pong ;2;1;400;0
boxing;1;2;800;12,1
pong;1;1;400;0
pong;2;2;800;-20,7
"""


def test_a_table_without_a_config_is_one_arm():
    Path("theirs").mkdir()
    Path("theirs/results.csv").write_text(TABLE)
    report = glueq.report("theirs")
    assert report["scores"] == {"theirs": {"boxing": [1], "pong": [1, 0]}}
    assert report["comparisons"][0]["frames"] == 800


@pytest.mark.parametrize(
    "text", [TABLE.replace("boxing", ""), TABLE.replace("Environment", "Game")], ids=range(2)
)
def test_runs_that_cannot_be_told_apart_are_refused(text):
    Path("theirs.csv").write_text(text)
    with pytest.raises(ValueError, match="each row needs an environment and seed"):
        glueq.report("theirs.csv")


def test_a_table_without_rows_has_no_scores():
    Path("theirs.csv").write_text(TABLE.splitlines(keepends=True)[0])
    assert glueq.report("theirs.csv")["warnings"] == [
        "These runs are left out, because they have no evaluation: theirs.csv."
    ]


def test_the_published_iqm_and_its_interval():
    report = glueq.report(PUBLISHED / "atari-100k", label="glueq")
    assert report["aggregates"]["glueq"]["iqm"] == pytest.approx([0.451, 0.369, 0.512], abs=5e-4)
    assert "SPR" in report["comparisons"][0]["beside_published"]["baselines"]


@pytest.mark.parametrize(("name", "ratio"), [("no-munchausen", 0.54), ("uniform-replay", 0.60)])
def test_the_published_ratios_of_the_ablation(name, ratio):
    control, arm = read_arms([PUBLISHED / "atari-100k", PUBLISHED / "ablation" / name])

    def gain(arm, game):
        scores = [run.scores[-1] for run in arm.runs_on(game)]
        return statistics.fmean(scores) - reference_scores(game)["random"]

    ratios = [gain(arm, run.environment) / gain(control, run.environment) for run in arm.runs]
    assert statistics.median(ratios) == pytest.approx(ratio, abs=0.005)


def test_each_run_of_a_table_has_its_own_training_episodes():
    (arm,) = read_arms([PUBLISHED / "atari-100k"])
    (run,) = (run for run in arm.runs_on("pong") if run.seed == 301)
    assert (len(run.learning["score"]), run.learning["score"][-1]) == (43, -15)
