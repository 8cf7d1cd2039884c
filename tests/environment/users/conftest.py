import sys

import pytest


@pytest.fixture(autouse=True)
def forget_users_modules(tmp_path, monkeypatch):
    """So that the next test's maze.py is not taken for this one's."""
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
