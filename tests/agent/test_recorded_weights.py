"""Each preset still learns what it learnt when tests/record_weights.py recorded it.

With GLUEQ_EXACT=1, every bit must agree with records that were made on this machine.
"""

import json

import pytest

from record_weights import FOLDER, RUNS, run_preset
from recorded import EXACT, assert_weights
from support import ROOT


@pytest.mark.parametrize("name", RUNS)
def test_a_short_run_ends_with_the_recorded_weights(name):
    _, final = run_preset(name, "run")
    assert_weights(final, json.loads((FOLDER / f"{name}.json").read_text()), EXACT)


def test_every_preset_is_recorded():
    presets = {path.stem for path in ROOT.glob("src/glueq/**/presets/*.toml")}
    assert presets == {settings.get("preset", name) for name, settings in RUNS.items()}
