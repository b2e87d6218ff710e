"""Lists that were written as text: `food|holiday`, or `['food', 'holiday']` as pandas saves them."""

import re
from dataclasses import replace

import numpy as np

from dcn.batch import LENGTH_BITS, NORMAL, PRESENT, STRIDE, TEXT, Batch, read_only, slot_of
from dcn.canonical import is_digit, is_space, trimmed
from dcn.compiled import Bytes, Integers, address_of, byte_at, compiled

_ESCAPED = NORMAL + 1  # the tag of a quoted item with a backslash, until Python has read it
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)")
_CONTROLS = dict(zip("bfnrt", "\b\f\n\r\t", strict=True))


def split_column(batch: Batch, column: int, separator: str) -> Batch:
    """A batch of one column, in which each text is cut at `separator`. Real lists stay as they are."""
    varies = int(batch.layout[column, STRIDE] != 0)
    ends = np.zeros((batch.rows if varies else 1) + 1, np.int64)
    source = batch.layout, batch.offsets, batch.tags, batch.values, batch.text
    tags, values = np.empty(0, np.uint8), np.empty(0, np.int64)
    # The first pass only counts. One value past the limit is enough to have a list refused.
    _split(*source, column, ord(separator), batch.list_limit + 1, ends, tags, values)
    tags, values = np.empty(ends[-1], np.uint8), np.empty(ends[-1], np.int64)
    escapes = _split(*source, column, ord(separator), batch.list_limit + 1, ends, tags, values)
    layout = np.array([[0, varies, batch.layout[column, PRESENT]]], np.int64)
    split = replace(batch, names=[batch.names[column]], layout=layout, offsets=ends, tags=tags, values=values)
    if escapes:
        _unescape(split)
    return split


def _unescape(batch: Batch) -> None:
    """Undo what JSON and Python do to quoted text, such as `\\u00e9` for `é`."""

    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _CONTROLS.get(code, code)

    added = bytearray()
    spans: dict[bytes, int] = {}
    for cell in np.flatnonzero(batch.tags == _ESCAPED).tolist():
        raw = batch.bytes_of(cell)
        if raw not in spans:
            text = _ESCAPE.sub(character, raw.decode(errors="surrogateescape"))
            # JSON writes an emoji as two halves. A lone half stays, to be refused as not UTF-8.
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
            plain = text.encode(errors="surrogatepass")
            spans[raw] = ((len(batch.text) + len(added)) << LENGTH_BITS) | len(plain)
            added += plain
        batch.tags[cell], batch.values[cell] = TEXT, spans[raw]
    batch.text = read_only(np.concatenate([batch.text, np.frombuffer(added, np.uint8)]))


@compiled
def _only_numbers(start: int, end: int) -> bool:
    """NumPy writes `[ 1 20]`, with no commas."""
    while start < end and (
        is_digit(byte_at(start)) or is_space(byte_at(start)) or byte_at(start) in (45, 46)
    ):
        start += 1
    return start == end


@compiled
def _next_item(at: int, end: int, separator: int, bracketed: bool) -> tuple[int, int, int, bool]:
    """Where the item from `at` starts and stops, where the next one may start, and if it has escapes."""
    while at < end and is_space(byte_at(at)):
        at += 1
    quoted = bracketed and at < end and byte_at(at) in (34, 39)
    start = stop = at + quoted
    if quoted:
        escaped = False
        while stop < end and byte_at(stop) != byte_at(at):
            escaped |= byte_at(stop) == 92
            stop = min(stop + 1 + (byte_at(stop) == 92), end)
        after = stop + 1
        while after < end and (is_space(byte_at(after)) or byte_at(after) == 44):
            after += 1
        return start, stop, after, escaped
    while stop < end and byte_at(stop) != separator and not (bracketed and byte_at(stop) == 44):
        stop += 1
    return start, stop, stop + 1, False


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
) -> int:
    """Fill `ends` and, if they have room, the new cells. Returns how many have escapes."""
    base, count, escapes = address_of(text), 0, 0
    for row in range(len(ends) - 1):
        slot = slot_of(layout, column, row)
        first, size = offsets[slot], offsets[slot + 1] - offsets[slot]
        if size == 1 and (tags[first] == TEXT or tags[first] == NORMAL):
            at, end = trimmed(values[first], base)
            bracketed = end - at >= 2 and byte_at(at) == 91 and byte_at(end - 1) == 93
            at, end = at + bracketed, end - bracketed
            cut = 32 if bracketed and _only_numbers(at, end) else separator
            while at < end and count - ends[row] < most:
                start, stop, at, escaped = _next_item(at, end, cut, bracketed)
                escapes += escaped
                if count < len(new_tags):
                    new_tags[count], new_values[count] = (
                        _ESCAPED if escaped else TEXT,
                        ((start - base) << LENGTH_BITS) | (stop - start),
                    )
                count += 1
        else:
            for cell in range(first, first + min(size, most)):
                if count < len(new_tags):
                    new_tags[count], new_values[count] = tags[cell], values[cell]
                count += 1
        ends[row + 1] = count
    return escapes
