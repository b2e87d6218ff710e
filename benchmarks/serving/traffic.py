"""Requests cut from a table of raw rows, in each layout that a server takes."""

import json
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

# So many different bodies that the ids behind them do not all stay in the processor's caches.
BODIES = {1: 5000, 100: 1000, 1000: 200}
ROWS = max(candidates * bodies for candidates, bodies in BODIES.items())
CHECKED_BODIES = 3

Body = tuple[bytes, dict[str, str]]  # with its headers
JSON = {"Content-Type": "application/json"}


def as_columns(request: dict, _: pa.Schema) -> Body:
    return msgspec.json.encode(request), JSON


def as_escaped_columns(request: dict, _: pa.Schema) -> Body:
    """As Python's `json` writes it by default, with an escape for each character outside ASCII."""
    return json.dumps(request, separators=(",", ":")).encode(), JSON


def rows_of(columns: dict[str, list]) -> list[dict]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def with_instances(request: dict, instances: list[dict]) -> Body:
    shared = {"context": request["context"]} if "context" in request else {}
    return msgspec.json.encode(shared | {"instances": instances}), JSON


def as_instances(request: dict, _: pa.Schema) -> Body:
    return with_instances(request, rows_of(request["columns"]))


def as_sparse_instances(request: dict, _: pa.Schema) -> Body:
    rows = rows_of(request["columns"])
    return with_instances(
        request, [{k: value for k, value in row.items() if value is not None} for row in rows]
    )


def tensors_of(request: dict, schema: pa.Schema) -> list[dict]:
    """A tensor for each feature, where a first dimension of 1 is context. Empty text is missing."""
    shared = {name: [value] for name, value in request.get("context", {}).items()}
    tensors = []
    for name, values in (shared | request["columns"]).items():
        is_text = pa.types.is_string(schema.field(name).type)
        data = [value or "" for value in values] if is_text else values
        tensors.append(
            {"name": name, "shape": [len(data)], "datatype": "BYTES" if is_text else "FP32", "data": data}
        )
    return tensors


def as_oip_json(request: dict, schema: pa.Schema) -> Body:
    return msgspec.json.encode({"inputs": tensors_of(request, schema)}), JSON


def as_oip_binary(request: dict, schema: pa.Schema) -> Body:
    """The binary tensor extension both ways, as `tritonclient.http` sends by default."""
    tensors, blocks = tensors_of(request, schema), []
    for tensor in tensors:
        data = tensor.pop("data")
        if tensor["datatype"] == "BYTES":
            blocks.append(b"".join(struct.pack("<I", len(text)) + text for text in map(str.encode, data)))
        else:
            blocks.append(np.array(data, "<f4").tobytes())
        tensor["parameters"] = {"binary_data_size": len(blocks[-1])}
    head = msgspec.json.encode({"inputs": tensors, "parameters": {"binary_data_output": True}})
    return head + b"".join(blocks), {"Inference-Header-Content-Length": str(len(head))}


def as_tf_inputs(request: dict, schema: pa.Schema) -> Body:
    inputs = {tensor["name"]: tensor["data"] for tensor in tensors_of(request, schema)}
    return msgspec.json.encode({"inputs": inputs}), JSON


@dataclass(frozen=True)
class Layout:
    name: str
    path: str
    write: Callable[[dict, pa.Schema], Body]

    def http(self, request: dict, schema: pa.Schema) -> bytes:
        body, headers = self.write(request, schema)
        headers = {"Host": "127.0.0.1", "Content-Length": len(body)} | headers
        lines = [f"POST {self.path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode() + body


MODEL_NAME = "ads"
COLUMNS = Layout("columns", "/predict", as_columns)
INSTANCES = Layout("instances", "/predict", as_instances)
SPARSE_INSTANCES = Layout("instances without nulls", "/predict", as_sparse_instances)
ESCAPED_COLUMNS = Layout("columns with escapes", "/predict", as_escaped_columns)
BENTOML_API = Layout("columns to an API method", "/score", as_columns)
OIP_JSON = Layout("OIP JSON", f"/v2/models/{MODEL_NAME}/infer", as_oip_json)
OIP_BINARY = Layout("OIP binary", f"/v2/models/{MODEL_NAME}/infer", as_oip_binary)
TF_INPUTS = Layout("TF Serving inputs", f"/v1/models/{MODEL_NAME}:predict", as_tf_inputs)
TF_INSTANCES = Layout("TF Serving instances", f"/v1/models/{MODEL_NAME}:predict", as_instances)


def scores_in(body: bytes, json_length: int | None) -> np.ndarray:
    """The probabilities in a reply of any of the protocols, flat."""
    if json_length is not None:
        datatype = json.loads(body[:json_length])["outputs"][0]["datatype"]
        return np.frombuffer(body, {"FP32": "<f4", "FP64": "<f8"}[datatype], offset=json_length)
    reply = json.loads(body)
    scores = reply.get("predictions") or reply["outputs"]
    return np.ravel(scores[0]["data"] if isinstance(scores[0], dict) else scores)


@dataclass(frozen=True)
class Traffic:
    """Requests of `candidates` rows each. The `context` features of a request come from its first row."""

    rows_file: Path
    candidates: int
    context: tuple[str, ...] = ()

    @cached_property
    def table(self) -> pa.Table:
        return pq.read_table(self.rows_file)

    @property
    def name(self) -> str:
        return f"{self.rows_file.stem}-{self.candidates}{'-context' if self.context else ''}"

    def request(self, number: int) -> dict:
        columns = self.table.slice(number * self.candidates, self.candidates).to_pydict()
        context = {name: columns.pop(name)[0] for name in self.context}
        return ({"context": context} if context else {}) | {"columns": columns}

    def checked_requests(self) -> list[dict]:
        return [self.request(number) for number in range(CHECKED_BODIES)]

    def file(self, layout: Layout) -> Path:
        """Whole HTTP requests for `load.lua`, each after a line that gives its length. Written once."""
        path = self.rows_file.with_name(f"{self.name}-{layout.name.replace(' ', '-')}.http")
        if not path.exists():
            with path.with_suffix(".part").open("wb") as file:
                for number in range(min(BODIES[self.candidates], len(self.table) // self.candidates)):
                    request = layout.http(self.request(number), self.table.schema)
                    file.write(b"%d\n%b" % (len(request), request))
            path.with_suffix(".part").rename(path)
        return path
