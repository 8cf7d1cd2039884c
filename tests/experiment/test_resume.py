"""A run that is stopped and resumed equals one that never stopped, bit for bit."""

import errno
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

import glueq
from glueq.cli import main
from glueq.common.errors import BadInputError, GlueqError
from glueq.experiment.loop import Experiment
from glueq.storage import checkpoints
from glueq.storage.run_folder import RunFolder

from support import CATCH, ROOT, TINY, TINY_ATARI, flags, outcome, train_in_process

ATARI = TINY_ATARI | {
    "rom": "breakout",
    "replay_start_size": 16,
    "frame_cap": 150,
    "max_history": 60,
    "phi_length": 2,
}
CARTPOLE = TINY | {"env": "CartPole-v1", "batch_size": 16}


def stop_after(monkeypatch, rounds, **settings):
    """Train until TERM arrives, this many rounds from now."""
    between_rounds, seen = Experiment._between_vector_steps, []

    def counting(self, **options):
        seen.append(None)
        if len(seen) > rounds:
            self._stop.request("TERM")
        between_rounds(self, **options)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Experiment, "_between_vector_steps", counting)
        train_in_process(**settings)


@pytest.mark.parametrize(
    "settings",
    [
        ATARI | {"num_envs": 1, "replay": "uniform", "repeat_action_probability": 0.25},
        ATARI
        | {"num_envs": 1, "frame_skip": 1, "update_rule": "deepmind_rmsprop", "momentum": 0.5},
        ATARI | {"num_envs": 8, "steps_per_epoch": 160, "repeat_action_probability": 0.25},
        ATARI
        | {"num_envs": 8, "steps_per_epoch": 160, "replay": "uniform", "compress_replay": False},
        CARTPOLE,
        CARTPOLE
        | {"num_envs": 1, "steps_per_epoch": 700, "max_history": 1100, "replay": "prioritised"},
    ],
    ids=["sticky", "one frame", "8 sticky", "8 uniform raw", "cartpole", "wrapped replay"],
)
def test_stopping_in_training_and_in_a_test_changes_nothing(monkeypatch, device, settings):
    monkeypatch.setattr("glueq.agent.replay.buffer.HOLD_OUT_STATES", 64)
    settings = settings | {"device": device}
    unbroken = train_in_process(**settings)
    rounds = settings["steps_per_epoch"] // settings.get("num_envs", 8)
    stop_after(monkeypatch, rounds * 3 // 4, **settings, run_dir="run")
    stop_after(monkeypatch, rounds // 4 + 6 + rounds // 90, resume="run")
    assert outcome(train_in_process(resume="run")) == outcome(unbroken)


def test_more_epochs_extend_a_finished_run_that_has_moved(capsys):
    train_in_process(**CATCH | {"epochs": 1}, run_dir="here")
    Path("here").rename("there")
    before = Path("there/results.csv").read_bytes()
    assert main(["train", *flags(**CATCH | {"epochs": 1}), "--run-dir=there", "--resume=auto"]) == 0
    assert "is finished" in capsys.readouterr().out
    assert Path("there/results.csv").read_bytes() == before
    assert outcome(train_in_process(resume="there", epochs=2)) == outcome(train_in_process(**CATCH))


def test_a_run_begun_from_a_network_resumes_without_that_file():
    shutil.copy(train_in_process(**CATCH).path / "network_best.pkl", "start.pkl")
    unbroken = train_in_process(nn_file="start.pkl")
    train_in_process(nn_file="start.pkl", epochs=1, run_dir="run")
    Path("start.pkl").unlink()
    assert outcome(train_in_process(resume="run", epochs=2)) == outcome(unbroken)


@pytest.mark.parametrize("setting", [{"learning_rate": 0.5}, {"seed": 3}, {"preset": "nips"}])
def test_a_conflicting_setting_is_named(setting):
    train_in_process(**CATCH, run_dir="run")
    with pytest.raises(BadInputError, match=f"{flags(**setting)[0].replace('=', ' ')} conflicts"):
        train_in_process(resume="run", **setting)


@pytest.mark.parametrize("is_of_version_1", [False, True])
def test_an_edit_of_the_config_counts_as_the_flag_would(is_of_version_1):
    if is_of_version_1:
        shutil.copytree(ROOT / "tests/data/formats/run-v1", "run")
    else:
        train_in_process(**CATCH | {"steps_per_epoch": 16}, run_dir="run")
    config = Path("run/config.toml")
    text, before = config.read_text(), glueq.Run("run").settings
    config.write_text(text.replace("discount = 0.99", "discount = 0.5"))
    with pytest.raises(BadInputError, match=r"discount = 0.5 in run/config.toml .* is 0.99; put"):
        train_in_process(resume="run", epochs=3)
    edited = text.replace("discount = 0.99", "# no discount").replace("epochs = 2", "epochs = 3")
    config.write_text(edited.replace("learning_rate = ", "# learning_rate = "), newline="\r\n")
    assert len(train_in_process(resume="run").results) == 3
    assert glueq.Run("run").settings == before | {"epochs": 3}


def test_another_game_conflicts_but_another_spelling_does_not():
    train_in_process(**ATARI | {"epochs": 1, "network_type": "linear"}, run_dir="run")
    with pytest.raises(BadInputError, match="--rom pong conflicts"):
        train_in_process(resume="run", rom="pong", epochs=2)
    assert len(train_in_process(resume="run", rom="ALE/Breakout-v5", epochs=2).results) == 2


def test_a_folder_has_one_writer_at_a_time():
    train_in_process(**CATCH, run_dir="run")
    writer = RunFolder(Path("run"))
    with pytest.raises(BadInputError, match="in use"):
        train_in_process(resume="run", epochs=3)
    writer.close()


LONG = CARTPOLE | {"num_envs": 1, "steps_per_epoch": 600, "epochs": 3, "update_frequency": 20}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return tmp_path_factory.mktemp("unbroken") / "run"


@pytest.fixture
def expected(unbroken):
    return outcome(train_in_process(**LONG, run_dir=unbroken, resume="auto"))


def damage(path):
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 2] ^= 1
    Path(path).write_bytes(content)


def test_two_checkpoints_are_kept_and_each_writes_only_new_replay(expected, unbroken):
    assert sorted(path.name for path in (unbroken / "checkpoint").iterdir()) == [
        "000001-chunks.pack",
        *("000002-chunks.pack", "000002-state.pack", "000002.json"),
        *("000003-chunks.pack", "000003-state.pack", "000003.json"),
    ]
    chunks = json.loads((unbroken / "checkpoint/000003.json").read_text())["manifest"]["chunks"]
    assert [place[0][5] for name, place in chunks.items() if "replay" in name] == ["1", "2", "3"]


@pytest.mark.parametrize("name", ["000002.json", "000002-state.pack", "000002-chunks.pack"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(expected, capsys, name):
    train_in_process(**LONG | {"epochs": 2}, run_dir="run")
    damage(f"run/checkpoint/{name}")
    assert outcome(train_in_process(resume="run", epochs=3)) == expected
    assert f"{name} is damaged, so the checkpoint before it is used" in capsys.readouterr().err


@pytest.mark.parametrize("when", ["between saves", "while saving"])
def test_the_checkpoint_after_files_have_vanished_is_whole(monkeypatch, expected, capsys, when):
    train_in_process(**LONG | {"epochs": 1}, run_dir="run")
    losses = [lambda: shutil.rmtree("run/checkpoint")]
    owner, name = (RunFolder, "sync_logs") if when == "between saves" else (checkpoints, "_seal")
    real = getattr(owner, name)

    def lose_files_first(argument):
        while losses:
            losses.pop()()
        return real(argument)

    monkeypatch.setattr(owner, name, lose_files_first)
    train_in_process(resume="run", epochs=2)
    assert outcome(train_in_process(resume="run", epochs=3)) == expected
    assert not losses
    assert capsys.readouterr().err == ""


def test_damage_that_both_share_gives_the_command_that_saves_what_is_left():
    train_in_process(**LONG | {"epochs": 2}, run_dir="run")
    damage("run/checkpoint/000001-chunks.pack")
    with pytest.raises(BadInputError, match=r"000001-chunks\.pack is damaged") as refusal:
        train_in_process(resume="run", epochs=3)
    words = shlex.split(str(refusal.value).rpartition("with: ")[2])
    assert main([*words[words.index("train") :], "--run-dir=rescued", "--epochs=1"]) == 0
    assert outcome("rescued")["results.csv"][0]["step"] == "1800"


def test_a_full_disk_at_any_write_leaves_the_last_checkpoint_whole(monkeypatch, expected):
    train_in_process(**LONG | {"epochs": 2}, run_dir="saved")
    real_fsync = os.fsync
    for writes_that_fit in (0, 4, 6, 8, 9, 10, 11, 13):
        run, writes = shutil.copytree("saved", f"run{writes_that_fit}"), []

        def fsync(descriptor, writes=writes, fit=writes_that_fit):
            writes.append(descriptor)
            if len(writes) > fit:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            real_fsync(descriptor)

        with (
            monkeypatch.context() as patch,
            pytest.raises(GlueqError, match=r"cannot write.*No space"),
        ):
            patch.setattr(os, "fsync", fsync)
            train_in_process(resume=run, epochs=3)
        assert not list(Path(run).rglob("*.partial"))
        assert outcome(train_in_process(resume=run, epochs=3)) == expected


def test_a_newer_format_is_refused_by_name():
    train_in_process(**CATCH, run_dir="run")
    for path, what in [
        ("run/checkpoint/000002.json", "checkpoint"),
        ("run/config.toml", "config"),
        ("run/run.json", "run folder"),
    ]:
        text = Path(path).read_text()
        Path(path).write_text(re.sub(r'(version"?\s*[:=]\s*)2', r"\g<1>3", text, count=1))
        with pytest.raises(BadInputError, match=f"{what} version 3"):
            train_in_process(resume="run", epochs=3)


def test_the_stored_sample_of_version_1_resumes():
    shutil.copytree(ROOT / "tests/data/formats/run-v1", "run")
    before = outcome("run")
    run = train_in_process(resume="run", epochs=3)
    assert [row["step"] for row in run.results] == [300, 600, 900]
    assert outcome(run)["results.csv"][:2] == before["results.csv"]
    assert run.results[2]["mean_q"] != run.results[1]["mean_q"]
