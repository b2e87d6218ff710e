"""Training hides a few values, so that missing and unknown mean something even if the log has neither."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dcn.canonical import mix
from dcn.compiled import Bytes, Integers, Singles, compiled
from dcn_training.lanes import AHEAD, LANES, Matrix, fetch, matrix_of, read, where_nan, write, zeros

KEEP, AS_MISSING, AS_UNKNOWN = range(3)  # what may become of a value


@compiled
def draw_swaps(missing: Singles, unknown: Singles, rows: int, seed: int) -> Bytes:
    """A line for each feature and a column for each row, from each feature's shares of the two."""
    swaps, words = np.empty((len(missing), rows), np.uint8), np.empty(rows // 4 + 1, np.int64)
    draws: NDArray[np.uint16] = words.view(np.uint16)
    for feature, line in enumerate(swaps):
        for at in range(len(words)):
            words[at] = mix(seed + feature * len(words) + at)
        low, high = (
            np.uint16(missing[feature] * 2**16),
            np.uint16((missing[feature] + unknown[feature]) * 2**16),
        )
        for row in range(rows):
            line[row] = AS_MISSING if draws[row] < low else AS_UNKNOWN if draws[row] < high else KEEP
    return swaps


@compiled
def hide_numbers(numbers: Singles, features: Integers, swaps: Bytes) -> None:
    for column, feature in enumerate(features):
        line = swaps[feature]
        for row in range(len(numbers)):
            if line[row] == AS_MISSING:
                numbers[row, column] = np.nan


def stack_in_place(embedded: Tensor, numbers: Singles, fill: Tensor) -> Tensor:
    """As `Network.stack`, but into spare columns at the end of `embedded`."""
    stacked: Tensor = _Stack.apply(embedded, numbers, fill.cpu())  # type: ignore[no-untyped-call]
    return stacked


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, embedded: Tensor, numbers: Singles, fill: Tensor) -> Tensor:
        ctx.numbers = numbers
        _fill(numbers, matrix_of(fill)[None], matrix_of(embedded))
        return embedded.detach()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = upstream[0].contiguous()
        return gradients, None, torch.from_numpy(_fill_gradient(ctx.numbers, matrix_of(gradients)))


@compiled
def _fill(numbers: Singles, fill: Singles, stacked: Matrix) -> None:
    spare = stacked[:, stacked.shape[1] - numbers.shape[1] :]
    for column in range(0, numbers.shape[1], LANES):
        for row in range(len(numbers)):
            fetch(spare, row + AHEAD, column)
            given = read(numbers, row, column)
            write(spare, row, column, where_nan(given, read(fill, 0, column), given))


@compiled
def _fill_gradient(numbers: Singles, upstream: Matrix) -> Singles:
    spare, sums = (
        upstream[:, upstream.shape[1] - numbers.shape[1] :],
        np.empty((1, numbers.shape[1]), np.float32),
    )
    for column in range(0, numbers.shape[1], LANES):
        summed = zeros()
        for row in range(len(numbers)):
            fetch(spare, row + AHEAD, column)
            summed += where_nan(read(numbers, row, column), read(spare, row, column), zeros())
        write(sums, 0, column, summed)
    gradient: Singles = sums[0]
    return gradient
