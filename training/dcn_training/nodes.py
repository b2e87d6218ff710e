"""An ONNX graph written with Python's operators, so that the network's own formulas can build it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

OPSET, IR_VERSION = 26, 13  # the first with CumProd
MIDDLE = 128  # the byte that stands for zero in a signed input


class Builder:
    def __init__(self) -> None:
        self.inputs: list[onnx.ValueInfoProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._nodes: list[onnx.NodeProto] = []

    def input(self, name: str, element: int, shape: Sequence[int | str]) -> "Node":
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return Node(self, name)

    def name_of(self, value: Any) -> str:
        """A node's name, or that of a new constant. None is an input that is left out."""
        if value is None or isinstance(value, Node):
            return value.name if value else ""
        array = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
        self.initializers.append(numpy_helper.from_array(array, f"constant_{len(self.initializers)}"))
        return self.initializers[-1].name

    def op(self, operator: str, *inputs: Any, **attributes: Any) -> "Node":
        sources = [self.name_of(value) for value in inputs]
        name = f"{operator}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, sources, [name], **attributes))
        return Node(self, name)

    def tanh(self, x: "Node", /) -> "Node":
        return self.op("Tanh", x)

    def sigmoid(self, x: "Node", /) -> "Node":
        return self.op("Sigmoid", x)

    def softmax(self, x: "Node", axis: int, /) -> "Node":
        return self.op("Softmax", x, axis=axis)

    def cumprod(self, x: "Node", axis: int, /) -> "Node":
        return self.op("CumProd", x, np.int64(axis))

    def to_bytes(self, x: "Node", zero: int = MIDDLE) -> "Node":
        return self.op("QuantizeLinear", x, np.float32(1), np.uint8(zero))

    def concat(self, parts: Sequence["Node"]) -> "Node":
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=1)

    def model(self, logits: "Node", outputs: int) -> onnx.ModelProto:
        self._nodes.append(helper.make_node("Identity", [logits.name], ["logits"]))
        output = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["candidate_rows", outputs])
        graph = helper.make_graph(self._nodes, "dcn", self.inputs, [output], self.initializers)
        domains = {node.domain: 1 for node in self._nodes} | {"": OPSET}
        opsets = [helper.make_opsetid(domain, version) for domain, version in domains.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="dcn")


class Node:
    def __init__(self, builder: Builder, name: str) -> None:
        self.builder, self._name = builder, name

    @property
    def name(self) -> str:
        return self._name

    def times(self, matrix: Tensor, addend: Any) -> "Node":
        return self.builder.op("Gemm", self, matrix, *([] if addend is None else [addend]))

    def __matmul__(self, matrix: Tensor) -> "Node":
        return Product(self, matrix)

    def __mul__(self, other: Any) -> "Node":
        return self.builder.op("Mul", self, other)

    def __add__(self, other: Any) -> "Node":
        return self.builder.op("Add", self, other)


class Product(Node):
    """A matrix product that is written only when it is used, so that what is added to it joins its `Gemm`."""

    def __init__(self, source: Node, matrix: Tensor, addend: Any = None) -> None:
        self.builder, self._source, self._matrix, self._addend = source.builder, source, matrix, addend

    @cached_property
    def name(self) -> str:
        return self._source.times(self._matrix, self._addend).name

    def __add__(self, other: Any) -> Node:
        if self._addend is None:
            return Product(self._source, self._matrix, other)
        if isinstance(self._addend, Tensor) and isinstance(other, Tensor):
            return Product(self._source, self._matrix, self._addend + other)
        return super().__add__(other)


class Signal(Node):
    """`[1, rows, columns]`, as a convolution gives it. It loses its first axis only if a matrix is needed."""

    def __init__(self, whole: Node) -> None:
        self.builder, self.whole = whole.builder, whole

    @cached_property
    def name(self) -> str:
        return self.builder.op("Squeeze", self.whole, np.array([0])).name


class Stacked(Node):
    """The stacked input as the candidates' columns and the context's.

    A product takes the two apart, so the context's share of it is worked out once a request. If there
    are `steps`, the parts are bytes, and each column counts in its own step from `MIDDLE`.
    """

    def __init__(self, parts: Sequence[Node], widths: Sequence[int], steps: Tensor | None) -> None:
        self.builder, self.parts, self.widths, self.steps = parts[0].builder, parts, list(widths), steps

    @cached_property
    def _floats(self) -> Sequence[Node]:
        if self.steps is None:
            return self.parts
        return [
            self.builder.op("DequantizeLinear", part, np.float32(1), np.uint8(MIDDLE)) for part in self.parts
        ]

    @cached_property
    def name(self) -> str:
        builder, (first, *others) = self.builder, self._floats
        for at, width in enumerate(self.widths[1:]):
            shape = builder.op("Concat", builder.op("Shape", first, end=1), np.array([width]), axis=0)
            others[at] = builder.op("Expand", others[at], shape)
        whole = builder.concat([first, *others])
        return whole.name if self.steps is None else (whole * self.steps).name

    def times(self, matrix: Tensor, addend: Any) -> Node:
        scaled = matrix if self.steps is None else matrix * self.steps[:, None]
        total = None if isinstance(addend, Node) else addend  # a node may have more rows than the context
        for part, share in reversed(list(zip(self._floats, scaled.split(self.widths), strict=True))):
            total = part.times(share, total)
        assert isinstance(total, Node)
        return total + addend if isinstance(addend, Node) else total
