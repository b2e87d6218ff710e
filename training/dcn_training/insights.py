"""What the validation rows tell about each feature: how it does alone, and how the model uses it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from dcn.compiled import Doubles, Integers
from dcn.encoder import Encoded
from dcn.evaluation import Codes, Ranking, Reals, Truths
from dcn.features import Feature, fields_of
from dcn_training.blocks import take_encoded

Score = Callable[[Encoded], Reals]

# A click is mostly chance, and whole models of it seldom pass an AUC of 0.8. Classes are more often
# kinds of thing, which one honest measurement can tell apart well.
_LEAK_AUC, _LEAK_AUC_OF_CLASSES = 0.79, 0.9
_SURELY_ABOVE = 0.7  # a leak's AUC must clear this by three standard errors, so a few clicks prove nothing
_FOLDS = 5
_BINS = 32
_CLASSES = 8  # the commonest, which stand for the rest
_SHUFFLED_ROWS = 1500
_PAIRED_FEATURES = 10


@dataclass(frozen=True)
class Sample:
    """Validation rows, encoded with all features side by side, and their scores."""

    encoded: Encoded
    labels: Codes
    weights: Reals | None
    probabilities: Reals

    def events(self) -> dict[int, Truths]:
        """The rows of the click, or of each common class, where there are rows both in and out of it."""
        counts = np.bincount(self.labels, minlength=2)
        commonest = np.argsort(-counts, kind="stable")[:_CLASSES]
        chosen = [1] if self.probabilities.ndim == 1 else sorted(commonest.tolist())
        return {at: self.labels == at for at in chosen if 0 < counts[at] < len(self.labels)}


@dataclass(frozen=True)
class Reliance:
    importance: dict[str, float]  # largest first
    paired: list[str]  # the most important features
    pairs: Doubles  # the strength of each two of those


@dataclass(frozen=True)
class _Place:
    """Where one feature is in an `Encoded`."""

    ids: list[int]
    numbers: list[int]
    lists: list[int]


def likely_leaks(features: Sequence[Feature], sample: Sample) -> dict[str, float]:
    """The features that alone come close to telling the label, with their AUC alone."""
    rarest = min((min(hits.sum(), (~hits).sum()) for hits in sample.events().values()), default=1)

    def least(auc: float) -> float:
        shrunk = (auc * rarest + 1) / (rarest + 2)  # a perfect AUC on five clicks is not a certain one
        return float(shrunk - 3 * np.sqrt(shrunk * (1 - shrunk) / rarest))

    aucs = aucs_alone(features, sample)
    bar = _LEAK_AUC if sample.probabilities.ndim == 1 else _LEAK_AUC_OF_CLASSES
    return {name: auc for name, auc in aucs.items() if auc >= bar and least(auc) >= _SURELY_ABOVE}


def aucs_alone(features: Sequence[Feature], sample: Sample) -> dict[str, float]:
    """The AUC of each feature as the only one. Of several classes, the one that it tells worst counts."""
    events, rows = sample.events().values(), len(sample.labels)
    if not events:
        return {}
    weights = np.ones(rows) if sample.weights is None else sample.weights

    def auc_of(hits: Truths, scores: Reals) -> float:
        return float(np.nan_to_num(Ranking.of(hits, scores, weights).aucs()[0], nan=0.5))

    aucs = {}
    for feature, place in zip(features, _places(features), strict=True):
        values, owners = _values(sample.encoded, place)
        each = [auc_of(hits, _rates_out_of_fold(values, owners, hits, weights)) for hits in events]
        for column in place.numbers:  # a number that simply rises or falls with the label needs no fitting
            numbers = np.nan_to_num(sample.encoded.numbers[:, column])
            plain = [0.5 + abs(auc_of(hits, numbers) - 0.5) for hits in events]
            each = list(map(max, each, plain))
        aucs[feature.name] = max(0.5, min(each))
    return aucs


def reliance_of(features: Sequence[Feature], served: int, sample: Sample, score: Score) -> Reliance:
    """Shuffle each of the first `served` features among the rows, then pairs of them, and see what moves.

    Importance is the rise in log loss that the model's own probabilities expect, which stays steady however
    rare clicks are. A pair's strength is the part of the change in log odds that its two features do not
    explain separately, so it is zero wherever the model merely adds their effects.
    """
    random, places = np.random.default_rng(0), _places(features)
    rows = random.permutation(len(sample.labels))[:_SHUFFLED_ROWS]
    donors = np.roll(rows, 1)
    kept, given = take_encoded(sample.encoded, rows), take_encoded(sample.encoded, donors)

    def logs_shuffling(*shuffled: int) -> Doubles:
        mixed = Encoded(kept.ids.copy(), kept.numbers.copy(), list(kept.lists))
        for place in (places[at] for at in shuffled):
            mixed.ids[:, place.ids] = given.ids[:, place.ids]
            mixed.numbers[:, place.numbers] = given.numbers[:, place.numbers]
            for at in place.lists:
                mixed.lists[at] = given.lists[at]
        scores = score(mixed).astype(np.float64)
        logs: Doubles = np.log(np.maximum(np.c_[1 - scores, scores] if scores.ndim == 1 else scores, 1e-15))
        return logs

    base = logs_shuffling()
    shares = np.exp(base)
    changes = [logs_shuffling(at) - base for at in range(served)]
    rises = [max(0.0, -float((shares * change).sum(axis=1).mean())) for change in changes]
    order = sorted(range(served), key=lambda at: -rises[at])
    paired = order[:_PAIRED_FEATURES]
    pairs = np.zeros((len(paired), len(paired)))
    for (row, first), (column, second) in combinations(enumerate(paired), 2):
        joint = logs_shuffling(first, second) - base - changes[first] - changes[second]
        joint -= (shares * joint).sum(axis=1, keepdims=True)  # what all classes share moves no odds
        spread = (shares * joint**2).sum() / max((shares * (1 - shares)).sum() / 2, 1e-15)
        pairs[row, column] = pairs[column, row] = np.sqrt(spread)
    names = [feature.name for feature in features]
    return Reliance({names[at]: rises[at] for at in order}, [names[at] for at in paired], pairs)


def _places(features: Sequence[Feature]) -> list[_Place]:
    places, fields = [_Place([], [], []) for _ in features], fields_of(features)
    for column, field in enumerate(field for field in fields if not field.is_list):
        places[field.feature].ids.append(column)
    for column, field in enumerate(field for field in fields if field.is_list):
        places[field.feature].lists.append(column)
    for column, at in enumerate(at for at, feature in enumerate(features) if feature.kind == "numeric"):
        places[at].numbers.append(column)
    return places


def _values(encoded: Encoded, place: _Place) -> tuple[Integers, Integers]:
    """A feature's values numbered from 0, and the row that each belongs to. Numbers are cut into bins."""
    owners = np.arange(len(encoded.ids))
    if place.lists:
        ragged = encoded.lists[place.lists[0]]
        values, owners = ragged.ids.astype(np.int64), np.repeat(owners, np.diff(ragged.offsets))
    elif place.numbers:
        numbers = np.nan_to_num(encoded.numbers[:, place.numbers[0]], nan=np.inf)
        edges = np.sort(numbers)[:: max(1, len(numbers) // _BINS)]
        # Searching from both sides gives a common value, such as 0 or missing, a bin of its own.
        values = np.searchsorted(edges, numbers, "left") + np.searchsorted(edges, numbers, "right")
    else:
        values = (encoded.ids[:, place.ids[0]].astype(np.int64) << 32) + encoded.ids[:, place.ids[-1]]
    return np.unique(values, return_inverse=True)[1], owners


def _rates_out_of_fold(values: Integers, owners: Integers, hits: Truths, weights: Reals) -> Doubles:
    """Each row's rate among other folds' rows of its value, so that an id cannot recall its own label."""
    cells, size = values * _FOLDS + owners % _FOLDS, (int(values.max()) + 1) * _FOLDS

    def elsewhere(amounts: Reals) -> Doubles:
        sums = np.bincount(cells, amounts[owners], size).reshape(-1, _FOLDS)
        others: Doubles = (sums.sum(axis=1, keepdims=True) - sums).ravel()[cells]
        return others

    prior = 2 * weights.mean()  # as if every value had two more rows, at the overall rate
    rates = (elsewhere(weights * hits) + 2 * (weights * hits).mean()) / (elsewhere(weights) + prior)
    return np.bincount(owners, rates) / np.bincount(owners)
