"""What users stored with each release opens, and goes on as it did in that release.

tests/store_release.py made the archives, and recorded in each what its release does with them.
"""

import json
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import yaml

import glueq
from glueq.storage.network_file import read_network

from recorded import REPEATABLE, answers, assert_run, read_logs, record_run, train
from support import ROOT, logged, run_glueq

ARCHIVES = {
    path.name.removesuffix(".tar.xz"): path
    for path in sorted(ROOT.glob("tests/data/releases/*.tar.xz"))
}


def read_expected(archive):
    with tarfile.open(archive) as tar:
        return json.load(tar.extractfile(tar.next()))  # expected.json comes first


EXPECTED = {release: read_expected(archive) for release, archive in ARCHIVES.items()}


def each_of(group, but=None):
    cases = [(release, name) for release in EXPECTED for name in EXPECTED[release][group]]
    return pytest.mark.parametrize(("release", "name"), [case for case in cases if case != but])


each_release = pytest.mark.parametrize("release", EXPECTED)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    for release, archive in ARCHIVES.items():
        shutil.unpack_archive(archive, folder / release, filter="data")
    return folder


@pytest.fixture
def stored(unpacked, release):
    """The release's files, which are shared, so a test copies whatever it changes."""
    return unpacked / release


def as_returns(outputs, network):
    """The releases gave a Munchausen network's outputs, which hold its bonus."""
    settings = read_network(getattr(network, "path", network)).settings
    if not settings.get("munchausen"):
        return outputs
    outputs, temperature = np.array(outputs), settings["munchausen_temperature"]
    soft_best = temperature * np.logaddexp.reduce(outputs / temperature, axis=1, keepdims=True)
    return outputs - settings["munchausen"] * np.maximum(outputs - soft_best, -1)


def assert_answers(network, probe, expected):
    found = answers(network, probe)
    if "q_values" in expected:
        expected = expected | {"q_values": as_returns(expected["q_values"], network)}
    for kind, values in expected.items():
        np.testing.assert_allclose(found[kind], values, atol=1e-3 * np.abs(values).max())


def assert_opens(folder, expected):
    run = glueq.Run(folder)
    for row, recorded in zip(run.results, expected["results"], strict=True):
        assert {column: row[column] for column in recorded} == recorded
    assert {key: run.statistics[key] for key in expected["statistics"]} == expected["statistics"]
    for network, recorded in expected["answers"].items():
        assert_answers(folder / network, expected["probe"], recorded)


def assert_resumes(folder, expected, release):
    run = train(resume=shutil.copytree(folder, "run"), **expected["changes"])
    alpha, temperature = (run.settings.get(n, 0) for n in ("munchausen", "munchausen_temperature"))
    most_bonus = alpha and alpha * temperature * np.log(read_network(run.path).architecture.actions)
    assert_run(run, expected["resumed"], most_bonus)
    assert_answers(run, expected["probe"], expected["resumed_answers"])
    assert {path.name for path in run.path.iterdir()} >= set(expected["resumed_files"])


@each_of("runs")
def test_a_run_and_its_networks_open(stored, release, name):
    assert_opens(stored / "runs" / name, EXPECTED[release]["runs"][name])


@each_of("runs", but=("e1411e1", "normalised"))
def test_a_run_resumes_as_it_did_in_its_release(stored, release, name):
    assert_resumes(stored / "runs" / name, EXPECTED[release]["runs"][name], release)


def test_a_run_whose_wrappers_were_not_saved_goes_on(unpacked):
    """The first release did not save a wrapper's statistics, so its own resume is no model."""
    before = read_logs(shutil.copytree(unpacked / "e1411e1/runs/normalised", "run"))
    run = train(resume="run", max_steps=0)
    assert [row["step"] for row in run.results] == [120, 240]
    for name, rows in before.items():
        assert read_logs(run)[name][: len(rows)] == rows


@each_release
@pytest.mark.parametrize("name", ["dqn", "ppo", "doubles"])
def test_a_run_that_was_saved_again_still_resumes_so(stored, release, name):
    """The folder then has old files beside new ones."""

    class Stop(glueq.Callback):
        def on_step(self, progress, step):
            if progress.step >= 200:
                progress.stop()

    expected = EXPECTED[release]["runs"][name]
    folder = shutil.copytree(stored / "runs" / name, "twice")
    train(resume=folder, callbacks=[Stop()], **expected["changes"])
    assert_resumes(folder, expected, release)


