"""Training the embedding tables. They stay in the host's memory, also when the network is on a GPU."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from dcn.compiled import Bytes, Ids, Integers, Singles
from dcn_training import sparse
from dcn_training.blocks import Block
from dcn_training.sparse import Clock
from dcn_training.tables import NO_ROWS, Table, ids_by_field

Gradients = tuple[Ids, Singles]  # of one table: rows, and a gradient for each
Result = TypeVar("Result")
_RANDOM_ROWS = 1024
_ROWS_A_HELPER, _MOST_HELPERS = 2000, 3  # smaller batches are done before another thread has woken
_POOL = ThreadPoolExecutor(_MOST_HELPERS, "dcn-tables")


class TableOptimiser:
    """Learns a change to a table. After a warm start the prior thus pulls towards yesterday's vectors."""

    def __init__(self, table: Table, first_column: int, warm: bool) -> None:
        self.table, self._first_column = table, first_column
        self._base = table.weights if warm or table.frozen else NO_ROWS
        self.weights = np.zeros((len(table.weights), 2, table.width), np.float32)  # each beside its average
        self.state = np.zeros((len(table.weights), sparse.STATE_COLUMNS), np.float32)
        if not len(self._base):
            # From all zeros no gradient would pass a ReLU. The commonest values are enough to start it.
            common = self.weights[: min(_RANDOM_ROWS, len(table.tallies) or _RANDOM_ROWS), 0]
            common[:] = 0.01 * torch.randn(common.shape).numpy()
        self._batch: tuple[Any, ...] = ()

    def forward(
        self,
        entries: tuple[Ids, Ids, Singles],
        targets: tuple[Singles, Singles, float],
        embedded: Singles,
        clock: Clock,
    ) -> None:
        (examples, rows, shares), tallies = entries, self.table.tallies
        touched, places = sparse.distinct(rows, self.state, sparse.STATISTICS if len(tallies) else 0)
        vectors = sparse.current(self.weights, self.state, self._base, touched, clock)
        statistics = NO_ROWS
        if len(tallies):
            statistics = sparse.add_statistics(vectors, touched, places, examples, tallies, *targets)
        sparse.spread(vectors, places, examples, shares, embedded, self._first_column)
        self._batch = touched, places, examples, shares, statistics

    def backward(self, gradients: Singles) -> Gradients:
        touched, places, examples, shares, statistics = self._batch
        sums = np.zeros((len(touched), self.table.width), np.float32)
        sparse.collect(sums, places, examples, shares, gradients, self._first_column, statistics)
        return touched, sums

    def merge(self, parts: Sequence[Gradients]) -> Gradients:
        """Add up several ranks' gradients."""
        rows, gradients = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        touched, places = sparse.distinct(rows, self.state, 0)
        sums = np.zeros((len(touched), self.table.width), np.float32)
        each, whole = np.arange(len(rows), dtype=np.int32), np.ones(len(rows), np.float32)
        sparse.collect(sums, places, each, whole, gradients, 0, NO_ROWS)
        return touched, sums

    def averaged(self, clock: Clock, mass: float) -> Table:
        """The table at its running average, whose weights so far add up to `mass`."""
        sparse.catch_up_all(self.weights, self.state, clock.step, clock.forgetting)
        weights = self.weights[:, 1] / np.float32(mass)
        if len(self._base):
            weights += self._base
        return replace(self.table, weights=weights)


class Embeddings:
    def __init__(self, tables: Sequence[Table], click_rate: float, warm: bool) -> None:
        firsts = np.cumsum([0, *(table.width for table in tables)]).tolist()
        self.optimisers = [
            TableOptimiser(table, first, warm) for table, first in zip(tables, firsts, strict=False)
        ]
        self.learning = [optimiser for optimiser in self.optimisers if not optimiser.table.frozen]
        self._fields = [table.field for table in tables]
        self._width, self._click_rate = firsts[-1], click_rate
        self._helpers = 0

    def _each(self, work: Callable[..., Result], *columns: Iterable[Any]) -> list[Result]:
        """As `map`, on every core. Tables share nothing, so the result does not depend on the threads."""
        jobs, results = iter(list(enumerate(zip(*columns, strict=True)))), {}

        def drain() -> None:
            for at, arguments in jobs:
                results[at] = work(*arguments)

        helpers = [_POOL.submit(drain) for _ in range(self._helpers)]
        drain()
        for helper in helpers:
            helper.result()
        return [results[at] for at in range(len(results))]

    def forward(self, block: Block, clicks: Singles, swaps: Bytes, clock: Clock) -> Singles:
        """The fields' vectors side by side. `swaps` has a line for each feature and a column for each row."""
        embedded = np.zeros((len(block), self._width), np.float32)
        targets = clicks, block.weights, self._click_rate
        self._helpers = min(torch.get_num_threads() - 1, len(block) // _ROWS_A_HELPER, _MOST_HELPERS)

        def look_up(optimiser: TableOptimiser, found: tuple[Ids, Integers]) -> None:
            table, field = optimiser.table, optimiser.table.field
            entries = sparse.entries_of(*found, field.first_row, table.stepped, swaps[field.feature])
            optimiser.forward(entries, targets, embedded, clock)

        self._each(look_up, self.optimisers, ids_by_field(self._fields, block.encoded))
        return embedded

    def backward(self, gradients: Singles) -> list[Gradients]:
        return self._each(lambda optimiser: optimiser.backward(gradients), self.learning)

    def update(self, by_rank: Sequence[Sequence[Gradients]], clock: Clock) -> None:
        def update_one(optimiser: TableOptimiser, *parts: Gradients) -> None:
            touched, sums = parts[0] if len(parts) == 1 else optimiser.merge(parts)
            sparse.update(optimiser.weights, optimiser.state, touched, sums, clock)

        self._each(update_one, self.learning, *by_rank)
