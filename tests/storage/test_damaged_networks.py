"""However a file is damaged, it is either refused in one line or opens to a network that runs."""

import collections
import gzip
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glueq.agent.deploy.api import Policy
from glueq.agent.networks import compatibility
from glueq.cli import main
from glueq.common.errors import BadInputError
from glueq.glue.spaces import Box, from_row, leaves
from glueq.storage.network_file import read_network, write_network

import old_pickles as old
from support import ROOT

NATIVE = (ROOT / "tests" / "data" / "formats" / "network_v1.pkl").read_bytes()
PATH = Path("damaged.pkl")

ODD_VALUES = st.sampled_from(
    [
        *(None, True, -1, 0, 1, 2, 3, 5, 84, 2**24, 2**70, 0.0, 1e-300, 1e300, np.nan, np.inf),
        *("", "x", "a\nb", "\0", "~nobody-at-all", "classic", "atari", "os:getcwd", b"bytes"),
        *("picture", "vector", "one_hot", "float32", "bool", "dict", "discrete", "CartPole-v1"),
        *((), (1,), (40,), (5, 8), (8, 5, 1), (8, 5, 3), (-8, -5), ("x",), [None], {}, {"x": 1}),
        *(np.zeros(0), np.zeros(4), np.ones((2, 2), bool), np.float32(2)),
        {"type": "discrete", "count": 3, "first": 5},
        {"type": "multi_discrete", "shape": (1,), "counts": (3,), "firsts": ()},
        {"type": "tuple", "parts": ({"type": "discrete", "count": 3},)},
        {"type": "dict", "parts": {}},
    ]
)


def mixed_learner():
    make = old.Builder(on_gpu=True)
    screen = make.convolution(old.CUDNN, make.input(2, 6, 5), 2, 3, 2)
    output = make.output(old.joined(make.dense(screen, 3), make.input(4)), 3)
    return old.learner(output, discount=0.9, freeze_interval=3, lr=np.float32(0.5))


def first_learner():
    make = old.Builder(first_era=True)
    output = make.output(make.convolution(old.FIRST_GPU, make.input(2, 6, 5), 2, 3, 2), 3)
    return old.first_learner(output, scale_input_by=255.0)


def with_one_part_changed(root, data, replacements):
    """Sets, or deletes, one entry of one of the dictionaries that `root` leads to."""
    places, seen, queue = [], set(), collections.deque([root])
    while queue:
        value = queue.popleft()
        if isinstance(value, old.Instance) and value not in seen:
            seen.add(value)
            queue.append(value.state)
        elif isinstance(value, dict):
            places += [(value, key) for key in value]
            queue += value.values()
        elif isinstance(value, list | tuple):
            queue += value
    part, key = places[data.draw(st.integers(0, len(places) - 1))]
    if data.draw(st.integers(0, 9)):
        part[key] = data.draw(replacements(places))
    else:
        del part[key]
    return root


def assert_refused_or_usable(content):
    PATH.write_bytes(content)
    try:
        network = read_network(PATH)
    except BadInputError as error:
        assert "\n" not in str(error)
        return
    space = compatibility.observation_space(network)
    row = {
        name: np.zeros(leaf.shape) if isinstance(leaf, Box) else np.reshape(leaf.firsts, leaf.shape)
        for name, leaf in leaves(space).items()
    }
    with warnings.catch_warnings(action="ignore"):  # damaged weights may overflow
        action = Policy(network, "cpu", 0.0, 0).act(from_row(space, row))
    assert action is not None


@pytest.mark.parametrize(
    "content",
    [
        NATIVE,
        gzip.compress(NATIVE, mtime=0),
        old.dumps(mixed_learner()),
        old.dumps(first_learner()),
    ],
    ids=["native", "gzipped", "mixed", "first"],
)
@given(data=st.data())
def test_damaged_bytes(content, data):
    damaged = bytearray(content)
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        patch = data.draw(st.binary(max_size=4))
        damaged[start : start + data.draw(st.sampled_from([len(patch), len(patch), 0, 9]))] = patch
    assert_refused_or_usable(bytes(damaged))


@settings(max_examples=250)
@given(data=st.data())
def test_a_native_file_with_a_changed_part(data):
    state = with_one_part_changed(pickle.loads(NATIVE), data, lambda _: ODD_VALUES)
    assert_refused_or_usable(pickle.dumps(state))


@pytest.mark.parametrize("make", [mixed_learner, first_learner])
@given(data=st.data())
def test_an_old_file_with_a_changed_part(make, data):
    def replacements(places):
        others = [part[key] for part, key in places if isinstance(part[key], old.Instance)]
        return ODD_VALUES | st.integers(0, len(others) - 1).map(others.__getitem__)

    assert_refused_or_usable(old.dumps(with_one_part_changed(make(), data, replacements)))


@given(data=st.data())
def test_eval_scores_or_refuses_a_file_with_a_changed_task(data, capsys):
    state = pickle.loads(NATIVE)
    with_one_part_changed([state["task"], state["settings"]], data, lambda _: ODD_VALUES)
    PATH.write_bytes(pickle.dumps(state))
    status = main(["eval", str(PATH), "--episodes=1", "--threads=1"])
    errors = capsys.readouterr().err
    assert status == 0 or (status == 2 and errors.count("\n") == 1), errors


def test_a_flipped_bit_anywhere_is_named_but_a_deliberate_change_opens(capsys):
    PATH.write_bytes(NATIVE)
    write_network(PATH, read_network(PATH))
    whole = PATH.read_bytes()
    for place in (*range(0, len(whole), 37), *range(len(whole) - 90, len(whole))):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << place % 8
        PATH.write_bytes(gzip.compress(damaged) if place % 2 else damaged)
        with pytest.raises(BadInputError, match="is damaged: it does not match its checksum"):
            read_network(PATH)
    assert main(["eval", str(PATH)]) == 2
    assert "damaged.pkl is damaged" in capsys.readouterr().err
    PATH.write_bytes(pickle.dumps(pickle.loads(whole) | {"step": 7}))
    assert read_network(PATH).step == 7
