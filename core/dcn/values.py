"""A whole column of a batch as categories, numbers or times, and the errors for what is none of them."""

import functools
import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dcn import canonical
from dcn.batch import LENGTH_BITS, LENGTH_MASK, NORMAL, SINGLE, STRIDE, TEXT, Batch, slot_of
from dcn.canonical import NEEDS_PYTHON, NOT_SINGLE, SCRATCH_BYTES, TOO_LONG, category, key_of, number
from dcn.compiled import Bytes, Doubles, Integers, address_of, byte_at, compiled
from dcn.errors import BadValue, ListTooLong
from dcn.splitting import split_column
from dcn.timestamps import moment

_REASONS = {
    canonical.INEXACT: "{} is a float too large to be an exact id; give ids as integers or text",
    canonical.NOT_A_NUMBER: "{} is not a number",
    canonical.INFINITE: "{} is not a finite value",
    canonical.NOT_A_TIME: "{} is not a time; give ISO 8601 text or the seconds since 1970",
    NOT_SINGLE: "this feature takes a single value, not a list",
}


@dataclass(slots=True)
class Categories:
    """Row `r` holds the values `offsets[r]:offsets[r + 1]`: none if it is missing."""

    offsets: Integers
    keys: Integers
    starts: Integers  # value `v` is the canonical UTF-8 `text[starts[v]:starts[v + 1]]`
    text: Bytes

    def to_arrow(self) -> Any:
        """One text for each row, null if missing. Only for columns of single values."""
        import pyarrow as pa

        texts = pa.LargeStringArray.from_buffers(
            len(self.keys), pa.py_buffer(self.starts), pa.py_buffer(self.text)
        )
        return texts.take(pa.array(self.offsets[:-1], mask=np.diff(self.offsets) == 0))


def categories(
    batch: Batch, column: int, *, salt: int = 0, lists: bool = False, separator: str | None = None
) -> Categories:
    """A column's canonical values. A context or absent column gives one row."""
    if separator:
        batch, column = split_column(batch, column, separator), 0
    rows = batch.rows if batch.layout[column, STRIDE] else 1
    while True:
        offsets, keys, starts, text, fault, row, cell = _categories(
            *arrays_of(batch), *scratch_space(), column, rows, salt, batch.list_limit if lists else 1
        )
        if not fault:
            return Categories(offsets, keys, starts, text)
        settle(batch, fault if lists or fault != TOO_LONG else NOT_SINGLE, column, row, cell, [column])


def numbers(batch: Batch, column: int) -> Doubles:
    """A column's numbers, one for each row, NaN where missing. Files may hold infinities."""
    return _read_reals(batch, column, as_time=False, strict=True)[0]


def seconds(batch: Batch, column: int) -> Doubles:
    """A column's times in seconds since 1970, NaN where missing."""
    return _read_reals(batch, column, as_time=True, strict=True)[0]


def try_reading(batch: Batch, column: int, *, as_time: bool = False) -> tuple[Doubles, Integers]:
    """As `numbers` or `seconds`, with the rows that could not be read instead of an error."""
    return _read_reals(batch, column, as_time, strict=False)


def _read_reals(batch: Batch, column: int, as_time: bool, strict: bool) -> tuple[Doubles, Integers]:
    reals, faults = np.empty(batch.rows), np.empty(batch.rows, np.int64)
    _reals(*arrays_of(batch), column, as_time, reals, faults)
    if strict and NEEDS_PYTHON in faults:
        _normalise(batch, [column], _padded_cells(batch, column))
        _reals(*arrays_of(batch), column, as_time, reals, faults)
    bad = np.flatnonzero(faults)
    if strict and len(bad):
        row = int(bad[0])
        raise _refusal(batch, int(faults[row]), column, row, batch.cells(column, row)[0])
    return reals, bad


def arrays_of(batch: Batch) -> tuple[Integers, Integers, Bytes, Integers, Bytes]:
    return batch.layout, batch.offsets, batch.tags, batch.values, batch.text


def scratch_space() -> tuple[Bytes, Bytes]:
    """What `canonical.category` needs. The scratch is new each time, so threads never share it."""
    return np.empty(SCRATCH_BYTES, np.uint8), canonical.stable_characters()


def settle(batch: Batch, fault: int, column: int, row: int, cell: int, categorical: Sequence[int]) -> None:
    """Deal with what stopped a compiled loop: rewrite the cells that need Python, or raise."""
    if fault != NEEDS_PYTHON:
        raise _refusal(batch, fault, column, row, cell)
    if column not in categorical:
        _normalise(batch, [column], _padded_cells(batch, column))
        return
    columns = np.array(categorical, np.int64)
    _normalise(
        batch, categorical, _hard_cells(*arrays_of(batch), *scratch_space(), columns, batch.rows, False)
    )


def _padded_cells(batch: Batch, column: int) -> Integers:
    return _hard_cells(*arrays_of(batch), *scratch_space(), np.array([column]), batch.rows, True)


