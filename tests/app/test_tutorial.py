import functools
import re
import shlex
import sys
from pathlib import Path

import glueq
from glueq.cli import main

from support import ROOT, flags

BLOCK = re.compile(r'^```(sh|python)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
SHORT = {
    "steps_per_epoch": 20,
    "replay_start_size": 80,
    "test_length": 1,
    "num_envs": 1,
    "test_envs": 1,
    "threads": 1,
    "transport": "in-process",
}


def test_the_tutorial_runs_from_top_to_bottom(monkeypatch, request):
    monkeypatch.setattr(glueq, "train", functools.partial(glueq.train, **SHORT))
    monkeypatch.syspath_prepend(Path.cwd())
    request.addfinalizer(lambda: sys.modules.pop("parking", None))
    names = {}
    for language, file, text in BLOCK.findall((ROOT / "docs/tutorial.md").read_text("utf-8")):
        if file:
            Path(file).write_text(text, "utf-8")
        elif language == "python":
            exec(text, names)
        else:
            for _, command, *words in map(shlex.split, text.splitlines()):
                shorter = flags(**SHORT) if command == "train" else []
                assert main([command, *words, *shorter]) == 0, words

    assert [len(glueq.Run(folder).results) for folder in Path("runs").iterdir()] == [5] * 6
    assert all(Path(name).exists() for name in ("curves.png", "parking.gif", "report.html"))
    assert -50 <= names["score"] < 0
    assert names["q_values"].shape == (1, 3)
