"""Choosing between float32 and int8, on what each exported graph really scores."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dcn.compiled import Doubles, Ids, Singles
from dcn.encoder import Encoded
from dcn.evaluation import row_losses
from dcn.graph import Graph
from dcn.manifest import GRAPH_FILE
from dcn.predictor import probabilities_of
from dcn_training.cache import Cache
from dcn_training.export import by_side
from dcn_training.weights import Model

LOSS_RISE, MEAN_DRIFT, LOGIT_MOVE = 0.0005, 0.005, 0.05
FEWEST_ROWS = 2000  # with fewer, chance alone would decide from one night to the next
SAME_SCORE = 1e-5


def flat(probabilities: Doubles) -> Doubles:
    return probabilities[:, 0] if probabilities.shape[1] == 1 else probabilities


@dataclass(frozen=True)
class Scored:
    logits: Singles
    labels: Ids
    weights: Singles

    @property
    def probabilities(self) -> Doubles:
        return flat(probabilities_of(self.logits))

    def means(self) -> Doubles:
        return np.atleast_1d(np.average(self.probabilities, axis=0, weights=self.weights))

    def loss(self) -> float:
        return float(np.average(row_losses(self.labels, self.probabilities), weights=self.weights))


class Exported:
    """A written graph, scoring rows that were encoded for training."""

    def __init__(self, folder: Path, model: Model, threads: int) -> None:
        self._graph, self._model = Graph(folder / GRAPH_FILE, threads), model

    def logits(self, encoded: Encoded) -> Singles:
        return np.concatenate(list(self._graph.logits(by_side(self._model, encoded), len(encoded.ids))))

    def probabilities(self, encoded: Encoded) -> Doubles:
        return flat(probabilities_of(self.logits(encoded)))

    def score(self, rows: Cache) -> Scored:
        parts = [(self.logits(block.encoded), block.labels, block.weights) for block in rows.blocks()]
        return Scored(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))

    def depends_on_neighbours(self, rows: Cache) -> bool:
        """Rounding turns a last-bit difference between batch sizes into one that callers would see."""
        block = rows.sample(64)
        alone = [self.probabilities(block.take(np.array([row])).encoded)[0] for row in range(len(block))]
        return bool(np.abs(self.probabilities(block.encoded) - alone).max() > SAME_SCORE)


def objection_to_int8(exact: Scored, rounded: Scored) -> str | None:
    rise = rounded.loss() / exact.loss() - 1
    drift = float(np.abs(rounded.means() / exact.means() - 1).max())
    move = float(np.quantile(np.abs(rounded.logits - exact.logits), 0.99))
    if rise >= LOSS_RISE:
        return f"int8 raises the log loss by {rise:.3%}, and the limit is {LOSS_RISE:.2%}"
    if drift > MEAN_DRIFT:
        return f"int8 moves the mean prediction by {drift:.2%}, and the limit is {MEAN_DRIFT:.1%}"
    if move >= LOGIT_MOVE:
        return f"int8 moves 1% of the logits by {move:.3f} or more, and the limit is {LOGIT_MOVE}"
    return None
