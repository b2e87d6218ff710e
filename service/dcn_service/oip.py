"""The Open Inference Protocol v2 over REST, as Triton and KServe speak it, with binary tensors."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Generic, TypeVar

import msgspec
import numpy as np
from msgspec import Raw, Struct

from dcn import json_text
from dcn.batch import Batch
from dcn.json_columns import ColumnReader
from dcn.json_text import WHOLE_BYTES, Text
from dcn.names import shortened, unknown_name
from dcn.predictor import Scores
from dcn.requests import PAUSE, BadRequest, TooLarge
from dcn_service import tensors
from dcn_service.calls import Call, Reply, Served, encode_json
from dcn_service.models import Loaded
from dcn_service.oip_tape import OipTapeReader

HEADER_LENGTH = "inference-header-content-length"

# In the tensors of a long JSON body that cannot be read a piece at a time:
_MOST_VALUES, _MOST_BYTES = 1 << 19, 4 << 20

Data = TypeVar("Data")
Name = Annotated[str, msgspec.Meta(max_length=1024)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class _Shape(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    rows: Count = 1
    width: Count = 1


class _Parameters(Struct, frozen=True, gc=False):
    binary_data_size: Count | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int = 0


class _Input(Struct, Generic[Data], gc=False):
    name: Name
    shape: _Shape
    datatype: Name
    parameters: _Parameters | None = None
    data: Data = None  # type: ignore[assignment]


class _Output(Struct, gc=False):
    name: Name
    parameters: _Parameters | None = None


class _Request(Struct, Generic[Data], gc=False):
    inputs: list[_Input[Data]]
    id: Name | None = None
    parameters: _Parameters | None = None
    outputs: list[_Output] | None = None


_NO_PARAMETERS = _Parameters()
_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))
_small_decoder = msgspec.json.Decoder(_Request[list[Any] | None])
_large_decoder = msgspec.json.Decoder(_Request[Raw])


class OipAdapter:
    """One tensor for each feature, shaped `[n]` or `[n, k]`. A first dimension of 1 is context."""

    def __init__(self, served: Served, output_name: str) -> None:
        self._reader, self._output_name = served.reader, output_name
        self._columns = ColumnReader(served.reader, "inputs")
        self._places = {name: at for at, name in enumerate(served.reader.names)}
        self._tape = OipTapeReader(served.reader, output_name)
        self._tape.read(b"{}", 2)  # compiles now what a request would otherwise wait for
        self._about = {"model_name": served.name, "model_version": str(served.version)}

    def read(self, call: Call, body: bytes | bytearray) -> Iterable[Batch]:
        call.layout.append("inputs")
        head = call.number(HEADER_LENGTH) or len(body)
        if head > len(body):
            raise BadRequest(f"{HEADER_LENGTH} is {head}, but the body has only {len(body)} bytes")
        if usual := self._tape.read(body, head):
            call.notes = usual.id, usual.wants_binary
            return usual.batches
        return self._unusual(call, body, head)

    def _unusual(self, call: Call, body: bytes | bytearray, head: int) -> Iterator[Batch]:
        unused: set[str] = set()
        with json_text.refusals():
            try:
                request = _decode(memoryview(body)[:head])
            except msgspec.ValidationError as error:
                if "at most length 2" in str(error):  # msgspec gives this one no place
                    raise BadRequest("a shape may have at most two dimensions", ("inputs",)) from None
                raise
            call.notes = request.id, self._wants_binary(request)
            rows = self._rows_of(request.inputs, unused)
            if head < len(body) or any(tensor.data is None for tensor in request.inputs):
                yield from self._binary(request.inputs, rows, body, head)
            else:
                yield from self._textual(request.inputs, rows, large=head > WHOLE_BYTES)
        self._reader.report(unused)

    def write(self, call: Call, scores: Scores) -> Reply:
        request_id, binary = call.notes
        probabilities = np.minimum(scores.probabilities, _BELOW_ONE, dtype=np.float32)
        output: dict[str, Any] = {"name": self._output_name, "datatype": "FP32", "shape": probabilities.shape}
        reply: dict[str, Any] = {**self._about, "outputs": [output]}
        if request_id is not None:
            reply["id"] = request_id
        if scores.absent:
            reply["parameters"] = {"absent": ",".join(scores.absent)}
        if not binary:
            output["data"] = probabilities.ravel().tolist()
            return Reply(200, encode_json(reply))
        output["parameters"] = {"binary_data_size": probabilities.nbytes}
        head = encode_json(reply)
        headers = (b"content-type", b"application/octet-stream"), (HEADER_LENGTH.encode(), b"%d" % len(head))
        return Reply(200, head + probabilities.tobytes(), headers)

    def _wants_binary(self, request: _Request[Any]) -> bool:
        binary = (request.parameters or _NO_PARAMETERS).binary_data_output
        for output in request.outputs or ():
            if output.name != self._output_name:
                reason = unknown_name(output.name, [self._output_name], "output")
                raise BadRequest(f"{reason} DCN_OUTPUT_NAME names the one output, now {self._output_name!r}.")
            parameters = output.parameters or _NO_PARAMETERS
            if parameters.classification:
                raise BadRequest("the classification extension is not supported", ("outputs",))
            binary = binary if parameters.binary_data is None else parameters.binary_data
        return binary

    def _rows_of(self, inputs: list[_Input[Any]], unused: set[str]) -> int:
        """Check names and shapes, and return the number of candidates."""
        names = {tensor.name for tensor in inputs}
        if len(names) < len(inputs):
            raise BadRequest("two tensors have the same name", ("inputs",))
        for name in names.difference(self._places):
            self._reader.check_unused(name, ("inputs",))
            unused.add(name)
        counts = {tensor.shape.rows for tensor in inputs} - {1}
        if len(counts) > 1:
            one, other = ({it.shape.rows: it for it in inputs}[count] for count in sorted(counts)[:2])
            reason = f"has {one.shape.rows} rows, but {shortened(other.name)!r} has {other.shape.rows}"
            raise BadRequest(reason, _place(one))
        rows = counts.pop() if counts else min(len(inputs), 1)
        self._reader.check_count(rows, ("inputs",))
        return rows

    def _check(self, tensor: _Input[Any]) -> None:
        if tensor.datatype not in tensors.DATATYPES:
            raise BadRequest(unknown_name(tensor.datatype, tensors.DATATYPES, "datatype"), _place(tensor))
        if tensor.shape.width > self._reader.max_list:
            raise TooLarge(f"a list may hold at most {self._reader.max_list:,} values", _place(tensor))

    def _binary(
        self, inputs: list[_Input[Any]], rows: int, body: bytes | bytearray, at: int
    ) -> Iterable[Batch]:
        plan: list[int] = []
        added = bytearray()  # tensors that came as JSON beside binary ones
        places = self._places
        if any(tensor.data is not None for tensor in inputs):
            _check_decodable(inputs)
        for tensor in inputs:
            size = tensor.parameters.binary_data_size if tensor.parameters else None
            if (size is None) == (tensor.data is None):
                raise BadRequest("give either data or parameters.binary_data_size", _place(tensor))
            shape, kind, start = tensor.shape, tensors.DATATYPES.get(tensor.datatype), at
            if kind is None or shape.width > 1:
                self._check(tensor)
            if size is None:
                kind, start = tensors.DATATYPES["BYTES"], len(body) + len(added)
                added += _as_texts(tensor)
                end = len(body) + len(added)
            else:
                end = at = at + size
            if kind and tensor.name in places:
                plan += places[tensor.name], *kind, shape.rows != rows, shape.width, start, end
        if at != len(body):
            raise BadRequest(f"the tensors' sizes end at byte {at}, but the body has {len(body)} bytes")
        whole = json_text.bytes_of(body + added if added else body)
        return tensors.batches_of(
            self._reader, whole, np.array(plan, np.int64).reshape(-1, tensors.END + 1), rows
        )

    def _textual(self, inputs: list[_Input[Any]], rows: int, large: bool) -> Iterator[Batch]:
        for tensor in inputs:
            self._check(tensor)
        shared = [tensor for tensor in inputs if tensor.shape.rows != rows]
        varying = [tensor for tensor in inputs if tensor.shape.rows == rows]
        if large:
            _check_decodable(shared + [tensor for tensor in varying if tensor.shape.width != 1])
        # Unused names are reported once, by `read`.
        context = self._reader.context_of({tensor.name: _lines(tensor)[0] for tensor in shared}, set())
        if not large:
            columns = {tensor.name: _lines(tensor) for tensor in varying}
            yield from self._reader.column_batches(columns, context, set(), "inputs")
            return
        texts: dict[str, Text] = {}
        for tensor in varying:
            texts[tensor.name] = tensor.data
            if tensor.shape.width != 1:
                yield PAUSE
                texts[tensor.name] = json_text.standard(json.dumps(_lines(tensor)).encode())
        yield from self._columns.from_texts(texts, context, set(), rows)


def _decode(head: Text) -> _Request[Any]:
    if len(head) > WHOLE_BYTES:
        json_text.check_names(head, ())
        return _large_decoder.decode(json_text.standard(head))
    try:
        return _small_decoder.decode(head)
    except msgspec.DecodeError:
        return _small_decoder.decode(json_text.standard(head))


def _check_decodable(inputs: list[_Input[Any]]) -> None:
    texts = [tensor.data for tensor in inputs if isinstance(tensor.data, Raw)]
    if sum(map(len, texts)) > _MOST_BYTES or sum(map(json_text.value_count, texts)) > _MOST_VALUES:
        reason = f"as JSON, lists and context may take at most 4 MiB and {_MOST_VALUES:,} values; use binary"
        raise TooLarge(reason, ("inputs",))


def _lines(tensor: _Input[Any]) -> list[Any]:
    """A value or a list for each row. The protocol lets data be flat or nested."""
    data, rows, width = tensor.data, tensor.shape.rows, tensor.shape.width
    if isinstance(data, Raw):
        data = json_text.decode_any(data)
    if isinstance(data, list):
        if data and isinstance(data[0], list):
            if len(data) == rows and all(isinstance(line, list) and len(line) == width for line in data):
                return data
        elif len(data) == rows * width:
            return data if width == 1 else [data[row * width : (row + 1) * width] for row in range(rows)]
    raise BadRequest(f"its data does not hold the {rows * width} values of its shape", _place(tensor))


def _as_texts(tensor: _Input[Any]) -> bytearray:
    """JSON data as a BYTES tensor, which means the same: numbers may be given as text."""
    packed = bytearray()
    for row, line in enumerate(_lines(tensor)):
        values = line if isinstance(line, list) else [line]
        for value in values:
            if (
                isinstance(value, list | dict)
                or value in (np.inf, -np.inf)
                or len(values) != tensor.shape.width
            ):
                raise BadRequest("must be text, a finite number, true, false or null", (*_place(tensor), row))
            text = b"" if value is None else str(value).encode()
            packed += len(text).to_bytes(4, "little") + text
    return packed


def _place(tensor: _Input[Any]) -> tuple[str, str]:
    return "inputs", shortened(tensor.name)


def metadata_of(loaded: Loaded, versions: Iterable[int], output_name: str) -> dict[str, Any]:
    manifest = loaded.predictor.manifest
    classes = [len(manifest.label.classes)] if manifest.label.task == "multiclass" else []
    inputs = [
        {
            "name": feature.name,
            "datatype": "FP64" if feature.kind == "numeric" else "BYTES",
            "shape": [-1, -1] if feature.kind == "multi" else [-1],
        }
        for feature in manifest.features
    ]
    return {
        "name": loaded.name,
        "versions": [str(version) for version in versions],
        "platform": "onnxruntime_onnx",
        "inputs": inputs,
        "outputs": [{"name": output_name, "datatype": "FP32", "shape": [-1, *classes]}],
    }
