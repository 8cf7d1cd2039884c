import contextlib

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from glueq.common.errors import ProtocolError
from glueq.glue.messages import State, TimeSteps
from glueq.glue.zmq import protocol
from glueq.glue.zmq.protocol import Codec

numeric_arrays = arrays.arrays(
    st.sampled_from(["?", "u1", "i2", ">i4", "i8", "f2", "f4", ">f8"]),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
)
plain_data = st.recursive(
    st.none() | st.integers(-(2**63), 2**63) | st.text() | st.binary() | numeric_arrays,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
OUTCOMES = TimeSteps(
    {"": np.ones((2, 3), "f4")}, [0.5, 1], [0, 1], [False] * 2, [False] * 2, [4, 4]
)


def read(frames, body_type):
    reader = Codec()
    call, body = reader.open(frames)
    return call, reader.decode(body, frames, body_type)


@given(plain_data)
def test_plain_data_comes_back_as_it_went(value):
    call, state = read(Codec().encode("save", {"value": value}), State)
    assert call == "save"
    np.testing.assert_equal(state["value"], value)


def test_an_array_is_one_frame_of_its_little_endian_bytes():
    header, frame = Codec().encode("step", np.array([[1, 2], [3, 4]], ">u2").T)
    assert frame == bytes([1, 0, 3, 0, 2, 0, 4, 0])
    assert header == b"\x92\xa4step\xd7\x01\x92\xa3<u2\x92\x02\x02"


@given(st.data())
def test_damage_gives_a_refusal_or_a_well_typed_message(data):
    frames = Codec().encode("step", OUTCOMES)
    header = bytearray(frames[0])
    for _ in range(data.draw(st.integers(1, 3))):
        header[data.draw(st.integers(0, len(header) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(ProtocolError):
        outcomes = read([bytes(header), *frames[1:]], TimeSteps)[1]
        assert (outcomes.rewards.dtype, outcomes.rewards.ndim) == (float, 1)
        assert all(isinstance(column, np.ndarray) for column in outcomes.observations.values())


def test_every_cut_off_message_is_refused():
    header, array = Codec().encode("step", OUTCOMES)
    cuts = [[header[:size], array] for size in range(len(header))]
    for frames in [*cuts, [header], [header, array[:-1]], [header, array, array]]:
        with pytest.raises(ProtocolError):
            read(frames, TimeSteps)


@pytest.mark.parametrize(
    "description", [("<f8", [2**40, 2**40]), ("|O", [1]), ("<f8", [-1, -1]), ("<f8", [1] * 99)]
)
def test_a_false_array_description_allocates_nothing(description):
    array = msgspec.msgpack.Ext(1, msgspec.msgpack.encode(description))
    with pytest.raises(ProtocolError):
        read([msgspec.msgpack.encode(("save", {"x": array})), bytes(8)], State)


def test_a_bottomless_header_is_refused():
    with pytest.raises(ProtocolError, match="malformed"):
        read([b"\x92\xa4save" + b"\x91" * 1_000_000 + b"\xc0"], State)


def test_an_array_that_outgrows_a_frame_takes_several(monkeypatch):
    monkeypatch.setattr(protocol, "MAX_FRAME_BYTES", 2000)
    state = {"large": np.arange(999.0).reshape(3, -1), "empty": np.zeros(0), "small": np.ones(2)}
    frames = Codec().encode("save", state)
    assert max(map(len, frames)) < 2000
    np.testing.assert_equal(read(frames, State), ("save", state))


def test_the_sender_keeps_the_limits_too(monkeypatch):
    monkeypatch.setattr(protocol, "MAX_FRAME_BYTES", 100)
    with pytest.raises(ProtocolError, match="header of 108 bytes; the limit is 100"):
        Codec().encode("step", "x" * 100)
    with pytest.raises(ProtocolError, match="not plain data"):
        Codec().encode("step", object())
