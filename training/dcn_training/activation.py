"""Batch norm, ReLU and dropout as one step, for training on a CPU.

PyTorch's own three take a dozen passes over a layer's output and its gradient, and this takes four.
Threads share out the rows, as matrix products do, so that each finds its rows in its own cache.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dcn.compiled import Singles, compiled, inlined
from dcn_training.lanes import AHEAD, LANES, Lanes, Matrix, fetch, matrix_of, read, where_positive, write
from dcn_training.team import in_shares, threads_for

# The rows of a layer's figures, which have a column for each unit.
_MEAN, _SCALE, _GAIN, _BIAS, _OFFSET, _SLOPE = range(6)
_ROWS_AT_ONCE = 8  # for which a column's figures stay in registers
_GAP = 2 * LANES  # between two threads' sums, which must not share a cache line


def normed_relu(inputs: Tensor, norm: nn.BatchNorm1d, mask: Tensor | None) -> Tensor:
    """`relu(norm(inputs)) * mask`, with the norm in training mode.

    The backward pass writes over `inputs`, which it has just brought into the cache.
    """
    outputs: Tensor = _NormedRelu.apply(inputs, norm.weight, norm.bias, norm, mask)  # type: ignore[no-untyped-call]
    return outputs


class _NormedRelu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, norm: Any, mask: Tensor | None
    ) -> Tensor:
        inputs = inputs.contiguous()
        matrix, outputs = matrix_of(inputs), torch.empty_like(inputs)
        figures = np.empty((_SLOPE + 1, matrix.shape[1]), np.float32)
        ctx.inputs = inputs.detach()
        kept = matrix[:0] if mask is None else matrix_of(mask)
        layer = ctx.layer = threads_for(matrix.size), matrix, kept, figures
        learned = tuple(map(matrix_of, (weight, bias, norm.running_mean, norm.running_var)))
        _forward(*layer, learned, norm.eps, float(norm.momentum), matrix_of(outputs))
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, given = ctx.inputs, upstream[0].contiguous()
        threads, inputs, mask, figures = ctx.layer
        weight, bias = _backward(threads, inputs, mask, figures, matrix_of(given))
        del ctx.inputs, ctx.layer  # the next layer's gradient can take their place in the cache
        return gradients, torch.from_numpy(weight), torch.from_numpy(bias), None, None


@compiled
def _forward(
    threads: int,
    inputs: Matrix,
    mask: Matrix,
    figures: Singles,
    learned: tuple[Singles, ...],
    epsilon: float,
    momentum: float,
    outputs: Matrix,
) -> None:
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
    _activate(threads, (inputs, mask, figures, outputs))


@compiled
def _backward(
    threads: int, inputs: Matrix, mask: Matrix, figures: Singles, upstream: Matrix
) -> tuple[Singles, Singles]:
    """Replace `inputs` with their gradients, and return those of the norm's weight and bias."""
    rows, width = inputs.shape
    sums = np.zeros((threads, 2, width + _GAP), np.float32)
    _sum_gradients(threads, (inputs, mask, figures, upstream, sums))
    weight, bias = np.empty(width, np.float32), np.empty(width, np.float32)
    for unit in range(width):
        bias[unit], weight[unit] = _total(sums, 0, unit), _total(sums, 1, unit) * figures[_SCALE, unit]
        figures[_OFFSET, unit] = bias[unit] / rows
        figures[_SLOPE, unit] = weight[unit] * figures[_SCALE, unit] / rows
    _pass_back(threads, (inputs, mask, figures, upstream))
    return weight, bias


@inlined
def _total(sums: Singles, which: int, unit: int) -> float:
    total = 0.0
    for share in range(len(sums)):
        total += sums[share, which, unit]
    return total


@inlined
def _span(share: int, shares: int, rows: int) -> tuple[int, int]:
    return rows * share // shares, rows * (share + 1) // shares


@inlined
def _masked(lanes: Lanes, mask: Matrix, row: int, column: int) -> Lanes:
    return lanes * read(mask, row, column) if len(mask) else lanes


@inlined
def _passed_back(normed: Lanes, upstream: Matrix, mask: Matrix, row: int, column: int) -> Lanes:
    """The gradient that gets through the dropout and the ReLU."""
    return where_positive(normed, _masked(read(upstream, row, column), mask, row, column))


@inlined
def _norm_at(figures: Singles, column: int) -> tuple[Lanes, Lanes, Lanes]:
    return read(figures, _MEAN, column), read(figures, _GAIN, column), read(figures, _BIAS, column)


@in_shares
@compiled
def _sum_distances(share: int, shares: int, inputs: Matrix, sums: Singles) -> None:
    (first, stop), own = _span(share, shares, len(inputs)), sums[share]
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
    first, stop = _span(share, shares, len(inputs))
    for start in range(first, stop, _ROWS_AT_ONCE):
        for column in range(0, inputs.shape[1], LANES):
            mean, gain, bias = _norm_at(figures, column)
            for row in range(start, min(start + _ROWS_AT_ONCE, stop)):
                fetch(outputs, row + AHEAD, column)
                normed = (read(inputs, row, column) - mean) * gain + bias
                write(outputs, row, column, _masked(where_positive(normed, normed), mask, row, column))


@in_shares
@compiled
def _sum_gradients(
    share: int, shares: int, inputs: Matrix, mask: Matrix, figures: Singles, upstream: Matrix, sums: Singles
) -> None:
    (first, stop), own = _span(share, shares, len(inputs)), sums[share]
    for start in range(first, stop, _ROWS_AT_ONCE):
        for column in range(0, inputs.shape[1], LANES):
            mean, gain, bias = _norm_at(figures, column)
            plain, products = read(own, 0, column), read(own, 1, column)
            for row in range(start, min(start + _ROWS_AT_ONCE, stop)):
                fetch(inputs, row + AHEAD, column)
                fetch(upstream, row + AHEAD, column)
                centred = read(inputs, row, column) - mean
                passed = _passed_back(centred * gain + bias, upstream, mask, row, column)
                plain, products = plain + passed, products + passed * centred
            write(own, 0, column, plain)
            write(own, 1, column, products)


@in_shares
@compiled
def _pass_back(
    share: int, shares: int, inputs: Matrix, mask: Matrix, figures: Singles, upstream: Matrix
) -> None:
    first, stop = _span(share, shares, len(inputs))
    for start in range(first, stop, _ROWS_AT_ONCE):
        for column in range(0, inputs.shape[1], LANES):
            mean, gain, bias = _norm_at(figures, column)
            offset, slope = read(figures, _OFFSET, column), read(figures, _SLOPE, column)
            for row in range(start, min(start + _ROWS_AT_ONCE, stop)):
                centred = read(inputs, row, column) - mean
                passed = _passed_back(centred * gain + bias, upstream, mask, row, column)
                write(inputs, row, column, (passed - offset - centred * slope) * gain)
