"""Numbers that the workers and their supervisor share, in memory that is mapped before they fork.

Each number has one writer, so nothing is locked. A worker that replaces a dead one takes over its seat
and counts on from there, so totals never fall. No file is involved, so none is left behind.
"""

import json
import mmap
from collections.abc import Iterator

import numpy as np

from dcn.compiled import Doubles

Key = tuple[str, ...]

# A seat's status. The supervisor writes the first three and the worker the rest.
PID, RESTARTS, GIVEN, CLOSED, VERSION, _KEYS_END = range(6)

# Pages that are never touched cost nothing, so these can be generous.
_STATUS_BYTES, _KEYS_BYTES, _CELLS_BYTES = 64, 4 * 2**20, 4 * 2**20


class Seat:
    """One worker's status, and its counters: named runs of cells, which are added and never removed."""

    def __init__(self) -> None:
        memory = memoryview(mmap.mmap(-1, _STATUS_BYTES + _KEYS_BYTES + _CELLS_BYTES))
        self.status = memory[:_STATUS_BYTES].cast("q")
        self._keys = memory[_STATUS_BYTES : _STATUS_BYTES + _KEYS_BYTES]  # a JSON line for each run
        self._cells = np.frombuffer(memory[-_CELLS_BYTES:], np.float64)
        self._runs: dict[Key, Doubles] = {}
        self._keys_read = self._cells_used = 0

    @property
    def connections(self) -> int:
        return self.status[GIVEN] - self.status[CLOSED]

    def counters(self, key: Key, size: int = 1) -> Doubles:
        """The run of that name, for the seat's own worker to add to."""
        if key not in self.runs():
            line = json.dumps([size, *key]).encode() + b"\n"
            end = self._keys_read + len(line)
            if end > _KEYS_BYTES or self._cells_used + size > len(self._cells):
                return np.zeros(size)  # out of room: losing a count is better than failing a request
            self._keys[self._keys_read : end] = line
            self.status[_KEYS_END] = end  # last, so that a reader never meets half a line
        return self.runs()[key]

    def runs(self) -> dict[Key, Doubles]:
        end = self.status[_KEYS_END]
        for line in bytes(self._keys[self._keys_read : end]).splitlines():
            size, *key = json.loads(line)
            self._runs[tuple(key)] = self._cells[self._cells_used : self._cells_used + size]
            self._cells_used += size
        self._keys_read = end
        return self._runs


class Board:
    current: "Board | None" = None  # set in a worker; an app that runs any other way has a board of its own

    def __init__(self, workers: int = 1) -> None:
        self.seats = [Seat() for _ in range(workers)]
        self.own = self.seats[0]

    def sit(self, seat: Seat) -> None:
        self.own, Board.current = seat, self

    def totals(self, kind: str) -> Iterator[tuple[Key, Doubles]]:
        """Each run whose key starts with `kind`, summed over the workers, with the rest of its key."""
        totals: dict[Key, Doubles] = {}
        for seat in self.seats:
            for key, cells in seat.runs().items():
                if key[0] == kind:
                    totals[key[1:]] = totals.get(key[1:], 0.0) + cells
        return iter(sorted(totals.items()))
