"""Encoded rows with their labels: the unit that is cached, shuffled and trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcn.compiled import Ids, Integers, Singles, compiled
from dcn.encoder import Encoded, Ragged
from dcn_training.lanes import AHEAD, LANES, fetch, read, write


@dataclass(slots=True)
class Block:
    encoded: Encoded
    labels: Ids
    weights: Singles

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Integers) -> "Block":
        return Block(take_encoded(self.encoded, rows), self.labels.take(rows), self.weights.take(rows))

    def arrays(self) -> list[NDArray[Any]]:
        """In a form that can be saved, and joined end to end."""
        lists = [array for ragged in self.encoded.lists for array in (ragged.ids, np.diff(ragged.offsets))]
        return [self.encoded.ids, self.encoded.numbers, self.labels, self.weights, *lists]

    @classmethod
    def join(cls, parts: Sequence[Sequence[NDArray[Any]]]) -> "Block":
        """One block from the `arrays` of several."""
        ids, numbers, labels, weights, *rest = (
            parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        )
        lists = [
            Ragged(values, offsets_of(sizes)) for values, sizes in zip(rest[::2], rest[1::2], strict=True)
        ]
        return cls(Encoded(ids, numbers, lists), labels, weights)


def take_encoded(encoded: Encoded, rows: Integers) -> Encoded:
    ids = _take_rows(np.ascontiguousarray(encoded.ids).view(np.float32), rows).view(np.int32)
    numbers = _take_rows(np.ascontiguousarray(encoded.numbers), rows)
    return Encoded(ids, numbers, [_take_lists(ragged, rows) for ragged in encoded.lists])


@compiled
def _take_rows(matrix: Singles, rows: Integers) -> Singles:
    """NumPy's `take` waits for one row after another."""
    taken = np.empty((len(rows), matrix.shape[1]), np.float32)
    for at, row in enumerate(rows):
        if not 0 <= row < len(matrix):
            raise IndexError("no such row")
        coming = rows[min(at + AHEAD, len(rows) - 1)]
        fetch(matrix, coming, matrix.shape[1] - 1)
        for column in range(0, matrix.shape[1], LANES):
            fetch(matrix, coming, column)
            write(taken, at, column, read(matrix, row, column))
    return taken


def offsets_of(sizes: Integers) -> Integers:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def gather_ranges(starts: Integers, sizes: Integers) -> tuple[Integers, Integers]:
    """The positions in all the ranges `starts[i]:starts[i] + sizes[i]`, and where each range begins."""
    offsets = offsets_of(sizes)
    return np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1]), offsets


def _take_lists(ragged: Ragged, rows: Integers) -> Ragged:
    starts = ragged.offsets[rows]
    positions, offsets = gather_ranges(starts, ragged.offsets[rows + 1] - starts)
    return Ragged(ragged.ids[positions], offsets)
