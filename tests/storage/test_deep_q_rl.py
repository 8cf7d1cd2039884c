import gzip
from pathlib import Path

import numpy as np
import pytest

import glueq
from glueq.common.errors import BadInputError
from glueq.storage import inert_pickle
from glueq.storage.network_file import read_network

import old_pickles as old

RANDOM = np.random.default_rng(1)
SCREENS = RANDOM.integers(0, 256, (3, 2, 14, 12), np.uint8)
RAM = RANDOM.integers(0, 256, (3, 2, 128), np.uint8)


def saved(root):
    path = Path("network_file_1.pkl")
    path.write_bytes(old.dumps(root))
    return path


def trunk(make, name=old.CPU, below=None, **state):
    layer = make.convolution(name, below or make.input(2, 14, 12), 3, 4, 2, **state)
    return make.convolution(name, layer, 5, 2, 2, **state)


def small_network(name=old.CPU, on_gpu=False, **state):
    make = old.Builder(on_gpu)
    return make.output(make.dense(trunk(make, name, **state), 7), 4)


def assert_computes(root, batch, expected):
    assert np.ptp(expected, axis=0).min() > 0.01  # or the inputs would not matter
    np.testing.assert_allclose(glueq.load_network(saved(root)).q_values(batch), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["linear", "nips_cpu", "just_ram"])
def test_theanos_files_give_their_recorded_q_values(name):
    network = glueq.load_network(old.theano_file(f"{name}.pkl.gz"))
    with np.load(old.theano_file(f"{name}.npz")) as recorded:
        q_values = network.q_values(recorded["inputs"])
        np.testing.assert_allclose(q_values, recorded["q_values"], rtol=0, atol=1e-4)


def test_theanos_file_opens_unzipped_and_gives_its_settings():
    Path("plain.pkl").write_bytes(gzip.decompress(old.theano_file("linear.pkl.gz").read_bytes()))
    network = read_network("plain.pkl")
    assert (network.task, network.step, network.test_epsilon) == (None, None, 0.05)
    expected = {"preset": "nature", "network_type": "linear", "discount": 0.99, "batch_size": 2}
    assert network.settings.items() >= expected.items()
    assert network.settings["freeze_interval"] == 3 * 4  # it counts updates, and glueq steps


@pytest.mark.parametrize(
    ("name", "on_gpu", "state"),
    [
        (old.CPU, False, {}),
        (old.CPU, False, {"flip_filters": False}),
        (old.CPU, True, {"strides": (2, 2), "border_mode": "valid"}),
        (old.CUDNN, True, {}),
        (old.CUDNN, True, {"flip_filters": True}),
        (old.CUDA_CONVNET, True, {"dimshuffle": True, "flip_filters": False}),
        (old.CUDA_CONVNET, True, {"dimshuffle": False, "flip_filters": True}),
    ],
)
def test_each_of_lasagnes_convolutions(name, on_gpu, state):
    output = small_network(name, on_gpu, **state)
    assert_computes(old.learner(output), SCREENS, old.forward(output, SCREENS / 255))


def test_the_target_network_is_not_the_one_that_is_read():
    output = small_network()
    root = old.learner(output, next_l_out=small_network(old.CUDNN))
    assert_computes(root, SCREENS, old.forward(output, SCREENS / 255))


@pytest.mark.parametrize("kind", [old.FIRST_GPU, old.FIRST_CPU, "linear"])
def test_cnn_q_learner(kind):
    make = old.Builder(on_gpu=True, first_era=True)
    layer = make.input(2, 14, 12)
    if kind == old.FIRST_GPU:
        layer = trunk(make, kind, old.passing("cc_layers.ShuffleBC01ToC01BLayer", layer))
        layer = make.dense(old.passing("cc_layers.ShuffleC01BToBC01Layer", layer), 7)
    elif kind == old.FIRST_CPU:
        layer = make.dense(trunk(make, kind, layer), 7)
    output = make.output(layer, 4, bias=kind != "linear")
    root = old.first_learner(output, scale_input_by=100.0, _discount=np.float64(0.9), decay=0.5)

    assert_computes(root, SCREENS, old.forward(output, SCREENS / 100))
    expected = {"preset": "nips", "discount": 0.9, "rms_decay": 0.5, "frame_pooling": "none"}
    assert read_network(saved(root)).settings.items() >= expected.items()


