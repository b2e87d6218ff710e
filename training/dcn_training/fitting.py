"""The first pass: vocabularies, scaling and classes. Only training rows shape a feature."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pyarrow import compute

from dcn.compiled import Doubles
from dcn.errors import DataError, SettingsError
from dcn.features import Rates, Scaling
from dcn.labels import LabelCounter
from dcn.values import Categories
from dcn_training.counting import ValueCounter
from dcn_training.fingerprints import Seen, fingerprints, read_column
from dcn_training.progress import Progress
from dcn_training.settings import FeatureSettings
from dcn_training.source import Reservoir, Source
from dcn_training.weights import Schema

SAMPLED_NUMBERS = 400_000  # rows from which the quantiles are taken
_CUT_ID = r"^\d(\.\d{1,6})?E\+(1[1-9]|[2-9]\d)$"
_HUGE = 1e300  # differences of larger numbers overflow


@dataclass(frozen=True)
class Survey:
    schema: Schema
    train_rows: int
    valid_rows: int
    mean_weight: float


def survey(source: Source, known: Schema | None, seen: Seen, folder: Path, progress: Progress) -> Survey:
    """Fit the features, or extend the `known` ones, and add the training rows to `seen`."""
    features, settings = source.features, source.plan.settings
    numeric = [at for at, feature in enumerate(features) if feature.kind == "numeric"]
    counter, numbers = ValueCounter(folder), Reservoir(SAMPLED_NUMBERS)
    classes = LabelCounter(source.plan.label, known.label.task if known else settings.data.task)
    lows, highs = np.full(len(numeric), np.inf), np.full(len(numeric), -np.inf)
    missing = np.zeros(len(features), np.int64)
    train_rows = valid_rows = 0
    weight = 0.0
    with progress.bar("count", "Counting values") as advance:
        for part in source.parts():
            batch, train = part.batch, part.train
            classes.add(batch, part.label_column)
            columns = [read_column(batch, at, feature) for at, feature in enumerate(features)]
            seen.add(fingerprints(features, columns, batch.rows)[train])
            for at, column in enumerate(columns):
                if not isinstance(column, Categories):
                    missing[at] += np.count_nonzero(np.isnan(column) & train)
                    continue
                if len(column.offsets) != batch.rows + 1:  # the file lacks the column
                    missing[at] += np.count_nonzero(train)
                    continue
                missing[at] += np.count_nonzero((column.offsets[1:] == column.offsets[:-1]) & train)
                if features[at].has_vocabulary:
                    counter.add(at, column, train)
            if numeric and train.any():
                matrix = np.array([columns[at] for at in numeric]).compress(train, axis=1)
                matrix[np.isinf(matrix)] = np.nan  # an infinity is held to the range of the rest
                lows, highs = (
                    np.fmin(lows, np.fmin.reduce(matrix, 1)),
                    np.fmax(highs, np.fmax.reduce(matrix, 1)),
                )
                numbers.add(matrix.T)
            train_rows, valid_rows = train_rows + int(train.sum()), valid_rows + int(part.valid.sum())
            weight += float(part.weights[train].sum())
            advance(batch.rows, part.progress)
        limits = settings.features
        expire_after = (
            limits.expire_after + source.latest_only
        )  # the same night's second stage ages nothing out
        values = counter.finish(limits.min_count, limits.max_vocabulary, expire_after, known and known.values)
    label = classes.finish()
    if label.task != "binary" and source.plan.kept < 1:
        raise SettingsError("only a label of two classes has negatives to sample")
    if train_rows < 2:
        raise DataError(f"{train_rows} rows are too few to train on")

    sizes, sample, fitted = (
        np.bincount(values["feature"].to_numpy(), minlength=len(features)),
        numbers.rows(),
        [],
    )
    for at, feature in enumerate(features):
        update: dict[str, object] = {
            "ever_missing": bool(missing[at]) or bool(known and known.features[at].ever_missing),
            "rates": Rates(missing=missing[at] / train_rows),
        }
        if feature.has_vocabulary:
            update["size"] = int(sizes[at])
        elif known:
            update["scaling"] = known.features[at].scaling
        elif feature.kind == "numeric":
            place = numeric.index(at)
            update["scaling"] = fit_scaling(sample[:, place], lows[place], highs[place], limits)
        fitted.append(feature.model_copy(update=update))
    schema = Schema(known.label if known else label, tuple(fitted), values)
    _call_out_cut_ids(schema, progress)
    return Survey(schema, train_rows, valid_rows, weight / train_rows)


def _call_out_cut_ids(schema: Schema, progress: Progress) -> None:
    """Inference stops at these. But a declared column is not inferred, nor is one in a retrain."""
    suspects = schema.values.filter(compute.match_substring(schema.values["value"], "E+"))
    suspects = suspects.filter(compute.match_substring_regex(suspects["value"], _CUT_ID))
    for at, first in zip(*np.unique(suspects["feature"].to_numpy(), return_index=True), strict=True):
        progress.say(
            f"Warning: {schema.features[at].name!r} has values such as {suspects['value'][first].as_py()!r}, "
            "which look like ids whose last digits a spreadsheet has cut off. Export the column as text."
        )


def fit_scaling(sample: Doubles, low: float, high: float, settings: FeatureSettings) -> Scaling:
    if low > high:  # always missing
        return Scaling(low=0, high=0, centre=0, spread=1)
    ordered = np.sort(np.concatenate([sample[~np.isnan(sample)], [low, high]])).clip(-_HUGE, _HUGE)

    def quantiles(*shares: float) -> Doubles:
        return np.asarray(ordered[np.rint(np.array(shares) * (len(ordered) - 1)).astype(np.int64)])

    widths = (float(np.ptp(quantiles(tail, 1 - tail))) for tail in (0.25, 0.05, 0.01, 0))
    knots = np.unique(ordered)
    if len(knots) > settings.quantiles + 1:
        knots = np.unique(quantiles(*np.linspace(0, 1, settings.quantiles + 1)))
    # One number says all that there is to say about a flag.
    embedded = settings.numeric == "quantile" and len(knots) > 2
    return Scaling(
        low=ordered[0],
        high=ordered[-1],
        centre=quantiles(0.5)[0],
        spread=next((width for width in widths if width > 0), 1.0),
        knots=tuple(knots.tolist()) if embedded else (),
    )
