"""The encoder's compiled loop over single values: categories to ids, and numbers to scaled numbers.

Which values are missing cannot be foreseen, and each wrong guess of the processor costs more than a
value does. So a column goes through several short passes that do not branch on it.
"""

import math

import numpy as np

from dcn import batch
from dcn.batch import LENGTH_MASK, NORMAL, STRIDE, TEXT, slot_of
from dcn.canonical import INFINITE, NOT_SINGLE, category, key_of, number, plain_number
from dcn.compiled import (
    Bytes,
    Doubles,
    Ids,
    Integers,
    Singles,
    address_of,
    byte_at,
    compiled,
    inlined,
    log,
    prefetch,
    word_at,
)
from dcn.features import FIRST_VALUE_ROW, MISSING_ROW, STEPS, UNKNOWN_ROW
from dcn.vocabulary import ENTRY_BYTES, home_of, row_of

# The columns of the counts: how many rows of each feature were in that state.
MISSING, UNKNOWN, OUT_OF_RANGE = range(3)

# The columns of the plan and of the scalings, which have a row for each category or number.
COLUMN, ID, FIRST_ROW, SALT, BUCKETS, NUMBER, KNOTS = range(7)
LOW, HIGH, CENTRE, SPREAD, FILL, FIRST_KNOT = range(6)

_CHUNK = 128  # rows hashed before any is looked up, so that their cache misses overlap
_LARGEST_SCALED = 10.0
_EMPTY = batch.MISSING


@inlined
def squash(real: float, centre: float, spread: float) -> float:
    """Linear near the centre and logarithmic in the tails, so that counts, prices and 10**9 all learn."""
    distance = min(abs(real - centre) / spread, 1e300)
    return math.copysign(log(1.0 + distance), real - centre)


@inlined
def value_row(table: int, entries: int, key: int, buckets: int) -> int:
    if key == 0:
        return MISSING_ROW
    return FIRST_VALUE_ROW + home_of(key, buckets) if buckets else row_of(table, entries, key)


@compiled
def encode_singles(
    layout: Integers,
    offsets: Integers,
    tags: Bytes,
    cells: Integers,
    text: Bytes,
    scratch: Bytes,
    stable: Bytes,
    plan: Integers,
    scalings: Doubles,
    index: Integers,
    batch_rows: int,
    allow_infinity: bool,
    ids: Ids,
    numbers: Singles,
    counts: Integers,
) -> tuple[int, int, int, int]:
    """Fill `ids`, `numbers` and `counts`, or stop at a fault and give its column, row and cell."""
    rows, table, entries = len(ids), address_of(index), len(index)
    arrays = address_of(offsets), address_of(tags), address_of(cells)
    texts = address_of(text), address_of(scratch), address_of(stable)
    chunk = max(min(rows, _CHUNK), 1)
    # Of a column's rows that have a value: how many, their places in the chunk, tags, values and meanings.
    given, places = np.empty(len(plan), np.int64), np.empty((len(plan), chunk), np.uint8)
    kinds, values, below = np.empty(chunk, np.int64), np.empty(chunk, np.int64), np.empty(chunk, np.int64)
    keys, reals = np.empty((len(plan), chunk), np.int64), np.empty(chunk)
    for at in range(len(plan)):
        column = plan[at, COLUMN]
        counts[column, MISSING] = counts[column, UNKNOWN] = counts[column, OUT_OF_RANGE] = 0
    for first in range(0, rows, chunk):
        for at in range(len(plan)):
            column, place, target = plan[at, COLUMN], plan[at, ID], plan[at, NUMBER]
            slot = stride = count = 0
            if column < len(layout):
                slot, stride = slot_of(layout, column, first), layout[column, STRIDE]
            size = min(chunk, rows - first) if stride else int(first == 0)
            if column < len(layout) and len(tags):
                count = _gather(arrays, slot, stride, size, places, at, kinds, values)
            if count < 0:
                return NOT_SINGLE, column, first + ~count, offsets[slot + ~count * stride]
            if target < 0:
                fault, it = _hash(kinds, values, count, texts, plan[at, SALT], keys, at, table, entries)
            else:
                fault, it = _read_numbers(kinds, values, count, texts[0], allow_infinity, reals)
            if fault:
                return fault, column, first + places[at, it], offsets[slot + places[at, it] * stride]
            given[at] = count
            counts[column, MISSING] += size - count
            for row in range(first, first + size if place >= 0 else 0):
                ids[np.uint64(row), np.uint64(place)] = plan[at, FIRST_ROW] + MISSING_ROW
            if target < 0:
                continue
            missing, outside = _scale(reals, count, scalings, at)
            counts[column, MISSING] += missing
            counts[column, OUT_OF_RANGE] += outside
            _write_numbers(reals, count, places, at, scalings[at, FILL], numbers, first, size, target)
            if plan[at, KNOTS] > 0:
                _write_steps(reals, count, places, at, plan, scalings, below, ids, first)
        for at in range(len(plan)):
            if plan[at, NUMBER] < 0:
                missing, unknown = _look_up(keys, given[at], places, at, plan, table, entries, ids, first)
                counts[plan[at, COLUMN], MISSING] += missing
                counts[plan[at, COLUMN], UNKNOWN] += unknown
    _repeat_shared(layout, plan, batch_rows, ids, numbers, counts)
    return 0, 0, 0, 0


# The passes. Each works on the first `count` values of line `at` of the plan. An index is made unsigned
# where checking for a negative one would cost as much as the rest.


