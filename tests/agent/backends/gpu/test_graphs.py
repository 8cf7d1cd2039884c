"""Updates and acting replayed as CUDA graphs give the bits that running their Python gives."""

import gc
import itertools
import subprocess
import sys

import pytest
import torch
from simulated_gpu import CARTPOLE, CATCH, TAXI
from simulated_gpu.streams import POOL_SIZE

import glueq
from glueq.agent.backends.cuda_graph import CudaGraph
from glueq.agent.config import UPDATE_RULES
from glueq.agent.dqn import losses
from glueq.common.errors import RoleFailedError

from support import TINY_ATARI, outcome, train_in_process

FALLING_RATE = {"learning_rate_schedule": "linear(0.01, 0.001, 64)"}
CASES = {
    **{rule: CARTPOLE | FALLING_RATE | {"update_rule": rule} for rule in UPDATE_RULES},
    "momentum, penalties and clipping": CARTPOLE
    | {"update_rule": "sgd", "momentum": 0.9, "l1": 0.01, "l2": 0.1, "dueling": False}
    | {"clip_gradient_norm": 0.1, "clip_gradient_value": 0.01},
    "squared loss, soft target, action input": TAXI
    | {"clip_delta": 0, "batch_accumulator": "sum", "action_input": True}
    | {"target_tau": 0.1, "freeze_interval": -1, "average_steps": 20},
    "several updates a step, no target": CARTPOLE
    | {"update_frequency": 2, "freeze_interval": -1}
    | {"learning_rate_schedule": "exponential(0.01, 0.001, 20)", "test_length": 8},
    "rainbow on images": CATCH
    | {"atoms": 11, "noisy": 0.5, "double_q": True, "replay": "prioritised"}
    | {"importance_schedule": "linear(0.4, 1, 64)"},
    "impala": CATCH | {"network_type": "impala"},
    "bf16 on images": CATCH
    | {"precision": "bf16", "learning_rate_schedule": "piecewise(0: 0.01, 50: 0.001)"},
    "tightening penalty": TAXI | {"tightening": "penalty"},
    "tightening blend": CATCH
    | {"tightening": "blend", "tightening_earlier": True, "tightening_late": True}
    | {"tightening_weight": "linear(0.9, 0.2, 50)"},
    "dropout": CARTPOLE | {"network_type": "ram_dropout"},
}


def with_and_without_graphs(settings):
    return [outcome(train_in_process(**settings, cuda_graphs=each)) for each in (True, False)]


@pytest.mark.parametrize("case", CASES)
def test_graphs_change_no_bit_of_a_run(case, replays, capsys):
    replayed, eager = with_and_without_graphs(CASES[case])
    assert "cannot be a CUDA graph" not in capsys.readouterr().err
    assert sum(replays.count(graph) > 3 for graph in set(replays)) >= 2  # updates and acting
    assert replayed == eager


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
@pytest.mark.parametrize("preset", ["fast", "nature", "rainbow"])
def test_cuda_graphs_change_no_bit_of_an_atari_run(preset, capsys):
    settings = TINY_ATARI | {"preset": preset, "device": "cuda", "steps_per_epoch": 128}
    replayed, eager = with_and_without_graphs(settings)
    assert "cannot be a CUDA graph" not in capsys.readouterr().err
    assert replayed == eager


def test_planted_python_state_in_the_update_is_caught(pretend, monkeypatch):
    real_loss, outcomes = losses.categorical_loss, []
    for cuda_graphs in (True, False):
        calls = itertools.count(1)
        monkeypatch.setattr(
            losses, "categorical_loss", lambda *a, n=calls, **k: real_loss(*a, **k) / next(n)
        )
        outcomes.append(outcome(train_in_process(**CARTPOLE, cuda_graphs=cuda_graphs)))
    assert outcomes[0]["network_file_1.pkl"] != outcomes[1]["network_file_1.pkl"]


def plant_a_wait(monkeypatch, when_refused=lambda: None):
    """The loss reads a number from the GPU, which no capture allows."""
    real_loss = losses.categorical_loss

    def loss(logits, *arguments, **keywords):
        try:
            float(logits.detach().sum())
        except RuntimeError:
            when_refused()
            raise
        return real_loss(logits, *arguments, **keywords)

    monkeypatch.setattr(losses, "categorical_loss", loss)


def test_after_a_failed_capture_the_run_says_so_and_goes_on(pretend, monkeypatch, capsys):
    plant_a_wait(monkeypatch)
    main = torch.cuda.current_stream()
    fallen_back, eager = with_and_without_graphs(CARTPOLE)
    assert fallen_back == eager
    assert torch.cuda.current_stream() == main
    assert [line for line in capsys.readouterr().err.splitlines() if "CUDA" in line] == [
        "glueq: the update cannot be a CUDA graph, and goes on more slowly without: "
        "CUDA error: operation not permitted when stream is capturing"
    ]


