"""Binary tensors to batches, in one compiled call over the body. Text is not even copied.

Compiled code trusts a batch's offsets, so every length is checked here before it is used.
"""

import math
from collections.abc import Iterator

import numpy as np

from dcn.batch import BOOL, FLOAT, INT, LENGTH_BITS, SINGLE, TEXT, UINT, Batch
from dcn.compiled import (
    Bytes,
    Integers,
    address_of,
    byte_at,
    compiled,
    half_word_at,
    inlined,
    set_word,
    word_at,
)
from dcn.requests import BadRequest, RequestReader

_HALF, _BRAIN = 100, 101  # beside the tags of cells

# Each datatype's tag, and its size in bytes. For text that is the least size: that of the length.
DATATYPES = {
    "BYTES": (TEXT, 4),
    "BOOL": (BOOL, 1),
    "FP16": (_HALF, 2),
    "BF16": (_BRAIN, 2),
    "FP32": (SINGLE, 4),
    "FP64": (FLOAT, 8),
    **{f"INT{8 * size}": (INT, size) for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": (UINT, size) for size in (1, 2, 4, 8)},
}

# A plan has these numbers for each tensor. `AT` moves on through the body as the rows are read.
COLUMN, TAG, SIZE, SHARED, WIDTH, AT, END = range(7)
_MOST_CELLS = 1 << 17  # in one batch


def batches_of(reader: RequestReader, body: Bytes, tensors: Integers, rows: int) -> Iterator[Batch]:
    names, cells = reader.names, sum(tensors[:, WIDTH].tolist())
    step = max(min(reader.piece_rows, _MOST_CELLS // max(cells, 1)), 1)
    for first in range(0, rows or 1, step):
        count = min(step, rows - first)
        layout = np.zeros((len(names), 3), np.int64)
        offsets = np.empty(2 + len(tensors) * (count or 1), np.int64)
        tags, values = np.empty(cells * (count or 1), np.uint8), np.empty(cells * (count or 1), np.int64)
        bad = _read(body, tensors, count, first + count == rows, layout, offsets, tags, values)
        if bad >= 0:
            raise BadRequest("its data does not match its shape and datatype", ("inputs", names[bad]))
        yield Batch(names, count, layout, offsets, tags, values, body, first, None, reader.max_list)


def warm_up() -> None:
    """Compile now what a request would otherwise wait for."""
    list(batches_of(RequestReader([]), np.frombuffer(b"", np.uint8), np.empty((0, END + 1), np.int64), 0))


@inlined
def _little_endian(at: int, size: int, limit: int) -> int:
    if at + 8 <= limit:
        return word_at(at) & (-1 if size == 8 else (1 << (8 * size)) - 1)
    value = 0
    for index in range(size):
        value |= byte_at(at + index) << (8 * index)
    return value


@inlined
def _half(bits: int) -> float:
    exponent, fraction = (bits >> 10) & 31, bits & 1023
    if exponent == 31:
        return math.nan if fraction else -math.inf if bits >> 15 else math.inf
    size = (1024 + fraction if exponent else fraction) * 2.0 ** (max(exponent, 1) - 25)
    return -size if bits >> 15 else size


@inlined
def _read_texts(base: int, at: int, end: int, cells: int, count: int) -> int:
    """Where the texts end, which is past `end` if they do not fit."""
    for cell in range(count):
        if at + 4 > end:
            return end + 1
        length = half_word_at(base + at)
        if length >> LENGTH_BITS:
            return end + 1
        set_word(cells + 8 * cell, ((at + 4) << LENGTH_BITS) | length)
        at += 4 + length
    return at


@compiled
def _read(
    body: Bytes,
    tensors: Integers,
    rows: int,
    is_last: bool,
    layout: Integers,
    offsets: Integers,
    tags: Bytes,
    values: Integers,
) -> int:
    """Read the next `rows` rows of each tensor. Returns the column of one that is wrong, or -1."""
    base, reals, word = address_of(body), values.view(np.float64), np.empty(1, np.uint32)
    limit, single = base + len(body), word.view(np.float32)
    offsets[:2] = 0  # slot 0 stays empty, for the absent columns
    slot, cell = 1, 0
    for index in range(len(tensors)):
        column, tag, size = tensors[index, COLUMN], tensors[index, TAG], tensors[index, SIZE]
        shared, width = tensors[index, SHARED], tensors[index, WIDTH]
        at, end, slots = tensors[index, AT], tensors[index, END], 1 if shared else rows
        if at < 0 or end > len(body) or at + slots * width * size > end:
            return int(column)
        layout[column, 0], layout[column, 1], layout[column, 2] = slot, 1 - shared, 1
        for row in range(slots):
            offsets[slot + row + 1] = cell + (row + 1) * width
        first, slot, cell = cell, slot + slots, cell + slots * width
        tags[first:cell] = SINGLE if tag >= _HALF else tag
        if tag == TEXT:
            at = _read_texts(base, at, end, address_of(values) + 8 * first, cell - first)
        else:
            for place in range(first, cell):
                bits, at = _little_endian(base + at, size, limit), at + size
                if tag == SINGLE or tag == _BRAIN:
                    word[0] = bits << 16 if tag == _BRAIN else bits
                    reals[place] = single[0]
                elif tag == INT:
                    values[place] = (bits << (64 - 8 * size)) >> (64 - 8 * size)
                elif tag == _HALF:
                    reals[place] = _half(bits)
                else:
                    values[place] = bits != 0 if tag == BOOL else bits
        if at > end or ((shared or is_last) and at != end):
            return int(column)
        if not shared:
            tensors[index, AT] = at
    return -1
