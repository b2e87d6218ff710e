"""Training the embedding tables. They stay in the host's memory, also when the network is on a GPU."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dcn.compiled import Bytes, Ids, Integers, Singles
from dcn_training import lookup, sparse
from dcn_training.blocks import Block
from dcn_training.lanes import Matrix, matrix_of
from dcn_training.sparse import Clock
from dcn_training.tables import NO_ROWS, Table, ids_by_field
from dcn_training.team import each, threads_for

Gradients = tuple[Ids, Singles]  # of one table: rows, and a gradient for each
_RANDOM_ROWS = 1024
_CACHE_LINE = 64


class TableOptimiser:
    """Learns a change to a table. After a warm start the prior thus pulls towards yesterday's vectors."""

    entries: lookup.Entries  # of the latest batch

    def __init__(self, table: Table, first_column: int, warm: bool) -> None:
        self.table, base = table, table.weights if warm or table.frozen else NO_ROWS
        self.weights = _aligned_zeros(len(table.weights) * 2 * table.width).reshape(-1, 2, table.width)
        self.state = np.zeros((len(table.weights), sparse.STATE_COLUMNS), np.float32)
        self.learner = lookup.Learner(
            self.weights, self.state, base, table.tallies, table.field.first_row, first_column, table.stepped
        )
        if not len(base):
            # From all zeros no gradient would pass a ReLU. The commonest values are enough to start it.
            common = self.weights[: min(_RANDOM_ROWS, len(table.tallies) or _RANDOM_ROWS), 0]
            common[:] = 0.01 * torch.randn(common.shape).numpy()

    def gradients(self, upstream: Matrix) -> Gradients:
        return self.entries.touched, lookup.collect(self.learner, self.entries, upstream)

    def update(self, parts: Sequence[Gradients], clock: Clock) -> None:
        """Take a step by the sum of every rank's gradients."""
        touched, sums = parts[0]
        if len(parts) > 1:
            rows, gradients = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
            touched, places = sparse.distinct(rows, self.state, 0)
            whole, ends = np.ones(len(rows), np.float32), np.arange(len(rows) + 1, dtype=np.int32)
            entries = lookup.Entries(touched, places, whole, ends, NO_ROWS)
            sums = lookup.collect(self.learner._replace(first_column=0), entries, gradients)
            sparse.catch_up(self.weights, self.state, touched, clock.step - 1, clock.forgetting)
        sparse.update(self.weights, self.state, touched, sums, clock)

    def averaged(self, clock: Clock, mass: float) -> Table:
        """The table at its running average, whose weights so far add up to `mass`."""
        sparse.catch_up_all(self.weights, self.state, clock.step, clock.forgetting)
        weights = self.weights[:, 1] / np.float32(mass)
        if len(self.learner.base):
            weights += self.learner.base
        return replace(self.table, weights=weights)


class Embeddings:
    """Tables share nothing, so the result does not depend on which thread takes which."""

    def __init__(self, tables: Sequence[Table], click_rate: float, warm: bool) -> None:
        firsts = np.cumsum([0, *(table.width for table in tables)]).tolist()
        self.optimisers = [
            TableOptimiser(table, first, warm) for table, first in zip(tables, firsts, strict=False)
        ]
        self.learning = [optimiser for optimiser in self.optimisers if not optimiser.table.frozen]
        self._fields = [table.field for table in tables]
        self._width, self._click_rate = firsts[-1], click_rate
        self._threads = 1

    def forward(
        self, block: Block, clicks: Singles, swaps: Bytes, clock: Clock, dtype: torch.dtype
    ) -> Tensor:
        """The fields' vectors side by side. `swaps` has a line for each feature and a column for each row."""
        embedded = torch.empty(len(block), self._width, dtype=dtype)
        examples = lookup.Examples(clicks, block.weights, self._click_rate)
        matrix, self._threads = matrix_of(embedded), threads_for(embedded.numel())

        def look_up(optimiser: TableOptimiser, found: tuple[Ids, Integers]) -> None:
            own = swaps[optimiser.table.field.feature]
            optimiser.entries = lookup.look_up(optimiser.learner, *found, own, examples, clock, matrix)

        each(self._threads, look_up, self.optimisers, ids_by_field(self._fields, block.encoded))
        return embedded

    def backward(self, gradients: Tensor) -> list[Gradients]:
        upstream = _upstream(gradients)
        return each(self._threads, lambda optimiser: optimiser.gradients(upstream), self.learning)

    def step_alone(self, gradients: Tensor, clock: Clock) -> None:
        """`backward` and `update` with no other rank to wait for, while a table's rows are in the cache."""
        upstream = _upstream(gradients)
        each(self._threads, lambda it: it.update([it.gradients(upstream)], clock), self.learning)

    def update(self, by_rank: Sequence[Sequence[Gradients]], clock: Clock) -> None:
        each(self._threads, lambda it, *parts: it.update(parts, clock), self.learning, *by_rank)

    def averaged(self, clock: Clock, mass: float) -> list[Table]:
        threads = threads_for(sum(optimiser.weights.size for optimiser in self.optimisers))
        return each(threads, lambda optimiser: optimiser.averaged(clock, mass), self.optimisers)


def _upstream(gradients: Tensor) -> Matrix:
    return matrix_of((gradients if gradients.stride(1) == 1 else gradients.contiguous()).cpu())


def _aligned_zeros(size: int) -> Singles:
    """From the start of a cache line, so that a row of the usual width takes no more lines than it must."""
    zeros = np.zeros(size + _CACHE_LINE, np.float32)
    return zeros[-zeros.ctypes.data % _CACHE_LINE // 4 :][:size]
