"""How good a set of probabilities is: over all rows, or in each slice of them at once.

Labels are class numbers. Probabilities are `[rows]` for clicks and `[rows, classes]` for several classes.
A row of weight 2 counts exactly as two rows would.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcn.compiled import Doubles, Integers

Codes = NDArray[np.integer[Any]]
Reals = NDArray[np.floating[Any]]
Truths = NDArray[np.bool_]

CALIBRATION_BINS = 10
_SMALLEST = 1e-15  # a certain and wrong prediction costs much, but not infinitely much


def metrics_of(
    labels: Codes, probabilities: Reals, weights: Reals | None = None, groups: Codes | None = None
) -> dict[str, float]:
    """Every metric that these rows define. Without a click, for example, there is no `auc`."""
    if not len(labels):
        return {"rows": 0}
    columns = metrics_by_slice(labels, probabilities, np.zeros(len(labels), np.int64), weights, groups)
    return defined_metrics(columns, 0)


def defined_metrics(columns: dict[str, Any], at: int) -> dict[str, float]:
    """One slice of what `metrics_by_slice` gave."""
    return {name: column[at].item() for name, column in columns.items() if np.isfinite(column[at])}


@np.errstate(divide="ignore", invalid="ignore")
def metrics_by_slice(
    labels: Codes,
    probabilities: Reals,
    slices: Codes,
    weights: Reals | None = None,
    groups: Codes | None = None,
) -> dict[str, Any]:
    """An array for each metric, with a value for each slice: one that is not finite where it is undefined.

    Slices are numbered from 0. Groups may be any integers.
    """
    weights = np.ones(len(labels)) if weights is None else weights
    count, classes = int(slices.max()) + 1, 2 if probabilities.ndim == 1 else probabilities.shape[1]
    totals = np.bincount(slices, weights, count)
    cells = slices.astype(np.int64) * classes + labels
    shares = np.bincount(cells, weights, count * classes).reshape(count, classes) / totals[:, None]
    entropy = -np.where(shares > 0, shares * np.log(shares), 0).sum(axis=1)
    logloss = np.bincount(slices, weights * row_losses(labels, probabilities), count) / totals
    columns: dict[str, Any] = {"rows": np.bincount(slices), "logloss": logloss}
    columns["normalized_entropy"] = np.where(np.count_nonzero(shares, axis=1) > 1, logloss / entropy, np.nan)

    hits, scores = outcomes_of(labels, probabilities)
    ranking = Ranking.of(hits, scores, weights, slices)
    _, predicted, observed = ranking.bins(CALIBRATION_BINS)
    if probabilities.ndim == 1:
        columns["auc"] = ranking.aucs()
        if groups is not None:
            columns["group_auc"] = _group_aucs(hits, scores, weights, slices, groups)
        columns["click_rate"] = shares[:, 1]
        columns["predicted_over_observed"] = predicted.sum(axis=1) / observed.sum(axis=1)
    else:
        columns["accuracy"] = observed.sum(axis=1) / totals
    columns["calibration_error"] = np.abs(predicted - observed).sum(axis=1) / totals
    return columns


def row_losses(labels: Codes, probabilities: Reals) -> Doubles:
    """Minus the logarithm of the probability that each row gave to what happened."""
    if probabilities.ndim == 1:
        given = np.where(labels == 1, probabilities, 1 - probabilities.astype(np.float64))
    else:
        given = probabilities[np.arange(len(labels)), labels].astype(np.float64)
    losses: Doubles = -np.log(np.maximum(given, _SMALLEST))
    return losses


def outcomes_of(labels: Codes, probabilities: Reals) -> tuple[Truths, Reals]:
    """An event and its stated chance for each row: a click, or that the likeliest class is the right one."""
    if probabilities.ndim == 1:
        return labels == 1, probabilities
    return probabilities.argmax(axis=1) == labels, probabilities.max(axis=1)


def weights_before_sampling(labels: Codes, weights: Reals | None, negatives_kept: float) -> Doubles:
    """Weights under which a log that kept only a share of its negatives stands for the whole log."""
    return np.where(labels == 0, 1 / negatives_kept, 1.0) * (1.0 if weights is None else weights)


@dataclass(frozen=True)
class Ranking:
    """The rows of each set in order of rising score. Rows that tie are merged into one entry."""

    sets: Codes
    scores: Reals
    hits: Doubles  # the weight of the entry's rows whose event happened
    misses: Doubles

    @classmethod
    def of(
        cls, hits: Truths, scores: Reals, weights: Reals | None = None, sets: Codes | None = None
    ) -> "Ranking":
        sets = np.zeros(len(hits), np.int64) if sets is None else sets
        order = np.argsort(scores)
        order = order[np.argsort(sets[order], kind="stable")]
        sets, scores, hits = sets[order], scores[order], hits[order]
        sorted_weights = np.ones(len(hits)) if weights is None else weights[order].astype(np.float64)
        starts = np.flatnonzero(np.r_[True, (sets[1:] != sets[:-1]) | (scores[1:] != scores[:-1])])
        sums = [np.add.reduceat(sorted_weights * side, starts) for side in (hits, ~hits)]
        return cls(sets[starts], scores[starts], *sums)

    @np.errstate(divide="ignore", invalid="ignore")
    def aucs(self) -> Doubles:
        """For each set, the chance that a hit outranks a miss: NaN if it lacks either."""
        area = np.bincount(self.sets, self.hits * (self._below(self.misses) + self.misses / 2))
        pairs = np.bincount(self.sets, self.hits) * np.bincount(self.sets, self.misses)
        return np.where(pairs > 0, np.clip(area / pairs, 0, 1), np.nan)

    def bins(self, bins: int) -> tuple[Doubles, Doubles, Doubles]:
        """Cut each set into bins of equal weight. Gives each bin's weight, expected hits and real hits.

        Bins of equal width would not do: with rare clicks, nearly every row would be in the first.
        """
        weights, count = self.hits + self.misses, int(self.sets[-1]) + 1
        totals = np.maximum(np.bincount(self.sets, weights), np.finfo(np.float64).tiny)[self.sets]
        places = ((self._below(weights) + weights / 2) / totals * bins).astype(np.int64)
        cells = self.sets.astype(np.int64) * bins + np.clip(places, 0, bins - 1)

        def summed(amounts: Reals) -> Doubles:
            return np.bincount(cells, amounts, count * bins).astype(np.float64).reshape(count, bins)

        return summed(weights), summed(weights * self.scores), summed(self.hits)

    def _below(self, amounts: Doubles) -> Doubles:
        """The sum of `amounts` over the entries of the same set that score lower."""
        before = np.cumsum(amounts) - amounts
        firsts = np.flatnonzero(np.r_[True, self.sets[1:] != self.sets[:-1]])
        below: Doubles = before - np.repeat(before[firsts], np.diff(np.r_[firsts, len(amounts)]))
        return below


def _group_aucs(hits: Truths, scores: Reals, weights: Reals, slices: Codes, groups: Codes) -> Doubles:
    """The mean AUC of the groups that hold both outcomes, each weighted by its rows."""
    distinct, numbers = np.unique(groups, return_inverse=True)
    pairs: Integers
    pairs, sets = np.unique(slices.astype(np.int64) * len(distinct) + numbers, return_inverse=True)
    aucs = Ranking.of(hits, scores, weights, sets).aucs()
    sizes, slice_of = np.bincount(sets, weights) * np.isfinite(aucs), pairs // len(distinct)
    return np.bincount(slice_of, sizes * np.nan_to_num(aucs)) / np.bincount(slice_of, sizes)