def _refusal(batch: Batch, fault: int, column: int, row: int, cell: int) -> BadValue:
    if fault == TOO_LONG:
        return batch.refusal(column, row, f"a list may hold at most {batch.list_limit:,} values", ListTooLong)
    shown = repr(batch.raw(cell))
    return batch.refusal(column, row, _REASONS[fault].format(shown if len(shown) <= 60 else shown[:60] + "…"))


def _normal_form(text: bytes) -> bytes:
    return unicodedata.normalize("NFC", text.decode().strip()).encode()


def _normalise(batch: Batch, columns: Sequence[int], cells: Integers) -> None:
    """Rewrite the few cells that compiled code cannot: Unicode's normal form, and fractions as text."""
    text, found = batch.text.tobytes(), batch.values[cells]
    tags, starts = batch.tags[cells].tolist(), found >> LENGTH_BITS
    raws = zip(
        tags,
        starts.tolist(),
        (starts + (found & LENGTH_MASK)).tolist(),
        found.view(np.float64).tolist(),
        strict=True,
    )
    cleans: list[bytes] = []
    normal_form = functools.cache(_normal_form)  # most values come many times
    try:
        for tag, start, stop, real in raws:
            if tag == TEXT:
                cleans.append(normal_form(text[start:stop]))
            else:
                cleans.append(b"%r" % (float(str(np.float32(real))) if tag == SINGLE else real))
    except UnicodeError:
        cell = int(cells[len(cleans)])
        places = ((c, r) for c in columns for r in range(batch.rows) if cell in batch.cells(c, r))
        raise batch.refusal(*next(places), "the text is not UTF-8") from None
    lengths = np.fromiter(map(len, cleans), np.int64, len(cleans))
    batch.tags[cells] = NORMAL
    batch.values[cells] = ((len(text) + lengths.cumsum() - lengths) << LENGTH_BITS) | lengths
    batch.text = np.frombuffer(b"".join([text, *cleans]), np.uint8)


@compiled
def _hard_cells(
    layout: Integers,
    offsets: Integers,
    tags: Bytes,
    values: Integers,
    text: Bytes,
    scratch: Bytes,
    stable: Bytes,
    columns: Integers,
    rows: int,
    as_number: bool,
) -> Integers:
    found, count, base = np.empty(len(tags), np.int64), 0, address_of(text)
    for column in columns:
        for row in range(rows if layout[column, STRIDE] else 1):
            slot = slot_of(layout, column, row)
            for cell in range(offsets[slot], offsets[slot + 1]):
                tag, value = tags[cell], values[cell]
                if as_number:
                    fault = number(tag, value, base)[1]
                else:
                    fault = category(tag, value, base, address_of(scratch), address_of(stable))[1]
                if fault == NEEDS_PYTHON:
                    found[count] = cell
                    count += 1
    return found[:count]


@compiled
def _categories(
    layout: Integers,
    offsets: Integers,
    tags: Bytes,
    values: Integers,
    text: Bytes,
    scratch: Bytes,
    stable: Bytes,
    column: int,
    rows: int,
    salt: int,
    limit: int,
) -> tuple[Integers, Integers, Integers, Bytes, int, int, int]:
    cell_count = size = 0
    for row in range(rows):
        slot = slot_of(layout, column, row)
        cell_count += min(offsets[slot + 1] - offsets[slot], limit)
        for cell in range(offsets[slot], min(offsets[slot + 1], offsets[slot] + limit)):
            is_text = tags[cell] == TEXT or tags[cell] == NORMAL
            size += values[cell] & LENGTH_MASK if is_text else SCRATCH_BYTES
    ends, keys = np.zeros(rows + 1, np.int64), np.empty(cell_count, np.int64)
    starts, copied = np.zeros(cell_count + 1, np.int64), np.empty(size, np.uint8)
    count = 0
    for row in range(rows):
        slot = slot_of(layout, column, row)
        if offsets[slot + 1] - offsets[slot] > limit:
            return ends, keys, starts, copied, TOO_LONG, row, offsets[slot]
        for cell in range(offsets[slot], offsets[slot + 1]):
            start, length = category(
                tags[cell], values[cell], address_of(text), address_of(scratch), address_of(stable)
            )
            if length < 0:
                return ends, keys, starts, copied, length, row, cell
            if length:
                keys[count], at = key_of(start, length, salt), starts[count]
                for index in range(length):
                    copied[at + index] = byte_at(start + index)
                count += 1
                starts[count] = at + length
        ends[row + 1] = count
    return ends, keys[:count], starts[: count + 1], copied[: starts[count]], 0, 0, 0


@compiled
def _reals(
    layout: Integers,
    offsets: Integers,
    tags: Bytes,
    values: Integers,
    text: Bytes,
    column: int,
    as_time: bool,
    reals: Doubles,
    faults: Integers,
) -> None:
    for row in range(len(reals)):
        slot = slot_of(layout, column, row)
        cell, size = offsets[slot], offsets[slot + 1] - offsets[slot]
        if size != 1:
            reals[row], faults[row] = math.nan, NOT_SINGLE if size else 0
        elif as_time:
            reals[row], faults[row] = moment(tags[cell], values[cell], address_of(text))
        else:
            reals[row], faults[row] = number(tags[cell], values[cell], address_of(text))
