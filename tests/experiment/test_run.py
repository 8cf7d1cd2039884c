"""What `glueq.Run` gives of a run's episodes."""

from pathlib import Path

import gymnasium
import pytest

import glueq

from support import ROOT, read_csv, train_in_process


class Errand(gymnasium.Env):
    """Four steps, of which only the last reports success. Step N costs N."""

    observation_space = gymnasium.spaces.Discrete(5)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        is_over = self.steps == 4
        return self.steps, 0.5, is_over, False, {"is_success": is_over, "cost": self.steps}


ERRANDS = {
    "env": Errand,
    "agent": f"{ROOT}/tests/toys.py:Dice",
    "epochs": 1,
    "steps_per_epoch": 12,
    "num_envs": 1,
    "test_episodes": 2,
}


@pytest.mark.parametrize("phase", ["train", "test"])
def test_an_episodes_last_value_mean_and_sum_can_all_be_had(phase):
    run = train_in_process(**ERRANDS)
    names = ["info/is_success", "info_mean/is_success", "info/cost", "info_sum/cost"]
    assert [set(run.metric(name, phase).values) for name in names] == [{1}, {0.25}, {4}, {10}]


@pytest.mark.parametrize("write", ["all", "nothing"])
def test_the_episodes_as_a_data_frame(write):
    run = train_in_process(**ERRANDS, write=write)
    episodes = run.to_pandas()
    assert episodes[["step", "score", "length"]].to_dict("list") == {
        "step": [4, 8, 12],
        "score": [2, 2, 2],
        "length": [4, 4, 4],
    }
    assert episodes["step"].dtype.kind == "i"
    if run.path:
        assert list(episodes) == list(read_csv(run.path / "learning.csv")[0])


def test_a_run_of_deep_q_rl_has_results_and_episodes_but_no_steps():
    Path("results.csv").write_text("epoch,reward_per_episode,mean_q\n1,2.5,nan\n2,3,\n")
    Path("learning.csv").write_text("mean_loss,epsilon\n0.5,0.9\n")
    run = glueq.Run(".")
    assert [str(row["mean_q"]) for row in run.results] == ["nan", "None"]
    assert run.to_pandas().to_dict("list") == {"mean_loss": [0.5], "epsilon": [0.9]}
    with pytest.raises(ValueError, match="counts no steps"):
        run.metrics()
