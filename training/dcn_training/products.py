"""A layer's matrix product in a CPU's training step.

PyTorch's bfloat16 products take up to a fifth longer where the cores have no cache in common. In the
compiled ones here each thread keeps its own rows, so little passes between the cores.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from dcn.compiled import Singles, compiled, inlined
from dcn_training import tiles
from dcn_training.lanes import LANES, Matrix, aligned, fetch, matrix_of, paired, read, write, zeros
from dcn_training.team import in_shares, span, threads_for
from dcn_training.tiles import ROWS, VECTORS, tile

_MANY_ROWS = 1024
_BLOCK_ROWS = 12 * ROWS  # of the left side, which stay in the cache while the right side passes
_SUMMED_ROWS = 512  # of a batch, in one pass over the weights' gradient


def forward(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T`, in the inputs' type. The weight is float32."""
    if _is_tiled(inputs):
        outputs = inputs.new_empty(len(inputs), len(weight))
        _forward(threads_for(outputs.numel()), matrix_of(inputs), matrix_of(weight), matrix_of(outputs))
        return outputs
    if _is_for_onednn(inputs):
        return functional.linear(inputs.to_mkldnn(), weight).to_dense()
    return functional.linear(inputs, weight.to(inputs.dtype))


def backward(inputs: Tensor, weight: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the inputs and of the weight."""
    if _is_tiled(inputs):
        gradients = torch.empty_like(inputs)
        matrices = map(matrix_of, (inputs, weight, upstream, gradients))
        sums = _backward(threads_for(upstream.numel()), *matrices)
        return gradients, torch.from_numpy(sums)
    if _is_for_onednn(inputs):
        wanted = inputs.to_mkldnn(), upstream.to_mkldnn(), weight, [True, True, False]
        gradients, of_weight, _ = torch.ops.aten.mkldnn_linear_backward(*wanted)
        return gradients.to_dense(), of_weight
    return upstream @ weight.to(inputs.dtype), (upstream.T @ inputs).float()


def _is_tiled(inputs: Tensor) -> bool:
    return tiles.AVAILABLE and inputs.dtype == torch.bfloat16 and len(inputs) >= _MANY_ROWS


def _is_for_onednn(inputs: Tensor) -> bool:
    """A plain float32 product goes to MKL, at half speed on AMD."""
    is_large = len(inputs) >= _MANY_ROWS
    return is_large and inputs.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `functional.linear`, for autograd and autocast."""
    inputs = (inputs.bfloat16() if torch.is_autocast_enabled("cpu") else inputs).contiguous()
    outputs: Tensor = _Product.apply(inputs, weight)  # type: ignore[no-untyped-call]
    return outputs if bias is None else outputs + bias.to(outputs.dtype)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return forward(inputs, weight)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor]:
        inputs, weight = ctx.saved_tensors
        return backward(inputs, weight, upstream[0].contiguous())


