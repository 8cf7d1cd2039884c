"""Every agent keeps its tensors on the GPU, resumes there exactly, and plays from its file."""

import gc
import itertools
import json

import gymnasium
import numpy as np
import pytest
import torch
from simulated_gpu import CARTPOLE, CATCH, REPLAYING, SHORT, TAXI

import glueq
from glueq.agent.registry import AGENTS
from glueq.cli import main
from glueq.common.errors import RoleFailedError

from support import ROOT, flags, outcome, train_in_process

PPO = SHORT | {"agent": "ppo", "rollout_steps": 32, "rollout_passes": 1, "batch_size": 16}
CASES = {
    "dqn": CATCH | {"atoms": 11, "noisy": 0.5},
    "dqn, direct": TAXI | {"updates": "direct", "tightening": "blend", "action_input": True},
    "dqn, own loss and module": CARTPOLE
    | {"loss": f"{ROOT}/examples/munchausen.py:loss"}
    | {"network_module": f"{ROOT}/tests/user_networks.py:Wide"},
    "sarsa": SHORT | {"agent": "sarsa", "env": "CartPole-v1", "trace_decay": 0.8},
    "ppo, masked": PPO | {"env": "Taxi"},
    "ppo, continuous": PPO | {"env": "Pendulum-v1"},
    "ppo, images": PPO | {"env": "glueq/Catch-v0"},
    "ddpg": SHORT
    | {"agent": "ddpg", "env": "Pendulum-v1", "replay_start_size": 56, "batch_size": 8}
    | {"update_frequency": 8},
}
WITHOUT_TORCH = {"tabular": {"evaluation_episodes": 1}, "random": {}}


def test_no_agent_is_left_out():
    assert {each.get("agent", "dqn") for each in CASES.values()} == {*AGENTS} - {*WITHOUT_TORCH}


def device_of(run):
    return json.loads((run.path / "run.json").read_text())["agent"].get("device")


@pytest.mark.parametrize("case", CASES)
def test_an_agent_trains_resumes_exactly_and_plays(case, gpu, capsys):
    settings = CASES[case] | {"test_length": 1}
    whole, halted = (train_in_process(**settings | {"epochs": epochs}) for epochs in (2, 1))
    resumed = outcome(train_in_process(resume=halted.path, epochs=2))
    assert resumed == outcome(whole)
    assert resumed["network_file_1.pkl"] != resumed["network_file_2.pkl"]
    assert device_of(whole) == "cuda"
    assert main(["eval", str(whole.path), "--device=cuda", "--episodes=1", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["scores"]) == 1


@pytest.mark.parametrize("case", ["dqn", "ppo, continuous", "ddpg"])
def test_an_evaluation_beside_training_gives_what_one_that_is_awaited_does(case, gpu):
    class Timing(glueq.Callback):
        def on_evaluation_end(self, progress, result):
            late_steps.append(progress.step - result["step"])

    class Waiting(Timing):
        def on_epoch_end(self, progress, result):
            pass

    settings, late_steps = CASES[case] | {"test_length": 1, "test_frame_cap": 20, "epochs": 2}, []
    beside, awaited = (train_in_process(**settings, callbacks=each()) for each in (Timing, Waiting))
    assert outcome(beside) == outcome(awaited)
    assert [steps > 0 for steps in late_steps] == [True, False, False, False]
    assert device_of(beside) == "cuda"


@pytest.mark.parametrize("agent", WITHOUT_TORCH)
def test_an_agent_without_a_network_leaves_the_gpu_alone(agent, pretend):
    pretend.fault = "touched"
    run = train_in_process(**SHORT, **WITHOUT_TORCH[agent], agent=agent, env="FrozenLake-v1")
    assert device_of(run) != "cuda"


def test_demonstrations_and_a_guide_go_to_the_gpu(gpu):
    recording = flags(episodes=2, out="pole.demo", device="cuda")
    assert main(["record", str(train_in_process(**CARTPOLE).path), *recording]) == 0
    settings = CARTPOLE | {"demonstrations": "pole.demo", "guide": "pole.demo", "guide_updates": 3}
    settings |= {"demonstration_share": "linear(0.8, 0, 64)"}
    replayed, eager = (train_in_process(**settings, cuda_graphs=each) for each in (True, False))
    assert outcome(replayed) == outcome(eager)


@pytest.mark.parametrize("settings", [CATCH, CASES["ddpg"]], ids=["cql", "td3+bc"])
def test_offline_updates_are_replayed_as_graphs(settings, gpu):
    recording = flags(steps=40, out="play.demo", device="cuda")
    assert main(["record", str(train_in_process(**settings).path), *recording]) == 0
    settings = settings | {"offline": True, "demonstrations": "play.demo", "update_frequency": 1}
    settings |= {"steps_per_epoch": 10}
    replayed, eager = (train_in_process(**settings, cuda_graphs=each) for each in (True, False))
    assert outcome(replayed) == outcome(eager)
    assert device_of(replayed) == "cuda"


def test_a_checkpoint_moves_between_the_gpu_and_the_cpu(gpu, capsys):
    run = train_in_process(**CATCH)
    for epochs, device in ((2, "cpu"), (3, "cuda")):
        assert train_in_process(resume=run.path, epochs=epochs, device=device).path == run.path
        assert f" is now {device}, " in capsys.readouterr().err
    assert len(list(run.path.glob("network_file_*"))) == 3


def test_a_learner_in_a_users_loop_learns_as_on_the_cpu(gpu):
    spaces, q_values = (gymnasium.spaces.Box(-1, 1, (3,)), gymnasium.spaces.Discrete(2)), []
    states = np.random.default_rng(0).uniform(-1, 1, (9, 3)).astype("f4")
    for device in ("cpu", "cuda"):
        learner = glueq.Learner(*spaces, device=device, update_rule="sgd", learning_rate=0.1)
        for now, following in itertools.pairwise(states):
            learner.add(now, learner.act(now), 1.0, following, False)
            learner.train()
        q_values.append((learner.q_values(states), learner.last_q_values))
    for on_cpu, on_gpu in zip(*q_values, strict=True):
        np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-4)


