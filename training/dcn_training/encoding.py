"""The second pass: every row is encoded once, into the caches that the epochs read."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dcn import labels
from dcn.batch import Batch
from dcn.compiled import Doubles, Integers
from dcn.encoder import Encoder
from dcn.errors import DataError
from dcn.evaluation import weights_before_sampling
from dcn.features import Rates
from dcn_training.blocks import Block
from dcn_training.cache import Cache
from dcn_training.fitting import Survey
from dcn_training.optimiser import clicks_of
from dcn_training.progress import Progress
from dcn_training.ranks import Ranks
from dcn_training.rawrows import take_rows
from dcn_training.source import Source
from dcn_training.statistics import tally
from dcn_training.tables import ids_by_field
from dcn_training.weights import Model

RAW_VALUES = 2_000_000  # of the validation rows that are also kept unencoded


@dataclass
class RawSample:
    """Validation rows as they were read, to check the export and to score with another version."""

    batches: list[Batch] = field(default_factory=list)
    labels: list[Integers] = field(default_factory=list)
    weights: list[Doubles] = field(default_factory=list)


@dataclass
class Rows:
    train: Cache  # this rank's share
    valid: Cache  # the leader's alone; its weights undo the sampling of negatives
    raw: RawSample
    class_shares: Doubles  # in the world, from all rows
    train_shares: Doubles  # as training sees them
    rates: list[Rates]


def encode_log(
    source: Source, found: Survey, model: Model, folder: Path, ranks: Ranks, progress: Progress
) -> Rows:
    """Fill the caches, and add the training rows to the tallies of the model's tables."""
    plan, schema = source.plan, found.schema
    encoder, fields = Encoder(schema.features, schema.index), [table.field for table in model.tables]
    width, seed = len(schema.features) + len(fields) + 2, plan.settings.training.seed
    train = Cache(folder / "train", found.train_rows // ranks.size * width, seed)
    valid = Cache(folder / "valid", found.valid_rows * width, seed)
    raw, random = RawSample(), np.random.default_rng(0)
    raw_share = RAW_VALUES / len(schema.features) / (found.valid_rows or found.train_rows)
    totals, counts = np.zeros((2, len(schema.label.classes))), np.zeros((len(schema.features), 3), np.int64)
    compared = (*plan.active.manifest.features, *plan.active.manifest.fixed) if plan.active else ()
    dealt = 0
    with progress.bar("encode", "Encoding") as advance:
        for part in source.parts([feature.name for feature in compared]):
            batch, classes = part.batch, labels.classes_of(schema.label, part.batch, part.label_column)
            weights = part.weights / found.mean_weight
            block = Block(encoder.encode(batch), classes, weights.astype(np.float32))
            world = weights
            if plan.settings.data.negatives_kept < 1:
                world = weights_before_sampling(classes, weights, plan.settings.data.negatives_kept)
            totals[0] += np.bincount(classes, world * (part.logged | part.valid), totals.shape[1])
            totals[1] += np.bincount(classes, weights * part.train, totals.shape[1])

            learned = block.take(np.flatnonzero(part.train))
            clicks = clicks_of(learned, model)
            for table, ids in zip(model.tables, ids_by_field(fields, learned.encoded), strict=True):
                if len(table.tallies):
                    tally(table.tallies, *ids, table.field.first_row, clicks, learned.weights)
            # Rows are dealt in turn, so uneven files still give every rank the same work.
            mine = np.arange((ranks.rank - dealt) % ranks.size, len(learned), ranks.size)
            train.add(learned if ranks.size == 1 else learned.take(mine))
            dealt += len(learned)

            if ranks.leads:
                held = np.flatnonzero(part.valid)
                valid.add(Block(block.encoded, classes, world.astype(np.float32)).take(held))
                shown = held if found.valid_rows else np.flatnonzero(part.train)
                if len(shown := shown[random.random(len(shown)) < raw_share]):
                    raw.batches.append(take_rows(batch, shown))
                    raw.labels.append(classes[shown].astype(np.int64))
                    raw.weights.append(world[shown])
                    encoder.encode(raw.batches[-1], states := np.empty_like(counts))
                    counts += states
            advance(batch.rows, part.progress)
        train.flush()
        valid.flush()
    if dealt != found.train_rows:
        raise DataError("the log changed while it was being read")
    if np.count_nonzero(totals[1]) < 2:
        raise DataError(
            f"the rows left to train on all have the same {plan.label!r}; give more rows, or --valid"
        )
    shares = counts / max(1, sum(batch.rows for batch in raw.batches))
    rates = [
        Rates(missing=feature.rates.missing, unknown=unknown, out_of_range=outside)
        for feature, (_, unknown, outside) in zip(schema.features, shares, strict=True)
    ]
    return Rows(train, valid, raw, totals[0] / totals[0].sum(), totals[1] / totals[1].sum(), rates)
