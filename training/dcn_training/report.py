"""`report.html`: one page about one version, with no script and nothing to fetch."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

import numpy as np

from dcn.evaluation import CALIBRATION_BINS, Ranking, outcomes_of
from dcn.features import Feature
from dcn.manifest import Manifest
from dcn_training.charts import Line, bar_chart, heat_map, line_chart, tag
from dcn_training.insights import Reliance, Sample, Score, aucs_alone, reliance_of

# Each metric's title and its best possible value.
_METRICS = {
    "auc": ("AUC", 1),
    "accuracy": ("Accuracy", 1),
    "logloss": ("Log loss", 0),
    "normalized_entropy": ("Normalised entropy", 0),
    "predicted_over_observed": ("Predicted / observed", 1),
    "calibration_error": ("Calibration error", 0),
}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MOST_BARS = 14
_CURVE_POINTS = 120


def write_report(
    path: Path, manifest: Manifest, previous: Manifest | None, sample: Sample, score: Score
) -> None:
    features = (*manifest.features, *manifest.fixed)
    alone = aucs_alone(features, sample)
    title = f"Model of {manifest.label.name}"
    body = [
        tag("h1", {}, title),
        tag("p", {}, _summary(manifest, len(sample.labels))),
        *(_leak(name, alone.get(name)) for name in manifest.history.leaks),
        tag("div", {"class": "row tiles"}, *_tiles(manifest, previous)),
        *(tag("p", {}, note) for note in manifest.history.notes),
        _row(*_learning(manifest), *_reliability(sample), *_roc(manifest, sample)),
    ]
    if len(sample.labels):
        body.append(_row(*_reliance(reliance_of(features, len(manifest.features), sample, score))))
    body += [_changes(manifest, previous), _features(manifest, alone), _settings(manifest)]
    head = [
        tag("meta", {"charset": "utf-8"}),
        tag("meta", {"name": "viewport", "content": "width=device-width, initial-scale=1"}),
        tag("meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        tag("title", {}, title),
        tag("style", {}, files(__package__).joinpath("report.css").read_text(encoding="utf-8")),
    ]
    page = tag("html", {"lang": "en"}, tag("head", {}, *head), tag("body", {}, *body))
    path.write_bytes(b"<!doctype html>\n" + tostring(page, "utf-8", "html"))


def _summary(manifest: Manifest, shown: int) -> str:
    history, classes = manifest.history, len(manifest.label.classes)
    share = f"{history.class_shares[-1] * 100:.3g}% positive" if classes == 2 else f"{classes} classes"
    start = "" if history.parent is None else f", starting from version {history.parent}"
    held_out = int(manifest.metrics.get("rows", 0))
    return (
        f"Trained {manifest.created:%Y-%m-%d %H:%M %Z} on {history.rows:,} rows ({share}){start}. "
        f"The figures are those of the exported {manifest.precision} model on {held_out:,} validation rows"
        + (f"; the charts use {shown:,} of them." if shown < held_out else ".")
    )


def _leak(name: str, auc: float | None) -> Element:
    strength = "" if auc is None else f" (AUC {auc:.3f})"
    advice = (
        f"This column alone nearly predicts the label{strength}. If it is only known after the outcome, the "
        "figures below will not hold in service: train again and name it in "
    )
    text = tag("p", {}, advice, tag("code", {}, "--ignore"), ".")
    return tag("section", {"class": "alarm"}, tag("h2", {}, f"Likely leak: {name}"), text)


def _tiles(manifest: Manifest, previous: Manifest | None) -> Iterator[Element]:
    for name, (title, best) in _METRICS.items():
        if name not in manifest.metrics:
            continue
        value = manifest.metrics[name]
        tile = tag("div", {"class": "tile"}, title, tag("b", {}, _figure(value)))
        if previous and name in previous.metrics:
            before = previous.metrics[name]
            gain = round(abs(before - best) - abs(value - best), 4)
            verdict = "better" if gain > 0 else "worse" if gain < 0 else "same"
            tile.append(tag("span", {"class": verdict}, f"{value - before:+.4f}, {verdict}"))
        yield tile


def _learning(manifest: Manifest) -> Iterator[Element]:
    lines = []
    for name, losses in (
        ("validation", [epoch.valid_loss for epoch in manifest.history.epochs]),
        ("training", [epoch.train_loss for epoch in manifest.history.epochs]),
    ):
        points = [(at, loss) for at, loss in enumerate(losses, 1) if loss is not None and math.isfinite(loss)]
        lines += [Line(name, points, dots=len(points) <= 30)] if points else []
    if lines:
        about = "Training loss is the mean during each epoch, and validation loss is measured after it."
        yield _section("Learning curves", about, line_chart(lines, "epoch", "log loss"))


def _reliability(sample: Sample) -> Iterator[Element]:
    if not len(sample.labels):
        return
    ranking = Ranking.of(*outcomes_of(sample.labels, sample.probabilities), sample.weights)
    weights, predicted, observed = (column[0] for column in ranking.bins(CALIBRATION_BINS))
    used = weights > 0
    if not used.any():
        return
    predicted, observed = predicted[used] / weights[used], observed[used] / weights[used]
    rows = weights[used] / weights.sum() * len(sample.labels)
    errors = 2 * np.sqrt(predicted * np.maximum(1 - predicted, 0) / rows)
    event = "positive rate" if sample.probabilities.ndim == 1 else "accuracy of the likeliest class"
    line = Line(event, list(zip(predicted.tolist(), observed.tolist(), strict=True)), True, errors.tolist())
    about = "Rows in ten groups by score. True probabilities meet the diagonal, give or take the bars."
    yield _section("Reliability", about, line_chart([line], "predicted", "observed", diagonal=True))


def _roc(manifest: Manifest, sample: Sample) -> Iterator[Element]:
    lines, binary = [], sample.probabilities.ndim == 1
    for at, hits in sample.events().items():
        scores = sample.probabilities if binary else sample.probabilities[:, at]
        ranking = Ranking.of(hits, scores, sample.weights)
        if math.isnan(auc := ranking.aucs()[0]):
            continue
        false, true = (
            np.r_[0, np.cumsum(side[::-1])] / side.sum() for side in (ranking.misses, ranking.hits)
        )
        drawn = np.searchsorted(false + true, np.linspace(0, 2, _CURVE_POINTS)).clip(max=len(true) - 1)
        name = f"AUC {auc:.3f}" if binary else f"{manifest.label.classes[at]} ({auc:.3f})"
        lines.append(Line(name, [(float(false[step]), float(true[step])) for step in np.unique(drawn)]))
    if lines:
        about = "The share of positives found, against the share of negatives let in."
        about = about if binary else "Each of the commonest classes against all the others, with its AUC."
        yield _section("ROC", about, line_chart(lines, "false positives", "true positives", diagonal=True))


def _reliance(reliance: Reliance) -> Iterator[Element]:
    total = max(sum(reliance.importance.values()), 1e-12)
    shares = {name: rise / total for name, rise in list(reliance.importance.items())[:_MOST_BARS]}
    about = "How far the scores move when one feature is shuffled among the rows, as a share of the total."
    yield _section("Feature importance", about, bar_chart(shares, "feature importance"))
    if len(reliance.paired) > 1:
        about = (
            "How much one feature's effect depends on another, in log odds. Zero means that they only add."
        )
        yield _section("Strongest pairs", about, heat_map(reliance.paired, reliance.pairs, "feature pairs"))


def _features(manifest: Manifest, alone: Mapping[str, float]) -> Element:
    def cells(feature: Feature) -> list[Element | str]:
        roles = ["context"] * feature.context + ["hashed"] * feature.hashed
        roles += ["fixed"] * (feature in manifest.fixed)
        auc = f"{alone[feature.name]:.3f}" if feature.name in alone else ""
        return [
            feature.name,
            ", ".join([feature.kind, *roles]),
            f"{feature.size:,}" if feature.size else "",
            _meter(feature.rates.missing),
            _meter(feature.rates.unknown) if feature.has_vocabulary else "",
            _meter(feature.rates.out_of_range) if feature.kind == "numeric" else "",
            tag("b", {"class": "worse"}, auc) if feature.name in manifest.history.leaks else auc,
        ]

    header = ["Feature", "Kind", "Values", "Missing", "Unknown", "Out of range", "AUC alone"]
    about = "Shares of the validation rows. A value is unknown if training saw it too rarely, or never."
    return _section("Features", about, _table(header, map(cells, (*manifest.features, *manifest.fixed))))


def _changes(manifest: Manifest, previous: Manifest | None) -> Element:
    title = "Change from the version before"
    if previous is None:
        return _section(title, "There is no earlier version to compare with.")
    before, now = _facts(previous), _facts(manifest)
    names = [name for name in now | before if before.get(name) != now.get(name)]
    if not names:
        return _section(title, "The metrics, features and settings are the same.")
    about = "Each version was measured on its own validation rows, so a change may come from the data."
    rows = ([name, before.get(name, "none"), now.get(name, "none")] for name in names)
    return _section(title, about, _table(["", "Before", "Now"], rows))


def _facts(manifest: Manifest) -> dict[str, str]:
    """What is worth comparing between versions, rounded so that a trifling change is none."""
    metrics, features = manifest.metrics, (*manifest.features, *manifest.fixed)
    facts = {title: _figure(metrics[name]) for name, (title, _) in _METRICS.items() if name in metrics}
    facts |= {"Training rows": f"{manifest.history.rows:,}", "Precision": manifest.precision}
    facts["Known values"] = f"{sum(feature.size for feature in features if feature.has_vocabulary):,}"
    for name, share in list(zip(manifest.label.classes, manifest.history.class_shares, strict=False))[1:11]:
        facts[f"Share of label {name}"] = f"{share * 100:.3g}%"
    for feature in features:
        rates = f"{feature.rates.missing:.0%} missing, {feature.rates.unknown:.0%} unknown"
        facts[f"Feature {feature.name}"] = f"{feature.kind}, {rates}"
    return facts | _flat_settings(manifest)


def _settings(manifest: Manifest) -> Element:
    table = _table(["Setting", "Value"], _flat_settings(manifest).items())
    return tag("section", {}, tag("details", {}, tag("summary", {}, "Settings"), table))


def _flat_settings(manifest: Manifest) -> dict[str, str]:
    return {
        f"{section}.{key}": json.dumps(value, ensure_ascii=False)
        for section, table in manifest.settings.items()
        for key, value in table.items()
        if value not in (None, [], (), {})
    }


def _figure(value: float) -> str:
    return f"{value:.4f}" if value >= 0.01 or not value else f"{value:.3g}"


def _meter(share: float) -> Element:
    bar = tag("rect", {"width": f"{share:.1%}", "height": "100%", "class": "fill"})
    return tag("span", {}, f"{share:.1%}", tag("svg", {"class": "meter", "aria-hidden": "true"}, bar))


def _table(header: Sequence[str], rows: Iterable[Sequence[Element | str]]) -> Element:
    lines = [tag("tr", {}, *(tag("th", {}, name) for name in header))]
    lines += [tag("tr", {}, *(tag("td", {}, cell) for cell in row)) for row in rows]
    return tag("div", {"class": "scroll"}, tag("table", {}, *lines))


def _section(title: str, about: str, *content: Element) -> Element:
    return tag("section", {}, tag("h2", {}, title), tag("p", {}, about), *content)


def _row(*sections: Element) -> Element:
    return tag("div", {"class": "row"}, *sections)
