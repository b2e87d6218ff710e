"""The compiled loops of the embedding optimiser. Their cost follows the batch, never the table.

The optimiser is RMSProp with one scale a row, under a Gaussian prior that pulls every row towards zero
at every step, and with a running average of the weights. A row that no batch touches only shrinks, by
a constant factor a step, so both its shrinking and its average are made up in closed form when it is
next needed.
"""

import math
from typing import NamedTuple

import numpy as np

from dcn.compiled import Bytes, Ids, Integers, Singles, address_of, compiled, inlined, prefetch, vectorised
from dcn.features import FIRST_VALUE_ROW, MISSING_ROW, STEPS, UNKNOWN_ROW

# The columns of a row's state: mean squared gradient, shrinking a step, last step, and place in the batch.
_SQUARE, _SHRINK, _LAST, _PLACE = range(4)
STATE_COLUMNS = 4
_SQUARE_DECAY = 0.001

KEEP, AS_MISSING, AS_UNKNOWN = range(3)  # what training may do to a value
STATISTICS = 5  # numbers that describe a value; the last rows of its table turn them into a vector


class Clock(NamedTuple):
    step: int  # the one being taken, counted from 1
    rate: float
    prior: float
    memory: float  # no row forgets faster than in this many steps
    forgetting: float  # of the running average, a step


@inlined
def _describe(count: float, clicks: float, click_rate: float, statistics: Singles, at: int) -> None:
    """How common a value is, and how its clicks differ from the average under three strengths of prior."""
    statistics[at, 0] = 0.2 * math.log(1.0 + count)
    statistics[at, 1] = 0.5 * count / (count + 2)
    positive, negative = clicks * (1 - click_rate), (count - clicks) * click_rate  # equal at the average
    for which, prior in enumerate((0.5, 4.0, 32.0)):
        statistics[at, 2 + which] = math.log((positive + prior) / (negative + prior))


@compiled
def describe_all(tallies: Singles, click_rate: float) -> Singles:
    statistics = np.zeros((len(tallies), STATISTICS), np.float32)
    for row in range(FIRST_VALUE_ROW, len(tallies)):
        _describe(tallies[row, 0], tallies[row, 1], click_rate, statistics, row)
    return statistics


@compiled
def tally(
    tallies: Singles, ids: Ids, offsets: Integers, first_row: int, clicks: Singles, weights: Singles
) -> None:
    for row in range(len(weights)):
        for at in range(offsets[row], offsets[row + 1]):
            tallies[ids[at] - first_row, 0] += weights[row]
            tallies[ids[at] - first_row, 1] += weights[row] * clicks[row]


@compiled
def entries_of(
    ids: Ids, offsets: Integers, first_row: int, stepped: bool, swaps: Bytes
) -> tuple[Ids, Ids, Singles]:
    """Each example's vector as a weighted sum of table rows: examples, rows and shares."""
    size = len(ids) * (2 if stepped else 1)
    examples, rows, shares = np.empty(size, np.int32), np.empty(size, np.int32), np.empty(size, np.float32)
    count = 0
    for example in range(len(swaps)):
        first, stop = offsets[example], offsets[example + 1]
        for at in range(first, stop):
            row, share = ids[at] - first_row, 1 / (stop - first)
            if swaps[example] != KEEP and row != MISSING_ROW:
                row = MISSING_ROW if swaps[example] == AS_MISSING else UNKNOWN_ROW
            if stepped and row != MISSING_ROW:
                row, upper = 1 + (row - 1) // STEPS, (row - 1) % STEPS / STEPS
                if upper:
                    examples[count], rows[count], shares[count] = example, row + 1, upper
                    count, share = count + 1, 1 - upper
            examples[count], rows[count], shares[count] = example, row, share
            count += 1
    return examples[:count], rows[:count], shares[:count]


@inlined
def _catch_up(weights: Singles, state: Singles, row: int, step: int, forgetting: float) -> None:
    """Take a row through the steps up to `step` that did not touch it. `weights[row, 1]` is its average."""
    gap = step - state[row, _LAST]
    if gap <= 0:
        return
    state[row, _LAST] = step
    if state[row, _SQUARE] == 0:
        return  # never touched, so it has learned nothing to average
    shrink = float(state[row, _SHRINK])
    shrunk, faded = math.exp(-shrink * gap), math.exp(-forgetting * gap)
    # The average gains the sum over j of (1 - r) * r ** (gap - j) * q ** j, for r and q as above.
    ratio = math.expm1(shrink - forgetting)
    series = (faded - shrunk) / ratio if abs(ratio) > 1e-9 else gap * faded
    gained = np.float32(-math.expm1(-forgetting) * series)
    kept, left = np.float32(faded if faded > 1e-9 else 0), np.float32(shrunk if shrunk > 1e-9 else 0)
    for column in range(weights.shape[2]):
        weights[row, 1, column] = kept * weights[row, 1, column] + gained * weights[row, 0, column]
        weights[row, 0, column] *= left
    state[row, _SQUARE] = max(state[row, _SQUARE] * math.exp(-_SQUARE_DECAY * gap), 1e-30)


@vectorised
def catch_up_all(weights: Singles, state: Singles, step: int, forgetting: float) -> None:
    for row in range(len(state)):
        _catch_up(weights, state, row, step, forgetting)


