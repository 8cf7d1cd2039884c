import os
import subprocess
import sys

import cv2
import numpy as np
import psutil
import pytest
import torch

import glueq.common.frames  # noqa: F401 (sets OpenCV's threads)
from glueq.agent import compute, resources
from glueq.agent.config import ComputeSettings
from glueq.agent.kernels import library
from glueq.common import frames
from glueq.common.notices import collected_notices

NATURE_MULTIPLICATIONS = 9_000_000
GIB = 2**30


def fake_cgroups(folder, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder / "membership", folder


@pytest.fixture(autouse=True)
def no_limits(monkeypatch):
    for name in ("SLURM_CPUS_PER_TASK", "OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)


def test_a_version_2_parent_group_limits_memory_and_cores(tmp_path, many_cores):
    files = {
        "job/memory.max": GIB // 4,
        "job/memory.stat": f"anon {GIB // 8}\nfile {GIB // 8}",
        "job/cpu.max": "250000 100000",
        "job/step/memory.max": "max",
        "job/step/cpu.max": "max 100000",
    }
    cgroups = fake_cgroups(tmp_path, "0::/job/step", files)
    assert resources.available_memory_bytes(*cgroups) == GIB // 8
    assert resources.usable_cores(*cgroups) == 3


def test_a_group_that_throttles_memory_limits_it(tmp_path):
    files = {"job/memory.max": "max", "job/memory.high": GIB // 4, "job/memory.stat": "anon 4096"}
    cgroups = fake_cgroups(tmp_path, "0::/job", files)
    assert resources.available_memory_bytes(*cgroups) == GIB // 4 - 4096


@pytest.mark.parametrize(
    ("variables", "settings", "threads"),
    [
        ({"SLURM_CPUS_PER_TASK": "4"}, {}, 3),
        ({"OMP_NUM_THREADS": "2"}, {}, 2),
        ({"OMP_NUM_THREADS": " 3,2"}, {}, 3),
        ({"OMP_NUM_THREADS": "2"}, {"earlier": {"threads": 8}}, 2),
        ({"OMP_NUM_THREADS": "2"}, {"learners": 2}, 2),
        ({"OMP_NUM_THREADS": "2"}, {"threads": 5}, 5),
        ({"OMP_NUM_THREADS": "0", "SLURM_CPUS_PER_TASK": "many"}, {}, 8),
    ],
)
def test_threads_obey_slurm_and_openmp(
    tmp_path, monkeypatch, many_cores, variables, settings, threads
):
    nowhere = tmp_path / "none", tmp_path / "none"
    monkeypatch.setattr(compute, "usable_cores", lambda: resources.usable_cores(*nowhere))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert choose(**settings)[0].threads == threads


@pytest.mark.skipif(sys.platform != "linux" or resources.usable_cores() < 2, reason="no team")
def test_idle_threads_do_not_spin_in_a_program_that_loaded_torch_first():
    """It prints the processor time that the second thread takes while the first one sleeps."""
    program = """
import time, torch
from glueq.agent.compute import Compute
with Compute(torch.device("cpu"), torch_threads=2).applied():
    numbers, spent = torch.zeros(2**17), []
    for _ in range(21):
        numbers.add_(1)
        began = time.process_time()
        time.sleep(0.02)
        spent.append(time.process_time() - began)
print(sorted(spent)[10])
"""
    variables = {n: x for n, x in os.environ.items() if not n.startswith(("GOMP_", "OMP_"))}
    seconds = subprocess.check_output([sys.executable, "-c", program], env=variables)
    assert float(seconds) < 0.0005


def test_version_1_groups_count_too(tmp_path, many_cores):
    files = {
        "memory/memory.limit_in_bytes": GIB // 4,
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100_000,
        "cpu/box/cpu.cfs_quota_us": 400_000,
        "cpu/box/cpu.cfs_period_us": 100_000,
    }
    cgroups = fake_cgroups(tmp_path, "4:memory:/box\n1:cpu,cpuacct:/box", files)
    assert resources.available_memory_bytes(*cgroups) == GIB // 4
    assert resources.usable_cores(*cgroups) == 4


def test_a_system_without_cgroups_or_affinity(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    nowhere = tmp_path / "none", tmp_path / "none"
    assert resources.usable_cores(*nowhere) == os.cpu_count()
    assert 0 < resources.available_memory_bytes(*nowhere) <= psutil.virtual_memory().total


def choose(multiplications=NATURE_MULTIPLICATIONS, earlier=None, **settings):
    settings = ComputeSettings(device="cpu", **settings)
    with collected_notices() as notices:
        return compute.choose_compute(settings, multiplications, earlier or {}), notices


@pytest.mark.parametrize(("cores", "threads"), [(1, 1), (2, 2), (4, 3), (64, 8)])
def test_torch_and_opencv_do_not_fight_over_cores(monkeypatch, cores, threads):
    monkeypatch.setattr(compute, "usable_cores", lambda: cores)
    assert choose()[0].threads == threads
    assert choose(multiplications=20_000)[0].threads == 1
    frames.resize(np.zeros((210, 160), np.uint8))
    assert cv2.getNumThreads() == 1


@pytest.mark.parametrize(("supported", "precision"), [(True, "bf16"), (False, "fp32")])
def test_bf16_is_chosen_only_where_the_processor_has_it(monkeypatch, supported, precision):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: supported)
    assert choose(threads=1)[0].precision == precision
    assert choose(threads=2)[0].precision == "fp32"  # whose threads do not spin on shared cores
    assert any("emulates" in text for text in choose(precision="bf16")[1]) != supported


def test_the_kernels_train_in_fp32_unless_the_run_began_in_bf16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(library, "instruction_sets", lambda: ["avx512"])

    def chosen(earlier, **settings):
        work = NATURE_MULTIPLICATIONS
        found = compute.choose_compute(
            ComputeSettings(device="cpu", **settings), work, earlier, work
        )
        return found.precision, found.facts()["kernels"]

    assert chosen({}) == ("fp32", "avx512")
    assert chosen({}, kernels="torch", threads=1) == ("bf16", "torch")
    assert chosen({"precision": "bf16"}) == ("bf16", "torch")


def test_auto_takes_a_gpu_where_there_is_one():
    chosen = compute.choose_compute(ComputeSettings(), NATURE_MULTIPLICATIONS, {})
    assert chosen.device.type == ("cuda" if torch.cuda.is_available() else "cpu")


def test_a_resume_keeps_its_threads_and_precision_or_says_that_it_cannot(monkeypatch):
    monkeypatch.setattr(compute, "usable_cores", lambda: 8)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    chosen, notices = choose(earlier={"threads": 2, "precision": "fp32"})
    assert (chosen.threads, chosen.precision, notices) == (2, "fp32", [])
    assert "threads 32 is now 8" in choose(earlier={"threads": 32})[1][0]


def test_torch_leaves_the_cores_to_the_kernels_where_they_do_the_work(monkeypatch):
    monkeypatch.setattr(library, "instruction_sets", lambda: ["generic"])

    def torch_threads(covered, **settings):
        settings = ComputeSettings(device="cpu", threads=4, precision="fp32", **settings)
        chosen = compute.choose_compute(settings, NATURE_MULTIPLICATIONS, {}, covered)
        return chosen.torch_threads

    assert torch_threads(8_990_000) == 1
    assert torch_threads(5_000_000) == torch_threads(8_990_000, kernels="torch") == 4


def test_the_callers_thread_count_is_put_back():
    before = torch.get_num_threads()
    with choose(threads=before + 1)[0].applied():
        assert torch.get_num_threads() == before + 1
    assert torch.get_num_threads() == before
