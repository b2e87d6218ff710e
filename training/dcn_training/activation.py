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


def normed_relu(
    inputs: Tensor, norm: nn.BatchNorm1d, mask: Tensor | None, head: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`relu(norm(inputs)) * mask` with the norm in training mode, and the columns that the norm leaves over.

    With a `head` of one column, the first is its product with that, and is never written out itself.
    The backward pass writes over `inputs`, which it has just brought into the cache.
    """
    outputs: tuple[Tensor, Tensor] = _NormedRelu.apply(inputs, norm.weight, norm.bias, head, norm, mask)  # type: ignore[no-untyped-call]
    return outputs


class _NormedRelu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor,
        head: Tensor | None,
        norm: Any,
        mask: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.inputs = inputs = inputs.detach().contiguous()
        (rows, width), matrix = (len(inputs), len(weight)), matrix_of(inputs)
        figures = np.zeros((_HEAD + 1, width), np.float32)
        kept = matrix[:0] if mask is None else matrix_of(mask)
        layer = ctx.layer = threads_for(matrix.size), matrix, kept, figures
        learned = tuple(map(matrix_of, (weight, bias, norm.running_mean, norm.running_var)))
        ctx.has_head = head is not None
        if head is None:
            outputs = inputs.new_empty(rows, width)
            targets = matrix_of(outputs), _NO_LOGITS
        else:
            figures[_HEAD], outputs = matrix_of(head)[:, 0], torch.empty(rows, 1)
            targets = matrix[:0], matrix_of(outputs)
        _forward(*layer, learned, norm.eps, float(norm.momentum), *targets)
        return outputs, inputs[:, width:].to(torch.float32, copy=True)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, given = ctx.inputs, matrix_of(upstream[0].contiguous())
        threads, inputs, mask, figures = ctx.layer
        sources = (inputs[:0], given) if ctx.has_head else (given, _NO_LOGITS)
        weight, bias, head = map(torch.from_numpy, _backward(threads, inputs, mask, figures, *sources))
        if len(weight) < inputs.shape[1]:
            gradients[:, len(weight) :] = upstream[1]
        del ctx.inputs, ctx.layer  # the next layer's gradient can take their place in the cache
        return gradients, weight, bias, head[:, None] if ctx.has_head else None, None, None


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