@compiled
def distinct(rows: Ids, state: Singles, extra: int) -> tuple[Ids, Ids]:
    """The table's last `extra` rows and then each of `rows` once, and where each of `rows` is among them."""
    touched, places = np.empty(len(rows) + extra, np.int32), np.empty(len(rows), np.int32)
    for count in range(extra):
        touched[count] = len(state) - extra + count
    count = extra
    for at in range(len(rows)):
        prefetch(address_of(state) + 4 * STATE_COLUMNS * rows[min(at + 16, len(rows) - 1)])
        row = rows[at]
        place = int(state[row, _PLACE])
        if place >= count or touched[place] != row:  # left over from another batch
            place = state[row, _PLACE] = count
            touched[count] = row
            count += 1
        places[at] = place
    return touched[:count], places


@inlined
def _prefetch_row(weights: Singles, state: Singles, row: int) -> None:
    size = 8 * weights.shape[2]
    for offset in (0, size // 2, size - 1):
        prefetch(address_of(weights) + size * row + offset)
    prefetch(address_of(state) + 4 * STATE_COLUMNS * row)


@vectorised
def current(weights: Singles, state: Singles, base: Singles, touched: Ids, clock: Clock) -> Singles:
    """The touched rows as they stand before this step."""
    width = weights.shape[2]
    vectors = np.empty((len(touched), width), np.float32)
    for place in range(len(touched)):
        _prefetch_row(weights, state, touched[min(place + 8, len(touched) - 1)])
        row = touched[place]
        _catch_up(weights, state, row, clock.step - 1, clock.forgetting)
        for column in range(width):
            vectors[place, column] = weights[row, 0, column] + (base[row, column] if len(base) else 0)
    return vectors


@vectorised
def add_statistics(
    vectors: Singles,
    touched: Ids,
    places: Ids,
    examples: Ids,
    tallies: Singles,
    clicks: Singles,
    weights: Singles,
    click_rate: float,
) -> Singles:
    """Add what the rest of the log says of each value. The batch is left out, so its labels cannot leak."""
    others = np.empty((len(touched), 2), np.float32)
    for place in range(STATISTICS, len(touched)):
        others[place, 0], others[place, 1] = tallies[touched[place], 0], tallies[touched[place], 1]
    for at in range(len(places)):
        others[places[at], 0] -= weights[examples[at]]
        others[places[at], 1] -= weights[examples[at]] * clicks[examples[at]]
    statistics = np.zeros((len(touched), STATISTICS), np.float32)
    for place in range(STATISTICS, len(touched)):
        if touched[place] >= FIRST_VALUE_ROW:
            count = max(others[place, 0], 0)
            _describe(count, min(max(others[place, 1], 0), count), click_rate, statistics, place)
            for which in range(STATISTICS):
                for column in range(vectors.shape[1]):
                    vectors[place, column] += statistics[place, which] * vectors[which, column]
    return statistics


@vectorised
def spread(
    vectors: Singles, places: Ids, examples: Ids, shares: Singles, embedded: Singles, first: int
) -> None:
    """Add each example's vector to its columns of `embedded`."""
    for at in range(len(places)):
        target, source, share = embedded[examples[at], first:], vectors[places[at]], shares[at]
        for column in range(len(source)):
            target[column] += share * source[column]


@vectorised
def collect(
    sums: Singles,
    places: Ids,
    examples: Ids,
    shares: Singles,
    gradients: Singles,
    first: int,
    statistics: Singles,
) -> None:
    """The reverse of `spread` and `add_statistics`: each touched row's gradient."""
    for at in range(len(places)):
        target, source, share = sums[places[at]], gradients[examples[at], first:], shares[at]
        for column in range(len(target)):
            target[column] += share * source[column]
    for place in range(STATISTICS, len(statistics)):
        for which in range(STATISTICS):
            for column in range(sums.shape[1]):
                sums[which, column] += statistics[place, which] * sums[place, column]


@vectorised
def update(weights: Singles, state: Singles, touched: Ids, gradients: Singles, clock: Clock) -> None:
    width = weights.shape[2]
    unbiased = -1 / math.expm1(-_SQUARE_DECAY * clock.step)
    gained = np.float32(-math.expm1(-clock.forgetting))
    for place in range(len(touched)):
        row = touched[place]
        _prefetch_row(weights, state, touched[min(place + 8, len(touched) - 1)])
        if state[row, _LAST] < clock.step - 1:  # only another rank touched it
            _catch_up(weights, state, row, clock.step - 1, clock.forgetting)
        weight, average, gradient = weights[row, 0], weights[row, 1], gradients[place]
        square = np.float32(0)
        for column in range(width):
            square += gradient[column] * gradient[column]
        mean = max(state[row, _SQUARE] * (1 - _SQUARE_DECAY) + _SQUARE_DECAY * square / width, 1e-30)
        rate = 1 / ((math.sqrt(mean * unbiased) + 1e-12) / clock.rate + clock.prior * clock.memory)
        shrink = min(rate * clock.prior, 30.0)
        lost = -math.expm1(-shrink)
        left, stride = np.float32(1 - lost), np.float32(lost / clock.prior if clock.prior else rate)
        for column in range(width):
            weight[column] = left * weight[column] - stride * gradient[column]
        for column in range(width):
            average[column] += gained * (weight[column] - average[column])
        state[row, _SQUARE], state[row, _SHRINK], state[row, _LAST] = mean, shrink, clock.step
