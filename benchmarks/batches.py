"""Shuffled batches for the peers, cut from arrays: much faster than their own row-by-row loaders."""

from collections.abc import Iterator

import numpy as np
import torch


def shuffled_batches(
    columns: dict[str, np.ndarray], labels: np.ndarray, size: int
) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
    order = torch.randperm(len(labels)).numpy()
    for rows in np.split(order, range(size, len(order) - 1, size)):  # batch norm can't take a last single row
        inputs = {name: torch.from_numpy(values[rows]) for name, values in columns.items()}
        yield inputs, torch.from_numpy(labels[rows])
