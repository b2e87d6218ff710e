"""What a column holds, gathered over a whole log in bounded memory, whatever the order of its rows."""

import math

import numpy as np
from numpy.typing import NDArray

from dcn import values
from dcn.batch import NORMAL, TEXT, Batch, slot_of
from dcn.canonical import INEXACT, NEEDS_PYTHON, category, is_digit, key_of, mix, number, trimmed
from dcn.compiled import Bytes, Doubles, Integers, address_of, byte_at, compiled
from dcn.timestamps import moment

# The form of one row's value. ROUNDED is a float too large to be an id, and DAMAGED is `1.23457E+15`.
FORMS = range(13)
MISSING, WHOLE, PADDED, FRACTION, ROUNDED, DAMAGED, TIME, PIPED, BRACKETED, LIST, VECTOR, FORMATTED, WORD = (
    FORMS
)
NUMBERS = (WHOLE, PADDED, FRACTION, ROUNDED, DAMAGED)
TEXTS = (TIME, PIPED, BRACKETED, FORMATTED, WORD)

_TRACKED_VALUES = 1024
_KEPT_WORDS = 20
_LARGEST_KEY = np.iinfo(np.int64).max


class Survey:
    def __init__(self, name: str, sample_size: int, holds_lists: bool = False) -> None:
        self.name, self._sample_size, self.holds_lists = name, sample_size, holds_lists
        self.forms = np.zeros(len(FORMS), np.int64)  # rows of each
        self.first_rows: dict[int, int] = {}  # of each form
        self.words: list[str] = []  # the first few
        self.low, self.high, self.rises = math.inf, -math.inf, 0
        self._last = -math.inf
        # The values with the smallest keys are a fair sample of all values, and their counts are exact.
        self._keys, self.counts = np.empty(0, np.int64), np.empty(0, np.int64)
        self._key_limit = _LARGEST_KEY
        # Likewise, the numbers whose rows drew the smallest lots are a fair sample of all numbers.
        self._lots, self._numbers = np.empty(0, np.int64), np.empty(0)
        self._lot_limit = _LARGEST_KEY

    def add(self, batch: Batch, column: int, lots: Integers) -> None:
        forms, keys, reals = np.empty(batch.rows, np.uint8), np.empty_like(lots), np.empty(batch.rows)
        _look(*values.arrays_of(batch), *values.scratch_space(), column, forms, keys, reals)
        found = np.bincount(forms, minlength=len(FORMS))
        for form in np.flatnonzero((found > 0) & (self.forms == 0)).tolist():
            self.first_rows[form] = batch.first_row + int(np.argmax(forms == form))
        self.forms += found
        if len(self.words) < _KEPT_WORDS:
            rows = np.flatnonzero(forms == WORD)[: _KEPT_WORDS - len(self.words)]
            self.words += [str(batch.raw(batch.cells(column, row)[0]))[:80].strip() for row in rows.tolist()]
        self._count(keys[(keys <= self._key_limit) & (keys != 0)])
        finite = np.isfinite(reals)
        if finite.any():
            self._draw(reals[finite], lots[finite])

    def rows(self, *forms: int) -> int:
        return int(self.forms[list(forms)].sum())

    def first_row(self, *forms: int) -> int:
        return min(self.first_rows[form] for form in forms if form in self.first_rows)

    @property
    def present(self) -> int:
        return int(self.forms.sum() - self.forms[MISSING])

    def sample(self) -> tuple[Doubles, Integers]:
        """Some of the numbers, and 1 for each whose row was a click."""
        drawn = np.argsort(self._lots)[: self._sample_size]
        return self._numbers[drawn], self._lots[drawn] & 1

    def _count(self, keys: Integers) -> None:
        fresh, counts = np.unique(keys, return_counts=True)
        merged, places = np.unique(np.concatenate([self._keys, fresh]), return_inverse=True)
        totals = np.bincount(places, np.concatenate([self.counts, counts])).astype(np.int64)
        self._keys, self.counts = merged[:_TRACKED_VALUES], totals[:_TRACKED_VALUES]
        if len(merged) >= _TRACKED_VALUES:
            self._key_limit = self._keys[-1]

    def _draw(self, reals: Doubles, lots: Integers) -> None:
        self.low, self.high = min(self.low, reals.min()), max(self.high, reals.max())
        self.rises += int((np.diff(reals, prepend=self._last) > 0).sum())
        self._last, drawn = reals[-1], lots <= self._lot_limit
        self._lots = np.concatenate([self._lots, lots[drawn]])
        self._numbers = np.concatenate([self._numbers, reals[drawn]])
        if len(self._lots) > 2 * self._sample_size:
            kept = np.argpartition(self._lots, self._sample_size)[: self._sample_size]
            self._lots, self._numbers = self._lots[kept], self._numbers[kept]
            self._lot_limit = self._lots.max()


