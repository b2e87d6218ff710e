"""Whether a retrained version may go live by itself, or must wait for a person."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from dcn.batch import PRESENT
from dcn.compiled import Doubles
from dcn.errors import DcnError
from dcn.evaluation import row_losses
from dcn.manifest import WEIGHTS_FILE, Manifest
from dcn.predictor import Predictor
from dcn_training.encoding import RawSample
from dcn_training.fingerprints import Prints, Seen, fingerprints, read_column
from dcn_training.plan import Version
from dcn_training.rawrows import take_columns

WORSE = 0.01  # of the log loss
RATE_JUMP = 1.3  # as a ratio, either way
MISSING_JUMP = 0.15  # of the rows
SURE = 3.0  # standard errors
FEWEST_ROWS = 100


@dataclass
class Verdict:
    reasons: list[str] = field(default_factory=list)  # to hold the version back
    notes: list[str] = field(default_factory=list)


def seen_by(version: Version) -> Prints:
    try:
        with safe_open(version.path / WEIGHTS_FILE, "numpy") as weights:
            prints: Prints = weights.get_tensor("seen")
            return prints
    except (OSError, SafetensorError) as error:
        raise DcnError(f"{version.path / WEIGHTS_FILE} cannot be read: {error}") from None


def judge(new: Manifest, active: Version, scores: Doubles | None, seen: Seen, raw: RawSample) -> Verdict:
    """`scores` are the new model's for the `raw` rows, or None if it trained on them."""
    old, verdict = active.manifest, Verdict()
    if (new.label.task, len(new.label.classes)) != (old.label.task, len(old.label.classes)) or (
        new.label.task != "binary" and new.label.classes != old.label.classes
    ):
        return Verdict([f"its classes are {list(new.label.classes)}, and were {list(old.label.classes)}"])
    verdict.reasons += _jumps(new, old)
    verdict.reasons += [
        f"{name!r} newly looks like a leak" for name in new.history.leaks if name not in old.history.leaks
    ]
    if (old.precision, new.precision) == ("int8", "float32") and new.settings["export"][
        "precision"
    ] == "auto":
        verdict.reasons.append("it is float32 and the active version is int8, so each core would serve less")
    try:
        if scores is None:
            raise DcnError("no rows were held out")
        _compare(new, active, scores, seen, raw, verdict)
    except DcnError as error:
        verdict.notes.append(f"No fair comparison with version {active.path.name} is possible: {error}.")
    return verdict


def _jumps(new: Manifest, old: Manifest) -> list[str]:
    reasons, binary = [], new.label.task == "binary"
    sampling = 1 / new.history.rows + 1 / old.history.rows
    held_out = sampling + 1 / new.metrics["rows"] + 1 / old.metrics["rows"]
    for what, nows, befores, inverse_rows in (
        ("rate", new.history.class_shares, old.history.class_shares, sampling),
        ("mean score", new.history.mean_scores, old.history.mean_scores, held_out),
    ):
        for name, now, before in list(zip(new.label.classes, nows, befores, strict=True))[binary:]:
            # Sampling negatives leaves fewer rows but every click, so the rows stand for more.
            error = math.sqrt(before * (1 - before) * inverse_rows * _kept(new))
            if max(now, before) > RATE_JUMP * min(now, before) and abs(now - before) > SURE * error:
                subject = f"click {what}".replace("click mean", "mean") if binary else f"{what} of {name!r}"
                reasons.append(f"the {subject} is {now:.4g}, and was {before:.4g}")
    before_rates = {feature.name: feature.rates.missing for feature in (*old.features, *old.fixed)}
    for feature in (*new.features, *new.fixed):
        now, before = feature.rates.missing, before_rates.get(feature.name, feature.rates.missing)
        if abs(now - before) > max(MISSING_JUMP, SURE * math.sqrt(sampling) / 2):
            reasons.append(f"{feature.name!r} is missing in {now:.1%} of the rows, and was in {before:.1%}")
    return reasons


def _kept(manifest: Manifest) -> float:
    return float(
        manifest.settings["data"]["negatives_kept"] * manifest.settings["training"]["sample_negatives"]
    )


def _familiar(manifest: Manifest, seen: Seen, raw: RawSample) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    features, prints = (*manifest.features, *manifest.fixed), []
    for whole in raw.batches:
        batch = take_columns(whole, [feature.name for feature in features])
        columns = [read_column(batch, at, feature) for at, feature in enumerate(features)]
        prints.append(fingerprints(features, columns, batch.rows))
    return seen.look_up(np.concatenate(prints))


def _compare(
    new: Manifest, active: Version, scores: Doubles, seen: Seen, raw: RawSample, verdict: Verdict
) -> None:
    first = raw.batches[0]
    for feature in (*active.manifest.features, *active.manifest.fixed):
        at = list(first.names).index(feature.name)
        if not any(batch.layout[at, PRESENT] for batch in raw.batches):
            raise DcnError(f"this log has no {feature.name!r}")
    covered, familiar = _familiar(active.manifest, Seen(seen_by(active)), raw)
    own_covered, own_familiar = _familiar(new, seen, raw)
    # Where equal rows recur by nature, both versions know them alike, and none has to be set aside.
    alike = familiar.sum() / max(1, covered.sum()) <= own_familiar.sum() / max(1, own_covered.sum()) + 0.03
    fair = np.ones_like(covered) if alike else covered & ~familiar
    if fair.sum() < FEWEST_ROWS:
        raise DcnError(f"only {fair.sum()} of the validation rows are new to it")
    predictor = Predictor.load(active.path)
    old_scores = predictor.score(take_columns(batch, predictor.names) for batch in raw.batches).probabilities
    labels, weights = np.concatenate(raw.labels)[fair], np.concatenate(raw.weights)[fair]
    weights = weights / weights.sum()
    now, before = row_losses(labels, scores[fair]), row_losses(labels, old_scores[fair])
    gap = weights @ (now - before)
    error = np.linalg.norm(weights * (now - before - gap))
    figures = (
        f"log loss {weights @ now:.4f} against {weights @ before:.4f} for version {active.path.name},"
        f" on {fair.sum():,} rows that neither trained on"
    )
    if gap > WORSE * (weights @ before) and gap > SURE * error:
        verdict.reasons.append(f"it is clearly worse: {figures}")
    else:
        verdict.notes.append(f"Compared: {figures}.")
