"""Several learners on GPUs: NCCL carries the weights and gradients, and a death is named."""

import datetime
import os
import subprocess

import numpy as np
import pytest
import torch
from simulated_gpu import CARTPOLE
from simulated_gpu.nccl import PretendNccl
from torch import distributed

import glueq
from glueq.agent.backends.distributed import collectives
from glueq.common.errors import RoleFailedError

from support import ROOT, train_in_process

LEARNER = "glueq.agent.backends.distributed"
KILLED = "learner 1 is gone: its process was killed by signal 9"


@pytest.fixture
def learners(gpu, request, monkeypatch):
    """The processes that the agent starts. With the stand-ins, they have them too."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    processes, is_simulated = [], "pretend" in request.fixturenames

    class Noted(subprocess.Popen):
        def __init__(self, command, **options):
            if LEARNER in command:
                processes.append(self)
                if is_simulated:
                    command = [word.replace(LEARNER, "simulated_gpu.nccl") for word in command]
            super().__init__(command, **options)

    if is_simulated:
        monkeypatch.setattr(distributed, "ProcessGroupNCCL", PretendNccl, raising=False)
        monkeypatch.setattr(collectives, "_TO_ABORT", datetime.timedelta(seconds=0.1))
        monkeypatch.setenv("PYTHONPATH", f"{ROOT}/tests", prepend=os.pathsep)
    monkeypatch.setattr(subprocess, "Popen", Noted)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as torchrun sets it
    return processes


def kill_during_a_collective(learners, monkeypatch, is_time):
    start = collectives.NcclGroup.start

    def kill_and_start(*arguments):
        if is_time():
            learners[-1].kill()
            learners[-1].wait()
        return start(*arguments)

    monkeypatch.setattr(collectives.NcclGroup, "start", kill_and_start)


def test_a_learner_that_dies_in_the_first_collective_is_named(learners, monkeypatch):
    kill_during_a_collective(learners, monkeypatch, lambda: True)
    # Under torchrun, the agent cannot watch the processes.
    monkeypatch.setattr(
        "glueq.agent.backends.distributed.rendezvous.ChildRanks.deaths", lambda crew: {}
    )
    monkeypatch.setattr("glueq.agent.backends.distributed.lead._INQUIRY_SECONDS", 0)
    with pytest.raises(RoleFailedError, match="learner 1 is gone: it does not answer"):
        train_in_process(**CARTPOLE, learners=2)
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"


def test_two_gpus_learn_what_one_does_until_a_learner_dies_and_is_named(
    learners, monkeypatch, tmp_path
):
    first_file = tmp_path / "shared/network_file_1.pkl"
    kill_during_a_collective(learners, monkeypatch, first_file.exists)
    with pytest.raises(RoleFailedError, match=KILLED):
        train_in_process(**CARTPOLE | {"epochs": 2}, learners=2, run_dir="shared")
    shared, alone, unlearnt = (
        glueq.load_network(each).q_values(np.eye(4, dtype="f4") / 10)
        for each in (
            first_file,
            train_in_process(**CARTPOLE),
            train_in_process(**CARTPOLE, learning_rate=0),
        )
    )
    assert abs(shared - alone).max() < 0.01 * abs(alone - unlearnt).max()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
def test_real_nccl_takes_these_calls_on_one_cuda_gpu(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")
    minute, buffer = datetime.timedelta(minutes=1), torch.arange(4.0, device="cuda:0")
    group = collectives.NcclGroup(distributed.HashStore(), 0, 1, True, minute)
    for collective in ("broadcast", "reduce"):
        assert group.start(collective, buffer, 0).finishes_within(minute)
    group.close()
    assert buffer.tolist() == [0, 1, 2, 3]
