"""The cross network. Its formulas run on PyTorch tensors in training and on graph nodes in the export."""

from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from dcn_training.settings import ModelSettings

Value = Any  # a tensor or a `nodes.Node`: both have `@`, `*` and `+`


class Operations(Protocol):
    """What the formulas need beside operators. The `torch` module is one, and `nodes.Builder` the other."""

    def tanh(self, x: Value, /) -> Value: ...
    def sigmoid(self, x: Value, /) -> Value: ...
    def softmax(self, x: Value, axis: int, /) -> Value: ...
    def cumprod(self, x: Value, axis: int, /) -> Value: ...


TORCH = cast(Operations, torch)

# Each weight's axes: d is the input's width, r the rank, e the experts, and s their ranks side by side.
SHAPES = {
    "vector": {"weight": "d", "bias": "d"},
    "matrix": {"weight": "dd", "bias": "d"},
    "low-rank": {"down": "dr", "up": "rd", "bias": "d"},
    "mixture": {"down": "ds", "core": "err", "up": "sd", "gate": "de", "bias": "d"},
    "gated": {"weight": "dd", "gate": "dd", "bias": "d"},
}


class CrossLayer(nn.Module):
    """The weights of one step, stored as `[inputs, outputs]`."""

    def __init__(self, width: int, settings: ModelSettings) -> None:
        super().__init__()
        self.kind = settings.cross
        sizes = {"d": width, "r": settings.rank, "e": settings.experts, "s": settings.experts * settings.rank}
        self.weights = nn.ParameterDict()
        for name, axes in SHAPES[self.kind].items():
            shape = [sizes[axis] for axis in axes]
            bound = 0.0 if name == "bias" else shape[-2:][0] ** -0.5
            self.weights[name] = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))

    def forward(self, x0: Value, x: Value, operations: Operations = TORCH) -> Value:
        """`x0 * f(x) + x`, all `[rows, d]`. Vector layers are never run one by one: see `CrossNetwork`."""
        weights, bias = self.weights, self.weights["bias"]
        if self.kind == "matrix":
            factor = x @ weights["weight"] + bias
        elif self.kind == "low-rank":
            factor = x @ weights["down"] @ weights["up"] + bias
        elif self.kind == "gated":
            factor = (x @ weights["weight"] + bias) * operations.sigmoid(x @ weights["gate"])
        else:
            # The experts run side by side. Their gates sum to one, so the bias is added once.
            core = weights["core"]
            experts = operations.tanh(operations.tanh(x @ weights["down"]) @ torch.block_diag(*core))
            spread = torch.eye(len(core), device=core.device).repeat_interleave(core.shape[1], 1)
            factor = (experts * (operations.softmax(x @ weights["gate"], 1) @ spread)) @ weights["up"] + bias
        return x0 * factor + x

    def reorder(self, order: Tensor) -> None:
        """Make the layer expect, and give, the input's columns in `order`."""
        for name, axes in SHAPES[self.kind].items():
            for axis in (at for at, letter in enumerate(axes) if letter == "d"):
                self.weights[name].data = self.weights[name].data.index_select(axis, order)


class CrossNetwork(nn.Module):
    def __init__(self, width: int, settings: ModelSettings) -> None:
        super().__init__()
        self.kind = settings.cross
        depth = 0 if self.kind == "none" else settings.cross_layers
        self.layers: Any = nn.ModuleList(CrossLayer(width, settings) for _ in range(depth))

    def forward(self, x0: Value, head: Tensor | None = None, operations: Operations = TORCH) -> Value:
        """The last layer's output, or its product with `head` if there is one."""
        if self.kind == "vector":
            return self._folded(x0, head, operations)
        x = x0
        for layer in self.layers:
            x = layer(x0, x, operations)
        return x if head is None else x @ head

    def _folded(self, x0: Value, head: Tensor | None, operations: Operations) -> Value:
        """All layers of `x = x0 * (x · w) + b + x` in one product.

        Each `x` is `a * x0 + B`, where `B` sums the earlier biases. The next `a` is `a (1 + x0 · w) + B · w`,
        so the last is a weighted sum of the running products of `1 + x0 · w`, from the last layer back.
        """
        weights = torch.stack([layer.weights["weight"] for layer in self.layers])
        sums = torch.stack([layer.weights["bias"] for layer in self.layers]).cumsum(0)
        shifts = (sums[:-1] * weights[1:]).sum(1)
        coefficients = torch.cat([shifts.flip(0), weights.new_tensor([0, 1])])[:, None]
        # The products start from 1. A head of one column can take its place, and so costs no pass over x0.
        single = head if head is not None and head.shape[1] == 1 else None
        first = torch.zeros_like(weights[:1]).T if single is None else single
        ones = weights.new_tensor([single is None] + [1] * len(weights))
        scale = operations.cumprod(x0 @ torch.cat([first, weights.flip(0).T], 1) + ones, 1) @ coefficients
        if head is None:
            return scale * x0 + sums[-1]
        return (scale * (x0 @ head) if single is None else scale) + sums[-1] @ head
