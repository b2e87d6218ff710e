"""The one encoder: a `Batch` to the ids and numbers that the network reads, in training and serving."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dcn import values
from dcn.batch import STRIDE, Batch, slot_of
from dcn.canonical import INFINITE, NOT_SINGLE, category, key_of, number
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
    prefetch,
    word_at,
)
from dcn.features import FIRST_VALUE_ROW, MISSING_ROW, STEPS, UNKNOWN_ROW, Feature, fields_of
from dcn.vocabulary import ENTRY_BYTES, home_of, row_of

# The columns of the counts: how many rows of each feature were in that state.
MISSING, UNKNOWN, OUT_OF_RANGE = range(3)

# The columns of the plan that the compiled loop follows, one row for each category or number.
_COLUMN, _ID, _FIRST_ROW, _SALT, _BUCKETS, _NUMBER, _KNOTS = range(7)
_LOW, _HIGH, _CENTRE, _SPREAD, _FILL, _FIRST_KNOT = range(6)

_CHUNK = 128  # rows hashed before any is looked up, so that their cache misses overlap
_LARGEST_SCALED = 10.0


@dataclass(slots=True)
class Ragged:
    """Row `r` has the ids `ids[offsets[r]:offsets[r + 1]]`: at least one, since missing has an id too."""

    ids: Ids
    offsets: Integers


@dataclass(slots=True)
class Encoded:
    ids: Ids  # a column for each single-valued field
    numbers: Singles  # a column for each numeric feature, NaN where missing unless the encoder has `fills`
    lists: list[Ragged]  # one for each multi-valued field


class Encoder:
    """Encodes the `chosen` features, or all. Feature `i` is column `i`; those past the last are absent."""

    def __init__(
        self,
        features: Sequence[Feature],
        index: Integers,
        chosen: Sequence[int] | None = None,
        fills: Sequence[float] | None = None,
    ) -> None:
        self._features, self._index = features, index
        self._chosen = list(range(len(features)) if chosen is None else chosen)
        fields = [field for field in fields_of(features) if field.feature in self._chosen]
        singles = [field for field in fields if not field.is_list]
        numeric = [column for column in self._chosen if features[column].kind == "numeric"]
        self._widths = len(singles), len(numeric)
        self._categorical = [column for column in self._chosen if features[column].kind == "categorical"]
        self._lists = [(field, features[field.feature].salt) for field in fields if field.is_list]
        # Each feature's first single field: its place among the ids, and its first row.
        places = {field.feature: (at, field.first_row) for at, field in reversed(list(enumerate(singles)))}
        self._times = [(at, *places[at]) for at in self._chosen if features[at].kind == "timestamp"]

        planned = self._categorical + numeric
        scalings = [features[column].scaling for column in planned]
        most_knots = max((len(scaling.knots) for scaling in scalings if scaling), default=0)
        self._plan = np.full((len(planned), 7), -1, np.int64)
        self._scalings = np.full((len(planned), _FIRST_KNOT + most_knots), np.inf)
        for at, (column, scaling) in enumerate(zip(planned, scalings, strict=True)):
            feature = features[column]
            buckets = feature.size if feature.hashed else 0
            self._plan[at, :_NUMBER] = column, *places.get(column, (-1, 0)), feature.salt, buckets
            if scaling:
                self._plan[at, _NUMBER:] = numeric.index(column), len(scaling.knots)
                knots = [squash(knot, scaling.centre, scaling.spread) for knot in scaling.knots]
                fill = fills[sum(other.kind == "numeric" for other in features[:column])] if fills else np.nan
                row = [scaling.low, scaling.high, scaling.centre, scaling.spread, fill, *knots]
                self._scalings[at, : len(row)] = row

    def varies(self, batch: Batch) -> bool:
        """False if every chosen feature came in the context, or not at all."""
        strides = batch.layout[:, STRIDE].tolist()
        return any(strides[column] for column in self._chosen if column < len(strides))

    def encode(self, batch: Batch, counts: Integers | None = None, rows: int | None = None) -> Encoded:
        """Encode the first `rows` rows, or all, and write each chosen feature's line of `counts`.

        A context value is encoded once, whatever the number of rows, and counts once for each of them.
        """
        rows = batch.rows if rows is None else rows
        counts = np.empty((len(self._features), 3), np.int64) if counts is None else counts
        ids = np.empty((rows, self._widths[0]), np.int32)
        numbers = np.empty((rows, self._widths[1]), np.float32)
        while True:
            fault, column, row, cell = _encode(
                *values.arrays_of(batch),
                *values.scratch_space(),
                self._plan,
                self._scalings,
                self._index,
                batch.rows,
                batch.locate is not None,
                ids,
                numbers,
                counts,
            )
            if not fault:
                break
            values.settle(batch, fault, column, row, cell, self._categorical_in(batch))
        for column, place, first_row in self._times:
            counts[column] = self._encode_time(batch, column, first_row, ids[:, place : place + 2]), 0, 0
        lists = [
            self._encode_list(batch, field.feature, field.first_row, salt, rows, counts)
            for field, salt in self._lists
        ]
        return Encoded(ids, numbers, lists)

    def _categorical_in(self, batch: Batch) -> list[int]:
        return [column for column in self._categorical if column < len(batch.layout)]

    def _encode_time(self, batch: Batch, column: int, first_row: int, ids: Ids) -> int:
        """Fill in the hour and the weekday, and return the number of missing rows."""
        moments = values.seconds(batch, column) if column < len(batch.layout) else np.full(batch.rows, np.nan)
        missing = np.isnan(moments)
        hours = (np.where(missing, 0, moments) // 3600).astype(np.int64)
        weekdays = (hours // 24 + 3) % 7  # 1970 began on a Thursday, and Monday is 0
        ids[:, 0] = (first_row + np.where(missing, MISSING_ROW, 1 + hours % 24))[: len(ids)]
        ids[:, 1] = (first_row + 25 + np.where(missing, MISSING_ROW, 1 + weekdays))[: len(ids)]
        return int(missing.sum())

    def _encode_list(
        self, batch: Batch, column: int, first_row: int, salt: int, rows: int, counts: Integers
    ) -> Ragged:
        feature = self._features[column]
        keys, offsets = np.empty(0, np.int64), np.zeros(2, np.int64)
        if column < len(batch.layout):
            found = values.categories(batch, column, salt=salt, lists=True, separator=feature.separator)
            keys, offsets = found.keys, found.offsets
        buckets = feature.size if feature.hashed else 0
        ids, ends, missing, unknown = _list_ids(keys, offsets, self._index, first_row, buckets)
        repeats = batch.rows // (len(ends) - 1) if batch.rows else 0
        counts[column] = missing * repeats, unknown * repeats, 0
        if len(ends) - 1 != rows:
            ids, ends = np.tile(ids, rows), np.arange(rows + 1) * len(ids)
        return Ragged(ids, ends)


@inlined
def squash(real: float, centre: float, spread: float) -> float:
    """Linear near the centre and logarithmic in the tails, so that counts, prices and 10**9 all learn."""
    distance = min(abs(real - centre) / spread, 1e300)
    return math.copysign(math.log(1.0 + distance), real - centre)


@inlined
def _value_row(table: int, entries: int, key: int, buckets: int) -> int:
    if key == 0:
        return MISSING_ROW
    return FIRST_VALUE_ROW + home_of(key, buckets) if buckets else row_of(table, entries, key)


@inlined
def _step_row(scaled: float, knots: Doubles) -> int:
    below = 0
    for knot in range(1, len(knots) - 1):  # a binary search's branches could not be predicted
        below += knots[knot] <= scaled
    left, right = knots[below], knots[below + 1]
    share = min(max((scaled - left) / (right - left), 0.0), 1.0) if right > left else 0.0
    return 1 + below * STEPS + int(share * STEPS + 0.5)


@inlined
def _cell_in(arrays: tuple[int, int, int], slot: int) -> tuple[int, int, int]:
    """A slot's one cell, its tag and its value. The tag is NOT_SINGLE if it has more. Slot -1 is empty."""
    if slot < 0:
        return 0, 0, 0
    offsets, tags, cells = arrays
    cell = word_at(offsets + 8 * slot)
    count = word_at(offsets + 8 * slot + 8) - cell
    if count == 1:
        return cell, byte_at(tags + cell), word_at(cells + 8 * cell)
    return cell, NOT_SINGLE if count else 0, 0