@compiled
def draw_lots(first_row: int, clicks: NDArray[np.bool_]) -> Integers:
    """A number for each row that looks random, however the log is cut into batches. A click's is odd."""
    lots = np.empty(len(clicks), np.int64)
    for row in range(len(clicks)):
        lots[row] = (mix(first_row + row + 1) & ~1) | clicks[row]
    return lots


@compiled
def _text_form(start: int, end: int) -> int:
    if byte_at(start) == 91 and byte_at(end - 1) == 93:
        return BRACKETED
    digits = marks = points = 0
    for at in range(start, end):
        byte = byte_at(at)
        if byte == 124:
            return PIPED
        digits += is_digit(byte)
        points += byte == 46
        marks += byte == 44 or byte == 36 or byte == 37 or byte >= 0x80  # a comma, $, % or €
    # Such as 1,234.5 or $3 or 12%. A sign and a space may stand with them, and nothing else.
    others = end - start - digits - marks - points
    for at in range(start, end if marks and others <= 2 else start):
        others -= byte_at(at) == 32 or (byte_at(at) == 45 and at == start)
    return FORMATTED if digits and 0 < marks <= 5 and points <= 1 and not others else WORD


@compiled
def _number_form(real: float, start: int, end: int) -> int:
    if end - start > 1 and byte_at(start) == 48 and is_digit(byte_at(start + 1)):
        return PADDED
    if real != np.floor(real) or math.isinf(real):
        return FRACTION
    if abs(real) >= 1e11 and end - start > 4 and byte_at(end - 3) == 43:
        if byte_at(end - 4) == 69 and end - start <= 12:
            return DAMAGED
        return ROUNDED if abs(real) >= 2.0**53 else WHOLE
    return WHOLE


@compiled
def _look(
    layout: Integers,
    offsets: Integers,
    tags: Bytes,
    cells: Integers,
    text: Bytes,
    scratch: Bytes,
    stable: Bytes,
    column: int,
    forms: Bytes,
    keys: Integers,
    reals: Doubles,
) -> None:
    """Each row's form, its number if it is one, and a key that equal values share: 0 if missing."""
    base, bits = address_of(text), reals.view(np.int64)
    for row in range(len(forms)):
        slot = slot_of(layout, column, row)
        cell, size = offsets[slot], offsets[slot + 1] - offsets[slot]
        forms[row], keys[row], reals[row] = MISSING, 0, math.nan
        if size == 0:
            continue
        tag, value = tags[cell], cells[cell]
        real, fault = number(tag, value, base)
        if size > 1:
            forms[row] = VECTOR if not fault and abs(real - np.floor(real)) > 0 else LIST
            continue
        at, length = category(tag, value, base, address_of(scratch), address_of(stable))
        if length == 0:
            continue
        start, end = trimmed(value, base) if tag in (TEXT, NORMAL) else (0, 0)
        keys[row] = key_of(at, length, 0) if length > 0 else key_of(start, end - start, 0)
        if fault:
            is_time = fault != NEEDS_PYTHON and end - start >= 10 and moment(tag, value, base)[1] == 0
            forms[row] = TIME if is_time else _text_form(start, end)
        elif not math.isnan(real):  # NA is missing as a number, and a value as a category
            reals[row] = real
            forms[row] = ROUNDED if length == INEXACT else _number_form(real, start, end)
            if forms[row] == FRACTION or length < 0:
                keys[row] = mix(bits[row]) | 1