@compiled
def _forward(threads: int, inputs: Matrix, weight: Singles, outputs: Matrix) -> None:
    pairs = _room(threads, (weight.shape[1] + 1) // 2, len(weight))
    _forward_share(threads, (inputs, weight, pairs, outputs))


@compiled
def _backward(threads: int, inputs: Matrix, weight: Singles, upstream: Matrix, gradients: Matrix) -> Singles:
    """Write the inputs' gradients, and return the weight's."""
    units, width = weight.shape
    pairs = _room(threads, (units + 1) // 2, width)
    blocks = _room(threads, _SUMMED_ROWS // 2, units), _room(threads, _SUMMED_ROWS // 2, width)
    parts, began, sums = _room(threads, units, width), np.zeros(threads, np.bool_), np.empty_like(weight)
    _backward_share(threads, (inputs, weight, upstream, pairs, blocks, gradients, parts, began))
    _add_up(threads, (parts, began, sums))
    return sums


@inlined
def _room(threads: int, rows: int, columns: int) -> Singles:
    """A matrix for each thread. A row is an odd number of cache lines, so that rows use all of the cache."""
    columns = ((columns + LANES - 1) // LANES | 1) * LANES
    return aligned(np.empty(threads * rows * columns + LANES, np.float32)).reshape(threads, rows, columns)


@in_shares
@compiled
def _forward_share(
    share: int, shares: int, inputs: Matrix, weight: Singles, pairs: Singles, outputs: Matrix
) -> None:
    first, stop = span(share, shares, len(inputs))
    _pair_columns(weight, pairs[share])
    _multiply(inputs[first:stop], pairs[share], outputs[first:stop], False)


@in_shares
@compiled
def _backward_share(
    share: int,
    shares: int,
    inputs: Matrix,
    weight: Singles,
    upstream: Matrix,
    pairs: Singles,
    blocks: tuple[Singles, Singles],
    gradients: Matrix,
    parts: Singles,
    began: NDArray[np.bool_],
) -> None:
    first, stop = span(share, shares, len(inputs))
    given, own, count = upstream[first:stop], inputs[first:stop], -((first - stop) // _SUMMED_ROWS)
    left, right, part = blocks[0][share], blocks[1][share], parts[share][:, : weight.shape[1]]
    for block in range(count):
        start, end = span(block, count, stop - first)
        _pair_rows(given[start:end], left)
        _pair_rows(own[start:end], right)
        _multiply(left[: (end - start + 1) // 2, : len(weight)].T, right, part, block > 0)
        began[share] = True
    _pair_rows(weight, pairs[share])
    _multiply(given, pairs[share], gradients[first:stop], False)


@in_shares
@compiled
def _add_up(share: int, shares: int, parts: Singles, began: NDArray[np.bool_], sums: Singles) -> None:
    """Fewer threads may have begun a part than were asked for."""
    first, stop = span(share, shares, len(sums))
    for row in range(first, stop):
        for column in range(0, sums.shape[1], LANES):
            summed = zeros()
            for at in range(len(parts)):
                if began[at]:
                    summed += read(parts[at], row, column)
            write(sums, row, column, summed)


@compiled
def _pair_rows(matrix: Matrix, pairs: Singles) -> None:
    for row in range(0, len(matrix), 2):
        for column in range(0, matrix.shape[1], LANES):
            fetch(matrix, row + 4, column)
            fetch(matrix, row + 5, column)
            below = read(matrix, row + 1, column) if row + 1 < len(matrix) else zeros()
            write(pairs, row // 2, column, paired(read(matrix, row, column), below))


@compiled
def _pair_columns(matrix: Singles, pairs: Singles) -> None:
    """As `_pair_rows` of the transpose."""
    rounded = np.zeros((LANES, 2 * len(pairs)), np.uint16)
    words = rounded.view(np.float32)
    for first in range(0, len(matrix), LANES):
        for row in range(min(LANES, len(matrix) - first)):
            for column in range(0, matrix.shape[1], LANES):
                write(rounded, row, column, read(matrix, first + row, column))
        for pair in range(len(pairs)):
            line = pairs[pair, first:]
            for row in range(LANES):
                line[row] = words[row, pair]


@compiled
def _multiply(left: Matrix, right: Singles, outputs: Matrix, adding: bool) -> None:
    """Write the product to `outputs`, or add it. See `tile` for the form of the two sides."""
    rows, vectors = len(outputs), (outputs.shape[1] + LANES - 1) // LANES
    panels = (vectors + VECTORS - 1) // VECTORS
    for block in range(0, rows, _BLOCK_ROWS):
        coming = block + _BLOCK_ROWS
        for panel in range(panels):
            first, stop = span(panel, panels, vectors)
            for top in range(block, min(block + _BLOCK_ROWS, rows), ROWS):
                for row in range(ROWS):
                    for vector in range(first, stop):
                        fetch(outputs, top + row, vector * LANES)
                if coming < block + 2 * _BLOCK_ROWS and left.itemsize == 2:  # pairs are in the cache already
                    for column in range(0, left.shape[1], 2 * LANES):
                        fetch(left, coming, column)
                    coming += 1
                sums = tile(left, top, right, first * LANES, stop - first)
                for row in range(top, min(top + ROWS, rows)):
                    for vector in range(stop - first):
                        column, lanes = (first + vector) * LANES, sums[(row - top) * VECTORS + vector]
                        write(outputs, row, column, lanes + read(outputs, row, column) if adding else lanes)