def test_a_planted_cpu_tensor_in_the_network_is_caught(pretend, monkeypatch):
    real_eye = torch.eye
    monkeypatch.setattr(torch, "eye", lambda size, dtype, device: real_eye(size, dtype=dtype))
    with pytest.raises((RuntimeError, RoleFailedError), match=r"found cuda:0 and cpu"):
        train_in_process(**CARTPOLE, action_input=True)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.numpy(), "can't convert cuda:0"),
        (lambda x: x[1:] + torch.ones(2), "cuda:0 and cpu"),
        (lambda x: torch.cat([x, x.to("cuda:1")]), "cuda:0 and cuda:1"),
    ],
)
def test_the_pretend_gpu_refuses_what_a_real_one_does(mistake, message, pretend):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(3, device="cuda"))


@pytest.mark.parametrize("lacking", ["free_bytes", "largest_allocation_bytes"])
def test_frames_that_the_gpu_has_no_room_for_are_fed_from_the_host(lacking, pretend, capsys):
    settings = CATCH | {"max_history": 100_000}
    mirrored = train_in_process(**settings)
    assert "too large" not in capsys.readouterr().err
    setattr(pretend, lacking, 2**21)
    assert outcome(train_in_process(**settings)) == outcome(mirrored)
    assert "too large for the device" in capsys.readouterr().err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
def test_running_out_of_real_cuda_memory_for_frames_feeds_them_from_the_host(request, capsys):
    settings = REPLAYING | {"num_envs": 2, "max_history": 200_000, "test_frame_cap": 100}
    mirrored = train_in_process(**settings)  # 1.4 GB of Pong
    gc.collect()
    torch.cuda.empty_cache()
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    allowed_bytes = torch.cuda.memory_reserved() + 2**30
    torch.cuda.set_per_process_memory_fraction(allowed_bytes / torch.cuda.mem_get_info()[1])
    assert outcome(train_in_process(**settings)) == outcome(mirrored)
    assert capsys.readouterr().err.count("too large for the device") == 1
