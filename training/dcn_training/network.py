"""The Deep & Cross Network from its stacked input to its logits. It knows nothing of how it is trained."""

import functools
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dcn_training.activation import normed_relu
from dcn_training.cross import CrossNetwork
from dcn_training.products import product
from dcn_training.settings import ModelSettings


@functools.lru_cache(maxsize=8)
def _mask_pool(size: int, share: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    kept = torch.rand(size, generator=torch.Generator().manual_seed(size)) >= share
    return (kept / (1 - share)).to(device, dtype)


def dropout_mask(x: Tensor, share: float) -> Tensor:
    """Masks are cut from a random place in one pool: drawing them afresh costs more than the layer."""
    pool = _mask_pool((1 << x.numel().bit_length()) + 65536, share, x.dtype, x.device)
    start = int(torch.randint(len(pool) - x.numel(), ()))
    return pool[start : start + x.numel()].view_as(x)


class DeepLayer(nn.Module):
    """`relu(W h + b)`, with batch norm before the ReLU and dropout after it."""

    def __init__(self, inputs: int, outputs: int, settings: ModelSettings) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=not settings.batch_norm)  # the norm has its own
        self.norm = nn.BatchNorm1d(outputs) if settings.batch_norm else None
        self.dropout = settings.dropout

    def forward(self, hidden: Tensor, head: Tensor | None, vectors: Tensor | None) -> tuple[Tensor, Tensor]:
        """The layer's output, or its product with `head`, and the input's products with any `vectors`.

        In a CPU's training step, these thin products would each cost a pass through memory of their own.
        """
        weight, bias, on_cpu = self.linear.weight, self.linear.bias, self.training and hidden.is_cpu
        if on_cpu and self.norm is not None:
            linear = product(hidden, weight if vectors is None else torch.cat([weight, vectors]))
            if head is not None and head.shape[1] == 1:
                return normed_relu(linear, self.norm, self._mask(linear), head)
            outputs, products = normed_relu(linear, self.norm, self._mask(linear))
        else:
            linear = (product if on_cpu else functional.linear)(hidden, weight, bias)
            outputs, mask = (
                torch.relu_(linear if self.norm is None else self.norm(linear)),
                self._mask(linear),
            )
            outputs = outputs if mask is None else outputs * mask
            products = hidden[:, :0] if vectors is None else hidden @ vectors.T
        return outputs if head is None else outputs @ head, products

    def _mask(self, like: Tensor) -> Tensor | None:
        return dropout_mask(like, self.dropout) if self.training and self.dropout else None

    def folded(self) -> tuple[Tensor, Tensor]:
        """The `[inputs, outputs]` matrix and the bias of the layer with its batch norm folded in."""
        if self.norm is None:
            return self.linear.weight.T, self.linear.bias
        assert self.norm.running_mean is not None and self.norm.running_var is not None
        gain = self.norm.weight / (self.norm.running_var + self.norm.eps).sqrt()
        return self.linear.weight.T * gain, self.norm.bias - self.norm.running_mean * gain


class Network(nn.Module):
    def __init__(self, embedded: int, numbers: int, outputs: int, settings: ModelSettings) -> None:
        super().__init__()
        self.width = embedded + numbers
        self.fill = nn.Parameter(torch.zeros(numbers))  # stands in for a missing number
        self.cross = CrossNetwork(self.width, settings)
        widths = [self.width, *settings.deep]
        self.deep: Any = nn.ModuleList(DeepLayer(a, b, settings) for a, b in pairwise(widths))
        self.stacked = bool(settings.deep) and settings.structure == "stacked"
        # With neither network, the combination layer alone is a logistic regression.
        beside = not settings.deep or (settings.cross != "none" and not self.stacked)
        self._head_sizes = [self.width * beside, widths[-1] * bool(settings.deep)]
        self.combination = nn.Linear(sum(self._head_sizes), outputs)

    def heads(self) -> tuple[Tensor | None, Tensor | None]:
        """The combination layer's `[inputs, outputs]` weights for the cross network and for the deep one."""
        cross, deep = self.combination.weight.T.split(self._head_sizes)
        return cross if len(cross) else None, deep if len(deep) else None

    def stack(self, embedded: Tensor, numbers: Tensor) -> Tensor:
        return torch.cat([embedded, torch.where(numbers.isnan(), self.fill, numbers)], 1)

    def forward(self, embedded: Tensor, numbers: Tensor) -> Tensor:
        """Logits `[rows, outputs]`, from the fields' vectors side by side and the scaled numbers."""
        return self.logits(self.stack(embedded, numbers))

    def logits(self, x0: Tensor) -> Tensor:
        cross_head, deep_head = self.heads()
        logits: Tensor = self.combination.bias
        fold = self.cross.fold(cross_head) if self.cross.kind == "vector" and all(self._head_sizes) else None
        if cross_head is not None and fold is None:
            logits = logits + self.cross(x0, cross_head)
        hidden = self.cross(x0) if self.stacked else x0
        for at, layer in enumerate(self.deep, 1):
            head = deep_head if at == len(self.deep) else None
            hidden, products = layer(hidden, head, fold.vectors if fold else None)
            if fold:  # the first layer has made the cross network's one product too
                logits, fold = logits + fold.output(x0, products), None
        return logits if deep_head is None else logits + hidden

    @torch.no_grad()
    def adjust_logits(self, scale: float, shift: Tensor) -> None:
        self.combination.weight.mul_(scale)
        self.combination.bias.mul_(scale).add_(shift)

    @torch.no_grad()
    def reorder(self, order: Tensor) -> None:
        """Make every layer expect the stacked input's columns in `order`, as the exported graph has them."""
        for layer in self.cross.layers:
            layer.reorder(order)
        first = next(iter(self.deep), None)
        if isinstance(first, DeepLayer):
            first.linear.weight.copy_(first.linear.weight[:, order])
        if self._head_sizes[0]:
            self.combination.weight[:, : self.width] = self.combination.weight[:, order]