@pytest.mark.parametrize("ram_first", [False, True])
@pytest.mark.parametrize("big", [False, True])
def test_a_mixed_network_reads_the_screens_and_the_latest_ram(big, ram_first):
    make = old.Builder()
    ram = make.dense(make.dense(make.input(128), 9), 8) if big else make.input(128)
    parts = [make.dense(trunk(make), 7), ram]
    layer = old.joined(*(parts[::-1] if ram_first else parts))
    output = make.output(make.dense(layer, 6) if big else layer, 4)
    expected = old.forward(output, SCREENS / 255, RAM[:, -1] / 256)
    assert_computes(old.learner(output), {"screen": SCREENS, "ram": RAM}, expected)


def test_dropout_is_left_out():
    make, dropout = old.Builder(), "lasagne.layers.noise.DropoutLayer"
    hidden = make.dense(old.passing(dropout, make.input(128)), 9, bias=False)
    output = make.output(old.passing(dropout, hidden), 4)
    assert_computes(old.learner(output), RAM[:, 0], old.forward(output, ram=RAM[:, 0] / 256))


def test_arrays_of_any_order_and_precision():
    output = small_network()
    output.state["W"] = old.shared(np.asfortranarray(output.weights.astype(">f8")))
    assert_computes(old.learner(output), SCREENS, old.forward(output, SCREENS / 255))


def test_the_nature_shape_implies_the_nature_script():
    make = old.Builder()
    layer = make.input(1, 36, 36)
    for filters, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
        layer = make.convolution(old.CUDNN, layer, filters, size, stride)
    root = old.learner(make.output(make.dense(layer, 512), 4), gamma=0.9, freeze_interval=10_000)
    expected = {"preset": "nature", "network_type": "nature", "resize_method": "scale"}
    expected |= {"discount": 0.9, "freeze_interval": 40_000, "clip_delta": 0}
    assert read_network(saved(root)).settings.items() >= expected.items()


def test_a_policy_crops_screens_for_the_nips_shape():
    from glueq.common import frames

    output = old.nips_network(18)
    policy = glueq.load_policy(saved(old.learner(output)))
    for screen in np.random.default_rng(0).integers(0, 256, (4, 210, 160), np.uint8):
        stack = np.stack([frames.resize(screen, "crop")] * 4)[np.newaxis]
        policy.reset()
        assert policy.act(screen) == old.forward(output, stack / 255).argmax()


@pytest.mark.parametrize(
    "name",
    ["os.mkdir", "posix.system", "__builtin__.eval", "numpy.load", "theano_like.Thing"],
)
def test_a_name_that_no_real_file_has_is_refused(name):
    with pytest.raises(BadInputError, match=f"names the callable {name},"):
        read_network(saved(old.learner(small_network(), extra=old.Call(name, ("made",)))))
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pad": (1, 1)}, "padded"),
        ({"border_mode": "same"}, "padded"),
        ({"stride": (2, 1)}, "one stride"),
        ({"stride": (1, 1)}, "does not fit its architecture"),
        ({"nonlinearity": old.Reference("lasagne.nonlinearities.tanh")}, "nonlinearity tanh"),
        ({"nonlinearity": old.Reference("lasagne.nonlinearities.linear")}, "rectified"),
        ({"b": old.shared(np.zeros((5, 3, 2), "f4"))}, "biases of shape"),
        ({"b": old.shared(np.full(5, np.nan, "f4"))}, "NaN"),
        ({"W": None}, "missing"),
    ],
)
def test_a_layer_that_would_compute_something_else_is_refused(change, message):
    output = small_network()
    output.state["input_layer"].state["input_layer"].state.update(change)
    with pytest.raises(BadInputError, match=message):
        read_network(saved(old.learner(output)))


def test_an_unknown_layer_is_named():
    output = small_network()
    output.state["input_layer"] = old.passing("lasagne.layers.Pool", output.state["input_layer"])
    with pytest.raises(BadInputError, match="the class Pool"):
        read_network(saved(old.learner(output)))


def test_layers_that_run_in_a_circle_are_refused():
    output = small_network()
    output.state["input_layer"].state["input_layer"] = output
    with pytest.raises(BadInputError, match="more than 32 layers"):
        read_network(saved(old.learner(output)))


def test_an_array_that_every_layer_shares_counts_each_time(monkeypatch):
    make = old.Builder()
    layer = first = make.dense(make.input(128), 128)
    for _ in range(10):
        layer = old.Layer(first.name, first.state | {"input_layer": layer}, weights=first.weights)
    path = saved(old.learner(make.output(layer, 4)))
    monkeypatch.setattr(inert_pickle, "MAX_ARRAY_BYTES", 3 * path.stat().st_size)
    with pytest.raises(BadInputError, match="unfolds"):
        read_network(path)
