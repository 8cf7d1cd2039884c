import gzip
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import glueq
from glueq.common.errors import BadInputError
from glueq.storage import inert_pickle, network_file
from glueq.storage.network_file import read_network, write_network

from support import ROOT

SAMPLE = ROOT / "tests" / "data" / "formats" / "network_v1.pkl"
PATH = Path("network.pkl")


def sample_state():
    return pickle.loads(SAMPLE.read_bytes())


def refusal(content):
    PATH.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
    with pytest.raises(BadInputError) as caught:
        read_network(PATH)
    message = str(caught.value)
    assert str(PATH) in message and "\n" not in message
    return message


def assert_is_sample(network):
    np.testing.assert_equal(network.to_state(), read_network(SAMPLE).to_state())


def test_the_stored_sample_of_version_1_gives_its_q_values():
    batch = (np.arange(2 * 2 * 8 * 5) * 37 % 256).astype(np.uint8).reshape(2, 2, 8, 5)
    expected = [[1.30965, -5.02306, 1.30083], [3.13966, -3.18317, 2.2065]]  # by NumPy
    np.testing.assert_allclose(glueq.load_network(SAMPLE).q_values(batch), expected, atol=1e-4)
    network = read_network(SAMPLE)
    assert (network.version, network.step, network.task.name) == (2, 1234, "glueq/Catch-v0")


def test_round_trip():
    write_network(PATH, read_network(SAMPLE))
    assert_is_sample(read_network(PATH))
    written, sample = pickle.loads(PATH.read_bytes()), sample_state()
    assert written["version"] == 2
    for name in sample.keys() - {"version", "architecture", "task"}:
        np.testing.assert_equal(written[name], sample[name])


