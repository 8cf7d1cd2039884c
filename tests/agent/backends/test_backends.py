"""Every backend runs the same update, whatever parts it is made of."""

import contextlib
import pickle

import numpy as np
import pytest
from simulated_gpu.device import PretendGpus

from support import CATCH, ROOT, train_in_process

# With one update for each vector step, queueing changes no draw.
ONE_A_STEP = CATCH | {
    "epochs": 1,
    "steps_per_epoch": 64,
    "test_length": 0,
    "num_envs": 4,
    "update_frequency": 4,
    "replay_start_size": 24,
    "batch_size": 8,
    "n_step": 2,
    "correct_returns": True,
    "layer": ["16"],
    "precision": "fp32",
    "threads": 1,
    "update_rule": "sgd",
    "learning_rate": 0.01,
}
PARTS = {
    "built in": {"atoms": 5, "noisy": 0.5, "double_q": True, "update_rule": "adam"},
    "recurrent": {"recurrent": "lstm", "recurrent_units": 8, "sequence_steps": 4}
    | {"burn_in_steps": 2, "random_shift": 1, "double_q": True, "learning_rate": 0.001},
    "users'": {
        "encoder": f"{ROOT}/examples/impala.py:Impala",
        "loss": f"{ROOT}/examples/munchausen.py:loss",
        "auxiliary_loss": f"{ROOT}/examples/spr.py:SelfPrediction",
        "auxiliary_arg": ["steps=2"],
        "augmentation": "parts.py:upside_down",  # not at random: each rank draws for itself
        "update_rule": "torch.optim:RMSprop",
        "optimizer_arg": ["eps=0.1"],
        "double_q": True,
    },
}
BACKENDS = {
    "torch's kernels": {"device": "cpu", "kernels": "torch"},
    "queued": {"device": "cpu", "updates": "queued"},
    "two ranks": {"device": "cpu", "learners": 2},
    "a simulated GPU": {"device": "cuda"},
}


def weights(settings):
    stored = pickle.loads((train_in_process(**settings).path / "network_best.pkl").read_bytes())
    return np.concatenate([each.ravel() for each in stored["weights"].values()])


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("parts", PARTS)
def test_each_backend_agrees_with_eager_execution(parts, tmp_path, monkeypatch):
    (tmp_path / "parts.py").write_text("def upside_down(images):\n    return images.flip(2)\n")
    settings = ONE_A_STEP | PARTS[parts]
    eager = weights(settings | {"device": "cpu"})
    learnt = np.linalg.norm(eager - weights(settings | {"device": "cpu", "learning_rate": 0}))
    for name, backend in BACKENDS.items():
        on_gpu = backend["device"] == "cuda"
        with PretendGpus().installed(monkeypatch) if on_gpu else contextlib.nullcontext():
            assert np.linalg.norm(weights(settings | backend) - eager) < 0.01 * learnt, name
