"""A second reader and writer of the container, made from docs/trace-format.md alone."""

import zlib

HEADER = b"\x89WHYOOM\n\x02\x00"
FACTS_ZSTD, FACTS_DEFLATE, SPAN_START_DEFLATE = 1, 4, 5


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def read_varint(data, at):
    number = shift = 0
    while True:
        number |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 128:
            return number, at


def chunk(tag, payload):
    checked = bytes([tag]) + varint(len(payload)) + payload
    return checked + zlib.crc32(checked).to_bytes(4, "little")


def chunks(file):
    assert file.startswith(HEADER[:-2])
    at = len(HEADER)
    while at < len(file):
        length, start = read_varint(file, at + 1)
        tag, payload = file[at], file[start : start + length]
        assert file[at : start + length + 4] == chunk(tag, payload)
        yield tag, payload
        at = start + length + 4


def section(body):
    return varint(len(body)) + body


def deflate(data):
    packer = zlib.compressobj(wbits=-15)
    return packer.compress(data) + packer.flush()


def facts(file):
    """Every name in a rewritten trace, decompressed. Spans hold only numbers."""
    assert all(tag != FACTS_ZSTD for tag, _ in chunks(file)), "these facts are under zstd"
    packed = (payload for tag, payload in chunks(file) if tag == FACTS_DEFLATE)
    return b"".join(zlib.decompress(payload, -15) for payload in packed)
