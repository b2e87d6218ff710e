"""Score whole files on every core, in their order and in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from dcn.batch import Batch
from dcn.compiled import Doubles, Integers
from dcn.cpus import available_cpus
from dcn.encoder_loop import MISSING, UNKNOWN
from dcn.errors import DataError
from dcn.files import model_log, nearest_column, scoring_batches
from dcn.predictor import Predictor
from dcn.threads import map_in_order

T = TypeVar("T")

_MOST_THREADS = 8  # the reading of the files cannot feed more
_SURPRISE = 0.3  # the rise in a feature's missing or unknown share that is worth a warning
_FEWEST_ROWS = 100  # for a share to mean anything


class Job:
    """One pass of a model over some files."""

    def __init__(
        self, predictor: Predictor, paths: Sequence[Path], on_progress: Callable[[float], None] | None = None
    ) -> None:
        self.predictor, self.log = predictor, model_log(paths, predictor.manifest)
        self.rows, self._on_progress = 0, on_progress
        self._counts = np.zeros((len(predictor.names), 3), np.int64)

    def column(self, name: str, purpose: str) -> str:
        """The files' own spelling of a column that they must have."""
        found = self.log.find(name)
        if found is None:
            raise DataError(f"{purpose}: there is no column {name!r}; {nearest_column(name, self.log.names)}")
        return found

    def run(self, extra: Sequence[str], finish: Callable[[Batch, Doubles], T]) -> Iterator[T]:
        """What `finish` makes of each batch and its scores. `extra` are the batch's last columns."""

        def work(batch: Batch) -> tuple[T, int, Integers]:
            scores = self.predictor.score([batch])
            return finish(batch, scores.probabilities), batch.rows, scores.counts

        # Threads are enough: the encoder, onnxruntime and Arrow all let go of the interpreter's lock.
        batches = scoring_batches(self.log, self.predictor.manifest, extra)
        for result, rows, counts in map_in_order(work, batches, min(available_cpus(), _MOST_THREADS)):
            self.rows, self._counts = self.rows + rows, self._counts + counts
            if self._on_progress:
                self._on_progress(self.log.progress)
            yield result

    def surprises(self) -> list[str]:
        """Features that were missing or unknown unusually often, as when two columns are swapped."""
        found = []
        for feature, counts in zip(self.predictor.manifest.features, self._counts, strict=True):
            for state, at, usual in (
                ("missing", MISSING, feature.rates.missing),
                ("unknown", UNKNOWN, feature.rates.unknown),
            ):
                if self.rows >= _FEWEST_ROWS and (share := counts[at] / self.rows) > usual + _SURPRISE:
                    found.append(f"{feature.name!r} is {state} in {share:.0%} of rows; {usual:.0%} is usual.")
        return found
