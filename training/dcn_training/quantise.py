"""The deep network in int8. Scales are fixed at export, so no score depends on a row's neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dcn_training.nodes import MIDDLE, Node, Signal, Stacked

LARGEST_WEIGHT = 63  # two products then fit the 16 bits that CPUs without VNNI add them in
HEADROOM = 1.1  # above the largest activation seen

_ONE = np.float32(1)
_RELU = _ONE, np.uint8(0)  # as an output's scale and zero point: bytes saturate at zero


@dataclass(frozen=True)
class IntegerLayer:
    weights: Tensor  # int8 [inputs, outputs]
    bias: Tensor  # int32
    scales: Tensor  # from the integer sums to the layer's output


def steps_for(largest: Tensor, levels: int) -> Tensor:
    """Each column's own step. A column that was never active still gets room to be."""
    return largest.clamp(min=max(0.01 * float(largest.median()), 1e-6)) / levels


def quantise(layers: Sequence[tuple[Tensor, Tensor]], inputs: Tensor, steps: Tensor) -> list[IntegerLayer]:
    """Round folded layers, on a sample of their `inputs`. The last one gives floats."""
    exact, rounded, result = inputs, (inputs / steps).round().clamp(-128, 127), []
    for at, (matrix, bias) in enumerate(layers):
        target = torch.addmm(bias, exact, matrix)
        scaled = matrix * steps[:, None]  # each input's range moves into the weights
        scales = torch.maximum(scaled.abs().amax(0) / LARGEST_WEIGHT, (bias.abs() + 1e-3) / 2**28)
        weights = _round_with_feedback(scaled / scales, rounded)
        sums = rounded @ weights
        offsets = (target / scales - sums).mean(0).round()  # so that rounding leaves no bias
        exact = target.relu()
        steps = steps_for(exact.amax(0) * HEADROOM, 255) if at + 1 < len(layers) else torch.ones_like(scales)
        rounded = ((sums + offsets) * scales / steps).round().clamp(0, 255)
        result.append(IntegerLayer(weights.to(torch.int8), offsets.to(torch.int32), scales / steps))
    return result


def _round_with_feedback(matrix: Tensor, inputs: Tensor) -> Tensor:
    """Round one input's weights at a time, and let the correlated inputs still to come make up the error.

    This is the method of GPTQ (Frantar and others, 2022).
    """
    centred = inputs - inputs.mean(0)
    covariance = (centred.T @ centred).double() / len(inputs)
    covariance += torch.eye(len(matrix)) * (0.01 * covariance.diagonal().mean() + 1e-6)
    feedback = torch.linalg.cholesky(torch.linalg.inv(covariance), upper=True)
    feedback, left = (
        (feedback / feedback.diagonal()[:, None]).float().numpy(),
        matrix.contiguous().numpy().copy(),
    )
    errors = np.empty_like(left)
    for row in range(len(left)):
        wanted = left[row] - feedback[:row, row] @ errors[:row]
        left[row] = np.rint(wanted).clip(-LARGEST_WEIGHT, LARGEST_WEIGHT)
        errors[row] = wanted - left[row]
    return torch.from_numpy(left)


def integer_network(stacked: Stacked, layers: Sequence[IntegerLayer]) -> Node:
    """The last hidden layer's output, from an input that is already bytes."""
    builder, (hidden, *shared) = stacked.builder, stacked.parts
    for at, layer in enumerate(layers):
        weights, *others = layer.weights.split(stacked.widths) if at == 0 else [layer.weights]
        origin, is_last = np.uint8(0 if at else MIDDLE), at + 1 == len(layers)
        if not others and not is_last:
            hidden = _as_convolution(hidden, origin, layer)
            continue
        bias: Node | Tensor = layer.bias
        for part, share in zip(shared, others, strict=False):
            # Added as integers, so the context gives the same bits with one row as with many.
            bias = builder.op("MatMulInteger", part, share, origin) + bias
        scales = layer.scales, np.zeros(len(layer.scales), np.int8)
        arguments = hidden, _ONE, origin, weights, *scales, bias, *(() if is_last else _RELU)
        hidden = builder.op("QGemm", *arguments, domain="com.microsoft")
    return builder.op("Relu", hidden)


def _as_convolution(inputs: Node, origin: np.uint8, layer: IntegerLayer) -> Node:
    """The same bits as `QGemm`, a quarter faster: onnxruntime rescales a convolution's sums in registers."""
    builder, weights = inputs.builder, layer.weights
    if spare := -len(weights) % 4:  # it does so only for channels in fours
        inputs = builder.op("Pad", inputs, np.array([0, 0, 0, spare]))
        weights = torch.nn.functional.pad(weights, (0, 0, 0, spare))
    signal = inputs.whole if isinstance(inputs, Signal) else builder.op("Unsqueeze", inputs, np.array([0]))
    scales = layer.scales, np.zeros(len(layer.scales), np.int8)
    arguments = signal, _ONE, origin, weights.T[:, :, None], *scales, *_RELU
    return Signal(builder.op("QLinearConv", *arguments, layer.bias, domain="com.microsoft", channels_last=1))
