"""A trained model as an ONNX graph: one gather, batch norm and the cross network folded, any batch size."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import torch
from onnx import TensorProto
from torch import Tensor

from dcn import packing
from dcn.encoder import Encoded, Encoder
from dcn.encoder_loop import OUT_OF_RANGE, UNKNOWN
from dcn.errors import SettingsError
from dcn.features import MISSING_ROW
from dcn.graph import PADDING, sides_of
from dcn.manifest import GRAPH_FILE, TABLES_FILE
from dcn_training.network import DeepLayer, Network
from dcn_training.nodes import MIDDLE, Builder, Node, Stacked
from dcn_training.quantise import HEADROOM, integer_network, quantise, steps_for
from dcn_training.tables import embed
from dcn_training.weights import Model, Schema

_ALIGNMENT = 1 << 16  # onnxruntime maps external data only from a page boundary
_CHUNK_ROWS = 1 << 18


def encode_fixed(schema: Schema, fixed: Mapping[str, Any]) -> Encoded:
    """One row in which the `fixed` features have their values, which training must have seen."""
    names, counts = (
        [feature.name for feature in schema.features],
        np.empty((len(schema.features), 3), np.int64),
    )
    batch = packing.from_rows(names, [[fixed.get(name) for name in names]])
    encoded = Encoder(schema.features, schema.index).encode(batch, counts)
    for name, states in zip(names, counts, strict=True):
        if states[UNKNOWN] or states[OUT_OF_RANGE]:
            raise SettingsError(f"fixed: {fixed[name]!r} is not among the log's values of {name!r}")
    return encoded


def fix_features(model: Model, fixed: Mapping[str, Any]) -> Model:
    """A model in which a missing `fixed` feature means its fixed value. Serving leaves those features out."""
    if not fixed:
        return model
    features, fields = model.schema.features, [table.field for table in model.tables]
    encoded = encode_fixed(model.schema, fixed)
    result = Model(model.schema, model.tables, copy.deepcopy(model.network), model.click_rate)
    result.vectors = list(model.vectors)
    embedded = embed(fields, model.vectors, encoded)[0].split([table.width for table in model.tables])
    for at, field in enumerate(fields):
        if features[field.feature].name in fixed:
            result.vectors[at] = model.vectors[at].copy()
            result.vectors[at][MISSING_ROW] = embedded[at].numpy()
    numbers = torch.from_numpy(encoded.numbers[0])
    result.network.fill.data = torch.where(numbers.isnan(), model.network.fill.data, numbers)
    return result


def by_side(model: Model, encoded: Encoded) -> dict[str, Encoded]:
    """Rows that were encoded for training, as the graph's inputs."""
    fields = [table.field for table in model.tables]
    singles, lists = ([f.feature for f in fields if f.is_list == kind] for kind in (False, True))
    numeric = [at for at, feature in enumerate(model.schema.features) if feature.kind == "numeric"]
    numbers = np.where(np.isnan(encoded.numbers), model.network.fill.numpy(force=True), encoded.numbers)
    return {
        side: Encoded(
            encoded.ids.compress(np.isin(singles, chosen), axis=1),
            numbers.compress(np.isin(numeric, chosen), axis=1),
            [ragged for ragged, feature in zip(encoded.lists, lists, strict=True) if feature in chosen],
        )
        for side, chosen in sides_of(model.schema.features).items()
    }


@torch.no_grad()
def export(model: Model, folder: Path, sample: Encoded | None = None) -> None:
    """Write the graph and its tables. Given a `sample` to fix the scales on, they are int8."""
    network, builder = copy.deepcopy(model.network).eval(), Builder()
    x0_sample = None if sample is None else network.stack(*model.inputs(sample))
    steps = torch.ones(network.width)
    if x0_sample is not None:
        # A column's range covers every row of its table, however rare.
        tables = [torch.from_numpy(np.maximum(vectors.max(0), -vectors.min(0))) for vectors in model.vectors]
        numbers = x0_sample[:, network.width - len(network.fill) :].abs().amax(0)
        steps = steps_for(torch.cat([*tables, torch.maximum(numbers * HEADROOM, network.fill.abs())]), 127)
    with (folder / TABLES_FILE).open("wb") as file:
        x0, order = _Inputs(builder, model, steps, file, rounded=sample is not None).stacked()
    network.reorder(order)
    logits = _logits(network, x0, None if x0_sample is None else x0_sample[:, order])
    onnx.save(builder.model(logits, network.combination.out_features), folder / GRAPH_FILE)


def _logits(network: Network, x0: Stacked, sample: Tensor | None) -> Node:
    builder, (cross_head, deep_head) = x0.builder, network.heads()
    logits: Any = network.combination.bias
    if cross_head is not None:
        logits = network.cross(x0, cross_head, builder) + logits
    if deep_head is None:
        assert isinstance(logits, Node)
        return logits
    layers = [layer.folded() for layer in network.deep if isinstance(layer, DeepLayer)]
    hidden: Node = network.cross(x0, None, builder) if network.stacked else x0
    if sample is None:
        for matrix, bias in layers:
            hidden = builder.op("Relu", hidden @ matrix + bias)
    else:
        if network.stacked:
            sample = network.cross(sample)
            steps = steps_for(sample.abs().amax(0) * HEADROOM, 127)
            x0 = Stacked([builder.to_bytes(hidden * (1 / steps))], [network.width], steps)
        assert x0.steps is not None
        hidden = integer_network(x0, quantise(layers, sample, x0.steps))
    return hidden.times(deep_head, logits)


