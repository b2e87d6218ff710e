"""The metrics of a model on labelled files, as `dcn evaluate` gives them."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from dcn import values
from dcn.batch import Batch
from dcn.bulk import Job
from dcn.compiled import Doubles, Integers
from dcn.errors import DataError, SettingsError
from dcn.evaluation import defined_metrics, metrics_by_slice, metrics_of, weights_before_sampling
from dcn.labels import classes_of, weights_of
from dcn.manifest import Manifest

MOST_SLICES = 100_000


@dataclass
class Assessment:
    metrics: dict[str, float]
    slices: list[tuple[str | None, dict[str, float]]] = field(default_factory=list)  # largest first
    warnings: list[str] = field(default_factory=list)


def assess(
    job: Job,
    *,
    weight: str | None = None,
    group: str | None = None,
    by: str | None = None,
    negatives_kept: float | None = None,
) -> Assessment:
    """`weight` is by default the column that training took its weights from."""
    manifest, warnings = job.predictor.manifest, []
    if negatives_kept is not None and not 0 < negatives_kept <= 1:
        raise SettingsError("--negatives-kept is a share, above 0 and at most 1")
    if manifest.label.task != "binary" and (group is not None or negatives_kept is not None):
        raise SettingsError(
            "--group and --negatives-kept are for click models, and this one has several classes"
        )
    if weight is None and manifest.reading.weight and not (weight := job.log.find(manifest.reading.weight)):
        warnings.append(
            f"Training weighted rows by {manifest.reading.weight!r}. Without it, each counts once here."
        )
    asked = {"the label": manifest.label.name, "--weight": weight, "--group": group, "--by": by}
    columns = {role: job.column(name, role) for role, name in asked.items() if name is not None}
    places = {role: len(manifest.names) + at for at, role in enumerate(columns)}

    def read(batch: Batch, probabilities: Doubles) -> dict[str, Any]:
        found: dict[str, Any] = {"scores": probabilities}
        found["labels"] = classes_of(manifest.label, batch, places["the label"])
        if weight is not None:
            found["weights"] = weights_of(batch, places["--weight"])
        if group is not None:
            found["groups"] = _groups(batch, places["--group"])
        if by is not None:
            found["slices"] = values.categories(batch, places["--by"]).to_arrow()
        return found

    blocks = list(job.run(list(columns.values()), read))
    if not blocks:
        raise DataError("the files have no rows to evaluate")
    labels, scores, weights, groups = (
        _joined(blocks, name) for name in ("labels", "scores", "weights", "groups")
    )
    if weights is not None and not weights.any():
        raise DataError(f"every weight in {weight!r} is zero")
    if negatives_kept is not None:
        weights = weights_before_sampling(labels, weights, negatives_kept)
    result = Assessment(metrics_of(labels, scores, weights, groups), warnings=warnings + job.surprises())
    if negatives_kept is None:
        result.warnings += _sampling_warnings(manifest, result.metrics)
    if by is not None:
        names, slices = _slices([block.pop("slices") for block in blocks], by)
        table = metrics_by_slice(labels, scores, slices, weights, groups)
        result.slices = [
            (names[at], defined_metrics(table, at)) for at in np.argsort(-table["rows"], kind="stable")
        ]
    return result


def _joined(blocks: list[dict[str, Any]], name: str) -> Any:
    return np.concatenate([block.pop(name) for block in blocks]) if name in blocks[0] else None


def _groups(batch: Batch, column: int) -> Integers:
    """Each value's key. Rows with no value belong to nobody, so each is a group of its own."""
    found, groups = values.categories(batch, column), batch.first_row + np.arange(batch.rows)
    groups[np.diff(found.offsets) > 0] = found.keys
    return groups


def _slices(texts: list[Any], column: str) -> tuple[list[str | None], Integers]:
    encoded = pa.chunked_array(texts).dictionary_encode("encode").combine_chunks()
    if len(encoded.dictionary) > MOST_SLICES:
        raise SettingsError(f"--by: {column!r} has more than {MOST_SLICES:,} values. Did you mean --group?")
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def _sampling_warnings(manifest: Manifest, metrics: dict[str, float]) -> list[str]:
    """A sampled log has too many clicks for a model whose scores were corrected to the whole log's."""
    kept, rate = manifest.settings.get("data", {}).get("negatives_kept", 1), metrics.get("click_rate", 0)
    usual = manifest.history.class_shares[-1]
    # The odds of a click rise by 1 / kept, and halfway there in logarithms tells the two apart.
    if kept == 1 or rate * (1 - usual) * math.sqrt(kept) <= usual * (1 - rate):
        return []
    return [
        f"These files look sampled: {rate:.2%} of rows are clicks, where the model expects {usual:.2%}. "
        f"If they were sampled as its training log was, add --negatives-kept {kept:g}."
    ]
