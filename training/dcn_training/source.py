"""The log as batches, with each row marked for training, for validation or for neither."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcn import labels, values
from dcn.batch import Batch
from dcn.compiled import Doubles
from dcn.errors import DataError
from dcn.features import Feature
from dcn_training.plan import Plan
from dcn_training.progress import Progress

Mask = NDArray[np.bool_]
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(slots=True)
class Part:
    batch: Batch  # the features come first
    label_column: int
    weights: Doubles
    train: Mask
    valid: Mask
    logged: Mask  # the training rows before any negative was dropped
    progress: float


class Reservoir:
    """A uniform sample of at most `limit` rows of a stream of any length."""

    def __init__(self, limit: int) -> None:
        self._limit, self._share, self._random = limit, 1.0, np.random.default_rng(0)
        self._parts: list[NDArray[Any]] = []

    def add(self, rows: NDArray[Any]) -> None:
        self._parts.append(rows[self._random.random(len(rows)) < self._share])
        while sum(map(len, self._parts)) > self._limit:
            kept, self._share = self.rows(), self._share / 2
            self._parts = [kept[self._random.random(len(kept)) < 0.5]]

    def rows(self) -> NDArray[Any]:
        return np.concatenate(self._parts) if self._parts else np.empty(0)


@dataclass(frozen=True)
class Source:
    """Validation rows are the `--valid` files, else those from `cut` on, else an even spread.

    That spread depends on a row's place alone, so a log that is trained on again holds out the same rows.
    """

    plan: Plan
    features: Sequence[Feature]
    cut: float | None = None
    latest_only: bool = False  # train on the rows from `cut` on, and validate on none

    @classmethod
    def of(cls, plan: Plan, features: Sequence[Feature], progress: Progress) -> "Source":
        data = plan.settings.data
        if data.time is None or plan.valid_log is not None:
            return cls(plan, features)
        sample = Reservoir(400_000)
        with progress.bar("read", "Finding the latest rows") as advance:
            for batch in plan.log.batches([data.time]):
                sample.add(_times(batch, 0))
                advance(batch.rows, plan.log.progress)
        times = np.sort(sample.rows())
        if not len(times) or times[0] == times[-1]:
            raise DataError(f"{data.time!r} has only one time, so there are no latest rows to validate on")
        return cls(
            plan, features, max(times[int(len(times) * (1 - data.valid_share))], times[times > times[0]][0])
        )

    @property
    def is_random(self) -> bool:
        return self.cut is None and self.plan.valid_log is None

    def latest(self) -> "Source":
        return replace(self, latest_only=True)

    def parts(self, extra: Sequence[str] = ()) -> Iterator[Part]:
        """`extra` columns are read as well, where a file has them."""
        plan, data = self.plan, self.plan.settings.data
        needed = [*(feature.name for feature in self.features), plan.label, data.weight, data.time]
        names = list(dict.fromkeys(name for name in (*needed, *extra) if name))
        optional = [name for name in names if name not in needed]
        label, random = names.index(plan.label), np.random.default_rng(plan.settings.training.seed)
        for log in filter(None, (plan.log, plan.valid_log)):
            for batch in log.batches(names, optional=optional):
                weights = (
                    labels.weights_of(batch, names.index(data.weight)) if data.weight else np.ones(batch.rows)
                )
                if plan.valid_log is not None:
                    held = np.full(batch.rows, log is plan.valid_log)
                elif self.cut is not None:
                    held = _times(batch, names.index(str(data.time))) >= self.cut
                else:
                    held = (batch.first_row + 1 + np.arange(batch.rows)) * _GOLDEN % 1 < data.valid_share
                logged, valid = (held, np.zeros_like(held)) if self.latest_only else (~held, held)
                train = logged = logged & (weights > 0)
                if (share := plan.settings.training.sample_negatives) < 1:
                    train = logged & (
                        labels.likely_clicks(batch, label) | (random.random(batch.rows) < share)
                    )
                done = log.progress if log is plan.log else 1.0
                yield Part(batch, label, weights, train, valid & (weights > 0), logged, done)


def _times(batch: Batch, column: int) -> Doubles:
    """Any numbers will do for ordering, such as the number of the day."""
    times, unread = values.try_reading(batch, column)
    if len(unread):
        times = values.seconds(batch, column)
    if len(missing := np.flatnonzero(np.isnan(times))):
        raise batch.refusal(column, int(missing[0]), "the time is missing")
    return times
