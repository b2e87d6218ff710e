"""Epochs, early stopping and checkpoints."""

import json
import math
import time
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load_file

from dcn.errors import DataError
from dcn.manifest import Epoch
from dcn_training.cache import Cache
from dcn_training.optimiser import Optimiser, row_losses
from dcn_training.progress import Progress
from dcn_training.ranks import Ranks
from dcn_training.recipe import Recipe
from dcn_training.settings import ModelSettings
from dcn_training.weights import Model, save_arrays

PROGRESS = 2e-4  # an epoch that lowers the validation loss by a smaller share has made none


class Loop:
    def __init__(self, model: Model, recipe: Recipe, ranks: Ranks, progress: Progress, scratch: Path) -> None:
        self.best = model
        self.epochs: list[Epoch] = []
        self._optimiser = Optimiser(model, recipe, ranks)
        self._recipe, self._ranks, self._progress, self._scratch = recipe, ranks, progress, scratch

    def run(self, train: Cache, valid: Cache, checkpoint: Path | None) -> None:
        """Train until progress stops. With no validation rows, the last epoch is the best."""
        while not self._finished():
            number, began = len(self.epochs) + 1, time.perf_counter()
            rows, train_loss = train.rows * self._ranks.size, self._train_epoch(train, number)
            with self._progress.timed("train"):
                model = self._optimiser.averaged()
            seconds = time.perf_counter() - began
            with self._progress.timed("evaluate"), self._recipe.autocast():
                own = _mean_loss(model, valid) if valid.rows and self._ranks.leads else -1.0
                valid_loss = self._ranks.gather(own)[0]
            if not math.isfinite(valid_loss):
                raise DataError("training diverged; try a lower learning_rate")
            if valid_loss < 0 or valid_loss < min(self._losses(), default=math.inf):
                self.best = model
            del model  # unless it is the best, its tables need not stay for another epoch
            measured = None if valid_loss < 0 else valid_loss
            self.epochs.append(Epoch(rows=rows, seconds=seconds, train_loss=train_loss, valid_loss=measured))
            held_out = "" if measured is None else f", validation {measured:.5f}"
            self._progress.say(
                f"Epoch {number}: loss {train_loss:.5f}{held_out}, {rows / seconds:,.0f} rows a second"
            )
            if checkpoint and self._ranks.leads and not self._finished():
                with self._progress.timed("checkpoint"):
                    self._save(checkpoint)

    def _losses(self) -> list[float]:
        return [epoch.valid_loss for epoch in self.epochs if epoch.valid_loss is not None]

    def _finished(self) -> bool:
        losses, patience = self._losses(), self._recipe.patience
        stalled = len(losses) > patience and min(losses[-patience:]) > min(losses[:-patience]) * (
            1 - PROGRESS
        )
        return stalled or len(self.epochs) >= self._recipe.epochs

    def _train_epoch(self, train: Cache, number: int) -> float:
        recipe = self._recipe
        # Seeded afresh each epoch, so that a resumed run is the run that was interrupted.
        random = np.random.default_rng([recipe.seed, number, self._ranks.rank])
        torch.manual_seed(int(random.integers(2**63)))
        self._optimiser.begin_epoch(recipe.averaged_steps(number))
        total, rows = 0.0, 0
        with self._progress.bar("train", f"Epoch {number}", summary=False) as advance:
            for block in train.shuffled(recipe.steps, random):
                total += self._optimiser.step(block, random) * len(block)
                rows += len(block)
                advance(len(block) * self._ranks.size, rows / train.rows)
        if not math.isfinite(total):
            raise DataError("training diverged; try a lower learning_rate")
        return total / rows

    def _save(self, checkpoint: Path) -> None:
        epochs = json.dumps([epoch.model_dump() for epoch in self.epochs]).encode()
        arrays = self.best.arrays() | self._optimiser.arrays() | {"epochs": np.frombuffer(epochs, np.uint8)}
        save_arrays(arrays, self._scratch / "checkpoint")
        (self._scratch / "checkpoint").replace(checkpoint)

    def resume(self, checkpoint: Path, settings: ModelSettings) -> None:
        """Continue from the last finished epoch of the same run, if every rank can read it."""
        try:
            arrays = load_file(checkpoint)
            epochs = [Epoch(**epoch) for epoch in json.loads(arrays["epochs"].tobytes())]
        except (OSError, SafetensorError):
            epochs = []
        if set(self._ranks.gather(len(epochs))) == {len(epochs)} and epochs:
            self.epochs, self.best = epochs, Model.from_arrays(self.best.schema, settings, arrays)
            self._optimiser.restore(arrays)
            self._progress.say(f"Resuming after epoch {len(epochs)}.")


def _mean_loss(model: Model, valid: Cache) -> float:
    total = weight = 0.0
    for block in valid.blocks():
        losses = row_losses(torch.from_numpy(model.logits(block.encoded)), torch.from_numpy(block.labels))
        total += float((losses.numpy() * block.weights).sum(dtype=np.float64))
        weight += float(block.weights.sum(dtype=np.float64))
    return total / weight if weight else -1.0
