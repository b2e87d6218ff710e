"""Lists that were written as text: `food|holiday`, or `['food', 'holiday']` as pandas saves them."""

from dataclasses import replace

import numpy as np

from dcn.batch import LENGTH_BITS, NORMAL, PRESENT, STRIDE, TEXT, Batch, slot_of
from dcn.canonical import is_space, trimmed
from dcn.compiled import Bytes, Integers, address_of, byte_at, compiled


def split_column(batch: Batch, column: int, separator: str) -> Batch:
    """A batch of one column, in which each text is cut at `separator`. Real lists stay as they are."""
    varies = int(batch.layout[column, STRIDE] != 0)
    ends = np.zeros((batch.rows if varies else 1) + 1, np.int64)
    source = batch.layout, batch.offsets, batch.tags, batch.values, batch.text
    tags, values = np.empty(0, np.uint8), np.empty(0, np.int64)
    # The first pass only counts. One value past the limit is enough to have a list refused.
    _split(*source, column, ord(separator), batch.list_limit + 1, ends, tags, values)
    tags, values = np.empty(ends[-1], np.uint8), np.empty(ends[-1], np.int64)
    _split(*source, column, ord(separator), batch.list_limit + 1, ends, tags, values)
    layout = np.array([[0, varies, batch.layout[column, PRESENT]]], np.int64)
    return replace(batch, names=[batch.names[column]], layout=layout, offsets=ends, tags=tags, values=values)


@compiled
def _next_item(at: int, end: int, separator: int, bracketed: bool) -> tuple[int, int, int]:
    """Where the item from `at` starts and stops, and where the next one may start."""
    while at < end and is_space(byte_at(at)):
        at += 1
    quoted = bracketed and at < end and byte_at(at) in (34, 39)
    start = stop = at + quoted
    if quoted:
        while stop < end and byte_at(stop) != byte_at(at):
            stop += 1
        after = stop + 1
        while after < end and (is_space(byte_at(after)) or byte_at(after) == 44):
            after += 1
        return start, stop, after
    while stop < end and byte_at(stop) != separator and not (bracketed and byte_at(stop) == 44):
        stop += 1
    return start, stop, stop + 1


@compiled
def _split(
    layout: Integers,
    offsets: Integers,
    tags: Bytes,
    values: Integers,
    text: Bytes,
    column: int,
    separator: int,
    most: int,
    ends: Integers,
    new_tags: Bytes,
    new_values: Integers,
) -> None:
    base, count = address_of(text), 0
    for row in range(len(ends) - 1):
        slot = slot_of(layout, column, row)
        first, size = offsets[slot], offsets[slot + 1] - offsets[slot]
        if size == 1 and (tags[first] == TEXT or tags[first] == NORMAL):
            at, end = trimmed(values[first], base)
            bracketed = end - at >= 2 and byte_at(at) == 91 and byte_at(end - 1) == 93
            at, end = at + bracketed, end - bracketed
            while at < end and count - ends[row] < most:
                start, stop, at = _next_item(at, end, separator, bracketed)
                if count < len(new_tags):
                    new_tags[count], new_values[count] = (
                        TEXT,
                        ((start - base) << LENGTH_BITS) | (stop - start),
                    )
                count += 1
        else:
            for cell in range(first, first + min(size, most)):
                if count < len(new_tags):
                    new_tags[count], new_values[count] = tags[cell], values[cell]
                count += 1
        ends[row + 1] = count
