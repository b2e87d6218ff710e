"""Columns that lie in others' memory, such as Arrow's, put side by side as a batch in one compiled call."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dcn.batch import FIRST, LENGTH_BITS, MISSING, PRESENT, STRIDE, TEXT, Batch, read_only
from dcn.compiled import Bytes, Integers, byte_at, compiled, half_word_at, inlined, word_at


class Column(NamedTuple):
    """Addresses and counts. Compiled code trusts them, and `owner` keeps their memory alive."""

    owner: object
    cells: int
    tag: int  # of every cell, unless it has `tags`
    values: int  # 64 bits a cell; for text, where each starts in `text` and where the last ends
    start_bytes: int = 0  # of such a start: 4 or 8. With 0, text cells are already as a batch has them.
    text: int = 0
    text_bytes: int = 0  # if there are no starts to tell
    tags: int = 0
    valid: int = 0  # a bit for each cell, clear if it is missing
    first_bit: int = 0
    offsets: int = 0  # where each row's cells start and end; 0 means one cell a row
    shared: int = 0  # context: one row that stands for all


_CELLS, _TAG, _VALUES, _START_BYTES, _TEXT, _TEXT_BYTES, _TAGS, _VALID, _FIRST_BIT, _OFFSETS, _SHARED = range(
    11
)
_ABSENT = Column(None, -1, MISSING, 0)


def only_column(batch: Batch) -> Column:
    """The column of a batch that has just one."""
    first, stride, _ = batch.layout[0].tolist()
    offsets = batch.offsets[first : first + 1 + (batch.rows if stride else 1)]
    values, text, tags, ends = (it.ctypes.data for it in (batch.values, batch.text, batch.tags, offsets))
    return Column(batch, offsets[-1], MISSING, values, 0, text, len(batch.text), tags, 0, 0, ends, not stride)


def side_by_side(names: Sequence[str], columns: Sequence[Column | None], rows: int) -> Batch:
    """None is a column that is absent. Each other one must have `rows` rows, or be shared."""
    plan = np.array([(column or _ABSENT)[1:] for column in columns], np.int64).reshape(-1, _SHARED + 1)
    layout, offsets, tags, values, text = _join(plan, rows)
    return Batch(names, rows, layout, offsets, tags, values, read_only(text))


@inlined
def _start_of(values: int, size: int, cell: int) -> int:
    return half_word_at(values + 4 * cell) if size == 4 else word_at(values + 8 * cell)


@compiled
def _join(plan: Integers, rows: int) -> tuple[Integers, Integers, Bytes, Integers, Bytes]:
    spans = np.zeros((len(plan), 2), np.int64)  # of each column's text
    slots = cells = size = 0
    for at in range(len(plan)):
        count, source, width = plan[at, _CELLS], plan[at, _VALUES], plan[at, _START_BYTES]
        if count >= 0:
            spans[at, 1] = plan[at, _TEXT_BYTES]
            if width:
                spans[at, 0], spans[at, 1] = _start_of(source, width, 0), _start_of(source, width, count)
            slots += 1 if plan[at, _SHARED] else rows
            cells, size = cells + count, size + spans[at, 1] - spans[at, 0]
    layout, offsets = np.zeros((len(plan), 3), np.int64), np.empty(slots + 2, np.int64)
    tags, values, text = np.empty(cells, np.uint8), np.empty(cells, np.int64), np.empty(size, np.uint8)
    offsets[:2] = 0  # slot 0 stays empty, for the absent columns
    slot, cell, size = 1, 0, 0
    for at in range(len(plan)):
        count, (first, stop), given = plan[at, _CELLS], spans[at], plan[at, _OFFSETS]
        if count < 0:
            continue
        layout[at, FIRST], layout[at, STRIDE], layout[at, PRESENT] = slot, 1 - plan[at, _SHARED], 1
        ends = offsets[slot + 1 : slot + 1 + (1 if plan[at, _SHARED] else rows)]
        for row in range(len(ends)):
            ends[row] = cell + (word_at(given + 8 * row + 8) if given else row + 1)
        own, source = text[size : size + stop - first], plan[at, _TEXT] + first
        for byte in range(len(own)):
            own[byte] = byte_at(source + byte)
        _fill(plan[at], size - first, tags[cell : cell + count], values[cell : cell + count])
        slot, cell, size = slot + len(ends), cell + count, size + len(own)
    return layout, offsets, tags, values, text


@compiled
def _fill(column: Integers, shift: int, tags: Bytes, values: Integers) -> None:
    """`shift` is how far the column's text has moved."""
    tag, source, width, own_tags = column[_TAG], column[_VALUES], column[_START_BYTES], column[_TAGS]
    valid, first_bit = column[_VALID], column[_FIRST_BIT]
    for cell in range(len(tags)):
        tags[cell] = byte_at(own_tags + cell) if own_tags else tag
    for cell in range(len(tags) if valid else 0):
        bit = first_bit + cell
        tags[cell] = tag * ((byte_at(valid + (bit >> 3)) >> (bit & 7)) & 1)
    for cell in range(len(tags) if width else 0):
        start = _start_of(source, width, cell)
        values[cell] = ((start + shift) << LENGTH_BITS) | (_start_of(source, width, cell + 1) - start)
    for cell in range(len(tags) if source and not width else 0):
        values[cell] = word_at(source + 8 * cell) + (tags[cell] == TEXT) * (shift << LENGTH_BITS)
