"""The compiled loops of the embedding optimiser. Their cost follows the batch, never the table.

The optimiser is RMSProp with one scale a row, under a Gaussian prior that pulls every row towards zero
at every step, and with a running average of the weights. A row that no batch touches only shrinks, by
a constant factor a step, so both its shrinking and its average are made up in closed form when it is
next needed. Each loop first works out its factors for all rows, which vectorises, and then applies them.
"""

import math
from typing import NamedTuple

import numpy as np

from dcn.compiled import Ids, Singles, address_of, compiled, inlined, prefetch, vectorised
from dcn_training.lanes import AHEAD, LANES, read, total, write, zeros

# The columns of a row's state: mean squared gradient, shrinking a step, last step, and place in the batch.
_SQUARE, _SHRINK, _LAST, _PLACE = range(4)
STATE_COLUMNS = 4
_SQUARE_DECAY = 0.001
_CHUNK = 4096


class Clock(NamedTuple):
    step: int  # the one being taken, counted from 1
    rate: float
    prior: float
    memory: float  # no row forgets faster than in this many steps
    forgetting: float  # of the running average, a step


@inlined
def _expm1(x: float) -> float:
    """`exp(x) - 1` to nine digits, for x up to 30. Unlike a call to `math`, it lets a loop be vectorised."""
    small = max(x, -40.0) / 256
    result = 1.0
    for term in range(8, 1, -1):
        result = 1 + result * small * (1 / term)
    result *= small
    for _ in range(8):
        result *= result + 2  # doubles the exponent
    return result


@inlined
def _prefetch_row(start: int, size: int) -> None:
    for offset in range(0, size, 64):
        prefetch(start + offset)


@vectorised
def distinct(rows: Ids, state: Singles, extra: int) -> tuple[Ids, Ids]:
    """The table's last `extra` rows and then each of `rows` once, and where each of `rows` is among them."""
    touched, places = np.empty(len(rows) + extra, np.int32), np.empty(len(rows), np.int32)
    for count in range(extra):
        touched[count] = len(state) - extra + count
    count, states = extra, address_of(state)
    for at in range(len(rows)):
        prefetch(states + 4 * STATE_COLUMNS * rows[min(at + 2 * AHEAD, len(rows) - 1)])
        row = touched[count] = rows[at]
        place = min(int(state[row, _PLACE]), count)  # it may be left over from another batch
        place = place if touched[place] == row else count
        places[at] = state[row, _PLACE] = place
        count += place == count
    return touched[:count], places


@vectorised
def catch_up(weights: Singles, state: Singles, touched: Ids, step: int, forgetting: float) -> None:
    """Take rows through the steps up to `step` that did not touch them. `weights[row, 1]` is the average."""
    count, size = len(touched), 8 * weights.shape[2]
    gaps, shrinks, squares = np.empty(count), np.empty(count), np.empty(count)
    for at in range(count):
        row = touched[at]
        # A row that was never touched has learned nothing to average.
        gaps[at] = (step - state[row, _LAST]) * (state[row, _SQUARE] != 0)
        shrinks[at], squares[at] = state[row, _SHRINK], state[row, _SQUARE]
    kept, gained, left = np.empty(count, np.float32), np.empty(count, np.float32), np.empty(count, np.float32)
    gain = -math.expm1(-forgetting)
    for at in range(count):
        gap, ratio = gaps[at], _expm1(shrinks[at] - forgetting)
        shrunk, faded = 1 + _expm1(-shrinks[at] * gap), 1 + _expm1(-forgetting * gap)
        # The average gains the sum over j of (1 - r) * r ** (gap - j) * q ** j, for r and q as above.
        gained[at] = gain * ((faded - shrunk) / ratio if abs(ratio) > 1e-9 else gap * faded)
        kept[at], left[at] = faded if faded > 1e-9 else 0.0, shrunk if shrunk > 1e-9 else 0.0
        squares[at] = max(squares[at] * (1 + _expm1(-_SQUARE_DECAY * gap)), 1e-30) if gap else squares[at]
    values, averages, table = weights[:, 0], weights[:, 1], address_of(weights)
    for at in range(count):
        _prefetch_row(table + size * touched[min(at + AHEAD, count - 1)], size)
        row = touched[at]
        for column in range(0, weights.shape[2], LANES):
            value = read(values, row, column)
            write(averages, row, column, read(averages, row, column) * kept[at] + value * gained[at])
            write(values, row, column, value * left[at])
        state[row, _SQUARE], state[row, _LAST] = squares[at], step


@compiled
def catch_up_all(
    weights: Singles, state: Singles, step: int, forgetting: float, scale: float, scaled: Singles
) -> None:
    """Also write `scale` times each row's average, while the row is in the cache."""
    averages = weights[:, 1]
    for first in range(0, len(state), _CHUNK):
        rows = np.arange(first, min(first + _CHUNK, len(state)), dtype=np.int32)
        catch_up(weights, state, rows, step, forgetting)
        for row in range(first, first + len(rows)):
            for column in range(0, weights.shape[2], LANES):
                write(scaled, row, column, read(averages, row, column) * scale)


@vectorised
def update(weights: Singles, state: Singles, touched: Ids, gradients: Singles, clock: Clock) -> None:
    """One step for rows that have caught up with the one before."""
    count, width = len(touched), weights.shape[2]
    means, shrinks = np.empty(count), np.empty(count)
    for at in range(count):
        prefetch(address_of(state) + 4 * STATE_COLUMNS * touched[min(at + 2 * AHEAD, count - 1)])
        squares = zeros()
        for column in range(0, width, LANES):
            squares += read(gradients, at, column) * read(gradients, at, column)
        means[at] = state[touched[at], _SQUARE] * (1 - _SQUARE_DECAY) + _SQUARE_DECAY * total(squares) / width
    left, strides = np.empty(count, np.float32), np.empty(count, np.float32)
    unbiased = -1 / math.expm1(-_SQUARE_DECAY * clock.step)
    for at in range(count):
        means[at] = max(means[at], 1e-30)
        rate = 1 / ((math.sqrt(means[at] * unbiased) + 1e-12) / clock.rate + clock.prior * clock.memory)
        shrinks[at] = min(rate * clock.prior, 30.0)
        lost = -_expm1(-shrinks[at])
        left[at], strides[at] = 1 - lost, lost / clock.prior if clock.prior else rate
    values, averages, gain = weights[:, 0], weights[:, 1], -math.expm1(-clock.forgetting)
    for at in range(count):
        _prefetch_row(address_of(weights) + 8 * width * touched[min(at + AHEAD, count - 1)], 8 * width)
        row = touched[at]
        for column in range(0, width, LANES):
            value = read(values, row, column) * left[at] - read(gradients, at, column) * strides[at]
            average = read(averages, row, column)
            write(values, row, column, value)
            write(averages, row, column, average + (value - average) * gain)
        state[row, _SQUARE], state[row, _SHRINK], state[row, _LAST] = means[at], shrinks[at], clock.step
