"""One training step, for the network and the tables together, and the running average of both."""

import copy
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.optim.adam import adam

from dcn.compiled import Ids, Singles
from dcn_training import sparse
from dcn_training.blocks import Block
from dcn_training.embeddings import Embeddings
from dcn_training.hiding import draw_swaps, hide_numbers
from dcn_training.ranks import Ranks
from dcn_training.recipe import UNKNOWN_SHARE, Recipe
from dcn_training.shortcut import Shortcut, has_shortcut
from dcn_training.weights import Model

LARGEST_GRADIENT_NORM = 100.0


def row_losses(logits: Tensor, labels: Tensor) -> Tensor:
    if logits.shape[1] == 1:
        return functional.binary_cross_entropy_with_logits(
            logits[:, 0], labels.to(logits.dtype), reduction="none"
        )
    return functional.cross_entropy(logits, labels.long(), reduction="none")


def clicks_of(block: Block, model: Model) -> Singles:
    """What the tables' statistics count. With several classes, they only say how common a value is."""
    if model.schema.label.task == "binary":
        return block.labels.astype(np.float32)
    return np.full(len(block), model.click_rate, np.float32)


class Optimiser:
    def __init__(self, model: Model, recipe: Recipe, ranks: Ranks) -> None:
        self._model, self._recipe, self._ranks = model, recipe, ranks
        self._network = copy.deepcopy(model.network).to(recipe.device).train()
        self._norms = [layer for layer in self._network.modules() if isinstance(layer, torch.nn.BatchNorm1d)]
        self._parameters = sorted(self._network.parameters(), key=lambda parameter: parameter.ndim < 2)
        self._weights = self._flatten()
        self._shortcut = Shortcut(self._network) if has_shortcut(self._network) else None
        spare = len(self._network.fill) if self._shortcut else 0
        self._embeddings = Embeddings(model.tables, model.click_rate, recipe.warm, spare)
        self._gradients = torch.zeros(sum(map(torch.numel, self._parameters)), device=recipe.device)
        matrices = sum(parameter.numel() for parameter in self._network.parameters() if parameter.ndim > 1)
        self._matrices = self._weights[:matrices]  # they come first, and only they decay
        self._moments = torch.zeros(2, len(self._gradients), device=recipe.device)
        self._average = torch.zeros_like(self._weights)
        self._adam_step = torch.zeros((), device=recipe.device)
        self._step, self._mass = 0, 0.0  # the average's weights add up to `_mass`
        self._forgetting = 1.0

        features = model.schema.features
        self._numeric = np.flatnonzero([feature.kind == "numeric" for feature in features])
        self._missing = np.array([recipe.missing_share(feature) for feature in features], np.float32)
        self._unknown = np.array([UNKNOWN_SHARE * feature.has_vocabulary for feature in features], np.float32)

    def _flatten(self) -> Tensor:
        """Move the parameters, then batch norm's statistics, into one tensor, so each update is one call."""
        tensors = [*self._parameters, *filter(torch.is_floating_point, self._network.buffers())]
        weights = torch.cat([tensor.detach().ravel() for tensor in tensors])
        for tensor, part in zip(tensors, weights.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.data = part.view_as(tensor)
        return weights

    def begin_epoch(self, averaged_steps: float) -> None:
        self._forgetting = 1 / averaged_steps

    def _clock(self) -> sparse.Clock:
        recipe = self._recipe
        return sparse.Clock(
            self._step, recipe.embedding_rate, recipe.prior, recipe.memory_steps, self._forgetting
        )

    def step(self, block: Block, random: np.random.Generator) -> float:
        """Learn from one batch, and return its loss."""
        self._step += 1
        recipe, clock, numbers = self._recipe, self._clock(), block.encoded.numbers.copy()
        swaps = draw_swaps(self._missing, self._unknown, len(block), int(random.integers(2**62)))
        hide_numbers(numbers, self._numeric, swaps)
        embedded = self._embeddings.forward(block, clicks_of(block, self._model), swaps, clock, recipe.dtype)
        for norm in self._norms:  # the first batches replace the starting guess, which short runs would keep
            norm.momentum = max(0.1, 1 / self._step)
        weights = block.weights / np.float32(len(block) * self._ranks.size)
        differentiate = self._shortcut.gradients if self._shortcut else self._by_autograd
        loss, upstream, gradients = differentiate(
            embedded, numbers, block.labels, weights, recipe.logit_shift
        )
        if self._ranks.size == 1:
            self._embeddings.step_alone(upstream, clock)
        else:
            self._embeddings.update(self._ranks.exchange(self._embeddings.backward(upstream)), clock)
        torch.cat([gradients[parameter].ravel() for parameter in self._parameters], out=self._gradients)
        self._ranks.sum(self._gradients)
        self._update_network()
        return loss * self._ranks.size

    def _by_autograd(
        self, embedded: Tensor, numbers: Singles, labels: Ids, weights: Singles, shift: float
    ) -> tuple[float, Tensor, dict[Tensor, Tensor]]:
        """As `Shortcut.gradients`, for any network on any device."""
        device = self._recipe.device
        embedded = embedded.to(device).requires_grad_()
        numbers_in, labels_in, weights_in = (
            torch.from_numpy(it).to(device) for it in (numbers, labels, weights)
        )
        with self._recipe.autocast():
            logits = self._network(embedded, numbers_in)
        loss = row_losses(logits.float() + shift, labels_in) @ weights_in
        upstream, *gradients = torch.autograd.grad(loss, [embedded, *self._parameters])
        return loss.item(), upstream, dict(zip(self._parameters, gradients, strict=True))

    def _update_network(self) -> None:
        norm = float(self._gradients.norm())
        if norm > LARGEST_GRADIENT_NORM:
            self._gradients.mul_(LARGEST_GRADIENT_NORM / norm)
        self._matrices.mul_(1 - self._recipe.weight_decay)
        adam(
            [self._weights[: len(self._gradients)]],
            [self._gradients],
            [self._moments[0]],
            [self._moments[1]],
            [],
            [self._adam_step],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self._recipe.learning_rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
        gained = -math.expm1(-self._forgetting)
        self._average.lerp_(self._weights, gained)
        self._mass += gained * (1 - self._mass)

    def averaged(self) -> Model:
        """The model at the running average of its weights. Call it at the end of every epoch."""
        tables = self._embeddings.averaged(self._clock(), self._mass)
        network, current = copy.deepcopy(self._model.network).to(self._recipe.device), self._weights.clone()
        self._weights.copy_(self._average / self._mass)
        network.load_state_dict(self._network.state_dict())
        self._weights.copy_(current)
        return Model(self._model.schema, tables, network.eval(), self._model.click_rate)

    def _state(self) -> dict[str, Tensor]:
        state = {"weights": self._weights, "moments": self._moments, "average": self._average}
        for at, optimiser in enumerate(self._embeddings.optimisers):
            state[f"{at}.weights"] = torch.from_numpy(optimiser.weights)
            state[f"{at}.state"] = torch.from_numpy(optimiser.state)
        return state

    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {f"optimiser.{name}": tensor.cpu().numpy() for name, tensor in self._state().items()}
        return arrays | {"optimiser.clock": np.array([self._step, self._mass])}

    def restore(self, arrays: dict[str, NDArray[Any]]) -> None:
        for name, tensor in self._state().items():
            tensor.copy_(torch.from_numpy(arrays[f"optimiser.{name}"]))
        self._step, self._mass = int(arrays["optimiser.clock"][0]), float(arrays["optimiser.clock"][1])
        self._adam_step.fill_(self._step)
