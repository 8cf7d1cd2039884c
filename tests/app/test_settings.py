import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glueq.cli.flags import Parser
from glueq.common.errors import BadInputError
from glueq.common.settings import flag
from glueq.config.options import OPTIONS
from glueq.config.protocols import protocol_name
from glueq.glue.messages import Task
from glueq.glue.spaces import FRAME_SPACE, Discrete
from glueq.launch.request import make_request
from glueq.storage.stored_config import write_stored_config

from support import ROOT


def settings_for(command_line):
    request = make_request(Parser("train", "", OPTIONS).read(command_line.split()))
    return request.resolve(Task("atari", "", FRAME_SPACE, Discrete(18))).to_settings()


def test_every_flag_of_deep_q_rl():
    settings = settings_for(
        "-r boxing.bin -e 3 -s 4 -t 5 --experiment-prefix x --glue-port 4097 --pause .5 "
        "--frame-skip 2 --merge --display-screen --repeat-action-probability .25 "
        "--death-ends-episode False --max-start-nullops 7 --image-resize crop "
        "--update-rule rmsprop --batch-accumulator sum --learning-rate .01 --rms-decay .9 "
        "--rms-epsilon 1e-3 --momentum .5 --atoms 0 --clip-delta 2 --discount .8 --batch-size 16 "
        "--freeze-interval -1 --update-frequency 3 --network-type nips_dnn --phi-length 2 "
        "--max-history 9000 --replay-start-size 8 --epsilon-start .7 --epsilon-min .2 "
        "--epsilon-decay 1e6 --deterministic true --cudnn_deterministic false"
    )
    expected = {
        "rom": "boxing.bin", "epochs": 3, "steps_per_epoch": 4, "test_length": 5,
        "experiment_prefix": "x", "pause": 0.5, "frame_skip": 2, "frame_pooling": "average",
        "display_screen": True, "repeat_action_probability": 0.25, "death_ends_episode": False,
        "max_start_nullops": 7, "resize_method": "crop", "update_rule": "rmsprop",
        "batch_accumulator": "sum", "learning_rate": 0.01, "rms_decay": 0.9, "rms_epsilon": 0.001,
        "momentum": 0.5, "clip_delta": 2, "discount": 0.8, "batch_size": 16, "freeze_interval": -1,
        "update_frequency": 3, "network_type": "nips", "phi_length": 2, "max_history": 9000,
        "replay_start_size": 8, "epsilon_start": 0.7, "epsilon_min": 0.2,
        "epsilon_decay": 1_000_000, "deterministic": True, "cudnn_deterministic": False,
    }  # fmt: skip
    assert {name: settings[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("name", "nips", "nature", "dqn"),
    [
        ("network_type", "nips", "nature", "nature"),
        ("update_rule", "rmsprop", "deepmind_rmsprop", "adam"),
        ("learning_rate", 2e-4, 2.5e-4, 1e-4),
        ("rms_decay", 0.99, 0.95, None),
        ("rms_epsilon", 1e-6, 0.01, None),
        ("momentum", 0, 0, 0),
        ("discount", 0.95, 0.99, 0.99),
        ("batch_size", 32, 32, 32),
        ("batch_accumulator", "mean", "sum", "mean"),
        ("clip_delta", 0, 1, 1),
        ("update_frequency", 1, 4, 4),
        ("freeze_interval", -1, 10_000, 4_000),
        ("n_step", 1, 1, 1),
        ("replay", "uniform", "uniform", "uniform"),
        ("max_history", 10**6, 10**6, 10**6),
        ("replay_start_size", 100, 50_000, 20_000),
        ("epsilon_min", 0.1, 0.1, 0.01),
        ("epsilon_decay", 10**6, 10**6, 250_000),
        ("test_epsilon", 0.05, 0.05, 0.001),
        ("resize_method", "crop", "scale", "scale"),
        ("max_start_nullops", 0, 30, 30),
        ("death_ends_episode", False, True, True),
        ("epochs", 100, 200, 40),
        ("steps_per_epoch", 50_000, 250_000, 250_000),
        ("test_length", 10_000, 125_000, 25_000),
        ("num_envs", 1, 1, 8),
        ("precision", "fp32", "fp32", "auto"),
        ("normalise_observations", False, False, False),
        ("dueling", False, False, False),
        ("average_steps", 0, 0, 0),
        ("exploration_streak", 1, 1, 1),
    ],
)
def test_the_fixed_presets_never_change(name, nips, nature, dqn):
    values = [settings_for(f"--preset {preset}").get(name) for preset in ("nips", "nature", "dqn")]
    assert values == [nips, nature, dqn]


@pytest.mark.parametrize(
    ("protocol", "values"),
    [
        ("nature", [0, 30, "minimal", True, 4, 18_000, 0.05]),
        ("machado", [0.25, 0, "full", False, 5, 18_000, 0.01]),
        ("dopamine", [0.25, 0, "minimal", False, 4, 108_000, 0.001]),
    ],
)
def test_protocols(protocol, values):
    names = "repeat_action_probability max_start_nullops action_set death_ends_episode frame_skip"
    settings = settings_for(f"--preset nips --protocol {protocol}")
    assert [settings[name] for name in (*names.split(), "test_frame_cap", "test_epsilon")] == values
    assert protocol_name(settings) == protocol


def test_a_flag_is_not_hidden_by_what_the_config_has():
    run = settings_for("--episodes-per-epoch 5")
    write_stored_config(Path("c.toml"), run)
    assert settings_for("--config c.toml") == run
    changed = settings_for("--config c.toml --learning-rate 0.01 -s 1000 --max-steps 1M")
    names = "learning_rate", "episodes_per_epoch", "epochs"
    assert [changed[name] for name in names] == [0.01, 0, 1000]


def test_later_overrides_earlier():
    Path("c.toml").write_text("frame_skip = 3\ntest_epsilon = 0.5")
    settings = settings_for("--test-epsilon 0.6 --config c.toml --protocol machado --preset nips")
    layers = [settings[name] for name in ("discount", "action_set", "frame_skip", "test_epsilon")]
    assert layers == [0.95, "full", 3, 0.6]
    assert protocol_name(settings) == "custom"


@pytest.mark.parametrize(
    "text",
    [
        '\ufeffmax_history = 20_000\r\n\r\nreplay = "uniform"\r\ndueling = false\r\n',
        '# My settings\n\nMax-History = 2e4\nREPLAY = "Uniform "\n"--dueling" = "False"',
        '"max history" = "20000"\nreplay = \'uniform\'\ndueling = 0',
    ],
)
def test_a_config_file_as_people_save_it(text):
    Path("c.toml").write_bytes(text.encode())
    assert settings_for("--config c.toml") == settings_for(
        "--max-history 20000 --replay uniform --dueling false"
    )


@given(
    st.sampled_from(sorted(OPTIONS)),
    st.text() | st.floats() | st.integers() | st.floats().map(str) | st.lists(st.integers()),
)
def test_any_value_is_read_for_good_or_refused_by_name(name, value):
    try:
        read = OPTIONS[name].read(value, flag(name))
    except BadInputError as refusal:
        assert str(refusal).startswith(f"{flag(name)} must be")
    else:
        assert OPTIONS[name].read(read, "") == read


def test_help_imports_nothing_heavy():
    program = (
        "import sys, glueq.cli\n"
        "try: glueq.cli.main(['train', '--help'])\n"
        "finally: print({'torch', 'numpy', 'cv2', 'zmq', 'ale_py', 'rich'} & set(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert "--learning-rate" in output
    assert output.endswith("set()\n")


def test_the_manual_lists_every_setting_with_its_present_defaults():
    manual = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    assert [name for name in OPTIONS if f"`{flag(name)}`" not in manual] == []
    current = runpy.run_path(str(ROOT / "docs" / "update_settings.py"))["page"]()
    assert manual == current, "run docs/update_settings.py"