class _Inputs:
    """From the graph's inputs to the stacked input. Fields of one width share one table."""

    def __init__(self, builder: Builder, model: Model, steps: Tensor, file: BinaryIO, rounded: bool) -> None:
        self._builder, self._model, self._steps, self._rounded = builder, model, steps, rounded
        self._fields = [table.field for table in model.tables]
        self._widths = [table.width for table in model.tables]
        *self._columns, self._number_columns = torch.arange(len(steps)).split(
            [*self._widths, len(model.network.fill)]
        )
        self._tables: dict[int, Node] = {}
        self._shifts: dict[int, int] = {}  # from a field's ids to the rows of its table
        for width in dict.fromkeys(self._widths):
            self._tables[width] = self._write_table(width, file)

    def _write_table(self, width: int, file: BinaryIO) -> Node:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset, rows, element = file.tell(), 0, np.dtype(np.uint8 if self._rounded else "<f4")
        for at in (at for at, own in enumerate(self._widths) if own == width):
            field, vectors = self._fields[at], self._model.vectors[at]
            self._shifts[at], rows = rows - field.first_row, rows + field.rows
            for first in range(0, len(vectors), _CHUNK_ROWS):
                chunk = vectors[first : first + _CHUNK_ROWS]
                if self._rounded:
                    chunk = np.rint(chunk / self._steps[self._columns[at]].numpy()) + MIDDLE
                file.write(np.ascontiguousarray(chunk, element).data)
        file.write(bytes(element.itemsize * width))  # the row that pads lists
        kind = onnx.helper.np_dtype_to_tensor_dtype(element)
        table = TensorProto(name=f"table_{width}", data_type=kind, dims=[rows + 1, width])
        table.data_location = TensorProto.EXTERNAL
        for key, value in {"location": TABLES_FILE, "offset": offset, "length": file.tell() - offset}.items():
            table.external_data.add(key=key, value=str(value))
        self._builder.initializers.append(table)
        return Node(self._builder, table.name)

    def stacked(self) -> tuple[Stacked, Tensor]:
        """The stacked input, and which of the network's columns each of its own is."""
        parts, orders = [], []
        for side, chosen in sides_of(self._model.schema.features).items():
            own = [at for at, field in enumerate(self._fields) if field.feature in chosen]
            lists = [at for at in own if self._fields[at].is_list]
            pieces = self._singles(side, [at for at in own if at not in lists])
            pieces += [self._list(side, number, at) for number, at in enumerate(lists)]
            pieces += self._numbers(side, chosen)
            parts.append(self._builder.concat([node for node, _ in pieces]))
            orders.append(torch.cat([columns for _, columns in pieces]))
        order = torch.cat(orders)
        return Stacked(
            parts, [len(columns) for columns in orders], self._steps[order] if self._rounded else None
        ), order

    def _singles(self, side: str, fields: Sequence[int]) -> list[tuple[Node, Tensor]]:
        if not fields:
            return []
        builder, pieces = self._builder, []
        ids = builder.input(f"{side}_ids", TensorProto.INT32, [f"{side}_rows", len(fields)])
        shifts = np.array([self._shifts[at] for at in fields], np.int32)
        ids = ids + shifts if shifts.any() else ids
        for width, table in self._tables.items():
            if places := [place for place, at in enumerate(fields) if self._widths[at] == width]:
                own = (
                    ids if len(places) == len(fields) else builder.op("Gather", ids, np.array(places), axis=1)
                )
                columns = torch.cat([self._columns[fields[place]] for place in places])
                pieces.append((builder.op("Flatten", builder.op("Gather", table, own)), columns))
        return pieces

    def _list(self, side: str, number: int, at: int) -> tuple[Node, Tensor]:
        builder, name, across = self._builder, f"{side}_list_{number}", np.array([1])
        ids = builder.input(name, TensorProto.INT32, [f"{side}_rows", f"{name}_length"])
        real = builder.op("Greater", ids, np.int32(PADDING))
        if self._shifts[at]:
            ids = builder.op("Where", real, ids + np.int32(self._shifts[at]), ids)
        # Sums of bytes are exact in any order, so in int8 the padding cannot change a bit.
        rows = builder.op("Gather", self._tables[self._widths[at]], ids)
        total = builder.op("ReduceSum", builder.op("Cast", rows, to=TensorProto.FLOAT), across, keepdims=0)
        count = builder.op("ReduceSum", builder.op("Cast", real, to=TensorProto.FLOAT), across)
        mean = builder.op("Div", total, count)
        return builder.to_bytes(mean, zero=0) if self._rounded else mean, self._columns[at]

    def _numbers(self, side: str, chosen: Sequence[int]) -> list[tuple[Node, Tensor]]:
        numeric = [at for at, feature in enumerate(self._model.schema.features) if feature.kind == "numeric"]
        if not (places := [place for place, at in enumerate(numeric) if at in chosen]):
            return []
        builder, columns = self._builder, self._number_columns[places]
        numbers = builder.input(f"{side}_numbers", TensorProto.FLOAT, [f"{side}_rows", len(places)])
        return [
            (builder.to_bytes(numbers * (1 / self._steps[columns])) if self._rounded else numbers, columns)
        ]
