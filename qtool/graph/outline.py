"""A model file without its large weights, which can then be read one at a time.

Protobuf would copy them all. A field of its wire format starts with its number and its kind, and
one that holds bytes or a message then gives its length.
"""

from collections.abc import Iterator

import onnx

IN_THE_MODEL_FILE = "<model>"
"""The location of the weights that were left out, as if they were external data."""

_LARGE_BYTES = 1 << 16
_TO_RAW_DATA = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def outline(content: memoryview) -> bytes | memoryview:
    """A damaged file is given back whole, for protobuf to judge."""
    try:
        return _without(content, range(len(content)), _TO_RAW_DATA)
    except LookupError:
        return content


def _without(content: memoryview, message: range, route: tuple[int, ...]) -> bytes:
    kept = bytearray()
    for number, start, value in _fields(content, message):
        if number != route[0] or len(value) < _LARGE_BYTES:
            kept += content[start : value.stop]
        elif route[1:]:
            inner = _without(content, value, route[1:])
            kept += _encoded(number << 3 | _SIZED) + _encoded(len(inner)) + inner
        else:
            place = {"location": IN_THE_MODEL_FILE, "offset": value.start, "length": len(value)}
            entries = (onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in place.items())
            outside = onnx.TensorProto(data_location="EXTERNAL", external_data=entries)
            return _last(content, message, number, outside.SerializeToString())
    return bytes(kept)


def _last(content: memoryview, message: range, replaced: int, fields: bytes) -> bytes:
    """The message with these fields at its end, where they override any earlier ones."""
    others = (f for f in _fields(content, message) if f[0] != replaced)
    return b"".join(content[start : value.stop] for _, start, value in others) + fields


def _fields(content: memoryview, message: range) -> Iterator[tuple[int, int, range]]:
    """Each field's number, where it starts, and where its value lies."""
    start = message.start
    while start < message.stop:
        key, first = _number(content, start)
        if key & 7 == _SIZED:
            size, first = _number(content, first)
        else:
            size = (
                _number(content, first)[1] - first if key & 7 == _VARINT else _FIXED_BYTES[key & 7]
            )
        if first + size > message.stop:
            raise IndexError("a field ends outside its message")
        yield key >> 3, start, range(first, start := first + size)


def _number(content: memoryview, start: int) -> tuple[int, int]:
    """A varint, and where it ends."""
    value = 0
    for place in range(10):
        value |= (content[start + place] & 0x7F) << 7 * place
        if content[start + place] < 0x80:
            return value, start + place + 1
    raise IndexError("a number has no end")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