def test_a_failed_capture_that_breaks_the_gpu_ends_the_run(pretend, monkeypatch):
    plant_a_wait(monkeypatch, lambda: setattr(pretend, "fault", "unknown error"))
    with pytest.raises(RoleFailedError, match=r"no longer works .*unknown.* --cuda-graphs false$"):
        train_in_process(**CARTPOLE)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
@pytest.mark.parametrize("branches", [1, 4])
def test_real_cuda_goes_on_after_a_failed_capture(branches):
    """In a process of its own, since torch does not undo all of a failed capture."""
    program = (
        "import torch; from glueq.agent.backends.cuda_graph import CudaGraph\n"
        "count = torch.zeros((), device='cuda:0')\n"
        "def work(): return count.copy_(count.abs() + count.clone() + 1 - count.item())\n"
        f"graph = CudaGraph(work, 'counting', count.device, {branches})\n"
        "print([int(graph()) for _ in range(6)])"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "[1, 2, 3, 4, 5, 6]\n", result.stderr
    assert "counting cannot be a CUDA graph" in result.stderr


def test_a_second_run_on_another_gpu_learns_too(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    first, second = (
        outcome(train_in_process(**CARTPOLE | {"device": f"cuda:{n}"})) for n in (0, 1)
    )
    assert first == second
    assert torch.cuda.current_device() == 0


def doubling(device="cuda:0", branches=1):
    """A graph that has been captured. It multiplies matrices, and so uses cuBLAS's workspace."""
    matrix, twice = torch.eye(64, device=device), 2 * torch.eye(64, device=device)
    graph = CudaGraph(lambda: matrix.copy_(matrix @ twice), "doubling", matrix.device, branches)
    assert [graph()[0, 0].item() for _ in range(5)] == [2, 4, 8, 16, 32]
    return graph


def test_a_graph_outlives_more_others_than_torch_has_streams(replays):
    kept = doubling()
    for _ in range(POOL_SIZE + 1):
        doubling()
    torch.cuda.empty_cache()
    replays.clear()
    assert kept()[0, 0].item() == 64
    assert len(replays) == 1


@pytest.mark.parametrize("branches", [1, 4])
def test_a_graph_outlives_the_clearing_of_every_cublas_workspace(replays, branches):
    doubling(branches=branches)  # its side streams keep their workspaces
    kept = doubling(branches=branches)
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile's "reduce-overhead" does
    torch.cuda.empty_cache()
    replays.clear()
    assert kept()[0, 0].item() == 64
    assert len(replays) == 1


def test_a_graph_of_the_users_outlives_a_capture(gpu):
    matrix, twice = torch.eye(64, device="cuda"), 2 * torch.eye(64, device="cuda")
    own, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        matrix.copy_(matrix @ twice)
    with torch.cuda.graph(own, stream=stream):
        matrix.copy_(matrix @ twice)
    doubling(branches=4)
    own.replay()
    assert matrix[0, 0].item() == 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
def test_a_run_is_unchanged_by_a_callback_that_compiles_with_cuda_graphs():
    class Compiling(glueq.Callback):
        def on_epoch_end(self, progress, result):
            square = torch.compile(lambda x: x @ x, mode="reduce-overhead")
            for _ in range(3):
                square(torch.eye(64, device="cuda"))
            torch.cuda.empty_cache()

    settings = CARTPOLE | {"epochs": 2}
    disturbed = train_in_process(**settings, callbacks=Compiling())
    assert outcome(disturbed) == outcome(train_in_process(**settings))


def test_a_graph_is_captured_on_its_own_gpu_whichever_is_current(pretend):
    doubling("cuda:0"), doubling("cuda:1")
    assert [stream.gpu for stream in pretend.streams.captured_on] == [0, 1]


def test_warm_up_and_capture_share_a_stream_and_no_garbage_is_collected_in_capture(pretend):
    count, seen = torch.zeros((), device="cuda"), []

    def work():
        seen.append((torch.cuda.current_stream(), gc.isenabled()))
        return count.add_(1)

    graph = CudaGraph(work, "counting", count.device)
    assert [graph().item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]
    (stream,) = pretend.streams.captured_on
    assert seen == [(stream, True)] * 3 + [(stream, False)]
    assert gc.isenabled()


def test_with_every_stream_taken_the_work_goes_on_without_a_graph(pretend, capsys):
    graphs = [doubling() for _ in range(POOL_SIZE + 1)]
    assert len(set(pretend.streams.captured_on)) == len(graphs) - 1
    assert capsys.readouterr().err.count("other graphs hold all 32 of torch's streams") == 1
