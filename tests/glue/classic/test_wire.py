"""The classic codec: literal bytes, round trips, and arbitrary input."""

import contextlib
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glueq.common.errors import BadInputError, ProtocolError
from glueq.glue.classic import wire
from glueq.glue.classic.wire import Op, Value

INTS = st.integers(-(2**31), 2**31 - 1)
FIELDS = {
    "i": INTS,
    "d": st.floats(),
    "s": st.text(st.characters(codec="utf-8", exclude_characters="\0")),
    "v": st.builds(
        Value,
        st.lists(INTS).map(np.array),
        st.lists(st.floats()).map(np.array),
        st.binary().map(lambda data: np.frombuffer(data, np.uint8)),
    ),
}
LAYOUTS = st.sampled_from(sorted({layout for op in Op for layout in (op.request, op.reply)} - {""}))
MESSAGES = LAYOUTS.flatmap(
    lambda layout: st.tuples(st.just(layout), st.tuples(*(FIELDS[kind] for kind in layout)))
)


def payload_of(layout, fields):
    return memoryview(wire.encode(0, layout, fields))[8:]


def test_a_step_reply_has_the_documented_bytes():
    value = Value(np.array([-2]), np.array([0.5]), np.frombuffer(b"A\0", np.uint8))
    assert wire.encode(Op.ENV_STEP, "idv", [1, -1.0, value]) == bytes.fromhex(
        "0000000d 00000026 00000001 bff0000000000000 00000001 00000001 00000002"
        "fffffffe 3fe0000000000000 4100"
    )


@given(MESSAGES)
def test_what_is_encoded_is_decoded(message):
    layout, fields = message
    payload = payload_of(layout, fields)
    assert wire.HEADER.unpack_from(payload.obj) == (0, len(payload))
    for decoded, field in zip(wire.decode(layout, payload), fields, strict=True):
        np.testing.assert_equal(decoded, field)


@given(MESSAGES, st.data())
def test_a_payload_that_is_cut_short_or_padded_is_refused(message, data):
    payload = bytes(payload_of(*message))
    size = data.draw(st.integers(0, len(payload) + 4).filter(lambda size: size != len(payload)))
    with pytest.raises(ProtocolError):
        wire.decode(message[0], memoryview((payload + bytes(4))[:size]))


@given(MESSAGES, st.data())
def test_a_damaged_payload_is_refused_or_read_within_its_own_bytes(message, data):
    payload = bytearray(payload_of(*message))
    start = data.draw(st.integers(0, len(payload) - 4))
    payload[start : start + 4] = struct.pack(">i", data.draw(INTS | st.integers(-2, 9)))
    with contextlib.suppress(ProtocolError):
        fields = wire.decode(message[0], memoryview(payload))
        assert len(payload_of(message[0], fields)) <= len(payload)


@given(st.binary().filter(lambda data: b"\0" not in data))
def test_text_that_is_not_utf_8_passes_unchanged(data):
    payload = struct.pack(">i", len(data)) + data
    assert payload_of("s", wire.decode("s", memoryview(payload))) == payload


def test_the_limits_hold_in_both_directions():
    most = Value(chars=np.zeros(wire.MAX_ELEMENTS, np.uint8))
    assert len(wire.decode("v", payload_of("v", [most]))[0].chars) == 1_000_000
    with pytest.raises(ProtocolError, match="the limit is 1,000,000"):
        wire.decode("v", memoryview(struct.pack(">iii", 0, 0, 1_000_001) + bytes(1_000_001)))
    with pytest.raises(BadInputError, match="at most 1,000,000 elements"):
        wire.encode(0, "v", [Value(np.zeros(1_000_001))])
    with pytest.raises(BadInputError, match="at most 4,194,304 bytes"):
        wire.encode(0, "s", ["x" * (wire.MAX_TEXT_BYTES + 1)])