@inlined
def _gather(
    arrays: tuple[int, int, int],
    slot: int,
    stride: int,
    size: int,
    places: Bytes,
    at: int,
    kinds: Integers,
    values: Integers,
) -> int:
    """The number of rows that have a value, or `~row` for a row that has several."""
    (offsets, tags, cells), count = arrays, 0
    for step in range(size):
        start, stop = (
            word_at(offsets + 8 * (slot + step * stride)),
            word_at(offsets + 8 * (slot + step * stride + 1)),
        )
        if stop - start > 1:
            return ~step
        cell = max(stop - 1, 0)  # an empty slot reads another's cell, which is then not counted
        tag, value, to = byte_at(tags + cell), word_at(cells + 8 * cell), np.uint64(count)
        places[at, to], kinds[to], values[to] = step, tag, value
        count += (stop - start) & (tag != _EMPTY) & ((tag != TEXT) | (value & LENGTH_MASK != 0))
    return count


@inlined
def _hash(
    kinds: Integers,
    values: Integers,
    count: int,
    texts: tuple[int, int, int],
    salt: int,
    keys: Integers,
    at: int,
    table: int,
    entries: int,
) -> tuple[int, int]:
    """A fault and the value that has it, or zeros."""
    for it in range(count):
        start, length = category(kinds[it], values[it], *texts)
        if length < 0:
            return length, it
        keys[at, it] = key_of(start, length, salt) if length else 0
    for it in range(count):
        entry = table + ENTRY_BYTES * home_of(keys[at, it], entries)
        prefetch(entry)
        prefetch(entry + ENTRY_BYTES)
    return 0, 0


@inlined
def _look_up(
    keys: Integers,
    count: int,
    places: Bytes,
    at: int,
    plan: Integers,
    table: int,
    entries: int,
    ids: Ids,
    first: int,
) -> tuple[int, int]:
    """How many were empty text, and how many unknown."""
    place, first_row, buckets = np.uint64(plan[at, ID]), plan[at, FIRST_ROW], plan[at, BUCKETS]
    missing = unknown = 0
    for it in range(count):
        found = value_row(table, entries, keys[at, it], buckets)
        ids[np.uint64(first + places[at, it]), place] = first_row + found
        missing, unknown = missing + (found == MISSING_ROW), unknown + (found == UNKNOWN_ROW)
    return missing, unknown


@inlined
def _read_numbers(
    kinds: Integers, values: Integers, count: int, text: int, allow_infinity: bool, reals: Doubles
) -> tuple[int, int]:
    """A fault and the value that has it, or zeros."""
    unusual = 0
    for it in range(count):
        real = reals[it] = plain_number(kinds[it], values[it])
        unusual += (kinds[it] == TEXT) | (kinds[it] == NORMAL) | (abs(real) == math.inf)
    for it in range(count if unusual else 0):
        reals[it], fault = number(kinds[it], values[it], text)
        if fault or (math.isinf(reals[it]) and not allow_infinity):
            return fault or INFINITE, it
    return 0, 0


@inlined
def _scale(reals: Doubles, count: int, scalings: Doubles, at: int) -> tuple[int, int]:
    """How many were NaN, which they stay, and how many out of range."""
    low, high, centre, spread = (
        scalings[at, LOW],
        scalings[at, HIGH],
        scalings[at, CENTRE],
        scalings[at, SPREAD],
    )
    missing = outside = 0
    for it in range(count):
        real = reals[it]
        missing, outside = missing + (real != real), outside + ((real < low) | (real > high))
        scaled = squash(min(max(real, low), high), centre, spread)
        reals[it] = scaled if real == real else real
    return missing, outside


@inlined
def _write_numbers(
    reals: Doubles,
    count: int,
    places: Bytes,
    at: int,
    fill: float,
    numbers: Singles,
    first: int,
    size: int,
    target: int,
) -> None:
    for row in range(first, first + size):
        numbers[np.uint64(row), np.uint64(target)] = fill
    for it in range(count):
        held = min(max(reals[it], -_LARGEST_SCALED), _LARGEST_SCALED)
        numbers[np.uint64(first + places[at, it]), np.uint64(target)] = (
            held if reals[it] == reals[it] else fill
        )


@inlined
def _write_steps(
    reals: Doubles,
    count: int,
    places: Bytes,
    at: int,
    plan: Integers,
    scalings: Doubles,
    below: Integers,
    ids: Ids,
    first: int,
) -> None:
    """Each number's place among the quantiles, as an id."""
    for it in range(count):
        below[it] = 0
    for knot in range(1, plan[at, KNOTS] - 1):  # a binary search's branches could not be foreseen
        edge = scalings[at, FIRST_KNOT + knot]
        for it in range(count):
            below[it] += edge <= reals[it]
    for it in range(count):
        if reals[it] == reals[it]:
            knot = FIRST_KNOT + below[it]
            step = below[it] * STEPS + _step_between(reals[it], scalings[at, knot], scalings[at, knot + 1])
            ids[first + places[at, it], plan[at, ID]] = plan[at, FIRST_ROW] + 1 + step


@inlined
def _step_between(scaled: float, left: float, right: float) -> int:
    share = min(max((scaled - left) / (right - left), 0.0), 1.0) if right > left else 0.0
    return int(share * STEPS + 0.5)


@compiled
def _repeat_shared(
    layout: Integers, plan: Integers, batch_rows: int, ids: Ids, numbers: Singles, counts: Integers
) -> None:
    """Context and absent columns were encoded for the first row alone."""
    for at in range(len(plan)):
        column, place, target = plan[at, COLUMN], plan[at, ID], plan[at, NUMBER]
        if column >= len(layout) or not layout[column, STRIDE]:
            for state in range(3):
                counts[column, state] *= batch_rows
            for row in range(1, len(ids)):
                if place >= 0:
                    ids[row, place] = ids[0, place]
                if target >= 0:
                    numbers[row, target] = numbers[0, target]
