"""What the service says of itself: `/model`, and an OpenAPI description with this model's own features."""

from copy import deepcopy
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from dcn.features import Feature, Kind
from dcn_service.models import Loaded
from dcn_service.oip import HEADER_LENGTH
from dcn_service.routes import HEALTH
from dcn_service.settings import ServiceSettings
from dcn_service.tensors import DATATYPES

Schema = dict[str, Any]


class FeatureSummary(BaseModel):
    name: str
    kind: Kind
    context: bool


class ModelSummary(BaseModel):
    model: str
    version: int
    loaded_versions: list[int]
    created: datetime
    precision: str
    classes: list[str] | None
    features: list[FeatureSummary]
    accepted: list[str]
    metrics: dict[str, float]
    example: dict[str, Any]


class Fault(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class Detail(BaseModel):
    detail: list[Fault]


class Error(BaseModel):
    error: str


def _refusals(model: type[BaseModel]) -> dict[int | str, Schema]:
    return {
        "4XX": {"model": model, "description": "The request is wrong, too large or without its key."},
        503: {"model": model, "description": "Not ready, overloaded or past the deadline. See Retry-After."},
    }


DETAIL_RESPONSES, ERROR_RESPONSES = _refusals(Detail), _refusals(Error)

_TEXT: Schema = {"type": "string"}
_SINGLE: Schema = {"type": ["string", "number", "boolean", "null"]}
_PROBABILITY: Schema = {"type": "number", "minimum": 0, "maximum": 1}
_HEADERS = {
    "X-Request-Id": (_TEXT, "Comes back in the reply, and is in the logs."),
    "X-Deadline-Ms": ({"type": "number", "minimum": 0}, "Answer 503 rather than score later than this."),
    "X-Model-Version": ({"type": "integer", "minimum": 1}, "A loaded version to score with."),
    "X-Routing-Key": (_TEXT, "Requests with the same key stay on the same side of a canary."),
}


def summary_of(loaded: Loaded, versions: list[int]) -> ModelSummary:
    manifest = loaded.predictor.manifest
    return ModelSummary(
        model=loaded.name,
        version=loaded.version,
        loaded_versions=versions,
        created=manifest.created,
        precision=manifest.precision,
        classes=list(manifest.label.classes) if manifest.label.task == "multiclass" else None,
        features=[FeatureSummary(name=it.name, kind=it.kind, context=it.context) for it in manifest.features],
        accepted=sorted(loaded.accepted),
        metrics=manifest.metrics,
        example=manifest.example,
    )


def openapi_of(base: Schema, loaded: Loaded, settings: ServiceSettings) -> Schema:
    """`base` is FastAPI's description of its own routes. The scoring routes are added here."""
    document = deepcopy(base)
    document["paths"] = _scoring_paths(loaded, settings) | document["paths"]
    document["components"]["schemas"] |= _feature_schemas(loaded, settings)
    known: dict[str, Schema] = {
        "model": {"type": "string", "enum": [loaded.name]},
        "version": {"type": "integer", "minimum": 1},
    }
    known["version"] |= {"examples": [loaded.version]}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            others = [it for it in operation.get("parameters", ()) if it["in"] != "path"]
            named = [name for name in known if f"{{{name}}}" in path]
            parameters = [{"name": it, "in": "path", "required": True, "schema": known[it]} for it in named]
            operation["parameters"] = parameters + others
            if settings.api_key and path not in HEALTH:
                operation["security"] = [{"key": []}]
    if settings.api_key:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return document


def _feature_schemas(loaded: Loaded, settings: ServiceSettings) -> Schema:
    def value_of(feature: Feature) -> Schema:
        if feature.kind == "multi":
            return {"anyOf": [_list(_SINGLE, settings.max_list), _SINGLE], "description": feature.kind}
        types = _SINGLE if feature.kind == "categorical" else {"type": ["number", "string", "null"]}
        return types | {"description": feature.kind}

    values = {feature.name: value_of(feature) for feature in loaded.predictor.manifest.features}
    columns = {name: _list(value, settings.max_candidates) for name, value in values.items()}
    unused = {name: {"description": "accepted and unused"} for name in sorted(loaded.accepted)}
    is_open = settings.extra_features == "ignore"
    return {
        "Features": _object(values | unused, (), is_open),
        "Columns": _object(columns | unused, (), is_open),
    }


def _scoring_paths(loaded: Loaded, settings: ServiceSettings) -> Schema:
    manifest, features = loaded.predictor.manifest, _named("Features")
    scores = _list(_PROBABILITY if manifest.label.task == "binary" else _list(_PROBABILITY))
    about = {"model": _TEXT, "version": {"type": "integer"}, "absent": _list(_TEXT)}

    def request(columns: str, others: Schema) -> Schema:
        layouts = {"instances": _list(features, settings.max_candidates), columns: _named("Columns")}
        return {
            "oneOf": [_object({key: it, "context": features} | others, [key]) for key, it in layouts.items()]
        }

    predict = request("columns", {}) | {"examples": [manifest.example]}
    predictions = _object(
        {"predictions": scores, "classes": _list(_TEXT)} | about, ["predictions", "model", "version"]
    )
    encodings = _object({"candidates": _list({"type": "object"})} | about, ["candidates"])
    shape = _list({"type": "integer", "minimum": 0}, 2)
    tensor = {"name": {"enum": manifest.names}, "shape": shape, "datatype": {"enum": list(DATATYPES)}}
    tensor |= {"data": _list({"anyOf": [_SINGLE, _list(_SINGLE)]})}
    output = {"name": _TEXT, "shape": shape, "datatype": _TEXT, "data": _list(_PROBABILITY)}
    infer = _operation(
        f"Score tensors by the Open Inference Protocol. With {HEADER_LENGTH.title()}, they may be binary.",
        _object({"id": _TEXT, "inputs": _list(_object(tensor, list(tensor), True))}, ["inputs"], True),
        _object({"model_name": _TEXT, "outputs": _list(_object(output, ["name"], True))}, ["outputs"], True),
        Error,
    )
    infer["post"]["responses"]["200"]["content"]["application/octet-stream"] = {}
    tensorflow = _operation(
        "Score candidates as TensorFlow Serving does.",
        request("inputs", {"signature_name": _TEXT}),
        _object({"predictions": scores, "outputs": scores}, ()),
        Error,
    )
    return {
        "/predict": _operation("Score candidates.", predict, predictions, Detail),
        "/debug/encoding": _operation(
            "Show how each value of a request is read.", predict, encodings, Detail
        ),
        "/v2/models/{model}/infer": infer,
        "/v2/models/{model}/versions/{version}/infer": deepcopy(infer),
        "/v1/models/{model}:predict": tensorflow,
        "/v1/models/{model}/versions/{version}:predict": deepcopy(tensorflow),
    }


def _operation(summary: str, request: Schema, reply: Schema, refusal: type[BaseModel]) -> Schema:
    def content(schema: Schema) -> Schema:
        return {"content": {"application/json": {"schema": schema}}}

    responses = {"200": {"description": "In the order of the candidates."} | content(reply)}
    for status, response in _refusals(refusal).items():
        responses[str(status)] = {"description": response["description"]} | content(_named(refusal.__name__))
    headers = [
        {"name": name, "in": "header", "schema": schema, "description": meaning}
        for name, (schema, meaning) in _HEADERS.items()
    ]
    body = {"required": True} | content(request)
    return {"post": {"summary": summary, "parameters": headers, "requestBody": body, "responses": responses}}


def _named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _list(items: Schema, most: int | None = None) -> Schema:
    return {"type": "array", "items": items} | ({"maxItems": most} if most else {})


def _object(properties: Schema, required: Any, is_open: bool = False) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": is_open,
    }