@compiled
def _encode(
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
    arrays = address_of(offsets), address_of(tags), address_of(cells)
    scratch_at, stable_at = address_of(scratch), address_of(stable)
    keys = np.empty((len(plan), _CHUNK), np.int64)
    varies = np.empty(len(plan), np.bool_)
    for at in range(len(plan)):
        column = plan[at, _COLUMN]
        varies[at] = column < len(layout) and layout[column, STRIDE] != 0
        counts[column, MISSING] = counts[column, UNKNOWN] = counts[column, OUT_OF_RANGE] = 0
    for first in range(0, rows, _CHUNK):
        for at in range(len(plan)):
            column, place, target = plan[at, _COLUMN], plan[at, _ID], plan[at, _NUMBER]
            salt, first_row, knots = plan[at, _SALT], plan[at, _FIRST_ROW], plan[at, _KNOTS]
            size = min(_CHUNK, rows - first) if varies[at] else int(first == 0)
            slot, stride = -1, 0
            if column < len(layout):
                slot, stride = slot_of(layout, column, first), layout[column, STRIDE]
            if target < 0:
                for step in range(size):
                    cell, tag, value = _cell_in(arrays, slot + step * stride)
                    start, length = (0, tag) if tag < 0 else category(tag, value, base, scratch_at, stable_at)
                    if length < 0:
                        return length, column, first + step, cell
                    keys[at, step] = key_of(start, length, salt) if length else 0
                for step in range(size):
                    entry = table + ENTRY_BYTES * home_of(keys[at, step], entries)
                    prefetch(entry)
                    prefetch(entry + ENTRY_BYTES)
                continue
            low, high = scalings[at, _LOW], scalings[at, _HIGH]
            centre, spread = scalings[at, _CENTRE], scalings[at, _SPREAD]
            edges = scalings[at, _FIRST_KNOT : _FIRST_KNOT + knots]
            missing = outside = 0
            for row in range(first, first + size):
                cell, tag, value = _cell_in(arrays, slot + (row - first) * stride)
                real, fault = (0.0, tag) if tag < 0 else number(tag, value, base)
                if fault or (math.isinf(real) and not allow_infinity):
                    return fault or INFINITE, column, row, cell
                if math.isnan(real):
                    missing += 1
                    numbers[row, target], step = scalings[at, _FILL], MISSING_ROW
                else:
                    held = min(max(real, low), high)
                    outside += held != real
                    scaled = squash(held, centre, spread)
                    numbers[row, target] = min(max(scaled, -_LARGEST_SCALED), _LARGEST_SCALED)
                    step = _step_row(scaled, edges) if knots else 0
                if knots:
                    ids[row, place] = first_row + step
            counts[column, MISSING] += missing
            counts[column, OUT_OF_RANGE] += outside
        for at in range(len(plan)):
            if plan[at, _NUMBER] < 0:
                place, first_row, buckets = plan[at, _ID], plan[at, _FIRST_ROW], plan[at, _BUCKETS]
                missing = unknown = 0
                for step in range(min(_CHUNK, rows - first) if varies[at] else int(first == 0)):
                    found = _value_row(table, entries, keys[at, step], buckets)
                    ids[first + step, place] = first_row + found
                    missing, unknown = missing + (found == MISSING_ROW), unknown + (found == UNKNOWN_ROW)
                counts[plan[at, _COLUMN], MISSING] += missing
                counts[plan[at, _COLUMN], UNKNOWN] += unknown
    for at in range(len(plan)):
        if not varies[at]:
            place, target = plan[at, _ID], plan[at, _NUMBER]
            for state in range(3):
                counts[plan[at, _COLUMN], state] *= batch_rows
            for row in range(1, rows):
                if place >= 0:
                    ids[row, place] = ids[0, place]
                if target >= 0:
                    numbers[row, target] = numbers[0, target]
    return 0, 0, 0, 0


@compiled
def _list_ids(
    keys: Integers, offsets: Integers, index: Integers, first_row: int, buckets: int
) -> tuple[Ids, Integers, int, int]:
    """Ids and offsets, and how many rows were empty and how many held an unknown value."""
    ids, ends = np.empty(len(keys) + len(offsets), np.int32), np.zeros(len(offsets), np.int64)
    count = missing = unknown = 0
    for row in range(len(offsets) - 1):
        any_unknown = False
        for position in range(offsets[row], offsets[row + 1]):
            found = _value_row(address_of(index), len(index), keys[position], buckets)
            ids[count], any_unknown = first_row + found, any_unknown or found == UNKNOWN_ROW
            count += 1
        if count == ends[row]:
            ids[count] = first_row + MISSING_ROW
            count, missing = count + 1, missing + 1
        ends[row + 1], unknown = count, unknown + any_unknown
    return ids[:count], ends, missing, unknown
