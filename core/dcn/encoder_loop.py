"""The encoder's compiled loop over single values: categories to ids, and numbers to scaled numbers.

Which values are missing cannot be foreseen, and each wrong guess of the processor costs more than a
value does. So a column goes through several short passes that do not branch on it.
"""

import math

import numpy as np

from dcn import batch
from dcn.batch import STRIDE, slot_of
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
    rows, base, table, entries = len(ids), address_of(text), address_of(index), len(index)
    offsets_at, tags_at, cells_at = address_of(offsets), address_of(tags), address_of(cells)
    scratch_at, stable_at = address_of(scratch), address_of(stable)
    chunk = max(min(rows, _CHUNK), 1)
    # Of a column's rows that have a value: their places in the chunk, tags, values and keys.
    places, keys = np.empty((len(plan), chunk), np.uint8), np.empty((len(plan), chunk), np.int64)
    given, kinds = np.empty(len(plan), np.int64), np.empty(chunk, np.int64)
    values, reals, below = np.empty(chunk, np.int64), np.empty(chunk), np.empty(chunk, np.int64)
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
            for step in range(size if column < len(layout) and len(tags) else 0):
                start = offsets_at + 8 * (slot + step * stride)
                cell, stop = word_at(start), word_at(start + 8)
                if stop - cell > 1:
                    return NOT_SINGLE, column, first + step, cell
                cell = max(stop - 1, 0)  # an empty slot reads another's cell, which is then not counted
                tag, to = byte_at(tags_at + cell), np.uint64(count)
                places[at, to], kinds[to], values[to] = step, tag, word_at(cells_at + 8 * cell)
                count += (stop - word_at(start)) & (tag != _EMPTY)
            given[at] = count
            counts[column, MISSING] += size - count
            if place >= 0:
                for step in range(size):
                    ids[np.uint64(first + step), np.uint64(place)] = plan[at, FIRST_ROW] + MISSING_ROW

            if target < 0:
                salt, own = plan[at, SALT], np.uint64(at)
                for it in range(count):
                    start, length = category(kinds[it], values[it], base, scratch_at, stable_at)
                    if length < 0:
                        step = places[at, it]
                        return length, column, first + step, offsets[slot + step * stride]
                    keys[own, it] = key_of(start, length, salt) if length else 0
                for it in range(count):
                    entry = table + ENTRY_BYTES * home_of(keys[own, it], entries)
                    prefetch(entry)
                    prefetch(entry + ENTRY_BYTES)
                continue

            low, high, centre, spread = (
                scalings[at, LOW],
                scalings[at, HIGH],
                scalings[at, CENTRE],
                scalings[at, SPREAD],
            )
            unusual = outside = missing = 0
            for it in range(count):
                real = reals[it] = plain_number(kinds[it], values[it])
                unusual += not abs(real) < math.inf
            for it in range(count if unusual else 0):
                reals[it], fault = number(kinds[it], values[it], base)
                if fault or (math.isinf(reals[it]) and not allow_infinity):
                    step = places[at, it]
                    return fault or INFINITE, column, first + step, offsets[slot + step * stride]
            for it in range(count):
                real = reals[it]
                outside, missing = outside + ((real < low) | (real > high)), missing + (real != real)
                scaled = squash(min(max(real, low), high), centre, spread)
                reals[it] = scaled if real == real else real
            counts[column, MISSING] += missing
            counts[column, OUT_OF_RANGE] += outside
            fill, to = scalings[at, FILL], np.uint64(target)
            for step in range(size):
                numbers[np.uint64(first + step), to] = fill
            for it in range(count):
                held = min(max(reals[it], -_LARGEST_SCALED), _LARGEST_SCALED)
                numbers[np.uint64(first + places[at, it]), to] = held if reals[it] == reals[it] else fill
            if plan[at, KNOTS] > 0:
                for it in range(count):
                    below[it] = 0
                for knot in range(1, plan[at, KNOTS] - 1):  # a binary search's branches could not be foreseen
                    edge = scalings[at, FIRST_KNOT + knot]
                    for it in range(count):
                        below[it] += edge <= reals[it]
                for it in range(count):
                    if reals[it] == reals[it]:
                        knot = FIRST_KNOT + below[it]
                        step = _step_between(reals[it], scalings[at, knot], scalings[at, knot + 1])
                        ids[first + places[at, it], place] = (
                            plan[at, FIRST_ROW] + 1 + below[it] * STEPS + step
                        )
        for at in range(len(plan)):
            if plan[at, NUMBER] < 0:
                to, first_row, buckets = np.uint64(plan[at, ID]), plan[at, FIRST_ROW], plan[at, BUCKETS]
                missing = unknown = 0
                for it in range(given[at]):
                    found = value_row(table, entries, keys[at, it], buckets)
                    ids[np.uint64(first + places[at, it]), to] = first_row + found
                    missing, unknown = missing + (found == MISSING_ROW), unknown + (found == UNKNOWN_ROW)
                counts[plan[at, COLUMN], MISSING] += missing
                counts[plan[at, COLUMN], UNKNOWN] += unknown
    _repeat_shared(layout, plan, batch_rows, ids, numbers, counts)
    return 0, 0, 0, 0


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
