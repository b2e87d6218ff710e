"""A synthetic log in Criteo's raw form: no header, tabs, a label, 13 integers and 26 hexadecimal ids."""

import argparse
from pathlib import Path

import numpy as np
from numba import njit

NUMERIC = [f"I{i}" for i in range(1, 14)]
CATEGORICAL = [f"C{i}" for i in range(1, 27)]
COLUMNS = ["label", *NUMERIC, *CATEGORICAL]

# Rounded statistics of Criteo's columns, so that lines, gaps and tables have realistic sizes.
# fmt: off
NUMBER_MISSING = np.array([.45, 0, .21, .21, .03, .22, .04, 0, .04, .45, .04, .77, .21])
NUMBER_MEDIANS = np.array([1, 3, 6, 4, 2800, 32, 3, 7, 38, 1, 1, .5, 4])
ID_MISSING = np.array([0, 0, .04, .04, 0, .12, 0, 0, 0, 0, 0, .04, 0,
                       0, 0, .04, 0, 0, .44, .44, .04, .76, 0, .04, .44, .44])
ID_VALUES = np.array([560, 520, 50_000, 27_000, 140, 11, 8200, 260, 3, 12_600, 3900, 46_000, 2900,
                      26, 5500, 38_000, 10, 2700, 1300, 3, 43_000, 12, 14, 12_800, 52, 9700])
# fmt: on
BLOCK_ROWS = 50_000
LONGEST_LINE = 2 + 13 * 8 + 26 * 9
SCATTER = 2_147_483_647  # a prime, so that row * SCATTER % rows visits every row once
HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


def cardinalities(vocabulary: int, rows: int) -> np.ndarray:
    """Share `vocabulary` values among the 26 columns, none getting more than it has rows to show them in.

    Columns of a few values stay small, unless the others can't hold the rest.
    """
    if vocabulary < len(ID_VALUES):
        raise ValueError(f"The vocabulary needs at least {len(ID_VALUES)} values, one for each column")
    vocabulary = min(vocabulary, rows * len(ID_VALUES))
    sizes = np.ones(len(ID_VALUES), np.int64)
    while (left := vocabulary - sizes.sum()) > 0:
        shares = np.where(sizes < rows, ID_VALUES, 0)
        more = left * shares // shares.sum()
        if not more.any():
            more[shares.argmax()] = 1
        sizes = np.minimum(sizes + more, rows)
    return sizes


def write_log(path: Path, rows: int, vocabulary: int = 1_000_000, seed: int = 0) -> Path:
    """Write `rows` lines with `vocabulary` distinct ids, each at least once (at most 26 * rows of them).

    The ids and the rule behind the label don't depend on `seed`, so another seed gives held-out rows.
    """
    sizes = cardinalities(vocabulary, rows)
    random = np.random.default_rng(seed)
    buffer = np.empty(BLOCK_ROWS * LONGEST_LINE, np.uint8)
    with Path(path).open("wb") as file:
        for start in range(0, rows, BLOCK_ROWS):
            count = min(BLOCK_ROWS, rows - start)
            numbers, ids = _numbers(random, count), _ids(random, start, count, rows, sizes)
            file.write(buffer[: _format(numbers, ids, random.logistic(size=count), buffer)])
    return Path(path)


def _present(random: np.random.Generator, count: int, missing: np.ndarray) -> np.ndarray:
    """Uniform draws in [0, 1), and negative ones for the share that is missing."""
    missing = missing.astype(np.float32)
    return (random.random((count, len(missing)), np.float32) - missing) / (1 - missing)


def _numbers(random: np.random.Generator, count: int) -> np.ndarray:
    draws = _present(random, count, NUMBER_MISSING)
    odds = draws / (1.001 - draws)  # log-logistic: a median of about one and a heavy tail
    return np.where(draws < 0, -1, (odds * NUMBER_MEDIANS.astype(np.float32)).astype(np.int32))


def _ids(random: np.random.Generator, start: int, count: int, rows: int, sizes: np.ndarray) -> np.ndarray:
    draws = _present(random, count, ID_MISSING)
    sizes = sizes.astype(np.int32)
    ranks = np.exp(draws * np.log(sizes + 1, dtype=np.float32)).astype(np.int32) - 1  # Zipf's law
    ranks = np.where(draws < 0, -1, np.minimum(ranks, sizes - 1))
    # Each value has one row of its own, scattered over the file and differently for each column.
    place = (np.arange(start, start + count) * SCATTER % rows).astype(np.int32)
    own = place[:, None] + (np.arange(len(sizes)) * rows // len(sizes)).astype(np.int32)
    own -= (own >= rows) * np.int32(rows)
    return np.where(own < sizes, own, ranks)


@njit
def _scramble(value):
    """One-to-one on 32 bits, so distinct values keep distinct ids."""
    value = (value * 0x2C1B3C6D) & 0xFFFFFFFF
    value = ((value ^ (value >> 15)) * 0x297A2D39) & 0xFFFFFFFF
    return value ^ (value >> 15)


@njit
def _format(numbers, ids, noise, out):
    """Fill `out` with lines and return their length. The label follows single ids, pairs and numbers."""
    at = 0
    for row in range(len(ids)):
        label_at, logit, previous = at, -1.6, 0.0
        at += 1
        for column in range(numbers.shape[1]):
            out[at] = 9
            at += 1
            number = numbers[row, column]
            if number >= 0:
                logit += (0.3 if column % 2 else -0.2) * (number > NUMBER_MEDIANS[column])
                digits, rest = 1, number
                while rest >= 10:
                    digits, rest = digits + 1, rest // 10
                for digit in range(digits - 1, -1, -1):
                    out[at + digit] = 48 + number % 10
                    number //= 10
                at += digits
        for column in range(ids.shape[1]):
            out[at] = 9
            at += 1
            if ids[row, column] >= 0:
                code = _scramble(ids[row, column] * 26 + column + 1)
                effect = (code & 0xFFFF) / 32768 - 1
                logit += effect * (0.35 + 0.3 * previous)
                previous = effect
                for digit in range(8):
                    out[at + digit] = HEX_DIGITS[(code >> (28 - 4 * digit)) & 15]
                at += 8
        out[label_at] = 49 if logit > noise[row] else 48
        out[at] = 10
        at += 1
    return at


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--vocabulary", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    write_log(arguments.path, arguments.rows, arguments.vocabulary, arguments.seed)
