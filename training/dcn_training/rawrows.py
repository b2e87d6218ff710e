"""Picking rows and columns out of a batch of raw values."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dcn.batch import FIRST, LENGTH_BITS, LENGTH_MASK, NORMAL, PRESENT, STRIDE, TEXT, Batch, read_only
from dcn.compiled import Integers
from dcn_training.blocks import gather_ranges


def take_rows(batch: Batch, rows: Integers) -> Batch:
    """A batch of its own, which keeps nothing of the larger one alive."""
    slots = (batch.layout[:, FIRST, None] + batch.layout[:, STRIDE, None] * rows).ravel()
    cells, offsets = gather_ranges(batch.offsets[slots], batch.offsets[slots + 1] - batch.offsets[slots])
    tags, values = batch.tags[cells], batch.values[cells]
    texts = (tags == TEXT) | (tags == NORMAL)
    lengths = values[texts] & LENGTH_MASK
    positions, starts = gather_ranges(values[texts] >> LENGTH_BITS, lengths)
    values[texts] = (starts[:-1] << LENGTH_BITS) | lengths
    columns = np.arange(len(batch.layout))
    layout = np.stack([columns * len(rows), np.ones_like(columns), batch.layout[:, PRESENT]], 1)
    return Batch(
        batch.names, len(rows), layout, offsets, tags, values, read_only(batch.text[positions]), 0, str
    )


def take_columns(batch: Batch, names: Sequence[str]) -> Batch:
    return replace(batch, names=names, layout=batch.layout[[list(batch.names).index(name) for name in names]])
