"""Several processes under `torchrun`. Each holds the whole model, and sends only what a step touched."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import distributed

from dcn.errors import DcnError
from dcn_training.blocks import offsets_of
from dcn_training.embeddings import Gradients


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """The leader evaluates, checkpoints and publishes."""
        return self.rank == 0

    def gather(self, value: int | float) -> list[Any]:
        """Every rank's value."""
        mine = torch.tensor([value], dtype=torch.int64 if isinstance(value, int) else torch.float64)
        return [part.item() for part in self._all_gather(mine)]

    def sum(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            with _lost_rank_is_an_error():
                distributed.all_reduce(tensor)

    def exchange(self, mine: Sequence[Gradients]) -> list[Sequence[Gradients]]:
        """Every rank's touched rows and their gradients, in one message each."""
        if self.size == 1 or not mine:
            return [mine]
        widths = np.array([gradients.shape[1] for _, gradients in mine])
        counts = [part.numpy() for part in self._all_gather(torch.tensor([len(rows) for rows, _ in mine]))]
        message = np.concatenate([array.view(np.int32).ravel() for pair in mine for array in pair])
        longest = max(int(count @ (1 + widths)) for count in counts)
        messages = self._all_gather(torch.from_numpy(np.pad(message, (0, longest - len(message)))))
        return [
            [
                (words[at : at + rows], words[at + rows : stop].view(np.float32).reshape(rows, width))
                for rows, width, at, stop in zip(count, widths, ends, ends[1:], strict=False)
            ]
            for count, words in zip(counts, (part.numpy() for part in messages), strict=True)
            for ends in [offsets_of(count * (1 + widths))]
        ]

    def _all_gather(self, mine: torch.Tensor) -> list[torch.Tensor]:
        if self.size == 1:
            return [mine]
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        with _lost_rank_is_an_error():
            distributed.all_gather(parts, mine)
        return parts


@contextlib.contextmanager
def _lost_rank_is_an_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DcnError(f"another rank was lost, so nothing is published: {error}") from None


@contextlib.contextmanager
def joined_ranks() -> Iterator[Ranks]:
    """Join the job that `torchrun` describes in the environment, if there is one."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Ranks()
        return
    with _lost_rank_is_an_error():
        distributed.init_process_group("gloo", timeout=timedelta(minutes=30))  # the tables are in host memory
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
