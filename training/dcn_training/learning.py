"""From a log to a trained model: fit the features, encode the rows, run the epochs."""

import dataclasses
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dcn.errors import DataError
from dcn.manifest import Epoch
from dcn_training.encoding import Rows, encode_log
from dcn_training.export import encode_fixed
from dcn_training.fingerprints import Seen
from dcn_training.fitting import survey
from dcn_training.loop import Loop
from dcn_training.progress import Progress
from dcn_training.ranks import Ranks
from dcn_training.recipe import Recipe
from dcn_training.source import Source
from dcn_training.weights import Model

EPOCHS_WITHOUT_VALIDATION = 3


@dataclass(frozen=True)
class Workplace:
    scratch: Path
    ranks: Ranks
    device: torch.device
    progress: Progress


@dataclass
class Learned:
    model: Model
    rows: Rows
    train_rows: int
    epochs: list[Epoch]
    seen: Seen


def learn(
    source: Source, start: Model | None, seen: Seen, place: Workplace, checkpoint: Path | None
) -> Learned:
    """Train a new model, or continue from `start`, whose rows are on record in `seen`."""
    settings, ranks, progress = source.plan.settings, place.ranks, place.progress
    folder, seen = Path(tempfile.mkdtemp(dir=place.scratch)), Seen(seen.prints())
    found = survey(source, start.schema if start else None, seen, folder, progress)
    if len(set(ranks.gather(found.train_rows + int(seen.prints().sum(dtype=np.int64))))) > 1:
        raise DataError("the ranks read different rows; give every rank the same files")
    if found.train_rows < 2 * ranks.size:
        raise DataError(f"{found.train_rows} rows are too few for {ranks.size} ranks")
    encode_fixed(found.schema, settings.data.fixed)  # a mistake there should not wait for the export
    torch.manual_seed(settings.training.seed)
    model = (
        start.extended(found.schema, settings.model) if start else Model.blank(found.schema, settings.model)
    )
    rows = encode_log(source, found, model, folder, ranks, progress)
    if start is None:
        _start_at_the_base_rates(model, rows)

    recipe = Recipe.of(
        settings.training,
        found.train_rows,
        len(found.schema.values),
        source.plan.kept,
        bool(start),
        ranks.size,
        place.device,
    )
    if not found.valid_rows:
        epochs = 1 if source.latest_only else settings.training.epochs or EPOCHS_WITHOUT_VALIDATION
        recipe = dataclasses.replace(recipe, epochs=epochs)
    loop = Loop(model, recipe, ranks, progress, folder)
    if checkpoint:
        loop.resume(checkpoint, settings.model)
    loop.run(rows.train, rows.valid, checkpoint)
    loop.best.network.cpu()
    return Learned(loop.best, rows, found.train_rows, loop.epochs, seen)


def _start_at_the_base_rates(model: Model, rows: Rows) -> None:
    """Otherwise a model of rare clicks spends its first epoch learning that they are rare."""
    logs = np.log(rows.class_shares + 1e-9)
    if model.schema.label.task == "binary":
        model.click_rate, logs = float(rows.train_shares[1]), logs[1:] - logs[0]
    model.network.combination.bias.data = torch.tensor(logs, dtype=torch.float32)
