"""One loaded version, and the one scoring call behind every route, command and protocol."""

import math
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dcn import store
from dcn.batch import PRESENT, Batch
from dcn.compiled import Doubles, Integers, Singles, compiled
from dcn.encoder import Encoder
from dcn.errors import ModelError
from dcn.graph import Graph, large_table, sides_of
from dcn.manifest import GRAPH_FILE, Manifest
from dcn.requests import RequestReader
from dcn.vocabulary import load_index

LARGEST_LOGIT = 30.0  # keeps every probability strictly between 0 and 1


@dataclass(slots=True)
class Scores:
    probabilities: Doubles  # [rows] for clicks, [rows, classes] for several classes
    counts: Integers  # [features, 3]: rows that were missing, unknown and out of range
    absent: list[str]  # features that training never saw missing, and that no row named


class Predictor:
    """Scores raw features in this process, exactly as the service does. Threads may share one."""

    def __init__(self, path: Path, manifest: Manifest, threads: int = 1) -> None:
        """Open a version's folder without checking its files: `load` is the usual way."""
        self.path, self.manifest, self.names = path, manifest, manifest.names
        features = (*manifest.features, *manifest.fixed)
        self._index = load_index(path)
        self._graph = Graph(path / GRAPH_FILE, threads, large_table(path, manifest))
        self._encoders = {
            side: Encoder(features, self._index, at, manifest.fills)
            for side, at in sides_of(features).items()
        }
        self._counts_shape = len(features), 3
        self._required = [at for at, feature in enumerate(manifest.features) if not feature.ever_missing]
        self._outputs = 1 if manifest.label.task == "binary" else len(manifest.label.classes)

    @classmethod
    def load(cls, model: str | os.PathLike[str], threads: int = 1) -> "Predictor":
        """Open a model's active version, or one version's folder, once its files and scores check out."""

        def open_version(path: Path) -> "Predictor":
            predictor = cls(path, store.verify(path), threads)
            predictor.replay_checks()
            return predictor

        return store.open_active(Path(model), open_version)

    def replay_checks(self) -> None:
        """Raise unless the stored requests still get their stored scores."""
        for check in self.manifest.checks:
            gap = float(np.abs(self.predict(check.instances) - np.array(check.scores)).max())
            if not gap <= check.tolerance:
                raise ModelError(f"{self.path} scores its stored requests {gap:.2g} away from their scores")

    def predict(self, instances: Any, context: Mapping[str, Any] | None = None) -> Doubles:
        """The click probability of each candidate, or a row of probabilities if there are several classes.

        `instances` is a list of dicts, a dict of columns, or a pandas, Polars or Arrow table.
        """
        if isinstance(instances, Mapping):
            batches = self._reader.read_objects(columns=instances, context=context)
        elif isinstance(instances, Sequence):
            batches = self._reader.read_objects(instances=instances, context=context)
        else:
            from dcn.tables import table_batches  # pyarrow is slow to import, and servers never need it

            batches = table_batches(instances, self.names, self.manifest.accepted, context)
        return self.score(batches).probabilities

    def score(self, batches: Iterable[Batch]) -> Scores:
        """Score batches whose first columns are `names`."""
        steps = self.steps(batches)
        try:
            while True:
                next(steps)
        except StopIteration as done:
            scores: Scores = done.value
            return scores

    def steps(self, batches: Iterable[Batch]) -> Generator[None, None, Scores]:
        """`score` as a generator that yields between blocks, where a server can let other requests in."""
        parts: list[Doubles] = []
        total, absent = None, self._required
        for batch in batches:
            if not batch.rows:  # a reader's way to pause
                yield
                continue
            if parts:
                yield
            if self.manifest.fixed:  # whatever columns follow the features, these are not read
                batch.layout, whole = batch.layout[: len(self.names)], batch.layout
            counts = np.empty(self._counts_shape, np.int64)
            sides = {
                side: encoder.encode(
                    batch, counts, 1 if side == "context" and not encoder.varies(batch) else None
                )
                for side, encoder in self._encoders.items()
            }
            if self.manifest.fixed:
                batch.layout = whole
            done = 0
            for logits in self._graph.logits(sides, batch.rows):
                parts.append(probabilities_of(logits))
                done += len(logits)
                if done < batch.rows:
                    yield
            total = counts if total is None else total + counts
            present = batch.layout[:, PRESENT].tolist()
            absent = [at for at in absent if not present[at]] if 0 in present else []
        if total is None:
            total, absent, parts = np.zeros(self._counts_shape, np.int64), [], [np.empty((0, self._outputs))]
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts)
        probabilities = joined.ravel() if self._outputs == 1 else joined
        return Scores(probabilities, total[: len(self.names)], [self.names[at] for at in absent])

    @cached_property
    def encoder(self) -> Encoder:
        """All served features side by side, to show how values were read."""
        return Encoder(self.manifest.features, self._index)

    @cached_property
    def _reader(self) -> RequestReader:
        return RequestReader(self.names, self.manifest.accepted)


@compiled
def probabilities_of(logits: Singles) -> Doubles:
    """The sigmoid of one column, or the softmax of several. onnxruntime's own can stray below zero."""
    rows, outputs = logits.shape
    probabilities = np.empty((rows, outputs))
    for row in range(rows):
        if outputs == 1:
            probabilities[row, 0] = 1 / (
                1 + math.exp(-min(max(logits[row, 0], -LARGEST_LOGIT), LARGEST_LOGIT))
            )
            continue
        largest, total = -math.inf, 0.0
        for output in range(outputs):
            largest = max(largest, logits[row, output])
        for output in range(outputs):
            probabilities[row, output] = math.exp(max(logits[row, output] - largest, -LARGEST_LOGIT))
            total += probabilities[row, output]
        for output in range(outputs):
            probabilities[row, output] /= total
    return probabilities
