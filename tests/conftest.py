import os
import shutil
import subprocess

import hypothesis
import pytest

# As the command sets them for its processes.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("GOMP_SPINCOUNT", "3000")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_sessionstart():
    """Compile the kernels first, so that no test waits for them or sees the notice."""
    from glueq.agent.kernels import library

    library.load_library(library.instruction_sets()[-1])


@pytest.fixture(autouse=True)
def work_outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")
    return request.param


@pytest.fixture(scope="session")
def isolated():
    """The words that run a command in a new network namespace, which has only loopback."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("this runs only in a network namespace, which needs unshare and ip")
    for options in (["--net"], ["--net", "--map-root-user"]):
        words = ["unshare", *options, "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
        trial = subprocess.run([*words, "true"], capture_output=True, text=True)
        if trial.returncode == 0:
            return words
    pytest.skip(f"this runs only in a network namespace: {trial.stderr.strip()}")
