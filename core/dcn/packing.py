"""Python values to a `Batch`, with no Python work per value.

msgspec flattens the values, types intact, into one MessagePack buffer. A compiled loop notes where
each one lies, and the buffer itself becomes the batch's text.
"""

from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np

from dcn.batch import BOOL, FLOAT, INT, LENGTH_BITS, MISSING, TEXT, UINT, Batch
from dcn.compiled import Bytes, Integers, address_of, byte_at, compiled, inlined
from dcn.errors import BadValue

# Stands for a feature that was not named at all, which differs from null. MessagePack never uses 0xc1.
ABSENT: Any = msgspec.Raw(b"\xc1")

_ARRAY, _ABSENT, _OTHER = 100, 101, 102  # beside the tags of cells
_DONE, _UNSUPPORTED, _TWICE, _UNEVEN = range(4)


def from_rows(
    names: Sequence[str], rows: Sequence[Sequence[Any]], context: Sequence[Any] | None = None
) -> Batch:
    """Each row, and the context, has one value or ABSENT for each name."""
    return _pack(names, rows, context, len(rows), by_rows=True)


def from_columns(
    names: Sequence[str], columns: Sequence[Any], rows: int, context: Sequence[Any] | None = None
) -> Batch:
    """Each column is a list of `rows` values, or ABSENT."""
    return _pack(names, columns, context, rows, by_rows=False)


def _pack(
    names: Sequence[str], body: Sequence[Any], context: Sequence[Any] | None, rows: int, by_rows: bool
) -> Batch:
    shared = () if context is None else context
    try:
        batch, status, column, row = _flatten(names, (shared, body), rows, by_rows)
    except (OverflowError, TypeError, UnicodeError, RecursionError):
        status = _UNSUPPORTED
    if status == _UNSUPPORTED:
        plain = _simplify_all(names, shared, body, by_rows)
        batch, status, column, row = _flatten(names, plain, rows, by_rows)
    if status == _TWICE:
        raise BadValue("is also in the context; give a feature in one place only", names[column], row)
    if status != _DONE:
        raise BadValue(f"must be a list of {rows} values, one for each candidate", names[column], 0)
    return batch


def _flatten(names: Sequence[str], values: object, rows: int, by_rows: bool) -> tuple[Batch, int, int, int]:
    packed = np.frombuffer(_encoder.encode(values), np.uint8)
    layout = np.empty((len(names), 3), np.int64)
    offsets = np.empty((rows + 1) * len(names) + 1, np.int64)
    tags, cells = np.empty(len(packed), np.uint8), np.empty(len(packed), np.int64)
    status, column, row = _unpack(packed, rows, by_rows, layout, offsets, tags, cells)
    return Batch(names, rows, layout, offsets, tags, cells, packed), status, column, row


def _simplify_all(names: Sequence[str], context: Sequence[Any], body: Sequence[Any], by_rows: bool) -> object:
    """The slow way, for the rare values that MessagePack cannot hold, and to name a bad one."""

    def simplify(value: object, column: int, row: int | None) -> object:
        try:
            if isinstance(value, list | tuple | np.ndarray):
                return [_simplify(item) for item in value]
            return value if value is ABSENT else _simplify(value)
        except (TypeError, ValueError) as error:
            raise BadValue(str(error), names[column], row) from None

    return [simplify(value, column, None) for column, value in enumerate(context)], [
        line
        if line is ABSENT
        else [simplify(value, *((j, i) if by_rows else (i, j))) for j, value in enumerate(line)]
        for i, line in enumerate(body)
    ]


def _simplify(value: object) -> object:
    if isinstance(value, np.datetime64 | date):
        return None if value != value else str(value)  # NaT differs from itself
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, Decimal) or (isinstance(value, int) and not -(2**63) <= value < 2**64):
        return str(value)
    if value is None or isinstance(value, int | float | bytes):
        return value
    if type(value).__name__ == "NAType":  # pandas.NA, without importing pandas
        return None
    raise TypeError("must be text, a number, true, false, null or a flat list of these")


