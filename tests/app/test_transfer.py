"""Starting from some layers of another network."""

from pathlib import Path

import numpy as np
import pytest

from glueq.agent.config import NetworkSettings, QNetworkSettings, Transfer
from glueq.agent.networks import layouts, transfer
from glueq.agent.networks.initialization import initial_weights
from glueq.cli import main
from glueq.common.errors import BadInputError
from glueq.common.notices import collected_notices
from glueq.glue.spaces import FRAME_SPACE, Box
from glueq.storage.network_file import NetworkFile, read_network

import old_pickles as old
from support import CATCH, TINY_ATARI, flags, outcome, train_in_process

ATARI = TINY_ATARI | {"epochs": 1, "steps_per_epoch": 48, "replay_start_size": 24}
ATARI |= {"test_length": 0, "num_envs": 1, "precision": "fp32"}
FIRST_LAYER = Transfer(transfer_layers="1")
SHORT_CATCH = CATCH | {"steps_per_epoch": 100, "test_length": 0, "threads": 1}


def untrained(observations=FRAME_SPACE, **settings):
    architecture = layouts.plan_architecture(observations, 4, NetworkSettings(**settings))
    weights = initial_weights(
        architecture, NetworkSettings(network_type="fast"), np.random.default_rng(0)
    )
    return NetworkFile(
        architecture=architecture,
        weights=weights,
        task=None,
        step=None,
        test_epsilon=0,
        settings=settings,
    )


def taken_from(donor, **settings):
    chosen = QNetworkSettings.take_from({"network_type": "nips"} | settings)
    architecture = layouts.plan_architecture(FRAME_SPACE, 6, chosen)
    return transfer.transferred_weights(architecture, donor, Transfer.take_from(settings), chosen)


def equal_layers(first, second):
    names = {name.partition(".")[0] for name in first.weights if name.endswith(".weight")}
    return {
        name
        for name in names
        if all(
            np.array_equal(first.weights[key], second.weights.get(key))
            for key in (f"{name}.weight", f"{name}.bias")
        )
    }


@pytest.fixture(scope="module")
def nips():
    return untrained(network_type="nips")


@pytest.mark.parametrize("spelling", ["13", "1,3", " 3, 1 ", "1 3 3"])
def test_only_the_chosen_layers_are_taken(nips, spelling):
    names = [
        f"{layer}.{part}" for layer in ("branch1_conv1", "dense1") for part in ("weight", "bias")
    ]
    weights = taken_from(nips, transfer_layers=spelling)
    np.testing.assert_equal(weights, {name: nips.weights[name] for name in names})


@pytest.mark.parametrize("direction", [1, -1])
def test_only_the_first_layers_kernels_are_rotated(nips, direction):
    weights = taken_from(nips, transfer_layers="12", rotate_kernels=direction)
    new, before = weights["branch1_conv1.weight"], nips.weights["branch1_conv1.weight"]
    for i, j in np.ndindex(8, 8):
        row, column = (7 - j, i) if direction == 1 else (j, 7 - i)
        np.testing.assert_equal(new[:, :, i, j], before[:, :, row, column])
    np.testing.assert_equal(weights["branch1_conv2.weight"], nips.weights["branch1_conv2.weight"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"transfer_layers": "4"}, "below the output are 1, 2, 3$"),
        ({"transfer_layers": "0"}, "below the output"),
        ({"transfer_layers": "conv"}, "below the output"),
        ({"transfer_layers": ","}, "below the output"),
        ({"transfer_layers": "2", "rotate_kernels": 1}, "needs a convolution as layer 1"),
        ({"transfer_layers": "1", "phi_length": 2}, "2×8×8.*4×8×8.*--phi-length 4 would"),
        ({"transfer_layers": "3", "network_type": "fast"}, "layer 3.*--network-type nips would"),
        ({"transfer_layers": "4", "network_type": "fast"}, "layer 4.*missing"),
    ],
)
def test_layers_that_cannot_be_taken(nips, settings, message):
    with pytest.raises(BadInputError, match=message):
        taken_from(nips, **settings)


