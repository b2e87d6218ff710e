"""One field's embedding table, and how a field's ids become vectors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from dcn.compiled import Ids, Integers, Singles
from dcn.encoder import Encoded
from dcn.features import FIRST_VALUE_ROW, STEPS, Feature, Field
from dcn_training.settings import ModelSettings
from dcn_training.statistics import STATISTICS, describe_table

NO_ROWS = np.empty((0, 0), np.float32)


@dataclass
class Table:
    """A value's vector is its own row, plus its statistics times the table's last rows.

    Rare values have too few examples to learn a row of their own, but their statistics place them
    beside other values that are as common and as often clicked. The export adds the two, so serving
    pays nothing for this.
    """

    field: Field
    weights: Singles
    tallies: Singles  # each value's weighted examples and clicks, or no rows if statistics are not used
    stepped: bool  # the rows are quantiles, and an id is a step between two of them
    frozen: bool  # one-hot

    @classmethod
    def blank(cls, field: Field, feature: Feature, settings: ModelSettings) -> "Table":
        stepped = feature.kind == "numeric"
        rows = 2 + (field.rows - 2) // STEPS if stepped else field.rows
        values = max(1, rows - FIRST_VALUE_ROW)
        counted = feature.kind in ("categorical", "multi")
        if counted and values <= settings.one_hot:
            return cls(field, np.eye(rows, dtype=np.float32), NO_ROWS, stepped, frozen=True)
        width = round(6 * values**0.25) if settings.embedding_dim == "paper" else settings.embedding_dim
        weights = np.zeros((rows + STATISTICS * counted, width), np.float32)
        return cls(
            field, weights, np.zeros((rows, 2), np.float32) if counted else NO_ROWS, stepped, frozen=False
        )

    @property
    def width(self) -> int:
        return int(self.weights.shape[1])

    def vectors(self, click_rate: float) -> Singles:
        """The vector of each of the field's ids."""
        if self.stepped:
            steps = np.arange(self.field.rows - 1) / STEPS
            knots = self.weights[1:]
            between = [np.interp(steps, np.arange(len(knots)), column) for column in knots.T]
            return np.concatenate([self.weights[:1], np.stack(between, 1)], dtype=np.float32)
        if not len(self.tallies):
            return self.weights
        own, directions = torch.from_numpy(self.weights).split([len(self.tallies), STATISTICS])
        statistics = torch.from_numpy(describe_table(self.tallies, click_rate))
        vectors: Singles = own.clone().addmm_(statistics, directions).numpy()  # in place: no autocast
        return vectors


def ids_by_field(fields: Sequence[Field], encoded: Encoded) -> Iterator[tuple[Ids, Integers]]:
    """Each field's ids and the offsets of its rows among them."""
    singles, lists = iter(np.ascontiguousarray(encoded.ids.T)), iter(encoded.lists)
    one_each = np.arange(len(encoded.ids) + 1)
    for field in fields:
        if field.is_list:
            ragged = next(lists)
            yield ragged.ids, ragged.offsets
        else:
            yield next(singles), one_each


def embed(fields: Sequence[Field], vectors: Sequence[Singles], encoded: Encoded) -> torch.Tensor:
    """The fields' vectors side by side, a list giving its mean, in plain PyTorch."""
    parts = [torch.empty(len(encoded.ids), 0)]
    for field, table, (ids, offsets) in zip(fields, vectors, ids_by_field(fields, encoded), strict=True):
        rows, weights = torch.from_numpy(ids - field.first_row).long(), torch.from_numpy(table)
        if field.is_list:
            parts.append(torch.nn.functional.embedding_bag(rows, weights, torch.from_numpy(offsets[:-1])))
        else:
            parts.append(weights.index_select(0, rows))
    return torch.cat(parts, 1)
