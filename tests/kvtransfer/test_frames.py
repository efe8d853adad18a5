"""Properties of the frame parser. `python -m tests.kvtransfer.fuzz_frames` fuzzes it for longer."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentserve.errors import TransferError
from latentserve.kvtransfer import frames
from tests.kvtransfer.fuzz_frames import check, parse

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
u16, u32, u64 = (st.integers(0, 2**bits - 1) for bits in (16, 32, 64))
b16, b32 = (st.binary(min_size=size, max_size=size) for size in (16, 32))
messages = st.one_of(
    st.builds(frames.Hello, u16, b16),
    st.builds(frames.Proof, b16, b32, b32),
    st.builds(frames.Welcome, b32, b16, st.binary()),
    st.builds(frames.Refused, st.binary()),
    st.builds(frames.Choice, st.booleans()),
    *(st.builds(kind, u64) for kind in (frames.Want, frames.Cancel, frames.Gone)),
    st.builds(frames.Block, u64, u32, u32, u16, u16, u64, st.binary()),
    st.just(frames.Taken()),
    st.just(frames.Alive()),
)
conversations = st.lists(messages, min_size=2, max_size=5)


def encoded(conversation):
    return [frames.encode(message, sequence) for sequence, message in enumerate(conversation)]


@seeded
@given(conversations)
def test_messages_come_back_as_they_were(conversation):
    parsed = list(parse(b"".join(encoded(conversation))))
    assert parsed == conversation and list(map(type, parsed)) == list(map(type, conversation))


@seeded
@given(conversations, st.sampled_from(["flip", "drop", "repeat", "swap", "cut"]), u32, st.integers(1, 255))
def test_damage_is_an_error_and_never_another_message(conversation, damage, place, mask):
    parts = encoded(conversation)
    at = place % (len(parts) - 1)
    if damage == "flip":
        parts[at] = bytearray(parts[at])
        parts[at][place % len(parts[at])] ^= mask
    elif damage == "cut":
        parts[at:] = [parts[at][: 1 + place % (len(parts[at]) - 1)]]
    else:
        first, second = parts[at : at + 2]
        parts[at : at + 2] = {"drop": [second], "repeat": [first, first], "swap": [second, first]}[damage]
    parsed = []
    with pytest.raises(TransferError):
        parsed.extend(parse(b"".join(parts)))
    assert parsed == conversation[: at + (damage == "repeat")]


def test_a_length_over_the_limit_is_refused_from_the_header_alone():
    header = frames.encode(frames.Refused(bytes(frames.MAX_BODY_BYTES + 1)), 0)[: frames.HEADER_BYTES]
    with pytest.raises(TransferError, match="no frame has"):
        frames.decode_header(header, 0)


@seeded
@given(st.builds(frames.Ticket, b16, u64, u32, st.text()))
def test_tickets_come_back_as_they_were(ticket):
    assert frames.decode_ticket(frames.encode_ticket(ticket)) == ticket


def test_random_bytes_are_parsed_faithfully_or_refused():
    source = random.Random(0)
    kinds = {
        check(bytes([source.randrange(13)]) + source.randbytes(source.randrange(90))) for _ in range(20_000)
    }
    assert len(kinds - {None}) == 11
