"""The usual network's gradients on a CPU, worked out by hand.

Autograd spends a tenth of even a large step on the hundred little operations around the matrix
products. Other networks, and a GPU, take that way. A test holds the two equal.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dcn.compiled import Ids, Singles, compiled
from dcn_training import products
from dcn_training.activation import Activation
from dcn_training.lanes import AHEAD, LANES, Matrix, fetch, matrix_of, read, where_nan, write, zeros
from dcn_training.network import Network


def has_shortcut(network: Network) -> bool:
    """For vector cross layers beside a deep network with batch norm, and one logit."""
    usual = network.cross.kind == "vector" and not network.stacked and network.combination.out_features == 1
    return usual and network.fill.is_cpu and any(layer.norm for layer in network.deep)


class Shortcut:
    """The parameters' memory must stay where it is."""

    def __init__(self, network: Network) -> None:
        self._network, self._layers = network, list[Any](network.deep)
        self._weights = [layer.linear.weight.detach() for layer in self._layers]
        self._activations = [Activation(layer.norm) for layer in self._layers]
        self._vectors = [layer.weights["weight"] for layer in network.cross.layers]
        self._biases = [layer.weights["bias"] for layer in network.cross.layers]
        self._bias_rows = [matrix_of(bias) for bias in self._biases]
        self._fill, self._bias = matrix_of(network.fill)[None], matrix_of(network.combination.bias)
        heads = network.combination.weight.detach()
        self._deep_head = matrix_of(heads)[0, network.width :]
        # The cross network needs a few products with the input, which the first layer makes with its own.
        self._first = [
            self._weights[0],
            *(it.detach()[None] for it in self._vectors),
            heads[:, : network.width],
        ]

    def gradients(
        self, x0: Tensor, numbers: Singles, labels: Ids, weights: Singles, shift: float
    ) -> tuple[float, Tensor, dict[Tensor, Tensor]]:
        """The weighted sum of the rows' losses, and its gradients for `x0` and for each parameter.

        `x0` holds the fields' vectors. The numbers are written to its last columns here.
        """
        _fill(numbers, self._fill, matrix_of(x0))
        units, matrices = len(self._weights[0]), [torch.cat(self._first), *self._weights[1:]]
        hidden, layers = x0, []
        for layer, matrix, activation in zip(self._layers, matrices, self._activations, strict=True):
            linear = products.forward(hidden, matrix)
            layers.append((layer, hidden, matrix, linear, activation))
            head = self._deep_head if layer is self._layers[-1] else None
            hidden = activation.forward(linear, layer.mask(linear), head)

        vectors, thin = matrix_of(matrices[0])[units:], matrix_of(layers[0][3])[:, units:]
        sums = np.cumsum([np.zeros_like(vectors[0]), *self._bias_rows], 0)  # of the biases before each vector
        offsets, shift = (sums * vectors).sum(1), float(self._bias[0]) + shift
        loss, of_offsets = _cross_and_loss(thin, offsets, matrix_of(hidden), shift, labels, weights)

        found: dict[Tensor, Tensor] = {}
        while layers:  # what has been used is freed, and the next gradient takes its place in the cache
            layer, inputs, matrix, linear, activation = layers.pop()
            found[layer.norm.weight], found[layer.norm.bias], of_head = activation.backward(hidden)
            if layer is self._layers[-1]:
                of_deep_head = of_head
            hidden, found[layer.linear.weight] = products.backward(inputs, matrix, linear)

        first, network = self._layers[0].linear.weight, self._network
        of_vectors = torch.from_numpy(matrix_of(found[first])[units:] + of_offsets[:, None] * sums)
        of_biases = np.cumsum((of_offsets[:, None] * vectors)[:0:-1], 0)[::-1]
        found.update(zip(self._vectors, of_vectors, strict=False))
        found.update(zip(self._biases, map(torch.from_numpy, of_biases), strict=True))
        found[first] = found[first][:units]
        found[network.combination.weight] = torch.cat([of_vectors[-1], of_deep_head])[None]
        found[network.combination.bias] = torch.from_numpy(of_offsets[-1:])
        found[network.fill] = torch.from_numpy(_fill_gradient(numbers, matrix_of(hidden)))[0]
        return loss, hidden, found


@compiled
def _cross_and_loss(
    thin: Matrix, offsets: Singles, logits: Singles, shift: float, labels: Ids, weights: Singles
) -> tuple[float, Singles]:
    """The loss and the gradients of `offsets`. `thin` and the deep network's `logits` become their own.

    A cross layer's input is `scale * x0` plus the biases so far. `thin` holds the products of `x0` with
    each layer's vector and then with the head, and `offsets` those of the biases so far.
    """
    rows, depth = len(thin), len(offsets) - 1
    found, scales = np.empty((rows, depth + 1), np.float32), np.ones(depth + 1)
    _copy(thin, found)
    loss, of_offsets = 0.0, np.zeros(depth + 1)
    for row in range(rows):
        for at in range(depth):
            scales[at + 1] = scales[at] * (1 + found[row, at]) + offsets[at]
        logit = scales[depth] * found[row, depth] + offsets[depth] + logits[row, 0] + shift
        small = math.exp(-abs(logit))
        loss += weights[row] * (max(logit, 0.0) - logit * labels[row] + math.log(1 + small))
        gradient = logits[row, 0] = weights[row] * ((1 if logit > 0 else small) / (1 + small) - labels[row])
        for at in range(depth, -1, -1):
            factor, found[row, at] = found[row, at] + (at < depth), gradient * scales[at]
            of_offsets[at] += gradient
            gradient *= factor
    _copy(found, thin)
    return loss, of_offsets.astype(np.float32)


@compiled
def _copy(source: Matrix, target: Matrix) -> None:
    for column in range(0, source.shape[1], LANES):
        for row in range(len(source)):
            fetch(source, row + AHEAD, column)
            write(target, row, column, read(source, row, column))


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
    return sums
