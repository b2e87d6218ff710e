"""Batch norm, ReLU and dropout as one step, for training on a CPU.

PyTorch's own three take a dozen passes over a layer's output and its gradient, and this takes four.
Threads share out the rows, as matrix products do, so that each finds its rows in its own cache.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dcn.compiled import Singles, compiled, inlined
from dcn_training.lanes import (
    AHEAD,
    LANES,
    Lanes,
    Matrix,
    fetch,
    matrix_of,
    read,
    total,
    where_positive,
    write,
    zeros,
)
from dcn_training.team import in_shares, span, threads_for

# The rows of a layer's figures, which have a column for each unit.
_MEAN, _SCALE, _GAIN, _BIAS, _OFFSET, _SLOPE, _HEAD = range(7)
_ROWS_AT_ONCE = 8  # for which a column's figures stay in registers
_NO_LOGITS = np.empty((0, 1), np.float32)
_GAP = 2 * LANES  # between two threads' sums, which must not share a cache line


class Activation:
    """`relu(norm(inputs)) * mask`, with the norm in training mode. Columns past the norm's are left alone."""

    def __init__(self, norm: Any) -> None:
        self._norm, self._figures = norm, np.zeros((_HEAD + 1, norm.num_features), np.float32)
        self._learned = tuple(map(matrix_of, (norm.weight, norm.bias, norm.running_mean, norm.running_var)))

    def forward(self, inputs: Tensor, mask: Tensor | None, head: Singles | None = None) -> Tensor:
        """With a `head`, the result is the outputs' product with it, and they are never written out."""
        matrix, self._has_head = matrix_of(inputs), head is not None
        kept = matrix[:0] if mask is None else matrix_of(mask)
        layer = threads_for(matrix.size), matrix, kept, self._figures
        if head is None:
            result = inputs.new_empty(len(matrix), self._figures.shape[1])
            targets = matrix_of(result), _NO_LOGITS
        else:
            self._figures[_HEAD], result = head, torch.empty(len(matrix), 1)
            targets = matrix[:0], matrix_of(result)
        _forward(*layer, self._learned, self._norm.eps, float(self._norm.momentum), *targets)
        self._layer = layer
        return result

    def backward(self, upstream: Tensor) -> list[Tensor]:
        """The gradients of the weight, the bias and the head. The inputs are replaced with their own."""
        layer, given = self._layer, matrix_of(upstream)
        del self._layer  # so that the inputs can be freed
        sources = (layer[1][:0], given) if self._has_head else (given, _NO_LOGITS)
        return [torch.from_numpy(gradient) for gradient in _backward(*layer, *sources)]


def normed_relu(inputs: Tensor, norm: nn.BatchNorm1d, mask: Tensor | None) -> Tensor:
    """An `Activation` for autograd, whose backward pass writes over `inputs`."""
    outputs: Tensor = _NormedRelu.apply(inputs, norm.weight, norm.bias, norm, mask)  # type: ignore[no-untyped-call]
    return outputs


class _NormedRelu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, norm: Any, mask: Tensor | None
    ) -> Tensor:
        ctx.inputs, activation = inputs.detach().contiguous(), Activation(norm)
        ctx.activation = activation
        return activation.forward(ctx.inputs, mask)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, (weight, bias, _) = ctx.inputs, ctx.activation.backward(upstream[0].contiguous())
        del ctx.inputs  # the next layer's gradient can take their place in the cache
        return gradients, weight, bias, None, None


@compiled
def _forward(
    threads: int,
    whole: Matrix,
    mask: Matrix,
    figures: Singles,
    learned: tuple[Singles, ...],
    epsilon: float,
    momentum: float,
    outputs: Matrix,
    logits: Singles,
) -> None:
    inputs = whole[:, : figures.shape[1]]
    (rows, width), (weight, bias, running_mean, running_variance) = inputs.shape, learned
    sums = np.zeros((threads, 2, width + _GAP), np.float32)
    # Distances from the first row, since the squares of a large mean would drown the variance.
    for column in range(0, width, LANES):
        write(figures, _MEAN, column, read(inputs, 0, column))
    _sum_distances(threads, (inputs, sums))
    for unit in range(width):
        distance, square = _total(sums, 0, unit) / rows, _total(sums, 1, unit) / rows
        mean, variance = figures[_MEAN, unit] + distance, max(square - distance * distance, 0.0)
        scale = 1 / np.sqrt(variance + epsilon)
        figures[_MEAN, unit], figures[_SCALE, unit] = mean, scale
        figures[_GAIN, unit], figures[_BIAS, unit] = weight[unit] * scale, bias[unit]
        running_mean[unit] += momentum * (mean - running_mean[unit])
        running_variance[unit] += momentum * (variance * rows / (rows - 1) - running_variance[unit])
    if len(logits):
        _activate_into_head(threads, (inputs, mask, figures, logits))
    else:
        _activate(threads, (inputs, mask, figures, outputs))


@compiled
def _backward(
    threads: int, whole: Matrix, mask: Matrix, figures: Singles, upstream: Matrix, logits: Singles
) -> tuple[Singles, Singles, Singles]:
    """Replace the inputs with their gradients. Returns those of the weight, the bias and the head."""
    inputs = whole[:, : figures.shape[1]]
    rows, width = inputs.shape
    sums = np.zeros((threads, 3, width + _GAP), np.float32)
    _sum_gradients(threads, (inputs, mask, figures, upstream, logits, sums))
    weight, bias, head = np.empty((3, width), np.float32)
    for unit in range(width):
        bias[unit], weight[unit] = _total(sums, 0, unit), _total(sums, 1, unit) * figures[_SCALE, unit]
        head[unit] = _total(sums, 2, unit)
        figures[_OFFSET, unit] = bias[unit] / rows
        figures[_SLOPE, unit] = weight[unit] * figures[_SCALE, unit] / rows
    _pass_back(threads, (inputs, mask, figures, upstream, logits))
    return weight, bias, head


