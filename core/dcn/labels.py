"""What a label column and a weight column mean."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dcn import values
from dcn.batch import Batch
from dcn.compiled import Doubles, Ids, Integers
from dcn.errors import BadValue, DataError
from dcn.manifest import Label

MOST_CLASSES = 1000
_STRAY_SHARE = 0.01  # values beside a click and a non-click that are this rare are slips, not classes
_CLICKS = ("1", "+1", "true", "t", "yes", "y")
_NON_CLICKS = ("0", "-1", "false", "f", "no", "n")
_MISSING = ("", "nan", "null")
_SPELLINGS = "0/1, -1/1, true/false or yes/no"
_PLACED_VALUES = 20  # a place may keep a block of the file in memory


class LabelCounter:
    """Sees every label of a log, and then settles the task and the classes."""

    def __init__(self, name: str, task: Literal["binary", "multiclass"] | None = None) -> None:
        self._name, self._task = name, task
        self._counts: Counter[str] = Counter()
        self._refusals: dict[str, Callable[[str], BadValue]] = {}  # at each value's first row

    def add(self, batch: Batch, column: int) -> None:
        texts, firsts, which = _labels_in(batch, column)
        for text, row, count in zip(texts, firsts.tolist(), np.bincount(which).tolist(), strict=True):
            if text not in self._counts and len(self._refusals) < _PLACED_VALUES:
                self._refusals[text] = partial(_without_cells(batch).refusal, column, row)
            self._counts[text] += count
        if len(self._counts) > MOST_CLASSES:
            raise DataError(
                f"the label {self._name!r} has more than {MOST_CLASSES:,} different values; "
                f"it must be a click ({_SPELLINGS}) or a class"
            )

    def finish(self) -> Label:
        counts = self._counts
        if not counts:
            raise DataError("the log has no rows")
        ranked = sorted(counts, key=lambda text: (-counts[text], text))
        clicks = [text for text in ranked if text.lower() in _CLICKS]
        others = [text for text in ranked if text.lower() in _NON_CLICKS]
        if "0" in others and "-1" in others:  # they cannot both be the non-click
            others.remove(min("-1", "0", key=counts.__getitem__))
        strays = [text for text in counts if text not in clicks and text not in others]
        if len(counts) == 1 or not (strays or (clicks and others)):
            raise DataError(
                f"the label {self._name!r} is {ranked[0]!r} in every row; training needs two classes"
            )
        few_strays = sum(counts[text] for text in strays) <= max(_STRAY_SHARE * counts.total(), 1)
        if self._task == "binary" or (self._task is None and few_strays):
            if strays:
                raise self._refusal(
                    strays[0],
                    f"is not a click label ({_SPELLINGS}); mend the row, "
                    "or give --task multiclass if it is a class of its own",
                )
            return Label(name=self._name, task="binary", classes=(others[0].lower(), clicks[0].lower()))
        self._check_classes()
        whole = all(re.fullmatch(r"-?\d{1,30}", text) for text in ranked)
        return Label(
            name=self._name, task="multiclass", classes=tuple(sorted(ranked, key=int if whole else str))
        )

    def _check_classes(self) -> None:
        """Unless the user asked for classes, what looks like a slip must not become one."""
        if self._task == "multiclass":
            return
        advice = "give --task multiclass if it is a class of its own"
        spelled = [text for text in self._counts if text.lower() in _CLICKS + _NON_CLICKS]
        wordy = [text for text in self._counts if text not in spelled and not re.fullmatch(r"-?\d+", text)]
        for text in wordy:
            if re.fullmatch(r"[-+]?\d*\.\d+([eE][-+]?\d+)?", text):
                raise self._refusal(text, f"is a fraction, but a label is a click or a class; {advice}")
            if len(wordy) == 1 and len(self._counts) > 2 and text.lower() in ("na", "n/a", "none", "?"):
                raise self._refusal(text, f"looks like a missing label; {advice}")

    def _refusal(self, text: str, reason: str) -> BadValue | DataError:
        reason = f"{text[:60]!r} {reason}"
        return (
            self._refusals[text](reason) if text in self._refusals else DataError(f"{self._name!r}: {reason}")
        )


def classes_of(label: Label, batch: Batch, column: int) -> Ids:
    """Each row's class: its place among `label.classes`, or 1 for a click in any spelling."""
    texts, firsts, which = _labels_in(batch, column)
    if label.task == "binary":
        known = dict.fromkeys(_NON_CLICKS, 0) | dict.fromkeys(_CLICKS, 1)
        if "0" in texts and "-1" in texts:
            del known["0" if label.classes[0] == "-1" else "-1"]
        numbers, expected = [known.get(text.lower(), -1) for text in texts], f"a click label ({_SPELLINGS})"
    else:
        known = {text: number for number, text in enumerate(label.classes)}
        numbers, expected = [known.get(text, -1) for text in texts], f"a class ({_listed(label.classes)})"
    if -1 in numbers:
        at = numbers.index(-1)
        raise batch.refusal(column, int(firsts[at]), f"{texts[at][:60]!r} is not {expected}")
    return np.array(numbers, np.int32)[which]


def likely_clicks(batch: Batch, column: int) -> NDArray[np.bool_]:
    """The rows whose label is spelled as a click, for use before the label is settled."""
    try:
        texts, _, which = _distinct(batch, column)
    except BadValue:  # which counting the labels will raise
        return np.zeros(batch.rows, np.bool_)
    return np.array([text.lower() in _CLICKS for text in texts], np.bool_)[which]


def weights_of(batch: Batch, column: int) -> Doubles:
    weights = values.numbers(batch, column)
    for row in np.flatnonzero(~np.isfinite(weights) | (weights < 0)):
        problem = "is missing" if np.isnan(weights[row]) else f"is {weights[row]:g}"
        raise batch.refusal(
            column, int(row), f"the weight {problem}, and must be a finite number of 0 or more"
        )
    return weights


def _distinct(batch: Batch, column: int) -> tuple[list[str], Integers, Integers]:
    """A column's canonical texts as they first appear, those first rows, and which one each row has."""
    encoded = values.categories(batch, column).to_arrow().fill_null("").dictionary_encode()
    which = np.broadcast_to(encoded.indices.to_numpy().astype(np.int64), batch.rows)
    highest = np.maximum.accumulate(which)  # each new text gets the next number
    return encoded.dictionary.to_pylist(), np.flatnonzero(np.diff(highest, prepend=-1)), which


def _labels_in(batch: Batch, column: int) -> tuple[list[str], Integers, Integers]:
    texts, firsts, which = _distinct(batch, column)
    for text, row in zip(texts, firsts.tolist(), strict=True):
        if text.lower() in _MISSING:
            raise batch.refusal(column, row, "the label is missing")
    return texts, firsts, which


def _without_cells(batch: Batch) -> Batch:
    """Enough of a batch to place an error later."""
    nothing, no_bytes = np.empty(0, np.int64), np.empty(0, np.uint8)
    return replace(batch, offsets=nothing, tags=no_bytes, values=nothing, text=no_bytes)


def _listed(classes: Sequence[str]) -> str:
    return ", ".join(repr(text[:20]) for text in classes[:10]) + (", …" if len(classes) > 10 else "")
