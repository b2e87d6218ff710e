"""Encoded rows with their labels: the unit that is cached, shuffled and trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcn.compiled import Ids, Integers, Singles
from dcn.encoder import Encoded, Ragged


@dataclass(slots=True)
class Block:
    encoded: Encoded
    labels: Ids
    weights: Singles

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Integers) -> "Block":
        ids, numbers = self.encoded.ids.take(rows, axis=0), self.encoded.numbers.take(rows, axis=0)
        lists = [_take_lists(ragged, rows) for ragged in self.encoded.lists]
        return Block(Encoded(ids, numbers, lists), self.labels[rows], self.weights[rows])

    def arrays(self) -> list[NDArray[Any]]:
        """In a form that can be saved, and joined end to end."""
        lists = [array for ragged in self.encoded.lists for array in (ragged.ids, np.diff(ragged.offsets))]
        return [self.encoded.ids, self.encoded.numbers, self.labels, self.weights, *lists]

    @classmethod
    def join(cls, parts: Sequence[Sequence[NDArray[Any]]]) -> "Block":
        """One block from the `arrays` of several."""
        ids, numbers, labels, weights, *rest = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        lists = [
            Ragged(values, offsets_of(sizes)) for values, sizes in zip(rest[::2], rest[1::2], strict=True)
        ]
        return cls(Encoded(ids, numbers, lists), labels, weights)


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
