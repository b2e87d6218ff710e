"""A record of the rows that a version learned from, so that the next can be compared with it on others."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dcn import values
from dcn.batch import Batch
from dcn.canonical import mix
from dcn.compiled import Doubles, Integers, compiled
from dcn.features import Feature

Prints = NDArray[np.uint32]
Values = values.Categories | Doubles
LIMIT = 4_000_000


def read_column(batch: Batch, column: int, feature: Feature) -> Values:
    if feature.kind == "numeric":
        return values.numbers(batch, column)
    if feature.kind == "timestamp":
        return values.seconds(batch, column)
    lists = feature.kind == "multi"
    return values.categories(batch, column, salt=feature.salt, lists=lists, separator=feature.separator)


def fingerprints(features: Sequence[Feature], columns: Sequence[Values], rows: int) -> Prints:
    """A hash of each row's features, whatever the order of the columns."""
    sums, one_each = np.zeros(rows, np.int64), np.arange(rows + 1)
    for feature, column in zip(features, columns, strict=True):
        if isinstance(column, values.Categories):
            _add(sums, column.keys, column.offsets, 0)
        else:  # the last bits of a number depend on how it was written
            _add(sums, np.where(np.isnan(column), -1, column.view(np.int64) >> 24), one_each, feature.salt)
    return sums.astype(np.uint32)


@compiled
def _add(sums: Integers, keys: Integers, offsets: Integers, salt: int) -> None:
    for row in range(len(offsets) - 1):
        for at in range(offsets[row], offsets[row + 1]):
            sums[row] += mix(keys[at] ^ salt)


class Seen:
    """The smallest fingerprints of the rows that were added. It answers for those up to `ceiling`."""

    def __init__(self, prints: Prints | None = None) -> None:
        self._parts = [np.empty(0, np.uint32) if prints is None else prints]
        self._size = len(self._parts[0])

    def add(self, prints: Prints) -> None:
        self._parts.append(prints)
        self._size += len(prints)
        if self._size > 2 * LIMIT:
            self.prints()

    def prints(self) -> Prints:
        if len(self._parts) == 1:
            return self._parts[0]
        ordered = np.sort(np.concatenate(self._parts))
        self._parts = [ordered[np.diff(ordered, prepend=np.uint32(1) + ordered[:1]) != 0][:LIMIT]]
        self._size = len(self._parts[0])
        return self._parts[0]

    def look_up(self, prints: Prints) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which rows the record can answer for, and which of them it holds."""
        known = self.prints()
        ceiling = known[-1] if len(known) == LIMIT else np.iinfo(np.uint32).max
        return prints <= ceiling, known[np.searchsorted(known, prints).clip(max=len(known) - 1)] == prints
