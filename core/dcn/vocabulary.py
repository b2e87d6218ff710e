"""Known values: one flat hash table for all features, mapped from disk and shared by every worker.

Entries hold a value's 64-bit key and not its text. With ten million values, an unknown one is taken
for a known one about once in 10**12 lookups.
"""

from pathlib import Path

import numpy as np

from dcn.compiled import Ids, Integers, address_of, compiled, inlined, word_at
from dcn.features import UNKNOWN_ROW

INDEX_FILE = "vocabulary.npy"
ENTRY_BYTES = 16
_COMMON_ROWS = 2048


def build_index(keys: Integers, rows: Ids) -> Integers:
    """Pairs of key and row within its feature, at most half full. A key of 0 marks a free entry."""
    index = np.zeros((2 * len(keys) + 1, 2), np.int64)
    _insert(index, keys, rows)
    index.flags.writeable = False
    return index


def load_index(version: Path) -> Integers:
    return np.asarray(np.load(version / INDEX_FILE, mmap_mode="r"))


@inlined
def home_of(key: int, entries: int) -> int:
    """Where the search for a key starts: its top bits, scaled to the table without a division."""
    return (((key >> 33) & 0x7FFFFFFF) * entries) >> 31


@inlined
def entry_of(index: Integers, key: int) -> int:
    """The entry that holds `key`, or the free one where it would go."""
    entry = home_of(key, len(index))
    while index[entry, 0] != key and index[entry, 0] != 0:
        entry = entry + 1 if entry + 1 < len(index) else 0
    return entry


@inlined
def row_of(table: int, entries: int, key: int) -> int:
    """`table` is the index's address, since passing the array would count references for every value."""
    entry, end = table + ENTRY_BYTES * home_of(key, entries), table + ENTRY_BYTES * entries
    if entry + ENTRY_BYTES < end:  # a value is often one past its home, which a branch would not foresee
        entry += ENTRY_BYTES * (word_at(entry + ENTRY_BYTES) == key)
    while word_at(entry) != key:
        if not word_at(entry):
            return UNKNOWN_ROW
        entry = entry + ENTRY_BYTES if entry + ENTRY_BYTES < end else table
    return word_at(entry + 8)


@compiled
def _insert(index: Integers, keys: Integers, rows: Ids) -> None:
    for common in (True, False):  # the values that most lookups ask for get their home entries
        for position in range(len(keys)):
            if (rows[position] < _COMMON_ROWS) == common:
                entry = entry_of(index, keys[position])
                index[entry, 0], index[entry, 1] = keys[position], rows[position]


@compiled
def find_rows(index: Integers, keys: Integers) -> Ids:
    rows = np.empty(len(keys), np.int32)
    for position in range(len(keys)):
        rows[position] = row_of(address_of(index), len(index), keys[position])
    return rows
