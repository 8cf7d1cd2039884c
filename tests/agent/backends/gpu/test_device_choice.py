"""Which device `--device` gives, and how exact the arithmetic is on a GPU."""

import gymnasium
import numpy as np
import pytest
import torch
from simulated_gpu import CATCH
from simulated_gpu.device import switches

import glueq
from glueq.agent.compute import choose_compute
from glueq.agent.config import ComputeSettings
from glueq.cli import main
from glueq.common.notices import collected_notices

from support import flags, train_in_process

LARGE, SMALL = 9_000_000, 20_000  # multiplications
NO_KERNELS = "no kernel image is available for execution on the device"
EXACT = ("tf32", False), ("deterministic", True)
IMAGES = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8), gymnasium.spaces.Discrete(3)


def device_for(multiplications, earlier=None, **settings):
    with collected_notices() as notices:
        compute = choose_compute(ComputeSettings(**settings), multiplications, earlier or {})
    return str(compute.device), notices


def test_auto_takes_the_gpu_only_for_a_large_network_or_one_that_began_there(gpu):
    assert device_for(LARGE) == device_for(SMALL, device="cuda") == ("cuda:0", [])
    assert device_for(SMALL) == ("cpu", [])
    assert device_for(SMALL, {"device": "cuda"}) == ("cuda:0", [])


def test_a_stored_network_plays_where_it_would_train(pretend):
    glueq.Learner(*IMAGES).save("large.pkl")
    glueq.Learner(*IMAGES, network_type="linear").save("small.pkl")
    for file, is_on_gpu in (("small.pkl", False), ("large.pkl", True)):
        glueq.load_network(file, device="auto").q_values(np.zeros((1, 84, 84), "u1"))
        assert bool(pretend.switches_seen) == is_on_gpu


def test_auto_runs_on_the_cpu_beside_a_gpu_that_torch_has_no_kernels_for(pretend, capsys):
    pretend.fault, pretend.capability = NO_KERNELS, (6, 1)
    train_in_process(**CATCH | {"device": "auto", "layer": ["4096 relu"], "steps_per_epoch": 8})
    assert "running on the CPU, since torch " in capsys.readouterr().err
    with pytest.warns(UserWarning, match="running on the CPU, .* for CUDA 12.6"):
        assert glueq.Learner(*IMAGES).q_values(np.zeros((1, 84, 84), "u1")).shape == (1, 3)


@pytest.mark.parametrize(
    ("fault", "capability", "advice"),
    [
        (NO_KERNELS, (6, 1), f"CUDA 12.6, torch=={torch.__version__.split('+')[0]}+cu126"),
        (NO_KERNELS, (7, 0), "Pretend GPU (compute capability 7.0) needs the build for CUDA 12.6"),
        (NO_KERNELS, (3, 7), "no current build of torch runs on the Pretend GPU"),
        (NO_KERNELS, (14, 0), "needs a newer torch"),
        ("out of memory", (9, 0), "cannot use the GPU: CUDA error: out of memory\n"),
    ],
)
def test_asking_for_such_a_gpu_is_refused_with_the_build_that_would_do(
    fault, capability, advice, pretend, capsys, tmp_path
):
    pretend.fault, pretend.capability = fault, capability
    assert main(["train", *flags(**CATCH, transport="in-process")]) == 2
    error = capsys.readouterr().err
    assert advice in error
    assert error.count("\n") == 1
    assert list(tmp_path.iterdir()) == []


@pytest.fixture(params=["default", "older switch", "newer switch"])
def users_switches(request):
    """The user's program may have allowed TF32 in products too, by either of torch's switches."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    cudnn.benchmark = request.param != "default"
    if request.param == "older switch":
        torch.set_float32_matmul_precision("high")
    elif request.param == "newer switch":
        matmul.fp32_precision = "tf32"
    before = switches(), matmul.fp32_precision
    yield
    after = switches(), matmul.fp32_precision
    older_agrees = request.param != "older switch" or matmul.allow_tf32
    torch.set_float32_matmul_precision("highest")
    cudnn.benchmark = False
    assert after == before
    assert older_agrees
    assert cudnn.allow_tf32


def test_a_run_and_its_stored_network_compute_exactly(pretend, users_switches):
    run = train_in_process(**CATCH, precision="fp32")
    glueq.load_network(run, device="cuda").q_values(np.zeros((1, 4, 8, 5), "u1"))
    glueq.load_policy(run, device="cuda", test_epsilon=0).act(np.zeros((8, 5), "u1"))
    assert pretend.switches_seen == {EXACT}


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_learner_computes_as_a_run_does_and_only_during_its_calls(deterministic, pretend):
    before, image = switches(), np.zeros((84, 84), "u1")
    settings = {"precision": "fp32", "batch_size": 2, "cudnn_deterministic": deterministic}
    learner = glueq.Learner(*IMAGES, **settings)
    learner.add(image, learner.act(image, explore=False), 1.0, image, True)
    assert learner.train() > 0
    learner.q_values(image[None])
    assert pretend.switches_seen == {(("tf32", False), ("deterministic", deterministic))}
    assert switches() == before


def test_fp32_gives_the_cpus_q_values_and_a_seed_fixes_a_learner(gpu):
    images = np.random.default_rng(0).integers(256, size=(16, 84, 84), dtype="u1")
    on_cpu, *twins = (
        glueq.Learner(*IMAGES, device=device, precision="fp32", batch_size=8)
        for device in ("cpu", "cuda", "cuda")
    )
    expected = on_cpu.q_values(images)
    # TF32's errors are near a thousandth.
    assert abs(twins[0].q_values(images) - expected).max() < 5e-5 * abs(expected).max()
    for learner in twins:
        for image in images[:3]:
            learner.add(image, 0, 1.0, image, True)
            learner.train()
    np.testing.assert_equal(*(learner.get_weights() for learner in twins))


def test_a_resume_reports_a_changed_cudnn_setting(gpu, capsys):
    run = train_in_process(**CATCH | {"steps_per_epoch": 8})
    capsys.readouterr()
    train_in_process(resume=run.path, epochs=2)
    assert not capsys.readouterr().err
    train_in_process(resume=run.path, epochs=3, cudnn_deterministic=False)
    assert "cudnn_deterministic true is now false: rounding will differ" in capsys.readouterr().err
