"""Encoded rows on disk, shuffled in bounded memory.

Each row is written to a bucket chosen at random. Reading the buckets in a random order, each shuffled
in memory, then gives a uniform shuffle, however the log was sorted.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcn_training.blocks import Block, offsets_of

BUCKET_VALUES = 1 << 24  # ids and numbers in a bucket: 64 MB


class Cache:
    def __init__(self, folder: Path, values: int, seed: int) -> None:
        """`values` is about how many ids and numbers will be added in all."""
        folder.mkdir()
        self.rows = 0
        self._paths = [folder / str(at) for at in range(max(1, math.ceil(values / BUCKET_VALUES)))]
        self._random = np.random.default_rng(seed)
        self._waiting: list[list[NDArray[Any]]] = []
        self._waiting_values = self._arrays_a_block = 0
        self._only: Block | None = None  # a lone bucket is read once, not in every epoch

    def add(self, block: Block) -> None:
        self._waiting.append(block.arrays())
        self._arrays_a_block = len(self._waiting[0])
        self._waiting_values += sum(array.size for array in self._waiting[-1])
        self.rows += len(block)
        if self._waiting_values >= BUCKET_VALUES:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        block = Block.join(self._waiting)
        self._waiting, self._waiting_values, self._only = [], 0, None
        order = self._random.permutation(len(block))
        ends = offsets_of(self._random.multinomial(len(block), [1 / len(self._paths)] * len(self._paths)))
        for path, start, stop in zip(self._paths, ends, ends[1:], strict=False):
            with path.open("ab") as file:
                for array in block.take(order[start:stop]).arrays():
                    np.save(file, array)

    def _read(self, path: Path) -> Block:
        if self._only is not None:
            return self._only
        arrays, size, step = [], path.stat().st_size, self._arrays_a_block
        with path.open("rb") as file:
            while file.tell() < size:
                arrays.append(np.load(file))
        bucket = Block.join([arrays[at : at + step] for at in range(0, len(arrays), step)])
        self._only = bucket if len(self._paths) == 1 else None
        return bucket

    def blocks(self, size: int = 8192) -> Iterator[Block]:
        """Every row, in an order that is random but the same each time."""
        return self.shuffled(math.ceil(self.rows / size), np.random.default_rng(0))

    def sample(self, size: int) -> Block:
        return next(self.blocks(size))

    def shuffled(self, count: int, random: np.random.Generator) -> Iterator[Block]:
        """Every row once, in exactly `count` blocks whose sizes differ by at most one."""
        buckets = (self._read(self._paths[at]) for at in random.permutation(len(self._paths)))
        order = np.empty(0, np.int64)
        for step in range(count):
            needed, parts = (step + 1) * self.rows // count - step * self.rows // count, []
            while needed:
                if not len(order):
                    bucket = next(buckets)
                    order = random.permutation(len(bucket))
                parts.append(bucket.take(order[:needed]))
                order, needed = order[needed:], needed - len(parts[-1])
            yield parts[0] if len(parts) == 1 else Block.join([part.arrays() for part in parts])
