"""What the log says of each value: how common it is, and how often it is clicked."""

import numpy as np

from dcn.compiled import Ids, Integers, Singles, compiled, log, vectorised
from dcn.features import FIRST_VALUE_ROW

STATISTICS = 5  # numbers that describe a value; the last rows of its table turn them into a vector


@compiled
def tally(
    tallies: Singles, ids: Ids, offsets: Integers, first_row: int, clicks: Singles, weights: Singles
) -> None:
    for row in range(len(weights)):
        for at in range(offsets[row], offsets[row + 1]):
            tallies[ids[at] - first_row, 0] += weights[row]
            tallies[ids[at] - first_row, 1] += weights[row] * clicks[row]


@vectorised
def describe(counts: Singles, clicks: Singles, click_rate: float) -> Singles:
    """A column for each value: how common it is, and its lift under three strengths of prior."""
    statistics = np.empty((STATISTICS, len(counts)), np.float32)
    for at in range(len(counts)):
        count = max(counts[at], 0.0)  # taking a batch out of a rounded tally can overshoot
        statistics[0, at] = 0.2 * log(1 + count)
        statistics[1, at] = 0.5 * count / (count + 2)
    for which, prior in enumerate((0.5, 4.0, 32.0)):
        lifts = statistics[2 + which]
        for at in range(len(counts)):
            clicked = max(min(clicks[at], counts[at]), 0.0)
            others = max(counts[at] - clicked, 0.0)
            lifts[at] = log((clicked * (1 - click_rate) + prior) / (others * click_rate + prior))
    return statistics


def describe_table(tallies: Singles, click_rate: float) -> Singles:
    """A row for each of a table's. Those of missing and unknown values are zeros."""
    statistics = describe(tallies[:, 0].copy(), tallies[:, 1].copy(), click_rate).T
    statistics[:FIRST_VALUE_ROW] = 0
    return statistics
