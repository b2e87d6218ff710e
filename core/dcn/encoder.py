"""The one encoder: a `Batch` to the ids and numbers that the network reads, in training and serving."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dcn import values
from dcn.batch import STRIDE, Batch
from dcn.compiled import Ids, Integers, Singles, address_of, compiled
from dcn.encoder_loop import FIRST_KNOT, NUMBER, encode_singles, squash, value_row
from dcn.features import MISSING_ROW, UNKNOWN_ROW, Feature, fields_of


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
        chosen = range(len(features)) if chosen is None else chosen
        self._chosen = frozenset(chosen)
        fields = [field for field in fields_of(features) if field.feature in self._chosen]
        singles = [field for field in fields if not field.is_list]
        numeric = [column for column in chosen if features[column].kind == "numeric"]
        self._widths = len(singles), len(numeric)
        self._categorical = [column for column in chosen if features[column].kind == "categorical"]
        self._lists = [(field, features[field.feature].salt) for field in fields if field.is_list]
        # Each feature's first single field: its place among the ids, and its first row.
        places = {field.feature: (at, field.first_row) for at, field in reversed(list(enumerate(singles)))}
        self._times = [(at, *places[at]) for at in chosen if features[at].kind == "timestamp"]

        planned = self._categorical + numeric
        scalings = [features[column].scaling for column in planned]
        most_knots = max((len(scaling.knots) for scaling in scalings if scaling), default=0)
        self._plan = np.full((len(planned), 7), -1, np.int64)
        self._scalings = np.full((len(planned), FIRST_KNOT + most_knots), np.inf)
        for at, (column, scaling) in enumerate(zip(planned, scalings, strict=True)):
            feature = features[column]
            buckets = feature.size if feature.hashed else 0
            self._plan[at, :NUMBER] = column, *places.get(column, (-1, 0)), feature.salt, buckets
            if scaling:
                self._plan[at, NUMBER:] = numeric.index(column), len(scaling.knots)
                knots = [squash(knot, scaling.centre, scaling.spread) for knot in scaling.knots]
                fill = fills[sum(other.kind == "numeric" for other in features[:column])] if fills else np.nan
                row = [scaling.low, scaling.high, scaling.centre, scaling.spread, fill, *knots]
                self._scalings[at, : len(row)] = row

    def varies(self, batch: Batch) -> bool:
        """False if every chosen feature came in the context, or not at all."""
        return not self._chosen.isdisjoint(batch.layout[:, STRIDE].nonzero()[0].tolist())

    def encode(self, batch: Batch, counts: Integers | None = None, rows: int | None = None) -> Encoded:
        """Encode the first `rows` rows, or all, and write each chosen feature's line of `counts`.

        A context value is encoded once, whatever the number of rows, and counts once for each of them.
        """
        rows = batch.rows if rows is None else rows
        counts = np.empty((len(self._features), 3), np.int64) if counts is None else counts
        ids = np.empty((rows, self._widths[0]), np.int32)
        numbers = np.empty((rows, self._widths[1]), np.float32)
        while True:
            fault, column, row, cell = encode_singles(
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
            found = value_row(address_of(index), len(index), keys[position], buckets)
            ids[count], any_unknown = first_row + found, any_unknown or found == UNKNOWN_ROW
            count += 1
        if count == ends[row]:
            ids[count] = first_row + MISSING_ROW
            count, missing = count + 1, missing + 1
        ends[row + 1], unknown = count, unknown + any_unknown
    return ids[:count], ends, missing, unknown
