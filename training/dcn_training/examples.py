"""Requests made of common values. No row of the log goes into a manifest or a reply."""

from typing import Any

from dcn.features import Feature
from dcn_training.weights import Schema


def _choices(schema: Schema, at: int) -> list[Any]:
    feature = schema.features[at]
    if scaling := feature.scaling:
        upper = min(scaling.centre + scaling.spread, scaling.high)
        return [scaling.centre, upper, scaling.low, scaling.high]
    if feature.kind == "timestamp":
        return ["2025-03-14T09:30:00Z", "2025-03-15T21:00:00Z"]
    values = schema.values_of(at)["value"]
    common = [value for value in values[:4].to_pylist() + values[-1:].to_pylist() if len(value) <= 200] or [
        "a",
        "b",
    ]
    return [common[at : at + 2] for at in range(len(common))] if feature.kind == "multi" else common


def instances(schema: Schema, served: int, count: int) -> list[dict[str, Any]]:
    choices = {schema.features[at].name: _choices(schema, at) for at in range(served)}
    return [{name: values[row % len(values)] for name, values in choices.items()} for row in range(count)]


def example_request(schema: Schema, served: tuple[Feature, ...]) -> dict[str, Any]:
    rows, shared = instances(schema, len(served), 2), {feature.name for feature in served if feature.context}
    context = {name: value for name, value in rows[0].items() if name in shared}
    candidates = [{name: value for name, value in row.items() if name not in shared} for row in rows]
    return ({"context": context} if context else {}) | {"instances": candidates}
