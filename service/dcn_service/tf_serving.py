"""TensorFlow Serving's REST API."""

import base64
from collections.abc import Iterable
from typing import Any

from dcn.batch import Batch
from dcn.features import Feature
from dcn.json_columns import ColumnReader
from dcn.json_requests import JsonReader
from dcn.predictor import Scores
from dcn_service.calls import JSON, Call, Reply, Served, encode_json
from dcn_service.models import Loaded


class TensorFlowAdapter:
    def __init__(self, served: Served) -> None:
        columns = ColumnReader(served.reader, "inputs", broadcasts=True, object_hook=_from_base64)
        self._json = JsonReader(columns, ignored=["signature_name"])
        self._headers = (*JSON, (b"x-model-version", b"%d" % served.version))

    def read(self, call: Call, body: bytes | bytearray) -> Iterable[Batch]:
        return self._json.read(body, call.layout)

    def write(self, call: Call, scores: Scores) -> Reply:
        """Nothing else is in the body, since clients that parse it as a protocol buffer refuse more."""
        key = "outputs" if call.layout[-1] == "inputs" else "predictions"
        return Reply(200, encode_json({key: scores.probabilities.tolist()}), self._headers)


def _from_base64(members: dict[str, Any]) -> Any:
    """Anything that is not valid stays an object, and is then refused with its place."""
    try:
        return base64.b64decode(members["b64"], validate=True) if members.keys() == {"b64"} else members
    except (TypeError, ValueError):
        return members


def status_of(versions: Iterable[int]) -> dict[str, Any]:
    good = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    return {"model_version_status": [{"version": str(version), **good} for version in versions]}


def metadata_of(loaded: Loaded) -> dict[str, Any]:
    manifest = loaded.predictor.manifest
    classes = [len(manifest.label.classes)] if manifest.label.task == "multiclass" else []
    signature = {
        "inputs": {feature.name: _input_of(feature) for feature in manifest.features},
        "outputs": {"predictions": _tensor("predictions", "DT_DOUBLE", [-1, *classes])},
        "method_name": "tensorflow/serving/predict",
    }
    return {
        "model_spec": {"name": loaded.name, "signature_name": "", "version": str(loaded.version)},
        "metadata": {"signature_def": {"signature_def": {"serving_default": signature}}},
    }


def _input_of(feature: Feature) -> dict[str, Any]:
    dtype = "DT_DOUBLE" if feature.kind == "numeric" else "DT_STRING"
    return _tensor(feature.name, dtype, [-1, -1] if feature.kind == "multi" else [-1])


def _tensor(name: str, dtype: str, shape: list[int]) -> dict[str, Any]:
    sizes = [{"size": str(size), "name": ""} for size in shape]
    return {"dtype": dtype, "tensor_shape": {"dim": sizes, "unknown_rank": False}, "name": f"{name}:0"}
