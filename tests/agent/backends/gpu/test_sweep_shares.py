"""What share of a GPU each run of a sweep asks Ray for."""

import gc
from pathlib import Path

import pytest
import torch
from simulated_gpu import CATCH
from simulated_gpu.device import TOTAL_BYTES

from glueq.agent.compute import smallest_gpu_bytes
from glueq.common.errors import BadInputError
from glueq.storage.config_file import write_config
from glueq.sweeps.config import SweepSettings, read_sweep_file
from glueq.sweeps.folder import SweepFolder
from glueq.sweeps.grid import list_runs
from glueq.sweeps.planning import plan_runs
from glueq.sweeps.resources import least_gpu_share

from support import ROOT, train_in_process

GB = 10**9
LARGE = CATCH | {"device": "auto", "layer": ["4096 relu"]}


@pytest.fixture
def needs(tmp_path):
    def plan(runs_per_gpu=0, **settings):
        write_config(tmp_path / "sweep.toml", settings)
        runs = list_runs(read_sweep_file(tmp_path / "sweep.toml"), {})
        sweep = SweepSettings(runs_per_gpu=runs_per_gpu)
        return plan_runs(runs, SweepFolder(tmp_path / "out"), sweep)[0].needs

    return plan


def share(needs, gpu_bytes=80 * GB):
    return needs.on_cluster(True, gpu_bytes).gpus


@pytest.mark.parametrize(
    "settings",
    [
        {"agent": "tabular"},
        {"agent": "tabular", "device": "cuda"},
        {"agent": "random", "runs_per_gpu": 2},
        {"agent": "dqn"},
        {"agent": "ppo"},
        LARGE | {"device": "cpu"},
    ],
)
def test_a_run_that_would_not_use_a_gpu_asks_for_none(needs, settings):
    assert share(needs(**{"env": "FrozenLake-v1"} | settings)) == 0


def test_the_share_follows_the_runs_memory_and_the_gpus(needs):
    fast, dqn = needs(rom="pong", protocol="atari-100k"), needs(rom="pong", preset="dqn")
    assert share(fast) < 1 / 26  # all of Atari-100k's games at once
    assert share(fast, 8 * GB) == pytest.approx(10 * share(fast), rel=0.01)
    assert share(dqn) * 80 * GB > 1_000_000 * 84 * 84
    assert share(dqn, 8 * GB) < share(fast, 8 * GB)  # its frames stay on the host
    assert share(fast, GB) == 1
    assert share(needs(**LARGE | {"batch_size": 4096})) > share(needs(**LARGE))


def test_a_given_share_stands_and_unknown_memory_takes_a_whole_gpu(needs):
    assert share(needs(**LARGE, runs_per_gpu=3)) == 0.3333
    own_module = {"network_module": f"{ROOT}/tests/user_networks.py:Wide"}
    own_agent = {"agent": "own.py:Agent"}
    Path("own.py").write_text("class Agent: ...")
    for own in (own_module, own_agent):
        assert share(needs(env="FrozenLake-v1", **own)) == 1
        assert share(needs(env="FrozenLake-v1", **own, runs_per_gpu=4)) == 0.25


def test_without_a_gpu_that_works_only_auto_goes_on_without(needs):
    auto, insisting = needs(**LARGE), needs(**LARGE | {"device": "cuda"})
    assert (auto.on_cluster(False).gpus, auto.on_cluster(True, 0).gpus) == (0, 0)
    assert auto.on_cluster(False).memory_bytes < auto.on_cluster(True, 8 * GB).memory_bytes
    node = {"CPU": 8, "memory": 9e9}
    assert insisting.on_cluster(False).lacking_on(node) == "1 GPU, not 0; use --device cpu"
    assert insisting.on_cluster(True, 8 * GB).lacking_on(node | {"GPU": 1}) == ""


@pytest.mark.parametrize(
    ("runs", "gpus", "least"), [(26, 1, 0), (26, 4, 0.25), (8, 4, 0.5), (3, 4, 1)]
)
def test_runs_spread_over_all_the_gpus(needs, runs, gpus, least):
    each = needs(**LARGE)
    found = least_gpu_share([each] * runs, [{"CPU": 16, "GPU": gpus}])
    assert found == least
    assert each.on_cluster(True, 80 * GB, found).gpus == max(least, share(each))


def test_a_node_reports_its_gpus_memory_unless_torch_can_never_use_them(pretend):
    pretend.fault = "out of memory"
    assert smallest_gpu_bytes() == TOTAL_BYTES
    pretend.fault, pretend.capability = "no kernel image is available", (7, 0)
    with pytest.raises(BadInputError, match=r"needs the build for CUDA 12\.6"):
        smallest_gpu_bytes()


def test_a_run_mirrors_its_frames_in_the_memory_that_it_asked_for(needs, pretend, capsys):
    settings = CATCH | {"max_history": 100_000, "steps_per_epoch": 8}
    memory = needs(**settings).gpu_memory
    pretend.free_bytes = memory.mirror_bytes + memory.working_bytes // 100
    train_in_process(**settings)
    assert "too large" not in capsys.readouterr().err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
@pytest.mark.parametrize("preset", ["fast", "rainbow", "large"])
def test_the_estimate_covers_real_cuda_memory(needs, preset):
    settings = {"rom": "pong", "preset": preset, "device": "cuda", "max_history": 20_000}
    settings |= {"epochs": 1, "steps_per_epoch": 2048, "replay_start_size": 1024, "test_length": 0}
    memory = needs(**settings).gpu_memory
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before_bytes = torch.cuda.memory_reserved()
    train_in_process(**settings)
    context_bytes = GB // 2  # which torch does not count
    used_bytes = torch.cuda.max_memory_reserved() - before_bytes + context_bytes
    assert used_bytes < memory.working_bytes + memory.mirror_bytes < smallest_gpu_bytes()
