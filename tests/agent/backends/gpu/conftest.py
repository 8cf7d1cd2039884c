import pytest
import torch
from simulated_gpu.device import PretendGpus


def pytest_itemcollected(item):
    if "pretend" in item.fixturenames:
        item.add_marker("simulated_gpu")


@pytest.fixture
def pretend(monkeypatch):
    with PretendGpus().installed(monkeypatch) as gpus:
        yield gpus


@pytest.fixture(params=[pytest.param("simulated", marks=pytest.mark.simulated_gpu), "cuda"])
def gpu(request):
    """The same test on the stand-ins, and on a real GPU where there is one."""
    if request.param == "simulated":
        request.getfixturevalue("pretend")
    elif not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")


@pytest.fixture
def replays(gpu, monkeypatch):
    """Gains an entry each time that a graph is replayed."""
    kind, seen = type(torch.cuda.CUDAGraph()), []
    replay = kind.replay
    monkeypatch.setattr(kind, "replay", lambda graph: (seen.append(id(graph)), replay(graph)))
    return seen
