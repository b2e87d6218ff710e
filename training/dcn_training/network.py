"""The Deep & Cross Network from its stacked input to its logits. It knows nothing of how it is trained."""

import functools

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

    def forward(self, hidden: Tensor) -> Tensor:
        steps_on_cpu = self.training and hidden.is_cpu
        hidden = (product if steps_on_cpu else functional.linear)(
            hidden, self.linear.weight, self.linear.bias
        )
        mask = self.mask(hidden)
        if steps_on_cpu and self.norm is not None:
            return normed_relu(hidden, self.norm, mask)
        hidden = torch.relu_(hidden if self.norm is None else self.norm(hidden))
        return hidden if mask is None else hidden * mask

    def mask(self, hidden: Tensor) -> Tensor | None:
        return dropout_mask(hidden, self.dropout) if self.training and self.dropout else None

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
        self.deep = nn.Sequential(
            *(DeepLayer(a, b, settings) for a, b in zip(widths, settings.deep, strict=False))
        )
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
        filled = numbers.nan_to_num().addcmul(numbers.isnan(), self.fill)  # quicker than `where`
        return torch.cat([embedded, filled.to(embedded.dtype)], 1)

    def forward(self, embedded: Tensor, numbers: Tensor) -> Tensor:
        """Logits `[rows, outputs]`, from the fields' vectors side by side and the scaled numbers."""
        x0 = self.stack(embedded, numbers)
        cross_head, deep_head = self.heads()
        logits: Tensor = self.combination.bias
        if cross_head is not None:
            logits = logits + self.cross(x0, cross_head)
        if deep_head is not None:
            logits = logits + self.deep(self.cross(x0) if self.stacked else x0) @ deep_head
        return logits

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