def test_a_layer_that_read_divided_ram_computes_the_same_from_raw_bytes():
    make = old.Builder()
    hidden = make.dense(make.input(128), 128)
    Path("ram.pkl").write_bytes(old.dumps(old.learner(make.output(hidden, 18))))
    settings = QNetworkSettings(network_type="dense", phi_length=1)
    architecture = layouts.plan_architecture(Box((128,), "float32"), 4, settings)
    weights = transfer.transferred_weights(
        architecture, read_network("ram.pkl"), FIRST_LAYER, settings
    )
    np.testing.assert_equal(weights["dense1.weight"], hidden.weights.T / 256)


def test_frozen_layers_of_an_old_file_stay_fixed_under_the_fast_preset(capsys):
    Path("old.pkl").write_bytes(old.dumps(old.learner(old.nips_network(4))))
    settings = ATARI | {"transfer_from": "old.pkl", "transfer_layers": 12, "run_dir": "run"}
    assert (
        main(["train", "--transport=in-process", "--freeze-transferred", *flags(**settings)]) == 0
    )
    trained = read_network("run")
    assert equal_layers(trained, read_network("old.pkl")) == {"branch1_conv1", "branch1_conv2"}
    assert not trained.architecture.branches[0].normalised
    printed = " ".join("".join(capsys.readouterr()).split())
    assert "--normalise-observations is false" in printed
    assert "trained without LayerNorm" in printed


def test_a_first_layer_that_read_frames_is_not_given_their_differences(capsys):
    Path("old.pkl").write_bytes(old.dumps(old.learner(old.nips_network(4))))
    settings = ATARI | {"transfer_from": "old.pkl", "transfer_layers": 1, "network_type": "pooled"}
    assert main(["train", "--transport=in-process", *flags(**settings)]) == 2
    refusal = " ".join(capsys.readouterr().err.split())
    assert "on frame differences" in refusal and "--network-type nips would match" in refusal


def test_layers_from_another_game_are_copied_and_then_trained():
    donor = train_in_process(**ATARI, rom="breakout", seed=1)
    taking = ATARI | {"rom": "pong", "transfer_from": donor, "transfer_layers": "1,2,3,4"}
    copied = read_network(train_in_process(**taking, learning_rate=0).path)
    hidden = {layer.name for layer in copied.architecture.layers()[:-1]}
    assert equal_layers(copied, read_network(donor.path)) == hidden
    assert (copied.task.name, copied.architecture.actions, copied.step) == ("pong", 6, 48)
    assert not equal_layers(read_network(train_in_process(**taking).path), copied)


def test_layers_stay_frozen_across_a_resume_that_has_no_donor():
    donor = train_in_process(**SHORT_CATCH, seed=1, normalise_observations=False).path
    taking = SHORT_CATCH | {"transfer_from": donor, "transfer_layers": 1, "momentum": 0.5}
    whole = train_in_process(**taking, freeze_transferred=True)
    broken = train_in_process(**taking | {"epochs": 1}, freeze_transferred=True)
    donated = read_network(donor)
    donor.rename("elsewhere")
    train_in_process(resume=broken, epochs=2)

    assert outcome(broken) == outcome(whole)
    first, last = (read_network(whole.path / f"network_file_{n}.pkl") for n in (1, 2))
    assert equal_layers(first, last) == equal_layers(last, donated) == {"branch1_conv1"}


def test_a_flag_that_changes_the_first_layers_input_is_obeyed_with_a_notice(nips):
    settings = QNetworkSettings(network_type="nips", normalise_observations=True)
    architecture = layouts.plan_architecture(FRAME_SPACE, 4, settings)
    with collected_notices() as notices:
        transfer.log_cautions(nips.architecture, nips, FIRST_LAYER, settings)
        assert not notices
        transfer.log_cautions(architecture, nips, FIRST_LAYER, settings)
    (notice,) = notices
    assert "--normalise-observations false" in notice