_encoder = msgspec.msgpack.Encoder()


@inlined
def _big_endian(at: int, size: int) -> int:
    value = 0
    for index in range(size):
        value = (value << 8) | byte_at(at + index)
    return value


@inlined
def _item(base: int, at: int) -> tuple[int, int, int]:
    """The tag and value of the item at `at`, and where the next begins. An array's value is its length."""
    code = byte_at(base + at)
    at += 1
    if 0xA0 <= code <= 0xBF:
        return TEXT, (at << LENGTH_BITS) | (code & 31), at + (code & 31)
    if code < 0x80:
        return INT, code, at
    if code == 0xC0:
        return MISSING, 0, at
    if code == 0xCB:
        return FLOAT, _big_endian(base + at, 8), at + 8
    if code == 0xC1:
        return _ABSENT, 0, at
    if 0xCC <= code <= 0xCF:
        size = 1 << (code - 0xCC)
        return UINT, _big_endian(base + at, size), at + size
    if code >= 0xE0:
        return INT, code - 256, at
    if 0xD0 <= code <= 0xD3:
        size = 1 << (code - 0xD0)
        spare = 64 - 8 * size
        return INT, (_big_endian(base + at, size) << spare) >> spare, at + size
    if 0x90 <= code <= 0x9F:
        return _ARRAY, code & 15, at
    if 0xDC <= code <= 0xDD:
        size = 2 << (code - 0xDC)
        return _ARRAY, _big_endian(base + at, size), at + size
    if 0xC2 <= code <= 0xC3:
        return BOOL, code & 1, at
    if 0xD9 <= code <= 0xDB or 0xC4 <= code <= 0xC6:
        size = 1 << (code - (0xD9 if code >= 0xD9 else 0xC4))
        length = _big_endian(base + at, size)
        if length >> LENGTH_BITS == 0:
            return TEXT, ((at + size) << LENGTH_BITS) | length, at + size + length
    return _OTHER, 0, at


@compiled
def _unpack(
    packed: Bytes, rows: int, by_rows: bool, layout: Integers, offsets: Integers, tags: Bytes, cells: Integers
) -> tuple[int, int, int]:
    """Walk `[context, body]`. The context is line -1, and fills the first slot of every column."""
    base, width, lines = address_of(packed), len(layout), rows if by_rows else len(layout)
    for column in range(width):
        layout[column, 0], layout[column, 1], layout[column, 2] = column, 0, 0
    offsets[: width + 1] = 0
    at, slot, cell = 1, 0, 0
    for line in range(-1, lines):
        across = by_rows or line < 0  # this line holds one value of each column
        if line == 0:
            slot = width
            _, length, at = _item(base, at)
            if length != lines:
                return _UNEVEN, 0, 0
        tag, length, at = _item(base, at)
        if (tag == _ABSENT and not across) or (line < 0 and length == 0):
            continue
        if tag != _ARRAY or length != (width if across else rows):
            return _UNEVEN, 0 if across else line, 0
        first = slot
        for index in range(length):
            column, row = (index, line) if across else (line, index)
            tag, value, at = _item(base, at)
            if tag != _ABSENT and (line < 0 or layout[column, 1] == 0):
                if layout[column, 2]:
                    return _TWICE, column, row
                layout[column, 2] = 1
                if line >= 0:
                    layout[column, 0] = width + column if by_rows else first
                    layout[column, 1] = width if by_rows else 1
            if tag == _ARRAY:
                for _ in range(value):
                    tag, value, at = _item(base, at)
                    if tag >= _ARRAY:
                        return _UNSUPPORTED, column, row
                    tags[cell], cells[cell] = tag, value
                    cell += 1
            elif tag == _OTHER:
                return _UNSUPPORTED, column, row
            elif tag != _ABSENT:
                tags[cell], cells[cell] = tag, value
                cell += 1
            slot += 1
            offsets[slot] = cell
    return _DONE, 0, 0
