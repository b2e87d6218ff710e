"""The peers' inputs: ids, buckets and scaled numbers, all fitted on the training split alone."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from benchmarks.accuracy.datasets import Dataset


@dataclass
class Encoded:
    """One split. Id 0 is a rare or unknown value, a missing number or a list's padding."""

    labels: np.ndarray
    ids: dict[str, np.ndarray] = field(default_factory=dict)  # (rows,), or (rows, longest) for a list
    numbers: dict[str, np.ndarray] = field(default_factory=dict)


def encode(
    dataset: Dataset, frames: dict[str, pd.DataFrame], *, min_count: int, buckets: int
) -> tuple[dict[str, Encoded], dict[str, int]]:
    """Return each split, and the number of ids in each column."""
    train = frames["train"]
    splits = {split: Encoded(frame[dataset.label].to_numpy()) for split, frame in frames.items()}
    sizes = {}
    for name in dataset.categorical:
        counts = train[name].value_counts()
        known = counts.index[counts >= min_count]
        sizes[name] = len(known) + 1
        for split, frame in frames.items():
            splits[split].ids[name] = known.get_indexer(frame[name]) + 1
    for name in dataset.lists:
        known = pd.Index(train[name].explode().dropna().unique())
        sizes[name] = len(known) + 1
        for split, frame in frames.items():
            splits[split].ids[name] = padded(frame[name], known)
    for name in dataset.numeric(train):
        seen = train[name].dropna().to_numpy(float)
        flag = np.isin(seen, (0, 1)).all()
        scaled = _signed_log(seen) if _heavy_tailed(seen) else seen
        if buckets and not flag:
            edges = np.unique(np.quantile(seen, np.linspace(0, 1, buckets + 1)[1:-1]))
            sizes[f"{name}_bucket"] = len(edges) + 2
        for split, frame in frames.items():
            values = frame[name].to_numpy(float)
            if buckets and not flag:
                bucket = np.searchsorted(edges, values) + 1
                splits[split].ids[f"{name}_bucket"] = np.where(np.isnan(values), 0, bucket)
            if not flag:
                values = _signed_log(values) if scaled is not seen else values
                values = (values - scaled.mean()) / scaled.std()
            splits[split].numbers[name] = np.nan_to_num(values).astype(np.float32)
    return splits, sizes


def padded(lists: pd.Series, known: pd.Index) -> np.ndarray:
    """Each list's ids, counted from 1, and zeros after them."""
    values = lists.reset_index(drop=True).explode()
    places = values.groupby(level=0).cumcount().to_numpy()
    ids = np.zeros((len(lists), places.max() + 1), np.int64)
    ids[values.index, places] = known.get_indexer(values) + 1
    return ids


def _heavy_tailed(values: np.ndarray) -> bool:
    return values.max() > values.mean() + 10 * values.std()


def _signed_log(values: np.ndarray) -> np.ndarray:
    return np.sign(values) * np.log1p(np.abs(values))
