"""A run saves and resumes however large its state. The limits are lowered, to keep this quick."""

import numpy as np
import pytest
from awkward_environments import Filled
from gymnasium import spaces

import glueq
from glueq.storage import inert_pickle

from plugin_support import ONE_COPY, train
from support import outcome


@pytest.mark.parametrize(
    "space",
    [spaces.Box(-1, 300, (25_000,), np.float32), spaces.Box(0, 255, (4, 64, 64, 3), np.uint8)],
    ids=["vector", "stacked colour"],
)
def test_a_state_beyond_a_files_limits(space, monkeypatch):
    monkeypatch.setattr("glueq.agent.replay.frame_buffer._MOST_BLOCK_BYTES", 2**19)
    monkeypatch.setattr("glueq.agent.replay.buffer._MOST_BYTES", 2**20)
    monkeypatch.setattr(inert_pickle, "MAX_ARRAY_BYTES", 2**20)
    code = {"env": lambda: Filled(space, 0, 200)}
    settings = {
        "steps_per_epoch": 24,
        "test_length": 2,
        "layer": ["2"],
        "phi_length": 1,
        **ONE_COPY,
    }
    run = train(**code, **settings)
    glueq.train(resume=run, epochs=2, quiet=True, **code)
    assert outcome(run) == outcome(train(epochs=2, **code, **settings))


def test_bounds_for_each_of_very_many_elements_do_not_outgrow_the_network_file(monkeypatch):
    monkeypatch.setattr(inert_pickle, "MAX_OPERATIONS", 100_000)
    high = np.arange(1, 70_001, dtype=np.float32)
    env = Filled(spaces.Box(-high, high), 0, 1)
    run = train(env, network_type="linear", steps_per_epoch=4, **ONE_COPY)
    assert glueq.load_policy(run).act(env.show(1)) in (0, 1)
