"""From one field's ids to a batch's vectors, and from their gradients back to the table's rows."""

from typing import NamedTuple

import numpy as np

from dcn.compiled import Bytes, Ids, Integers, Singles, address_of, compiled, inlined, prefetch, vectorised
from dcn.features import FIRST_VALUE_ROW, MISSING_ROW, STEPS, UNKNOWN_ROW
from dcn_training.hiding import AS_MISSING, KEEP
from dcn_training.lanes import AHEAD, LANES, Matrix, fetch, read, write, zeros
from dcn_training.sparse import Clock, catch_up, distinct
from dcn_training.statistics import STATISTICS, describe


class Learner(NamedTuple):
    """A table in training. It learns a change to `base`, if that has rows."""

    weights: Singles  # each row beside its running average
    state: Singles
    base: Singles
    tallies: Singles
    feature: int
    source: int  # the field's place among those of single ids, or among those of lists
    first_row: int
    first_column: int
    is_list: bool
    stepped: bool
    frozen: bool


class Examples(NamedTuple):
    clicks: Singles
    weights: Singles
    click_rate: float


class Entries(NamedTuple):
    """Example `e` sums `shares[i]` times row `touched[places[i]]`, for i in `ends[e]:ends[e + 1]`."""

    touched: Ids
    places: Ids
    shares: Singles
    ends: Ids
    statistics: Singles  # a column for each touched row, or none


@compiled
def look_up(
    table: Learner,
    ids: Ids,
    offsets: Integers,
    swaps: Bytes,
    examples: Examples,
    clock: Clock,
    embedded: Matrix,
) -> Entries:
    """Write each example's vector, as it stands before this step, to the table's columns of `embedded`."""
    rows, shares, ends = _rows_of(ids, offsets, table.first_row, table.stepped, swaps)
    touched, places = distinct(rows, table.state, STATISTICS if len(table.tallies) else 0)
    catch_up(table.weights, table.state, touched, clock.step - 1, clock.forgetting)
    statistics = np.empty((0, 0), np.float32)
    if len(table.tallies):
        statistics = _describe_others(table.tallies, touched, places, ends, examples)
    entries = Entries(touched, places, shares, ends, statistics)
    _spread(_vectors_of(table, touched, statistics), entries, _columns_of(table, embedded))
    return entries


@vectorised
def collect(table: Learner, entries: Entries, upstream: Matrix) -> Singles:
    """The reverse of `look_up`: each touched row's gradient."""
    touched, places, shares, ends, statistics = entries
    gradients = _columns_of(table, upstream)
    sums = np.zeros((len(touched), gradients.shape[1]), np.float32)
    for column in range(0, sums.shape[1], LANES):
        for example in range(len(gradients)):
            fetch(gradients, example + AHEAD, column + LANES - 1)
            gradient = read(gradients, example, column)
            for at in range(ends[example], ends[example + 1]):
                write(sums, places[at], column, read(sums, places[at], column) + gradient * shares[at])
        for which in range(len(statistics)):
            direction = zeros()
            for place in range(STATISTICS, len(touched)):
                direction += read(sums, place, column) * statistics[which, place]
            write(sums, which, column, direction)
    return sums


@inlined
def _columns_of(table: Learner, matrix: Matrix) -> Matrix:
    return matrix[:, table.first_column : table.first_column + table.weights.shape[2]]


@compiled
def _rows_of(
    ids: Ids, offsets: Integers, first_row: int, stepped: bool, swaps: Bytes
) -> tuple[Ids, Singles, Ids]:
    """Each example's vector as a weighted sum of table rows: rows, shares, and where each example ends."""
    size = (offsets[-1] - offsets[0]) * (2 if stepped else 1)
    rows, shares, ends = (
        np.empty(size, np.int32),
        np.empty(size, np.float32),
        np.zeros(len(offsets), np.int32),
    )
    count = 0
    for example in range(len(swaps)):
        first, stop = offsets[example], offsets[example + 1]
        for at in range(first, stop):
            row, share = ids[at] - first_row, 1 / (stop - first) if stop - first > 1 else 1.0
            if swaps[example] != KEEP and row != MISSING_ROW:
                row = MISSING_ROW if swaps[example] == AS_MISSING else UNKNOWN_ROW
            if stepped and row != MISSING_ROW:
                row, upper = 1 + (row - 1) // STEPS, (row - 1) % STEPS / STEPS
                rows[count], shares[count] = row + 1, upper
                count, share = count + (upper > 0), 1 - upper
            rows[count], shares[count] = row, share
            count += 1
        ends[example + 1] = count
    return rows[:count], shares[:count], ends


@compiled
def _describe_others(tallies: Singles, touched: Ids, places: Ids, ends: Ids, examples: Examples) -> Singles:
    """What the rest of the log says of each value. The batch is left out, so its labels cannot leak."""
    counts, clicks = np.zeros(len(touched), np.float32), np.zeros(len(touched), np.float32)
    for place in range(STATISTICS, len(touched)):
        prefetch(address_of(tallies) + 8 * touched[min(place + 2 * AHEAD, len(touched) - 1)])
        if touched[place] >= FIRST_VALUE_ROW:  # missing and unknown keep a count of zero, which says nothing
            counts[place], clicks[place] = tallies[touched[place], 0], tallies[touched[place], 1]
    for example in range(len(ends) - 1):
        weight, clicked = examples.weights[example], examples.clicks[example]
        for at in range(ends[example], ends[example + 1]):
            counts[places[at]] -= weight
            clicks[places[at]] -= weight * clicked
    return describe(counts, clicks, examples.click_rate)


@vectorised
def _vectors_of(table: Learner, touched: Ids, statistics: Singles) -> Singles:
    """Each touched row, plus its statistics times the first few, which are the table's directions."""
    values, base = table.weights[:, 0], table.base
    vectors = np.empty((len(touched), values.shape[1]), np.float32)
    for column in range(0, values.shape[1], LANES):
        for place in range(len(touched)):
            vector = read(values, touched[place], column)
            if len(base):
                vector += read(base, touched[place], column)
            if len(statistics) and place >= STATISTICS:
                for which in range(STATISTICS):
                    vector += read(vectors, which, column) * statistics[which, place]
            write(vectors, place, column, vector)
    return vectors


@vectorised
def _spread(vectors: Singles, entries: Entries, embedded: Matrix) -> None:
    _, places, shares, ends, _ = entries
    for column in range(0, embedded.shape[1], LANES):
        for example in range(len(embedded)):
            fetch(embedded, example + AHEAD, column + LANES - 1)
            vector = zeros()
            for at in range(ends[example], ends[example + 1]):
                vector += read(vectors, places[at], column) * shares[at]
            write(embedded, example, column, vector)
