"""Training the embedding tables. They stay in the host's memory, also when the network is on a GPU."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np
import torch
from torch import Tensor

from dcn.compiled import Bytes, Ids, Singles
from dcn.encoder import Encoded
from dcn_training import lookup, sparse, table_jobs
from dcn_training.blocks import Block, offsets_of
from dcn_training.lanes import LANES, Matrix, aligned, matrix_of
from dcn_training.sparse import Clock
from dcn_training.tables import NO_ROWS, Table
from dcn_training.team import each, threads_for

Gradients = tuple[Ids, Singles]  # of one table: rows, and a gradient for each
_RANDOM_ROWS = 1024


class TableOptimiser:
    """Learns a change to a table. After a warm start the prior thus pulls towards yesterday's vectors."""

    def __init__(self, table: Table, source: int, first_column: int, warm: bool) -> None:
        self.table, field, base = table, table.field, table.weights if warm or table.frozen else NO_ROWS
        # Aligned, a row of the usual width takes no more cache lines than it must.
        self.weights = aligned(np.zeros(2 * table.weights.size + LANES, np.float32)).reshape(
            -1, 2, table.width
        )
        self.state = np.zeros((len(table.weights), sparse.STATE_COLUMNS), np.float32)
        arrays = self.weights, self.state, base, table.tallies
        places = field.feature, source, field.first_row, first_column
        self.learner = lookup.Learner(*arrays, *places, field.is_list, table.stepped, table.frozen)
        if not len(base):
            # From all zeros no gradient would pass a ReLU. The commonest values are enough to start it.
            common = self.weights[: min(_RANDOM_ROWS, len(table.tallies) or _RANDOM_ROWS), 0]
            common[:] = 0.01 * torch.randn(common.shape).numpy()

    def update(self, parts: Sequence[Gradients], clock: Clock) -> None:
        """Take a step by the sum of every rank's gradients."""
        rows, gradients = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        touched, places = sparse.distinct(rows, self.state, 0)
        whole, ends = np.ones(len(rows), np.float32), np.arange(len(rows) + 1, dtype=np.int32)
        entries = lookup.Entries(touched, places, whole, ends, NO_ROWS)
        sums = lookup.collect(self.learner._replace(first_column=0), entries, gradients)
        sparse.catch_up(self.weights, self.state, touched, clock.step - 1, clock.forgetting)
        sparse.update(self.weights, self.state, touched, sums, clock)

    def averaged(self, clock: Clock, mass: float) -> Table:
        """The table at its running average, whose weights so far add up to `mass`."""
        weights = np.empty_like(self.table.weights)
        sparse.catch_up_all(self.weights, self.state, clock.step, clock.forgetting, 1 / mass, weights)
        if len(self.learner.base):
            weights += self.learner.base
        return replace(self.table, weights=weights)


class Embeddings:
    def __init__(self, tables: Sequence[Table], click_rate: float, warm: bool, spare: int = 0) -> None:
        """`spare` columns are left after the last table's, and never written."""
        firsts, sources = np.cumsum([0, *(table.width for table in tables)]).tolist(), (count(), count())
        self.optimisers = [
            TableOptimiser(table, next(sources[table.field.is_list]), first, warm)
            for table, first in zip(tables, firsts, strict=False)
        ]
        self._learning = {at: it for at, it in enumerate(self.optimisers) if not it.table.frozen}
        self._jobs = table_jobs.first_job(self.optimisers[0].learner) if tables else None
        for optimiser in self.optimisers[1:]:
            table_jobs.add_job(self._jobs, optimiser.learner)
        self._width, self._click_rate = firsts[-1] + spare, click_rate
        self._threads = 1

    def forward(
        self, block: Block, clicks: Singles, swaps: Bytes, clock: Clock, dtype: torch.dtype
    ) -> Tensor:
        """The fields' vectors side by side. `swaps` has a line for each feature and a column for each row."""
        embedded = torch.empty(len(block), self._width, dtype=dtype)
        if self.optimisers:
            self._threads = threads_for(embedded.numel())
            examples = lookup.Examples(clicks, block.weights, self._click_rate)
            found = _found_in(block.encoded)
            table_jobs.look_up_all(
                self._threads, self._jobs, found, swaps, examples, clock, matrix_of(embedded)
            )
        return embedded

    def backward(self, gradients: Tensor) -> list[Gradients]:
        upstream = _upstream(gradients)
        return each(
            self._threads, lambda at: table_jobs.gradients_of(self._jobs, at, upstream), self._learning
        )

    def step_alone(self, gradients: Tensor, clock: Clock) -> None:
        """`backward` and `update` with no other rank to wait for, while a table's rows are in the cache."""
        if self._learning:
            table_jobs.update_all(self._threads, self._jobs, _upstream(gradients), clock)

    def update(self, by_rank: Sequence[Sequence[Gradients]], clock: Clock) -> None:
        each(self._threads, lambda it, *parts: it.update(parts, clock), self._learning.values(), *by_rank)

    def averaged(self, clock: Clock, mass: float) -> list[Table]:
        threads = threads_for(sum(optimiser.weights.size for optimiser in self.optimisers))
        return each(threads, lambda optimiser: optimiser.averaged(clock, mass), self.optimisers)


def _found_in(encoded: Encoded) -> table_jobs.Found:
    if not encoded.lists:
        return table_jobs.Found(encoded.ids, np.empty(0, np.int32), np.empty((0, 0), np.int64))
    firsts = offsets_of(np.array([len(ragged.ids) for ragged in encoded.lists]))
    offsets = np.stack([ragged.offsets for ragged in encoded.lists]) + firsts[:-1, None]
    return table_jobs.Found(encoded.ids, np.concatenate([ragged.ids for ragged in encoded.lists]), offsets)


def _upstream(gradients: Tensor) -> Matrix:
    return matrix_of(gradients.contiguous().cpu())
