"""Counting values out of core: a table of fixed size spills to disk, and the spills are merged by key."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dcn.compiled import Bytes, Integers, address_of, compiled, prefetch
from dcn.values import Categories
from dcn.vocabulary import ENTRY_BYTES, entry_of, home_of

RUN_VALUES = 1 << 22  # distinct values held in memory at once
RUN_BYTES = 1 << 27  # of their text

# A vocabulary is an Arrow table. `idle` counts the warm starts since a value was last seen.
SCHEMA = pa.schema(
    {
        "key": pa.int64(),
        "feature": pa.int32(),
        "value": pa.large_string(),
        "count": pa.int64(),
        "idle": pa.int32(),
    }
)


class ValueCounter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._runs: list[Any] = []
        self._start_run()

    def _start_run(self, text_bytes: int = 0) -> None:
        self._index = np.zeros((1, 2), np.int64)  # key and count; it grows, so that small logs stay in cache
        self._keys, self._features = np.empty(RUN_VALUES, np.int64), np.empty(RUN_VALUES, np.int32)
        self._starts = np.zeros(RUN_VALUES + 1, np.int64)
        self._text = np.empty(max(RUN_BYTES, text_bytes), np.uint8)
        self._size = 0

    def add(self, feature: int, found: Categories, wanted: NDArray[np.bool_]) -> None:
        """Count the values of the `wanted` rows."""
        chosen = np.flatnonzero(np.repeat(wanted, np.diff(found.offsets)))
        for first in range(0, len(chosen), RUN_VALUES):
            part = chosen[first : first + RUN_VALUES]
            if self._size + len(part) > RUN_VALUES or self._starts[self._size] + len(found.text) > len(
                self._text
            ):
                self._spill(self._finish_run())
                self._start_run(len(found.text))
            if 2 * (self._size + len(part)) > len(self._index):
                self._index = _rehashed(self._index, min(4 * (self._size + len(part)), 2 * RUN_VALUES))
            before, own = self._size, (self._keys, self._starts, self._text)
            self._size = _count(self._index, *own, before, found.keys, found.starts, found.text, part)
            self._features[before : self._size] = feature

    def _finish_run(self) -> Any:
        size = self._size
        texts = pa.LargeStringArray.from_buffers(size, pa.py_buffer(self._starts), pa.py_buffer(self._text))
        counts = _counts_of(self._index, self._keys[:size])
        return pa.table(
            [self._keys[:size], self._features[:size], texts, counts, np.zeros(size, np.int32)], SCHEMA
        )

    def _spill(self, run: Any) -> None:
        path = self._folder / f"counts-{len(self._runs)}"
        with pa.ipc.new_file(str(path), SCHEMA) as writer:
            writer.write_table(run.take(np.argsort(run["key"].to_numpy())).combine_chunks())
        self._runs.append(pa.ipc.open_file(pa.memory_map(str(path))).read_all())
        path.unlink()  # the mapping keeps it for as long as it is needed

    def _merged(self, last: Any, known: Any | None) -> Iterator[Any]:
        if not self._runs and known is None:
            yield last
            return
        self._spill(last)
        if known is not None:
            self._spill(known.set_column(4, "idle", pc.add(known["idle"], pa.scalar(1, pa.int32()))))
        pieces = 1 + 2 * sum(len(run) for run in self._runs) // RUN_VALUES
        edges = [-(2**63) + at * 2**64 // pieces for at in range(1, pieces)]
        cuts = [
            [0, *np.searchsorted(run["key"].to_numpy(), np.array(edges, np.int64)), len(run)]
            for run in self._runs
        ]
        for bounds in zip(*map(pairwise, cuts), strict=True):
            piece = pa.concat_tables(
                run[start:stop] for run, (start, stop) in zip(self._runs, bounds, strict=True)
            )
            keys, first, group = np.unique(piece["key"].to_numpy(), return_index=True, return_inverse=True)
            counts = np.bincount(group, piece["count"].to_numpy(), len(keys)).astype(np.int64)
            yield piece.take(first).set_column(3, "count", pa.array(counts))  # this log's runs come first

    def finish(self, min_count: int, most: int, expire_after: int, known: Any | None = None) -> Any:
        """The values to keep, with those already `known`, by feature and then from the most frequent."""
        enough = (pc.field("count") >= min_count) & (pc.field("idle") < expire_after)
        table = pa.concat_tables(piece.filter(enough) for piece in self._merged(self._finish_run(), known))
        features, counts = table["feature"].to_numpy().astype(np.int64), table["count"].to_numpy()
        by_key = np.argsort(table["key"].to_numpy())  # so that ties do not depend on the order of the rows
        order = by_key[np.argsort(((features << 44) - counts)[by_key], kind="stable")]
        ranks = np.arange(len(order)) - np.searchsorted(features[order], features[order])
        return table.take(order[ranks < most])


@compiled
def _count(
    index: Integers,
    keys: Integers,
    starts: Integers,
    text: Bytes,
    size: int,
    new_keys: Integers,
    new_starts: Integers,
    new_text: Bytes,
    chosen: Integers,
) -> int:
    for at in range(len(chosen)):
        ahead = new_keys[chosen[min(at + 24, len(chosen) - 1)]]
        prefetch(address_of(index) + ENTRY_BYTES * home_of(ahead, len(index)))
        value = chosen[at]
        entry = entry_of(index, new_keys[value])
        if index[entry, 0] == 0:
            index[entry, 0] = keys[size] = new_keys[value]
            length = new_starts[value + 1] - new_starts[value]
            for byte in range(length):
                text[starts[size] + byte] = new_text[new_starts[value] + byte]
            starts[size + 1] = starts[size] + length
            size += 1
        index[entry, 1] += 1
    return size


@compiled
def _rehashed(index: Integers, entries: int) -> Integers:
    larger = np.zeros((entries, 2), np.int64)
    for old in range(len(index)):
        if index[old, 0]:
            entry = entry_of(larger, index[old, 0])
            larger[entry, 0], larger[entry, 1] = index[old, 0], index[old, 1]
    return larger


@compiled
def _counts_of(index: Integers, keys: Integers) -> Integers:
    counts = np.empty(len(keys), np.int64)
    for at in range(len(keys)):
        counts[at] = index[entry_of(index, keys[at]), 1]
    return counts
