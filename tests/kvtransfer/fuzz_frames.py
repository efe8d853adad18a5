"""Coverage-guided fuzzing of the frame parser.

pip install atheris && python -m tests.kvtransfer.fuzz_frames -max_total_time=60
"""

import struct
import sys
import zlib
from contextlib import suppress

from latentserve.errors import TransferError
from latentserve.kvtransfer import frames


def parse(stream):
    sequence = 0
    while stream:
        header = frames.decode_header(stream[: frames.HEADER_BYTES], sequence)
        end = frames.HEADER_BYTES + header.length
        yield frames.decode_body(header, stream[frames.HEADER_BYTES : end])
        stream, sequence = stream[end:], sequence + 1


def check(data):
    """Only TransferError may be raised, and whatever is accepted must encode to the same bytes.

    No fuzzer guesses a CRC, so `data` is also tried as a kind and a body under correct ones.
    """
    with suppress(TransferError):
        assert frames.encode_ticket(frames.decode_ticket(data)) == data
    with suppress(TransferError):
        list(parse(data))
    fields = struct.pack("<cIQI", data[:1] or b"\0", len(data[1:]), 0, zlib.crc32(data[1:]))
    frame = fields + struct.pack("<I", zlib.crc32(fields)) + data[1:]
    with suppress(TransferError):
        (message,) = parse(frame)
        assert frames.encode(message, 0) == frame or message == frames.Choice(True)  # any byte but 0 is true
        return type(message)


if __name__ == "__main__":
    import atheris

    for function in (frames.decode_header, frames.decode_body, frames.decode_ticket, frames.encode):
        atheris.instrument_func(function)
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