def assert_repeats(run, folder, release):
    """A limit ended the stored run, and its release did not evaluate the last network."""
    record = record_run(folder)
    assert len(run.results) == len(record["logs"]["results.csv"]) + 1
    for name in record["logs"].keys() & {"results.csv", "info.csv"}:
        lines = (run.path / name).read_text().splitlines(keepends=True)
        (run.path / name).write_text("".join(lines[: 1 + len(record["logs"][name])]))
    if record["networks"].pop("network_best.pkl", None):
        (run.path / "network_best.pkl").unlink()
    assert_run(run, record)


@each_release
@pytest.mark.parametrize("name", ["dqn", "sarsa", "ppo", "ddpg", "random", "c51", "demonstrations"])
def test_a_config_that_was_copied_elsewhere_repeats_its_run(stored, release, name):
    folder = stored / "runs" / name
    inputs = {"demonstrations": stored / "cartpole.demo"} if name == "demonstrations" else {}
    run = train(config=shutil.copy(folder / "config.toml", "repeat.toml"), run_dir="run", **inputs)
    assert_repeats(run, folder, release)


@pytest.mark.parametrize(
    ("release", "name"), [("adce6e4", "doubles"), ("adce6e4", "doubles_version_1")]
)
def test_a_new_run_warns_that_it_lacks_an_old_preprocessing(stored, release, name):
    folder = stored / "runs" / name
    config = shutil.copy(folder / "config.toml", "repeat.toml")
    with logged() as said:
        run = train(config=config, env=f"{folder}/code/env/user_tasks.py:Doubles", run_dir="run")
    assert_repeats(run, stored / "runs/doubles", release)
    assert any("preprocessing_version 1" in each for each in said) == (name != "doubles")


@each_of("from_networks")
def test_a_new_run_starts_from_a_network(stored, release, name):
    network = stored / "runs" / name / "network_file_1.pkl"
    run = train(nn_file=network, epochs=1, run_dir="run", **REPEATABLE)
    assert_run(run, EXPECTED[release]["from_networks"][name])


@each_release
def test_a_tabular_run_exports_the_same_policies(stored, release):
    run = train(resume=shutil.copytree(stored / "runs/tabular", "run"), max_episodes=0)
    (export,) = stored.glob("finished_tabular/Tiger*.pkl")
    old, new = (pickle.loads(path.read_bytes()) for path in (export, run.path / export.name))
    summary = yaml.safe_load((run.path / export.name).with_suffix(".yaml").read_text())
    for policy in ("final", "baseline"):
        np.testing.assert_allclose(new[f"{policy}_policy"], old[f"{policy}_policy"], 1e-6)
        assert summary[f"{policy}_performance"] == pytest.approx(old[f"{policy}_performance"])


@each_release
def test_a_finished_run_is_extended(stored, release):
    before = read_logs(shutil.copytree(stored / "finished_tabular", "run"))["results.csv"]
    *earlier, added = read_logs(train(resume="run", epochs=3))["results.csv"]
    assert [{column: row[column] for column in before[0]} for row in earlier] == before
    assert added["epoch"] == "3"


@each_release
def test_a_report_has_the_stored_scores(stored, release):
    for name in ("dqn", "ppo", "tabular"):
        (games,) = glueq.report(stored / "runs" / name)["raw_scores"].values()
        last = EXPECTED[release]["runs"][name]["results"][-1]
        assert list(games.values()) == [[pytest.approx(last["reward_per_epoch"])]]


@each_release
def test_a_sweep_goes_on_where_it_stopped(stored, release):
    expected = EXPECTED[release]["sweep"]
    shutil.copytree(stored / "sweep", "sweep")
    result = run_glueq(*expected["arguments"], "--dry-run")
    assert result.returncode == 0, result.stderr
    assert "1 done already, 1 to resume, 1 to start" in result.stdout
    (stopped,) = Path("sweep").glob("runs/*seed2")
    assert_opens(stopped, expected)
    assert_resumes(stopped, expected, release)