@inlined
def _total(sums: Singles, which: int, unit: int) -> float:
    summed = 0.0
    for share in range(len(sums)):
        summed += sums[share, which, unit]
    return summed


@inlined
def _masked(lanes: Lanes, mask: Matrix, row: int, column: int) -> Lanes:
    return lanes * read(mask, row, column) if len(mask) else lanes


@inlined
def _passed(normed: Lanes, lanes: Lanes, mask: Matrix, row: int, column: int) -> Lanes:
    """What gets through the ReLU and the dropout, in either direction."""
    return where_positive(normed, _masked(lanes, mask, row, column))


@inlined
def _norm_at(figures: Singles, column: int) -> tuple[Lanes, Lanes, Lanes]:
    return read(figures, _MEAN, column), read(figures, _GAIN, column), read(figures, _BIAS, column)


@in_shares
@compiled
def _sum_distances(share: int, shares: int, inputs: Matrix, sums: Singles) -> None:
    (first, stop), own = span(share, shares, len(inputs)), sums[share]
    for start in range(first, stop, _ROWS_AT_ONCE):
        for column in range(0, inputs.shape[1], LANES):
            origin, distances, squares = read(inputs, 0, column), read(own, 0, column), read(own, 1, column)
            for row in range(start, min(start + _ROWS_AT_ONCE, stop)):
                fetch(inputs, row + AHEAD, column)
                distance = read(inputs, row, column) - origin
                distances, squares = distances + distance, squares + distance * distance
            write(own, 0, column, distances)
            write(own, 1, column, squares)


@in_shares
@compiled
def _activate(
    share: int, shares: int, inputs: Matrix, mask: Matrix, figures: Singles, outputs: Matrix
) -> None:
    first, stop = span(share, shares, len(inputs))
    for start in range(first, stop, _ROWS_AT_ONCE):
        for column in range(0, inputs.shape[1], LANES):
            mean, gain, bias = _norm_at(figures, column)
            for row in range(start, min(start + _ROWS_AT_ONCE, stop)):
                fetch(outputs, row + AHEAD, column)
                normed = (read(inputs, row, column) - mean) * gain + bias
                write(outputs, row, column, _passed(normed, normed, mask, row, column))


@in_shares
@compiled
def _activate_into_head(
    share: int, shares: int, inputs: Matrix, mask: Matrix, figures: Singles, logits: Singles
) -> None:
    for row in range(*span(share, shares, len(inputs))):
        products = zeros()
        for column in range(0, inputs.shape[1], LANES):
            mean, gain, bias = _norm_at(figures, column)
            normed = (read(inputs, row, column) - mean) * gain + bias
            products += _passed(normed, normed, mask, row, column) * read(figures, _HEAD, column)
        logits[row, 0] = total(products)


@in_shares
@compiled
def _sum_gradients(
    share: int,
    shares: int,
    inputs: Matrix,
    mask: Matrix,
    figures: Singles,
    upstream: Matrix,
    logits: Singles,
    sums: Singles,
) -> None:
    (first, stop), own = span(share, shares, len(inputs)), sums[share]
    for start in range(first, stop, _ROWS_AT_ONCE):
        for column in range(0, inputs.shape[1], LANES):
            mean, gain, bias = _norm_at(figures, column)
            plain, products, of_head = read(own, 0, column), read(own, 1, column), read(own, 2, column)
            head = read(figures, _HEAD, column)
            for row in range(start, min(start + _ROWS_AT_ONCE, stop)):
                fetch(inputs, row + AHEAD, column)
                centred = read(inputs, row, column) - mean
                normed = centred * gain + bias
                if len(logits):
                    given = head * logits[row, 0]
                    of_head += _passed(normed, normed, mask, row, column) * logits[row, 0]
                else:
                    fetch(upstream, row + AHEAD, column)
                    given = read(upstream, row, column)
                passed = _passed(normed, given, mask, row, column)
                plain, products = plain + passed, products + passed * centred
            write(own, 0, column, plain)
            write(own, 1, column, products)
            write(own, 2, column, of_head)


@in_shares
@compiled
def _pass_back(
    share: int, shares: int, inputs: Matrix, mask: Matrix, figures: Singles, upstream: Matrix, logits: Singles
) -> None:
    first, stop = span(share, shares, len(inputs))
    for start in range(first, stop, _ROWS_AT_ONCE):
        for column in range(0, inputs.shape[1], LANES):
            mean, gain, bias = _norm_at(figures, column)
            offset, slope = read(figures, _OFFSET, column), read(figures, _SLOPE, column)
            head = read(figures, _HEAD, column)
            for row in range(start, min(start + _ROWS_AT_ONCE, stop)):
                centred = read(inputs, row, column) - mean
                given = head * logits[row, 0] if len(logits) else read(upstream, row, column)
                passed = _passed(centred * gain + bias, given, mask, row, column)
                write(inputs, row, column, (passed - offset - centred * slope) * gain)