def test_plain_pickle_opens_a_file_without_glueq():
    write_network(PATH, read_network(SAMPLE))
    program = (
        "import pickle, sys; sys.modules['glueq'] = None;"
        f"print(pickle.load(open({str(PATH)!r}, 'rb'))['weights']['output.bias'].shape)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "(4,)"
    # Not NumPy 2's own form of an array, which NumPy 1.24 cannot open.
    assert {name.dotted for name in inert_pickle.parse(PATH.read_bytes()).names} == {
        "numpy.ndarray"
    }


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_file_saved_again_by_plain_pickle_opens(protocol):
    state = sample_state()
    state["weights"]["output.weight"] = np.asfortranarray(state["weights"]["output.weight"], "f8")
    PATH.write_bytes(pickle.dumps(state, protocol))
    network = read_network(PATH)
    assert_is_sample(network)
    assert network.weights["output.weight"].dtype == np.float32


@pytest.mark.parametrize("name", ["network.pkl.gz", "network.pkl"])
def test_gzip_is_known_by_its_content(name):
    Path(name).write_bytes(gzip.compress(SAMPLE.read_bytes()))
    assert_is_sample(read_network(name))


def test_a_folder_stands_for_its_best_network(tmp_path):
    with pytest.raises(BadInputError, match="folder without a network_best"):
        read_network(tmp_path)
    write_network(tmp_path / "network_best.pkl", read_network(SAMPLE))
    assert_is_sample(read_network(tmp_path))


@pytest.mark.parametrize("path", ["absent.pkl", "x" * 5000, "~no-such-user/network.pkl"])
def test_a_missing_file(path):
    with pytest.raises(BadInputError, match="cannot read the network file"):
        read_network(path)


def test_files_that_are_empty_cut_off_or_foreign():
    content = SAMPLE.read_bytes()
    assert "is empty" in refusal(b"")
    for length in (1, 2, 100, len(content) // 2, len(content) - 1):
        assert "cut off" in refusal(content[:length])
    assert "cut off" in refusal(gzip.compress(content)[:-20])
    for foreign in (b"epoch,num_episodes\n1,2\n", b"\x89PNG\r\n\x1a\n", b"PK\x03\x04" + bytes(60)):
        assert "not a pickle" in refusal(foreign)
    for foreign in ([1, 2], {"weights": {}}, np.zeros(3), {"format": np.zeros(3)}):
        assert "not a glueq network file" in refusal(foreign)


def test_a_file_over_the_size_limit_is_refused_unread():
    with PATH.open("wb") as file:
        file.truncate(network_file.MAX_FILE_BYTES + 1)  # sparse
    with pytest.raises(BadInputError, match="larger than the limit of 1024 MiB"):
        read_network(PATH)


def test_a_gzip_bomb_is_unpacked_only_up_to_the_limit(monkeypatch):
    monkeypatch.setattr(network_file, "MAX_FILE_BYTES", 2**20)
    # Reading to its end would find it cut off instead.
    bomb = gzip.compress(bytes(2**22)) * 20
    assert "larger than the limit of 1 MiB" in refusal(bomb[:-4])


@pytest.mark.parametrize("close", [pickle.TUPLE1, pickle.APPEND])
def test_a_file_that_is_too_deep(close):
    opening = pickle.EMPTY_LIST * 20_001 if close == pickle.APPEND else pickle.NONE
    assert "nested more than 32 deep" in refusal(opening + close * 20_000 + pickle.STOP)


def test_a_file_with_too_many_operations(monkeypatch):
    monkeypatch.setattr(inert_pickle, "MAX_OPERATIONS", 1000)
    assert "more than 1,000 pickle operations" in refusal([None] * 1000)


@pytest.mark.parametrize("as_key", [False, True])
def test_a_file_that_unfolds_exponentially(monkeypatch, as_key):
    monkeypatch.setattr(inert_pickle, "MAX_OPERATIONS", 10_000)
    value = ()
    for _ in range(25):
        value = (value,) * 10
    content = pickle.dumps(value, 2)[2:-1]
    if as_key:  # which Python itself would hash for ever
        content = pickle.EMPTY_DICT + content + pickle.NONE + pickle.SETITEM
    assert "unfolds" in refusal(content + pickle.STOP)


@pytest.mark.parametrize("part", [np.zeros(1000), "x" * 8000])
def test_a_large_part_that_is_shared_counts_each_time(monkeypatch, part):
    monkeypatch.setattr(inert_pickle, "MAX_ARRAY_BYTES", 100_000)
    assert "unfolds" in refusal([part] * 20)


def test_numbers_that_would_make_hashing_slow():
    assert "4096 bits" in refusal({2**5000: 0})
    assert "collide" in refusal({n * sys.hash_info.modulus: 0 for n in range(100)})


def test_keys_of_every_plain_kind_come_back():
    table = {((1, 2), 3): "nested", (): 0, 7: 1, 0.5: 2, None: 3, b"x": 4, np.int64(9): 5}
    assert inert_pickle.loads(inert_pickle.dumps(table)) == table
    array_as_key = pickle.EMPTY_DICT + pickle.dumps(np.zeros(2), 3)[2:-1] + b"Ns."
    assert "key that cannot be one" in refusal(array_as_key)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_callable_is_named_and_not_called(protocol):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("made",)

    message = refusal(pickle.dumps(sample_state() | {"settings": {"seed": Trap()}}, protocol))
    assert f"names the callable {os.mkdir.__module__}.mkdir" in message
    assert not Path("made").exists()


def test_an_array_of_objects_is_refused():
    assert "not numeric" in refusal(sample_state() | {"weights": {"x": np.array([None])}})


def test_a_newer_version_is_refused_by_name():
    message = refusal({"format": "glueq-network", "version": 3, "architecture": "all new"})
    assert "network file version 3" in message and "up to version 2" in message


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("version", "1", "no valid network file version"),
        ("agent", "other", "unknown agent 'other'"),
        ("step", 2**70, "step"),
        ("settings", {"seed": np.zeros(2)}, "damaged"),
        ("weights/output.bias", np.zeros(5), "output.bias does not fit"),
        ("weights/output.bias", np.full(4, 1e300), "NaN or infinity"),
        ("weights/extra", np.zeros(4), "extra does not fit"),
        ("weights/branch1_input.deviation", np.zeros(()), "not positive"),
        ("task/observations/shape", (9, 5), "does not fit its observations"),
        ("task/observations/dtype", "object", "does not fit its observations"),
        ("task/observations/low", (), "does not fit its observations"),
        ("task/observations", {"type": "discrete", "count": 40}, "does not fit its observations"),
        ("task/actions/count", 4, "3 outputs do not fit"),
        ("task/actions/first", 2**63 - 1, "not discrete"),
        ("task/action_codes", (0, 1), "3 outputs do not fit"),
    ],
)
def test_parts_that_disagree(place, value, message):
    state = part = sample_state()
    *parents, last = place.split("/")
    for key in parents:
        part = part[key]
    part[last] = value
    assert message in refusal(state)
